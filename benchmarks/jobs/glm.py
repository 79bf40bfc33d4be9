"""Ordinary GLMs: batches, one tall fit and small formula fits."""

import jax
import numpy as np
import pandas as pd
from scipy import special

import jaxdev as jd
from benchmarks.harness import Timing, register_job, run_benchmark, time_call, time_r_code

INVERSE_LINKS = {
    "logit": special.expit,
    "probit": special.ndtr,
    "log": lambda eta: np.exp(1 + eta),
    "identity": lambda eta: eta,
}


def simulate_data(family, batch_shape, n, p, *, is_shared=False):
    """Draw standard normal columns; the predictor's standard deviation is 1 (log link: 0.5)."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p) if is_shared else (*batch_shape, n, p))
    slopes = np.resize([1.0, -1.0], p) / np.sqrt(p) / (2 if family.link.name == "log" else 1)
    mean = np.broadcast_to(INVERSE_LINKS[family.link.name](0.3 + X @ slopes), (*batch_shape, n))
    draw_response = {
        "binomial": lambda: rng.random(mean.shape) < mean,
        "poisson": lambda: rng.poisson(mean),
        "gamma": lambda: rng.gamma(3.0, mean / 3),
        "gaussian": lambda: rng.normal(mean),
    }[family.name]
    return X, draw_response().astype(float)


def add_intercept(X):
    return np.concatenate([np.ones((*X.shape[:-1], 1)), X], axis=-1)


def time_fit(X, y, family):
    return time_call(lambda: jd.fit(jd.Model(X, y, family)).coef, repeat_count=5)


def time_glmax(X, Y, family):
    import glmax

    link = {"logit": "Logit", "probit": "Probit", "log": "Log", "identity": "Identity"}[
        family.link.name
    ]
    peer_family = getattr(glmax, family.name.title())(getattr(glmax, link + "Link")())
    design = add_intercept(X)

    def time_batch_size(batch_size):
        @jax.jit
        def fit_all(design, Y):
            if design.ndim == 2:
                return jax.lax.map(
                    lambda y: glmax.fit(peer_family, design, y).params.beta,
                    Y,
                    batch_size=batch_size,
                )
            return jax.lax.map(
                lambda pair: glmax.fit(peer_family, *pair).params.beta,
                (design, Y),
                batch_size=batch_size,
            )

        return time_call(lambda: fit_all(design, Y), repeat_count=2)

    return min(map(time_batch_size, (64, 256)), key=lambda timing: timing.seconds)


def time_fastglm(X, Y, family):
    """Time fastglm's fastest method, Cholesky, with its inputs already in R's layout."""
    name = {"gamma": "Gamma"}.get(family.name, family.name)
    design = "X" if X.ndim == 2 else "X[[i]]"
    code = f"""
        family <- {name}("{family.link.name}")
        Y <- as.matrix(Y)
        if (length(dim(X)) == 3) X <- lapply(seq_len(ncol(Y)), function(i) X[, , i])
        # timed
        fit <- function(i) fastglmPure({design}, Y[, i], family, method = 2)$coefficients
        drop(sapply(seq_len(ncol(Y)), fit))
    """
    return time_r_code(
        "fastglm", code, is_serial=Y.ndim > 1, X=np.swapaxes(add_intercept(X), -1, -2), Y=Y
    )


def benchmark_batch(title, family, member_count, n, p, *, is_shared=False, **targets):
    X, Y = simulate_data(family, (member_count,), n, p, is_shared=is_shared)
    peers = {
        "glmax": lambda: time_glmax(X, Y, family),
        "fastglm": lambda: time_fastglm(X, Y, family),
    }
    # The peers keep their default tolerances, which leave non-canonical links less exact.
    tolerance = 1e-4 if family.link.name == family.canonical_link else 1e-2
    return run_benchmark(
        f"{title}: {member_count:,} fits, {n:,} x {p}",
        time_fit(X, Y, family),
        peers,
        tolerance=tolerance,
        **targets,
    )


@register_job
def own_designs():
    yield benchmark_batch("logistic, own designs", jd.Binomial(), 20_000, 200, 5, must=4, goal=10)


@register_job
def one_design():
    yield benchmark_batch(
        "Poisson, one design", jd.Poisson(), 20_000, 500, 10, is_shared=True, must=5, goal=10
    )


@register_job
def other_batches():
    yield benchmark_batch("probit, own designs", jd.Binomial("probit"), 5_000, 150, 3)
    yield benchmark_batch("gamma, own designs", jd.Gamma(), 500, 1_000, 20)
    yield benchmark_batch("Gaussian, one design", jd.Gaussian(), 50_000, 40, 4, is_shared=True)


def benchmark_single_fit(n, p, **targets):
    family = jd.Binomial()
    X, y = simulate_data(family, (), n, p)

    def time_estimator(estimator):
        return time_call(
            lambda: np.append(estimator.fit(X, y).intercept_, estimator.coef_), repeat_count=2
        )

    def time_scikit_learn():
        from sklearn.linear_model import LogisticRegression

        return time_estimator(LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-6))

    def time_glum():
        from glum import GeneralizedLinearRegressor

        return time_estimator(GeneralizedLinearRegressor(family="binomial", alpha=0))

    peers = {
        "scikit-learn": time_scikit_learn,
        "glum": time_glum,
        "fastglm": lambda: time_fastglm(X, y, family),
    }
    return run_benchmark(
        f"logistic, one fit of {n:,} x {p}", time_fit(X, y, family), peers, **targets
    )


@register_job
def tall():
    yield benchmark_single_fit(1_000_000, 50, must=2, goal=4)


@register_job
def other_fits():
    for n, p in ((5_000, 20), (100_000, 3), (3_000, 100), (20_000, 300), (2_000_000, 1)):
        yield benchmark_single_fit(n, p, tolerance=1e-3)


@register_job
def small_formula():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=250), "b": rng.normal(size=250)})
    table["g"] = rng.choice(["low", "mid", "high"], 250)
    table["y"] = (rng.random(250) < special.expit(table.a - table.b)).astype(int)
    tables = [table.head(n) for n in range(150, 251)]

    def time_per_call(fit):
        """Time the first call, then the mean over a hundred new row counts."""
        first_call_seconds = time_call(lambda: fit(tables[0]), repeat_count=1).first_call_seconds
        halves = [
            time_call(lambda k=k: [np.sort(fit(t)) for t in tables[k::2]], repeat_count=1)
            for k in (1, 2)
        ]
        return Timing(
            sum(half.first_call_seconds for half in halves) / 100,
            np.stack([h.answer for h in halves]),
            first_call_seconds,
        )

    def time_statsmodels():
        import statsmodels.api as sm

        family = sm.families.Binomial()
        return time_per_call(
            lambda t: sm.formula.glm("y ~ a + b + g", t, family=family).fit().params
        )

    timing = time_per_call(lambda t: jd.glm("y ~ a + b + g", t, "binomial").coef)
    yield run_benchmark(
        "formula, about 200 rows, a new count each call",
        timing,
        {"statsmodels": time_statsmodels},
        must=2,
        goal=5,
    )

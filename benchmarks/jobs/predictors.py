"""Models with several linear predictors, or with categorical responses."""

import numpy as np
from scipy import special

import jaxdev as jd
from benchmarks.harness import register_job, run_benchmark, time_call, time_r_code

MEMBER_COUNT, ROW_COUNT = 5_000, 300
#: An R peer fits this many members, and its time is scaled to all.
PEER_MEMBER_COUNT = 500


def time_r_batch(package, setup, call, **arrays):
    """Time R's `call` for each member `i`. The rows are the last axis of each of `arrays`."""
    code = f"{setup}\n# timed\nsapply(seq_len(ncol(Y)), function(i) {call})"
    arrays = {name: array[:PEER_MEMBER_COUNT] for name, array in arrays.items()}
    timing = time_r_code(package, code, is_serial=True, **arrays)
    timing.seconds *= MEMBER_COUNT / PEER_MEMBER_COUNT
    return timing


def compute_difference(actual, expected):
    return abs(actual[: len(expected)] - expected).max()


@register_job
def zero_inflated():
    rng = np.random.default_rng(0)
    X, Z = (rng.normal(size=(MEMBER_COUNT, ROW_COUNT, width)) for width in (4, 2))
    counts = rng.poisson(np.exp(1 + X @ [0.3, -0.3, 0.2, 0]))
    Y = np.where(rng.random(counts.shape) < special.expit(Z @ [0.5, -0.5] - 1), 0.0, counts)
    family = jd.ZeroInflated("poisson")
    timing = time_call(lambda: jd.fit(jd.Model(X, Y, family, designs={"zero": Z})).coef)
    call = "{x <- X[, , i]; z <- Z[, , i]; y <- Y[, i]; coef(zeroinfl(y ~ x | z))}"
    arrays = {"X": X.swapaxes(1, 2), "Z": Z.swapaxes(1, 2), "Y": Y}
    yield run_benchmark(
        "zero-inflated Poisson: 5,000 fits, 300 x 4, two columns for the zeros",
        timing,
        {"zeroinfl (500, scaled)": lambda: time_r_batch("pscl", "", call, **arrays)},
        must=30,
        goal=100,
        tolerance=1e-3,
        compute_difference=compute_difference,
    )


@register_job
def ordinal():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(MEMBER_COUNT, ROW_COUNT, 4))
    latent = X @ [0.8, -0.5, 0.3, 0] + rng.logistic(size=X.shape[:2])
    Y = np.digitize(latent, [-1.2, 0, 1.2]).astype(float)
    timing = time_call(lambda: jd.fit(jd.Model(X, Y, "ordinal")).coef)
    setup = """
        designs <- lapply(seq_len(ncol(Y)), function(i) {
            design <- cbind(1, X[, , i])
            colnames(design) <- c("(Intercept)", paste0("x", 1:4))
            design
        })
        responses <- lapply(seq_len(ncol(Y)), function(i) factor(Y[, i]))
    """
    call = "clm.fit(responses[[i]], designs[[i]])$beta"
    arrays = {"X": X.swapaxes(1, 2), "Y": Y}
    yield run_benchmark(
        "ordinal: 5,000 fits, 300 x 4, four classes",
        timing,
        {"clm.fit (500, scaled)": lambda: time_r_batch("ordinal", setup, call, **arrays)},
        must=20,
        goal=60,
        compute_difference=compute_difference,
    )


@register_job
def multinomial():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300_000, 20))
    utilities = X @ rng.normal(size=(20, 5)) / 4 + rng.gumbel(size=(len(X), 5))
    y = utilities.argmax(1)

    def time_scikit_learn(solver):
        from sklearn.linear_model import LogisticRegression

        def fit():
            estimator = LogisticRegression(C=np.inf, solver=solver, tol=1e-6).fit(X, y)
            coef = np.column_stack([estimator.intercept_, estimator.coef_])
            return (coef[1:] - coef[0]).ravel()

        return time_call(fit, repeat_count=2)

    peers = {
        f"scikit-learn {solver}": lambda solver=solver: time_scikit_learn(solver)
        for solver in ("lbfgs", "newton-cg", "newton-cholesky")
    }
    timing = time_call(lambda: jd.fit(jd.Model(X, y, "multinomial")).coef)
    title = "multinomial, one fit of 300,000 x 20, five classes"
    yield run_benchmark(title, timing, peers, must=2, goal=4)

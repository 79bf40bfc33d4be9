"""The bootstrap, profile intervals, `drop1`, and simulation compared with fitting its draws."""

import numpy as np
from scipy import special

import jaxdev as jd
from benchmarks.harness import (
    format_duration,
    format_row,
    register_job,
    run_benchmark,
    time_call,
    time_r_code,
)
from benchmarks.jobs.glm import add_intercept, simulate_data


def benchmark_bootstrap(title, family, x, y, trials=None, **targets):
    """Both sides fit the data, then draw and refit 1,999 times. Their p-values must agree."""

    def compute_pvalue():
        fit = jd.fit(jd.Model(x, y, family, trials=trials))
        return [jd.goodness_of_fit(fit, method="bootstrap").pvalue]

    draw = "rpois(n, mu)" if trials is None else "rbinom(n, w, mu) / w"
    code = f"""
        family <- {family}(); X <- t(X); n <- nrow(X); set.seed(1)
        # timed
        refit <- function(y) fastglmPure(X, y, family, weights = w, method = 2)
        fit <- refit(y / w); mu <- fit$fitted.values
        (1 + sum(replicate(1999, refit({draw})$deviance) >= fit$deviance)) / 2000
    """
    arrays = {"X": add_intercept(x), "y": y, "w": np.full(len(y), trials or 1)}
    peers = {
        "fastglm": lambda: time_r_code("fastglm", code, is_serial=True, repeat_count=3, **arrays)
    }
    # Three standard errors of the difference between two Monte Carlo p-values.
    return run_benchmark(
        title, time_call(compute_pvalue, repeat_count=15), peers, tolerance=0.05, **targets
    )


@register_job
def bootstrap():
    rng = np.random.default_rng(0)
    x = np.linspace(-2, 2, 30)[:, None]
    y = rng.binomial(20, special.expit(0.3 + x[:, 0]))
    title = "bootstrap goodness of fit: binomial, 30 rows, 1,999 draws"
    yield benchmark_bootstrap(title, "binomial", x, y, 20, must=10, goal=60)
    X, y = simulate_data(jd.Poisson(), (), 200, 4)
    yield benchmark_bootstrap("bootstrap goodness of fit: Poisson, 200 x 4", "poisson", X, y)


def benchmark_against_r(title, batch_shape, n, p, analyze_fit, r_expression, tolerance):
    """Time logistic fits followed by `analyze_fit(fit)`, or in R by `r_expression`."""
    X, Y = simulate_data(jd.Binomial(), batch_shape, n, p)
    code = f"""
        tables <- lapply(seq_len(dim(X)[3]), function(i) data.frame(y = Y[, i], t(X[, , i])))
        # timed
        c(sapply(tables, function(d) {{ fit <- glm(y ~ ., binomial, d); {r_expression} }}))
    """
    arrays = {"X": X.reshape(-1, n, p), "Y": Y.reshape(-1, n)}
    timing = time_call(lambda: np.ravel(analyze_fit(jd.fit(jd.Model(X, Y, "binomial")))))
    peers = {"R": lambda: time_r_code("MASS", code, is_serial=bool(batch_shape), **arrays)}
    return run_benchmark(title, timing, peers, tolerance=tolerance)


@register_job
def profile_intervals():
    # R interpolates between a few points of each profile.
    peer = ("t(suppressMessages(confint(fit)))", 2e-3)
    yield benchmark_against_r(
        "profile intervals: logistic, 1,000 x 10", (), 1000, 10, jd.Fit.confint, *peer
    )
    yield benchmark_against_r(
        "profile intervals: 100 fits, 200 x 5", (100,), 200, 5, jd.Fit.confint, *peer
    )


@register_job
def drop1():
    def compute_deviances(fit):
        return jd.drop1(fit)["deviance"]

    peer = ('drop1(fit, test = "Chisq")$LRT[-1]', 1e-5)
    yield benchmark_against_r("drop1: logistic, 1,000 x 10", (), 1000, 10, compute_deviances, *peer)
    yield benchmark_against_r("drop1: 500 fits, 200 x 5", (500,), 200, 5, compute_deviances, *peer)


def benchmark_simulation(title, family, X, y, **options):
    fit = jd.fit(jd.Model(X, y, family, **options))
    draws = time_call(lambda: fit.simulate(0, 10_000))
    fits = time_call(lambda: jd.fit(jd.Model(X, draws.answer, family, **options)).coef)
    times = (
        format_duration(draws.first_call_seconds),
        format_duration(draws.seconds),
        f"their fits {format_duration(fits.seconds)}",
    )
    return format_row(
        f"10,000 draws, 500 x 10: {title}", *times, f"{fits.seconds / draws.seconds:.3g}x"
    )


@register_job
def simulation():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((500, 10))
    eta = X[:, 0] / 2
    for mean in (3, 40, 1000):
        y = rng.poisson(mean * np.exp(eta))
        yield benchmark_simulation(f"Poisson, means near {mean:,}", "poisson", X, y)
    for trials in (20, 1000):
        y = rng.binomial(trials, special.expit(eta))
        yield benchmark_simulation(f"binomial, {trials:,} trials", "binomial", X, y, trials=trials)
    yield benchmark_simulation("gamma", "gamma", X, rng.gamma(3.0, np.exp(eta)))

"""Families beyond R's `glm`, custom families, and derivatives."""

import jax
import numpy as np
from jax.scipy import special as jax_special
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
from benchmarks.jobs.glm import add_intercept, simulate_data, time_fit

SPLIT_DESIGNS_CODE = "X <- lapply(seq_len(ncol(Y)), function(i) X[, , i])"


def convert_to_r_layout(X):
    return np.swapaxes(add_intercept(X), -1, -2)


@register_job
def negative_binomial():
    rng = np.random.default_rng(0)
    X, offset = rng.normal(size=(20_000, 100, 4)), rng.normal(size=100) / 3
    mean = np.exp(2 + X @ [0.3, -0.3, 0.2, 0] + offset)
    Y = rng.negative_binomial(3, 3 / (3 + mean)).astype(float)
    timing = time_call(lambda: jd.fit(jd.Model(X, Y, "negative_binomial", offset=offset)).coef)

    def time_peer(package, call, member_count):
        """Time the peer on the first `member_count` data sets, and scale the time to all."""
        code = f"{SPLIT_DESIGNS_CODE}\n# timed\nsapply(seq_along(X), function(i) coef({call}))"
        data = {"X": convert_to_r_layout(X[:member_count]), "Y": Y[:member_count], "o": offset}
        result = time_r_code(package, code, is_serial=True, repeat_count=1, **data)
        result.seconds *= len(Y) / member_count
        return result

    peers = {
        "fastglm_nb": lambda: time_peer(
            "fastglm", "fastglm_nb(X[[i]], Y[, i], offset = o)", 20_000
        ),
        "glm.nb (500, scaled)": lambda: time_peer(
            "MASS", "glm.nb(Y[, i] ~ 0 + X[[i]] + offset(o))", 500
        ),
    }

    def compute_difference(actual, expected):
        return abs(actual[: len(expected)] - expected).max()

    title = "negative binomial: 20,000 fits, 100 x 4, offset"
    yield run_benchmark(
        title, timing, peers, must=4, goal=10, compute_difference=compute_difference
    )


@register_job
def laplace():
    X, Y = simulate_data(jd.Gaussian(), (20_000,), 200, 5)
    call = "rq.fit(X[[i]], Y[, i])$coef"
    code = f"{SPLIT_DESIGNS_CODE}\n# timed\nsapply(seq_along(X), function(i) {call})"
    peers = {
        "rq.fit": lambda: time_r_code(
            "quantreg", code, is_serial=True, X=convert_to_r_layout(X), Y=Y
        )
    }
    yield run_benchmark(
        "Laplace: 20,000 fits, 200 x 5",
        time_fit(X, Y, "laplace"),
        peers,
        must=1,
        goal=3,
        tolerance=1e-6,
    )


@register_job
def custom_family():
    family = jd.family(lambda y, mu: jax_special.xlogy(y, mu) - mu - jax_special.gammaln(y + 1))
    for design, shape in {"own designs": (200, 5), "one design": (500, 10)}.items():
        X, Y = simulate_data(jd.Poisson(), (20_000,), *shape, is_shared=design == "one design")
        title = f"custom Poisson, {design}: 20,000 fits, {shape[0]} x {shape[1]}"
        peers = {"built-in": lambda X=X, Y=Y: time_fit(X, Y, "poisson")}
        yield run_benchmark(title, time_fit(X, Y, family), peers, must=0.8, goal=1, tolerance=1e-7)


@register_job
def other_families():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2_000, 200, 5))
    eta = 0.5 + X @ np.full(5, 0.2)
    mean, heavy_tailed = np.exp(eta), eta + rng.standard_t(3, eta.shape)
    responses = {
        "gaussian": heavy_tailed,
        "gamma": rng.gamma(3, mean / 3),
        "inverse_gaussian": rng.wald(mean, 5),
        "quasipoisson": rng.poisson(mean),
        "quasibinomial": rng.binomial(9, special.expit(eta)) / 9,
        "tweedie": rng.gamma(rng.poisson(np.sqrt(mean)), np.sqrt(mean)),
        "beta": rng.beta(20 * special.expit(eta), 20 * special.expit(-eta)),
        "student_t": heavy_tailed,
        "huber": heavy_tailed,
    }
    for name, Y in responses.items():
        timing = time_call(lambda name=name, Y=Y: jd.fit(jd.Model(X, Y, name)).coef, repeat_count=1)
        yield format_row(
            f"{name}: 2,000 fits, 200 x 5",
            format_duration(timing.first_call_seconds),
            format_duration(timing.seconds),
        )


@register_job
def under_jit():
    X, Y = simulate_data(jd.Binomial(), (20_000,), 200, 5)

    def fit_coefficients(X, y):
        return jd.fit(jd.Model(X, y, "binomial")).coef

    calls = {
        "jit of vmap": jax.jit(jax.vmap(fit_coefficients)),
        "gradient in X": jax.jit(jax.grad(lambda X, Y: fit_coefficients(X, Y).sum())),
    }
    for name, call in calls.items():
        timing = time_call(lambda call=call: call(X, Y), repeat_count=2)
        yield format_row(
            f"logistic, {name}: 20,000 fits, 200 x 5",
            format_duration(timing.first_call_seconds),
            format_duration(timing.seconds),
        )

"""Censored Weibull regression."""

import numpy as np

import jaxdev as jd
from benchmarks.harness import register_job, run_benchmark, time_call, time_r_code

MEMBER_COUNT, PEER_MEMBER_COUNT = 5_000, 1_000
PEER_CODE = """
X <- lapply(seq_len(ncol(Y)), function(i) t(X[, , i]))
# timed
sapply(seq_along(X), function(i) coef(survreg(Surv(Y[, i], E[, i]) ~ X[[i]])))
"""


@register_job
def survival():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(MEMBER_COUNT, 300, 4))
    times = np.exp(1 + X @ [0.4, -0.3, 0.2, 0]) * rng.weibull(1.5, X.shape[:2])
    limits = rng.exponential(7.0, times.shape)
    Y, censored = np.minimum(times, limits), 1.0 * (times > limits)
    timing = time_call(lambda: jd.fit(jd.Model(X, Y, "weibull", censored=censored)).coef)

    def time_peer():
        data = {
            name: a[:PEER_MEMBER_COUNT] for name, a in {"X": X, "Y": Y, "E": 1 - censored}.items()
        }
        result = time_r_code("survival", PEER_CODE, is_serial=True, **data)
        result.seconds *= MEMBER_COUNT / PEER_MEMBER_COUNT
        return result

    yield run_benchmark(
        "survival: 5,000 censored Weibull fits, 300 x 4",
        timing,
        {"survreg (1,000, scaled)": time_peer},
        must=15,
        goal=50,
        compute_difference=lambda actual, expected: abs(actual[: len(expected)] - expected).max(),
    )

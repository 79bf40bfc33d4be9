"""Psychometric functions with a free lapse rate, against a loop over SciPy's L-BFGS-B."""

import time
import warnings

import numpy as np
from scipy import optimize, special

import jaxdev as jd
from benchmarks.harness import CORE_COUNT, Timing, register_job, run_benchmark, time_call

GUESS, MAX_LAPSE = 0.5, 0.1


def compute_probability(x, a, b, lapse):
    return GUESS + (1 - GUESS - lapse) * special.expit(a + b * x)


def simulate_observers(rng, x, trials):
    """Two-alternative counts, from thresholds, slopes and lapse rates that vary."""
    size = (len(x), 1)
    slope, threshold = np.exp(rng.normal(0.3, 0.2, size)), rng.normal(0, 0.5, size)
    probability = compute_probability(x, -slope * threshold, slope, rng.uniform(0, 0.06, size))
    return rng.binomial(trials, probability).astype(float)


def compute_loss(parameters, x, k, n):
    """The negative log-likelihood without its constant, and its gradient."""
    a, b, lapse = parameters
    sigmoid, amplitude = special.expit(a + b * x), 1 - GUESS - lapse
    p = np.minimum(GUESS + amplitude * sigmoid, 1 - 1e-12)
    probability_gradient = (n - k) / (1 - p) - k / p
    eta_gradient = probability_gradient * amplitude * sigmoid * (1 - sigmoid)
    value = -(k @ np.log(p) + (n - k) @ np.log1p(-p))
    return value, np.array(
        [eta_gradient.sum(), eta_gradient @ x, -(probability_gradient @ sigmoid)]
    )


def time_scipy_loop(X, K, n):
    """Time one search for each observer, from the population's own parameters."""
    bounds = [(None, None), (None, None), (0, MAX_LAPSE)]
    start_time = time.perf_counter()
    losses = [
        optimize.minimize(
            compute_loss, [0, 1.3, 0.02], (x, k, n), "L-BFGS-B", True, bounds=bounds
        ).fun
        for x, k in zip(X, K, strict=True)
    ]
    return Timing((time.perf_counter() - start_time) / CORE_COUNT, np.array(losses))


def benchmark_against_scipy(title, x, K, n, **targets):
    X, lapse = np.broadcast_to(x, K.shape), jd.bounded(0.02, 0.0, MAX_LAPSE)
    constants = np.log(special.comb(n, K)).sum(1)
    with warnings.catch_warnings(action="ignore", category=jd.FitWarning):
        timing = time_call(
            lambda: constants - jd.psychometric(x, K, n, guess=GUESS, lapse=lapse).loglik
        )

    def compute_max_excess_loss(actual, expected):
        """Return the largest amount by which jaxdev's loss exceeds the peer's."""
        return np.max(actual - expected, initial=0.0)

    peers = {"SciPy": lambda: time_scipy_loop(X, K, n)}
    return run_benchmark(
        title, timing, peers, tolerance=1e-7, compute_difference=compute_max_excess_loss, **targets
    )


@register_job
def psychometric():
    rng, x = np.random.default_rng(0), np.linspace(-3, 3, 8)
    K = simulate_observers(rng, np.tile(x, (10_000, 1)), 40)
    title = "psychometric: 10,000 observers, 8 levels of 40 trials, free lapse"
    yield benchmark_against_scipy(title, x, K, 40, must=30, goal=100)
    X = rng.normal(0.5, 2, (2_000, 120))
    title = "psychometric: 2,000 observers, 120 single trials, free lapse"
    yield benchmark_against_scipy(title, X, simulate_observers(rng, X, 1), 1)

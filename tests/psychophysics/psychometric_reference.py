"""Psychometric likelihoods in NumPy, maximised by a dense grid and then by SciPy."""

import numpy as np
from scipy import optimize, special, stats

SIGMOIDS = {
    "logistic": special.expit,
    "normal": special.ndtr,
    "gumbel": lambda z: -np.expm1(-np.exp(np.minimum(z, 50))),
}


def compute_curve(z, guess, lapse, sigmoid="logistic"):
    return guess + (1 - guess - lapse) * SIGMOIDS[sigmoid](z)


def compute_loglik(k, n, probability):
    return stats.binom.logpmf(k, n, probability).sum(-1)


def maximize_on_grid(x, K, n, guess, max_lapse):
    """Each observer's highest log-likelihood among 370,000 curves, rising and falling."""
    slopes = np.geomspace(0.05, 200, 48)
    slope, midpoint, lapse = np.meshgrid(
        np.append(slopes, -slopes[::4]), np.linspace(-4.5, 4.5, 295), np.linspace(0, max_lapse, 21)
    )
    z = slope.reshape(-1, 1) * (x - midpoint.reshape(-1, 1))
    p = np.minimum(compute_curve(z, guess, lapse.reshape(-1, 1)), 1 - 1e-16)
    table = np.hstack([np.log(p), np.log1p(-p)])
    counts = np.hstack([K, n - K])
    best = np.max([(counts @ part.T).max(1) for part in np.array_split(table, 400)], 0)
    return best + np.log(special.comb(n, K)).sum(1)


def maximize(function, starts, bounds):
    """The highest end of SciPy's searches for the maximum of `function`."""
    options = {"xatol": 1e-9, "fatol": 1e-12, "maxfev": 4000}
    ends = [
        optimize.minimize(
            lambda at: -function(*at), start, method="Nelder-Mead", bounds=bounds, options=options
        )
        for start in starts
    ]
    best = min(ends, key=lambda end: end.fun)
    return -best.fun, best.x

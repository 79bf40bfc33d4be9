"""Responses for a batch of predictors, (members, rows). They need not follow the fitted model."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import special

from soundness.arithmetic import Array

#: From a predictor to the responses, and the number of trials in each.
Draw = Callable[[Generator, Array], tuple[Array, Array]]


def draw_magnitudes(rng: Generator, like: Array, low: float, high: float) -> Array:
    """A power of ten for each member."""
    return 10 ** rng.uniform(low, high, (len(like), 1))


def mix_members(rng: Generator, fraction: float, alternative: Array, default: Array) -> Array:
    """`alternative` in a `fraction` of the members, and `default` in the others."""
    is_selected = rng.random(len(alternative)) < fraction
    return np.where(is_selected.reshape(-1, *[1] * (alternative.ndim - 1)), alternative, default)


def _compute_mean(eta: Array) -> Array:
    return np.exp(np.clip(eta, -6, 6))


def _draw_gamma_noise(rng: Generator, like: Array, low: float, high: float) -> Array:
    shape = draw_magnitudes(rng, like, low, high)
    return np.maximum(rng.gamma(shape, 1 / shape, like.shape), 1e-8)


def draw_real(rng: Generator, eta: Array) -> tuple[Array, Array]:
    noise = rng.standard_t(draw_magnitudes(rng, eta, -0.15, 1.5), eta.shape)
    y = eta + noise * draw_magnitudes(rng, eta, -4, 1) + mix_members(rng, 0.2, 0 * eta + 1e4, 0)
    return mix_members(rng, 0.15, np.round(y), y) * draw_magnitudes(rng, eta, -8, 8), 1


def draw_positive(rng: Generator, eta: Array) -> tuple[Array, Array]:
    return _compute_mean(eta / 2) * _draw_gamma_noise(rng, eta, -0.5, 4) * draw_magnitudes(
        rng, eta, -8, 8
    ), 1


def draw_mostly_positive(rng: Generator, eta: Array) -> tuple[Array, Array]:
    noise = 1 + rng.normal(size=eta.shape) * draw_magnitudes(rng, eta, -3, -0.2)
    return _compute_mean(eta / 2) * noise * draw_magnitudes(rng, eta, -8, 8), 1


def draw_counts(rng: Generator, eta: Array) -> tuple[Array, Array]:
    level = mix_members(
        rng, 0.2, draw_magnitudes(rng, eta, 2, 6), draw_magnitudes(rng, eta, -1, 1.5)
    )
    return 1.0 * rng.poisson(_compute_mean(eta) * level * _draw_gamma_noise(rng, eta, -1, 4)), 1


def draw_amounts(rng: Generator, eta: Array) -> tuple[Array, Array]:
    draws = rng.poisson(_compute_mean(eta / 2) * draw_magnitudes(rng, eta, -0.7, 2))
    return rng.gamma(draws, _compute_mean(eta / 2)) * draw_magnitudes(rng, eta, -8, 8), 1


def draw_proportions(rng: Generator, eta: Array) -> tuple[Array, Array]:
    mean, precision = special.expit(np.clip(eta, -8, 8)), draw_magnitudes(rng, eta, 0, 5)
    return np.clip(rng.beta(precision * mean, precision * (1 - mean)), 1e-12, 1 - 1e-12), 1


def draw_binomial(rng: Generator, eta: Array) -> tuple[Array, Array]:
    trials = mix_members(
        rng, 0.4, np.ceil(draw_magnitudes(rng, eta, 0, 5) * rng.random(eta.shape)), 1
    )
    return rng.binomial(trials.astype(int), special.expit(eta)) / trials, trials


def draw_psychometric(rng: Generator, eta: Array) -> tuple[Array, Array]:
    guess, lapse = rng.uniform(0, [[[0.5]], [[0.1]]], (2, len(eta), 1))
    trials = np.ceil(draw_magnitudes(rng, eta, 0, 3) * rng.random(eta.shape))
    probability = guess + (1 - guess - lapse) * special.expit(eta)
    return rng.binomial(trials.astype(int), probability) / trials, trials

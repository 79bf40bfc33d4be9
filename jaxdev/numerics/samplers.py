"""Exact samplers that vectorise. Each element has its own key, and is independent of the others.

Parameters broadcast against `key`; an impossible one gives NaN.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jaxdev.arrays import Array
from jaxdev.numerics.special import evaluate_polynomial, log, log1p
from jaxdev.numerics.streams import split, uniform

_SINE_SERIES = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(11))
_STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260)
# Below this mean, inversion is faster than rejection.
_MAX_INVERSION_MEAN = 40.0
_UNROLLED_STEPS = 12
# Rounding must not leave a uniform above the sum of all probabilities.
_MAX_UNIFORM = 1 - 1e-13
# An attempt fails with probability below 0.3, so only invalid parameters reach this.
_MAX_ATTEMPTS = 100
#: The e and v of a probability exp(e) / sqrt(v).
_Mass = tuple[Array, Array]


def normal(key: Array) -> Array:
    """Standard normal draws by Box and Muller's method. XLA's own sine is a library call."""
    angle = math.pi * (uniform(key, 0) - 0.5)
    radius = jnp.sqrt(-2 * log(uniform(key, 1)))
    return radius * angle * evaluate_polynomial(angle * angle, _SINE_SERIES)


def _sample_by_rejection(key: Array, mask: Array, propose: Callable[[Array], Array]) -> Array:
    """The first value of `propose(key)` that is not NaN, where `mask`."""

    def is_active(carry: tuple[Array, Array]) -> Array:
        return (carry[0] < _MAX_ATTEMPTS) & (mask & jnp.isnan(carry[1])).any()

    def retry(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        attempt, values = carry
        return attempt + 1, jnp.where(jnp.isnan(values), propose(split(key, attempt)), values)

    return lax.while_loop(is_active, retry, (1, jnp.full(key.shape, jnp.nan)))[1]


def _sample_by_inversion(
    key: Array, mask: Array, zero_mass: Array, rate: Array, decline: Array
) -> Array:
    """Invert a distribution with P(k + 1) = P(k) (rate - decline k) / (k + 1), where `mask`.

    The term and the remainder of the uniform both carry a factor k!, which saves the divisions.
    """

    def take_steps(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        k, remainder, term, count = carry
        for step in range(_UNROLLED_STEPS):
            remainder = (remainder - term) * (k + (step + 1))
            term = term * jnp.maximum(rate - decline * (k + step), 0.0)
            count = count + jnp.where(remainder > 0, 1.0, 0.0)
        return k + _UNROLLED_STEPS, remainder, term, count

    remainder = jnp.where(mask, uniform(key) * _MAX_UNIFORM, 0.0)
    start = (jnp.zeros(()), remainder, jnp.where(mask, zero_mass, 0.0), jnp.zeros(key.shape))
    return lax.while_loop(lambda c: (c[0] < 150) & (c[1] > 0).any(), take_steps, start)[3]


def _approximate_poisson_mass(count: Array, mean: Array) -> _Mass:
    """P(count), by Stirling's series.

    From a mean of 40 on, its error in any probability is far below a uniform's resolution.
    """
    inverse = 1 / count
    excess = (mean - count) * inverse
    correction = inverse * evaluate_polynomial(inverse * inverse, _STIRLING_SERIES)
    return count * (log1p(excess) - excess) - correction, 2 * math.pi * count


def _sample_by_transformed_rejection(
    key: Array, mask: Array, hat: tuple[Array, ...], compute_mass: Callable[[Array], _Mass]
) -> Array:
    """Hoermann's (1993) method for counts. `hat` holds his a, b, c and the hat's height."""
    a, b, center, height = hat

    def propose(key: Array) -> Array:
        u = uniform(key, 0) - 0.5
        inverse = 1 / (0.5 - abs(u))
        count = jnp.floor((2 * a * inverse + b) * u + center)
        exponent, variance = compute_mass(count)
        level = uniform(key, 1) * height * jnp.sqrt(variance)
        is_under = level <= jnp.exp(exponent) * (a * inverse * inverse + b)
        return jnp.where((count > 0) & is_under, count, jnp.nan)

    return _sample_by_rejection(key, mask, propose)


def poisson(key: Array, mean: Array) -> Array:
    """Poisson counts, as floats."""
    mean = jnp.broadcast_to(mean, key.shape)
    is_small = (mean >= 0) & (mean < _MAX_INVERSION_MEAN)
    b = 0.931 + 2.53 * jnp.sqrt(mean)
    hat = (-0.059 + 0.02483 * b, b, mean + 0.43, 1.1239 + 1.1328 / (b - 3.4))
    is_large = (mean >= _MAX_INVERSION_MEAN) & (mean < jnp.inf)
    by_rejection = _sample_by_transformed_rejection(
        key, is_large, hat, lambda count: _approximate_poisson_mass(count, mean)
    )
    by_inversion = _sample_by_inversion(key, is_small, jnp.exp(-mean), mean, 0.0)
    return jnp.where(is_small, by_inversion, jnp.where(is_large, by_rejection, jnp.nan))


def binomial(key: Array, trials: Array, log_p: Array, log_q: Array) -> Array:
    """Successes in a whole number of `trials`, given the logarithms of p and 1 - p."""
    trials = jnp.broadcast_to(trials, key.shape)
    log_rare, log_common = jnp.minimum(log_p, log_q), jnp.maximum(log_p, log_q)
    rare = jnp.exp(log_rare)
    mean, odds = trials * rare, rare / (1 - rare)
    is_small, is_large = (mean >= 0) & (mean < _MAX_INVERSION_MEAN), mean >= _MAX_INVERSION_MEAN

    def compute_mass(count: Array) -> _Mass:
        """Up to a constant. It is NaN from `trials` on."""
        successes = _approximate_poisson_mass(count, mean)
        failures = _approximate_poisson_mass(trials - count, trials - mean)
        return successes[0] + failures[0], successes[1] * failures[1]

    deviation = jnp.sqrt(mean * (1 - rare))
    b = 1.15 + 2.53 * deviation
    exponent, variance = compute_mass(jnp.floor((trials + 1) * rare))
    peak = jnp.exp(exponent) / jnp.sqrt(variance)
    hat = (-0.0873 + 0.0248 * b + 0.01 * rare, b, mean + 0.5, (2.83 + 5.1 / b) * deviation * peak)
    by_rejection = _sample_by_transformed_rejection(key, is_large, hat, compute_mass)
    zero_mass = jnp.exp(trials * log_common)
    by_inversion = _sample_by_inversion(key, is_small, zero_mass, trials * odds, odds)
    count = jnp.where(is_large, by_rejection, jnp.nan)
    count = jnp.where(is_small, jnp.minimum(by_inversion, trials), count)
    return jnp.where(log_p <= log_q, count, trials - count)


def log_gamma(key: Array, shape: Array) -> Array:
    """Logarithms of gamma draws of unit scale, by Marsaglia and Tsang's (2000) method."""
    shape = jnp.broadcast_to(shape, key.shape)
    d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3
    c = 1 / jnp.sqrt(9 * d)

    def propose(key: Array) -> Array:
        x = normal(key)
        step = c * x
        log_cube = 3 * log1p(step)
        bound = x * x / 2 + d * (log_cube - step * (3 + step * (3 + step)))
        return jnp.where(log(uniform(key, 2)) < bound, log_cube, jnp.nan)

    is_valid = (shape > 0) & (shape < jnp.inf)
    boost = jnp.where(shape < 1, log(uniform(key)) / shape, 0.0)
    log_draw = log(d) + _sample_by_rejection(key, is_valid, propose) + boost
    return jnp.where(is_valid, log_draw, jnp.nan)


def unit_gamma(key: Array, shape: Array) -> Array:
    """Gamma draws of mean 1. An infinite shape gives exactly 1."""
    return jnp.where(shape > 1e24, 1.0, jnp.exp(log_gamma(key, shape) - log(shape)))


def inverse_gaussian(key: Array, mean: Array, dispersion: Array) -> Array:
    """Draws of variance `dispersion * mean^3`, by Michael, Schucany and Haas's (1976) method."""
    half = mean * dispersion * jnp.square(normal(key)) / 2
    # The larger root, which does not cancel; the smaller is its reciprocal.
    root = 1 + half + jnp.sqrt(half * (2 + half))
    return mean * jnp.where(uniform(key, 2) * (1 + root) <= root, 1 / root, root)


def positive_count(
    key: Array,
    log_zero_mass: Array,
    draw: Callable[[Array], Array],
    compute_log_mass: Callable[[Array], Array],
) -> Array:
    """Counts given that they are not 0. `draw` and `compute_log_mass` are without the condition."""
    is_common, is_rare = log_zero_mass < -0.5, log_zero_mass >= -0.5

    def propose(key: Array) -> Array:
        counts = draw(key)
        return jnp.where(counts > 0, counts, jnp.nan)

    def subtract_mass(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        k, remainder, count = carry
        mass = jnp.exp(compute_log_mass(k + jnp.zeros(key.shape))) / -jnp.expm1(log_zero_mass)
        # A mass that is negligible or undefined ends the search, whatever rounding has left.
        remainder = jnp.where(mass > 1e-18, remainder - mass, 0.0)
        return k + 1, remainder, count + jnp.where(remainder > 0, 1.0, 0.0)

    start = jnp.ones(()), jnp.where(is_rare, uniform(key) * _MAX_UNIFORM, 0.0), jnp.ones(key.shape)
    by_inversion = lax.while_loop(lambda carry: (carry[1] > 0).any(), subtract_mass, start)[2]
    return jnp.where(is_rare, by_inversion, _sample_by_rejection(key, is_common, propose))

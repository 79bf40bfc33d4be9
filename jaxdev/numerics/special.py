"""Special functions with accurate derivatives, in arithmetic that XLA vectorises.

XLA's own float64 `lgamma` is twice as slow on a CPU, and differences of it cancel. XLA compiles one
kernel for each quotient or logarithm that is used twice, and copies cheaper arithmetic into every
kernel that uses it. So the formulas here have few divisions, and a long one ends in a division.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.configuration import custom_jvp
from jaxdev.numerics.compatibility import compute_polynomial_log, has_slow_log, prefer_short_program

LOG_2PI = math.log(2 * math.pi)
# z times the remainder of Stirling's formula for lgamma(z), in powers of 1 / z^2. The polynomial
# interpolates 60-digit values at Chebyshev's nodes for z >= 4.
_STIRLING_REMAINDER = (
    0.08333333333333333, -0.0027777777777770007, 0.0007936507931476311, -0.0005952379667981216,
    0.0008417338075277033, -0.0019161853098188927, 0.00634259636792375, -0.027260833476075257,
    0.12576373504392327, -0.4716172505351697, 0.9481136930893833,
)  # fmt: skip
# (log(x) - digamma(x + 1)) / r in powers of r = 1 / (x + 4). The general formula loses a digit at
# large x, which would stall a search in which a shape diverges.
_ASYMPTOTIC_GRADIENT, _MIN_ASYMPTOTIC_ARGUMENT = (-1 / 2, -23 / 12, -22 / 3, -28 - 1 / 120), 1e5
# sin(pi r) / (pi r) in powers of r^2, to rounding error for |r| <= 1/2.
_SINC_SERIES = tuple((-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(11))


def evaluate_polynomial(x: Array, coefficients: tuple[float, ...]) -> Array:
    """Horner's rule, lowest power first."""
    total: Array = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def use_scalar_functions() -> AbstractContextManager[None]:
    """For terms that all rows share: short code, in place of long code that vectorises."""
    return prefer_short_program(True)


def define_tangents(function: custom_jvp, *rules: Callable[..., Array] | None) -> None:
    """`function.defjvps(*rules)`, without the terms of the arguments that are not perturbed."""

    def differentiate(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Array:
        value = function(*primals)
        terms = [
            rule(tangent, value, *primals)
            for rule, tangent in zip(rules, tangents, strict=True)
            if rule and not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
        ]
        total = sum(terms[1:], terms[0]) if terms else 0.0
        return value, jnp.broadcast_to(total, jnp.shape(value))

    function.defjvp(differentiate, symbolic_zeros=True)


@jax.jit
def _log(x: Array, excess: Array | None) -> Array:
    """log(x). `excess` is x - 1 to full relative accuracy, if that is known."""
    x = x.astype(float)
    if has_slow_log():
        return compute_polynomial_log(x, excess)
    if excess is None:
        return jnp.log(x)
    # log(x) / (x - 1) is insensitive to the rounding of x. Without the maximum, XLA would simplify
    # (1 + excess) - 1 to excess.
    rounded_excess = jnp.maximum(x, 0.25) - 1
    is_close, is_one = abs(rounded_excess) < 0.5, rounded_excess == 0
    numerator = jnp.where(is_one, 1.0, jnp.log(x)) * jnp.where(is_close, excess, 1.0)
    return numerator / jnp.where(is_close & ~is_one, rounded_excess, 1.0)


@custom_jvp
def reciprocal(x: Array) -> Array:
    """1 / x, all of whose derivatives share its one division."""
    return 1 / x


@custom_jvp
def log(x: Array) -> Array:
    """The natural logarithm, to within a few units in the last place."""
    return _log(x, None)


@custom_jvp
def log1p(x: Array) -> Array:
    """log(1 + x), accurate near zero."""
    return _log(1 + x, x)


@custom_jvp
def log_near_one(x: Array, excess: Array) -> Array:
    """log(x), given also an `excess` x - 1 with full relative accuracy."""
    return _log(x, excess)


reciprocal.defjvps(lambda tangent, inverse, x: -(tangent * inverse) * inverse)
log.defjvps(lambda tangent, _, x: tangent * reciprocal(x))
log1p.defjvps(lambda tangent, _, x: tangent * reciprocal(1 + x))
log_near_one.defjvps(
    lambda tangent, _, x, excess: jnp.where(abs(excess) < 0.5, 0.0, tangent) * reciprocal(x),
    lambda tangent, _, x, excess: jnp.where(abs(excess) < 0.5, tangent, 0.0) * reciprocal(x),
)


def multiply_log(weight: Array, logarithm: Array) -> Array:
    """`weight * logarithm`, where 0 * log(0) is 0."""
    return weight * jnp.where((weight == 0) & (logarithm == -jnp.inf), 0.0, logarithm)


def _shift_argument(x: Array, order: int) -> tuple[Array, Array, Array]:
    """The terms of lgamma(x + 1) = lgamma(z) - log(z^3 q), where z = x + 4.

    They are r = 1 / z, q, and the size of the remainder's derivative of this `order`, over
    r^(order + 1).
    """
    r = 1 / (x + 4)
    coefficients = (c * math.perm(2 * k + order, order) for k, c in enumerate(_STIRLING_REMAINDER))
    return r, (1 - r) * (1 - 2 * r) * (1 - 3 * r), evaluate_polynomial(r * r, tuple(coefficients))


@jax.jit
def _compute_log_shift(x: Array) -> Array:
    """log((x + 4) / x), with 1 in place of a denominator of 0."""
    excess = 4 / jnp.where(x > 0, x, 4 / 3)
    return _log(1 + excess, excess)


@custom_jvp
@jax.jit
def _compute_peak(x: Array) -> Array:
    r, q, remainder = _shift_argument(x, 0)
    log_factors = _log(q * q * r, None)
    return (4 - x * _compute_log_shift(x)) + (log_factors - LOG_2PI) / 2 - r * remainder


@custom_jvp
@jax.jit
def _compute_peak_gradient(x: Array) -> Array:
    """log(x) - digamma(x + 1). At 0 it omits the derivative of x log x, log(x) + 1."""
    r, q, remainder = _shift_argument(x, 1)
    terms = r * (0.5 + r * remainder) - _compute_log_shift(x) - jnp.where(x > 0, 0.0, 1.0)
    is_large, limit = x > _MIN_ASYMPTOTIC_ARGUMENT, r * evaluate_polynomial(r, _ASYMPTOTIC_GRADIENT)
    numerator = jnp.where(is_large, limit, q * terms + r * (3 + r * (11 * r - 12)))
    return numerator / jnp.where(is_large, 1.0, q)


@jax.jit
def _compute_peak_curvature(x: Array) -> Array:
    """1 / x - trigamma(x + 1). At 0 it omits 1 / x."""
    r, q, remainder = _shift_argument(x, 2)
    safe_x, square = jnp.where(x > 0, x, 1.0), q * q
    poles = jnp.square(3 + r * (11 * r - 12)) - q * (6 - 12 * r)
    terms = poles + square * (0.5 + r * remainder)
    numerator = jnp.where(x > 0, 4.0, -1.0) * square - safe_x * r * terms
    coefficients = tuple(-(k + 1) * c for k, c in enumerate(_ASYMPTOTIC_GRADIENT))
    is_large, limit = x > _MIN_ASYMPTOTIC_ARGUMENT, r * evaluate_polynomial(r, coefficients)
    return r * jnp.where(is_large, limit, numerator) / jnp.where(is_large, 1.0, safe_x * square)


_compute_peak.defjvps(lambda tangent, _, x: tangent * _compute_peak_gradient(x))
_compute_peak_gradient.defjvps(lambda tangent, _, x: tangent * _compute_peak_curvature(x))


def log_poisson_peak(x: Array) -> Array:
    """x log x - x - lgamma(x + 1), with no cancellation at large x.

    The saturated Poisson, binomial and gamma log-likelihoods are all sums of these.
    """
    return _compute_peak(jnp.asarray(x, float))


@custom_jvp
def _cotangent(r: Array) -> Array:
    """pi cot(pi r) for |r| <= 1/2; NaN at 0."""
    cosine = evaluate_polynomial(r * r, tuple((2 * k + 1) * c for k, c in enumerate(_SINC_SERIES)))
    return cosine / jnp.where(r == 0, jnp.nan, r * evaluate_polynomial(r * r, _SINC_SERIES))


_cotangent.defjvps(lambda tangent, value, r: -tangent * (math.pi**2 + value * value))


def _reflect(x: Array) -> tuple[Array, Array]:
    """The y > 0 and the r of |gamma(x)| gamma(y) = pi / |sin(pi r)|; where x > 0, x and 1/2."""
    return jnp.where(x > 0, x, 1 - x), jnp.where(x > 0, 0.5, x - jnp.round(x))


@custom_jvp
@jax.jit
def log_abs_gamma(x: Array) -> Array:
    """log |gamma(x)| for every real x, as `jax.lax.lgamma` defines it."""
    y, remainder = _reflect(x)
    r, q, series = _shift_argument(y, 0)
    sine = abs(remainder) * evaluate_polynomial(remainder * remainder, _SINC_SERIES)
    log_factors = _log(y * r * q / jnp.where(x > 0, 1.0, sine), None)
    value = (y - 0.5) * _log(y + 4, None) - y + (LOG_2PI / 2 - 4 + r * series) - log_factors
    return jnp.where(abs(x) == jnp.inf, jnp.inf, jnp.where(x > 0, value, -value))


@jax.jit
def _compute_digamma(x: Array) -> Array:
    y, remainder = _reflect(x)
    value = log(y) - reciprocal(y) - _compute_peak_gradient(y)
    return value - jnp.where(x > 0, 0.0, _cotangent(remainder))


log_abs_gamma.defjvps(lambda tangent, _, x: tangent * _compute_digamma(x))


@custom_jvp
def _log_ratio(y: Array, mean: Array, log_mean: Array) -> Array:
    """log(mean / y), with 1 in place of a y of 0."""
    safe_y = jnp.where(y > 0, y, 1.0)
    excess = (mean - y) / safe_y
    is_close = (y > 0) & (abs(excess) < 0.5)
    logarithm = _log(
        jnp.where(is_close, 1 + excess, safe_y), jnp.where(is_close, excess, safe_y - 1)
    )
    return jnp.where(is_close, logarithm, log_mean - logarithm)


def _differentiate_log_ratio(tangent: Array, _: Array, y: Array, *means: Array) -> Array:
    return jnp.where(y > 0, -tangent * reciprocal(jnp.where(y > 0, y, 1.0)), 0.0)


define_tangents(_log_ratio, _differentiate_log_ratio, None, lambda tangent, *_: tangent)


@jax.jit
def count_divergence(y: Array, mean: Array, log_mean: Array) -> Array:
    """y log(y / mean) - y + mean, accurate where a huge y is close to its mean."""
    return mean - y - multiply_log(y, _log_ratio(*jnp.broadcast_arrays(1.0 * y, mean, log_mean)))

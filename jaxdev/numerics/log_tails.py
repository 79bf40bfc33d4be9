"""log P(Y <= y) and log P(Y > y), with derivatives in every argument, also far in the tails."""

import math

import jax
import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.numerics.forward_mode import use_forward_derivatives
from jaxdev.numerics.incomplete_beta import INFINITE_SHAPE, compute_log_tails
from jaxdev.numerics.special import LOG_2PI, evaluate_polynomial, log, log1p

Pair = tuple[Array, Array]

# The series of Mills' ratio is used long before the tail's square underflows in a derivative.
_MIN_SERIES_ARGUMENT = 20.0
_MILLS_SERIES = (1, -1, 3, -15, 105, -945, 10395, -135135)
# Nearer to 0, the second derivative of a t tail in z cancels, so its Taylor series is used.
_T_SERIES_RADIUS = 1e-3


def reflect_tail(is_upper: Array, log_tail: Array) -> Pair:
    """Both logarithms, given that of the smaller tail."""
    log_complement = log1p(-jnp.exp(log_tail))
    return jnp.where(is_upper, log_complement, log_tail), jnp.where(
        is_upper, log_tail, log_complement
    )


def _compute_log_mills_ratio(z: Array) -> Array:
    """log(P(Z > z) / density(z)) for a standard normal Z."""
    is_far = z > _MIN_SERIES_ARGUMENT
    far, near = jnp.where(is_far, z, _MIN_SERIES_ARGUMENT), jnp.where(is_far, 0.0, z)
    series = evaluate_polynomial(1 / (far * far), _MILLS_SERIES) / far
    logarithm = log(jnp.where(is_far, series, jax.lax.erfc(near * math.sqrt(0.5)) / 2))
    return logarithm + jnp.where(is_far, 0.0, (near * near + LOG_2PI) / 2)


def compute_inverse_gaussian_log_tails(z: Array, reflected_z: Array) -> Pair:
    """Phi(z) + R and Phi(-z) - R, where R is density(z) times the Mills ratio of `reflected_z`."""
    is_upper = z > 1
    log_ratio = _compute_log_mills_ratio(jnp.where(is_upper, z, -z))
    gap = _compute_log_mills_ratio(reflected_z) - log_ratio
    factor = jnp.where(is_upper, -jnp.expm1(gap), 1 + jnp.exp(gap))
    return reflect_tail(is_upper, log_ratio + log(factor) - (z * z + LOG_2PI) / 2)


@use_forward_derivatives
def _compute_ratio_tails(a: Array, b: Array, u: Array, v: Array) -> Pair:
    return compute_log_tails(a, b, u, v)[:2]


def _compute_log_tails(*operands: Array) -> Pair:
    return _compute_ratio_tails(*jnp.broadcast_arrays(*(jnp.asarray(a, float) for a in operands)))


def compute_gamma_log_tails(shape: Array, x: Array) -> Pair:
    """Those of the gamma distribution with unit scale, at a positive `x`."""
    return _compute_log_tails(shape, INFINITE_SHAPE, x, INFINITE_SHAPE)


def compute_beta_log_tails(a: Array, b: Array, x: Array) -> Pair:
    """Those of the beta distribution, at an `x` between 0 and 1."""
    return _compute_log_tails(a, b, x, 1 - x)


def compute_t_log_tails(z: Array, df: Array, log_peak: Array) -> Pair:
    """Those of Student's t, whose log-density at 0 is `log_peak`."""
    is_central, size = abs(z) < _T_SERIES_RADIUS, jnp.where(z < 0, -z, z)
    near, far = jnp.where(is_central, size, 0.0), jnp.where(is_central, 1.0, size)
    terms = 1.0, -(1 + 1 / df) / 6, (1 + 1 / df) * (1 + 3 / df) / 40
    central = log1p(-2 * jnp.exp(log_peak) * near * evaluate_polynomial(near * near, terms))
    two_sided = jnp.where(is_central, central, _compute_log_tails(0.5, df / 2, far * far, df)[1])
    return reflect_tail(z >= 0, two_sided - math.log(2))

"""Invert a monotone function by bisection in the order of the floating-point numbers."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdev.arrays import Array

# Squares of larger values overflow, and XLA flushes subnormal values to 0.
_MAX_MAGNITUDE, _MIN_MAGNITUDE = 1e150, 1e-300
_MAGNITUDE_BITS = np.int64(2**63 - 1)


def _reflect_negative(bits: Array) -> Array:
    """Between a float's bits and an integer that increases with it. It is its own inverse."""
    return jnp.where(bits < 0, bits ^ _MAGNITUDE_BITS, bits)


def _to_float(rank: Array) -> Array:
    value = lax.bitcast_convert_type(_reflect_negative(rank), jnp.float64)
    return jnp.where(abs(value) < _MIN_MAGNITUDE, 0.0, value)


def find_first_float(is_reached: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """The least x in [low, high] at which the monotone, elementwise `is_reached(x)` holds.

    It is `high` if no smaller value qualifies, and NaN where a bound is.
    """

    def halve_bracket(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        first, last = bracket
        middle = (first & last) + ((first ^ last) >> 1)
        is_above = is_reached(_to_float(middle)) | (first == last)
        return jnp.where(is_above, first, middle + 1), jnp.where(is_above, middle, last)

    bounds = [jnp.clip(bound, -_MAX_MAGNITUDE, _MAX_MAGNITUDE) for bound in (low, high)]
    first, last = (_reflect_negative(lax.bitcast_convert_type(a, jnp.int64)) for a in bounds)
    value = _to_float(lax.fori_loop(0, 64, halve_bracket, (first, last))[1])
    return jnp.where(
        jnp.isnan(low + 0 * bounds[1]) | (value == bounds[1]), high + 0 * bounds[0], value
    )

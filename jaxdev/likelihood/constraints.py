"""Ranges for estimated parameters, as maps from an unconstrained coordinate."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, is_traced

_BOUND_TOLERANCE = 1e-6


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Constraint:
    """A parameter's starting value, and the open interval that holds it."""

    init: Array
    low: float = field(default=-math.inf, metadata={"static": True})
    high: float = field(default=math.inf, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the parameter, and of its coordinates."""
        return np.shape(self.init)

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return math.prod(self.shape)

    @property
    def is_bounded(self) -> bool:
        """Whether either bound is finite."""
        return math.isfinite(self.low) or math.isfinite(self.high)

    def decode_coordinate(self, coordinate: Array) -> Array:
        """The parameter at an unconstrained coordinate."""
        if math.isfinite(self.low) and math.isfinite(self.high):
            return self.low + (self.high - self.low) * jax.nn.sigmoid(coordinate)
        if math.isfinite(self.low):
            return self.low + jnp.exp(coordinate)
        return self.high - jnp.exp(coordinate) if self.is_bounded else coordinate

    def encode_value(self, value: Array) -> Array:
        """The inverse of `decode_coordinate`."""
        if math.isfinite(self.low) and math.isfinite(self.high):
            return jnp.log((value - self.low) / (self.high - value))
        if math.isfinite(self.low):
            return jnp.log(value - self.low)
        return jnp.log(self.high - value) if self.is_bounded else value

    def is_on_bound(self, coordinate: Array) -> Array:
        """Whether the parameter equals a bound, which only a `ClosedConstraint` allows."""
        return False


@dataclass(frozen=True)
class ClosedConstraint(Constraint):
    """A closed interval, whose bounds a search reaches as quickly as any other point.

    The value is a periodic smoothstep of the coordinate, with a stationary point at each bound. A
    maximum on a bound then has a gradient of 0 and a nonzero curvature, like an interior one.
    """

    def _compute_fraction(self, coordinate: Array) -> Array:
        phase = coordinate - 2 * jnp.round(coordinate / 2)
        return phase * phase * (3 - 2 * abs(phase))

    def decode_coordinate(self, coordinate: Array) -> Array:
        fraction = self._compute_fraction(coordinate)
        # The value equals the bound exactly, and the derivatives are those of the smoothstep.
        rounding = jnp.where(self.is_on_bound(coordinate), fraction - jnp.round(fraction), 0.0)
        return self.low + (self.high - self.low) * (fraction - jax.lax.stop_gradient(rounding))

    def encode_value(self, value: Array) -> Array:
        fraction = jnp.clip((value - self.low) / (self.high - self.low), 0, 1)
        return 0.5 - jnp.sin(jnp.arcsin(1 - 2 * fraction) / 3)

    def is_on_bound(self, coordinate: Array) -> Array:
        return abs(coordinate - jnp.round(coordinate)) < _BOUND_TOLERANCE

    def __repr__(self) -> str:
        return f"bounded({self.init:g}, {self.low:g}, {self.high:g})"


def bounded(init: Array, lo: float, hi: float) -> Constraint:
    """A parameter between `lo` and `hi`, started at `init`. Its estimate may reach a bound."""
    if not lo < hi:
        raise ValueError(f"A constraint's lower bound `lo` must be below `hi`; got {lo}, {hi}.")
    if not is_traced(init):
        init = np.asarray(init, dtype=float)
        if not np.all((init > lo) & (init < hi)):
            raise ValueError(f"The start {init} must lie strictly between {lo} and {hi}.")
    return Constraint(init, float(lo), float(hi))


def positive(init: Array = 1.0) -> Constraint:
    """A positive parameter, started at `init`."""
    return bounded(init, 0.0, math.inf)

"""Standardisation of a design's columns to unit weighted variance."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdev.arrays import Array
from jaxdev.design.block import BlockSpec
from jaxdev.design.gram import PanelDesign, StackedDesign, sum_over_rows

# A column whose deviations are below this fraction of its values is constant up to rounding.
_MIN_RELATIVE_DEVIATION = 1e-15


class ColumnScaling(NamedTuple):
    """Working columns are X / scales, centred if `is_centered`. Constant ones are 0."""

    #: One row of X. Differences from it are exactly 0 in a constant column, and keep the digits of
    #: a column with a large mean.
    reference: Array
    #: The column means, less `reference`.
    shift: Array
    scales: Array
    is_varying: Array
    has_intercept: bool
    #: Whether an intercept, or a family's implied one, absorbs the column means.
    is_centered: bool
    #: The constant that was subtracted from the response, and so from the working intercept.
    response_shift: Array = 0.0

    def make_design(self, X: Array, row_mask: Array) -> PanelDesign:
        """The working design of any rows. Those outside `row_mask` get finite values."""
        deviations = jnp.where(row_mask[:, None], X - self.reference[None], 0.0)
        shift = self.shift if self.is_centered else -self.reference
        values = (deviations - shift[None]) * (self.is_varying / self.scales)[None]
        padding = (0, 0), (int(self.has_intercept), 0)
        return PanelDesign(jnp.pad(values, padding, constant_values=1.0))

    def compute_mean_predictor(self, slopes: Array) -> Array:
        """What centring takes from the predictor, for `slopes` on the data's scale."""
        return slopes @ (self.reference + self.shift)

    def to_data_scale(self, coef: Array) -> Array:
        """The coefficients of X, for each row of working coefficients."""
        if not self.has_intercept:
            return coef / self.scales[None]
        slopes = coef[:, 1:] / self.scales[None]
        intercepts = coef[:, 0] + self.response_shift - self.compute_mean_predictor(slopes)
        return jnp.column_stack([intercepts, slopes])

    def to_working_scale(self, coef: Array) -> Array:
        """The inverse of `to_data_scale`, for one vector."""
        if not self.has_intercept:
            return coef * self.scales
        intercept = coef[0] - self.response_shift + self.compute_mean_predictor(coef[1:])
        return jnp.append(intercept, coef[1:] * self.scales)


class BlockScaling(NamedTuple):
    """The scaling of each of several predictors, with the methods of `ColumnScaling`."""

    parts: tuple[ColumnScaling, ...]
    specs: tuple[BlockSpec, ...]

    @property
    def scales(self) -> Array:
        """The scale of each slope's column."""
        return jnp.concatenate([part.scales for part in self.parts])

    def _split(self, coef: Array) -> Iterator[tuple[ColumnScaling, Array]]:
        edges = np.cumsum([spec.size for spec in self.specs])[:-1]
        return zip(self.parts, jnp.split(coef, edges, -1), strict=True)

    def make_design(self, X: Array, row_mask: Array) -> PanelDesign:
        """The working design of any rows."""
        pairs = zip(self.parts, self.specs, strict=True)
        designs = [part.make_design(X[:, spec.start : spec.stop], row_mask) for part, spec in pairs]
        return StackedDesign.from_designs(designs)

    def to_data_scale(self, coef: Array) -> Array:
        """The coefficients of X, for each row of working coefficients."""
        return jnp.hstack([part.to_data_scale(values) for part, values in self._split(coef)])

    def to_working_scale(self, coef: Array) -> Array:
        """The inverse of `to_data_scale`, for one vector."""
        return jnp.hstack([part.to_working_scale(values) for part, values in self._split(coef)])


def split_scaling(scaling: ColumnScaling, specs: tuple[BlockSpec, ...]) -> BlockScaling:
    """The `scaling` of all columns of X, for predictors that use these of them."""

    def select(spec: BlockSpec) -> ColumnScaling:
        reference, shift, scales, is_varying = (a[spec.start : spec.stop] for a in scaling[:4])
        flag = spec.has_intercept
        return ColumnScaling(reference, shift, scales, is_varying, flag, flag)

    return BlockScaling(tuple(map(select, specs)), specs)


def compute_scaling(X: Array, row_mask: Array, weights: Array, intercept: bool) -> ColumnScaling:
    """The scaling under `weights` that sum to 1. Rows outside `row_mask` may hold NaN."""
    index = jnp.argmax(weights)
    reference = lax.stop_gradient(jnp.where(row_mask[index], X[index], 0.0))

    def compute_means(*functions: Callable[[Array], Array]) -> list[Array]:
        def sum_block(rows: Array, row_weights: Array) -> list[Array]:
            deviations = jnp.where(row_weights[:, None] > 0, rows - reference[None], 0.0)
            return [row_weights @ function(deviations) for function in functions]

        return sum_over_rows(sum_block, X, weights)

    # Division by the mean absolute deviation keeps the squares from overflowing or underflowing.
    shift, magnitude = compute_means(lambda deviations: deviations, abs)
    magnitude = lax.stop_gradient(magnitude)
    is_varying = magnitude > _MIN_RELATIVE_DEVIATION * abs(reference)
    magnitude = jnp.where(is_varying, magnitude, 1.0)
    (variance,) = compute_means(
        lambda deviations: jnp.square((deviations - shift[None]) * (is_varying / magnitude)[None])
    )
    scales = magnitude * jnp.sqrt(jnp.where(is_varying, variance, 1.0))
    return ColumnScaling(reference, shift, scales, is_varying, intercept, intercept)

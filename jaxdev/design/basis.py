"""Coordinates in which a design is well conditioned, and the detection of aliased columns."""

from typing import Any, NamedTuple, Protocol, TypeVar

import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.design.block import BlockSpec, expand_to_coefficients, get_first_indices
from jaxdev.execution import Rows
from jaxdev.numerics import linalg

#: R's `glm` rule: a column is aliased if earlier ones leave less than this fraction of its norm.
ALIAS_TOLERANCE = 1e-11
_MAX_PASS_COUNT = 10
#: A named tuple of rows that has a `design` and the mask `is_present`.
RowBlock = TypeVar("RowBlock", bound=Any)


class ColumnSummary(Protocol):
    """Sums over the rows that count. Without absolute sums, no column is known to be 0."""

    @property
    def row_count(self) -> Array: ...
    @property
    def column_sums(self) -> Array: ...
    @property
    def column_abs_sums(self) -> Array: ...
    @property
    def column_squares(self) -> Array: ...


class Basis(NamedTuple):
    """The working design is (X - shift) @ matrix, where a `matrix` of None is the identity."""

    #: Multiples of the intercept's column, so all 0 without one.
    shift: Array
    matrix: Array
    #: The columns that are estimated.
    is_kept: Array
    #: The norms of the working columns, or bounds on them.
    column_norms: Array
    #: The number of rows from which the basis was computed.
    row_count: Array
    #: Empty unless there are several predictors, each with an intercept of its own.
    blocks: tuple[BlockSpec, ...] = ()
    #: If thresholds replace the intercept, whether they can absorb `shift`. Otherwise None.
    has_free_thresholds: Array | None = None

    def to_coefficients(self, coordinates: Array) -> Array:
        """From the working coordinates to the user's, along the first axis."""
        mixed = coordinates if self.matrix is None else self.matrix @ coordinates
        if self.has_free_thresholds is not None:
            return mixed
        if self.blocks:
            return mixed.at[get_first_indices(self.blocks)].add(-(self.shift * mixed.T).T)
        return mixed.at[:1].add(-linalg.multiply_small(self.shift, mixed))


def change_basis(block: RowBlock, basis: Basis) -> RowBlock:
    """`block` with its working design."""
    return block._replace(design=block.design.transform(basis.shift, basis.matrix))


def select_intercepts(values: Array, blocks: tuple[BlockSpec, ...]) -> Array:
    """For each coefficient, the entry of `values` that belongs to its predictor's first."""
    return values[get_first_indices(blocks)] if blocks else values[:1]


def _create_basis(
    summary: ColumnSummary,
    free: Array,
    has_intercept: Array,
    blocks: tuple[BlockSpec, ...],
    has_free_thresholds: Array | None,
) -> Basis:
    """The `free` columns, less their means where the predictor has a free intercept."""
    is_centered = has_free_thresholds
    if is_centered is None:
        flags = [block.has_intercept for block in blocks] or [has_intercept]
        is_later = jnp.arange(len(free)) > (get_first_indices(blocks) if blocks else 0)
        has_free_intercept = expand_to_coefficients(flags, blocks) & select_intercepts(free, blocks)
        is_centered = has_free_intercept & is_later
    shift = jnp.where(is_centered, summary.column_sums / jnp.maximum(summary.row_count, 1), 0.0)
    return Basis(shift, None, free, None, summary.row_count, blocks, has_free_thresholds)


def compute_centered_basis(
    summary: ColumnSummary,
    free: Array,
    has_intercept: Array,
    blocks: tuple[BlockSpec, ...] = (),
    has_free_thresholds: Array | None = None,
) -> Basis:
    """Subtract the column means and drop columns of zeros, which suffices for most designs."""
    is_kept = free if summary.column_abs_sums is None else free & (summary.column_abs_sums != 0)
    basis = _create_basis(summary, free, has_intercept, blocks, has_free_thresholds)
    squares = summary.column_squares * (1 + 1e-14) - summary.row_count * basis.shift**2
    return basis._replace(is_kept=is_kept, column_norms=jnp.sqrt(abs(squares)))


class _CholeskyQRState(NamedTuple):
    basis: Basis
    #: Estimates of the norms of the original columns.
    norms: Array
    pass_count: Array
    is_active: Array


def _scale_columns(summary: ColumnSummary, free: Array, *intercepts: Any) -> _CholeskyQRState:
    # From absolute values, since the squares of huge columns overflow.
    norms = summary.column_abs_sums / jnp.sqrt(jnp.maximum(summary.row_count, 1))
    is_kept = free & (norms > 0)
    matrix = jnp.diag(jnp.where(is_kept, 1 / norms, 0.0))
    basis = _create_basis(summary, free, *intercepts)
    basis = basis._replace(matrix=matrix, is_kept=is_kept, column_norms=jnp.ones(len(free)))
    return _CholeskyQRState(basis, norms, jnp.zeros((), int), is_kept.any())


def _compute_unweighted_gram(block: Any, basis: Basis) -> Array:
    design = change_basis(block, basis).design.cache_products()
    return design.compute_gram(jnp.where(block.is_present, 1.0, 0.0))


def _refine_basis(state: _CholeskyQRState, gram: Array) -> _CholeskyQRState:
    basis = state.basis
    gram = linalg.restrict_matrix(gram, basis.is_kept)
    squares = jnp.diagonal(gram)
    negligible = jnp.square(ALIAS_TOLERANCE * state.norms * jnp.diagonal(basis.matrix))
    factor, pivots = linalg.compute_inverse_cholesky(gram, negligible)
    # A residual norm below the rounding error of `squares` is not yet known to be negligible.
    is_resolved = negligible >= 100 * linalg.PIVOT_FLOOR * squares
    is_aliased = (pivots * squares <= negligible) & is_resolved
    is_kept = basis.is_kept & ~is_aliased
    matrix = jnp.where(is_kept[:, None] & is_kept[None], basis.matrix @ factor, 0.0)
    is_converged = ((pivots > 1e-3) & (is_kept == basis.is_kept)).all()
    pass_count = state.pass_count + 1
    is_active = ~is_converged & (pass_count < _MAX_PASS_COUNT) & jnp.isfinite(pivots).all()
    basis = basis._replace(matrix=matrix, is_kept=is_kept)
    return _CholeskyQRState(basis, state.norms, pass_count, is_active)


def compute_orthonormal_basis(
    rows: Rows,
    summary: ColumnSummary,
    free: Array,
    has_intercept: Array,
    blocks: tuple[BlockSpec, ...] = (),
    has_free_thresholds: Array | None = None,
) -> Basis:
    """Orthonormalise by repeated Cholesky QR, which needs only sums over rows.

    Each pass recovers about seven digits. Of two dependent columns, the later is aliased.
    """

    def run_pass(state: _CholeskyQRState) -> _CholeskyQRState:
        return rows.call(_refine_basis, state, rows.sum(_compute_unweighted_gram, state.basis))

    initial = rows.call(_scale_columns, summary, free, has_intercept, blocks, has_free_thresholds)
    return rows.while_loop(lambda state: state.is_active, run_pass, initial).basis

"""Small symmetric systems, eliminated across the batch axis instead of one by one."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdev.arrays import Array, PyTree, is_accelerator
from jaxdev.configuration import custom_jvp, with_standard_settings

#: A pivot below this fraction of its diagonal entry is rounding error.
PIVOT_FLOOR = 1e-13
# Smaller matrices gain nothing from LAPACK, whose threads stall when the cores are busy.
_MIN_LAPACK_SIZE = 65
_TINY = 1e-200
_MIN_UNROLLED_MEMBERS, _MAX_UNROLLED_STEPS = 4096, 16


class InverseCholesky(NamedTuple):
    """An upper-triangular `matrix` T with T' A T = I, so that T T' is the inverse of A.

    `pivots` are Cholesky's, relative to A's diagonal. Where one is not safely positive, T is
    the factor of a positive definite matrix near A, and no later column depends on that one.
    """

    matrix: Array
    pivots: Array


def _move_batch_last(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Under `vmap`, pass `function` its batch as a trailing axis, along which XLA vectorises."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    @with_standard_settings
    def rule(size: int, batched: list[bool], *arrays: Array) -> tuple[PyTree, PyTree]:
        moved = [
            jnp.moveaxis(a, 0, -1)
            if is_batched
            else jnp.broadcast_to(a[..., None], (*a.shape, size))
            for a, is_batched in zip(arrays, batched, strict=True)
        ]
        result = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), wrapped(*moved))
        return result, jax.tree.map(lambda _: True, result)

    return wrapped


def _eliminate(matrix: Array, floor: Array) -> InverseCholesky:
    """Gaussian elimination in place: rows above the pivot collect the inverse factor."""
    row, column = (lax.broadcasted_iota(jnp.int32, matrix.shape, axis) for axis in (0, 1))
    diagonal = abs(jnp.where(row == column, matrix, 0.0).sum(0)) + _TINY
    min_pivots = jnp.maximum(PIVOT_FLOOR * diagonal, floor)

    def eliminate_column(k: Array, tableau: Array) -> Array:
        pivot_row = lax.dynamic_index_in_dim(tableau, k, 0)
        pivot = lax.dynamic_index_in_dim(pivot_row, k, 1)
        is_usable = pivot > lax.dynamic_index_in_dim(min_pivots, k, 0)
        multipliers = pivot_row * jnp.where(is_usable, 1 / pivot, 0.0)
        pivot_column = lax.dynamic_index_in_dim(tableau, k, 1)
        updated = jnp.where(row == k, -multipliers, tableau - pivot_column * multipliers)
        return jnp.where(column > k, updated, tableau)

    step_count = len(matrix) - 1
    # On a GPU each step of a loop copies the tableau, whereas unrolled steps are fused.
    is_large = math.prod(matrix.shape[2:]) >= _MIN_UNROLLED_MEMBERS
    unroll = (
        is_large and step_count <= _MAX_UNROLLED_STEPS and is_accelerator(jax.default_backend())
    )
    tableau = matrix
    if step_count > 0:
        tableau = lax.fori_loop(0, step_count, eliminate_column, matrix, unroll=unroll)
    pivots = jnp.where(row == column, tableau, 0.0).sum(0)
    scale = 1 / jnp.sqrt(jnp.maximum(abs(pivots), min_pivots))
    unit_upper = jnp.where(row < column, tableau, (row == column).astype(tableau.dtype))
    return InverseCholesky(unit_upper * scale[None], pivots / diagonal)


def _factor_with_lapack(stacked: Array) -> tuple[Array, Array]:
    """Cholesky's lower factors of a stack of matrices, and their inverses."""

    def factor_one(matrix: Array) -> tuple[Array, Array]:
        lower = jnp.linalg.cholesky(matrix)
        identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1]), matrix.shape)
        return lower, lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)

    def factor_sequentially(stacked: Array) -> tuple[Array, Array]:
        results = lax.map(factor_one, stacked.reshape(-1, *stacked.shape[-2:]))
        return jax.tree.map(lambda part: part.reshape(stacked.shape), results)

    # On a CPU a batched call waits for XLA's threads, which may all be waiting in such calls.
    return lax.platform_dependent(stacked, cpu=factor_sequentially, default=factor_one)


def _factor(matrix: Array, floor: Array) -> InverseCholesky:
    if len(matrix) < _MIN_LAPACK_SIZE:
        return _eliminate(matrix, floor)
    stacked = jnp.moveaxis(matrix, (0, 1), (-2, -1))
    lower, inverse = _factor_with_lapack(stacked)
    pivots = jnp.diagonal(lower, 0, -2, -1) ** 2 / jnp.diagonal(stacked, 0, -2, -1)
    factor = InverseCholesky(jnp.moveaxis(inverse, (-1, -2), (0, 1)), jnp.moveaxis(pivots, -1, 0))
    is_above_floor = jnp.moveaxis(jnp.diagonal(lower, 0, -2, -1), -1, 0) ** 2 > floor
    has_valid_pivots = (is_above_floor & (factor.pivots > PIVOT_FLOOR)).all(0)
    is_valid = has_valid_pivots | ~jnp.isfinite(matrix).all((0, 1))

    def repeat_by_elimination() -> InverseCholesky:
        pairs = zip(factor, _eliminate(matrix, floor), strict=True)
        parts = (jnp.where(jnp.broadcast_to(is_valid, a.shape), a, b) for a, b in pairs)
        return InverseCholesky(*parts)

    return lax.cond(is_valid.all(), lambda: factor, repeat_by_elimination)


def _solve(matrix: Array, vector: Array) -> tuple[Array, Array]:
    factor, pivots = _factor(matrix, 0.0)
    whitened = (factor * vector[:, None]).sum(0)
    return (factor * whitened[None]).sum(1), pivots.min(0, initial=1.0)


_inverse_cholesky = custom_jvp(functools.partial(_move_batch_last(_factor)))


@_inverse_cholesky.defjvp
def _differentiate_inverse_cholesky(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[InverseCholesky, InverseCholesky]:
    """Differentiate T' A T = I, keeping T upper triangular."""
    factor = _inverse_cholesky(*primals)
    change = factor.matrix.T @ tangents[0] @ factor.matrix
    upper = jnp.triu(change) - jnp.diag(jnp.diagonal(change)) / 2
    return factor, InverseCholesky(-factor.matrix @ upper, jnp.zeros_like(factor.pivots))


#: The solution of A x = b, with A modified as in `InverseCholesky`, and the smallest pivot.
solve_symmetric: Callable[[Array, Array], tuple[Array, Array]] = _move_batch_last(_solve)


def compute_inverse_cholesky(matrix: Array, floor: Array = 0.0) -> InverseCholesky:
    """The factor of a symmetric matrix. A pivot below its column's `floor` is not used either."""
    return _inverse_cholesky(matrix, jnp.broadcast_to(floor, len(matrix)))


def restrict_matrix(matrix: Array, free: Array) -> Array:
    """`matrix` with the rows and columns that are not `free` replaced by the identity's."""
    return jnp.where(free[:, None] & free[None], matrix, jnp.eye(len(free)))


def unpack_symmetric(upper: Array, size: int) -> Array:
    """The symmetric matrix whose upper triangle, row by row, is `upper`."""
    indices = np.zeros((size, size), np.int32)
    indices[np.triu_indices(size)] = np.arange(len(upper))
    return upper[np.maximum(indices, indices.T)]


def multiply_small(left: Array, right: Array) -> Array:
    """`left @ right` for a few vectors, without one library call for each member of a batch."""
    if right.ndim == 1:
        return (left * jnp.broadcast_to(right, left.shape)).sum(-1)
    return (left[..., None] * jnp.broadcast_to(right, (*left.shape, right.shape[1]))).sum(-2)

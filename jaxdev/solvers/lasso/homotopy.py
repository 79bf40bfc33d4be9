"""Solve a chain of L1-penalised quadratic problems exactly, by homotopy from each to the next.

The problems share a Hessian H. Along the straight line between two of them the solution is
piecewise linear, and each breakpoint is one pivot of the sweep operator.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdev.arrays import Array
from jaxdev.design.gram import copy_transpose

Carry = TypeVar("Carry")
Pair = tuple[Array, Array]

# A dependent column gets this pivot, so that its entry soon makes another column leave.
_MIN_PIVOT = 1e-13
# Every pivot updates the problems of one group, and every group reads the whole tableau.
_MAX_GROUP_SIZE = 12
_MAX_PENDING_PIVOTS = 96


class Tableau(NamedTuple):
    """H at unit diagonal, swept on the active columns, with 2 added to their diagonal entries.

    That addition makes every pivot, entering or leaving, the subtraction of one outer product.
    """

    matrix: Array
    #: The factors of the rows and columns of H.
    scale: Array
    #: A scaled point whose non-zero entries are the active ones.
    point: Array


def _take(array: Array, index: Array, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


class _LazyMatrix(NamedTuple):
    """`base - rows' diag(reciprocals) rows`: a matrix with pending pivots, applied in batches."""

    base: Array
    rows: Array
    reciprocals: Array
    pending_count: Array

    @classmethod
    def from_array(cls, base: Array) -> "_LazyMatrix":
        capacity = min(max(len(base) // 4, 8), _MAX_PENDING_PIVOTS)
        return cls(base, jnp.zeros((capacity, len(base))), jnp.zeros(capacity), jnp.zeros((), int))

    def compute_row(self, index: Array) -> Array:
        return _take(self.base, index) - (_take(self.rows, index, 1) * self.reciprocals) @ self.rows

    def rmatvec(self, vectors: Array) -> Array:
        product = vectors @ self.base
        return product - (jnp.inner(vectors, self.rows) * self.reciprocals[None]) @ self.rows

    def add_pivot(self, row: Array, reciprocal: Array) -> "_LazyMatrix":
        index = self.pending_count
        rows = lax.dynamic_update_index_in_dim(self.rows, row, index, 0)
        reciprocals = lax.dynamic_update_index_in_dim(self.reciprocals, reciprocal, index, 0)
        return _LazyMatrix(self.base, rows, reciprocals, index + (reciprocal != 0))

    def apply_pivots(self) -> "_LazyMatrix":
        base, rows, reciprocals, count = self
        base -= copy_transpose(rows * reciprocals[:, None]) @ rows
        return _LazyMatrix(base, rows, jnp.zeros_like(reciprocals), 0 * count)


def _pivot_while(
    is_active: Callable[[Carry], Array],
    pivot: Callable[[Carry, _LazyMatrix], tuple[Carry, _LazyMatrix]],
    state: tuple[Carry, _LazyMatrix],
    *,
    flush: bool = False,
) -> tuple[Carry, _LazyMatrix]:
    """Repeat `pivot(carry, matrix)`. With `flush`, no pivot is left pending."""
    capacity = len(state[1].rows)
    min_count = 1 if flush else capacity

    def run_batch(state: tuple[Carry, _LazyMatrix]) -> tuple[Carry, _LazyMatrix]:
        # JAX treats `base`, which `pivot` returns unchanged, as a constant of this loop.
        carry, matrix = lax.while_loop(
            lambda pair: is_active(pair[0]) & (pair[1].pending_count < capacity),
            lambda pair: pivot(*pair),
            state,
        )
        # This loop runs at most once. Unlike a `cond`, it does not copy the matrix.
        return carry, lax.while_loop(
            lambda matrix: matrix.pending_count >= min_count, _LazyMatrix.apply_pivots, matrix
        )

    return lax.while_loop(lambda state: is_active(state[0]), run_batch, state)


def build_tableau(hessian: Array, point: Array) -> Tableau:
    """The tableau on the support of `point`, less any column that depends on earlier ones."""
    diagonal, columns = jnp.diagonal(hessian), jnp.arange(len(point))
    scale = lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1.0))

    def find_nonzero(first: Array) -> Array:
        return jnp.where((point != 0) & (columns >= first), columns, len(point)).min()

    def pivot(carry: Pair, matrix: _LazyMatrix) -> tuple[Pair, _LazyMatrix]:
        column, is_kept = carry
        row, is_pivot = matrix.compute_row(column), columns == column
        is_valid = _take(row, column) > _MIN_PIVOT
        matrix = matrix.add_pivot(row - is_pivot, jnp.where(is_valid, 1 / _take(row, column), 0.0))
        return (find_nonzero(column + 1), is_kept | (is_pivot & is_valid)), matrix

    matrix = _LazyMatrix.from_array(hessian * scale[:, None] * scale[None])
    state = (find_nonzero(0), columns < 0), matrix
    (_, is_kept), matrix = _pivot_while(lambda c: c[0] < len(point), pivot, state, flush=True)
    return Tableau(matrix.base, scale, jnp.where(is_kept, point / scale, 0.0))


def _find_minimum(values: Array) -> Pair:
    """The smallest absolute value, to twelve digits, and its index.

    Positive floats are ordered as their bits are, so one vectorised `min` finds both.
    """
    index_mask = (1 << (len(values) - 1).bit_length()) - 1
    bits = lax.bitcast_convert_type(abs(values), jnp.int64)
    minimum = (bits & ~index_mask | jnp.arange(len(values))).min()
    return lax.bitcast_convert_type(minimum & ~index_mask, values.dtype), minimum & index_mask


class _Group(NamedTuple):
    """Some of the problems, in the tableau's scale, with one row each."""

    points: Array
    gradients: Array
    lambdas: Array
    slack: Array


class _Homotopy(NamedTuple):
    """A column's value is its coefficient if it is active, and else its negative gradient."""

    #: One row per problem, under the current signs. The first `solved_count` rows are solutions.
    values: Array
    solved_count: Array
    #: The values and the lambda at the last breakpoint.
    current: Array
    lam: Array
    #: 0 for an inactive column.
    signs: Array
    pivot_count: Array


_State = tuple[_Homotopy, _LazyMatrix]


def solve_chain(
    tableau: Tableau, points: Array, gradients: Array, lambdas: Array, weights: Array, slack: Array
) -> Array:
    """For each row k, the b that minimises d'Hd / 2 + gradients[k]'d + lambdas[k] weights'|b|.

    Here d = b - points[k]. A column stays at 0 while its gradient exceeds its bound by at most
    `slack[k]`. If the pivots cycle, the remaining rows are NaN.
    """
    problem_count, scale = len(points), tableau.scale
    group_count = -(-problem_count // _MAX_GROUP_SIZE)
    size = -(-problem_count // group_count)
    # The last problem is repeated to fill the last group.
    indices = np.minimum(np.arange(group_count * size), problem_count - 1).reshape(-1, size)
    problems = _Group(points / scale[None], gradients * scale[None], lambdas, slack * scale[None])
    weights, zero = weights * scale, jnp.zeros((), int)
    max_pivots = 12 * len(scale) + problem_count + 50

    def solve_group(state: _State, group: _Group) -> tuple[_State, Array]:
        homotopy, matrix = state
        values = _compute_values(group, homotopy.signs, matrix, weights)
        state = _pivot_while(
            lambda carry: (carry.solved_count < size) & (carry.pivot_count < max_pivots),
            lambda carry, matrix: _advance_to_breakpoint(carry, matrix, group, weights),
            (homotopy._replace(values=values, solved_count=zero), matrix),
        )
        is_solved = jnp.arange(size) < state[0].solved_count
        return state, jnp.where(is_solved[:, None], state[0].values * scale[None], jnp.nan)

    start = _Homotopy(points[:size], zero, tableau.point, lambdas[0], jnp.sign(tableau.point), zero)
    state = start, _LazyMatrix.from_array(tableau.matrix)
    if group_count == 1:
        return solve_group(state, problems)[1]
    solutions = lax.scan(solve_group, state, jax.tree.map(lambda a: a[indices], problems))[1]
    return solutions.reshape(-1, len(scale))[:problem_count]


def _compute_values(group: _Group, signs: Array, matrix: _LazyMatrix, weights: Array) -> Array:
    """Each problem's values under these signs, on which `matrix` is swept."""
    is_active = (signs != 0)[None]
    residual = -group.gradients - group.lambdas[:, None] * (weights * signs)[None]
    # Solving for the step makes repeated calls an iterative refinement of the tableau's rounding.
    step = matrix.rmatvec(jnp.where(is_active, -residual, group.points))
    return jnp.where(is_active, group.points + 2 * residual, residual) + step


def _advance_to_breakpoint(
    state: _Homotopy, matrix: _LazyMatrix, group: _Group, weights: Array
) -> _State:
    """Pass the problems that the current signs solve, and pivot if one remains."""
    values, signs, lambdas = state.values, state.signs, group.lambdas
    indices, columns, is_active = jnp.arange(len(values)), jnp.arange(len(signs)), signs != 0
    # An unpenalised coefficient has no breakpoint at zero.
    has_wrong_sign = jnp.where(weights > 0, signs, 0.0)[None] * values < 0
    exceeds_bound = abs(values) > lambdas[:, None] * weights[None] + group.slack
    violations = jnp.where(is_active[None], has_wrong_sign, exceeds_bound).astype(jnp.float32)
    has_violation = jnp.dot(violations, jnp.ones_like(violations[0]), precision="highest") > 0
    count = jnp.where(has_violation & (indices >= state.solved_count), indices, len(values)).min()
    needs_pivot, has_advanced = count < len(values), count > state.solved_count

    current = jnp.where(has_advanced, _take(values, count - 1), state.current)
    lam = jnp.where(has_advanced, _take(lambdas, count - 1), state.lam)
    target, target_lam = _take(values, count), _take(lambdas, count)
    new_signs = jnp.where(is_active, signs, jnp.sign(target))

    def compute_margins(values: Array, lam: Array) -> Array:
        return jnp.where(is_active, new_signs * values, lam * weights - new_signs * values)

    margins = jnp.maximum(compute_margins(current, lam), 0.0)
    fractions = margins / (margins - compute_margins(target, target_lam))
    fraction, column = _find_minimum(jnp.where(_take(violations, count) > 0, fractions, 1.5))
    fraction, is_pivot = jnp.where(needs_pivot, fraction, 0.0), (columns == column) & needs_pivot
    current, lam = current + fraction * (target - current), lam + fraction * (target_lam - lam)

    row, is_leaving = matrix.compute_row(column), _take(is_active, column)
    bound = _take(weights * new_signs, column)
    diagonal = _take(row, column)
    pivot = jnp.where(is_leaving, diagonal - 2, jnp.maximum(diagonal, _MIN_PIVOT))
    reciprocal = jnp.where(needs_pivot, 1 / pivot, 0.0)
    steps = (_take(values, column, 1) - jnp.where(is_leaving, 0.0, lambdas * bound)) * reciprocal
    pivot_values = jnp.where(is_leaving, lambdas * bound - steps, steps)
    updated = jnp.where(is_pivot[None], pivot_values[:, None], values - steps[:, None] * row[None])
    solutions = jnp.where((indices < state.solved_count)[:, None] | is_active[None], values, 0.0)
    values = jnp.where((indices < count)[:, None], solutions, updated)
    current = jnp.where(is_pivot, jnp.where(is_leaving, lam * bound, 0.0), current)
    signs = jnp.where(is_pivot, jnp.where(is_leaving, 0.0, new_signs), signs)
    state = _Homotopy(values, count, current, lam, signs, state.pivot_count + 1)
    return state, matrix.add_pivot(row - is_pivot, reciprocal)

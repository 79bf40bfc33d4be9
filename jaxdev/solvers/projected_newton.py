"""A multistart projected Newton method, for small nonconvex objectives with box constraints.

A point is a list of parts. The first may be a vector, and the others are scalars. Under `vmap` a
scalar becomes one contiguous vector, so a step on a few of them takes few vector operations. Each
member runs its starts consecutively in a single loop, independently of the other members.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxdev.arrays import Array, select_tree
from jaxdev.numerics.linalg import PIVOT_FLOOR, compute_inverse_cholesky, restrict_matrix
from jaxdev.solvers.newton import STEP_NORM_TOLERANCE, Outcome

PartitionedPoint = list[Array]
#: The objective, its gradient, and the upper triangle of its Hessian, part by part.
PartitionedEvaluation = tuple[Array, PartitionedPoint, dict[tuple[int, int], Array]]
_Solve = Callable[[Array], Array]

_TIE_TOLERANCE = 1e-9
_FLAT_DECREMENT = 1e-11
# Under divergence a step gains about twice the next decrement. Near a minimum it gains far more.
_MIN_CONVERGENCE_RATIO = 10.0
# A point is near the best minimum if its objective is higher by less than this.
_MAX_NEAR_GAP = 0.1
_FRACTION_TO_BOUNDARY = 0.5
# A step that reduces the distance to the best minimum by this factor converges to that minimum.
_MAX_DISTANCE_RATIO = 0.25
_UNITS_PER_RANGE = 4
_MAX_STALLED_ITERATIONS = 18
_BACKTRACKING_FACTOR = 0.3
# A concave region extends further than its curvature implies, so steps there are longer.
_CONCAVE_STEP_FACTOR = 2.0


class BoxSettings(NamedTuple):
    """The settings of a search. The parts without bounds come first."""

    free: PartitionedPoint
    #: For each part without bounds, the predictor step norm of a unit step.
    predictor_scale: PartitionedPoint
    bounds: Sequence[tuple[float, float]]
    tol: Array
    max_iter: Array


class LocalMinimum(NamedTuple):
    """The result of one search."""

    point: PartitionedPoint
    value: Array
    outcome: Array
    iterations: Array


class MultistartSearch(NamedTuple):
    """The current search's best point and trial point, and the best result of earlier searches."""

    point: PartitionedPoint
    value: Array
    trial: PartitionedPoint
    iterations: Array
    best: LocalMinimum


def _materialize_flag(flag: Array) -> Array:
    """`flag`, computed once. XLA duplicates a cheap operation for each use, but never a sqrt."""
    return jnp.sqrt(flag.astype(float)) > 0


def select_better_minimum(best: LocalMinimum, other: LocalMinimum) -> LocalMinimum:
    """The lower minimum. A failed search must be lower than a successful one by 1e-6."""
    has_other_failed, has_best_failed = (m.outcome == Outcome.FAILED.value for m in (other, best))
    failure_margin = jnp.where(has_other_failed, 1e-6, -1e-6)
    margin = jnp.where(has_other_failed == has_best_failed, _TIE_TOLERANCE, failure_margin)
    return select_tree(_materialize_flag(other.value < best.value - margin), other, best)


class _Elimination:
    """Gaussian elimination of the Newton equations, one part at a time."""

    def __init__(self, evaluation: PartitionedEvaluation) -> None:
        _, gradient, self.hessian = evaluation
        self.gradient, self.schur = list(gradient), dict(self.hessian)
        self.solvers: list[_Solve] = []
        self.is_convex = jnp.array(True)

    def invert_pivot(self, i: int, free: Array) -> tuple[_Solve, Array]:
        """Division by pivot `i`, modified to be positive, and whether it was positive already."""
        pivot = self.schur[i, i]
        if pivot.ndim:
            factor, pivots = compute_inverse_cholesky(restrict_matrix(pivot, free))
            is_positive = (pivots > PIVOT_FLOOR).all()
            return lambda v: factor @ (jnp.where(free, v, 0.0) @ factor), is_positive
        min_pivot = PIVOT_FLOOR * abs(self.hessian[i, i]) + 1e-100
        modified_pivot = jnp.maximum(jnp.maximum(pivot, -pivot / _CONCAVE_STEP_FACTOR), min_pivot)
        inverse = jnp.where(free, 1 / modified_pivot, 0.0)
        return lambda v: inverse * v, (pivot > min_pivot) | ~free

    def eliminate_part(self, i: int, free: Array) -> None:
        solve, is_positive = self.invert_pivot(i, free)
        self.solvers.append(solve)
        self.is_convex &= is_positive
        for j in range(i + 1, len(self.gradient)):
            multiplier = solve(self.schur[i, j])
            self.gradient[j] -= (multiplier * self.gradient[i]).sum()
            for k in range(j, len(self.gradient)):
                self.schur[j, k] -= (multiplier * self.schur[i, k]).sum()

    def back_substitute(self, parts: range, step: dict[int, Array]) -> dict[int, Array]:
        """`step`, extended by the optimal steps of the earlier `parts`."""
        for i in reversed(parts):
            gradient = self.gradient[i] + sum(self.schur[i, j] * step[j] for j in step)
            step = {i: -self.solvers[i](gradient)} | step
        return step


def _compute_direction(
    point: PartitionedPoint, evaluation: PartitionedEvaluation, box: BoxSettings, fraction: Array
) -> tuple[PartitionedPoint, Array, Array, Array]:
    """The step, its decrement, whether the Hessian is positive definite, and `is_exact`.

    A bounded part covers at most `fraction` of its distance to a bound.
    """
    system, first = _Elimination(evaluation), len(box.predictor_scale)
    for i in range(first):
        system.eliminate_part(i, box.free[i])
    free, limits, coordinate_steps = {}, {}, {}
    for i, (low, high) in enumerate(box.bounds, first):
        free[i] = box.free[i] & jnp.where(system.gradient[i] > 0, point[i] > low, point[i] < high)
        limits[i] = fraction * (low - point[i]), fraction * (high - point[i])
        solve, _ = system.invert_pivot(i, free[i])
        coordinate_steps[i] = jnp.clip(-solve(system.gradient[i]), *limits[i])
    for i, is_free in free.items():
        system.eliminate_part(i, is_free)
    joint_steps, is_clipped = system.back_substitute(range(first, len(point)), {}), jnp.array(False)
    for i, (low, high) in limits.items():
        is_clipped |= (joint_steps[i] < low) | (joint_steps[i] > high)
    # A clipped joint step need not be a descent direction, but clipped coordinate steps are.
    is_exact = system.is_convex & ~is_clipped
    bounded_steps = select_tree(is_exact, joint_steps, coordinate_steps)
    step = list(system.back_substitute(range(first), bounded_steps).values())
    decrement = -sum((a * b).sum() for a, b in zip(evaluation[1], step, strict=True))
    return step, decrement, system.is_convex, is_exact


def _take_step(
    point: PartitionedPoint, step: PartitionedPoint, box: BoxSettings
) -> PartitionedPoint:
    """`point + step`, with a limit on the length, since a saturated curve has no curvature."""
    first = len(box.predictor_scale)
    step_norm, point_norm = (sum(abs(part).sum() for part in v[:first]) for v in (step, point))
    excess = jnp.maximum(step_norm / (3 + 0.4 * point_norm), 1.0)
    trial = [part + change / excess for part, change in zip(point, step, strict=True)]
    for i, (low, high) in enumerate(box.bounds, first):
        # A part within rounding error of a bound is projected onto it.
        margin = 1e-13 * (high - low)
        below_high = jnp.where(trial[i] > high - margin, high, trial[i])
        trial[i] = jnp.where(trial[i] < low + margin, low, below_high)
    return trial


def _compute_distance(a: PartitionedPoint, b: PartitionedPoint, box: BoxSettings) -> Array:
    units = [1.0] * len(box.predictor_scale)
    units += [(high - low) / _UNITS_PER_RANGE for low, high in box.bounds]
    return sum(abs(x - y).sum() * (1 / unit) for x, y, unit in zip(a, b, units, strict=True))


def advance_search(
    search: MultistartSearch,
    evaluation: PartitionedEvaluation,
    box: BoxSettings,
    next_start: PartitionedPoint,
    pruning_decrement: Array,
) -> tuple[MultistartSearch, Array, Array]:
    """One iteration: the new state, whether a search ended, and whether it ended without failure.

    A search is pruned once its decrement is below `pruning_decrement` and predicts no new best
    value, or once it converges to the best point again.
    """
    value, gap = evaluation[0], evaluation[0] - search.best.value
    # A full step onto a bound from a distant point would miss a minimum just inside the bound.
    fraction = jnp.where(gap > _MAX_NEAR_GAP, _FRACTION_TO_BOUNDARY, 1.0)
    direction = _compute_direction(search.trial, evaluation, box, fraction)
    step, decrement, is_convex, is_exact = direction
    next_trial = _take_step(search.trial, step, box)
    is_descent = value <= search.value + 1e-13 * abs(value)
    is_accepted = _materialize_flag(is_descent & jnp.isfinite(value + decrement))

    scaled_step = (a * b for a, b in zip(step, box.predictor_scale, strict=False))
    is_short = sum(jnp.square(part).sum() for part in scaled_step) <= STEP_NORM_TOLERANCE**2
    is_optimal = _materialize_flag(is_accepted & is_exact & (decrement <= box.tol) & is_short)
    is_converging = is_exact & (search.value - value > _MIN_CONVERGENCE_RATIO * decrement)
    is_unbounded = is_accepted & (abs(decrement) <= _FLAT_DECREMENT) & ~is_converging
    has_failed = (search.iterations >= box.max_iter) | (~is_accepted & (search.iterations == 0))

    max_gain = jnp.where(is_exact, 0.55, 2.5) * decrement
    is_dominated = (decrement < pruning_decrement) & (gap > max_gain)
    after = _compute_distance(next_trial, search.best.point, box)
    before = _compute_distance(search.trial, search.best.point, box)
    is_duplicate = is_exact & (after < _MAX_DISTANCE_RATIO * before)
    is_duplicate = is_duplicate & (gap > 0) & (gap < _MAX_NEAR_GAP)
    is_stalled = (search.iterations >= _MAX_STALLED_ITERATIONS) & (search.value > search.best.value)
    is_pruned = (is_accepted & is_convex & (is_dominated | is_duplicate)) | is_stalled

    point, value = select_tree(is_accepted, (search.trial, value), (search.point, search.value))
    pairs = zip(search.point, search.trial, strict=True)
    shorter_trial = [a + _BACKTRACKING_FACTOR * (b - a) for a, b in pairs]
    trial = select_tree(is_accepted, next_trial, shorter_trial)
    outcome = jnp.where(is_unbounded, Outcome.UNBOUNDED.value, Outcome.FAILED.value)
    final_value = jnp.where(is_unbounded | has_failed, value, jnp.inf)
    minimum = LocalMinimum(
        # The last step squares the error, and needs no line search.
        select_tree(is_optimal, trial, point),
        jnp.where(is_optimal, value - decrement / 2, final_value),
        jnp.where(is_optimal, Outcome.OPTIMAL.value, outcome),
        search.iterations + 1,
    )
    has_succeeded = _materialize_flag(is_optimal | is_unbounded | is_pruned)
    has_ended = has_succeeded | has_failed
    search = MultistartSearch(
        point,
        jnp.where(has_ended, jnp.inf, value),
        select_tree(has_ended, next_start, trial),
        jnp.where(has_ended, 0, search.iterations + 1),
        select_better_minimum(search.best, minimum),
    )
    return search, has_ended, has_succeeded

"""Newton's method with a backtracking line search, as pure steps.

A driver alternates `evaluate(state.trial, state.use_modified_hessian)` and `advance_state`. A full
step and a shortened one need the same pass over the data, so the members of a batch never wait for
each other's line searches.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxdev.arrays import Array, PyTree, select_tree
from jaxdev.numerics.linalg import PIVOT_FLOOR, restrict_matrix, solve_symmetric

_ARMIJO_FRACTION = 1e-4
# A relative increase of the objective below this may be rounding error in the predictor.
_VALUE_TOLERANCE = 1e-7
# The typical rounding error of a decrement, as a fraction of its bound.
_TYPICAL_ROUNDING_FRACTION = 1e-3
_SINGULAR_TOLERANCE_FACTOR = 1e-2
_MAX_BACKTRACKS = 50
_MAX_MODIFIED_ITERATIONS = 12
# Under separation the Newton decrement tends to 0 while the predictor step norm stays near 1.
STEP_NORM_TOLERANCE = 3e-3
_FLAT_DECREMENT = 1e-4
_MAX_FLAT_STEPS = 22
# After that many steps a diverging search's decrement is far below this; a slow one's is not.
_DIVERGENCE_TOLERANCE = 1e-6


class Outcome(enum.IntEnum):
    """Why a search ended."""

    RUNNING = 0
    OPTIMAL = 1
    UNBOUNDED = 2
    FAILED = 3


class Evaluation(NamedTuple):
    """The objective at a point. `scale` estimates its dispersion, and is 0 if it has none."""

    value: Array
    gradient: Array
    #: In the form that the `linear_solver` takes.
    hessian: PyTree
    scale: Array


class LinearSolution(NamedTuple):
    """The solution of a Newton system in the free parameters; the others get 0."""

    direction: Array
    #: The smallest pivot relative to its diagonal entry. It is negative if H is indefinite.
    min_pivot: Array
    hessian_diagonal: Array


def solve_dense(hessian: Array, vector: Array, free: Array) -> LinearSolution:
    """The default linear solver: a modified Cholesky factorisation of a dense Hessian."""
    direction, min_pivot = solve_symmetric(restrict_matrix(hessian, free), vector)
    return LinearSolution(direction, min_pivot, jnp.diagonal(hessian))


class Settings(NamedTuple):
    """What the search knows of its problem. The first four have one entry per parameter."""

    free: Array
    #: The predictor step norm of a unit step, for a parameter that can diverge; else 0.
    predictor_scale: Array
    #: A parameter's rounding error, divided by the machine epsilon.
    magnitude: Array
    max_step: Array
    #: The size of one unit of log-likelihood in an objective without a dispersion.
    scale: Array
    tol: Array
    max_iter: Array
    max_evaluations: Array
    #: An objective that still falls steeply beyond these limits has no minimum.
    lower_limit: Array = -jnp.inf
    upper_limit: Array = jnp.inf
    #: Nor has one at whose optimum rounding the parameters changes the decrement by more than this.
    max_rounding_error: Array = jnp.inf
    #: A pytree with the signature of `solve_dense`.
    linear_solver: Callable[[PyTree, Array, Array], LinearSolution] = Partial(solve_dense)


class State(NamedTuple):
    """The best point so far, and the step that is being tried from it."""

    point: Array
    value: Array
    direction: Array
    decrement: Array
    step_size: Array
    trial: Array
    #: Requests a positive definite substitute, after an indefinite Hessian.
    use_modified_hessian: Array
    min_scale: Array
    iterations: Array
    evaluations: Array
    backtracks: Array
    flat_steps: Array
    outcome: Array


#: A Newton direction, its decrement, the smallest pivot, and the decrement's rounding error bound.
_Step = tuple[Array, Array, Array, Array]
#: The first state of a search, and its settings.
SearchStart = tuple[State, Settings]


@jax.jit
def initialize_state(
    start: Array, fallback: Array, fallback_value: Array, is_valid: Array
) -> State:
    """Try `start`, and backtrack towards `fallback` while it is infeasible or worse than that."""
    start = jnp.where(jnp.isfinite(start).all(), start, fallback)
    zero, count = jnp.zeros(()), jnp.zeros((), jnp.int32)
    return State(
        point=fallback,
        value=jnp.where(jnp.isfinite(fallback_value), fallback_value, jnp.inf) + zero,
        direction=start - fallback,
        decrement=zero,
        step_size=zero + 1,
        trial=start,
        use_modified_hessian=jnp.zeros((), bool),
        min_scale=zero,
        iterations=count,
        evaluations=count,
        backtracks=count,
        flat_steps=count,
        outcome=jnp.where(is_valid, Outcome.RUNNING, Outcome.FAILED).astype(jnp.int32),
    )


def is_running(state: State) -> Array:
    """Whether the search needs another evaluation."""
    return state.outcome == Outcome.RUNNING.value


def fail_if(condition: Array, state: State) -> State:
    """`state`, with the outcome `FAILED` where `condition` holds."""
    return state._replace(outcome=jnp.where(condition, Outcome.FAILED.value, state.outcome))


@jax.jit
def advance_state(
    state: State, evaluation: Evaluation, settings: Settings, preconditioner: Array = None
) -> State:
    """Accept the trial point and compute the next direction, or shorten the step.

    With a `preconditioner`, the derivatives are along its columns, so the Hessian is near I.
    """
    gradient = jnp.where(settings.free, evaluation.gradient, 0.0)
    solution = settings.linear_solver(evaluation.hessian, -gradient, settings.free)
    direction, min_pivot, diagonal = solution
    decrement = -(gradient * direction).sum()
    curvature, directional_derivative = abs(diagonal), (gradient * state.direction).sum()
    if preconditioner is not None:
        direction, curvature, directional_derivative = preconditioner @ direction, 1.0, jnp.nan
    resolution = 1e-14 * (abs(state.trial) + settings.magnitude)
    rounding_bound = jnp.where(settings.free, curvature * resolution**2, 0.0).sum()
    rounding = 1e-13 * abs(evaluation.value) + 1e-11 * (evaluation.scale + settings.scale)
    required_value = state.value - _ARMIJO_FRACTION * state.step_size * state.decrement + rounding
    is_finite = jnp.isfinite(evaluation.value) & jnp.isfinite(decrement)
    # Rounding in the predictor can hide a small gain, which the directional derivatives show.
    value_tolerance = _VALUE_TOLERANCE * (abs(evaluation.value) + settings.scale)
    is_close = evaluation.value <= state.value + value_tolerance
    is_descent = evaluation.value <= required_value
    is_descent |= is_close & (directional_derivative < state.decrement / 2)
    is_accepted = is_finite & (is_descent | (state.step_size == 0))
    step = direction, decrement, min_pivot, rounding_bound
    accepted = _accept_trial(state, evaluation, settings, step)
    rejected = _backtrack(state, evaluation.value, directional_derivative)
    new, evaluations = select_tree(is_accepted, accepted, rejected), state.evaluations + 1
    is_exhausted = is_running(new) & (evaluations >= settings.max_evaluations)
    return fail_if(is_exhausted, new._replace(evaluations=evaluations))


def _accept_trial(state: State, evaluation: Evaluation, settings: Settings, step: _Step) -> State:
    direction, decrement, min_pivot, rounding_bound = step
    # An estimated scale vanishes in a perfect fit, and the tolerance must not vanish with it.
    min_scale = jnp.where(state.min_scale > 0, state.min_scale, 1e-8 * evaluation.scale)
    scale = evaluation.scale + min_scale + settings.scale
    is_indefinite = min_pivot < -1e-9
    is_singular = (min_pivot <= PIVOT_FLOOR) & ~is_indefinite
    squared_step_norm = jnp.square(direction * settings.predictor_scale).sum()
    is_moving = squared_step_norm > STEP_NORM_TOLERANCE**2
    can_diverge = (settings.predictor_scale > 0).any()

    is_flat = (decrement <= _FLAT_DECREMENT * scale) & (is_moving | is_singular) & can_diverge
    flat_steps = jnp.where(is_flat, state.flat_steps + 1, 0)
    is_exact = ~state.use_modified_hessian & ~is_indefinite
    # In a perfect fit the residual of one tiny mean is the whole scale, so the floor is lower.
    tolerance_scale = evaluation.scale + 1e-6 * min_scale + settings.scale
    # While the decrement still halves, one stiff direction's rounding must not end the search.
    rounding_fraction = jnp.where(decrement < state.decrement / 2, _TYPICAL_ROUNDING_FRACTION, 1.0)
    tolerance = settings.tol * tolerance_scale + rounding_fraction * rounding_bound
    # A pivot that was raised to its floor understates the decrement.
    tolerance *= jnp.where(is_singular, _SINGULAR_TOLERANCE_FACTOR, 1.0)
    is_optimal = is_exact & ~is_flat & ~is_moving & (decrement <= tolerance)
    # At a finite optimum the step norm tends to 0 too, so it scales the threshold.
    step_factor = jnp.where(is_singular, 1.0, jnp.minimum(squared_step_norm, 1.0))
    threshold = _DIVERGENCE_TOLERANCE * step_factor * scale + rounding_bound
    is_unbounded = (flat_steps >= _MAX_FLAT_STEPS) & (decrement <= threshold)
    is_unbounded |= is_flat & is_singular & (decrement <= 1e-13 * scale)
    is_below, is_above = state.trial < settings.lower_limit, state.trial > settings.upper_limit
    is_beyond_limit = settings.free & jnp.where(evaluation.gradient > 0, is_below, is_above)
    is_unbounded |= (is_beyond_limit & (abs(evaluation.gradient) > 1e-3 * scale)).any()
    is_collapsed = is_optimal & (rounding_bound > settings.max_rounding_error)
    is_optimal, is_unbounded = is_optimal & ~is_collapsed, is_unbounded | is_collapsed
    # Modified Hessians converge slowly along a curved ridge, so a long search alternates.
    use_exact_hessian = (state.iterations > _MAX_MODIFIED_ITERATIONS) & (state.iterations & 1 == 1)
    needs_retry = is_indefinite & ~state.use_modified_hessian & ~use_exact_hessian
    is_exhausted = state.iterations >= settings.max_iter
    outcome = jnp.where(is_exhausted, Outcome.FAILED.value, Outcome.RUNNING.value)
    outcome = jnp.where(is_unbounded, Outcome.UNBOUNDED.value, outcome)
    outcome = jnp.where(is_optimal, Outcome.OPTIMAL.value, outcome).astype(jnp.int32)

    step_ratio = (abs(direction) / settings.max_step).max(initial=1.0)
    step_size = jnp.where(needs_retry, 0.0, 1 / step_ratio)
    trial = state.trial + step_size * direction
    # The last step squares the error, and needs no line search.
    point = jnp.where(is_optimal & ~is_singular, trial, state.trial)
    return State(
        point=point,
        value=evaluation.value,
        direction=direction,
        decrement=decrement,
        step_size=step_size,
        trial=trial,
        use_modified_hessian=needs_retry,
        min_scale=min_scale,
        iterations=state.iterations + (~needs_retry & ~is_exhausted),
        evaluations=state.evaluations,
        backtracks=jnp.zeros_like(state.backtracks),
        flat_steps=jnp.where(needs_retry, state.flat_steps, flat_steps),
        outcome=outcome,
    )


def _backtrack(state: State, value: Array, directional_derivative: Array) -> State:
    """Shorten the step to the minimum of a parabola, or halve it outside the domain."""
    predicted_reduction = state.step_size * state.decrement
    parabola = predicted_reduction / (2 * (value - state.value + predicted_reduction))
    default_factor = jnp.where(state.backtracks < 8, 0.5, 0.1)
    has_parabola = jnp.isfinite(value) & (parabola > 0)
    factor = jnp.where(has_parabola, jnp.clip(parabola, 0.1, 0.5), default_factor)
    # Where the curvature has all but vanished, a step can be too long by a factor of 1e100.
    factor = jnp.where(state.backtracks < 20, factor, 1e-5)
    # A loss with linear tails has its minimum where the tangents at the step's ends intersect.
    tangent_increase = state.step_size * directional_derivative
    kink = (state.value - value + tangent_increase) / (tangent_increase + predicted_reduction)
    has_kink = (predicted_reduction > 0) & (tangent_increase > 0) & (kink > -1e-9) & (kink < 0.45)
    step_size = state.step_size * jnp.where(has_kink, jnp.maximum(kink, 1e-9), factor)
    # The direction from the fallback to the start need not be a descent direction.
    abandons_start = (state.iterations == 0) & jnp.isfinite(state.value) & (state.backtracks >= 2)
    step_size = jnp.where(abandons_start, 0.0, step_size)
    is_zero_step = (state.step_size == 0) | (state.direction == 0).all()
    is_stalled = (state.backtracks >= _MAX_BACKTRACKS) | is_zero_step
    return state._replace(
        step_size=step_size,
        trial=state.point + step_size * state.direction,
        use_modified_hessian=jnp.zeros_like(state.use_modified_hessian),
        backtracks=state.backtracks + 1,
        outcome=jnp.where(is_stalled, Outcome.FAILED.value, state.outcome),
    )


def revert_ascent_step(state: State, value: Array) -> State:
    """Revert the last step if the `value` after it is worse, as it can be along a ridge."""
    is_ascent = (state.outcome == Outcome.OPTIMAL) & (value > state.value + 1e-12 * abs(value))
    before = state.trial - state.step_size * state.direction
    return state._replace(point=jnp.where(is_ascent, before, state.point))


def make_default_settings(free: Array, *, tol: Array, max_step: Array = jnp.inf) -> Settings:
    """For a well-scaled negative log-likelihood whose minimum is finite."""
    ones = jnp.ones(len(free))
    scale, tol, max_iter, max_evaluations = map(jnp.asarray, (1.0, tol, 200, 600))
    return Settings(free, 0 * ones, ones, max_step * ones, scale, tol, max_iter, max_evaluations)

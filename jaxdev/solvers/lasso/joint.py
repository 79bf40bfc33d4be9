"""A path that is optimal in the coefficients and the auxiliary parameters jointly.

At each lambda the two blocks are minimised alternately, and Anderson acceleration extrapolates the
auxiliary parameters, which are unconstrained coordinates such as log(theta).

The joint objective is not convex: slopes that enter shrink a scale, which lets more enter. The
null solution can therefore be a local minimum at lambdas where another is lower, so the first
lambda is found by Dinkelbach's iteration. All stages share one loop, so the solver compiles once.
"""

import enum
from collections.abc import Callable
from operator import call, itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdev.arrays import Array, divide_safely, select_tree
from jaxdev.design.assembly import assemble_derivatives
from jaxdev.numerics.autodiff import compute_row_derivatives
from jaxdev.solvers import newton
from jaxdev.solvers.lasso.path import NullFit, PathRequest, solve_path
from jaxdev.solvers.lasso.proximal import PathConfig, Problem
from jaxdev.solvers.newton import Outcome

_MAX_ALTERNATIONS = 100
_MAX_AUX_TOLERANCE = 1e-6
_NEWTON_TOLERANCE = 1e-11
_MAX_LOG_STEP = 2.0
_MAX_EXTRAPOLATION = 0.5
# With a rescaled lambda the updates can overshoot and cycle, so later ones are damped.
_DAMPING, _FIRST_DAMPED_ITERATION = 0.7, 15
# A scale below this fraction of the predictors measures only their rounding error.
_MIN_RELATIVE_SCALE = 1e-12
# A log-scale coordinate with less curvature has reached its limit, such as theta = infinity.
_LIMIT_CURVATURE = 1e-10
# A custom log-density may lose its precision before that limit. Below this curvature, a coordinate
# that still moves after this many alternations is following rounding error.
_NOISY_CURVATURE, _FIRST_NOISY_ITERATION = 1e-6, 12
# A scale has collapsed once the information is this multiple of the null solution's. The smaller
# ratio serves a model that can interpolate its rows, and a search that has failed.
_MAX_INFORMATION_RATIO, _MAX_SATURATED_RATIO = 1e12, 1e6
# This bounds the search in `aux` alone, where the loss of an exact fit falls without limit.
_MAX_LOSS_DECREASE = 30.0
# The lambda of the first candidate for a lower minimum, over `NullFit.lambda_max`.
_CANDIDATE_FRACTION = 0.05
_MIN_IMPROVEMENT = 1e-10
_EXTENSION_FACTOR = 1.5


class JointProblem(NamedTuple):
    """A `Problem` whose loss has auxiliary parameters. Functions are `jax.tree_util.Partial`s."""

    problem: Problem
    #: Each row's loss, as a function of `(aux, eta)`.
    loss: Callable[[Array, Array], Array]
    #: The mean curvature of the loss in `eta`, as a function of `aux`: about 1 / scale**2.
    information: Callable[[Array], Array]
    #: Which coordinates are logarithms or logits, and so have no units.
    is_log_scale: Array

    def fix_aux(self, aux: Array) -> Problem:
        """The problem in the coefficients alone."""
        # As an argument, `self.loss` keeps its arrays among the leaves.
        return self.problem._replace(loss=jax.tree_util.Partial(call, self.loss, aux))

    def compute_loss(self, coef: Array, aux: Array) -> Array:
        """The loss without the penalty."""
        return self.loss(aux, self.problem.compute_eta(coef[None])[0]).sum()

    def compute_penalty(self, coef: Array) -> Array:
        """The penalty at a lambda of 1."""
        return self.problem.compute_penalty(coef[None], 1.0)[0]

    def rescale_lambda(self, lam: Array, aux: Array, base_information: Array) -> Array:
        """`lam * information(aux) / base_information`."""
        return lam * divide_safely(self.information(aux), base_information, 1.0)


class JointPoint(NamedTuple):
    """Coefficients and auxiliary parameters, with the loss there."""

    coef: Array
    aux: Array
    loss: Array


class JointResult(NamedTuple):
    """The result of the search at one lambda."""

    point: JointPoint
    outcome: Array
    null_fit: NullFit
    #: Which auxiliary parameters have not reached a limit.
    is_interior: Array
    #: `JointProblem.information` at the point.
    information: Array
    #: Whether a scale has collapsed, which makes the outcome `UNBOUNDED`.
    has_diverged: Array


class _Iterate(NamedTuple):
    result: JointResult
    #: The auxiliary parameters at which the coefficients are solved next.
    trial: Array
    #: The previous trial, and the conditional minimiser that followed from it.
    previous_trial: Array
    previous_update: Array
    iteration: Array
    is_done: Array


def _initialize_result(joint: JointProblem, point: JointPoint, null_fit: NullFit) -> JointResult:
    """The result before any search, whose outcome is `FAILED`."""
    failed = jnp.full((), Outcome.FAILED.value, jnp.int32)
    return JointResult(point, failed, null_fit, joint.is_log_scale, jnp.zeros(()), jnp.bool(False))


def _is_at_limit(joint: JointProblem, curvature: Array) -> Array:
    # Negative curvature means that the loss falls ever faster away from the limit.
    return joint.is_log_scale & (curvature >= 0) & (curvature < _LIMIT_CURVATURE)


def _minimize_aux(
    joint: JointProblem, coef: Array, start: Array, is_valid: Array, loss_floor: Array
) -> tuple[JointPoint, Array, Array]:
    """The minimiser at fixed `coef`, the Hessian's diagonal there, and whether it was found."""
    eta, is_log_scale = joint.problem.compute_eta(coef[None])[0], joint.is_log_scale
    max_step = jnp.where(is_log_scale, _MAX_LOG_STEP, jnp.inf)
    settings = newton.make_default_settings(is_log_scale, tol=_NEWTON_TOLERANCE, max_step=max_step)

    def compute_losses(*aux: Array) -> Array:
        return joint.loss(jnp.stack(aux), eta)

    def take_step(carry: tuple[newton.State, Array]) -> tuple[newton.State, Array]:
        state = carry[0]
        losses, scores, curvatures = compute_row_derivatives(compute_losses, *state.trial)
        gradient, hessian = assemble_derivatives((), scores, curvatures, state.use_modified_hessian)
        curvature = jnp.stack([line[k].sum() for k, line in enumerate(curvatures)])
        # In an exact fit the loss is linear in log(scale), which is far from any limit.
        is_steep = is_log_scale & (abs(gradient) > jnp.maximum(abs(curvature), _NOISY_CURVATURE))
        curvature = jnp.where(is_steep, abs(gradient), curvature)
        evaluation = newton.Evaluation(losses.sum(), gradient, hessian, jnp.zeros(()))
        free = ~_is_at_limit(joint, curvature)
        return newton.advance_state(state, evaluation, settings._replace(free=free)), curvature

    state, curvature = lax.while_loop(
        lambda carry: newton.is_running(carry[0]) & (carry[0].value >= loss_floor),
        take_step,
        (newton.initialize_state(start, start, jnp.inf, is_valid), jnp.zeros_like(start)),
    )
    has_minimum = jnp.isfinite(state.value) & (state.decrement < _NOISY_CURVATURE)
    return JointPoint(coef, state.point, state.value), curvature, has_minimum


def _extrapolate_aux(
    joint: JointProblem, state: _Iterate, update: Array, curvature: Array
) -> Array:
    """The step beyond `update`, by Anderson acceleration with a memory of one iterate."""
    residual, update_change = update - state.trial, update - state.previous_update
    residual_change = residual - (state.previous_update - state.previous_trial)
    trial_change = state.trial - state.previous_trial
    is_used = (curvature > _NOISY_CURVATURE) & (abs(update_change) < _MAX_LOG_STEP)
    is_used |= ~joint.is_log_scale

    def dot(left: Array, right: Array) -> Array:
        return jnp.where(is_used, abs(curvature) * left * right, 0.0).sum()

    secant = -dot(residual, residual_change) / dot(residual_change, residual_change)
    doubling = 2 * jnp.sqrt(dot(trial_change, trial_change) / dot(residual, residual))
    # Where the iteration does not contract, the secant points back to a maximum of the objective.
    is_contracting = dot(residual_change, trial_change) < 0
    step = jnp.where(is_contracting, secant * update_change, doubling * residual)
    step = jnp.where(is_used, step, 0)
    length = jnp.maximum(jnp.sqrt(dot(step, step)), jnp.where(joint.is_log_scale, abs(step), 0))
    step = step / jnp.maximum(length.max() / _MAX_EXTRAPOLATION, 1.0)
    return jnp.where(jnp.isfinite(step), step, 0.0)


def _minimize_jointly(
    joint: JointProblem,
    request: PathRequest,
    config: PathConfig,
    start_aux: Array,
    *,
    is_aux_fixed: Array,
    base_information: Array,
    max_information: Array,
    loss_floor: Array,
) -> JointResult:
    """Solve `request`, which has one lambda and a `null_fit`.

    If `is_aux_fixed`, the coefficients are solved at `start_aux`, and then `aux` given them.
    Unless `base_information` is 0, lambda is multiplied by `information(aux) / base_information`.
    The search has diverged once it passes `max_information` or `loss_floor`.
    """
    assert request.null_fit is not None

    def take_step(state: _Iterate) -> _Iterate:
        previous, trial = state.result, state.trial
        information = joint.information(trial)
        lambdas = request.lambdas * divide_safely(information, base_information, 1.0)
        start, null_fit = previous.point.coef, previous.null_fit
        subproblem = request._replace(lambdas=lambdas, start=start, null_fit=null_fit)
        path = solve_path(joint.fix_aux(trial), subproblem, config)
        is_solved = path.outcome[0] != Outcome.FAILED
        coef = select_tree(request.needs_null_fit, path.null_coef, path.coef[0])
        point, curvature, has_minimum = _minimize_aux(joint, coef, trial, is_solved, loss_floor)

        is_noisy = joint.is_log_scale & (abs(curvature) < _NOISY_CURVATURE)
        is_noisy &= state.iteration >= _FIRST_NOISY_ITERATION
        distance = jnp.where(is_noisy, 0.0, jnp.sqrt(abs(curvature)) * abs(point.aux - trial))
        is_unchanged = (coef == start).all()
        is_converged = distance.max() <= jnp.minimum(request.tol, _MAX_AUX_TOLERANCE)
        is_converged |= is_aux_fixed | (is_unchanged & (trial == state.previous_update).all())
        is_unbounded = (path.outcome[0] == Outcome.UNBOUNDED) | null_fit.is_unbounded
        magnitude = abs(start).sum() + abs(joint.problem.offset).max()
        has_diverged = (point.loss < loss_floor) | (information > max_information)
        has_diverged |= jnp.sqrt(information) * magnitude * _MIN_RELATIVE_SCALE > 1
        outcome = jnp.select(
            [has_diverged, ~(is_converged & has_minimum), is_unbounded],
            [Outcome.UNBOUNDED.value, Outcome.FAILED.value, Outcome.UNBOUNDED.value],
            Outcome.OPTIMAL.value,
        )
        # The coefficients are optimal at `trial`, which is within the tolerance of the update.
        reported = point._replace(aux=jnp.where(is_converged & ~is_aux_fixed, trial, point.aux))
        reported = select_tree(is_solved, reported, previous.point)
        null_fit = path.null_fit._replace(is_unbounded=is_unbounded)
        is_interior = ~(_is_at_limit(joint, curvature) | is_noisy)
        outcome = outcome.astype(jnp.int32)
        result = JointResult(reported, outcome, null_fit, is_interior, information, has_diverged)
        step = jnp.where(is_unchanged, 0.0, _extrapolate_aux(joint, state, point.aux, curvature))
        is_damped = (base_information > 0) & (state.iteration >= _FIRST_DAMPED_ITERATION)
        step = jnp.where(is_damped & ~is_unchanged, _DAMPING * (trial - point.aux), step)
        is_done = is_converged | has_diverged | ~has_minimum
        return _Iterate(result, point.aux + step, trial, point.aux, state.iteration + 1, is_done)

    def is_active(state: _Iterate) -> Array:
        return ~state.is_done & (state.iteration < _MAX_ALTERNATIONS)

    point = JointPoint(request.start, start_aux, jnp.full((), jnp.inf, float))
    result = _initialize_result(joint, point, request.null_fit)
    nan = jnp.full_like(start_aux, jnp.nan)
    state = _Iterate(result, start_aux, nan, nan, jnp.zeros((), int), ~request.is_valid)
    return lax.while_loop(is_active, take_step, state).result


class _Stage(enum.IntEnum):
    NULL = 0
    CANDIDATE = 1
    #: Raise lambda to where the candidate and the null solution have the same objective.
    DINKELBACH = 2
    #: Raise it further, while it is below the noise level and the candidate's branch persists.
    EXTENSION = 3
    PATH = 4
    DONE = 5


class JointOptions(NamedTuple):
    """The inputs beside the `PathRequest`, whose `start` must be 0 in the penalised columns."""

    start_aux: Array
    #: Starts for the first lambda, and for any at which its objective is the lower; NaN if none.
    warm_start: tuple[Array, Array]
    alternative_start: tuple[Array, Array]
    #: For each lambda, whether the coefficients are solved at the null solution's `aux`.
    is_aux_fixed: Array
    #: Whether lambda is multiplied by the information relative to the null solution's.
    is_rescaled: Array
    #: Whether there are as many parameters as rows.
    can_saturate: Array
    #: Whether the penalty has the L1 term that makes the null solution exact at `lambda_max`.
    is_sparse: Array
    total_weight: Array


class JointSolutions(NamedTuple):
    """One row per lambda. From the first that fails, they hold the null solution."""

    coef: Array
    aux: Array
    outcome: Array
    is_interior: Array
    #: As requested, and from the first lambda at which the joint objective has no minimum.
    is_aux_fixed: Array


class JointPath(NamedTuple):
    """The solutions, and what determines the first lambda."""

    solutions: JointSolutions
    null: JointResult
    #: The lambda below which the path leaves the null solution.
    lambda_max: Array
    #: The solution whose objective equals the null one's at the largest lambda; NaN if none does.
    candidate: JointPoint


class _State(NamedTuple):
    path: JointPath
    stage: Array
    position: Array
    #: The lambda of the next solve, before the path stage.
    lam: Array
    current: JointPoint
    has_diverged: Array


def solve_joint_path(
    joint: JointProblem, request: PathRequest, options: JointOptions, config: PathConfig
) -> JointPath:
    """Every `OPTIMAL` solution satisfies the optimality conditions of both blocks of parameters."""

    def make_point(coef: Array, aux: Array) -> JointPoint:
        return JointPoint(coef, aux, joint.compute_loss(coef, aux))

    pairs = (request.start, options.start_aux), options.warm_start, options.alternative_start
    points = jax.vmap(make_point)(*map(jnp.stack, zip(*pairs, strict=True)))
    start, warm_start, alternative = (jax.tree.map(itemgetter(k), points) for k in range(3))
    zero, false = jnp.zeros(()), jnp.zeros((), bool)
    null = _initialize_result(joint, start, NullFit(zero, zero, false))
    missing = jax.tree.map(lambda a: jnp.full_like(a, jnp.nan), start)
    path = JointPath(_repeat_solution(null, null.outcome, options), null, zero, missing)
    state = _State(path, jnp.int32(_Stage.NULL), jnp.zeros((), int), zero, start, false)
    max_ratio = jnp.where(options.can_saturate, _MAX_SATURATED_RATIO, _MAX_INFORMATION_RATIO)

    def take_step(state: _State) -> _State:
        """Solve at the stage's next lambda, and record the result."""
        path, null, information = state.path, state.path.null.point, state.path.null.information
        is_null, is_path = state.stage == _Stage.NULL, state.stage == _Stage.PATH
        unit = jnp.where(request.is_relative, path.lambda_max, 1.0)
        lam = jnp.where(is_path, request.lambdas[state.position] * unit, state.lam)
        is_aux_fixed = is_path & (options.is_aux_fixed[state.position] | state.has_diverged)
        is_rescaled = is_path & options.is_rescaled
        is_final = is_aux_fixed | is_rescaled
        is_above_max = is_path & (lam >= path.lambda_max)

        def compute_objective(point: JointPoint) -> Array:
            return point.loss + lam * joint.compute_penalty(point.coef)

        is_better = compute_objective(alternative) < compute_objective(state.current)
        is_better &= ~is_null & (~is_final | (lam == 0))
        start = select_tree(is_above_max, null, select_tree(is_better, alternative, state.current))
        lambdas, null_fit = jnp.where(is_null, 1.0, lam)[None], path.null.null_fit
        subproblem = request._replace(lambdas=lambdas, start=start.coef, null_fit=null_fit)
        result = _minimize_jointly(
            joint,
            subproblem._replace(is_relative=is_null, needs_null_fit=is_null),
            config,
            jnp.where(is_aux_fixed, null.aux, start.aux),
            is_aux_fixed=is_aux_fixed,
            base_information=jnp.where(is_rescaled, information, 0.0),
            max_information=jnp.where(is_null | is_final, jnp.inf, max_ratio * information),
            loss_floor=null.loss - _MAX_LOSS_DECREASE,
        )
        is_collapsing = result.information > _MAX_SATURATED_RATIO * information
        has_failed = (result.outcome == Outcome.FAILED) & ~is_null
        has_diverged = result.has_diverged | (has_failed & (options.can_saturate | is_collapsing))
        after_null = _record_null(state, result, request, options)
        after_step = _record_candidate(state, result, joint, request.factors, options.total_weight)
        needs_retry = has_diverged & ~is_final
        after_path = _record_solution(state, result, is_aux_fixed, needs_retry, is_above_max)
        new = select_tree(is_null, after_null, select_tree(is_path, after_path, after_step))
        is_path_start = ~is_path & (new.stage == _Stage.PATH)
        is_warm = is_path_start & (joint.compute_penalty(warm_start.coef) > 0)
        return new._replace(current=select_tree(is_warm, warm_start, new.current))

    return lax.while_loop(lambda state: state.stage != _Stage.DONE, take_step, state).path


def _repeat_solution(result: JointResult, outcome: Array, options: JointOptions) -> JointSolutions:
    row = result.point.coef, result.point.aux, outcome, result.is_interior
    rows = [jnp.repeat(a[None], len(options.is_aux_fixed), 0) for a in row]
    return JointSolutions._make([*rows, options.is_aux_fixed])


def _record_null(
    state: _State, result: JointResult, request: PathRequest, options: JointOptions
) -> _State:
    """If the unpenalised columns fit the rows exactly, their fit is the limit at every lambda."""
    outcome = jnp.where(result.has_diverged, result.outcome, Outcome.FAILED.value)
    lambda_max, is_optimal = result.null_fit.lambda_max, result.outcome == Outcome.OPTIMAL
    needs_search = is_optimal & options.is_sparse & ~options.can_saturate & (lambda_max > 0)
    needs_search &= ~options.is_aux_fixed[0] & ~options.is_rescaled
    stage = jnp.where(needs_search, _Stage.CANDIDATE.value, _Stage.PATH.value)
    is_done = result.has_diverged | (result.outcome == Outcome.FAILED) | ~request.is_valid
    solutions = _repeat_solution(result, outcome, options)
    return state._replace(
        path=state.path._replace(solutions=solutions, null=result, lambda_max=lambda_max),
        stage=jnp.where(is_done, _Stage.DONE.value, stage).astype(jnp.int32),
        lam=_CANDIDATE_FRACTION * lambda_max,
        current=result.point,
    )


def _record_candidate(
    state: _State, result: JointResult, joint: JointProblem, factors: Array, total_weight: Array
) -> _State:
    """One step of the search for the first lambda."""
    path, point, lam = state.path, result.point, state.lam
    is_first, is_extending = state.stage == _Stage.CANDIDATE, state.stage == _Stage.EXTENSION
    penalty, decrease = joint.compute_penalty(point.coef), path.null.point.loss - point.loss
    is_usable = (result.outcome == Outcome.OPTIMAL) & (penalty > 0)
    is_improved = is_usable & ~is_extending & (decrease - lam * penalty > _MIN_IMPROVEMENT)
    is_accepted = is_usable & ~is_first & (is_improved | ~jnp.isnan(path.candidate.loss))
    # About the largest gradient of a column that is unrelated to the response.
    column_count = jnp.count_nonzero(factors)
    variance = 2 * jnp.log(2.0 * column_count) * result.information / total_weight
    is_extended = is_accepted & (lam * factors.sum() / column_count < jnp.sqrt(variance))
    stage = jnp.select(
        [(is_first & is_usable) | is_improved, is_extended],
        [_Stage.DINKELBACH.value, _Stage.EXTENSION.value],
        _Stage.PATH.value,
    )
    next_lam = jnp.where(is_improved, decrease / penalty, _EXTENSION_FACTOR * lam)
    candidate = select_tree(is_accepted & ~is_extending, point, path.candidate)
    fallback = select_tree(jnp.isnan(candidate.loss), path.null.point, state.current)
    lambda_max = jnp.where(is_accepted, lam, path.lambda_max)
    return state._replace(
        path=path._replace(lambda_max=lambda_max, candidate=candidate),
        stage=stage.astype(jnp.int32),
        lam=jnp.where(is_first, path.lambda_max, next_lam),
        current=select_tree(is_accepted | (is_first & is_usable), point, fallback),
    )


def _record_solution(
    state: _State, result: JointResult, is_aux_fixed: Array, needs_retry: Array, is_above_max: Array
) -> _State:
    """A lambda at which a scale collapses is solved again, with `aux` fixed."""
    solutions, point = state.path.solutions, result.point
    is_stored = ~needs_retry & (result.outcome != Outcome.FAILED)
    row = JointSolutions(point.coef, point.aux, result.outcome, result.is_interior, is_aux_fixed)
    row = select_tree(is_stored, row, jax.tree.map(itemgetter(state.position), solutions))
    solutions = jax.tree.map(lambda a, value: a.at[state.position].set(value), solutions, row)
    is_done = ~needs_retry & (~is_stored | (state.position + 1 == len(solutions.outcome)))
    return state._replace(
        path=state.path._replace(solutions=solutions),
        stage=jnp.where(is_done, _Stage.DONE.value, state.stage),
        position=state.position + is_stored,
        current=select_tree(needs_retry | is_above_max, state.current, point),
        has_diverged=state.has_diverged | needs_retry,
    )

"""Maxima on the boundary of the domain, such as a probability of 1 under the log link.

Each response on the boundary gets an interior pseudo-observation, which adds a logarithmic barrier
to the likelihood. As its weight shrinks, the maximum approaches the constrained one. The barrier's
curvature comes to dominate, so each step is preconditioned by the previous Hessian.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdev.arrays import Array, PyTree, select_tree
from jaxdev.design.basis import Basis
from jaxdev.engine import termination
from jaxdev.engine.problem import FitContext
from jaxdev.engine.termination import PREDICTOR_ROUNDING
from jaxdev.execution import Rows
from jaxdev.likelihood import objective
from jaxdev.likelihood.family import AuxValues, Family
from jaxdev.likelihood.links import Pair
from jaxdev.likelihood.observations import DataSummary, MaskedObservations, summarize_rows
from jaxdev.numerics.linalg import PIVOT_FLOOR, compute_inverse_cholesky, restrict_matrix
from jaxdev.solvers import newton
from jaxdev.solvers.newton import Evaluation, Outcome

_WEIGHT_REDUCTION = 1e-2
_FINAL_WEIGHT = 1e-8
# The decrements that end an early stage and the final one, relative to the barrier's strength.
_STAGE_TOLERANCE, _FINAL_TOLERANCE = 0.1, 1e-3
# The smallest distance to the boundary that the search resolves, relative to a predictor's terms.
_MIN_GAP = 3e-15
# As a fraction of the link's unit.
_MAX_MARGIN = 1e-4
# As a fraction of a pseudo-observation's distance. The barrier leaves about `_FINAL_WEIGHT` of it.
_ACTIVE_GAP = 1e-5
# As a multiple of a typical row's rounding error, and in log-likelihood at unit weights.
_WIDE_MARGIN, _MAX_MARGIN_COST = 4.0, 5e-7


class _Stage(NamedTuple):
    state: newton.State
    #: The inverse Cholesky factor of the last accepted Hessian.
    preconditioner: Array
    #: The weight of each pseudo-observation.
    weight: Array
    is_final: Array
    is_done: Array


def can_reach_boundary(family: Family) -> bool:
    """Whether the likelihood can be greatest on the boundary."""
    return family.has_boundary_responses and family.has_finite_bounds


def has_natural_barrier(family: Family) -> bool:
    """Whether the log-likelihood itself tends to -inf at the boundary."""
    is_attainable = family.has_boundary_responses or family.link.needs_positive_predictor
    return family.has_finite_bounds and not is_attainable


def _has_one_attainable_bound(family: Family) -> bool:
    return family.has_finite_bounds and not (family.has_two_bounds or has_natural_barrier(family))


def has_boundary_at_zero(family: Family) -> bool:
    """Whether the one attainable bound is known to be 0. A custom link's is unknown."""
    is_elsewhere = family.takes_trials and family.link.name == "softplus"
    is_known = family.link.mean_range is not None
    return _has_one_attainable_bound(family) and is_known and not is_elsewhere


def _compute_final_weight(summary: DataSummary, family: Family) -> Array:
    """The final weight of a pseudo-observation, unless rounding needs a larger one."""
    weight = summary.mean_weight
    return _FINAL_WEIGHT * (weight if family.has_dispersion else jnp.minimum(weight, 1.0))


def compute_typical_predictor(summary: DataSummary, family: Family) -> Array:
    """A predictor inside the domain, whose mean is near the mean response."""
    average = summary.mean_response
    return family.link.compute_predictor(family.initialize_mean(average, 1.0, average))


def _get_inward_sign(context: FitContext) -> Array:
    return jnp.sign(compute_typical_predictor(context.summary, context.family))


def _sum_violations(obs: MaskedObservations, state: newton.State, context: FitContext) -> Array:
    """The squared amounts by which rounding errors exceed the distances from the boundary."""
    coef, X = termination.get_coefficients(state, context.basis), obs.design.X
    intercept, slopes = jnp.split(abs(coef), [len(coef) - X.shape[1]])
    errors = PREDICTOR_ROUNDING * (intercept.sum() + abs(X) @ slopes + abs(obs.offset))
    gaps = _get_inward_sign(context) * (obs.design.matvec(coef) + obs.offset)
    return obs.mask(jnp.square(jnp.maximum(errors - gaps, 0.0))).sum()


def _sum_margin_cost(
    obs: MaskedObservations, point: Array, squares: Array, context: FitContext
) -> Array:
    """The log-likelihood that is lost when every predictor moves inwards by the margin."""
    eta, coordinates = objective.split_point(obs, point)
    loss = objective.make_row_loss(obs, context.family)
    shifted = eta + _get_inward_sign(context) * jnp.sqrt(squares)
    return obs.weigh(loss(shifted, *coordinates) - loss(eta, *coordinates)).sum()


def _record_margin(
    state: newton.State, squares: Array, cost: Array, context: FitContext
) -> tuple[newton.State, DataSummary]:
    family, summary, margin = context.family, context.summary, jnp.sqrt(squares)
    unit = family.link.get_predictor_unit(compute_typical_predictor(summary, family))
    # The margin of one distant row moves all rows, by more than their own rounding errors.
    is_wide = margin > _WIDE_MARGIN * termination.estimate_predictor_error(state, context)
    is_costly = is_wide & (cost > _MAX_MARGIN_COST * summary.mean_weight)
    state = newton.fail_if((margin > _MAX_MARGIN * unit) | is_costly, state)
    return state, summary._replace(boundary_margin=margin)


def compute_margin(
    original: Rows, rows: Rows, state: newton.State, context: FitContext
) -> tuple[newton.State, DataSummary]:
    """Record the margin that the user's `original` rows need, and fail if it is too large."""
    squares = original.sum(_sum_violations, state, context)
    cost = rows.sum(_sum_margin_cost, state.point, squares, context)
    return rows.call(_record_margin, state, squares, cost, context)


def shift_into_domain(coef: Array, context: FitContext) -> Array:
    """`coef` with its intercept rounded away from a boundary at 0, to keep predictions valid."""
    if not _has_one_attainable_bound(context.family):
        return coef
    summary, margin = context.summary, context.summary.boundary_margin
    if margin is None:
        margin = PREDICTOR_ROUNDING * (abs(coef) @ jnp.sqrt(summary.column_squares))
    shift, count = _get_inward_sign(context) * margin, summary.row_count
    is_intercept = (summary.column_sums[:1] == count) & (summary.column_squares[:1] == count)
    shift = jnp.where(is_intercept & jnp.isfinite(shift), shift, 0.0)
    return coef.at[:1].add(jax.lax.stop_gradient(shift))


def _find_boundary_responses(obs: MaskedObservations, family: Family) -> Array:
    is_extreme = (obs.y == family.mean_range[0]) | (obs.y == family.mean_range[1])
    return obs.is_present & is_extreme & jnp.isfinite(family.link.compute_predictor(obs.y))


def find_active_rows(obs: MaskedObservations, eta: Array, family: Family, aux: AuxValues) -> Array:
    """The rows whose predictors lie on the boundary, to within what the barrier leaves."""
    average = obs.weigh(obs.y).sum() / obs.weigh(1.0).sum()
    interior_gap = abs(family.initialize_mean(obs.y, 1.0, average) - obs.y)
    gap = abs(family.mean(eta, aux) - obs.y)
    return _find_boundary_responses(obs, family) & (gap < _ACTIVE_GAP * interior_gap)


def _add_barrier(
    obs: MaskedObservations, context: FitContext, weight: Array, evaluate: Any, *args: PyTree
) -> PyTree:
    """The sum of `evaluate(obs, *args)` and its value on pseudo-observations of this `weight`."""
    family, summary = context.family, context.summary
    interior = family.initialize_mean(obs.y, 1.0, summary.mean_response)
    if not family.takes_trials:
        # A larger response of less weight gives the same barrier, and biases a large mean less.
        larger = jnp.maximum(interior, summary.mean_response)
        interior, weight = larger, weight * interior / larger
    columns = {name: values for name, values in obs.columns.items() if name != "trials"}

    def evaluate_rows(y: Array, weights: Array, mask: Array) -> PyTree:
        rows = obs._replace(y=y, prior_weight=weights, is_present=mask)
        return evaluate(rows._replace(frequency=1.0, columns=columns), *args)

    terms = jax.vmap(evaluate_rows)(
        jnp.stack([obs.y, interior]),
        jnp.stack([obs.weigh(1.0), obs.mask(weight)]),
        jnp.stack([obs.is_present, _find_boundary_responses(obs, family)]),
    )
    return jax.tree.map(lambda pair: pair.sum(0), terms)


def compute_equations(obs: MaskedObservations, point: Array, family: Family, basis: Basis) -> Pair:
    """The gradient and the exact Hessian of the final stage's objective."""
    summary = jax.lax.stop_gradient(summarize_rows(obs))
    context, weight = FitContext(family, basis, summary), _compute_final_weight(summary, family)
    return _add_barrier(obs, context, weight, objective.compute_exact_derivatives, point, family)


def _evaluate_stage(obs: MaskedObservations, stage: _Stage, context: FitContext) -> Evaluation:
    """The barrier objective, with derivatives along the columns of the preconditioner."""
    state, size, weight = stage.state, len(stage.preconditioner), stage.weight
    design = obs.design.transform(jnp.zeros(size), stage.preconditioner)
    obs = obs._replace(design=design, offset=objective.split_point(obs, state.trial)[0])
    origin = state.trial.at[:size].set(0.0)
    args = origin, state.use_modified_hessian, context.family, context.summary.nobs
    return _add_barrier(obs, context, weight, objective.evaluate_objective, *args)


def _get_min_curvature(family: Family) -> float:
    """Relative to the start's. Along a diverging direction, any less is rounding error."""
    return PIVOT_FLOOR if family.link.has_asymptote else PIVOT_FLOOR**2


def _advance_stage(
    stage: _Stage, evaluation: Evaluation, settings: newton.Settings, context: FitContext
) -> _Stage:
    family, factor, size = context.family, stage.preconditioner, len(stage.preconditioner)
    regularization = _get_min_curvature(family) * factor.T @ factor
    hessian = evaluation.hessian.at[:size, :size].add(regularization)
    mean = family.initialize_mean(jnp.zeros(()), 1.0, context.summary.mean_response)
    eta, aux = family.link.compute_predictor(mean), family.decode_aux(stage.state.trial[size:])
    strength = stage.weight * mean**2 / family.variance(eta, aux)
    # Where rounding limits the weight, it also limits how well the gaps are known.
    is_resolved = stage.weight <= 10 * _compute_final_weight(context.summary, family)
    tolerance = jnp.where(stage.is_final & is_resolved, _FINAL_TOLERANCE, _STAGE_TOLERANCE)
    settings = settings._replace(
        scale=jnp.where(strength > 0, strength, stage.weight) / _FINAL_WEIGHT,
        tol=_FINAL_WEIGHT * tolerance,
        predictor_scale=stage.is_final * settings.predictor_scale,
    )
    evaluation = evaluation._replace(hessian=hessian, scale=jnp.zeros(()))
    extended = jnp.eye(len(hessian)).at[:size, :size].set(factor)
    state = newton.advance_state(stage.state, evaluation, settings, extended)
    # The last step of an early stage has no line search, and might leave the domain.
    ends_early_stage = (state.outcome == Outcome.OPTIMAL) & ~stage.is_final
    state = state._replace(point=jnp.where(ends_early_stage, stage.state.trial, state.point))
    update = compute_inverse_cholesky(restrict_matrix(hessian, settings.free)[:size, :size])
    refined = factor @ update.matrix
    is_accepted = (state.backtracks == 0) & jnp.isfinite(refined).all()
    return stage._replace(state=state, preconditioner=jnp.where(is_accepted, refined, factor))


def _sum_inverse_gaps(obs: MaskedObservations, point: Array, family: Family) -> Array:
    gaps = abs(objective.split_point(obs, point)[0] - family.link.compute_predictor(obs.y))
    return jnp.where(_find_boundary_responses(obs, family), 1 / gaps, 0.0).sum()


def _start_next_stage(stage: _Stage, inverse_gaps: Array, context: FitContext) -> _Stage:
    (family, basis, summary), state = context, stage.state
    point = jnp.where(basis.is_kept, state.point[: len(basis.is_kept)], 0.0)
    offset = jnp.sqrt(summary.offset_squares / summary.row_count)
    terms = abs(point) @ basis.column_norms / jnp.sqrt(summary.row_count) + offset
    # Gaps shrink in proportion to the weight.
    resolvable_weight = stage.weight * inverse_gaps * _MIN_GAP * terms
    min_weight = jnp.maximum(_compute_final_weight(summary, family), resolvable_weight)
    weight = jnp.maximum(_WEIGHT_REDUCTION * stage.weight, min_weight)
    weight = jnp.where(inverse_gaps > 0, weight, min_weight)
    is_done = stage.is_final | (state.outcome == Outcome.FAILED) | ~jnp.isfinite(weight)

    restarted = newton.initialize_state(state.point, state.point, jnp.inf, True)
    is_flat = _get_min_curvature(family) * jnp.square(stage.preconditioner).sum() > 0.1
    is_diverging = is_flat & family.link.has_asymptote & (state.outcome == Outcome.OPTIMAL)
    outcome = jnp.where(is_diverging, Outcome.UNBOUNDED.value, state.outcome)
    final = state._replace(outcome=jnp.where(stage.is_final, outcome, Outcome.FAILED.value))
    state = select_tree(is_done, final, restarted._replace(iterations=state.iterations))
    return _Stage(state, stage.preconditioner, weight, weight <= 1.01 * min_weight, is_done)


def _start_first_stage(state: newton.State, context: FitContext) -> _Stage:
    # A start that fits some rows exactly lies on the boundary, where the barrier is infinite.
    step_size = jnp.where(jnp.isfinite(state.value), 0.99, 1.0)
    value, trial = jnp.full_like(state.value, jnp.inf), state.point + step_size * state.direction
    state = state._replace(value=value, step_size=step_size, trial=trial)
    identity, false = jnp.eye(len(context.basis.is_kept)), jnp.zeros((), bool)
    return _Stage(state, identity, context.summary.mean_weight, false, false)


def minimize_with_barrier(
    rows: Rows, state: newton.State, settings: newton.Settings, context: FitContext
) -> newton.State:
    """Newton's method under a barrier whose weight shrinks to `_FINAL_WEIGHT`."""

    def take_step(stage: _Stage) -> _Stage:
        evaluation = rows.sum(_evaluate_stage, stage, context)
        return rows.call(_advance_stage, stage, evaluation, settings, context)

    def run_stage(stage: _Stage) -> _Stage:
        stage = rows.while_loop(lambda stage: newton.is_running(stage.state), take_step, stage)
        inverse_gaps = rows.sum(_sum_inverse_gaps, stage.state.point, context.family)
        return rows.call(_start_next_stage, stage, inverse_gaps, context)

    first = rows.call(_start_first_stage, state, context)
    last = rows.while_loop(lambda stage: ~stage.is_done, run_stage, first)
    if not context.family.link.has_asymptote:
        return last.state
    return termination.verify_finite_optimum(rows, last.state, last.preconditioner, context)

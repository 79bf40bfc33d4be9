"""Classify how a search ended: verify its outcome, then assign the member's `Status`.

If the start has diverged already, rounding hides the remaining gradient, and the search stops as at
a maximum. The vanished curvature shows that. Under the cauchit link the opposite occurs: a light
misclassified row costs so little that a remote maximum looks like a limit.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxdev.arrays import Array, PyTree
from jaxdev.design.basis import ALIAS_TOLERANCE, Basis, select_intercepts
from jaxdev.design.dense import uses_float32_hessian
from jaxdev.engine.problem import FitContext, SolverResult
from jaxdev.engine.status import Status
from jaxdev.execution import Rows, StaticFunction
from jaxdev.likelihood import objective
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics.autodiff import compute_row_derivatives
from jaxdev.solvers import newton
from jaxdev.solvers.newton import Outcome

#: The rounding error of a predictor, as a fraction of the sum of its terms' absolute values.
PREDICTOR_ROUNDING = 4e-16
#: The largest acceptable ratio of that error to a scale, and to the distance from a boundary.
MAX_SCALE_ERROR, MAX_GAP_ERROR = 0.1, 1e-3
#: Relative to the curvature at means near the data, which is 1 in the fallback path's basis.
VANISHED_CURVATURE, FINITE_CURVATURE = 1e-12, 1e-3
_DESIGN_ROUNDING = 5e-16
_EXTREME_PREDICTOR = 1e5
# The fast path's limits on a variance inflation factor, which normal equations lose in accuracy.
_MAX_INFLATION, _MAX_SHARED_INFLATION, _MAX_FLOAT32_INFLATION = 1e7, 1e4, 1e5
# And on the mean deviance. A link may clip a remote start's loss, which then has no gradient.
_MAX_DEVIANCE = 1e100
# Relative to the standard error at means near the data. A diverging direction's exceeds 1e5.
_DIVERGING_INFLATION = 1e3


def can_separate(family: Family) -> bool:
    """Whether a response can make its predictor diverge. The barrier method has its own test."""
    has_limit = family.has_boundary_responses and family.link.has_asymptote
    return has_limit and not family.has_finite_bounds


def reject_divergence(state: newton.State, count: Array) -> newton.State:
    """`state`, failed if it is unbounded and `count` rows contradict that."""
    return newton.fail_if((count > 0) & (state.outcome == Outcome.UNBOUNDED), state)


def reject_divergence_if_any(
    rows: Rows, state: newton.State, count_rows: Callable[..., Array], *args: PyTree
) -> newton.State:
    """`state`, failed if it is unbounded and `count_rows(obs, point, *args)` finds a row."""
    return rows.call(reject_divergence, state, rows.sum(count_rows, state.point, *args))


def count_misclassified_rows(obs: MaskedObservations, point: Array) -> Array:
    """How many rows have a diverging predictor that contradicts their response."""
    eta, _ = objective.split_point(obs, point)
    is_misclassified = jnp.where(eta > 0, obs.y < 1, obs.y > 0)
    return obs.mask(is_misclassified & (abs(eta) > _EXTREME_PREDICTOR)).sum()


def _compute_design_error(context: FitContext) -> Array:
    """The relative rounding error of the working columns, which collinearity magnifies."""
    basis, summary = context.basis, context.summary
    centered_norms = jnp.sqrt(abs(summary.column_squares - summary.row_count * basis.shift**2))
    errors = _DESIGN_ROUNDING * (centered_norms @ abs(basis.matrix)) / basis.column_norms
    return jnp.where(basis.is_kept & jnp.isfinite(errors), errors, 0.0).max(initial=0.0)


def _sum_rounding_sensitivity(
    obs: MaskedObservations, point: Array, factor: Array, family: Family
) -> Array:
    """The squared scores of all rows, and the variances of the predictors that can diverge."""
    eta, coordinates = objective.split_point(obs, point)
    scores = compute_row_derivatives(objective.make_row_loss(obs, family), eta, *coordinates)[1][0]
    can_diverge = obs.mask(1.0 * jnp.isinf(family.link.compute_predictor(obs.y)))
    variances = jnp.square(jax.vmap(obs.design.matvec)(factor.T)) @ can_diverge
    return jnp.stack([jnp.square(obs.weigh(scores)).sum(), variances.sum()])


def _is_sensitive(sensitivity: Array, context: FitContext) -> Array:
    return _compute_design_error(context) * jnp.sqrt(sensitivity[0]) * sensitivity[1] > 1


def _reject_sensitive(state: newton.State, sensitivity: Array, context: FitContext) -> newton.State:
    is_optimal = state.outcome == Outcome.OPTIMAL
    return newton.fail_if(_is_sensitive(sensitivity, context) & is_optimal, state)


def verify_finite_optimum(
    rows: Rows, state: newton.State, factor: Array, context: FitContext
) -> newton.State:
    """`state`, failed if large scores times the design's rounding error could stop a divergence.

    `factor` is the inverse Cholesky factor of the Hessian.
    """
    sensitivity = rows.sum(_sum_rounding_sensitivity, state.point, factor, context.family)
    return rows.call(_reject_sensitive, state, sensitivity, context)


def _correct_outcome(
    state: newton.State, factor: Array, sensitivity: Array, context: FitContext
) -> newton.State:
    variance = jnp.square(factor).sum()
    # Slow convergence to a maximum resembles divergence, but keeps its curvature.
    state = reject_divergence(state, FINITE_CURVATURE * variance < 1)
    # Through the design's rounding error, the other rows' scores can stop a diverging direction.
    is_flat = (VANISHED_CURVATURE + _compute_design_error(context)) * variance > 1
    is_sensitive = _is_sensitive(sensitivity, context)
    is_separated = (VANISHED_CURVATURE * variance > 1) | (is_flat & is_sensitive)
    corrected = jnp.where(is_separated, Outcome.UNBOUNDED.value, Outcome.FAILED.value)
    is_spurious = (is_flat | is_sensitive) & (state.outcome == Outcome.OPTIMAL)
    return state._replace(outcome=jnp.where(is_spurious, corrected, state.outcome))


def verify_separation(rows: Rows, state: newton.State, context: FitContext) -> newton.State:
    """`state`, with an outcome that agrees with the curvature at its point."""
    family, size = context.family, len(context.basis.is_kept)
    hessian = rows.sum(objective.evaluate_objective, state.point, False, family, 1.0).hessian
    factor = rows.call(objective.invert_gram, hessian[:size, :size], context.basis)
    sensitivity = rows.sum(_sum_rounding_sensitivity, state.point, factor, context.family)
    return rows.call(_correct_outcome, state, factor, sensitivity, context)


def get_coefficients(state: newton.State, basis: Basis) -> Array:
    """The coefficients at `state.point` in the user's coordinates; 0 where aliased."""
    return basis.to_coefficients(jnp.where(basis.is_kept, state.point[: len(basis.is_kept)], 0.0))


def estimate_predictor_error(state: newton.State, context: FitContext) -> Array:
    """The rounding error of a typical row's predictor, in the user's coordinates."""
    basis, summary = context.basis, context.summary
    terms = abs(get_coefficients(state, basis)) @ summary.column_abs_sums / summary.row_count
    return PREDICTOR_ROUNDING * (terms + jnp.sqrt(summary.offset_squares / summary.row_count))


def reject_imprecise(state: newton.State, ratio: Array, family: Family) -> newton.State:
    """`state`, failed if the rounding `ratio` of `FitStrategy.sum_rounding_ratio` exceeds 1."""
    # A collapsing scale ends at rounding error, but the finite means of a separated fit must not.
    needs_precision = (state.outcome == Outcome.OPTIMAL) | family.has_boundary_responses
    return newton.fail_if((ratio > 1) & needs_precision, state)


def sum_rounding_ratio(
    obs: MaskedObservations, state: newton.State, context: FitContext, sum_ratio: StaticFunction
) -> Array:
    """`sum_ratio`, a `FitStrategy.sum_rounding_ratio`, at `state.point`."""
    error = estimate_predictor_error(state, context)
    eta, aux = objective.decode_point(obs, state.point, context.family)
    return sum_ratio(obs, eta, aux, context.family, error, context.summary.row_count)


def _is_well_conditioned(information: Array, factor: Array, basis: Basis) -> Array:
    """Whether every variance inflation factor is small enough to accept the fast path's result."""
    variances = jnp.square(factor).sum(1)
    squares = jnp.where(basis.is_kept, jnp.diagonal(information), 0.0)
    if basis.matrix is None:
        # Aliasing is relative to a column's norm before it was centred.
        inflation = _MAX_FLOAT32_INFLATION if uses_float32_hessian(len(squares)) else _MAX_INFLATION
        uncentered = select_intercepts(squares, basis.blocks)
        limit = squares / inflation + uncentered * (100 * ALIAS_TOLERANCE * basis.shift) ** 2
    else:
        # A shared basis may have a column that is only rounding error in this member's rows.
        limit = squares / _MAX_SHARED_INFLATION + squares.max(initial=0.0) * 1e-10
    return ((variances * limit < 1) & ((squares > 0) | ~basis.is_kept)).all()


def _find_diverging(factor: Array, result: SolverResult) -> Array:
    """The coefficients whose standard errors far exceed those at means near the data.

    If none does, a scale has collapsed, which leaves no coefficient a standard error.
    """
    basis, initial_factor, is_collapsed = result.basis, jnp.eye(len(factor)), None
    if result.predictor_scale is not None:
        scales = result.predictor_scale[: len(factor)] * jnp.sqrt(result.summary.mean_weight)
        initial_factor /= jnp.where(scales > 0, scales, 1.0)
        is_collapsed = result.state.value == -jnp.inf
    errors = abs(basis.to_coefficients(factor)).sum(1)
    initial_errors = abs(basis.to_coefficients(initial_factor)).sum(1)
    is_diverging = basis.is_kept & ~(errors < _DIVERGING_INFLATION * initial_errors)
    is_diverging = is_diverging if is_collapsed is None else is_diverging | is_collapsed
    return is_diverging | ~is_diverging.any()


def classify_termination(
    result: SolverResult, factor: Array, dispersion: Array, family: Family, is_fallback: Array
) -> tuple[Array, Array, Array]:
    """The status, the diverging coefficients, and the `dispersion` or its limit under separation.

    `factor` is the inverse Cholesky factor of `result.sums.information`.
    """
    state, basis, summary, sums = result.state, result.basis, result.summary, result.sums
    assert sums is not None
    size = len(basis.is_kept)
    variance = jnp.square(factor[:size]).sum() * jnp.maximum(summary.mean_weight, 1.0)
    is_unbounded = (state.outcome == Outcome.UNBOUNDED) & family.confirm_divergence(variance)
    # Rows that are either separated or fitted exactly have a dispersion of 0.
    dispersion = jnp.where(is_unbounded & jnp.isnan(dispersion), 0.0, dispersion)
    if family.dispersion_name and family.has_boundary_responses:
        # If every response is 0, the limiting likelihood is 1 at any dispersion.
        dispersion = jnp.where(summary.response_sum == 0, 1.0, dispersion)
    # Thresholds diverge together with the coefficients, so those are not judged conditionally.
    full_rows, factor = factor[:size], factor[:size, :size]
    is_regular = _is_well_conditioned(sums.information[:size, :size], factor, basis)
    is_valid = is_fallback | (is_regular & (sums.deviance < _MAX_DEVIANCE * summary.weight_sum))
    is_valid &= jnp.isfinite(sums.deviance) & ~jnp.isnan(dispersion)
    is_optimal = is_valid & (state.outcome == Outcome.OPTIMAL)
    status = jnp.where(result.is_flat, Status.FLAT, Status.CONVERGED)
    status = jnp.where(is_optimal, status, Status.NOT_CONVERGED)
    status = jnp.where(is_valid & is_fallback & is_unbounded, Status.SEPARATED, status)
    is_diverging = jnp.zeros(size, bool)
    if basis.matrix is not None:
        rows = full_rows if family.has_implied_intercept else factor
        is_diverging = (status == Status.SEPARATED) & _find_diverging(rows, result)
    return status.astype(jnp.int32), is_diverging, dispersion

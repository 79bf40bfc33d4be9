"""Recognise a limit at infinity or a collapsed scale, in a family that `has_general_limits`.

Any predictor can diverge there: that of a censored group, of a class, or of a scale. Steps and
standard errors are therefore measured in each predictor's natural unit, which for a continuous
response is the spread of one observation at the start.
"""

import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array
from jaxdev.design.basis import Basis
from jaxdev.engine import termination
from jaxdev.engine.problem import FitContext
from jaxdev.execution import Rows
from jaxdev.likelihood import objective
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics.autodiff import compute_derivatives
from jaxdev.numerics.linalg import (
    compute_inverse_cholesky,
    multiply_small,
    restrict_matrix,
    solve_symmetric,
)
from jaxdev.solvers import newton
from jaxdev.solvers.newton import Outcome

# In log-likelihood. An optimum whose rounding costs more has a scale at rounding error.
_MAX_ROUNDING_ERROR = 1e-2
# Of the root mean square of a parameter's predictor, such as a log scale.
_MAX_PREDICTOR_STEP = 3.0
# A row's scale has vanished below these fractions of the start's, or of the predictor's terms.
_VANISHED_SCALE, _VANISHED_RELATIVE_SCALE = 1e-5, 1e-9
# A residual below this fraction of the predictor's terms is rounding error.
_EXACT_RESIDUAL = 1e-13
# Keeps a column that is only rounding error in the rows of a regression from fitting them.
_RIDGE = 1e-15
# Of the information without censoring. A direction that keeps less moves only saturated rows.
_MIN_INFORMATION_FRACTION = 1e-6
# A failed search that had less than this left to gain had reached its limit.
_LIMIT_DECREMENT = 1e-6


def is_continuous(family: Family) -> bool:
    """Whether some rows may have a density."""
    return not (family.is_discrete or family.is_categorical)


def get_first_size(basis: Basis) -> int:
    """The number of coefficients of the first predictor."""
    return basis.blocks[0].size if basis.blocks else len(basis.is_kept)


def _sum_information(obs: MaskedObservations, point: Array, family: Family) -> Array:
    information = family.compute_information(*objective.decode_point(obs, point, family))
    return obs.weigh(jnp.where(jnp.isfinite(information), abs(information), 0.0)).sum()


def _apply_units(settings: newton.Settings, total: Array, context: FitContext) -> newton.Settings:
    family, basis, summary = context
    norms = jnp.where(basis.is_kept & (basis.column_norms > 0), basis.column_norms, 1.0)
    size = get_first_size(basis)
    if is_continuous(family):
        inverse_unit = jnp.sqrt(total / summary.weight_sum)
        settings = settings._replace(
            predictor_scale=settings.predictor_scale.at[:size].max(norms[:size] * inverse_unit),
            max_rounding_error=_MAX_ROUNDING_ERROR * jnp.maximum(summary.mean_weight, 1.0),
        )
    is_limited = [spec.has_own_design and spec.link.has_asymptote for spec in family.predictors]
    if not any(is_limited):
        return settings
    indices = np.flatnonzero(np.repeat(is_limited, [block.size for block in basis.blocks]))
    max_steps = _MAX_PREDICTOR_STEP * jnp.sqrt(summary.row_count) / norms[indices]
    return settings._replace(max_step=settings.max_step.at[indices].set(max_steps))


def set_natural_units(
    rows: Rows, point: Array, settings: newton.Settings, context: FitContext
) -> newton.Settings:
    """`settings` for a search that starts at `point`."""
    family = context.family
    total = rows.sum(_sum_information, point, family) if is_continuous(family) else 0.0
    return rows.call(_apply_units, settings, total, context)


def compute_exact_residuals(obs: MaskedObservations, point: Array, family: Family) -> Array:
    """The change of the first predictor that fits each row exactly; NaN if it has no density."""
    eta, aux = objective.decode_point(obs, point, family)
    residuals = family.link.compute_predictor(obs.y) - family.get_first_predictor(eta)
    has_density = obs.is_present & family.has_density(obs.y, aux) & jnp.isfinite(residuals)
    return jnp.where(has_density, residuals, jnp.nan)


def solve_regression(gram: Array, sums: Array, free: Array) -> Array:
    """A least-squares solution in the `free` coordinates, also where `gram` is singular."""
    ridge = _RIDGE * jnp.where(free, jnp.diagonal(gram), 0.0).sum() * jnp.eye(len(gram))
    return solve_symmetric(restrict_matrix(gram + ridge, free), jnp.where(free, sums, 0.0))[0]


def _compute_thresholds(point: Array, settings: newton.Settings, context: FitContext) -> Array:
    """The scale below which a row's has vanished, and the residual below which it is fitted."""
    family, basis, summary = context
    size, norms = get_first_size(basis), basis.column_norms
    coef = basis.to_coefficients(jnp.where(basis.is_kept, point[: len(norms)], 0.0))
    terms = abs(coef[:size]) @ summary.column_abs_sums[:size] / summary.row_count
    terms += jnp.sqrt(summary.offset_squares / summary.row_count)
    terms += family.link.get_predictor_unit(0.0)
    units = jnp.where(basis.is_kept, norms / settings.predictor_scale[: len(norms)], 0.0)[:size]
    unit = jnp.where(jnp.isfinite(units), units, 0.0).max(initial=0.0)
    scale = jnp.maximum(_VANISHED_SCALE * unit, _VANISHED_RELATIVE_SCALE * terms)
    return jnp.stack([jnp.where(terms > 0, scale, 1e3 * unit), _EXACT_RESIDUAL * (terms + unit)])


def _select_vanished(
    obs: MaskedObservations, point: Array, family: Family, thresholds: Array
) -> tuple[Array, Array]:
    """A weight of 1 for each row whose scale has vanished, and its residual."""
    residuals = compute_exact_residuals(obs, point, family)
    information = family.compute_information(*objective.decode_point(obs, point, family))
    is_vanished = (information * thresholds[0] ** 2 > 1) & ~jnp.isnan(residuals)
    return jnp.where(is_vanished, 1.0, 0.0), jnp.where(is_vanished, residuals, 0.0)


def _sum_vanished_equations(obs: MaskedObservations, *args: Array) -> tuple[Array, Array]:
    gram, sums = obs.design.blocks[0].compute_moments(*_select_vanished(obs, *args))
    return gram, sums[0]


def _count_vanished(
    obs: MaskedObservations, step: Array, point: Array, family: Family, thresholds: Array
) -> Array:
    """How many rows have a vanished scale, and how many of those `step` leaves a residual."""
    weights, residuals = _select_vanished(obs, point, family, thresholds)
    is_exact = abs(residuals - obs.design.blocks[0].matvec(step)) <= thresholds[1]
    return jnp.stack([weights.sum(), jnp.where(is_exact, 0.0, weights).sum()])


def _mark_collapsed(state: newton.State, counts: Array) -> newton.State:
    is_collapsed = (counts[0] > 0) & (counts[1] == 0) & (state.outcome != Outcome.OPTIMAL)
    is_collapsed &= (state.evaluations > 0) & (state.value < jnp.inf)
    return state._replace(
        outcome=jnp.where(is_collapsed, Outcome.UNBOUNDED.value, state.outcome),
        value=jnp.where(is_collapsed, -jnp.inf, state.value),
    )


def detect_collapse(
    rows: Rows, state: newton.State, settings: newton.Settings, context: FitContext
) -> newton.State:
    """`state`, with a value of -inf if the scale has vanished on exactly fitted rows."""
    if not is_continuous(context.family):
        return state
    thresholds = rows.call(_compute_thresholds, state.point, settings, context)
    arguments = state.point, context.family, thresholds
    gram, sums = rows.sum(_sum_vanished_equations, *arguments)
    step = rows.call(solve_regression, gram, sums, settings.free[: len(sums)])
    return rows.call(_mark_collapsed, state, rows.sum(_count_vanished, step, *arguments))


def _correct_outcome(
    state: newton.State, hessian: Array, settings: newton.Settings, context: FitContext
) -> newton.State:
    factor = compute_inverse_cholesky(restrict_matrix(hessian, settings.free)).matrix
    scales = jnp.where(settings.free, settings.predictor_scale, 0.0)
    variance = jnp.square(scales[:, None] * factor).sum() * context.summary.mean_weight
    # Slow convergence to a maximum resembles divergence, but keeps its curvature.
    has_curvature = (termination.FINITE_CURVATURE * variance < 1) & (state.value > -jnp.inf)
    state = termination.reject_divergence(state, has_curvature)
    # Where a start has diverged already, rounding hides the remaining gradient.
    is_flat = (termination.VANISHED_CURVATURE * variance > 1) & (state.outcome == Outcome.OPTIMAL)
    return state._replace(outcome=jnp.where(is_flat, Outcome.UNBOUNDED.value, state.outcome))


def verify_curvature(
    rows: Rows, state: newton.State, settings: newton.Settings, context: FitContext
) -> newton.State:
    """`state`, with an outcome that agrees with the curvature of all predictors at its point."""
    _, hessian = rows.sum(objective.compute_exact_derivatives, state.point, context.family)
    return rows.call(_correct_outcome, state, hessian, settings, context)


def _sum_censored_grams(obs: MaskedObservations, point: Array, family: Family) -> list[Array]:
    """The first predictor's information without censoring, and what censoring leaves of it."""
    eta, aux = objective.decode_point(obs, point, family)

    def compute_log_prob(first: Array) -> Array:
        at = first if len(family.predictors) == 1 else eta.at[0].set(first)
        return family.unnormalized_log_prob(obs.y, at, aux)

    _, score, curvature = compute_derivatives(compute_log_prob, family.get_first_predictor(eta))
    complete = abs(family.compute_information(eta, aux))
    remaining = jnp.where(family.has_density(obs.y, aux), complete, abs(curvature) + score * score)
    return [obs.design.blocks[0].compute_gram(obs.weigh(a)) for a in (complete, remaining)]


def _mark_saturated(state: newton.State, grams: list[Array], free: Array) -> newton.State:
    complete, remaining = (restrict_matrix(gram, free[: len(gram)]) for gram in grams)
    factor = compute_inverse_cholesky(remaining + _RIDGE * complete).matrix
    inflation = (factor * multiply_small(complete, factor)).sum()
    is_stationary = (state.iterations > 0) & (state.decrement < _LIMIT_DECREMENT)
    is_stationary |= state.outcome == Outcome.OPTIMAL
    is_saturated = is_stationary & (_MIN_INFORMATION_FRACTION * inflation > 1)
    return state._replace(outcome=jnp.where(is_saturated, Outcome.UNBOUNDED.value, state.outcome))


def detect_saturation(
    rows: Rows, state: newton.State, settings: newton.Settings, family: Family
) -> newton.State:
    """`state`, unbounded if some direction moves only censored rows whose probability is 1.

    The scale may have shrunk on the way there, so that the steps looked like those to a maximum.
    """
    grams = rows.sum(_sum_censored_grams, state.point, family)
    return rows.call(_mark_saturated, state, grams, settings.free)

"""From the point that a search found to the `Estimate` that a `Fit` stores."""

import jax.numpy as jnp

from jaxdev.arrays import Array
from jaxdev.engine import barrier
from jaxdev.engine.dispersion import estimate_dispersion, sum_saturated_loglik
from jaxdev.engine.problem import Estimate, FitContext, FitSums, SolverResult, invalidate_members
from jaxdev.engine.termination import classify_termination, get_coefficients
from jaxdev.execution import Rows
from jaxdev.likelihood import objective
from jaxdev.likelihood.family import AuxValues, Family
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics.linalg import compute_inverse_cholesky, restrict_matrix


def compute_squared_pearson(
    obs: MaskedObservations, eta: Array, family: Family, aux: AuxValues
) -> Array:
    """Squared Pearson residuals at unit weight."""
    squares = jnp.square(obs.y - family.mean(eta, aux))
    variances = jnp.where(squares > 0, family.variance(eta, aux), 1.0)
    return jnp.where(squares > 0, squares / variances, 0.0)


def compute_joint_information(obs: MaskedObservations, point: Array, family: Family) -> Array:
    """The expected information of all parameters: the Hessian at y = mean.

    An auxiliary parameter on a bound counts as known.
    """
    expected = obs._replace(y=family.mean(*objective.decode_point(obs, point, family)))
    _, information = objective.compute_exact_derivatives(expected, point, family)
    size = obs.design.size
    constraints = enumerate(family.auxiliary_parameters.values(), size)
    is_on_bound = jnp.array([constraint.is_on_bound(point[k]) for k, constraint in constraints])
    return restrict_matrix(information, jnp.append(jnp.ones(size, bool), ~is_on_bound))


def compute_fit_sums(obs: MaskedObservations, point: Array, family: Family) -> FitSums:
    """This block's contribution to the `FitSums`."""
    eta, aux = objective.decode_point(obs, point, family)
    if family.uses_observed_information:
        _, information = objective.compute_exact_derivatives(obs, point, family)
    elif family.uses_joint_information and family.auxiliary_parameters:
        information = compute_joint_information(obs, point, family)
    else:
        weights = obs.frequency * objective.compute_working_weights(obs, eta, family, aux)
        information = obs.design.compute_gram(weights)
    pearson = 0.0
    if family.has_dispersion or family.small_sample_df:
        pearson = obs.weigh(compute_squared_pearson(obs, eta, family, aux)).sum()
    deviance, saturated = obs.weigh(family.deviance(obs.y, eta, aux)).sum(), jnp.nan
    if family.has_direct_log_prob:
        logliks = family.weighted_log_prob(obs.y, eta, obs.prior_weight, 1.0, aux)
        saturated = deviance / 2 + obs.mask(obs.frequency * logliks).sum()
    elif family.has_likelihood and not family.dispersion_name:
        saturated = sum_saturated_loglik(obs, 1.0, family, point[obs.design.size :])
    sums = FitSums(deviance, pearson, information, saturated)
    if not barrier.can_reach_boundary(family):
        return sums
    return sums._replace(boundary_row_count=barrier.find_active_rows(obs, eta, family, aux).sum())


def compute_fit_statistics(
    rows: Rows, result: SolverResult, family: Family, is_fallback: bool
) -> Estimate:
    """The deviance, information, dispersion and status at the end of a search."""
    point = result.state.point
    coordinates = point[len(result.free_coef) :]
    sums, dispersion = result.sums or rows.sum(compute_fit_sums, point, family), 1.0
    if family.dispersion_name:
        arguments = family, coordinates, sums.deviance, result.summary.nobs
        dispersion = estimate_dispersion(rows, *arguments, result.known_dispersion)
        saturated = rows.sum(sum_saturated_loglik, dispersion, family, coordinates)
        sums = sums._replace(saturated_loglik=saturated)
    return rows.call(_build_estimate, result, sums, dispersion, family, is_fallback)


def _build_estimate(
    result: SolverResult, sums: FitSums, dispersion: Array, family: Family, is_fallback: Array
) -> Estimate:
    """The `Estimate`, in the user's coordinates."""
    state, basis, summary = result.state, result.basis, result.summary
    size, is_searched = len(basis.is_kept), result.is_searched[: len(sums.information)]
    information = restrict_matrix(sums.information, is_searched)
    factor = jnp.where(is_searched[:, None], compute_inverse_cholesky(information).matrix, 0.0)
    result = result._replace(sums=sums._replace(information=information))
    termination = classify_termination(result, factor, dispersion, family, is_fallback)
    status, is_diverging, dispersion = termination
    context = FitContext(family, basis, summary)
    coef = barrier.shift_into_domain(get_coefficients(state, basis), context)
    held_coef = 0.0 if result.held_coef is None else result.held_coef
    values = family.decode_aux(state.point[size:])
    aux = {name: values[name] for name in family.auxiliary_parameters}
    if family.dispersion_name:
        aux[family.dispersion_name] = family.convert_dispersion(dispersion)
    factor = jnp.concatenate([basis.to_coefficients(factor[:size]), factor[size:]])
    is_bounded = (dispersion != 0) | (not family.has_likelihood)
    if family.has_general_limits:
        is_bounded &= state.value != -jnp.inf
    estimate = Estimate(
        coef=jnp.where(result.free_coef, jnp.where(basis.is_kept, coef, jnp.nan), held_coef),
        inverse_cholesky_factor=factor * family.get_error_scale(dispersion),
        aux_coordinates=state.point[size:],
        aux=aux,
        ml_dispersion=dispersion,
        deviance=jnp.maximum(sums.deviance, 0.0) if family.has_deviance else sums.deviance,
        pearson=sums.pearson,
        saturated_loglik=jnp.where(is_bounded, sums.saturated_loglik, jnp.inf),
        nobs=summary.nobs,
        missing_count=summary.missing_count.astype(jnp.int32),
        rank=basis.is_kept.sum(dtype=jnp.int32),
        status=status,
        iterations=state.iterations,
        total_weight=summary.weight_sum,
        is_diverging=is_diverging,
        is_on_boundary=jnp.asarray(sums.boundary_row_count > 0),
    )
    is_invalid = (summary.invalid_count > 0) | (summary.row_count == 0)
    if family.has_direct_log_prob:
        # The density may be 0 for some response at every point that the search tried.
        is_invalid |= is_fallback & ~(state.value < jnp.inf)
    return invalidate_members(estimate, is_invalid)

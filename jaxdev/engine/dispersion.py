"""The maximum-likelihood dispersion, which follows once the deviance is known."""

import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, select_tree
from jaxdev.execution import Rows
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.links import Pair
from jaxdev.likelihood.objective import run_newton
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics.autodiff import attach_implicit_derivative, compute_derivatives
from jaxdev.solvers import newton

# Below this the guess is exact to rounding, and the search's derivatives are not.
_MIN_SEARCHED_DISPERSION = 1e-20
# The grid spans a factor of five on either side of the guess.
_GRID_POINTS, _GRID_RATIO = 64, 1.05
#: The family, the auxiliary coordinates and the mean deviance.
_Profile = tuple[Family, Array, Array]


def sum_saturated_loglik(
    obs: MaskedObservations, dispersion: Array, family: Family, coordinates: Array
) -> Array:
    """This block's contribution to the saturated log-likelihood."""
    aux = family.decode_aux(coordinates) | obs.columns | {"dispersion": dispersion}
    values = family.saturated_log_prob(obs.y, obs.prior_weight, aux)
    return obs.mask(obs.frequency * values).sum()


def _evaluate_profile(
    obs: MaskedObservations, point: Array, _: Array, profile: _Profile
) -> newton.Evaluation:
    """The negative log-likelihood as a function of the dispersion's logarithm."""
    family, coordinates, mean_deviance = profile

    def compute_loss(log_dispersion: Array) -> Array:
        dispersion = jnp.exp(log_dispersion)
        deviance = obs.mask(obs.frequency).sum() * mean_deviance
        saturated = sum_saturated_loglik(obs, dispersion, family, coordinates)
        return deviance / (2 * dispersion) - saturated

    value, gradient, curvature = compute_derivatives(compute_loss, point[0])
    return newton.Evaluation(value, gradient[None], curvature[None, None], jnp.zeros(()))


def _compute_guess(deviance: Array, nobs: Array, family: Family) -> tuple[Array, Array]:
    mean_deviance = jnp.maximum(deviance, 0.0) / nobs
    return family.initialize_dispersion(mean_deviance), mean_deviance


def _select_lower(first: Pair, second: Pair) -> Pair:
    """Of two (dispersion, loss) pairs, the one with the lower loss."""
    return select_tree(second[1] < first[1], second, first)


def _compute_value(obs: MaskedObservations, dispersion: Array, profile: _Profile) -> Array:
    return _evaluate_profile(obs, jnp.log(dispersion)[None], False, profile).value


def _search_grid(rows: Rows, guess: Array, family: Family, profile: _Profile) -> Array:
    """The best grid point near `guess`, or `guess` itself where the likelihood is unimodal."""

    def take_step(carry: tuple[Pair, Array]) -> tuple[Pair, Array]:
        best, remaining_count = carry
        trial = guess * _GRID_RATIO ** (remaining_count - _GRID_POINTS / 2)
        value = rows.sum(_compute_value, trial, profile)
        return rows.call(_select_lower, best, (trial, value)), remaining_count - 1

    is_needed = family.has_multimodal_dispersion & (guess >= _MIN_SEARCHED_DISPERSION)
    first = (guess, np.float64(np.inf)), _GRID_POINTS * is_needed
    (dispersion, _), _ = rows.while_loop(lambda carry: carry[1] > 0, take_step, first)
    return dispersion


def _initialize_search(guess: Array) -> newton.SearchStart:
    point = jnp.log(guess)[None]
    settings = newton.make_default_settings(jnp.ones(1, bool), tol=1e-9, max_step=2.0)
    state = newton.initialize_state(point, point, jnp.inf, guess >= _MIN_SEARCHED_DISPERSION)
    return state, settings._replace(max_iter=100, max_evaluations=200)


def _get_dispersion(state: newton.State, guess: Array) -> Array:
    is_optimal = state.outcome == newton.Outcome.OPTIMAL
    dispersion = jnp.where(is_optimal, jnp.exp(state.point[0]), jnp.nan)
    return jnp.where(guess < _MIN_SEARCHED_DISPERSION, guess, dispersion)


def estimate_dispersion(
    rows: Rows,
    family: Family,
    coordinates: Array,
    deviance: Array,
    nobs: Array,
    known: Array = None,
) -> Array:
    """The estimate. If it is `known`, the same value with its implicit derivative."""
    guess, mean_deviance = rows.call(_compute_guess, deviance, nobs, family)
    if family.has_closed_form_dispersion:
        return guess
    profile = family, coordinates, mean_deviance
    if known is not None:
        _, gradient, hessian, _ = rows.sum(_evaluate_profile, jnp.log(known)[None], False, profile)
        log_ratio = attach_implicit_derivative(0.0, gradient[0], lambda r: r / hessian[0, 0])
        return known * jnp.exp(log_ratio)
    if family.has_multimodal_dispersion is not None:
        guess = _search_grid(rows, guess, family, profile)
    state, settings = rows.call(_initialize_search, guess)
    state = run_newton(rows, _evaluate_profile, state, settings, profile)
    return rows.call(_get_dispersion, state, guess)

"""Responses simulated from a fit, for `Fit.simulate` and the parametric bootstrap.

The bootstrap needs "sampling rows": each is one response that the family can draw. A draw's
estimate lies near the fit's, whose information is known. So the fast path for deviances is one
kernel that draws the data, runs Newton's method from there, and returns a few values for each draw.
"""

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, PyTree, append_batch_axis, as_result, get_namespace, is_traced
from jaxdev.engine.driver import DEFAULT_TOL, can_share_products
from jaxdev.engine.problem import KernelConfig
from jaxdev.engine.status import emit_fit_warning, has_maximum
from jaxdev.errors import require_count
from jaxdev.execution import Block, Members, Rows, map_members, run_with_fallback
from jaxdev.inference import members, resampling, row_statistics
from jaxdev.inference.estimability import mask_block
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.members import make_member_keys, replace_data, replace_model, trim_padding
from jaxdev.inference.prediction import RowParameters, compute_linear_predictor, get_row_parameters
from jaxdev.inference.resampling import compute_draw_scores, make_draw_keys, refit_draws
from jaxdev.likelihood import objective
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.objective import evaluate_objective
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.model import Model
from jaxdev.model.model import append_model_axis
from jaxdev.numerics import streams
from jaxdev.solvers import newton

_PAIRS_ADVICE = 'Resample rows instead, with jd.bootstrap(fit, kind="pairs").'
# A draw's key, and the temporary arrays that derive it.
_KEY_VALUE_COUNT = 4
# Enough for the deviance of a separated draw to reach its limit.
_MAX_EVALUATIONS = 40
# From this many products in its draws' Hessians, a member is faster in a call of its own.
_MIN_SEPARATE_PRODUCTS = 2**22


def require_distribution(model: Model) -> None:
    """Raise a `ValueError` unless responses can be drawn for this model."""
    family, data = model.family, model.data
    if not family.has_likelihood:
        message = f"The {family.name} family has no distribution to draw from."
        raise ValueError(f"{message} {_PAIRS_ADVICE}")
    if not family.can_sample:
        raise ValueError(f"The family {family!r} has no sampler. Give jd.family a `sample=`.")
    if family.takes_trials and data.weights is not None and not (model.rank or is_traced(data)):
        trials = 1 if data.trials is None else np.asarray(data.trials)
        trial_counts = np.asarray(data.weights) * trials
        trial_counts = trial_counts[np.isfinite(trial_counts)]
        if (abs(trial_counts - trial_counts.round()) > 1e-3).any():
            raise ValueError(
                "In the binomial family `weights` times any `trials` are the numbers of trials, so "
                f"they must be whole numbers to simulate. {_PAIRS_ADVICE}"
            )


def require_data_distribution(model: Model) -> None:
    """`require_distribution`, for draws that must be distributed as the model's own data are."""
    require_distribution(model)
    if model.family.is_censored:
        raise ValueError(
            "A censored model does not say where a new response would be censored, so it has no "
            f"parametric bootstrap. {_PAIRS_ADVICE}"
        )


def _draw_block(block: Block, parameters: RowParameters, config: KernelConfig) -> Array:
    """New responses for some rows of one of `_make_draw_members`."""
    family, (key, dispersion) = parameters.family, parameters.extra
    obs = mask_block(block, family, replace(config, is_shared=True))
    is_present = obs.is_present & ~jnp.isnan(dispersion)
    eta = jnp.where(is_present, compute_linear_predictor(block, parameters, config), jnp.nan)
    keys = streams.split(key, block.row_index)
    values = family.sample(keys, eta, obs.prior_weight, dispersion, parameters.aux | obs.columns)
    is_absent = block.is_data & block.columns.is_absent() & ~jnp.isnan(dispersion)
    return jnp.where(is_present, values, jnp.where(is_absent, 0.0, jnp.nan))


def _draw_kernel(rows: Rows, parameters: RowParameters, config: KernelConfig) -> Array:
    return rows.collect(_draw_block, parameters, config)


def _make_draw_members(fit: FittedModel, keys: Array) -> Members:
    """One member for each of `keys`, (..., draws), with the fit's `RowParameters`."""
    inputs = get_row_parameters(fit), row_statistics.get_sampling_dispersion(fit)
    parameters, dispersion = append_batch_axis(inputs, fit.model.rank)
    parameters = parameters._replace(extra=(keys, dispersion))
    return append_model_axis(fit.model).to_members(parameters, allows_blocks=True)


def _draw_responses(fit: FittedModel, keys: Array, *, may_stay_on_device: bool = False) -> Array:
    """One response vector for each of `keys`, (..., draws), as (..., draws, n)."""
    batch = _make_draw_members(fit, keys)
    batch = replace(batch, device_result_size=batch.row_count * may_stay_on_device)
    return map_members(_draw_kernel, batch, fit.model.kernel_config, per_row=True)


def _count_undrawn_rows(block: Block, parameters: RowParameters, config: KernelConfig) -> Array:
    obs = mask_block(block, parameters.family, replace(config, is_shared=True))
    is_undrawn = jnp.isnan(_draw_block(block, parameters, config))
    return obs.mask(is_undrawn & (obs.prior_weight != 1)).sum()


def _undrawn_count_kernel(rows: Rows, parameters: RowParameters, config: KernelConfig) -> Array:
    return rows.sum(_count_undrawn_rows, parameters, config)


def _check_weighted_draws(fit: FittedModel, keys: Array) -> None:
    """Raise for one fit, and warn for a batch, if a sampler gives NaN for some row's weight."""
    config = fit.model.kernel_config
    counts = map_members(_undrawn_count_kernel, _make_draw_members(fit, keys), config)[..., 0]
    is_undrawn = (counts > 0) & ~np.isnan(row_statistics.get_sampling_dispersion(fit))
    if not is_undrawn.any():
        return
    message = (
        f"The {fit.family.name} family has no distribution whose variance is divided by these "
        "`weights`"
    )
    if not fit.batch_shape:
        raise ValueError(f"{message}. Give repeated rows as `frequency`. {_PAIRS_ADVICE}")
    emit_fit_warning(f"{message}, so some draws of {is_undrawn.sum():,} fits are NaN.")


def simulate(fit: FittedModel, key: Any, draws: int) -> Array:
    """See `Fit.simulate`."""
    if fit.is_clustered:
        raise ValueError(
            "Simulated rows are independent, so they would ignore this fit's clusters. Use "
            "jd.bootstrap(fit) to resample clusters, or fit.source.simulate(key)."
        )
    require_distribution(fit.model)
    draws, row_count = require_count("draws", draws), int(members.get_max_row_count(fit.model))
    resampling.require_draw_memory(math.prod(fit.batch_shape), draws, row_count + _KEY_VALUE_COUNT)
    keys = streams.split(make_member_keys(key, fit.batch_shape)[..., None], np.arange(draws))
    values = _draw_responses(fit, keys)
    has_weights = fit.model.data.weights is not None
    if has_weights and not is_traced(values) and np.isnan(values[..., 0, :]).any():
        _check_weighted_draws(fit, keys[..., :1])
    return as_result(values)


def has_weights(model: Model) -> bool:
    """Whether a counted row may have a weight other than 1."""
    weights = model.data.weights
    if weights is None or is_traced(weights):
        return weights is not None
    return bool(np.any((weights > 0) & (weights != 1)))


def has_likelihood_weights(model: Model) -> bool:
    """Whether no distribution of one response has the weighted likelihood, `aux` included."""
    family = model.family
    is_exponent = family.has_direct_log_prob or bool(family.auxiliary_parameters)
    divides_dispersion = any(column.name == "weights" for column in family.columns)
    # Only in the binomial is a weighted count of successes one count in more trials.
    has_own_counts = family.has_direct_log_prob and model.data.trials is not None
    counts_trials = family.takes_trials and not has_own_counts
    return is_exponent and not (divides_dispersion or counts_trials) and has_weights(model)


def _convert_weights_to_frequencies(model: Model) -> Model:
    """`model` with its weights as frequencies."""
    model = members.densify_groups(model)
    weights, frequency = model.data.weights, model.data.frequency
    frequency = weights if frequency is None else weights * frequency
    return replace_data(model, weights=None, frequency=frequency)


def can_expand_weights(model: Model) -> bool:
    """Whether the weights are concrete integers, small enough to repeat each row by its weight."""
    return members.can_expand_frequencies(_convert_weights_to_frequencies(model))


def expand_weights(fit: FittedModel) -> FittedModel:
    """`fit` with a row of weight w as w rows, which have the same likelihood."""
    model = _convert_weights_to_frequencies(fit.model)
    if fit.family.dispersion_name or not members.can_expand_frequencies(model):
        raise ValueError(
            f"These `weights` multiply the {fit.family.name} log-likelihood, so simulation repeats "
            "each row by its weight. That needs whole weights of moderate size, and data that are "
            "not traced by jit or vmap. Use a Wald or profile result, or "
            'jd.bootstrap(fit, kind="pairs").'
        )
    nobs = np.broadcast_to(members.compute_frequencies(model.data).sum(-1), fit.batch_shape)
    return members.expand_frequencies(fit.with_estimate(model, fit.estimate._replace(nobs=nobs)))


def make_sampling_rows(fit: FittedModel) -> FittedModel:
    """`fit` on equivalent sampling rows."""
    if has_likelihood_weights(fit.model):
        return expand_weights(fit)
    fit = members.expand_frequencies(fit)
    data = fit.model.data
    if data.trials is None or not has_weights(fit.model):
        return fit
    # The mean of several counts is not an integer, so it is valid only as a proportion.
    y, weights = data.get_response(), data.weights * data.trials
    return replace_model(fit, replace_data(fit.model, y=y, trials=None, weights=weights))


def align_sampling_rows(first: FittedModel, second: FittedModel) -> list[FittedModel]:
    """Two fits of the same observations, on the same sampling rows."""
    must_expand = has_likelihood_weights(first.model) or has_likelihood_weights(second.model)
    fits = list(map(expand_weights if must_expand else make_sampling_rows, (first, second)))
    return list(map(replace_model, fits, trim_padding(*(fit.model for fit in fits))))


def replace_responses(model: Model, y: Array) -> Model:
    """`model` with the responses (..., draws, n)."""
    return replace_data(append_model_axis(model), y=y)


def simulate_model(fit: FittedModel, keys: Array, chunk: slice) -> Model:
    """The model of a fit on sampling rows, with responses drawn from that fit."""
    y = _draw_responses(fit, make_draw_keys(keys, chunk), may_stay_on_device=True)
    return replace_responses(fit.model, y)


def _draw_whitened_block(
    block: Block, parameters: RowParameters, factor: Array, config: KernelConfig
) -> MaskedObservations:
    """New responses, in coordinates where the estimate is 0 and its information the identity."""
    obs, eta, *_ = row_statistics.make_fitted_block(block, parameters, config)
    y = block.columns._replace(y=_draw_block(block, parameters, config)).get_response()
    design = obs.design.transform(jnp.zeros(len(factor)), factor)
    return obs._replace(y=jnp.where(obs.is_present, y, obs.y), offset=obs.mask(eta), design=design)


def _compute_score(obs: MaskedObservations, family: Family) -> Array:
    return -evaluate_objective(obs, jnp.zeros(obs.design.size), False, family, 1.0).gradient


def _initialize_search(score: Array, factor: Array) -> tuple[newton.State, newton.Settings]:
    settings = newton.make_default_settings((factor != 0).any(0), tol=DEFAULT_TOL)
    # In these coordinates, the score is the first Newton step.
    state = newton.initialize_state(score, jnp.zeros_like(score), jnp.inf, True)
    return state, settings._replace(max_evaluations=_MAX_EVALUATIONS)


def _compute_deviance(obs: MaskedObservations, state: newton.State, family: Family) -> Array:
    eta, _ = objective.split_point(obs, state.point)
    deviance = obs.weigh(family.deviance(obs.y, eta, family.fixed_parameters | obs.columns)).sum()
    return jnp.where(state.outcome == newton.Outcome.OPTIMAL, deviance, jnp.nan)


def _deviance_kernel(rows: Rows, batched_args: PyTree, config: KernelConfig) -> tuple[Array, Array]:
    parameters, factor = batched_args
    rows, family = rows.map(_draw_whitened_block, parameters, factor, config), parameters.family
    rows = rows.map(MaskedObservations.cache_products)
    score = rows.sum(_compute_score, family)
    state, settings = rows.call(_initialize_search, score, factor)
    state = objective.run_newton(rows, evaluate_objective, state, settings, family, 1.0)
    return rows.sum(_compute_deviance, state, family), score


def _has_fast_path(fit: FittedModel) -> bool:
    """Whether Newton's method from the estimate finds what `refit_draws` would."""
    family = fit.family
    needs_estimator = family.aux_count or family.has_finite_bounds or family.is_multimodal
    return bool(fit.names) and family.has_working_weights and not (needs_estimator or fit.is_firth)


def is_faster_separately(fit: FittedModel, draws: int) -> bool:
    """Whether to take the members one at a time, so that all draws of a call share a design."""
    product_count = draws * members.get_max_row_count(fit.model) * len(fit.names) ** 2
    return _has_fast_path(fit) and product_count >= _MIN_SEPARATE_PRODUCTS


def _refit_deviances(fit: FittedModel, model: Model, where: Array | None = None) -> Array:
    refits = refit_draws(fit, model, where)
    return get_namespace(refits).where(has_maximum(refits.estimate.status), refits.deviance, np.nan)


def compute_observed_scores(fit: FittedModel) -> Array:
    """The scores of the fit's own data, as one more draw. They are 0 at an interior maximum."""
    if _has_fast_path(fit):
        return np.zeros((*fit.batch_shape, 1, len(fit.names)))
    return compute_draw_scores(fit, append_model_axis(fit.model))[..., : len(fit.names)]


def simulate_deviances(fit: FittedModel, keys: Array, chunk: slice) -> tuple[Array, Array]:
    """Each draw's deviance, or NaN if its refit fails, and its whitened scores at `fit`."""
    if is_traced(fit, keys) or not _has_fast_path(fit):
        model = simulate_model(fit, keys, chunk)
        return _refit_deviances(fit, model), compute_draw_scores(fit, model)[..., : len(fit.names)]
    batch = _make_draw_members(fit, make_draw_keys(keys, chunk))
    is_shared = math.prod(fit.batch_shape) == 1 and can_share_products(batch)
    factor = append_batch_axis(fit.estimate.inverse_cholesky_factor, fit.model.rank)
    batched_args = batch.batched_args, factor
    batch = replace(batch, batched_args=batched_args, has_private_columns=not is_shared)
    config = KernelConfig(fit.model.intercept, is_shared=is_shared)
    deviances, scores = map_members(_deviance_kernel, batch, config)

    def refit_members(mask: Array, deviances: Array) -> Array:
        model = simulate_model(fit, keys, chunk)
        return np.where(mask, _refit_deviances(fit, model, mask), deviances)

    is_valid = has_maximum(fit.estimate.status)[..., None]
    return run_with_fallback(deviances, np.isnan, refit_members, where=is_valid), scores

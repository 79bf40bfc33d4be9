"""The fitted distribution of each row's response: its quantiles and its distribution function."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, as_result, expand_batch_dims, get_namespace, is_traced
from jaxdev.engine.problem import KernelConfig
from jaxdev.errors import DataError, abbreviate_list
from jaxdev.execution import Block
from jaxdev.inference import prediction
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.new_rows import read_prediction_rows
from jaxdev.inference.prediction import RowParameters
from jaxdev.inference.row_statistics import get_sampling_dispersion
from jaxdev.model import inputs

# A count that is this far below a whole number has been rounded down.
_COUNT_TOLERANCE = 1e-7


def _get_distribution_arguments(
    block: Block, parameters: RowParameters, config: KernelConfig
) -> tuple[tuple[Any, ...], Array]:
    """(eta, weight, dispersion, aux), and a mask of the rows in which all of them are valid."""
    (conditions, dispersion, *_), data = parameters.extra, block.columns
    eta = prediction.compute_estimable_predictor(block, parameters, config, conditions)
    is_valid = ~jnp.isnan(jnp.atleast_2d(eta)).any(0) & ~jnp.isnan(dispersion)
    for values in (data.trials, data.weights):
        is_valid &= True if values is None else values > 0
    weight = 1.0 if data.weights is None else jnp.where(is_valid, data.weights, 1.0)
    return (eta, weight, dispersion, prediction.get_row_aux(block, parameters)), is_valid


def _compute_quantiles(block: Block, parameters: RowParameters, config: KernelConfig) -> Array:
    arguments, is_valid = _get_distribution_arguments(block, parameters, config)

    def compute_quantile(q: Array) -> Array:
        values = parameters.family.quantile(jnp.full(len(is_valid), q), *arguments)
        if (trials := block.columns.trials) is not None and block.columns.weights is None:
            values = jnp.round(values * trials)
        elif trials is not None:
            values = values * trials
        return jnp.where(is_valid, values, jnp.nan)

    return jax.vmap(compute_quantile, out_axes=1)(parameters.extra[2])


def _compute_cdf(block: Block, parameters: RowParameters, config: KernelConfig) -> Array:
    arguments, is_valid = _get_distribution_arguments(block, parameters, config)
    family, y, (_, weight, _, aux) = parameters.family, block.columns.get_response(), arguments
    if family.is_discrete:
        unit_count = weight * aux.get("trials", 1.0) if family.takes_trials else 1.0
        y = jnp.floor(y * unit_count + _COUNT_TOLERANCE) / unit_count
    is_inside = jnp.isfinite(y) & family.is_valid_response(y)
    inside = jnp.exp(family.log_tails(jnp.where(is_inside, y, 0.5), *arguments)[0])
    values = jnp.where(is_inside, inside, y > family.mean_range[0])
    return jnp.where(is_valid & ~jnp.isnan(y), values, jnp.nan)


def _map_distribution(
    fit: FittedModel, function: Any, new: Any, options: dict[str, Any], *extra: Array
) -> Array:
    if fit.family.is_categorical and not fit.family.has_implied_intercept:
        raise ValueError(
            f"The classes of a {fit.family.name} response have no order, so they have no quantiles "
            "or cumulative probabilities. `predict` gives each class's probability."
        )
    if not fit.family.has_cdf:
        raise ValueError(
            f"Quantiles and probabilities need a distribution function, which {fit.family!r} does "
            "not have." + " Give jd.family a `log_cdf=`." * fit.family.is_custom
        )
    rows = read_prediction_rows(fit.model, new, **options).require_inputs()
    extra = fit.row_space_conditions, get_sampling_dispersion(fit), *extra
    # New rows may have several trials each where the fitted rows had one.
    return prediction.map_rows(fit, function, rows, extra, family=fit.family)


def predict_quantile(fit: FittedModel, new: Any, q: Any, **options: Any) -> Array:
    """See `Fit.predict_quantile`."""
    q = inputs.read_numbers(q, "q")
    if not is_traced(q) and not (q.size and ((q > 0) & (q < 1)).all()):
        raise ValueError(f"`q` must lie between 0 and 1, as 0.9 does; got {q}.")
    levels = expand_batch_dims(q.reshape(-1), 1, fit.model.rank)
    values = _map_distribution(fit, _compute_quantiles, new, options, levels)
    values, classes = values.reshape(values.shape[:-1] + q.shape), fit.classes
    if classes is None or classes == list(range(len(classes))):
        return values
    xp, is_numeric = get_namespace(values), np.asarray(classes).dtype.kind in "iuf"
    labels = np.array([*classes, np.nan], float if is_numeric else object)
    return as_result(xp.asarray(labels)[xp.nan_to_num(values, nan=-1).astype(int)])


def _encode_labels(y: Any, classes: list[Any]) -> Array:
    """The codes of the class labels `y`. Numbers may lie between increasing numeric classes."""
    if classes == list(range(len(classes))):
        return y
    if np.asarray(classes).dtype.kind in "iuf" and classes == sorted(classes):
        y = np.asarray(y, float) if not is_traced(y) else y
        xp = get_namespace(y)
        return xp.where(xp.isnan(y), np.nan, xp.searchsorted(xp.asarray(classes), y, "right") - 1)
    code_by_class, labels = (
        dict(zip(classes, range(len(classes)), strict=True)),
        np.array(y, object),
    )
    for index, label in enumerate(labels.flat):
        if label not in code_by_class:
            raise DataError(
                f"`y` holds {label!r} at index {index}, which is not one of the classes "
                f"{abbreviate_list(classes)}."
            )
    return np.reshape([code_by_class[label] for label in labels.flat], labels.shape)


def predict_cdf(fit: FittedModel, new: Any, y: Any, **options: Any) -> Array:
    """See `Fit.predict_cdf`."""
    if y is None and (new is not None or any(value is not None for value in options.values())):
        raise ValueError("New rows need the values `y` at which to compute P(Y <= y).")
    if y is not None and fit.classes is not None:
        y = _encode_labels(y, fit.classes)
    return _map_distribution(fit, _compute_cdf, new, options | {"y": y})

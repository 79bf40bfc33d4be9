"""`split_inference`: select terms on a random part of the rows, and fit them on the other part."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, expand_batch_dims, get_namespace, is_traced
from jaxdev.engine.status import Status, emit_fit_warning
from jaxdev.errors import DataError, require_fraction
from jaxdev.execution import call_compiled
from jaxdev.inference.members import sum_by_index
from jaxdev.inference.sandwich import warn_of_undefined_errors
from jaxdev.model import Model
from jaxdev.numerics import samplers, streams
from jaxdev.results.display import describe_fit
from jaxdev.results.fit import Fit
from jaxdev.selection.refit import RobustModel, find_sandwich_spec
from jaxdev.selection.submodel import Scope, fit_submodel, get_categorical_factors, get_full_model


def split_inference(
    model: Model | Fit, select: Callable[[Model], Any], *, fraction: float = 0.5, key: Any = 0
) -> Fit:
    """Select terms on a random `fraction` of the rows, and fit them to the other rows.

    The selection is independent of those rows, so the fit's p-values and intervals are valid.
    `select` takes a `Model` and returns anything with a `selected` mask over its terms: the result
    of `stepwise` or `best_subset`, or one solution of the LASSO.

    A robust fit gives a robust fit, and `stepwise` uses its covariance on the first part. Its
    clusters are never divided.

    >>> import numpy as np, jaxdev as jd
    >>> X = np.random.default_rng(0).normal(size=(50, 4))
    >>> fit = jd.split_inference(jd.Model(X[:, :3], 2 * X[:, 1] + X[:, 3]), jd.stepwise)
    >>> int(fit.nobs), "x2" in fit.names
    (25, True)
    """
    model, sandwich = get_full_model(model), find_sandwich_spec(model)
    model.require_single_predictor("jd.split_inference")
    if not callable(select):
        raise TypeError(
            "`select` must be a function from a Model to a selection, such as jd.stepwise, not "
            f"{type(select).__name__}."
        )
    require_fraction("fraction", fraction, 0.5)
    cluster_codes = None if sandwich is None else sandwich.get_cluster_codes(model)
    selection_part, inference_part = _split_rows(model, float(fraction), key, cluster_codes)
    if sandwich is not None:
        selection_part = RobustModel.from_model(selection_part, sandwich)
    selected, is_invalid = _parse_selection(select(selection_part), model)
    fit = fit_submodel(inference_part, Scope.from_model(model).add_parents(selected), is_invalid)
    if not is_traced(fit):
        emit_fit_warning(describe_fit(fit))
    if sandwich is None:
        return fit
    robust_fit = sandwich.apply_to(fit)
    if not is_traced(fit):
        warn_of_undefined_errors(robust_fit)
    return robust_fit


def _parse_selection(selection: Any, model: Model) -> tuple[Array, Array]:
    """The selected terms, and the members whose selection has the status `INVALID_DATA`."""
    selected, shape = getattr(selection, "selected", None), (*model.batch_shape, len(model.terms))
    if selected is None or np.shape(selected) != shape:
        raise TypeError(
            f"`select` must return a selection whose `selected` has shape {shape}, but returned "
            f"a {type(selection).__name__} without one. For the LASSO, return one solution, as "
            "in `lambda model: jd.lasso_cv(model).best('1se')`."
        )
    status = getattr(selection, "status", Status.CONVERGED)
    xp = get_namespace(selected, status)
    is_invalid = xp.broadcast_to(xp.asarray(status) == Status.INVALID_DATA.value, shape[:-1])
    return xp.asarray(selected, bool), is_invalid


def _compute_group_starts(model: Model) -> Array:
    """For each row, the index of the first row of its group."""
    row_count = model.data.X.shape[-2]
    if model.segments is None:
        return np.zeros(row_count, int)
    start, size = (np.ravel(part) for part in model.segments)
    # After indexing a batch, a row that belongs to no member is a group of its own.
    starts = np.arange(row_count)
    rows = np.repeat(start - (np.cumsum(size) - size), size) + np.arange(size.sum())
    starts[rows] = np.repeat(start, size)
    return starts


def _reserve_levels(model: Model, groups: Array, priorities: Array) -> Array:
    """A mask of the row with the lowest priority in each cell of each categorical term."""
    xp, categorical = get_namespace(model, priorities), get_categorical_factors(model.layout)
    is_reserved = xp.zeros(len(priorities), bool)
    for term in model.layout.terms:
        if term.factors <= categorical:
            X = model.data.X[(0,) * model.rank][:, np.array(term.columns, int) - model.intercept]
            cells = xp.concatenate([xp.nan_to_num(X.T), groups[None]])
            order = xp.lexsort((priorities, *cells))
            is_first = xp.pad((xp.diff(cells[:, order]) != 0).any(0), (1, 0), constant_values=True)
            is_reserved = is_reserved | is_first[xp.argsort(order)]
    return is_reserved


def _thin_counts(keys: Array, counts: Array, fraction: Array) -> Array:
    keys, fraction = jnp.broadcast_to(keys, counts.shape), jnp.broadcast_to(fraction, counts.shape)
    return samplers.binomial(keys, counts, jnp.log(fraction), jnp.log1p(-fraction))


def _choose_units(groups: Array, priorities: Array, is_absent: Array, fraction: float) -> Array:
    """A mask of the `fraction` of each group's present units with the highest `priorities`."""
    xp = get_namespace(priorities, is_absent)
    ranks = xp.argsort(xp.lexsort((priorities, groups))) - np.searchsorted(np.sort(groups), groups)
    present_count = sum_by_index(~is_absent, groups, int(groups.max()) + 1)[groups]
    return ranks.astype(float) >= present_count - xp.round(fraction * present_count)


def _choose_clusters(
    model: Model, cluster_codes: Array, is_absent: Array, fraction: float, key: Any
) -> Array:
    """A mask of the rows in `fraction` of each group's clusters."""
    groups = _compute_group_starts(model)
    pairs, row_units = np.unique(np.c_[groups, cluster_codes], axis=0, return_inverse=True)
    priorities = streams.uniform(streams.split(streams.make_root_key(key), pairs[:, 1]))
    xp, row_units = get_namespace(model, priorities), row_units.ravel()
    is_reserved = _reserve_levels(model, groups, xp.where(is_absent, 2.0, priorities[row_units]))
    is_reserved = sum_by_index(is_reserved & ~is_absent, row_units, len(pairs)) > 0
    is_absent = sum_by_index(~is_absent, row_units, len(pairs)) == 0
    priorities = xp.where(is_absent, 2.0, xp.where(is_reserved, priorities - 1, priorities))
    is_chosen = _choose_units(pairs[:, 0], priorities, is_absent, fraction)
    if xp is np and not model.batch_shape and (~is_chosen).sum() < 2:
        raise DataError(
            f"A `fraction` of {fraction:g} of {(~is_absent).sum()} clusters leaves fewer than two "
            "for the inference."
        )
    return is_chosen[row_units]


def _split_rows(model: Model, fraction: float, key: Any, cluster_codes: Array) -> list[Model]:
    """The model on `fraction` of each group's rows or clusters, and on the rest, with every level.

    Without the reference level, a factor's coefficients would change their meaning. Rows of the
    other part get frequency 0, so shapes do not change.
    """
    data, groups = model.data, _compute_group_starts(model)
    keys = streams.split(streams.make_root_key(key), np.arange(len(groups)) - groups)
    xp, is_absent = get_namespace(model, keys), data.is_absent()
    is_absent = xp.broadcast_to(is_absent.all(tuple(range(is_absent.ndim - 1))), groups.shape)
    if cluster_codes is None:
        priorities = streams.uniform(streams.split(keys, 0)) + 2 * is_absent
        is_reserved = _reserve_levels(model, groups, priorities)
        is_chosen = _choose_units(groups, priorities - is_reserved, is_absent, fraction)
    else:
        # A row without a response has no cluster label of its own.
        is_absent = is_absent | xp.isnan(data.y).all(tuple(range(model.rank)))
        is_chosen = _choose_clusters(model, cluster_codes, is_absent, fraction, key)
    is_chosen = expand_batch_dims(is_chosen, 1, model.rank)

    frequency = xp.ones(is_chosen.shape) if data.frequency is None else data.frequency
    total = xp.asarray(frequency, float)
    first = xp.where(is_chosen, total, 0.0)
    if data.frequency is not None and cluster_codes is None:
        # An integer frequency is split by a binomial draw, as that many rows would be.
        is_repeated = (total > 1) & (total < 2**52) & (total == xp.round(total))
        args = streams.split(keys, 1), xp.where(is_repeated, total, 0.0), fraction
        is_eager = not is_traced(args)
        counts = np.asarray(call_compiled(_thin_counts, *args)) if is_eager else _thin_counts(*args)
        max_counts = total - expand_batch_dims(is_reserved, 1, model.rank)
        first = xp.where(is_repeated, xp.minimum(counts, max_counts), first)
    second = xp.where(first == total, 0.0, total - xp.nan_to_num(first))
    if xp is np and not model.batch_shape and not (first.any() and second.any()):
        raise DataError(f"A `fraction` of {fraction:g} leaves one part without any rows.")
    return [model.replace(data=data._replace(frequency=part)) for part in (first, second)]

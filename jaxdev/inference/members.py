"""Iteration over chunks of a batch's members, and alignment of the rows that their fits count."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxdev import arrays
from jaxdev.arrays import Array, PyTree, get_namespace, is_traced, prepend_batch_axes
from jaxdev.errors import require_members
from jaxdev.execution import StaticInt, call_at_data
from jaxdev.execution.planning import fits_in_one_partition, map_partitions
from jaxdev.inference.fitted import FittedModel
from jaxdev.likelihood.observations import Observations
from jaxdev.model import Model, validation
from jaxdev.model.model import append_model_axis
from jaxdev.numerics import streams

_MAX_EXPANDED_VALUES = 2**27


def get_max_row_count(model: Model) -> int:
    """The row count of the largest member."""
    return int(model.data.X.shape[-2]) if model.segments is None else model.segments.max_size


def count_design_values(*models: Model) -> int:
    """The values in one member's design and a few per-row vectors, summed over `models`."""
    return sum(get_max_row_count(model) * (len(model.names) + 4) for model in models)


def replace_data(model: Model, **fields: Array) -> Model:
    """`model` with some of its per-row `fields` replaced."""
    return model.replace(data=model.data.replace_arrays(**fields))


def replace_model(fit: FittedModel, model: Model) -> FittedModel:
    """`fit`'s estimate on another `model`."""
    return fit.with_estimate(model, fit.estimate)


def append_fit_axis(fit: FittedModel) -> FittedModel:
    """`fit` with a last batch axis of length 1."""
    estimate = call_at_data(arrays.append_batch_axis, fit.estimate, StaticInt(fit.model.rank))
    return fit.with_estimate(append_model_axis(fit.model), estimate)


def _get_batch_shape(item: FittedModel | Model | Array) -> tuple[int, ...]:
    return item.batch_shape if isinstance(item, FittedModel | Model) else np.shape(item)


def map_member_chunks(
    function: Callable[..., PyTree],
    *items: FittedModel | Model | Array,
    values_per_member: int,
    where: Array | None = None,
) -> PyTree:
    """`function(*items)`, in chunks of members whose working arrays fit in memory.

    An array among `items` holds one value per member. Outside `where` the results are undefined.
    """
    shape = np.broadcast_shapes(*map(_get_batch_shape, items))
    items = tuple(prepend_batch_axes(a, len(shape) - len(_get_batch_shape(a))) for a in items)
    require_members(shape)
    if is_traced(items, where) or not shape:
        return function(*items)
    count = math.prod(shape)
    indices = np.arange(count) if where is None else np.flatnonzero(np.broadcast_to(where, shape))
    if len(indices) == count and fits_in_one_partition(count * values_per_member):
        return function(*items)

    def evaluate_chunk(chunk: slice) -> PyTree:
        index = np.unravel_index(indices[chunk], shape)
        keys = (zip(index, _get_batch_shape(item), strict=True) for item in items)
        pairs = zip(items, keys, strict=True)
        return function(*(item[tuple(i * (n > 1) for i, n in key)] for item, key in pairs))

    def scatter_results(values: Array) -> Array:
        result = np.zeros((count, *values.shape[1:]), values.dtype)
        result[indices] = values
        return result.reshape(shape + values.shape[1:])

    results = map_partitions(evaluate_chunk, len(indices), values_per_member)
    return jax.tree.map(scatter_results, results)


def flatten_indices(indices: Array, batch_shape: tuple[int, ...], length: int) -> Array:
    """Renumber `indices`, (..., n), in range(length), so that no two members share one."""
    return indices + length * np.arange(math.prod(batch_shape)).reshape(*batch_shape, 1)


def sum_rows_by_index(values: Array, indices: Array, length: int) -> Array:
    """Sum the rows of `values`, (..., n, k), that have equal `indices`, as (..., length, k)."""
    shape = values.shape[:-2]
    indices = flatten_indices(indices, shape, length).ravel()
    rows, total = values.reshape(indices.size, values.shape[-1]), math.prod(shape) * length
    sums: Array
    if is_traced(rows, indices):
        sums = jax.ops.segment_sum(rows, indices, total)
    else:
        sums = np.stack([np.bincount(indices, column, total) for column in rows.T], -1)
    return sums.reshape(*shape, length, values.shape[-1])


def sum_by_index(values: Array, indices: Array, length: int) -> Array:
    """The sums of `values`, (..., n), at each of `indices` in range(length), as (..., length)."""
    xp = get_namespace(values, indices)
    values, indices = xp.broadcast_arrays(xp.asarray(values, float), indices)
    return sum_rows_by_index(values[..., None], indices.astype(int), length)[..., 0]


def _compute_counted_mask(data: Observations) -> Array:
    is_numpy = get_namespace(data) is np
    norms = validation.compute_row_norms(np.asarray(data.X)) if is_numpy else abs(data.X).sum(-1)
    return ~data.is_absent() & ~data.is_missing(norms)


def find_counted_rows(data: Observations) -> Array:
    """The mask of rows that are neither absent nor missing."""
    if arrays.is_on_accelerator(data.X):
        return arrays.fetch(call_at_data(_compute_counted_mask, data))
    return _compute_counted_mask(data if is_traced(data) else jax.tree.map(arrays.fetch, data))


def compute_frequencies(data: Observations) -> Array:
    """Each row's frequency, or 0 if it is absent or missing."""
    frequency = 1.0 if data.frequency is None else data.frequency
    return get_namespace(data).where(find_counted_rows(data), frequency, 0.0)


def _replace_rows(model: Model, data: Observations, row_mask: Array) -> Model:
    """`model` on rows that have no table position. Those outside `row_mask` are missing."""
    origin = model.layout.origin
    if origin is not None:
        rows, zero = np.arange(row_mask.shape[-1]), np.zeros((), int)
        origin = replace(origin, rows=rows, dropped_count=zero, groups=None, segments=None)
    y = get_namespace(data, row_mask).where(row_mask, data.y, np.nan)
    return model.replace(data=data._replace(y=y), layout=replace(model.layout, origin=origin))


def densify_groups(model: Model) -> Model:
    """`model` with the groups of `by` along a batch axis, padded to one row count."""
    if model.segments is None:
        return model
    members = model.to_members(None, allows_blocks=True).pad_segments()
    row_mask = np.arange(members.row_count) < model.segments.size[..., None]
    return _replace_rows(model, members.columns, row_mask)


def densify_vector(model: Model, values: Array) -> Array:
    """`values`, one for each of `model`'s rows, on the rows of `densify_groups(model)`."""
    if model.segments is None:
        return values
    rows = model.segments.start[..., None] + np.arange(get_max_row_count(model))
    return values[np.minimum(rows, len(values) - 1)]


def _gather_rows(model: Model, rows: Array, row_mask: Array) -> Model:
    data, xp = model.data, get_namespace(model.data, rows)
    vectors = {name: xp.take_along_axis(a, rows, -1) for name, a in data.get_vectors().items()}
    X = xp.take_along_axis(data.X, rows[..., None], -2)
    return _replace_rows(model, Observations(X).replace_arrays(**vectors), row_mask)


def _compact_rows(model: Model) -> Model:
    """`model` with its counted rows first."""
    mask = find_counted_rows(model.data)
    xp = get_namespace(mask)
    if xp is np and mask.all():
        return model
    row_counts = mask.sum(-1, keepdims=True)
    length = max(int(row_counts.max()), 1) if xp is np else mask.shape[-1]
    rows = xp.argsort(~mask, axis=-1, stable=True)[..., :length]
    return _gather_rows(model, rows, np.arange(length) < row_counts)


def align_rows(*models: Model) -> list[Model]:
    """Models of the same observations, with each observation in the same row of all."""
    models = tuple(map(densify_groups, models))
    return trim_padding(*(models if is_traced(models) else map(_compact_rows, models)))


def trim_padding(*models: Model) -> list[Model]:
    """Truncate the models to one row count. Only an invalid member of one can need more rows."""
    row_counts = set(map(get_max_row_count, models))
    if len(row_counts) == 1:
        return list(models)
    rows = np.arange(min(row_counts)).reshape((1,) * models[0].rank + (-1,))
    return [_gather_rows(model, rows, rows >= 0) for model in models]


def can_expand_frequencies(model: Model) -> bool:
    """Whether `expand_frequencies` accepts `model`, which has no groups."""
    if is_traced(model.data):
        return False
    counts = np.nan_to_num(compute_frequencies(model.data), posinf=0, neginf=0)
    value_count = counts.sum(-1).max() * len(model.names)
    return bool((counts == counts.round()).all() and value_count <= _MAX_EXPANDED_VALUES)


def expand_frequencies(fit: FittedModel) -> FittedModel:
    """`fit` with one row for each counted observation, and those rows first."""
    model = densify_groups(fit.model)
    if model.data.frequency is None:
        return replace_model(fit, _compact_rows(model))
    if is_traced(model.data):
        raise ValueError("Resampling repeats rows by their `frequency`, which jit cannot do.")
    counts = np.nan_to_num(compute_frequencies(model.data), posinf=0, neginf=0)
    if (counts != counts.round()).any():
        raise ValueError("Resampling repeats rows by their `frequency`, so that must be whole.")
    counts = np.maximum(counts, 0).astype(np.int64)
    row_counts = counts.sum(-1, keepdims=True)
    if row_counts.max() * len(model.names) > _MAX_EXPANDED_VALUES:
        raise ValueError(
            f"Resampling repeats rows by their `frequency`, and {row_counts.max():,} rows are too "
            "many. Pool them into `trials`, or into counts with an offset."
        )
    row_mask = np.arange(max(row_counts.max(), 1)) < row_counts
    rows = np.zeros(row_mask.shape, np.int64)
    rows[row_mask] = np.repeat(np.arange(counts.size) % counts.shape[-1], counts.ravel())
    return replace_model(fit, _gather_rows(replace_data(model, frequency=None), rows, row_mask))


def make_member_keys(key: Any, shape: tuple[int, ...]) -> Array:
    """An independent stream for each member of a batch."""
    return streams.split(streams.make_root_key(key), np.arange(math.prod(shape)).reshape(shape))

"""Checks that two results describe the same observations, and that their models are nested."""

import functools
import itertools
import math
import operator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, get_namespace, is_on_accelerator, is_traced
from jaxdev.engine.status import Status, has_maximum
from jaxdev.execution import call_at_data
from jaxdev.inference import estimation, members
from jaxdev.inference.data_hashes import HashedResult, compare_data, has_response
from jaxdev.inference.fitted import FittedModel, InformationCriteria, Saturated
from jaxdev.inference.members import densify_groups, densify_vector, map_member_chunks
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import Observations
from jaxdev.model import Model
from jaxdev.model.layout import Layout

_SAME_ROWS_HINT = (
    "Fit both to the same rows, for instance by dropping rows with missing values first."
)
_ROW_DIFFERENCES = (
    "as their responses differ",
    "as their weights or trials differ",
    "as their frequencies differ",
    "as their censoring or their `columns` differ",
    "though equally many",
)
# The fraction of a vector's sum of squares that rounding may leave outside a span that contains it.
_SPAN_TOLERANCE = 1e-11


def require_fit(fit: Any) -> FittedModel:
    """Return `fit`, or raise a `TypeError` unless it is a `Fit`."""
    if not isinstance(fit, FittedModel):
        raise TypeError(f"Expected a Fit from jd.fit or jd.glm, not {type(fit).__name__}.")
    return fit


def require_testable(fit: Any) -> FittedModel:
    """`require_fit`, which also raises if `fit` withholds its tests and intervals."""
    require_fit(fit).require_inference()
    return fit


def require_likelihood(result: Any, operation: str) -> None:
    """Raise an error unless `result` has a log-likelihood."""
    if not isinstance(result, InformationCriteria):
        require_fit(result)
    if isinstance(result, FittedModel | Saturated) and not result.family.has_likelihood:
        raise ValueError(
            f"The {result.family.name} family has no likelihood, which {operation} needs. Use "
            "jd.f_test."
        )


def _get_status(result: Any) -> Array:
    return result.status if is_traced(result.status) else np.asarray(result.status)


def is_maximal(result: Any) -> Array:
    """The members whose log-likelihood is the maximum, or its limit."""
    is_valid = has_maximum(_get_status(result))
    if isinstance(result, FittedModel) and not result.family.has_deviance:
        # A scale that collapses on a few rows gives an infinite likelihood, which tests nothing.
        return is_valid & (result.loglik < np.inf)
    return is_valid


def _get_row_values(data: Observations) -> tuple[Array, Array]:
    """Each row's response and precision."""
    with np.errstate(all="ignore"):
        precision = math.prod(a for a in (data.weights, data.trials) if a is not None)
        return data.get_response(), precision


def _get_column_values(model: Model, other: Model) -> list[Array]:
    """The censoring, and the family's other columns that both models have."""
    names = [{c.name for c in each.family.columns if c.is_required} for each in (model, other)]
    columns = model.data.columns or {}
    return [columns.get("censored", 0.0), *(columns[name] for name in sorted(names[0] & names[1]))]


def _compare_rows(first: Model, second: Model, is_valid: Array) -> tuple[Array, Array]:
    """Both row counts, and which of `_ROW_DIFFERENCES` hold, for each member."""
    counts, columns = [], []
    for model, other in ((first, second), (second, first)):
        dense, origin = densify_groups(model), model.layout.origin
        data = dense.data
        mask = members.find_counted_rows(data) & is_valid[..., None]
        indices = densify_vector(model, origin.rows) if origin else np.arange(mask.shape[-1])
        frequency = 1 if data.frequency is None else data.frequency
        values = (*_get_row_values(data), frequency, indices, *_get_column_values(dense, other))
        counts.append(mask.sum(-1))
        selected = [np.broadcast_to(a, mask.shape)[mask] for a in values]
        columns.append([*selected[:3], np.concatenate(selected[4:]), selected[3]])
    differs = [False] * len(_ROW_DIFFERENCES)
    if (counts[0] == counts[1]).all():
        differs = [not np.allclose(a, b, 1e-12, 0) for a, b in zip(*columns, strict=True)]
    return counts, np.broadcast_to(differs, (*is_valid.shape, len(differs)))


def _compare_traced_rows(first: Model, second: Model) -> Array:
    """The members whose rows agree. Only array models of equal length can be paired by index."""
    is_paired = all(model.layout.origin is None for model in (first, second))
    row_counts = {members.get_max_row_count(model) for model in (first, second)}
    if first is second or not is_paired or len(row_counts) > 1:
        return np.True_
    xp, columns = get_namespace(first, second), []
    for model, other in ((first, second), (second, first)):
        counts = members.compute_frequencies(model.data)
        values = *_get_row_values(model.data), counts, *_get_column_values(model, other)
        columns.append([xp.where(counts > 0, a, 0.0) for a in values])
    is_same = (xp.isclose(a, b, 1e-12, 0).all(-1) for a, b in zip(*columns, strict=True))
    return functools.reduce(operator.and_, is_same)


def _has_identical_rows(first: FittedModel | Model, second: FittedModel | Model) -> bool:
    """A fast sufficient test of equal observations."""
    if not (isinstance(first, FittedModel) and isinstance(second, FittedModel)):
        return False
    a, b = (fit.model.data._replace(offset=None).get_vectors() for fit in (first, second))
    # Groups selected from one table keep all of its rows, and differ only in their segments.
    a["segments"], b["segments"] = first.model.segments, second.model.segments
    return (
        not (np.any(first.n_dropped) or np.any(second.n_dropped))
        and a.keys() == b.keys()
        and all(a[name] is b[name] or np.array_equal(a[name], b[name]) for name in a)
    )


def _require_equal_counts(counts: list[Array], is_valid: Array) -> Array:
    # A log-likelihood given as one total may have a count of NaN.
    is_same = ~(abs(counts[0] - counts[1]) > 1e-12 * counts[0])
    if not is_traced(is_same, is_valid) and (differs := is_valid & ~is_same).any():
        a, b = (np.broadcast_to(count, differs.shape)[differs][0] for count in counts)
        raise ValueError(
            f"The models were fitted to different rows: {a:g} and {b:g} of them. {_SAME_ROWS_HINT}"
        )
    return is_same


def _require_equal_hashes(pair: list[Any], is_valid: Array, *, is_nested: bool) -> Array:
    """Compare a result of `jd.mle` with another one, or with the response of a `Fit`."""
    arrays = [item.get_hashed_arrays() for item in pair if isinstance(item, HashedResult)]
    models = [item.model for item in pair if isinstance(item, FittedModel)]
    if len(arrays) == 2:
        is_same = compare_data(*arrays, is_nested=is_nested)
    elif arrays and models and models[0].segments is None:
        data = models[0].data
        with np.errstate(all="ignore"):
            # A binary response may be coded as -1 and 1.
            is_same = has_response(arrays[0], [data.y, data.get_response(), 2 * data.y - 1])
    else:
        return np.True_
    if not is_traced(is_same, is_valid) and np.any(is_valid & ~is_same):
        raise ValueError(
            "The models were fitted to different rows: their data differ. Give both the same "
            "arrays, and let each `log_lik` select its predictors and recode its response."
        )
    return is_same


def require_same_rows(first: Any, second: Any, *, is_nested: bool = False) -> Array:
    """Raise a `ValueError` unless both results, or a fit and a model, have the same observations.

    Under a transformation nothing raises. Returns the mask of members that agree. `is_nested` says
    that `first` must be a special case of `second`.
    """
    pair = [item.source if isinstance(item, Saturated) else item for item in (first, second)]
    a, b = (item.batch_shape if isinstance(item, Model) else np.shape(item.status) for item in pair)
    try:
        is_valid = np.ones(np.broadcast_shapes(a, b), bool)
    except ValueError:
        raise ValueError(f"The batches have different shapes: {a} and {b}.") from None
    results = [item for item in pair if not isinstance(item, Model)]
    for result in results:
        is_valid = is_valid & (_get_status(result) != Status.INVALID_DATA.value)
    if len(results) == 2:
        is_valid = is_valid & _require_equal_counts([result.nobs for result in results], is_valid)
    models = [item.model if isinstance(item, FittedModel) else item for item in pair]
    is_valid = is_valid & _require_equal_hashes(pair, is_valid, is_nested=is_nested)
    if not all(isinstance(model, Model) for model in models):
        return is_valid
    if is_traced(pair):
        return is_valid & _compare_traced_rows(*models)
    if models[0] is models[1] or _has_identical_rows(*pair):
        return is_valid
    size = members.count_design_values(*models)
    counts, differs = map_member_chunks(_compare_rows, *models, is_valid, values_per_member=size)
    _require_equal_counts(counts, is_valid)
    # Row indices are comparable only between two arrays, or two tables, of equal length.
    origins = [(model.layout.origin, model.data.X.shape[-2]) for model in models]
    tables = {(origin is None, origin.table_row_count if origin else n) for origin, n in origins}
    for k, cause in enumerate(_ROW_DIFFERENCES[: None if len(tables) == 1 else -1]):
        if differs[..., k].any():
            message = f"The models were fitted to different rows, {cause}."
            raise ValueError(f"{message} {_SAME_ROWS_HINT}")
    return is_valid


def _is_equal_function(a: Any, b: Any) -> bool:
    """Whether two links or log-densities are equal, apart from any traced parameters."""
    structures: list[object] = [jax.tree.structure(a), jax.tree.structure(b)]
    return structures[0] == structures[1] if is_traced(a, b) else a == b


def _get_base(family: Family) -> Any:
    """The family that `family` wraps, or None."""
    return getattr(family, "base", None)


def is_same_family(a: Family, b: Family) -> bool:
    """Whether two families differ at most in their parameters."""
    a, b = a.user_family, b.user_family
    if (base := _get_base(a)) is not None:
        return type(a) is type(b) and is_same_family(base, _get_base(b))
    functions = [(family.link, getattr(family, "program", None)) for family in (a, b)]
    return a.name == b.name and _is_equal_function(*functions)


def _has_fixed_parameters_of(small: Family, big: Family) -> bool:
    fixed = small.fixed_parameters
    return all(
        name in fixed and (is_traced(value, fixed) or np.all(value == fixed[name]))
        for name, value in big.fixed_parameters.items()
    )


def _is_plain_subfamily(small: Family, big: Family) -> bool:
    if small.rate_ranges and big.rate_ranges:
        pairs = zip(small.rate_ranges, big.rate_ranges, strict=True)
        return _is_equal_function(small.link, big.link) and (
            is_traced(small, big) or all(np.all((b[0] <= s[0]) & (s[1] <= b[1])) for s, b in pairs)
        )
    if not is_same_family(small, big):
        is_limit = big.is_boundary_case(small) and _is_equal_function(small.link, big.link)
        return small.is_custom or big.is_custom or is_limit
    return len(small.predictors) == len(big.predictors) and _has_fixed_parameters_of(small, big)


def count_boundary_parameters(small: Family, big: Family) -> int | None:
    """How many parameters of `big` lie on a bound where it equals `small`; None if it never does.

    A custom family is taken to contain any other, and to be contained in it.
    """
    small, big = small.user_family, big.user_family
    small_base, big_base = _get_base(small), _get_base(big)
    if small_base is None and big_base is None:
        return int(big.is_boundary_case(small)) if _is_plain_subfamily(small, big) else None
    if type(small) is type(big):
        is_nested = _has_fixed_parameters_of(small, big)
        return count_boundary_parameters(small_base, big_base) if is_nested else None
    if big_base is not None and big.is_boundary_case(big_base):
        count = count_boundary_parameters(small, big_base)
        return None if count is None else count + 1
    return 0 if small.is_custom or big.is_custom else None


def is_subfamily(small: Family, big: Family) -> bool:
    """Whether `small` can be a special case of `big`, whichever parameters have predictors."""
    return count_boundary_parameters(small, big) is not None


def require_more_parameters(df: Array, is_valid: Array) -> None:
    """Raise a `ValueError` if no member has a parameter to test."""
    if not is_traced(df, is_valid) and np.any(is_valid) and np.all((df <= 0) | ~is_valid):
        raise ValueError(
            "The first model must be nested in the second, which must have more parameters. Swap "
            "them, or for models that are not nested use jd.compare or jd.vuong_test."
        )


def _is_equal_array(a: Array, b: Array) -> bool:
    return a is b or (a is not None and b is not None and np.array_equal(a, b, equal_nan=True))


def _compare_columns(small: Array, big: Array) -> Array:
    """Whether each column of `small` is one of `big`, in one fused pass on their device."""
    a, b = small[..., :, None], big[..., None, :]
    is_equal = (a == b) | (jnp.isnan(a) & jnp.isnan(b))
    return is_equal.all(tuple(range(small.ndim - 1))).any(1).all()


def _has_column_subset(small: Model, big: Model) -> bool:
    """Whether each of `small`'s columns is one of `big`'s: a fast sufficient test of nesting."""
    has_same_offset = _is_equal_array(small.data.offset, big.data.offset)
    if small.intercept > big.intercept or big.included_mask is not None or not has_same_offset:
        return False
    if is_on_accelerator(big.data.X) and small.data.X.shape[:-1] == big.data.X.shape[:-1]:
        return bool(call_at_data(_compare_columns, small.data.X, big.data.X))
    a, b = (np.moveaxis(np.asarray(model.data.X), -1, 0) for model in (small, big))
    if a.shape[1:] != b.shape[1:]:
        return len(a) == 0
    head = (0,) * small.rank + (slice(64),)
    return all(
        any(_is_equal_array(x[head], z[head]) and _is_equal_array(x, z) for z in b) for x in a
    )


def _is_in_span(small: Model, big: Model) -> Array:
    """Whether a generic linear predictor of `small` has no residual on the columns of `big`."""
    small, big = jax.tree.map(np.asarray, members.align_rows(small, big))
    mask = members.find_counted_rows(small.data) & members.find_counted_rows(big.data)
    row_count = np.maximum(mask.sum(-1, keepdims=True), 1)

    def standardize_column(values: Array, *, center: bool, tolerance: Array = 0.0) -> Array:
        values = np.where(mask, values, 0.0)
        # A constant column is rounding error after centring, and must not be scaled up.
        tolerance = tolerance + 1e-11 * abs(values).max(-1, keepdims=True)
        values = np.where(mask, values - center * values.sum(-1, keepdims=True) / row_count, 0.0)
        scale = abs(values).max(-1, keepdims=True)
        return np.where(scale > tolerance, values / scale, 0.0)

    coef = np.random.default_rng(0).uniform(1, 2, len(small.names)) * small.coefficient_mask
    offsets = [0.0 if model.data.offset is None else model.data.offset for model in (small, big)]
    with np.errstate(all="ignore"):
        tolerance = 1e-9 * np.where(mask, abs(offsets[0]), 0.0).max(-1, keepdims=True)
        eta = standardize_column(offsets[0] - offsets[1], center=False, tolerance=tolerance)
        eta = eta + (coef[..., :1] if small.intercept else 0.0)
        for j, column in enumerate(np.moveaxis(small.data.X, -1, 0), int(small.intercept)):
            eta = eta + coef[..., j, None] * standardize_column(column, center=small.intercept)
        data = Observations(big.data.X, np.where(mask, eta, np.nan))
        deviance = estimation.estimate_model(big.to_least_squares(data)).deviance
        return ~(deviance > _SPAN_TOLERANCE * np.square(np.where(mask, eta, 0.0)).sum(-1))


def make_intercept_explicit(model: Model) -> Model:
    """`model`, with a first coefficient for any constant that its family absorbs."""
    if not model.family.has_implied_intercept:
        return model
    layout, included = model.layout, model.included_mask
    if included is not None:
        padding = [(0, 0)] * model.rank + [(1, 0)]
        included = get_namespace(included).pad(included, padding, constant_values=True)
    layout = replace(layout, names=("Intercept", *layout.names), intercept=True, terms=())
    return model.replace(layout=layout, included_mask=included)


def _split_predictors(model: Model) -> dict[int | str | None, Model]:
    """A least-squares model of each predictor, by its parameter's name or its index.

    The key None has a constant, which stands for a parameter without a predictor.
    """
    model = make_intercept_explicit(densify_groups(model))
    data, first_index, specs = model.data, 0, model.family.predictors
    y = np.where(members.find_counted_rows(data), data.y, np.nan)

    def make_model(X: Array, offset: Array, layout: Layout, included: Array | None) -> Model:
        predictor = model.to_least_squares(Observations(X, y, offset=offset))
        return predictor.replace(layout=layout, included_mask=included)

    constant = make_model(data.X[..., :0], None, Layout(("Intercept",), True, ()), None)
    models: dict[int | str | None, Model] = {None: constant}
    parts = zip(specs, model.layout.predictor_blocks, data.list_offsets(model.family), strict=True)
    for k, (spec, block, offset) in enumerate(parts):
        index, first_index = slice(first_index, first_index + block.size), first_index + block.size
        layout = Layout(model.layout.names[index], block.has_intercept, ())
        included = None if model.included_mask is None else model.included_mask[..., index]
        X = data.X[..., block.start : block.stop]
        models[spec.name if spec.has_own_design else k] = make_model(X, offset, layout, included)
    return models


def has_nested_columns(small: Model, big: Model) -> Array:
    """The members in which `big` can give every linear predictor that `small` can."""
    if is_traced(small, big):
        return np.True_
    if any(model.layout.blocks or model.family.has_implied_intercept for model in (small, big)):
        first, second = _split_predictors(small), _split_predictors(big)
        keys = [key for key in first | second if key is not None]
        pairs = ((first.get(key, first[None]), second.get(key, second[None])) for key in keys)
        return functools.reduce(operator.and_, itertools.starmap(has_nested_columns, pairs))
    if _has_column_subset(small, big):
        return np.True_
    size = members.count_design_values(small, big)
    return map_member_chunks(_is_in_span, small, big, values_per_member=size)


def require_nested_columns(small: Model, big: Model, is_valid: Array) -> Array:
    """The valid members that are nested, or a `ValueError` if none is. Jit skips this check."""
    is_nested = is_valid & has_nested_columns(small, big)
    if not is_traced(is_nested) and np.any(is_valid) and not np.any(is_nested):
        extra = ", ".join(name for name in small.names if name not in big.names)
        raise ValueError(
            "The models are not nested: the second cannot reproduce the first one's columns"
            f"{extra and f' ({extra})'} and offset. Use jd.compare or jd.vuong_test."
        )
    return is_nested


def is_grouped_further(small: Any, big: Any) -> bool:
    """Whether `big` was fitted `by` more columns than `small`, as in Chow's test."""
    if not (isinstance(small, FittedModel) and isinstance(big, FittedModel)):
        return False
    pooled, separate = small.model.layout.origin, big.model.layout.origin
    if pooled is None or separate is None or separate.segments is None:
        return False
    return (set(pooled.by) if pooled.segments else set()) < set(separate.by)


def _find_row_members(model: Model) -> Array:
    """The index of the member that each of the model's rows belongs to, or -1."""
    member_indices = np.full(model.data.X.shape[-2], 0 if model.segments is None else -1)
    if model.segments is not None:
        for index, (start, size) in enumerate(zip(*map(np.ravel, model.segments), strict=True)):
            member_indices[start : start + size] = index
    return member_indices


def split_into_groups(small: FittedModel, big: FittedModel) -> tuple[Model, Array]:
    """`small`'s model on `big`'s groups, and the member of `small` that contains each group."""
    pooled, separate = small.model.layout.origin, big.model.layout.origin
    assert pooled is not None
    assert separate is not None
    error = ValueError(
        "The models were fitted to different rows: the second one's groups must divide the first "
        "one's rows."
    )
    parents, groups = _find_row_members(small.model), _find_row_members(big.model)
    if not np.array_equal(np.sort(pooled.rows[parents >= 0]), np.sort(separate.rows[groups >= 0])):
        raise error
    pooled_index = np.zeros(max(pooled.table_row_count, separate.table_row_count), int)
    pooled_index[pooled.rows] = np.arange(len(pooled.rows))
    order, parent = pooled_index[separate.rows], np.zeros(big.batch_shape, int)
    parent.flat[groups[groups >= 0]] = parents[order][groups >= 0]
    has_two_parents = np.any((parent.ravel()[groups] != parents[order]) & (groups >= 0))
    if has_two_parents or (small.batch_shape and pooled.segments is None):
        raise error
    ndim, new_axes = small.model.rank, (None,) * big.model.rank
    data = jax.tree.map(lambda a: a.reshape(a.shape[ndim:])[order][new_axes], small.model.data)
    shape = small.batch_shape
    family = jax.tree.map(lambda a: np.broadcast_to(a, shape).flat[parent], small.family)
    layout = replace(small.model.layout, origin=replace(separate, formula_spec=pooled.formula_spec))
    return small.model.replace(data=data, family=family, layout=layout, included_mask=None), parent

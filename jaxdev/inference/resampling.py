"""What bootstraps share: draws and refits, a statistic of each refit, and intervals from those."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, PyTree, divide_safely, expand_batch_dims, get_namespace, is_traced
from jaxdev.configuration import restore_caller_settings
from jaxdev.engine.problem import invalidate_members
from jaxdev.engine.status import emit_fit_warning, has_maximum
from jaxdev.errors import FitWarning
from jaxdev.execution.planning import map_partitions
from jaxdev.inference import members
from jaxdev.inference.estimation import estimate_firth, estimate_model
from jaxdev.inference.fitted import FittedModel, find_determined_coefficients
from jaxdev.inference.mle_fitted import FittedLikelihood
from jaxdev.inference.row_statistics import FittedBlock, sum_rows
from jaxdev.memory import require_memory
from jaxdev.model import Model
from jaxdev.model.model import append_model_axis
from jaxdev.numerics import streams, tails

# Below this many members, a Python loop takes less time than compiling.
_MIN_COMPILED_MEMBERS = 1000
# As a multiple of the largest term of the predictor: enough to reverse a diverging one.
_SHIFT_FACTOR = 4.0
# As fractions of the replicates' spread and of their value: the solvers' and the rounding error.
_TIE_TOLERANCE, _ROUNDING_TOLERANCE = 1e-6, 1e-14


def count_values_per_draw(fit: FittedModel, row_count: int) -> int:
    """The working size of one member's draw of `row_count` rows and its refit."""
    return 2 * row_count + 3 * (len(fit.names) + 3) ** 2


def count_bootstrap_values(fit: FittedModel, draws: int) -> int:
    """The working size of all of one member's draws, with its own copy of the expanded design."""
    row_count = members.get_max_row_count(fit.model)
    if fit.model.data.frequency is not None and not is_traced(fit):
        row_count = int(np.nan_to_num(fit.nobs, posinf=0).max()) + 1
    return draws * count_values_per_draw(fit, row_count) + 4 * row_count * len(fit.names)


def map_draw_chunks(
    function: Callable[[slice], PyTree],
    fit: FittedModel,
    keys: Array,
    draws: int,
    result_size: int = 1,
) -> PyTree:
    """`function(chunk)` for chunks of draws that fit in memory, joined along the draws' axis.

    `result_size` is the number of floats that `function` returns for one draw of one member.
    """
    working_size = count_values_per_draw(fit, members.get_max_row_count(fit.model))
    if is_traced(fit, keys):
        require_draw_memory(keys.size, draws, working_size)
        return function(slice(0, draws))
    # The chunks' results and their concatenation exist at the same time.
    require_draw_memory(keys.size, draws, 2 * result_size + 2)
    return map_partitions(function, draws, keys.size * working_size, fit.model.rank)


def make_draw_keys(keys: Array, chunk: slice) -> Array:
    """The random streams of a `chunk` of each member's draws."""
    return streams.split(keys[..., None], np.arange(chunk.start, chunk.stop))


def refit_draws(fit: FittedModel, model: Model, where: Array | None = None) -> FittedModel:
    """`fit`'s estimator on draws of its data, along a last batch axis, without warnings."""
    estimate = (estimate_firth if fit.is_firth else estimate_model)(model, where=where)
    # A row that could not be drawn, such as one of 2.5 trials, must not count as a missing one.
    lacks_rows = estimate.nobs < fit.estimate.nobs[..., None]
    if is_traced(lacks_rows) or lacks_rows.any():
        estimate = invalidate_members(estimate, lacks_rows)
    return fit.with_estimate(model, estimate)


class SamplingUnits(NamedTuple):
    """The rows or clusters that a nonparametric bootstrap draws with replacement."""

    #: Each member's number of units; 0 if its fit failed.
    unit_count: Array
    #: The unit of each counted row, (..., n), below `unit_count`. None if units are rows.
    row_units: Array | None


def find_sampling_units(fit: FittedModel, codes: Array | None) -> tuple[FittedModel, SamplingUnits]:
    """`fit` on rows that can be resampled, and each member's rows or clusters among them.

    The cluster `codes` are from `densify_vector`.
    """
    xp, is_valid = get_namespace(fit), has_maximum(fit.estimate.status)
    if codes is None:
        row_count = xp.where(is_valid, fit.estimate.nobs, 0.0)
        return members.expand_frequencies(fit), SamplingUnits(row_count, None)
    model, codes = members.densify_groups(fit.model), expand_batch_dims(codes, 1, fit.model.rank)
    row_mask = members.find_counted_rows(model.data)
    is_present = members.sum_by_index(row_mask, codes, int(codes.max()) + 1) > 0
    row_units = xp.take_along_axis(xp.maximum(is_present.cumsum(-1) - 1, 0), codes, -1)
    count = is_present.sum(-1).astype(float)
    # All resamples of a single cluster are equal, so their variance would be a spurious 0.
    units = SamplingUnits(xp.where(is_valid & (count > 1), count, 0.0), row_units)
    return members.replace_model(fit, model), units


def draw_multiplicities(fit: FittedModel, units: SamplingUnits, keys: Array, chunk: slice) -> Array:
    """How often each draw contains each row's unit, (..., draws, n)."""
    return draw_unit_counts(members.get_max_row_count(fit.model), units, keys, chunk)


def draw_unit_counts(row_count: int, units: SamplingUnits, keys: Array, chunk: slice) -> Array:
    """`draw_multiplicities` of `row_count` rows."""
    xp, length = get_namespace(units, keys), row_count
    if units.row_units is not None and not is_traced(units):
        length = int(units.row_units.max()) + 1
    unit_count = units.unit_count[..., None, None]
    indices = np.arange(length).reshape((1,) * keys.ndim + (1, length))
    samples = streams.uniform(make_draw_keys(keys, chunk)[..., None], indices) * unit_count
    counts = members.sum_by_index(indices.astype(float) < unit_count, samples, length)
    if units.row_units is None:
        return counts
    return xp.take_along_axis(counts, units.row_units[..., None, :], -1)


def resample_model(fit: FittedModel, units: SamplingUnits, keys: Array, chunk: slice) -> Model:
    """The model of `fit`, with its `units` drawn with replacement as a `frequency`."""
    model, counts = append_model_axis(fit.model), draw_multiplicities(fit, units, keys, chunk)
    if model.data.frequency is not None:
        with np.errstate(invalid="ignore"):
            counts = counts * model.data.frequency
    return members.replace_data(model, frequency=counts)


def _sum_scores(fitted: FittedBlock) -> Array:
    obs, deviance = fitted.obs, fitted.compute_deviance()
    scores = fitted.compute_scores() * obs.mask(obs.frequency)[None]
    aux_scores = scores[len(obs.design.blocks) :].sum(1)
    return jnp.concatenate(
        [fitted.sum_coefficient_scores(list(scores)), aux_scores, deviance[None]]
    )


def compute_draw_scores(fit: FittedModel, draw_model: Model) -> Array:
    """Each draw's whitened scores, and last its deviance, at `fit`'s estimate: (..., draws, k + 1).

    To first order, they determine the draw's estimate.
    """
    estimate = members.append_fit_axis(fit).estimate
    totals = sum_rows(FittedModel(draw_model, estimate), _sum_scores)
    xp, family, factor = get_namespace(totals), fit.family, fit.estimate.inverse_cholesky_factor
    dispersion = fit.estimate.ml_dispersion[..., None, None]
    dispersion = xp.where(dispersion > 0, dispersion, 1.0)
    # `factor` includes the family's `get_error_scale`, while the scores are at unit dispersion.
    scale = xp.sqrt(dispersion) if family.has_dispersion else family.get_error_scale(dispersion)
    size = factor.shape[-1]
    whitened = totals[..., :size] @ xp.where(xp.isfinite(factor), factor, 0.0) / scale
    return xp.concatenate([whitened, totals[..., size:-1], totals[..., -1:] / dispersion], -1)


def regress_on_scores(values: Array, scores: Array, is_usable: Array) -> tuple[Array, Array, Array]:
    """Regress `values`, (..., draws), on an intercept and `scores`, (..., draws, k).

    Returns centred fitted values, residuals and leverages, which are 0 where not `is_usable`.
    """
    xp = get_namespace(values, scores, is_usable)
    weights = is_usable[..., None] / xp.maximum(is_usable.sum(-1), 1)[..., None, None]

    def center_columns(columns: Array) -> Array:
        columns = xp.where(is_usable[..., None] & xp.isfinite(columns), columns, 0.0)
        return (columns - weights.mT @ columns) * is_usable[..., None]

    y, X = center_columns(values[..., None]), center_columns(scores)
    if not X.shape[-1]:
        return 0 * y[..., 0], y[..., 0], weights[..., 0]
    gram = X.mT @ X
    # The scores have unit scale, so a tiny column is rounding error.
    norms = xp.sqrt(xp.diagonal(gram, 0, -2, -1))[..., None]
    scale = xp.where(norms > 1e-9 * norms.max(-2, keepdims=True), 1 / (norms + 1e-300), 0.0)
    scales = scale * scale.mT
    dual_basis = X @ (xp.linalg.pinv(gram * scales, rtol=1e-10, hermitian=True) * scales)
    fitted, leverages = dual_basis @ (X.mT @ y), (dual_basis * X).sum(-1) + weights[..., 0]
    return fitted[..., 0], (y - fitted)[..., 0], leverages


def require_draw_memory(member_count: int, draws: int, values_per_draw: int) -> None:
    """Raise a `DataError` unless `values_per_draw` floats of every draw fit in memory."""
    suffix = f" for {member_count:,} fits" if member_count > 1 else ""
    require_memory(
        8 * member_count * draws * values_per_draw,
        f"`draws`={draws:,}{suffix}",
        "Use fewer `draws`" + (", or fewer fits in one call." if suffix else "."),
    )


#: Takes a single fit, of the type that the user passed.
Statistic = Callable[[Any], Array]
AnyFit = FittedModel | FittedLikelihood


def _make_member_getter(fits: AnyFit) -> Callable[[tuple[Array, ...]], AnyFit]:
    """Index a batch without `by`. Unlike `fits[index]`, this broadcasts no shared leaf."""
    leaves, structure = jax.tree.flatten(fits)

    def get_member(index: tuple[Array, ...]) -> FittedModel:
        member_leaves = [
            leaf[tuple(i if size > 1 else 0 for i, size in zip(index, leaf.shape, strict=False))]
            for leaf in leaves
        ]
        return jax.tree.unflatten(structure, member_leaves)

    return get_member


def _call_statistic(statistic: Statistic, fit: AnyFit) -> Array:
    with restore_caller_settings():
        value = statistic(fit)
    return get_namespace(value).asarray(value, dtype=float)


def _map_traced(statistic: Statistic, fits: AnyFit) -> Array:
    shape, get_member = fits.batch_shape, _make_member_getter(jax.tree.map(jnp.asarray, fits))
    indices = tuple(np.indices(shape).reshape(len(shape), -1))
    try:
        values = jax.lax.map(lambda index: _call_statistic(statistic, get_member(index)), indices)
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            "Under jit or vmap, `statistic` must be traceable: write it with jax.numpy, and "
            "without Python branches on the fit's values."
        ) from error
    return values.reshape(shape + values.shape[1:])


def _try_map_compiled(statistic: Statistic, fits: AnyFit, is_regular: Array) -> Array | None:
    """`_map_traced` in NumPy; None unless `statistic` is a pure, traceable function."""
    get_member = _make_member_getter(fits)
    # The Python loop raises again any error that tracing did not cause.
    with contextlib.suppress(Exception):
        values = np.array(jax.jit(lambda fits: _map_traced(statistic, fits))(fits))
        # A trace makes side effects such as NumPy's random draws constant, which two calls reveal.
        indices = [tuple(index) for index in np.argwhere(is_regular)[[0, -1]]]
        expected = np.array([_call_statistic(statistic, get_member(index)) for index in indices])
        actual = np.array([values[index] for index in indices])
        if actual.shape == expected.shape and np.allclose(actual, expected, 1e-9, 0, True):
            return values
    return None


@contextlib.contextmanager
def _suppress_warnings() -> Iterator[None]:
    """`jd.bootstrap` warns once for all refits."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=FitWarning):
        yield


def evaluate_statistic(
    statistic: Statistic, fits: AnyFit, is_needed: Array, shape: tuple[int, ...]
) -> tuple[Array, list[Exception]]:
    """`statistic` of each member that `is_needed`, (..., *`shape`), and the errors that gave NaN.

    It never receives a batch, so its reductions and indices cannot mix members.
    """
    if is_traced(fits, is_needed):
        return _map_traced(statistic, fits), []
    get_member, values = _make_member_getter(fits), None
    errors: list[Exception] = []
    is_regular = is_needed & fits.converged
    if isinstance(fits, FittedModel):
        is_regular &= ~fits.model.find_aliased(fits.coef).any(-1)
    with _suppress_warnings():
        if is_regular.sum() >= _MIN_COMPILED_MEMBERS:
            values = _try_map_compiled(statistic, fits, is_regular)
        if values is None:
            values = np.full(fits.batch_shape + shape, np.nan)
        else:
            is_needed = is_needed & ~is_regular
        for index in map(tuple, np.argwhere(is_needed).tolist()):
            try:
                value = _call_statistic(statistic, get_member(index))
            except (ValueError, ArithmeticError) as error:
                value = np.full(shape, np.nan)
                errors.append(error.with_traceback(None))
            if is_traced(value):
                return _map_traced(statistic, fits), []
            if value.shape != shape:
                raise ValueError(
                    f"`statistic` must return one shape, but returned {shape} and {value.shape}."
                )
            values[index] = value
    return values, errors


def find_value_shape(statistic: Statistic, fits: AnyFit) -> tuple[int, ...]:
    """The shape of `statistic`. If it raises for every member, the last error propagates."""
    if is_traced(fits):
        return _map_traced(statistic, fits).shape[len(fits.batch_shape) :]
    get_member, is_valid = _make_member_getter(fits), has_maximum(np.asarray(fits.status))
    *others, last = map(tuple, np.argwhere(is_valid | ~is_valid.any()))
    with _suppress_warnings():
        for index in others:
            with contextlib.suppress(ValueError, ArithmeticError):
                return np.shape(_call_statistic(statistic, get_member(index)))
        return np.shape(_call_statistic(statistic, get_member(last)))


def find_undetermined_shift(refits: FittedModel, original: Model) -> Array:
    """A large change of coefficients, (..., draws, p), that the refits' data do not constrain."""
    xp, coef = get_namespace(refits, original), refits.estimate.coef
    X = xp.where(members.find_counted_rows(original.data)[..., None], abs(original.data.X), 0.0)
    # An intercept has the column index -1.
    scales = xp.concatenate([X.max(-2), xp.ones((*X.shape[:-2], 1))], -1)
    scales, shift = (
        scales[..., original.layout.coefficient_columns][..., None, :],
        xp.zeros(coef.shape),
    )
    for index, condition in enumerate(refits.alias_conditions + refits.separation_conditions):
        norms = (abs(condition.defect) * scales[..., None]).max(-2, keepdims=True)
        # Irrational weights keep a contrast of two directions from cancelling.
        weights = 1 + np.sqrt(2 + np.arange(coef.shape[-1])) * np.pi * (1 + index) % 1
        shift = shift + divide_safely(condition.defect, norms, 0.0) @ weights
    magnitude = xp.nan_to_num(abs(coef) * scales).max(-1, keepdims=True, initial=0.0)
    shift = _SHIFT_FACTOR * xp.where(magnitude > 0, magnitude, 1.0) * shift
    return xp.where(find_determined_coefficients(refits), 0.0, shift)


def measure_sensitivity(
    statistic: Statistic, fits: FittedModel, values: Array, shift: Array, is_needed: Array
) -> Array:
    """The most that `values` of `statistic` change when the coefficients move by +-`shift`."""
    xp, coef = get_namespace(values, shift), fits.estimate.coef
    # The covariance moves too, so that the error of an undetermined coefficient is undetermined.
    factor, change = fits.estimate.inverse_cholesky_factor, xp.zeros(values.shape)
    factor_shift = divide_safely(shift, xp.sqrt(fits.dispersion)[..., None], 0.0)
    padding = [(0, 0)] * (shift.ndim - 1) + [(0, factor.shape[-2] - coef.shape[-1])]
    factor = factor + xp.pad(factor_shift, padding)[..., None]
    shape = values.shape[is_needed.ndim :]
    for sign in (1, -1):
        shifted = xp.where(shift != 0, xp.nan_to_num(coef) + sign * shift, coef)
        estimate = fits.estimate._replace(coef=shifted, inverse_cholesky_factor=factor)
        other, _ = evaluate_statistic(statistic, replace(fits, estimate=estimate), is_needed, shape)
        with np.errstate(invalid="ignore"):
            change = xp.maximum(change, xp.where(other == values, 0.0, abs(other - values)))
    return change


def compute_tail_levels(values: Array, level: Array) -> Array:
    """The probabilities below the two limits of each central interval, (..., 2)."""
    xp = get_namespace(values, level)
    return xp.broadcast_to(xp.asarray([1 - level, 1 + level]) / 2, (*values.shape[:-1], 2))


def compute_quantiles(values: Array, levels: Array) -> Array:
    """The (draws + 1) * level-th smallest of the values that are not NaN, interpolated."""
    xp = get_namespace(values, levels)
    count = (~xp.isnan(values)).sum(-1, keepdims=True)
    index = xp.clip(xp.nan_to_num(levels) * (count + 1) - 1, 0, xp.maximum(count - 1, 0))
    # Compiled rounding to decimals can perturb an integer index, here to beyond the last value.
    values, nearest = xp.sort(values, -1), xp.round(index)
    index = xp.where(abs(index - nearest) < 1e-9, nearest, index)
    low, high = (xp.take_along_axis(values, f(index).astype(int), -1) for f in (xp.floor, xp.ceil))
    with np.errstate(invalid="ignore"):
        quantiles = xp.where(low == high, low, (1 - index % 1) * low + index % 1 * high)
    return xp.where(xp.isnan(levels), np.nan, quantiles)


def compute_typical_magnitude(values: Array) -> Array:
    """The 90th percentile of the finite `abs(values)`, as (..., 1); 0 if none is finite."""
    xp = get_namespace(values)
    magnitudes = xp.where(xp.isfinite(values), abs(values), np.nan)
    return xp.nan_to_num(compute_quantiles(magnitudes, xp.full((*values.shape[:-1], 1), 0.9)))


def compute_bca_levels(levels: Array, values: Array, original: Array, scores: Array) -> Array:
    """Efron's (1987) levels. The acceleration is a sixth of the skewness of the statistic's
    linear part, found by regressing the replicates on the draws' scores.
    """
    xp = get_namespace(values, original, scores)
    count = (~xp.isnan(values)).sum(-1, keepdims=True).astype(float)
    with np.errstate(invalid="ignore"):
        deviations = xp.where(values == original, 0.0, values - original)
    deviation_scale = compute_typical_magnitude(deviations)
    # A discrete statistic often equals `original`, and rounding must not decide on which side.
    magnitude = xp.where(xp.isfinite(original), abs(original), 0.0)
    tol = _TIE_TOLERANCE * deviation_scale + _ROUNDING_TOLERANCE * magnitude
    below_weights = xp.where(deviations < -tol, 0.5, 0.0) + xp.where(deviations <= tol, 0.5, 0.0)
    fraction = divide_safely(below_weights.sum(-1, keepdims=True), count)
    is_interior = ~xp.isnan(original) & (fraction > 0) & (fraction < 1)
    bias = tails.normal_quantile(xp.where(is_interior, fraction, np.nan))
    standardized = deviations / xp.where(deviation_scale > 0, deviation_scale, 1.0)
    linear, *_ = regress_on_scores(standardized, scores, xp.isfinite(deviations))
    squares, cubes = ((linear**power).sum(-1, keepdims=True) for power in (2, 3))
    acceleration = divide_safely(cubes, 6 * squares**1.5, 0.0) * xp.sqrt(count)
    shifted = bias + tails.normal_quantile(levels)
    return tails.normal_cdf(bias + divide_safely(shifted, 1 - acceleration * shifted))


def describe_bootstrap(result: Any) -> str:
    """The `repr` of a bootstrap's result."""
    failed = "" if is_traced(result) else f", {np.sum(result.failed):,} failed"
    batch = f", batch {result.fit.batch_shape}" if result.fit.batch_shape else ""
    return f"<Bootstrap: {result.kind}, {result.draws:,} draws{batch}{failed}>"


def warn_of_statistic_errors(errors: list[Exception]) -> None:
    """Warn of the `errors` that `evaluate_statistic` turned into NaN."""
    if errors:
        emit_fit_warning(
            f"`statistic` is NaN in {len(errors):,} refits, where it raised: {errors[0]!r}"
        )


def compute_percentile_interval(values: Array, level: Array) -> Array:
    """The central interval of the `values` along their last axis that are not NaN."""
    return compute_quantiles(values, compute_tail_levels(values, level))

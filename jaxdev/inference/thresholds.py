"""The stimulus at which a fitted curve reaches a probability, its slope there, and intervals."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, PyTree, as_result, get_namespace, is_traced, prepend_batch_axes
from jaxdev.design.block import get_predictor_indices
from jaxdev.engine.status import has_maximum
from jaxdev.errors import DataError, require_choice
from jaxdev.execution import Members, Rows, map_members
from jaxdev.inference import comparability, estimability, members, profile, resampling
from jaxdev.inference.bootstrap import Bootstrap, run_bootstrap
from jaxdev.inference.derived import estimate_quantity, is_converged_or_separated
from jaxdev.inference.estimation import estimate_model
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.members import find_counted_rows
from jaxdev.inference.new_rows import encode_new_rows
from jaxdev.inference.prediction import get_row_parameters
from jaxdev.inference.profile import ProfilePoint
from jaxdev.inference.sandwich import require_model_based
from jaxdev.likelihood.family import AuxValues, PredictorSpec
from jaxdev.likelihood.links import BaseLink, compute_sigmoid_fraction
from jaxdev.likelihood.observations import Observations
from jaxdev.model import Model
from jaxdev.model.model import append_model_axis
from jaxdev.numerics import tails

# Stimulus values over a range that detects a square, a hinge or an absolute value.
_TEST_STIMULI = np.array([1.0, 2.0, 2.0**-20, 2.0**20, -(2.0**20)])
_RATE_NAMES = ("guess", "lapse")


class PredictorLines(NamedTuple):
    """The predictor is `base @ (coef, 1) + t * direction @ (coef, 1)`, with a row per condition.

    The last column is the offset. `t` is the stimulus, or if `is_logarithmic` its logarithm.
    """

    base: Array
    direction: Array
    is_logarithmic: bool
    #: Like `base`, the predictor of each guess or lapse rate that has one.
    rate_rows: dict[str, Array]


class CurvePoints(NamedTuple):
    """The points of a curve at which a threshold or a slope is evaluated."""

    #: (conditions, coefficients + 1), as in `PredictorLines`.
    base: Array
    direction: Array
    #: The levels of performance; NaN stands for halfway between the asymptotes.
    levels: Array
    rate_rows: dict[str, Array]


def _choose_stimulus(model: Model, fixed_names: list[str], stimulus: str | None) -> str:
    names = numeric_names = model.names[model.intercept :]
    if (origin := model.layout.origin) is not None:
        names = origin.formula_spec.variables
        numeric_names = [name for name in names if origin.formula_spec.levels.get(name) is None]
    if stimulus is not None:
        require_choice("stimulus", stimulus, numeric_names)
    free_names = [name for name in numeric_names if name not in fixed_names]
    candidates = [stimulus] if stimulus else free_names
    if not candidates:
        raise ValueError("The model has no numeric predictor, outside `at`, to be the stimulus.")
    if len(candidates) > 1:
        raise ValueError(
            f"Any of {candidates} could be the stimulus. Give the values of the others in `at`."
        )
    if missing := [name for name in names if name not in (*fixed_names, *candidates)]:
        example = ", ".join(f"{name!r}: [...]" for name in missing)
        raise ValueError(f"The curve depends on more than the stimulus. Pass at={{{example}}}.")
    return candidates[0]


def _read_conditions(at: Any) -> tuple[dict[str, Any], tuple[int, ...]]:
    """The columns of `at`, and the shape that it gives the result."""
    if at is None:
        return {}, ()
    from jaxdev.model import tables  # noqa: PLC0415 - pandas is slow to import

    is_single = isinstance(at, dict) and all(np.ndim(value) == 0 for value in at.values())
    table = tables.Table(tables.broadcast_scalars(at))
    columns = {name: table.get_column(name, as_levels=True) for name in table.names}
    return columns, () if is_single else (table.row_count,)


def compute_predictor_lines(
    model: Model, at: Any, stimulus: str | None
) -> tuple[PredictorLines, tuple[int, ...]]:
    """One line for each row of `at`, and the shape that those rows give a result."""
    columns, shape = _read_conditions(at)
    name, count = _choose_stimulus(model, list(columns), stimulus), int(np.prod(shape))
    table = {key: column.repeat(len(_TEST_STIMULI)) for key, column in columns.items()}
    origin = model.layout.origin
    if origin is None and model.layout.blocks:
        raise ValueError("With several predictors, a threshold needs a model from formulas.")
    if model.data.offset is not None and (origin is None or origin.formula_spec.has_offset_array):
        raise ValueError("A threshold needs the offset as part of the formula, not as an array.")
    message = f"A threshold needs a predictor that is a straight line in `{name}` or its logarithm."
    try:
        stimuli = np.tile(_TEST_STIMULI, count)
        is_array = not table and origin is None
        new = encode_new_rows(model, stimuli if is_array else table | {name: stimuli}, None)
    except DataError as error:
        if "Cannot evaluate" not in str(error):
            raise
        raise ValueError(message) from error
    # An intercept has the column index -1.
    design = np.column_stack([new.X, np.ones(len(new.X))])[:, model.layout.coefficient_columns]
    indices, offsets = (
        get_predictor_indices(model.layout.predictor_blocks),
        new.list_offsets(model.family),
    )

    def get_rows(index: int) -> Array:
        offset: Array = np.zeros(len(design)) if offsets[index] is None else offsets[index]
        rows = np.column_stack([np.where(indices == index, design, 0.0), offset])
        return rows.reshape(count, len(_TEST_STIMULI), -1)

    rows, specs = get_rows(0), enumerate(model.family.predictors)
    rates = {spec.name: get_rows(index) for index, spec in specs if spec.name in _RATE_NAMES}
    if any((values != values[:, :1]).any() for values in rates.values()):
        raise ValueError(f"A threshold needs guess and lapse rates that do not depend on `{name}`.")
    rates = {key: values[:, 0] for key, values in rates.items()}
    for is_logarithmic, t in ((False, _TEST_STIMULI), (True, np.log(_TEST_STIMULI[:-1]))):
        direction = (rows[:, 1] - rows[:, 0]) / (t[1] - t[0])
        base = rows[:, 0] - t[0] * direction
        line = base[:, None] + t[:, None] * direction[:, None]
        if np.allclose(rows[:, : len(t)], line, rtol=1e-6, atol=1e-6 * abs(direction).max()):
            return PredictorLines(base, direction, is_logarithmic, rates), shape
    raise ValueError(message)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _CurveQuantity:
    """A threshold, as the `t` of `PredictorLines`, or a slope; both are (conditions, levels)."""

    link: BaseLink
    is_slope: bool = field(metadata={"static": True})
    is_logarithmic: bool = field(metadata={"static": True})
    rates: tuple[PredictorSpec, ...] = field(metadata={"static": True})
    uses_aux = True
    allows_aliased: ClassVar[bool] = True

    def __call__(self, coef: Array, aux: AuxValues, points: CurvePoints) -> Array:
        for spec in self.rates:
            predictor = points.rate_rows[spec.name] @ jnp.append(coef, 1.0)
            aux = aux | {spec.name: spec.link.mean(predictor)[:, None]}
        fraction = compute_sigmoid_fraction(points.levels[None], aux)
        is_reached = (fraction > 0) & (fraction < 1)
        eta = self.link.compute_predictor(jnp.where(is_reached, fraction, 0.5))
        intercept, gradient = ((part @ jnp.append(coef, 1.0))[:, None] for part in points[:2])
        position = (eta - intercept) / gradient
        if not self.is_slope:
            # A probability that the curve does not reach has an infinite threshold.
            return jnp.where(is_reached, position, jnp.sign(gradient * (fraction - 0.5)) * jnp.inf)
        amplitude = 1 - aux.get("guess", 0.0) - aux.get("lapse", 0.0)
        slope = amplitude * self.link.mean_derivative(eta) * gradient
        slope = slope / jnp.exp(position) if self.is_logarithmic else slope
        return jnp.where(is_reached, slope, 0.0)


def _curve_kernel(rows: Rows, inputs: PyTree, quantity: _CurveQuantity) -> Array:
    return rows.call(quantity, *inputs)


def _validate_levels(p: Any) -> Array:
    if p is None:
        return np.array(np.nan)
    if is_traced(p):
        return jnp.asarray(p, dtype=float)
    levels = np.asarray(p)
    if levels.dtype.kind not in "iuf" or not np.all((levels > 0) & (levels < 1)):
        raise ValueError(f"`p` must be a probability between 0 and 1, such as 0.75; got {p!r}.")
    return levels.astype(float)


class _Query:
    """The validated arguments, and the members, conditions and levels that have a value."""

    def __init__(self, fit: FittedModel, kind: str, p: Any, at: Any, stimulus: str | None) -> None:
        if not fit.family.user_family.has_success_curve:
            raise ValueError(
                f"A {kind} needs a psychometric or binomial fit, not a {fit.family.name} one."
            )
        lines, shape = compute_predictor_lines(fit.model, at, stimulus)
        levels = _validate_levels(p)
        rates = tuple(spec for spec in fit.family.predictors if spec.name in lines.rate_rows)
        self.quantity = _CurveQuantity(
            fit.family.link, kind == "slope", lines.is_logarithmic, rates
        )
        self.points = CurvePoints(lines.base, lines.direction, levels.ravel(), lines.rate_rows)
        self.shape = (*fit.batch_shape, *shape, *levels.shape)
        # A separated factor level does not affect the other curves, unless rates are estimated.
        has_curve = fit.converged if fit.family.aux_count else is_converged_or_separated(fit)
        has_line = has_curve[..., None] & _find_determined_lines(fit, lines)
        if rates:
            # Where a curve does not reach a level, its slope is 0.
            is_reached = self.evaluate(fit, replace(self.quantity, is_slope=True)) != 0
        else:
            is_reached = _find_reached_levels(fit, self.points.levels)[..., None, :]
        self.is_defined = has_line[..., None] & is_reached

    def evaluate(self, fit: FittedModel, quantity: _CurveQuantity | None = None) -> Array:
        """The `_CurveQuantity` of every member of `fit`, whatever its status."""
        points = prepend_batch_axes(self.points, fit.model.rank)
        inputs = get_row_parameters(fit).coef, fit.aux, points
        batch = Members(np.zeros((1,) * (fit.model.rank + 1)), inputs, None, fit.model.rank)
        return map_members(_curve_kernel, batch, quantity or self.quantity)

    def to_result(self, values: Array, core_shape: tuple[int, ...] = ()) -> Array:
        """`values` on the stimulus's own scale and in the user's shape; NaN where undefined."""
        if self.quantity.is_logarithmic and not self.quantity.is_slope:
            with np.errstate(over="ignore"):
                values = get_namespace(values).exp(values)
        is_defined = self.is_defined.reshape(self.is_defined.shape + (1,) * len(core_shape))
        xp = get_namespace(values, is_defined)
        return as_result(xp.where(is_defined, values, np.nan).reshape(self.shape + core_shape))


def _find_determined_lines(fit: FittedModel, lines: PredictorLines) -> Array:
    """Whether each member's line for each condition is estimable and finite."""
    conditions = fit.alias_conditions + ([] if fit.family.aux_count else fit.separation_conditions)
    rows = (lines.base, lines.base + lines.direction)
    masks = [estimability.satisfies_conditions(conditions, X[:, :-1]) for X in rows]
    # A rate's predictor may diverge, since the rate then has a limit on its bound.
    for X in lines.rate_rows.values():
        masks[1] = masks[1] & estimability.satisfies_conditions(fit.alias_conditions, X[:, :-1])
    shape = *fit.batch_shape, len(lines.base)
    return get_namespace(masks).broadcast_to(masks[0] & masks[1], shape)


def _find_reached_levels(fit: FittedModel, levels: Array) -> Array:
    """Whether each member's curve passes each level. It is an error if none does."""
    xp = get_namespace(fit, levels)
    asymptotes = fit.family.user_family.get_asymptotes(fit.aux)
    low, high = (xp.broadcast_to(a, fit.batch_shape)[..., None] for a in asymptotes)
    # The margin excludes a level that equals an asymptote up to rounding.
    is_outside = (levels <= low + 1e-12) | (levels >= high - 1e-12)
    if xp is np and (is_known := ~np.isnan(low + high)[..., 0]).any():
        is_unreached = is_outside[is_known].all(0)
        if is_unreached.any():
            raise ValueError(
                f"The curve never reaches {levels[is_unreached][0]:g}: it runs from "
                f"{low[is_known].min():.4g} (guess) to {high[is_known].max():.4g} (1 - lapse)."
            )
    return ~is_outside


def compute_estimate(
    fit: FittedModel, kind: str, p: Any = None, at: Any = None, stimulus: str | None = None
) -> Array:
    """See `Fit.threshold` and `Fit.slope`."""
    query = _Query(fit, kind, p, at, stimulus)
    return query.to_result(query.evaluate(fit))


def compute_interval(
    fit: FittedModel,
    kind: str,
    p: Any,
    at: Any,
    *,
    level: float = 0.95,
    method: str = "profile",
    draws: int = 1999,
    key: Any = 0,
    stimulus: str | None = None,
) -> Array:
    """See `Fit.threshold_interval`."""
    tails.require_level(level)
    require_choice("method", method, ["profile", "bootstrap", "delta"])
    query = _Query(comparability.require_testable(fit), kind, p, at, stimulus)
    can_pin = kind == "threshold" and fit.family.can_pin_curve and fit.model.intercept
    if method == "bootstrap":
        limits = _compute_bootstrap_interval(query, run_bootstrap(fit, None, draws, key), level)
    elif method == "profile" and can_pin:
        limits = _compute_profile_interval(fit, query, level)
    else:
        limits = estimate_quantity(fit, query.quantity, query.points, level, method).interval
    return query.to_result(limits, (2,))


def _find_pinned_limits(
    fit: FittedModel, points: CurvePoints, threshold: Array, se: Array, level: Array
) -> Array:
    """Exact profile limits of `threshold`, (..., conditions, levels), in a fit with an intercept.

    With the design measured from one point and the intercept removed, the predictor is 0 at that
    point. The pinned family has the requested probability there, whatever its rates.
    """
    model, xp = append_model_axis(members.densify_groups(fit.model)), get_namespace(fit, points)
    # One search for each condition, level and side.
    condition, column, side = np.indices((*threshold.shape[-2:], 2)).reshape(3, -1)
    parts = points.base[condition], points.direction[condition], points.levels[column], 2 * side - 1
    base, direction, levels, signs = prepend_batch_axes(parts, fit.model.rank)
    start = threshold[..., condition, column]
    coef, data = get_row_parameters(fit).coef[..., None, 1:], model.data
    pinned_model = model.replace(
        family=model.family.pin_curve(levels),
        layout=replace(model.layout, names=model.layout.names[1:], intercept=False, terms=()),
        included_mask=None if model.included_mask is None else model.included_mask[..., 1:],
    )

    def center_data(value: Array) -> Observations:
        point = (base + xp.nan_to_num(value)[..., None] * direction)[..., None, :]
        offset = 0.0 if data.offset is None else data.offset
        return data._replace(X=data.X - point[..., 1:-1], offset=offset - point[..., -1])

    def evaluate(distance: Array, warm_start: Array, is_active: Array) -> ProfilePoint:
        value = start + signs * distance
        refit = estimate_model(pinned_model.replace(data=center_data(value)), where=is_active)
        increase = refit.deviance - fit.deviance[..., None]
        increase = xp.where(has_maximum(refit.status), increase, np.nan)
        return ProfilePoint(distance, profile.compute_root_deviance(increase), value, warm_start)

    with np.errstate(all="ignore"):
        centered = center_data(start)
        eta = (centered.X * coef[..., None, :]).sum(-1) + centered.offset
        gradient = (direction[..., 1:-1] * coef).sum(-1) + direction[..., -1]
        # A step function's profile is constant between two stimuli, so a plateau counts as a limit
        # only beyond the farthest stimulus.
        max_distance = abs(xp.where(find_counted_rows(data), eta, 0.0)).max(-1) / abs(gradient)
    target = tails.critical_value(level, np.inf)
    origin = ProfilePoint(0.0, 0.0, start, xp.zeros((*start.shape, 0)))
    first_distance = xp.minimum(target * se[..., condition, column], max_distance)
    limits = profile.find_profile_limit(
        target, evaluate, origin, first_distance, plateau_distance=max_distance
    )
    return limits.reshape(*threshold.shape, 2)


def _compute_profile_interval(fit: FittedModel, query: _Query, level: float) -> Array:
    require_model_based(fit, "A profile interval")
    points = query.points

    def find_limits(fits: FittedModel) -> tuple[Array, Array]:
        delta = estimate_quantity(fits, query.quantity, points, level, "delta")
        xp = get_namespace(delta)
        se = xp.where(xp.isfinite(delta.estimate), delta.se, np.nan)
        return _find_pinned_limits(fits, points, delta.estimate, se, level), se

    search_count = 2 * len(points.base) * len(points.levels)
    size = 3 * search_count * members.count_design_values(fit.model)
    limits, se = members.map_member_chunks(find_limits, fit, values_per_member=size)
    profile.warn_of_missing_limits(limits, get_namespace(se).isfinite(se) & query.is_defined)
    return limits


def _compute_bootstrap_interval(query: _Query, resampled: Bootstrap, level: float) -> Array:
    fit = resampled.fit
    refits = FittedModel(resampled.make_draw_model(slice(0, 1)), resampled.refits)
    # Separated and flat refits lie in the tails of the distribution, so they must be included.
    has_columns = refits.estimate.rank >= fit.estimate.rank[..., None]
    is_usable = (has_maximum(refits.estimate.status) & has_columns)[..., None, None]
    values = query.evaluate(refits)
    xp = get_namespace(values)
    values = xp.moveaxis(xp.where(is_usable, values, np.nan), fit.model.rank, -1)
    limits = resampling.compute_percentile_interval(values, level)
    profile.warn_of_missing_limits(limits, query.is_defined)
    return limits

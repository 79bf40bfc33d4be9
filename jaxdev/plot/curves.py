"""A fitted mean against one predictor, with its confidence band and the data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke
from matplotlib.ticker import LogFormatter

from jaxdev.arrays import Array
from jaxdev.errors import DataError, require_choice
from jaxdev.inference.new_rows import has_plain_mean
from jaxdev.inference.thresholds import compute_predictor_lines
from jaxdev.model import Model
from jaxdev.model.parsing import list_variable_names
from jaxdev.model.predictors import list_design_names
from jaxdev.model.tables import Table
from jaxdev.plot import canvas
from jaxdev.plot.canvas import escape_text
from jaxdev.results.fit import Fit

_GRID_SIZE = 200
_CLASS_BIN_COUNT = 10


class _PlainLogFormatter(LogFormatter):
    """Labels the ticks that matplotlib would, as plain numbers."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


class _Series(NamedTuple):
    """One curve's fit, and the rows that are drawn with it."""

    label: str
    fit: Fit
    variables: dict[str, Array]
    y: Array
    weights: Array
    offset: Array
    #: The value of the variable `by` on this curve; empty without `by`.
    group: dict[str, Any]
    #: Each row's censoring code.
    censored: Array
    #: For a categorical response, the class whose probability is drawn.
    class_index: int | None = None

    def select_rows(self, rows: Array) -> "_Series":
        fields = {k: getattr(self, k)[rows] for k in ("y", "weights", "offset", "censored")}
        return self._replace(variables={k: a[rows] for k, a in self.variables.items()}, **fields)


class _Curves(NamedTuple):
    """All the series of one plot."""

    x: str
    #: The levels of `x`, if it is a factor.
    categories: list[Any] | None
    fixed_values: dict[str, Any]
    offset: float
    series: list[_Series]


def _get_variable_levels(model: Model) -> dict[str, list[Any] | None]:
    """The sorted levels of each variable in the user's formula; None for a numeric one."""
    if model.layout.origin is None or not model.terms:
        return dict.fromkeys(model.terms)
    spec = model.layout.origin.formula_spec
    names = list_variable_names(spec.design.formula)
    names += [name for part in spec.parameters.values() for name in part.variables]
    levels = {name: spec.levels[name] for name in names if name in spec.levels}
    return {k: None if v is None else list(pd.Series(v).sort_values()) for k, v in levels.items()}


def _read_variables(model: Model, rows: Array, data: Any) -> dict[str, Array]:
    """The variables in some `rows` of one model. Without `data`, those that are its columns."""
    X, origin = np.asarray(model.data.X)[rows], model.layout.origin
    if data is None or origin is None:
        X = np.exp(X) if model.family.has_log_design else X
        columns = dict(zip(model.layout.column_names, X.T, strict=True))
        for parameter in origin.formula_spec.parameters if origin else ():
            columns = {name.removeprefix(f"{parameter}~"): x for name, x in columns.items()}
        numeric = (name for name, levels in _get_variable_levels(model).items() if levels is None)
        return {name: columns[name] for name in numeric if name in columns}
    table, spec = Table(data), origin.formula_spec
    columns = spec.read_columns(table, spec.design.formula)
    for part in spec.parameters.values():
        columns |= part.read_columns(table, [*part.design.formula, *part.parsed.offsets])
    if table.row_count == origin.table_row_count:
        columns = {name: column.iloc[origin.rows[rows]] for name, column in columns.items()}
        parts = (
            p.build_matrix(p.design, columns, len(X)) for p in (spec, *spec.parameters.values())
        )
        if np.allclose(np.hstack(list(parts)), X, rtol=1e-9):
            return {name: np.asarray(column) for name, column in columns.items()}
    raise DataError("`data` must be the table that the model was fitted on, in the same order.")


def _require_variable(name: str, variables: dict[str, Array]) -> Array:
    if name not in variables:
        raise ValueError(
            f"A fit does not keep its table, and `{name}` is not one of its columns. Pass the "
            "table as `data=`."
        )
    return variables[name]


def _draws_rates(fit: Fit) -> bool:
    """Whether the mean is proportional to exp(offset)."""
    return fit.family.link.name == "log" and has_plain_mean(fit.family)


def _build_series(label: str, fit: Fit, data: Any) -> _Series:
    weights = canvas.compute_row_weights(fit.model)
    observed, rows = fit.model.to_members(None, allows_blocks=True).columns, np.flatnonzero(weights)
    y, weights = np.asarray(observed.get_response())[rows], weights[rows]
    offset, censored = (
        np.asarray(observed.get_vectors().get(name, np.zeros(len(observed.X))))[rows]
        for name in ("offset", "censored")
    )
    if _draws_rates(fit):
        y, weights, offset = y * np.exp(-offset), weights * np.exp(offset), 0 * offset
    variables = _read_variables(fit.model, rows, data)
    return _Series(label, fit, variables, y, weights, offset, {}, censored)


def _split_series(series: _Series, by: str, levels: list[Any] | None) -> list[_Series]:
    column, parts = _require_variable(by, series.variables), []
    for value in levels or np.unique(column):
        if (rows := column == value).any():
            label = ", ".join(filter(None, [series.label, canvas.format_assignments({by: value})]))
            parts.append(series.select_rows(rows)._replace(label=label, group={by: value}))
    return parts


def _pool_rows(series: _Series, x: str, max_count: float = np.inf) -> _Series:
    """One mean response for each value of `x`, or for each of `max_count` bins of more values."""
    column = series.variables[x]
    values, bins = np.unique(column, return_inverse=True)
    if is_binned := len(values) > max_count:
        edges = np.quantile(column, np.linspace(0, 1, int(max_count) + 1)[1:-1])
        bins = np.unique_inverse(np.searchsorted(edges, column)).inverse_indices
    weights = np.bincount(bins, series.weights)
    values = np.bincount(bins, series.weights * column) / weights if is_binned else values
    y = np.bincount(bins, series.weights * series.y) / weights
    return series._replace(variables={x: values}, y=y, weights=weights, censored=0 * y)


def _split_classes(series: _Series) -> list[_Series]:
    """A series for each class of a categorical response, whose `y` marks that class."""
    return [
        series._replace(
            label=", ".join(filter(None, [series.label, str(level)])),
            y=1.0 * (series.y == index),
            class_index=index,
        )
        for index, level in enumerate(series.fit.classes or ())
    ]


def _build_curves(fit: Fit, x: str | None, data: Any, by: str | None, at: Any) -> _Curves:
    """Validate the arguments of `curve`, and collect the data of each series."""
    fits, at = canvas.label_members(fit), dict(at or {})
    if not (levels := _get_variable_levels(fit.model)):
        raise ValueError("The model has no predictor to draw a curve against.")
    if x is None:
        x = min(levels, key=lambda name: (name == by or name in at, levels[name] is not None))
    for name in (given_names := [x, *at, *filter(None, [by])]):
        require_choice("predictor", name, levels)
    if len(set(given_names)) < len(given_names):
        raise ValueError("`x`, `by` and `at` must name different predictors.")

    series = [_build_series(label, member, data) for label, member in fits.items()]
    pooled = {k: np.concatenate([s.variables[k] for s in series]) for k in series[0].variables}
    row_count = len(_require_variable(x, pooled))
    for name in (name for name in levels if name not in given_names):
        # A factor is fixed at its first level, and a number at its lower median.
        values = levels[name] or np.sort(_require_variable(name, pooled))[(row_count - 1) // 2 :]
        at[name] = values[0]
    offset = float(np.concatenate([part.offset for part in series]).mean())
    if by is not None:
        series = [part for member in series for part in _split_series(member, by, levels[by])]
        if len(series) > canvas.MAX_SERIES:
            raise ValueError(f"`by` would give {len(series):,} curves. Choose values with `at`.")
    if fit.classes:
        series = [part for member in series for part in _split_classes(member)]
        if len(series) > canvas.MAX_SERIES:
            raise ValueError(f"One curve for each class would give {len(series):,} curves.")
    return _Curves(x, levels[x], at, offset, series)


def _predict_band(curves: _Curves, series: _Series, grid: Array, level: float | None) -> Array:
    """The mean and its band, which is NaN without a `level` or a valid Wald interval."""
    fit, fixed_values = series.fit, curves.fixed_values | series.group
    rows = {name: [value] * len(grid) for name, value in fixed_values.items()} | {curves.x: grid}
    rows = {name: rows[name] for name in _get_variable_levels(fit.model)}
    options: dict[str, Any] = {}
    if "offset" not in fit.family.unsupported_options:
        options["offset"] = curves.offset
    for parameter in () if fit.model.layout.origin else list_design_names(fit.family):
        prefix = f"{parameter}~"
        design = {k.removeprefix(prefix): rows.pop(k) for k in list(rows) if k.startswith(prefix)}
        options["designs"] = options.get("designs", {}) | {parameter: design or None}
    key = slice(None) if series.class_index is None else (slice(None), series.class_index)
    mean = fit.predict(rows or None, **options)[key]
    if level is None or fit.withholding_reason or not fit.converged:
        return mean, np.full((2, len(grid)), np.nan)
    return mean, fit.predict_interval(rows or None, level, **options)[key].T + 0 * mean


def _draw_responses(ax: Axes, x: Array, series: _Series, color: Any) -> None:
    """The data, with a triangle that points towards the true value of a censored row."""
    for code, marker in ((0, "o"), (1, "^"), (-1, "v")):
        if (rows := series.censored == code).any():
            points = x[rows], series.y[rows], series.weights[rows]
            canvas.draw_points(ax, *points, color=color, marker=marker)


def _draw_line(ax: Axes, curves: _Curves, series: _Series, level: float | None) -> Any:
    """Draw one series against a numeric variable, and return its color."""
    x = series.variables[curves.x].astype(float)
    grid = (np.geomspace if ax.get_xscale() == "log" else np.linspace)(x.min(), x.max(), _GRID_SIZE)
    mean, band = _predict_band(curves, series, grid, level)
    # The outline keeps the line visible among thousands of points of the same color.
    outline = [withStroke(linewidth=3.5, foreground=ax.get_facecolor())] * (len(x) > 1000)
    (line,) = ax.plot(grid, mean, label=escape_text(series.label), path_effects=outline)
    color = line.get_color()
    ax.fill_between(grid, *band, color=color, **canvas.BAND_STYLE)
    if series.class_index is not None:
        series = _pool_rows(series, curves.x, _CLASS_BIN_COUNT)
    _draw_responses(ax, series.variables[curves.x].astype(float), series, color)
    return color


def _draw_levels(ax: Axes, curves: _Curves, categories: list[Any], level: float | None) -> None:
    """Draw every series against a factor, side by side."""
    for k, series in enumerate(curves.series):
        mean, band = _predict_band(curves, series, categories, level)
        positions = np.arange(len(categories)) + canvas.compute_dodge(k, len(curves.series))
        color = ax.plot(positions, mean, "D", label=escape_text(series.label))[0].get_color()
        ax.vlines(positions, *band, color=color)
        position_by_level = dict(zip(categories, positions + 0.08, strict=True))
        points = series if series.class_index is None else _pool_rows(series, curves.x)
        x = np.array([position_by_level[value] for value in points.variables[curves.x]])
        _draw_responses(ax, x, points, color)
    ax.set_xticks(range(len(categories)), map(escape_text, categories))


def _label_axes(ax: Axes, fit: Fit, curves: _Curves) -> Axes:
    ylabel = escape_text(fit.model.layout.labels.get("y", "y"))
    if fit.family.takes_trials:
        ylabel = "proportion of " + ("successes" if ylabel.startswith("cbind(") else ylabel)
    elif fit.classes:
        ylabel = f"probability of each class of {ylabel}"
    elif fit.model.data.offset is not None and _draws_rates(fit):
        ylabel += " per unit of exp(offset)"
    # A logarithmic design's column is named log(x), but x itself is drawn.
    ax.set(xlabel="x" if fit.family.has_log_design else escape_text(curves.x), ylabel=ylabel)
    values = curves.fixed_values | ({"offset": curves.offset} if curves.offset else {})
    note = canvas.format_assignments(values)
    return canvas.annotate_axes(ax, fit.status, note, fit.covariance_name)


def curve(
    fit: Fit,
    x: str | None = None,
    *,
    data: Any = None,
    by: str | None = None,
    at: Mapping[str, Any] | None = None,
    level: float | None = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """The fitted mean against the predictor `x`, its confidence band at `level`, and the data.

    `x` is by default the first numeric predictor. `by` names another, and gives a curve for each
    of its levels, as a batch of up to ten fits does for each member. The rest are held at the
    values in `at`, or at their median or first level; the data are not adjusted for them.

    `data` is the table that was fitted. It is needed for a variable that is not itself a column
    of the design, such as the x of `np.log(x)`, or a factor that is `x` or `by`. Under the log
    link, curve and data are rates per unit of exp(offset); other offsets are held at their mean.

    A categorical fit has a curve for each class, with its observed proportions in up to ten bins.
    Censored rows are triangles.
    """
    curves, ax = _build_curves(fit, x, data, by, at), canvas.get_axes(ax)
    if curves.categories is not None:
        _draw_levels(ax, curves, curves.categories, level)
    else:
        for series in curves.series:
            _draw_line(ax, curves, series, level)
    return _label_axes(ax, fit, curves)


def psychometric(
    fit: Fit,
    p: float | None = None,
    *,
    x: str | None = None,
    data: Any = None,
    by: str | None = None,
    at: Mapping[str, Any] | None = None,
    level: float | None = 0.95,
    method: str = "profile",
    ax: Axes | None = None,
) -> Axes:
    """The `curve` of a psychometric or binomial fit, with `fit.threshold(p)` and its interval.

    Trials of the same stimulus are pooled into one point, and the axis is logarithmic where the
    model is, unless a stimulus is 0. `method` is that of `fit.threshold_interval`, and the rest
    are those of `curve`.
    """
    if p is not None and np.ndim(p):
        raise ValueError(f"`p` must be one probability, such as 0.75; got {p!r}.")
    curves = _build_curves(fit, x, data, by, at)
    if fit.model.data.offset is not None:
        raise ValueError("With an offset, each row has its own threshold. Use plot.curve.")
    x, conditions = curves.x, [curves.fixed_values | part.group or None for part in curves.series]
    # This raises for a fit that has no threshold, before anything is drawn.
    fit.threshold(p, conditions[0], stimulus=x)
    ax, is_positive = canvas.get_axes(ax), all(s.variables[x].min() > 0 for s in curves.series)
    if is_positive and compute_predictor_lines(fit.model, conditions[0], x)[0].is_logarithmic:
        ax.set_xscale("log")
        # Within a decade or two, labels such as 3 x 10^0 overlap.
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter(_PlainLogFormatter())
    colors = [_draw_line(ax, curves, _pool_rows(series, x), level) for series in curves.series]
    # A threshold or an interval far outside the stimuli must not change the limits.
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
    for member, at, color in zip((s.fit for s in curves.series), conditions, colors, strict=True):
        # `p` may lie outside the asymptotes of only some members.
        row = (at or {}) | {x: [1.0]}
        rates = {k: member.predict(row, kind=k)[0] for k in list_design_names(member.family)}
        low, high = member.family.user_family.get_asymptotes(member.aux | rates)
        height = (low + high) / 2 if p is None else p
        if not member.converged or not low < height < high:
            continue
        threshold = member.threshold(p, at, stimulus=x)
        ax.plot([threshold, threshold], [ax.get_ylim()[0], height], ":", color=color)
        ax.plot(threshold, height, "D", color=color, markerfacecolor=ax.get_facecolor(), zorder=3)
        if level is not None and not member.withholding_reason:
            limits = member.threshold_interval(p=p, at=at, stimulus=x, level=level, method=method)
            ax.hlines(height, *np.clip(limits, *ax.get_xlim()), color=color)
    return _label_axes(ax, fit, curves)

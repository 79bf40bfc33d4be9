"""Estimates with their intervals: coefficients, a profile likelihood and a study's measures."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jaxdev.arrays import Array
from jaxdev.engine.status import Status
from jaxdev.errors import require_choice
from jaxdev.inference.profile import make_profile_search
from jaxdev.numerics import tails
from jaxdev.plot import canvas
from jaxdev.plot.canvas import escape_text
from jaxdev.results.fit import Fit
from jaxdev.studies.grid import get_failure_column
from jaxdev.studies.result import Study
from jaxdev.views import compute_percentiles

_PROFILE_GRID_SIZE = 81


def _compute_bars(fit: Fit, level: float, method: str | None) -> tuple[dict[str, Array], str]:
    """Each coefficient's lower limit, center and upper limit by name, and their description."""
    if fit.batch_shape:
        values = dict(zip(fit.names, fit.coef[fit.converged].T, strict=True))
        columns = list(compute_percentiles(values, level).values())
        label = f"central {100 * level:g}% of fits"
    elif fit.withholding_reason:
        columns, label = [np.nan * fit.coef, fit.coef, np.nan * fit.coef], "no valid interval"
    else:
        low, high = fit.confint(level, method).T
        columns, label = [low, fit.coef, high], f"{100 * level:g}% interval"
    return dict(zip(fit.names, np.column_stack(columns), strict=True)), label


def coefficients(
    fit: Fit | Mapping[str, Fit],
    names: Sequence[str] | None = None,
    *,
    level: float = 0.95,
    method: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The coefficients in `names`, by default all but intercepts, with `fit.confint`'s bars.

    A dict of fits, or a batch of up to ten, is drawn side by side. A larger batch shows the median
    and the central `level` of its converged estimates. An arrow marks an infinite end.
    """
    tails.require_level(level)
    if isinstance(fit, Mapping):
        fits = dict(fit)
    else:
        is_large = isinstance(fit, Fit) and math.prod(fit.batch_shape) > canvas.MAX_SERIES
        fits = {"": fit} if is_large else canvas.label_members(fit)
    for member in fits.values():
        canvas.require_result(member, Fit)
    all_names = list(dict.fromkeys(name for member in fits.values() for name in member.names))
    if names is None:
        names = [name for name in all_names if name.rpartition("~")[2] != "Intercept"] or all_names
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        require_choice("coefficient", name, all_names)
    if not names:
        raise ValueError("There are no coefficients to draw.")
    bars, descriptions = zip(*(_compute_bars(f, level, method) for f in fits.values()), strict=True)
    values = np.array([[bar.get(name, [np.nan] * 3) for name in names] for bar in bars])
    # If a limit is infinite, the estimate is only the solver's last iterate.
    values[np.isinf(values).any(-1), 1] = np.nan
    finite_values = np.append(values[np.isfinite(values)], 0.0)
    margin = 0.15 * (np.ptp(finite_values) or 1.0)
    clipped = np.clip(values, finite_values.min() - margin, finite_values.max() + margin)

    ax = canvas.get_axes(ax)
    ax.axvline(0, **canvas.REFERENCE_STYLE)
    for k, label in enumerate(fits):
        positions = np.arange(len(names)) + canvas.compute_dodge(k, len(fits))
        color = ax.plot(values[k, :, 1], positions, "o", label=escape_text(label))[0].get_color()
        ax.hlines(positions, clipped[k, :, 0], clipped[k, :, 2], color=color)
        for side, marker in ((0, "<"), (2, ">")):
            is_infinite = np.isinf(values[k, :, side])
            ax.plot(clipped[k, is_infinite, side], positions[is_infinite], marker, color=color)
    suffixes = np.where(np.isnan(values).all((0, 2)), " (NaN)", "")
    ax.set_yticks(range(len(names)), [escape_text(n) + suffixes[k] for k, n in enumerate(names)])
    description = "; ".join(dict.fromkeys(descriptions))
    ax.set(xlabel=f"coefficient ({description})", ylim=(len(names) - 0.5, -0.5))
    covariances = ", ".join(sorted({f.covariance_name for f in fits.values()} - {""}))
    statuses = np.concatenate([np.ravel(f.status) for f in fits.values()])
    return canvas.annotate_axes(ax, statuses, covariances)


def _build_profile_grid(estimate: float, low: float, high: float) -> Array:
    """A grid somewhat wider than the interval. Where a limit is infinite, it ends at `estimate`."""
    if np.isfinite([low, high]).all():
        low, high = (estimate + 1.4 * (end - estimate) for end in (low, high))
    elif np.isfinite([low, high]).any():
        end = low if np.isfinite(low) else high
        low, high = sorted([estimate, end + 0.1 * (end - estimate)])
    else:
        low, high = -abs(estimate) - 1, abs(estimate) + 1
    return np.linspace(low, high, _PROFILE_GRID_SIZE)


def profile(
    fit: Fit, name: str | None = None, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """The likelihood-ratio statistic as the coefficient `name` moves, and the others are refitted.

    It crosses the level line at the ends of `fit.confint(level)`. The parabola is what Wald's
    interval assumes. `name` is by default the first coefficient after the intercept.
    """
    canvas.require_converged_fit(fit, "plot.profile")
    name = (fit.names[fit.model.intercept :] or ["Intercept"])[0] if name is None else name
    require_choice("coefficient", name, fit.names)
    index = fit.names.index(name)
    if np.isnan(fit.coef[index]):
        raise ValueError(f"`{name}` is aliased, so it has no profile.")
    interval = fit.confint(level, "profile")[index]
    grid = _build_profile_grid(fit.coef[index], *interval)
    is_fixed = np.arange(len(fit.names)) == index
    covariances = fit.cov_root @ fit.cov_root[index]
    with np.errstate(all="ignore"):
        # The other coefficients start at the optimum of the quadratic approximation.
        shifts = np.nan_to_num(np.outer(grid - fit.coef[index], covariances / covariances[index]))
        start = np.where(is_fixed, grid[:, None], np.nan_to_num(fit.coef) + shifts)
        run_refits = make_profile_search(fit, np.tile(is_fixed, (len(grid), 1)))
        _, statistics = run_refits(start, np.ones(len(grid), bool))
        wald = np.square((grid - fit.coef[index]) / fit.se[index])
    cutoff = float(fit.compute_critical_value(level)) ** 2

    ax = canvas.get_axes(ax)
    color = ax.plot(grid, statistics, label="profile")[0].get_color()
    if fit.status == Status.CONVERGED and np.isfinite(fit.se[index]):
        ax.plot(grid, wald, "--", label="Wald")
    ax.axhline(cutoff, **canvas.REFERENCE_STYLE, label=f"{100 * level:g}% level")
    ax.vlines(interval[np.isfinite(interval)], 0, cutoff, color=color, linestyle=":")
    ax.set(xlabel=escape_text(name), ylabel="likelihood-ratio statistic", ylim=(0, 2.2 * cutoff))
    return canvas.annotate_axes(ax, fit.status, loc="upper center")


def study(
    result: Study | pd.DataFrame,
    measure: str | None = None,
    x: str | None = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """A `measure` against the grid's column `x`, with Monte Carlo intervals at `level`.

    `result` is a `Study`, whose means are drawn, or one of its tables, such as `rejection_rate()`
    or some of its rows. There is a line for each combination of the grid's other columns. The
    defaults are the first measure, and the column with the most values.
    """
    canvas.require_result(result, Study, pd.DataFrame)
    tails.require_level(level)
    table: Any = result.summary() if isinstance(result, Study) else result
    measures = [name for name in table if f"{name}_mcse" in table]
    if not measures or "replicates" not in table or table.empty:
        raise ValueError("The table must be one of a study's measures, such as its summary().")
    if not (factors := list(table.columns[: table.columns.get_loc("replicates")])):
        raise ValueError("The study's grid has no column to draw against.")
    counts = table[factors].nunique(dropna=False)
    measure, x = measure or measures[0], x or str(counts.idxmax())
    require_choice("measure", measure, measures)
    require_choice("column", x, factors)
    line_factors = [name for name in factors if name != x and counts[name] > 1]
    groups = table.groupby(line_factors, sort=False, dropna=False) if line_factors else None
    lines = [((), table)] if groups is None else list(groups)
    if len(lines) > canvas.MAX_SERIES:
        raise ValueError(f"That would be {len(lines):,} lines. Pass some of the table's rows.")

    ax, categories = canvas.get_axes(ax), list(dict.fromkeys(map(str, table[x])))
    is_numeric = table[x].dtype.kind in "iuf" and np.isfinite(table[x]).all()
    for k, (values, cells) in enumerate(lines):
        if is_numeric:
            positions = (cells := cells.sort_values(x))[x].to_numpy()
        else:
            shift = canvas.compute_dodge(k, len(lines))
            positions = np.array([categories.index(str(value)) + shift for value in cells[x]])
            ax.set_xticks(range(len(categories)), map(escape_text, categories))
        errors = tails.critical_value(level, np.inf) * cells[f"{measure}_mcse"]
        label = escape_text(canvas.format_assignments(dict(zip(line_factors, values, strict=True))))
        ax.errorbar(positions, cells[measure], errors, fmt="o-" if is_numeric else "o", label=label)
    ax.set(xlabel=escape_text(x), ylabel=escape_text(measure))
    # A summary counts each result's failures, and the other tables have one measure.
    column = get_failure_column(measure, factors + measures)
    failure_count = np.sum(table.get(column, table.get("failed", 0)))
    note = f"{failure_count:,} failed replicates are left out" if failure_count else ""
    return canvas.annotate_axes(ax, Status.CONVERGED, note)

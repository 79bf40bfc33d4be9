"""Diagnostic plots: residuals, influence and the distribution of the deviance."""

import warnings
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from jaxdev.arrays import Array
from jaxdev.engine.status import has_maximum
from jaxdev.errors import FitWarning, require_choice
from jaxdev.inference.bootstrap import bootstrap
from jaxdev.inference.goodness_of_fit import goodness_of_fit, has_binary_response
from jaxdev.plot import canvas
from jaxdev.plot.canvas import escape_text
from jaxdev.results.fit import Fit

_LABELED_ROW_COUNT = 3


def _compute_residuals(fit: Fit, kind: str | None, key: Any) -> tuple[Array, Array, str]:
    """The indices of the rows with positive weight, their residuals, and the axis label."""
    canvas.require_converged_fit(fit, "A residual plot")
    if kind is None:
        kind = (
            "quantile"
            if fit.family.has_cdf
            else "deviance"
            if fit.family.has_deviance
            else "pearson"
        )
    rows = np.flatnonzero(canvas.compute_row_weights(fit.model))
    values, label = fit.residuals(kind, key=key)[rows], f"{kind} residual"
    if kind in ("deviance", "pearson") and fit.family.has_dispersion and fit.dispersion > 0:
        return rows, values / np.sqrt(fit.dispersion), f"scaled {label}"
    return rows, values, label


def _describe_nonfinite(values: Array) -> str:
    count = np.count_nonzero(~np.isfinite(values))
    return f"{count:,} of the residuals are not finite, and are not drawn" if count else ""


def residuals(
    fit: Fit,
    against: str = "fitted",
    *,
    kind: str | None = None,
    key: Any = 0,
    ax: Axes | None = None,
) -> Axes:
    """Residuals against the `"fitted"` mean, the `"link"` predictor or a column of the design.

    A line joins their means in bins of equal counts. `kind` and `key` are those of
    `Fit.residuals`; the default is quantile residuals where the family has them, else deviance.
    For a categorical fit, both `"fitted"` and `"link"` are its first linear predictor.
    """
    rows, values, label = _compute_residuals(fit, kind, key)
    columns = fit.model.layout.column_names
    against = "link" if against == "fitted" and fit.family.is_categorical else against
    require_choice("axis", against, ["fitted", "link", *columns])
    if against in columns:
        x = np.asarray(fit.model.data.X)[rows, columns.index(against)]
    else:
        x = fit.predict(kind="link" if against == "link" else "response")[rows]
        x = x.reshape(len(rows), -1)[:, 0]
    ax = canvas.get_axes(ax)
    ax.axhline(0, **canvas.REFERENCE_STYLE)
    canvas.draw_points(ax, x, values)
    is_finite = np.isfinite(values)
    if (bin_count := min(int(is_finite.sum() ** 0.5 / 1.5), 20)) >= 3:
        # Tied rows share a bin, whatever their order.
        edges = np.unique(np.quantile(x[is_finite], np.linspace(0, 1, bin_count + 1)[1:-1]))
        bins = np.unique_inverse(np.searchsorted(edges, x[is_finite])).inverse_indices
        ax.plot(*(np.bincount(bins, a[is_finite]) / np.bincount(bins) for a in (x, values)), "C1")
    names = {"fitted": "fitted mean", "link": "linear predictor"}
    ax.set(xlabel=escape_text(against) if against in columns else names[against], ylabel=label)
    return canvas.annotate_axes(ax, fit.status, _describe_nonfinite(values), legend=False)


def qq(fit: Fit, *, kind: str | None = None, key: Any = 0, ax: Axes | None = None) -> Axes:
    """Sorted residuals against normal quantiles, with a pointwise 95% band for normal draws.

    `kind` and `key` are as in `residuals`. Only quantile residuals are normal for counts.
    """
    _, values, label = _compute_residuals(fit, kind, key)
    count, order = len(values), np.arange(1, len(values) + 1)
    expected = stats.norm.ppf((order - 0.5) / count)
    # The band is smooth, so a few hundred of the order statistics suffice.
    knots = np.unique(np.searchsorted(expected, np.linspace(expected[0], expected[-1], 300)))
    band = stats.norm.ppf(stats.beta.interval(0.95, order[knots], count + 1 - order[knots]))
    ax = canvas.get_axes(ax)
    ax.fill_between(expected[knots], *band, color="0.5", **canvas.BAND_STYLE)
    ax.plot(expected[[0, -1]], expected[[0, -1]], **canvas.REFERENCE_STYLE)
    canvas.draw_points(ax, expected, np.sort(values))
    ax.set(xlabel="normal quantile", ylabel=label)
    return canvas.annotate_axes(ax, fit.status, _describe_nonfinite(values), legend=False)


def influence(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Standardised Pearson residuals against leverage. Areas are proportional to Cook's distance.

    The three most influential rows are labelled with their position in the data, from 0.
    """
    rows, values, _ = _compute_residuals(fit, "pearson", 0)
    leverage, distance = fit.leverage()[rows], fit.cooks_distance()[rows]
    is_drawn, origin = np.isfinite(distance), fit.model.layout.origin
    if not is_drawn.any():
        raise ValueError("Every row is fitted exactly, so none has a measure of influence.")
    rows, leverage, distance = rows[is_drawn], leverage[is_drawn], distance[is_drawn]
    values = values[is_drawn] / np.sqrt(1 - leverage)
    ax = canvas.get_axes(ax)
    ax.axhline(0, **canvas.REFERENCE_STYLE)
    canvas.draw_points(ax, leverage, values, distance + np.finfo(float).tiny)
    for k in np.argsort(-distance)[:_LABELED_ROW_COUNT]:
        position = rows[k] if origin is None else origin.rows[rows[k]]
        ax.annotate(str(position), (leverage[k], values[k]), (7, 0), textcoords="offset points")
    ax.set(xlabel="leverage", ylabel="standardised Pearson residual")
    ax.margins(0.1)
    note = f"{np.count_nonzero(~is_drawn):,} of the rows have leverage 1, and are not drawn"
    return canvas.annotate_axes(ax, fit.status, "" if is_drawn.all() else note, legend=False)


def deviance(fit: Fit, *, draws: int = 1999, key: Any = 0, ax: Axes | None = None) -> Axes:
    """The deviance against those of a parametric bootstrap, and against the chi-square density.

    It is for families without an estimated dispersion. Where the histogram and the density
    differ, the chi-square test is invalid; `jd.goodness_of_fit` has a valid p-value.
    """
    canvas.require_converged_fit(fit, "plot.deviance")
    df = goodness_of_fit(fit, method="chi2").df
    # Separated refits have a limiting deviance, and are included.
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        refits = bootstrap(fit, draws=draws, key=key).refits
    values = np.asarray(refits.deviance)[has_maximum(refits.status)]
    ax = canvas.get_axes(ax)
    bins = min(int(len(values) ** 0.5) + 1, 40)
    ax.hist(values, bins, density=True, alpha=0.5, label=f"bootstrap, {len(values):,} draws")
    low, high = stats.chi2.ppf([0.05 if df < 2 else 1e-4, 0.9995], df)
    grid = np.linspace(low, high, 200)
    ax.plot(grid, stats.chi2.pdf(grid, df), "C1", label=f"chi-square, {df:g} df")
    ax.axvline(fit.deviance, color="C3", linestyle="--", label=f"observed, {fit.deviance:.4g}")
    ax.set(xlabel="deviance", ylabel="density")
    note = "the deviance of 0/1 data says nothing of fit" if has_binary_response(fit) else ""
    return canvas.annotate_axes(ax, fit.status, note)

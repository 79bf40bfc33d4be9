"""Plots of model selection: LASSO paths, cross-validation and criteria."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxdev.arrays import Array
from jaxdev.errors import require_choice
from jaxdev.penalized import LassoCV, LassoPath
from jaxdev.plot import canvas
from jaxdev.plot.canvas import escape_text
from jaxdev.selection.result import Selection

_MAX_LABELED_LINES = 7
_MAX_LABELED_STEPS = 15


def _mask_zero_lambdas(path: LassoPath) -> Array:
    """The lambdas, with NaN for 0, which a logarithmic axis cannot show."""
    if not (path.lambdas > 0).any():
        raise ValueError("The path has no lambda above 0, as when the response is constant.")
    return np.where(path.lambdas > 0, path.lambdas, np.nan)


def _label_path_axes(ax: Axes, path: LassoPath, x: Array, against: str, ncols: int) -> Axes:
    """The penalty decreases from left to right, and the top axis counts the nonzero slopes."""
    if against == "lambda":
        ax.set(xscale="log", xlabel="lambda")
        ax.xaxis.set_inverted(True)
    else:
        ax.set_xlabel("sum of the absolute slopes")
    if len(valid_steps := np.flatnonzero(np.isfinite(x + path.deviance))):
        positions = np.log(x[valid_steps]) if against == "lambda" else x[valid_steps]
        targets = np.linspace(positions.min(), positions.max(), 7)
        steps = np.unique(valid_steps[abs(positions - targets[:, None]).argmin(1)])
        top = ax.secondary_xaxis("top")
        top.set_xticks(x[steps], map(str, path.df[steps]))
        top.minorticks_off()
        top.set_xlabel("nonzero slopes")
    note = "lambda = 0 is not drawn" if against == "lambda" and (path.lambdas == 0).any() else ""
    return canvas.annotate_axes(ax, path.status, note, ncols=ncols)


def _mark_choices(ax: Axes, cv: LassoCV, attribute: str) -> None:
    for rule, style in (("1se", ":"), ("min", "--")):
        x = getattr(cv.best(rule), attribute)
        ax.axvline(x, **canvas.REFERENCE_STYLE, linestyle=style, label=f"lambda_{rule}")


def lasso_path(
    path: LassoPath | LassoCV, against: str = "lambda", *, ax: Axes | None = None
) -> Axes:
    """Each slope along a path, on the scale of the penalty, against `"lambda"` or the `"bound"`.

    Slopes are those of the standardised columns unless `standardize` was False. The first seven to
    enter are named. A `LassoCV` adds its two choices of lambda.
    """
    canvas.require_single_result(path, LassoPath, LassoCV)
    require_choice("axis", against, ["lambda", "bound"])
    cv, path = (path, path.path) if isinstance(path, LassoCV) else (None, path)
    is_slope = path.model.layout.coefficient_columns >= 0
    names = [name for name, flag in zip(path.names, is_slope, strict=True) if flag]
    x = _mask_zero_lambdas(path) if against == "lambda" else path.bound
    slopes = (path.coef * path.overview.penalty_scales)[:, is_slope]
    sizes = np.nan_to_num(abs(slopes))
    nonzero = np.flatnonzero(sizes.any(0))
    order = nonzero[np.lexsort([-sizes.max(0)[nonzero], (sizes > 0).argmax(0)[nonzero]])]

    ax = canvas.get_axes(ax)
    ax.axhline(0, **canvas.REFERENCE_STYLE)
    marker = "o" if len(x) < 10 else ""
    for k in order[:_MAX_LABELED_LINES]:
        ax.plot(x, slopes[:, k], marker=marker, label=escape_text(names[k]))
    if len(unlabeled := order[_MAX_LABELED_LINES:]):
        ax.plot(x, slopes[:, unlabeled], color="0.75", linewidth=0.7, marker=marker, zorder=1)
    if cv is not None:
        _mark_choices(ax, cv, "lam" if against == "lambda" else "bound")
    ax.set_ylabel("standardised slope" if path.penalty.standardize else "slope")
    return _label_path_axes(ax, path, x, against, ncols=2)


def lasso_cv(cv: LassoCV, *, ax: Axes | None = None) -> Axes:
    """The cross-validated deviance, within a band of one standard error, and the two choices."""
    canvas.require_single_result(cv, LassoCV)
    x, ax = _mask_zero_lambdas(cv.path), canvas.get_axes(ax)
    color = ax.plot(x, cv.mean, ".-", markersize=3)[0].get_color()
    with np.errstate(invalid="ignore"):
        band = cv.mean - cv.se, cv.mean + cv.se
    ax.fill_between(x, *band, color=color, **canvas.BAND_STYLE)
    _mark_choices(ax, cv, "lam")
    ax.set_ylabel("held-out deviance")
    return _label_path_axes(ax, cv.path, x, "lambda", ncols=1)


def _minimize_by_size(sizes: Array, scores: Array) -> tuple[Array, Array]:
    unique_sizes = np.unique(sizes[np.isfinite(scores)])
    return unique_sizes, np.array([np.nanmin(scores[sizes == size]) for size in unique_sizes])


def _draw_path_criteria(ax: Axes, path: LassoPath) -> None:
    for name, label in {"aic": "AIC", "aicc": "AICc", "bic": "BIC"}.items():
        line = ax.plot(*_minimize_by_size(path.df, getattr(path, name)), ".-", label=label)[0]
        best = path.best(name)
        score = getattr(path, name)[np.argmax(path.lambdas == best.lam)]
        ax.plot(best.df, score, "*", color=line.get_color(), markersize=13)
    ax.set(xlabel="nonzero slopes", ylabel="criterion")


def _draw_search_criteria(ax: Axes, selection: Selection) -> None:
    table, size = selection.table(), len(selection.terms)
    scores = table[selection.criterion].to_numpy()
    if "size" in table:
        color = ax.plot(*_minimize_by_size(table["size"].to_numpy(), scores))[0].get_color()
        ax.plot(table["size"], scores, ".", color=color)
    else:
        size_changes = table["action"].map({"start": 0, "add": 1, "drop": -1}).to_numpy()
        sizes = size - size_changes.sum() + size_changes.cumsum()
        ax.plot(sizes, scores, ".-")
        for step in range(1, len(table)) if len(table) <= _MAX_LABELED_STEPS else ():
            sign = "+" if size_changes[step] > 0 else "\N{MINUS SIGN}"
            text, point = escape_text(sign + table["term"][step], 20), (sizes[step], scores[step])
            ax.annotate(text, point, (0, 8), textcoords="offset points", ha="center", size="small")
        ax.margins(0.12)
    ax.plot(size, selection.score, "*", markersize=13, label="selected")
    ax.set(xlabel="terms", ylabel=selection.criterion)


def criteria(result: Selection | LassoPath, *, ax: Axes | None = None) -> Axes:
    """Criteria by model size, with a star on the choice.

    It draws the steps of `jd.stepwise`, the best models of `jd.best_subset`, or the lowest AIC,
    AICc and BIC that a LASSO path has for each number of slopes.
    """
    canvas.require_single_result(result, Selection, LassoPath)
    if isinstance(result, LassoPath):
        _draw_path_criteria(ax := canvas.get_axes(ax), result)
    else:
        _draw_search_criteria(ax := canvas.get_axes(ax), result)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return canvas.annotate_axes(ax, result.status)

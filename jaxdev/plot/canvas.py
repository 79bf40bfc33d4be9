"""What all plots share: axes, text, markers and the checks of their arguments."""

import math
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from jaxdev.arrays import Array, require_concrete
from jaxdev.engine.status import Status, has_maximum
from jaxdev.inference.fitted import make_member_columns
from jaxdev.inference.members import find_counted_rows
from jaxdev.likelihood.observations import MULTIPLIERS
from jaxdev.model import Model
from jaxdev.results.fit import Fit
from jaxdev.views import truncate_text

#: The number of colors in matplotlib's default cycle.
MAX_SERIES = 10
REFERENCE_STYLE: dict[str, Any] = {"color": "0.5", "linewidth": 0.8, "zorder": 1}
BAND_STYLE: dict[str, Any] = {"alpha": 0.2, "linewidth": 0}


def get_axes(ax: Axes | None) -> Axes:
    """`ax`, or the axes of a new figure."""
    if ax is not None and not isinstance(ax, Axes):
        raise TypeError(f"`ax` must be one matplotlib Axes, not {type(ax).__name__}.")
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def escape_text(value: object, width: int = 40) -> str:
    """A user's text, in a form that matplotlib neither typesets nor omits from a legend."""
    text = truncate_text(str(value), width)
    text = text.replace("$", r"\$") if mpl.rcParams["text.parse_math"] else text
    return "\N{ZERO WIDTH SPACE}" * text.startswith("_") + text


def format_assignments(values: dict[str, Any]) -> str:
    """Names and values, as in "dose = 2, ward = east"."""
    return ", ".join(
        f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}"
        for name, value in values.items()
    )


def annotate_axes(ax: Axes, status: Array, *notes: str, legend: bool = True, **style: Any) -> Axes:
    """Write `notes` and the failures in `status` as the right title, and add a `legend`."""
    codes = sorted(set(np.unique(status)) - {Status.CONVERGED})
    failures = ", ".join(Status(code).name.lower().replace("_", " ") for code in codes)
    if text := "\n".join(escape_text(note, 60) for note in (failures, *notes) if note):
        ax.set_title(text, loc="right", fontsize="small", color="0.35")
    if legend and ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", **style)
    return ax


def draw_points(ax: Axes, x: Array, y: Array, weights: Array = 1.0, **style: Any) -> None:
    """Points with areas proportional to `weights`, smaller and fainter the more there are."""
    shrinkage = min(max(len(x) / 100, 1) ** 0.3, 6)
    areas = np.clip(weights / np.mean(weights), 0.15, 8) * 24 / shrinkage
    alpha = 0.7 / shrinkage**0.5
    ax.scatter(x, y, areas, linewidths=0, alpha=alpha, rasterized=len(x) > 5000, **style)


def compute_dodge(index: int, count: int) -> float:
    """The offset of one of `count` series from the tick that they share."""
    return 0.6 * ((index + 0.5) / count - 0.5)


def require_result(result: Any, *types: type) -> None:
    """Raise unless `result` is an instance of one of the `types`, and is not traced."""
    if not isinstance(result, types):
        expected = " or ".join(cls.__name__ for cls in types)
        raise TypeError(f"This plot takes a {expected}, not {type(result).__name__}.")
    require_concrete("A plot", result)


def require_single_result(result: Any, *types: type) -> None:
    """`require_result`, and raise for a batch or for invalid data."""
    require_result(result, *types)
    result = getattr(result, "path", result)
    if result.batch_shape:
        raise ValueError(
            f"This plot shows one model, not a batch of shape {result.batch_shape}. Pick a "
            "member by its index, as in result[0]."
        )
    if np.all(result.status == Status.INVALID_DATA):
        raise ValueError("The data are invalid or empty, so there is nothing to draw.")


def require_converged_fit(fit: Fit, operation: str) -> None:
    """Raise unless `fit` is one fit that did not fail."""
    require_single_result(fit, Fit)
    if not has_maximum(fit.status):
        raise ValueError(f"{operation} needs a maximum, but the fit did not converge.")


def label_members(fit: Fit) -> dict[str, Fit]:
    """One fit under an empty label, or each valid member of a small batch under its label."""
    require_result(fit, Fit)
    if not fit.batch_shape or math.prod(fit.batch_shape) > MAX_SERIES:
        require_single_result(fit, Fit)
        return {"": fit}
    columns = make_member_columns(fit)
    members = {
        format_assignments({name: values[k] for name, values in columns.items()}): fit[index]
        for k, index in enumerate(np.ndindex(fit.batch_shape))
        if fit.status[index] != Status.INVALID_DATA
    }
    return members or label_members(fit[(0,) * len(fit.batch_shape)])


def compute_row_weights(model: Model) -> Array:
    """The total weight of each row of one model: 0 if it is absent or was dropped."""
    weights = math.prod(a for name, a in model.data.get_vectors().items() if name in MULTIPLIERS)
    return np.where(find_counted_rows(model.data), weights, 0.0)

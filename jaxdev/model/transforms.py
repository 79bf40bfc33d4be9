"""The functions that a formula can call: formulaic's, and those that it lacks or gets wrong.

A stateful transform estimates its parameters into an empty `_state`, from the finite values, each
counted `_frequency` times.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS, poly, stateful_transform

from jaxdev.arrays import Array
from jaxdev.errors import describe_unknown_name

_R_EQUIVALENTS = {
    "factor": "C(g)",
    "relevel": 'C(g, contr.treatment("b"))',
    "ifelse": "np.where",
    "c": "a list, as in knots=[1, 2] or I(g.isin(['a', 'b']))",
}
# R moves a knot that equals a boundary by this fraction of the distance to the next knot.
_KNOT_SHIFT = 1 / 8


def _cbind(successes: Any, failures: Any) -> Array:
    return np.column_stack(np.broadcast_arrays(successes, failures)).astype(float)


def _stack_survival_columns(time: Any, event: Any = 1, *others: Any, **options: Any) -> Array:
    if others or options:
        raise ValueError("Surv takes a time and an event. For left censoring, use `censored=`")
    if pd.Series(time).dtype.kind not in "iuf":
        raise ValueError("the times must be numbers")
    if pd.Series(event).infer_objects().dtype.kind not in "biuf":
        raise ValueError("the events must be numbers or booleans, as in status == 'dead'")
    return _cbind(time, event)


def _offset(values: Any) -> Array:
    return np.asarray(values, dtype=float)


def _create_factor(data: Any, contrasts: Any = None, *, levels: Any = None, **options: Any) -> Any:
    """formulaic's `C`, whose values have the order of `levels` before they are encoded."""
    if levels is not None:
        data, levels = pd.Categorical(data), list(levels)
        if extra := set(data.remove_unused_categories().categories.tolist()) - set(levels):
            raise ValueError(f"the values {sorted(extra, key=str)[:6]} are not among `levels`")
        data = data.set_categories(levels)
    return TRANSFORMS["C"](data, contrasts, levels=levels, **options)


def _exp10(values: Any) -> Any:
    """formulaic's is the tenth power."""
    return np.power(10.0, values)


def _select_finite(x: Array, frequency: Array | None) -> tuple[Array, Array]:
    """The finite rows of `x` and their frequencies."""
    is_finite = np.isfinite(x).reshape(len(x), -1).all(1)
    if not is_finite.any():
        raise ValueError("no value is finite")
    return x[is_finite], (np.ones(len(x)) if frequency is None else frequency)[is_finite]


def _scale(
    data: Any,
    center: Any = True,
    scale: Any = True,
    ddof: float = 1,
    _state: Any = None,
    _frequency: Array = None,
) -> Array:
    if np.asarray(data).dtype.kind in "mM":
        raise ValueError("dates and durations must be converted to numbers")
    x = np.asarray(data, dtype=float)
    if not _state:
        finite, counts = _select_finite(x, _frequency)
        center = np.average(finite, 0, counts) if center is True else np.array(center, float)
        if scale is True:
            # Frequencies that sum to about 1 are proportions, and leave no degrees of freedom.
            counts = counts / counts.mean() if counts.sum() < ddof + 1 else counts
            scale = np.sqrt(counts @ (finite - center) ** 2 / (counts.sum() - ddof))
        _state.update(center=center, scale=1.0 if scale is False else np.array(scale, float))
    return (x - _state["center"]) / _state["scale"]


def _center(data: Any, _state: Any = None, _frequency: Array = None) -> Array:
    return _scale(data, True, False, 1, _state, _frequency)


def _standardize(
    x: Any, center: Any = True, rescale: Any = True, ddof: float = 0, *, _state: Any, **options: Any
) -> Array:
    return _scale(x, center, rescale, ddof, _state, **options)


def _poly(
    x: Any, degree: int = 1, raw: bool = False, _state: Any = None, _frequency: Array = None
) -> Any:
    """Orthonormal polynomials, by the three-term recurrence."""
    if not raw and not _state:
        finite, counts = _select_finite(np.asarray(x, dtype=float), _frequency)
        # Otherwise rounding error would be scaled up to a column.
        if degree >= (limit := len(np.unique(finite))):
            raise ValueError(f"the degree must be less than the number of distinct values, {limit}")
        shifts, norms = [], [counts.sum()]
        previous, current = 0.0 * finite, np.ones(len(finite))
        for k in range(degree):
            shifts.append(counts @ (finite * current**2) / norms[k])
            ratio = norms[k] / norms[k - 1]
            previous, current = current, (finite - shifts[k]) * current - ratio * previous
            norms.append(counts @ current**2)
        _state.update(alpha=shifts, norms2=norms)
    return poly(x, degree, raw, _state=_state)


def _compute_knots(x: Array, counts: Array, knot_count: int, bounds: Sequence[float]) -> Array:
    """R's interior knots: type 7 quantiles of the repeated rows, moved off the `bounds`."""
    inside = np.flatnonzero((x >= bounds[0]) & (x <= bounds[1]))
    order = inside[np.argsort(x[inside])]
    # Frequencies with a mean below 1 are relative: as repeats they would skip rows.
    totals = np.cumsum(counts[order]) / min(counts.mean(), 1)
    totals = np.where(abs(totals - totals.round()) < 1e-9, totals.round(), totals)
    ranks = (totals[-1] - 1) * np.linspace(0, 1, knot_count + 2)[1:-1]
    below, above = (
        x[order[np.searchsorted(totals[:-1], rank, side="right")]]
        for rank in (np.floor(ranks), np.ceil(ranks))
    )
    knots = below + ranks % 1 * (above - below)
    for bound in bounds:
        is_tied = knots == bound
        if is_tied.any() and not is_tied.all():
            distances = knots[~is_tied] - bound
            knots[is_tied] += _KNOT_SHIFT * distances[abs(distances).argmin()]
    return knots


def _natural_spline(
    x: Any,
    df: int = 1,
    knots: Sequence[float] | None = None,
    _state: Any = None,
    _frequency: Array = None,
) -> dict[int, Array]:
    """R's `splines::ns`: cubic between the knots, and linear beyond the range of the data."""
    from scipy.interpolate import BSpline  # noqa: PLC0415 - slow to import

    x = np.asarray(x, dtype=float)
    if not _state:
        finite, counts = _select_finite(x, _frequency)
        low, high = bounds = finite.min(), finite.max()
        if knots is None:
            inner = _compute_knots(finite, counts, df - 1, bounds)
        else:
            inner = np.sort(knots, None)
        if not all(low < knot < high for knot in inner):
            raise ValueError(f"the knots {inner} must lie inside the range of the values")
        _state["knots"] = [*[low] * 4, *inner, *[high] * 4]
    ends = _state["knots"][0], _state["knots"][-1]
    basis = BSpline(_state["knots"], np.eye(len(_state["knots"]) - 4)[:, 1:], 3)
    inside = np.clip(x, *ends)
    values = basis(inside) + (x - inside)[:, None] * basis(inside, 1)
    # A natural spline's second derivative is 0 at both ends.
    null_space = np.linalg.qr(basis(ends, 2).T, mode="complete").Q[:, 2:]
    return dict(enumerate((values @ null_space).T, start=1))


def _basis_spline(
    x: Any,
    df: int | None = None,
    knots: Sequence[float] | None = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "raise",
    _state: Any = None,
    _frequency: Array = None,
) -> Any:
    """formulaic's basis on R's knots. Its own may be unsorted, or tied with a boundary."""
    x = np.asarray(x, dtype=float)
    if not _state:
        finite, counts = _select_finite(x, _frequency)
        low = finite.min() if lower_bound is None else lower_bound
        high = finite.max() if upper_bound is None else upper_bound
        _state.update(lower_bound=low, upper_bound=high)
        if knots is not None:
            knots = np.sort(knots, None).tolist()
            if not all(low <= knot <= high for knot in knots):
                raise ValueError(f"the knots {knots} must lie inside the range of the values")
        elif df is not None and (knot_count := df - degree - include_intercept) > 0:
            df, knots = None, _compute_knots(finite, counts, knot_count, (low, high)).tolist()
    spline = functools.partial(TRANSFORMS["bs"], extrapolation=extrapolation, _state=_state)
    return spline(x, df, knots, degree, include_intercept)


def _cubic_spline(
    name: str, x: Any, *args: Any, _state: Any = None, _frequency: Array = None, **options: Any
) -> Any:
    """formulaic's `cr` or `cc`, whose knots are quantiles of the distinct values."""
    x, spline = np.asarray(x, dtype=float), TRANSFORMS[name]
    if not _state:
        finite, counts = _select_finite(x, _frequency)
        spline(finite, *args, _state=_state, **options)
        if isinstance(options.get("constraints"), str):
            unconstrained = spline(finite, *args, _state=_state | {"constraints": None}, **options)
            _state["constraints"] = np.average(list(unconstrained.values()), 1, counts)[None]
    is_finite = np.isfinite(x)
    basis = spline(np.where(is_finite, x, _state["knots"][0]), *args, _state=_state, **options)
    return {key: np.where(is_finite, column, np.nan) for key, column in basis.items()}


#: The stateful transforms that take `_frequency`.
WEIGHTED_TRANSFORMS: dict[str, Callable[..., Any]] = {
    name: stateful_transform(function)
    for name, function in {
        "scale": _scale,
        "center": _center,
        "standardize": _standardize,
        "poly": _poly,
        "ns": _natural_spline,
        "bs": _basis_spline,
        **{name: functools.partial(_cubic_spline, name) for name in ("cr", "cs", "cc")},
    }.items()
}
NAMESPACES = {name: TRANSFORMS[name] for name in ("np", "contr")}
FUNCTIONS = TRANSFORMS | WEIGHTED_TRANSFORMS | {"C": _create_factor}
FUNCTIONS |= {"cbind": _cbind, "offset": _offset, "sqrt": np.sqrt, "exp10": _exp10}
FUNCTIONS |= {"Surv": _stack_survival_columns}


def is_redefinition(name: str, value: Any) -> bool:
    """Whether the caller's `value` replaces the built-in function `name`.

    `from math import log` means the same function, but would not accept a column.
    """
    library = str(getattr(value, "__module__", "")).partition(".")[0]
    is_equivalent = library in ("math", "numpy", "jax", "formulaic", "patsy")
    # A vectorised or jitted function has the module of the function that it wraps.
    return callable(value) and not (is_equivalent and getattr(value, "__name__", name) == name)


def describe_unknown_function(name: str) -> str:
    """The message for a function that neither a formula nor its caller has."""
    if name in _R_EQUIVALENTS:
        return f"A formula has no function {name!r}. Use {_R_EQUIVALENTS[name]}."
    return describe_unknown_name("function", name, FUNCTIONS)

"""The summary and the warning text of a `Fit`."""

import contextlib
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np

from jaxdev.arrays import Array, is_traced, require_concrete
from jaxdev.engine.status import describe_problems, has_maximum
from jaxdev.errors import abbreviate_list
from jaxdev.inference import estimability, thresholds
from jaxdev.inference.fitted import FittedModel
from jaxdev.inference.members import compute_frequencies
from jaxdev.views import View

_MAX_NAMES = 5


class _PrintedText(str):
    """A string that a prompt or a notebook shows as it would be printed."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def _describe_other_baselines(fit: FittedModel) -> str:
    """A line that names any coefficients that mean something else in some groups of `by`."""
    origin = fit.model.layout.origin
    # Resampled groups have no names.
    if origin is None or not origin.by or (origin.groups is None and fit.batch_shape):
        return ""
    if is_traced(fit) or not (conditions := fit.alias_conditions):
        return ""
    # A column of zeros depends on no other column, so it changes no coefficient's meaning.
    is_zero = np.count_nonzero(conditions[0].defect, axis=-2) == 1
    is_changed = ~estimability.satisfies_conditions(conditions, np.eye(len(fit.names))) & ~is_zero
    if not is_changed.any():
        return ""
    groups = ["this group"] if origin.groups is None else origin.groups[is_changed.any(-1)]
    names = np.array(fit.names)[is_changed.reshape(-1, len(fit.names)).any(0)].tolist()
    return (
        f"\nThe coefficients {abbreviate_list(names, _MAX_NAMES)} have another meaning in: "
        f"{abbreviate_list(list(groups), _MAX_NAMES)}. There some take up the effect of an aliased "
        "column, as when a group lacks a factor's reference level, so do not compare them with "
        "those of other groups."
    )


def _describe_boundary(fit: FittedModel) -> str:
    count = np.count_nonzero(fit.estimate.is_on_boundary & has_maximum(fit.estimate.status))
    if not count:
        return ""
    subject = f"In {count:,} fits the" if fit.batch_shape else "The"
    return (
        f"{subject} maximum lies on the boundary of the domain, so the Wald errors that depend on "
        "it are NaN. Use the profile intervals of `confint`, or jd.lr_test."
    )


def describe_fit(fit: FittedModel) -> str:
    """The warning text for one fit or a batch; empty if there is no problem."""
    status, is_aliased = np.asarray(fit.estimate.status), np.zeros(1, bool)
    # The ranks spare a GPU the transfer of the coefficients.
    if not fit.batch_shape or (fit.rank < len(fit.names)).any():
        is_aliased = fit.model.find_aliased(fit.coef)
    parts = describe_problems(status, is_aliased, fit.names), _describe_boundary(fit)
    return " ".join(filter(None, parts)) + _describe_other_baselines(fit)


def _format_table(names: Sequence[str], columns: Mapping[str, Array]) -> list[str]:
    """The lines of a table of numbers, with `names` down its left side."""
    width = max(map(len, names), default=0)
    lines = [" " * width + "".join(f"{title:>13}" for title in columns)]
    for row, name in enumerate(names):
        cells = (f"{values[row]:>13.5g}" for values in columns.values())
        lines.append(f"{name:<{width}}" + "".join(cells))
    return lines


def format_view(view: View) -> _PrintedText:
    """`view` as plain text, with every row of its table."""
    width = max(map(len, view.properties), default=0) + 2
    properties = [f"{name + ':':<{width}}{value}" for name, value in view.properties.items()]
    table = _format_table(view.labels, view.columns)
    parts = [[view.title], table, [*properties, *filter(None, view.notes)]]
    return _PrintedText("\n\n".join("\n".join(lines) for lines in parts if lines))


def _flatten_aux(fit: FittedModel) -> dict[str, Array]:
    """`fit.aux`, with one entry for each element of a vector. Thresholds name their classes."""
    values = {}
    for name, value in fit.aux.items():
        if np.ndim(value) == len(fit.batch_shape):
            values[name] = value
            continue
        labels = map(str, range(value.shape[-1]))
        if fit.classes and fit.family.has_implied_intercept and name == "thresholds":
            labels = map("{}|{}".format, fit.classes, fit.classes[1:])
        values |= {f"{name}[{label}]": value[..., k][()] for k, label in enumerate(labels)}
    return values


def make_view(fit: FittedModel) -> View:
    """What `Fit.summary` and a notebook show."""
    require_concrete("A summary", fit.estimate)
    notes = [describe_fit(fit), textwrap.fill(fit.withholding_reason, 80)]
    if fit.batch_shape:
        is_converged = np.asarray(fit.converged)
        statistics = {f"aux {name}": value for name, value in _flatten_aux(fit).items()}
        statistics |= {f"({name})": value for name, value in _compute_midpoint(fit).items()}
        name = "deviance" if fit.family.has_deviance else "loglik"
        statistics[f"({name})"] = getattr(fit, name)
        values = dict(zip(fit.names, np.asarray(fit.coef)[is_converged].T, strict=True))
        values |= {name: np.asarray(value)[is_converged] for name, value in statistics.items()}
        properties = describe_converged(is_converged, _describe_dropped(fit))
        properties |= _describe_conventions(fit)
        return View.from_batch(fit.model.description, values, properties=properties, notes=notes)
    letter = "t" if np.isfinite(fit.reference_df) else "z"
    columns = {"coef": fit.coef, "se": fit.se}
    if not fit.withholding_reason:
        columns |= {letter: fit.statistics, f"P(>|{letter}|)": fit.pvalues}
    return View(fit.model.description, fit.names, columns, _collect_properties(fit), notes)


def describe_converged(is_converged: Array, suffix: str = "") -> dict[str, str]:
    """The properties that accompany the percentiles of a batch's converged members."""
    return {
        "Fits": f"{is_converged.size:,} of shape {is_converged.shape}{suffix}",
        "Shown": f"the spread across the {is_converged.sum():,} that converged",
    }


def _describe_conventions(fit: FittedModel) -> dict[str, str]:
    """What the signs of the coefficients and the standard errors refer to."""
    level = fit.model.layout.success_level
    properties = {} if level is None else {"Success level": repr(level)}
    if fit.classes and fit.family.has_implied_intercept:
        properties["Classes"] = " < ".join(map(str, fit.classes))
    elif fit.classes:
        properties["Reference class"] = str(fit.classes[0])
    return properties | ({"Covariance": fit.covariance_name} if fit.covariance_name else {})


def _describe_dropped(fit: FittedModel) -> str:
    origin = fit.model.layout.origin
    ungrouped_count = origin.ungrouped_count if origin and fit.batch_shape else 0
    count = int(np.sum(fit.n_dropped)) + ungrouped_count
    return f" ({count:,} dropped for missing values)" if count else ""


def _compute_midpoint(fit: FittedModel) -> dict[str, Array]:
    """A psychometric fit's default threshold, unless that depends on other predictors."""
    if fit.family.can_pin_curve:
        with contextlib.suppress(ValueError):
            return {"midpoint": thresholds.compute_estimate(fit, "threshold")}
    return {}


def _collect_properties(fit: FittedModel) -> dict[str, str]:
    properties = _describe_conventions(fit)
    properties["Observations"] = f"{fit.nobs:.10g}{_describe_dropped(fit)}"
    if (codes := fit.model.data.get_vectors().get("censored")) is not None:
        frequencies = compute_frequencies(fit.model.data)
        left, right = (frequencies[np.asarray(codes) == code].sum() for code in (-1, 1))
        properties["Censored"] = f"{left:.10g} on the left, {right:.10g} on the right"
    if fit.family.has_implied_intercept:
        # The degrees of freedom would leave out the thresholds.
        properties["Deviance"] = f"{fit.deviance:.5g} (null {fit.null_deviance:.5g})"
    elif fit.has_null_deviance:
        properties["Null deviance"] = f"{fit.null_deviance:.5g} on {fit.df_null:.10g} df"
        properties["Residual deviance"] = f"{fit.deviance:.5g} on {fit.df_resid:.10g} df"
    if fit.family.has_dispersion:
        properties["Dispersion"] = f"{fit.dispersion:.5g} (Pearson)"
    if fit.small_sample_dispersion != 1:
        properties["Small sample"] = (
            f"tests use a dispersion of {fit.small_sample_dispersion:.5g}, and t on "
            f"{fit.reference_df:.10g} df"
        )
    if fit.aux:
        values = (f"{name} {value:.5g}" for name, value in _flatten_aux(fit).items())
        properties["Parameters"] = ", ".join(values)
    for name, value in _compute_midpoint(fit).items():
        properties[name.capitalize()] = f"{value:.5g}"
    if fit.family.has_likelihood:
        criteria = f"AIC {fit.aic:.2f}, AICc {fit.aicc:.2f}, BIC {fit.bic:.2f}"
        properties["Log-likelihood"] = f"{fit.loglik:.2f}, {criteria}"
    return properties | {"Status": f"{fit.status.name} after {fit.iterations} iterations"}

"""`Selection`, the terms that a search chose for one model or a batch, and its fit and table."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxdev import arrays
from jaxdev.arrays import Array, as_result, cache_method, is_traced
from jaxdev.engine.status import Status, as_status, emit_fit_warning, has_maximum, mark_validity
from jaxdev.inference.fitted import BatchSequence, make_member_columns
from jaxdev.model import Model
from jaxdev.numerics.autodiff import mark_unknown_derivative
from jaxdev.results.fit import Fit, RobustFit
from jaxdev.selection import criteria
from jaxdev.selection.criteria import SearchResult, SelectionCriterion, StepHistory, TopModels
from jaxdev.selection.refit import SandwichSpec
from jaxdev.selection.submodel import fit_submodel
from jaxdev.views import View, Viewable, truncate_text

if TYPE_CHECKING:
    import pandas as pd

_SKIPPED_FITS = "skipped candidates that failed or were completely separated"
_SKIPPED_TESTS = "could not test some terms, whose fit failed or has a singular robust covariance"
_STATUS_MESSAGES = {
    Status.INVALID_DATA: "had invalid data or too few rows",
    Status.NOT_CONVERGED: "did not converge",
    Status.SEPARATED: "chose a separated model",
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class SelectedFit(Fit):
    """A `Fit` that raises a `ValueError` when asked for p-values, tests or intervals."""

    withholding_reason = (
        "P-values and intervals are withheld: the terms were selected on these same rows, "
        "which makes p-values too small and intervals too narrow. jd.split_inference gives "
        "valid ones, and the selection's `naive_fit` has the biased ones."
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class SelectedRobustFit(RobustFit, SelectedFit):
    """A `SelectedFit` whose covariance is a sandwich."""


def _withhold_inference(fit: Fit) -> SelectedFit:
    if not isinstance(fit, RobustFit):
        return SelectedFit(fit.model, fit.estimate)
    values: Any = {entry.name: getattr(fit, entry.name) for entry in fields(fit)}
    return SelectedRobustFit(**values | {"source": _withhold_inference(fit.source)})


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Selection(Viewable, BatchSequence):
    """The result of `stepwise` or `best_subset`. `model` is the full model."""

    model: Model
    result: SearchResult
    criterion_spec: SelectionCriterion = field(metadata={"static": True})
    # Repeats the search with a record, if `result` has none.
    run_search: Callable[[Model], Any] | None = field(default=None, metadata={"static": True})
    #: The robust covariance whose Wald tests chose the terms, if any.
    sandwich: SandwichSpec | None = field(default=None, metadata={"static": True})

    @property
    def criterion(self) -> str:
        """The name of what `score` holds."""
        return self.criterion_spec.name

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch; () for one model."""
        return np.shape(self.result.status)

    @property
    def selected(self) -> Array:
        """Which of `model.terms` were selected, (..., n_terms)."""
        return as_result(mark_validity(self.result.selected, has_maximum(self.result.status)))

    @property
    def terms(self) -> list[str]:
        """The selected terms' names, without the intercept."""
        if self.batch_shape or is_traced(self.result):
            raise ValueError(
                "`terms` names the terms of one model, outside jit and vmap. Use `selected`, a "
                "mask over `model.terms`, or `selection[i].terms` for one member."
            )
        return list(itertools.compress(self.model.terms, self.selected))

    @property
    def score(self) -> Array:
        """The selected model's criterion.

        For `"pvalue"` it is the largest p-value of a term that could be dropped, or in a forward
        search that of the last term added; NaN if there is none.
        """
        score = mark_unknown_derivative(self.result.score, self.model)
        return as_result(mark_validity(score, has_maximum(self.result.status)))

    @property
    def status(self) -> Array:
        """The selected model's `Status`; `INVALID_DATA` where nothing could be selected."""
        return as_status(self.result.status)

    @property
    def skipped(self) -> Array:
        """Whether a candidate was skipped: it failed, was completely separated, or had no test."""
        return as_result(self.result.has_skipped)

    @property
    @cache_method
    def naive_fit(self) -> Fit:
        """The selected model's fit, with p-values and intervals that selection has invalidated.

        One model's has only the selected columns. In a batch or a trace, the others are NaN.
        """
        is_invalid = self.result.status == Status.INVALID_DATA.value
        fit = fit_submodel(self.model, self.selected, is_invalid)
        return fit if self.sandwich is None else self.sandwich.apply_to(fit)

    @property
    def fit(self) -> SelectedFit:
        """`naive_fit` without its p-values and intervals; `split_inference` gives valid ones."""
        return _withhold_inference(self.naive_fit)

    def table(self) -> "pd.DataFrame":
        """Each step of a stepwise search, or the best subsets of each size."""
        import pandas as pd  # noqa: PLC0415 - slow to import

        arrays.require_concrete("A table", self.result)
        batch_ndim, record = len(self.batch_shape), self._get_record()
        record = jax.tree.map(lambda a: np.asarray(a).reshape(-1, *a.shape[batch_ndim:]), record)
        tabulate = _tabulate_steps if isinstance(record, StepHistory) else _tabulate_subsets
        member, columns = tabulate(record, self)
        if not batch_ndim:
            return pd.DataFrame(columns)
        labels = make_member_columns(self).items()
        index = [pd.Index(values, name=name)[member] for name, values in labels]
        return pd.DataFrame(columns).set_index(index)

    @cache_method
    def _get_record(self) -> StepHistory | TopModels | None:
        if self.run_search is None:
            return self.result.record
        result = self.run_search(self.model)
        if (result.status == Status.NOT_CONVERGED.value).any():
            emit_fit_warning("The search reached its node limit, so the table may lack subsets.")
        return result.record

    def __getitem__(self, key: Any) -> "Selection":
        """One member of a batch, or several, by NumPy's indexing."""
        result = arrays.index_members(self.result, self.batch_shape, key)
        return replace(self, model=self.model[key], result=result)

    def _describe_criterion(self) -> str:
        if self.sandwich is None:
            return self.criterion
        level = self.criterion_spec.level_criterion
        return f"Wald pvalue{f' at the level of {level}' if level else ''} ({self.sandwich.name})"

    def _describe_terms(self) -> str:
        return " + ".join(self.terms) or "no terms"

    def _create_view(self) -> View:
        title = f"Selection by {self._describe_criterion()} from the {self.model.description}"
        notes = [_describe_failures(self)]
        if self.batch_shape:
            return build_frequency_view(title, self, notes)
        properties = {"Selected": self._describe_terms(), self.criterion: f"{self.score:.6g}"}
        return View.from_frame(title, self.table(), properties=properties, notes=notes)

    def __repr__(self) -> str:
        if is_traced(self) or not hasattr(self.result.status, "shape"):
            return "<Selection: traced>"
        criterion = self._describe_criterion()
        if self.batch_shape:
            return (
                f"<Selection by {criterion}: batch {self.batch_shape}, on average "
                f"{self.selected.sum(-1).mean():.3g} of {len(self.model.terms)} terms>"
            )
        return f"<Selection: {truncate_text(self._describe_terms())}; {criterion} {self.score:.6g}>"


def check_selection(selection: Selection, advice: str) -> Selection:
    """Return `selection`. Raise if one model's search was impossible; warn of other failures."""
    if is_traced(selection.result):
        return selection
    if not selection.batch_shape and selection.status == Status.INVALID_DATA:
        raise ValueError(
            f"No search is possible: the {selection.result.nobs:.10g} rows are too few to score "
            f"the initial model, or that model cannot be fitted. {advice}"
        )
    emit_fit_warning(_describe_failures(selection))
    return selection


def _describe_failures(selection: Selection) -> str:
    """The failures of one search or of a batch; empty if there were none."""
    status = np.asarray(selection.result.status)
    masks = {text: status == code for code, text in _STATUS_MESSAGES.items()}
    masks[_SKIPPED_FITS if selection.sandwich is None else _SKIPPED_TESTS] = selection.skipped
    counts = {text: np.count_nonzero(mask) for text, mask in masks.items() if np.any(mask)}
    if not counts:
        return ""
    if not selection.batch_shape:
        return f"The search {', and '.join(counts)}."
    details = ", ".join(f"{count:,} {text}" for text, count in counts.items())
    return f"Of {status.size:,} searches: {details}. See `status` and `skipped`."


def _tabulate_steps(history: StepHistory, selection: Selection) -> tuple[Array, dict[str, Array]]:
    """Each table row's member, and the table's columns."""
    member, step = np.nonzero((history.term >= 0) | (np.arange(history.term.shape[-1]) == 0))
    term, rank, deviance, score = (values[member, step] for values in history)
    rank_change = np.where(step > 0, rank - np.roll(rank, 1), 0)
    return member, {
        "step": step,
        "action": np.select([step == 0, rank_change > 0], ["start", "add"], "drop"),
        "term": np.array([*selection.model.terms, ""], object)[term],
        "df": abs(rank_change),
        "deviance": deviance,
        "df_resid": np.ravel(selection.result.nobs)[member] - rank,
        selection.criterion: score,
    }


def _tabulate_subsets(top: TopModels, selection: Selection) -> tuple[Array, dict[str, Array]]:
    """Each table row's member, and the table's columns."""
    is_used = top.score < np.inf
    score, fits, masks = jax.tree.map(lambda leaf: leaf[is_used], top)
    member, terms = np.nonzero(is_used)[0], selection.model.terms
    min_score = top.score.min((1, 2))[member]
    delta = np.subtract(score, min_score, out=np.zeros_like(score), where=score > min_score)
    relative_likelihood = np.exp(-delta / 2)
    unique_masks, inverse = np.unique(masks, axis=0, return_inverse=True)
    names = [" + ".join(itertools.compress(terms, mask)) or "1" for mask in unique_masks]
    return member, {
        "size": masks.sum(-1),
        "terms": np.array(names, object)[inverse.ravel()],
        "n_params": fits.rank + selection.criterion_spec.aux_count,
        "deviance": fits.deviance,
        "loglik": np.where(fits.loglik < criteria.EXACT_FIT_LOGLIK, fits.loglik, np.inf),
        selection.criterion: score,
        "delta": delta,
        "weight": relative_likelihood / np.bincount(member, relative_likelihood)[member],
    }


def build_frequency_view(title: str, batch: Any, notes: Sequence[str]) -> View:
    """For each term, the fraction of the members with a solution that have `selected` it."""
    selected = batch.selected[has_maximum(batch.status)]
    columns = {"fraction selected": arrays.divide_safely(selected.sum(0), len(selected))}
    return View(title, batch.model.terms, columns, {"Batch": str(batch.batch_shape)}, notes)

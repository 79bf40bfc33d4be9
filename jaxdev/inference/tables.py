"""Analysis of deviance, and tables that compare models."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdev.arrays import Array, divide_safely, require_concrete
from jaxdev.execution import run_with_fallback
from jaxdev.inference import comparability, constrained_refit, row_statistics, sandwich
from jaxdev.inference.comparability import is_maximal, require_likelihood, require_testable
from jaxdev.inference.fitted import FittedModel, make_member_columns, make_position_columns
from jaxdev.inference.members import append_fit_axis, map_member_chunks
from jaxdev.inference.pvalues import adjust_small_sample, make_chi2_result, make_f_result
from jaxdev.model.layout import Term

if TYPE_CHECKING:
    import pandas as pd


def make_frame(
    columns: dict[str, Array], labels: Sequence[Any], title: str, source: Any
) -> "pd.DataFrame":
    """One row for each label, and in a batch for each member and label."""
    import pandas as pd  # noqa: PLC0415 - slow to import

    arrays = np.broadcast_arrays(*columns.values())
    frame = pd.DataFrame({name: a.ravel() for name, a in zip(columns, arrays, strict=True)})
    shape, index = arrays[0].shape[:-1], pd.Index(labels, name=title, tupleize_cols=False)
    if not shape:
        return frame.set_axis(index)
    has_labels = isinstance(source, FittedModel) and source.batch_shape == shape
    members = make_member_columns(source) if has_labels else make_position_columns(shape)
    # Factorising the members alone is far faster than factorising all rows of the table.
    member_index: Any = pd.MultiIndex.from_arrays(list(members.values()))
    codes: list[Any] = [np.repeat(level_codes, len(index)) for level_codes in member_index.codes]
    codes.append(np.tile(np.arange(len(index)), len(member_index)))
    levels = [*member_index.levels, index]
    return frame.set_axis(pd.MultiIndex(levels, codes, names=[*members, title]))


def _solve_submodels(fit: FittedModel, held_mask: Array, blocks: Sequence[Sequence[int]]) -> Array:
    """The submodels' objectives by the fast path; NaN for those that need a refit."""
    is_regular = row_statistics.is_well_conditioned(fit) & (fit.rank == len(fit.names))
    factor = constrained_refit.get_whitening_factor(fit)
    shifts = np.where(is_regular[..., None], -fit.coef, np.nan)
    normals, distances = constrained_refit.normalize_constraints(factor, shifts, blocks)
    if fit.family.is_least_squares:
        increases = np.square(distances) @ held_mask.T
    else:
        # Wald's approximation to each submodel's estimate.
        start = (held_mask * distances[..., None, :]) @ normals @ factor.mT
        start = np.where(held_mask, shifts[..., None, :], start)
        increases = constrained_refit.solve_constrained(fit, normals, held_mask, start)[1]
    return constrained_refit.compute_objective(fit)[..., None] + increases


def _fit_submodels(
    fit: FittedModel, dropped: Sequence[Sequence[int]], blocks: Sequence[Sequence[int]]
) -> Sequence[Array]:
    """The objective and rank without each list of columns, and last of `fit`: (..., lists + 1).

    Each list is a prefix of one of the `blocks`, which share no column.
    """
    held_mask = np.array([np.isin(np.arange(len(fit.names)), columns) for columns in dropped])
    hold_aux = fit.family.holds_aux_in_submodels

    def fit_chunk(fits: FittedModel) -> list[Array]:
        def refit_members(mask: Array, results: list[Array]) -> list[Array]:
            batch = append_fit_axis(fits)
            refits = constrained_refit.refit_constrained(batch, ~held_mask, None, hold_aux, mask)
            objectives = np.where(mask, constrained_refit.compute_objective(refits), results[0])
            return [objectives, np.where(mask, refits.rank, results[1])]

        ranks = fits.rank[..., None] - held_mask.sum(1)
        results = [np.full(ranks.shape, np.nan), ranks]
        if constrained_refit.has_fast_path(fits, hold_aux=hold_aux):
            results[0] = _solve_submodels(fits, held_mask, blocks)
        return run_with_fallback(results, lambda results: np.isnan(results[0]), refit_members)

    full = constrained_refit.compute_objective(fit)[..., None], np.asarray(fit.rank)[..., None]
    if not dropped:
        return full
    size = 2 * len(held_mask) * (len(fit.names) + 3) ** 2
    submodels = map_member_chunks(fit_chunk, fit, values_per_member=size)
    return [np.concatenate(pair, -1) for pair in zip(submodels, full, strict=True)]


def _make_term_table(
    fit: FittedModel, terms: Sequence[Term], change: Array, df: Array
) -> "pd.DataFrame":
    fits, is_valid = append_fit_axis(fit), is_maximal(fit)[..., None]
    change = np.where(is_valid, np.maximum(change, 0.0), np.nan)
    statistic = constrained_refit.scale_by_dispersion(change, fits) / fits.small_sample_dispersion
    if fit.family.has_dispersion:
        test = make_f_result("F", divide_safely(statistic, df), (df, fits.df_resid), is_valid)
    else:
        test = make_chi2_result("likelihood ratio", statistic, df, is_valid)
        test = adjust_small_sample(test, fits.reference_df, statistic)
    columns = {"df": df, "deviance": change, "statistic": test.statistic, "pvalue": test.pvalue}
    columns["log_pvalue"] = test.log_pvalue
    return make_frame(columns, [term.name for term in terms], "term", fit)


def _require_terms(fit: FittedModel, operation: str) -> tuple[Term, ...]:
    sandwich.require_model_based(require_testable(fit), operation)
    constrained_refit.require_objective(fit, operation)
    require_concrete("A table", fit)
    return fit.model.layout.terms


def anova(fit: FittedModel) -> "pd.DataFrame":
    """Add the terms one by one, in order, and test each against those before it.

    `deviance` is the change that the term makes. The test is chi-square where the dispersion is
    fixed, and F with the full model's dispersion where it is estimated.
    """
    terms = _require_terms(fit, "jd.anova")
    suffixes = [[j for term in terms[k:][::-1] for j in term.columns] for k in range(len(terms))]
    objectives, ranks = _fit_submodels(fit, suffixes, suffixes[:1])
    return _make_term_table(fit, terms, -np.diff(objectives), np.diff(ranks))


def drop1(fit: FittedModel) -> "pd.DataFrame":
    """Test each term by leaving it out, in the form of `anova`.

    As in R, a term that an interaction contains is not dropped.
    """
    terms = _require_terms(fit, "jd.drop1")
    droppable = [term for term in terms if not any(term.factors < other.factors for other in terms)]
    columns = [term.columns for term in droppable]
    objectives, ranks = _fit_submodels(fit, columns, columns)
    change, df = objectives[..., :-1] - objectives[..., -1:], ranks[..., -1:] - ranks[..., :-1]
    return _make_term_table(fit, droppable, change, df)


def compare(fits: Mapping[Any, Any]) -> "pd.DataFrame":
    """AIC, AICc and BIC of models of the same rows, each with its differences and Akaike weights.

    The models may be of any families, and need not be nested. One that failed is NaN, and takes
    no weight from the others.
    """
    if not isinstance(fits, Mapping) or not fits:
        raise TypeError('jd.compare takes a dict of fits by name, such as {"a": a, "b": b}.')
    results = list(fits.values())
    require_concrete("A table", results)
    for result in results:
        require_likelihood(result, "a comparison by AIC")
    reference = next((result for result in results if isinstance(result, FittedModel)), results[0])
    for result in results:
        comparability.require_same_rows(reference, result)

    def collect_column(name: str) -> Array:
        values = (np.where(is_maximal(result), getattr(result, name), np.nan) for result in results)
        return np.stack(np.broadcast_arrays(*values), -1)

    counts = np.broadcast_arrays(*(result.n_params for result in results))
    columns = {"loglik": collect_column("loglik"), "n_params": np.stack(counts, -1)}
    for name in ("aic", "aicc", "bic"):
        values = collect_column(name)
        minimum = np.fmin.reduce(values, -1, keepdims=True)
        with np.errstate(invalid="ignore"):
            deltas = np.where((values == minimum) & (minimum < np.inf), 0.0, values - minimum)
        odds = np.exp(-deltas / 2)
        weights = divide_safely(odds, np.nansum(odds, -1, keepdims=True))
        columns |= {name: values, f"delta_{name}": deltas, f"weight_{name}": weights}
    return make_frame(columns, list(fits), "name", reference)

"""Test results, p-values from each reference distribution, and multiplicity adjustments."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdev.arrays import Array, as_result, divide_safely, get_namespace, is_traced
from jaxdev.engine.status import emit_fit_warning
from jaxdev.errors import require_choice
from jaxdev.numerics import tails
from jaxdev.views import View, Viewable

# The relative accuracy of refits: statistics closer than this are ties.
_TIE_TOLERANCE = 1e-7


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class TestResult(Viewable):
    """A test of one fit or of a batch. It is NaN where a fit failed."""

    __test__ = False

    #: The quantity that `name` names.
    statistic: Array
    #: Degrees of freedom; a pair for an F test.
    df: Array
    #: Finite where `pvalue` underflows to 0.
    log_pvalue: Array
    #: The distribution that gave the p-value, such as "chi2", "F" or "bootstrap".
    method: str = field(metadata={"static": True})
    #: What `statistic` is, such as "deviance" or "likelihood ratio".
    name: str = field(metadata={"static": True})
    #: The bootstrap draws that each p-value uses; 0 where there was no bootstrap.
    draws: Array = 0
    #: The draws that were omitted because a refit failed.
    failed: Array = 0

    @property
    def pvalue(self) -> Array:
        """The probability of a statistic at least this extreme, if the hypothesis holds."""
        xp, total = get_namespace(self), self.draws + 1
        pvalue = xp.exp(self.log_pvalue)
        # A bootstrap p-value is a multiple of 1 / total: exp(log(0.05)) must not exceed 0.05.
        return as_result(xp.where(total > 1, xp.round(pvalue * total) / total, pvalue))

    def _format_statistic(self) -> str:
        df = " and ".join(f"{part:.6g}" for part in jax.tree.leaves(self.df))
        return f"{self.statistic:.5g} on {df} df"

    def _create_view(self) -> View:
        title, properties = f"Test: {self.name}", {"Reference": self.method}
        if np.any(self.draws):
            properties["Draws"] = f"{np.sum(self.draws):,}, and {np.sum(self.failed):,} that failed"
        if not np.ndim(self.statistic):
            values = {"Statistic": self._format_statistic(), "P-value": f"{self.pvalue:.4g}"}
            return View(title, properties=values | properties)
        valid_count = np.count_nonzero(~np.isnan(self.log_pvalue))
        test_count = np.size(self.statistic)
        properties["Tests"] = f"{test_count:,}, of which {valid_count:,} have a p-value"
        properties["Below 0.05"] = f"{np.count_nonzero(self.pvalue < 0.05):,}"
        columns = {"statistic": self.statistic, "p-value": self.pvalue}
        title = f"{title}, batch {np.shape(self.statistic)}"
        return View.from_batch(title, columns, properties=properties)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.statistic):
            return f"<TestResult: {self.name}, {self.method}, batch {np.shape(self.statistic)}>"
        draws = f", {self.draws} draws" if self.draws else ""
        failed = f", {self.failed} more failed" if self.failed else ""
        pvalue = f"p = {self.pvalue:.4g} ({self.method}{draws}{failed})"
        return f"<TestResult: {self.name} {self._format_statistic()}, {pvalue}>"


def _mask_statistic(statistic: Array, is_valid: Array, *dfs: Array) -> list[Array]:
    xp = get_namespace(statistic, is_valid, dfs)
    statistic = xp.where(is_valid & (dfs[0] > 0), statistic, np.nan)
    return [as_result(xp.broadcast_to(part, statistic.shape)) for part in (statistic, *dfs)]


def make_chi2_result(name: str, statistic: Array, df: Array, is_valid: Array) -> TestResult:
    """Refer `statistic` to the chi-square distribution where it `is_valid`."""
    statistic, df = _mask_statistic(statistic, is_valid, df)
    return TestResult(statistic, df, as_result(tails.log_chi2_tail(statistic, df)), "chi2", name)


def make_f_result(name: str, statistic: Array, df: Sequence[Array], is_valid: Array) -> TestResult:
    """Refer `statistic` to the F distribution where it `is_valid`."""
    statistic, df1, df2 = _mask_statistic(statistic, is_valid, *df)
    log_pvalue = as_result(tails.log_f_tail(statistic, df1, df2))
    return TestResult(statistic, (df1, df2), log_pvalue, "F", name)


def adjust_small_sample(test: TestResult, residual_df: Array, statistic: Array) -> TestResult:
    """Refer `statistic / test.df` to F, in place of chi-square, where `residual_df` is finite."""
    if not is_traced(residual_df) and np.isinf(residual_df).all():
        return test
    is_valid, df = ~get_namespace(test).isnan(test.statistic), (test.df, residual_df)
    f_test = make_f_result(test.name, divide_safely(statistic, test.df), df, is_valid)
    is_mixed = is_traced(residual_df) or np.isinf(residual_df).any()
    method = "chi2 or small-sample F" if is_mixed else "small-sample F"
    return replace(test, log_pvalue=f_test.log_pvalue, method=method)


class MonteCarloTest(NamedTuple):
    """The fields of a `TestResult` that a bootstrap supplies."""

    log_pvalue: Array
    draws: Array
    failed: Array


def compute_monte_carlo_test(observed: Array, replicates: Array) -> MonteCarloTest:
    """(1 + the count of `replicates` >= `observed`) / (1 + draws), omitting those that are NaN."""
    xp = get_namespace(observed, replicates)
    is_valid = ~xp.isnan(observed)
    draws = (~xp.isnan(replicates)).sum(-1) * is_valid
    threshold = observed - _TIE_TOLERANCE * (1 + xp.minimum(abs(observed), 1e300))
    log_pvalue = xp.log((1 + (replicates >= threshold[..., None]).sum(-1)) / (1 + draws))
    failed = (replicates.shape[-1] - draws) * is_valid
    return MonteCarloTest(xp.where(draws > 0, log_pvalue, np.nan), draws, failed)


def report_monte_carlo_test(test: TestResult, counts: MonteCarloTest) -> TestResult:
    """`test` with the fields of `counts`, and a warning if over 1% of a member's refits failed."""
    if not is_traced(counts) and np.any(counts.failed > 0.01 * counts.draws):
        failed, total = np.sum(counts.failed), np.sum(counts.failed + counts.draws)
        emit_fit_warning(
            f"{failed:,} of {total:,} bootstrap refits failed and are left out; see `failed`."
        )
    return replace(test, **{name: as_result(value) for name, value in counts._asdict().items()})


def adjust_pvalues(p: Any, method: str = "bh") -> Array:
    """Benjamini and Hochberg's (`"bh"`), `"holm"` or `"bonferroni"` adjusted p-values.

    All entries of `p` form one family, whatever its shape. NaN stays NaN, and is not counted.

    >>> adjust_pvalues([0.01, 0.04, float("nan")], "holm")
    array([0.02, 0.04,  nan])
    """
    require_choice("method", method, ["bh", "holm", "bonferroni"])
    xp = get_namespace(p)
    p = xp.asarray(p, dtype=float)
    if xp is np and ((p < 0) | (p > 1)).any():
        raise ValueError(f"P-values lie between 0 and 1, but `p` holds {p[(p < 0) | (p > 1)][0]}.")
    count = (~xp.isnan(p)).sum()
    if method == "bonferroni":
        return xp.minimum(p * count, 1)
    # 2 exceeds any p-value, and NumPy sorts several times as fast without NaN.
    values = xp.where(xp.isnan(p), 2.0, p).ravel()
    order, ranks = xp.argsort(values), np.arange(1, p.size + 1)
    if method == "bh":
        scaled = xp.where(ranks > count, 1.0, values[order] * count / ranks)
        adjusted = (np.minimum.accumulate if xp is np else jax.lax.cummin)(scaled[::-1])[::-1]
    else:
        scaled = values[order] * (count - ranks + 1)
        adjusted = (np.maximum.accumulate if xp is np else jax.lax.cummax)(scaled)
    if xp is np:
        values[order] = adjusted
    else:
        values = values.at[order].set(adjusted)
    return xp.where(xp.isnan(p), np.nan, xp.minimum(values, 1).reshape(p.shape))

"""How candidate models are scored and ranked, and what a search returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, divide_safely, get_namespace
from jaxdev.engine.status import Status, has_finite_maximum
from jaxdev.errors import require_choice
from jaxdev.inference.fitted import InformationCriteria
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.model import Model
from jaxdev.numerics import tails

INFORMATION_CRITERIA = ("aic", "aicc", "bic")
#: Scores that differ by less than this are tied, as in R's `step`.
TIE_TOLERANCE = 1e-7
#: Replaces the infinite log-likelihood of an exact fit, so that penalties still order such fits.
EXACT_FIT_LOGLIK = 1e12
_RESPONSE_ROUNDING = 1e-13
_COMPLETE_SEPARATION_DEVIANCE = 1e-4


class RowSummary(NamedTuple):
    """Sums over a member's rows that are the same for all of its candidates."""

    nobs: Array
    invalid_count: Array
    missing_count: Array
    #: The deviance that rounding the response would cause.
    resolution: Array

    @property
    def is_valid(self) -> Array:
        """Whether the full model has observations, and no invalid row."""
        return (self.nobs > 0) & (self.invalid_count == 0)


def summarize_rows(obs: MaskedObservations, family: Family) -> RowSummary:
    """The `RowSummary` of one block of rows."""
    resolution = jnp.zeros(())
    if family.has_dispersion or family.dispersion_name:
        aux = family.decode_aux(jnp.zeros(family.coordinate_count))
        eta = family.link.compute_predictor(obs.y * (1 + _RESPONSE_ROUNDING))
        errors = jnp.nan_to_num(family.deviance(obs.y, eta, aux), posinf=0.0, neginf=0.0)
        resolution = obs.weigh(abs(errors)).sum()
    invalid, missing = (mask.sum(dtype=float) for mask in (obs.is_invalid, obs.is_missing))
    return RowSummary(obs.mask(obs.frequency).sum(), invalid, missing, resolution)


class CandidateFits(NamedTuple):
    """Statistics of candidate models. `loglik` and `deviance` are NaN where a fit failed."""

    loglik: Array
    deviance: Array
    rank: Array
    status: Array

    @classmethod
    def create(
        cls, loglik: Array, deviance: Array, rank: Array, status: Array, resolution: Array = 0.0
    ) -> Self:
        """Set failed fits to NaN, and give all fits within `resolution` one log-likelihood."""
        xp = get_namespace(loglik, deviance, rank, status, resolution)
        has_failed = (status == Status.NOT_CONVERGED.value) | (status == Status.INVALID_DATA.value)
        is_exact = ((deviance <= resolution) & (resolution > 0)) | (loglik > EXACT_FIT_LOGLIK)
        return cls(
            xp.where(has_failed, np.nan, xp.where(is_exact, EXACT_FIT_LOGLIK, loglik)),
            xp.where(has_failed, np.nan, xp.where(is_exact, 0.0, deviance)),
            xp.broadcast_to(rank, xp.shape(loglik)).astype(np.int32),
            xp.broadcast_to(status, xp.shape(loglik)).astype(np.int32),
        )

    @property
    def is_usable(self) -> Array:
        """Whether the fit has a finite maximum, or is separated in only some rows."""
        is_partial = abs(self.deviance) > _COMPLETE_SEPARATION_DEVIANCE
        is_separated = self.status == Status.SEPARATED.value
        return has_finite_maximum(self.status) | (is_separated & is_partial)


@dataclass(frozen=True)
class _CandidateCriteria(InformationCriteria):
    # The defaults shadow the abstract properties of `InformationCriteria`.
    loglik: Array = None
    n_params: Array = None
    nobs: Array = None


@dataclass(frozen=True)
class SelectionCriterion:
    """A criterion, with the properties of the full model that it depends on."""

    name: str
    aux_count: int
    has_dispersion: bool
    has_likelihood: bool
    coefficient_count: int
    #: With `"pvalue"`, an information criterion whose penalty sets the level instead of alpha.
    level_criterion: str = ""

    @classmethod
    def from_name(cls, name: str, model: Model, choices: Any = INFORMATION_CRITERIA) -> Self:
        """Raise a `ValueError` unless `name` is in `choices` and defined for `model`'s family."""
        require_choice("criterion", name, choices)
        family, size = model.family, len(model.names)
        if name in INFORMATION_CRITERIA and not family.has_likelihood:
            raise ValueError(
                f"The {family.name} family has no likelihood, and so no {name.upper()}. "
                "Use jd.stepwise with criterion='pvalue', or a family with a likelihood."
            )
        return cls(name, family.aux_count, family.has_dispersion, family.has_likelihood, size)

    @property
    def estimates_scale(self) -> bool:
        """Whether a dispersion or an auxiliary parameter is estimated."""
        return self.has_dispersion or self.aux_count > 0

    def can_interpolate(self, nobs: Array) -> Array:
        """Whether the full model has too few rows. Without a scale, it may be saturated."""
        return self.coefficient_count + self.estimates_scale > nobs

    def is_interpolating(self, rank: Array, nobs: Array) -> Array:
        """Whether a candidate of this `rank` fits any response, and so cannot be scored."""
        return self.can_interpolate(nobs) & (rank >= nobs)

    def compute_score(self, loglik: Array, rank: Array, nobs: Array, name: str = "") -> Array:
        """The information criterion `name`, by default this one."""
        criteria = _CandidateCriteria(loglik, 1.0 * rank + self.aux_count, nobs)
        return getattr(criteria, name or self.name)

    def compute_log_level(self, rank: Array, other_rank: Array, nobs: Array) -> Array:
        """The log of the level at which a likelihood-ratio test agrees with `level_criterion`."""
        zero = get_namespace(rank, other_rank, nobs).zeros(nobs.shape)
        penalty = self.compute_score(zero, rank, nobs, self.level_criterion)
        other_penalty = self.compute_score(zero, other_rank, nobs, self.level_criterion)
        return tails.log_chi2_tail(abs(penalty - other_penalty), abs(rank - other_rank))

    def compute_log_pvalue(self, fits: CandidateFits, other: CandidateFits, nobs: Array) -> Array:
        """The test between nested candidates: F with a dispersion, else the likelihood ratio."""
        xp, df = get_namespace(fits, other, nobs), abs(fits.rank - other.rank)
        if not self.has_dispersion:
            return tails.log_chi2_tail(2 * abs(fits.loglik - other.loglik), df)
        df_resid = nobs - xp.maximum(fits.rank, other.rank)
        reduction = abs(fits.deviance - other.deviance)
        residual = xp.minimum(fits.deviance, other.deviance)
        ratio = divide_safely(reduction * df_resid, residual * df, np.inf)
        return tails.log_f_tail(xp.where(reduction > 0, ratio, reduction), df, df_resid)


def restore_infinite_scores(scores: Array) -> Array:
    """`scores` with -inf for those that were computed from `EXACT_FIT_LOGLIK`."""
    return get_namespace(scores).where(scores < -EXACT_FIT_LOGLIK, -np.inf, scores)


def quantize_scores(scores: Array, is_eligible: Array = True) -> Array:
    """The excess over the last axis' minimum, in whole `TIE_TOLERANCE`s; inf if not eligible."""
    xp = get_namespace(scores, is_eligible)
    is_eligible = is_eligible & (scores < np.inf)
    scores = xp.where(is_eligible, xp.maximum(scores, -1e200), 1e200)
    excess = scores - scores.min(-1, keepdims=True)
    return xp.where(is_eligible, xp.floor(excess / TIE_TOLERANCE), np.inf)


def take_along_last_axis(values: Array, index: Array) -> Array:
    """`values[..., index]`, with one `index` for each element of the leading axes."""
    return get_namespace(values, index).take_along_axis(values, index[..., None], -1)[..., 0]


class StepHistory(NamedTuple):
    """The models that a stepwise search visited, (..., steps). The first is the initial model."""

    #: The term that was added or dropped; -1 for the initial model and after the last step.
    term: Array
    rank: Array
    deviance: Array
    score: Array


class TopModels(NamedTuple):
    """The best models of each size, (..., sizes, per_size). An unused entry's score is inf."""

    score: Array
    fits: CandidateFits
    #: During a search, integer identifiers that break ties. After it, masks over the terms.
    models: Array


class SearchResult(NamedTuple):
    """Each member's selected model, and the record of its search."""

    selected: Array
    score: Array
    status: Array
    #: Whether some candidate failed or was completely separated.
    has_skipped: Array
    nobs: Array
    #: None if a best-subset search kept only the best model.
    record: StepHistory | TopModels | None

    def finalize(self) -> Self:
        """The result with infinite scores restored, and nothing selected for invalid members."""
        xp = get_namespace(self.selected, self.score, self.status)
        is_valid = self.status != Status.INVALID_DATA.value
        return self._replace(
            selected=self.selected & is_valid[..., None],
            score=xp.where(is_valid, restore_infinite_scores(self.score), np.nan),
            status=self.status.astype(np.int32),
            has_skipped=self.has_skipped & is_valid,
            nobs=xp.broadcast_to(self.nobs, self.status.shape),
        )


@jax.tree_util.register_static
@dataclass(frozen=True)
class SubsetSpec:
    """The static options of a best-subset search. A size counts the terms that are not kept."""

    criterion: SelectionCriterion
    has_intercept: bool
    size_count: int
    per_size: int = 1
    #: Whether only the best model of any size is needed, so that its score can prune all sizes.
    is_best_only: bool = True

    def compute_score(self, fits: CandidateFits, nobs: Array) -> Array:
        """The criterion, or inf for a candidate that must not be selected."""
        is_eligible = fits.is_usable & ~self.criterion.is_interpolating(fits.rank, nobs)
        scores = self.criterion.compute_score(fits.loglik, fits.rank, nobs)
        return get_namespace(fits, nobs).where(is_eligible, scores, np.inf)

    def compute_penalty_factors(self, count: int, nobs: Array) -> Array:
        """The penalties of 0 to `count - 1` slopes, as factors of the residual sum of squares."""
        xp, nobs = get_namespace(nobs), nobs[..., None]
        ranks = xp.broadcast_to(np.arange(count) + self.has_intercept, (*nobs.shape[:-1], count))
        zero = xp.zeros(ranks.shape)
        fits = CandidateFits.create(zero, zero, ranks, Status.CONVERGED.value)
        scores = self.compute_score(fits, nobs)
        return xp.exp((scores - scores[..., :1]) / nobs)

    def select_best_model(
        self, top: TopModels, masks: Array, has_skipped: Array, summary: RowSummary
    ) -> SearchResult:
        """The best of `top`, whose models have the term `masks`. A tie goes to the smaller size."""
        xp, size = get_namespace(top, masks), quantize_scores(top.score[..., 0]).argmin(-1)
        score = take_along_last_axis(top.score[..., 0], size)
        status = take_along_last_axis(top.fits.status[..., 0], size)
        status = xp.where(summary.is_valid & (score < np.inf), status, Status.INVALID_DATA.value)
        selected = xp.take_along_axis(masks[..., 0, :], size[..., None, None], -2)[..., 0, :]
        record = None
        if not self.is_best_only:
            record = TopModels(restore_infinite_scores(top.score), top.fits, masks)
        return SearchResult(selected, score, status, has_skipped, summary.nobs, record).finalize()

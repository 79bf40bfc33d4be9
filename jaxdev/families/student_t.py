"""Student's t family, and a multistart search for the highest local maximum of its likelihood.

Outliers can keep the least-squares start in the basin of a lower maximum. Fits to small subsets of
rows, some of which contain no outlier, and fits without the rows of high leverage are improved by a
few reweighting steps. The best candidate starts one of the Newton searches. The idea is that of
Salibian-Barrera and Yohai's (2006) fast S-estimator.

With few rows per column, the highest maximum often has df = 1 and a small scale that covers only
half of the rows. Its basin is narrow, so such problems use many subsets of exactly p rows, and
start each at a scale no larger than the median absolute residual.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, PyTree, select_tree
from jaxdev.engine.quasi_newton import choose_subsample_stride
from jaxdev.engine.strategy import SearchResult
from jaxdev.execution import Rows
from jaxdev.families import trimming
from jaxdev.families.robust import LocationScale, LocationScaleStrategy, compute_symmetric_tails
from jaxdev.likelihood import objective
from jaxdev.likelihood.constraints import Constraint, bounded, positive
from jaxdev.likelihood.family import AuxValues, Family, Tails, validate_fixed_parameter
from jaxdev.likelihood.links import BaseLink
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics import log_tails, samplers, streams, tails
from jaxdev.numerics.linalg import restrict_matrix, solve_symmetric
from jaxdev.numerics.special import LOG_2PI, log, log1p, log_poisson_peak, reciprocal
from jaxdev.solvers import newton

_SUBSET_COUNT, _REWEIGHTING_COUNT = 32, 5
# A problem within both limits is small. Its passes are cheap, so it uses the larger counts.
_SMALL_MAX_ROWS, _SMALL_MAX_ROWS_PER_COLUMN = 48, 6
_SMALL_SUBSET_COUNT, _SMALL_REWEIGHTING_COUNT = 384, 10
# That many of its subsets, the last ones, are screened at the moderate df.
_MODERATE_SUBSET_COUNT = 48
# The first and the last step of a bisection, in the logarithm of a quantile.
_MAX_BISECTION_STEP, _MIN_BISECTION_STEP = 8.0, 1 / 32
# A residual below this fraction of the scale counts as an exact fit.
_EXACT_RESIDUAL_FRACTION = 1e-4
# If the mean EM weight exceeds this, the next step still reduces the scale.
_MAX_STATIONARY_WEIGHT = 1.005
# Values of the coordinate log(df - 1). Candidates form two groups, screened at df = 1 and at a
# moderate df. The searches start from the initial point and from the best of each group.
_SCREENING_DF = (-20.0, 0.5)
_STARTING_DF = (3.0, -5.0, 0.5)
_USER_START_DF = 0.5
# A user's start adds two searches: over the auxiliary parameters only, then over all parameters.
_AUXILIARY_SEARCH_INDEX = len(_STARTING_DF)


class StudentT(LocationScale):
    """Student's t noise. `scale` is estimated, and so is `df`, at 1 or more, unless it is given."""

    name = "student_t"
    leaf_names = ("df",)
    is_multimodal = True
    df: Array

    def __init__(self, df: Array = None, link: str | BaseLink | None = None) -> None:
        super().__init__(link)
        self._set_fields(df=validate_fixed_parameter(df, "df"))

    @property
    def auxiliary_parameters(self) -> dict[str, Constraint]:
        free_df = {"df": bounded(20.0, 1.0, math.inf)} if self.df is None else {}
        return {"scale": positive(1.0)} | free_df

    def compute_loss(self, z: Array, aux: AuxValues) -> Array:
        return (aux["df"] + 1) / 2 * log1p(z * z * reciprocal(aux["df"]))

    def compute_log_normalizer(self, aux: AuxValues) -> Array:
        # lgamma((df + 1) / 2) - lgamma(df / 2) - log(df pi) / 2, with no cancellation at large df.
        half = jnp.asarray(aux["df"]) / 2
        peaks = log_poisson_peak(jnp.stack([half, half + 0.5]))
        return (
            peaks[0] - peaks[1] + (half - 0.5) * log1p(reciprocal(aux["df"])) - 0.5 * (1 + LOG_2PI)
        )

    def compute_irls_weight(self, z: Array, aux: AuxValues) -> Array:
        return (aux["df"] + 1) / (aux["df"] + z * z)

    def get_fit_strategy(self) -> Any:
        return StudentTStrategy

    def is_boundary_case(self, other: Family) -> bool:
        return other.name == "gaussian" and self.df is None

    def sample(
        self, key: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Array:
        precision = samplers.unit_gamma(streams.split(key, 0), aux["df"] / 2)
        z = samplers.normal(streams.split(key, 1)) / jnp.sqrt(precision)
        return self.link.mean(eta) + aux["scale"] / jnp.sqrt(weight) * z

    def cdf(self, y: Array, mean: Array, weight: Array, dispersion: Array, aux: AuxValues) -> Tails:
        z = (y - mean) / aux["scale"]
        return compute_symmetric_tails(z, tails.two_sided_tail(z, aux["df"]) / 2)

    def log_tails(
        self, y: Array, eta: Array, weight: Array, dispersion: Array, aux: AuxValues
    ) -> Tails:
        z = (y - self.link.mean(eta)) / aux["scale"]
        return log_tails.compute_t_log_tails(z, aux["df"], self.compute_log_normalizer(aux))


class _ReweightedSums(NamedTuple):
    """The normal equations of one EM step, and the sums that give its scale."""

    gram: Array
    score: Array
    residual_squares: Array
    weight_sum: Array


class _Subset(NamedTuple):
    """The rows whose uniform draw number `index` is below `threshold`. A threshold of 1 is all."""

    index: Array
    threshold: Array

    def contains(self, obs: MaskedObservations) -> Array:
        keys = streams.split(np.uint64(0), obs.row_index)
        return streams.uniform(keys, self.index) < self.threshold


_ALL_ROWS = _Subset(0, 1.0)


class _Screening(NamedTuple):
    """The best candidate of each group with its loss, and the index of the next candidate."""

    best_points: Array
    best_values: Array
    index: Array
    #: Whether some candidate has fitted half of the weight exactly.
    is_unbounded: Array


def _compute_residuals(obs: MaskedObservations, point: Array, family: StudentT) -> Array:
    return obs.y - family.link.mean(objective.split_point(obs, point)[0])


def _sum_reweighted(
    obs: MaskedObservations, point: Array, family: StudentT, subset: _Subset
) -> _ReweightedSums:
    """One reweighting pass. A proper `subset` gets nearly all of the weight."""
    eta, aux = objective.decode_point(obs, point, family)
    residual, derivative = obs.y - family.link.mean(eta), family.link.mean_derivative(eta)
    weights = family.compute_irls_weight(residual / aux["scale"], aux)
    # The other rows determine only what the subset cannot, such as a level that it lacks.
    subset_weights = jnp.where(subset.contains(obs), 1.0, 1e-7 * weights)
    weights = obs.weigh(jnp.where(subset.threshold < 1, subset_weights, weights))
    gram, (score,) = obs.design.compute_moments(
        obs.mask(weights * derivative**2), obs.mask(weights * derivative * residual)
    )
    return _ReweightedSums(gram, score, obs.mask(weights * residual**2).sum(), weights.sum())


def _solve_reweighted(point: Array, sums: _ReweightedSums, settings: newton.Settings) -> Array:
    size = len(sums.score)
    free = settings.free[:size]
    step, _ = solve_symmetric(restrict_matrix(sums.gram, free), jnp.where(free, sums.score, 0.0))
    log_scale = jnp.log(sums.residual_squares / sums.weight_sum) / 2
    updated = jnp.concatenate([point[:size] + step, log_scale[None], point[size + 1 :]])
    return jnp.where(settings.free, jnp.maximum(updated, settings.lower_limit - 1), point)


def _estimate_log_scale(rows: Rows, point: Array, family: StudentT, subset: _Subset) -> Array:
    """The mean of log|residual| outside `subset`, which estimates a Cauchy's log scale."""
    total, weight_sum = rows.sum(_sum_log_residuals, point, family, subset)
    return total / weight_sum


def _sum_log_residuals(
    obs: MaskedObservations, point: Array, family: StudentT, subset: _Subset
) -> tuple[Array, Array]:
    magnitude = abs(_compute_residuals(obs, point, family))
    is_counted = (magnitude > 0) & ~(subset.contains(obs) & (subset.threshold < 1))
    weights = obs.weigh(1.0 * is_counted)
    return jnp.where(is_counted, obs.weigh(log(magnitude)), 0.0).sum(), weights.sum()


def _sum_median_balance(
    obs: MaskedObservations, limit: Array, point: Array, family: StudentT
) -> Array:
    """A sum that is positive if at least half of the weight has |residual| <= `limit`."""
    is_within = abs(_compute_residuals(obs, point, family)) <= limit
    return obs.weigh(jnp.where(is_within, 1 + 1e-9, -1.0)).sum()


def _count_subset_rows(obs: MaskedObservations, threshold: Array, index: Array) -> Array:
    return obs.mask(1.0 * _Subset(index, threshold).contains(obs)).sum()


def _bisect_log_quantile(
    rows: Rows, summand: Callable[..., Array], target: Array, bracket: PyTree, *args: PyTree
) -> Array:
    """The log of the least limit for which `summand(obs, limit, *args)` sums to `target` or more.

    `bracket` holds an upper bound on it and the first step. A step of 0 returns the bound.
    """

    def halve_bracket(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        upper, step = bracket
        is_reached = rows.sum(summand, jnp.exp(upper - step), *args) >= target
        return upper - step * is_reached, step / 2

    return rows.while_loop(lambda at: at[1] >= _MIN_BISECTION_STEP, halve_bracket, bracket)[0]


def _set_auxiliary(
    point: Array, settings: newton.Settings, family: StudentT, log_scale: Array, df: Array
) -> Array:
    """`point` with these coordinates, where they are free, finite and not None."""
    size = len(point) - len(family.auxiliary_parameters)
    updated = point if log_scale is None else point.at[size].set(log_scale)
    updated = updated if df is None or family.df is not None else updated.at[-1].set(df)
    return jnp.where(settings.free & jnp.isfinite(updated), updated, point)


def _sum_candidate_statistics(obs: MaskedObservations, point: Array, family: StudentT) -> Array:
    """The loss, and sums that are positive if half is fitted exactly and if the scale shrinks."""
    _, aux = objective.decode_point(obs, point, family)
    exact_balance = _sum_median_balance(obs, _EXACT_RESIDUAL_FRACTION * aux["scale"], point, family)
    z = _compute_residuals(obs, point, family) / aux["scale"]
    weight_excess = obs.weigh(family.compute_irls_weight(z, aux) - _MAX_STATIONARY_WEIGHT).sum()
    return jnp.stack([objective.compute_loss(obs, point, family), exact_balance, weight_excess])


def _update_screening(
    screening: _Screening, point: Array, sums: Array, settings: newton.Settings
) -> _Screening:
    # A candidate whose scale tends to 0 has no maximum, and must not displace one that has. Once
    # one has collapsed, those whose scale still shrinks are rejected too, and the ranking restarts.
    value, exact_balance, weight_excess = sums
    is_unbounded = screening.is_unbounded | (exact_balance > 0)
    best_values = jnp.where(is_unbounded == screening.is_unbounded, screening.best_values, jnp.inf)
    is_rejected = (exact_balance > 0) | (is_unbounded & (weight_excess > 0))
    is_rejected |= (settings.free & ~(point > settings.lower_limit)).any()
    is_better = (value < best_values) & ~is_rejected & (np.arange(2) == _get_group(screening.index))
    best_points = jnp.where(is_better[:, None], point, screening.best_points)
    best_values = jnp.where(is_better, value, best_values)
    return _Screening(best_points, best_values, screening.index + 1, is_unbounded)


def _get_group(index: Array) -> Array:
    """1 if candidate `index` is screened at the moderate df, else 0."""
    last_index = _SMALL_SUBSET_COUNT + trimming.START_COUNT
    return 1 * ((index == 0) | (index > last_index - _MODERATE_SUBSET_COUNT))


def _is_trimmed(index: Array) -> Array:
    return (index > _SUBSET_COUNT) & (index <= _SUBSET_COUNT + trimming.START_COUNT)


def _initialize_candidate(
    index: Array, point: Array, trimmed_fits: Array, settings: newton.Settings, family: StudentT
) -> Array:
    """The subset's fit `point` or a trimmed fit, with the df of its group."""
    trimmed_index = jnp.clip(index - _SUBSET_COUNT - 1, 0, trimming.START_COUNT - 1)
    point = jnp.where(_is_trimmed(index), trimmed_fits[trimmed_index], point)
    df = jnp.array(_SCREENING_DF)[_get_group(index)]
    return _set_auxiliary(point, settings, family, None, df)


def _plan_subset(index: Array, fraction: Array, is_small: Array) -> tuple[Array, Array]:
    """The bracket of the log threshold of subset `index`. Only a small problem bisects it."""
    is_random = (index > 0) & ~_is_trimmed(index)
    upper = jnp.where(is_random & ~is_small, jnp.log(jnp.minimum(fraction, 0.6)), 0.0)
    return upper, jnp.where(is_random & is_small, _MAX_BISECTION_STEP, 0.0)


def _screen_candidates(
    rows: Rows, start: Array, settings: newton.Settings, family: StudentT, row_count: Array
) -> _Screening:
    """Reweight `start`, fits to random subsets and trimmed fits, and keep each group's best."""
    size = len(start) - len(family.auxiliary_parameters)
    start = rows.call(_set_auxiliary, start, settings, family, None, _SCREENING_DF[0])
    trimmed_fits = trimming.compute_trimmed_starts(rows, start, settings.free[:size], family)
    is_small = row_count <= min(_SMALL_MAX_ROWS, _SMALL_MAX_ROWS_PER_COLUMN * size)
    step_count = jnp.where(is_small, _SMALL_REWEIGHTING_COUNT, _REWEIGHTING_COUNT)
    last_index = jnp.where(is_small, _SMALL_SUBSET_COUNT, _SUBSET_COUNT) + trimming.START_COUNT
    free_count = settings.free[:size].sum()

    def reweight(carry: tuple[Array, int]) -> tuple[Array, int]:
        sums = rows.sum(_sum_reweighted, carry[0], family, _ALL_ROWS)
        return rows.call(_solve_reweighted, carry[0], sums, settings), carry[1] + 1

    def try_candidate(screening: _Screening) -> _Screening:
        index, point = screening.index, screening.best_points[screening.best_values.argmin()]
        bracket = rows.call(_plan_subset, index, (size + 1) / row_count, is_small)
        log_threshold = _bisect_log_quantile(rows, _count_subset_rows, free_count, bracket, index)
        subset = _Subset(index, jnp.exp(log_threshold))
        sums = rows.sum(_sum_reweighted, point, family, subset)
        point = rows.call(_solve_reweighted, point, sums, settings)
        point = rows.call(_initialize_candidate, index, point, trimmed_fits, settings, family)
        bracket = _estimate_log_scale(rows, point, family, subset), bracket[1]
        log_scale = _bisect_log_quantile(rows, _sum_median_balance, 0.0, bracket, point, family)
        point = rows.call(_set_auxiliary, point, settings, family, log_scale, None)
        point, _ = rows.while_loop(lambda carry: carry[1] < step_count, reweight, (point, 0))
        sums = rows.sum(_sum_candidate_statistics, point, family)
        return rows.call(_update_screening, screening, point, sums, settings)

    initial = _Screening(jnp.stack([start, start]), np.full(2, np.inf), 0, False)
    return rows.while_loop(lambda at: at.index <= last_index, try_candidate, initial)


def _initialize_search(
    index: Array,
    state: newton.State,
    screening: _Screening,
    previous_point: Array,
    start_log_scale: Array,
    settings: newton.Settings,
    family: StudentT,
) -> tuple[newton.State, newton.Settings]:
    """The state and settings of search `index`. The last search resumes at `previous_point`."""
    point = jnp.stack([state.trial, *screening.best_points, state.trial])
    log_scale = jnp.where(index == _AUXILIARY_SEARCH_INDEX, start_log_scale, jnp.nan)
    df = jnp.array([*_STARTING_DF, _USER_START_DF])[index]
    point = _set_auxiliary(point[index], settings, family, log_scale, df)
    point = jnp.where(index > _AUXILIARY_SEARCH_INDEX, previous_point, point)
    is_coefficient = np.arange(len(point)) < len(point) - len(family.auxiliary_parameters)
    is_fixed = (index == _AUXILIARY_SEARCH_INDEX) & is_coefficient
    fallback = jnp.where(is_fixed, point, state.point)
    initial = newton.initialize_state(point, fallback, jnp.inf, newton.is_running(state))
    return initial, settings._replace(free=settings.free & ~is_fixed)


def _count_user_starts(obs: MaskedObservations) -> Array:
    return jnp.array(float(obs.start_predictor is not None))


def _allow_scale_divergence(settings: newton.Settings, family: StudentT) -> newton.Settings:
    """If half of the rows can be fitted exactly, log(scale) diverges as the gradient vanishes."""
    scale_index = -len(family.auxiliary_parameters)
    return settings._replace(predictor_scale=settings.predictor_scale.at[scale_index].set(1.0))


def _select_best_state(
    best: newton.State, state: newton.State, index: Array, settings: newton.Settings
) -> newton.State:
    """Rank by outcome (optimal, unbounded, failed), then by likelihood."""
    # Any point meets the convergence criterion once its scale is rounding error.
    is_collapsed = (settings.free & (state.point < settings.lower_limit)).any()
    is_collapsed &= state.outcome == newton.Outcome.OPTIMAL
    outcome = jnp.where(is_collapsed, newton.Outcome.UNBOUNDED.value, state.outcome)
    is_lower = state.value < best.value - 1e-7 * settings.scale
    is_better = jnp.where(outcome == best.outcome, is_lower, outcome < best.outcome)
    is_selected = (is_better & (index != _AUXILIARY_SEARCH_INDEX)) | (index == 0)
    return select_tree(is_selected, state._replace(outcome=outcome), best)


class StudentTStrategy(LocationScaleStrategy):
    """Searches from the initial point, and from the best candidate of each group.

    A user's start is also searched from with the scale and df that are optimal for it, so the
    result is no worse than that start.
    """

    def solve(self, state: newton.State, settings: newton.Settings) -> SearchResult:
        rows, family = self.rows, self.family
        settings = rows.call(_allow_scale_divergence, settings, family)
        stride = choose_subsample_stride(rows, len(state.point))
        subsample, row_count = rows.subsample(stride), self.summary.row_count / stride
        screening = _screen_candidates(subsample, state.trial, settings, family, row_count)
        log_scale = _estimate_log_scale(rows, state.trial, family, _ALL_ROWS)
        search_count = _AUXILIARY_SEARCH_INDEX + 2 * (rows.sum(_count_user_starts) > 0)

        def run_search(carry: tuple[newton.State, Array, int]) -> tuple[newton.State, Array, int]:
            best, previous_point, index = carry
            inputs = index, state, screening, previous_point, log_scale, settings, family
            result = self.solve_local(*rows.call(_initialize_search, *inputs))
            best = rows.call(_select_best_state, best, result, index, settings)
            return best, result.point, index + 1

        initial = state, state.trial, 0
        best, _, _ = rows.while_loop(lambda carry: carry[2] < search_count, run_search, initial)
        return SearchResult(best)

"""The search for a model with censoring, or with predictors for its auxiliary parameters.

The fast path runs Newton's method from constant parameters. The fallback path also starts from the
user's family fitted by its own strategy, and from points at which a few rows have a small scale.
Those rows have a high leverage in the scale's design: a group of at most p rows, which p
coefficients fit exactly, has one of at least 1 / p. The likelihood is then unbounded, although
the first start may lead to a local maximum.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, select_tree
from jaxdev.design.basis import Basis
from jaxdev.engine import divergence, initialization
from jaxdev.engine.problem import FitContext, FitProblem
from jaxdev.engine.strategy import FitStrategy, SearchResult, get_strategy_type
from jaxdev.execution import TracedRows
from jaxdev.likelihood import objective
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.solvers import newton

_CANDIDATE_COUNT, _REWEIGHTING_COUNT = 6, 8
# A candidate multiplies its rows' information by the exponential of this.
_LOG_INFORMATION_GAIN = 14.0
# Below this derivative of the log information, a parameter does not act as a scale.
_MIN_INFORMATION_SLOPE = 0.25
# A start is kept this fraction of its range from a bound, where its predictor would be flat.
_BOUND_MARGIN = 0.02
_VALUE_TOLERANCE = 1e-6
# Relative to the candidate row's change, and to the largest residual of the rows that change.
_NEGLIGIBLE_CHANGE, _EXACT_FRACTION = 1e-5, 1e-7


def _list_added_blocks(context: FitContext) -> list[tuple[int, slice]]:
    """The index and the coefficients of each predictor that has its own design."""
    stops = np.cumsum([0, *(block.size for block in context.basis.blocks)])
    specs = enumerate(context.family.predictors)
    return [(k, slice(stops[k], stops[k + 1])) for k, spec in specs if spec.has_own_design]


def _get_density_weights(obs: MaskedObservations, point: Array, family: Family) -> Array:
    return jnp.where(jnp.isnan(divergence.compute_exact_residuals(obs, point, family)), 0.0, 1.0)


def _sum_gram(obs: MaskedObservations, point: Array, family: Family) -> Array:
    return obs.design.compute_gram(_get_density_weights(obs, point, family))


def _compute_relative_leverages(
    obs: MaskedObservations, point: Array, factor: Array, context: FitContext
) -> list[Array]:
    """Each row's leverage in each added design, as a multiple of just under 1 / p."""
    is_kept = context.basis.is_kept
    weights = _get_density_weights(obs, point, context.family)
    weights *= is_kept[: divergence.get_first_size(context.basis)].sum() * 1.001
    factor = jnp.where(is_kept[None], factor, 0.0)
    return [
        weights * jnp.square(factor[part, part].T @ obs.design.blocks[k].to_matrix().T).sum(0)
        for k, part in _list_added_blocks(context)
    ]


def _count_high_leverages(obs: MaskedObservations, *args: Any) -> Array:
    return jnp.where(jnp.stack(_compute_relative_leverages(obs, *args)) > 1, 1.0, 0.0).sum()


def _find_sparse_direction(design: Any, row: Array, weights: Array, free: Array) -> Array:
    """Coefficients whose predictor is 1 at `row`, and 0 in as many weighted rows as possible."""

    def reweight(step: Array, coef: Array) -> Array:
        penalties = weights / (jnp.square(design.matvec(coef)) + 0.1**step)
        coef = divergence.solve_regression(design.compute_gram(penalties), row, free)
        return coef / (coef @ row)

    return jax.lax.fori_loop(0, _REWEIGHTING_COUNT, reweight, jnp.zeros_like(row))


def _refit_mean(obs: MaskedObservations, point: Array, family: Family, free: Array) -> Array:
    """`point`, with the first predictor's weighted least-squares fit at its scales."""
    residuals, design = divergence.compute_exact_residuals(obs, point, family), obs.design.blocks[0]
    information = family.compute_information(*objective.decode_point(obs, point, family))
    weights = jnp.where(jnp.isnan(residuals), 0.0, obs.weigh(information))
    gram, (sums,) = design.compute_moments(weights, weights * jnp.nan_to_num(residuals))
    step = divergence.solve_regression(gram, sums, free[: design.size])
    return point.at[: design.size].add(step)


def _proves_unbounded(
    obs: MaskedObservations, point: Array, change: Array, context: FitContext
) -> Array:
    """Whether `change`, of a scale's predictor, shrinks only scales of rows that can be fitted."""
    residuals = divergence.compute_exact_residuals(obs, point, context.family)
    is_changed = obs.is_present & ~(abs(change) < _NEGLIGIBLE_CHANGE)
    design, targets = obs.design.blocks[0], jnp.where(is_changed, residuals, 0.0)
    gram, (sums,) = design.compute_moments(jnp.where(is_changed, 1.0, 0.0), targets)
    step = divergence.solve_regression(gram, sums, context.basis.is_kept[: design.size])
    is_exact = abs(targets - design.matvec(step)) <= _EXACT_FRACTION * abs(targets).max()
    return (~is_changed | (is_exact & (change > 0))).all()


def _make_collapsed_starts(
    obs: MaskedObservations, point: Array, leverages: Array, block: Any, context: FitContext
) -> tuple[Array, Array]:
    """Starts with a small scale in the rows of the highest `leverages`; NaN if none is high.

    The second array says for each whether the likelihood is unbounded in its direction.
    """
    (index, part), family, free = block, context.family, context.basis.is_kept
    design, weights = obs.design.blocks[index], _get_density_weights(obs, point, family)
    eta, aux = objective.decode_point(obs, point, family)
    tangent = jnp.zeros_like(eta).at[index].set(1.0)
    values, slopes = jax.jvp(lambda at: family.compute_information(at, aux), (eta,), (tangent,))

    def make_start(leverages: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        row = leverages.argmax()
        direction = _find_sparse_direction(design, design.to_matrix()[row], weights, free[part])
        change, slope = weights * design.matvec(direction), slopes[row] / values[row]
        step = _LOG_INFORMATION_GAIN / (slope * abs(change).max()) * direction
        start = _refit_mean(obs, point.at[part].add(step), family, free)
        is_useful = (leverages[row] > 1) & (abs(slope) > _MIN_INFORMATION_SLOPE)
        is_unbounded = is_useful & _proves_unbounded(obs, point, design.matvec(direction), context)
        results = jnp.where(is_useful, start, jnp.nan), is_unbounded
        return jnp.where(change > 0.99, 0.0, leverages), results

    return jax.lax.scan(make_start, leverages, length=_CANDIDATE_COUNT)[1]


def _select_first_predictor(obs: MaskedObservations) -> MaskedObservations:
    offset = obs.offset[0] if jnp.ndim(obs.offset) == 2 else obs.offset
    return obs._replace(design=obs.design.blocks[0], offset=offset, start_predictor=None)


def _fit_user_family(
    obs: MaskedObservations, start: newton.SearchStart, context: FitContext, config: Any
) -> tuple[Array, dict[str, Array]]:
    """The coefficients and the parameters of the user's family, without censoring or designs."""
    (state, settings), family = start, context.family.user_family
    size, count = divergence.get_first_size(context.basis), family.coordinate_count
    shift, matrix, is_kept, norms, row_count = context.basis[:5]
    basis = Basis(shift[:size], matrix[:size, :size], is_kept[:size], norms[:size], row_count)
    names = "column_sums", "column_abs_sums", "column_squares"
    summary = context.summary._replace(**{k: getattr(context.summary, k)[:size] for k in names})
    rows, config = TracedRows(_select_first_predictor(obs)), replace(config, blocks=())
    strategy = get_strategy_type(family)(rows, family, basis, summary, config)
    defaults = {"free": True, "predictor_scale": 0.0, "magnitude": 1.0, "max_step": 2.0}
    fields: dict[str, Array] = {
        k: jnp.append(getattr(settings, k)[:size], jnp.full(count, a)) for k, a in defaults.items()
    }
    problem = FitProblem(family, fields["free"], None, jnp.full(count, jnp.nan))
    points = (jnp.append(point[:size], jnp.zeros(count)) for point in (state.trial, state.point))
    first = initialization.Start(basis, *points, newton.is_running(state))  # type: ignore[call-arg]
    state, limits = initialization.initialize_search(rows, first, problem, strategy.context, True)
    point = strategy.solve(
        *strategy.prepare(state, settings._replace(**fields, **limits))
    ).state.point
    return point[:size], family.decode_aux(point[size:])


def _make_constant_start(
    obs: MaskedObservations, start: newton.SearchStart, context: FitContext, config: Any
) -> Array:
    """The point that is nearest to `_fit_user_family`."""
    (state, settings), (family, basis, _) = start, context
    coef, values = _fit_user_family(obs, start, context, config)
    for name, bounds in family.user_family.auxiliary_parameters.items():
        if math.isfinite(margin := _BOUND_MARGIN * (bounds.high - bounds.low)):
            values[name] = jnp.clip(values[name], bounds.low + margin, bounds.high - margin)
    point = state.trial.at[: len(coef)].set(coef)
    coordinates = initialization.to_auxiliary_coordinates(family, values)
    point = point.at[len(basis.is_kept) :].set(coordinates)
    if basis.blocks:
        ones = obs.mask(1.0)
        unit_coef = divergence.solve_regression(
            obs.design.compute_gram(ones), obs.design.rmatvec(ones), basis.is_kept
        )
        point = initialization.set_constant_predictors(point, unit_coef, values, context)
    return jnp.where(settings.free, point, state.trial)


def _make_starts(
    obs: MaskedObservations, start: newton.SearchStart, context: FitContext, config: Any
) -> tuple[Array, Array]:
    """The start of each search, as rows, and whether it proves the likelihood unbounded.

    A start with a NaN is skipped.
    """
    point, user_family = start[0].trial, context.family.user_family
    starts = [point[None]]
    has_search = user_family.get_fit_strategy() and user_family.auxiliary_parameters
    if has_search and len(user_family.predictors) == 1 and not user_family.has_general_limits:
        starts.append(_make_constant_start(obs, start, context, config)[None])
    flags = [jnp.zeros(len(starts), bool)]
    if divergence.is_continuous(context.family) and (blocks := _list_added_blocks(context)):
        # The user's family may have corrected a scale that started in other units.
        point = jnp.where(jnp.isfinite(starts[-1][0]).all(), starts[-1][0], point)
        factor = objective.invert_gram(_sum_gram(obs, point, context.family), context.basis)
        leverages = _compute_relative_leverages(obs, point, factor, context)
        for values, block in zip(leverages, blocks, strict=True):
            points, is_unbounded = _make_collapsed_starts(obs, point, values, block, context)
            starts.append(points)
            flags.append(is_unbounded)
    return jnp.concatenate(starts), jnp.concatenate(flags)


def _is_better(state: newton.State, best: newton.State) -> Array:
    """Whether `state` is higher, or as high and more definite. A failure that is higher counts."""
    is_tied = (state.value <= best.value + _VALUE_TOLERANCE) & (state.outcome < best.outcome)
    return (state.evaluations > 0) & (is_tied | (state.value < best.value - _VALUE_TOLERANCE))


class PredictedStrategy(FitStrategy[Any]):
    """Keeps the best of several searches, on the fallback path."""

    fallback_needs_all_rows = True

    def prepare(self, state: newton.State, settings: newton.Settings) -> newton.SearchStart:
        rows, family, context = self.rows, self.family, self.context
        if self.config.is_fallback or not (divergence.is_continuous(family) and self.basis.blocks):
            return state, settings
        gram = rows.sum(_sum_gram, state.trial, family)
        factor = rows.call(objective.invert_gram, gram, self.basis)
        count = rows.sum(_count_high_leverages, state.trial, factor, context)
        return rows.call(newton.fail_if, count > 0, state), settings

    def solve(self, state: newton.State, settings: newton.Settings) -> SearchResult:
        if not self.config.is_fallback:
            return super().solve(state, settings)
        rows, context = self.rows, self.context
        starts, is_unbounded = rows.sum(_make_starts, (state, settings), context, self.config)

        def run_search(carry: tuple[newton.State, Array]) -> tuple[newton.State, Array]:
            best, index = carry
            is_valid = newton.is_running(state) & jnp.isfinite(starts[index]).all()
            initial = newton.initialize_state(starts[index], starts[index], jnp.inf, is_valid)
            result = self.solve_local(select_tree(index == 0, state, initial), settings)
            result = divergence.detect_collapse(rows, result, settings, context)
            # A search may return to the local maximum before the small scale repays its cost.
            limit = result._replace(
                point=starts[index],
                value=jnp.full_like(result.value, -jnp.inf),
                outcome=jnp.full_like(result.outcome, newton.Outcome.UNBOUNDED.value),
            )
            is_limit = is_valid & is_unbounded[index] & (result.value > -jnp.inf)
            result = select_tree(is_limit, limit, result)
            return select_tree((index == 0) | _is_better(result, best), result, best), index + 1

        def is_active(carry: tuple[newton.State, Array]) -> Array:
            return (carry[1] < len(starts)) & (carry[0].value > -jnp.inf)

        return SearchResult(rows.while_loop(is_active, run_search, (state, 0))[0])

    def verify_outcome(self, state: newton.State, settings: newton.Settings) -> newton.State:
        return divergence.verify_curvature(self.rows, state, settings, self.context)

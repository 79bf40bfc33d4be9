"""The multistart search for the global maximum of a psychometric likelihood.

A guess or lapse rate can explain outlying responses, so a shallow curve, steeper curves at several
locations, and step functions can all be local maxima.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxdev.arrays import Array
from jaxdev.design.dense import DenseDesign
from jaxdev.engine.initialization import to_auxiliary_coordinates
from jaxdev.engine.strategy import FitStrategy, SearchResult
from jaxdev.execution import run_regrouping_loop
from jaxdev.families.psychometric.curve import PsychometricCurve
from jaxdev.families.psychometric.starts import (
    MAX_SCALAR_COEFFICIENTS,
    MIN_START_COUNT,
    STEEPEST_START_INDEX,
    StartGenerator,
)
from jaxdev.likelihood.observations import MaskedObservations
from jaxdev.numerics.autodiff import compute_row_derivatives
from jaxdev.solvers import newton
from jaxdev.solvers.newton import Outcome
from jaxdev.solvers.projected_newton import (
    BoxSettings,
    LocalMinimum,
    MultistartSearch,
    PartitionedEvaluation,
    PartitionedPoint,
    advance_search,
    select_better_minimum,
)

# The first `MIN_START_COUNT` searches suffice if their losses agree within this tolerance, and the
# best step function's loss is higher by this margin.
_AGREEMENT_TOLERANCE, _MIN_STEP_MARGIN = 0.1, 0.5
# Decrements below which a search may be pruned. Near a step function a maximum can be very shallow.
_PRUNING_DECREMENT, _STEEP_PRUNING_DECREMENT = 0.1, 1e-7
# With several conditions, each round derives its starts from the best curve of the earlier rounds.
_ROUND_COUNT = 3
_MAX_MEAN_TRIALS = 200.0
_SQUARED_SCORE_TOLERANCE = 1e-6


def _has_scalar_parts(size: int) -> bool:
    return 0 < size <= MAX_SCALAR_COEFFICIENTS


def _partition_point(vector: Array, size: int) -> PartitionedPoint:
    """A point, from `size` coefficients and then the rates along the first axis of `vector`."""
    return [*(vector[:size] if _has_scalar_parts(size) else [vector[:size]]), *vector[size:]]


def _make_design(columns: Array) -> DenseDesign:
    return DenseDesign(columns, "pn", False, columns.T)


class CurveObjective(NamedTuple):
    """One member's negative log-likelihood in the layout of `projected_newton`. It is a pytree."""

    #: The design, as (coefficients, rows).
    columns: Array
    weighted_columns: Array
    #: For scalar coefficients, the weights times the pairs of `DenseDesign.cache_products`.
    weighted_pairs: Array | None
    y: Array
    weights: Array
    offset: Array
    family: PsychometricCurve
    #: A pytree that maps the coefficients and the rates to a term of the objective.
    penalty: Any

    @classmethod
    def from_rows(cls, obs: MaskedObservations, family: PsychometricCurve, penalty: Any) -> Self:
        """The objective of a member that has no rows but `obs`."""
        columns, weights, pairs = obs.design.to_matrix().T, obs.weigh(1.0), None
        if _has_scalar_parts(len(columns)):
            pairs = weights[None] * _make_design(columns).cache_products().pairs
        weighted_columns = columns * weights[None]
        return cls(columns, weighted_columns, pairs, obs.y, weights, obs.offset, family, penalty)

    @property
    def _first_rate_index(self) -> int:
        return len(self.columns) if _has_scalar_parts(len(self.columns)) else 1

    def _get_row_arguments(self, point: PartitionedPoint) -> list[Array]:
        pairs = zip(point, _partition_point(self.columns, len(self.columns)), strict=False)
        eta = self.offset + sum(b @ x if b.ndim else b * x for b, x in pairs)
        return [eta, *point[self._first_rate_index :]]

    def _compute_row_loss(self, eta: Array, *rates: Array) -> Array:
        return -self.family.observed_log_prob(self.y, eta, self.family.merge_rates(rates))

    def _sum_rows(self, values: Array) -> Array:
        # XLA vectorises a matrix times a shared vector, and no other sum.
        return (self.weights * values) @ jnp.ones(len(values))

    def _sum_derivatives(self, derivatives: list[Array]) -> PartitionedPoint:
        """From row derivatives in the predictor and each rate, to derivatives in each part."""
        rate_sums = [self._sum_rows(values) for values in derivatives[1:]]
        coefficient_sums = self.weighted_columns @ derivatives[0]
        return _partition_point(coefficient_sums, len(self.columns)) + rate_sums

    def _compute_penalty(self, point: PartitionedPoint) -> Array:
        first = self._first_rate_index
        return self.penalty(jnp.hstack(point[:first]), self.family.merge_rates(point[first:]))

    def compute_value(self, point: PartitionedPoint) -> Array:
        """The negative log-likelihood, less constants, with any penalty."""
        value = self._sum_rows(self._compute_row_loss(*self._get_row_arguments(point)))
        return value if self.penalty is None else value + self._compute_penalty(point)

    def evaluate(self, point: PartitionedPoint) -> PartitionedEvaluation:
        """`compute_value`, with its derivatives."""
        arguments = self._get_row_arguments(point)
        losses, scores, curvatures = compute_row_derivatives(self._compute_row_loss, *arguments)
        if self.weighted_pairs is None:
            lines = [[_make_design(self.columns).compute_gram(self.weights * curvatures[0][0])]]
        else:
            # `compute_gram` would unpack this triangle, whose entries must stay scalars.
            triangle = jnp.split(self.weighted_pairs @ curvatures[0][0], [1])
            lines = [list(line) for line in triangle[: len(self.columns)]]
        lines += [self._sum_derivatives(line) for line in curvatures[1:]]
        hessian = {(i, j): line[i] for j, line in enumerate(lines) for i in range(j + 1)}
        evaluation = self._sum_rows(losses), self._sum_derivatives(scores), hessian
        if self.penalty is None:
            return evaluation
        blocks = jax.hessian(self._compute_penalty)(point)
        penalty_hessian = {(i, j): blocks[i][j] for i, j in hessian}
        term = *jax.value_and_grad(self._compute_penalty)(point), penalty_hessian
        return jax.tree.map(jnp.add, evaluation, term)


class _MultistartProblem(NamedTuple):
    objective: CurveObjective
    box: BoxSettings
    #: The starts, along the last axis of each part.
    starts: PartitionedPoint
    step_loss: Array


class _MultistartState(NamedTuple):
    search: MultistartSearch
    start_index: Array
    start_count: Array
    #: Whether any search has ended without failure.
    has_succeeded: Array


def _is_running(state: _MultistartState) -> Array:
    return state.start_index < state.start_count


def _select_next_start(starts: PartitionedPoint, index: Array) -> PartitionedPoint:
    """A gather would keep XLA from vectorising every operation that uses the result."""
    next_index = jnp.minimum(index + 1, starts[0].shape[-1] - 1).astype(jnp.int32)
    return [lax.select_n(next_index, *jnp.unstack(part, axis=-1)) for part in starts]


def _advance_multistart(state: _MultistartState, problem: _MultistartProblem) -> _MultistartState:
    previous, index, start_count, _ = state
    value, gradient, hessian = problem.objective.evaluate(previous.trial)
    # With a NaN, a member that has finished accepts no point.
    evaluation = jnp.where(_is_running(state), value, jnp.nan), gradient, hessian
    next_start = _select_next_start(problem.starts, index)
    may_be_steep = (index == 0) | (index == STEEPEST_START_INDEX)
    pruning_decrement = jnp.where(may_be_steep, _STEEP_PRUNING_DECREMENT, _PRUNING_DECREMENT)
    search, has_ended, has_succeeded = advance_search(
        previous, evaluation, problem.box, next_start, pruning_decrement
    )
    has_ended &= _is_running(state)
    is_consistent = abs(value - previous.best.value) < _AGREEMENT_TOLERANCE
    is_consistent &= problem.step_loss > value + _MIN_STEP_MARGIN
    needs_all_starts = has_ended & (index > 0) & ~is_consistent
    start_count = jnp.where(needs_all_starts, problem.starts[0].shape[-1], start_count)
    has_succeeded |= state.has_succeeded
    return _MultistartState(search, index + has_ended, start_count, has_succeeded)


def _verify_closed_form(
    objective: CurveObjective, vector: Array, loss: Array, is_limit: Array
) -> LocalMinimum:
    """The minimum with this closed-form `loss`, unless offsets or held coefficients exclude it."""
    point = _partition_point(vector, len(objective.columns))
    is_attained = abs(objective.compute_value(point) - loss) < 1e-7 + 1e-11 * loss
    outcome = jnp.where(is_limit, Outcome.UNBOUNDED.value, Outcome.OPTIMAL.value)
    return LocalMinimum(point, jnp.where(is_attained, loss, jnp.inf), outcome, 0)


def find_best_curve(
    obs: MaskedObservations,
    state: newton.State,
    settings: newton.Settings,
    family: PsychometricCurve,
    penalty: Any = None,
) -> tuple[newton.State, Array]:
    """The best result of several searches, and whether AIC prefers a constant to it."""
    # The thresholds suit ordinary trial counts, and a common factor does not move a maximum.
    mean_weight = obs.weigh(1.0).sum() / obs.mask(1.0).sum()
    factor = jnp.clip(mean_weight, 1.0, _MAX_MEAN_TRIALS) / mean_weight if penalty is None else 1.0
    obs = obs._replace(prior_weight=obs.prior_weight * factor)
    objective, size = CurveObjective.from_rows(obs, family, penalty), obs.design.size
    is_simple = size <= MAX_SCALAR_COEFFICIENTS and penalty is None and not family.is_pinned
    box = BoxSettings(
        _partition_point(settings.free, size),
        _partition_point(settings.predictor_scale[:size], size),
        [(rate.low, rate.high) for rate in family.auxiliary_parameters.values()],
        settings.tol * (1.0 if penalty is None else settings.scale),
        settings.max_iter,
    )

    def run_round(seed: Array, carry: tuple[LocalMinimum, Array, Array]) -> tuple[Array, ...]:
        best, has_succeeded, _ = carry
        generator = StartGenerator(obs, family, settings.free, jnp.hstack(best.point))
        starts, (step, step_loss) = generator.generate_starts(seed), generator.fit_step()
        constant = _verify_closed_form(objective, *generator.fit_constant())
        best = select_better_minimum(best, constant)
        best = select_better_minimum(best, _verify_closed_form(objective, step, step_loss, True))
        first = _partition_point(starts[0], size)
        search = MultistartSearch(first, jnp.inf, first, 0, best)
        start_count = MIN_START_COUNT if is_simple else len(starts)
        count = jnp.where(newton.is_running(state), start_count, 0)
        initial = _MultistartState(search, 0, count, has_succeeded)
        problem = _MultistartProblem(objective, box, _partition_point(starts.T, size), step_loss)
        final = run_regrouping_loop(_is_running, _advance_multistart, initial, problem)
        return final.search.best, final.has_succeeded, constant.value

    rates = family.decode_aux(state.trial[size:])
    pilot = jnp.hstack([state.trial[:size], *(rates[name] for name in family.auxiliary_parameters)])
    best = LocalMinimum(_partition_point(pilot, size), jnp.inf, Outcome.FAILED.value, 0)
    best, has_succeeded, constant_loss = (
        run_round(0, (best, False, jnp.inf))
        if size <= MAX_SCALAR_COEFFICIENTS
        else lax.fori_loop(0, _ROUND_COUNT, run_round, (best, False, jnp.inf))
    )
    point, slope_count = jnp.hstack(best.point), settings.free[:size].sum() - 1
    coordinates = to_auxiliary_coordinates(family, family.merge_rates(point[size:]))
    coordinates = jnp.where(settings.free[size:], coordinates, state.trial[size:])
    if is_simple:
        # A constant that is better than every search is a maximum only if its score is 0.
        proportion = obs.weigh(obs.y).sum() / obs.weigh(1.0).sum()
        score = obs.design.rmatvec(obs.weigh(obs.y - proportion)) * settings.free[:size]
        is_constant = (best.value == constant_loss) & (best.outcome == Outcome.OPTIMAL)
        has_succeeded &= ~(is_constant & (score @ score > _SQUARED_SCORE_TOLERANCE * factor))
    is_flat = constant_loss - best.value < slope_count * factor
    eta = obs.design.matvec(point[:size]) + obs.offset
    is_flat |= (obs.is_present & family.find_unsaturated_zeros(obs.design.X, eta)).any()
    state = state._replace(
        point=jnp.append(point[:size], coordinates),
        value=best.value / factor,
        iterations=jnp.asarray(best.iterations, jnp.int32),
        outcome=jnp.where(has_succeeded, best.outcome, Outcome.FAILED.value),
    )
    return state, is_flat & (slope_count > 0)


class PsychometricStrategy(FitStrategy[PsychometricCurve]):
    """Projected Newton searches from several starts, compared with the best step and constant."""

    needs_all_rows = regroups_members = True
    optimizer_error = (
        "A psychometric likelihood has several maxima, and a gradient method stops at any one. "
        "Leave `solver` at None, which finds the best."
    )
    solve_penalized = staticmethod(find_best_curve)

    def solve(self, state: newton.State, settings: newton.Settings) -> SearchResult:
        state, is_flat = self.rows.sum(find_best_curve, state, settings, self.family)
        return SearchResult(state, is_flat=is_flat)

    def verify_outcome(self, state: newton.State, settings: newton.Settings) -> newton.State:
        return state

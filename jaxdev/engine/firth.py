"""Firth's bias-reduced estimate: the root of the adjusted score of highest penalised likelihood.

Jeffreys' penalty rewards a fit in which a distant row keeps a working weight, so each such row can
make a local maximum. If any row's predictor has a large variance, the search is repeated from the
maximum under a weak penalty, where distant rows are saturated, and then from neighbours of the best
point so far: each saturates one row of high leverage, or returns one saturated row to its response.
If rows are few, or two searches ended at different maxima, random subsets give further starts.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, select_tree
from jaxdev.design.basis import Basis, change_basis, compute_orthonormal_basis
from jaxdev.engine import firth_objective, initialization
from jaxdev.engine.derivatives import linearize_fit
from jaxdev.engine.firth_objective import Curvature, DesignPair, ScoreSums, compute_weights
from jaxdev.engine.pipeline import prepare_rows
from jaxdev.engine.problem import Estimate, FitOptions, FitProblem, SolverResult
from jaxdev.engine.statistics import compute_fit_statistics
from jaxdev.execution import Members, Rows, map_members
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.objective import invert_gram, split_point
from jaxdev.likelihood.observations import DataSummary, MaskedObservations, summarize_rows
from jaxdev.numerics import streams
from jaxdev.numerics.autodiff import attach_implicit_rule
from jaxdev.numerics.linalg import restrict_matrix, solve_symmetric
from jaxdev.solvers import newton

# Convergence can be linear, so `max_iter` is multiplied by this.
_ITERATION_FACTOR = 5
_WEAK_PENALTY_WEIGHT = 1e-6
# The penalty's curvature in one predictor is at most 1/8 under the logit link. It cannot outweigh
# that of the other rows, 1 / variance, unless the predictor's variance is large.
_MIN_VARIANCE = 2.0
_HIGH_LEVERAGE = 0.15
# A neighbour is skipped if a quadratic model predicts a greater loss of penalised log-likelihood.
_MAX_PREDICTED_LOSS = 4.0
_MAX_NEIGHBORS = 10
_RANDOM_START_COUNT = 16
# With few rows per coefficient, a higher maximum need not be a neighbour of any other.
_SMALL_MAX_ROWS, _SMALL_MAX_ROWS_PER_COLUMN, _SMALL_START_COUNT = 48, 6, 32
_MAX_SEARCHES = 120
_TRIAL_MAX_ITER = 60
_TRIAL_TOL = 1e-8


class FirthOptions(NamedTuple):
    """The options that all members share, and the mask of members to fit."""

    options: FitOptions
    curvature: Curvature
    where: Array | None


def fit_firth_members(members: Members, shared: FirthOptions) -> Estimate:
    """The estimates of `members`, whose `batched_args` are a `FitProblem` and the full columns."""
    return map_members(_fit_member, members, shared._replace(where=None), where=shared.where)


def _linearize_members(
    members: Members, shared: FirthOptions, estimate: Estimate
) -> Callable[[Members], Estimate]:
    problem, columns = members.batched_args
    unpaired = replace(members, batched_args=problem)
    linearized = linearize_fit(unpaired, shared.options, estimate, columns)
    return lambda inputs: linearized(replace(inputs, batched_args=inputs.batched_args[0]))


# A single jitted call, like `fit_members_traced`: a study traces which results depend on it.
fit_firth_members_traced = jax.jit(attach_implicit_rule(fit_firth_members, _linearize_members))


def _fit_member(rows: Rows, args: tuple[FitProblem, Array], shared: FirthOptions) -> Estimate:
    (problem, columns), config = args, shared.options.config
    family = problem.family
    rows = rows.map(prepare_rows, problem, config)
    summary: DataSummary = rows.sum(summarize_rows)
    full_basis = compute_orthonormal_basis(rows, summary, columns, config.intercept)
    basis = compute_orthonormal_basis(rows, summary, problem.free, config.intercept)
    constant = rows.call(initialization.compute_constant_fit, summary, family)
    equations = rows.sum(_sum_start_equations, basis, constant, problem)
    inputs = equations, basis, summary, constant, shared.options
    (basis, _, _, is_valid, _), starts, settings = rows.call(_solve_starts, *inputs)
    designs = rows.map(_pair_designs, basis)
    multistart = _Multistart(designs, family, shared.curvature, basis, settings, summary)
    state = multistart.find_global_maximum(starts, full_basis, is_valid)
    result = SolverResult(state, basis, summary, settings.free, problem.coef, problem.free)
    return compute_fit_statistics(rows.map(change_basis, basis), result, family, True)


def _pair_designs(obs: MaskedObservations, basis: Basis) -> DesignPair:
    return DesignPair(obs, change_basis(obs, basis))


def _sum_start_equations(
    obs: MaskedObservations, basis: Basis, constant: initialization.ConstantFit, problem: FitProblem
) -> tuple[Array, Array]:
    """Normal equations for the user's start if any, the automatic start, and a predictor of 1."""
    obs, arguments = change_basis(obs, basis), (problem.family, constant, problem.aux_coordinates)
    gram, sums = initialization.sum_start_equations(obs._replace(start_predictor=None), *arguments)
    if obs.start_predictor is None:
        return gram, sums
    _, user_sums = initialization.sum_start_equations(obs, *arguments)
    return gram, jnp.concatenate([user_sums[:1], sums])


def _solve_starts(
    equations: tuple[Array, Array],
    basis: Basis,
    summary: DataSummary,
    constant: initialization.ConstantFit,
    options: FitOptions,
) -> tuple[initialization.Start, Array, newton.Settings]:
    """The first `Start`, the solution for every right-hand side, and the solver's settings."""
    (gram, sums), arguments = equations, (basis, summary, constant, jnp.empty(0), options.config)
    starts = [
        initialization.solve_start_equations((gram, sums[index:]), *arguments)
        for index in range(len(sums) - 1)
    ]
    predictor_size = 1 + abs(constant.eta) + jnp.sqrt(summary.offset_squares / summary.row_count)
    max_iter = _ITERATION_FACTOR * options.max_iter
    settings = newton.make_default_settings(basis.is_kept, tol=options.tol)._replace(
        magnitude=jnp.sqrt(summary.row_count) * predictor_size / starts[0].basis.column_norms,
        max_iter=max_iter,
        max_evaluations=3 * max_iter + 60,
    )
    return starts[0], jnp.stack([*(start.point for start in starts), starts[0].fallback]), settings


class _Iterate(NamedTuple):
    """A local search. All fields but `state` belong to the last accepted point."""

    state: newton.State
    #: The basis of the whole design in which X' W X is the identity.
    whitened: Basis
    #: The negative penalised log-likelihood.
    objective: Array
    #: The part of the gradient that is not the objective's, and its integral along the path.
    remainder: Array
    integral: Array


class _SearchState(NamedTuple):
    """The state of the loop over local searches."""

    best: _Iterate
    #: The next search: its start, the weight of its penalty, and whether it is the last.
    trial: _Iterate
    penalty_weight: Array
    is_final: Array
    search_count: Array
    #: The number of random starts to try.
    random_limit: Array
    #: The number of neighbours tried since `best` improved, and of all random starts.
    neighbor_count: Array
    random_count: Array
    #: For each kind of neighbour, the priority of the last one tried since `best` improved.
    priority_limits: Array
    is_active: Array


class _Multistart(NamedTuple):
    """A member's rows as `DesignPair`, and the arguments of every local search."""

    rows: Rows
    family: Family
    curvature: Curvature
    basis: Basis
    settings: newton.Settings
    summary: DataSummary

    def find_global_maximum(
        self, starts: Array, full_basis: Basis, is_valid: Array
    ) -> newton.State:
        """Search from `starts[0]`, and from others if there may be several maxima.

        The last two `starts` are the automatic one and a constant predictor.
        """
        rows, family, summary = self.rows, self.family, self.summary

        def run_next_search(search: _SearchState) -> _SearchState:
            settings = rows.call(_get_settings, search, self.settings, family, self.curvature)
            result = self._solve_local(search.trial, search.penalty_weight, settings)
            search = rows.call(_update_best, search, result, family)
            point, whitened = search.best.state.point, search.best.whitened
            gram = rows.sum(_compute_free_gram, point, family)
            inputs = point, whitened, rows.call(invert_gram, gram, self.basis), family
            priorities = rows.collect(_rank_neighbors, *inputs, search.priority_limits)
            steps = rows.sum(_compute_neighbor_steps, *inputs, priorities.argmax(0))
            subset = rows.sum(_compute_subset_equations, search.random_count, summary, family)
            random_start = rows.call(_solve_equations, *subset, self.basis)
            candidates = starts, priorities.max(0), steps, random_start
            return rows.call(_plan_next_search, search, result, *candidates)

        first = rows.call(_initialize_search, starts, full_basis, is_valid, summary.row_count)
        last: _SearchState = rows.while_loop(lambda at: at.is_active, run_next_search, first)
        return last.best.state

    def _solve_local(
        self, first: _Iterate, penalty_weight: Array, settings: newton.Settings
    ) -> _Iterate:
        rows, family = self.rows, self.family

        def take_step(iterate: _Iterate) -> _Iterate:
            state = iterate.state
            gram = rows.sum(firth_objective.sum_information, state.trial, iterate.whitened, family)
            whitened, penalty = rows.call(firth_objective.whiten_basis, gram, iterate.whitened)
            inputs = state, whitened, penalty_weight, family, self.curvature
            sums = rows.sum(firth_objective.evaluate_score, *inputs)
            arguments = whitened, penalty, penalty_weight, settings, family
            return rows.call(_advance_iterate, iterate, sums, *arguments)

        last: _Iterate = rows.while_loop(lambda at: newton.is_running(at.state), take_step, first)
        return last


def _initialize_iterate(
    point: Array, fallback: Array, whitened: Basis, is_valid: Array
) -> _Iterate:
    state, zero = newton.initialize_state(point, fallback, jnp.inf, is_valid), jnp.zeros(())
    return _Iterate(state, whitened, zero + jnp.inf, jnp.zeros_like(point), zero)


def _initialize_search(
    starts: Array, full_basis: Basis, is_valid: Array, row_count: Array
) -> _SearchState:
    first = _initialize_iterate(starts[0], starts[-1], full_basis, is_valid)
    count, limits = jnp.zeros((), jnp.int32), jnp.full(2, np.float64(np.inf))
    false, one = jnp.zeros((), bool), jnp.ones(())
    is_small = row_count <= min(_SMALL_MAX_ROWS, _SMALL_MAX_ROWS_PER_COLUMN * starts.shape[1])
    random_limit = _SMALL_START_COUNT * is_small
    return _SearchState(
        first, first, one, false, count, random_limit, count, count, limits, is_valid
    )


def _get_settings(
    search: _SearchState, settings: newton.Settings, family: Family, curvature: Curvature
) -> newton.Settings:
    tol = settings.tol
    if not (curvature.is_exact and family.has_canonical_link):
        # Convergence is linear, so the last step does not square the error.
        tol = jnp.maximum(tol**2, 1e-20)
    trial_max_iter = jnp.minimum(settings.max_iter, _TRIAL_MAX_ITER)
    return settings._replace(
        tol=jnp.where(search.is_final, tol, _TRIAL_TOL),
        max_iter=jnp.where(search.is_final, settings.max_iter, trial_max_iter),
    )


def _advance_iterate(
    iterate: _Iterate,
    sums: ScoreSums,
    whitened: Basis,
    penalty: Array,
    penalty_weight: Array,
    settings: newton.Settings,
    family: Family,
) -> _Iterate:
    """One Newton step. The line search integrates `sums.remainder` by the trapezoidal rule."""
    state, hessian = iterate.state, sums.hessian
    if sums.moments is not None:
        pairs = sums.moments[0].T @ sums.moments[-1]
        pair_terms = penalty_weight / 4 * (pairs + pairs.T)
        hessian += jnp.where(state.use_modified_hessian, 0.0, pair_terms)
    if firth_objective.has_known_bounds(family):
        penalty = jnp.where(jnp.isfinite(penalty), 0.0, penalty)
    value = sums.loss - penalty_weight * penalty
    increment = (iterate.remainder + sums.remainder) @ (state.trial - state.point) / 2
    integral = jnp.where(jnp.isfinite(state.value), iterate.integral + increment, 0.0)
    evaluation = newton.Evaluation(value + integral, sums.gradient, hessian, jnp.zeros(()))
    state = newton.advance_state(state, evaluation, settings)
    accepted = _Iterate(state, whitened, value, sums.remainder, integral)
    return select_tree(state.backtracks == 0, accepted, iterate._replace(state=state))


def _update_best(search: _SearchState, result: _Iterate, family: Family) -> _SearchState:
    best, margin = search.best, 1e-6 if family.has_canonical_link else 1e-3
    margin += 1e-12 * abs(result.objective)
    gain, outcome = best.objective - result.objective, result.state.outcome
    is_comparable = (search.penalty_weight == 1) & (search.search_count > 0)
    is_better = gain > margin
    if not family.has_canonical_link:
        # The objective only ranks roots, and may be lower at a point that is not one.
        is_better = jnp.where(
            outcome == best.state.outcome, is_better, outcome < best.state.outcome
        )
    is_better = (is_better & is_comparable) | (search.search_count == 0)
    is_distinct = is_comparable & (outcome == newton.Outcome.OPTIMAL.value) & (abs(gain) > margin)
    iterations = result.state.iterations + search.is_final * best.state.iterations
    result = result._replace(state=result.state._replace(iterations=iterations))
    return search._replace(
        best=select_tree(is_better | search.is_final, result, best),
        search_count=search.search_count + 1,
        random_limit=jnp.maximum(search.random_limit, _RANDOM_START_COUNT * is_distinct),
        neighbor_count=jnp.where(is_better, 0, search.neighbor_count),
        priority_limits=jnp.where(is_better, jnp.inf, search.priority_limits),
    )


def _compute_free_gram(block: DesignPair, point: Array, family: Family) -> Array:
    return block.working.design.compute_gram(compute_weights(block, point, family))


def _compute_neighbor_terms(
    block: DesignPair, point: Array, whitened: Basis, factor: Array, family: Family
) -> tuple[Array, Array]:
    """Each row's priorities, (n, 3), and the multiples of (X' W X)^-1 x that move it, (n, 2).

    The first kind of neighbour saturates the row, and the second returns it to its response. The
    last column of the priorities is the variance of the row's predictor, given the other rows.
    """
    obs = block.working
    eta, _ = split_point(obs, point)
    weight = compute_weights(block, point, family)
    variance = firth_objective.compute_predictor_variances(block.original, whitened)
    free_variance = jnp.square(obs.design.to_matrix() @ factor).sum(1)
    # A row of leverage 1 determines a coefficient alone, and causes no second maximum.
    complement, free_complement = 1 - weight * variance, 1 - weight * free_variance
    deleted_variance = jnp.where(complement > 1e-10, variance / complement, 0.0)
    is_candidate = obs.is_present & (deleted_variance > _MIN_VARIANCE) & (free_variance > 0)

    target = family.link.compute_predictor(family.initialize_mean(obs.y, obs.precision, 1.0))
    target_weight = obs.weigh(firth_objective.compute_information(family, target))
    gain = (jnp.log1p(target_weight * variance) - jnp.square(target - eta) / free_variance) / 2
    is_influential = weight * variance > _HIGH_LEVERAGE
    can_return = is_candidate & (weight < target_weight / 2) & (gain > -_MAX_PREDICTED_LOSS)
    direction = jnp.sign((obs.y - family.link.mean(eta)) * family.link.mean_derivative(eta))
    shift = 3 * direction * jnp.sqrt(free_variance / jnp.maximum(free_complement, 1e-10))
    priorities = [
        jnp.where(is_candidate & is_influential, weight * variance, -jnp.inf),
        jnp.where(can_return, gain, -jnp.inf),
        obs.mask(deleted_variance),
    ]
    multiples = jnp.stack([shift, target - eta], 1) / free_variance[:, None]
    return jnp.stack(priorities, 1), multiples


def _rank_neighbors(
    block: DesignPair, point: Array, whitened: Basis, factor: Array, family: Family, limits: Array
) -> Array:
    """The priorities, without those already tried. Equal rows are tried once."""
    priorities, _ = _compute_neighbor_terms(block, point, whitened, factor, family)
    is_untried = priorities < jnp.append(limits - 1e-9, jnp.inf)[None]
    return jnp.where(is_untried, priorities, -jnp.inf)


def _compute_neighbor_steps(
    block: DesignPair, point: Array, whitened: Basis, factor: Array, family: Family, indices: Array
) -> Array:
    """For each kind of neighbour, the step from `point` that moves the row with that index."""
    _, multiples = _compute_neighbor_terms(block, point, whitened, factor, family)
    is_selected = block.working.row_index[:, None] == indices[None, :2]
    selected = jnp.where(is_selected & jnp.isfinite(multiples), multiples, 0.0)
    return selected.T @ block.working.design.to_matrix() @ factor @ factor.T


def _compute_subset_equations(
    block: DesignPair, index: Array, summary: DataSummary, family: Family
) -> tuple[Array, Array]:
    """Normal equations for predictors near the responses of a random subset of about p rows."""
    obs = block.working
    keys = streams.split(np.uint64(0), obs.row_index)
    rank = streams.uniform(keys, 2 * index) * summary.row_count / obs.design.size
    weights = obs.mask(1 / (1 + rank**8) + 1e-10)
    average = 10 ** (-2 * streams.uniform(keys, 2 * index + 1))
    mean = family.initialize_mean(obs.y, obs.precision / average, average)
    target = family.link.compute_predictor(mean) - obs.offset
    gram, (sums,) = obs.design.compute_moments(weights, obs.mask(weights * target))
    return gram, sums


def _solve_equations(gram: Array, sums: Array, basis: Basis) -> Array:
    gram, sums = restrict_matrix(gram, basis.is_kept), jnp.where(basis.is_kept, sums, 0.0)
    return solve_symmetric(gram, sums)[0]


def _plan_next_search(
    search: _SearchState,
    result: _Iterate,
    starts: Array,
    priorities: Array,
    steps: Array,
    random_start: Array,
) -> _SearchState:
    """The order is `starts`, the weak penalty, the full penalty, neighbours, random starts.

    The final search refines the best point to the user's tolerance.
    """
    best, count, limits = search.best, search.search_count, search.priority_limits
    start_count, point = len(starts) - 1, best.state.point
    is_converged = best.state.outcome == newton.Outcome.OPTIMAL.value
    should_continue = (~is_converged | (priorities[2] > _MIN_VARIANCE)) & (count < _MAX_SEARCHES)
    follows_weak = search.penalty_weight != 1
    is_scheduled = follows_weak | (should_continue & (count <= start_count))
    should_continue &= ~is_scheduled
    has_neighbor = jnp.isfinite(priorities[:2])
    kind = jnp.where(has_neighbor.all(), count % 2, has_neighbor[1].astype(count.dtype))
    is_neighbor = should_continue & has_neighbor.any() & (search.neighbor_count < _MAX_NEIGHBORS)
    is_random = should_continue & ~is_neighbor & (search.random_count < search.random_limit)

    trials = [result.state.point, starts[-2], point + steps[kind], random_start]
    trial = jnp.select([follows_weak, is_scheduled, is_neighbor, is_random], trials, point)
    fallback = jnp.where(jnp.isfinite(best.objective), point, starts[-1])
    is_weak = is_scheduled & (count == start_count)
    return search._replace(
        trial=_initialize_iterate(trial, fallback, best.whitened, True),
        penalty_weight=jnp.where(is_weak, _WEAK_PENALTY_WEIGHT, jnp.ones(())),
        is_final=~(is_scheduled | is_neighbor | is_random),
        neighbor_count=search.neighbor_count + is_neighbor.astype(jnp.int32),
        random_count=search.random_count + is_random.astype(jnp.int32),
        priority_limits=jnp.where(is_neighbor, limits.at[kind].set(priorities[kind]), limits),
        is_active=~search.is_final,
    )

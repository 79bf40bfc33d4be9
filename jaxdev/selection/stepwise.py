"""`stepwise`: move from a set of terms to its best neighbor, until no neighbor is better.

The search accepts any batch axes, so it runs inside one member's kernel or over a whole batch.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, get_namespace, is_traced, run_while_loop, select_tree_by_mask
from jaxdev.engine.status import Status
from jaxdev.errors import require_choice, require_fraction
from jaxdev.execution import Members, Rows, absorb_vmap, map_members, run_with_fallback
from jaxdev.likelihood.family import Family
from jaxdev.memory import require_memory
from jaxdev.model import Model
from jaxdev.results.fit import Fit
from jaxdev.selection import criteria, least_squares, refit
from jaxdev.selection.criteria import CandidateFits, SearchResult, SelectionCriterion, StepHistory
from jaxdev.selection.least_squares import GramSolver, WeightedSums
from jaxdev.selection.refit import Refitter, SandwichSpec
from jaxdev.selection.result import Selection, check_selection
from jaxdev.selection.submodel import Scope, detach_model, get_full_model

# A `StepHistory` entry takes the memory of three floats, and the search holds a second copy.
_VALUES_PER_STEP = 6


@jax.tree_util.register_static
@dataclass(frozen=True)
class _StepwiseSpec:
    criterion: SelectionCriterion
    direction: str
    max_steps: int
    has_intercept: bool
    #: Whether the columns take less memory than their Gram matrix.
    is_wide: bool
    #: The robust covariance whose Wald tests replace the tests of the deviances, if any.
    sandwich: SandwichSpec | None
    #: Whether earlier fits bound later ones, which are then pruned. A local maximum is no bound.
    uses_bounds: bool = False


class _Options(NamedTuple):
    spec: _StepwiseSpec
    scope: Scope
    alpha: Array


class _State(NamedTuple):
    selected: Array
    current: CandidateFits
    score: Array
    is_active: Array
    step_count: Array
    has_skipped: Array
    history: StepHistory
    #: An upper bound on each neighbor's log-likelihood; None without `uses_bounds`.
    loglik_bounds: Array


class _Neighborhood(NamedTuple):
    fits: CandidateFits
    can_drop: Array
    can_add: Array
    #: Wald tests that replace the tests of the deviances, if any.
    log_p: Array | None


def stepwise(
    model: Model | Fit,
    *,
    criterion: str | None = None,
    direction: str = "both",
    keep: str | Iterable[str] = (),
    alpha: float = 0.05,
) -> Selection:
    """Add or drop one term at a time, for as long as that improves the criterion.

    `criterion` is `"aic"` (the default), `"aicc"`, `"bic"` or `"pvalue"`, with which terms enter
    below `alpha` and leave above it. `"both"` and `"backward"` start from the full model, and
    `"forward"` from the terms in `keep`, which never leave. Terms move whole, an interaction keeps
    its main effects, and every candidate uses the full model's rows.

    A robust fit is searched by its Wald tests: at `alpha` by default, and with an information
    criterion at the level that its penalty implies.

    >>> import numpy as np, jaxdev as jd
    >>> X = np.random.default_rng(0).normal(size=(50, 4))
    >>> jd.stepwise(jd.Model(X[:, :3], 2 * X[:, 1] + X[:, 3]), criterion="bic").terms
    ['x2']
    """
    model, sandwich = get_full_model(model), refit.find_sandwich_spec(model)
    criterion_spec = _parse_criterion(criterion, model, is_robust=sandwich is not None)
    require_choice("direction", direction, ["both", "forward", "backward"])
    require_fraction("alpha", alpha, 0.05)
    max_steps = 1 + len(model.terms) * (3 if direction == "both" else 1)
    _require_search_memory(model, max_steps)
    is_wide = model.data.X.shape[-1] > model.data.X.shape[-2]
    spec = _StepwiseSpec(criterion_spec, direction, max_steps, model.intercept, is_wide, sandwich)
    options = _Options(spec, Scope.from_model(model, keep), float(alpha))
    result = _search_model(detach_model(model), options)
    advice = "Keep fewer terms." if direction == "forward" else "Use direction='forward'."
    return check_selection(Selection(model, result, criterion_spec, sandwich=sandwich), advice)


def _parse_criterion(name: str | None, model: Model, *, is_robust: bool) -> SelectionCriterion:
    choices = (*criteria.INFORMATION_CRITERIA, "pvalue")
    if not is_robust:
        return SelectionCriterion.from_name("aic" if name is None else name, model, choices)
    criterion = SelectionCriterion.from_name("pvalue", model, choices)
    if name is None or name == "pvalue":
        return criterion
    require_choice("criterion", name, choices)
    return replace(criterion, level_criterion=name)


def _require_search_memory(model: Model, max_steps: int) -> None:
    member_count, term_count = math.prod(model.batch_shape), len(model.terms)
    max_width = max(len(term.columns) for term in model.layout.terms)
    # Every term is padded to the widest, and has a product of its columns with each other column.
    step_size = term_count * max_width * (3 * max_width + min(model.data.X.shape[-2:]))
    require_memory(
        8 * (member_count * _VALUES_PER_STEP * (max_steps + 1) + step_size),
        f"A stepwise search of {term_count:,} terms of up to {max_width:,} columns, in "
        f"{member_count:,} fits,",
        "Search fewer terms or fewer fits in one call, or use jd.lasso_path.",
    )


def _search_model(model: Model, options: _Options) -> SearchResult:
    """The fast path is least squares on a Gram matrix, and the fallback refits each candidate."""
    uses_bounds = options.spec.criterion.name != "pvalue" and model.family.finds_global_maximum
    refit_options = options._replace(spec=replace(options.spec, uses_bounds=uses_bounds))
    search = functools.partial(_run_search, refit_options)

    def run_fallback(mask: Array, result: SearchResult | None) -> SearchResult:
        refit_result = refit.search_by_refitting(search, model, options.scope, mask)
        return refit_result if result is None else select_tree_by_mask(mask, refit_result, result)

    if not model.family.is_least_squares or options.spec.sandwich is not None:
        return run_fallback(np.ones(model.batch_shape, bool), None)
    members = model.to_members(model.row_family)
    if is_traced(model):
        result = _search_least_squares_traced(members.pad_segments(), options)
    else:
        result = _search_least_squares(members, options)
    needs_fallback = result.has_skipped | (result.status == Status.NOT_CONVERGED.value)
    return run_with_fallback(result, lambda _: needs_fallback, run_fallback)


def _search_gram(gram: Array, matrix: Array, sums: WeightedSums, options: _Options) -> SearchResult:
    columns = None if matrix is None else matrix.T
    solver = GramSolver.create(gram, columns, sums, options.spec.has_intercept, options.scope)
    return _run_search(options, solver, jnp.ones((), bool))


def _search_member(rows: Rows, family: Family, options: _Options) -> SearchResult:
    rows, sums = least_squares.standardize_rows(rows, family, options.spec.has_intercept)
    if options.spec.is_wide:
        return rows.call(_search_gram, None, rows.collect(jnp.transpose), sums, options)
    return rows.call(_search_gram, rows.sum(least_squares.compute_block_gram), None, sums, options)


def _search_least_squares(members: Members, options: _Options) -> SearchResult:
    return map_members(_search_member, members, options)


_search_least_squares_traced = jax.jit(absorb_vmap(_search_least_squares))


def _find_first_minimum(scores: Array, is_eligible: Array) -> tuple[Array, Array]:
    """The index of the first of the tied minima, and whether any score is eligible."""
    excess = criteria.quantize_scores(scores, is_eligible)
    return excess.argmin(-1), (excess == 0).any(-1)


def _find_last_minimum(scores: Array, is_eligible: Array) -> tuple[Array, Array]:
    index, is_found = _find_first_minimum(scores[..., ::-1], is_eligible[..., ::-1])
    return scores.shape[-1] - 1 - index, is_found


def _choose_move(
    state: _State, neighborhood: _Neighborhood, nobs: Array, options: _Options
) -> tuple[Array, Array, Array]:
    """The term to add or drop, whether there is one, and every neighbor's score."""
    neighbors, can_drop, can_add, log_p = neighborhood
    criterion, xp = options.spec.criterion, get_namespace(neighbors)
    current = jax.tree.map(lambda leaf: leaf[..., None], state.current)
    rank_change, has_score = neighbors.rank - current.rank, state.current.is_usable
    # If the columns can interpolate, every addition lowers the score, so the rank is limited.
    max_rank = nobs / 2 if criterion.estimates_scale else nobs - 1
    is_within_limit = ~criterion.can_interpolate(nobs) | (neighbors.rank <= max_rank)
    can_add = can_add & neighbors.is_usable & (rank_change > 0) & is_within_limit
    if criterion.name == "pvalue":
        log_p = criterion.compute_log_pvalue(neighbors, current, nobs) if log_p is None else log_p
        log_alpha = xp.log(options.alpha)
        if criterion.level_criterion:
            log_alpha = criterion.compute_log_level(neighbors.rank, current.rank, nobs)
        scores, excess = xp.exp(log_p), log_p - log_alpha
        drop = _find_first_minimum(-excess, can_drop & neighbors.is_usable & (excess > 0))
        moves = [drop, _find_first_minimum(excess, can_add & (excess < 0))]
    else:
        scores = criterion.compute_score(neighbors.loglik, neighbors.rank, nobs)
        has_score = has_score & (state.score < np.inf)
        threshold = xp.where(has_score, state.score - criteria.TIE_TOLERANCE, np.inf)
        is_better = scores < threshold[..., None]
        # Drops come before additions, as in R's table.
        masks = [can_drop & neighbors.is_usable & is_better, can_add & is_better]
        both_scores = xp.concatenate([scores, scores], -1)
        index, is_found = _find_first_minimum(both_scores, xp.concatenate(masks, -1))
        moves = [(index % scores.shape[-1], is_found)]

    # A model without a score must drop a term, which is chosen by the limiting likelihoods.
    loss = neighbors.deviance
    if criterion.has_likelihood:
        loss = criterion.compute_score(neighbors.loglik, neighbors.rank, nobs, "aic")
    must_drop = can_drop & ~has_score[..., None]
    forced_drop = _find_last_minimum(xp.where(xp.isnan(loss), 1e100, loss), must_drop)
    # R first drops a term that adds no rank, beginning with the last.
    is_aliased = can_drop & (rank_change == 0) & ~xp.isnan(neighbors.deviance + current.deviance)
    moves = [_find_last_minimum(xp.zeros_like(scores), is_aliased), forced_drop, *moves]
    term, has_move = moves.pop()
    for index, is_found in reversed(moves):
        term, has_move = xp.where(is_found, index, term), has_move | is_found
    return term, has_move, scores


def _set_first_fit(state: _State, fits: CandidateFits, nobs: Array, spec: _StepwiseSpec) -> _State:
    """`state` with the last of `fits` as the current model of members that have taken no step."""
    xp, fit = get_namespace(state, fits), jax.tree.map(lambda leaf: leaf[..., -1], fits)
    is_invalid = ~xp.isnan(fit.deviance) & spec.criterion.is_interpolating(fit.rank, nobs)
    fit = fit._replace(status=xp.where(is_invalid, Status.INVALID_DATA.value, fit.status))
    initial = state._replace(current=fit, is_active=~is_invalid, has_skipped=~fit.is_usable)
    if spec.criterion.name != "pvalue":
        score = spec.criterion.compute_score(fit.loglik, fit.rank, nobs)
        initial = initial._replace(score=xp.asarray(score))
    is_first = state.is_active & (state.step_count == 0)
    state = select_tree_by_mask(is_first, initial, state)
    return _record_step(state, state.step_count - 1, is_first)


def _record_step(state: _State, term: Array, mask: Array) -> _State:
    """`state` with its current model in the history of the members in `mask`."""
    xp, fit, shape = get_namespace(state, term), state.current, state.history.term.shape
    steps = xp.broadcast_to(xp.arange(shape[-1]), shape)
    is_slot = (steps == state.step_count[..., None]) & mask[..., None]
    row = StepHistory(term.astype(np.int32), fit.rank, fit.deviance, state.score)
    history = jax.tree.map(lambda a, b: xp.where(is_slot, a[..., None], b), row, state.history)
    return state._replace(history=history)


def _find_pruned_terms(state: _State, nobs: Array, options: _Options) -> Array:
    """The terms whose addition or removal cannot lower the score, given `loglik_bounds`."""
    xp, rank = get_namespace(state), state.current.rank[..., None]
    widths = xp.broadcast_to(options.scope.widths, state.selected.shape)
    min_rank = xp.where(state.selected, rank - widths, rank + 1)
    min_scores = options.spec.criterion.compute_score(state.loglik_bounds, min_rank, nobs)
    return (min_scores > state.score[..., None]) & state.current.is_usable[..., None]


def _update_bounds(state: _State, fits: CandidateFits, is_fitted: Array, is_moved: Array) -> Array:
    """After a drop, each neighbor is nested in the previous one, and so fits no better."""
    xp = get_namespace(state, fits)
    fits = jax.tree.map(lambda a, b: xp.where(is_moved, a[..., None], b), state.current, fits)
    bounds = xp.where(fits.status == Status.CONVERGED.value, fits.loglik, np.inf)
    bounds = xp.where(is_fitted, bounds, state.loglik_bounds)
    return xp.where(is_moved | (is_moved & state.selected).any(-1, keepdims=True), bounds, np.inf)


def _take_step(state: _State, fitter: Refitter | GramSolver, options: _Options) -> _State:
    (spec, scope, _), xp, nobs = options, get_namespace(state), fitter.summary.nobs
    is_open, is_first = state.is_active[..., None], state.is_active & (state.step_count == 0)
    if spec.uses_bounds:
        is_open = is_open & ~_find_pruned_terms(state, nobs[..., None], options)
    can_drop = scope.find_droppable(state.selected) & is_open & (spec.direction != "forward")
    can_add = scope.find_addable(state.selected) & is_open & (spec.direction != "backward")
    # The initial model is fitted with its neighbors, so that the fits compile only once.
    is_needed = xp.concatenate([can_drop | can_add, is_first[..., None]], -1)
    fits = fitter.fit_neighbors(state.selected, is_needed)
    neighbors = jax.tree.map(lambda leaf: leaf[..., :-1], fits)
    state = _set_first_fit(state, fits, nobs, spec)
    can_drop, can_add = can_drop & state.is_active[..., None], can_add & state.is_active[..., None]
    can_move, log_p, is_skipped = can_drop | can_add, None, ~neighbors.is_usable
    if spec.sandwich is not None:
        assert isinstance(fitter, Refitter)
        log_p, df = refit.compute_term_tests(fitter, spec.sandwich, state.selected, can_move)
        # If a later term's aliased columns would replace dropped ones, the hypothesis differs.
        rank_change = abs(neighbors.rank - state.current.rank[..., None])
        log_p = xp.where(df == rank_change, log_p, np.nan)
        is_skipped = is_skipped | (xp.isnan(log_p) & (rank_change > 0))
    neighborhood = _Neighborhood(neighbors, can_drop, can_add, log_p)
    term, has_move, scores = _choose_move(state, neighborhood, nobs[..., None], options)

    is_moved = xp.broadcast_to(xp.arange(can_move.shape[-1]), can_move.shape) == term[..., None]
    neighbor = jax.tree.map(lambda a: criteria.take_along_last_axis(a, term), (neighbors, scores))
    current, score = select_tree_by_mask(has_move, neighbor, (state.current, state.score))
    step_count = state.step_count + has_move
    bounds = _update_bounds(state, neighbors, can_move, is_moved) if spec.uses_bounds else None
    next_state = state._replace(
        selected=state.selected ^ (is_moved & has_move[..., None]),
        current=current,
        score=score,
        is_active=has_move & (step_count < spec.max_steps),
        step_count=step_count,
        has_skipped=state.has_skipped | (can_move & is_skipped).any(-1),
        loglik_bounds=bounds,
    )
    next_state = _record_step(next_state, term, has_move)
    if spec.criterion.name != "pvalue" or spec.direction == "forward":
        return next_state
    max_pvalue = xp.where(can_drop & ~is_skipped, scores, -1.0).max(-1)
    max_pvalue = xp.where(max_pvalue < 0, np.nan, max_pvalue)
    return next_state._replace(score=xp.where(state.is_active, max_pvalue, score))


def _run_search(options: _Options, fitter: Refitter | GramSolver, mask: Array) -> SearchResult:
    """Search the members in `mask`."""
    (spec, scope, _), summary, shape = options, fitter.summary, np.shape(mask)
    xp, selected = get_namespace(summary, mask), scope.is_kept | (spec.direction != "forward")
    # So many columns are assumed to interpolate, since a fit that confirmed it would be slow.
    is_too_wide = (selected * scope.widths).sum() > 2 * summary.nobs
    nan, zero = xp.full(shape, np.nan), xp.zeros(shape, np.int32)
    empty = (xp.repeat(a[..., None], spec.max_steps + 1, -1) for a in (zero - 1, zero, nan, nan))
    state = _State(
        selected=xp.broadcast_to(selected, shape + selected.shape),
        current=CandidateFits(nan, nan, zero, zero + Status.INVALID_DATA.value),
        score=nan,
        is_active=mask & summary.is_valid & ~is_too_wide,
        step_count=zero,
        has_skipped=zero > 0,
        history=StepHistory(*empty),
        loglik_bounds=xp.full(shape + selected.shape, np.inf) if spec.uses_bounds else None,
    )
    with np.errstate(invalid="ignore"):
        take_step = functools.partial(_take_step, fitter=fitter, options=options)
        state = run_while_loop(lambda state: state.is_active.any(), take_step, state)
    is_exhausted, xp = state.step_count >= spec.max_steps, get_namespace(state)
    status = xp.where(is_exhausted, Status.NOT_CONVERGED.value, state.current.status)
    history = state.history._replace(score=criteria.restore_infinite_scores(state.history.score))
    fields = state.selected, state.score, status, state.has_skipped, summary.nobs, history
    return SearchResult(*fields).finalize()

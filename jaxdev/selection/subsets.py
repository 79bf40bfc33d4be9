"""`best_subset`, and the enumeration of subsets.

Least-squares subsets are enumerated by Gaussian elimination if the terms are few, and otherwise
searched by branch and bound. Those of any other family are enumerated and refitted.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, get_namespace, is_traced, select_tree_by_mask
from jaxdev.engine.status import Status
from jaxdev.errors import require_count
from jaxdev.execution import Members, Rows, absorb_vmap, map_members, run_with_fallback
from jaxdev.inference.members import map_member_chunks
from jaxdev.likelihood.family import Family
from jaxdev.memory import require_memory
from jaxdev.model import Model
from jaxdev.results.fit import Fit, RobustFit
from jaxdev.selection import criteria, least_squares
from jaxdev.selection.branch_and_bound import MAX_TERMS, search_subsets
from jaxdev.selection.criteria import CandidateFits, SearchResult, SubsetSpec, TopModels
from jaxdev.selection.least_squares import GramSolver, WeightedSums, eliminate_columns
from jaxdev.selection.refit import Refitter, run_scan, search_by_refitting
from jaxdev.selection.result import Selection, check_selection
from jaxdev.selection.submodel import Scope, detach_model, get_full_model

_MAX_SUBSETS = 2**20
_MAX_UNSCREENED_SUBSETS = 32
_MAX_SCREENED_CHUNK_SIZE = 1024
# Far above the error of a converged fit's score.
_SCREENING_MARGIN = 1e-3
# Within these limits, elimination is faster than branch and bound.
_MAX_ELIMINATION_TERMS = 11
_MAX_ELIMINATION_COLUMNS = 48
_FUSED_LEVEL_COUNT = 4


def best_subset(
    model: Model | Fit,
    *,
    criterion: str = "aic",
    max_size: int | None = None,
    keep: str | Iterable[str] = (),
    per_size: int = 1,
) -> Selection:
    """Find the set of terms with the least `criterion`: `"aic"`, `"aicc"` or `"bic"`.

    The search is exact. `max_size` counts terms, `keep` included, and the table holds the
    `per_size` best models of each size, which are computed on first use. A linear regression may
    have 40 terms beyond `keep`; any other model may have 2**20 subsets, as 20 terms do.

    >>> import numpy as np, jaxdev as jd
    >>> X = np.random.default_rng(0).normal(size=(50, 4))
    >>> jd.best_subset(jd.Model(X[:, :3], 2 * X[:, 1] + X[:, 3]), criterion="bic").terms
    ['x2']
    """
    if isinstance(model, RobustFit):
        raise ValueError(
            "jd.best_subset ranks models by their likelihood, and cannot use a robust covariance. "
            "Use jd.stepwise, which selects by the robust Wald test, or pass the original fit."
        )
    model = get_full_model(model)
    model.require_single_predictor("jd.best_subset")
    criterion_spec = criteria.SelectionCriterion.from_name(criterion, model)
    scope = Scope.from_model(model, keep)
    term_count, kept_count = len(scope.is_kept), int(scope.is_kept.sum())
    max_size = term_count if max_size is None else require_count("max_size", max_size, 0)
    if max_size < kept_count:
        raise ValueError(
            f"`max_size` is {max_size}, but it counts the {kept_count} terms that are kept, with "
            "the main effects of any interaction among them."
        )
    spec = SubsetSpec(criterion_spec, model.intercept, min(max_size, term_count) - kept_count + 1)
    table_spec = replace(spec, per_size=require_count("per_size", per_size), is_best_only=False)
    member_count = math.prod(model.batch_shape)
    # Each entry holds a mask over the terms and five floats, and is copied when it is merged.
    require_memory(
        2 * member_count * spec.size_count * table_spec.per_size * (term_count + 40),
        f"The {table_spec.per_size:,} best subsets of each of {spec.size_count:,} sizes, in "
        f"{member_count:,} fits,",
        "Give a smaller `per_size` or `max_size`, or search fewer fits in one call.",
    )
    result = _search_model(detach_model(model), scope, spec)
    search_table = _TableSearch(table_spec, tuple(itertools.compress(model.terms, scope.is_kept)))
    selection = Selection(model, result, criterion_spec, search_table)
    return check_selection(selection, "Keep fewer terms.")


@dataclass(frozen=True)
class _TableSearch:
    """The deferred search for `Selection.table`. Unlike a closure, it compares by value."""

    spec: SubsetSpec
    keep: tuple[str, ...]

    def __call__(self, model: Model) -> SearchResult:
        return _search_model(model, Scope.from_model(model, self.keep), self.spec)


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _EliminationSpec:
    """A `SubsetSpec` with a static `scope`, on which the shapes of the elimination depend."""

    spec: SubsetSpec
    scope: Scope

    @functools.cached_property
    def cache_key(self) -> tuple[object, ...]:
        return self.spec, *((part.shape, part.tobytes()) for part in self.scope)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _EliminationSpec) and self.cache_key == other.cache_key

    def __hash__(self) -> int:
        return hash(self.cache_key)


def _search_model(model: Model, scope: Scope, spec: SubsetSpec) -> SearchResult:
    free_count, row_count = int((~scope.is_kept).sum()), model.data.X.shape[-2]
    can_prune = free_count <= MAX_TERMS and not spec.criterion.can_interpolate(row_count)
    if model.family.is_least_squares and can_prune:
        uses_elimination = spec.is_best_only and free_count <= _MAX_ELIMINATION_TERMS
        uses_elimination &= len(scope.column_terms) <= _MAX_ELIMINATION_COLUMNS
        options = scope, spec, _EliminationSpec(spec, scope) if uses_elimination else None

        def search_members(batch: Model) -> SearchResult:
            members = batch.to_members(batch.row_family)
            if is_traced(members):
                return _search_least_squares_traced(members.pad_segments(), options)
            return _search_least_squares(members, options)

        return map_member_chunks(search_members, model, values_per_member=2 * len(model.names) ** 2)
    if (subsets := _list_subsets(scope, spec.size_count)) is None:
        raise ValueError(
            f"An exact search of {free_count} terms is too large. The limit is {MAX_TERMS} "
            "terms for a linear regression with more rows than columns, and otherwise "
            f"{_MAX_SUBSETS:,} subsets, which 20 terms have. Give a smaller `max_size`, "
            "fix some terms with `keep`, or use jd.stepwise or jd.lasso_path."
        )
    search = functools.partial(_enumerate_by_refitting, subsets, spec)
    return search_by_refitting(search, model, scope, np.ones(model.batch_shape, bool))


def _search_least_squares(
    members: Members, options: tuple[Scope, SubsetSpec, _EliminationSpec | None]
) -> SearchResult:
    scope, spec, elimination = options
    if elimination is None:
        factors = least_squares.factorize_members(members, spec.has_intercept)
        return search_subsets(factors, scope, spec, np.ones(members.shape, bool))

    def run_fallback(mask: Array, result: SearchResult) -> SearchResult:
        def search_again() -> SearchResult:
            factors = least_squares.factorize_by_qr(members, spec.has_intercept, mask)
            return select_tree_by_mask(mask, search_subsets(factors, scope, spec, mask), result)

        # In a trace, the host callback runs only if some member needs it.
        if is_traced(mask):
            return jax.lax.cond(mask.any(), search_again, lambda: result)
        return search_again()

    result = map_members(_enumerate_by_elimination, members, elimination)
    needs_fallback = result.status == Status.NOT_CONVERGED.value
    return run_with_fallback(result, lambda _: needs_fallback, run_fallback)


_search_least_squares_traced = jax.jit(absorb_vmap(_search_least_squares))


class _SubsetList(NamedTuple):
    """Subsets in order of size, and within a size in lexicographic order."""

    #: Each subset's terms that are not kept, padded with the number of terms.
    terms: Array
    sizes: Array

    def build_masks(self, indices: Array, is_kept: Array) -> Array:
        """The subsets at `indices`, as masks over the terms."""
        xp = get_namespace(indices)
        terms = xp.asarray(self.terms)[indices]
        masks = xp.broadcast_to(np.append(is_kept, False), (*terms.shape[:-1], len(is_kept) + 1))
        if xp is np:
            np.put_along_axis(masks := masks.copy(), terms, True, -1)
        else:
            masks = xp.put_along_axis(masks, terms, True, -1, inplace=False)
        return masks[..., :-1]


def _list_subsets(scope: Scope, size_count: int) -> _SubsetList | None:
    """All submodels of a size below `size_count`; None if there are more than `_MAX_SUBSETS`."""
    term_count, level = len(scope.is_kept), np.full((1, size_count - 1), -1, np.int32)
    levels, subset_count = [level], 1
    for size in range(size_count - 1):
        extended = []
        # Parents precede their children, so every submodel extends one without its last term.
        for term in np.flatnonzero(~scope.is_kept):
            can_extend = level.max(1) < term
            for parent in scope.parents[term]:
                if parent < term_count and not scope.is_kept[parent]:
                    can_extend &= (level == parent).any(1)
            subset_count += int(can_extend.sum())
            if subset_count > _MAX_SUBSETS:
                return None
            extended.append(level[can_extend])
            extended[-1][:, size] = term
        level = np.concatenate(extended)
        level = level[np.lexsort(level.T[::-1])]
        levels.append(level)
    sizes = np.repeat(np.arange(size_count), [len(level) for level in levels])
    return _SubsetList(np.concatenate(levels) % (term_count + 1), sizes)


def _build_screen(refitter: Refitter, spec: SubsetSpec, size: int) -> Callable[[Array], Array]:
    """A test of which masks may be optimal, given that no submodel fits better than its model.

    The models that lack one term give the bounds, and their order gives the incumbent's candidates.
    """
    scope, nobs = refitter.scope, refitter.summary.nobs[..., None]
    shape, count = refitter.model.batch_shape, len(scope.is_kept) + 1

    def fit_padded(masks: Array, is_active: Array) -> CandidateFits:
        # Chunks of one `size` share their compiled code.
        indices = np.arange(max(size, count))
        masks = np.broadcast_to(masks, (*shape, count, count - 1))[..., indices % count, :]
        is_active = is_active[..., indices % count] & (indices < count)
        fits = refitter.fit_candidates(masks, np.broadcast_to(is_active, masks.shape[:-1]), None)
        return jax.tree.map(lambda leaf: leaf[..., :count], fits)

    neighbors = fit_padded(~np.eye(count, count - 1, dtype=bool), np.append(~scope.is_kept, True))
    bounds = np.where(np.isnan(neighbors.loglik), np.inf, neighbors.loglik)
    aliased_count = scope.widths.sum() - np.where(bounds < np.inf, neighbors.rank, 0)[..., -1:]
    term_ranks = bounds[..., :-1].argsort(-1).argsort(-1)[..., None, :]
    nested = scope.add_parents((term_ranks < np.arange(count)[:, None]) | scope.is_kept)
    is_allowed = (nested & ~scope.is_kept).sum(-1) < spec.size_count
    incumbent = spec.compute_score(fit_padded(nested, is_allowed), nobs).min(-1, keepdims=True)

    def may_be_optimal(masks: Array) -> Array:
        loglik = np.where(masks, bounds[..., None, -1:], bounds[..., None, :-1]).min(-1)
        rank = np.maximum(masks @ scope.widths - aliased_count, 0)
        return spec.criterion.compute_score(loglik, rank, nobs) <= incumbent + _SCREENING_MARGIN

    return may_be_optimal


def _update_top_models(top: TopModels, new: TopModels, sizes: Array) -> TopModels:
    """The best of `top` and `new`, (..., candidates) of `sizes`. A tie goes to the lowest model."""
    xp, (size_count, per_size) = get_namespace(top, new, sizes), top.score.shape[-2:]
    shape = (*top.score.shape[:-1], new.score.shape[-1])
    new = jax.tree.map(lambda leaf: xp.broadcast_to(leaf[..., None, :], shape), new)
    has_size = xp.broadcast_to(sizes[None] == np.arange(size_count)[:, None], shape)
    new = new._replace(score=xp.where(has_size, new.score, np.inf))
    merged = jax.tree.map(lambda *parts: xp.concatenate(parts, -1), top, new)
    excess = criteria.quantize_scores(merged.score)
    if per_size > 1:
        best = xp.lexsort((merged.models, excess))[..., :per_size]
    else:
        best = xp.where(excess == 0, merged.models, np.iinfo(np.int64).max).argmin(-1)[..., None]
    return jax.tree.map(lambda leaf: xp.take_along_axis(leaf, best, -1), merged)


def _enumerate_by_refitting(
    subsets: _SubsetList, spec: SubsetSpec, refitter: Refitter, _: Array
) -> SearchResult:
    """Fit the `subsets` for every member, except those that a bound excludes."""
    model, scope, nobs = refitter.model, refitter.scope, refitter.summary.nobs[..., None]
    xp, shape, count = get_namespace(model), model.batch_shape, len(subsets.sizes)
    max_free_width = np.sort(scope.widths[~scope.is_kept])[::-1][: spec.size_count - 1].sum()
    width = refitter.choose_width(int(scope.widths[scope.is_kept].sum() + max_free_width))
    needed, chunks, screen = np.arange(count), refitter.split_into_chunks(count, width), None
    # Screening changes the number of fits, which must be static in a trace.
    can_screen = xp is np and model.family.finds_global_maximum and width is None
    if spec.is_best_only and can_screen and count > _MAX_UNSCREENED_SUBSETS:
        size = min(chunks.shape[1], _MAX_SCREENED_CHUNK_SIZE)
        screen = _build_screen(refitter, spec, size)
        screened = (screen(subsets.build_masks(chunk % count, scope.is_kept)) for chunk in chunks)
        is_needed = np.concatenate([mask.reshape(-1, mask.shape[-1]).any(0) for mask in screened])
        needed = np.flatnonzero(is_needed[:count] | (needed == 0))
        chunks = np.arange(-(-len(needed) // size) * size).reshape(-1, size)

    def fit_chunk(carry: tuple[TopModels, Array], chunk: Array) -> tuple[object, None]:
        top, has_skipped = carry
        is_active = xp.broadcast_to(chunk < len(needed), shape + chunk.shape)
        indices = xp.asarray(needed)[chunk % len(needed)]
        masks = subsets.build_masks(indices, scope.is_kept)
        is_active = is_active if screen is None else is_active & screen(masks)
        masks = xp.broadcast_to(masks, shape + masks.shape)
        fits = refitter.fit_candidates(masks, is_active, width)
        with np.errstate(invalid="ignore"):
            scores = spec.compute_score(fits, nobs)
        new = TopModels(scores, fits, xp.broadcast_to(indices, is_active.shape))
        has_failed = is_active & ~fits.is_usable & ~spec.criterion.is_interpolating(fits.rank, nobs)
        top = _update_top_models(top, new, xp.asarray(subsets.sizes)[indices])
        return (top, has_skipped | has_failed.any(-1)), None

    infinite = np.full((*shape, spec.size_count, spec.per_size), np.inf)
    no_fits = CandidateFits.create(infinite, infinite, 0, Status.NOT_CONVERGED.value)
    empty = TopModels(infinite, no_fits, np.zeros(infinite.shape, np.int64))
    carry = empty, np.zeros(shape, bool)
    top, has_skipped = run_scan(fit_chunk, carry, chunks, is_traced(model))[0]
    masks = subsets.build_masks(top.models, scope.is_kept)
    return spec.select_best_model(top, masks, has_skipped, refitter.summary)


def _compute_all_rss(gram: Array, scope: Scope) -> tuple[Array, Array]:
    """Every subset's relative residual sum of squares, and each term's bit in a subset's index.

    Each subset of the first k terms holds the Schur complement of its columns. The next term
    doubles the subsets and shrinks those matrices, so a subset costs about a dozen operations.
    """
    # Wide terms are eliminated first, while the subsets are few.
    size, terms = len(scope.column_terms), np.lexsort((-scope.widths, ~scope.is_kept))
    columns, free = scope.columns[terms].ravel(), terms[scope.is_kept.sum() :]
    order = np.array([*columns[columns < size], size])
    bits = np.zeros(len(terms), int)
    bits[free] = 1 << np.arange(len(free))
    ordered = gram if (order == np.arange(size + 1)).all() else gram[order[:, None], order]
    parts = [eliminate_columns(ordered[..., None], scope.widths[scope.is_kept].sum())]
    for remaining_count, width in zip(range(len(free), 0, -1), scope.widths[free], strict=True):
        without_term = [part[width:, width:] for part in parts]
        parts = without_term + [eliminate_columns(part, width) for part in parts]
        # The last levels are not concatenated, so that XLA fuses them and stores none.
        if remaining_count > _FUSED_LEVEL_COUNT:
            parts = [jnp.concatenate(parts, -1)]
    return jnp.concatenate(parts, -1)[0, 0], bits


def _select_from_gram(gram: Array, sums: WeightedSums, options: _EliminationSpec) -> SearchResult:
    spec, scope, nobs = options.spec, options.scope, sums.summary.nobs
    solver = GramSolver.create(gram, None, sums, spec.has_intercept, scope)
    rss, bits = _compute_all_rss(solver.gram, scope)
    subsets = _list_subsets(scope, spec.size_count)
    assert subsets is not None
    masks = subsets.build_masks(np.arange(len(subsets.sizes)), scope.is_kept)
    positions, column_counts = masks @ bits, masks @ scope.widths
    # A subset that is not a submodel gets the rank `len(gram)`, whose penalty is infinite.
    indices, ranks = np.zeros(len(rss)), np.full(len(rss), len(gram))
    indices[positions], ranks[positions] = np.arange(len(positions)), column_counts
    penalties = jnp.append(spec.compute_penalty_factors(len(gram), nobs), np.inf)
    # A product with a constant one-hot matrix is much faster than a gather.
    losses = rss * (jnp.minimum(penalties, 1e300) @ np.eye(len(gram) + 1)[:, ranks])
    is_tied = losses <= losses.min() * (1 + criteria.TIE_TOLERANCE / nobs)
    best = jnp.where(is_tied, indices, len(positions) - 1).min().astype(int)

    best_rss, rank = rss[jnp.asarray(positions)[best]], jnp.asarray(column_counts)[best]
    score = spec.compute_score(solver.scaling.build_fits(best_rss, rank), nobs)
    # No subset is worse conditioned than the full model.
    full_fit = solver.fit_terms(jnp.ones(len(scope.is_kept), bool))
    is_accurate = full_fit.is_usable & solver.scaling.is_varying.all() & (score < np.inf)
    status = jnp.where(is_accurate, Status.CONVERGED.value, Status.NOT_CONVERGED.value)
    status = jnp.where(sums.summary.is_valid, status, Status.INVALID_DATA.value)
    return SearchResult(jnp.asarray(masks)[best], score, status, False, nobs, None).finalize()


def _enumerate_by_elimination(rows: Rows, family: Family, static: _EliminationSpec) -> SearchResult:
    """The least-squares kernel. A member whose Gram matrix is inaccurate is `NOT_CONVERGED`."""
    rows, sums = least_squares.standardize_rows(rows, family, static.spec.has_intercept)
    return rows.call(_select_from_gram, rows.sum(least_squares.compute_block_gram), sums, static)

"""Least-squares subsets by branch and bound, with the nodes of many members in one frontier.

A node is a model in which some terms are still open, and represents all models that drop any of
those. Each level branches on one open term, and prunes the children whose lower bound exceeds the
incumbents. The frontier's size depends on the data, so the search runs in NumPy, from each member's
triangular factor. An `rss` is a residual sum of squares as a fraction of the null deviance.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxdev.arrays import Array, call_on_host, is_traced
from jaxdev.design.basis import ALIAS_TOLERANCE
from jaxdev.engine.status import Status
from jaxdev.execution.planning import map_partitions
from jaxdev.selection import least_squares
from jaxdev.selection.criteria import TIE_TOLERANCE, SearchResult, SubsetSpec, TopModels
from jaxdev.selection.least_squares import ColumnScaling, TriangularFactor
from jaxdev.selection.submodel import Scope, append_zero

MAX_TERMS = 40
# Without residual degrees of freedom the upper nodes all fit exactly, and prune nothing.
_MAX_INTERPOLATING_TERMS = 20
_MAX_NODES = 2**25
# A node that must be refitted counts as this many.
_NODES_PER_REFIT = 16
_MAX_FRONTIER_ELEMENTS = 2**17
# The memory of one member, in arrays of the size of its triangular factor.
_FACTOR_COPY_COUNT = 16
# Shrinks lower bounds, so that they hold despite rounding.
_BOUND_SLACK = 1 - 1e-6
# Replaces the `rss` of an exact fit, so that penalties still order such fits.
_EXACT_FIT_RSS = 1e-250


class _Nodes(NamedTuple):
    """Nodes, along the last axis, whose open terms have equal widths. Term sets are bit masks."""

    member: Array
    model: Array
    #: The terms that every descendant has, and those that any descendant may have.
    required: Array
    allowed: Array
    rank: Array
    #: The open terms, of which the first is branched on next.
    terms: Array
    #: The covariances of the open columns, bordered by their coefficients and minus the `rss`.
    #: A column that is nearly or exactly collinear with others has a row of zeros.
    matrix: Array
    #: For each open term, lower bounds on the `rss` that dropping it adds: marginal and additive.
    costs: Array

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        return cls(*(np.concatenate(leaves, -1) for leaves in zip(*parts, strict=True)))

    def take(self, index: Array) -> "_Nodes":
        return _Nodes(*(leaf.take(index, -1) for leaf in self))

    @property
    def rss(self) -> Array:
        return -self.matrix[-1, -1]

    def keep_first(self, width: int) -> Self:
        """The nodes in which the first term, of `width` columns, is no longer open."""
        matrix = self.matrix[width:, width:]
        return self._replace(terms=self.terms[1:], matrix=matrix, costs=self.costs[1:])

    def sort_terms(self, widths: Array, is_forced: Array, is_greedy: bool) -> Self:
        """Compute `costs`, and sort the terms of each width: collinear or forced, then costliest.

        With `is_greedy` the cheapest come first, and the costs ignore the correlations.

        With t values t and their correlations C, dropping some columns costs t' inverse(C) t over
        those. That is at least 2 u't - u'Cu for any u. Choose each u as its t over the sum of its
        correlations that are positive given the signs of t, and the cost is at least sum(u t).
        """
        size, count = self.matrix.shape[1:]
        starts = np.cumsum(widths) - widths
        variances, coef = np.einsum("iin->in", self.matrix)[:-1], self.matrix[-1, :-1]
        is_collinear = variances <= 0
        inverse_se = np.copysign(np.where(is_collinear, np.inf, variances) ** -0.5, coef)
        marginal = additive = np.square(coef * inverse_se)
        if not is_greedy:
            correlations = self.matrix[:-1, :-1] * inverse_se
            correlations *= inverse_se[:, None]
            np.maximum(correlations, 0, out=correlations)
            additive = marginal / np.maximum(correlations.sum(0), 1)
        if widths[0] > 1:
            additive = np.add.reduceat(additive, starts)
            marginal = np.maximum(np.maximum.reduceat(marginal, starts), additive)
            is_collinear = np.logical_or.reduceat(is_collinear, starts)

        keys = np.where(is_collinear | is_forced, -np.inf, marginal if is_greedy else -marginal)
        edges = [0, *(np.flatnonzero(np.diff(widths)) + 1), len(widths)]
        order = np.concatenate([a + keys[a:b].argsort(0) for a, b in itertools.pairwise(edges)])
        offsets = np.arange(size - 1) - starts.repeat(widths)
        columns = np.full((size, count), size - 1)
        columns[:-1] = starts[order].repeat(widths, 0) + offsets[:, None]
        flat_indices = (columns * (size * count))[:, None] + (columns * count + np.arange(count))
        order = order * count + np.arange(count)
        terms, matrix = self.terms.take(order), self.matrix.take(flat_indices)
        costs = _BOUND_SLACK * np.stack([marginal.take(order), additive.take(order)], 1)
        return self._replace(terms=terms, matrix=matrix, costs=costs)


def _compute_cost_bounds(costs: Array) -> tuple[Array, Array]:
    """Lower bounds on the cost of dropping 1, 2, ... open terms: without the first, and with it."""
    marginal, sums = np.zeros((2, *costs[:, 0].shape))
    # Any k terms include one that is no later than the k-th from the end.
    marginal[:0:-1] = np.minimum.accumulate(costs[1:, 0])
    np.cumsum(np.sort(costs[1:, 1], 0), 0, out=sums[1:])
    with_first = np.maximum(sums + costs[0, 1], np.maximum(marginal, costs[0, 0]))
    return np.maximum(sums[1:], marginal[1:]), with_first


def _fit_nodes(
    factor: Array, is_included: Array, alias_pivots: Array, open_columns: Array
) -> tuple[Array, Array]:
    """The `rank` and `matrix` of nodes, by modified Gram-Schmidt on [`factor`; identity]."""
    size, count = is_included.shape
    work = np.zeros((size + 1, 2, size + 1, count))
    work[:, 0], work[:, 1] = factor, np.eye(size + 1)[..., None]
    inverse_pivots = np.zeros((size, count))
    for k in range(size):
        upper = work[: k + 1, :, k:]
        products = np.einsum("in,ijn->jn", upper[:, 0, 0], upper[:, 0])
        adds_rank = is_included[k] & (products[0] > alias_pivots[k])
        np.divide(1, products[0], out=inverse_pivots[k], where=adds_rank)
        upper[:, :, 1:] -= upper[:, :, :1] * (products[1:] * inverse_pivots[k])

    transform = work[open_columns.T, 1, :, np.arange(count)[:, None]]
    inverse_factor = transform[..., :-1] * np.sqrt(inverse_pivots.T)[:, None]
    is_aliased = is_included & (inverse_pivots == 0)
    is_collinear = (is_aliased.T[:, None] & (abs(transform[..., :-1]) > ALIAS_TOLERANCE)).any(-1)
    variances = np.einsum("nij,nij->ni", inverse_factor, inverse_factor)
    is_collinear |= variances * least_squares.MIN_ACCURATE_PIVOT > 1
    inverse_factor[is_collinear] = 0
    matrix = np.empty((len(open_columns) + 1, len(open_columns) + 1, count))
    matrix[:-1, :-1] = np.moveaxis(inverse_factor @ inverse_factor.mT, 0, -1)
    matrix[-1, :-1] = matrix[:-1, -1] = np.where(is_collinear, 0, transform[..., -1]).T
    matrix[-1, -1] = -np.square(work[:, 0, -1]).sum(0)
    return np.count_nonzero(inverse_pivots, axis=0), matrix


def _rank_within_groups(sorted_groups: Array) -> Array:
    return np.arange(len(sorted_groups)) - np.searchsorted(sorted_groups, sorted_groups)


class _Incumbents:
    """The best models so far, in tables with one row, or cell, for each size of each member.

    Models are compared by `loss`: their `rss` times the penalty factor of their rank.
    """

    def __init__(self, spec: SubsetSpec, scaling: ColumnScaling, term_count: int) -> None:
        self.spec, self.size_count, nobs = spec, term_count + 1, scaling.sums.summary.nobs
        self.penalties = spec.compute_penalty_factors(scaling.factors.shape[1], nobs)
        self.tolerance = TIE_TOLERANCE / nobs
        self.resolution = np.fmin(scaling.sums.summary.resolution / scaling.null_deviance, 1.0)
        shape = len(nobs) * self.size_count, spec.per_size
        self.loss, self.rss = np.full(shape, np.inf), np.ones(shape)
        self.rank, self.model = np.zeros(shape, int), np.full(shape, -1)
        #: The greatest loss with which a model can still enter each cell.
        is_searched = np.arange(self.size_count) < spec.size_count
        self.max_loss = np.tile(np.where(is_searched, 1e300, 0.0), len(nobs))

    def _get_cells(self, nodes: _Nodes) -> Array:
        return nodes.member * self.size_count + np.bitwise_count(nodes.model)

    def _get_penalties(self, member: Array, rank: Array) -> Array:
        return self.penalties.take(member * self.penalties.shape[1] + rank)

    def compute_max_costs(self, nodes: _Nodes, widths: Array) -> Array:
        """The most that dropping 1, 2, ... open terms may cost. `widths` are theirs, in order."""
        cells = self._get_cells(nodes) - np.arange(1, len(widths) + 1)[:, None]
        ranks = np.maximum(nodes.rank - np.cumsum(widths)[:, None], 0)
        max_rss = self.max_loss.take(cells) / self._get_penalties(nodes.member, ranks)
        # An `rss` within the resolution counts as 0.
        resolved_rss = np.maximum(max_rss, self.resolution[nodes.member])
        return np.where(max_rss < _EXACT_FIT_RSS, -1.0, resolved_rss) - nodes.rss

    def compute_losses(self, nodes: _Nodes) -> Array:
        rss = np.where(nodes.rss > self.resolution[nodes.member], nodes.rss, _EXACT_FIT_RSS)
        return rss * self._get_penalties(nodes.member, nodes.rank)

    def update(self, nodes: _Nodes) -> None:
        """Insert the nodes' models. A tie goes to the model with the earliest terms."""
        cells, loss = self._get_cells(nodes), self.compute_losses(nodes)
        new = np.flatnonzero((loss <= self.max_loss[cells]) & (nodes.model == nodes.allowed))
        new = new[(self.model[cells[new]] != nodes.model[new, None]).all(1)]
        if not len(new):
            return
        tables, per_size = (self.loss, self.rss, self.rank, self.model), self.spec.per_size
        changed, cell = np.unique(cells[new], return_inverse=True)
        pairs = zip(tables, (loss, nodes.rss, nodes.rank, nodes.model), strict=True)
        merged = [np.concatenate([table[changed].ravel(), values[new]]) for table, values in pairs]
        best, tolerance = self.loss[changed, 0], self.tolerance[changed // self.size_count]
        np.minimum.at(best, cell, loss[new])
        cell = np.concatenate([np.arange(len(changed)).repeat(per_size), cell])
        quantized_loss = np.floor(np.log(merged[0] / best[cell]) / tolerance[cell])
        order = np.lexsort((-merged[3], quantized_loss, cell))
        order = order[_rank_within_groups(cell[order]) < per_size].reshape(-1, per_size)
        for table, values in zip(tables, merged, strict=True):
            table[changed] = values[order]
        worst = np.minimum(self.loss[changed, -1], 1e300)
        # Ties may still enter, except beyond an exact fit, with which every superset is tied.
        excludes_ties = (worst < 1e-200) & (self.loss[changed - 1, 0] < 1e-200)
        self.max_loss[changed] = worst * np.where(excludes_ties, 1 - tolerance, 1 + tolerance)
        if self.spec.is_best_only:
            max_loss = self.max_loss.reshape(-1, self.size_count)[:, : self.spec.size_count]
            max_loss[:] = max_loss.min(1, keepdims=True)


class _SearchTree:
    """The search of some members. The first term has the highest bit, and a kept term has none."""

    def __init__(self, factors: TriangularFactor, scope: Scope, spec: SubsetSpec) -> None:
        self.scope, self.spec, self.scaling = scope, spec, factors.scaling
        self.factor, is_free = np.moveaxis(factors.matrix, 0, -1), ~scope.is_kept
        self.bits = np.where(is_free, 1 << (is_free.sum() - np.cumsum(is_free)), 0)
        self.with_parents = self.bits + append_zero(self.bits)[scope.parents].sum(1)
        self.with_children = self.bits + append_zero(self.bits)[scope.children].sum(1)
        self.has_hierarchy = (self.with_parents != self.bits).any()
        # Wide terms are branched on first, while the nodes are few.
        self.terms = np.lexsort((-scope.widths, scope.is_kept))[: is_free.sum()]
        self.widths = scope.widths[self.terms]
        # A constant term without children cannot be in the best model, but would double the ties.
        is_constant = ~append_zero(self.scaling.is_varying)[:, scope.columns].any(-1)
        self.is_redundant = is_constant & (self.with_children == self.bits) & spec.is_best_only
        self.incumbents = _Incumbents(spec, self.scaling, len(self.terms))
        self.node_counts = np.zeros(len(factors.matrix))

    def _unpack_bits(self, models: Array) -> Array:
        return (models[..., None] & self.bits > 0) | self.scope.is_kept

    def _get_open_widths(self, nodes: _Nodes) -> Array:
        return self.widths[len(self.widths) - len(nodes.terms) :]

    def _refit(self, nodes: _Nodes) -> _Nodes:
        widths, member, scaling = self._get_open_widths(nodes), nodes.member, self.scaling
        columns = np.moveaxis(self.scope.columns[nodes.terms], 1, 2)
        columns = columns[np.arange(columns.shape[1]) < widths[:, None]]
        is_included = self._unpack_bits(nodes.model)[:, self.scope.column_terms]
        alias_pivots = np.where(scaling.is_varying, scaling.alias_pivots[:, :-1], np.inf)[member]

        def fit_chunk(chunk: slice) -> tuple[Array, Array]:
            factor, pivots = self.factor[..., member[chunk]], alias_pivots[chunk].T
            return _fit_nodes(factor, is_included[chunk].T, pivots, columns[:, chunk])

        # A fit needs memory for every column, however few are still open.
        rank, matrix = map_partitions(fit_chunk, len(member), 2 * len(self.factor) ** 2, axis=-1)
        return nodes._replace(rank=rank, matrix=matrix)

    def _sort_terms(self, nodes: _Nodes, is_greedy: bool) -> _Nodes:
        if not len(nodes.terms):
            return nodes
        is_forced = False
        if self.has_hierarchy:
            is_forced = self.bits[nodes.terms] & (nodes.required | ~nodes.allowed) > 0
        return nodes.sort_terms(self._get_open_widths(nodes), is_forced, is_greedy)

    def _drop_first(self, nodes: _Nodes, is_greedy: bool) -> _Nodes:
        term, width = nodes.terms[0], self._get_open_widths(nodes)[0]
        variances = np.einsum("iin->in", nodes.matrix[:width, :width])
        nodes = nodes.keep_first(width)._replace(
            model=nodes.model & ~self.bits[term],
            allowed=nodes.allowed & ~self.with_children[term],
            rank=nodes.rank - width,
            matrix=least_squares.eliminate_columns(nodes.matrix, width),
        )
        if len(collinear := np.flatnonzero((variances == 0).any(0))):
            refits = self._refit(nodes.take(collinear))
            nodes.rank[collinear], nodes.matrix[..., collinear] = refits.rank, refits.matrix
            np.add.at(self.node_counts, refits.member, _NODES_PER_REFIT)
        self.incumbents.update(nodes)
        return self._sort_terms(nodes, is_greedy)

    def _branch(self, nodes: _Nodes, *, is_greedy: bool) -> list[_Nodes]:
        """The children that are not pruned: those that keep the first term, and that drop it."""
        self.node_counts += np.bincount(nodes.member, minlength=len(self.node_counts))
        widths, term, costs = self._get_open_widths(nodes), nodes.terms[0], nodes.costs
        max_costs = self.incumbents.compute_max_costs(nodes, widths)
        if self.has_hierarchy:
            costs = np.where((self.bits[nodes.terms] & nodes.required > 0)[:, None], np.inf, costs)
        keep_bounds, drop_bounds = _compute_cost_bounds(costs)
        is_active = self.node_counts[nodes.member] <= _MAX_NODES
        may_keep = (keep_bounds <= max_costs[:-1]).any(0) & (nodes.allowed & self.bits[term] > 0)
        may_keep &= ~self.is_redundant[nodes.member, term] & is_active
        required = nodes.required | self.with_parents[term]
        kept = nodes.keep_first(widths[0])._replace(required=required)
        children = [kept.take(np.flatnonzero(may_keep))]
        if len(drops := np.flatnonzero((drop_bounds <= max_costs).any(0) & is_active)):
            children.append(self._drop_first(nodes.take(drops), is_greedy))
        return children

    def _eliminate_backward(self, nodes: _Nodes) -> None:
        """Initialize the incumbents by a greedy search that follows each cell's best nodes."""
        nodes = self._sort_terms(nodes, is_greedy=True)
        while nodes.terms.size:
            nodes = _Nodes.concatenate(self._branch(nodes, is_greedy=True))
            sizes = 0 if self.spec.is_best_only else np.bitwise_count(nodes.model)
            groups = nodes.member * (MAX_TERMS + 1) + sizes
            order = np.lexsort((self.incumbents.compute_losses(nodes), groups))
            nodes = nodes.take(order[_rank_within_groups(groups[order]) < self.spec.per_size])

    def run_search(self) -> None:
        """Fill the incumbents of the members that can be searched."""
        summary = self.scaling.sums.summary
        rank = self.scaling.is_varying.sum(-1) + self.spec.has_intercept
        is_too_large = self.spec.criterion.is_interpolating(rank, summary.nobs)
        is_too_large &= len(self.terms) > _MAX_INTERPOLATING_TERMS
        if not len(member := np.flatnonzero(summary.is_valid & ~is_too_large)):
            return
        all_bits, zero = np.full(len(member), self.bits.sum()), np.zeros_like(member)
        terms = self.terms[:, None] + zero
        root = self._refit(_Nodes(member, all_bits, zero, all_bits, zero, terms, zero, terms))
        self.incumbents.update(root)
        self._eliminate_backward(root)

        frontier = {0: self._sort_terms(root, is_greedy=False)} if len(self.terms) else {}
        capacity = _MAX_FRONTIER_ELEMENTS // (np.cumsum(self.widths[::-1])[::-1] + 5) ** 2 + 1
        while frontier:
            # Branching on the deepest full level first bounds the memory.
            full_levels = [k for k, nodes in frontier.items() if len(nodes.member) >= capacity[k]]
            level = max(full_levels, default=min(frontier))
            nodes = frontier.pop(level)
            if len(nodes.member) > 2 * capacity[level]:
                frontier[level] = _Nodes(*(leaf[..., capacity[level] :] for leaf in nodes))
                nodes = _Nodes(*(leaf[..., : capacity[level]] for leaf in nodes))
            children = [part for part in self._branch(nodes, is_greedy=False) if part.terms.size]
            if children:
                queued = [frontier[level + 1]] if level + 1 in frontier else []
                frontier[level + 1] = _Nodes.concatenate(queued + children)

    def build_result(self) -> SearchResult:
        """The incumbents as a result. A member that exceeded `_MAX_NODES` is `NOT_CONVERGED`."""
        spec, incumbents = self.spec, self.incumbents
        shape = len(self.node_counts), incumbents.size_count, spec.per_size
        tables = incumbents.loss, incumbents.rss, incumbents.rank, incumbents.model
        loss, rss, rank, models = (table.reshape(shape)[:, : spec.size_count] for table in tables)
        scaling = jax.tree.map(lambda leaf: leaf[:, None, None], self.scaling)
        fits = scaling.build_fits(rss, rank)
        scores = spec.compute_score(fits, scaling.sums.summary.nobs)
        top = TopModels(np.where(loss < np.inf, scores, np.inf), fits, models)
        masks, summary = self._unpack_bits(models), self.scaling.sums.summary
        result = spec.select_best_model(top, masks, False, summary)
        status = np.where(self.node_counts > _MAX_NODES, Status.NOT_CONVERGED.value, result.status)
        return result._replace(status=status.astype(np.int32))


def _search_on_host(
    spec: SubsetSpec, factors: TriangularFactor, scope: Scope, is_active: Array
) -> SearchResult:
    factors, scope, is_active = jax.tree.map(np.asarray, (factors, scope, is_active))
    # A `vmap` of the callback repeats the scope.
    scope = Scope(*(part[(0,) * (scope.is_kept.ndim - 1)] for part in scope))
    index = np.flatnonzero(is_active) if is_active.any() else np.zeros(1, int)

    def search_chunk(chunk: slice) -> SearchResult:
        def take_members(leaf: Array) -> Array:
            return leaf.reshape(is_active.size, *leaf.shape[is_active.ndim :])[index[chunk]]

        with np.errstate(all="ignore"):
            tree = _SearchTree(jax.tree.map(take_members, factors), scope, spec)
            tree.run_search()
            return tree.build_result()

    element_count = _FACTOR_COPY_COUNT * factors.matrix.shape[-1] ** 2
    results = map_partitions(search_chunk, len(index), element_count)
    result_indices = (is_active.cumsum() - 1).reshape(is_active.shape)
    return jax.tree.map(lambda leaf: np.asarray(leaf[result_indices]), results)


def search_subsets(
    factors: TriangularFactor, scope: Scope, spec: SubsetSpec, is_active: Array
) -> SearchResult:
    """Search the members in the mask `is_active`. The results of the others are arbitrary."""
    search, shape = functools.partial(_search_on_host, spec), is_active.shape
    if not is_traced(factors):
        return search(factors, scope, is_active)
    # One inactive member of zeros gives the shapes and dtypes of the results.
    zero_factor = jax.tree.map(lambda leaf: np.zeros(leaf.shape[len(shape) :], leaf.dtype), factors)
    zero_scope = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), scope)
    example = search(zero_factor, zero_scope, np.zeros((), bool))
    types = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(shape + leaf.shape, leaf.dtype), example)
    return call_on_host(search, types, factors, scope, is_active)

"""Candidates of any family, fitted as one batch, and their robust Wald tests."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import jax
import numpy as np

from jaxdev.arrays import Array, PyTree, get_namespace, is_traced
from jaxdev.engine.problem import invalidate_members
from jaxdev.engine.status import Status
from jaxdev.execution import Block, Rows, map_members
from jaxdev.inference.estimation import estimate_model
from jaxdev.inference.members import count_design_values, get_max_row_count, map_member_chunks
from jaxdev.inference.sandwich import compute_sandwich
from jaxdev.inference.wald import compute_wald_statistic
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import mask_observations
from jaxdev.model import Model
from jaxdev.model.model import append_model_axis
from jaxdev.numerics import tails
from jaxdev.results.fit import Fit, RobustFit
from jaxdev.selection.criteria import CandidateFits, RowSummary, SearchResult, summarize_rows
from jaxdev.selection.submodel import Scope, append_zero, insert_intercepts, mask_incomplete_rows

# The array elements of one chunk of candidates: their results, and any gathered columns.
_MAX_CHUNK_ELEMENTS = 2**23
# A caller's `vmap` multiplies the memory of a trace by an unknown factor.
_MAX_TRACED_CANDIDATES = 32
# Up to this many columns, a mask costs less than compiling for a narrower design.
_MAX_ALWAYS_MASKED_COLUMNS = 32


def _summarize_block(block: Block, family: Family) -> RowSummary:
    return summarize_rows(mask_observations(block, family, intercept=False), family)


def _summarize_member(rows: Rows, family: Family, _: None) -> RowSummary:
    return rows.sum(_summarize_block, family)


def run_scan(body: Callable[..., PyTree], carry: PyTree, items: Array, use_lax: bool) -> PyTree:
    """`lax.scan`, or the equivalent Python loop."""
    if use_lax:
        return jax.lax.scan(body, carry, items)
    results = []
    for item in items:
        carry, result = body(carry, item)
        results.append(result)
    return carry, jax.tree.map(lambda *parts: np.stack(parts), *results)


@dataclass(frozen=True)
class Refitter:
    """Fits sets of a model's terms, always on the full model's rows.

    `width` is the number of columns into which candidates are gathered, or None to mask them.
    """

    model: Model
    scope: Scope
    summary: RowSummary

    def choose_width(self, column_count: int) -> int | None:
        """The `width` for candidates of up to `column_count` columns."""
        width = max(1 << (column_count - 1).bit_length(), 8)
        full_width = len(self.scope.column_terms)
        is_faster = full_width > _MAX_ALWAYS_MASKED_COLUMNS and 2 * width <= full_width
        can_gather = self.model.segments is None and not self.model.layout.blocks
        return width if is_faster and can_gather else None

    def split_into_chunks(self, count: int, width: int | None) -> Array:
        """The indices of `count` candidates, one row per chunk. The last may exceed `count`."""
        row_count, full_width = self.model.data.X.shape[-2], len(self.scope.column_terms)
        cost = 3 * full_width**2 if width is None else width * (3 * width + row_count) + full_width
        size = _MAX_CHUNK_ELEMENTS // ((cost + 32) * math.prod(self.model.batch_shape))
        size = max(min(size, count, _MAX_TRACED_CANDIDATES if is_traced(self.model) else count), 1)
        chunk_count = -(-count // size)
        return np.arange(chunk_count * -(-count // chunk_count)).reshape(chunk_count, -1)

    def build_candidates(self, columns: Array, width: int | None) -> tuple[Model, Array, Array]:
        """A batch for the masks `columns`, each one's mask over its `X`, and each column's term."""
        xp, terms = get_namespace(self.model, columns), self.scope.column_terms
        if width is None:
            return append_model_axis(self.model), columns, xp.broadcast_to(terms, columns.shape)
        model = append_model_axis(mask_incomplete_rows(self.model, self.summary.missing_count))
        order = xp.argsort(~columns, axis=-1, stable=True)[..., :width]
        X = xp.take_along_axis(xp.asarray(model.data.X), order[..., None, :], -1)
        layout = replace(model.layout, names=model.layout.names[: width + model.intercept])
        model = model.replace(data=model.data._replace(X=X), layout=layout)
        return model, xp.take_along_axis(columns, order, -1), xp.take(terms, order)

    def fit_candidates(self, selected: Array, is_active: Array, width: int | None) -> CandidateFits:
        """The fits of the masks `selected`, (..., candidates, terms), with every batch axis."""
        xp = get_namespace(self.model, selected, is_active)
        is_active = is_active & self.summary.is_valid[..., None]
        columns = xp.take(selected, self.scope.column_terms, -1)
        if width is not None:
            is_active = is_active & (columns.sum(-1) <= width)
        invalid_status = xp.full(is_active.shape, Status.INVALID_DATA.value)
        if xp is np and not is_active.any():
            return CandidateFits.create(invalid_status * np.nan, np.nan, 0, invalid_status)
        model, columns, _ = self.build_candidates(columns, width)
        free_aux = xp.ones((*is_active.shape, model.family.coordinate_count), bool)
        free = xp.concatenate([insert_intercepts(model, columns), free_aux], -1)
        fit = Fit(model, estimate_model(model, free=free, where=is_active))
        status = xp.where(is_active, fit.status, invalid_status)
        if model.family.has_general_limits:
            has_collapsed_scale = fit.estimate.saturated_loglik == np.inf
            status = xp.where(has_collapsed_scale, Status.NOT_CONVERGED.value, status)
        elif model.family.auxiliary_parameters and not model.family.link.has_asymptote:
            # Only a scale parameter can diverge here, and then the likelihood has no finite limit.
            status = xp.where(status == Status.SEPARATED.value, Status.NOT_CONVERGED.value, status)
        with np.errstate(all="ignore"):
            rank, resolution = xp.where(is_active, fit.rank, 0), self.summary.resolution[..., None]
            return CandidateFits.create(fit.loglik, fit.deviance, rank, status, resolution)

    def fit_neighbors(self, selected: Array, is_active: Array) -> CandidateFits:
        """The fits of `selected` with each term added or dropped, and last of `selected` itself."""
        return self.map_neighbors(lambda _, *args: self.fit_candidates(*args), selected, is_active)

    def map_neighbors(
        self, evaluate: Callable[..., PyTree], selected: Array, is_active: Array
    ) -> PyTree:
        """`evaluate(terms, masks, is_active, width)` for each chunk of `fit_neighbors`' models."""
        xp, count = get_namespace(self.model, selected, is_active), is_active.shape[-1]
        # No search continues beyond one column for each row.
        column_count = self.model.data.X.shape[-2]
        if xp is np:
            widths = self.scope.widths
            column_count = int((selected @ widths)[is_active.any(-1)].max(initial=0) + widths.max())
        width = self.choose_width(column_count)

        def evaluate_chunk(_: None, terms: Array) -> tuple[None, PyTree]:
            shape = (*selected.shape[:-1], len(terms))
            changes = terms[:, None] == np.arange(count - 1)[None]
            masks = selected[..., None, :] ^ xp.broadcast_to(changes, (*shape, count - 1))
            is_used = xp.take(is_active, terms % count, -1) & xp.broadcast_to(terms < count, shape)
            return None, evaluate(terms, masks, is_used, width)

        chunks, flat_shape = self.split_into_chunks(count, width), (*selected.shape[:-1], -1)
        stack = run_scan(evaluate_chunk, None, chunks, xp is not np)[1]
        return jax.tree.map(lambda a: xp.moveaxis(a, 0, -2).reshape(flat_shape)[..., :count], stack)


def search_by_refitting(
    search: Callable[[Refitter, Array], SearchResult], model: Model, scope: Scope, is_active: Array
) -> SearchResult:
    """`search(refitter, is_active)`, on as many active members at a time as memory allows."""

    def search_members(members: Model, is_active: Array) -> SearchResult:
        inputs = members.to_members(members.row_family, allows_blocks=True)
        summary = map_members(_summarize_member, inputs)
        return search(Refitter(members, scope, summary), is_active)

    max_rank = min(len(model.names), get_max_row_count(model))
    element_count = count_design_values(model) + 3 * max_rank**2
    return map_member_chunks(
        search_members, model, is_active, values_per_member=element_count, where=is_active
    )


@dataclass(frozen=True, eq=False)
class SandwichSpec:
    """A robust fit's kind and clusters, for other fits of its rows or of some of its groups."""

    kind: str
    #: The cluster of each row of the model's table, or of its `X`; None without clusters.
    table_codes: Array | None
    #: The covariance's name, for printing.
    name: str

    def get_cluster_codes(self, model: Model) -> Array | None:
        """The cluster of each of `model`'s rows."""
        origin = model.layout.origin
        if self.table_codes is None or origin is None:
            return self.table_codes
        return self.table_codes[origin.rows]

    def apply_to(self, fit: Fit) -> RobustFit:
        """`fit` with this covariance."""
        cluster_codes = self.get_cluster_codes(fit.model)
        return cast(RobustFit, compute_sandwich(fit, self.kind, cluster_codes))


@jax.tree_util.register_pytree_node_class
class RobustModel(Model):
    """The selection part of a robust fit's rows, on which `stepwise` uses its covariance."""

    sandwich: SandwichSpec

    @classmethod
    def from_model(cls, model: Model, sandwich: SandwichSpec) -> Self:
        """`model` with `sandwich`."""
        return object.__new__(cls).replace(**vars(model) | {"sandwich": sandwich})

    @property
    def cluster_codes(self) -> Array | None:
        """The cluster of each row; None without clusters."""
        return self.sandwich.get_cluster_codes(self)

    def tree_flatten(self) -> tuple[Any, Any]:
        parts, static = super().tree_flatten()
        return parts, (static, self.sandwich)

    @classmethod
    def tree_unflatten(cls, static: Any, parts: Any) -> Self:
        return super().tree_unflatten(static[0], parts).replace(sandwich=static[1])


def find_sandwich_spec(source: Model | Fit) -> SandwichSpec | None:
    """The robust covariance that `source` carries, if any."""
    if not isinstance(source, RobustFit):
        model = source.model if isinstance(source, Fit) else source
        return model.sandwich if isinstance(model, RobustModel) else None
    codes, origin = source.cluster_codes, source.model.layout.origin
    if codes is not None and origin is not None:
        codes = np.zeros(origin.table_row_count, int)
        codes[origin.rows] = source.cluster_codes
    return SandwichSpec(source.kind, codes, source.covariance_name)


def _test_coefficients(fit: Fit, is_tested: Array, max_count: int) -> tuple[Array, Array]:
    """The log p-value and df of the Wald test that the coefficients in `is_tested` are 0."""
    xp = get_namespace(fit, is_tested)
    is_tested = is_tested & ~xp.isnan(fit.coef)
    indices = xp.argsort(~is_tested, axis=-1, stable=True)[..., :max_count]
    is_used = xp.take_along_axis(is_tested, indices, -1)
    coef = xp.take_along_axis(xp.where(xp.isnan(fit.se), np.nan, fit.coef), indices, -1)
    root = xp.take_along_axis(fit.cov_root, indices[..., None], -2)
    # Unused rows become independent zeros of variance 1, which add nothing to the statistic.
    identity = xp.broadcast_to(xp.eye(is_used.shape[-1]), (*is_used.shape, is_used.shape[-1]))
    padding = xp.where(is_used[..., None], 0.0, identity)
    root = xp.concatenate([xp.where(is_used[..., None], root, 0.0), padding], -1)
    statistic, df = compute_wald_statistic(xp.where(is_used, coef, 0.0), root), is_used.sum(-1)
    ratio = statistic / xp.maximum(df, 1).astype(float)
    return tails.log_f_tail(ratio, df, xp.broadcast_to(fit.reference_df, df.shape)), df


def compute_term_tests(
    refitter: Refitter, sandwich: SandwichSpec, selected: Array, is_active: Array
) -> tuple[Array, Array]:
    """The log p-value and df of each term's robust Wald test, in `selected` with that term."""
    xp, scope = get_namespace(refitter.model, selected, is_active), refitter.scope

    def test_chunk(terms: Array, masks: Array, is_used: Array, width: int | None) -> Any:
        columns = xp.take(masks | selected[..., None, :], scope.column_terms, -1)
        if width is not None:
            is_used = is_used & (columns.sum(-1) <= width)
        if xp is np and not is_used.any():
            return np.full(is_used.shape, np.nan), np.zeros(is_used.shape, int)
        model, columns, column_terms = refitter.build_candidates(columns, width)
        model = model.replace(included_mask=insert_intercepts(model, columns))
        fit = Fit(model, invalidate_members(estimate_model(model, where=is_used), ~is_used))
        is_tested = column_terms == xp.broadcast_to(terms[:, None], column_terms.shape)
        is_tested = insert_intercepts(model, is_tested, fill_value=False)
        return _test_coefficients(sandwich.apply_to(fit), is_tested, scope.columns.shape[-1])

    log_p, df = refitter.map_neighbors(test_chunk, selected, append_zero(is_active))
    return log_p[..., :-1], df[..., :-1]

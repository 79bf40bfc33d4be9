"""Least-squares candidates without refits, from the Gram matrix of the columns and the response.

A Gram matrix loses digits to collinear columns. A candidate with too few digits is reported as
`NOT_CONVERGED`, and its member is searched again on a fallback path. An `rss` is a residual sum
of squares as a fraction of the null deviance.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, get_namespace
from jaxdev.design.basis import ALIAS_TOLERANCE
from jaxdev.design.dense import DenseDesign
from jaxdev.engine.dispersion import sum_saturated_loglik
from jaxdev.engine.status import Status
from jaxdev.execution import Block, Members, Rows, map_members, run_with_fallback, vmap_sequentially
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import MaskedObservations, mask_observations
from jaxdev.numerics.linalg import compute_inverse_cholesky, restrict_matrix
from jaxdev.numerics.special import log
from jaxdev.selection.criteria import CandidateFits, RowSummary, summarize_rows
from jaxdev.selection.submodel import Scope, append_zero

#: Pivots of unit-norm columns: the least with enough digits, and the most that is rounding error.
MIN_ACCURATE_PIVOT = 1e-7
_MAX_ALIASED_PIVOT = 1e-14
# With a smaller pivot, the triangular factor is computed by QR and not from the Gram matrix.
_MIN_CHOLESKY_PIVOT = 1e-4


class WeightedSums(NamedTuple):
    """Sums over a member's rows. The vectors cover the columns of `X`, then the response."""

    summary: RowSummary
    #: At unit dispersion.
    saturated_loglik: Array
    weight_sum: Array
    column_sums: Array
    column_abs_sums: Array

    def compute_center_and_unit(self, has_intercept: Array) -> tuple[Array, Array]:
        """The unit is the mean absolute value, so that no column's squares overflow."""
        unit = jnp.where(self.column_abs_sums > 0, self.column_abs_sums / self.weight_sum, 1.0)
        return jnp.where(has_intercept, self.column_sums / self.weight_sum, 0.0), unit


def _stack_columns(block: Block, family: Family) -> tuple[MaskedObservations, Array]:
    obs = mask_observations(block, family, intercept=False)
    columns = jnp.concatenate([block.columns.X.T, (obs.y - obs.offset)[None]])
    return obs, jnp.where(obs.is_present[None], columns, 0.0)


def _sum_block(block: Block, family: Family) -> WeightedSums:
    obs, columns = _stack_columns(block, family)
    weights, loglik = obs.weigh(1.0), sum_saturated_loglik(obs, 1.0, family, jnp.zeros(0))
    sums, abs_sums = ((values * weights[None]).sum(1) for values in (columns, abs(columns)))
    return WeightedSums(summarize_rows(obs, family), loglik, weights.sum(), sums, abs_sums)


def _standardize_block(
    block: Block, family: Family, sums: WeightedSums, has_intercept: Array
) -> Array:
    obs, columns = _stack_columns(block, family)
    center, unit = sums.compute_center_and_unit(has_intercept)
    weights = jnp.sqrt(obs.weigh(1.0) / sums.weight_sum)
    return (columns - center[:, None]) * (1 / unit)[:, None] * weights[None]


def standardize_rows(rows: Rows, family: Family, has_intercept: Array) -> tuple[Rows, WeightedSums]:
    """Blocks of centered and weighted working columns, (p + 1, rows), with the response last."""
    sums = rows.sum(_sum_block, family)
    return rows.map(_standardize_block, family, sums, has_intercept), sums


def compute_block_gram(columns: Array) -> Array:
    """The Gram matrix of one block of working columns, which already include the weights."""
    return DenseDesign(columns, "pn", False, columns.T).compute_gram(jnp.ones(columns.shape[1]))


def eliminate_columns(matrix: Array, count: int) -> Array:
    """The Schur complement of the first `count` columns. `matrix` may have trailing batch axes."""
    for _ in range(count):
        matrix = matrix[1:, 1:] - matrix[1:, :1] * (matrix[:1, 1:] / matrix[:1, :1])
    return matrix


class ColumnScaling(NamedTuple):
    """The working columns times `factors` have unit norm, or are 0 if they are constant."""

    sums: WeightedSums
    has_intercept: Array
    factors: Array
    #: The pivot below which a fit would treat each column as aliased.
    alias_pivots: Array
    null_deviance: Array

    @classmethod
    def from_squares(cls, squares: Array, sums: WeightedSums, has_intercept: Array) -> Self:
        """From the working columns' sums of squares."""
        center, unit = sums.compute_center_and_unit(has_intercept)
        thresholds = ALIAS_TOLERANCE**2 * (squares + jnp.square(center / unit))
        factors = jnp.where(squares > thresholds.at[-1].set(0.0), jax.lax.rsqrt(squares), 0.0)
        null_deviance = squares[-1] * unit[-1] ** 2 * sums.weight_sum
        return cls(sums, has_intercept, factors, thresholds * factors**2, null_deviance)

    @property
    def is_varying(self) -> Array:
        """Whether each column of `X` is not constant."""
        return self.factors[..., :-1] > 0

    def build_fits(self, rss: Array, slope_count: Array, is_valid: Array = True) -> CandidateFits:
        """The statistics of the fits that have this `rss`; `NOT_CONVERGED` unless `is_valid`."""
        summary, xp = self.sums.summary, get_namespace(self.null_deviance, rss)
        deviance, rank = rss * self.null_deviance, slope_count + self.has_intercept
        log_variance = (np.log if xp is np else log)(deviance / summary.nobs)
        loglik = self.sums.saturated_loglik - summary.nobs / 2 * (log_variance + 1)
        status = xp.where(is_valid, Status.CONVERGED.value, Status.NOT_CONVERGED.value)
        status = xp.where(summary.is_valid, status, Status.INVALID_DATA.value)
        return CandidateFits.create(loglik, deviance, rank, status, summary.resolution)


def _compute_term_grams(vectors: Array, scope: Scope) -> Array:
    """For each term, the Gram matrix of those rows of `vectors` that belong to its columns."""
    rows = append_zero(vectors.T).T[scope.columns]
    return jnp.square(rows).sum(-1)[..., None] if rows.shape[1] == 1 else rows @ rows.mT


def _compute_quadratic_forms(blocks: Array, vector: Array, scope: Scope) -> tuple[Array, Array]:
    """For each term, v' inverse(block) v over its columns that are not aliased, and all pivots."""
    entries, diagonals = append_zero(vector)[scope.columns], jnp.diagonal(blocks, 0, 1, 2)
    if entries.shape[1] == 1:
        pivots, squares = diagonals, jnp.square(entries) / diagonals
    else:
        factor = jax.vmap(lambda block: compute_inverse_cholesky(block, _MAX_ALIASED_PIVOT))(blocks)
        pivots = factor.pivots * abs(diagonals)
        squares = jnp.square((factor.matrix * entries[..., None]).sum(1))
    return jnp.where(pivots > _MAX_ALIASED_PIVOT, squares, 0.0).sum(1), pivots


class _Solution(NamedTuple):
    is_included: Array
    #: These have a row per column of `X`. `loadings` are coordinates in the orthonormal basis.
    inverse_factor: Array
    loadings: Array
    coef: Array
    #: Each column's inner product with the residuals, and last the `rss`.
    residual_products: Array
    #: The `rss` below which it has too few digits; inf if the columns are collinear.
    min_rss: Array


class GramSolver(NamedTuple):
    """Solves one member's candidates, from its Gram matrix or, if that is larger, its columns."""

    scaling: ColumnScaling
    scope: Scope
    #: One of these is None.
    gram: Array
    columns: Array

    @classmethod
    def create(
        cls, gram: Array, columns: Array, sums: WeightedSums, has_intercept: Array, scope: Scope
    ) -> Self:
        """From the `gram` of the working columns or, if that is None, from those `columns`."""
        squares = jnp.square(columns).sum(1) if gram is None else jnp.diagonal(gram)
        scaling = ColumnScaling.from_squares(squares, sums, has_intercept)
        factors = scaling.factors[:, None]
        if gram is None:
            return cls(scaling, scope, None, columns * factors)
        return cls(scaling, scope, gram * factors * factors.T, None)

    @property
    def summary(self) -> RowSummary:
        """The member's `RowSummary`."""
        return self.scaling.sums.summary

    def _solve(self, selected: Array) -> _Solution:
        is_included = selected[self.scope.column_terms] & self.scaling.is_varying
        if self.gram is not None:
            is_used, cross, response_products = is_included, self.gram[:, :-1], self.gram[-1]
            inner = cross[:-1]
        else:
            size = min(self.columns.shape[1] // 2 + 1, len(is_included))
            index = jnp.nonzero(is_included, size=size, fill_value=len(is_included))[0]
            is_used, response_products = index < len(is_included), self.columns @ self.columns[-1]
            cross = self.columns @ self.columns[index].T
            inner = cross[index]
        factor = compute_inverse_cholesky(restrict_matrix(inner, is_used)).matrix
        factor = jnp.where(is_used[:, None], factor, 0.0)
        loadings = cross @ factor
        if self.gram is None:
            factor = jnp.zeros((len(is_included), size)).at[index].set(factor, mode="drop")
        coef = (factor * loadings[-1:]).sum(1)
        min_pivots = MIN_ACCURATE_PIVOT + self.scaling.alias_pivots[:-1]
        is_accurate = (jnp.square(factor).sum(1) * min_pivots < 1).all()
        min_rss = MIN_ACCURATE_PIVOT / 10 * (1 + jnp.square(coef).sum())
        min_rss = jnp.where(is_accurate & (is_used.sum() == is_included.sum()), min_rss, jnp.inf)
        residual_products = response_products - (loadings * loadings[-1:]).sum(1)
        return _Solution(is_included, factor, loadings[:-1], coef, residual_products, min_rss)

    def fit_terms(self, selected: Array) -> CandidateFits:
        """The fit of one set of terms."""
        solution = self._solve(selected)
        rss = solution.residual_products[-1]
        return self.scaling.build_fits(rss, solution.is_included.sum(), rss > solution.min_rss)

    def fit_neighbors(self, selected: Array, is_active: Array) -> CandidateFits:
        """The fits of `selected` with each term added or dropped, and last of `selected` itself."""
        solution, scope = self._solve(selected), self.scope
        if self.gram is None:
            term_grams = _compute_term_grams(self.columns[:-1], scope)
        else:
            padded_gram = jnp.pad(self.gram[:-1, :-1], (0, 1))
            term_grams = padded_gram[scope.columns[:, :, None], scope.columns[:, None]]
        is_inside = selected[scope.column_terms]
        vectors = jnp.where(is_inside[:, None], solution.inverse_factor, solution.loadings)
        products = _compute_term_grams(vectors, scope)
        blocks = jnp.where(selected[:, None, None], products, term_grams - products)
        effects = jnp.where(is_inside, solution.coef, solution.residual_products[:-1])
        change, pivots = _compute_quadratic_forms(blocks, effects, scope)
        sign = jnp.where(selected, -1, 1)
        rss = solution.residual_products[-1] - append_zero(sign * change)
        alias_pivots = append_zero(self.scaling.alias_pivots[:-1])[scope.columns]
        adds_rank = pivots > MIN_ACCURATE_PIVOT + alias_pivots
        has_known_rank = (adds_rank | (abs(pivots) <= _MAX_ALIASED_PIVOT)).all(1)
        # The rounding error of `change` is inversely proportional to the term's least pivot.
        error = MIN_ACCURATE_PIVOT / 10 * change / jnp.where(adds_rank, pivots, 1.0).min(1)
        min_rss = solution.min_rss + append_zero(error)
        is_accurate = jnp.append(has_known_rank, True) & (rss > min_rss)
        slope_count = solution.is_included.sum() + append_zero(sign * adds_rank.sum(1))
        return self.scaling.build_fits(rss, slope_count, is_accurate)


class TriangularFactor(NamedTuple):
    """The R factor of the working columns at unit norm, with the response last."""

    matrix: Array
    scaling: ColumnScaling
    needs_fallback: Array


def _factorize_gram(gram: Array, sums: WeightedSums, has_intercept: Array) -> TriangularFactor:
    scaling = ColumnScaling.from_squares(jnp.diagonal(gram), sums, has_intercept)
    gram = gram * scaling.factors[:, None] * scaling.factors[None]
    inverse = compute_inverse_cholesky(gram).matrix
    min_pivots = _MIN_CHOLESKY_PIVOT + scaling.alias_pivots
    needs_fallback = sums.summary.is_valid & ~(jnp.square(inverse).sum(1) * min_pivots < 1).all()
    return TriangularFactor(jnp.triu(inverse.T @ gram), scaling, needs_fallback)


def _factorize_by_cholesky(rows: Rows, family: Family, has_intercept: Array) -> TriangularFactor:
    rows, sums = standardize_rows(rows, family, has_intercept)
    return rows.call(_factorize_gram, rows.sum(compute_block_gram), sums, has_intercept)


def _compute_r_factor(columns: Array) -> Array:
    # A batched LAPACK call would compete for XLA's threads, which other members already use.
    return vmap_sequentially(lambda matrix: jnp.linalg.qr(matrix, mode="r"))(columns.T)


def _merge_r_factors(factors: Array, sums: WeightedSums, has_intercept: Array) -> TriangularFactor:
    """The stacked R factors of the blocks have the same R factor as all the rows."""
    factor = _compute_r_factor(factors.T) if len(factors) > factors.shape[1] else factors
    factor = jnp.pad(factor, ((0, factor.shape[1] - len(factor)), (0, 0)))
    scaling = ColumnScaling.from_squares(jnp.square(factor).sum(0), sums, has_intercept)
    return TriangularFactor(factor * scaling.factors[None], scaling, jnp.zeros((), bool))


def _factorize_by_qr(rows: Rows, family: Family, has_intercept: Array) -> TriangularFactor:
    rows, sums = standardize_rows(rows, family, has_intercept)
    return rows.call(_merge_r_factors, rows.collect(_compute_r_factor), sums, has_intercept)


def factorize_by_qr(members: Members, has_intercept: bool, mask: Array, into: Any = None) -> Any:
    """The `TriangularFactor` of the members in `mask`. The others keep theirs from `into`."""
    return map_members(_factorize_by_qr, members, has_intercept, where=mask, into=into)


def factorize_members(members: Members, has_intercept: bool) -> TriangularFactor:
    """Each member's factor: by Cholesky, or by QR where its columns are nearly collinear."""
    factors = map_members(_factorize_by_cholesky, members, has_intercept)
    run_qr = functools.partial(factorize_by_qr, members, has_intercept)
    return run_with_fallback(factors, lambda factors: factors.needs_fallback, run_qr)

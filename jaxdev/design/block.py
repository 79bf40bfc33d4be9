"""The block-diagonal design of a model with several linear predictors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag

from jaxdev.arrays import Array
from jaxdev.design.dense import DenseDesign, Design, InPlaceDesign
from jaxdev.design.gram import copy_transpose
from jaxdev.numerics.linalg import unpack_symmetric


@jax.tree_util.register_static
@dataclass(frozen=True)
class BlockSpec:
    """One predictor uses the columns `start:stop` of `X`. Predictors may share columns."""

    start: int
    stop: int
    has_intercept: bool

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return self.stop - self.start + self.has_intercept


def expand_to_coefficients(values: Sequence[Array], specs: Sequence[BlockSpec]) -> Array:
    """One value for each predictor, repeated for each of its coefficients."""
    return jnp.asarray(values)[get_predictor_indices(specs)] if specs else values[0]


def get_predictor_indices(specs: Sequence[BlockSpec]) -> Array:
    """The predictor that each coefficient belongs to."""
    return np.repeat(np.arange(len(specs)), [spec.size for spec in specs])


def get_first_indices(specs: Sequence[BlockSpec]) -> Array:
    """For each coefficient, the index of its predictor's first: the intercept, if there is one."""
    indices = get_predictor_indices(specs)
    return np.searchsorted(indices, indices)


@dataclass(frozen=True)
class BlockDesign(Design):
    """Coefficients are concatenated by predictor, and row vectors are (predictors, rows)."""

    X: Array
    designs: tuple[Design, ...]

    @classmethod
    def from_array(
        cls, X: Array, specs: Sequence[BlockSpec], design_type: type[DenseDesign] = DenseDesign
    ) -> "BlockDesign":
        """The design whose blocks take these columns of the (rows, columns) array `X`."""
        designs: Iterator[Any] = (
            design_type.from_array(X[:, spec.start : spec.stop], intercept=spec.has_intercept)
            for spec in specs
        )
        is_repeated = design_type is InPlaceDesign and len(set(specs)) == 1
        block_type: type[BlockDesign] = RepeatedDesign if is_repeated else BlockDesign
        return block_type(X, tuple(designs))

    @property
    def size(self) -> int:
        return sum(block.size for block in self.designs)

    @property
    def blocks(self) -> tuple[Design, ...]:
        return self.designs

    def _iterate_blocks(self) -> Iterator[tuple[Design, slice]]:
        start = 0
        for block in self.designs:
            yield block, slice(start, start + block.size)
            start += block.size

    def matvec(self, coef: Array) -> Array:
        return jnp.stack([block.matvec(coef[index]) for block, index in self._iterate_blocks()])

    def rmatvec(self, vector: Array) -> Array:
        vectors = jnp.broadcast_to(vector, (len(self.designs), len(self.X)))
        return jnp.concatenate([b.rmatvec(v) for b, v in zip(self.designs, vectors, strict=True)])

    def compute_gram(self, weights: Array, *, use_float32: bool = False) -> Array:
        """Block-diagonal. The objective's assembly adds the blocks between two predictors."""
        return block_diag(*(block.compute_gram(weights) for block in self.designs))

    def to_matrix(self) -> Array:
        return block_diag(*(block.to_matrix() for block in self.designs))

    def compute_row_norms(self) -> Array:
        return sum(block.compute_row_norms() for block in self.designs)

    def compute_column_sums(self) -> tuple[Array, ...]:
        sums = (block.compute_column_sums() for block in self.designs)
        return tuple(jax.tree.map(lambda *parts: jnp.concatenate(parts), *sums))

    def mask_rows(self, row_mask: Array) -> Self:
        return replace(self, designs=tuple(block.mask_rows(row_mask) for block in self.designs))

    def cache_products(self, *, use_float32: bool = False) -> Self:
        designs = (block.cache_products(use_float32=use_float32) for block in self.designs)
        return replace(self, designs=tuple(designs))

    def transform(self, shift: Array, matrix: Array | None) -> Self:
        """Only the diagonal blocks of `matrix` are used."""
        designs = (
            block.transform(shift[index], None if matrix is None else matrix[index, index])
            for block, index in self._iterate_blocks()
        )
        return replace(self, designs=tuple(designs))


@dataclass(frozen=True)
class RepeatedDesign(BlockDesign):
    """Predictors that all read the same columns in place, so that one product serves them all."""

    designs: tuple[InPlaceDesign, ...]

    def _get_shifts(self) -> Array:
        return jnp.stack([block.shift for block in self.designs])

    def matvec(self, coef: Array) -> Array:
        first = self.designs[0]
        intercepts, slopes = jnp.split(coef.reshape(len(self.designs), -1), [first.intercept], 1)
        constants = intercepts.sum(1) - (self._get_shifts() * slopes).sum(1)
        return jnp.inner(slopes, first.X) + constants[:, None]

    def rmatvec(self, vector: Array) -> Array:
        first = self.designs[0]
        vectors = jnp.broadcast_to(vector, (len(self.designs), len(self.X)))
        totals = (vectors @ jnp.ones(len(self.X)))[:, None]
        sums = vectors @ first.X - totals * self._get_shifts()
        return (jnp.hstack([totals, sums]) if first.intercept else sums).ravel()

    def compute_pair_grams(self, weights: Array) -> Array:
        """The blocks X_k' diag(w) X_j, with one row w of `weights` for each k <= j, row by row."""
        first, count = self.designs[0], len(self.designs)
        columns, size = copy_transpose(first.to_matrix()), first.size
        left, right = np.triu_indices(size)
        sums = (columns[left] * columns[right]) @ copy_transpose(weights)
        pairs, entries = unpack_symmetric(np.arange(len(weights)), count), np.arange(len(left))
        grams = sums[unpack_symmetric(entries, size)[None, :, None], pairs[:, None, :, None]]
        if first.intercept:
            # A block whose shift differs from the first's adds multiples of the intercept's column.
            gaps = jnp.pad(first.shift - self._get_shifts(), ((0, 0), (1, 0)))
            grams += gaps[:, :, None, None] * grams[:, :1]
            grams += gaps * grams[..., :1]
        return grams.reshape(self.size, self.size)

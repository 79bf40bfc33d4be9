"""The `Design` interface, and dense designs in the layouts that make their products fastest."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdev.arrays import Array, is_accelerator
from jaxdev.numerics.linalg import unpack_symmetric

# Below this many columns the design is stored transposed; above, that costs more than it saves.
_MAX_TRANSPOSED_COLUMNS = 16
# Up to this many columns, even one member gains from the pairwise products of its columns.
_MAX_PAIRED_COLUMNS = 8
_MIN_FLOAT32_COLUMNS = 24
# Beyond this, a Hessian has many more entries than there are registers.
_MAX_SEPARATE_COLUMNS = 8
_MAX_TILED_COLUMNS = 200
_TILE_SIZE = 4


class Design(ABC):
    """The design X of one block of rows, as a linear operator. An intercept comes first."""

    #: The (rows, columns) array that the design was made from, without an intercept.
    X: Array

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of coefficients."""

    @property
    def blocks(self) -> tuple["Design", ...]:
        """The design of each linear predictor."""
        return (self,)

    @abstractmethod
    def matvec(self, coef: Array) -> Array:
        """X coef."""

    @abstractmethod
    def rmatvec(self, vector: Array) -> Array:
        """X' vector."""

    @abstractmethod
    def compute_gram(self, weights: Array, *, use_float32: bool = False) -> Array:
        """X' diag(weights) X. With `use_float32` it may be accurate to six digits only."""

    def compute_moments(
        self, weights: Array, *vectors: Array, use_float32: bool = False
    ) -> tuple[Array, Array]:
        """`compute_gram(weights)`, and `rmatvec` of each vector as the rows of a second matrix."""
        gram = self.compute_gram(weights, use_float32=use_float32)
        return gram, jnp.stack([self.rmatvec(vector) for vector in vectors])

    def compute_cross(self, other: "Design", weights: Array) -> Array:
        """X' diag(weights) Z, where Z is the `other` design."""
        return (self.to_matrix().T * weights) @ other.to_matrix()

    def sum_rows(self, terms: Sequence[Array]) -> Array:
        """The sum of each of `terms`, which have one value for each row."""
        return jnp.stack([term.sum() for term in terms])

    @abstractmethod
    def to_matrix(self) -> Array:
        """X as a (rows, size) array."""

    @abstractmethod
    def compute_row_norms(self) -> Array:
        """Each row's L1 norm, with or without the intercept: NaN or infinite if a value is."""

    @abstractmethod
    def compute_column_sums(self) -> tuple[Array, ...]:
        """Each column's sum of values, of absolute values and of squares."""

    @abstractmethod
    def mask_rows(self, row_mask: Array) -> Self:
        """The design with 0 outside `row_mask`."""

    @abstractmethod
    def transform(self, shift: Array, matrix: Array | None) -> Self:
        """(X - shift) matrix, inside the row mask. A `matrix` of None is the identity."""

    def cache_products(self, *, use_float32: bool = False) -> Self:
        """The design, stored so that repeated calls of `compute_gram` are faster."""
        return self

    def round_to_float32(self) -> Self:
        """A design whose products may be computed in float32. They are returned as float64."""
        return self


def _multiply(left: Array, right: Array, dtype: Any) -> Array:
    """`left @ right`, computed in `dtype`. At a lower precision a GPU would round to TF32."""
    if dtype != jnp.float32:
        return left @ right
    return jnp.matmul(left.astype(dtype), right.astype(dtype), precision="highest").astype(float)


def uses_float32_hessian(size: int) -> bool:
    """Whether search directions for `size` coefficients come from a float32 Hessian."""
    return size >= _MIN_FLOAT32_COLUMNS


@dataclass(frozen=True)
class DenseDesign(Design):
    """`values` includes the intercept, and has the `axes` "np" (rows first) or "pn"."""

    values: Array
    axes: str
    #: Whether all members of a chunk use this design.
    is_shared: bool
    X: Array
    row_mask: Array = None
    #: The products of all pairs of columns, from `cache_products`.
    pairs: Array | None = None
    values_float32: Array | None = None

    @classmethod
    def from_array(cls, X: Array, *, intercept: bool, is_shared: bool = False) -> Self:
        """The design of a (rows, columns) array."""
        ones = (int(intercept), 0)
        if is_shared or X.shape[1] < _MAX_TRANSPOSED_COLUMNS:
            return cls(jnp.pad(X.T, (ones, (0, 0)), constant_values=1.0), "pn", is_shared, X)
        return cls(jnp.pad(X, ((0, 0), ones), constant_values=1.0), "np", is_shared, X)

    @property
    def size(self) -> int:
        return self.values.shape[self.axes.index("p")]

    def _select_values(self, use_float32: bool) -> Array:
        has_float32 = use_float32 and self.values_float32 is not None
        return self.values_float32 if has_float32 else self.values

    def _expand_along(self, axis: str, vector: Array) -> Array:
        return jnp.expand_dims(vector, 1 - self.axes.index(axis))

    def matvec(self, coef: Array) -> Array:
        pair = (coef, self.values) if self.axes == "pn" else (self.values, coef)
        return _multiply(*pair, self.values.dtype)

    def rmatvec(self, vector: Array) -> Array:
        if self.is_shared:
            return _multiply(vector, self.values.T, self.values.dtype)
        pair = (self.values, vector) if self.axes == "pn" else (vector, self.values)
        return _multiply(*pair, self.values.dtype)

    def compute_gram(self, weights: Array, *, use_float32: bool = False) -> Array:
        if self.pairs is not None and self.is_shared:
            dtype = jnp.float32 if use_float32 else self.pairs.dtype
            return unpack_symmetric(_multiply(weights, self.pairs.T, dtype), self.size)
        if self.pairs is not None:
            return unpack_symmetric(_multiply(self.pairs, weights, self.pairs.dtype), self.size)
        values = self._select_values(use_float32)
        weighted = values * self._expand_along("n", weights.astype(values.dtype))
        pair = (weighted, values.T) if self.axes == "pn" else (weighted.T, values)
        return _multiply(*pair, values.dtype)

    def to_matrix(self) -> Array:
        return self.values.T if self.axes == "pn" else self.values

    def compute_row_norms(self) -> Array:
        if self.axes == "pn":
            return abs(self.values).sum(0)
        return abs(self.X) @ jnp.ones(self.X.shape[1])

    def compute_column_sums(self) -> tuple[Array, ...]:
        parts = self.values, abs(self.values), jnp.square(self.values)
        if self.axes == "pn":
            return tuple(part.sum(1) for part in parts)
        return tuple(jnp.ones(len(part)) @ part for part in parts)

    def mask_rows(self, row_mask: Array) -> Self:
        values = jnp.where(self._expand_along("n", row_mask), self.values, 0.0)
        return replace(self, values=values, row_mask=row_mask)

    def transform(self, shift: Array, matrix: Array | None) -> Self:
        centered = self.values - self._expand_along("p", shift)
        values = jnp.where(self._expand_along("n", self.row_mask), centered, 0.0)
        if matrix is not None:
            values = matrix.T @ values if self.axes == "pn" else values @ matrix
        return replace(self, values=values, pairs=None)

    def cache_products(self, *, use_float32: bool = False) -> Self:
        """With the products of all pairs of columns, a Gram matrix is a matrix-vector product.

        For a shared design, all Gram matrices of a chunk are then one matrix product.
        """
        columns = self.values
        if self.is_shared:
            first, second = np.triu_indices(self.size)
            return replace(self, pairs=columns[first] * columns[second])
        if 0 < self.size <= _MAX_PAIRED_COLUMNS:
            pairs = [column * columns[k:] for k, column in enumerate(columns)]
            return replace(self, pairs=jnp.concatenate(pairs))
        columns = columns if self.axes == "pn" else columns.T
        needs_float32 = use_float32 and uses_float32_hessian(self.size)
        values_float32 = columns.astype(jnp.float32) if needs_float32 else None
        return replace(self, values=columns, axes="pn", values_float32=values_float32)

    def round_to_float32(self) -> Self:
        def round_array(array: Array) -> Array:
            return array.astype(jnp.float32) if np.ndim(array) else array

        values, pairs = jax.tree.map(round_array, (self.values, self.pairs))
        return replace(self, values=values, pairs=pairs)


@dataclass(frozen=True)
class InPlaceDesign(DenseDesign):
    """A finite design that is read in place, with its intercept, mask and centring implied.

    A streamed pass visits each block once, so preparing the block would cost more than using it.
    Centring after a product loses the digits by which a column's mean exceeds its spread.
    """

    intercept: bool = True
    shift: Array = None

    @classmethod
    def from_array(cls, X: Array, *, intercept: bool, is_shared: bool = False) -> Self:
        return cls(X, "np", is_shared, X, intercept=intercept, shift=jnp.zeros(X.shape[1]))

    @property
    def size(self) -> int:
        return self.X.shape[1] + self.intercept

    def _prepend_intercept(self, first: Array, rest: Array) -> Array:
        return jnp.append(first, rest) if self.intercept else rest

    def matvec(self, coef: Array) -> Array:
        slopes = coef[self.intercept :]
        return self.X @ slopes + (coef[: self.intercept].sum() - self.shift @ slopes)

    def rmatvec(self, vector: Array) -> Array:
        return self._prepend_intercept(vector.sum(), vector @ self.X - vector.sum() * self.shift)

    def compute_gram(self, weights: Array, *, use_float32: bool = False) -> Array:
        dtype = jnp.float32 if use_float32 else float
        centered = (self.X - self.shift).astype(dtype)
        weighted = centered * weights.astype(dtype)[:, None]
        inner = jnp.dot(weighted.T, centered, precision="highest").astype(float)
        if not self.intercept:
            return inner
        border = self.rmatvec(weights)
        return jnp.block([[border[None]], [border[1:, None], inner]])

    def to_matrix(self) -> Array:
        return jnp.pad(self.X - self.shift, ((0, 0), (int(self.intercept), 0)), constant_values=1.0)

    def compute_row_norms(self) -> Array:
        return jnp.zeros(len(self.X))

    def compute_column_sums(self) -> tuple[Array, ...]:
        """The sums are not finite if any value is not. Absolute values are not summed."""
        row_mask = self.row_mask.astype(float)
        squares = self._prepend_intercept(row_mask.sum(), row_mask @ jnp.square(self.X))
        return self.rmatvec(row_mask), None, squares

    def mask_rows(self, row_mask: Array) -> Self:
        return replace(self, row_mask=row_mask)

    def transform(self, shift: Array, matrix: Array | None) -> Self:
        assert matrix is None
        return replace(self, shift=shift[self.intercept :])


def _sum_fused(terms: Sequence[Array]) -> Array:
    """The sum of each of the `terms`, from one reduction that reads each row once.

    XLA's matrix products are slow on a few columns. This reduction stores nothing, but is
    vectorised only where `execution.enable_fused_sums` allows it.
    """
    zeros = [np.zeros((), term.dtype) for term in terms]
    return jnp.stack(lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), (0,)))


@dataclass(frozen=True)
class ColumnDesign(DenseDesign):
    """`values` is a list of columns, in which an intercept is a plain 1 even outside `row_mask`.

    The other columns are 0 there after `transform`.
    """

    @classmethod
    def from_array(cls, X: Array, *, intercept: bool, is_shared: bool = False) -> Self:
        columns = [lax.index_in_dim(X, k, 1, keepdims=False) for k in range(X.shape[1])]
        return cls([1.0] * intercept + columns, "pn", is_shared, X)

    @property
    def size(self) -> int:
        return len(self.values)

    def _round(self, array: Array) -> Array:
        """`array` in the precision of the columns."""
        return array.astype(getattr(self.values[-1], "dtype", float))

    def matvec(self, coef: Array) -> Array:
        terms = (c * b for c, b in zip(self.values, self._round(coef), strict=True))
        return sum(terms, self._round(jnp.zeros(len(self.X)))).astype(float)

    def rmatvec(self, vector: Array) -> Array:
        return _sum_fused([self._round(vector) * column for column in self.values]).astype(float)

    def compute_gram(self, weights: Array, *, use_float32: bool = False) -> Array:
        return self.compute_moments(weights)[0]

    def compute_moments(
        self, weights: Array, *vectors: Array, use_float32: bool = False
    ) -> tuple[Array, Array]:
        columns, weights, vectors = self.values, self._round(weights), (*map(self._round, vectors),)
        if is_accelerator(jax.default_backend()):
            # XLA would store the weighted columns, which costs a GPU more than extra products.
            pairs = [weights * (a * b) for k, a in enumerate(columns) for b in columns[k:]]
        else:
            weighted = [weights * column for column in columns]
            pairs = [a * b for k, a in enumerate(weighted) for b in columns[k:]]
        sums = _sum_fused(pairs + [vector * column for vector in vectors for column in columns])
        gram = unpack_symmetric(sums[: len(pairs)], self.size)
        return gram.astype(float), sums[len(pairs) :].reshape(-1, self.size).astype(float)

    def compute_cross(self, other: Design, weights: Array) -> Array:
        if not isinstance(other, ColumnDesign):
            return super().compute_cross(other, weights)
        weighted = [weights * column for column in other.values]
        return _sum_fused([a * b for a in self.values for b in weighted]).reshape(self.size, -1)

    def sum_rows(self, terms: Sequence[Array]) -> Array:
        return _sum_fused(terms)

    def to_matrix(self) -> Array:
        return jnp.stack([c if np.ndim(c) else c * self.row_mask for c in self.values]).T

    def compute_row_norms(self) -> Array:
        return sum(map(abs, self.values), jnp.zeros(len(self.X)))

    def compute_column_sums(self) -> tuple[Array, ...]:
        columns = [jnp.where(self.row_mask, column, 0.0) for column in self.values]
        sums = _sum_fused([*columns, *map(abs, columns), *map(jnp.square, columns)])
        return tuple(sums.reshape(3, self.size))

    def mask_rows(self, row_mask: Array) -> Self:
        return replace(self, row_mask=row_mask)

    def transform(self, shift: Array, matrix: Array | None) -> Self:
        columns = [
            jnp.where(self.row_mask, column - amount, 0.0) if np.ndim(column) else column
            for column, amount in zip(self.values, shift, strict=True)
        ]
        centered = replace(self, values=columns)
        if matrix is None:
            return centered
        columns = [jnp.where(self.row_mask, centered.matvec(coef), 0.0) for coef in matrix.T]
        return replace(self, values=columns)

    def cache_products(self, *, use_float32: bool = False) -> Self:
        return self


@dataclass(frozen=True)
class TiledDesign(DenseDesign):
    """Its Hessians are summed a few columns against a few, in the upper triangle alone."""

    @classmethod
    def from_array(cls, X: Array, *, intercept: bool, is_shared: bool = False) -> Self:
        values = jnp.pad(X.T, ((int(intercept), 0), (0, 0)), constant_values=1.0)
        return cls(values, "pn", is_shared, X)

    def compute_gram(self, weights: Array, *, use_float32: bool = False) -> Array:
        values = self._select_values(use_float32)
        weights, groups = weights.astype(values.dtype), -(-self.size // _TILE_SIZE)
        # The last group overlaps its neighbour instead of running past the end.
        starts = np.minimum(np.arange(groups) * _TILE_SIZE, self.size - _TILE_SIZE)

        def sum_tile(corner: Array) -> Array:
            left, right = (
                [lax.dynamic_index_in_dim(values, first + k, 0, False) for k in range(_TILE_SIZE)]
                for first in corner
            )
            return _sum_fused([a * b for a in [weights * a for a in left] for b in right])

        tiles = lax.map(sum_tile, starts[np.stack(np.triu_indices(groups), 1)].astype(np.uint32))
        group = np.arange(self.size) // _TILE_SIZE
        within = np.arange(self.size) - starts[group]
        tile_numbers = unpack_symmetric(np.arange(len(tiles)), groups)[group][:, group]
        indices = (tile_numbers * _TILE_SIZE + within[:, None]) * _TILE_SIZE + within
        return tiles.ravel().astype(float)[np.triu(indices) + np.triu(indices, 1).T]


def select_fused_design(size: int, *, is_on_gpu: bool = False) -> type[DenseDesign]:
    """The fastest design type for `size` columns. Tiles suit a CPU's registers alone."""
    if 0 < size <= _MAX_SEPARATE_COLUMNS:
        return ColumnDesign
    return TiledDesign if 0 < size <= _MAX_TILED_COLUMNS and not is_on_gpu else DenseDesign

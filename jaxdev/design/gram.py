"""Products with a wide dense design: X'WX in blocks of rows and tiles of columns."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdev.arrays import Array, PyTree
from jaxdev.design.dense import DenseDesign

_BLOCK_ELEMENT_COUNT = 2**17
_MIN_GRAM_BLOCK_ROWS = 512
_MIN_TILED_COLUMNS = 256
_TILES_PER_AXIS = 4

_Tiles = list[list[Array]]


def sum_over_rows(
    function: Callable[[Array, Array], PyTree], matrix: Array, weights: Array, min_rows: int = 8
) -> PyTree:
    """The sum of `function(rows, weights)` over blocks of rows, which bounds its temporaries."""
    row_count, column_count = matrix.shape
    block_count = -(-row_count // max(_BLOCK_ELEMENT_COUNT // column_count, min_rows))
    if block_count == 1:
        return function(matrix, weights)
    length = -(-row_count // block_count)

    def add_block(index: Array, sums: PyTree) -> PyTree:
        # The last block overlaps its neighbour, and the repeated rows get zero weight.
        first = jnp.minimum(index * length, row_count - length)
        is_new = first + jnp.arange(length) >= index * length
        rows, row_weights = (lax.dynamic_slice_in_dim(a, first, length) for a in (matrix, weights))
        is_new = jnp.expand_dims(is_new, range(1, weights.ndim))
        return jax.tree.map(jnp.add, sums, function(rows, jnp.where(is_new, row_weights, 0.0)))

    shapes = jax.eval_shape(function, matrix[:length], weights[:length])
    return lax.fori_loop(0, block_count, add_block, jax.tree.map(jnp.zeros_like, shapes))


def copy_transpose(matrix: Array) -> Array:
    """A transposed copy. XLA's fastest product needs the summed axis last in its left operand."""
    return lax.optimization_barrier(matrix.T)


def _compute_tiles(rows: Array, weights: Array, is_signed: bool = False) -> _Tiles:
    """The tiles of rows' diag(weights) rows that lie on and below its diagonal."""
    size = rows.shape[1]
    width = -(-size // _TILES_PER_AXIS) if size >= _MIN_TILED_COLUMNS else size

    def split_columns(factors: Array) -> list[Array]:
        return [copy_transpose(rows[:, k : k + width] * factors) for k in range(0, size, width)]

    left = split_columns((weights if is_signed else jnp.sqrt(weights))[:, None])
    right = split_columns(1.0) if is_signed else left
    return [[jnp.inner(a, b) for b in right[: i + 1]] for i, a in enumerate(left)]


def _join_tiles(tiles: _Tiles) -> Array:
    rows = [row + [below[i].T for below in tiles[i + 1 :]] for i, row in enumerate(tiles)]
    return jnp.block(rows)


def compute_blockwise_moments(
    make_design: Callable[[Array, Array], "PanelDesign"], X: Array, weights: Array, vector: Array
) -> tuple[Array, Array]:
    """`compute_gram(weights)` and `rmatvec(vector)` of `make_design(X, weights > 0)`.

    Only one block of that design is in memory at a time.
    """

    def compute_block(rows: Array, pair: Array) -> tuple[_Tiles, Array]:
        row_values, row_weights = pair.T
        design = make_design(rows, row_weights > 0)
        return _compute_tiles(design.values, row_weights), design.rmatvec(row_values)

    pairs = jnp.stack([vector, weights], 1)
    tiles, sums = sum_over_rows(compute_block, X, pairs, _MIN_GRAM_BLOCK_ROWS)
    return _join_tiles(tiles), sums


@dataclass(frozen=True)
class PanelDesign(DenseDesign):
    """A wide design with its rows first. `matvec` and `rmatvec` also accept a stack of vectors."""

    axes: str = "np"
    is_shared: bool = False
    X: Array = None
    #: Whether `compute_gram` may get negative weights, for which it copies each block twice.
    is_signed: bool = False

    @property
    def predictor_count(self) -> int:
        """The number of linear predictors."""
        return 1

    def matvec(self, coef: Array) -> Array:
        return jnp.inner(coef, self.values)

    def compute_gram(self, weights: Array, *, use_float32: bool = False) -> Array:
        compute_tiles = functools.partial(_compute_tiles, is_signed=self.is_signed)
        return _join_tiles(sum_over_rows(compute_tiles, self.values, weights, _MIN_GRAM_BLOCK_ROWS))

    def select_columns(self, indices: Array) -> Self:
        """The design of these columns."""
        # A gather of columns would make XLA transpose the whole design; one of elements does not.
        row_count, column_count = self.values.shape
        flat_indices = jnp.arange(row_count)[:, None] * column_count + indices[None]
        values = self.values.ravel().at[flat_indices].get(mode="promise_in_bounds")
        return replace(self, values=values)


@dataclass(frozen=True)
class StackedDesign(PanelDesign):
    """Several predictors, whose vectors over the rows are concatenated.

    `values` has one column for each coefficient. Unlike a `BlockDesign`'s, the columns can
    therefore be selected at run time.
    """

    #: (predictors, coefficients): 1 where the coefficient belongs to the predictor, and else 0.
    membership: Array = None

    @classmethod
    def from_designs(cls, designs: Sequence[PanelDesign]) -> "StackedDesign":
        """The design whose predictors have these `designs`."""
        membership = np.repeat(np.eye(len(designs)), [design.size for design in designs], 1)
        return cls(jnp.hstack([design.values for design in designs]), membership=membership)

    @property
    def predictor_count(self) -> int:
        return len(self.membership)

    def matvec(self, coef: Array) -> Array:
        membership = jnp.expand_dims(self.membership, range(coef.ndim - 1))
        return super().matvec(coef[..., None, :] * membership).reshape(*coef.shape[:-1], -1)

    def rmatvec(self, vector: Array) -> Array:
        products = vector.reshape(*vector.shape[:-1], self.predictor_count, -1) @ self.values
        return (products * jnp.expand_dims(self.membership, range(vector.ndim - 1))).sum(-2)

    def compute_gram(self, weights: Array, *, use_float32: bool = False) -> Array:
        """`weights` are (predictors, predictors, rows)."""

        def add_predictor(gram: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
            row_weights, is_member = pair
            weighted = self.values * (row_weights.T @ self.membership)
            return gram + is_member[:, None] * (self.values.T @ weighted), None

        zeros = jnp.zeros((self.size, self.size))
        return lax.scan(add_predictor, zeros, (weights, self.membership))[0]

    def select_columns(self, indices: Array) -> Self:
        membership = jnp.asarray(self.membership)[:, indices]
        return replace(super().select_columns(indices), membership=membership)


for _type in (PanelDesign, StackedDesign):
    _static = ["axes", "is_shared", "is_signed"]
    _arrays = [field.name for field in fields(_type) if field.name not in _static]
    jax.tree_util.register_dataclass(_type, data_fields=_arrays, meta_fields=_static)

"""A batch's data (`Members`), and the interface by which a kernel reads one member (`Rows`)."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import numpy as np

from jaxdev.arrays import Array, PyTree, get_namespace
from jaxdev.execution.compilation import OptimizationLevel

Carry = TypeVar("Carry")
#: `kernel(rows, batched_args, shared_args)` computes the results of one member.
Kernel = Callable[[Any, PyTree, PyTree], PyTree]
_STATIC = {"static": True}


@jax.tree_util.register_static
@dataclass(frozen=True)
class StaticFunction:
    """A function as a static node in a pytree of arguments."""

    function: Callable[..., Any]

    def __call__(self, *args: PyTree) -> PyTree:
        return self.function(*args)


@jax.tree_util.register_static
class StaticInt(int):
    """An integer as a static node in a pytree of arguments."""


class Segments(NamedTuple):
    """Members of different sizes, each a contiguous range of rows in one shared table.

    If `start` is None, each member has its own padded rows, of which the first `size` are data.
    """

    start: Array
    size: Array

    @property
    def max_size(self) -> int:
        """The row count of the largest member."""
        return int(self.size.max()) if self.size.size else 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Members:
    """Every leaf begins with `batch_ndim` batch axes, each of the batch's length or of length 1.

    In `columns` the next axis holds the rows. `batched_args` holds each member's other inputs.
    """

    columns: PyTree
    batched_args: PyTree
    segments: Segments | None
    batch_ndim: int = field(metadata=_STATIC)
    #: The array elements that the kernel needs per member; 0 to estimate them from its inputs.
    workspace_size: int = field(default=0, metadata=_STATIC)
    #: A JAX mesh, over whose devices the members are sharded.
    mesh: Any = field(default=None, metadata=_STATIC)
    #: Whether the kernel gives each member its own copy of the shared columns.
    has_private_columns: bool = field(default=False, metadata=_STATIC)
    #: Whether the kernel passes over its rows only a few times.
    has_few_passes: bool = field(default=False, metadata=_STATIC)
    #: Whether the kernel is a fit that is tuned for a GPU; see `enable_fused_sums`.
    has_gpu_kernel: bool = field(default=False, metadata=_STATIC)
    #: The size of one member's results, if the caller accepts them on an accelerator; else 0.
    device_result_size: int = field(default=0, metadata=_STATIC)
    #: The highest level from which the kernel benefits.
    optimization_level: OptimizationLevel = field(default=OptimizationLevel.FULL, metadata=_STATIC)

    @property
    def has_fused_sums(self) -> bool:
        """Whether the kernel may take many sums in one reduction; see `enable_fused_sums`."""
        return self.has_gpu_kernel or self.optimization_level == OptimizationLevel.FUSING

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The batch's shape."""
        if not self.batch_ndim:
            return ()
        shapes = {leaf.shape[: self.batch_ndim] for leaf in jax.tree.leaves(self)}
        return np.broadcast_shapes(*shapes)

    @property
    def size(self) -> int:
        """The number of members."""
        return math.prod(self.shape)

    @property
    def row_count(self) -> int:
        """The length of the row axis."""
        return int(jax.tree.leaves(self.columns)[0].shape[self.batch_ndim])

    @property
    def is_ragged(self) -> bool:
        """Whether the members are ranges of rows in one table."""
        return self.segments is not None and self.segments.start is not None

    def is_shared(self, leaf: Array) -> bool:
        """Whether one copy of `leaf` serves every member."""
        return math.prod(leaf.shape[: self.batch_ndim]) == 1

    def _sum_widths(self, columns: list[Array]) -> int:
        return sum(math.prod(column.shape[self.batch_ndim + 1 :]) for column in columns)

    @property
    def total_width(self) -> int:
        """The elements per row, in all columns."""
        return self._sum_widths(jax.tree.leaves(self.columns))

    @property
    def batched_width(self) -> int:
        """The elements per row, in the columns that differ between members."""
        leaves = jax.tree.leaves(self.columns)
        return self._sum_widths([a for a in leaves if self.is_ragged or not self.is_shared(a)])

    def squeeze(self, leaf: Array) -> Array:
        """A shared leaf without its batch axes."""
        return leaf.reshape(leaf.shape[self.batch_ndim :])

    def take(self, leaf: Array, index: Array) -> Array:
        """The members of `leaf` at a flat `index` into the broadcast batch."""
        if self.batch_ndim == 0:
            return leaf
        indices = get_namespace(index).unravel_index(index, self.shape)
        return leaf[tuple(k * (size > 1) for k, size in zip(indices, leaf.shape, strict=False))]

    def take_increasing(self, leaf: Array, index: Array) -> Array:
        """`take` of NumPy arrays, for a strictly increasing `index`. A range needs no copy."""
        is_flat = self.batch_ndim == 1 or leaf.flags.c_contiguous
        is_range = index[-1] - index[0] == len(index) - 1
        if is_flat and is_range and leaf.shape[: self.batch_ndim] == self.shape:
            return leaf.reshape(self.size, *leaf.shape[self.batch_ndim :])[index[0] : index[-1] + 1]
        return self.take(leaf, index)

    def take_rows(self, column: Array, index: Array, row_count: int) -> Array:
        """`take_increasing` of a column. Segments are padded to `row_count` with the next rows."""
        if self.segments is None or not self.is_ragged:
            return self.take_increasing(column, index)
        rows = self.take(self.segments.start, index)[:, None] + np.arange(row_count)
        return self.squeeze(column)[np.minimum(rows, self.row_count - 1)]

    def get_member(self, index: int) -> tuple[PyTree, PyTree]:
        """Views of one member's columns and `batched_args`."""
        parts = self.columns, self.batched_args, self.segments
        if self.batch_ndim:
            parts = jax.tree.map(lambda leaf: self.take(leaf, index), parts)
        columns, batched_args, segments = parts
        if segments is not None:
            rows = slice(segments.start, segments.start + segments.size)
            columns = jax.tree.map(lambda column: column[rows], columns)
        return columns, batched_args

    def pad_segments(self) -> "Members":
        """The same batch, with every segment padded to the largest."""
        if self.segments is None or not self.is_ragged:
            return self
        rows = self.segments.start[..., None] + np.arange(self.segments.max_size)
        rows = np.minimum(rows, self.row_count - 1)
        columns = jax.tree.map(lambda leaf: self.squeeze(leaf)[rows], self.columns)
        return replace(self, columns=columns, segments=Segments(None, self.segments.size))


def get_row_count(columns: PyTree) -> int:
    """The number of rows in one member's columns."""
    return len(jax.tree.leaves(columns)[0])


class Block(NamedTuple):
    """Some rows of one member. Where `is_data` is false they are padding, with arbitrary values."""

    columns: PyTree
    is_data: Array
    #: Each row's index within its member.
    row_index: Array


class Rows(Protocol):
    """A kernel reads its rows through these methods alone, so it serves any number of rows.

    Every `function` must be module-level, and take the arrays that it needs as `args`.
    """

    @property
    def streamed_row_count(self) -> int:
        """The number of rows if the host streams them, so that results are concrete; else 0."""

    def subsample(self, stride: int) -> "Rows":
        """One row in `stride`."""

    def map(self, function: Callable[..., PyTree], *args: PyTree) -> "Rows":
        """Rows whose blocks are `function(block, *args)`."""

    def sum(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """The sum of `function(block, *args)` over all blocks."""

    def collect(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """The per-row results of `function(block, *args)`, concatenated."""

    def call(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """`function(*args)` as one compiled program: the algebra between two passes."""

    def while_loop(
        self, is_active: Callable[[Carry], Array], body: Callable[[Carry], Carry], carry: Carry
    ) -> Carry:
        """A `while` loop whose body may pass over the rows."""


@dataclass(frozen=True)
class TracedRows:
    """`Rows` that form a single block, inside a trace."""

    block: PyTree
    streamed_row_count = 0

    def subsample(self, stride: int) -> "TracedRows":
        if stride != 1:
            raise ValueError(f"Only streamed rows can be subsampled; got stride={stride}.")
        return self

    def map(self, function: Callable[..., PyTree], *args: PyTree) -> "TracedRows":
        return TracedRows(function(self.block, *args))

    def sum(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        return function(self.block, *args)

    collect = sum

    def call(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        return function(*args)

    def while_loop(
        self, is_active: Callable[[Carry], Array], body: Callable[[Carry], Carry], carry: Carry
    ) -> Carry:
        return jax.lax.while_loop(is_active, body, carry)

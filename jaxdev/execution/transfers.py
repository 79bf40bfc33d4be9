"""Transfers of arrays between the host and a device. On a CPU, aligned arrays need no copy."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, PyTree, is_accelerator, is_on_accelerator, is_traced
from jaxdev.configuration import bind_settings
from jaxdev.execution.compilation import call_compiled
from jaxdev.execution.members import StaticInt
from jaxdev.execution.workers import get_core_count

#: JAX reads a NumPy array without copying only if its address is a multiple of this.
_ALIGNMENT_BYTES = 64
# One thread copies to a GPU at a quarter of the speed that many reach with pieces of 16 MB.
_PIECE_ELEMENTS = 2**21
_MAX_UPLOAD_THREADS = 16


def allocate_aligned(shape: tuple[int, ...], dtype: Any = float) -> Array:
    """An array of zeros that JAX can read without copying."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(byte_count + _ALIGNMENT_BYTES, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT_BYTES
    return memory[offset : offset + byte_count].view(dtype).reshape(shape)


def is_zero_copy(array: Array) -> bool:
    """Whether JAX can read `array` as floats without copying it."""
    is_contiguous = array.dtype == float and array.flags.c_contiguous
    return bool(is_contiguous and array.ctypes.data % _ALIGNMENT_BYTES == 0)


def find_aligned_row(columns: PyTree) -> int | None:
    """The first row from which JAX can read the widest of the `columns` in place, if any."""
    widest_column = max(jax.tree.leaves(columns), key=np.size)
    return next((row for row in range(8) if is_zero_copy(widest_column[row:])), None)


def pad_rows(column: Array, row_count: int) -> Array:
    """An aligned float copy of `column`, with zeros up to `row_count`."""
    buffer = allocate_aligned((row_count, *column.shape[1:]))
    buffer[: len(column)] = column
    return buffer


@functools.cache
def get_host_device(device: Any) -> Any:
    """The CPU instead of an accelerator, unless JAX's CPU backend is disabled."""
    if device.platform != "cpu":
        with contextlib.suppress(RuntimeError):
            return jax.local_devices(backend="cpu")[0]
    return device


def get_accelerator(tree: PyTree) -> Any:
    """The one accelerator that holds some of these arrays, or None."""
    leaves = filter(is_on_accelerator, jax.tree.leaves(tree))
    devices = {device for leaf in leaves for device in leaf.devices()}
    return devices.pop() if len(devices) == 1 else None


def upload(column: Array, device: Any) -> Array:
    """`column` as floats on `device`. It is uncommitted, as a caller's mesh requires."""
    if is_on_accelerator(column):
        return column
    with jax.default_device(device):
        return jax.device_put(np.asarray(column, float))


def get_piece_length(item_size: int) -> int:
    """The power of two nearest to the number of items of `item_size` elements in one upload."""
    return 1 << max(round(math.log2(_PIECE_ELEMENTS / max(item_size, 1))), 0)


@functools.cache
def _get_upload_pool() -> ThreadPoolExecutor:
    """Concurrent dispatch batches share these threads, so the earliest is uploaded first."""
    return ThreadPoolExecutor(min(get_core_count(), _MAX_UPLOAD_THREADS), "jaxdev-upload")


def upload_pieces(
    loaders: Sequence[Sequence[Callable[[], Array]]], device: Any
) -> list[list[Array]]:
    """The result of each of the `loaders` on `device`. Threads call them and upload in parallel."""

    @bind_settings
    def upload_piece(load: Callable[[], Array]) -> Array:
        with jax.default_device(device):
            return jax.device_put(np.asarray(load(), order="C")).block_until_ready()

    futures = [[_get_upload_pool().submit(upload_piece, load) for load in part] for part in loaders]
    try:
        return [[future.result() for future in part] for part in futures]
    finally:
        for future in itertools.chain(*futures):
            future.cancel()


def _concatenate_padded(pieces: list[Array], row_count: StaticInt | None) -> Array:
    joined = jnp.concatenate(pieces)
    if row_count is None:
        return joined
    padding = [(0, 0), (0, row_count - joined.shape[1])] + [(0, 0)] * (joined.ndim - 2)
    return jnp.pad(joined, padding)


def join_pieces(
    pieces: list[Array], length: int, device: Any, row_count: int | None = None
) -> Array:
    """`pieces` as one array of `length` items, whose second axis is padded to any `row_count`.

    Repeats of the last piece fill the array, so that no padding is uploaded.
    """
    pieces = pieces + pieces[-1:] * (length // len(pieces[0]) - len(pieces))
    padded_count = StaticInt(row_count) if row_count and row_count > pieces[0].shape[1] else None
    if len(pieces) == 1 and padded_count is None:
        return pieces[0]
    return call_compiled(_concatenate_padded, pieces, padded_count, device=device)


def upload_padded(columns: PyTree, row_count: int, device: Any) -> PyTree:
    """Columns that `device` can read: padded to `row_count`, unless it holds them already."""
    if get_accelerator(columns) is not None:
        return columns
    if not is_accelerator(device.platform):
        return jax.tree.map(lambda column: pad_rows(column, row_count), columns)

    def load_rows(rows: Array, length: int) -> Array:
        return np.asarray(rows, float) if len(rows) == length else pad_rows(rows, length)

    def split_column(column: Array) -> list[Callable[[], Array]]:
        step = math.gcd(get_piece_length(math.prod(column.shape[1:])), row_count)
        step = row_count if row_count * math.prod(column.shape[1:]) <= _PIECE_ELEMENTS else step
        starts = range(0, max(len(column), 1), step)
        return [functools.partial(load_rows, column[k : k + step], step) for k in starts]

    leaves, structure = jax.tree.flatten(columns)
    pieces = upload_pieces(list(map(split_column, leaves)), device)
    return jax.tree.unflatten(structure, [join_pieces(each, row_count, device) for each in pieces])


def call_at_data(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`function(*args)`, as one compiled program if an accelerator holds some of `args`.

    `function` is module-level, and serves NumPy arrays too.
    """
    device = None if is_traced(args) else get_accelerator(args)
    return function(*args) if device is None else call_compiled(function, *args, device=device)


def download(tree: PyTree, device: Any) -> PyTree:
    """The arrays of `tree`, which `device` computed, as read-only NumPy arrays."""
    if is_accelerator(device.platform):
        return jax.device_get(tree)
    return jax.tree.map(np.asarray, tree)

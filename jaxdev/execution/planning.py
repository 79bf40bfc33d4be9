"""Plan a job: its device, its padding, and its units of work.

A chunk is the members that iterate together under one `vmap`. A block is the rows of one member
that are processed together. A dispatch batch is the chunks or blocks of one call from Python.
"""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxdev.arrays import Array, PyTree, is_accelerator, is_traced
from jaxdev.configuration import get_option
from jaxdev.execution.compilation import OptimizationLevel, get_default_device, has_legacy_emitter
from jaxdev.execution.members import Members
from jaxdev.execution.transfers import find_aligned_row, get_accelerator, get_host_device
from jaxdev.execution.workers import get_thread_count, map_parallel

# The elements per row that a kernel keeps beside its inputs.
_WORKSPACE_WIDTH = 6
# A GPU must have memory for this many copies of the columns that it holds.
_DEVICE_COPY_COUNT = 6
# A CPU fits fewer elements than this in milliseconds, so a GPU would gain little.
_MIN_GPU_ELEMENTS = 2**20
_CPU_CHUNK_ELEMENTS = 2**17
_GPU_CHUNK_ELEMENTS = 2**25
# A fit's fast path, whose workspace is known, has chunks of this fraction of a GPU's memory.
_FAST_PATH_MEMORY_FRACTION = 1 / 16
# The memory of a device that does not report it.
_DEFAULT_DEVICE_BYTES = 2**33
# Smaller results are downloaded at once, which costs less than a program that joins them.
_MIN_DEVICE_RESULT_ELEMENTS = 2**20
# A chunk for few members is smaller than a full one by a power of this.
_CHUNK_SIZE_RATIO = 16
_BLOCK_ELEMENTS = 2**15
_GPU_BLOCK_ELEMENTS = 2**25
_DISPATCH_ELEMENTS = 2**20
# A design that needs no buffer is read in windows this many times larger, of tens of milliseconds.
_LONG_WINDOW_RATIO = 16
# A thread's share of less than this takes about as long as the call from Python.
_MIN_TASK_ELEMENTS = 2**18
_CHUNKS_PER_DISPATCH = 8
# Up to this value of rows * width**2, a job takes less time to run than to compile.
_MAX_SMALL_JOB_COST = 2**23
_MAX_SHORT_MEMBER_ROWS = 1024
_MAX_COLUMN_PADDED_ROWS, _PADDED_COLUMN_COUNT = 1024, 15
_MAX_PARTITION_ELEMENTS = 2**23
_is_fusing_trace = contextvars.ContextVar("is_fusing_trace", default=False)


def get_data_device(members: Members) -> Any:
    """The accelerator that holds the largest of the members' arrays, or None."""
    if members.mesh is not None:
        return None
    return get_accelerator(max(jax.tree.leaves(members), key=np.size))


def select_device(members: Members) -> Any:
    """The device of the mesh, of the data, or of the caller. Else a small job gets the CPU."""
    if members.mesh is not None:
        return members.mesh.local_devices[0]
    device = get_default_device()
    if not is_accelerator(jax.default_backend()):
        return device
    if (data_device := get_data_device(members)) is not None:
        return data_device
    if is_traced(members) or get_option("default_device") is not None:
        return device
    row_count = members.row_count * (1 if members.is_ragged else members.size)
    argument_size = sum(map(np.size, jax.tree.leaves(members.batched_args)))
    is_large = row_count * members.total_width + argument_size >= _MIN_GPU_ELEMENTS
    return device if is_large else get_host_device(device)


def _get_device_memory(device: Any) -> tuple[int, int]:
    """The bytes that JAX may allocate on `device`, and how many of those are free."""
    statistics = device.memory_stats() or {}
    limit = statistics.get("bytes_limit") or _DEFAULT_DEVICE_BYTES
    return limit, limit - statistics.get("bytes_in_use", 0)


def fits_in_device_memory(element_count: int, device: Any) -> bool:
    """Whether `device` is a GPU with free memory for these elements and their working copies."""
    byte_count = _DEVICE_COPY_COUNT * 8 * element_count
    return is_accelerator(device.platform) and byte_count <= _get_device_memory(device)[1]


def keeps_results_on_device(members: Members, device: Any) -> bool:
    """Whether the results of `members` are large, yet leave `device` enough free memory."""
    element_count = members.size * members.device_result_size
    is_large = members.size > 1 and element_count >= _MIN_DEVICE_RESULT_ELEMENTS
    return is_large and members.mesh is None and fits_in_device_memory(element_count, device)


def _floor_power_of_two(value: float) -> int:
    return 1 << (max(int(value), 1).bit_length() - 1)


def _get_row_cost(width: int) -> float:
    return float(width + _WORKSPACE_WIDTH) ** 2


def pad_row_count(row_count: Array, member_count: int, width: int, *, is_ragged: bool) -> Array:
    """The row counts to compile for. A small job is padded more, since compiling dominates it."""
    row_count = np.maximum(row_count, 1)
    exponent = np.ceil(np.log2(row_count)).astype(np.int64)
    even_exponent, step = exponent + exponent % 2, 1 << np.maximum(exponent - 3, 3)
    coarse = 1 << np.maximum(even_exponent, 8)
    fine = 1 << np.maximum(even_exponent, 4) if is_ragged else -(-row_count // step) * step
    is_small = member_count * coarse * _get_row_cost(width) <= _MAX_SMALL_JOB_COST
    return np.where(is_small, coarse, fine)


def merge_buckets(row_counts: Array, width: int) -> Array:
    """Pad short members to the next row count in use, where that costs less than compiling."""
    lengths, counts = np.unique(row_counts, return_counts=True)
    budget = max(_MAX_SMALL_JOB_COST / _get_row_cost(width), (lengths @ counts) / 2)
    for length, next_length in itertools.pairwise(lengths):
        mask = row_counts == length
        if (padding := mask.sum() * (next_length - length)) <= budget:
            row_counts, budget = np.where(mask, next_length, row_counts), budget - padding
    return row_counts


def is_single_short_member(members: Members, row_count: int) -> bool:
    """Whether the job takes far less time to run than to compile."""
    return row_count <= _MAX_SHORT_MEMBER_ROWS and members.size == 1


@contextlib.contextmanager
def allow_fused_sums_in_trace() -> Iterator[None]:
    """Declare that what is traced here will be compiled with `OptimizationLevel.FUSING`."""
    token = _is_fusing_trace.set(True)
    try:
        yield
    finally:
        _is_fusing_trace.reset(token)


def enable_fused_sums(members: Members, shared_args: PyTree = None) -> Members:
    """`members`, whose kernel may take many sums in one reduction if that will be vectorised.

    A GPU always does. On a CPU only XLA's legacy emitter vectorises such a reduction, so jaxdev
    must compile the program itself, with a release of JAX that has that emitter.
    """
    is_tracing = is_traced(members, shared_args)
    if not is_tracing and is_single_short_member(members, members.row_count):
        return members
    device = select_device(members)
    if is_accelerator(device.platform):
        return replace(members, has_gpu_kernel=True)
    can_fuse = (not is_tracing or _is_fusing_trace.get()) and has_legacy_emitter(device)
    return replace(members, optimization_level=OptimizationLevel.FUSING) if can_fuse else members


def _estimate_member_size(members: Members, row_count: int) -> int:
    """The array elements that the kernel needs for one member."""
    if members.workspace_size:
        return members.workspace_size
    width = members.total_width if members.has_private_columns else members.batched_width
    leaves = jax.tree.leaves(members.batched_args)
    argument_size = sum(math.prod(leaf.shape[members.batch_ndim :]) for leaf in leaves)
    return row_count * (width + _WORKSPACE_WIDTH) + 4 * members.total_width**2 + 4 * argument_size


def get_cpu_chunk_size(members: Members, row_count: int) -> int:
    """The members per chunk: as many as fit in a core's cache."""
    count = _CPU_CHUNK_ELEMENTS / _estimate_member_size(members, row_count)
    size = _floor_power_of_two(count)
    if members.workspace_size:
        return size
    if not members.has_private_columns and members.total_width > 2 * members.batched_width:
        # A shared design is read once per chunk, which outweighs the cache misses of a larger one.
        size = max(size, min(64, _floor_power_of_two(16 * count)))
    return min(size, 256)


def get_gpu_chunk_size(
    members: Members, row_count: int, device: Any, count: int, concurrency: int = 1
) -> int:
    """The members per chunk, for `count` members of which `concurrency` chunks are in memory.

    Each iteration launches dozens of kernels and waits for the host, so chunks are large.
    """
    capacity: float = _GPU_CHUNK_ELEMENTS
    if members.has_gpu_kernel and members.has_few_passes:
        limit, free = _get_device_memory(device)
        # A traced program may run at any later time.
        available = limit if is_traced(members) else min(limit, 2 * free)
        capacity = max(capacity, _FAST_PATH_MEMORY_FRACTION * available / (8 * concurrency))
    size = _floor_power_of_two(capacity / _estimate_member_size(members, row_count))
    while size >= _CHUNK_SIZE_RATIO * max(count, 2):
        size //= _CHUNK_SIZE_RATIO
    return size


def get_traced_chunk_size(members: Members, device: Any, count: int) -> int:
    """The members per chunk in one program for the whole batch, of which about `count` run."""
    if not is_accelerator(device.platform):
        return min(members.size, get_cpu_chunk_size(members, members.row_count))
    chunk_count = -(-members.size // get_gpu_chunk_size(members, members.row_count, device, count))
    # The last chunk overlaps the previous one, so equal chunks waste the least.
    return -(-members.size // chunk_count)


def get_chunks_per_dispatch(chunk_size: int, platform: str, *, has_few_passes: bool = False) -> int:
    """Enough chunks to amortise the cost of one call from Python."""
    if is_accelerator(platform) or chunk_size == 1:
        return 1
    return 4 * _CHUNKS_PER_DISPATCH if has_few_passes else _CHUNKS_PER_DISPATCH


def get_dispatch_shape(width: int, platform: str) -> tuple[int, int]:
    """For a streamed member: the blocks per dispatch batch, and the rows per block."""
    row_size = width + _WORKSPACE_WIDTH
    if is_accelerator(platform):
        return 1, _floor_power_of_two(_GPU_BLOCK_ELEMENTS / row_size)
    row_count = max(_floor_power_of_two(_BLOCK_ELEMENTS / row_size), 256)
    # A stride that is a power of two would cause cache conflicts, hence the 8 extra rows.
    return min(max(_DISPATCH_ELEMENTS // (row_count * row_size), 4), 32), row_count + 8


def get_window_shape(columns: PyTree, platform: str) -> tuple[int, int]:
    """`get_dispatch_shape`, enlarged on a CPU if a member's `columns` can be read in place."""
    leaves = jax.tree.leaves(columns)
    block_count, block_size = get_dispatch_shape(sum(a[:1].size for a in leaves), platform)
    long_count = _LONG_WINDOW_RATIO * block_count
    is_long = len(leaves[0]) > (long_count + 1) * block_size and not is_accelerator(platform)
    is_in_place = is_long and find_aligned_row(columns) is not None
    return long_count if is_in_place else block_count, block_size


def split_evenly(count: int, capacity: int, worker_count: int) -> list[int]:
    """The edges of tasks of at most `capacity` items each, which end on all workers together."""
    task_count = min(-(-count // (capacity * worker_count)) * worker_count, count)
    return [k * count // max(task_count, 1) for k in range(task_count + 1)]


def limit_thread_count(thread_count: int, element_count: int) -> int:
    """The threads among which one pass over `element_count` elements is worth dividing."""
    return max(min(thread_count, element_count // _MIN_TASK_ELEMENTS), 1)


def map_slices(work: Callable[[slice], PyTree], length: int, item_size: int) -> list[PyTree]:
    """`work`, a NumPy pass, on slices of `length` items of `item_size` elements, on every core."""
    # Such a pass costs far less per element than a compiled one.
    thread_count = limit_thread_count(get_thread_count("cpu"), length * item_size // 4)
    edges = split_evenly(length, max(_MAX_PARTITION_ELEMENTS // item_size, 1), thread_count)
    return list(map_parallel(work, [slice(*pair) for pair in itertools.pairwise(edges)], "cpu"))


def is_streamed(row_count: Array, member_count: int, width: int, platform: str) -> Array:
    """Whether a member is too long for one block. In a batch, other members occupy the cores."""
    dispatch_rows = math.prod(get_dispatch_shape(width, platform))
    return row_count > dispatch_rows * (2 if member_count < 4 else 8)


def pad_column_count(row_count: int, column_count: int) -> int:
    """The column count to compile for, where a caller expects many and the job is small."""
    width = max(2 * _floor_power_of_two(column_count - 1), 16)
    return width if row_count * _get_row_cost(width) <= _MAX_SMALL_JOB_COST else column_count


def count_padding_columns(members: Members, column_count: int) -> int:
    """The columns to add to one short member in host memory, whose compile time dominates."""
    is_small = members.size == 1 and members.row_count <= _MAX_COLUMN_PADDED_ROWS
    return max(_PADDED_COLUMN_COUNT - column_count, 0) * (is_small and not get_data_device(members))


def fits_in_one_partition(element_count: int) -> bool:
    """Whether an intermediate result of this size needs no partitioning."""
    return element_count <= _MAX_PARTITION_ELEMENTS


def map_partitions(
    work: Callable[[slice], PyTree], length: int, item_size: int, axis: int = 0
) -> PyTree:
    """`work` on slices of `length` items of `item_size` elements, concatenated along `axis`."""
    count = min(length, -(-length * item_size // _MAX_PARTITION_ELEMENTS))
    if count <= 1:
        return work(slice(0, length))
    # Slices of equal length share their compiled code.
    edges = np.arange(count + 1) * length // count
    parts = [work(slice(start, stop)) for start, stop in itertools.pairwise(edges)]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis), *parts)

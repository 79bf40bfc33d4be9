"""Eager calls: copy members into padded dispatch batches, and run those on every core."""

import contextlib
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxdev.arrays import Array, PyTree, is_accelerator
from jaxdev.execution import planning, sharding, transfers
from jaxdev.execution.collectors import DeviceCollector, HostCollector
from jaxdev.execution.compilation import call_compiled
from jaxdev.execution.members import Kernel, Members, Rows, Segments, StaticFunction, get_row_count
from jaxdev.execution.optimization import select_optimization_level
from jaxdev.execution.streaming import DeviceRows, StreamedRows
from jaxdev.execution.traced import run_chunks, run_member
from jaxdev.execution.transfers import allocate_aligned
from jaxdev.execution.uploads import BatchUploader
from jaxdev.execution.workers import get_thread_count, map_parallel, track_progress

_CONCURRENT_GPU_BATCHES = 4
#: Takes the flat indices of some members, and their stacked results.
_Store = Callable[[Array, PyTree], None]


@dataclass(frozen=True)
class EagerJob:
    """One call of `map_members` on concrete arrays."""

    kernel: Kernel
    members: Members
    shared_args: PyTree
    per_row: bool
    single_block: bool
    device: Any

    def run_in_one_block(self, index: int, row_count: int) -> PyTree:
        """The results of the member at `index`, padded to `row_count`."""
        device, (columns, batched_args) = self.device, self.members.get_member(index)
        padded_columns = transfers.upload_padded(columns, row_count, device)
        args = padded_columns, batched_args, get_row_count(columns), self.shared_args
        level = select_optimization_level(self.members, row_count)
        kernel = StaticFunction(self.kernel)
        return call_compiled(run_member, kernel, *args, device=device, level=level)

    def run_in_passes(self, index: int) -> PyTree:
        """The results of the member at `index`. A GPU keeps its rows between passes if they fit."""
        device, (columns, batched_args) = self.device, self.members.get_member(index)
        row_count, width = get_row_count(columns), self.members.total_width
        is_on_device = transfers.get_accelerator(columns) is not None
        host_device, level = transfers.get_host_device(device), self.members.optimization_level
        with contextlib.ExitStack() as stack:
            report = stack.enter_context(track_progress(None, "passes"))
            stack.enter_context(jax.default_device(host_device))
            rows: Rows
            if is_on_device or planning.fits_in_device_memory(row_count * width, device):
                length = int(planning.pad_row_count(row_count, 1, width, is_ragged=False))
                columns = transfers.upload_padded(columns, length, device)
                rows = DeviceRows(columns, device, level, report, row_count)
            else:
                pool = ThreadPoolExecutor(get_thread_count(device.platform), "jaxdev")
                stack.callback(pool.shutdown, cancel_futures=True)
                shape = planning.get_window_shape(columns, device.platform)
                rows = StreamedRows(columns, device, level, report, shape, pool)
            return self.kernel(rows, jax.tree.map(np.asarray, batched_args), self.shared_args)

    def run_single(self) -> PyTree:
        """The results of a batch of one member."""
        members, width, segments = self.members, self.members.total_width, self.members.segments
        row_count = members.row_count if segments is None else segments.max_size
        if not self.single_block and planning.is_streamed(
            row_count, 1, width, self.device.platform
        ):
            results = self.run_in_passes(0)
        else:
            length = int(
                planning.pad_row_count(row_count, 1, width, is_ragged=segments is not None)
            )
            results = self.run_in_one_block(0, length)
        key: Any = (None,) * members.batch_ndim + (slice(row_count) if self.per_row else ...,)
        return jax.tree.map(lambda leaf: np.require(np.asarray(leaf), None, ["W"])[key], results)

    def run_batch(self, where: Array | None, into: PyTree) -> PyTree:
        """The results of the members in `where`, stored in `into` if that is given."""
        members = self.members
        index = np.arange(members.size) if where is None else np.flatnonzero(where)
        row_counts = np.array([members.row_count])
        if members.segments is not None:
            row_counts = members.take(members.segments.size, index)
        keeps_results = planning.keeps_results_on_device(members, self.device)
        if self.per_row and members.segments is not None:
            keeps_results = False
        collector = (DeviceCollector if keeps_results else HostCollector)(
            members.shape, into, int(row_counts.max()) if self.per_row else None, self.device
        )
        counts = self._run_tasks(index, row_counts, collector.store)
        with track_progress(len(index), "models") as report, contextlib.closing(counts):
            for count in counts:
                report(count)
        return collector.join()

    def _run_tasks(
        self, index: Array, row_counts: Array, store: _Store
    ) -> Generator[int, None, None]:
        """Run the members at `index`, and yield the member count of each finished task."""
        members, platform = self.members, self.device.platform
        mesh, size, width = members.mesh, members.size, members.total_width
        worker_count = get_thread_count(platform) if mesh is None else mesh.size
        is_long = planning.is_streamed(row_counts, size, width, platform) & (not self.single_block)
        lengths = planning.pad_row_count(row_counts, size, width, is_ragged=bool(members.segments))
        lengths[~is_long] = planning.merge_buckets(lengths[~is_long], width)
        buckets = []
        for length in np.unique(lengths[~is_long]):
            selected = index[np.broadcast_to(~is_long & (lengths == length), index.shape)]
            bucket = _Bucket(self, int(length), len(selected), store)
            buckets.append((bucket, bucket.split_tasks(selected, worker_count)))
        if mesh is None and len(buckets) > 1:
            # The first task of each bucket compiles its program, so those run concurrently.
            first_tasks = [functools.partial(bucket.run, tasks.pop()) for bucket, tasks in buckets]
            yield from map_parallel(operator.call, first_tasks, platform)
        for bucket, tasks in buckets:
            if mesh is None:
                yield from map_parallel(bucket.run, tasks, platform)
            else:
                yield from bucket.run_on_mesh(tasks, mesh)
        for member in index[np.broadcast_to(is_long, index.shape)]:
            store(member[None], _add_batch_axis(self.run_in_passes(member)))
            yield 1


def _add_batch_axis(results: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[None], results)


def _run_dispatch_batch(
    kernel: StaticFunction, shared_args: PyTree, chunk: Array, batch: Members, count: Array
) -> PyTree:
    """`chunk` is an empty array whose length is the chunk size, which must be static."""
    return run_chunks(kernel, batch, shared_args, len(chunk), count)


class _Bucket:
    """Runs the members of a job that are padded to the same `row_count`."""

    def __init__(self, job: EagerJob, row_count: int, count: int, store: _Store) -> None:
        members, platform = job.members, job.device.platform
        self.job, self.members, self.row_count = job, members, row_count
        self.store, self.uses_accelerator = store, is_accelerator(platform)
        if not self.uses_accelerator:
            self.chunk_size = planning.get_cpu_chunk_size(members, row_count)
        else:
            count = -(-count // (1 if members.mesh is None else members.mesh.size))
            args = members, row_count, job.device, count, _CONCURRENT_GPU_BATCHES
            self.chunk_size = planning.get_gpu_chunk_size(*args)
        self.batch_size = self.chunk_size * planning.get_chunks_per_dispatch(
            self.chunk_size, platform, has_few_passes=members.has_few_passes
        )
        self.level = select_optimization_level(members, row_count)
        chunk = np.empty((self.chunk_size, 0))
        self.shared_inputs = StaticFunction(job.kernel), job.shared_args, chunk
        # Allocating a buffer costs more than copying into it, so each thread keeps one.
        self.buffers = threading.local()
        if self.uses_accelerator and members.mesh is None and self.batch_size > 1:
            self.uploader = BatchUploader(members, row_count, self.batch_size, job.device)

    def split_tasks(self, index: Array, worker_count: int) -> list[Array]:
        """`index` in dispatch batches of whole chunks, small enough to occupy every worker."""
        unit, mesh = self.chunk_size, self.members.mesh
        if self.uses_accelerator:
            # The GPUs of a mesh each take a partial chunk, where one would else take all members.
            unit, worker_count = (unit, 1) if mesh is None else (1, worker_count)
        edges = planning.split_evenly(-(-len(index) // unit), self.batch_size // unit, worker_count)
        return [index[unit * start : unit * stop] for start, stop in itertools.pairwise(edges)]

    def run(self, index: Array) -> int:
        """Run one task, and return its member count."""
        if self.batch_size == 1:
            results = _add_batch_axis(self.job.run_in_one_block(index[0], self.row_count))
        else:
            batch = (
                self.uploader.upload(index) if self.uses_accelerator else self._fill_batch(index)
            )
            args = *self.shared_inputs, batch, len(index)
            results = call_compiled(
                _run_dispatch_batch, *args, device=self.job.device, level=self.level
            )
        self.store(index, results)
        return len(index)

    def run_on_mesh(self, tasks: list[Array], mesh: Any) -> Generator[int, None, None]:
        """Run one task on each device at a time."""
        shared = sharding.replicate_on_mesh(self.shared_inputs, mesh)
        for start in range(0, len(tasks), mesh.size):
            group = tasks[start : start + mesh.size]

            def get_args(k: int, group: list[Array] = group) -> tuple[Members, int]:
                # A device without a task gets another's dispatch batch, with a member count of 0.
                index = group[k % len(group)]
                return self._fill_batch(index), len(index) if k < len(group) else 0

            results = sharding.call_sharded(_run_dispatch_batch, mesh, shared, get_args, self.level)
            for k, index in enumerate(group):
                self.store(index, jax.tree.map(operator.itemgetter(k), results))
                yield len(index)

    def _allocate_batch(self) -> Members:
        members, size, ndim = self.members, self.batch_size, self.members.batch_ndim

        def allocate_column(leaf: Array) -> Array:
            if members.segments is None and members.is_shared(leaf):
                return transfers.pad_rows(members.squeeze(leaf), self.row_count)[None]
            return allocate_aligned((size, self.row_count, *leaf.shape[ndim + 1 :]))

        def allocate_argument(leaf: Array) -> Array:
            if members.is_shared(leaf):
                return members.squeeze(leaf)[None]
            return allocate_aligned((size, *leaf.shape[ndim:]), leaf.dtype)

        row_counts = np.full(1 if members.segments is None else size, members.row_count)
        columns = jax.tree.map(allocate_column, members.columns)
        batched_args = jax.tree.map(allocate_argument, members.batched_args)
        return Members(columns, batched_args, Segments(None, row_counts), 1)

    def _fill_batch(self, index: Array) -> Members:
        if not hasattr(self.buffers, "batch"):
            self.buffers.batch = self._allocate_batch()
        members, batch, count = self.members, self.buffers.batch, len(index)
        if members.segments is not None:
            batch.segments.size[:count] = members.take(members.segments.size, index)

        def fill_column(buffer: Array, leaf: Array) -> None:
            if members.segments is not None or not members.is_shared(leaf):
                rows = members.take_rows(leaf, index, self.row_count)
                buffer[:count, : rows.shape[1]] = rows

        def fill_argument(buffer: Array, leaf: Array) -> None:
            if not members.is_shared(leaf):
                buffer[:count] = members.take_increasing(leaf, index)

        jax.tree.map(fill_column, batch.columns, members.columns)
        jax.tree.map(fill_argument, batch.batched_args, members.batched_args)
        # Copies of a real member pad the last chunk, so that the padding adds no iterations.
        for buffer in jax.tree.leaves(batch):
            if len(buffer) > 1:
                buffer[count : -(-count // self.chunk_size) * self.chunk_size] = buffer[0]
        return batch

"""`Rows` for a very long member: the host runs its kernel, with one compiled call for each pass.

`StreamedRows` reads NumPy columns in blocks, so the data are never copied in full and no compiled
code depends on their length. `DeviceRows` keeps the columns on a GPU between passes.
"""

import functools
import itertools
import math
import operator
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, PyTree, is_accelerator
from jaxdev.configuration import bind_settings
from jaxdev.execution import planning, transfers
from jaxdev.execution.compilation import OptimizationLevel, call_compiled
from jaxdev.execution.members import Block, Carry, StaticFunction, StaticInt, get_row_count
from jaxdev.execution.packing import PackedTree
from jaxdev.execution.transfers import allocate_aligned, download, get_host_device, is_zero_copy
from jaxdev.execution.workers import get_thread_count

#: The functions that `Rows.map` has deferred, each with its arguments.
Stages = tuple[tuple[StaticFunction, tuple[PyTree, ...]], ...]


def _apply_stages(stages: Stages, block: Block) -> PyTree:
    for function, args in stages:
        block = function(block, *args)
    return block


@dataclass(frozen=True)
class HostDrivenRows:
    """The part of `Rows` that does not depend on where the columns are stored."""

    columns: PyTree
    device: Any
    optimization_level: OptimizationLevel
    report_progress: Callable[[int], None]
    stages: Stages = field(default=(), kw_only=True)

    def map(self, function: Callable[..., PyTree], *args: PyTree) -> Self:
        return replace(self, stages=(*self.stages, (StaticFunction(function), args)))

    def call(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        # The algebra between two passes is too small for a GPU, or to repay full optimisation.
        device, level = get_host_device(self.device), OptimizationLevel.BASIC
        return download(call_compiled(function, *args, device=device, level=level), device)

    def while_loop(
        self, is_active: Callable[[Carry], Array], body: Callable[[Carry], Carry], carry: Carry
    ) -> Carry:
        while is_active(carry):
            carry = body(carry)
        return carry


def _collect_pass(columns: PyTree, stride: StaticInt, inputs: PackedTree) -> PyTree:
    row_count, stages = inputs.unpack()
    columns = jax.tree.map(lambda column: column[:: int(stride)], columns)
    row_index = jnp.arange(get_row_count(columns))
    return _apply_stages(stages, Block(columns, row_index * int(stride) < row_count, row_index))


def _sum_pass(*args: PyTree) -> PackedTree:
    return PackedTree.from_tree(_collect_pass(*args))


@dataclass(frozen=True)
class DeviceRows(HostDrivenRows):
    """One row in `stride` of columns on a GPU, whose rows from `row_count` on are padding."""

    row_count: int
    stride: int = 1

    @property
    def streamed_row_count(self) -> int:
        return -(-self.row_count // self.stride)

    def subsample(self, stride: int) -> Self:
        return replace(self, stride=self.stride * stride)

    def sum(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        return self.map(function, *args)._dispatch(_sum_pass).unpack()

    def collect(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        results = self.map(function, *args)._dispatch(_collect_pass)
        return jax.tree.map(lambda rows: rows[: self.streamed_row_count], results)

    def _dispatch(self, function: Callable[..., PyTree]) -> PyTree:
        inputs = PackedTree.from_tree((self.row_count, self.stages))
        args = self.columns, StaticInt(self.stride), inputs
        self.report_progress(1)
        return download(call_compiled(function, *args, device=self.device), self.device)


class _Task(NamedTuple):
    """The rows from `start` to `stop`, in a window of fixed length that begins at row `origin`."""

    origin: int
    start: int
    stop: int


def _make_block_loop(
    window: PyTree, block_size: StaticInt, stages: PackedTree, task: Array
) -> tuple[Array, Array, Callable[[Array], PyTree]]:
    """The range of the blocks of `window` that hold the rows of `task`, and their results."""
    (origin, start, stop), size, functions = task, int(block_size), stages.unpack()
    blocks = jax.tree.map(
        lambda column: column.reshape(len(column) // size, size, *column.shape[1:]), window
    )

    @jax.jit
    def run_block(index: Array) -> PyTree:
        row_index = origin + index * size + jnp.arange(size)
        columns = jax.tree.map(lambda column: column[index], blocks)
        return _apply_stages(functions, Block(columns, row_index < stop, row_index))

    return (start - origin) // size, -((origin - stop) // size), run_block


def _collect_blocks(window: PyTree, block_size: StaticInt, *args: PyTree) -> PyTree:
    first, end, run_block = _make_block_loop(window, block_size, *args)
    count, types = get_row_count(window) // block_size, jax.eval_shape(run_block, first)

    def store_block(index: Array, results: PyTree) -> PyTree:
        return jax.tree.map(
            lambda a, part: a.at[index - first].set(part), results, run_block(index)
        )

    zeros = jax.tree.map(lambda t: jnp.zeros((count, *t.shape), t.dtype), types)
    results = jax.lax.fori_loop(first, end, store_block, zeros)
    return jax.tree.map(lambda a: a.reshape(get_row_count(window), *a.shape[2:]), results)


def _sum_blocks(*args: PyTree) -> PackedTree:
    first, end, run_block = _make_block_loop(*args)

    def add_block(index: Array, sums: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, sums, run_block(index))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(run_block, first))
    return PackedTree.from_tree(jax.lax.fori_loop(first, end, add_block, zeros))


@dataclass(frozen=True)
class StreamedRows(HostDrivenRows):
    """`Rows` over NumPy columns."""

    #: The most blocks in one call from Python, and the rows per block.
    window_shape: tuple[int, int]
    #: Starting threads would take as long as a pass, so all passes share them.
    executor: Executor
    #: Allocating a buffer costs more than copying into it, so buffers are reused.
    buffer_pool: "queue.SimpleQueue[PyTree]" = field(default_factory=queue.SimpleQueue)

    @property
    def streamed_row_count(self) -> int:
        return get_row_count(self.columns)

    def subsample(self, stride: int) -> Self:
        return replace(self, columns=jax.tree.map(lambda column: column[::stride], self.columns))

    def sum(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        parts = self.map(function, *args)._dispatch(_sum_blocks)
        with np.errstate(all="ignore"):
            return functools.reduce(PackedTree.add, (sums for _, sums in parts)).unpack()

    def collect(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        parts = [
            jax.tree.map(operator.itemgetter(slice(task.stop - task.start)), results)
            for task, results in self.map(function, *args)._dispatch(_collect_blocks)
        ]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    def _split_tasks(self) -> list[_Task]:
        """Equal ranges of whole blocks, and the few rows before and after those."""
        (capacity, block_size), row_count = self.window_shape, self.streamed_row_count
        leaves, offset = jax.tree.leaves(self.columns), transfers.find_aligned_row(self.columns)
        block_count = (row_count - (offset or 0)) // block_size
        if offset is None or block_count < capacity:
            offset, block_count, last_origin = 0, -(-row_count // block_size), row_count
        else:
            last_origin = offset + (block_count - capacity) * block_size
        thread_count = planning.limit_thread_count(
            get_thread_count(self.device.platform), sum(map(np.size, leaves))
        )
        edges = planning.split_evenly(block_count, capacity, thread_count)
        edges = [min(offset + edge * block_size, row_count) for edge in edges]
        tasks = [_Task(min(a, last_origin), a, b) for a, b in itertools.pairwise(edges)]
        tasks = [_Task(0, 0, offset), *tasks, _Task(edges[-1], edges[-1], row_count)]
        return [task for task in tasks if task.start < task.stop]

    def _dispatch(self, function: Callable[..., PyTree]) -> Iterator[tuple[_Task, PyTree]]:
        """Each task, in order, with `function` of its window."""
        device, level, size = self.device, self.optimization_level, math.prod(self.window_shape)
        shared_args = StaticInt(self.window_shape[1]), PackedTree.from_tree(self.stages)

        def load_window(task: _Task, column: Array, buffer: Array) -> Array:
            # Only the task's blocks are read, and rows from `stop` on count as padding.
            if len(view := column[task.origin :][:size]) == size and is_zero_copy(view):
                return view
            buffer[task.start - task.origin : task.stop - task.origin] = column[
                task.start : task.stop
            ]
            return buffer

        def run_window(window: PyTree, task: _Task) -> tuple[_Task, PyTree]:
            args = window, *shared_args, np.array(task)
            return task, download(
                call_compiled(function, *args, device=device, level=level), device
            )

        def run_task(task: _Task) -> tuple[_Task, PyTree]:
            if is_accelerator(device.platform):
                rows = jax.tree.map(lambda column: column[task.start : task.stop], self.columns)
                window = transfers.upload_padded(rows, size, device)
                return run_window(window, task._replace(origin=task.start))
            try:
                buffers = self.buffer_pool.get_nowait()
            except queue.Empty:
                buffers = jax.tree.map(
                    lambda a: allocate_aligned((size, *a.shape[1:])), self.columns
                )
            window = jax.tree.map(functools.partial(load_window, task), self.columns, buffers)
            result = run_window(window, task)
            self.buffer_pool.put(buffers)
            return result

        yield from self.executor.map(bind_settings(run_task), self._split_tasks())
        self.report_progress(1)

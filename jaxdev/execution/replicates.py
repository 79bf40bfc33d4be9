"""Run one program on many numbered replicates.

Replicate i is always computed at the same index of the same complete chunk, whose size depends only
on the program. So its result is bitwise independent of the replicate, thread and device counts.
"""

import contextlib
import functools
import threading
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxdev.arrays import Array, is_accelerator
from jaxdev.configuration import Settings, get_settings, with_standard_settings
from jaxdev.execution import sharding, workers
from jaxdev.execution.compilation import OptimizationLevel, call_compiled, get_default_device
from jaxdev.execution.jaxprs import (
    Operation,
    TracedFunction,
    collect,
    evaluate_jaxpr,
    is_key,
    strip_types,
)
from jaxdev.execution.stages import Stage, StagedProgram, Workspace
from jaxdev.execution.transfers import download

#: The index of a runner, and a range of its replicates.
ReplicateTask = tuple[int, range]
#: A task with its results.
TaskResult = tuple[int, range, list[Array]]

#: The duration of a dispatch batch. It amortises the calls from Python, and bounds Ctrl-C's delay.
TARGET_BATCH_SECONDS = 0.5
# On a CPU and on a GPU: the elements in a chunk's largest array, and the replicates in a chunk.
_CPU_CHUNK_LIMITS, _GPU_CHUNK_LIMITS = (2**19, 2**9), (2**25, 2**16)
# The outputs of all stages of one dispatch batch.
_MAX_BATCH_BYTES = 2**26
_MAX_BATCH_CHUNKS = 2**9
_INITIAL_BATCH_CHUNKS = 4
_MAX_RESIDENT_CONSTANT_SIZE = 1024
# One thread keeps a GPU busy while the other waits for its results.
_GPU_THREAD_COUNT = 2
_staging_lock = threading.RLock()
_thread_state = threading.local()


def _select_serial_callback(operation: Operation) -> list[str]:
    """Selects a callback to Python code that takes one replicate at a time."""
    is_vectorized = operation.params.get("vmap_method") in ("broadcast_all", "expand_dims")
    return [operation.name] if operation.is_callback and not is_vectorized else []


def _clip_to_power_of_two(value: int, limit: int) -> int:
    return min(1 << (max(value, 1).bit_length() - 1), limit)


def get_chunk_size(program: TracedFunction, platform: str) -> int:
    """The replicates under one `vmap`. A fit divides them into chunks of its own."""
    if collect(program.jaxpr, _select_serial_callback):
        return 1
    element_count, limit = _GPU_CHUNK_LIMITS if is_accelerator(platform) else _CPU_CHUNK_LIMITS
    return _clip_to_power_of_two(element_count // program.fingerprint.max_array_size, limit)


def _group_constants(program: TracedFunction) -> list[list[int] | int]:
    """The indices of the scalars of each dtype, and the index of each other constant.

    A group is passed as one vector, since each argument of a call costs time under the GIL.
    """
    scalars, others = defaultdict[Any, list[int]](list), list[int]()
    for index, each in enumerate(program.input_types[:-1]):
        (others if each.shape or is_key(each) else scalars[each.dtype]).append(index)
    return [*scalars.values(), *others]


@functools.lru_cache(maxsize=64)
@with_standard_settings
def _build_stages(
    program: TracedFunction, chunk_size: int, platform: str, settings: Settings
) -> tuple[StagedProgram, int]:
    """The stages of a chunk, and the chunks that one call can hold. `settings` keys the cache."""
    groups, types = _group_constants(program), strip_types(program.input_types)

    def run_chunk(*arguments: Array) -> list[Array]:
        *packed, chunk_index = arguments
        values: dict[int, Array] = {}
        for group, array in zip(groups, packed, strict=True):
            if isinstance(group, int):
                values[group] = array
            else:
                values.update(zip(group, jnp.unstack(array), strict=True))
        constants = map(values.get, sorted(values))
        run_replicate = functools.partial(evaluate_jaxpr, program.jaxpr, *constants)
        if chunk_size == 1:
            # Without a `vmap`, a branch that is not taken costs nothing.
            return run_replicate(chunk_index)
        return jax.vmap(run_replicate)(chunk_index * chunk_size + jnp.arange(chunk_size))

    packed_types = [
        types[group]
        if isinstance(group, int)
        else jax.ShapeDtypeStruct((len(group),), types[group[0]].dtype)
        for group in groups
    ]
    stages = StagedProgram(run_chunk, [*packed_types, types[-1]], platform)
    return stages, _clip_to_power_of_two(_MAX_BATCH_BYTES // stages.chunk_bytes, _MAX_BATCH_CHUNKS)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _DispatchBatch:
    """Up to `capacity` chunks, on one device or on each device of a mesh in this process."""

    capacity: int
    mesh: Any

    def run_stage(
        self, stage: Stage, shared: list[Array], batched_args: tuple[Any, ...]
    ) -> list[Array]:
        """`batched_args` are the last three of `Stage.run`, concatenated over the devices."""

        def run_shard(shared: list[Array], batched_args: tuple[Any, ...]) -> list[Array]:
            return stage.run(self.capacity, shared, *batched_args)

        if self.mesh is None:
            return run_shard(shared, batched_args)
        return list(sharding.map_shards(run_shard, self.mesh, (False, True), shared, batched_args))


class ReplicateRunner:
    """Evaluates `program` at `(*constants, index)`, with scalar results, for ranges of `index`."""

    def __init__(self, program: TracedFunction, constants: list[Array], mesh: Any = None) -> None:
        self.program, self.constants, self.mesh = program, constants, mesh
        self.device = get_default_device() if mesh is None else mesh.local_devices[0]
        self.chunk_size = get_chunk_size(program, self.device.platform)
        self.device_count = 1 if mesh is None else mesh.size
        is_cpu_batch = self.chunk_size > 1 and not is_accelerator(self.device.platform)
        chunk_count = _INITIAL_BATCH_CHUNKS if is_cpu_batch else 1
        #: The replicates in a dispatch batch, until their duration is known.
        self.batch_size = chunk_count * self.chunk_size * self.device_count

    def _get_stages(self) -> tuple[StagedProgram, int]:
        with _staging_lock, jax.default_device(self.device):
            platform = self.device.platform
            return _build_stages(self.program, self.chunk_size, platform, get_settings())

    @functools.cached_property
    def _packed_constants(self) -> list[Array]:
        constants, types = self.constants, self.program.input_types
        packed = [
            constants[group]
            if isinstance(group, int)
            else np.array([constants[k] for k in group], types[group[0]].dtype)
            for group in _group_constants(self.program)
        ]
        # Small arrays are transferred once. Cells may share a large one, so it is not copied.
        max_size = _MAX_RESIDENT_CONSTANT_SIZE if self.mesh is None else -1
        return [jax.device_put(a, self.device) if a.size <= max_size else a for a in packed]

    def get_max_batch_size(self) -> int:
        """The replicates that one dispatch batch can hold."""
        return self._get_stages()[1] * self.chunk_size * self.device_count

    def run(self, span: range) -> list[Array]:
        """Each result of the replicates in `span`."""
        size = self.get_max_batch_size()
        starts = range(span.start - span.start % self.chunk_size, span.stop, size)
        parts = [
            self._run_batch(range(max(k, span.start), min(k + size, span.stop))) for k in starts
        ]
        return parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts, strict=True)))

    def _run_batch(self, span: range) -> list[Array]:
        start, offset = divmod(span.start, self.chunk_size)
        count = -(-span.stop // self.chunk_size) - start
        if self.mesh is None:
            results = self._run_stages(np.array([start, count]))
        else:
            results = self._run_on_mesh(start, count)
        return [result.ravel()[offset : offset + len(span)] for result in results]

    def _run_stages(self, bounds: Array, mesh: Any = None) -> list[Array]:
        stages, capacity = self._get_stages()
        batch, level = _DispatchBatch(capacity, mesh), OptimizationLevel.FUSING
        sharded = mesh and NamedSharding(mesh, jax.P(mesh.axis_names))
        bounds = jax.device_put(bounds, sharded or self.device)
        options = {"device": self.device, "level": level, "output_sharding": sharded}

        def run_stage(
            stage: Stage, shared: list[Array], stacked: list[Array], buffers: list[Array]
        ) -> list[Array]:
            if mesh is not None:
                shared = jax.device_put(shared, NamedSharding(mesh, jax.P()))
            args = _DispatchBatch.run_stage, batch, stage, shared, (stacked, bounds, buffers)
            return list(call_compiled(*args, **options, donated_count=len(buffers)))

        # On a CPU a new array costs a page fault for each page, and those serialise the threads.
        workspace: Workspace = {}
        if mesh is None and capacity > 1 and not is_accelerator(self.device.platform):
            owner, workspace = vars(_thread_state).pop("workspace", (None, workspace))
            workspace = (
                workspace if owner == (stages, self.device) else stages.allocate_workspace(capacity)
            )
        results = download(stages.run(run_stage, self._packed_constants, workspace), self.device)
        if workspace:
            _thread_state.workspace = (stages, self.device), workspace
        return list(results)

    def _run_on_mesh(self, start: int, count: int) -> list[Array]:
        """Each process decides on its own fallback paths, so processes exchange only results."""
        devices, shard_size = self.mesh.local_devices, -(-count // self.mesh.size)
        indices = [k for k, device in enumerate(self.mesh.devices.flat) if device in devices]
        offsets = shard_size * np.array(indices)
        bounds = np.stack([start + offsets, np.minimum(shard_size, count - offsets)], 1).ravel()
        results = self._run_stages(bounds, Mesh(self.mesh.devices.flat[indices], ("replicates",)))
        shards = [a.reshape(len(devices), -1, self.chunk_size)[:, :shard_size] for a in results]
        if not sharding.is_multiprocess(self.mesh):
            return shards

        def get_shard(k: int) -> tuple[list[Array]]:
            return ([array[indices.index(k)] for array in shards],)

        return list(sharding.call_sharded(list, self.mesh, (), get_shard))


class TaskSplitter:
    """Splits tasks at chunk boundaries, into parts that take about `target_seconds` each."""

    def __init__(self, runners: Sequence[ReplicateRunner], target_seconds: float) -> None:
        self._runners, self._target_seconds = runners, target_seconds
        #: For each program that has been timed, the replicates that take `target_seconds`.
        self._sizes: dict[TracedFunction, int] = {}
        #: The number of parts that run concurrently.
        self.worker_count = 1

    def record_duration(self, k: int, span: range, seconds: float, max_size: int) -> None:
        """Size the later parts of runner `k`'s program by the duration of `span`."""
        size = int(len(span) * self._target_seconds / max(seconds, 1e-6))
        self._sizes[self._runners[k].program] = min(size, max_size)

    def split(self, tasks: Sequence[ReplicateTask]) -> Iterator[ReplicateTask]:
        """The parts of `tasks`, each sized when it is requested."""
        remaining_count = sum(len(span) for _, span in tasks)
        for k, span in tasks:
            runner, start = self._runners[k], span.start
            unit = runner.chunk_size * runner.device_count
            while start < span.stop:
                size = self._sizes.get(runner.program, runner.batch_size)
                # The last parts are smaller, so that all workers finish together.
                size = min(size, max(remaining_count // (2 * self.worker_count), size // 8))
                stop = start - start % runner.chunk_size + max(size - size % unit, unit)
                part = range(start, min(stop, span.stop))
                remaining_count, start = remaining_count - len(part), part.stop
                yield k, part


def run_locally(
    runners: Sequence[ReplicateRunner], tasks: Sequence[ReplicateTask], pool: Executor | None
) -> Generator[TaskResult, None, None]:
    """The results of `tasks`, one dispatch batch at a time and in any order.

    They run on their mesh if they have one, and else on threads: the `pool`'s, or one per core.
    """
    splitter, mesh = TaskSplitter(runners, TARGET_BATCH_SECONDS), runners[0].mesh

    def run_task(k: int, span: range) -> TaskResult:
        start_time = time.perf_counter()
        results = runners[k].run(span)
        # The processes of a mesh must all choose the same sizes.
        if not sharding.is_multiprocess(mesh):
            seconds = time.perf_counter() - start_time
            splitter.record_duration(k, span, seconds, runners[k].get_max_batch_size())
        return k, span, results

    if mesh is not None:
        yield from (run_task(*task) for task in splitter.split(tasks))
        return
    platform = runners[0].device.platform
    count = _GPU_THREAD_COUNT if is_accelerator(platform) else workers.get_thread_count(platform)
    splitter.worker_count = count
    with contextlib.nullcontext(pool) if pool else ThreadPoolExecutor(count, "jaxdev") as pool:
        yield from workers.map_unordered(pool, run_task, splitter.split(tasks), lambda: 2 * count)

"""Chunks, padding, threads, devices and compilation.

A kernel is written for one member, as `kernel(rows, batched_args, shared_args)`, and `map_members`
runs it on every member of a batch.
"""

from dataclasses import replace

import jax
import numpy as np

from jaxdev.arrays import Array, PyTree, is_traced
from jaxdev.errors import require_members
from jaxdev.execution import planning, traced
from jaxdev.execution.compilation import OptimizationLevel, call_compiled, require_unforked_backend
from jaxdev.execution.eager import EagerJob
from jaxdev.execution.fallback import run_with_fallback
from jaxdev.execution.members import (
    Block,
    Kernel,
    Members,
    Rows,
    Segments,
    StaticFunction,
    StaticInt,
    TracedRows,
)
from jaxdev.execution.planning import allow_fused_sums_in_trace, enable_fused_sums
from jaxdev.execution.sharding import check_mesh
from jaxdev.execution.traced import (
    absorb_vmap,
    enable_regrouping,
    run_regrouping_loop,
    vmap_sequentially,
)
from jaxdev.execution.transfers import call_at_data, download, get_accelerator, upload

__all__ = [
    "Block",
    "Members",
    "OptimizationLevel",
    "Rows",
    "Segments",
    "StaticFunction",
    "StaticInt",
    "TracedRows",
    "absorb_vmap",
    "allow_fused_sums_in_trace",
    "call_at_data",
    "call_compiled",
    "check_mesh",
    "enable_fused_sums",
    "enable_regrouping",
    "get_accelerator",
    "map_members",
    "run_regrouping_loop",
    "run_with_fallback",
    "vmap_sequentially",
]


def map_members(
    kernel: Kernel,
    members: Members,
    shared_args: PyTree = None,
    *,
    per_row: bool = False,
    single_block: bool = False,
    where: Array | None = None,
    into: PyTree = None,
) -> PyTree:
    """Run `kernel` on every member, and stack its results under the batch axes.

    `kernel` must be a module-level function, since it keys the compiled code. With `per_row` its
    results have a leading row axis. With `where`, a mask over the batch, only those members run,
    and the rest keep their results from `into`, which may be overwritten. With `single_block`, a
    member is never streamed. Concrete results are NumPy arrays, unless `members` has a
    `device_result_size`.
    """
    require_unforked_backend()
    require_members(members.shape)
    if is_traced(members, shared_args, where, into):
        return traced.run_traced(kernel, members.pad_segments(), shared_args, where, into)
    if where is not None and not np.any(where):
        return into
    device = planning.get_data_device(members)
    # Results that would exhaust the device are collected on the host, one dispatch batch at a time.
    result_size = members.size * members.device_result_size * (members.size > 1)
    if device is None or not planning.fits_in_device_memory(result_size, device):
        members, device = jax.tree.map(np.asarray, members), None
    else:
        columns = jax.tree.map(lambda column: upload(column, device), members.columns)
        members = replace(members, columns=columns)
    if device is None or members.size == 1:
        job = EagerJob(
            kernel, members, shared_args, per_row, single_block, planning.select_device(members)
        )
        return job.run_single() if members.size == 1 else job.run_batch(where, into)
    members, count = members.pad_segments(), members.size if where is None else np.sum(where)
    chunk_size = StaticInt(planning.get_traced_chunk_size(members, device, int(count)))
    args = StaticFunction(kernel), members, shared_args, where, into, chunk_size
    results = call_compiled(traced.run_traced, *args, device=device)
    if planning.keeps_results_on_device(members, device):
        return results
    return jax.tree.map(np.array, download(results, device))

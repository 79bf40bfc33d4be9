"""`jd.study`: trace every cell, run the missing replicates, and collect their results.

An executor's workers get ranges of replicates, and trace and compile for themselves.
"""

import contextlib
import functools
import os
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdev.arrays import Array, PyTree, as_result
from jaxdev.configuration import apply_settings
from jaxdev.engine.status import emit_fit_warning
from jaxdev.errors import abbreviate_list, require_count, require_x64
from jaxdev.execution import sharding, workers
from jaxdev.execution.compilation import require_unforked_backend
from jaxdev.execution.jaxprs import convert_to_numpy
from jaxdev.execution.replicates import (
    ReplicateRunner,
    ReplicateTask,
    TaskResult,
    TaskSplitter,
    run_locally,
)
from jaxdev.memory import require_memory
from jaxdev.numerics.streams import make_root_key
from jaxdev.studies.checkpoint import Checkpoint, ResultStore, StudyIdentity
from jaxdev.studies.description import CodeDescription
from jaxdev.studies.grid import Grid, format_cell, get_failure_key, list_stored_keys, read_grid
from jaxdev.studies.replicate import StudySpec, TracedReplicate, digest_generator
from jaxdev.studies.result import DataSource, Study

_TARGET_TASK_SECONDS = 1.0
_MAX_TASK_GROWTH = 4
_MIN_PENDING_TASKS = 16
# A forked process inherits both values, and no other process has the first.
_IMPORT_ID, _IMPORT_PID = uuid.uuid4().hex, os.getpid()


def study(
    generate: Callable[..., PyTree],
    analyse: Callable[..., Any],
    grid: Any,
    *,
    replicates: int,
    key: Any = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Any = None,
    mesh: Any = None,
    progress: bool = True,
) -> Study:
    """Run `analyse(generate(key, **cell), **cell)` for many keys in every cell of `grid`.

    Both are written in JAX for one replicate, and get the cell's values as plain Python. `analyse`
    returns a dict of numbers. A result fails, and is left out of the measures that use it, if it is
    NaN or comes from a comparison with NaN. It also fails if it rests on a fit that did not
    converge, or on a diverging coefficient of a separated one, unless `analyse` returns "failed".
    A true "failed" fails every result of the replicate.

    `grid` is a dict of lists, for every combination, or a table or list of dicts with a row per
    cell. A replicate depends only on `key`, its cell's values and its index.

    `checkpoint` is a directory that keeps finished work, from which the same call resumes. The work
    runs on every core, or on a `concurrent.futures` or Dask `executor`, or on a JAX `mesh`.

    >>> import jax, jaxdev as jd
    >>> jd.study(
    ...     lambda key, n: jax.random.normal(key, (n,)),
    ...     lambda data, n: {"mean": data.mean()},
    ...     {"n": [25]},
    ...     replicates=10_000,
    ... ).rmse("mean", truth=0).round(2)
        n  replicates  failed  rmse  rmse_mcse
    0  25       10000       0   0.2        0.0
    """
    require_unforked_backend()
    require_x64()
    replicates = require_count("replicates", replicates)
    _check_options(checkpoint, executor, mesh)
    grid, spec = read_grid(grid), StudySpec(generate, analyse, int(make_root_key(key)))
    spec.require_parameters(grid.rows[0])
    try:
        # A mesh that the caller has set would be traced into every replicate.
        no_mesh = jax.set_mesh(None)
    except ValueError:
        raise TypeError("jd.study compiles its own work. Call it outside jit and vmap.") from None
    with no_mesh, contextlib.ExitStack() as stack:
        traces, store, storage = _prepare_study(spec, grid, replicates, checkpoint)
        tasks = _list_tasks(store, storage, mesh)
        runners = [ReplicateRunner(traced.program, traced.constants, mesh) for traced in traces]
        if executor is None or isinstance(executor, ThreadPoolExecutor):
            stream = run_locally(runners, tasks, executor)
        else:
            stream = _run_on_executor(executor, _serialize(spec, grid), runners, tasks)
        stack.enter_context(contextlib.closing(stream))
        total = sum(len(span) for _, span in tasks)
        report_progress = stack.enter_context(workers.track_progress(total, "replicates"))
        if storage is not None:
            stack.callback(storage.save)
        for cell, span, results in stream:
            columns = dict(zip(traces[cell].columns, results, strict=True))
            (storage or store).record(cell, span, columns)
            if progress:
                report_progress(len(span))
    if storage is not None and storage.replaced_counts:
        items = [f"{count:,} of {name!r}" for name, count in storage.replaced_counts.items()]
        emit_fit_warning(
            f"The checkpoint {checkpoint} was written by another release, so its replicates were "
            f"computed again, and some values changed: {abbreviate_list(items)}. The study has the "
            "new values. The old ones are kept beside them, in files whose names end in '.bak'."
        )
    return _build_study(spec, grid, traces[0].names, store)


def _build_study(spec: StudySpec, grid: Grid, names: tuple[str, ...], store: ResultStore) -> Study:
    columns = {key: as_result(values) for key, values in store.columns.items()}
    arrays, failed = tuple(columns[name] for name in names), columns["failed"]
    failures = {name: columns[get_failure_key(name)] for name in names}
    emit_fit_warning(_describe_failures(failures, failed, grid))
    digests = tuple(digest_generator(spec.generate, spec.context, cell) for cell in grid.rows)
    source = DataSource(spec.generate, spec.context, digests)
    return Study(arrays, failed, failures, names, tuple(grid.rows[0]), grid, spec.root_key, source)


def _describe_failures(failures: Mapping[str, Array], failed: Array, grid: Grid) -> str:
    counts = {name: np.count_nonzero(flags) for name, flags in failures.items()}
    if not (items := [f"{name!r} in {count:,}" for name, count in counts.items() if count]):
        return ""
    worst_cell = grid.rows[np.argmax([np.count_nonzero(flags) for flags in failed])]
    return (
        f"Of {failed.size:,} replicates, some have failed results: {abbreviate_list(items)}; most "
        f"often in the cell {format_cell(worst_cell)}. Each is left out of the measures that use "
        "it, which are then conditional on success. A result fails if it rests on a NaN, on a fit "
        "that did not converge or on a separated coefficient, or if `analyse` returns a true "
        '"failed".'
    )


def _prepare_study(
    spec: StudySpec, grid: Grid, replicates: int, checkpoint: Any
) -> tuple[list[TracedReplicate], ResultStore, Checkpoint | None]:
    """Trace every cell, allocate the results, and load those that `checkpoint` holds."""
    # The code is described first, since tracing may change the variables that the functions use.
    functions = {"generate": spec.generate, "analyse": spec.analyse}
    code = None if checkpoint is None else CodeDescription(functions)
    traces = _trace_cells(spec, grid, replicates)
    keys = list_stored_keys(traces[0].names)
    dtypes = {key: np.result_type(*{traced.dtypes[key] for traced in traces}) for key in keys}
    store = ResultStore(len(traces), replicates, dtypes)
    if code is None:
        return traces, store, None
    identity = StudyIdentity(spec, code, grid, traces)
    return traces, store, Checkpoint(Path(checkpoint), store, identity)


def _check_options(checkpoint: Any, executor: Any, mesh: Any) -> None:
    if checkpoint is not None and not (isinstance(checkpoint, str | os.PathLike) and checkpoint):
        raise TypeError(f"`checkpoint` must be the path of a directory, not {checkpoint!r}.")
    if not (executor is None or isinstance(executor, Executor) or _is_dask_client(executor)):
        raise TypeError(
            "`executor` must be a concurrent.futures.Executor or a dask.distributed.Client, not "
            f"{executor!r}."
        )
    sharding.check_mesh(mesh)
    if executor is not None and mesh is not None:
        raise ValueError("Pass `executor` or `mesh`, not both: each decides where the work runs.")


def _require_result_memory(traced: TracedReplicate, cell_count: int, replicates: int) -> None:
    # The store has one more flag for each replicate, and a measure copies one cell's values.
    row_bytes = 1 + sum(dtype.itemsize for dtype in traced.dtypes.values())
    require_memory(
        replicates * (cell_count * row_bytes + 2 * np.dtype(float).itemsize),
        f"A study with replicates={replicates:,} in each of {cell_count:,} cells",
        "Lower `replicates`, or run fewer cells of `grid` in each call.",
    )


def _trace_cells(spec: StudySpec, grid: Grid, replicates: int) -> list[TracedReplicate]:
    """Every cell's trace, so that an error in any cell is raised before a replicate runs."""
    traces, programs = [], dict[Any, Any]()
    for cell in grid.rows:
        traced = spec.trace(cell)
        if traced.program not in programs:
            _require_result_memory(traced, len(grid.rows), replicates)
            spec.require_deterministic(cell, traced)
        traces.append(traced._replace(program=programs.setdefault(traced.program, traced.program)))
        if traced.columns != traces[0].columns:
            raise ValueError(
                f"`analyse` must return the same names in every cell, but gives {traces[0].names} "
                f"in {format_cell(grid.rows[0])} and {traced.names} in {format_cell(cell)}."
            )
    return traces


def _list_tasks(store: ResultStore, storage: Checkpoint | None, mesh: Any) -> list[ReplicateTask]:
    """The replicates that remain to be computed."""
    missing_spans, stop = store.find_missing_spans(), store.replicates
    if sharding.is_multiprocess(mesh):
        # The processes must make the same calls, though they may have found different files.
        starts = np.array([spans[0].start if spans else stop for spans in missing_spans])
        starts = sharding.gather_from_devices(starts, mesh).min(0).tolist()
        return [(cell, range(start, stop)) for cell, start in enumerate(starts) if start < stop]
    tasks = [(cell, span) for cell, spans in enumerate(missing_spans) for span in spans]
    return tasks if storage is None else storage.order_tasks(tasks)


class _ProgramSummary(NamedTuple):
    """Enough of a cell's program to detect that a worker's differs, on any processor."""

    platform: str
    digest: str
    #: The 1-norm of each constant.
    norms: tuple[float, ...]

    def contradicts(self, other: "_ProgramSummary") -> bool:
        return self.platform == other.platform and not (
            self.digest == other.digest and np.allclose(self.norms, other.norms, 1e-9, 1e-12)
        )


def _summarize_program(runner: ReplicateRunner) -> _ProgramSummary:
    arrays = (np.nan_to_num(abs(convert_to_numpy(a) * 1.0), posinf=0.0) for a in runner.constants)
    norms = tuple(float(array.sum()) for array in arrays)
    return _ProgramSummary(runner.device.platform, runner.program.fingerprint.digest, norms)


@functools.lru_cache(maxsize=1)
def _deserialize(payload: bytes) -> tuple[StudySpec, Grid, dict[int, ReplicateRunner]]:
    """The study and a cache of runners. By now, importing jaxdev has turned on 64-bit mode."""
    spec, grid = pickle.loads(payload)
    return spec, grid, {}


def _run_task(
    payload: bytes, cell: int, span: range, expected: _ProgramSummary, sender_import_id: str
) -> tuple[TaskResult, float, Hashable]:
    """The result of one task, the seconds that it took, and the identity of the worker."""
    if sender_import_id == _IMPORT_ID and os.getpid() != _IMPORT_PID:
        raise RuntimeError(
            "The executor forks its workers, and JAX hangs in a forked process. Use "
            "ProcessPoolExecutor(mp_context=multiprocessing.get_context('spawn'))."
        )
    spec, grid, runners = _deserialize(payload)
    values = grid.rows[cell]
    with apply_settings(spec.context.library_settings):
        if cell not in runners:
            runner = ReplicateRunner(*spec.trace(values)[:2])
            if expected.contradicts(_summarize_program(runner)):
                raise RuntimeError(
                    f"A worker would compute something else in the cell {format_cell(values)}. "
                    "Give it the same versions of JAX and jaxdev, and the same modules and files, "
                    "as this process. A worker imports each module again, and misses later changes."
                )
            runners[cell] = runner
        start_time = time.perf_counter()
        result = cell, span, runners[cell].run(span)
    worker_id = _IMPORT_ID, os.getpid(), threading.get_ident()
    return result, time.perf_counter() - start_time, worker_id


def _serialize(spec: StudySpec, grid: Grid) -> bytes:
    import cloudpickle  # noqa: PLC0415 - only executors need it

    try:
        # The context's `scope_id` keeps a worker from reusing an earlier call's traces.
        return cloudpickle.dumps((spec, grid))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"`generate` and `analyse` cannot be sent to the workers: {error}. Remove open files, "
            "locks and clients from the variables that they use."
        ) from error


def _is_dask_client(executor: Any) -> bool:
    """Whether `executor` is a Dask client, without importing Dask."""
    return hasattr(executor, "get_executor")


def _run_on_executor(
    executor: Any, payload: bytes, runners: Sequence[ReplicateRunner], tasks: list[ReplicateTask]
) -> Generator[TaskResult, None, None]:
    """The results of `tasks` in any order, split to take about `_TARGET_TASK_SECONDS` each."""
    if _is_dask_client(executor):
        # As a task's result, the payload is sent to each worker once and survives a worker's loss.
        payload = executor.submit(bytes, payload, pure=False)
        executor = executor.get_executor(pure=False)
    splitter, worker_ids = TaskSplitter(runners, _TARGET_TASK_SECONDS), set[Hashable]()
    summarize = functools.lru_cache(maxsize=1)(_summarize_program)
    arguments = (
        (payload, cell, span, summarize(runners[cell]), _IMPORT_ID)
        for cell, span in splitter.split(tasks)
    )
    replies = workers.map_unordered(
        executor, _run_task, arguments, lambda: max(_MIN_PENDING_TASKS, 3 * len(worker_ids))
    )
    for (cell, span, results), seconds, worker_id in replies:
        worker_ids.add(worker_id)
        splitter.worker_count = len(worker_ids)
        splitter.record_duration(cell, span, seconds, _MAX_TASK_GROWTH * len(span))
        yield cell, span, results

"""Run tasks on a thread pool or an executor, and show a progress bar for long jobs."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from jaxdev.arrays import is_accelerator
from jaxdev.configuration import bind_settings

Task = TypeVar("Task")
Result = TypeVar("Result")

#: Seconds of work, after the first finished task, before a progress bar appears.
PROGRESS_DELAY_SECONDS = 2.0
# Each thread holds a dispatch batch and its workspace, so this bounds the total memory.
_MAX_THREADS = 32
_MAX_GPU_THREADS = 4


def get_core_count() -> int:
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_thread_count(platform: str) -> int:
    """XLA runs small kernels on one core, and releases the GIL."""
    # For a GPU the threads prepare dispatch batches, which are far larger, while one runs.
    return min(get_core_count(), _MAX_GPU_THREADS if is_accelerator(platform) else _MAX_THREADS)


def map_unordered(
    executor: Executor,
    function: Callable[..., Result],
    tasks: Iterable[tuple[Any, ...]],
    get_max_pending: Callable[[], int],
) -> Generator[Result, None, None]:
    """Yield each `function(*task)` as it completes, with up to `get_max_pending()` submitted."""
    tasks, pending = iter(tasks), set[Future[Result]]()
    if isinstance(executor, ThreadPoolExecutor):
        function = bind_settings(function)
    try:
        while True:
            for task in itertools.islice(tasks, max(get_max_pending() - len(pending), 0)):
                pending.add(executor.submit(function, *task))
            if not pending:
                return
            completed, pending = wait(pending, return_when=FIRST_COMPLETED)
            # Results come before errors, so that the caller can keep them.
            for future in sorted(completed, key=lambda future: future.exception() is not None):
                yield future.result()
    finally:
        for future in pending:
            future.cancel()


def map_parallel(
    function: Callable[[Task], Result], tasks: Sequence[Task], platform: str
) -> Iterator[Result]:
    """Yield `function(task)` for each task, in order."""
    thread_count = min(len(tasks), get_thread_count(platform))
    if thread_count <= 1:
        yield from map(function, tasks)
        return
    pool = ThreadPoolExecutor(thread_count, "jaxdev")
    try:
        yield from pool.map(bind_settings(function), tasks)
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def track_progress(total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """A function that reports finished work. Setting `TQDM_DISABLE=1` hides the bar."""
    bar: Any = None
    completed_count, start_time = 0, None

    def report(amount: int) -> None:
        nonlocal bar, completed_count, start_time
        completed_count += amount
        start_time = start_time or time.monotonic()
        if bar is not None:
            bar.update(amount)
        elif time.monotonic() - start_time >= PROGRESS_DELAY_SECONDS:
            from tqdm import tqdm  # noqa: PLC0415

            bar = tqdm(
                total=total, initial=completed_count, unit=f" {unit}", unit_scale=True, leave=False
            )

    try:
        yield report
    finally:
        if bar is not None:
            bar.close()

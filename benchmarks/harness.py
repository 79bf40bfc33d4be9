"""Time jaxdev and its peers on one job, check that they agree, and format the result."""

import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
TABLE_HEADER = (
    "| job | cold | cached | warm | peers | ratio | must, goal | largest difference |\n"
    "|---|---|---|---|---|---|---|---|"
)
#: In a run with this environment variable only the first calls count, so peers are skipped.
FIRST_CALL_VARIABLE = "JAXDEV_BENCHMARK_FIRST_CALL"
IS_FIRST_CALL_RUN = FIRST_CALL_VARIABLE in os.environ
JOBS = {}
#: A peer that takes longer than this is timed only once.
MAX_REPEATED_SECONDS = 5.0


def register_job(function):
    """Register a generator of table rows under its name."""
    JOBS[function.__name__] = function
    return function


class MissingPeerError(Exception):
    """The peer is not installed."""


@dataclass
class Timing:
    """The best warm time, and the answer that the tools must agree on."""

    seconds: float
    answer: np.ndarray
    first_call_seconds: float = np.nan


def time_call(call, repeat_count=3):
    """Time `call`, which returns NumPy output: once cold, then the best of `repeat_count`."""
    times = []
    for _ in range(1 if IS_FIRST_CALL_RUN else 1 + repeat_count):
        start_time = time.perf_counter()
        answer = np.asarray(call())
        times.append(time.perf_counter() - start_time)
    return Timing(min(times[1:] or times), answer, times[0])


def time_r_code(package, code, *, is_serial, repeat_count=2, **arrays):
    """Time R `code`, whose value is a numeric answer; reading `arrays` is not timed.

    Arrays arrive with their axes reversed, as does the answer: NumPy's (members, n, p) is R's
    (p, n, members). Code with `is_serial` loops over members on one core, so its time is divided
    by the number of cores.
    """
    if shutil.which("Rscript") is None:
        raise MissingPeerError
    with tempfile.TemporaryDirectory() as work_directory:
        lines = [f'if (!suppressMessages(require("{package}"))) quit(status = 9)']
        for name, array in arrays.items():
            np.ascontiguousarray(array, dtype=float).tofile(Path(work_directory, name))
            lines.append(f'{name} <- readBin("{name}", "double", {array.size})')
            if array.ndim > 1:
                lines.append(f"dim({name}) <- c({', '.join(map(str, array.shape[::-1]))})")
        setup, _, work = code.rpartition("# timed")
        lines += [
            setup,
            f"work <- function() {{{work}\n}}",
            'once <- function() system.time(answer <<- work())[["elapsed"]]',
            "seconds <- once()",
            f"for (k in seq_len({repeat_count - 1})) if (seconds < {MAX_REPEATED_SECONDS}) "
            "seconds <- min(seconds, once())",
            "shape <- if (is.null(dim(answer))) length(answer) else dim(answer)",
            'writeBin(as.double(c(seconds, length(shape), rev(shape), answer)), "answer")',
        ]
        Path(work_directory, "peer.R").write_text("\n".join(lines))
        threads = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"} if is_serial else {}
        process = subprocess.run(
            ["Rscript", "peer.R"],
            cwd=work_directory,
            env=os.environ | threads,
            capture_output=True,
            text=True,
            check=False,
        )
        if process.returncode == 9:
            raise MissingPeerError
        if process.returncode:
            raise RuntimeError(process.stderr)
        seconds, ndim, *rest = np.fromfile(Path(work_directory, "answer"))
    shape, answer = rest[: int(ndim)], np.array(rest[int(ndim) :])
    return Timing(
        seconds / (CORE_COUNT if is_serial else 1), answer.reshape([int(size) for size in shape])
    )


def format_duration(seconds):
    """Format `seconds` with three significant digits and a unit."""
    if np.isnan(seconds):
        return ""
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.1 else f"{seconds:.3g} s"


def compute_max_difference(actual, expected):
    """Return the maximum of `abs(actual - expected) / max(abs(expected), 1)`."""
    return np.max(abs(actual - expected) / np.maximum(abs(expected), 1))


def run_benchmark(
    title,
    timing,
    peers,
    *,
    must=None,
    goal=None,
    tolerance=1e-4,
    compute_difference=compute_max_difference,
):
    """Return one table row. `peers` maps names to functions that return a `Timing`."""
    cells, best_peer_seconds, max_difference = [], np.inf, 0.0
    for name, peer in () if IS_FIRST_CALL_RUN else peers.items():
        try:
            peer_timing = peer()
        except (MissingPeerError, ImportError):
            cells.append(f"{name} missing")
            continue
        max_difference = np.maximum(
            max_difference, compute_difference(timing.answer, peer_timing.answer)
        )
        if not max_difference <= tolerance:
            raise AssertionError(
                f"{title}: the answer differs from {name}'s by {max_difference:.1e}"
            )
        cells.append(f"{name} {format_duration(peer_timing.seconds)}")
        best_peer_seconds = min(best_peer_seconds, peer_timing.seconds)
    ratio, has_peer = best_peer_seconds / timing.seconds, np.isfinite(best_peer_seconds)
    must_note = "" if must is None or not has_peer or ratio >= must else " (below must)"
    return format_row(
        title,
        format_duration(timing.first_call_seconds),
        format_duration(timing.seconds),
        ", ".join(cells),
        f"{ratio:.3g}x{must_note}" if has_peer else "",
        "" if must is None else f"{must}, {goal}",
        f"{max_difference:.0e}" if has_peer else "",
    )


def format_row(*cells):
    """Format a table row; missing cells are blank."""
    return "| " + " | ".join([*cells, *[""] * (7 - len(cells))]) + " |"

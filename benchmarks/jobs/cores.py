"""Scaling over cores, and the fraction of a job that no number of cores can shorten."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from unittest import mock

import jax

import jaxdev as jd
from benchmarks.harness import CORE_COUNT, format_duration, format_row, register_job, time_call
from benchmarks.jobs.glm import simulate_data
from benchmarks.jobs.study import generate_logistic_data, run_last_column_test
from jaxdev.execution import collectors, eager, streaming

BASE_CORE_COUNT = 2
DISPATCH_FUNCTIONS = (
    (eager, "call_compiled"),
    (collectors, "download"),
    (streaming, "call_compiled"),
    (streaming, "download"),
)


def make_fit_call(family, *shape, **options):
    X, y = simulate_data(family, *shape, **options)
    return lambda: jd.fit(jd.Model(X, y, family)).coef


def make_study_call():
    arguments = generate_logistic_data, run_last_column_test, {"effect": [0.0, 0.25, 0.5, 0.75]}
    return lambda: jd.study(*arguments, replicates=25_000).rejection_rate()["rejection_rate"]


FITS = {
    "logistic: 20,000 fits, 200 x 5": lambda: make_fit_call(jd.Binomial(), (20_000,), 200, 5),
    "Poisson, one design: 20,000 fits, 500 x 10": lambda: make_fit_call(
        jd.Poisson(), (20_000,), 500, 10, is_shared=True
    ),
    "logistic, one fit of 1,000,000 x 50": lambda: make_fit_call(jd.Binomial(), (), 10**6, 50),
}
CALLS = FITS | {"power study: 100,000 replicates": make_study_call}


def time_on_cores(core_count):
    """The warm time of each of `CALLS`, in a process that may use `core_count` cores and no GPU."""
    cores = sorted(os.sched_getaffinity(0))[:core_count]
    # Libraries size their thread pools at import, so the affinity is set before that.
    code = (
        f"import os; os.sched_setaffinity(0, {cores}); from benchmarks.jobs import cores\n"
        "for make in cores.CALLS.values(): print(cores.time_call(make()).seconds)"
    )
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    return list(map(float, output.split()))


@register_job
def core_scaling():
    """All cores against two, or two against one if there are no more."""
    if not hasattr(os, "sched_setaffinity") or CORE_COUNT == 1:
        yield format_row("core_scaling: needs Linux and several cores")
        return
    base_count = min(BASE_CORE_COUNT, CORE_COUNT - 1)
    times = zip(CALLS, time_on_cores(CORE_COUNT), time_on_cores(base_count), strict=True)
    for title, seconds, base_seconds in times:
        yield format_row(
            f"{title}, {CORE_COUNT} cores",
            "",
            format_duration(seconds),
            f"{base_count} of the cores {format_duration(base_seconds)}",
            f"{base_seconds / seconds:.3g}x",
            "5, 7.5" if CORE_COUNT == 16 else "",
        )


def measure_serial_seconds(call):
    """The CPU time of the calling thread, and that of the workers in calls of compiled code.

    XLA computes on its own threads, so the second is the cost of arguments and results. The lock is
    held for most of it. The workers' NumPy loops release the lock, and are not counted.
    """
    intervals, caller = [], threading.current_thread()

    def add_timer(function):
        def call_timed(*args, **kwargs):
            start_time = time.thread_time()
            result = function(*args, **kwargs)
            if threading.current_thread() is not caller:
                intervals.append(time.thread_time() - start_time)
            return result

        return call_timed

    with contextlib.ExitStack() as stack:
        for module, name in DISPATCH_FUNCTIONS:
            stack.enter_context(mock.patch.object(module, name, add_timer(getattr(module, name))))
        start_time = time.thread_time()
        call()
        return time.thread_time() - start_time, sum(intervals)


def measure_cpu_seconds(call):
    start_time = time.process_time()
    call()
    return time.process_time() - start_time


@register_job
def serial_fraction():
    """On one core the calling thread does the workers' part too, so this needs at least two."""
    for title, make_call in FITS.items():
        with jax.default_device(jax.devices("cpu")[0]):
            timing = time_call(call := make_call(), repeat_count=1)
            total = min(measure_cpu_seconds(call) for _ in range(3))
            serial, locked = min((measure_serial_seconds(call) for _ in range(3)), key=sum)
        fractions = f"{serial / total:.1%} serial and {locked / total:.1%} in dispatch"
        note = f"{fractions}, of {format_duration(total)} of CPU time"
        yield format_row(title, "", format_duration(timing.seconds), note)

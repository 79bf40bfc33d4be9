import atexit
import contextlib
import gc
import os
import tempfile

import jax
import numpy as np
import pytest

# A script, which the search for doctests would run.
collect_ignore = ["studies/on_devices.py"]
os.environ["MPLBACKEND"] = "agg"

# One run's workers and subprocesses share a cache of executables, which starts empty.
if "PYTEST_XDIST_WORKER" not in os.environ:
    CACHE_DIRECTORY = tempfile.TemporaryDirectory(prefix="jaxdev-cache-")
    atexit.register(CACHE_DIRECTORY.cleanup)
    os.environ["JAXDEV_CACHE_DIR"] = CACHE_DIRECTORY.name

# Compiling takes most of the suite's time, and this release can do it a faster way. Each core has
# a worker, so splitting a program among threads only adds work.
if jax.__version__.startswith("0.10."):
    FAST_COMPILE_FLAGS = (
        " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + FAST_COMPILE_FLAGS

# Most tests have long programs and tiny data, so they and their subprocesses skip optimising.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)

# Tracing makes millions of objects, and compiled code needs no record of their source lines.
gc.set_threshold(100_000)
jax.config.update("jax_traceback_in_locations_limit", 0)

# Jobs as light as these stay on the CPU, unless a device is asked for.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_device", jax.devices()[0])


@pytest.fixture
def optimised():
    """Compile as users do, for simulations that take longer to run than to compile."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def rng():
    return np.random.default_rng(20270104)


@pytest.fixture
def compilations():
    """A context manager whose list gains an entry for each program that XLA compiles."""

    @contextlib.contextmanager
    def record():
        events = []

        def listen(event, *_, **__):
            if event.endswith("backend_compile_duration"):
                events.append(event)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield events
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return record

"""The cache of executables: a hit needs every part of the key, and a failure only compiles."""

import errno
import io
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdev as jd
from jaxdev.execution import OptimizationLevel, call_compiled, compilation, disk_cache
from jaxdev.numerics.linalg import restrict_matrix

MATRIX, FREE = np.full((2, 2), 3.0), np.array([True, False])
SCRIPT = """
import jax, jaxdev as jd
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
fit = jd.fit(jd.Model([[0.0], [0.0], [1.0], [1.0]], [1, 3, 7, 9]))
print(len(events) > 0, *fit.coef.round(9))
"""


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXDEV_CACHE_DIR", str(tmp_path))
    clear_memory()
    yield disk_cache.get_cache_directory()
    clear_memory()


def clear_memory():
    compilation._compile.cache_clear()
    disk_cache._compute_code_digest.cache_clear()
    disk_cache._compute_source_digest.cache_clear()


def list_entries(directory):
    return sorted(directory.glob("*.entry"))


@pytest.fixture
def is_compiled(compilations):
    """Run a small function as a new process would, and say whether XLA had to compile it."""

    def run(matrix=MATRIX, **options):
        clear_memory()
        with compilations() as events:
            result = call_compiled(restrict_matrix, matrix, FREE, **options)
        assert_allclose(result, [[3, 0], [0, 1]])
        return bool(events)

    return run


def run_script(**variables):
    command, environment = [sys.executable, "-c", SCRIPT], os.environ | variables
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_a_second_process_neither_traces_nor_compiles(directory):
    concurrent = [run_script(), run_script()]
    assert [process.communicate()[0].split()[1:] for process in concurrent] == [["2.0", "6.0"]] * 2
    assert run_script().communicate()[0].split() == ["False", "2.0", "6.0"]
    assert not directory.stat().st_mode & 0o077


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (jax, "__version__", "0"),
        (jaxlib.version, "__version__", "0"),
        (np, "__version__", "0"),
        (sys, "version", "0"),
        (disk_cache, "_describe_processor", lambda: "another processor"),
        (disk_cache, "_describe_device", lambda _: "another device"),
    ],
)
def test_versions_and_hardware_are_in_the_key(
    owner, name, value, directory, is_compiled, monkeypatch
):
    assert [is_compiled(), is_compiled()] == [True, False]
    monkeypatch.setattr(owner, name, value)
    assert is_compiled()


def test_arguments_flags_and_options_are_in_the_key(directory, is_compiled, monkeypatch):
    assert [is_compiled(), is_compiled()] == [True, False]
    assert is_compiled(MATRIX.astype(np.float32))
    assert is_compiled(MATRIX[:1])
    assert is_compiled(level=OptimizationLevel.MINIMAL)
    with jax.threefry_partitionable(False):
        assert is_compiled()
    with jax.legacy_prng_key("warn"):
        assert is_compiled()
    monkeypatch.setenv(
        "XLA_FLAGS", os.environ.get("XLA_FLAGS", "") + " --xla_dump_max_hlo_modules=9"
    )
    assert is_compiled()


def test_source_code_is_in_the_key(directory, is_compiled, monkeypatch, tmp_path):
    package = shutil.copytree(Path(jd.__file__).parent, tmp_path / "copy")
    monkeypatch.setattr(disk_cache, "_PACKAGE_DIRECTORY", package)
    # A file that changed after the import may not be the code that runs, so nothing is stored.
    assert is_compiled()
    assert not list_entries(directory)
    monkeypatch.setattr(disk_cache, "_IMPORT_TIME_NS", time.time_ns() + 10**12)
    assert [is_compiled(), is_compiled()] == [True, False]
    (package / "families" / "counts.py").write_text("")
    assert is_compiled()


def test_static_arguments_are_in_the_key():
    families = [
        jd.Binomial(),
        jd.Binomial("probit"),
        jd.QuasiBinomial(),
        jd.NegativeBinomial(),
        jd.NegativeBinomial(2.0),
        jd.Multinomial(3),
        jd.Multinomial(4),
        jd.Psychometric(lapse=jd.bounded(0.02, 0.0, 0.1)),
        jd.Psychometric(lapse=jd.bounded(0.02, 0.0, 0.2)),
    ]
    descriptions = {repr(disk_cache._describe(jax.tree.structure(f), [])) for f in families}
    assert len(descriptions) == len(families)


def test_a_user_function_is_keyed_by_its_computation(directory, compilations):
    def estimate(power):
        clear_memory()
        with compilations() as events:
            result = jd.mle(lambda mean, y: -((y**power - mean) ** 2), 0.0, np.array([1.0, 3.0]))
        return round(float(result.params), 9), bool(events)

    assert [estimate(power) for power in (1, 2, 1)] == [(2, True), (5, True), (2, False)]


def test_no_array_of_the_user_is_stored(directory, rng):
    table, y = rng.uniform(1, 2, 8), rng.uniform(1, 2, 8)
    link = jd.Link(lambda eta: eta * jnp.max(table + 0 * eta))
    jd.fit(jd.Model(y[:, None], y[::-1], jd.Gaussian(link)))
    jd.mle(lambda mean, y: -((y * table - mean) ** 2), 0.0, y)
    jd.mle(jax.jit(lambda mean, y: -((y + table - mean) ** 2)), 0.0, y)
    ruled = jax.custom_jvp(lambda x: x)
    ruled.defjvps(lambda tangent, _, x: tangent * jnp.max(jnp.minimum(table + 0 * x, 1.0)))
    jd.mle(lambda mean, y: -((y - ruled(mean)) ** 2), 0.0, y)
    content = b"".join(path.read_bytes() for path in list_entries(directory))
    assert content
    assert not any(value.tobytes() in content for value in (*table, *y))


def test_a_program_with_a_host_callback_is_not_stored(directory):
    def analyse(y, mean):
        shape = jax.ShapeDtypeStruct((), float)
        return {"y": jax.pure_callback(np.negative, shape, y, vmap_method="broadcast_all")}

    study = jd.study(
        lambda key, mean: mean + 0 * jax.random.normal(key), analyse, {"mean": [1.0]}, replicates=2
    )
    assert_allclose(study["y"], -1)
    assert not list_entries(directory)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b"x" + b[100:]]
)
def test_a_damaged_entry_is_replaced(damage, directory, is_compiled):
    is_compiled()
    (path,) = list_entries(directory)
    path.write_bytes(damage(path.read_bytes()))
    assert [is_compiled(), is_compiled()] == [True, False]


def test_a_full_disk_leaves_no_file(directory, is_compiled, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    assert [is_compiled(), is_compiled()] == [True, True]
    assert not list(directory.iterdir())


def test_an_unusable_or_disabled_directory_only_compiles(directory, is_compiled, monkeypatch):
    assert is_compiled()
    directory.chmod(0o777)
    assert is_compiled()
    for root in ("", str(list_entries(directory)[0] / "below_a_file")):
        monkeypatch.setenv("JAXDEV_CACHE_DIR", root)
        assert [is_compiled(), is_compiled()] == [True, True]


def test_the_least_recently_used_entry_is_evicted(directory, is_compiled, monkeypatch):
    is_compiled()
    is_compiled(MATRIX[:1])
    for path in list_entries(directory):
        os.utime(path, (1, 1))
    assert not is_compiled()
    size = max(path.stat().st_size for path in list_entries(directory))
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 2.5 * size)
    is_compiled(MATRIX[:, :1])
    assert len(list_entries(directory)) == 2
    assert [is_compiled(), is_compiled(MATRIX[:1])] == [False, True]


def test_a_slow_compilation_is_announced_on_a_terminal_only(monkeypatch):
    monkeypatch.setattr(compilation, "ANNOUNCEMENT_DELAY_SECONDS", 0.15)
    for is_terminal in (True, False):
        stream = io.StringIO()
        stream.isatty = lambda is_terminal=is_terminal: is_terminal
        monkeypatch.setattr(sys, "stderr", stream)
        with compilation._announce_slow_compilation():
            time.sleep(0.6)
        assert ("compiling" in stream.getvalue()) == is_terminal

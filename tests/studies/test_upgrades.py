"""Checkpoints of format version 1 open, resume and migrate.

jaxdev 0.1.0 wrote each directory in `FIXTURES` from the source of the same name. Never write them
again. "fits" holds 30 replicates of one cell, and replicates 0 to 9 and 20 to 29 of the other.
"""

import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from example_study import FAILURE_WARNING
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

import jaxdev as jd
from jaxdev.studies import checkpoint, files

pytestmark = pytest.mark.filterwarnings(f"ignore:{FAILURE_WARNING}")

FIXTURES = Path(__file__).parents[1] / "data" / "study_v1_failures"
SOURCES = {
    "fits": """
import os, jax, jax.numpy as jnp
grid = {"rate": [0.3, 0.5]}
def generate(key, rate):
    return jax.random.bernoulli(key, rate, (3,))
def analyse(y, rate):
    fit = jd.mle(lambda log_rate, y: y * log_rate - jnp.exp(log_rate), 0.0, y)
    loglik = fit.loglik + float(os.environ.get("STUDY_SHIFT", 0))
    return {"log_rate": fit.params, "loglik": loglik, "total": y.sum()}
""",
    "flags": """
import os, jax, jax.numpy as jnp
grid = {"n": [3]}
def generate(key, n):
    return jax.random.normal(key, (n,)) + float(os.environ.get("STUDY_SHIFT", 0))
def analyse(data, n):
    roots = jnp.sqrt(data)
    results = {"root": roots[0], "hidden": (roots < 1)[1], "second": data[1], "third": data[2]}
    return results | {"failed": data[2] > 1}
""",
}


def run_source(name, directory, replicates=30):
    scope = {"jd": jd}
    exec(SOURCES[name], scope)
    arguments = scope["generate"], scope["analyse"], scope["grid"]
    return jd.study(*arguments, replicates=replicates, checkpoint=directory)


def copy_fixture(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


def read_files(directory, pattern="*"):
    return {path.name: path.read_bytes() for path in directory.glob(pattern)}


def assert_values_kept(stored, directory):
    """Every row of the table `stored` is in the checkpoint, with the same bits."""
    columns = [name for name in stored if not name.endswith("failed")]
    kept = jd.read_checkpoint(directory).merge(stored[columns[:2]])
    assert_frame_equal(kept[columns], stored[columns], check_exact=True)


def test_version_1_opens_with_the_failures_that_it_knows():
    table = jd.read_checkpoint(FIXTURES / "flags")
    assert len(table) == 30
    assert_array_equal(table["failed"], table["root"].isna() | (table["third"] > 1))
    assert_array_equal(table["third_failed"].isna(), table["failed"])
    assert_array_equal(table["root_failed"].fillna(False), table["root"].isna())


@pytest.mark.parametrize("replicates", [15, 30, 45])
@pytest.mark.parametrize("name", SOURCES)
def test_version_1_resumes_with_a_failure_for_each_result(tmp_path, name, replicates):
    directory = copy_fixture(name, tmp_path)
    stored = jd.read_checkpoint(directory)
    study = run_source(name, directory, replicates)
    if name == "fits":
        expected = {"log_rate": study["total"] == 0, "loglik": study["total"] < 0}
    else:
        is_dropped = study["third"] > 1
        expected = {"third": is_dropped, "hidden": is_dropped | (study["second"] < 0)}
    for result, failed in expected.items():
        assert_array_equal(study.failures[result], failed, result)
    assert_values_kept(stored, directory)
    if replicates >= 30:
        assert {file.header["version"] for file in files.read_files(directory)} == {2}
        assert_frame_equal(jd.read_checkpoint(directory), study.table(), check_exact=True)


@pytest.mark.parametrize("step_count", range(4))
def test_interrupted_migration_loses_nothing(tmp_path, monkeypatch, step_count):
    directory = copy_fixture("fits", tmp_path)
    stored, steps = jd.read_checkpoint(directory), iter(range(step_count))

    def limit_calls(method):
        def call(path, *args, **options):
            if (path.suffix == ".npz" or args) and next(steps, None) is None:
                raise KeyboardInterrupt
            return method(path, *args, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, limit_calls(getattr(Path, name)))
        with pytest.raises(KeyboardInterrupt):
            run_source("fits", directory)
    assert_values_kept(stored, directory)
    study = run_source("fits", directory)
    assert_values_kept(stored, directory)
    assert_frame_equal(jd.read_checkpoint(directory), study.table(), check_exact=True)


def test_fits_that_an_upgrade_changes_are_replaced_after_a_backup(tmp_path, monkeypatch):
    directory = copy_fixture("fits", tmp_path)
    original = read_files(directory)
    monkeypatch.setenv("STUDY_SHIFT", "1")
    with pytest.warns(jd.FitWarning, match="some values changed: 50 of 'loglik'"):
        study = run_source("fits", directory)
    assert_frame_equal(study.summary(), run_source("fits", None).summary())
    assert set(read_files(directory, "*.bak").values()) == set(original.values())


def test_changed_values_without_fits_are_refused(tmp_path, monkeypatch):
    directory = copy_fixture("flags", tmp_path)
    monkeypatch.setenv("STUDY_SHIFT", "1")
    with pytest.raises(ValueError, match="different study: replicate"):
        run_source("flags", directory)
    assert read_files(directory) == read_files(FIXTURES / "flags")


def test_failed_value_that_is_now_nan_is_not_restored(tmp_path, monkeypatch):
    def analyse(data, n):
        is_failed = data[0] > 0
        return {"value": jnp.where(is_failed, float(os.environ["FILL"]), 1), "failed": is_failed}

    def run_study():
        return jd.study(generate, analyse, {"n": [3]}, replicates=30, checkpoint=tmp_path)

    def generate(key, n):
        return jax.random.normal(key, (n,))

    monkeypatch.setenv("FILL", "0.99")
    run_study()
    monkeypatch.setenv("FILL", "nan")
    monkeypatch.setattr(checkpoint, "__version__", "99.0")
    study = run_study()
    assert study.failed.any()
    assert_array_equal(jnp.isnan(study["value"]), study.failed)

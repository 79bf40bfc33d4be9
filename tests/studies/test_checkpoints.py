"""Checkpoints: resuming after any interruption, and distinguishing one study from another."""

import errno
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from example_study import FAILURE_WARNING, run_example, use_small_batches
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import jaxdev as jd
from jaxdev.arrays import call_on_host
from jaxdev.execution import workers
from jaxdev.execution.replicates import ReplicateRunner
from jaxdev.studies import checkpoint, files
from jaxdev.studies.description import fingerprint_callbacks

pytestmark = pytest.mark.filterwarnings(f"ignore:{FAILURE_WARNING}")

TESTS = Path(__file__).parent
SOURCE = """
import os, jax, jaxdev as jd
SCALE = 2.0
CENTRES = {"low": 0.0}
def helper(x):
    return SCALE * x
def generate(key, kind):
    return CENTRES[kind] + helper(jax.random.uniform(key, (3,)))
def make(alpha):
    def analyse(data, kind):
        return {"top": data.max() + float(os.environ.get("HIDDEN", 0)), "small": data[0] < alpha}
    return analyse
study = jd.study(generate, make(0.05), {"kind": list(CENTRES)}, replicates=40, checkpoint=directory)
"""


def run_source(source, directory):
    names = {"directory": directory}
    exec(source, names)
    return names["study"]


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_uninterrupted(study, **options):
    assert_frame_equal(study.table(), run_example(**options).table(), check_exact=True)


@pytest.fixture
def computed_lengths(monkeypatch):
    """The lengths of the ranges of replicates that are computed."""
    lengths, original = [], ReplicateRunner.run

    def run_and_count(self, span):
        lengths.append(len(span))
        return original(self, span)

    monkeypatch.setattr(ReplicateRunner, "run", run_and_count)
    return lengths


def test_finished_work_is_reused(tmp_path, computed_lengths):
    larger_grid = {"shift": [2.0, 1.0, 0.5, 0.0], "n": [6]}
    for options, new in [
        ({"replicates": 700}, 3 * 700),
        ({"replicates": 3000}, 3 * 2300),
        ({"replicates": 10, "grid": larger_grid}, 10),
        ({"replicates": 3000, "grid": {"n": 6, "shift": 1}}, 0),
        ({"replicates": 3000, "grid": larger_grid}, 2990),
    ]:
        computed_lengths.clear()
        study = run_example(checkpoint=tmp_path, **options)
        assert sum(computed_lengths) == new
        assert_uninterrupted(study, **options)
    assert len(read_directory(tmp_path)) == 4


def test_callbacks_of_jaxdev_leave_no_fingerprint():
    jaxpr = jax.make_jaxpr(lambda x: call_on_host(np.negative, jax.ShapeDtypeStruct((), float), x))(
        1.0
    )
    assert "pure_callback" in str(jaxpr)
    assert not fingerprint_callbacks(jaxpr)


def test_a_killed_study_resumes(tmp_path, computed_lengths, monkeypatch):
    use_small_batches(monkeypatch.setattr)
    # The process dies with its fifth file written but not yet committed.
    script = """if True:
        import os, sys, itertools, pathlib, signal, example_study
        from jaxdev.studies import checkpoint
        checkpoint.SAVE_INTERVAL_SECONDS = 0
        example_study.use_small_batches()
        writes, rename = itertools.count(1), pathlib.Path.replace
        def replace(path, to):
            if path.suffix == ".tmp" and next(writes) == 5:
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
            return rename(path, to)
        pathlib.Path.replace = replace
        example_study.run_example(checkpoint=sys.argv[1])
    """
    assert subprocess.run(
        [sys.executable, "-c", script, tmp_path], cwd=TESTS, check=False
    ).returncode
    stored = len(jd.read_checkpoint(tmp_path))
    study = run_example(checkpoint=tmp_path)
    assert 0 < stored == 15_000 - sum(computed_lengths) < 15_000
    assert_uninterrupted(study)
    assert_frame_equal(jd.read_checkpoint(tmp_path), study.table(), check_exact=True)


def test_a_full_disk_stops_the_study_and_loses_nothing(tmp_path, monkeypatch):
    use_small_batches(monkeypatch.setattr)
    remaining_writes, save = iter(range(30)), np.save

    def save_until_full(*args, **options):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(np, "save", save_until_full)
        with pytest.raises(OSError, match="cannot be written: No space"):
            run_example(checkpoint=tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".npz"}
    assert_uninterrupted(run_example(checkpoint=tmp_path))


def test_an_interrupt_saves_what_is_finished(tmp_path, monkeypatch):
    def interrupt(**_):
        raise KeyboardInterrupt

    use_small_batches(monkeypatch.setattr)
    monkeypatch.setattr(workers, "PROGRESS_DELAY_SECONDS", 0.0)
    monkeypatch.setattr("tqdm.tqdm", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_example(checkpoint=tmp_path)
    assert 0 < len(jd.read_checkpoint(tmp_path)) < 5000


def test_corrupt_files_are_recomputed(tmp_path, rng):
    options = {"replicates": 20, "grid": {"n": 6, "shift": 0.0}}
    expected = run_example(checkpoint=tmp_path, **options).table()
    (path,) = tmp_path.iterdir()
    original = path.read_bytes()
    for offset in [0, len(original) - 1, *rng.integers(len(original), size=12)]:
        flipped = original[:offset] + bytes([original[offset] ^ 0x10]) + original[offset + 1 :]
        for corrupt in (original[:offset], flipped):
            path.write_bytes(corrupt)
            actual = run_example(checkpoint=tmp_path, **options).table()
            assert_frame_equal(actual, expected, check_exact=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("replicates=40", "replicates=40, key=1", "its `key` differs"),
        ("SCALE = 2.0", "SCALE = 3.0", "`generate.helper.SCALE` was 2.0 and is now 3.0"),
        ("make(0.05)", "make(0.050001)", "`analyse.alpha` was 0.05 and is now 0.050001"),
        ("SCALE * x", "SCALE + x", "the code of `generate.helper` has changed"),
        ("data.max()", "data.min()", "the code of `analyse` has changed"),
        ('{"low": 0.0}', '{"high": 1.0}', "`generate.CENTRES` was {'low': 0.0}"),
        ('"top"', '"peak"', "its results are"),
        ("kind", "sort", "its grid has the columns"),
        ("SCALE = 2.0", "SCALE = 2.0; os.environ['HIDDEN'] = '1'", "replicate 0 .* gave 'top'"),
    ],
)
def test_another_study_is_refused(tmp_path, monkeypatch, old, new, message):
    monkeypatch.setenv("HIDDEN", "0")
    run_source(SOURCE, tmp_path)
    before = read_directory(tmp_path)
    with pytest.raises(ValueError, match=f"different study: .*{message}"):
        run_source(SOURCE.replace(old, new), tmp_path)
    assert read_directory(tmp_path) == before


def test_a_hidden_change_to_one_replicate_in_hundreds_is_refused(tmp_path, monkeypatch):
    source = SOURCE.replace("data.max() + float", "data.max().clip(max=float")
    source = source.replace('"HIDDEN", 0))', '"HIDDEN")))').replace("=40", "=400")
    monkeypatch.setenv("HIDDEN", "2")
    second = np.sort(run_source(source, tmp_path)["top"][0])[-2]
    monkeypatch.setenv("HIDDEN", str(second))
    with pytest.raises(ValueError, match="gave 'top'"):
        run_source(source, tmp_path)


def test_a_study_that_arrives_later_is_not_overwritten(tmp_path, monkeypatch):
    other_study = run_example(checkpoint=tmp_path / "other", key=1, replicates=20)
    original = ReplicateRunner.run

    def run_after_other_study(self, span):
        shutil.copytree(tmp_path / "other", tmp_path / "shared", dirs_exist_ok=True)
        return original(self, span)

    monkeypatch.setattr(ReplicateRunner, "run", run_after_other_study)
    with pytest.raises(ValueError, match="different study: its `key` differs"):
        run_example({"n": 6, "shift": 0.0}, checkpoint=tmp_path / "shared", replicates=20)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    assert_frame_equal(jd.read_checkpoint("~/shared"), other_study.table())


def test_one_of_two_concurrently_writing_studies_raises(tmp_path, monkeypatch):
    options, commit_file = {"grid": {"n": 6, "shift": 0.0}, "replicates": 20}, files.commit_file

    def run_after_other_study(*args):
        monkeypatch.setattr(files, "commit_file", commit_file)
        with pytest.raises(ValueError, match="different study: its `key` differs"):
            run_example(checkpoint=tmp_path, key=1, **options)
        run_example(checkpoint=tmp_path, **options | {"replicates": 30})
        return commit_file(*args)

    monkeypatch.setattr(files, "commit_file", run_after_other_study)
    run_example(checkpoint=tmp_path, **options)
    assert_frame_equal(
        jd.read_checkpoint(tmp_path), run_example(**options | {"replicates": 30}).table()
    )


def test_a_reader_follows_a_file_that_is_merged_meanwhile(tmp_path, monkeypatch):
    options, read = {"grid": {"n": 6, "shift": 0.0}, "checkpoint": tmp_path}, files._read_file
    run_example(replicates=20, **options)

    def read_after_merge(path):
        monkeypatch.setattr(files, "_read_file", read)
        run_example(replicates=30, **options)
        return read(path)

    monkeypatch.setattr(files, "_read_file", read_after_merge)
    assert len(jd.read_checkpoint(tmp_path)) == 30


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("def helper(x):", '# A comment.\n\ndef helper(x: float):\n    """A docstring."""'),
        ("data", "sample"),
        ("    return SCALE * x", "    print(x.shape)\n    return SCALE * x"),
        ('{"low": 0.0}', '{"low": 0.0, "high": 5.0}'),
    ],
)
def test_a_harmless_edit_is_accepted(tmp_path, old, new):
    first = run_source(SOURCE, tmp_path / "here")
    before = read_directory((tmp_path / "here").rename(tmp_path / "moved"))
    second = run_source(SOURCE.replace(old, new), tmp_path / "moved")
    assert_frame_equal(second.table()[:40], first.table(), check_exact=True)
    assert read_directory(tmp_path / "moved").items() >= before.items()


def test_a_newer_format_and_a_regular_file_are_rejected_unchanged(tmp_path):
    path = tmp_path / f"{'0' * 16}-0-1.npz"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("study.json", json.dumps({"format": "jaxdev study", "version": 3}))
    with pytest.raises(ValueError, match=r"version 3 .* Upgrade jaxdev"):
        run_example(checkpoint=tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        run_example(checkpoint=path)
    assert list(tmp_path.iterdir()) == [path]


def test_version_1_still_opens_and_resumes(tmp_path):
    """The fixture was written by jaxdev 0.1.0 from `SOURCE`. Never write it again."""
    directory = shutil.copytree(TESTS.parent / "data" / "study_v1", tmp_path / "study")
    (path,) = directory.iterdir()
    with np.load(path, allow_pickle=False) as file:
        header, top = json.loads(file["study.json"]), file["top"]
    assert (header["version"], header["cell"], header["stop"]) == (1, {"kind": "low"}, 40)
    assert jd.read_checkpoint(directory)["top"].tolist() == top.tolist()
    with pytest.raises(ValueError, match=r"`generate.helper.SCALE` was 2.0"):
        run_source(SOURCE.replace("2.0", "3.0"), directory)
    longer = SOURCE.replace("replicates=40", "replicates=60")
    resumed = run_source(longer, directory)["top"][0]
    assert resumed[:40].tolist() == top.tolist()
    assert_allclose(resumed, run_source(longer, None)["top"][0], rtol=1e-14)

"""Executors, meshes and several processes give the result of one process."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import example_study
import jax
import pytest
from example_study import FAILURE_WARNING, run_example
from pandas.testing import assert_frame_equal

import jaxdev as jd
from jaxdev.studies import checkpoint

pytestmark = pytest.mark.filterwarnings(f"ignore:{FAILURE_WARNING}")

SCRIPT = Path(__file__).with_name("on_devices.py")


@pytest.mark.slow
def test_process_pool_matches_local_run(monkeypatch):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        study = jd.study(
            lambda key, n, shift: example_study.generate(key, shift=shift, n=n),
            example_study.analyse,
            example_study.GRID,
            replicates=5000,
            executor=pool,
        )
        assert_frame_equal(study.table(), run_example().table(), check_exact=True)
        with jax.threefry_partitionable(False):
            assert_frame_equal(
                run_example(executor=pool).table(), run_example().table(), check_exact=True
            )
        monkeypatch.setattr(example_study, "SCALE", 2.0)
        with pytest.raises(RuntimeError, match="worker would compute something else"):
            run_example(executor=pool)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forking_pool_is_refused_instead_of_hanging():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with pool, pytest.raises(RuntimeError, match=r"get_context\('spawn'\)"):
        run_example(executor=pool)


@pytest.mark.slow
def test_dask_study_survives_a_killed_worker(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    expected, record, remaining_counts = (
        run_example(replicates=60_000).table(),
        checkpoint.ResultStore.record,
        [],
    )
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        process_ids = client.run(os.getpid)

        def record_and_kill_worker(self, *task_result):
            record(self, *task_result)
            if not remaining_counts:
                remaining_counts.append((~self.is_done).sum())
                os.kill(min(process_ids.values()), getattr(signal, "SIGKILL", signal.SIGTERM))

        monkeypatch.setattr(checkpoint.ResultStore, "record", record_and_kill_worker)
        study = run_example(replicates=60_000, executor=client, checkpoint=tmp_path)
        assert min(process_ids.values()) not in client.run(os.getpid).values()
    assert remaining_counts[0] > 170_000
    assert_frame_equal(study.table(), expected, check_exact=True)
    assert_frame_equal(jd.read_checkpoint(tmp_path), expected, check_exact=True)


def run_device_comparison(*argument_lists):
    processes = [
        subprocess.Popen([sys.executable, SCRIPT, *arguments], stdout=subprocess.PIPE, text=True)
        for arguments in argument_lists
    ]
    try:
        return all("agreed on 4" in process.communicate(timeout=300)[0] for process in processes)
    finally:
        for process in processes:
            with process:
                process.kill()


@pytest.mark.slow
def test_sharded_results_match_one_device(tmp_path):
    assert run_device_comparison([tmp_path])


@pytest.mark.slow
def test_two_processes_match_one_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    assert run_device_comparison([tmp_path, address, "0"], [tmp_path, address, "1"])

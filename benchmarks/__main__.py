"""Run the named jobs, or all, each in a fresh process, and print one table."""

import argparse
import importlib
import itertools
import os
import pkgutil
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version

from benchmarks import jobs
from benchmarks.harness import CORE_COUNT, FIRST_CALL_VARIABLE, JOBS, TABLE_HEADER


def main():
    for module in pkgutil.iter_modules(jobs.__path__):
        importlib.import_module(f"{jobs.__name__}.{module.name}")
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="any of: " + ", ".join(JOBS))
    parser.add_argument(
        "--in-process",
        action="store_true",
        help="run in this process, with no header or cached time",
    )
    arguments = parser.parse_args()
    for name in set(arguments.names) - set(JOBS):
        parser.error(f"unknown job {name!r}")
    if arguments.in_process:
        for name in arguments.names:
            for row in JOBS[name]():
                print(row, flush=True)
        return 0
    versions = f"Python {platform.python_version()}, JAX {version('jax')}"
    print(f"{platform.machine()}, {CORE_COUNT} cores, {versions}\n")
    print(TABLE_HEADER, flush=True)
    return max(run_job(name) for name in arguments.names or JOBS)


def run_job(name):
    """Print a job's rows: from a run with an empty cache, and the first calls of a second run."""
    command = [sys.executable, "-m", "benchmarks", "--in-process", name]
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {
            "JAXDEV_CACHE_DIR": cache_directory,
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "TQDM_DISABLE": "1",
        }
        cold, cached = (
            subprocess.run(
                command, env=environment | extra, stdout=subprocess.PIPE, text=True, check=False
            )
            for extra in ({}, {FIRST_CALL_VARIABLE: "1"})
        )
    cached_rows = cached.stdout.splitlines()
    for row, cached_row in itertools.zip_longest(cold.stdout.splitlines(), cached_rows):
        if row is not None:
            cells = row.split("|")
            cells.insert(3, cached_row.split("|")[2] if cached_row else " ")
            print("|".join(cells), flush=True)
    return max(abs(cold.returncode), abs(cached.returncode))


if __name__ == "__main__":
    sys.exit(main())

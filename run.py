"""Set up `.venv` with jaxdev in it, then run one of the project's tasks.

python run.py quickstart | test | lint | docs | bench | soundness | minimums [arguments]
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = "Scripts/python.exe" if os.name == "nt" else "bin/python"
LINT_IMPORTS = "from importlinter.cli import lint_imports_command as run; run(['--no-cache'])"
MINIMUMS_TESTS = [
    *(
        f"tests/model/test_{name}.py"
        for name in ("model", "tables", "formulas", "borrowing", "labels")
    ),
    "tests/engine/test_glm.py::test_the_worked_example",
    "tests/engine/test_glm.py::test_later_dependent_columns_are_aliased",
]
# Each task's extra, and the commands that it runs.
TASKS = {
    "quickstart": ("", [["examples/quickstart.py"]]),
    "test": ("[test]", [["-m", "pytest", "--numprocesses=2", "--dist=worksteal"]]),
    "lint": (
        "[lint]",
        [
            ["-m", "ruff", "check"],
            ["-m", "ruff", "format", "--check"],
            ["-m", "mypy"],
            ["-c", LINT_IMPORTS],
        ],
    ),
    "docs": ("[docs]", [["-m", "mkdocs", "build", "--strict"]]),
    "bench": ("[bench]", [["-m", "benchmarks"]]),
    "soundness": ("[test]", [["-m", "soundness"]]),
    "minimums": ("[test-core]", [["-m", "pytest", "--numprocesses=2", *MINIMUMS_TESTS]]),
}


def read_minimum_versions():
    """Each runtime dependency, pinned at the lowest version that `pyproject.toml` allows."""
    import tomllib  # noqa: PLC0415 - absent from the versions of Python that `main` refuses

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [requirement.replace(">=", "==") for requirement in project["dependencies"]]


def install(environment, extra, pins):
    """Install the project with `extra`, unless that was done for this `pyproject.toml`."""
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()[:16]
    done = environment / f"installed{extra}-{digest}"
    if done.exists():
        return
    print(f"Installing jaxdev{extra} into {environment.name} ...", flush=True)
    if not (environment / PYTHON).exists():
        venv.create(environment, with_pip=True)
    command = ["-m", "pip", "install", "--quiet", "--editable", f".{extra}", *pins]
    subprocess.run([environment / PYTHON, *command], cwd=ROOT, check=True)
    done.touch()


def main():
    if sys.version_info < (3, 11):  # noqa: UP036 - this file runs before anything is installed
        sys.exit("jaxdev needs Python 3.11 or newer.")
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    extra, commands = TASKS[sys.argv[1]]
    is_pinned = sys.argv[1] == "minimums"
    environment = ROOT / (".venv-minimums" if is_pinned else ".venv")
    install(environment, extra, read_minimum_versions() if is_pinned else [])
    for command in commands:
        if code := subprocess.run(
            [environment / PYTHON, *command, *sys.argv[2:]], cwd=ROOT, check=False
        ).returncode:
            sys.exit(code)


if __name__ == "__main__":
    main()

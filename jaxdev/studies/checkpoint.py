"""Store a study's results in memory and on disk, and decide which stored files belong to it.

The `CodeDescription` survives a JAX upgrade, but changes when a variable is renamed. The traced
program ignores such edits, but changes with the libraries. Stored replicates are reused only if the
program is the same. Otherwise they are computed again and compared: see `Checkpoint`.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdev.arrays import Array
from jaxdev.execution.replicates import ReplicateRunner, ReplicateTask
from jaxdev.studies import files
from jaxdev.studies.description import CodeDescription, fingerprint_callbacks
from jaxdev.studies.files import VERSION, CheckpointFile
from jaxdev.studies.grid import Grid, format_cell, get_failure_key
from jaxdev.studies.replicate import StudySpec, TracedReplicate
from jaxdev.version import __version__

#: The minimum time between two writes, within a cell.
SAVE_INTERVAL_SECONDS = 3.0
_MIN_RECOMPUTED_REPLICATES = 8
_RELATIVE_TOLERANCE = 1e-6


def _get_versions() -> list[str]:
    return [f"jaxdev {__version__}", f"JAX {jax.__version__}"]


def _is_from_other_release(file: CheckpointFile) -> bool:
    """Whether `file` was written by another release of jaxdev or JAX."""
    return bool(file.header["version"] != VERSION or file.header["software"] != _get_versions())


def _find_disagreements(old: Array, new: Array) -> Array:
    """Where two columns differ by more than rounding error."""
    if new.dtype.kind != "f":
        return old != new
    magnitudes = abs(1.0 * old[np.isfinite(old)])
    tolerance = 1e-3 * _RELATIVE_TOLERANCE * np.median(magnitudes) if len(magnitudes) else 0.0
    return ~np.isclose(new, old, _RELATIVE_TOLERANCE, tolerance, equal_nan=True)


def _find_changes(file: CheckpointFile, new: Mapping[str, Array]) -> dict[str, Array]:
    """For each result, where the columns `new` of the replicates `file.span` differ from `file`."""
    changes = {}
    for name in file.header["results"]:
        key = get_failure_key(name)
        was_failed, is_failed = file.columns.get(key, file.columns["failed"]), new[key]
        # The value of a failed result, such as a separated coefficient, is arbitrary.
        is_changed = _find_disagreements(file.columns[name], new[name]) & ~(was_failed & is_failed)
        changes[name] = is_changed | ((was_failed != is_failed) & (key in file.columns))
    return changes


def _describe_first_change(file: CheckpointFile, new: Mapping[str, Array]) -> list[str]:
    """The first of `_find_changes` as a message; empty if there is none."""

    def describe_value(columns: Mapping[str, Array], name: str, index: int) -> str:
        is_failed = columns.get(get_failure_key(name), columns["failed"])[index]
        return f"{columns[name][index]}{' (failed)' if is_failed else ''}"

    for name, is_changed in _find_changes(file, new).items():
        for index in np.flatnonzero(is_changed)[:1].tolist():
            return [
                f"replicate {file.span[index]} of the cell {format_cell(file.cell)} gave {name!r} "
                f"= {describe_value(file.columns, name, index)} and now gives "
                f"{describe_value(new, name, index)}, so `generate`, `analyse`, something that "
                "they read, JAX's configuration or a library has changed (it was written with "
                f"{', '.join(file.header['software'])})"
            ]
    return []


class StudyIdentity:
    """What identifies the current study. `traces` has one element for each cell of `grid`."""

    def __init__(
        self, spec: StudySpec, code: CodeDescription, grid: Grid, traces: Sequence[TracedReplicate]
    ) -> None:
        self._spec, self._code, self.grid = spec, code, grid
        self._traces = dict(zip(grid.ids, traces, strict=True))
        self._factors, self._names = list(grid.rows[0]), traces[0].names
        programs = {traced.program for traced in traces}
        self._callbacks = {program: fingerprint_callbacks(program.jaxpr) for program in programs}
        self._last_accepted: tuple[Any, ...] = ()

    def get_metadata(self, cell_id: str) -> dict[str, Any]:
        """The entries that describe the study in a file's header."""
        return {
            "results": list(self._names),
            "key": f"{self._spec.root_key:016x}",
            "code": self._code.entries,
            "program": self._traces[cell_id].digest,
            "callbacks": self._callbacks[self._traces[cell_id].program],
            "software": _get_versions(),
        }

    def is_reusable(self, file: CheckpointFile) -> bool:
        """Whether `file`, of one of this study's cells, was computed by the same program."""
        metadata = {"version": VERSION, **self.get_metadata(file.cell_id)}
        entries = ("version", "program", "callbacks")
        return all(file.header[entry] == metadata[entry] for entry in entries)

    def is_replaceable(self, file: CheckpointFile) -> bool:
        """Whether an upgrade may change the values of `file`: it can correct or redefine a fit."""
        traced = self._traces.get(file.cell_id)
        is_unedited = not self._code.list_differences(file.header["code"])
        return bool(traced and traced.has_fits and is_unedited and _is_from_other_release(file))

    def list_differences(self, file: CheckpointFile) -> list[str]:
        """The reasons why `file` belongs to another study; empty if it belongs to this one."""
        header, messages = file.header, []
        if int(header["key"], 16) != self._spec.root_key:
            messages.append("its `key` differs")
        if set(header["cell"]) != set(self._factors):
            messages.append(f"its grid has the columns {list(header['cell'])}, not {self._factors}")
        if set(header["results"]) != set(self._names):
            messages.append(f"its results are {header['results']}, not {list(self._names)}")
        edits = self._code.list_differences(header["code"])
        if messages or (edits and self._code.has_callbacks):
            return messages + edits
        case = (file.cell_id, header["program"], header["code"])
        if case != self._last_accepted and (messages := self._compare_programs(file, edits)):
            return messages
        self._last_accepted = case
        return []

    def _compare_programs(self, file: CheckpointFile, edits: list[str]) -> list[str]:
        traced = self._traces.get(file.cell_id)
        if traced is None:
            if file.header["code"] == self._code.entries:
                return []
            try:
                traced = self._spec.trace(file.cell)
            except Exception:  # The user's code may fail in any way on a cell that it has dropped.
                return edits
            if set(traced.names) != set(file.header["results"]):
                return [*edits, f"the cell {format_cell(file.cell)} gives other results"]
        is_same_program = traced.digest == file.header["program"]
        if edits and not is_same_program and not _is_from_other_release(file):
            return edits
        has_callbacks = self._code.has_callbacks or any(self._callbacks.values())
        if is_same_program and not edits and not has_callbacks:
            return []
        if self.is_replaceable(file) and not self.is_reusable(file):
            return []
        # The first replicates of `file` are computed again.
        runner = ReplicateRunner(traced.program, traced.constants)
        sample = file.restrict(file.span[: max(runner.batch_size, _MIN_RECOMPUTED_REPLICATES)])
        columns = dict(zip(traced.columns, runner.run(sample.span), strict=True))
        messages = _describe_first_change(sample, columns)
        return edits + messages if messages else []


def _find_spans(mask: Array) -> list[range]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(map(range, edges[::2], edges[1::2]))


class ResultStore:
    """For each result an array (cells, replicates), and a mask of the computed replicates."""

    def __init__(self, cell_count: int, replicates: int, dtypes: Mapping[str, np.dtype]) -> None:
        self.columns = {name: np.zeros((cell_count, replicates), t) for name, t in dtypes.items()}
        self.is_done = np.zeros((cell_count, replicates), bool)
        self.replicates = replicates

    def record(self, cell: int, span: range, columns: Mapping[str, Array]) -> None:
        """Store some replicates. Those beyond `replicates` are ignored."""
        index = (cell, slice(span.start, span.stop))
        for name, values in columns.items():
            self.columns[name][index] = values[: len(self.is_done[index])]
        self.is_done[index] = True

    def find_missing_spans(self) -> list[list[range]]:
        """For each cell, the ranges of replicates that have not been computed."""
        return [_find_spans(~is_done) for is_done in self.is_done]


class Checkpoint:
    """Fills `store` from a directory, and then keeps the directory up to date.

    A file from another program is stale: its replicates are computed again and compared. If it is
    replaceable, changed values replace it after a backup. Otherwise a change is an error, and
    nothing is written until all such replicates have been verified.
    """

    def __init__(self, directory: Path, store: ResultStore, identity: StudyIdentity) -> None:
        self._directory = directory.expanduser().absolute()
        self._store, self._identity, self._grid = store, identity, identity.grid
        #: For each cell, the files that hold nothing beyond this study's replicates.
        self._mergeable_paths: dict[int, set[Path]] = defaultdict(set)
        self._unsaved_spans: dict[int, list[range]] = defaultdict(list)
        #: The names of the files that are known to belong to this study.
        self._known_names: set[str] = set()
        #: For each cell, its stale files.
        self._stale_files: dict[int, list[CheckpointFile]] = defaultdict(list)
        #: For each cell, the end of the stale replicates that must not change.
        self._verified_stops: dict[int, int] = {}
        self._backed_up_paths: set[Path] = set()
        #: For each result, the number of stored values that have been replaced.
        self.replaced_counts = Counter[str]()
        self._load()
        stops = self._verified_stops.items()
        self._unverified_count = sum(np.count_nonzero(~store.is_done[k, :n]) for k, n in stops)
        self._save_time = time.monotonic()

    def _load(self) -> None:
        if self._directory.exists() and not self._directory.is_dir():
            raise ValueError(f"A checkpoint is a directory, but {self._directory} is a file.")
        self._directory.mkdir(parents=True, exist_ok=True)
        indices = {name: k for k, name in enumerate(self._grid.ids)}
        for file in map(self._validate_file, files.read_files(self._directory)):
            if (cell := indices.get(file.cell_id)) is not None:
                if self._identity.is_reusable(file):
                    self._store.record(cell, file.span, file.columns)
                else:
                    self._stale_files[cell].append(file)
                    if not self._identity.is_replaceable(file):
                        stop = max(file.span.stop, self._verified_stops.get(cell, 0))
                        self._verified_stops[cell] = stop
                if file.span.stop <= self._store.replicates:
                    self._mergeable_paths[cell].add(file.path)
        for cell, stale_files in self._stale_files.items():
            # A run that was killed may have replaced these files without deleting them.
            is_merged = self._mergeable_paths[cell].isdisjoint(file.path for file in stale_files)
            if self._store.is_done[cell].all() and not is_merged:
                self._unsaved_spans[cell] = []
        files.remove_abandoned_files(self._directory)

    def _require_same_study(self, differences: Sequence[str]) -> None:
        if differences:
            raise ValueError(
                f"The checkpoint {self._directory} belongs to a different study: "
                f"{'; '.join(differences)}. It has been left as it is. Undo the change or "
                "choose another directory; jd.read_checkpoint reads what this one holds."
            )

    def _validate_file(self, file: CheckpointFile) -> CheckpointFile:
        """`file`, or a `ValueError` if it belongs to another study."""
        self._require_same_study(self._identity.list_differences(file))
        self._known_names.add(file.path.name)
        return file

    def order_tasks(self, tasks: Sequence[ReplicateTask]) -> list[ReplicateTask]:
        """`tasks`, with the replicates to verify first, so that the others can be saved."""
        stale, others = [], []
        for cell, span in tasks:
            count = max(self._verified_stops.get(cell, 0) - span.start, 0)
            stale.append((cell, span[:count]))
            others.append((cell, span[count:]))
        return [(cell, span) for cell, span in stale + others if span]

    def record(self, cell: int, span: range, columns: Mapping[str, Array]) -> None:
        """Store new replicates, and write them if the cell is complete or a save is due."""
        stop = min(span.stop, self._verified_stops.get(cell, 0))
        verified_count = np.count_nonzero(~self._store.is_done[cell, span.start : stop])
        for file in self._stale_files.get(cell, ()):
            if (overlap := file.restrict(span)).span:
                columns = {key: np.array(values) for key, values in columns.items()}
                rows = slice(overlap.span.start - span.start, overlap.span.stop - span.start)
                self._reconcile(overlap, {key: values[rows] for key, values in columns.items()})
        self._store.record(cell, span, columns)
        self._unverified_count -= verified_count
        self._unsaved_spans[cell].append(span)
        # Testing the last replicate first avoids a scan of most unfinished cells.
        is_done = self._store.is_done[cell]
        is_due = time.monotonic() - self._save_time >= SAVE_INTERVAL_SECONDS
        if is_due or (is_done[-1] and is_done.all()):
            self.save()

    def _reconcile(self, file: CheckpointFile, new: Mapping[str, Array]) -> None:
        """Compare stale replicates with their `new` columns, which may be overwritten."""
        if not self._identity.is_replaceable(file):
            self._require_same_study(_describe_first_change(file, new))
        if not _is_from_other_release(file):
            return
        for name, is_changed in _find_changes(file, new).items():
            # An upgrade changes no bit of the values that it confirms. Failed values are not
            # compared, so a stored number must not replace a NaN.
            is_confirmed = ~is_changed & ~np.isnan(new[name])
            np.copyto(new[name], file.columns[name], "unsafe", where=is_confirmed)
            if is_changed.any():
                self.replaced_counts[name] += int(is_changed.sum())
                if file.path not in self._backed_up_paths:
                    files.back_up_file(file.path)
                    self._backed_up_paths.add(file.path)

    def save(self) -> None:
        """Write all that is new. A finished cell becomes one file, which replaces its others."""
        while self._unsaved_spans and not self._unverified_count:
            cell, spans = self._unsaved_spans.popitem()
            if self._store.is_done[cell].all():
                merged_path = self._write(cell, range(self._store.replicates))
                for path in self._mergeable_paths.pop(cell, set()) - {merged_path}:
                    path.unlink(missing_ok=True)
                continue
            is_new = np.zeros(self._store.replicates, bool)
            for span in spans:
                is_new[span.start : span.stop] = True
            self._mergeable_paths[cell].update(self._write(cell, s) for s in _find_spans(is_new))
        self._save_time = time.monotonic()

    def _write(self, cell: int, span: range) -> Path:
        metadata = {"position": cell, **self._identity.get_metadata(self._grid.ids[cell])}
        columns = {k: a[cell, span.start : span.stop] for k, a in self._store.columns.items()}
        directory, values = self._directory, self._grid.rows[cell]
        try:
            with files.write_temporary_file(directory, metadata, values, span, columns) as path:
                # Two concurrent studies each list the files after writing, so one sees the other.
                known_names = self._known_names | {path.name}
                for file in files.read_files(directory, known_names, include_temporary=True):
                    self._validate_file(file)
                final_path = files.commit_file(path, values, span)
        except OSError as error:
            raise OSError(
                error.errno,
                f"The checkpoint {self._directory} cannot be written: {error.strerror}. What it "
                "holds is safe. Fix the error, and the same call resumes the study.",
            ) from error
        self._known_names.add(final_path.name)
        return final_path

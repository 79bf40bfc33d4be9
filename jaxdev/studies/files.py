"""The checkpoint format: a directory of NumPy .npz files, each a range of one cell's replicates.

Every file describes its study itself and is never changed, so the loss of one costs only its own
replicates. docs/studies.md specifies the format; every later release must read every version.
"""

import contextlib
import functools
import io
import json
import math
import os
import re
import shutil
import time
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jaxdev.arrays import Array
from jaxdev.studies import grid
from jaxdev.studies.grid import Cell, compute_cell_id

FORMAT, VERSION = "jaxdev study", 2
_HEADER_NAME = "study.json"
_FILE_PATTERN = re.compile(r"[0-9a-f]{16}-\d+-\d+\.npz")
_TEMPORARY_NAME = ".jaxdev-{}.tmp"
_FILE_OR_TEMPORARY_PATTERN = re.compile(rf"{_FILE_PATTERN.pattern}|\.jaxdev-[0-9a-f]+\.tmp")
_MAX_TEMPORARY_AGE_SECONDS = 600
# What zipfile, json and NumPy raise on truncated or corrupt bytes.
_CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError)


class CheckpointFile(NamedTuple):
    """The contents of one file."""

    path: Path
    header: dict[str, Any]
    columns: dict[str, Array]

    @property
    def span(self) -> range:
        """The replicates that it holds."""
        return range(self.header["first"], self.header["stop"])

    @property
    def cell(self) -> dict[str, Any]:
        """Its cell's values."""
        return {name: _decode_value(value) for name, value in self.header["cell"].items()}

    @property
    def cell_id(self) -> str:
        return compute_cell_id(self.cell)

    def restrict(self, span: range) -> "CheckpointFile":
        """Its replicates that lie in `span`."""
        start = max(span.start, self.span.start)
        stop = max(min(span.stop, self.span.stop), start)
        rows = slice(start - self.span.start, stop - self.span.start)
        columns = {key: values[rows] for key, values in self.columns.items()}
        return CheckpointFile(self.path, self.header | {"first": start, "stop": stop}, columns)


def _encode_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_encode_value, value))
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _decode_value(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode_value, value))
    return float(value["float"]) if isinstance(value, dict) else value


def _read_file(path: Path) -> CheckpointFile | None:
    """None if the file is corrupt, or has just been merged into another."""
    try:
        # Read it in full, so that an I/O error is not mistaken for corrupt contents.
        contents = io.BytesIO(path.read_bytes())
    except FileNotFoundError:
        return None
    try:
        with zipfile.ZipFile(contents) as archive:
            header = json.loads(archive.read(_HEADER_NAME))
            if header["format"] == FORMAT and header["version"] in (1, VERSION):
                names = header["results"]
                is_version_1 = header["version"] == 1
                keys = [*names, "failed"] if is_version_1 else grid.list_stored_keys(names)
                columns = {
                    key: np.load(io.BytesIO(archive.read(f"{key}.npy")), allow_pickle=False)
                    for key in keys
                }
                return CheckpointFile(path, header, columns)
    except _CORRUPTION_ERRORS:
        return None
    raise ValueError(
        f"{path} is in version {header['version']} of the format {header['format']!r}, and this "
        f"jaxdev reads up to version {VERSION} of {FORMAT!r}. Upgrade jaxdev."
    )


def read_files(
    directory: Path, known_names: Set[str] = frozenset(), *, include_temporary: bool = False
) -> Iterator[CheckpointFile]:
    """The valid files, one at a time, except those in `known_names`."""
    seen_names = set(known_names)
    pattern = _FILE_OR_TEMPORARY_PATTERN if include_temporary else _FILE_PATTERN
    # Another run may merge or rename a file between the listing and the reading.
    while names := sorted(filter(pattern.fullmatch, set(os.listdir(directory)) - seen_names)):
        seen_names.update(names)
        yield from filter(None, (_read_file(directory / name) for name in names))


@contextlib.contextmanager
def _create_temporary_file(directory: Path, write: Callable[[BinaryIO], None]) -> Iterator[Path]:
    """A file that `write` fills and that is synced to disk. It is deleted unless it is renamed."""
    path = directory / _TEMPORARY_NAME.format(uuid.uuid4().hex)
    try:
        with path.open("xb") as stream:
            write(stream)
            stream.flush()
            os.fsync(stream.fileno())
        yield path
    finally:
        path.unlink(missing_ok=True)


def write_temporary_file(
    directory: Path, metadata: dict[str, Any], cell: Cell, span: range, columns: dict[str, Array]
) -> contextlib.AbstractContextManager[Path]:
    """A complete file, which is deleted unless it is committed. `metadata` describes the study."""
    values = {name: _encode_value(grid.convert_to_python(value)) for name, value in cell.items()}
    header = {"format": FORMAT, "version": VERSION, "cell": values}
    header |= {"first": span.start, "stop": span.stop, **metadata}

    def write_archive(stream: BinaryIO) -> None:
        with zipfile.ZipFile(stream, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_HEADER_NAME), json.dumps(header, indent=1))
            for name, column in columns.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, column, allow_pickle=False)

    return _create_temporary_file(directory, write_archive)


def commit_file(path: Path, cell: Cell, span: range) -> Path:
    """Atomically give a temporary file its final name."""
    path = path.replace(path.with_name(f"{compute_cell_id(cell)}-{span.start}-{span.stop}.npz"))
    _sync_directory(path.parent)
    return path


def back_up_file(path: Path) -> None:
    """Copy a file to a name that ends in ".bak", which no study reads or deletes."""
    # Another run may have backed it up and replaced it.
    with contextlib.suppress(FileNotFoundError), path.open("rb") as original:
        copy_original = functools.partial(shutil.copyfileobj, original)
        with _create_temporary_file(path.parent, copy_original) as copy:
            copy.replace(path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.bak"))
        _sync_directory(path.parent)


def _sync_directory(directory: Path) -> None:
    """Make a rename durable. Windows and some network file systems do not allow it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_abandoned_files(directory: Path) -> None:
    """Delete what a killed process was writing. A recent file may belong to a live one."""
    for path in directory.glob(_TEMPORARY_NAME.format("*")):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _MAX_TEMPORARY_AGE_SECONDS:
                path.unlink()


def _tabulate_file(file: CheckpointFile) -> Any:
    import pandas as pd  # noqa: PLC0415 - slow to import

    names, failed = file.header["results"], file.columns["failed"]
    columns = {"replicate": file.span} | {key: file.columns[key] for key in [*names, "failed"]}
    for name in names:
        flags = file.columns.get(grid.get_failure_key(name))
        if flags is None:
            # Version 1 does not say which results of a failed replicate are valid.
            flags = np.isnan(file.columns[name])
            if (is_unknown := failed & ~flags).any():
                flags = pd.arrays.BooleanArray(flags, is_unknown)
        columns[grid.get_failure_column(name, [*file.cell, *names])] = flags
    return pd.DataFrame(columns)


def read_checkpoint(folder: str | os.PathLike[str]) -> Any:
    """Every replicate in a study's checkpoint, finished or not, in the form of `Study.table()`.

    It needs neither `generate` nor `analyse`. A file of version 1 records only that a replicate
    failed, so there `<name>_failed` is missing (`pd.NA`) unless the result is NaN.
    """
    import pandas as pd  # noqa: PLC0415 - slow to import

    files = read_files(Path(folder).expanduser())
    by_cell: dict[str, list[CheckpointFile]] = {}
    for file in sorted(files, key=lambda file: (file.header["position"], file.span.start)):
        by_cell.setdefault(file.cell_id, []).append(file)
    if not by_cell:
        raise ValueError(f"The directory {folder} holds no finished work of a study.")
    frames = [
        pd.concat(map(_tabulate_file, sorted(group, key=lambda file: -file.header["version"])))
        .drop_duplicates("replicate")
        .sort_values("replicate")
        for group in by_cell.values()
    ]
    cells = pd.DataFrame([group[0].cell for group in by_cell.values()])
    cells = cells.loc[cells.index.repeat(list(map(len, frames)))].reset_index(drop=True)
    table = pd.concat(frames, ignore_index=True)
    complete = [name for name, a in table.items() if a.dtype == "boolean" and not a.hasnans]
    return cells.join(table.astype(dict.fromkeys(complete, bool)))

"""A study's cells, the keys of their replicates, and the names of the result columns."""

import hashlib
import itertools
import json
import math
from collections.abc import Container, Iterable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxdev.arrays import Array
from jaxdev.memory import require_memory
from jaxdev.numerics import streams

#: The columns that every table of results adds to the cells' and the results'.
_RESERVED_NAMES = ("replicate", "replicates", "failed")
# Each cell keeps its values and the constants of its own trace.
_BYTES_PER_CELL = 2**14
#: No result's name may start with this.
FAILURE_PREFIX = "failed/"

Cell = Mapping[str, Any]


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic | jax.Array)


def convert_to_python(value: Any) -> Any:
    """A cell's value in Python's own types, with tuples for sequences."""
    value = value.tolist() if _is_array(value) else value
    if isinstance(value, list | tuple):
        return tuple(map(convert_to_python, value))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(
        f"A grid holds numbers, strings, None and sequences of those, not {value!r}. List a name "
        "for it instead, and look the name up in `generate` or `analyse`."
    )


def _canonicalize(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_canonicalize(part) for part in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def compute_cell_id(cell: Cell) -> str:
    """Sixteen hex digits from the names and values alone. Their order is ignored, and 1 is 1.0."""
    values = {name: _canonicalize(convert_to_python(value)) for name, value in cell.items()}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def format_cell(cell: Cell) -> str:
    """A cell as messages show it."""
    assignments = (f"{name}={convert_to_python(value)!r}" for name, value in cell.items())
    return f"({', '.join(assignments)})"


def derive_cell_key(root_key: int, cell: Cell) -> Array:
    """The 64-bit key from which the keys of a cell's replicates are derived."""
    return np.asarray(streams.split(np.uint64(root_key), np.uint64(int(compute_cell_id(cell), 16))))


def derive_replicate_key(cell_key: Array, index: Array) -> Array:
    """The JAX key of replicate `index`, in the cell with this `cell_key`."""
    return streams.to_jax_keys(streams.split(cell_key, index))


def _require_cell_memory(cell_count: int) -> None:
    description = f"A grid of {cell_count:,} cells"
    require_memory(cell_count * _BYTES_PER_CELL, description, "List fewer values in `grid`.")


def _read_factor(name: str, values: Any) -> list[Any]:
    if isinstance(values, set | frozenset | Mapping):
        raise TypeError(f"The values of {name!r} must be a list, not a {type(values).__name__}.")
    is_scalar = isinstance(values, str) or not isinstance(values, Iterable)
    values = [values] if is_scalar or getattr(values, "ndim", 1) == 0 else values
    if isinstance(values, Sized):
        _require_cell_memory(len(values))
    if not (values := list(values)):
        raise ValueError(f"The grid lists no values for {name!r}.")
    return values


def _read_rows(grid: Any) -> list[Cell]:
    if isinstance(grid, Mapping):
        columns = [_read_factor(*item) for item in grid.items()]
        _require_cell_memory(math.prod(map(len, columns)))
        return [dict(zip(grid, values, strict=True)) for values in itertools.product(*columns)]
    if isinstance(grid, list | tuple) and all(isinstance(row, Mapping) for row in grid):
        return list(grid)
    if hasattr(grid, "columns"):
        import narwhals  # noqa: PLC0415 - slow to import

        table = narwhals.from_native(grid, eager_only=True)
        _require_cell_memory(len(table))
        return list(table.rows(named=True))
    raise TypeError(
        "`grid` must be a dict of lists, such as {'n': [20, 50]}, or a table or a list of dicts "
        f"with one row for each cell; got {type(grid).__name__}."
    )


def _count_matches(row: Cell, cell: Cell) -> int:
    """How many values agree, to rounding: tables show 0.1 + 0.2 as 0.3."""
    pairs = (convert_to_python((row[name], cell[name])) for name in row.keys() & cell.keys())
    return sum(
        math.isclose(a, b, rel_tol=1e-6) if type(a) is type(b) is float else a == b
        for a, b in pairs
    )


@dataclass(frozen=True)
class Grid:
    """The cells of a study and their ids, in order."""

    ids: tuple[str, ...]
    rows: tuple[Cell, ...] = field(compare=False)

    def find_index(self, cell: Cell) -> int:
        """The index of `cell`, or a `ValueError` that names the most similar cell."""
        if compute_cell_id(cell) not in self.ids:
            raise ValueError(
                f"The study has no cell {format_cell(cell)}. Name every value exactly, as in "
                f"{format_cell(max(self.rows, key=lambda row: _count_matches(row, cell)))}."
            )
        return self.ids.index(compute_cell_id(cell))


def read_grid(grid: Any) -> Grid:
    """Every combination of a dict's lists, the last varying fastest, or the rows of a table."""
    rows = _read_rows(grid)
    if not rows:
        raise ValueError("The grid has no cells.")
    names = list(rows[0])
    for name in names:
        if not isinstance(name, str) or name in _RESERVED_NAMES:
            raise ValueError(
                f"{name!r} cannot name a grid's column. Use a string other than {_RESERVED_NAMES}."
            )
    cells: dict[str, Cell] = {}
    for row in rows:
        if set(row) != set(names):
            raise ValueError(f"Every cell needs the same names: one has {names}, one {list(row)}.")
        scalars = {name: a.item() for name, a in row.items() if _is_array(a) and not a.ndim}
        cell = {name: scalars.get(name, row[name]) for name in names}
        if cells.setdefault(compute_cell_id(cell), cell) is not cell:
            raise ValueError(
                f"The cell {format_cell(cell)} is in the grid twice, and would get the same "
                "replicates twice. Raise `replicates` instead."
            )
    return Grid(tuple(cells), tuple(cells.values()))


def get_failure_key(name: str) -> str:
    """The key of the failure flags of the result `name`, in a `ResultStore` or a checkpoint."""
    return f"{FAILURE_PREFIX}{name}"


def list_stored_keys(names: Iterable[str]) -> list[str]:
    """The keys of all that is stored for the results `names`."""
    names = list(names)
    return [*names, "failed", *map(get_failure_key, names)]


def get_failure_column(name: str, used_names: Container[str]) -> str:
    """The table column for the failures of the result `name`, distinct from `used_names`."""
    column = f"{name}_failed"
    while column in used_names:
        column += "_"
    return column

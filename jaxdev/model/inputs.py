"""Convert the arrays and tables that users pass to numbers with consistent shapes and names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdev import arrays
from jaxdev.arrays import Array, get_namespace, is_on_accelerator, is_traced, require_same_order
from jaxdev.errors import DataError, require_members
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import Observations, describe_single_class
from jaxdev.model.layout import Layout, RowIndex, Term

#: Larger arrays are used in place, since a copy would double a batch's memory.
COPY_LIMIT_BYTES = 2**24


def is_table(value: Any) -> bool:
    """Whether `value` is a pandas, polars or pyarrow table, or a dict of columns."""
    return isinstance(value, dict) or hasattr(value, "columns")


def find_row_index(X: Any, vectors: dict[str, Any]) -> RowIndex | None:
    """The first pandas index of `X` and the `vectors`, none of which may have it permuted."""
    parts = X | vectors if isinstance(X, dict) else vectors
    candidates = [X, *(part for part in parts.values() if getattr(part, "ndim", 0) == 1)]
    index = next((i for i in map(arrays.get_pandas_index, candidates) if i is not None), None)
    for name, values in vectors.items():
        require_same_order(index, values, name)
    return None if index is None else RowIndex(index)


def _has_levels(value: Any, array: Array) -> bool:
    return array.dtype.kind not in "biuf" or str(getattr(value, "dtype", "")) == "category"


def _convert_column(value: Any, name: str, binary: bool, rows: Array) -> Array:
    from jaxdev.model import tables  # noqa: PLC0415 - pandas is slow to import

    column = tables.read_column(value, name)
    # A wrong length is reported by the caller.
    rows = None if rows is None else rows[rows < len(column)]
    return tables.convert_to_floats(column, name, binary=binary, rows=rows)


def read_numbers(value: Any, name: str, *, binary: bool = False, rows: Array = None) -> Array:
    """Real numbers, with NaN for missing values. `binary` admits text with two levels in `rows`."""
    if isinstance(value, list | tuple) and is_traced(value):
        value = jnp.asarray(value)
    if is_traced(value) or is_on_accelerator(value):
        return value.astype(float)
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    if hasattr(value, "toarray"):
        raise DataError(f"`{name}` is a sparse matrix. Pass a dense one: `{name}.toarray()`.")
    # NumPy would lose a column's levels and nulls.
    is_library_type = hasattr(value, "null_count") or arrays.get_pandas_index(value) is not None
    if is_library_type and not hasattr(value, "columns"):
        value = _convert_column(value, name, binary, rows)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise DataError(f"`{name}` is not a rectangular array: row lengths differ.") from error
    if _has_levels(value, array):
        column, rows = (value, rows) if array.ndim == 1 else (array.ravel(), None)
        array = _convert_column(column, name, binary, rows).reshape(array.shape)
    if array.nbytes <= COPY_LIMIT_BYTES:
        array = array.astype(float)
        array.flags.writeable = False
    return array


def read_response(
    y: Any, vectors: dict[str, Array], row_count: int, *, binary: bool
) -> tuple[Array, str | None]:
    """`y` as numbers, and the level that is coded 1 if it is `binary` and has levels."""
    if not binary or getattr(getattr(y, "dtype", None), "kind", "O") in "biuf":
        return read_row_values(y, "y", row_count, binary=binary), None
    rows = np.flatnonzero(find_present_rows(vectors, row_count)) if vectors else None
    response = read_row_values(y, "y", row_count, binary=True, rows=rows)
    if is_traced(y) or is_on_accelerator(y) or not _has_levels(y, array := np.asarray(y)):
        return response, None
    from jaxdev.model import tables  # noqa: PLC0415 - pandas is slow to import

    column, rows = (y, rows) if array.ndim == 1 else (array.ravel(), None)
    return response, tables.get_success_level(tables.read_column(column, "y"), "y", rows)


def read_class_response(
    y: Any, vectors: dict[str, Array], row_count: int, family: Family
) -> tuple[Array, Family, tuple[Any, ...]]:
    """The class codes, the family with its class count, and the classes. Numbers are codes."""
    is_numeric = is_traced(y) or getattr(getattr(y, "dtype", None), "kind", "O") in "biuf"
    if not is_numeric:
        from jaxdev.model import responses, tables  # noqa: PLC0415 - pandas is slow to import

        shape = np.shape(y)
        column = tables.read_column(y if len(shape) == 1 else np.ravel(y), "y")
        if column.dtype.name == "category":
            read_row_values(np.zeros(shape, bool), "y", row_count)
            rows = np.flatnonzero(np.broadcast_to(find_present_rows(vectors, row_count), shape))
            codes, family, classes = responses.encode_classes(column, "y", rows, family)
            return arrays.as_result(codes.reshape(shape)), family, classes
    y = read_row_values(y, "y", row_count)
    if not is_traced(y) and len(indices := np.flatnonzero(np.isfinite(codes := np.ravel(y)))):
        is_constant = np.ptp(codes[indices]) == 0
        if is_constant and getattr(family, "n_classes", None) is None:
            level, row = float(codes[indices[0]]), indices[0] % row_count
            raise DataError(
                describe_single_class("y", int(level) if level % 1 == 0 else level, row)
            )
    family = family.specialize_to_response(y)
    return y, family, tuple(range(getattr(family, "n_classes", 0)))


def read_mapping(value: Any, name: str, example: str) -> dict[str, Any]:
    """The argument `name`, which is None or maps names to values as `example` does."""
    value = {} if value is None else value
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise ValueError(f"`{name}` must map names to values, as {example} does.")
    return dict(value)


def collect_row_options(columns: Any, **options: Any) -> dict[str, Any]:
    """The per-row `options` that are not None, and the `columns`, by name."""
    columns = read_mapping(columns, "columns", '{"lower": values}')
    for name in columns.keys() & {*Observations._fields, *options}:
        raise ValueError(f"`columns` cannot have the key {name!r}, which is another argument.")
    return {name: value for name, value in (options | columns).items() if value is not None}


def read_design(
    X: Any, selected: Sequence[str] | None = None, *, name: str = "X"
) -> tuple[Array, list[str] | None]:
    """A design matrix, and its column names if it is a table. `selected` lists columns to read."""
    names = None
    if is_table(X):
        from jaxdev.model import tables  # noqa: PLC0415 - pandas is slow to import

        table = tables.Table(X)
        names = list(table.list_variables() if selected is None else selected)
        columns = [tables.convert_to_floats(table.get_column(column), column) for column in names]
        X = np.stack(columns, axis=-1) if columns else np.empty((table.row_count, 0))
    X = read_numbers(X, name)
    if X.ndim < 2:
        raise DataError(
            f"`{name}` must have shape (..., rows, columns), but has shape {X.shape}. "
            "For one predictor, pass x[:, None]."
        )
    return X, names


def read_row_values(
    value: Any, name: str, row_count: int, *, binary: bool = False, rows: Array = None
) -> Array:
    """One number per row. Apart from `y`, a single number stands for every row."""
    array = read_numbers(value, name, binary=binary, rows=rows)
    if array.ndim == 0 and name != "y":
        return get_namespace(array).broadcast_to(array, (row_count,))
    if array.shape[-1:] != (row_count,):
        hint = " Rows go on the last axis, after batch axes." if row_count in array.shape else ""
        raise DataError(
            f"`{name}` has shape {array.shape}, but there are {row_count} rows, so its shape must "
            f"be (..., {row_count}).{hint}"
        )
    return array


def find_present_rows(vectors: dict[str, Array], row_count: int) -> Array:
    """A mask of the rows that some member uses, judged by the `vectors` that are not traced."""
    concrete = {name: values for name, values in vectors.items() if not is_traced(values)}
    is_absent = Observations(None).replace_arrays(**concrete).is_absent()
    return ~np.broadcast_to(is_absent.all(tuple(range(is_absent.ndim - 1))), row_count)


def compute_batch_shape(data: Observations, parameters: dict[str, Array]) -> tuple[int, ...]:
    """The broadcast of the batch axes of `data`, and of all axes of `parameters`."""
    shapes = {"X": data.X.shape[:-2]}
    shapes |= {name: values.shape[:-1] for name, values in data.get_vectors().items()}
    shapes |= {name: np.shape(value) for name, value in parameters.items()}
    try:
        shape = np.broadcast_shapes(*shapes.values())
    except ValueError:
        listing = ", ".join(f"`{name}` {shape}" for name, shape in shapes.items() if shape)
        raise DataError(f"The batch axes have shapes that do not broadcast: {listing}.") from None
    require_members(shape)
    return shape


def require_unique_names(names: Sequence[str], intercept_hint: str = "") -> None:
    """Raise a `DataError` if two coefficients have the same name."""
    if len(set(names)) < len(names):
        name = Counter(names).most_common(1)[0][0]
        hint = intercept_hint if name == "Intercept" else ""
        raise DataError(f"Two coefficients would have the name {name!r}. Rename a column.{hint}")


def create_array_layout(
    column_count: int, names: Sequence[str] | None, intercept: bool, *, check_names: bool = True
) -> Layout:
    """The layout of a model made from arrays, in which each column is a term."""
    if names is None:
        names = [f"x{k + 1}" for k in range(column_count)]
    names = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(names) != column_count:
        raise DataError(
            f"`names` has {len(names)} entries, but `X` has {column_count} columns. "
            "Do not include a name for the intercept."
        )
    all_names = ("Intercept",) * intercept + tuple(names)
    if check_names:
        require_unique_names(all_names, " If `X` holds an intercept, pass intercept=False.")
    terms = (Term(name, (k + intercept,), frozenset([name])) for k, name in enumerate(names))
    return Layout(all_names, intercept, tuple(terms))

"""Encode as integers the clusters or folds that a user gives as one label per row."""

from typing import Any

import numpy as np
import pandas as pd

from jaxdev.arrays import Array, get_pandas_index, is_traced, require_same_order
from jaxdev.errors import DataError
from jaxdev.model.inputs import find_present_rows
from jaxdev.model.model import Model
from jaxdev.model.tables import CategoricalEncoder, convert_to_labels, is_text, read_column


def _find_positions(index: Any, labels: Any, rows: Array, name: str) -> Array | None:
    """Where the model's `rows` of `index` lie in the pandas `labels`; None to pair by position."""
    label_index = get_pandas_index(labels)
    if index is None or label_index is None or label_index.equals(index):
        return None
    if not (label_index.is_unique and index.is_unique):
        require_same_order(index, labels, name)
        return None
    # After `reset_index`, the labels 0, 1, ... of a longer Series belong to other rows.
    if len(label_index) > len(index) and index.equals(pd.RangeIndex(len(index))):
        return None
    # A Series as long as the table is aligned only if it has the labels of all its rows.
    positions = label_index.get_indexer(index)
    required = positions[rows] if len(label_index) < len(index) else positions
    return None if (required < 0).any() else positions[rows]


def encode_labels(model: Model, labels: Any, name: str) -> Array:
    """0, 1, ... for each of the model's rows, in the labels' sorted order.

    `labels` has an entry for each row of the table, or for each that was not dropped. A pandas
    Series is aligned by its index, if the model's data had one with the same labels.
    """
    if isinstance(labels, str):
        raise DataError(f"A model does not keep its table. Pass the values: data[{labels!r}].")
    origin, row_count = model.layout.origin, model.data.X.shape[-2]
    column, rows = convert_to_labels(read_column(labels, name), name), np.arange(row_count)
    table_rows = rows if origin is None else origin.rows
    if (positions := _find_positions(model.layout.index, labels, table_rows, name)) is not None:
        rows = positions
    elif origin is not None and len(column) == origin.table_row_count:
        rows = origin.rows
    elif len(column) != row_count or model.segments is not None:
        expected = row_count if origin is None else origin.table_row_count
        raise DataError(
            f"`{name}` has shape {column.shape}, but needs {expected} rows: one label per row."
        )
    is_present = find_present_rows(model.data.get_vectors(), row_count)
    if not is_traced(model.data.y):
        is_present &= ~np.isnan(np.asarray(model.data.y)).all(tuple(range(model.rank)))
    if is_text(column):
        CategoricalEncoder(column, name, rows[is_present]).reject_missing_markers()
    codes = np.zeros(row_count, int)
    codes[is_present] = pd.factorize(column.iloc[rows[is_present]], sort=True)[0]
    if (codes < 0).any():
        raise DataError(f"`{name}` is missing in row {rows[codes < 0][0]} (counting from 0).")
    return codes

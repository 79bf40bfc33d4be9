"""Encode responses that are not plain numbers: classes, and survival times with their events."""

from typing import Any

import numpy as np
import pandas as pd

from jaxdev.arrays import Array
from jaxdev.engine.status import emit_fit_warning
from jaxdev.errors import DataError, abbreviate_list
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import describe_single_class
from jaxdev.model import tables


def _read_levels(column: pd.Series, name: str, rows: Array) -> pd.Categorical:
    if tables.is_text(column := tables.parse_booleans(column)):
        encoder = tables.CategoricalEncoder(column, name, rows)
        encoder.reject_numbers()
        encoder.reject_missing_markers()
        encoder.reject_spelling_variants()
    elif column.dtype.kind == "f":
        for row in rows[np.isinf(column.to_numpy()[rows])][:1]:
            raise DataError(
                f"The response `{name}` must be finite, but row {row} (counting from 0) holds "
                f"{column[row]}."
            )
        # A missing value makes a library read whole numbers as floats.
        column = column.where(np.isfinite(column)).convert_dtypes()
    return pd.Categorical(column.array)


def encode_classes(
    column: pd.Series, name: str, rows: Array, family: Family
) -> tuple[Array, Family, tuple[Any, ...]]:
    """Each row's class code, the family with its class count, and the classes.

    The classes are the levels that occur in `rows`, or all of them if `n_classes` is their count.
    """
    values, class_count = _read_levels(column, name, rows), getattr(family, "n_classes", None)
    rows = rows[values.codes[rows] >= 0]
    if not len(rows):
        raise DataError(f"The data are empty: the response `{name}` has no values.")
    used = values.categories[np.unique(values.codes[rows])].tolist()
    if len(used) == 1:
        raise DataError(describe_single_class(name, used[0], rows[0]))
    classes = used
    if class_count is not None and len(used) < class_count:
        if len(values.categories) == class_count:
            classes = values.categories.tolist()
        elif column.dtype.kind in "iuf" and set(used) <= set(range(class_count)):
            classes = list(range(class_count))
    codes = values.set_categories(classes).codes
    y = np.where(codes < 0, np.nan, codes)
    family = family.specialize_to_response(y[rows])
    if (class_count := getattr(family, "n_classes", None)) != len(classes):
        raise DataError(
            f"The response `{name}` has {len(classes):,} classes ({abbreviate_list(classes, 6)}), "
            f"but the {family.name} family takes {class_count}."
        )
    is_alphabetical = tables.is_text(column) and max(len(str(level)) for level in classes) > 1
    if family.has_implied_intercept and is_alphabetical and len(classes) > 2:
        emit_fit_warning(
            f"The ordinal response `{name}` is text, so its classes are in alphabetical order: "
            f"{abbreviate_list(classes)}. To choose the order, make the column categorical."
        )
    return y, family, tuple(classes)


def convert_events(events: Array, name: str, is_present: Array) -> Array:
    """The `censored` codes of `Surv`'s events: 0 or 1, or as in R 1 or 2, the higher an event."""
    is_known = is_present & ~np.isnan(events)
    first = int((events == 2).any() and not (events[is_known] == 0).any())
    for row in np.flatnonzero(is_known & ~np.isin(events, (first, first + 1)))[:1]:
        raise DataError(
            f"The events of `{name}` must be coded 0/1, False/True or 1/2, where the second is "
            f"an event, but row {row} (counting from 0) holds {events[row]:g}. To choose among "
            "several codes, compare: Surv(time, status == 2)."
        )
    return first + 1 - events

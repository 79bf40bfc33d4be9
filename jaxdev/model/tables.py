"""Read the columns of pandas, polars and pyarrow tables and of dicts, and validate text."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import Any

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd

from jaxdev.arrays import Array, get_pandas_index, is_traced, require_same_order
from jaxdev.errors import DataError, describe_unknown_name

Columns = dict[str, pd.Series]

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_MAX_UNCHECKED_LEVELS = 20
# The keys in `attrs` of a categorical made from text, and of one whose order of levels is unknown.
_IS_TEXT, _IS_UNORDERED = "jaxdev.text", "order_unknown"
_NUMERIC_OBJECTS = ("floating", "mixed-integer-float", "decimal", "empty")
_TIME_OBJECTS = ("date", "datetime", "datetime64")

# Numbers as spreadsheets write them: 1.5, 1,5, 1 200.50, -3e4, 12%, $7, <0.1, (250).
_NUMBER_PATTERN = re.compile(
    r"[<>'(]?[-+\u2212]?\s*[$\u20ac\u00a3\u00a5]?\s*[-\u2212]?"
    r"(?:\d[\d.,'\u2019\s]*|[.,]\d+)(?:[eE][-+]?\d+)?\s*[%$\u20ac\u00a3]?[)]?"
)
# 2024-01-31, 31.1.24, 31-Jan-24, Jan 31, 2024, 2024-01, 01/2024, 9:30, 2 days 04:00:00.
_DATE_PATTERN = re.compile(
    r"(?:[a-z]{3,9},? )?"
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d\d){{1,2}}"
    rf"|(?:\d{{4}}|{_DAY})[-/ ]?{_MONTH}(?:[-/, ]*\d{{2,4}})?|{_MONTH}[-/ ](?:{_DAY},? )?\d{{1,4}})"
    r"(?:[ T,]+\d\d?:.*)?"
    r"|\d{4}[-/](?:0[1-9]|1[0-2])|\d\d?/\d{4}"
    r"|(?:-?\d+ days?,? \+?)?\d+:\d\d(?::[\d.]+)?(?: ?[ap]m)?",
    re.IGNORECASE,
)
# Missing-value markers, which some file readers convert to null and others keep as strings.
_MISSING_PATTERN = re.compile(
    r"NA|N/A|n/a|[nN]\.[aA]\.|<NA>|-?NaN|-?nan|NaT|NULL|null|\\N|[-\u2013\u2014?.]|--+"
    r"|#N/A|#NA|#(?:DIV/0|VALUE|REF|NUM|NULL)!|#NAME\?"
)
# What pandas, polars and pyarrow call a column without a header.
_NO_HEADER = re.compile(r"|Unnamed: \d+|_duplicated_\d+")
_BOOLEANS = {"true": True, "false": False}


def _encode_text(codes: Array, values: list[object], name: str, *, sort: bool) -> pd.Series:
    """A categorical of `values[codes]`, without outer spaces. Blank strings are missing."""
    try:
        strings = [(v.decode() if isinstance(v, bytes) else str(v)).strip() for v in values]
    except UnicodeDecodeError:
        raise DataError(
            f"Column `{name}` holds bytes that are not UTF-8. Read its file in the right encoding."
        ) from None
    levels = list(dict.fromkeys(filter(None, sorted(strings) if sort else strings)))
    code_by_level = {level: code for code, level in enumerate(levels)}
    codes = np.array([code_by_level.get(string, -1) for string in strings] + [-1])[codes]
    categories = pd.Index(levels, dtype=object)
    return pd.Series(pd.Categorical.from_codes(codes, categories, validate=False), copy=False)


def is_text(column: pd.Series) -> bool:
    """Whether the column was read from strings, and not declared categorical by the user."""
    return _IS_TEXT in column.attrs


def parse_booleans(column: pd.Series) -> pd.Series:
    """Text that is all TRUE and FALSE as booleans, which is how most libraries read it."""
    levels = pd.Categorical(column.array, copy=False).categories.tolist() if is_text(column) else []
    if not levels or not all(level.casefold() in _BOOLEANS for level in levels):
        return column
    values = pd.array([*(_BOOLEANS[level.casefold()] for level in levels), None], dtype="boolean")
    return pd.Series(values[column.cat.codes.to_numpy()])


class CategoricalEncoder:
    """Validates the levels that a categorical column has in `rows`.

    Each `reject_` method raises a `DataError` for text that is probably not a set of levels.
    """

    def __init__(self, column: pd.Series, name: str, rows: Array = None) -> None:
        values = pd.Categorical(column.array, copy=False)
        self._column, self._name, self._rows = column, name, rows
        self._codes = values.codes if rows is None else values.codes[rows]
        self._levels: list[Any] = values.categories.tolist()

    @functools.cached_property
    def _counts(self) -> dict[Any, int]:
        counts = np.bincount(self._codes + np.intp(1), minlength=len(self._levels) + 1)[1:]
        return {level: n for level, n in zip(self._levels, counts.tolist(), strict=True) if n}

    def get_binary_levels(self) -> list[Any]:
        """The failure and the success of a binomial response."""
        levels = self._levels if len(self._levels) == 2 else list(self._counts)
        if len(levels) != 2:
            raise DataError(
                f"The binomial response `{self._name}` must have two levels, but has "
                f"{len(levels)}: {levels[:6]}."
            )
        is_no_yes = [str(level).lower() for level in levels] == ["no", "yes"]
        if _IS_UNORDERED in self._column.attrs and not is_no_yes:
            raise DataError(
                f"The response `{self._name}` is an unordered Arrow dictionary, so either of "
                f"{levels} could be the success. Cast it to text, or to booleans."
            )
        # "no" comes before "Yes", as it does in R.
        return sorted(levels, key=str.casefold) if is_text(self._column) else levels

    def _describe_first_row(self, levels: list[str]) -> str:
        index = np.isin(self._codes, np.flatnonzero(pd.Index(self._levels).isin(levels))).argmax()
        row = index if self._rows is None else self._rows[index]
        return f"row {row} (counting from 0) holds {self._levels[self._codes[index]]!r}"

    def _match_majority(self, pattern: re.Pattern[str]) -> list[str]:
        """The levels that match `pattern`, if they fill most of the rows that hold a value."""
        if not (matches := list(filter(pattern.fullmatch, self._counts))):
            return []
        total = sum(n for level, n in self._counts.items() if not _MISSING_PATTERN.fullmatch(level))
        return matches if 2 * sum(self._counts[level] for level in matches) > total else []

    def reject_dates(self) -> None:
        """Text dates have no unit, and often no certain order of day and month."""
        if dates := self._match_majority(_DATE_PATTERN):
            raise DataError(
                f"Column `{self._name}` holds dates or times as text: "
                f"{self._describe_first_row(dates)}. Convert it to numbers in the unit that you "
                "want, or wrap it in C() if these are levels."
            )

    def reject_numbers(self) -> None:
        """One non-numeric entry, or a decimal comma, makes a library read numbers as text."""
        if numbers := self._match_majority(_NUMBER_PATTERN):
            levels = np.array(list(self._counts), dtype=object)
            unparsable = levels[pd.isna(pd.to_numeric(levels, errors="coerce"))].tolist()
            examples = list(self._counts.keys() - numbers) or unparsable or numbers
            raise DataError(
                f"Column `{self._name}` is text, but mostly numbers: "
                f"{self._describe_first_row(examples)}. Convert it to numbers (check for decimal "
                "commas, thousands separators, quotes, padding and missing-value markers), or wrap "
                "it in C() if these are levels."
            )

    def reject_missing_markers(self) -> None:
        """pandas reads NA as missing, and polars and pyarrow as a string."""
        markers = list(filter(_MISSING_PATTERN.fullmatch, self._counts))
        if markers and not ("+" in self._counts and set(markers) <= {"-", "--"}):
            raise DataError(
                f"In column `{self._name}`, {self._describe_first_row(markers)}, which may mean a "
                "missing value. If so, tell the file's reader (`na_values` in pandas, "
                "`null_values` in polars, `strings_can_be_null` in pyarrow). If it is a level, "
                "make the column categorical."
            )

    def reject_spelling_variants(self) -> None:
        """Levels that differ only in letter case, spacing or encoding are usually one level."""
        spellings: dict[str, str] = {}
        for level in self._counts:
            normalized = " ".join(unicodedata.normalize("NFKC", level).casefold().split())
            if (other := spellings.setdefault(normalized, level)) != level:
                raise DataError(
                    f"Column `{self._name}` holds both {other!r} and {level!r}, which differ only "
                    "in letter case, spacing or encoding. Spell them alike, or wrap the column in "
                    "C() if they are different levels."
                )

    def reject_identifiers(self, *, is_named: bool) -> None:
        """A column of many levels must be named in the formula, and average two rows per level."""
        level_count, row_count = len(self._counts), sum(self._counts.values())
        if level_count > _MAX_UNCHECKED_LEVELS and (2 * level_count > row_count or not is_named):
            raise DataError(
                f"Column `{self._name}` holds {level_count} distinct strings in {row_count} rows, "
                f"as identifiers do: {self._describe_first_row(list(self._counts))}. Leave it out, "
                "or wrap it in C() for a coefficient each."
            )


def _convert_dictionary(series: nw.Series, has_order: bool) -> pd.Series:
    """Encoding an Arrow array lists levels by first appearance, which the user did not choose."""
    array = series.to_native().combine_chunks()
    codes = array.indices.cast("int64").fill_null(-1).to_numpy()
    levels = pd.Index(array.dictionary.to_pylist())
    values = pd.Categorical.from_codes(codes, pd.RangeIndex(len(levels)))
    values = values.set_categories(np.flatnonzero(levels.notna()))
    values = values.rename_categories(levels.dropna())
    is_appearance_order = np.array_equal(pd.unique(codes[codes >= 0]), np.arange(len(levels)))
    if has_order or array.type.ordered or not is_appearance_order or levels.is_monotonic_increasing:
        return pd.Series(values)
    column = pd.Series(values.reorder_categories(values.categories.sort_values()))
    column.attrs[_IS_UNORDERED] = True
    return column


def _convert_narwhals(series: nw.Series, has_order: bool) -> pd.Series:
    dtype = series.dtype
    if dtype == nw.Categorical and series.implementation.is_pyarrow():
        return _convert_dictionary(series, has_order)
    if dtype == nw.Enum:
        return pd.Series(pd.Categorical(series.to_list(), series.cat.get_categories().to_list()))
    if dtype == nw.Categorical:
        # polars keeps no order of levels.
        return pd.Series(pd.Categorical(series.to_list()))
    if dtype.is_integer() and series.null_count():
        # As floats, long identifiers would merge.
        integers = series.fill_null(0).to_numpy()
        return pd.Series(pd.arrays.IntegerArray(integers, series.is_null().to_numpy()))
    if dtype.is_nested():
        return pd.Series(series.to_list())
    column: pd.Series = pd.Series(series.to_numpy())
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        return column.dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    return column


def _convert_to_series(values: Any, name: str, has_order: bool) -> pd.Series:
    if isinstance(values, list | tuple):
        # pandas would make floats of integers that include a None.
        values = pd.Series(values, dtype=object if any(v is None for v in values) else None)
    elif isinstance(values, range | pd.api.extensions.ExtensionArray | pd.Index):
        values = pd.Series(values)
    if isinstance(values, pd.Series):
        if not isinstance(values.dtype, pd.ArrowDtype):
            return values.reset_index(drop=True)
        values = values.array
    if is_traced(values):
        raise DataError(f"Column `{name}` is traced. Under jit or vmap, pass arrays to jd.Model.")
    if isinstance(values, pd.arrays.ArrowExtensionArray) or hasattr(values, "dictionary_encode"):
        import pyarrow as pa  # noqa: PLC0415 - optional, and already in use if the column is Arrow's

        values = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
        values = pa.chunked_array([values]) if isinstance(values, pa.Array) else values
    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        return _convert_narwhals(series, has_order)
    if np.ndim(values) != 1:
        raise DataError(f"Column `{name}` has shape {np.shape(values)}, not one value per row.")
    return pd.Series(values if isinstance(values, np.ma.MaskedArray) else np.asarray(values))


def _convert_objects(series: pd.Series, name: str) -> pd.Series:
    kind = "string" if series.dtype != object else pd.api.types.infer_dtype(series.dropna())
    if kind in ("boolean", "integer"):
        return pd.Series(pd.array(series.where(series.notna(), None).tolist()))
    if kind in _NUMERIC_OBJECTS:
        return pd.Series(series.to_numpy(float, na_value=np.nan))
    if kind in _TIME_OBJECTS:
        zones = {getattr(value, "tzinfo", None) for value in series.dropna()}
        return pd.to_datetime(series, utc=len(zones) > 1)
    if kind == "timedelta":
        return pd.to_timedelta(series)
    try:
        codes, levels = series.array.factorize()
    except TypeError:
        raise DataError(f"Column `{name}` must hold one number or string per row.") from None
    column = _encode_text(codes, levels.tolist(), name, sort=True)
    column.attrs[_IS_TEXT] = True
    return column


def read_column(values: Any, name: str, *, has_order: bool = False) -> pd.Series:
    """Floats, integers, booleans, dates, durations or a categorical, indexed by position.

    Text becomes a categorical, which `CategoricalEncoder` can validate. `has_order` says that the
    user chose the order of an Arrow dictionary's levels.
    """
    series = _convert_to_series(values, name, has_order)
    if isinstance(series.dtype, pd.CategoricalDtype):
        levels = series.dtype.categories.tolist()
        if all(x and x == x.strip() for x in levels if isinstance(x, str)):
            return series
        column = _encode_text(series.cat.codes.to_numpy(), levels, name, sort=False)
        column.attrs = series.attrs
        return column
    if series.dtype.kind == "c":
        raise DataError(f"Column `{name}` holds complex numbers.")
    if series.dtype.kind == "f" and series.dtype != np.float64:
        # A nullable column can hold NaN as well as null.
        return pd.Series(series.to_numpy(float, na_value=np.nan))
    if series.dtype.kind not in "biufmM":
        series = _convert_objects(series, name)
    # Libraries differ in their unit, which poly() and the like would take for the value's.
    return series.dt.as_unit("us") if series.dtype.kind in "mM" else series


def convert_to_labels(column: pd.Series, name: str) -> pd.Series:
    """A column of labels, as integers if pandas has read 1, 2, NA as 1.0, 2.0, NaN."""
    if column.dtype.kind != "f":
        return column
    if column.abs().between(2**53, np.inf, inclusive="left").any():
        raise DataError(
            f"`{name}` holds labels as floats, which have lost their last digits. Read the column "
            "as text or as integers."
        )
    return column.convert_dtypes() if column.hasnans else column


def convert_to_floats(
    column: pd.Series, name: str, *, binary: bool = False, rows: Array = None
) -> Array:
    """A column as floats. With `binary`, the two levels in `rows` are 0 and 1, and others NaN."""
    column = parse_booleans(column)
    if column.dtype.kind in "biuf":
        return np.asarray(column.array.to_numpy(float, na_value=np.nan))
    if is_text(column):
        encoder = CategoricalEncoder(column, name, rows)
        encoder.reject_dates()
        encoder.reject_numbers()
        encoder.reject_missing_markers()
        encoder.reject_spelling_variants()
    if column.isna().all():
        return np.full(len(column), np.nan)
    if not (binary and isinstance(column.dtype, pd.CategoricalDtype)):
        example = column.dropna().head(1).tolist()
        raise DataError(f"`{name}` must hold numbers, but holds text, levels or dates: {example}.")
    levels = CategoricalEncoder(column, name, rows).get_binary_levels()
    return np.select([column == level for level in levels], [0.0, 1.0], np.nan)


def get_success_level(column: pd.Series, name: str, rows: Array = None) -> str | None:
    """The level that `convert_to_floats` codes as 1; None for a column of numbers or booleans."""
    if not isinstance(parse_booleans(column).dtype, pd.CategoricalDtype) or column.isna().all():
        return None
    return str(CategoricalEncoder(column, name, rows).get_binary_levels()[1])


def broadcast_scalars(data: Any) -> Any:
    """`data`, with each scalar in a dict of columns repeated for every row."""
    if not isinstance(data, Mapping):
        return data
    scalars = {
        key: value if pd.api.types.is_scalar(value) else value.item()
        for key, value in data.items()
        if pd.api.types.is_scalar(value) or getattr(value, "shape", None) == ()
    }
    row_count = max((len(value) for key, value in data.items() if key not in scalars), default=1)
    return dict(data) | {key: [value] * row_count for key, value in scalars.items()}


class Table:
    """Named columns of equal length, read by position whatever the table's index."""

    def __init__(self, data: Any) -> None:
        self._pandas_metadata: dict[str, Any] = {}
        if isinstance(data, np.ndarray) and data.dtype.names:
            data = {name: data[name] for name in data.dtype.names}
        if isinstance(data, Mapping | pd.DataFrame):
            headers = [(key, str(key)) for key in data]
        elif hasattr(type(data), "replace_schema_metadata"):
            # narwhals refuses an Arrow table in which headers repeat, as blank ones do.
            self._pandas_metadata = data.schema.pandas_metadata or {}
            headers = list(enumerate(data.column_names))
        else:
            try:
                data = nw.from_native(data, eager_only=True)
            except TypeError:
                raise DataError(
                    "The data must be a pandas, polars or pyarrow table or a dict of columns, not "
                    f"{type(data).__name__}. Collect a lazy table first."
                ) from None
            headers = [(name, name) for name in data.columns]
        self._data = data
        exact = {header: key for key, header in headers}
        # Padding and a byte-order mark are invisible, so a name is found without them.
        stripped = [header.replace("\ufeff", "").strip() for _, header in headers]
        self._keys = exact | {name: key for name, (key, _) in zip(stripped, headers, strict=True)}
        self._duplicates = {name for name, count in Counter(stripped).items() if count > 1}
        self.names = list(dict.fromkeys(stripped))
        # A keyboard and a file may encode one character differently, as with the micro sign.
        normalized = [unicodedata.normalize("NFKC", name) for name in self.names]
        counts = Counter(normalized)
        pairs = zip(normalized, self.names, strict=True)
        self._aliases = {alias: name for alias, name in pairs if counts[alias] == 1}
        self._first_column: tuple[str, int] | None = None
        #: The pandas index, of the table or of a dict's first Series that was read.
        self.index = get_pandas_index(data)

    def __contains__(self, name: str) -> bool:
        return self._resolve_name(name) in self._keys

    def _resolve_name(self, name: str) -> str:
        normalized = unicodedata.normalize("NFKC", name)
        return name if name in self._keys else self._aliases.get(normalized, name)

    @property
    def row_count(self) -> int:
        """The number of rows. In a dict, that of the columns that were read."""
        if not isinstance(self._data, Mapping):
            return len(self._data)
        if self._first_column is None and self.names:
            self.get_column(self.names[0])
        return self._first_column[1] if self._first_column else 0

    def list_variables(self, formula: str = "") -> list[str]:
        """The columns that `.` stands for: all except a stored pandas index and blank columns."""
        names = []
        for name in self.names:
            if not _NO_HEADER.fullmatch(name) or (name and name in formula):
                names.append(name)
            elif read_column(self._data[self._keys[name]], name).notna().any():
                raise DataError(
                    f"A column has values but no header, and was read as {name!r}. Drop it if it "
                    "numbers the rows, or give it a name."
                )
        index_columns = self._pandas_metadata.get("index_columns", ())
        return [name for name in names if name not in index_columns]

    def get_column(self, name: str, *, as_levels: bool = False) -> pd.Series:
        """One column; see `read_column`. `as_levels` says that its values are labels."""
        if (name := self._resolve_name(name)) not in self._keys:
            message = describe_unknown_name("column", name, self.names)
            raise DataError(message + self._get_parsing_hint())
        if name in self._duplicates:
            raise DataError(f"The table has several columns named `{name}`.")
        values = self._data[self._keys[name]]
        if isinstance(self._data, Mapping):
            require_same_order(self.index, values, name)
            self.index = get_pandas_index(values) if self.index is None else self.index
        column = read_column(values, name, has_order=bool(self._pandas_metadata))
        self._first_column = self._first_column or (name, len(column))
        if len(column) != self._first_column[1]:
            raise DataError(
                f"Columns differ in length: `{name}` has {len(column)} rows, and "
                f"`{self._first_column[0]}` has {self._first_column[1]}."
            )
        return convert_to_labels(column, name) if as_levels else column

    def _get_parsing_hint(self) -> str:
        if len(self.names) == 1 and any(separator in self.names[0] for separator in ";,\t|"):
            return " The table has one column: was its file read with the wrong separator?"
        if len(self.names) > 1 and all(map(_NO_HEADER.fullmatch, self.names[1:])):
            return " Its columns have no headers: does the file have a title above them?"
        return ""

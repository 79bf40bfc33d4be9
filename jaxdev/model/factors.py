"""Evaluate a formula's factors on a table's rows, and repeat them on new rows.

As in R, an expression sees the rows that are later dropped for a missing value in another column.
"""

import contextlib
import functools
import itertools
import operator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from formulaic import FactorValues

from jaxdev.arrays import Array
from jaxdev.errors import DataError
from jaxdev.model.parsing import Expression, compile_source
from jaxdev.model.scope import Scope
from jaxdev.model.tables import Columns, is_text
from jaxdev.model.transforms import FUNCTIONS, WEIGHTED_TRANSFORMS

_TOLERANCE = 1e-9
_STATEFUL_FLAG = "__is_stateful_transform__"
_NUMERIC_RESULTS = ("integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty")
_COMPARISON_METHODS = ("eq", "ne", "lt", "le", "gt", "ge", "between")
# Every combination of truth values for four undefined comparisons.
_MAX_ASSIGNMENTS = 16
_MAX_REPEATED_ROWS = 10**7
_REFERENCE_ROW_COUNT = 1024
# An expression that calls one of these is given the missing values.
_MISSING_VALUE_FUNCTIONS = frozenset(
    "fillna ffill bfill interpolate isna isnull notna notnull isnan nan_to_num".split()  # noqa: SIM905
)
# These keep a missing value missing. `isin` or a caller's function may turn it into a level.
_PROPAGATING_FUNCTIONS = frozenset({"I", "C", "lag", "shift", "diff"})


class FactorData(NamedTuple):
    """A factor's values: floats of shape (rows,) or (rows, columns), or a `pd.Categorical`."""

    values: Any
    #: formulaic's column names or contrasts, if any.
    metadata: Any = None
    #: Whether the floats were booleans, which cannot show that an operand was missing.
    is_boolean: bool = False

    @property
    def is_categorical(self) -> bool:
        """Whether the values are levels."""
        return isinstance(self.values, pd.Categorical)

    def find_missing(self) -> Array:
        """A mask of the rows without a value."""
        if self.is_categorical:
            return self.values.codes < 0
        return np.isnan(self.values).any(tuple(range(1, self.values.ndim)))

    def select(self, rows: Array | slice) -> Self:
        """The values at `rows`."""
        return self._replace(values=self.values[rows])

    def scatter(self, rows: Array, row_count: int) -> Self:
        """The values at the increasing indices `rows` among `row_count`; the others are missing."""
        if len(rows) == row_count:
            return self
        if self.is_categorical:
            codes = np.full(row_count, -1)
            codes[rows] = self.values.codes
            return self._replace(values=pd.Categorical.from_codes(codes, dtype=self.values.dtype))
        values = np.full((row_count, *self.values.shape[1:]), np.nan)
        values[rows] = self.values
        return self._replace(values=values)

    def is_close(self, other: "FactorData", magnitude: float | None = None) -> bool:
        """Whether both agree, up to rounding in numbers of this `magnitude`."""
        if self.values.shape != other.values.shape or self.is_categorical != other.is_categorical:
            return False
        if self.is_categorical:
            is_missing_in_one = self.find_missing() != other.find_missing()
            return not (self.find_differences(other) | is_missing_in_one).any()
        tolerance = _TOLERANCE * (self.compute_magnitude() if magnitude is None else magnitude)
        return np.allclose(other.values, self.values, _TOLERANCE, tolerance, equal_nan=True)

    def find_differences(self, other: "FactorData") -> Array:
        """A mask of the rows whose values are not exactly equal."""
        if self.values.shape != other.values.shape or self.is_categorical != other.is_categorical:
            return np.ones(len(self.values), bool)
        if self.is_categorical:
            return self.values.codes != recode_levels(other.values, self.values.categories).codes
        return (self.values != other.values).any(tuple(range(1, self.values.ndim)))

    def compute_magnitude(self) -> float:
        """The mean absolute value."""
        values = np.zeros(0) if self.is_categorical else self.values
        return float(abs(values[np.isfinite(values)]).sum() / max(values.size, 1))


def recode_levels(values: pd.Categorical, levels: pd.Index) -> pd.Categorical:
    """`values` as `levels`; any other is missing. Equal levels may differ in type: 2 and 2.0."""
    code_by_level = {level: code for code, level in enumerate(levels.tolist())}
    codes = np.array([code_by_level.get(level, -1) for level in values.categories.tolist()] + [-1])
    return pd.Categorical.from_codes(codes[values.codes], levels, validate=False)


def _convert_column(column: pd.Series) -> FactorData:
    """The factor of a plain column name."""
    if column.dtype.kind in "biuf":
        return FactorData(np.asarray(column.array.to_numpy(float, na_value=np.nan)))
    return FactorData(pd.Categorical(column.array, copy=False))


def _prepare_inputs(expression: Expression, columns: Columns) -> Columns:
    """The columns that `expression` uses. Text is passed as objects, so it can map to numbers."""
    inputs = {name: columns[name] for name in expression.names if name in columns}
    for name, column in inputs.items():
        if is_text(column) and name not in expression.factor_names:
            inputs[name] = pd.Series(np.asarray(column.array, object), dtype=object)
    return inputs


def _select_rows(expression: Expression, name: str, column: pd.Series, rows: Array) -> pd.Series:
    values = column.array[rows]
    if column.dtype.kind not in "biuf":
        return pd.Series(values, dtype=column.dtype, copy=False)
    # Powers of integers overflow, but levels should be named 2 and not 2.0.
    is_integer = column.dtype.kind in "iu" and name in expression.names_in_factors
    # The sum of two booleans is their `or`.
    is_boolean = column.dtype.kind == "b" and name not in expression.summed_names
    if (is_integer or is_boolean) and not values.isna().any():
        return pd.Series(np.asarray(values, bool if is_boolean else np.int64), copy=False)
    return pd.Series(values.to_numpy(float, na_value=np.nan), copy=False)


def _map_categories(method: Any, *args: Any, **kwargs: Any) -> Any:
    """pandas returns a categorical from a one-to-one map, even to numbers."""
    result = method(*args, **kwargs)
    is_categorical = isinstance(getattr(result, "dtype", None), pd.CategoricalDtype)
    if is_categorical and result.dtype.categories.dtype.kind in "biuf":
        return result.astype(object).infer_objects()
    return result


def _align_rows(result: Any, row_count: int) -> Any:
    """Grouped operations return their rows in another order, which only the index records."""
    if len(result) != row_count or result.index.equals(pd.RangeIndex(row_count)):
        return result
    if result.index.nlevels > 1:
        raise ValueError("its result has a MultiIndex, so its rows cannot be matched")
    ordered = result.sort_index()
    return ordered if ordered.index.equals(pd.RangeIndex(row_count)) else result


def _convert_result(result: Any, row_count: int) -> FactorData:
    metadata = None
    if isinstance(result, FactorValues):
        result, metadata = result.__wrapped__, result.__formulaic_metadata__
    if isinstance(result, pd.Series | pd.DataFrame):
        result = _align_rows(result, row_count)
    if isinstance(result, dict | pd.DataFrame):
        parts = {key: part for key, part in result.items() if not str(key).startswith("__")}
        options = {} if metadata is None else {"metadata": metadata}
        metadata = FactorValues(parts, column_names=tuple(parts), **options).__formulaic_metadata__
        result = np.column_stack([np.asarray(part, dtype=float) for part in parts.values()])
    if not isinstance(result, pd.Series | pd.Categorical):
        result = np.asarray(result)
        result = np.full(row_count, result) if result.ndim == 0 else result
    if len(result) != row_count or result.ndim > 2:
        raise ValueError(f"its result has shape {result.shape}, but there are {row_count} rows")
    is_factor = metadata is not None and metadata.kind.value == "categorical"
    kind = result.dtype.kind
    if kind == "O" and pd.api.types.infer_dtype(result) in _NUMERIC_RESULTS:
        kind = "f"
    if is_factor or kind in "OUST":
        return FactorData(pd.Categorical(result), metadata)
    if kind not in "biuf":
        raise ValueError(f"its result has the type {result.dtype}; convert it to real numbers")
    if result.ndim == 1 and not (isinstance(result.dtype, np.dtype) and result.dtype != object):
        result = pd.Series(result).to_numpy(float, na_value=np.nan)
    return FactorData(np.asarray(result, dtype=float), metadata, kind == "b")


@dataclass
class _Comparisons:
    """Performs an expression's comparisons, and records the rows where an operand is missing."""

    row_count: int
    #: The truth value to substitute in those rows, for each such comparison in turn.
    assignment: tuple[bool, ...] = ()
    masks: list[Array] = field(default_factory=list)

    def compare_operands(self, function: Any, *operands: Any, **options: Any) -> Any:
        result, shape = function(*operands, **options), (self.row_count,)
        is_missing = np.zeros(shape, bool)
        for operand in operands:
            if getattr(operand, "shape", None) == shape:
                is_missing |= np.asarray(pd.isna(operand))
        if getattr(result, "shape", None) != shape or not is_missing.any():
            return result
        self.masks.append(is_missing)
        if len(self.masks) > len(self.assignment):
            return result
        return result | is_missing if self.assignment[len(self.masks) - 1] else result & ~is_missing


@dataclass(frozen=True)
class Evaluator:
    """An expression on given columns. Stateful transforms keep their parameters in `states`."""

    expression: Expression
    inputs: Columns
    scope: Scope
    states: dict[int, Any] = field(default_factory=dict)

    def evaluate(self, rows: Array, frequency: Array | None = None) -> FactorData:
        """The values at `rows`. Transforms without a state estimate it, with this `frequency`.

        NumPy makes a comparison with NaN false. As in R, a row whose value depends on the outcome
        of such a comparison is missing.
        """
        comparisons = _Comparisons(len(rows))
        data = self.run_once(rows, frequency, comparisons)
        if not comparisons.masks:
            return data
        is_undefined, is_changed = np.any(comparisons.masks, 0), np.zeros(len(rows), bool)
        assignments = itertools.product((True, False), repeat=len(comparisons.masks))
        for assignment in itertools.islice(assignments, _MAX_ASSIGNMENTS):
            other = self.run_once(rows, frequency, _Comparisons(len(rows), assignment))
            is_changed |= data.find_differences(other)
        defined_rows = np.flatnonzero(~(is_undefined & is_changed))
        return data.select(defined_rows).scatter(defined_rows, len(rows))

    def run_once(
        self, rows: Array, frequency: Array | None, comparisons: _Comparisons | None = None
    ) -> FactorData:
        """`evaluate`, with NumPy's result for a comparison with NaN."""
        compare = (comparisons or _Comparisons(len(rows))).compare_operands

        def bind_call(call_index: int, function: Any) -> Any:
            if getattr(function, _STATEFUL_FLAG, False):
                is_weighted = function in WEIGHTED_TRANSFORMS.values()
                options = {"_frequency": frequency} if is_weighted else {}
                state = self.states.setdefault(call_index, {})
                return functools.partial(function, _state=state, **options)
            is_method = isinstance(getattr(function, "__self__", None), pd.Series)
            if is_method and function.__name__ in ("map", "apply", "replace"):
                return functools.partial(_map_categories, function)
            if is_method and function.__name__ in _COMPARISON_METHODS:
                return functools.partial(compare, function.__func__, function.__self__)
            return function

        expression, values = self.expression, FUNCTIONS | self.scope.values
        for name, column in self.inputs.items():
            values[name] = _select_rows(expression, name, column, rows)
        namespace = {"_values": values, "_functions": FUNCTIONS | self.scope.functions}
        namespace |= {"_bind": bind_call, "_compare": compare, "_operator": operator}
        try:
            with np.errstate(all="ignore"):
                result = eval(compile_source(expression.source), namespace)
                return _convert_result(result, len(rows))
        except Exception as error:  # The expression is the caller's code.
            reason = f"{type(error).__name__}: {error}"
            raise DataError(f"Cannot evaluate `{expression.text}`: {reason}") from error


class RowInfo(NamedTuple):
    """Each array has one entry for each row of the table."""

    #: Rows whose weight, frequency and trials are not 0.
    is_present: Array
    #: Rows with no missing value in any column that the model uses.
    is_complete: Array
    frequency: Array | None
    #: With `by`, each row's group code.
    groups: Array | None


def find_complete_rows(columns: Columns, row_count: int) -> Array:
    """A mask of the rows with no missing value."""
    is_missing = np.zeros(row_count, bool)
    for column in columns.values():
        is_missing |= np.asarray(column.array.isna())
    return ~is_missing


def _find_usable_rows(expression: Expression, inputs: Columns, row_count: int) -> Array:
    accepts_missing = not expression.callees.isdisjoint(_MISSING_VALUE_FUNCTIONS)
    return find_complete_rows({} if accepts_missing else inputs, row_count)


@dataclass(frozen=True)
class FittedFactor:
    """An expression and the state from fitting that it needs on new rows."""

    expression: Expression
    states: dict[int, Any] = field(default_factory=dict)
    #: Whether a row's value depends on other rows, as that of `x - x.mean()` does.
    is_row_dependent: bool = False
    #: The types of the inputs that were declared categorical.
    dtypes: dict[str, Any] = field(default_factory=dict)
    #: Inputs and values of some fitted rows, which an opaque expression must reproduce.
    reference: tuple[Columns, FactorData] | None = None
    levels: pd.Index | None = None

    def evaluate(self, columns: Columns, row_count: int, scope: Scope) -> FactorData | None:
        """The values on new rows, with their own levels; None if no row has its inputs."""
        expression = self.expression
        if self.is_row_dependent:
            raise DataError(
                f"`{expression.text}` depends on the other rows of its column, so on new rows it "
                "is another function. Use center(), scale() or a constant, or make it a column."
            )
        if expression.source is None:
            return _convert_column(columns[expression.names[0]])
        inputs = _prepare_inputs(expression, columns)
        inputs = {name: self._restore_type(name, column) for name, column in inputs.items()}
        rows = np.flatnonzero(_find_usable_rows(expression, inputs, row_count))
        if not len(rows):
            return None
        evaluator = Evaluator(expression, inputs, scope, self.states)
        if self.reference is None:
            return evaluator.evaluate(rows).scatter(rows, row_count)
        reference_inputs, expected = self.reference
        count = len(expected.values)
        inputs = {k: _concatenate(reference_inputs[k], inputs[k].iloc[rows]) for k in inputs}
        data = replace(evaluator, inputs=inputs).evaluate(np.arange(count + len(rows)))
        if not expected.is_close(data.select(slice(count))):
            raise DataError(
                f"`{expression.text}` no longer gives the values that the model was fitted on. "
                "A variable that it reads has changed, or it depends on the other rows. Refit the "
                "model, or make the expression a column."
            )
        return data.select(slice(count, None)).scatter(rows, row_count)

    def _restore_type(self, name: str, column: pd.Series) -> pd.Series:
        """Codes and comparisons of a categorical depend on its levels and their order."""
        if (dtype := self.dtypes.get(name)) is None:
            return column.astype(object) if column.dtype.name == "category" else column
        values = pd.Categorical(column.array)
        unseen = column[(recode_levels(values, dtype.categories).codes < 0) & (values.codes >= 0)]
        if len(unseen) and dtype.ordered:
            raise DataError(f"The ordered column `{name}` has no level {unseen.iloc[0]!r}.")
        levels = dtype.categories
        levels = pd.Index([*levels, *unseen.unique()]) if len(unseen) else levels
        return pd.Series(pd.Categorical(recode_levels(values, levels), ordered=dtype.ordered))


def _concatenate(reference: pd.Series, new: pd.Series) -> pd.Series:
    if isinstance(new.dtype, pd.CategoricalDtype):
        reference = reference.astype(object).astype(new.dtype)
    return pd.concat([reference, new], ignore_index=True)


def _is_reproduced(evaluator: Evaluator, rows: Array, data: FactorData, subsets: Any) -> bool:
    """Whether each of `subsets` of the `rows`, evaluated alone, gives its part of `data`."""
    magnitude = data.compute_magnitude()
    try:
        return all(data.select(k).is_close(evaluator.evaluate(rows[k]), magnitude) for k in subsets)
    except DataError:
        return False


def _find_extreme_rows(data: FactorData) -> Array:
    values = data.values.codes if data.is_categorical else data.values
    rows = np.flatnonzero(~(is_missing := data.find_missing()) | is_missing.all())
    values = values.reshape(len(values), -1)[:, [0, -1]][rows]
    extremes = rows[[*values.argmin(0), *values.argmax(0)]]
    return np.unique([0, *extremes, is_missing.argmax(), len(is_missing) - 1])


def _is_row_dependent(evaluator: Evaluator, rows: Array, data: FactorData) -> bool:
    """Whether the most extreme rows change their values when evaluated alone or repeated."""
    extremes = _find_extreme_rows(data)
    return not _is_reproduced(evaluator, rows, data, [*extremes[:, None], extremes.repeat(2)])


def _is_order_dependent(evaluator: Evaluator, rows: Array, data: FactorData) -> bool:
    # The reversal moves both ends, and the shuffle exposes a symmetric window.
    orders = np.arange(len(rows))[::-1], np.random.default_rng(0).permutation(len(rows))
    calls_lag = "lag" in evaluator.expression.functions - evaluator.scope.functions.keys()
    return calls_lag or not _is_reproduced(evaluator, rows, data, orders)


def _evaluate_in_order(evaluator: Evaluator, row_info: RowInfo) -> FactorData:
    """An expression such as a lag, on every row of the table."""
    text, rows = evaluator.expression.text, np.arange(len(row_info.is_present))
    if row_info.frequency is not None and (row_info.frequency != 1).any():
        raise DataError(
            f"`{text}` depends on the order of the rows, which `frequency` leaves undefined. Add "
            "it to the table as a column."
        )
    data = evaluator.evaluate(rows)
    if row_info.groups is not None:
        members = pd.Series(rows).groupby(row_info.groups).indices.values()
        if not _is_reproduced(evaluator, rows, data, members):
            raise DataError(
                f"`{text}` depends on the order of the rows, and would read across the groups of "
                "`by`. Compute it by group, as in I(x.groupby(g).shift()), or make it a column."
            )
    return data


def _evaluate_repeated(evaluator: Evaluator, rows: Array, frequency: Array) -> FactorData:
    """The values that `rows` have when each occurs as often as its `frequency` says."""
    if (frequency == frequency.round()).all() and frequency.sum() <= _MAX_REPEATED_ROWS:
        counts = frequency.astype(int)
        data, first_rows = evaluator.evaluate(np.repeat(rows, counts)), np.cumsum(counts) - counts
        if data.is_close(data.select(np.repeat(first_rows, counts))):
            return data.select(first_rows)
    raise DataError(
        f"`{evaluator.expression.text}` depends on the other rows, so `frequency` must be whole "
        f"and sum to at most {_MAX_REPEATED_ROWS:,}, and a row's repeats must agree. Use center(), "
        "scale() or a constant, or make it a column."
    )


def _create_reference(inputs: Columns, rows: Array, data: FactorData) -> tuple[Columns, FactorData]:
    evenly_spaced = np.linspace(0, len(rows) - 1, _REFERENCE_ROW_COUNT).astype(int)
    sample = np.union1d(evenly_spaced, _find_extreme_rows(data))
    reference_inputs = {name: column.iloc[rows[sample]] for name, column in inputs.items()}
    return reference_inputs, FactorData(data.values[sample])


def fit_factor(
    expression: Expression, columns: Columns, scope: Scope, row_info: RowInfo
) -> tuple[FittedFactor, FactorData, Array]:
    """The fitted factor, its values on the table's rows, and a mask of rows to drop as missing."""
    row_count = len(row_info.is_present)
    if expression.source is None:
        data = _convert_column(columns[expression.names[0]])
        return FittedFactor(expression), data, data.find_missing()
    inputs = _prepare_inputs(expression, columns)
    is_usable = _find_usable_rows(expression, inputs, row_count)
    has_inputs = find_complete_rows(inputs, row_count)

    def estimate_state(mask: Array) -> tuple[Evaluator, Array, Array | None, FactorData]:
        evaluator, rows = Evaluator(expression, inputs, scope), np.flatnonzero(mask)
        frequency = None if row_info.frequency is None else row_info.frequency[rows]
        return evaluator, rows, frequency, evaluator.evaluate(rows, frequency)

    try:
        evaluator, rows, frequency, data = estimate_state(is_usable & row_info.is_present)
    except DataError:
        # A row that is dropped anyway may hold a value that the expression rejects.
        is_usable &= row_info.is_complete | ~row_info.is_present
        evaluator, rows, frequency, data = estimate_state(is_usable & row_info.is_present)

    if expression.is_opaque and _is_order_dependent(evaluator, rows, data):
        data = _evaluate_in_order(Evaluator(expression, inputs, scope), row_info)
        may_hide_missing = not expression.callees <= _PROPAGATING_FUNCTIONS
        is_unknown = ~is_usable & (may_hide_missing and (data.is_boolean or data.is_categorical))
        is_dropped = data.find_missing() | is_unknown
        return FittedFactor(expression, is_row_dependent=True), data, is_dropped

    is_row_dependent = expression.is_opaque and _is_row_dependent(evaluator, rows, data)
    is_partial = row_info.is_present & ~is_usable
    if len(inputs) > 1 and is_partial.any() and (is_row_dependent or evaluator.states):
        # In `center(z) * x`, the centre includes the rows that lack only `x`. That needs an
        # expression that is missing in exactly those rows.
        with contextlib.suppress(DataError):
            extended = estimate_state(row_info.is_present)
            is_missing = extended[0].run_once(*extended[1:3]).find_missing()
            if np.array_equal(is_missing, is_partial[row_info.is_present]):
                evaluator, rows, frequency, data = extended
    has_custom_state = any(hasattr(f, _STATEFUL_FLAG) for f in scope.functions.values())
    is_unweighted = has_custom_state or not expression.parameter_names.isdisjoint(inputs)
    needs_repetition = is_row_dependent or (evaluator.states and is_unweighted)
    if needs_repetition and frequency is not None and (frequency != 1).any():
        evaluator = Evaluator(expression, inputs, scope)
        data = _evaluate_repeated(evaluator, rows, frequency)
    needs_reference = expression.is_opaque and not is_row_dependent
    reference = _create_reference(inputs, rows, data) if needs_reference else None
    dtypes = {k: c.dtype for k, c in inputs.items() if hasattr(c, "cat") and not is_text(c)}
    fitted = FittedFactor(expression, evaluator.states, is_row_dependent, dtypes, reference)
    if (is_usable & ~row_info.is_present).any() and not is_row_dependent:
        # An absent row may hold anything, such as a value beyond a spline's knots.
        with contextlib.suppress(DataError):
            data, rows = evaluator.evaluate(np.flatnonzero(is_usable)), np.flatnonzero(is_usable)
    data = data.scatter(rows, row_count)
    # A NaN from numbers is an error, and is kept to be reported. A missing level is dropped.
    has_levels = data.is_categorical or data.is_boolean or "cut" in expression.callees
    may_be_missing = ~has_inputs | (row_info.is_present & has_levels)
    return fitted, data, ~is_usable | (data.find_missing() & may_be_missing)

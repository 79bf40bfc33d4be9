"""Encode evaluated factors as a design matrix, in fitting and on new rows."""

import functools
import itertools
import math
import pickle
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic import FactorValues, ModelSpec
from formulaic.errors import DataMismatchWarning, FormulaicError

from jaxdev.arrays import Array
from jaxdev.errors import DataError, describe_unknown_name
from jaxdev.execution.transfers import allocate_aligned
from jaxdev.memory import require_memory
from jaxdev.model.factors import FactorData, FittedFactor, recode_levels
from jaxdev.model.parsing import ParsedFormula, format_term, list_expressions, list_variable_names
from jaxdev.model.scope import Scope, SharedVariable
from jaxdev.model.tables import Columns, Table, convert_to_floats, parse_booleans

# An additive design is written this many numbers at a time, which stay in the cache.
_CACHED_BLOCK_SIZE = 2**16
# formulaic makes several copies of a block.
_ENCODED_BLOCK_SIZE = 2**24
# A wider design takes minutes to encode, so the memory for its p x p information is checked first.
_MAX_UNCHECKED_COLUMNS = 200_000
Factors = Mapping[str, FactorData]
Levels = tuple[tuple[str, tuple[str, ...] | None], ...]
# All threads share the warning filters, and would restore each other's changes.
_WARNING_FILTERS = threading.RLock()


def has_intercept(spec: ModelSpec) -> bool:
    """Whether the first column is an intercept."""
    return any(term.degree == 0 for term in spec.terms)


def _count_columns(term: Any, factors: Factors) -> int:
    """An upper bound: a factor loses one column if the term's margin is in the model."""
    parts = (factors[factor.expr] for factor in term.factors if factor.metadata)
    return math.prod(
        len(part.values.categories) if part.is_categorical else math.prod(part.values.shape[1:])
        for part in parts
    )


def _bound_column_count(terms: Any, factors: Factors) -> int:
    """An upper bound on the design's columns, in which an interaction covers its margins."""
    counts = {frozenset(term.factors): _count_columns(term, factors) for term in terms}
    levels = {f for term in counts for f in term if f.metadata and factors[f.expr].is_categorical}
    margins = {term - {factor} for term in counts for factor in term & levels}
    return sum(count for term, count in counts.items() if term not in margins)


def _require_design_memory(terms: Any, factors: Factors, row_count: int, width: int) -> None:
    """Reject a design of `row_count` x `width` that cannot be allocated."""
    length = max(row_count, width) if width > _MAX_UNCHECKED_COLUMNS else row_count
    try:
        require_memory(8 * length * width, f"A dense design of {row_count:,} x {width:,}", "")
    except DataError as error:
        widest = format_term(max(terms, key=lambda term: _count_columns(term, factors)))
        raise DataError(
            f"{error}Its widest term is `{widest}`. Use fewer rows, merge levels, drop the term, "
            "or fit one model per level with `by`."
        ) from None


def _encode_rows(spec: ModelSpec, factors: Factors, row_count: int) -> tuple[Array, ModelSpec]:
    """formulaic's matrix without the intercept, and the spec for new rows."""
    context = {}
    for text, data in factors.items():
        values = pd.Series(data.values) if data.is_categorical else data.values
        context[text] = values if data.metadata is None else FactorValues(values, data.metadata)
    try:
        with _WARNING_FILTERS, warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            matrix = spec.get_model_matrix(pd.DataFrame(index=range(row_count)), context=context)
    except (DataMismatchWarning, FormulaicError, TypeError, ValueError) as error:
        reason = str(error).partition(". They")[0]
        raise DataError(f"Cannot evaluate `{' + '.join(factors)}`: {reason}") from error
    return np.asarray(matrix)[:, int(has_intercept(spec)) :], matrix.model_spec


def _create_spec(terms: Any) -> ModelSpec:
    return ModelSpec(terms, output="numpy", na_action="ignore")


def _get_additive_levels(terms: Any, factors: Factors) -> Levels | None:
    """Each term's name and levels, if each is one column of numbers or of strings. Else None."""
    result = []
    for term in terms:
        if len(term.factors) > 1:
            return None
        if (data := factors.get(term.factors[0].expr)) is None:
            continue
        levels = tuple(data.values.categories.tolist()) if data.is_categorical else None
        # A cache could not tell the level 1 from 1.0 or True.
        is_plain = all(isinstance(level, str) for level in levels or ())
        if not is_plain or data.metadata is not None or data.values.ndim > 1:
            return None
        result.append((term.factors[0].expr, levels))
    return tuple(result)


@functools.lru_cache(maxsize=256)
def _create_additive_spec(parsed: ParsedFormula, levels: Levels) -> ModelSpec:
    """formulaic chooses the columns of an additive design and their names, from a dummy row."""
    row = {
        text: FactorData(pd.Categorical(values[:1], values) if values else np.zeros(1))
        for text, values in levels
    }
    return _encode_rows(_create_spec(parsed.predictors), row, 1)[1]


def _encode_additive(spec: ModelSpec, factors: Factors, X: Array, rows: Array) -> None:
    """Write an additive design into `X`. formulaic's set-up would take most of a fit's time."""
    terms = {t.factors[0].expr: columns for t, columns in spec.term_indices.items() if t.degree > 0}
    first, step = int(has_intercept(spec)), max(_CACHED_BLOCK_SIZE // max(X.shape[1], 1), 1024)
    for start in range(0, len(X), step):
        selected = _to_slice(rows[start : start + step])
        for text, columns in terms.items():
            data = factors[text]
            block = X[start : start + step, columns[0] - first : columns[-1] + 1 - first]
            if data.is_categorical:
                coded_levels = np.arange(len(data.values.categories))[-len(columns) :]
                block[:] = data.values.codes[selected][:, None] == coded_levels
            else:
                block[:, 0] = data.values[selected]


def _to_slice(rows: Array) -> Array | slice:
    """Increasing `rows` as a slice if they are consecutive, which saves a copy."""
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] == len(rows) - 1 else rows


def build_design(
    source: ParsedFormula | ModelSpec, factors: Factors, rows: Array
) -> tuple[Array, ModelSpec]:
    """The design at the increasing `rows`, without the intercept, and the spec for new rows.

    A row with a missing level is NaN.
    """
    is_new = isinstance(source, ParsedFormula)
    spec: Any = _create_spec(source.predictors) if isinstance(source, ParsedFormula) else source
    terms = spec.formula
    width = _bound_column_count(terms, factors) if is_new else len(spec.column_names)
    _require_design_memory(terms, factors, len(rows), width)
    is_missing = np.zeros(len(rows), bool)
    for data in factors.values():
        is_missing |= data.is_categorical and data.values.codes[rows] < 0
    if (levels := _get_additive_levels(terms, factors)) is not None:
        spec = _create_additive_spec(source, levels) if is_new else spec
        X = allocate_aligned((len(rows), len(spec.column_names) - has_intercept(spec)))
        _encode_additive(spec, factors, X, rows)
    else:
        X, complete_rows = None, np.flatnonzero(~is_missing)
        step = max(_ENCODED_BLOCK_SIZE // max(width, 1), 1)
        for start in range(0, len(complete_rows), step):
            indices = complete_rows[start : start + step]
            selected = _to_slice(rows[indices])
            parts = {text: data.select(selected) for text, data in factors.items()}
            block, spec = _encode_rows(spec, parts, len(indices))
            # Each pass over a tall design would copy one that is not contiguous and aligned.
            X = allocate_aligned((len(rows), block.shape[1])) if X is None else X
            X[_to_slice(indices)] = block
        X = np.empty((len(rows), width - has_intercept(spec))) if X is None else X
    X[is_missing] = np.nan
    return X, spec


def sum_offsets(offsets: Factors) -> Array:
    """The total of the formula's `offset()` terms in each row."""
    return sum(data.values.reshape(len(data.values), -1).sum(1) for data in offsets.values())


@dataclass(frozen=True)
class FormulaSpec:
    """Encodes new rows as the design columns and the offset that a model was fitted on."""

    formula: str
    parsed: ParsedFormula
    #: A snapshot of the caller's variables.
    scope: Scope
    factors: dict[str, FittedFactor]
    design: ModelSpec
    #: The columns used, each with the levels seen in fitting if it is a factor.
    levels: dict[str, Any]
    numeric_columns: frozenset[str]
    offset_column: str | None
    has_offset_array: bool
    #: The variables that the caller's code reads outside the snapshot.
    shared_variables: tuple[SharedVariable, ...]
    #: The spec of each parameter that has a formula, in the order of their columns in `X`.
    parameters: dict[str, "FormulaSpec"] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        import cloudpickle  # noqa: PLC0415 - slow to import

        # pickle stores a function by name, without the variables of the snapshot, and no module.
        scope = cloudpickle.dumps((self.scope, self.shared_variables))
        return vars(self) | {"scope": scope, "shared_variables": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        scope, variables = pickle.loads(state["scope"])
        vars(self).update(state, scope=scope, shared_variables=variables)

    @property
    def variables(self) -> list[str]:
        """The columns that a prediction needs."""
        names = list_variable_names([*self.parsed.predictors, *self.parsed.offsets])
        names = [name for name in names if name in self.levels]
        names += [name for spec in self.parameters.values() for name in spec.variables]
        return list(dict.fromkeys([*names, *filter(None, [self.offset_column])]))

    def describe(self) -> str:
        """The main formula, and then each parameter's."""
        others = (f"{name} {spec.formula}" for name, spec in self.parameters.items())
        return ", ".join([self.formula, *others])

    def select_terms(self, is_selected: Iterator[bool]) -> "FormulaSpec":
        """The spec of some terms. `is_selected` yields a flag for each, in the layout's order."""
        flags = [term.degree == 0 or next(is_selected) for term in self.design.terms]
        terms = list(itertools.compress(self.design.terms, flags))
        design = self.design.subset(terms, ordering="none")
        parts = [format_term(term) for term in terms if term.degree > 0]
        parts += [str(term) for term in self.parsed.offsets]
        right_side = " + ".join(parts if has_intercept(design) else ["0", *parts]) or "1"
        return replace(
            self,
            formula=f"{self.formula.partition('~')[0].strip()} ~ {right_side}".lstrip(),
            parsed=replace(self.parsed, predictors=design.formula),
            design=design,
            parameters={k: spec.select_terms(is_selected) for k, spec in self.parameters.items()},
        )

    def read_columns(self, table: Table, terms: Any) -> Columns:
        """The columns of `table` that `terms` need."""
        names = [name for name in list_variable_names(terms) if name in self.levels]
        columns = {name: table.get_column(name) for name in names}
        for name in names:
            if name in self.numeric_columns or pd.api.types.is_bool_dtype(self.levels[name]):
                columns[name] = parse_booleans(columns[name])
            if name in self.numeric_columns and columns[name].dtype.kind not in "biuf":
                columns[name] = pd.Series(convert_to_floats(columns[name], name))
        return columns

    def _evaluate_factors(self, terms: Any, columns: Columns, row_count: int) -> Factors | None:
        """The factors of `terms`, on the fitted levels. None if one is missing in every row."""
        for variable in filter(SharedVariable.has_changed, self.shared_variables):
            raise DataError(
                f"The formula no longer gives the values that the model was fitted on: "
                f"`{variable.name}` of `{variable.owner.__name__}` has changed. Refit the model."
            )
        factors = {}
        for expression in list_expressions(terms):
            fitted = self.factors[expression.text]
            data = fitted.evaluate(columns, row_count, self.scope)
            if data is None or data.find_missing().all():
                return None
            if fitted.levels is not None:
                values = pd.Categorical(data.values)
                data = data._replace(values=recode_levels(values, fitted.levels))
                for row in np.flatnonzero(data.find_missing() & (values.codes >= 0)):
                    name = min(expression.factor_names, default=expression.text)
                    raise DataError(
                        f"Column `{name}` holds the level {values.tolist()[row]!r} in row {row} "
                        "(counting from 0), which the model was not fitted on. Its levels include "
                        f"{fitted.levels[:6].tolist()}."
                    )
            elif data.is_categorical:
                raise DataError(f"`{expression.text}` was numeric in fitting, but now has levels.")
            factors[expression.text] = data
        return factors

    def build_matrix(self, spec: ModelSpec, columns: Columns, row_count: int) -> Array:
        """`spec` on `columns`, without an intercept. A row with a missing value is NaN."""
        if (factors := self._evaluate_factors(spec.formula, columns, row_count)) is None:
            column_count = len(spec.column_names) - has_intercept(spec)
            return np.broadcast_to(np.nan, (row_count, column_count))
        return build_design(spec, factors, np.arange(row_count))[0]

    def describe_absent_column(self, table: Table) -> str:
        """The message for a column that the design needs and `table` lacks; empty without one."""
        # The main formula's offset may be given as an argument.
        offsets = () if self.parameters else self.parsed.offsets
        for name in list_variable_names([*self.parsed.predictors, *offsets]):
            if name in self.levels and name not in table:
                message = describe_unknown_name("column", name, table.names)
                return f"{message} The formula {self.formula!r} needs it."
        return ""

    def encode_design(self, table: Table) -> Array:
        """The design of new rows, without the intercept."""
        columns = self.read_columns(table, self.parsed.predictors)
        return self.build_matrix(self.design, columns, table.row_count)

    def encode_offset(self, table: Table) -> Array | None:
        """The offset of new rows, from the formula and from the offset's column."""
        parts, row_count = [], table.row_count
        if terms := self.parsed.offsets:
            factors = self._evaluate_factors(terms, self.read_columns(table, terms), row_count)
            parts.append(np.full(row_count, np.nan) if factors is None else sum_offsets(factors))
        if (name := self.offset_column) is not None:
            parts.append(convert_to_floats(table.get_column(name), name))
        return sum(parts) if parts else None

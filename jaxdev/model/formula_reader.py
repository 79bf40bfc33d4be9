"""Build a model's arrays from a formula, a table and the per-row options."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxdev.arrays import Array, is_traced, require_same_order
from jaxdev.errors import DataError
from jaxdev.execution import Segments
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import Observations, get_offset_key
from jaxdev.model import predictors, responses, tables
from jaxdev.model.factors import FactorData, FittedFactor, RowInfo, find_complete_rows, fit_factor
from jaxdev.model.formula_spec import FormulaSpec, build_design, has_intercept, sum_offsets
from jaxdev.model.inputs import find_present_rows, read_row_values, require_unique_names
from jaxdev.model.layout import Layout, TableOrigin, Term
from jaxdev.model.parsing import Expression, ParsedFormula, format_term, list_expressions
from jaxdev.model.scope import (
    Scope,
    SharedVariable,
    find_shared_variables,
    resolve_formula,
    take_snapshot,
)
from jaxdev.model.tables import Columns, Table
from jaxdev.model.validation import compute_row_norms


class _Formula(NamedTuple):
    """The main formula or a parameter's, and what its names refer to."""

    text: str
    parsed: ParsedFormula
    columns: Columns
    variables: Scope
    shared_variables: list[SharedVariable]


class _Factors(NamedTuple):
    """One formula's evaluated factors, by their text."""

    fitted: dict[str, FittedFactor]
    data: dict[str, FactorData]
    #: The table's rows in which some factor is missing.
    is_missing: Array


class _Response(NamedTuple):
    """The response on the table's rows."""

    #: Numbers, or a column that is yet to be encoded as classes.
    values: Any
    is_missing: Array
    #: The `trials` of `cbind`, or the `censored` of `Surv`.
    vectors: dict[str, Array]
    success_level: str | None = None


def read_formula(
    formula: str,
    formulas: Mapping[str, str],
    data: Any,
    compose_family: Callable[..., Family],
    options: dict[str, Any],
    by: str | Sequence[str] | None,
    scope: Mapping[str, Any],
) -> tuple[Observations, Family, Layout]:
    """The data, the composed family and the layout. `options` holds the given per-row options."""
    if not isinstance(formula, str):
        raise DataError(f"The formula must be a string like 'y ~ x', not {type(formula).__name__}.")
    table = Table(data)
    by = () if by is None else (by,) if isinstance(by, str) else tuple(by)
    labels = {name: value for name, value in options.items() if isinstance(value, str)}
    excluded = {*by, *labels.values()}
    main = _resolve_formula(formula, table, scope, excluded)
    is_censored = main.parsed.is_survival or "censored" in options
    family = compose_family(formulas, is_censored=is_censored)
    parameter_names = predictors.list_design_names(family)
    parts = [main]
    for name in parameter_names:
        text = _get_right_side(name, formulas[name])
        parts.append(_resolve_formula(text, table, scope, excluded, main.parsed.response))
    if table.row_count == 0:
        raise DataError("The data are empty: the table has no rows.")
    vectors = {name: _read_option(value, name, table) for name, value in options.items()}
    keys = {name: table.get_column(name, as_levels=True) for name in by}
    grouping = _encode_groups(keys) if by else None
    row_info, has_options = _create_row_info(parts, keys, vectors, table.row_count)
    row_info = row_info._replace(groups=grouping and grouping[0])

    response = _read_response(main, row_info, family)
    labels["y"] = main.parsed.response.text
    for name, values in response.vectors.items():
        if name in vectors:
            source = labels["y"].partition("(")[0]
            raise DataError(f"Give the {name} by {source}() or by `{name}`, not by both.")
        vectors[name], labels[name] = values, labels["y"]
        row_info = row_info._replace(is_present=find_present_rows(vectors, table.row_count))
    for part in parts:
        _check_text(part.text, part.parsed, part.columns, keys, _find_counted_rows(row_info))

    factors = [_fit_factors(part, row_info) for part in parts]
    is_missing = np.any([response.is_missing, *(each.is_missing for each in factors)], 0)
    row_info = row_info._replace(is_complete=has_options & ~is_missing)
    _require_rows(row_info.is_complete, {})
    rows, counted_rows = np.flatnonzero(row_info.is_complete), _find_counted_rows(row_info)
    y, classes = response.values, None
    if family.is_categorical:
        y, family, classes = responses.encode_classes(y, labels["y"], counted_rows, family)

    levels = _collect_levels(parts, counted_rows)
    designs = (
        _encode_formula(*pair, rows, counted_rows, levels)
        for pair in zip(parts, factors, strict=True)
    )
    matrices, specs = zip(*designs, strict=True)
    spec = replace(
        specs[0],
        offset_column=labels.get("offset"),
        has_offset_array=not isinstance(options.get("offset", ""), str),
        parameters=dict(zip(parameter_names, specs[1:], strict=True)),
    )
    layout = replace(_create_layout(spec, family.has_implied_intercept), classes=classes)
    layouts = {name: _create_layout(each) for name, each in spec.parameters.items()}
    layout = predictors.combine_layouts(layout, family, layouts)
    X = np.concatenate(matrices, 1) if layouts else matrices[0]
    y, vectors = y[rows], {name: values[..., rows] for name, values in vectors.items()}
    computed = {labels["y"]: y}
    if np.isnan(compute_row_norms(X)).any():
        computed |= dict(zip(layout.column_names, X.T, strict=True))
    offset_keys = ["offset", *map(get_offset_key, parameter_names)]
    for key, part, each in zip(offset_keys, parts, factors, strict=True):
        if offsets := {e.text: each.data[e.text] for e in list_expressions(part.parsed.offsets)}:
            offset = computed[" + ".join(offsets)] = sum_offsets(offsets)[rows]
            labels.setdefault(key, " + ".join(offsets))
            vectors[key] = vectors.get(key, 0.0) + offset
    is_undefined = _find_undefined_rows(computed, row_info.is_present[rows], rows, is_strict=not by)
    y = np.where(is_undefined, np.inf, y) if by and is_undefined.any() else y
    X[is_undefined] = 0

    observations = Observations(X, y).replace_arrays(**vectors)
    dropped_count = np.array(table.row_count - len(rows))
    origin = TableOrigin(spec, table.row_count, rows, dropped_count, index=table.index)
    if grouping is not None:
        origin = replace(origin, by=tuple(keys))
        observations, origin = _sort_by_group(observations, origin, *grouping)
    layout = replace(layout, origin=origin, labels=labels, success_level=response.success_level)
    return observations, family, layout


def _resolve_formula(
    text: str,
    table: Table,
    scope: Mapping[str, Any],
    excluded: set[str],
    response: Expression | None = None,
) -> _Formula:
    parsed, columns, variables = resolve_formula(text, table, scope, excluded, response)
    if response is not None and (used := {*response.names} & parsed.plain_columns):
        raise DataError(f"The formula {text!r} uses `{min(used)}`, which is the response.")
    return _Formula(text, parsed, columns, variables, find_shared_variables(variables, text))


def _get_right_side(name: str, formula: Any) -> str:
    """A parameter's formula from its `~` on. The left side may repeat the parameter's `name`."""
    left, tilde, right = formula.partition("~") if isinstance(formula, str) else ("", "", "")
    if not tilde or left.strip() not in ("", name):
        raise DataError(f"`formulas[{name!r}]` must be a string like '~ z', not {formula!r}.")
    return f"~ {right.strip()}"


def _create_row_info(
    formulas: list[_Formula], keys: Columns, vectors: dict[str, Array], row_count: int
) -> tuple[RowInfo, Array]:
    """The `RowInfo` without its groups, and a mask of the rows that have all keys and options."""
    has_options = find_complete_rows(keys, row_count)
    for values in vectors.values():
        # In a batch of weights, a missing one concerns only its member.
        if values.ndim == 1 and not is_traced(values):
            has_options &= ~np.isnan(values)
    columns = {name: column for formula in formulas for name, column in formula.columns.items()}
    is_complete = has_options & find_complete_rows(columns, row_count)
    _require_rows(is_complete, columns | keys)
    row_info = RowInfo(find_present_rows(vectors, row_count), is_complete, None, None)
    if isinstance(frequency := vectors.get("frequency"), np.ndarray) and frequency.ndim == 1:
        # An impossible frequency is reported later.
        is_valid = (frequency > 0) & (frequency < np.inf)
        row_info = row_info._replace(frequency=np.where(is_valid, frequency, 1.0))
    return row_info, has_options


def _fit_factors(formula: _Formula, row_info: RowInfo) -> _Factors:
    fitted, data, is_missing = {}, {}, np.zeros(len(row_info.is_present), bool)
    for expression in list_expressions([*formula.parsed.predictors, *formula.parsed.offsets]):
        result = fit_factor(expression, formula.columns, formula.variables, row_info)
        fitted[expression.text], data[expression.text], is_dropped = result
        is_missing |= is_dropped
    return _Factors(fitted, data, is_missing)


def _collect_levels(formulas: list[_Formula], rows: Array) -> dict[str, Any]:
    """Each column's levels in `rows` if it is itself a factor, and else None."""
    levels: dict[str, Any] = {}
    for _, parsed, columns, *_ in formulas:
        names = {name for name in parsed.plain_columns if columns[name].dtype.name == "category"}
        names |= parsed.factor_names.intersection(columns)
        levels = dict.fromkeys(columns) | levels
        levels |= {name: columns[name].array[rows].unique() for name in names}
    return levels


def _encode_formula(
    formula: _Formula, factors: _Factors, rows: Array, counted_rows: Array, levels: dict[str, Any]
) -> tuple[Array, FormulaSpec]:
    """One formula's design at `rows`, and its spec for new rows."""
    fitted, data = dict(factors.fitted), {}
    for text in (expression.text for expression in list_expressions(formula.parsed.predictors)):
        data[text] = factors.data[text]
        if data[text].is_categorical:
            data[text] = _drop_unused_levels(fitted[text].expression, data[text], counted_rows)
            fitted[text] = replace(fitted[text], levels=data[text].values.categories)
    X, design = build_design(formula.parsed, data, rows)
    numeric = (name for name, column in formula.columns.items() if column.dtype.kind in "biuf")
    return X, FormulaSpec(
        formula.text,
        formula.parsed,
        Scope(**take_snapshot(formula.variables._asdict(), {})),
        fitted,
        design,
        levels,
        numeric_columns=frozenset(name for name in numeric if levels[name] is None),
        offset_column=None,
        has_offset_array=False,
        # A variable that the formula itself has changed is a cache or a counter.
        shared_variables=tuple(v for v in formula.shared_variables if not v.has_changed()),
    )


def _create_layout(spec: FormulaSpec, has_implied_intercept: bool = False) -> Layout:
    """One formula's layout. An implied intercept decides the contrasts, and has no coefficient."""
    design, first = spec.design, int(has_implied_intercept)
    if has_implied_intercept and not has_intercept(design):
        raise DataError(
            f"The thresholds of an ordinal model are its intercepts, so {spec.formula!r} cannot "
            "remove the intercept. Leave out the `0 +` or `- 1`."
        )
    names = tuple(design.column_names)[first:]
    require_unique_names(names)
    terms = tuple(
        Term(
            format_term(term),
            tuple(index - first for index in indices),
            frozenset(factor.expr for factor in term.factors),
        )
        for term, indices in design.term_indices.items()
        if term.degree > 0
    )
    return Layout(names, has_intercept(design) and not has_implied_intercept, terms)


def _read_option(value: Any, name: str, table: Table) -> Array:
    if isinstance(value, str):
        return tables.convert_to_floats(table.get_column(value), value)
    require_same_order(table.index, value, name)
    return read_row_values(value, name, table.row_count)


def _find_counted_rows(row_info: RowInfo) -> Array:
    if not len(rows := np.flatnonzero(row_info.is_complete & row_info.is_present)):
        raise DataError("The data are empty: every row has a weight, frequency or trials of zero.")
    return rows


def _read_response(formula: _Formula, row_info: RowInfo, family: Family) -> _Response:
    response, is_binary = formula.parsed.response, family.takes_trials
    if (name := formula.parsed.response_column) is not None:
        column = formula.columns[name]
        is_missing = np.array(column.array.isna())
    else:
        _, data, is_missing = fit_factor(response, formula.columns, formula.variables, row_info)
        width = 0 if data.is_categorical else data.values[0].size
        if width == 2:
            first, second = data.values.T
            if formula.parsed.is_survival:
                censored = responses.convert_events(second, response.text, row_info.is_present)
                y = np.where(np.isnan(censored), np.nan, first)
                return _Response(y, is_missing, {"censored": censored})
            if is_binary and response.text.startswith("cbind("):
                return _Response(first, is_missing, {"trials": first + second})
        if width > 1 or (data.is_categorical and not (is_binary or family.is_categorical)):
            raise DataError(
                f"The response `{response.text}` must be one column of numbers. Only a binomial "
                "response may be two levels, or cbind(successes, failures)."
            )
        column = pd.Series(data.values.reshape(-1) if width else data.values)
    if family.is_categorical:
        return _Response(column, is_missing, {})
    rows = _find_counted_rows(row_info)
    y = tables.convert_to_floats(column, response.text, binary=is_binary, rows=rows)
    return _Response(y, is_missing, {}, tables.get_success_level(column, response.text, rows))


def _drop_unused_levels(expression: Expression, data: FactorData, rows: Array) -> FactorData:
    """Keep the levels that occur in `rows`. Any other becomes missing."""
    values = data.values
    is_used = np.bincount(values.codes[rows], minlength=len(values.categories)) > 0
    levels = values.categories[is_used]
    if len(levels) < 2:
        name = min(expression.factor_names, default=expression.text)
        raise DataError(
            f"The factor `{name}` has only one level in the rows that count: "
            f"{levels.tolist()[0]!r}."
        )
    return data if is_used.all() else data._replace(values=values.set_categories(levels))


def _check_text(
    formula: str, parsed: ParsedFormula, columns: Columns, keys: Columns, rows: Array
) -> None:
    """Reject text columns that hold numbers, dates, identifiers or inconsistent levels."""
    for name, column in (columns | keys).items():
        if not tables.is_text(column):
            continue
        encoder = tables.CategoricalEncoder(column, name, rows)
        if is_plain := name in parsed.plain_columns:
            encoder.reject_dates()
        if is_plain or (name in columns and name not in parsed.names_in_factors):
            encoder.reject_numbers()
            encoder.reject_spelling_variants()
        encoder.reject_missing_markers()
        if is_plain:
            encoder.reject_identifiers(is_named=name in formula)


def _require_rows(is_complete: Array, columns: Columns) -> None:
    if not is_complete.any():
        hints = [f" Column `{k}` has no values." for k, c in columns.items() if c.isna().all()]
        raise DataError("The data are empty: every row has a missing value." + "".join(hints))


def _find_undefined_rows(
    computed: dict[str, Array], is_present: Array, rows: Array, *, is_strict: bool
) -> Array:
    """Rows where an expression made NaN out of numbers. Dropping them would hide an error."""
    is_undefined = np.zeros(len(rows), bool)
    for name, values in computed.items():
        is_undefined |= np.isnan(values) & is_present
        if is_strict and is_undefined.any():
            raise DataError(
                f"`{name}` is undefined in row {rows[is_undefined][0]} (counting from 0), as the "
                "logarithm of a negative number is, or a key that a mapping lacks."
            )
    return is_undefined


def _sort_by_group(
    data: Observations, origin: TableOrigin, group_codes: Array, groups: Array
) -> tuple[Observations, TableOrigin]:
    """Sort the rows by group. A group that has lost all its rows stays, as an invalid member."""
    if any(values.ndim > 1 for values in data.get_vectors().values()):
        raise DataError("With `by`, the per-row options, such as weights, cannot have batch axes.")
    sizes_before = np.bincount(group_codes[group_codes >= 0], minlength=len(groups))
    group_codes, row_count = group_codes[origin.rows], len(origin.rows)
    sizes, rows = np.bincount(group_codes, minlength=len(groups)), origin.rows
    if (group_codes[1:] < group_codes[:-1]).any():
        # Several times as fast as a stable argsort.
        order = np.sort(group_codes * row_count + np.arange(row_count)) % row_count
        data, rows = jax.tree.map(lambda values: values.take(order, 0), (data, rows))
    origin = replace(origin, rows=rows, dropped_count=sizes_before - sizes, groups=groups)
    origin = replace(origin, ungrouped_count=origin.table_row_count - int(sizes_before.sum()))
    return data, replace(origin, segments=Segments(np.cumsum(sizes) - sizes, sizes))


def _encode_groups(keys: Columns) -> tuple[Array, Array]:
    """Each row's group, or -1 if a key is missing, and the groups' labels in sorted order."""
    (group_codes, first), *others = (pd.factorize(column, sort=True) for column in keys.values())
    labels = [first]
    for codes, levels in others:
        has_keys = (group_codes >= 0) & (codes >= 0)
        pair_codes, pairs = pd.factorize((group_codes * len(levels) + codes)[has_keys], sort=True)
        group_codes = np.full(len(has_keys), -1)
        group_codes[has_keys] = pair_codes
        labels = [*(label[pairs // len(levels)] for label in labels), levels[pairs % len(levels)]]
    index = pd.MultiIndex.from_arrays(labels).to_flat_index() if others else pd.Index(first)
    return group_codes, index.to_numpy(object)

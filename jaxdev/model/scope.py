"""Resolve a formula's names in the caller's scope, and keep their values from changing.

A snapshot copies the caller's variables. It shares modules and classes, so their attributes get
fingerprints, which detect a later change.
"""

import builtins
import copy
import functools
import hashlib
import numbers
import re
import sys
import sysconfig
import unicodedata
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxdev.arrays import is_traced
from jaxdev.errors import DataError
from jaxdev.model import transforms
from jaxdev.model.parsing import Expression, ParsedFormula, get_quoting_hint, parse_formula
from jaxdev.model.tables import Columns, Table, parse_booleans

_LIBRARY_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_DOT = re.compile(r"(?<![\w.)\]`])\.(?![\w.])")
_UNDEFINED = object()


class Scope(NamedTuple):
    """The caller's variables and functions that a formula uses."""

    values: dict[str, Any]
    functions: dict[str, Any]


def _look_up_variable(name: str, scope: Mapping[str, Any]) -> Any:
    """Python stores an identifier in its NFKC form."""
    return scope.get(name, scope.get(unicodedata.normalize("NFKC", name), _UNDEFINED))


def _find_overrides(parsed: ParsedFormula, table: Table, scope: Mapping[str, Any]) -> set[str]:
    """The `overrides` of `translate_expression`."""
    overrides, built_in_names = set(), transforms.FUNCTIONS.keys() - transforms.NAMESPACES.keys()
    for expression in parsed.expressions:
        for name in expression.functions & built_in_names:
            if transforms.is_redefinition(name, scope.get(name)):
                overrides.add(name)
        for name, attribute in expression.attributes:
            module = scope.get(name) if name in table else None
            if isinstance(module, ModuleType) and hasattr(module, attribute):
                overrides.add(f"{name}.{attribute}")
    return overrides


def _read_variables(
    parsed: ParsedFormula, table: Table, scope: Mapping[str, Any], overrides: frozenset[str]
) -> tuple[Columns, Scope]:
    """The columns that a formula uses, and the constants and functions it takes from `scope`."""
    columns, result = {}, Scope({}, {})
    for name in sorted(name for expression in parsed.expressions for name in expression.functions):
        if name not in transforms.FUNCTIONS or name in overrides:
            function = _look_up_variable(name, scope)
            if not (callable(function) or isinstance(function, ModuleType)):
                function = getattr(builtins, name, None)
            if function is None:
                raise DataError(transforms.describe_unknown_function(name))
            result.functions[name] = function
    for name in dict.fromkeys(name for e in parsed.expressions for name in e.names):
        if name in table or name in parsed.plain_columns or name == parsed.response_column:
            column = table.get_column(name, as_levels=name in parsed.factor_names)
            columns[name] = parse_booleans(column)
        elif (value := _look_up_variable(name, scope)) is not _UNDEFINED:
            result.values[name] = value
        elif hasattr(builtins, name):
            result.values[name] = getattr(builtins, name)
        elif name not in transforms.FUNCTIONS:
            table.get_column(name)  # Raises, with the nearest column name.
    for name, value in result.values.items():
        shape = () if isinstance(value, ModuleType | type) else getattr(value, "shape", ())
        if shape[:1] == (table.row_count,) and table.row_count > 1:
            raise DataError(f"`{name}` has a value for each row. Make it a column of the table.")
    for name in parsed.plain_columns:
        if columns[name].dtype.kind in "mM":
            raise DataError(
                f"Column `{name}` holds dates or durations. Convert it to numbers in the unit "
                "that you want, or wrap it in C() for one level per date."
            )
    return columns, result


def resolve_formula(
    formula: str,
    table: Table,
    scope: Mapping[str, Any],
    excluded: set[str],
    response: Expression | None = None,
) -> tuple[ParsedFormula, Columns, Scope]:
    """The parsed formula and what its names refer to. `.` skips the `excluded` columns.

    A parameter's formula is given the main formula's `response`.
    """
    all_columns = table.list_variables(formula) if _DOT.search(formula) else []
    available = tuple(name for name in all_columns if name not in excluded)
    try:
        parsed = parse_formula(formula, available, frozenset(), response)
        if overrides := frozenset(_find_overrides(parsed, table, scope)):
            parsed = parse_formula(formula, available, overrides, response)
        return parsed, *_read_variables(parsed, table, scope, overrides)
    except DataError as error:
        raise DataError(f"{error}{get_quoting_hint(formula, table.names)}") from None


def _collect_names(code: CodeType) -> set[str]:
    """The globals and attributes that `code` names."""
    nested = (_collect_names(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*nested)


def _copy_function(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    """A function with its own copies of the globals, closure and defaults that it reads."""
    cells = function.__closure__ or ()
    closure, variables = tuple(CellType() for _ in cells), function.__globals__
    result = FunctionType(function.__code__, {}, function.__name__, None, closure)
    memo[id(function)], names = result, _collect_names(function.__code__)
    if not names.isdisjoint({"globals", "eval"}):
        result.__globals__.update(variables)
    for name in (names | {"__name__", "__package__"}) & variables.keys():
        result.__globals__[name] = take_snapshot(variables[name], memo)
    for cell, original in zip(closure, cells, strict=True):
        if original != CellType():
            cell.cell_contents = take_snapshot(original.cell_contents, memo)
    result.__defaults__ = take_snapshot(function.__defaults__, memo)
    result.__kwdefaults__ = take_snapshot(function.__kwdefaults__, memo)
    vars(result).update(take_snapshot(vars(function), memo))
    return result


def take_snapshot(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy that extends to the variables of the caller's functions.

    Modules, classes, library functions and objects that cannot be copied are shared.
    """
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, ModuleType):
        return value
    if isinstance(value, FunctionType):
        return _copy_function(value, memo) if _is_user_code(value) else value
    if isinstance(value, MethodType):
        return MethodType(take_snapshot(value.__func__, memo), take_snapshot(value.__self__, memo))
    if type(value) is dict:
        result = memo[id(value)] = {}
        result.update({key: take_snapshot(item, memo) for key, item in value.items()})
        return result
    # `deepcopy` shares a function, unless it finds a copy in `memo`.
    parts = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    for part in (value.func,) if isinstance(value, functools.partial) else parts:
        if isinstance(part, FunctionType) and not isinstance(value, type):
            take_snapshot(part, memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # A `__deepcopy__` or `__reduce__` may raise anything.
        return value


class SharedVariable(NamedTuple):
    """An attribute of a module or a class, or a global of a function that one of them holds."""

    owner: Any
    name: str
    fingerprint: Any

    def has_changed(self) -> bool:
        """Whether its value differs from the recorded one."""
        value = _get_attributes(self.owner).get(self.name)
        return bool(_compute_fingerprint(value) != self.fingerprint)


def _get_attributes(owner: Any) -> Any:
    return owner.__globals__ if isinstance(owner, FunctionType) else vars(owner)


def _compute_fingerprint(value: Any) -> Any:
    """Equal for equal numbers, text, arrays and containers of them. None for anything else."""
    if isinstance(value, numbers.Number | str):
        return str(value)
    if isinstance(value, dict | pd.Series):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_compute_fingerprint, value))
    is_array = isinstance(value, np.ndarray | jax.Array) and not is_traced(value)
    if is_array and isinstance(value.dtype, np.dtype) and not value.dtype.hasobject:
        return value.shape, hashlib.sha256(value.tobytes()).digest()
    return None


def _is_user_code(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return not value.__code__.co_filename.startswith(_LIBRARY_PATHS)
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    is_standard = getattr(module, "__name__", "").partition(".")[0] in sys.stdlib_module_names
    return not (is_standard or str(getattr(module, "__file__", "")).startswith(_LIBRARY_PATHS))


def _list_references(value: Any, names: set[str]) -> Iterator[Any]:
    """The objects that code using `names` can reach from `value`, which is no module or class."""
    if isinstance(value, FunctionType):
        yield from (value.__globals__[name] for name in names & value.__globals__.keys())
        yield from (cell.cell_contents for cell in value.__closure__ or () if cell != type(cell)())
        yield from value.__defaults__ or ()
    elif isinstance(value, MethodType | classmethod | staticmethod):
        yield from (value.__func__, getattr(value, "__self__", None))
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif _is_user_code(type(value)):
        yield from (type(value), *getattr(value, "__dict__", {}).values())


def find_shared_variables(scope: Scope, formula: str) -> list[SharedVariable]:
    """The shared variables that `formula` can read through the values and functions in `scope`."""
    names, variables = {*re.findall(r"\w+", formula), "__call__", "__init__"}, {}
    roots = [*scope.values.values(), *scope.functions.values()]
    # Each entry says whether a snapshot shares the value, and does not copy it.
    pending, visited, owners = [(root, False) for root in roots], {}, []
    while pending:
        value, is_shared = pending.pop()
        is_code = isinstance(value, FunctionType | ModuleType | type)
        if (id(value), is_shared) not in visited and (not is_code or _is_user_code(value)):
            visited[id(value), is_shared] = value
            if isinstance(value, ModuleType | type):
                owners += [(owner, names) for owner in getattr(value, "__mro__", [value])]
            else:
                code_names = _collect_names(value.__code__) if is_code else set()
                names |= code_names
                owners += [(value, code_names)] if is_code and is_shared else []
                pending += [(part, is_shared) for part in _list_references(value, code_names)]
        # A function that was found later may name another attribute of an earlier owner.
        for owner, used_names in () if pending else owners:
            namespace = _get_attributes(owner)
            for name in used_names & namespace.keys():
                if (id(owner), name) not in variables:
                    fingerprint = _compute_fingerprint(namespace[name])
                    variables[id(owner), name] = SharedVariable(owner, name, fingerprint)
                    pending.append((namespace[name], True))
    return [v for v in variables.values() if v.fingerprint is not None and v.name[:2] != "__"]

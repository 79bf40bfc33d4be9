"""Describe the user's functions: their code, and the values and helpers that they reach.

Files, line numbers, comments and docstrings are left out. The description names what has changed;
`StudyIdentity` decides whether it matters. Checkpoints store the entries, so their text is fixed.
"""

import contextlib
import dis
import functools
import hashlib
import inspect
import itertools
import json
import os
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxdev.execution.jaxprs import Jaxpr, Operation, collect, compute_digest, convert_to_numpy

#: Bytecode can be compared only within one version of Python.
_CODE_PREFIX = f"code {sys.implementation.cache_tag} "
_CALLBACK_NAMES = {"pure_callback", "io_callback"}
_MAX_ENTRY_LENGTH = 60


def _list_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, types.CodeType):
            yield from _list_instructions(instruction.argval)
        elif instruction.opname not in ("NOP", "EXTENDED_ARG"):
            yield instruction


def _get_package(value: Any) -> str:
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
    return str(name).partition(".")[0]


def _get_variables(function: Any, instructions: list[dis.Instruction]) -> dict[str, Any]:
    """The globals, closure and defaults that a function reads."""
    names = {op.argval for op in instructions if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    variables = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            variables[name] = cell.cell_contents
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return variables | {p.name: p.default for p in parameters if p.default is not p.empty}


class CodeDescription:
    """`entries` maps a path, such as "analyse.ALPHA", to a short text of what is there."""

    def __init__(self, functions: Mapping[str, Any]) -> None:
        self.entries: dict[str, str] = {}
        #: The strings and paths among the constants and variables.
        self.strings: set[str] = set()
        #: Whether some of the code runs outside JAX, where no trace shows it.
        self.has_callbacks = False
        self._ancestors: dict[int, Any] = {}
        # Each helper is listed under the first path to it, however many lead there.
        self._functions: dict[Any, str] = {}
        self._user_packages = {_get_package(f) for f in functions.values() if inspect.isfunction(f)}
        self._library_paths = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
        for name, function in functions.items():
            self._add_entry(name, function)

    def list_differences(self, stored: Mapping[str, str]) -> list[str]:
        """A message for each of the `stored` entries that differs from the current one."""
        messages = []
        for path in sorted(stored.keys() & self.entries.keys()):
            old, new = stored[path], self.entries[path]
            if old.startswith("code ") and new.startswith(_CODE_PREFIX):
                if old.startswith(_CODE_PREFIX) and old != new:
                    messages.append(f"the code of `{path}` has changed")
            elif old != new:
                messages.append(f"`{path}` was {old} and is now {new}")
        return messages

    def _is_library(self, value: Any) -> bool:
        package = _get_package(value)
        if package in self._user_packages or package == "__main__":
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in {"jaxdev", "jax", "numpy", *sys.stdlib_module_names} or (
            file.startswith(self._library_paths) or "site-packages" in file
        )

    def _add_entry(self, path: str, value: Any) -> None:
        text = self._describe(path, value)
        is_short = len(text) <= _MAX_ENTRY_LENGTH
        self.entries[path] = text if is_short else f"{text[:40]}... {compute_digest(text)}"

    def _describe(self, path: str, value: Any) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, str | os.PathLike):
            self.strings.add(os.fsdecode(value))
        if value is None or isinstance(value, int | float | complex | str | bytes):
            return repr(value)
        if id(value) in self._ancestors:
            return "itself"
        self._ancestors[id(value)] = value
        try:
            return self._describe_object(path, value)
        finally:
            del self._ancestors[id(value)]

    def _describe_object(self, path: str, value: Any) -> str:
        if inspect.ismodule(value):
            return "a module"
        if inspect.ismethod(value):
            self._add_entry(f"{path}.self", value.__self__)
            return self._describe(path, value.__func__)
        if isinstance(value, functools.partial):
            for name, part in [*enumerate(value.args), *value.keywords.items()]:
                self._add_entry(f"{path}.{name}", part)
            return self._describe(path, value.func)
        if callable(value) and hasattr(value, "__wrapped__"):
            return self._describe(path, value.__wrapped__)
        if inspect.isfunction(value) and not self._is_library(value):
            if value not in self._functions:
                self._functions[value] = self._describe_function(path, value)
            return self._functions[value]
        if inspect.isclass(value) and not self._is_library(value):
            # Apart from `__call__`, special attributes are Python's and not the user's.
            names = [name for name in vars(value) if name == "__call__" or name[:2] != "__"]
            return self._describe_items(path, {name: vars(value)[name] for name in names})
        if callable(value) and hasattr(value, "__name__"):
            return str(value.__name__)
        if isinstance(value, Mapping):
            return self._describe_items(path, value)
        if isinstance(value, list | tuple | set | frozenset):
            parts = [self._describe(f"{path}[{k}]", part) for k, part in enumerate(value)]
            return f"[{', '.join(parts if isinstance(value, list | tuple) else sorted(parts))}]"
        if hasattr(value, "__array__"):
            array = convert_to_numpy(value)
            if array.size <= 8 or array.dtype == object:
                return self._describe(path, array.tolist())
            return f"an array {array.shape} {compute_digest(array)}"
        if not self._is_library(type(value)) or isinstance(value, types.SimpleNamespace):
            self._add_entry(f"{path}.class", type(value))
            return self._describe_items(path, getattr(value, "__dict__", {}))
        return repr(value) if " at 0x" not in repr(value) else type(value).__name__

    def _describe_items(self, path: str, items: Mapping[Any, Any]) -> str:
        pairs = ((self._describe(path, name), part) for name, part in items.items())
        return "{" + ", ".join(f"{k}: {self._describe(f'{path}[{k}]', v)}" for k, v in pairs) + "}"

    def _describe_function(self, path: str, function: Any) -> str:
        instructions = list(_list_instructions(function.__code__))
        names = {op.argval for op in instructions if isinstance(op.argval, str)}
        self.has_callbacks |= bool(names & _CALLBACK_NAMES)
        for name, value in sorted(_get_variables(function, instructions).items()):
            self._add_entry(f"{path}.{name}", value)
            if inspect.ismodule(value) and not self._is_library(value):
                for attribute in sorted(names & vars(value).keys()):
                    self._add_entry(f"{path}.{name}.{attribute}", vars(value)[attribute])
        lines = (f"{op.opname} {self._describe(path, op.argval)}" for op in instructions)
        return _CODE_PREFIX + compute_digest(*lines)


def _select_user_callback(operation: Operation) -> list[Any]:
    if operation.name not in _CALLBACK_NAMES:
        return []
    # jaxdev's own callbacks read only their arguments.
    module = str(getattr(operation.callback, "__module__", ""))
    return [] if module.startswith("jaxdev.") else [operation.callback]


def _hash_named_inputs(strings: list[str]) -> Iterator[str]:
    """The environment variables and files that `strings` name, alone or as directory and file."""
    yield from (os.environ[name] for name in strings if name in os.environ)
    directories = [".", *filter(os.path.isdir, strings)]
    for path in itertools.starmap(Path, itertools.product(directories, strings)):
        with contextlib.suppress(OSError):
            if os.path.isfile(path):
                with path.open("rb") as file:
                    yield hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint_callbacks(jaxpr: Jaxpr) -> str:
    """A digest of the code, variables and files of the user's callbacks; empty if there is none."""
    if not (callbacks := list(collect(jaxpr, _select_user_callback))):
        return ""
    description = CodeDescription({"callbacks": callbacks})
    entries = json.dumps(description.entries, sort_keys=True)
    return compute_digest(entries, *_hash_named_inputs(sorted(description.strings)))

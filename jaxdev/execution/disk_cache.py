"""Keep compiled executables on disk, so that another process does not compile them again.

An entry's key is a digest of everything that determines the machine code. Built-in work is keyed
by its static arguments, so a hit needs no trace. Work that contains a user's function is traced
again, and keyed by its lowered program. A failure of the cache costs only a compilation.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import itertools
import operator
import os
import pickle
import platform
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax.experimental import serialize_executable

from jaxdev.execution.jaxprs import JAXDEV_DIRECTORY, TracedFunction

DIRECTORY_VARIABLE = "JAXDEV_CACHE_DIR"
MAX_CACHE_BYTES = 2**30
_CHECKSUM_BYTES = 32
_IMPORT_TIME_NS = time.time_ns()
_PACKAGE_DIRECTORY = Path(JAXDEV_DIRECTORY)
_SCALAR_TYPES = (type(None), bool, int, float, str, bytes, enum.Enum, np.generic, np.dtype)


class _UncacheableError(Exception):
    """A value has no description that holds in every process, or contains a user's data."""


def _get_qualified_name(value: Any) -> str:
    """The name of a class or function whose code the environment's digest covers."""
    module, name = getattr(value, "__module__", None) or "", getattr(value, "__qualname__", "<")
    if module.partition(".")[0] not in ("jaxdev", "jax", "jaxlib", "builtins") or "<" in name:
        raise _UncacheableError
    # `functools.wraps` gives a closure the name of another function.
    if module.startswith("jaxdev") and operator.attrgetter(name)(sys.modules[module]) is not value:
        raise _UncacheableError
    return f"{module}.{name}"


def _describe(value: Any, user_functions: list[TracedFunction]) -> Any:
    """Nested lists of strings that identify `value`. Appends its `user_functions` to that list."""
    if not isinstance(value, type) and getattr(value, "embeds_data", False):
        raise _UncacheableError
    if isinstance(value, TracedFunction):
        user_functions.append(value)
        return "user function"
    if isinstance(value, _SCALAR_TYPES):
        return f"{type(value).__name__} {value!r}"
    if isinstance(value, jax.tree_util.PyTreeDef):
        parts = [value.node_data(), *value.children()]
    elif isinstance(value, tuple | list | frozenset):
        parts = sorted(value, key=repr) if isinstance(value, frozenset) else list(value)
    elif not isinstance(value, type) and hasattr(value, "cache_key"):
        parts = list(value.cache_key)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, f.name) for f in dataclasses.fields(value) if f.compare]
    else:
        return _get_qualified_name(value)
    return [_get_qualified_name(type(value)), *(_describe(part, user_functions) for part in parts)]


def _describe_processor() -> str:
    """XLA compiles for the instruction set of this CPU, and a home directory may be shared."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        fields = ("model name", "flags", "Features", "CPU implementer", "CPU part")
        first_core = itertools.takewhile(str.strip, file)
        return "".join(line for line in first_core if line.startswith(fields))
    return f"{platform.processor()} {platform.node()}"


@functools.cache
def _compute_source_digest() -> str:
    """Of jaxdev's source files."""
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")):
        digest.update(f"{path.relative_to(_PACKAGE_DIRECTORY)}\0".encode() + path.read_bytes())
        if path.stat().st_ctime_ns > _IMPORT_TIME_NS:
            # The file was replaced after the import, so it is not the code that runs.
            raise _UncacheableError
    if not (_PACKAGE_DIRECTORY / "__init__.py").is_file():
        # The package is zipped or has only bytecode.
        raise _UncacheableError
    return digest.hexdigest()


def describe_builtin(value: Any) -> str | None:
    """Identifies `value` and its code on any machine; None if it has a user's code or data."""
    user_functions: list[TracedFunction] = []
    with contextlib.suppress(_UncacheableError, AttributeError, OSError):
        parts = _describe(value, user_functions), _compute_source_digest(), jax.__version__
        return None if user_functions else repr(parts)
    return None


@functools.cache
def _compute_code_digest() -> str:
    """Of jaxdev's source, the libraries that it traces, and the processor."""
    versions = sys.version, jax.__version__, jaxlib.version.__version__, np.__version__
    return repr((_compute_source_digest(), versions, platform.machine(), _describe_processor()))


def _describe_device(device: Any) -> tuple[Any, ...]:
    capability = getattr(device, "compute_capability", None)
    return device.id, device.device_kind, capability, device.client.platform_version


def _describe_environment(device: Any) -> list[Any]:
    options = sorted(jax.config.values.items())
    return [_compute_code_digest(), _describe_device(device), os.environ.get("XLA_FLAGS"), options]


def get_cache_directory() -> Path | None:
    """A directory that only this user can access; None if there is none, or it is disabled."""
    if (root := os.environ.get(DIRECTORY_VARIABLE)) is None:
        import platformdirs  # noqa: PLC0415 - only a compilation needs it

        root = platformdirs.user_cache_dir("jaxdev", appauthor=False)
    if not root:
        return None
    user_id = os.getuid() if hasattr(os, "getuid") else None
    directory = Path(root).expanduser() / f"executables-{user_id}"
    directory.mkdir(0o700, parents=True, exist_ok=True)
    # Loading an entry runs its code, so nobody else may have been able to write it.
    status = directory.lstat()
    is_private = user_id is None or (status.st_uid == user_id and not status.st_mode & 0o077)
    return directory if is_private else None


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _load_entry(path: Path, device: Any, output_tree: Any) -> Any:
    """The executable in `path`, or None if it is missing or damaged."""
    with contextlib.suppress(Exception):
        content = path.read_bytes()
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum == _compute_checksum(path, payload):
            with contextlib.suppress(OSError):
                path.touch()
            code, input_tree, stored_tree = pickle.loads(payload)
            trees = input_tree, stored_tree if output_tree is None else output_tree
            return serialize_executable.deserialize_and_load(code, *trees, device.client, [device])
    return None


def _store_entry(path: Path, payload: bytes) -> None:
    """Write `path` atomically, and delete the least recently used entries beyond the limit."""
    import filelock  # noqa: PLC0415 - only a compilation needs it

    descriptor, temporary = tempfile.mkstemp(".entry", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_compute_checksum(path, payload) + payload)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    with filelock.FileLock(path.parent / "lock", timeout=0):
        entries = [(entry.stat(), entry) for entry in path.parent.glob("*.entry")]
        total_bytes = 0
        for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime_ns):
            total_bytes += status.st_size
            if total_bytes > MAX_CACHE_BYTES:
                entry.unlink(missing_ok=True)


def load_or_compile(
    identity: Any, device: Any, lower: Callable[[], Any], compile_lowered: Callable[[Any], Any]
) -> Any:
    """`compile_lowered(lower())`, from the disk if possible. `identity` determines `lower()`."""
    user_functions: list[TracedFunction] = []
    try:
        description = [_describe(identity, user_functions), _describe_environment(device)]
        directory = get_cache_directory()
    except (_UncacheableError, AttributeError, ImportError, OSError, RuntimeError):
        directory = None
    if directory is None:
        return compile_lowered(lower())
    lowered = lower() if user_functions else None
    text = lowered and lowered.as_text()
    path = directory / f"{hashlib.sha256(repr((description, text)).encode()).hexdigest()}.entry"
    if (executable := _load_entry(path, device, lowered and lowered.out_tree)) is not None:
        return executable
    lowered = lowered or lower()
    executable = compile_lowered(lowered)
    with contextlib.suppress(Exception):
        # A host callback is an address in this process.
        if "callback" not in (text or lowered.as_text()):
            code, input_tree, output_tree = serialize_executable.serialize(executable)
            stored_tree = None if user_functions else output_tree
            _store_entry(path, pickle.dumps((code, input_tree, stored_tree)))
    return executable

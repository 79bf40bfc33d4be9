"""Refuse work that cannot fit in the machine's memory, before any of it is allocated."""

import contextlib
import functools
import os
from pathlib import Path

from jaxdev.errors import DataError

# A container's limit, under versions 2 and 1 of Linux's control groups.
_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Windows has no `sysconf`.
_DEFAULT_LIMIT_BYTES = 64 * 2**30
# The remainder is for the interpreter, the inputs and other processes.
_USABLE_FRACTION = 0.8


@functools.cache
def get_memory_limit() -> int:
    """The most bytes that one call may allocate."""
    limit = _DEFAULT_LIMIT_BYTES
    if hasattr(os, "sysconf"):
        limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in _CGROUP_LIMIT_PATHS:
        with contextlib.suppress(OSError, ValueError):
            limit = min(limit, int(Path(path).read_bytes()))
    return int(_USABLE_FRACTION * limit)


def require_memory(byte_count: float, description: str, remedy: str) -> None:
    """Raise a `DataError` if `byte_count` exceeds the limit.

    `description` is the message's subject, such as "A design of 10 x 5"; `remedy` is a sentence.
    """
    if byte_count > (limit := get_memory_limit()):
        raise DataError(
            f"{description} needs about {byte_count / 2**30:,.1f} GiB of memory, but the limit on "
            f"this machine is {limit / 2**30:,.1f} GiB. {remedy}"
        )

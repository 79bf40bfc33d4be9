"""Validate a model's values at construction, and detect later changes to borrowed arrays.

A caller's large array is used in place. Every view of it has a `_ChecksummedBuffer` at the end of
its chain of bases, so indexing, reshaping and pytree operations keep the checksums.
"""

import functools
import operator
import zlib
from typing import Any

import jax
import numpy as np
from numpy.lib.array_utils import byte_bounds

from jaxdev.arrays import Array, PyTree, is_traced
from jaxdev.errors import DataError
from jaxdev.execution import call_compiled, get_accelerator
from jaxdev.execution.planning import map_slices
from jaxdev.likelihood.family import Family
from jaxdev.likelihood.observations import Observations, describe_single_class, get_offset_key
from jaxdev.model import inputs
from jaxdev.model.layout import Layout

# A block is summed in this many lanes. It is prime, so a column of X contributes to each.
_LANE_COUNT = 1021
_BLOCK_BYTES = 8 * _LANE_COUNT * 256
_SPOT_CHECK_STRIDE = 32
# The temporary values per row of a check.
_CHECK_WORKSPACE_WIDTH = 4


def compute_row_norms(X: Array) -> Array:
    """NaN for a row of `X` with a missing value, infinity for one with an infinity."""
    if X.dtype.kind != "f":
        return np.zeros(X.shape[:-1])
    # A matrix product is the fastest pass over a tall design; only non-finite rows are reread.
    with np.errstate(all="ignore"):
        sums = X @ np.ones(X.shape[-1], X.dtype)
        is_nonfinite = ~np.isfinite(sums)
        sums[is_nonfinite] = abs(X[is_nonfinite]).max(-1, initial=0)
    return sums


def require_declared_arrays(data: Observations, family: Family) -> None:
    """Raise a `DataError` unless the per-row arrays are those that `family` reads."""
    if data.trials is not None and not family.takes_trials:
        raise DataError(f"`trials` belong to the binomial family, not to {family.name}.")
    given, declared = data.get_vectors(), [column.name for column in family.columns]
    declared += [get_offset_key(predictor.name) for predictor in family.predictors[1:]]
    for name in given.keys() & family.unsupported_options:
        raise DataError(f"{family!r} takes no `{name}`.")
    for name in sorted((data.columns or {}).keys() - declared):
        raise DataError(
            f"`columns` has the key {name!r}, which {family!r} does not read. A custom family "
            f"declares it with jd.family(..., columns=[{name!r}])."
        )
    for name in (c.name for c in family.columns if c.is_required and c.name not in given):
        raise DataError(f"{family!r} needs the per-row array `columns={{{name!r}: ...}}`.")
    if not family.is_custom or (row_count := data.X.shape[-2]) == 1:
        return
    if inputs.compute_batch_shape(data, {})[-1:] != (row_count,):
        for name, value in family.fixed_parameters.items():
            if np.shape(value)[-1:] == (row_count,):
                raise DataError(
                    f"`aux[{name!r}]` has one value for each of the {row_count} rows, but the axes "
                    f"of `aux` are batch axes. For per-row data, use jd.family(..., columns="
                    f"[{name!r}]) and pass the model `columns`. For a batch, append an axis of "
                    "length 1."
                )


def _check_rows(data: Observations, norms: Array, family: Family) -> tuple[Array, Array]:
    """Whether some row counts, and whether one that counts is invalid."""
    is_present = ~data.is_absent() & ~data.is_missing(norms)
    rules = (rule[2] for rule in data.find_violations(norms, family))
    return is_present.any(), (functools.reduce(operator.or_, rules) & is_present).any()


def _check_on_device(data: Observations, family: Family) -> tuple[Array, Array]:
    return _check_rows(data, abs(data.X).sum(-1), family)


def _is_valid(data: Observations, family: Family) -> bool:
    """Check the rows where they are stored: on a GPU, or in slices on every core."""

    def check_slice(rows: slice) -> tuple[Array, Array]:
        part = jax.tree.map(lambda column: np.asarray(column)[rows], data)
        with np.errstate(all="ignore"):
            # Unlike a matrix product, this sum starts no threads of its own.
            is_finite = np.isfinite(np.einsum("ij->", part.X))
            norms = np.zeros(len(part.X)) if is_finite else compute_row_norms(part.X)
            return _check_rows(part, norms, family)

    device = None if is_traced(family) else get_accelerator(data.X)
    if device is None:
        checks = map_slices(check_slice, len(data.X), data.X.shape[1] + _CHECK_WORKSPACE_WIDTH)
    else:
        checks = [jax.device_get(call_compiled(_check_on_device, data, family, device=device))]
    return any(has_rows for has_rows, _ in checks) and not any(
        is_invalid for _, is_invalid in checks
    )


def validate_rows(data: Observations, family: Family, layout: Layout) -> None:
    """Raise a `DataError` that names the column, the row and the cause, if there is one."""
    if _is_valid(data, family):
        return
    # Data are copied from a GPU only to describe a violation.
    data = jax.tree.map(np.asarray, data)
    norms = compute_row_norms(data.X)
    is_present = ~data.is_absent() & ~data.is_missing(norms)
    if not is_present.any():
        raise DataError("The data are empty: every row has a missing value, or a weight of zero.")
    with np.errstate(all="ignore"):
        violations = list(data.find_violations(norms, family))
    for name, rule, is_violated in violations:
        if not len(rows := np.flatnonzero(is_violated & is_present)):
            continue
        row = rows[0]
        label, value = (
            layout.labels.get(name, name),
            ({"X": data.X} | data.get_vectors())[name][row],
        )
        if name == "X":
            column = np.flatnonzero(np.isinf(value))[0]
            label, value = layout.column_names[column], value[column]
        remark = " (infinite)" if np.isinf(value) else " (negative)" if value < 0 else ""
        if name == "y" and data.trials is not None:
            remark += f" of {data.trials[row]:g} trials"
        others = f", and {len(rows) - 1} more rows are invalid" if len(rows) > 1 else ""
        position = row if layout.origin is None else layout.origin.rows[row]
        roles = {"X": "Column", "y": "The response", "censored": "The censoring code"}
        role = roles.get(name, f"The {name}" if name in data._fields else "Column")
        raise DataError(
            f"{role} `{label}` must be {rule}, but row {position} (counting from 0) holds "
            f"{float(value):g}{remark}{others}."
        )


def require_several_classes(data: Observations, layout: Layout) -> None:
    """Raise a `DataError` if the rows of one model that count all have the same class."""
    data = jax.tree.map(np.asarray, data)
    rows = np.flatnonzero(~data.is_absent() & ~data.is_missing(compute_row_norms(data.X)))
    if layout.classes and np.ptp(data.y[rows]) == 0:
        name, level = layout.labels.get("y", "y"), layout.classes[int(data.y[rows[0]])]
        row = rows[0] if layout.origin is None else layout.origin.rows[rows[0]]
        raise DataError(describe_single_class(name, level, row))


def _compute_checksum(block: Array) -> int:
    """The CRC of the lanes' integer sums. That of all bytes would take five times as long.

    Changes are undetected only if they cancel exactly within each lane of 256 values.
    """
    raw, checksum = np.ascontiguousarray(block).reshape(-1).view(np.uint8), 0
    for start in range(0, len(raw), _BLOCK_BYTES):
        part = raw[start : start + _BLOCK_BYTES]
        end = len(part) - len(part) % (8 * _LANE_COUNT)
        sums = part[:end].view(np.uint64).reshape(-1, _LANE_COUNT).sum(0)
        checksum = zlib.crc32(part[end:].data, zlib.crc32(sums, checksum))
    return checksum


def _arrange_by_address(array: Array) -> Array:
    """A view of each value once, whose first axis has the largest positive stride."""
    axes = zip(array.shape, array.strides, strict=True)
    key = tuple(0 if n == 1 or s == 0 else slice(None, None, np.sign(s)) for n, s in axes)
    view = np.atleast_1d(array[(*key, ...)])
    view = view.transpose(np.argsort(view.strides)[::-1])
    return view.reshape(-1) if view.flags.c_contiguous else view


class _ChecksummedBuffer:
    """Exposes an array's memory as read-only, and holds a checksum for each block of it."""

    def __init__(self, array: Array) -> None:
        interface = array.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], True)}
        self.values = _arrange_by_address(array)
        self.block_length = max(_BLOCK_BYTES * len(self.values) // self.values.nbytes, 1)
        self.checksums = self._compute_checksums(range(-(-len(self.values) // self.block_length)))
        self.is_unused = True

    def _compute_checksums(self, blocks: range) -> list[int]:
        def compute_task(task: slice) -> list[int]:
            length = self.block_length
            return [
                _compute_checksum(self.values[k * length : (k + 1) * length]) for k in blocks[task]
            ]

        parts = map_slices(compute_task, len(blocks), _BLOCK_BYTES // 8)
        return [checksum for part in parts for checksum in part]

    def is_unchanged(self, view: Array, stride: int) -> bool:
        """Whether every `stride`-th of the blocks that hold `view` has its checksum."""
        base, size = byte_bounds(self.values)[0], self.values.strides[0] * self.block_length
        low, high = (address - base for address in byte_bounds(view))
        blocks = slice(min(low // size, len(self.checksums) - 1), -(-high // size), stride)
        actual = self._compute_checksums(range(len(self.checksums))[blocks])
        return actual == self.checksums[blocks]


def _find_buffer(array: Any) -> _ChecksummedBuffer | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, _ChecksummedBuffer) else None


def is_borrowed(array: Array) -> bool:
    """Whether `array` is a view of a caller's memory."""
    return _find_buffer(array) is not None


def borrow_array(array: Array) -> Array:
    """A read-only view with checksums if `array` was too large to copy, and else `array`."""
    is_large = isinstance(array, np.ndarray) and array.nbytes > inputs.COPY_LIMIT_BYTES
    return np.asarray(_ChecksummedBuffer(array)) if is_large else array


def require_unchanged(arrays: PyTree, *, may_spot_check: bool = False) -> None:
    """Raise a `DataError` if any value of a borrowed array has changed.

    With `may_spot_check`, an array's first use reads only a sample. No result depends on its old
    values then, and a second full pass would slow every fit.
    """
    for array in jax.tree.leaves(arrays):
        if (buffer := _find_buffer(array)) is None or not array.size:
            continue
        stride = _SPOT_CHECK_STRIDE if may_spot_check and buffer.is_unused else 1
        buffer.is_unused = False
        if not buffer.is_unchanged(array, stride):
            raise DataError(
                "An array of this model has been changed since the model was made. Arrays above "
                f"{inputs.COPY_LIMIT_BYTES >> 20} MiB are not copied: pass a copy if you reuse one."
            )

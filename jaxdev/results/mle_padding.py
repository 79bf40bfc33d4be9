"""Pad the rows of a small `jd.mle` problem, so that similar row counts share their compiled code.

A log-likelihood may mix its rows, as a mean or a lag does, or read their count. So it is padded
only if its traces at both row counts consist of the same operations, and each is row-wise. Every
axis whose length is the row count is taken for an axis of rows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdev.arrays import Array, PyTree
from jaxdev.execution import jaxprs, planning
from jaxdev.execution.closures import Program, trace_real_function
from jaxdev.execution.jaxprs import Operation, compute_digest

# Above this many terms in all members' Hessians, padding would add to the run time noticeably.
_MAX_PADDED_TERM_COUNT = 2**19
_MAX_CACHED_PROGRAMS = 64
# These compute each row from the same row of their inputs, if their outputs have a row axis.
_ROW_WISE_PRIMITIVES = {
    *("abs", "add", "add_any", "clamp", "div", "max", "min", "mul", "neg", "rem", "sign", "sub"),
    *("cbrt", "exp", "exp2", "expm1", "integer_pow", "log", "log1p", "logistic", "pow", "rsqrt"),
    *("sqrt", "square", "ceil", "floor", "round", "convert_element_type", "copy", "stop_gradient"),
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "sin", "sinh"),
    *("tan", "tanh", "bessel_i0e", "bessel_i1e", "digamma", "erf", "erf_inv", "erfc", "lgamma"),
    *("igamma", "igammac", "and", "eq", "ge", "gt", "is_finite", "le", "lt", "ne", "not", "or"),
    *("xor", "select_n", "broadcast_in_dim", "concatenate", "dynamic_slice", "iota", "slice"),
    *("split", "squeeze", "stack", "transpose", "unstack", "dot_general", "reduce_and"),
    *("reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"),
}
# The types of an operation's outputs determine these.
_SHAPE_PARAMETERS = {"limit_indices", "new_sizes", "shape", "slice_sizes"}


class _MixedRowsError(Exception):
    """An operation is not known to be row-wise."""


def _is_row_wise(operation: Operation, row_count: int) -> bool:
    """Whether each row of the outputs is independent of all later rows of the inputs."""
    inputs = [each.shape for each in operation.input_types]
    outputs = [each.shape for each in operation.output_types]
    if not any(row_count in shape for shape in inputs + outputs):
        return not (operation.is_callback or operation.has_effects)
    counts = {shape.count(row_count) for shape in outputs}
    if counts != {1} or any(shape.count(row_count) > 1 for shape in inputs):
        return False
    if operation.name == "reshape":
        sizes = [[size for size in shape if size != 1] for shape in (inputs[0], outputs[0])]
        return sizes[0] == sizes[1] and operation.params["dimensions"] is None
    # A window into a longer axis is shifted if it does not fit, which depends on its size.
    windows = zip(
        operation.params.get("slice_sizes", ()), inputs[0] if inputs else (), strict=False
    )
    if any(size == row_count != axis_length for size, axis_length in windows):
        return False
    if operation.name == "gather":
        indexed_axes = operation.params["dimension_numbers"].start_index_map
        return all(inputs[0][axis] != row_count for axis in indexed_axes)
    return operation.name in _ROW_WISE_PRIMITIVES


def _describe_constant(value: Array) -> str:
    array = jaxprs.convert_to_numpy(value)
    return compute_digest(str((array.shape, array.dtype)), array)


def _describe_outputs(row_count: int, jaxpr: jaxprs.Jaxpr, inputs: list[str]) -> list[str]:
    """A digest of the expression of each output, which omits the `row_count`."""

    def describe_operation(operation: Operation, operands: list[str]) -> list[str]:
        if operation.is_call:
            outputs = _describe_outputs(row_count, operation.bodies[0], operands)
            return [compute_digest(operation.function_name, output) for output in outputs]
        if not _is_row_wise(operation, row_count) or operation.bodies:
            raise _MixedRowsError
        params = sorted(
            item for item in operation.params.items() if item[0] not in _SHAPE_PARAMETERS
        )
        types = [
            ([None if size == row_count else size for size in each.shape], each.dtype)
            for each in operation.output_types
        ]
        text = repr((operation.name, params, types))
        return [compute_digest(text, str(index), *operands) for index in range(len(types))]

    return jaxprs.interpret(jaxpr, inputs, describe_operation, _describe_constant)


def _describe_program(program: Program) -> list[str]:
    inputs = [str(index) for index in range(len(program.input_types))]
    return _describe_outputs(program.shape[0], program.jaxpr, inputs)


def _trace_padded(
    log_lik: Callable[..., Array], program: Program, types: PyTree, length: int
) -> Program | None:
    """`program` for `length` rows; None unless it gives the first rows the same values."""
    (row_count,), constant_count = program.shape, len(program.key_implementations)

    def pad_type(each: Any) -> Any:
        shape = tuple(length if size == row_count else size for size in each.shape)
        return jax.ShapeDtypeStruct(shape, each.dtype)

    shared_types = [*program.input_types[:constant_count], *jax.tree.leaves(types[0])]
    if program.rule_keys or any(row_count in each.shape for each in shared_types):
        return None
    try:
        description = _describe_program(program)
        padded, _ = trace_real_function(log_lik, program.name, *jax.tree.map(pad_type, types))
        has_same_types = jaxprs.strip_types(padded.input_types) == [
            *map(pad_type, program.input_types)
        ]
        is_same = has_same_types and padded.shape == (length,) and not padded.rule_keys
        return padded if is_same and _describe_program(padded) == description else None
    except Exception:  # `log_lik` may reject any row count but its own, with any error.
        return None


@functools.lru_cache(maxsize=_MAX_CACHED_PROGRAMS)
def _get_cache_entry(program: Program, length: int) -> list[Program | None]:
    """Holds the result of `_trace_padded`, without keeping the user's function alive."""
    return []


def find_padded_program(
    log_lik: Callable[..., Array], program: Program, types: PyTree, member_count: int
) -> Program | None:
    """`program`, the trace of `log_lik(*types)`, for more rows; None if it must not be padded."""
    if program.shape < (2,):
        return None
    width = (1 + sum(math.prod(each.shape) for each in jax.tree.leaves(types[0]))) ** 2
    length = int(planning.pad_row_count(program.shape[0], member_count, width, is_ragged=False))
    if member_count * length * width > _MAX_PADDED_TERM_COUNT:
        return None
    if not (entry := _get_cache_entry(program, length)):
        entry.append(_trace_padded(log_lik, program, types, length))
    return entry[0]


def pad_data(data: PyTree, batch_ndim: int, row_count: int, length: int) -> PyTree:
    """`data` with copies of its last row, whose derivatives are finite if that row's are."""
    indices = np.minimum(np.arange(length), row_count - 1)

    def pad_leaf(leaf: Array) -> Array:
        for axis in range(batch_ndim, leaf.ndim):
            leaf = leaf.take(indices, axis) if leaf.shape[axis] == row_count else leaf
        return leaf

    return jax.tree.map(pad_leaf, data)

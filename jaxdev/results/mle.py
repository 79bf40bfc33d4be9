"""`jd.mle`: maximise any log-likelihood over a pytree of parameters."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxdev.arrays import Array, PyTree, is_on_accelerator, is_traced
from jaxdev.engine.status import Status, emit_fit_warning, mark_estimate
from jaxdev.errors import DataError, require_x64
from jaxdev.execution import Members
from jaxdev.execution.closures import Program, trace_real_function
from jaxdev.inference.data_hashes import describe_arrays, hash_columns
from jaxdev.inference.mle_estimation import (
    Inputs,
    Method,
    Optimum,
    Options,
    Parameterization,
    make_members,
    solve_members,
)
from jaxdev.model.inputs import COPY_LIMIT_BYTES, is_table
from jaxdev.model.validation import borrow_array
from jaxdev.results import mle_padding
from jaxdev.results.fit import validate_solver_limits
from jaxdev.results.mle_result import MLE
from jaxdev.solvers import optax_adapter


def _solve_padded(program: Program, members: Members, options: Options) -> Optimum:
    """`solve_members` with `program`, which takes more rows than the data have."""
    inputs, method, batch_ndim = members.batched_args, options.method, members.batch_ndim
    (row_count,), (length,) = method.program.shape, program.shape
    padded = inputs._replace(
        data=mle_padding.pad_data(inputs.data, batch_ndim, row_count, length),
        row_count=np.full((1,) * batch_ndim, row_count),
    )
    options = options._replace(method=replace(method, program=program, arrays=()))
    optimum = solve_members(replace(members, batched_args=padded), options)
    hashes = hash_columns(method.arrays, inputs.constants, inputs.data, members.shape)
    return optimum._replace(hashes=hashes)


def _convert_to_arrays(data: PyTree) -> PyTree:
    if is_table(data) and not isinstance(data, dict):
        data = {str(name): data[name] for name in getattr(data, "column_names", data.columns)}

    def convert_leaf(path: Any, leaf: Any) -> Array:
        array = leaf if is_traced(leaf) or is_on_accelerator(leaf) else np.asarray(leaf)
        if array.dtype.kind not in "biuf":
            name = jax.tree_util.keystr(path)
            raise DataError(f"`data{name}` must hold numbers, not {array.dtype}.")
        return array.astype(float) if array.dtype.kind == "f" and array.dtype != float else array

    def is_number_list(node: Any) -> bool:
        return isinstance(node, list) and not is_traced(node) and all(map(np.isscalar, node))

    return jax.tree.map_with_path(convert_leaf, data, is_leaf=is_number_list)


def _protect_array(array: Array) -> Array:
    """A copy, or a view with checksums if `array` is large, since the caller may modify it."""
    is_small = isinstance(array, np.ndarray) and array.nbytes <= COPY_LIMIT_BYTES
    return array.copy() if is_small else borrow_array(array)


def _check_batch(data: PyTree) -> None:
    sizes = {leaf.shape[0] for leaf in jax.tree.leaves(data) if leaf.ndim}
    if len(sizes - {1}) > 1 or not sizes or 0 in sizes:
        raise DataError(
            "With batched=True, every array of `data` needs a first axis of the batch's length, "
            f"or of length 1 if the members share it; the lengths are {sorted(sizes)}."
        )


def mle(
    log_lik: Callable[[PyTree, PyTree], Array],
    init: PyTree,
    data: PyTree = None,
    *,
    solver: Any = None,
    batched: bool = False,
    tol: float | None = None,
    max_iter: int | None = None,
) -> MLE:
    """Maximise `log_lik(params, data)`, which returns a number or one value per row.

    `init` is a pytree of starts, with constraints such as `jd.positive(1.0)` as leaves where
    needed. With `batched`, the first axis of every array in `data` runs over members. `solver`,
    `tol` and `max_iter` are those of `jd.fit`.

    >>> import jax.numpy as jnp, jaxdev as jd
    >>> def log_lik(params, waits):
    ...     return jnp.log(params["rate"]) - params["rate"] * waits
    >>> fit = jd.mle(log_lik, {"rate": jd.positive(1.0)}, [1.0, 2.0, 3.0, 2.0])
    >>> print(f"{fit.params['rate']:.3f} +- {fit.se['rate']:.3f}")
    0.500 +- 0.250
    """
    require_x64()
    parameters, starts = Parameterization.from_init(init)
    optimizer = optax_adapter.as_optimizer(solver, sum(start.size for start in starts))
    limits = validate_solver_limits(tol, max_iter, optimizer)
    data = _convert_to_arrays(data)
    if batched:
        _check_batch(data)
        data = jax.tree.map(lambda leaf: leaf if leaf.ndim else leaf[None], data)
    member_types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[batched:], a.dtype), data)
    template = parameters.leaf_types
    program, constants = trace_real_function(log_lik, "log_lik", template, member_types)
    if len(program.shape) > 1:
        raise ValueError(
            "`log_lik` must return a number or one value per row, but returns shape "
            f"{program.shape}. For a batch, pass batched=True; for several values a row, sum them."
        )
    if program.shape == (0,):
        raise DataError("The data are empty: `log_lik` returns no values.")
    shared = jax.tree.map(
        lambda a: (a if is_traced(a) else np.asarray(a))[(None,) * batched], (constants, starts)
    )
    members = make_members(Inputs(data, *shared), int(batched))
    arrays = describe_arrays(program, member_types)
    options = Options(Method(program, parameters, optimizer, arrays), *limits)
    solve: Callable[[Members, Options], Optimum] = solve_members
    if not (is_traced(members, limits) or any(map(is_on_accelerator, jax.tree.leaves(members)))):
        types = template, member_types
        if padded := mle_padding.find_padded_program(log_lik, program, types, members.size):
            solve = functools.partial(_solve_padded, padded)
    optimum = solve(members, options)
    if is_traced(optimum):
        optimum = mark_estimate(optimum)
    else:
        if not batched and optimum.status == Status.INVALID_DATA:
            raise DataError(
                "`log_lik` is not finite at the start. Check `data` for missing or impossible "
                "values, and keep parameters in range with jd.positive or jd.bounded."
            )
        emit_fit_warning(optimum.describe_status())
    # One row per returned value; for a total, the length that all arrays of `data` share, if any.
    lengths = {leaf.shape[0] for leaf in jax.tree.leaves(member_types) if leaf.ndim}
    shared_length = lengths.pop() if len(lengths) == 1 else math.nan
    row_count = program.shape[0] if program.shape else shared_length
    inputs = jax.tree.map(_protect_array, members.batched_args._replace(init=None))
    return MLE(optimum, inputs, options.method, arrays, parameters, row_count)

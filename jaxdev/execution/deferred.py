"""Record a call of a built-in solver in a trace as one operation, without tracing the solver.

`stages.py` then compiles the solver separately, so that equal calls share one executable, which the
disk cache finds without a trace. A call in a loop or a branch is traced when it is lowered.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxdev.arrays import Array, PyTree
from jaxdev.configuration import with_standard_settings
from jaxdev.execution import jaxprs
from jaxdev.execution.disk_cache import describe_builtin
from jaxdev.execution.fallback import run_single_path
from jaxdev.execution.jaxprs import Jaxpr, Operation

DEFERRED_CALL_NAME = "jaxdev_deferred_call"
_MAX_PADDED_WIDTH = 15
# The run time of a call is roughly proportional to (width + _WIDTH_OFFSET) ** 2.
_WIDTH_OFFSET = 6
# Padding may lengthen a call by this fraction for each other width, since each is a compilation.
_PADDING_COST_PER_WIDTH = 1 / 3
_MAX_PADDING_COST = 1.0

_is_deferring = jax.make_user_context(False)
_primitive = Primitive(DEFERRED_CALL_NAME)
_primitive.multiple_results = True


def defer_solvers() -> contextlib.AbstractContextManager[None]:
    """The context in which a trace defers each call of a `DeferrableSolver`."""
    return _is_deferring(True)


@dataclass(frozen=True)
class DeferrableSolver:
    """A solver that is never differentiated. All fields are module-level functions."""

    #: It must meet the condition of `run_single_path`.
    solve: Callable[..., PyTree]
    #: The types of the results of `solve(*args)`, from `args`.
    get_result_types: Callable[..., PyTree]
    #: The number of columns in `args`; None if they must not be padded.
    get_width: Callable[..., int | None]
    #: `solve_padded(solve, padding, *args)` is `solve(*args)`, with `padding` more columns.
    solve_padded: Callable[..., PyTree]

    def call(self, *args: PyTree) -> PyTree:
        """`solve(*args)` within a trace. Arguments that hold a user's code are not deferred."""
        call = DeferredCall(self, jax.tree.structure(args))
        if not _is_deferring.value or (description := describe_builtin(call)) is None:
            return self.solve(*args)
        # The digest stands for the solver's code in the fingerprint of the trace.
        digest = jaxprs.compute_digest(description)

        @jax.custom_batching.custom_vmap
        def bind(*leaves: Array) -> list[Array]:
            return list(_primitive.bind(*leaves, call=call, digest=digest))

        @bind.def_vmap
        def apply_vmap(_: int, is_batched: list[bool], *leaves: Array) -> PyTree:
            results = jax.vmap(call, tuple(0 if flag else None for flag in is_batched))(*leaves)
            return results, [True] * len(results)

        structure = jax.tree.structure(self.get_result_types(*args))
        return jax.tree.unflatten(structure, bind(*jax.tree.leaves(args)))


@dataclass(frozen=True)
class DeferredCall:
    """A solver with the static part of its arguments. Its methods take and return flat lists."""

    solver: DeferrableSolver
    structure: Any

    def unflatten(self, leaves: Sequence[Array]) -> tuple[PyTree, ...]:
        """The solver's arguments."""
        return tuple(jax.tree.unflatten(self.structure, leaves))

    @with_standard_settings
    def __call__(self, *leaves: Array) -> list[Array]:
        return jax.tree.leaves(self.solver.solve(*self.unflatten(leaves)))

    def run_fast_path(self, *leaves: Array) -> list[Array]:
        """The results of the fast path, followed by whether they need the fallback path."""
        solve = functools.partial(self.solver.solve, *self.unflatten(leaves))
        return jax.tree.leaves(run_single_path(solve, None))

    def run_fallback_path(self, *leaves: Array) -> list[Array]:
        """The final results, from the arguments followed by the results of the fast path."""
        count = self.structure.num_leaves
        args = self.unflatten(leaves[:count])
        structure = jax.tree.structure(self.solver.get_result_types(*args))
        fast_results = jax.tree.unflatten(structure, leaves[count:])
        return jax.tree.leaves(run_single_path(lambda: self.solver.solve(*args), fast_results)[0])


def _evaluate_call(*leaves: Array, call: DeferredCall, digest: str) -> list[Array]:
    return call(*map(jnp.asarray, leaves))


def _get_output_types(*types: Any, call: DeferredCall, digest: str) -> list[Any]:
    results = jax.tree.leaves(call.solver.get_result_types(*call.unflatten(types)))
    return [jax.core.ShapedArray(each.shape, each.dtype) for each in results]


_primitive.def_impl(_evaluate_call)
_primitive.def_abstract_eval(_get_output_types)
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate_call, multiple_results=True))


def get_deferred_call(operation: Operation) -> DeferredCall | None:
    """The call that `operation` defers, if any."""
    return operation.params["call"] if operation.name == DEFERRED_CALL_NAME else None


def _select_deferred_call(operation: Operation) -> list[str]:
    return [operation.name] if get_deferred_call(operation) else []


def _is_inlined(operation: Operation) -> bool:
    return operation.is_call and bool(operation.collect(_select_deferred_call))


def _get_signature(operation: Operation) -> Hashable:
    return get_deferred_call(operation), *jaxprs.strip_types(operation.input_types)


def _list_unconditional_calls(jaxpr: Jaxpr) -> Iterator[tuple[DeferredCall, Operation]]:
    for operation in jaxprs.list_operations(jaxpr):
        if call := get_deferred_call(operation):
            yield call, operation
        elif _is_inlined(operation):
            yield from _list_unconditional_calls(operation.bodies[0])


def _call_padded(call: DeferredCall, padding: int, *leaves: Array) -> list[Array]:
    solver = call.solver
    return jax.tree.leaves(solver.solve_padded(solver.call, padding, *call.unflatten(leaves)))


def _choose_paddings(jaxpr: Jaxpr) -> dict[Hashable, int]:
    """The columns to add to calls that differ only in their widths, by their signatures."""
    groups = defaultdict[Hashable, dict[int, Hashable]](dict)
    for call, operation in _list_unconditional_calls(jaxpr):
        types = jaxprs.strip_types(operation.input_types)
        width = call.solver.get_width(*call.unflatten(types))
        if width is not None and width <= _MAX_PADDED_WIDTH:
            pad = functools.partial(_call_padded, call, _MAX_PADDED_WIDTH - width)
            ((_, widest),) = _list_unconditional_calls(jax.make_jaxpr(pad)(*types))
            groups[_get_signature(widest)][width] = _get_signature(operation)
    paddings = {}
    for group in groups.values():
        max_ratio = 1 + min(_PADDING_COST_PER_WIDTH * (len(group) - 1), _MAX_PADDING_COST)
        padded_width = max(group)
        for width in sorted(group, reverse=True):
            cost_ratio = ((padded_width + _WIDTH_OFFSET) / (width + _WIDTH_OFFSET)) ** 2
            padded_width = padded_width if cost_ratio <= max_ratio else width
            paddings[group[width]] = padded_width - width
    return paddings


def expose_deferred_calls(function: Callable[..., list[Array]], *types: Any) -> Jaxpr:
    """The jaxpr of `function`, with the deferred calls outside loops and branches at its top level.

    Calls of similar widths are padded to one width, so that they share their compiled code.
    """

    def evaluate(operation: Operation, inputs: list[Array]) -> list[Array]:
        if _is_inlined(operation):
            return jaxprs.interpret(operation.bodies[0], inputs, evaluate)
        call = get_deferred_call(operation)
        if call and (padding := paddings.get(_get_signature(operation))):
            return _call_padded(call, padding, *inputs)
        return operation.evaluate(inputs)

    def retrace(jaxpr: Jaxpr) -> Jaxpr:
        return jax.make_jaxpr(lambda *args: jaxprs.interpret(jaxpr, args, evaluate))(*types)

    with defer_solvers():
        jaxpr = jax.make_jaxpr(function)(*types)
        if paddings := _choose_paddings(jaxpr):
            # The padded calls are wrapped again, so they need a second pass.
            jaxpr = retrace(jaxpr)
            paddings.clear()
        return retrace(jaxpr)

"""Split the program of one chunk at its deferred calls, into stages that compile separately.

A value's level is the number of deferred calls on the longest path from the chunk's index to it.
Each level has one stage for the caller's operations, followed by one for each deferred call. A
stage loops over the chunks of a dispatch batch, and passes on their values as stacked arrays.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdev.arrays import Array, is_accelerator
from jaxdev.execution import jaxprs
from jaxdev.execution.deferred import DeferredCall, expose_deferred_calls, get_deferred_call
from jaxdev.execution.jaxprs import Operation, TracedFunction
from jaxdev.execution.workarounds import call_rewritten_for_cpu

# The level of a value that is the same in every chunk. Each stage that needs it computes it.
_INVARIANT = -1


@dataclass(frozen=True, eq=False)
class _Variable:
    level: int
    type: Any = None
    #: The value of a literal or a constant of the jaxpr.
    constant: Array = None


class _Step(NamedTuple):
    #: None for a copy, which gives an invariant value a level.
    operation: Operation | None
    inputs: list[_Variable]
    outputs: list[_Variable]
    level: int
    #: The call, if it has a stage of its own.
    call: DeferredCall | None = None


@jax.tree_util.register_static
@dataclass(frozen=True)
class Stage:
    """The code of a stage: the caller's operations, or one path of a deferred call."""

    #: A traced function takes `(*shared, chunk_index, *inputs)`, and a deferred call `inputs`.
    body: TracedFunction | DeferredCall
    #: The shape and dtype of each output in one chunk.
    output_types: tuple[tuple[tuple[int, ...], Any], ...]
    platform: str
    is_fallback: bool = False

    def _run_chunk(
        self, shared: list[Array], chunk_index: Array, inputs: list[Array]
    ) -> list[Array]:
        body = self.body
        if isinstance(body, DeferredCall):
            return (body.run_fallback_path if self.is_fallback else body.run_fast_path)(*inputs)
        run = functools.partial(jaxprs.evaluate_jaxpr, body.jaxpr)
        if not is_accelerator(self.platform):
            run = functools.partial(call_rewritten_for_cpu, run)
        return run(*shared, chunk_index, *inputs)

    def run(
        self,
        capacity: int,
        shared: list[Array],
        stacked: list[Array],
        bounds: Array,
        buffers: list[Array],
    ) -> list[Array]:
        """The outputs of some chunks, along an axis of length `capacity`.

        `bounds` holds the first chunk's index and the chunk count. The leading outputs are written
        into `buffers`, and the others into zeros.
        """
        start, count = bounds

        def step(k: Array, results: list[Array]) -> list[Array]:
            inputs = [lax.dynamic_index_in_dim(array, k, keepdims=False) for array in stacked]
            outputs = list(map(jnp.asarray, self._run_chunk(shared, start + k, inputs)))
            if (types := _get_types(outputs)) != self.output_types:
                raise TypeError(f"A stage returns {types}, but declares {self.output_types}.")
            pairs = zip(results, outputs, strict=True)
            return [lax.dynamic_update_index_in_dim(a, b, k, 0) for a, b in pairs]

        types = self.output_types[len(buffers) :]
        results = [*buffers, *(jnp.zeros((capacity, *shape), dtype) for shape, dtype in types)]
        # Without a loop, the outputs need no copy.
        return step(0, results) if capacity == 1 else lax.fori_loop(0, count, step, results)


#: `run_stage(stage, shared, stacked, buffers)` is `Stage.run` for one dispatch batch.
StageRunner = Callable[[Stage, list[Array], list[Array], list[Array]], list[Array]]
#: The arrays that stages pass to one another.
Workspace = dict[_Variable, Array]


class _Invocation(NamedTuple):
    stage: Stage
    inputs: list[_Variable]
    outputs: list[_Variable]
    #: The stage's shared arrays: its own constants, and then the program's at these indices.
    constants: Sequence[Array] = ()
    argument_indices: Sequence[int] = ()


def _get_types(arrays: Iterable[Any]) -> tuple[tuple[tuple[int, ...], Any], ...]:
    return tuple((array.shape, array.dtype) for array in arrays)


def _remove_dead_steps(steps: list[_Step], outputs: list[_Variable]) -> list[_Step]:
    live_variables, live_steps = set(outputs), []
    for step in reversed(steps):
        has_effects = step.operation is not None and step.operation.has_effects
        if has_effects or not live_variables.isdisjoint(step.outputs):
            live_variables.update(step.inputs)
            live_steps.append(step)
    return live_steps[::-1]


def _list_steps(jaxpr: Any, arguments: list[_Variable]) -> tuple[list[_Step], list[_Variable]]:
    """The live steps of `jaxpr` and its outputs, which have the last level."""
    steps: list[_Step] = []
    # Stages would reorder effects, and cannot pass on mutable arrays.
    can_split = not any(operation.has_effects for operation in jaxprs.list_operations(jaxpr))

    def copy_variable(variable: _Variable, variable_type: Any, level: int) -> _Variable:
        steps.append(_Step(None, [variable], [_Variable(level, variable_type)], level))
        return steps[-1].outputs[0]

    def add_step(operation: Operation, inputs: list[_Variable]) -> list[_Variable]:
        level = max((variable.level for variable in inputs), default=_INVARIANT)
        if call := get_deferred_call(operation) if can_split else None:
            level = max(level, 0)
            inputs = [
                copy_variable(a, each, level) if a.level == _INVARIANT or a in arguments else a
                for a, each in zip(inputs, operation.input_types, strict=True)
            ]
        outputs = [_Variable(level + bool(call), each) for each in operation.output_types]
        steps.append(_Step(operation, inputs, outputs, level, call))
        return outputs

    outputs = jaxprs.interpret(jaxpr, arguments, add_step, lambda a: _Variable(_INVARIANT, None, a))
    last_level = max(0, *(variable.level for variable in outputs))
    pairs = zip(outputs, jaxpr.out_avals, strict=True)
    outputs = [copy_variable(variable, each, last_level) for variable, each in pairs]
    return _remove_dead_steps(steps, outputs), outputs


def _trace_level(
    steps: list[_Step], outputs: list[_Variable], arguments: list[_Variable], platform: str
) -> _Invocation:
    """The stage that computes `outputs` by `steps`. The last of `arguments` is the chunk index."""
    steps = _remove_dead_steps(steps, outputs)
    used = dict.fromkeys(variable for step in steps for variable in step.inputs)
    known = {*arguments, *(variable for step in steps for variable in step.outputs)}
    inputs = [a for a in used if a not in known and a.level != _INVARIANT]
    indices = [index for index, variable in enumerate(arguments[:-1]) if variable in used]
    parameters = [*(arguments[index] for index in indices), arguments[-1], *inputs]

    def evaluate(*arrays: Array) -> list[Array]:
        values = dict(zip(parameters, arrays, strict=True))
        for step in steps:
            operands = [values.get(variable, variable.constant) for variable in step.inputs]
            results = step.operation.evaluate(operands) if step.operation else operands
            values.update(zip(step.outputs, results, strict=True))
        return [values[variable] for variable in outputs]

    types = jaxprs.strip_types([variable.type for variable in parameters])
    body, constants = TracedFunction.trace(evaluate, *types, lift_literals=False)
    stage = Stage(body, _get_types(body.output_types), platform)
    return _Invocation(stage, inputs, outputs, constants, indices)


class StagedProgram:
    """`function(*constants, chunk_index)` in stages, given the `types` of those arguments."""

    def __init__(self, function: Callable[..., Any], types: Sequence[Any], platform: str) -> None:
        arguments = [*(_Variable(_INVARIANT, each) for each in types[:-1]), _Variable(0, types[-1])]
        steps, self._outputs = _list_steps(expose_deferred_calls(function, *types), arguments)
        #: For each level, the caller's stage and the fast paths of the deferred calls.
        self._levels: list[tuple[_Invocation, list[_Invocation]]] = []
        for level in range(self._outputs[0].level + 1):
            own_steps = [s for s in steps if s.level in (_INVARIANT, level) and not s.call]
            later_steps = [s for s in steps if s.level > level or s.call]
            needed = {*self._outputs, *(a for step in later_steps for a in step.inputs)}
            outputs = [a for s in own_steps for a in s.outputs if a.level == level and a in needed]
            calls = []
            for step in steps:
                if step.call and step.level == level:
                    output_types = *_get_types(a.type for a in step.outputs), ((), jnp.dtype(bool))
                    stage = Stage(step.call, output_types, platform)
                    calls.append(_Invocation(stage, step.inputs, step.outputs))
            self._levels.append((_trace_level(own_steps, outputs, arguments, platform), calls))

    @property
    def chunk_bytes(self) -> int:
        """The size of the outputs of all stages, for one chunk."""
        stages = [each.stage for first, calls in self._levels for each in (first, *calls)]
        types = [each for stage in stages for each in stage.output_types]
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in types)

    def allocate_workspace(self, capacity: int) -> Workspace:
        """Buffers for the outputs that the host does not read."""
        return {
            variable: np.zeros((capacity, *variable.type.shape), variable.type.dtype)
            for first, calls in self._levels[:-1]
            for invocation in (first, *calls)
            if not any(jaxprs.is_key(variable.type) for variable in invocation.outputs)
            for variable in invocation.outputs
        }

    def run(
        self, run_stage: StageRunner, constants: Sequence[Array], workspace: Workspace
    ) -> list[Array]:
        """The stacked outputs of one dispatch batch. The arrays in `workspace` are replaced."""
        values: Workspace = {}

        def run_invocation(invocation: _Invocation) -> list[Array]:
            shared = [*invocation.constants, *(constants[k] for k in invocation.argument_indices)]
            stacked = [values[variable] for variable in invocation.inputs]
            buffers = [workspace[a] for a in invocation.outputs if a in workspace]
            return run_stage(invocation.stage, shared, stacked, buffers)

        def complete_call(call: _Invocation, outputs: list[Array]) -> list[Array]:
            *results, needs_fallback = outputs
            if not np.asarray(needs_fallback).any():
                return results
            stage = replace(call.stage, output_types=call.stage.output_types[:-1], is_fallback=True)
            return run_stage(stage, [], [*(values[a] for a in call.inputs), *results], [])

        for first, calls in self._levels:
            values.update(zip(first.outputs, run_invocation(first), strict=True))
            # All fast paths are dispatched before the host waits for the first one.
            for call, outputs in zip(calls, list(map(run_invocation, calls)), strict=True):
                values.update(zip(call.outputs, complete_call(call, outputs), strict=True))
        workspace.update((variable, values[variable]) for variable in list(workspace))
        return [values[variable] for variable in self._outputs]

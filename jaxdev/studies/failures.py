"""Decide which results of a replicate fail, by propagating failure masks through its trace.

A mask has its array's shape, and is true where an element depends on a failed value. None stands
for a mask that is false everywhere.

A mask starts where the user's code turns a NaN into a boolean or an integer, and where a fit marks
a value that its status does not support. The comparisons inside jaxdev start none, because they
handle missing rows and aliased columns on purpose.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdev.arrays import Array
from jaxdev.configuration import Settings
from jaxdev.engine.status import is_validity_mark
from jaxdev.execution import jaxprs
from jaxdev.execution.deferred import DEFERRED_CALL_NAME
from jaxdev.execution.jaxprs import Jaxpr, Operation, TracedFunction

#: JAX's functions whose names start like this ignore NaN on purpose.
_NAN_AWARE_PREFIXES = ("nan", "_nan", "fmax", "fmin")
_SOLVERS = {"scan", "while", "pure_callback", DEFERRED_CALL_NAME}
_REDUCTIONS = {f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or", "xor")}
_CUMULATIVE = {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}
_ELEMENTWISE = {
    *("lt", "le", "gt", "ge", "eq", "ne"),
    *("abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh"),
    *("bessel_i0e", "bessel_i1e", "cbrt", "ceil", "clamp", "complex", "convert_element_type"),
    *("copy", "cos", "cosh", "digamma", "div", "erf", "erf_inv", "erfc", "exp", "exp2", "expm1"),
    *("floor", "igamma", "igammac", "imag", "integer_pow", "lgamma", "log", "log1p", "logistic"),
    *("max", "min", "mul", "name", "neg", "nextafter", "not", "or", "polygamma", "pow", "real"),
    *("regularized_incomplete_beta", "rem", "round", "rsqrt", "sign", "sin", "sinh", "sqrt"),
    *("square", "stop_gradient", "sub", "tan", "tanh", "xor", "zeta"),
}
_REARRANGEMENTS = {
    *("broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze"),
    *("stack", "tile", "transpose", "unstack"),
}
#: These work on the last two axes of their first operand. The axes before those are a batch.
_MATRIX_OPERATIONS = {"cholesky", "eig", "eigh", "lu", "qr", "svd", "triangular_solve"}
#: For each indexing primitive, how many leading operands hold data. The others hold indices.
_DATA_OPERAND_COUNTS = {"dynamic_slice": 1, "gather": 1, "dynamic_update_slice": 2}
#: The value of one operand that decides the output, whatever the other is.
_ABSORBING_ELEMENTS = {"and": False, "or": True, "mul": False}


class MaskedArray(NamedTuple):
    """An array with its failure mask."""

    value: Array
    mask: Array | None = None
    #: Whether it comes only from constants, statuses, selections and tests for NaN.
    is_guard: bool = False

    @property
    def full_mask(self) -> Array:
        """The mask as an array."""
        return jnp.zeros(jnp.shape(self.value), bool) if self.mask is None else self.mask


Operands = list[MaskedArray]


def _is_float(array_type: Any) -> bool:
    """Whether an array of this type can hold NaN."""
    return jnp.issubdtype(getattr(array_type, "dtype", bool), jnp.inexact)


def _is_nan_test(operation: Operation) -> bool:
    """Whether `operation` is `isfinite(x)`, or `isnan(x)`, which is traced as `x != x`."""
    name = operation.name
    return name == "is_finite" or (name in ("eq", "ne") and operation.has_identical_inputs)


def _discards_nan(operation: Operation) -> bool:
    """Whether `operation` turns a NaN into an ordinary boolean or integer."""
    inputs, outputs = operation.input_types, operation.output_types
    if operation.name in ("sort", "top_k"):
        # Sorted values keep their NaN, but the indices of `argsort` and `top_k` do not.
        return _is_float(inputs[0]) and not all(map(_is_float, outputs))
    is_conversion = any(map(_is_float, inputs)) and not any(map(_is_float, outputs))
    return is_conversion and not (operation.is_callback or _is_nan_test(operation))


def _merge_masks(masks: Iterable[Array | None], shape: tuple[int, ...]) -> Array | None:
    """The union of `masks`, broadcast to `shape`."""
    present = [jnp.broadcast_to(mask, shape) for mask in masks if mask is not None]
    return functools.reduce(jnp.logical_or, present) if present else None


def _broadcast_mask(mask: Array | None, shape: tuple[int, ...], kept_ndim: int = 0) -> Array | None:
    """A mask of `shape` from the union of `mask` over all but its first `kept_ndim` axes."""
    if mask is None:
        return None
    union = jnp.any(mask, tuple(range(kept_ndim, jnp.ndim(mask))))
    return lax.broadcast_in_dim(union, shape, range(kept_ndim))


def _mask_nans(operation: Operation, operands: Operands) -> Operands:
    """`operands`, with their NaN elements masked too."""
    masked = []
    for each, operand in zip(operation.input_types, operands, strict=True):
        is_nan = jnp.isnan(operand.value) if _is_float(each) else None
        masked.append(operand._replace(mask=_merge_masks([operand.mask, is_nan], each.shape)))
    return masked


def _propagate_elementwise(operation: Operation, operands: Operands) -> Array:
    name, output = operation.name, operation.output_types[0]
    mask = _merge_masks((operand.mask for operand in operands), output.shape)
    if name == "mul" or (name in _ABSORBING_ELEMENTS and output.dtype == bool):
        # Only a guard absorbs a failure. If `q < 0.05` did so in `(p < 0.05) | (q < 0.05)`, the
        # replicates with a NaN p would count only when true, which biases the rate.
        for guard in (operand for operand in operands if operand.is_guard):
            is_absorbing = jnp.asarray(guard.value, bool) == _ABSORBING_ELEMENTS[name]
            mask = mask & (~is_absorbing | guard.full_mask)
    return mask


def _propagate_dot(operation: Operation, operands: Operands) -> Array:
    dimensions = operation.params["dimension_numbers"]
    left, right = (
        jnp.where(operand.full_mask.any(tuple(axes), keepdims=True), 0.0, 1.0)
        for operand, axes in zip(operands, dimensions[0], strict=True)
    )
    return lax.dot_general(left, right, dimensions) == 0


def _propagate_indexing(operation: Operation, operands: Operands) -> Array | None:
    name, params = operation.name, operation.params
    if name.startswith("scatter"):
        target, indices, updates = operands
        scatter = lax.scatter if name == "scatter" else lax.scatter_max
        arguments = target.full_mask, indices.value, updates.full_mask, params["dimension_numbers"]
        mask, index_masks = scatter(*arguments, mode=params["mode"]), [indices.mask]
    else:
        count = _DATA_OPERAND_COUNTS[name]
        mask = operation.primitive.bind(
            *(operand.full_mask for operand in operands[:count]),
            *(operand.value for operand in operands[count:]),
            **params | ({"fill_value": False} if name == "gather" else {}),
        )
        index_masks = [operand.mask for operand in operands[count:]]
    return _merge_masks([mask, *(_broadcast_mask(m, mask.shape) for m in index_masks)], mask.shape)


def _propagate_masks(operation: Operation, operands: Operands) -> list[Array | None]:
    """The output masks of a first-order `operation`. Without a rule, every element fails."""
    name, params = operation.name, operation.params
    shapes = [each.shape for each in operation.output_types]
    masks = [operand.mask for operand in operands if operand.mask is not None]
    if not masks or _is_nan_test(operation):
        return [None] * len(shapes)
    if name in _ELEMENTWISE:
        return [_propagate_elementwise(operation, operands)]
    if name == "select_n":
        predicate, *cases = operands
        case_mask = lax.select_n(predicate.value, *(case.full_mask for case in cases))
        return [_merge_masks([predicate.mask, case_mask], shapes[0])]
    if name in _REARRANGEMENTS:
        outputs = operation.primitive.bind(*(operand.full_mask for operand in operands), **params)
        return list(outputs) if operation.primitive.multiple_results else [outputs]
    if name in _DATA_OPERAND_COUNTS or name.startswith("scatter"):
        return [_propagate_indexing(operation, operands)]
    if name in _REDUCTIONS or name in ("argmax", "argmin"):
        return [masks[0].any(tuple(params["axes"]))]
    if name in _CUMULATIVE:
        return [lax.cummax(masks[0].astype("int8"), params["axis"], params["reverse"]) > 0]
    if name == "sort":
        unions = [mask.any(params["dimension"], keepdims=True) for mask in masks]
        return [_merge_masks(unions, shape) for shape in shapes]
    if name == "dot_general":
        return [_propagate_dot(operation, operands)]
    batch_ndim = operation.input_types[0].ndim - 2 if name in _MATRIX_OPERATIONS else 0
    return [
        _merge_masks([_broadcast_mask(mask, shape, batch_ndim) for mask in masks], shape)
        for shape in shapes
    ]


def _select_mark_shape(operation: Operation) -> list[tuple[int, ...]]:
    return [operation.output_types[0].shape] if is_validity_mark(operation) else []


def _select_solver(operation: Operation) -> list[str]:
    """Selects a loop, callback or deferred fit. In a library's code, masks treat it as opaque."""
    return [operation.name] if operation.name in _SOLVERS else []


def _select_nan_discard(operation: Operation) -> list[str]:
    return [operation.name] if _discards_nan(operation) else []


def contains_fits(program: TracedFunction) -> bool:
    """Whether `program` fits a model, as its validity marks show."""
    return bool(jaxprs.collect(program.jaxpr, _select_mark_shape))


def _is_jax_function(operation: Operation) -> bool:
    filename = jaxprs.get_filename(operation.bodies[0]) if operation.name == "jit" else ""
    return filename.startswith(jaxprs.JAX_DIRECTORY)


def _wrap_constant(value: Array) -> MaskedArray:
    return MaskedArray(value, is_guard=True)


def _attach_masks(values: Sequence[Array], value_masks: Sequence[Array | None]) -> Operands:
    return [MaskedArray(value, mask) for value, mask in zip(values, value_masks, strict=True)]


def _split_masks(arrays: Operands) -> tuple[list[Array], list[Array]]:
    return [array.value for array in arrays], [array.full_mask for array in arrays]


def _add_mask(arrays: Operands, mask: Array | None) -> Operands:
    """`arrays`, failed where `mask`, which has their leading axes, is true."""
    if mask is None:
        return arrays
    masks = (a.full_mask | _broadcast_mask(mask, jnp.shape(a.value), mask.ndim) for a in arrays)
    return _attach_masks([array.value for array in arrays], list(masks))


@dataclass(frozen=True)
class _Interpreter:
    """Evaluates a jaxpr on masked arrays."""

    #: Whether a fit's validity marks start masks.
    uses_marks: bool
    #: The shapes of the batches of fits, whose members are independent in jaxdev's loops.
    batch_shapes: frozenset[tuple[int, ...]]
    #: Inside one of JAX's functions, whose cached trace may come from any caller: whether the
    #: current caller handles NaN on purpose.
    is_caller_nan_aware: bool | None = None

    def evaluate(self, jaxpr: Jaxpr, arguments: Operands) -> Operands:
        return jaxprs.interpret(jaxpr, arguments, self._evaluate_operation, _wrap_constant)

    def _evaluate_operation(self, operation: Operation, operands: Operands) -> Operands:
        if (enter := self._get_handler(operation, operands)) is not None:
            return enter(operation, operands)
        output_masks = self._compute_masks(operation, operands)
        values = operation.evaluate([operand.value for operand in operands])
        return [MaskedArray(value, *pair) for value, pair in zip(values, output_masks, strict=True)]

    def _is_nan_aware(self, operation: Operation) -> bool:
        if _is_jax_function(operation) and operation.function_name.startswith(_NAN_AWARE_PREFIXES):
            return True
        inherited_value = self.is_caller_nan_aware
        return operation.is_called_by_jaxdev if inherited_value is None else inherited_value

    def _get_handler(
        self, operation: Operation, operands: Operands
    ) -> Callable[[Operation, Operands], Operands] | None:
        """The method that interprets the bodies of `operation`; None to treat it as opaque."""
        name = operation.name
        control = {"scan": self._enter_scan, "while": self._enter_while, "cond": self._enter_cond}
        handler = self._enter_call if operation.is_call else control.get(name)
        if handler is None or operation.is_platform_switch:
            return None
        if self.uses_marks and operation.collect(_select_mark_shape):
            return handler
        is_nan_aware = self._is_nan_aware(operation)
        is_library = is_nan_aware or _is_jax_function(operation)
        if name == "custom_vmap_call" or (is_library and operation.collect(_select_solver)):
            return None
        starts_mask = not is_nan_aware and operation.collect(_select_nan_discard)
        return handler if starts_mask or any(a.mask is not None for a in operands) else None

    def _compute_masks(self, operation: Operation, operands: Operands) -> list[tuple[Array, bool]]:
        """For each output of a first-order or opaque `operation`, its `mask` and `is_guard`."""
        if is_validity_mark(operation) and self.uses_marks:
            return [(operands[0].full_mask | ~operands[0].value, True)]
        name = operation.name
        if name == "pure_callback" or (operation.bodies and not name.startswith("scatter")):
            return [
                (self._compute_opaque_mask(operation, operands, output), not _is_float(output))
                for output in operation.output_types
            ]
        is_guard = _is_nan_test(operation) or all(operand.is_guard for operand in operands)
        if _discards_nan(operation):
            if self._is_nan_aware(operation):
                is_guard = True
            else:
                operands = _mask_nans(operation, operands)
        return [(mask, is_guard) for mask in _propagate_masks(operation, operands)]

    def _compute_opaque_mask(self, operation: Operation, operands: Operands, output: Any) -> Array:
        """The mask of one `output` of a solver, or of another opaque call."""
        shape, kept_shapes = output.shape, set[tuple[int, ...]]()
        if self._is_nan_aware(operation):
            kept_shapes = {batch for batch in self.batch_shapes if shape[: len(batch)] == batch}
            if all(each.shape == shape or each.size == 1 for each in operation.input_types):
                kept_shapes.add(shape)
        elif not _is_float(output) and operation.collect(_select_nan_discard):
            operands = _mask_nans(operation, operands)

        def broadcast(mask: Array) -> Array | None:
            lengths = [len(kept) for kept in kept_shapes if mask.shape[: len(kept)] == kept]
            return _broadcast_mask(mask, shape, max(lengths, default=0))

        return _merge_masks((broadcast(a.mask) for a in operands if a.mask is not None), shape)

    def _enter_call(self, operation: Operation, operands: Operands) -> Operands:
        (body,), interpreter = operation.bodies, self
        if _is_jax_function(operation):
            interpreter = replace(self, is_caller_nan_aware=self._is_nan_aware(operation))
        return interpreter.evaluate(body, operands)

    def _enter_cond(self, operation: Operation, operands: Operands) -> Operands:
        index, *arguments = operands
        branches = [
            lambda body=body: _split_masks(self.evaluate(body, arguments))
            for body in operation.bodies
        ]
        return _add_mask(_attach_masks(*lax.switch(index.value, branches)), index.mask)

    def _enter_scan(self, operation: Operation, operands: Operands) -> Operands:
        constants, initial, stacked = operation.unpack_scan(operands)

        def step(carry: Any, slices: Any) -> tuple[Any, Any]:
            arguments = [*constants, *_attach_masks(*carry), *_attach_masks(*slices)]
            outputs = self.evaluate(operation.bodies[0], arguments)
            return _split_masks(outputs[: len(initial)]), _split_masks(outputs[len(initial) :])

        options = {name: operation.params[name] for name in ("length", "reverse", "unroll")}
        carry, outputs = lax.scan(step, _split_masks(initial), _split_masks(stacked), **options)
        return [*_attach_masks(*carry), *_attach_masks(*outputs)]

    def _enter_while(self, operation: Operation, operands: Operands) -> Operands:
        condition, condition_constants, body, constants, initial = operation.unpack_while(operands)

        def test_condition(carry: Operands) -> tuple[Array, Any]:
            (is_active,) = self.evaluate(condition, [*condition_constants, *carry])
            return is_active.value, _split_masks(_add_mask(carry, is_active.mask))

        def step(state: tuple[Array, Any]) -> tuple[Array, Any]:
            new_state = test_condition(self.evaluate(body, [*constants, *_attach_masks(*state[1])]))
            if not jnp.ndim(is_active := state[0]):
                return new_state

            # Under `vmap` the condition has one element for each member.
            def update_active(new: Array, old: Array) -> Array:
                mask = lax.broadcast_in_dim(is_active, new.shape, range(is_active.ndim))
                return lax.select(mask, new, old)

            return jax.tree.map(update_active, new_state, state)

        _, carry = lax.while_loop(lambda state: jnp.any(state[0]), step, test_condition(initial))
        return _attach_masks(*carry)


@functools.lru_cache(maxsize=64)
def add_failure_flags(
    program: TracedFunction, settings: Settings, *, uses_marks: bool
) -> tuple[TracedFunction, list[Array]]:
    """A replicate's `program`, whose last output is the user's "failed", with its failures.

    The new program gives the results, whether any failed, and whether each failed. Its constants
    are those returned here, followed by those of `program`. `settings` is part of the cache key.
    """
    mark_shapes = jaxprs.collect(program.jaxpr, _select_mark_shape)
    # A mark on coefficients may add their axis to those of the batch.
    interpreter = _Interpreter(uses_marks, frozenset(s for s in mark_shapes if 1 not in s[-1:]))

    def compute_replicate(*arguments: Array) -> list[Array]:
        inputs = [*map(_wrap_constant, arguments[:-1]), MaskedArray(arguments[-1])]
        *results, flag = interpreter.evaluate(program.jaxpr, inputs)
        is_dropped = jnp.asarray(flag.value, bool) | flag.full_mask
        failures = [is_dropped | jnp.isnan(result.value) | result.full_mask for result in results]
        has_failure = functools.reduce(jnp.logical_or, failures, is_dropped)
        return [*(result.value for result in results), has_failure, *failures]

    # Inside a `jit`, literals are not lifted, so the compiler can fold them.
    return TracedFunction.trace(jax.jit(compute_replicate), *program.input_types)

"""Freeze a user's function into a program, with the values that it closed over as arguments.

Compiled code is then reused only while the function computes the same thing, and sees the current
values of its variables, even traced ones.

A jaxpr holds NumPy arrays by reference, and a `custom_jvp` or `custom_vjp` rule as Python code that
runs when it is first differentiated. Either could change after tracing without changing the
fingerprint, so freezing copies the arrays and traces the rules.
"""

import functools
import os
import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxdev.arrays import Array, PyTree, is_traced
from jaxdev.configuration import bypass_trace_caches, custom_jvp, restore_caller_settings
from jaxdev.execution import jaxprs
from jaxdev.execution.jaxprs import (
    JAX_DIRECTORY,
    JAXDEV_DIRECTORY,
    Jaxpr,
    Operation,
    compute_digest,
    convert_to_numpy,
    is_key,
)
from jaxdev.numerics import special

SCALAR_TYPE = jax.ShapeDtypeStruct((), np.float64)
_MAX_TRACED_VALUES = 1024
#: A fit takes two derivatives, and the Hessian of its standard errors two more.
_MAX_DERIVATIVE_ORDER = 4
#: Derivative rules defined here read none of the user's variables. The rest of JAX has rules that
#: call the user's functions, as `defjvps` and `custom_root` do.
_LIBRARY_RULE_PATHS = (
    JAXDEV_DIRECTORY,
    *(os.path.join(JAX_DIRECTORY, "_src", part) for part in ("nn", "numpy", "scipy", "lax/other")),
)
_FAST_PRIMITIVES: dict[str, Callable[[Array], Array]] = {
    "log": special.log,
    "log1p": special.log1p,
    "lgamma": special.log_abs_gamma,
}


def _has_library_rule(operation: Operation) -> bool:
    return operation.rule_filename.startswith(_LIBRARY_RULE_PATHS)


def _has_user_body(jaxpr: Jaxpr) -> bool:
    """Whether an inner `jit`, loop or branch is the user's, so that its trace may be cached."""
    return any(
        not filename.startswith(JAX_DIRECTORY) or _has_user_body(body)
        for operation in jaxprs.list_operations(jaxpr)
        for body in operation.bodies
        if not (filename := jaxprs.get_filename(body)).startswith(JAXDEV_DIRECTORY)
    )


def _copy_constant(value: Array) -> Array:
    if isinstance(value, np.ndarray):
        return value.copy()
    # A JAX array on a CPU may share the memory of the NumPy array that it was made from.
    is_array = isinstance(value, jax.Array) and not (is_key(value) or is_traced(value))
    return np.array(value) if is_array and value.ndim else value


class _TracedRule:
    """The custom derivative rule of one operation, as a `jaxpr`.

    It maps the inputs and their tangents to the outputs and their tangents. For a `custom_vjp` it
    maps the inputs and the outputs' cotangents to the outputs and the inputs' cotangents.
    """

    def __init__(self, operation: Operation) -> None:
        (self.primal,) = operation.bodies
        self.is_reverse = operation.name.startswith("custom_vjp")
        input_types = jaxprs.strip_types(operation.input_types)
        self.output_types = jaxprs.strip_types(operation.output_types)
        #: The indices of the differentiable inputs.
        self.indices = [
            index
            for index in range(operation.constant_count, len(input_types))
            if jnp.issubdtype(input_types[index].dtype, jnp.inexact)
        ]

        def differentiate(inputs: list[Array], tangents: list[Array]) -> Any:
            def call(*primals: Array) -> list[Array]:
                values = dict(enumerate(inputs)) | dict(zip(self.indices, primals, strict=True))
                return operation.evaluate(list(values.values()))

            primals = [inputs[index] for index in self.indices]
            if not self.is_reverse:
                return jax.jvp(call, primals, tangents)
            outputs, pullback = jax.vjp(call, *primals)
            return outputs, pullback(tangents)

        primal_types = [input_types[index] for index in self.indices]
        tangent_types = self.output_types if self.is_reverse else primal_types
        self.jaxpr = jax.make_jaxpr(differentiate)(input_types, tangent_types)
        if self.is_reverse:
            # This raises an error unless the pullback is linear.
            jax.eval_shape(self._transpose_pullback, input_types, dict(enumerate(primal_types)))

    def _evaluate(self, inputs: Sequence[Array], tangents: Sequence[Array]) -> Any:
        results = jaxprs.evaluate_jaxpr(self.jaxpr, *inputs, *tangents)
        return results[: len(self.output_types)], results[len(self.output_types) :]

    def _transpose_pullback(self, inputs: Sequence[Array], tangents: dict[int, Array]) -> Any:
        def pull_back(cotangents: list[Array]) -> dict[int, Array]:
            results = self._evaluate(inputs, cotangents)[1]
            return {index: results[index] for index in tangents}

        zeros = [jnp.zeros(each.shape, each.dtype) for each in self.output_types]
        return self._evaluate(inputs, zeros)[0], jax.linear_transpose(pull_back, zeros)(tangents)[0]

    def _push_forward(self, inputs: Sequence[Array], all_tangents: Sequence[Array]) -> Any:
        tangents = [all_tangents[index] for index in self.indices]
        nonzero = {k: t for k, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        if self.is_reverse:
            return self._transpose_pullback(inputs, nonzero)
        dense = [nonzero.get(k, np.zeros(t.shape, t.dtype)) for k, t in enumerate(tangents)]
        return self._evaluate(inputs, dense)

    def build_function(self) -> Callable[..., list[Array]]:
        """The operation as a function with the traced rule, in forward and reverse mode."""
        function = custom_jvp(lambda *inputs: jaxprs.evaluate_jaxpr(self.primal, *inputs))
        function.defjvp(self._push_forward, symbolic_zeros=True)
        return function


def _freeze_jaxpr(rule_keys: list[Hashable], order: int, jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr`, frozen for derivatives up to `order`. Keys of its rules are added to `rule_keys`."""
    freeze = functools.partial(_freeze_operation, rule_keys, order)
    return jaxprs.rewrite_jaxpr(jaxpr, freeze, _copy_constant)


def _freeze_operation(rule_keys: list[Hashable], order: int, operation: Operation) -> Operation:
    has_rule = operation.name.startswith(("custom_jvp", "custom_vjp"))
    # The body of a function with a rule is never differentiated.
    freeze = functools.partial(_freeze_operation, rule_keys, 0 if has_rule else order)
    operation = operation.rewrite_bodies(freeze, _copy_constant)
    if not (has_rule and order) or _has_library_rule(operation):
        return operation
    try:
        with bypass_trace_caches():
            rule = _TracedRule(operation)
    except Exception:  # JAX raises the user's error again if this derivative is ever needed.
        rule_keys.append(object())
        return operation
    if is_traced(jaxprs.get_constants(rule.jaxpr)):
        raise ValueError(
            "A custom_jvp or custom_vjp rule closes over a traced value. Pass that value to "
            "the function as an argument."
        )
    rule.jaxpr = _freeze_jaxpr(rule_keys, order - 1, rule.jaxpr)
    constants = jaxprs.get_constants(rule.jaxpr)
    rule_keys += [jaxprs.compute_fingerprint(rule.jaxpr), compute_digest(*constants)]
    return operation.replace_with(rule.build_function())


def _evaluate_with_fast_logs(
    logs: Mapping[int, Array], operation: Operation, inputs: list[Array]
) -> list[Array]:
    """The outputs of `operation`, with jaxdev's special functions and the precomputed `logs`."""
    name = operation.name
    if name == "jit":
        evaluate = functools.partial(_evaluate_with_fast_logs, logs)
        return jaxprs.interpret(operation.bodies[0], inputs, evaluate)
    if all(getattr(each, "dtype", None) == "float64" for each in operation.input_types):
        if name == "log" and id(inputs[0]) in logs:
            return [logs[id(inputs[0])]]
        if name in _FAST_PRIMITIVES:
            return [_FAST_PRIMITIVES[name](jnp.asarray(inputs[0], float))]
        has_known_log = name == "custom_jvp_call" and len(inputs) == 2 and id(inputs[1]) in logs
        if has_known_log and _has_library_rule(operation) and operation.function_name == "xlogy":
            return [special.multiply_log(inputs[0], logs[id(inputs[1])])]
    return operation.evaluate(inputs)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Program(jaxprs.TracedFunction):
    """A frozen function with one result. Call it as `program(constants, *args)`.

    Two programs are equal if they compute the same values and derivatives.
    """

    #: Identifies the derivative rules, which the fingerprint omits.
    rule_keys: tuple[Hashable, ...]
    name: str = field(compare=False)
    #: For each constant, the PRNG implementation if it is the data of a key; else None.
    key_implementations: tuple[Any, ...] = field(compare=False, repr=False)

    @property
    def embeds_data(self) -> bool:
        """A user's derivative rule may close over arrays that the jaxpr does not show."""
        return bool(self.rule_keys) or super().embeds_data

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return self.output_types[0].shape

    def __call__(
        self, constants: Sequence[Array], *args: PyTree, logs: Mapping[int, Array] | None = None
    ) -> Array:
        """`logs` maps the `id` of an argument to its logarithm, if that is known accurately."""
        constants = [
            data if impl is None else jax.random.wrap_key_data(data, impl=impl)
            for data, impl in zip(constants, self.key_implementations, strict=True)
        ]
        evaluate = functools.partial(_evaluate_with_fast_logs, logs or {})
        return jaxprs.interpret(self.jaxpr, [*constants, *jax.tree.leaves(args)], evaluate)[0]


def _convert_constant(constant: Array) -> Array:
    if is_traced(constant):
        return jax.random.key_data(constant) if is_key(constant) else constant
    with jax.ensure_compile_time_eval():
        return convert_to_numpy(constant)


def trace_function(
    function: Callable[..., PyTree], *args: PyTree, name: str = "function"
) -> tuple[Program, list[Array], PyTree]:
    """The program of `function` at arguments shaped like `args`, its constants, and result type."""

    def retrace() -> tuple[Jaxpr, PyTree]:
        # JAX caches a function's trace, with the old values of its variables; a partial is new.
        return jax.make_jaxpr(functools.partial(function), return_shape=True)(*args)

    with jax.enable_x64(True):
        with restore_caller_settings():
            jaxpr, result_type = retrace()
            if _has_user_body(jaxpr):
                with bypass_trace_caches():
                    jaxpr, result_type = retrace()
        rule_keys: list[Hashable] = []
        jaxpr, constants = jaxprs.lift_constants(jaxpr)
        jaxpr = _freeze_jaxpr(rule_keys, _MAX_DERIVATIVE_ORDER, jaxpr)
        implementations = tuple(jax.random.key_impl(a) if is_key(a) else None for a in constants)
        fingerprint = jaxprs.compute_fingerprint(jaxpr)
        program = Program(fingerprint, jaxpr, tuple(rule_keys), name, implementations)
        return program, list(map(_convert_constant, constants)), result_type


def trace_real_function(
    function: Callable[..., Array], name: str, *args: PyTree
) -> tuple[Program, list[Array]]:
    """`trace_function` for the argument `name`, which must return one array of real numbers."""
    try:
        program, constants, result = trace_function(function, *args, name=name)
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            f"`{name}` cannot be traced by JAX. Write it with jax.numpy and jax.scipy rather than "
            "NumPy, SciPy or math, and with jnp.where rather than `if`."
        ) from error
    if not isinstance(result, jax.ShapeDtypeStruct) or result.dtype.kind != "f":
        raise ValueError(f"`{name}` must return real numbers, but returns {result}.")
    return program, constants


@dataclass(frozen=True)
class _CapturedValues:
    """The static part of a `Closure`."""

    constants_digest: str
    #: Copies of the concrete constants, and the types of the traced ones.
    constants: tuple[Any, ...] = field(compare=False)
    #: The arguments of `Closure.from_function`, which only a pickle needs.
    source: tuple[Any, ...] = field(compare=False)

    @property
    def embeds_data(self) -> bool:
        """Whether compiled code would contain a user's array, and so must not be stored."""
        return any(isinstance(constant, np.ndarray) for constant in self.constants)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Closure:
    """A user's scalar function, with the values that its variables had when it was traced.

    Each element of a traced value is a leaf, since a family's leaves have batch axes only.
    """

    parameters: tuple[tuple[Array, ...], ...]
    program: Program = field(metadata={"static": True})
    captured: _CapturedValues = field(metadata={"static": True})

    @classmethod
    def from_function(
        cls, function: Callable[..., Array], name: str, apply: Callable[..., Array], *types: Any
    ) -> Self:
        """The closure of `apply(function, *args)`, for the argument `name` and scalar `types`."""
        program, constants = trace_real_function(functools.partial(apply, function), name, *types)
        if program.shape != ():
            raise ValueError(
                f"`{name}` must return one number for one row, but returns shape {program.shape}."
            )
        traced = list(filter(is_traced, constants))
        if (count := sum(value.size for value in traced)) > _MAX_TRACED_VALUES:
            raise ValueError(
                f"`{name}` closes over {count:,} traced values, and the limit is "
                f"{_MAX_TRACED_VALUES:,}. Build constant arrays with NumPy, or use jd.mle."
            )
        copies = tuple(
            jax.ShapeDtypeStruct(a.shape, a.dtype) if is_traced(a) else a.copy() for a in constants
        )
        digest = compute_digest(*(a if isinstance(a, np.ndarray) else "traced" for a in copies))
        return cls(
            tuple(tuple(jnp.unstack(a.ravel())) if a.ndim else (a,) for a in traced),
            replace(program, name=getattr(function, "__name__", name)),
            _CapturedValues(digest, copies, (function, name, apply, *types)),
        )

    def __call__(self, *args: Array, logs: Mapping[int, Array] | None = None) -> Array:
        elements = iter(self.parameters)
        constants = [
            a if isinstance(a, np.ndarray) else jnp.array(next(elements), a.dtype).reshape(a.shape)
            for a in self.captured.constants
        ]
        return self.program(constants, *args, logs=logs)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Closure) or self.program != other.program:
            return False
        pairs = zip(jax.tree.leaves(self), jax.tree.leaves(other), strict=True)
        return self.captured == other.captured and all(
            a is b or (not is_traced(a, b) and np.array_equal(a, b)) for a, b in pairs
        )

    def __hash__(self) -> int:
        return hash((self.program, self.captured))

    def _compute_digest(self) -> str:
        """The part of the closure's identity that is the same in every process."""
        fingerprint, rule_keys = self.program.fingerprint, self.program.rule_keys
        constants_digest = self.captured.constants_digest
        keys = (fingerprint, *fingerprint.opaque_parameters, *rule_keys, constants_digest)
        parts = (key.digest if isinstance(key, jaxprs.Fingerprint) else key for key in keys)
        return compute_digest(*(str(part) for part in parts if isinstance(part, str | bool)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A jaxpr cannot be pickled, so loading traces the user's function again."""
        return _load_closure, (self.captured.source, self._compute_digest())

    def __deepcopy__(self, _: Any) -> Self:
        return self


def _load_closure(source: tuple[Any, ...], digest: str) -> Closure:
    closure = Closure.from_function(*source)
    if closure._compute_digest() != digest:
        kind = {"log_prob": "density", "sample": "sampler"}.get(source[1], "link")
        raise pickle.UnpicklingError(
            f"`{closure.program.name}` is not the {kind} that was pickled: its code, a variable "
            "that it reads, or JAX has changed since."
        )
    return closure

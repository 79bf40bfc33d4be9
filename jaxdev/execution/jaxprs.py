"""Traverse, interpret, rewrite and fingerprint jaxprs, and lift their constants.

No other module depends on JAX's representation of a jaxpr. They treat a `Jaxpr` as an opaque
handle, and see each of its equations as an `Operation`.
"""

import functools
import hashlib
import operator
import os
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend import core, source_info_util

from jaxdev.arrays import Array
from jaxdev.configuration import get_option

# Their rules are new objects in every trace, so a fingerprint covers only their bodies.
_CUSTOM_RULE_PREFIXES = ("custom_jvp", "custom_vjp", "custom_vmap")
_CALLS = {
    *("jit", "closed_call", "checkpoint", "remat2"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
}

#: A jaxpr, with or without constants.
Jaxpr = Any
Value = TypeVar("Value")

JAXDEV_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TABLE_DTYPES = (np.bool_, np.int32, np.int64)
JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep
# JAX 0.10 keeps the constants in a wrapper class. Later releases keep them in the jaxpr.
_JAXPR_TYPES = (core.Jaxpr, getattr(core, "ClosedJaxpr", core.Jaxpr))
_DEBUG_INFO = core.DebugInfo("jaxdev", "<unknown>", None, None)
_collections = weakref.WeakKeyDictionary[Jaxpr, dict[Any, tuple[Any, ...]]]()
_fingerprints = weakref.WeakKeyDictionary[Jaxpr, "Fingerprint"]()


def _unwrap(jaxpr: Jaxpr) -> Any:
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def get_constants(jaxpr: Jaxpr) -> Sequence[Array]:
    """The arrays that the traced function closed over."""
    return getattr(jaxpr, "consts", ())


def get_filename(function: Any) -> str:
    """The file that defines a jaxpr or a derivative rule; empty if it is unknown."""
    function = _unwrap(function) if isinstance(function, _JAXPR_TYPES) else function
    return getattr(getattr(function, "debug_info", None), "func_filename", None) or ""


def evaluate_jaxpr(jaxpr: Jaxpr, *arguments: Array) -> list[Array]:
    """The outputs of `jaxpr`."""
    return jax.core.eval_jaxpr(_unwrap(jaxpr), get_constants(jaxpr), *arguments)


def strip_types(types: Sequence[Any]) -> list[Any]:
    """The shape and dtype of each type, without its weak type and sharding."""
    return [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types]


class Operation:
    """One equation. For a first-order primitive, `params` are the options of its `lax` function."""

    def __init__(self, equation: Any) -> None:
        self._equation = equation
        self.primitive, self.params = equation.primitive, equation.params
        self.name: str = equation.primitive.name

    @property
    def input_types(self) -> list[Any]:
        return [atom.aval for atom in self._equation.invars]

    @property
    def output_types(self) -> list[Any]:
        return [variable.aval for variable in self._equation.outvars]

    @property
    def has_identical_inputs(self) -> bool:
        return len(set(map(id, self._equation.invars))) == 1

    @property
    def bodies(self) -> list[Jaxpr]:
        """The jaxprs inside a call, loop or branch."""
        groups = (p if isinstance(p, tuple) else (p,) for p in self.params.values())
        return [part for group in groups for part in group if isinstance(part, _JAXPR_TYPES)]

    @property
    def is_call(self) -> bool:
        """Whether this evaluates its one body on its inputs."""
        return self.name in _CALLS

    @property
    def has_effects(self) -> bool:
        return bool(self._equation.effects)

    @property
    def function_name(self) -> str:
        """The name of the function that a call traced."""
        return self.params.get("name") or _unwrap(self.bodies[0]).debug_info.func_name

    @property
    def is_called_by_jaxdev(self) -> bool:
        """Whether the innermost frame outside JAX was jaxdev's when this was traced."""
        return source_info_util.summarize(self._equation.source_info).startswith(JAXDEV_DIRECTORY)

    @property
    def is_platform_switch(self) -> bool:
        """Whether this is the branch of a `lax.platform_dependent`."""
        return bool(self.params.get("branches_platforms"))

    @property
    def is_partitionable(self) -> bool:
        """The `jax_threefry_partitionable` of the trace, which determines the random bits."""
        with self._equation.ctx.manager:
            return get_option("threefry_partitionable") is not False

    @property
    def is_callback(self) -> bool:
        return self.name.endswith(("callback", "debug_print"))

    @property
    def callback(self) -> Callable[..., Any]:
        """The Python function of a callback."""
        return getattr(self.params["callback"], "callback_func", self.params["callback"])

    @property
    def rule_filename(self) -> str:
        """The file that defines the rule of a `custom_jvp`; else empty."""
        return get_filename(self.params.get("jvp_jaxpr_fun"))

    @property
    def constant_count(self) -> int:
        """The number of leading inputs that a function with a custom rule closed over."""
        return self.params["num_consts"]

    def unpack_scan(self, inputs: list[Value]) -> tuple[list[Value], list[Value], list[Value]]:
        """The constants, the carry and the stacked arrays among the `inputs` of a `scan`."""

        def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

        body = _unwrap(self.bodies[0])
        stop = count_unstacked(self._equation.invars, body.invars)
        start = stop - count_unstacked(self._equation.outvars, body.outvars)
        return inputs[:start], inputs[start:stop], inputs[stop:]

    def unpack_while(
        self, inputs: list[Value]
    ) -> tuple[Jaxpr, list[Value], Jaxpr, list[Value], list[Value]]:
        """The condition of a `while` and its constants, the body and its constants, the carry."""
        start = self.params["cond_nconsts"]
        stop = start + self.params["body_nconsts"]
        condition, body = self.params["cond_jaxpr"], self.params["body_jaxpr"]
        return condition, inputs[:start], body, inputs[start:stop], inputs[stop:]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs, given a value for each input."""
        variables = list(map(core.Var, self.input_types))
        equation, outputs = self._equation.replace(invars=variables), self._equation.outvars
        jaxpr = core.Jaxpr([], variables, outputs, [equation], equation.effects, _DEBUG_INFO)
        return jax.core.eval_jaxpr(jaxpr, [], *inputs)

    def collect(self, select: Callable[["Operation"], Iterable[Value]]) -> list[Value]:
        """`collect` for this operation and its bodies."""
        return [*select(self), *(item for body in self.bodies for item in collect(body, select))]

    def replace_with(self, function: Callable[..., Any]) -> "Operation":
        """A call of `function`, which must trace to one equation, on the same variables."""
        (call,) = _unwrap(jax.make_jaxpr(function)(*strip_types(self.input_types))).eqns
        return Operation(call.replace(invars=self._equation.invars, outvars=self._equation.outvars))

    def rewrite_bodies(self, *rewrites: Callable[[Any], Any]) -> "Operation":
        """This operation with `rewrite_jaxpr(body, *rewrites)` for each body."""

        def rewrite(value: Any) -> Any:
            if not isinstance(value, tuple):
                return rewrite_jaxpr(value, *rewrites) if isinstance(value, _JAXPR_TYPES) else value
            parts = list(map(rewrite, value))
            return value if _is_unchanged(parts, value) else getattr(value, "_make", tuple)(parts)

        params = {name: rewrite(value) for name, value in self.params.items()}
        if _is_unchanged(params.values(), self.params.values()):
            return self
        return Operation(self._equation.replace(params=params))


def list_operations(jaxpr: Jaxpr) -> list[Operation]:
    """The outermost operations of `jaxpr`."""
    return list(map(Operation, _unwrap(jaxpr).eqns))


def collect(jaxpr: Jaxpr, select: Callable[[Operation], Iterable[Value]]) -> tuple[Value, ...]:
    """The concatenation of `select(operation)` at every depth, with the outermost first.

    JAX reuses the jaxprs of jitted functions, so results are cached: `select` must be module-level.
    """
    cache = _collections.setdefault(_unwrap(jaxpr), {})
    if select not in cache:
        operations = list_operations(jaxpr)
        groups = [*map(select, operations)]
        groups += [collect(body, select) for operation in operations for body in operation.bodies]
        cache[select] = tuple(item for group in groups for item in group)
    return cache[select]


def interpret(
    jaxpr: Jaxpr,
    arguments: Sequence[Value],
    evaluate: Callable[[Operation, list[Value]], Sequence[Value]],
    wrap_constant: Callable[[Array], Value] = lambda constant: constant,
) -> list[Value]:
    """Run `jaxpr` on values of any type, with `evaluate(operation, inputs)` for each equation."""
    constants, jaxpr = map(wrap_constant, get_constants(jaxpr)), _unwrap(jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Value:
        return wrap_constant(atom.val) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        outputs = evaluate(Operation(equation), list(map(read, equation.invars)))
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _is_unchanged(new: Iterable[Any], old: Iterable[Any]) -> bool:
    return all(map(operator.is_, new, old))


def rewrite_jaxpr(
    jaxpr: Jaxpr,
    rewrite: Callable[[Operation], Operation],
    convert_constant: Callable[[Array], Array] = lambda constant: constant,
) -> Jaxpr:
    """`jaxpr` with its outermost operations rewritten, and its constants and literals converted.

    If nothing changes the result is the same object, so that JAX's caches still apply.
    """

    def convert_literal(atom: Any) -> Any:
        if isinstance(atom, core.Literal) and (value := convert_constant(atom.val)) is not atom.val:
            return core.Literal(value, atom.aval)
        return atom

    def rewrite_equation(equation: Any) -> Any:
        inputs = list(map(convert_literal, equation.invars))
        if not _is_unchanged(inputs, equation.invars):
            equation = equation.replace(invars=inputs)
        return rewrite(Operation(equation))._equation

    inner, changes = _unwrap(jaxpr), dict[str, Any]()
    equations = list(map(rewrite_equation, inner.eqns))
    if not _is_unchanged(equations, inner.eqns):
        changes = {"eqns": equations}
        changes = changes if inner is jaxpr else {"jaxpr": inner.replace(**changes)}
    constants = list(map(convert_constant, get_constants(jaxpr)))
    if not _is_unchanged(constants, get_constants(jaxpr)):
        changes["consts"] = constants
    return jaxpr.replace(**changes) if changes else jaxpr


class Fingerprint(NamedTuple):
    """Identifies what a jaxpr and its bodies compute."""

    #: A hash of the operations, shapes and literals, which is the same in every process.
    digest: str
    #: Parameters without a stable `repr`, such as callbacks, and options of random operations.
    opaque_parameters: tuple[Hashable, ...]
    max_array_size: int


def _list_parameters(operation: Operation) -> Iterator[tuple[str, Any]]:
    for name, value in sorted(operation.params.items()):
        parts = value if isinstance(value, tuple | list) else [value]
        if any(isinstance(part, _JAXPR_TYPES) for part in parts):
            yield from ((name, part) for part in parts)
        elif not operation.name.startswith(_CUSTOM_RULE_PREFIXES):
            yield name, value


@functools.lru_cache(maxsize=1024)
def _format_type(array_type: Any) -> str:
    return str(array_type)


def compute_fingerprint(jaxpr: Jaxpr) -> Fingerprint:
    """The cached `Fingerprint` of `jaxpr`, which excludes its own constants."""
    if (jaxpr := _unwrap(jaxpr)) in _fingerprints:
        return _fingerprints[jaxpr]
    variables = [*jaxpr.constvars, *jaxpr.invars, *(v for e in jaxpr.eqns for v in e.outvars)]
    labels = {variable: str(index) for index, variable in enumerate(variables)}
    parts: list[str | Array] = [_format_type(variable.aval) for variable in variables]
    opaque_parameters: list[Hashable] = []
    sizes = [1, *(getattr(variable.aval, "size", 1) for variable in variables)]

    def label_atoms(atoms: Sequence[Any]) -> list[str | Array]:
        return [a.val if isinstance(a, core.Literal) else labels.get(a, "") for a in atoms]

    for operation in list_operations(jaxpr):
        parts += [operation.name, *label_atoms(operation._equation.invars)]
        if operation.name.startswith("random_"):
            opaque_parameters.append(operation.is_partitionable)
        for name, value in _list_parameters(operation):
            if isinstance(value, _JAXPR_TYPES):
                inner = compute_fingerprint(value)
                parts += [name, inner.digest, *get_constants(value)]
                opaque_parameters += inner.opaque_parameters
                sizes.append(inner.max_array_size)
            elif callable(value) or " at 0x" in (text := repr(value)):
                opaque_parameters.append(value)
            else:
                parts += [name, text]
    digest = compute_digest(*parts, *label_atoms(jaxpr.outvars))
    _fingerprints[jaxpr] = Fingerprint(digest, tuple(dict.fromkeys(opaque_parameters)), max(sizes))
    return _fingerprints[jaxpr]


def lift_constants(jaxpr: Jaxpr, *, lift_literals: bool = False) -> tuple[Jaxpr, list[Array]]:
    """A jaxpr that takes the constants of `jaxpr` before its arguments, and those constants.

    With `lift_literals`, the literals of the outermost operations become constants too.
    """
    constants, jaxpr = list(get_constants(jaxpr)), _unwrap(jaxpr)
    variables, equations, outputs = list(jaxpr.constvars), jaxpr.eqns, jaxpr.outvars

    def lift_literal(atom: Any) -> Any:
        if not isinstance(atom, core.Literal):
            return atom
        aval: Any = atom.aval
        variables.append(core.Var(aval))
        constants.append(atom.val if is_key(aval) else np.asarray(atom.val, aval.dtype))
        return variables[-1]

    if lift_literals:
        equations = [e.replace(invars=list(map(lift_literal, e.invars))) for e in equations]
        outputs = list(map(lift_literal, outputs))
    inputs = [*variables, *jaxpr.invars]
    return core.Jaxpr([], inputs, outputs, equations, jaxpr.effects, _DEBUG_INFO), constants


def _is_only_multiplied(jaxpr: Any, variable: Any) -> bool:
    return all(
        equation.primitive.name == "transpose" and _is_only_multiplied(jaxpr, equation.outvars[0])
        for equation in jaxpr.eqns
        if equation.primitive.name != "dot_general" and any(a is variable for a in equation.invars)
    )


def _list_data_constants(operation: Operation) -> Iterator[Array]:
    """The constants of the bodies, except jaxdev's own symmetric masks and tables of indices."""
    for body in operation.bodies:
        is_library = (get_filename(body) or JAXDEV_DIRECTORY).startswith(JAXDEV_DIRECTORY)
        for constant in get_constants(body):
            is_table = is_library and constant.ndim == 2 and constant.dtype in _TABLE_DTYPES
            if constant.size and not (
                is_table and np.array_equal(constant, np.transpose(constant))
            ):
                yield constant


@jax.tree_util.register_static
@dataclass(frozen=True)
class TracedFunction:
    """A jaxpr with lifted constants. Traces that differ only in those share compiled code."""

    fingerprint: Fingerprint
    jaxpr: Jaxpr = field(compare=False, repr=False)

    @property
    def embeds_data(self) -> bool:
        """Whether a nested jaxpr has a constant that may be a user's data."""
        return bool(collect(self.jaxpr, _list_data_constants))

    @staticmethod
    def trace(
        function: Callable[..., Any], *args: Any, lift_literals: bool = True
    ) -> tuple["TracedFunction", list[Array]]:
        """The trace of `function(*args)` and its constants; see `lift_constants`."""
        jaxpr = jax.make_jaxpr(function)(*args)
        jaxpr, constants = lift_constants(jaxpr, lift_literals=lift_literals)
        return TracedFunction(compute_fingerprint(jaxpr), jaxpr), constants

    @property
    def input_types(self) -> list[Any]:
        """The types of the constants, and then of the arguments."""
        return [variable.aval for variable in self.jaxpr.invars]

    @property
    def output_types(self) -> list[Any]:
        return [atom.aval for atom in self.jaxpr.outvars]

    def is_only_multiplied(self, input_index: int) -> bool:
        """Whether an input, or its transpose, enters nothing but matrix products."""
        return _is_only_multiplied(self.jaxpr, self.jaxpr.invars[input_index])


def is_key(array: Array) -> bool:
    """Whether `array`, or an array of this type, holds PRNG keys."""
    dtype = getattr(array, "dtype", np.dtype(float))
    return not isinstance(dtype, np.dtype) and jax.numpy.issubdtype(dtype, jax.dtypes.prng_key)


def convert_to_numpy(value: Array) -> Array:
    """`value` as a NumPy array; for a PRNG key, its data."""
    return np.asarray(jax.random.key_data(value) if is_key(value) else value)


def compute_digest(*parts: str | Array) -> str:
    """A 16-digit hash of strings and arrays. Checkpoints store it, so it must not change."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else convert_to_numpy(part).tobytes()
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()[:16]

"""Array and pytree operations that serve NumPy arrays eagerly, and JAX tracers in a trace."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.errors import DataError

# A NumPy array, a JAX array or a number; no narrower type covers the operators of all three.
Array = Any
PyTree = Any
Instance = TypeVar("Instance")
Value = TypeVar("Value")
#: The platforms whose arrays NumPy reads in place.
HOST_PLATFORMS = ("cpu",)


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf belongs to a caller's `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def require_concrete(operation: str, *results: PyTree) -> None:
    """Raise a `ValueError` if `operation`, such as building a table, is called in a trace."""
    if is_traced(results):
        raise ValueError(f"{operation} needs numbers: return the result from jit or vmap first.")


def get_namespace(*trees: PyTree) -> ModuleType:
    """`jax.numpy` for tracers, else NumPy, since each eager JAX operation would compile."""
    return jnp if is_traced(*trees) else np


def select_tree(condition: Array, on_true: PyTree, on_false: PyTree) -> PyTree:
    """`jnp.where` for each leaf of two trees of the same structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false)


def select_tree_by_mask(mask: Array, on_true: PyTree, on_false: PyTree) -> PyTree:
    """`select_tree`, by a `mask` over the leading axes of every leaf."""
    xp = get_namespace(mask, on_true, on_false)

    def select_leaf(a: Array, b: Array) -> Array:
        return xp.where(mask.reshape(mask.shape + (1,) * (a.ndim - mask.ndim)), a, b)

    return jax.tree.map(select_leaf, on_true, on_false)


def run_while_loop(
    condition: Callable[[Value], Array], body: Callable[[Value], Value], state: Value
) -> Value:
    """`lax.while_loop`, run by the host unless `state` is traced."""
    if is_traced(state):
        return jax.lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def _convert_to_words(array: Array) -> Array:
    """A 64-bit array as uint32, along a new last axis of length 2. Other arrays are unchanged."""
    if array.dtype.itemsize != 8:
        return array
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array[..., None]).view(np.uint32)
    return jax.lax.bitcast_convert_type(array, np.uint32)


def _convert_from_words(words: Array, dtype: Any) -> Array:
    if words.dtype == dtype:
        return words
    if isinstance(words, np.ndarray):
        return np.ascontiguousarray(words).view(dtype)[..., 0]
    return jax.lax.bitcast_convert_type(words, dtype)


@dataclass(frozen=True)
class _HostCallback:
    function: Callable[..., PyTree]
    structure: Any
    input_dtypes: tuple[Any, ...]
    output_dtypes: tuple[Any, ...]

    def __call__(self, *words: Array) -> list[Array]:
        inputs = map(_convert_from_words, map(np.asarray, words), self.input_dtypes)
        with jax.enable_x64(True):
            outputs = jax.tree.leaves(self.function(*jax.tree.unflatten(self.structure, inputs)))
        return list(map(_convert_to_words, map(np.asarray, outputs, self.output_dtypes)))


def call_on_host(function: Callable[..., PyTree], result_types: PyTree, *args: PyTree) -> PyTree:
    """`jax.pure_callback` of a `function` that takes batch axes, with a derivative of 0.

    XLA's threads see only the global 64-bit mode, and would round float64 arrays if it is off. So
    64-bit arrays are passed as pairs of uint32.
    """
    inputs, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, args))
    types, result_structure = jax.tree.flatten(result_types)
    dtypes = tuple(leaf.dtype for leaf in types)
    words = jax.pure_callback(
        _HostCallback(function, structure, tuple(leaf.dtype for leaf in inputs), dtypes),
        [jax.eval_shape(_convert_to_words, leaf) for leaf in types],
        *map(_convert_to_words, inputs),
        vmap_method="broadcast_all",
    )
    return jax.tree.unflatten(result_structure, map(_convert_from_words, words, dtypes))


def cache_method(compute: Callable[[Instance], Value]) -> Callable[[Instance], Value]:
    """Cache a frozen object's method. A traced value is not cached, since it would leak."""
    name = f"_cached_{compute.__name__}"

    @functools.wraps(compute)
    def get_value(instance: Instance) -> Value:
        if name in vars(instance):
            return vars(instance)[name]
        if not is_traced(value := compute(instance)):
            vars(instance)[name] = value
        return value

    return get_value


def is_accelerator(platform: str) -> bool:
    """Whether the devices of `platform` have their own memory."""
    return platform not in HOST_PLATFORMS


def is_on_accelerator(array: Array) -> bool:
    """Whether `array` is concrete and stored on a device other than the CPU."""
    is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return is_concrete and any(is_accelerator(device.platform) for device in array.devices())


def fetch(value: Array | dict[str, Array]) -> Any:
    """`value`, as NumPy if it is on an accelerator. JAX keeps that copy for later calls."""
    if isinstance(value, dict):
        return {name: fetch(array) for name, array in value.items()}
    return np.asarray(value) if is_on_accelerator(value) else value


def fetch_fields_on_access(cls: type[Instance]) -> type[Instance]:
    """Make each attribute of a named tuple `fetch` its field, and pickle the fetched fields.

    Indexing, unpacking, `_replace` and pytree operations still see the arrays on the device.
    """
    for index, name in enumerate(vars(cls)["_fields"]):
        setattr(cls, name, property(lambda self, index=index: fetch(self[index])))  # type: ignore[misc]
    setattr(cls, "__getnewargs__", lambda self: tuple(map(fetch, self)))  # noqa: B010
    return cls


def as_result(array: Array) -> Array:
    """A tracer as it is; anything else as read-only NumPy, and a scalar if it has no axes."""
    if is_traced(array):
        return array
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view[()]


def divide_safely(numerator: Array, denominator: Array, default: float = np.nan) -> Array:
    """The ratio where `denominator` is positive; elsewhere `default`, with a finite gradient."""
    xp, is_positive = get_namespace(numerator, denominator), denominator > 0
    return xp.where(is_positive, numerator / xp.where(is_positive, denominator, 1), default)


def get_pandas_index(value: Any) -> Any:
    """The index of a pandas table or column, or None."""
    return value.index if hasattr(type(value), "iloc") else None


def require_same_order(index: Any, value: Any, name: str) -> None:
    """Rows are paired by position, so reject a Series whose index is a permutation of `index`."""
    other = get_pandas_index(value)
    if index is None or other is None or value.ndim != 1 or index.equals(other):
        return
    if len(other) == len(index) and other.isin(index).all() and index.isin(other).all():
        raise DataError(
            f"`{name}` has the index of the other columns, but in another order. Reindex it to "
            "pair the rows by label, or pass its .to_numpy() to pair them by position."
        )


def expand_batch_dims(array: Array, core_ndim: int, batch_ndim: int) -> Array:
    """`array` with leading axes of length 1 added, so that it has `batch_ndim` batch axes."""
    array = array if hasattr(array, "ndim") else np.asarray(array, dtype=float)
    added_ndim = batch_ndim + core_ndim - array.ndim
    return array.reshape((1,) * added_ndim + array.shape) if added_ndim else array


def index_members(tree: PyTree, shape: tuple[int, ...], key: Any) -> PyTree:
    """Index the batch axes of every leaf. A leaf that all members share is not copied."""
    key = key if isinstance(key, tuple) else (key,)
    xp = get_namespace(key)
    batch_ndim = xp.broadcast_to(False, shape)[key].ndim

    def index_leaf(leaf: Array) -> Array:
        core = leaf.shape[len(shape) :]
        if leaf.shape[: len(shape)] == (1,) * len(shape) != shape:
            return leaf.reshape((1,) * batch_ndim + core)
        full = get_namespace(leaf, key).broadcast_to(leaf, shape + core)
        return full[(*key, *(slice(None) for _ in core))]

    return jax.tree.map(index_leaf, tree)


def append_batch_axis(tree: PyTree, batch_ndim: int) -> PyTree:
    """Leaves with one more batch axis, of length 1, after their `batch_ndim` ones."""
    return jax.tree.map(
        lambda leaf: leaf.reshape(*leaf.shape[:batch_ndim], 1, *leaf.shape[batch_ndim:]), tree
    )


def prepend_batch_axes(tree: PyTree, batch_ndim: int) -> PyTree:
    """`tree` with `batch_ndim` leading batch axes of length 1."""
    if not batch_ndim:
        return tree
    return jax.tree.map(lambda leaf: leaf.reshape((1,) * batch_ndim + leaf.shape), tree)

"""Run jaxdev's code under standard JAX settings, and the user's functions under the caller's.

JAX's scoped settings are thread-local, and a derivative or batching rule is traced after the call
that registered it has returned. So public entry points, rules and worker threads each apply them.
"""

import contextlib
import contextvars
import functools
import inspect
import itertools
import operator
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax

from jaxdev.errors import require_x64

Function = TypeVar("Function", bound=Callable[..., Any])
#: Pairs of a JAX option's name, without "jax_", and its value.
Settings = tuple[tuple[str, Any], ...]

_STANDARD_SETTINGS: Settings = (
    ("numpy_rank_promotion", "allow"),
    ("numpy_dtype_promotion", "standard"),
    ("default_matmul_precision", None),
    ("disable_jit", False),
)
_STANDARD_VALUES = tuple(value for _, value in _STANDARD_SETTINGS)
_get_values = operator.attrgetter(*(f"jax_{name}" for name, _ in _STANDARD_SETTINGS))
#: The other options that change what a program computes.
_INHERITED_OPTIONS = ("enable_x64", "default_prng_impl", "threefry_partitionable")
_caller_settings = contextvars.ContextVar[Settings]("overridden_settings", default=())
#: Part of the key of JAX's trace caches: under a new value, each `jit` and loop is traced again.
trace_scope = jax.make_user_context(None)
_scope_ids = itertools.count()


def disable_gpu_preallocation() -> None:
    """Let processes share a GPU, unless the user has configured JAX's allocator.

    By default the first process would reserve 75% of the memory, when its backend starts.
    """
    if not any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_MEM_")) for name in os.environ):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def get_option(name: str) -> Any:
    """This thread's value of a JAX option; None if this release lacks the option."""
    return getattr(jax.config, f"jax_{name}", None)


def get_settings() -> Settings:
    """The settings under which jaxdev's code runs for this thread. They key compiled code."""
    inherited = ((name, get_option(name)) for name in _INHERITED_OPTIONS)
    return (*_STANDARD_SETTINGS, *inherited)


@contextlib.contextmanager
def apply_settings(settings: Settings) -> Iterator[None]:
    """Apply `settings` to this thread."""
    with contextlib.ExitStack() as stack:
        for name, value in settings:
            if get_option(name) != value:
                stack.enter_context(getattr(jax, name)(value))
        yield


def bind_settings(function: Function) -> Function:
    """`function`, for another thread to call under this thread's `get_settings()`."""
    settings = get_settings()

    def call(*args: Any) -> Any:
        with apply_settings(settings):
            return function(*args)

    return cast(Function, call)


def with_standard_settings(function: Function) -> Function:
    """`function`, with implicit promotion allowed, default matmul precision and `jit` enabled."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        values = _get_values(jax.config)
        if values == _STANDARD_VALUES and trace_scope.value is None:
            return function(*args, **kwargs)
        pairs = zip(_STANDARD_SETTINGS, values, strict=True)
        overridden = tuple((name, value) for (name, default), value in pairs if value != default)
        token = _caller_settings.set(overridden or _caller_settings.get())
        try:
            # jaxdev's own traces read none of the user's variables, so they stay cached.
            with apply_settings(_STANDARD_SETTINGS), trace_scope(None):
                return function(*args, **kwargs)
        finally:
            _caller_settings.reset(token)

    return cast(Function, call)


def restore_caller_settings() -> contextlib.AbstractContextManager[None]:
    """The context for a user's function. `jit` stays enabled, since loops need it in a trace."""
    return apply_settings(
        tuple(pair for pair in _caller_settings.get() if pair[0] != "disable_jit")
    )


def bypass_trace_caches() -> contextlib.AbstractContextManager[None]:
    """A context in which jitted functions and loop bodies are traced anew, with current values."""
    return trace_scope(next(_scope_ids))


class custom_jvp(jax.custom_jvp[Any]):
    """`jax.custom_jvp`, whose rule is traced under the standard settings."""

    def defjvp(self, jvp: Any, symbolic_zeros: bool = False) -> Any:
        return super().defjvp(with_standard_settings(jvp), symbolic_zeros)


def _as_entry_point(function: Function) -> Function:
    if hasattr(function, "is_entry_point"):
        return function
    wrapped = with_standard_settings(function)
    # The `self` of a constructor is not a valid pytree yet.
    first_argument = int(function.__name__ == "__init__")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # NumPy results stay float64 in any mode, but tracers have been rounded to float32.
        if not jax.enable_x64.value:
            leaves = jax.tree.leaves((args[first_argument:], kwargs))
            if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                require_x64()
        return wrapped(*args, **kwargs)

    # `inspect.getfullargspec` does not follow `__wrapped__`.
    vars(call).update(is_entry_point=True, __signature__=inspect.signature(function))
    return cast(Function, call)


def wrap_public_methods(cls: type) -> None:
    """Make entry points of the public methods and properties that `cls` has from jaxdev."""
    for base in cls.__mro__:
        if not base.__module__.startswith("jaxdev."):
            continue
        for name, member in list(vars(base).items()):
            if name.startswith(("_", "tree_")) and name not in ("__init__", "__getitem__"):
                continue
            if isinstance(member, property) and member.fget is not None:
                setattr(base, name, member.getter(_as_entry_point(member.fget)))
            elif isinstance(member, classmethod):
                setattr(base, name, classmethod(_as_entry_point(member.__func__)))
            elif inspect.isfunction(member):
                setattr(base, name, _as_entry_point(member))


def wrap_public_functions(namespace: dict[str, Any]) -> None:
    """Make entry points of the functions in a package's `__all__`."""
    for name in namespace["__all__"]:
        if inspect.isfunction(function := namespace[name]):
            namespace[name] = _as_entry_point(function)
            # Pickle finds a function by its name in the module that defines it.
            setattr(sys.modules[function.__module__], function.__name__, namespace[name])

"""Compile each function once per shape and device, and share the executable between threads.

Every program that jaxdev compiles itself passes through `call_compiled`.
"""

import contextlib
import enum
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdev.arrays import PyTree
from jaxdev.configuration import Settings, get_option, get_settings, with_standard_settings
from jaxdev.errors import require_x64
from jaxdev.execution.disk_cache import load_or_compile
from jaxdev.numerics.compatibility import LEGACY_EMITTER_OPTION, prefer_short_program

ANNOUNCEMENT_DELAY_SECONDS = 2.0
_MAX_CACHED_EXECUTABLES = 256
_CPU_OPTIONS: dict[str, Any] = {
    # XLA stops at 256-bit vectors by default, even where the processor has wider ones.
    "xla_cpu_prefer_vector_width": 512,
    # Every core has its own task, so splitting a kernel across cores only adds synchronisation. A
    # tree reduction must store its terms, whereas a sequential one accumulates them.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
    # YNNPACK's reductions wait for a thread pool, and take twice the time on narrow designs.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
_lock_table_lock = threading.Lock()


class OptimizationLevel(enum.IntEnum):
    """How much to optimise a program. Each lower level cuts compile time by about a third."""

    MINIMAL = 0
    BASIC = 1
    #: As `FULL`, for a kernel that may take many sums in one reduction. See `enable_fused_sums`.
    FUSING = 2
    FULL = 3


class ForkError(RuntimeError, ValueError):
    """This process inherited JAX's backend without its threads, and would deadlock."""


def _has_backend_started() -> bool:
    """JAX rejects a new device count once its backend exists; the probe does not start it."""
    device_count = get_option("num_cpu_devices")
    try:
        jax.config.update("jax_num_cpu_devices", 1 if device_count == -1 else -1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", device_count)
    return False


def _was_forked_before_import() -> bool:
    """A backend always has threads, unless a fork has dropped them."""
    with contextlib.suppress(OSError):
        return len(os.listdir("/proc/self/task")) == 1 and _has_backend_started()
    return False


_fork_state = {"had_started": False, "is_inherited": _was_forked_before_import()}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _fork_state.update(had_started=_has_backend_started()),
        after_in_child=lambda: _fork_state.update(is_inherited=_fork_state["had_started"]),
    )


def require_unforked_backend() -> None:
    """Raise a `ForkError` if JAX's backend was started by the parent of this process."""
    if _fork_state["is_inherited"]:
        raise ForkError(
            "This process was forked after JAX had started, so JAX would deadlock in it. Start "
            'workers with the "spawn" method, as in multiprocessing.get_context("spawn").Pool() or '
            'ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")). A batch already '
            "uses every core."
        )


def get_default_device() -> Any:
    """JAX's default device for this thread."""
    require_unforked_backend()
    device = get_option("default_device")
    return jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device


@functools.cache
def _is_option_supported(device: Any, name: str, value: Any) -> bool:
    with jax.default_device(device), contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.jit(lambda: None).lower().compile({name: value})
        return True
    return False


def has_legacy_emitter(device: Any) -> bool:
    """Whether `device` has the CPU code generator that vectorises a reduction of many sums."""
    return device.platform == "cpu" and _is_option_supported(device, *LEGACY_EMITTER_OPTION)


def _get_compiler_options(device: Any, level: OptimizationLevel) -> dict[str, Any] | None:
    if device.platform != "cpu":
        return None
    # The legacy emitter compiles in half the time, and its code is about as fast.
    options = [*_CPU_OPTIONS.items(), LEGACY_EMITTER_OPTION]
    is_unoptimized = jax.config.values.get("jax_disable_most_optimizations")
    if level < OptimizationLevel.FUSING and not is_unoptimized:
        options.append(("xla_backend_optimization_level", int(level)))
    return {name: value for name, value in options if _is_option_supported(device, name, value)}


class _CacheKey(NamedTuple):
    """Everything that determines an executable."""

    function: Callable[..., PyTree]
    structure: Any
    #: The shape, dtype and sharding of each leaf. The sharding is None on a single device.
    input_types: tuple[tuple[Any, Any, Any], ...]
    output_sharding: Any
    device: Any
    optimization_level: OptimizationLevel
    settings: Settings
    donated_count: int


@functools.lru_cache(maxsize=_MAX_CACHED_EXECUTABLES)
def _get_lock(_: _CacheKey) -> Any:
    """A thread waits only for a compilation of the executable that it needs."""
    return threading.RLock()


@contextlib.contextmanager
def _announce_slow_compilation() -> Iterator[None]:
    """On a terminal or in a notebook, show a status line once the block has taken a while."""
    if not ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())):
        yield
        return
    from tqdm import tqdm  # noqa: PLC0415 - a script without a terminal does not need it

    line = tqdm(bar_format="jaxdev is compiling...", leave=False, delay=ANNOUNCEMENT_DELAY_SECONDS)
    timer = threading.Timer(ANNOUNCEMENT_DELAY_SECONDS, line.update)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        line.close()


@functools.lru_cache(maxsize=_MAX_CACHED_EXECUTABLES)
def _compile(key: _CacheKey) -> Any:
    def call_flat(*leaves: Any) -> PyTree:
        return key.function(*jax.tree.unflatten(key.structure, leaves))

    call_flat.__name__ = key.function.__name__
    types = [jax.ShapeDtypeStruct(*each[:2], sharding=each[2]) for each in key.input_types]
    options: dict[str, Any] = (
        {} if key.output_sharding is None else {"out_shardings": key.output_sharding}
    )
    options["donate_argnums"] = tuple(range(len(types) - key.donated_count, len(types)))

    def lower() -> Any:
        with prefer_short_program(key.optimization_level < OptimizationLevel.FUSING):
            return jax.jit(call_flat, **options).lower(*types)

    def compile_lowered(lowered: Any) -> Any:
        return lowered.compile(_get_compiler_options(key.device, key.optimization_level))

    with jax.default_device(key.device), _announce_slow_compilation():
        return load_or_compile(key._replace(device=None), key.device, lower, compile_lowered)


@with_standard_settings
def call_compiled(
    function: Callable[..., PyTree],
    *args: PyTree,
    device: Any = None,
    level: OptimizationLevel = OptimizationLevel.FULL,
    output_sharding: Any = None,
    donated_count: int = 0,
) -> PyTree:
    """`function(*args)` on concrete arrays, even while the caller is being traced.

    With an `output_sharding`, every argument must be on the same mesh, which includes `device`.
    The results may overwrite the last `donated_count` arrays in `args`.
    """
    require_unforked_backend()
    require_x64()
    leaves, structure = jax.tree.flatten(args)
    leaves = [leaf if isinstance(leaf, jax.Array) else np.asarray(leaf) for leaf in leaves]
    types = tuple((leaf.shape, leaf.dtype, output_sharding and leaf.sharding) for leaf in leaves)
    device = device or get_default_device()
    key = _CacheKey(
        function, structure, types, output_sharding, device, level, get_settings(), donated_count
    )
    with _lock_table_lock:
        lock = _get_lock(key)
    with lock:
        executable = _compile(key)
    return executable(*leaves)

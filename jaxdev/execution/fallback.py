"""Run a fast path on every member, and a fallback path on those that need it."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, PyTree, is_traced


@dataclass
class _SinglePath:
    """The state of a trace that takes only one of the two paths."""

    #: The results of the fast path, if this is the trace of the fallback path.
    fast_results: PyTree
    #: Whether the fast path leaves some member to the fallback path.
    needs_fallback: Array = False


_single_path = contextvars.ContextVar[_SinglePath | None]("single_path", default=None)


def run_with_fallback(
    results: PyTree,
    needs_fallback: Callable[[PyTree], Array],
    run_fallback: Callable[[Array, PyTree], PyTree],
    *,
    where: Array | None = None,
) -> PyTree:
    """Complete the `results` of a fast path, among the members in `where`.

    `run_fallback(mask, results)` returns all results, with those in `mask` computed again. On
    concrete results it is called, and so compiled, only if some member needs it.
    """
    path = _single_path.get()
    if path is not None and path.fast_results is not None:
        results = path.fast_results
    mask = needs_fallback(results) if where is None else needs_fallback(results) & where
    if path is not None and path.fast_results is None:
        path.needs_fallback = jnp.any(mask)
        return results
    return run_fallback(mask, results) if is_traced(mask) or np.any(mask) else results


def run_single_path(function: Callable[[], PyTree], fast_results: PyTree) -> tuple[PyTree, Array]:
    """One path of `function` within a trace, and whether its results need the fallback path.

    That is the fast path if `fast_results` is None. Otherwise it is the fallback path, and the fast
    one is dead code. `function` calls `run_with_fallback` at most once, as its last step.
    """
    token = _single_path.set(path := _SinglePath(fast_results))
    try:
        return function(), jnp.asarray(path.needs_fallback)
    finally:
        _single_path.reset(token)

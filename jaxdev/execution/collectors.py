"""Join the results of a job's dispatch batches, which threads deliver in any order."""

import math
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdev.arrays import Array, PyTree
from jaxdev.execution.compilation import call_compiled
from jaxdev.execution.members import StaticInt, get_row_count
from jaxdev.execution.transfers import download


class HostCollector:
    """Stores results in NumPy arrays with the batch's `shape`: those of `into`, if that is given.

    With a `row_count`, the results have a row axis of at most that length.
    """

    def __init__(
        self, shape: tuple[int, ...], into: PyTree, row_count: int | None, device: Any
    ) -> None:
        def flatten(leaf: Array) -> Array:
            return np.require(leaf, None, ["W", "C"]).reshape(size, *leaf.shape[len(shape) :])

        size = math.prod(shape)
        self.shape, self.row_count, self.device = shape, row_count, device
        self.results, self.lock = jax.tree.map(flatten, into), threading.Lock()

    def _allocate(self, part: Array) -> Array:
        size = math.prod(self.shape)
        if self.row_count is None:
            return np.empty((size, *part.shape[1:]), part.dtype)
        return np.full((size, self.row_count, *part.shape[2:]), np.nan)

    def store(self, index: Array, parts: PyTree) -> None:
        """Take the results of the members at the increasing flat `index`, and drop any padding."""
        parts, count = download(parts, self.device), len(index)
        with self.lock:
            if self.results is None:
                self.results = jax.tree.map(self._allocate, parts)
        key = slice(index[0], index[-1] + 1) if index[-1] - index[0] == count - 1 else index
        for result, part in zip(*map(jax.tree.leaves, (self.results, parts)), strict=True):
            if self.row_count is None:
                result[key] = part[:count]
            else:
                result[key, : part.shape[1]] = part[:count, : self.row_count]

    def join(self) -> PyTree:
        """All results."""
        return jax.tree.map(lambda leaf: leaf.reshape(self.shape + leaf.shape[1:]), self.results)


def _scatter_parts(
    parts: list[tuple[Array, PyTree]], into: PyTree, shape: tuple[int, ...], row_count: int | None
) -> PyTree:
    """`into`, or else zeros, with the results of `parts`. Indices beyond the batch are padding."""
    shape = tuple(map(int, shape))
    index, joined = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    if row_count is not None:
        joined = jax.tree.map(lambda leaf: leaf[:, : int(row_count)], joined)
    if into is None:
        into = jax.tree.map(lambda leaf: jnp.zeros(shape + leaf.shape[1:], leaf.dtype), joined)

    def scatter(result: Array, values: Array) -> Array:
        flat = result.reshape(math.prod(shape), *values.shape[1:])
        return flat.at[index].set(values, mode="drop").reshape(result.shape)

    return jax.tree.map(scatter, into, joined)


class DeviceCollector:
    """A `HostCollector` whose results stay on `device`. Any row axes must have equal lengths."""

    def __init__(
        self, shape: tuple[int, ...], into: PyTree, row_count: int | None, device: Any
    ) -> None:
        self.shape, self.into, self.row_count, self.device = shape, into, row_count, device
        self.parts: list[tuple[Array, PyTree]] = []

    def store(self, index: Array, parts: PyTree) -> None:
        padding = get_row_count(parts) - len(index)
        index = np.pad(index, (0, padding), constant_values=math.prod(self.shape))
        # Waiting bounds the number of dispatch batches on the device.
        self.parts.append((index, jax.block_until_ready(parts)))

    def join(self) -> PyTree:
        parts = sorted(self.parts, key=lambda part: len(part[0]))
        sizes = jax.tree.map(StaticInt, (self.shape, self.row_count))
        return call_compiled(_scatter_parts, parts, self.into, *sizes, device=self.device)

"""A pytree of small arrays as one vector for each dtype.

Each argument and result of a compiled call costs Python time, and on a GPU a transfer of its own.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxdev.arrays import Array, PyTree, get_namespace


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedTree:
    """The leaves of a tree, concatenated by the code of their dtype."""

    vectors: dict[str, Array]
    structure: Any = field(metadata={"static": True})
    #: Each leaf's shape and dtype code.
    types: tuple[tuple[tuple[int, ...], str], ...] = field(metadata={"static": True})

    @classmethod
    def from_tree(cls, tree: PyTree) -> "PackedTree":
        """Pack NumPy arrays, or tracers."""
        leaves, structure = jax.tree.flatten(tree)
        xp = get_namespace(leaves)
        leaves = list(map(xp.asarray, leaves))
        groups: dict[str, list[Array]] = {}
        for leaf in leaves:
            groups.setdefault(leaf.dtype.str, []).append(leaf.ravel())
        vectors = {code: xp.concatenate(group) for code, group in groups.items()}
        return cls(vectors, structure, tuple((leaf.shape, leaf.dtype.str) for leaf in leaves))

    def unpack(self) -> PyTree:
        """The original tree."""
        offsets, leaves = dict.fromkeys(self.vectors, 0), []
        for shape, code in self.types:
            start = offsets[code]
            offsets[code] += math.prod(shape)
            leaves.append(self.vectors[code][start : offsets[code]].reshape(shape))
        return jax.tree.unflatten(self.structure, leaves)

    def add(self, other: "PackedTree") -> "PackedTree":
        """The sum of two trees of the same types."""
        vectors = {
            code: np.add(vector, other.vectors[code]) for code, vector in self.vectors.items()
        }
        return PackedTree(vectors, self.structure, self.types)

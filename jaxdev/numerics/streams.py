"""Random numbers addressed by index, so that no chunk, padding or device changes them.

A key here is one 64-bit word per element, and `split` derives the key of a member, a draw or a
row from its index. The generator is SplitMix64 (Steele, Lea and Flood, 2014), which vectorises.
"""

import numbers
from typing import Any

import jax
import numpy as np

from jaxdev.arrays import Array, get_namespace, is_traced

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))
_BITS_OF_ONE = np.uint64(0x3FF0000000000000)


def split(key: Array, index: Array) -> Array:
    """The key of child `index`. Both arguments broadcast."""
    xp = get_namespace(key, index)
    key, index = xp.broadcast_arrays(key, xp.asarray(index).astype(np.uint64))
    with np.errstate(over="ignore"):
        word = key + (index + 1) * _GOLDEN_GAMMA
        for shift, multiplier in _ROUNDS:
            word = (word ^ (word >> shift)) * multiplier
    return word ^ (word >> 31)


def uniform(key: Array, index: Array = 0) -> Array:
    """The stream's value at `index`, strictly between 0 and 1."""
    return ((split(key, index) >> 12) | _BITS_OF_ONE).view(np.float64) - (1 - 2.0**-53)


def make_root_key(key: Any) -> Array:
    """One word from a user's key. The int `k` and `jax.random.key(k)` give the same."""
    if isinstance(key, jax.Array) and jax.numpy.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    if isinstance(key, numbers.Integral):
        key = np.uint64(int(key) % 2**64)
    kind, shape = getattr(getattr(key, "dtype", None), "kind", ""), np.shape(key)
    if kind not in ("i", "u") or not (shape == () or (kind == "u" and shape in ((2,), (4,)))):
        raise ValueError(f"`key` must be an int or one JAX key, not {key!r}.")
    words = (key if is_traced(key) else np.asarray(key)).astype(np.uint64)
    pairs = [(words[k] << 32) | words[k + 1] for k in range(0, len(words), 2)] if shape else [words]
    root = np.uint64(0)
    for pair in pairs:
        root = split(root, pair)
    return root


def to_jax_keys(key: Array) -> Array:
    """A JAX key for each word, for samplers written with `jax.random`."""
    words = jax.numpy.stack([key >> 32, key], -1).astype(np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")

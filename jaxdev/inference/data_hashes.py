"""Hashes of the arrays that `jd.mle` was given, by which two results can be compared.

Which array is the response is not known. So two results have the same data if they share a column,
and neither has replaced an array of the other.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdev.arrays import Array, PyTree, get_namespace
from jaxdev.execution.closures import Program
from jaxdev.numerics import streams


@dataclass(frozen=True)
class ArraySpec:
    """One member's array. Its longest axis holds the rows, and the others its columns."""

    #: Its index among the leaves of (constants, data).
    index: int
    #: Its path in `data`; None for an array that `log_lik` closed over.
    path: str | None
    #: Whether the path ends in a key or an attribute, and not in a position.
    is_named: bool
    shape: tuple[int, ...]
    #: Whether it is a matrix that only enters matrix products.
    is_design: bool


class HashedArray(NamedTuple):
    spec: ArraySpec
    #: One for each column, after the batch axes.
    hashes: Array


class HashedResult:
    """A result that keeps hashes of its data and not the data, as that of `jd.mle` does."""

    def get_hashed_arrays(self) -> list[HashedArray]:
        raise NotImplementedError


def describe_arrays(program: Program, data: PyTree) -> tuple[ArraySpec, ...]:
    """The arrays of one member's `data`; without any, closed-over arrays, or else scalars."""
    paths = [path for path, _ in jax.tree.leaves_with_path(data)]
    input_types = program.input_types
    constant_count = len(program.key_implementations)

    def describe_array(index: int, input_index: int, path: Any) -> ArraySpec:
        shape = input_types[input_index].shape
        name = None if path is None else jax.tree_util.keystr(path)
        is_named = bool(path) and not isinstance(path[-1], jax.tree_util.SequenceKey)
        is_design = len(shape) == 2 and program.is_only_multiplied(input_index)
        return ArraySpec(index, name, is_named, shape, is_design)

    pairs = enumerate(paths, len(input_types) - len(paths))
    data_specs = [describe_array(constant_count + k, *pair) for k, pair in enumerate(pairs)]
    closure_specs = [describe_array(k, k, None) for k in range(constant_count)]
    if all(spec.is_design for spec in data_specs if np.prod(spec.shape) > 1):
        # The response is not in `data`, so `log_lik` closes over it.
        data_specs += closure_specs
    for specs, min_size in ((data_specs, 2), (closure_specs, 2), (data_specs, 1)):
        if selected := tuple(spec for spec in specs if np.prod(spec.shape) >= min_size):
            return selected
    return ()


def _hash_rows(values: Array) -> Array:
    """A 64-bit hash along the last axis. Equal values give equal hashes, whatever their dtype."""
    xp = get_namespace(values)
    values = xp.real(values).astype(float)
    values = xp.where(values == 0, 0.0, xp.where(xp.isnan(values), np.nan, values))
    return streams.split(values.view(np.uint64), np.arange(values.shape[-1])).sum(-1)


def hash_columns(
    specs: tuple[ArraySpec, ...], constants: PyTree, data: PyTree, batch_shape: tuple[int, ...] = ()
) -> list[Array]:
    """The hashes of the columns of each array, whose leading axes broadcast to `batch_shape`."""
    leaves = jax.tree.leaves((constants, data))

    def hash_array(spec: ArraySpec) -> Array:
        array = leaves[spec.index]
        xp, leading_shape = get_namespace(array), array.shape[: len(batch_shape)]
        shape = array.shape[len(batch_shape) :] or (1,)
        row_axis = len(batch_shape) + int(np.argmax(shape))
        columns = xp.moveaxis(array.reshape(leading_shape + shape), row_axis, -1)
        hashes = _hash_rows(columns).reshape(*leading_shape, -1)
        return xp.broadcast_to(hashes, (*batch_shape, hashes.shape[-1]))

    return list(map(hash_array, specs))


def has_response(arrays: list[HashedArray], encodings: list[Array]) -> Array:
    """The members that hold one of a response's `encodings`, or no array of its length."""
    row_count = encodings[0].shape[-1]
    arrays = [array for array in arrays if max(array.spec.shape, default=1) == row_count]
    hashes = [_hash_rows(values)[..., None] for values in encodings]
    matches = [(array.hashes == expected).any(-1) for array in arrays for expected in hashes]
    return sum(matches) > 0 if matches else np.True_


def _find_columns(array: HashedArray, others: list[HashedArray]) -> Array:
    """Which columns of `array` occur in `others`."""
    matches = [(array.hashes[..., None] == other.hashes[..., None, :]).any(-1) for other in others]
    return sum(matches) > 0


def compare_data(first: list[HashedArray], second: list[HashedArray], *, is_nested: bool) -> Array:
    """The members in which two results have the same data.

    Models that are not nested may each have predictors of their own, under different names.
    """
    if not first or not second:
        return np.True_
    xp = get_namespace([array.hashes for array in first + second])
    first_matches = [_find_columns(array, second) for array in first]
    second_matches = [_find_columns(array, first) for array in second]
    is_same = sum(matches.any(-1) for matches in first_matches) > 0
    paths = [[array.spec.path for array in arrays] for arrays in (first, second)]
    # The only array that is not a design must be the response.
    has_predictors = any(
        sum(not array.spec.is_design for array in arrays) > 1 for arrays in (first, second)
    )
    for (a, a_hashes), a_matches in zip(first, first_matches, strict=True):
        for (b, b_hashes), b_matches in zip(second, second_matches, strict=True):
            if a_hashes.shape[-1] != b_hashes.shape[-1] or (a.is_design and b.is_design):
                continue
            if max(a.shape, default=1) != max(b.shape, default=1):
                continue
            if a.path is not None and a.path == b.path and (a.is_named or paths[0] == paths[1]):
                # Under the same path, vectors must be equal, even if two only swapped names. The
                # columns of a matrix must occur somewhere in the other result.
                is_vector = a_hashes.shape[-1] == 1
                is_same &= (a_hashes == b_hashes).all(-1) if is_vector else a_matches.all(-1)
                continue
            has_own_name = a.is_named and b.is_named and a.path not in paths[1]
            may_differ = has_own_name or (a.path is None and b.path is None)
            if is_nested or not (may_differ and has_predictors):
                is_same &= a_matches.all(-1) | b_matches.all(-1)
    return xp.asarray(is_same)

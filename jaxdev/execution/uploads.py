"""Copy the dispatch batches of a NumPy batch to an accelerator, in pieces and in parallel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdev.arrays import Array
from jaxdev.execution import transfers
from jaxdev.execution.members import Members, Segments


class BatchUploader:
    """Makes dispatch batches of `batch_size` members, a power of two, with `row_count` rows each.

    Whole pieces of the caller's arrays are uploaded in place, and the device pads them.
    """

    def __init__(self, members: Members, row_count: int, batch_size: int, device: Any) -> None:
        self.members, self.row_count, self.batch_size = members, row_count, batch_size
        self.device = device
        #: The columns that serve every dispatch batch, by their index among the leaves.
        self.shared_columns = {
            k: transfers.upload(
                transfers.pad_rows(members.squeeze(column), row_count)[None], device
            )
            for k, column in enumerate(jax.tree.leaves(members.columns))
            if members.is_shared(column) and not members.is_ragged
        }

    def upload(self, index: Array) -> Members:
        """The members at `index`, followed by repeats of them, which add no iterations."""
        members, segments = self.members, self.members.segments
        sizes = np.full((1,) * members.batch_ndim, members.row_count)
        parts = members.columns, members.batched_args, sizes if segments is None else segments.size
        leaves, structure = jax.tree.flatten(parts)
        column_count = len(jax.tree.leaves(members.columns))
        arrays = [self.shared_columns.get(k) for k in range(len(leaves))]
        for k in range(column_count, len(leaves)):
            if members.is_shared(leaves[k]):
                arrays[k] = members.squeeze(leaves[k])[None]
        missing = [k for k, array in enumerate(arrays) if array is None]
        loaders = [self._split_leaf(leaves[k], index, k < column_count) for k in missing]
        for k, pieces in zip(missing, transfers.upload_pieces(loaders, self.device), strict=True):
            row_count = self.row_count if k < column_count else None
            arrays[k] = transfers.join_pieces(pieces, self.batch_size, self.device, row_count)
        columns, batched_args, sizes = jax.tree.unflatten(structure, arrays)
        return Members(columns, batched_args, Segments(None, sizes), 1)

    def _split_leaf(self, leaf: Array, index: Array, is_column: bool) -> list[Callable[[], Array]]:
        """Functions that return equal pieces of `leaf`."""
        members, shape = self.members, leaf.shape[self.members.batch_ndim :]
        shape = (self.row_count, *shape[1:]) if is_column else shape
        step = min(transfers.get_piece_length(math.prod(shape)), self.batch_size)
        # Padding on the device compiles for each row count, which a small batch does not repay.
        pads_rows = is_column and members.size <= step

        def load_piece(part: Array) -> Array:
            if is_column:
                piece = np.asarray(members.take_rows(leaf, part, self.row_count), float)
            else:
                piece = members.take_increasing(leaf, part)
            piece_shape = shape if pads_rows else piece.shape[1:]
            if piece.shape == (step, *piece_shape):
                return piece
            padded = np.zeros((step, *piece_shape), piece.dtype)
            padded[tuple(map(slice, piece.shape))] = piece
            padded[len(part) :] = padded[0]
            return padded

        starts = range(0, len(index), step)
        return [functools.partial(load_piece, index[start : start + step]) for start in starts]

"""TfLite's sparse tensor format.

A tensor of rank n is cut into blocks along the axes of `block_map`, which gives it further axes n, n + 1, ...
inside a block. The stored values are a walk over all these axes in `traversal_order`, one level an axis.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litekiln.graph.errors import LayerValidationError
from litekiln.graph.model import SparseLevel, Sparsity, Tensor
from litekiln.graph.tensor import Array, Shape


def densify(tensor: Tensor) -> Array:
    """The values of a constant, with zeros where a sparse one stores nothing."""
    if tensor.data is None:
        raise LayerValidationError(f"tensor {tensor.name!r} is not a constant")
    if tensor.sparsity is None:
        return tensor.data
    dense = np.zeros(tensor.info.shape, tensor.data.dtype)
    try:
        dense[_positions(tensor.sparsity, tensor.info.rank)] = tensor.data.reshape(-1)
    except (IndexError, KeyError, ValueError) as error:
        raise LayerValidationError(f"sparse tensor {tensor.name!r} is malformed: {error}") from error
    return dense


def _positions(sparsity: Sparsity, rank: int) -> tuple[Array, ...]:
    """For each axis of the dense tensor, the index of every stored value."""
    along: dict[int, Array] = {}
    count = 1
    for axis, level in zip(sparsity.traversal_order, sparsity.levels, strict=True):
        if level.segments is None or level.indices is None:
            children, indices = np.full(count, level.size), np.tile(np.arange(level.size), count)
        else:
            children, indices = np.diff(level.segments.astype(np.int64)), level.indices.astype(np.int64)
        along = {outer: np.repeat(index, children) for outer, index in along.items()}
        along[axis], count = indices, len(indices)
    for inner, axis in enumerate(sparsity.block_map, rank):
        block_size = sparsity.levels[sparsity.traversal_order.index(inner)].size
        along[axis] = along[axis] * block_size + along[inner]
    return tuple(along[axis] for axis in range(rank))


def sparsify(dense: Array, block: Sequence[int] = ()) -> tuple[Array, Sparsity]:
    """The stored values and format of `dense` with its last axis compressed, in blocks of shape `block`."""
    rank = dense.ndim
    block = tuple(block) or (1,) * rank
    grid: Shape = tuple(size // step for size, step in zip(dense.shape, block, strict=True))
    split = dense.reshape([size for pair in zip(grid, block, strict=True) for size in pair])
    blocks = split.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
    blocks = blocks.reshape(-1, grid[-1], int(np.prod(block)))
    kept = (blocks != 0).any(axis=2)
    segments = np.concatenate([[0], np.cumsum(kept.sum(axis=1))]).astype(np.int32)
    block_map = tuple(axis for axis, step in enumerate(block) if step > 1)
    levels = (
        *[SparseLevel(size) for size in grid[:-1]],
        SparseLevel(0, segments, np.nonzero(kept)[1].astype(np.int32)),
        *[SparseLevel(block[axis]) for axis in block_map],
    )
    return blocks[kept].reshape(-1), Sparsity(tuple(range(len(levels))), block_map, levels)

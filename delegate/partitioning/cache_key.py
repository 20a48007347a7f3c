"""Identifies a partition for the cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from blake3 import blake3

from litekiln.graph.model import ABSENT, Graph, Tensor
from litekiln.graph.tensor import Array
from litekiln.kernels.blobs import as_bytes


def digest_nodes(graph: Graph, nodes: Sequence[int]) -> str:
    """Covers all that a lowering sees of these nodes, but for the shapes that can change."""
    digest, tensors = blake3(), set[int]()
    for node in nodes:
        operator = graph.operators[node]
        digest.update(repr((node, operator)).encode())
        tensors.update(operator.inputs, operator.outputs, operator.intermediates)
    for index in sorted(tensors - {ABSENT}):
        for part in _parts(graph.tensors[index]):
            if isinstance(part, np.ndarray):
                digest.update(b"%d:" % part.nbytes)
                digest.update(as_bytes(part).data)
            else:
                digest.update(repr(part).encode())
    return digest.hexdigest()


def _parts(tensor: Tensor) -> Iterator[tuple[object, ...] | Array | None]:
    info, sparsity = tensor.info, tensor.sparsity
    yield info.dtype.value, tensor.is_variable, tensor.data is not None and info.shape
    yield tensor.data
    if info.quantization is not None:
        yield from (
            ("scales", info.quantization.axis),
            info.quantization.scales,
            info.quantization.zero_points,
        )
    if sparsity is not None:
        yield "sparse", sparsity.traversal_order, sparsity.block_map
        for level in sparsity.levels:
            yield from ((level.size,), level.segments, level.indices)

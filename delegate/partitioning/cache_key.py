"""Identifies a partition for the cache."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import numpy as np
from blake3 import blake3

from litekiln.graph.model import ABSENT, Graph, Tensor
from litekiln.graph.tensor import Array
from litekiln.kernels.blobs import as_bytes


def digest_nodes(graph: Graph, nodes: Sequence[int], only_gathered: Container[int] = ()) -> str:
    """Covers all that a lowering sees of these nodes, but for the shapes that can change.

    The values of the tensors in `only_gathered` are left out too: hashing would read them all from disk.
    """
    digest = blake3()
    for node in nodes:
        digest.update(repr((node, graph.operators[node])).encode())
        for callee in graph.operators[node].subgraphs:
            nested = digest_nodes(callee, range(len(callee.operators)))
            digest.update(repr((callee.inputs, callee.outputs, nested)).encode())
            for index in callee.outputs:  # it may give a constant that no node names
                digest.update(b"".join(tensor_chunks(callee.tensors[index])))
    for index in tensors_of(graph, nodes):
        tensor = graph.tensors[index]
        if index in only_gathered:
            tensor = replace(tensor, data=np.zeros(0))
        for chunk in tensor_chunks(tensor):
            digest.update(chunk)
    return digest.hexdigest()


def tensors_of(graph: Graph, nodes: Sequence[int]) -> list[int]:
    """Every tensor that these nodes name, in ascending order."""
    tensors = set[int]()
    for node in nodes:
        operator = graph.operators[node]
        tensors.update(operator.inputs, operator.outputs, operator.intermediates)
    return sorted(tensors - {ABSENT})


def tensor_chunks(tensor: Tensor) -> Iterator[bytes | memoryview]:
    """The bytes to hash for a tensor. Keys in users' GPU tuning files depend on them."""
    for part in _parts(tensor):
        if isinstance(part, np.ndarray):
            yield b"%d:" % part.nbytes
            yield as_bytes(part).data
        else:
            yield repr(part).encode()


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

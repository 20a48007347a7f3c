"""Identifies a partition in a GPU tuning file.

Users keep those files from one release to the next, so the text that is hashed here must never change. It is
written out, and not left to the `repr` of records that may gain a field or another name.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from litekiln.graph.model import Graph, Operator
from litekiln.graph.tensor import Shape
from litekiln.partitioning.cache_key import tensor_chunks, tensors_of


def tuning_key(
    graph: Graph,
    nodes: Sequence[int],
    arguments: Sequence[int],
    inner: Sequence[int],
    inputs: Sequence[tuple[Shape, bytes | None]],
) -> str:
    """The key of these nodes, where each input has this shape and these known values.

    `arguments` are the tensors that they read and write, constants aside, and `inner` those for `debug-data`.
    """
    described = [f"Arrival(shape={shape!r}, values={values!r})" for shape, values in inputs]
    inputs_text = f"({described[0]},)" if len(described) == 1 else f"({', '.join(described)})"
    text = f"({_digest(graph, nodes)!r}, {tuple(arguments)!r}, {list(inner)!r}, {inputs_text})"
    return hashlib.sha256(text.encode()).hexdigest()


def _digest(graph: Graph, nodes: Sequence[int]) -> str:
    digest = hashlib.sha256()
    for node in nodes:
        digest.update(f"({node}, {_describe(graph.operators[node])})".encode())
    for index in tensors_of(graph, nodes):
        for chunk in tensor_chunks(graph.tensors[index]):
            digest.update(chunk)
    return digest.hexdigest()


def _describe(operator: Operator) -> str:
    names = ("code", "inputs", "outputs", "options", "version", "intermediates", "is_custom")
    fields = ", ".join(f"{name}={getattr(operator, name)!r}" for name in names)
    return f"Operator({fields})"

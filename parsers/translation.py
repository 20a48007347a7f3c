"""Translate the part of a source graph that the wanted outputs need into a TfLite model."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from litekiln.graph import TensorInfo
from litekiln.graph.errors import LitekilnError, ParseError, UnsupportedError
from litekiln.graph.model import Model, Signature
from litekiln.graph.pruning import prune
from litekiln.graph.tensor import Shape
from litekiln.parsers.builder.draft import STORABLE, Draft, check_size
from litekiln.parsers.builder.fusion import fuse
from litekiln.parsers.builder.value import Value
from litekiln.parsers.names import unknown_name
from litekiln.parsers.source import Node, SourceGraph, SourceInput, SourceNode, Translator


def translate(
    source: SourceGraph,
    translators: Mapping[str, Translator],
    input_shapes: Mapping[str, Shape],
    requested_outputs: Sequence[str] | None,
) -> Model:
    producers = _producers(source)
    outputs = _resolve_outputs(source, producers, requested_outputs)
    nodes = _ancestors(source, producers, list(outputs.values()))
    _check_supported(nodes, translators)

    needed = {*outputs.values(), *[name for node in nodes for name in node.inputs]}
    draft = Draft()
    # NumPy is only folding constants here, and infinities among them are the model's business.
    with np.errstate(all="ignore"):
        values = _inputs(draft, source, input_shapes, needed if requested_outputs else {*source.inputs})
        for name in needed.intersection(source.constants):
            with _blaming(f"constant {name!r}"):
                values[name] = Value.constant(draft, source.constants[name]())
        for node in nodes:
            with _blaming(f"node {node.name!r} ({node.operator})"):
                _translate_node(node, translators[node.operator], draft, source.version, values, needed)
        for name, tensor in outputs.items():
            with _blaming(f"output {name!r}"):
                _add_output(draft, name, values[tensor])
        values.clear()
        fuse(draft.builder)

    graph = prune(draft.builder.graph)
    named = ({graph.tensors[index].name: index for index in group} for group in (graph.inputs, graph.outputs))
    return Model([graph], [Signature("serving_default", 0, *named)])


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    """Name the part of the model at fault. Operands of the wrong kind or count surface as built-in errors."""
    try:
        yield
    except LitekilnError as error:
        raise ParseError(f"{culprit}: {error}") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ParseError(f"{culprit} is malformed: {error}") from error


def _producers(source: SourceGraph) -> dict[str, SourceNode]:
    producers: dict[str, SourceNode] = {}
    for node in source.nodes:
        for name in filter(None, node.outputs):
            if name in producers or name in source.inputs or name in source.constants:
                raise ParseError(f"node {node.name!r} writes {name!r}, which is already defined")
            producers[name] = node
    return producers


def _resolve_outputs(
    source: SourceGraph, producers: Mapping[str, SourceNode], requested: Sequence[str] | None
) -> dict[str, str]:
    """The tensor behind each output name."""
    tensors = {name: name for name in (*source.inputs, *source.constants, *producers)} | source.aliases
    names = source.outputs if requested is None else requested
    if not names:
        raise ParseError("the model has no outputs" if requested is None else "no outputs were requested")
    for name in names:
        if name not in tensors:
            raise ParseError(unknown_name("tensor", name, tensors))
    return {name: tensors[name] for name in names}


def _ancestors(
    source: SourceGraph, producers: Mapping[str, SourceNode], tensors: list[str]
) -> list[SourceNode]:
    """The nodes that the tensors depend on, in an order in which they can run."""
    parents: dict[SourceNode, list[SourceNode]] = {}
    waiting = [producers[name] for name in tensors if name in producers]
    while waiting:
        node = waiting.pop()
        if node in parents:
            continue
        for name in filter(None, node.inputs):
            if not (name in producers or name in source.inputs or name in source.constants):
                raise ParseError(f"node {node.name!r} reads {name!r}, which nothing defines")
        parents[node] = [producers[name] for name in node.inputs if name in producers]
        waiting += parents[node]
    # The file's own order, where it is valid, is the one that keeps the fewest tensors alive.
    place = {node: number for number, node in enumerate(source.nodes)}
    if all(place[parent] < place[node] for node, group in parents.items() for parent in group):
        return sorted(parents, key=place.__getitem__)
    try:
        return list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        raise ParseError(
            "the graph has a cycle: " + " -> ".join(repr(n.name) for n in error.args[1])
        ) from None


def _check_supported(nodes: Sequence[SourceNode], translators: Mapping[str, Translator]) -> None:
    users = defaultdict(list)
    for node in nodes:
        if node.operator not in translators:
            users[node.operator].append(node.name)
    if users:
        described = [
            f"{operator!r} (node {first!r}{f' and {len(rest)} more' if rest else ''})"
            for operator, (first, *rest) in users.items()
        ]
        raise ParseError(f"unsupported operators: {', '.join(described)}")


def _inputs(
    draft: Draft, source: SourceGraph, given: Mapping[str, Shape], wanted: set[str]
) -> dict[str, Value]:
    shapes = {}
    for name, shape in given.items():
        tensor = name if name in source.inputs else source.aliases.get(name)
        if tensor not in source.inputs:
            raise ParseError(unknown_name("input", name, source.inputs))
        shapes[tensor] = shape
    values = {}
    for name, declared in source.inputs.items():
        if name in wanted:
            with _blaming(f"input {name!r}"):
                info = _input_info(declared, shapes.get(name))
                values[name] = Value.tensor(draft, draft.builder.input(name, info))
    return values


def _input_info(declared: SourceInput, shape: Shape | None) -> TensorInfo:
    if declared.dtype not in STORABLE:
        raise UnsupportedError(f"its type, {declared.dtype}, is not supported")
    sizes = declared.shape
    spelled = (
        "no shape"
        if sizes is None
        else f"the shape [{', '.join('?' if n is None else str(n) for n in sizes)}]"
    )
    if shape is None:
        # A free batch is taken to be 1; no other size can be guessed.
        if sizes is None or None in (sizes[1:] or sizes):
            raise ParseError(f"the file gives it {spelled}; supply one in input_shapes (--input-shape)")
        shape = tuple(1 if size is None else size for size in sizes)
    elif sizes is not None and len(sizes) != len(shape):
        raise ParseError(f"the file gives it {spelled}, which has another rank than {list(shape)}")
    check_size(shape)
    return TensorInfo(shape, declared.dtype)


def _translate_node(
    source: SourceNode,
    translator: Translator,
    draft: Draft,
    version: int,
    values: dict[str, Value],
    needed: set[str],
) -> None:
    draft.scope = source.name
    node = Node(source, [values[name] if name else None for name in source.inputs], draft, version)
    result = translator(node)
    if node.unread:
        raise UnsupportedError(f"unsupported attributes: {', '.join(sorted(map(repr, node.unread)))}")
    if node.unread_inputs:
        raise UnsupportedError(f"input {min(node.unread_inputs)} is not expected")
    values.update(zip(source.outputs, [result] if isinstance(result, Value) else result, strict=False))
    for position, name in enumerate(source.outputs):
        if name and name in needed and name not in values:
            raise UnsupportedError(f"its output {position} is not supported")


def _add_output(draft: Draft, name: str, value: Value) -> None:
    graph, index = draft.builder.graph, value.stored()
    draft.scope = name
    if not isinstance(index, int) or index in graph.inputs or index in graph.outputs:
        index = draft.copy(index, value.shape)
    graph.tensors[index] = replace(graph.tensors[index], name=name)
    graph.outputs.append(index)

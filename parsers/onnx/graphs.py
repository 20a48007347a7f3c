"""ONNX's graphs, nodes and attributes in the form that all formats share."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from onnx import AttributeProto, GraphProto, NodeProto, ValueInfoProto, helper

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.tensor import DType
from litekiln.parsers.onnx.tensors import TYPES, read_narrow_integers, read_tensor
from litekiln.parsers.source import SourceGraph, SourceInput, SourceNode

STANDARD_DOMAINS = ("", "ai.onnx")
_PLAIN_KINDS = (AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.FLOATS, AttributeProto.INTS)


def source_graph(graph: GraphProto, version: int, path: Path | None) -> SourceGraph:
    otherwise_read = {
        name for node in graph.node if node.op_type != "DequantizeLinear" for name in node.input
    }
    dequantized = {name for node in graph.node for name in node.input} - otherwise_read
    constants = {
        tensor.name: partial(
            read_narrow_integers if tensor.name in dequantized else read_tensor, tensor, path
        )
        for tensor in graph.initializer
    }
    stated = {entry.name: entry.type.tensor_type.elem_type for entry in (*graph.value_info, *graph.output)}
    return SourceGraph(
        nodes=[_source_node(node, version, path) for node in graph.node],
        # Old exporters list the weights among the inputs too.
        inputs={
            str(entry.name): _source_input(entry) for entry in graph.input if entry.name not in constants
        },
        constants=dict(constants),
        outputs=[str(entry.name) for entry in graph.output],
        version=version,
        types={name: TYPES[number] for name, number in stated.items() if number in TYPES},
    )


def _source_input(entry: ValueInfoProto) -> SourceInput:
    kind = entry.type.tensor_type
    sizes = [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None
        for axis in kind.shape.dim
    ]
    return SourceInput(TYPES.get(kind.elem_type, DType.OTHER), sizes if kind.HasField("shape") else None)


def _source_node(node: NodeProto, version: int, path: Path | None) -> SourceNode:
    operator = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    bodies = {item.name: source_graph(item.g, version, path) for item in node.attribute if item.HasField("g")}
    return SourceNode(
        node.name or next(filter(None, node.output), ""),
        operator,
        list(node.input),
        list(node.output),
        lambda: {item.name: bodies.get(item.name) or _attribute(item, path) for item in node.attribute},
        list(bodies.values()),
        list(dict.fromkeys(name for body in bodies.values() for name in _outer_names(body))),
    )


def _outer_names(graph: SourceGraph) -> list[str]:
    """The tensors that a graph reads from those around it."""
    own = {*graph.inputs, *graph.constants, *[name for node in graph.nodes for name in node.outputs]}
    read = [*[name for node in graph.nodes for name in node.reads], *graph.outputs]
    return [name for name in read if name not in own]


def _attribute(attribute: AttributeProto, path: Path | None) -> Any:
    if attribute.type in _PLAIN_KINDS:
        return helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in attribute.strings]
    if attribute.type == AttributeProto.TENSOR:
        return read_tensor(attribute.t, path)
    kind = AttributeProto.AttributeType.Name(attribute.type)
    raise UnsupportedError(f"attribute {attribute.name!r} is of the unsupported kind {kind}")

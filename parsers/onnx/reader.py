"""Open an ONNX model."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from onnx import AttributeProto, ModelProto, NodeProto, ValueInfoProto, helper

from litekiln.graph.errors import ParseError, UnsupportedError
from litekiln.graph.tensor import DType
from litekiln.parsers.onnx import arithmetic, layers, movement, resize
from litekiln.parsers.onnx.tensors import TYPES, read_tensor
from litekiln.parsers.protobuf_parser import ProtobufParser, parse_binary, parse_text
from litekiln.parsers.source import SourceGraph, SourceInput, SourceNode

_OLDEST_OPSET = 6
_STANDARD_DOMAINS = ("", "ai.onnx")
_PLAIN_KINDS = (AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.FLOATS, AttributeProto.INTS)


class OnnxParser(ProtobufParser):
    _translators = arithmetic.TRANSLATORS | layers.TRANSLATORS | movement.TRANSLATORS | resize.TRANSLATORS

    def _from_binary(self, content: bytes, path: Path) -> SourceGraph:
        return _source_graph(parse_binary(content, ModelProto()), path)

    def _from_text(self, text: str, path: Path | None) -> SourceGraph:
        return _source_graph(parse_text(text, ModelProto(), skip_unknown=False), path)


def _source_graph(model: ModelProto, path: Path | None) -> SourceGraph:
    graph = model.graph
    if not model.opset_import:
        raise ParseError("it names no operator set; is it truncated, or not an ONNX model?")
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    version = max(versions, default=_OLDEST_OPSET)
    if version < _OLDEST_OPSET:
        raise ParseError(f"opset {version} is older than {_OLDEST_OPSET}, the first that is supported")
    constants = {tensor.name: partial(read_tensor, tensor, path) for tensor in graph.initializer}
    return SourceGraph(
        nodes=[_source_node(node, path) for node in graph.node],
        # Old exporters list the weights among the inputs too.
        inputs={
            str(entry.name): _source_input(entry) for entry in graph.input if entry.name not in constants
        },
        constants=dict(constants),
        outputs=[str(entry.name) for entry in graph.output],
        version=version,
    )


def _source_input(entry: ValueInfoProto) -> SourceInput:
    kind = entry.type.tensor_type
    sizes = [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None
        for axis in kind.shape.dim
    ]
    return SourceInput(TYPES.get(kind.elem_type, DType.OTHER), sizes if kind.HasField("shape") else None)


def _source_node(node: NodeProto, path: Path | None) -> SourceNode:
    operator = node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    return SourceNode(
        node.name or next(iter(node.output), ""),
        operator,
        list(node.input),
        list(node.output),
        lambda: {attribute.name: _attribute(attribute, path) for attribute in node.attribute},
    )


def _attribute(attribute: AttributeProto, path: Path | None) -> Any:
    if attribute.type in _PLAIN_KINDS:
        return helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == AttributeProto.TENSOR:
        return read_tensor(attribute.t, path)
    kind = AttributeProto.AttributeType.Name(attribute.type)
    raise UnsupportedError(f"attribute {attribute.name!r} is of the unsupported kind {kind}")

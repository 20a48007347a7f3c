"""Open a frozen TensorFlow GraphDef."""

from __future__ import annotations

import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from litekiln.graph.errors import ParseError, UnsupportedError
from litekiln.graph.tensor import Array, DType
from litekiln.parsers.builder.draft import check_size
from litekiln.parsers.protobuf_parser import ProtobufParser, parse_binary, parse_text
from litekiln.parsers.source import SourceGraph, SourceInput, SourceNode
from litekiln.parsers.tensorflow import arithmetic, layers, movement, quantized
from litekiln.parsers.tensorflow.conditions import resolve_conditions
from litekiln.parsers.tensorflow.schema import TYPE_NUMBERS, TYPES, GraphDef

_NEVER_OUTPUTS = ("Const", "Placeholder", "NoOp", "Assert")
# Attributes that only repeat the types or the number of a node's inputs.
_IMPLIED = {
    *("N", "T", "U", "SrcT", "Index", "index_type", "Taxis", "Tblock_shape", "Tcrops", "Tdim", "Tidx"),
    *("Tindices", "Tlen", "Tmultiples", "Tpaddings", "Tparams", "Tperm", "Tshape"),
}


class TfParser(ProtobufParser):
    _translators = arithmetic.TRANSLATORS | layers.TRANSLATORS | movement.TRANSLATORS | quantized.TRANSLATORS

    def _from_binary(self, content: bytes, path: Path) -> SourceGraph:
        return _source_graph(parse_binary(content, GraphDef()))

    def _from_text(self, text: str, path: Path | None) -> SourceGraph:
        # What is skipped is the function library, versions and debugging data; attributes are never skipped.
        return _source_graph(parse_text(text, GraphDef(), skip_unknown=True))


def _split_reference(reference: str) -> tuple[str, int]:
    """The node and the output that `name`, `name:1` or the control input `^name` stands for."""
    name, _, port = reference.removeprefix("^").partition(":")
    return (name, int(port)) if port.isdecimal() and len(port) <= 4 else (reference.removeprefix("^"), 0)


def _tensor_name(node: str, port: int) -> str:
    return f"{node}:{port}" if port else node


def _source_graph(graph: Any) -> SourceGraph:
    if not graph.node:
        raise ParseError("it has no nodes, so it is not a frozen GraphDef; a SavedModel must be frozen first")
    ports_read = defaultdict(set)
    for node in graph.node:
        for name, port in map(_split_reference, map(str, node.input)):
            ports_read[name].add(port)
    source, controls = SourceGraph(), {}
    for node in graph.node:
        name, stored = str(node.name), {entry.key: entry.value for entry in node.attr}
        source.aliases[f"{name}:0"] = name
        if node.op == "Placeholder":
            source.inputs[name] = _source_input(stored)
            continue
        if dtype := _output_type(str(node.op), stored):
            source.types[name] = dtype
        controls[name] = [item[1:] for item in map(str, node.input) if item[:1] == "^"]
        # The file does not list a node's outputs.
        pieces = max(
            (stored[key].i for key in ("num", "num_split") if key in stored),
            default=1 + (node.op == "Switch"),
        )
        count = max(min(pieces, 10_000), 1 + max(ports_read.get(name, [0])))
        inputs = [_tensor_name(*_split_reference(item)) for item in map(str, node.input) if item[:1] != "^"]
        outputs = [_tensor_name(name, port) for port in range(count)]
        source.nodes.append(SourceNode(name, node.op, inputs, outputs, partial(_attributes, stored)))
        if name not in ports_read and node.op not in _NEVER_OUTPUTS:
            source.outputs += outputs
    resolve_conditions(source, controls)
    return source


def _output_type(operator: str, stored: dict[str, Any]) -> DType | None:
    """The type of a node's first output, if its attributes tell."""
    if operator.startswith(("Equal", "NotEqual", "Greater", "Less", "Logical", "All", "Any")):
        return DType.BOOL
    if operator.startswith("Decode") and operator.endswith(("Jpeg", "Png", "Bmp", "Gif")):
        return DType.UINT8
    if operator == "ResizeBilinear":
        return DType.FLOAT32
    keys = [key for key in ("DstT", "out_type", "output_type", "dtype", "Tparams", "T") if key in stored]
    return TYPES[stored[keys[0]].type][0] if keys and stored[keys[0]].type in TYPES else None


def _source_input(stored: dict[str, Any]) -> SourceInput:
    dtype, _ = TYPES.get(stored["dtype"].type if "dtype" in stored else 0, (DType.OTHER, ""))
    if "shape" not in stored or stored["shape"].shape.unknown_rank:
        return SourceInput(dtype, None)
    return SourceInput(dtype, [axis.size if axis.size >= 0 else None for axis in stored["shape"].shape.dim])


def _attributes(stored: dict[str, Any]) -> dict[str, Any]:
    # A leading underscore marks a note for TensorFlow's own tools.
    return {
        name: _attribute(value) for name, value in stored.items() if name[:1] != "_" and name not in _IMPLIED
    }


def _attribute(stored: Any) -> Any:
    for field, value in stored.ListFields():
        match field.name:
            case "list":
                return [item for _, items in value.ListFields() for item in items]
            case "s":
                return value.decode(errors="replace")
            case "type":
                return _element_type(value)[0]
            case "tensor":
                return _tensor(value)
        return value
    return None


def _element_type(number: int) -> tuple[DType, str]:
    if number not in TYPES:
        name = next(name for name, known in TYPE_NUMBERS.items() if known == number)
        raise UnsupportedError(f"the element type {name} is not supported")
    return TYPES[number]


def _tensor(stored: Any) -> Array:
    (dtype, field), shape = _element_type(stored.dtype), [axis.size for axis in stored.tensor_shape.dim]
    check_size(shape)
    if content := stored.tensor_content:
        return np.frombuffer(content, dtype.numpy).reshape(shape)
    listed = np.fromiter(getattr(stored, field) or [0], np.uint16 if dtype is DType.FLOAT16 else dtype.numpy)
    if len(listed) == 1:
        return np.broadcast_to(listed.view(dtype.numpy)[0], shape)
    # The last value that is listed stands for all the rest.
    return np.pad(listed.view(dtype.numpy), (0, math.prod(shape) - len(listed)), "edge").reshape(shape)

"""Open a Caffe network: one file with both structure and weights, or a .prototxt and its .caffemodel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from litekiln.graph import get_tensor_shape
from litekiln.graph.errors import ParseError
from litekiln.graph.tensor import Array, DType
from litekiln.parsers.caffe import detection, layers
from litekiln.parsers.caffe.schema import ENUMS, OLD_LAYER_TYPES, NetParameter
from litekiln.parsers.caffe.unknown_fields import unknown_in_binary, unknown_in_text
from litekiln.parsers.parser import FilePath, naming, read_file
from litekiln.parsers.protobuf_parser import ProtobufParser, parse_binary, parse_text
from litekiln.parsers.source import SourceGraph, SourceInput, SourceNode

_INPUT_LAYERS = ("Input", "Data", "DummyData", "HDF5Data", "ImageData", "MemoryData", "WindowData")
_BLOCK_NAMES = {"Deconvolution": "Convolution", "Normalize": "Norm"}  # where it is not the layer's type
_TRAINING_ONLY = ("engine", "dropout_ratio", "moving_average_fraction", "stable_prod_grad", "force_nd_im2col")


class CaffeParser(ProtobufParser):
    """`weights` is the .caffemodel of a network in text form. It defaults to the text file's namesake."""

    _translators = layers.TRANSLATORS | detection.TRANSLATORS

    def __init__(self, weights: FilePath | None = None) -> None:
        self.weights = weights

    def _from_binary(self, content: bytes, path: Path) -> SourceGraph:
        network = parse_binary(content, NetParameter())
        unknown = dict(enumerate(map(unknown_in_binary, _layers(network))))
        return _source_graph(network, _read_blobs(self.weights), unknown)

    def _from_text(self, text: str, path: Path | None) -> SourceGraph:
        network = parse_text(text, NetParameter(), skip_unknown=True)
        namesake = path.with_suffix(".caffemodel") if path else None
        weights = self.weights or (namesake if namesake and namesake != path and namesake.is_file() else None)
        return _source_graph(network, _read_blobs(weights), unknown_in_text(text))


def _layers(network: Any) -> Any:
    if bool(network.layer) == bool(network.layers):
        raise ParseError("it mixes `layer` and `layers`" if network.layer else "it has no layers")
    return network.layer or network.layers


def _read_blobs(path: FilePath | None) -> dict[str, Any]:
    """The weights of each layer, by its name."""
    if path is None:
        return {}
    with naming(path):
        return {
            layer.name: layer.blobs
            for layer in _layers(parse_binary(read_file(path), NetParameter()))
            if layer.blobs
        }


def _holds_at_inference(rule: Any) -> bool:
    """Whether a rule is met in the test phase, at level 0 and with no stages."""
    in_phase = not rule.HasField("phase") or rule.phase == ENUMS["Phase"]["TEST"]
    return bool(in_phase and rule.min_level <= 0 <= rule.max_level and not rule.stage)


def _is_included(layer: Any) -> bool:
    if layer.include:
        return any(map(_holds_at_inference, layer.include))
    return not any(map(_holds_at_inference, layer.exclude))


def _source_graph(
    network: Any, blobs: Mapping[str, Any], unknown: Mapping[int, Sequence[str]]
) -> SourceGraph:
    source = SourceGraph()
    shapes = [list(shape.dim) for shape in network.input_shape]
    sizes = list(network.input_dim)
    _add_inputs(
        source, network.input, shapes or [sizes[start : start + 4] for start in range(0, len(sizes), 4)]
    )
    current: dict[str, str] = {}  # a layer may work in place, so a blob's name means its latest tensor
    unread: dict[str, None] = {}
    for position, layer in enumerate(_layers(network)):
        kind = OLD_LAYER_TYPES[layer.type][1] if network.layers else layer.type
        if not _is_included(layer):
            continue
        if kind in _INPUT_LAYERS:
            stated = layer.input_param.shape if kind == "Input" else []
            _add_inputs(
                source,
                layer.top,
                [list(shape.dim) for shape in stated] * (len(layer.top) if len(stated) == 1 else 1),
            )
            continue
        bottoms, tops = list(map(str, layer.bottom)), list(map(str, layer.top))
        inputs = [current.get(name, name) for name in bottoms]
        current |= {
            name: f"{name}#{position}" if name in current or name in source.inputs else name for name in tops
        }
        outputs = [current[name] for name in tops]
        attributes = partial(
            _attributes, layer, kind, blobs.get(layer.name, layer.blobs), unknown.get(position, ())
        )
        source.nodes.append(SourceNode(str(layer.name), kind, inputs, outputs, attributes))
        if outputs and layer.name not in source.inputs:
            source.aliases[str(layer.name)] = outputs[0]
        for name in bottoms:
            unread.pop(name, None)
        unread |= dict.fromkeys(tops)
    source.aliases |= current
    source.outputs = list(unread)
    return source


def _add_inputs(source: SourceGraph, names: Sequence[str], shapes: Sequence[list[int]]) -> None:
    for position, name in enumerate(names):
        source.inputs[str(name)] = SourceInput(
            DType.FLOAT32, shapes[position] if position < len(shapes) else None
        )


def _attributes(layer: Any, kind: str, blobs: Sequence[Any], unknown: Sequence[str]) -> dict[str, Any]:
    """The fields of the layer's own parameter block. Anything else is listed too, so that it is refused."""
    attributes: dict[str, Any] = dict.fromkeys(unknown)
    own_block = _BLOCK_NAMES.get(kind, kind).lower() + "param"
    for block, parameters in layer.ListFields():
        if block.name.replace("_", "") == own_block:
            attributes |= {
                field.name: _value(field, value)
                for field, value in parameters.ListFields()
                if field.name not in _TRAINING_ONLY and not field.name.endswith("filler")
            }
        elif block.name.endswith("_param"):
            attributes[block.name] = None
    return attributes | ({"blobs": [_array(blob) for blob in blobs]} if blobs else {})


def _value(field: Any, value: Any) -> Any:
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    if field.message_type and field.message_type.name == "Shape":
        return list(value.dim)
    if field.message_type:
        return {inner.name: _value(inner, item) for inner, item in value.ListFields()}
    return value if isinstance(value, int | float | str) else list(value)


def _array(blob: Any) -> Array:
    stored = blob.data or blob.double_data
    old_shape = get_tensor_shape(blob.num, blob.channels, blob.height, blob.width, "NCHW")
    return np.fromiter(stored, np.float32, len(stored)).reshape(
        blob.shape.dim if blob.HasField("shape") else old_shape
    )

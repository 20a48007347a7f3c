"""Open an ONNX model."""

from __future__ import annotations

from pathlib import Path

from onnx import ModelProto

from litekiln.graph.errors import ParseError
from litekiln.parsers.onnx import (
    arithmetic,
    control_flow,
    detection,
    functions,
    fused,
    indexing,
    layers,
    movement,
    quantized,
    random,
    recurrent,
    resize,
    spectral,
)
from litekiln.parsers.onnx.dynamic_quantization import fuse_dynamic_layers
from litekiln.parsers.onnx.graphs import STANDARD_DOMAINS, source_graph
from litekiln.parsers.protobuf_parser import ProtobufParser, parse_binary, parse_text
from litekiln.parsers.source import SourceGraph

_OLDEST_OPSET = 6
_FAMILIES = (
    functions,
    arithmetic,
    control_flow,
    detection,
    fused,
    indexing,
    layers,
    movement,
    quantized,
    random,
    recurrent,
    resize,
    spectral,
)


class OnnxParser(ProtobufParser):
    _translators = quantized.with_quantized_forms(
        {name: translator for family in _FAMILIES for name, translator in family.TRANSLATORS.items()}
    )

    def _from_binary(self, content: bytes, path: Path) -> SourceGraph:
        return _main_graph(parse_binary(content, ModelProto()), path)

    def _from_text(self, text: str, path: Path | None) -> SourceGraph:
        return _main_graph(parse_text(text, ModelProto(), skip_unknown=False), path)


def _main_graph(model: ModelProto, path: Path | None) -> SourceGraph:
    if not model.opset_import:
        raise ParseError("it names no operator set; is it truncated, or not an ONNX model?")
    model = functions.inlined(model)
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    version = max(versions, default=_OLDEST_OPSET)
    if version < _OLDEST_OPSET:
        raise ParseError(f"opset {version} is older than {_OLDEST_OPSET}, the first that is supported")
    source = source_graph(model.graph, version, path)
    fuse_dynamic_layers(source, set())
    return source

"""Choose a parser by a file's suffix."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from litekiln import parsers
from litekiln.graph.errors import InvalidArgumentError
from litekiln.parsers.parser import FilePath, InputShapes, OutputNames

if TYPE_CHECKING:
    from litekiln.parsers.network import Network

_FORMATS = {
    ".onnx": ("OnnxParser", "binary"),
    ".textproto": ("OnnxParser", "text"),
    ".txtpb": ("OnnxParser", "text"),
    ".pb": ("TfParser", "binary"),
    ".pbtxt": ("TfParser", "text"),
    ".caffemodel": ("CaffeParser", "binary"),
    ".prototxt": ("CaffeParser", "text"),
}


def load_network(
    path: FilePath,
    input_shapes: InputShapes = None,
    requested_outputs: OutputNames = None,
    weights: FilePath | None = None,
) -> Network:
    """Parse a model of any supported format. A suffix that names no other format stands for .tflite.

    `weights` is the .caffemodel of a .prototxt. If they differ only in suffix, either will do alone.
    """
    path = Path(path)
    name, form = _FORMATS.get(path.suffix.lower(), ("TfLiteParser", "binary"))
    if (name, form) == ("CaffeParser", "binary") and not weights and path.with_suffix(".prototxt").is_file():
        path, weights, form = path.with_suffix(".prototxt"), path, "text"
    if weights and (name, form) != ("CaffeParser", "text"):
        raise InvalidArgumentError(f"separate weights go only with a Caffe .prototxt, not with {path}")
    parser = parsers.CaffeParser(weights) if weights else getattr(parsers, name)()
    network: Network = getattr(parser, f"create_network_from_{form}_file")(
        path, input_shapes, requested_outputs
    )
    return network


def load_as_tflite(
    path: FilePath,
    input_shapes: InputShapes = None,
    requested_outputs: OutputNames = None,
    weights: FilePath | None = None,
) -> bytes:
    """The content of the .tflite file for a model of any supported format; see `load_network`."""
    return load_network(path, input_shapes, requested_outputs, weights).content

"""litekiln convert: writes an ONNX, TensorFlow or Caffe model as a standard .tflite file."""

from __future__ import annotations

import argparse
from pathlib import Path

from litekiln.cli.models import add_reading
from litekiln.graph.errors import InvalidArgumentError
from litekiln.parsers import Network, load_network


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = "a .onnx, .pb, .pbtxt, .prototxt, .caffemodel or .tflite file"
    parser.add_argument("model", type=Path, metavar="MODEL", help=formats)
    parser.add_argument("destination", type=Path, metavar="OUT.tflite", help="the file to write")
    add_reading(parser, "--output")


def _load(arguments: argparse.Namespace) -> Network:
    shapes = dict(arguments.input_shape)
    if "" in shapes:
        raise InvalidArgumentError("--input-shape needs a name here, such as image=1,224,224,3")
    if len(shapes) < len(set(arguments.input_shape)):
        raise InvalidArgumentError("--input-shape gives one input two different shapes")
    return load_network(arguments.model, shapes, arguments.output_name, arguments.weights)


def run(arguments: argparse.Namespace) -> int:
    source, destination = arguments.model, arguments.destination
    if destination.suffix != ".tflite":  # which also keeps swapped arguments from overwriting the model
        raise InvalidArgumentError(f"the file to write must end in .tflite, and {destination} does not")
    network = _load(arguments)
    if destination.exists() and destination.samefile(source):
        raise InvalidArgumentError(f"writing {destination} would overwrite the model")
    network.save(destination)
    print(f"{destination}: {len(network.graph.operators)} operators, {len(network.content) / 1e6:.1f} MB")
    for kind, indices in (("input", network.graph.inputs), ("output", network.graph.outputs)):
        for tensor in map(network.graph.tensors.__getitem__, indices):
            sizes = ", ".join(
                "?" if size < 0 else str(size) for size in tensor.signature or tensor.info.shape
            )
            print(f"  {kind} {tensor.name!r}: {tensor.info.dtype} [{sizes}]")
    return 0

"""litekiln convert: writes an ONNX, TensorFlow or Caffe model as a standard .tflite file."""

from __future__ import annotations

import argparse
from pathlib import Path

from litekiln.graph.errors import InvalidArgumentError
from litekiln.parsers import Network, load_network


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = "a .onnx, .pb, .pbtxt, .prototxt, .caffemodel or .tflite file"
    parser.add_argument("model", type=Path, metavar="MODEL", help=formats)
    parser.add_argument("destination", type=Path, metavar="OUT.tflite", help="the file to write")
    add_source_arguments(parser)


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that say how to read a model; `load_source` applies them."""
    group = parser.add_argument_group("reading the model")
    group.add_argument(
        "--input-shape",
        action="append",
        default=[],
        type=_named_shape,
        metavar="NAME=1,224,224,3",
        help="the shape of an input, where the file has none or another is wanted; it may be repeated",
    )
    group.add_argument(
        "--output",
        action="append",
        metavar="NAME",
        help="a tensor to compute, in place of the model's own outputs; it may be repeated",
    )
    group.add_argument("--weights", type=Path, metavar="FILE", help="the .caffemodel of a .prototxt")


def load_source(path: Path, arguments: argparse.Namespace) -> Network:
    shapes = dict(arguments.input_shape)
    if len(shapes) < len(set(arguments.input_shape)):
        raise InvalidArgumentError("--input-shape gives one input two different shapes")
    return load_network(path, shapes, arguments.output, arguments.weights)


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, listed = text.rpartition("=")
    sizes = [size.strip() for size in listed.split(",")] if listed else []
    if not name or not all(size.isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and its sizes, such as image=1,224,224,3")
    return name, tuple(map(int, sizes))


def run(arguments: argparse.Namespace) -> int:
    source, destination = arguments.model, arguments.destination
    if destination.suffix != ".tflite":  # which also keeps swapped arguments from overwriting the model
        raise InvalidArgumentError(f"the file to write must end in .tflite, and {destination} does not")
    network = load_source(source, arguments)
    if destination.exists() and destination.samefile(source):
        raise InvalidArgumentError(f"writing {destination} would overwrite the model")
    network.save(destination)
    print(f"{destination}: {len(network.graph.operators)} operators, {len(network.content) / 1e6:.1f} MB")
    for kind, indices in (("input", network.graph.inputs), ("output", network.graph.outputs)):
        for tensor in map(network.graph.tensors.__getitem__, indices):
            print(f"  {kind} {tensor.name!r}: {tensor.info.dtype} {list(tensor.info.shape)}")
    return 0

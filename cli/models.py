"""Reads the model that a command names, in any format."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from litekiln.analysis.session import Subject
from litekiln.graph.errors import InvalidArgumentError
from litekiln.graph.tensor import Shape
from litekiln.parsers import load_as_tflite

FORMATS = "a .tflite, ONNX, TensorFlow GraphDef or Caffe file"

_Item = TypeVar("_Item")


def add_model(parser: argparse.ArgumentParser, count: str | None = None) -> None:
    parser.usage = f"%(prog)s MODEL{'...' if count else ''} [OPTIONS]"
    parser.add_argument("model", type=Path, nargs=count, metavar="MODEL", help=FORMATS)
    parser.add_argument(
        "--signature", metavar="KEY", help="the signature to use (default: the first subgraph)"
    )
    add_reading(parser)


def add_reading(parser: argparse.ArgumentParser, *other_output_flags: str) -> None:
    group = parser.add_argument_group("reading the model")
    group.add_argument(
        "--input-shape",
        action="append",
        default=[],
        type=_shape,
        metavar="[NAME=]1,224,224,3",
        help="the shape of an input; repeat it for several. Only a .tflite that is run may go without names",
    )
    group.add_argument(
        "--output-name",
        *other_output_flags,
        action="append",
        metavar="NAME",
        help="a tensor to compute, in place of the model's own outputs; it may be repeated",
    )
    group.add_argument("--weights", type=Path, metavar="FILE", help="the .caffemodel of a .prototxt")


def _shape(text: str) -> tuple[str, Shape]:
    name, _, listed = text.rpartition("=")
    sizes = [size.strip() for size in listed.split(",")] if listed else []
    if not all(size.isdecimal() and int(size) < 2**31 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape, such as 1,224,224,3 or image=1,224,224,3")
    return name, tuple(map(int, sizes))


def read_subject(path: Path, arguments: argparse.Namespace) -> Subject:
    """A .tflite model is resized in its interpreter, as an app would do. Other formats are parsed to size."""
    shapes = arguments.input_shape
    parsed = {} if path.suffix.lower() == ".tflite" else {name: shape for name, shape in shapes if name}
    subject = Subject(
        load_as_tflite(path, parsed, arguments.output_name, arguments.weights), arguments.signature
    )
    return replace(subject, resized=by_position(subject, shapes, "--input-shape"))


def by_position(subject: Subject, items: list[tuple[str, _Item]], flag: str) -> dict[int, _Item]:
    """Each item goes to the input that it names. Those without a name go to the others, in order."""
    count = len(subject.inputs)
    named = [(subject.input_position(name), item) for name, item in items if name]
    if len(items) > count:
        raise InvalidArgumentError(f"{flag} gives {len(items)} inputs, but the model has {count}")
    if len(placed := dict(named)) < len(named):
        raise InvalidArgumentError(f"{flag} gives the same input twice")
    free = (position for position in range(count) if position not in placed)
    return placed | dict(zip(free, (item for name, item in items if not name), strict=False))

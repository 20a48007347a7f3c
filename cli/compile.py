"""litekiln compile: fills the cache, for a container image or a slow board."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import Interpreter, load_delegate

from litekiln import library_path
from litekiln.analysis.session import runtime_errors
from litekiln.analysis.subgraphs import Subgraph
from litekiln.cli.flags import add_delegate_options, delegate_options
from litekiln.cli.models import FORMATS
from litekiln.cli.terminal import progress
from litekiln.graph.errors import ExecutionError, InvalidArgumentError
from litekiln.kernels.cache import Cache
from litekiln.options import parse_options
from litekiln.parsers import load_as_tflite
from litekiln.partitioning.backends import compiling_only
from litekiln.plugin import observe

InputShapes = list[list[int]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help=FORMATS)
    parser.add_argument(
        "--shapes",
        action="append",
        type=_input_shapes,
        help="compile for these input shapes, such as 1,224,224,3:1,10; give it twice to cover every size",
    )
    add_delegate_options(parser)


def _input_shapes(text: str) -> InputShapes:
    return [[int(size) for size in shape.split(",") if size] for shape in text.split(":")]


def run(arguments: argparse.Namespace) -> int:
    options = delegate_options(arguments)
    parsed = parse_options(options)
    cache = Cache(parsed.cache_dir)
    cache.require_writable()
    for path in arguments.models:
        content = load_as_tflite(path)
        with runtime_errors(f"compile {path}"), compiling_only(), progress(f"compiling {path}"):
            backends = _compile(content, options, arguments.shapes or [None])
        if others := set(backends).difference(parsed.backends):
            raise ExecutionError(f"{path} could only be prepared for {', '.join(sorted(others))}")
        print(f"{path}: partitions compiled: {len(backends)}")
    print(f"{cache.directory} holds {cache.size() / 1e6:.1f} MB")
    return 0


def _compile(content: bytes, options: dict[str, str], all_shapes: list[InputShapes | None]) -> list[str]:
    """Returns the back end of each compiled partition.

    An application may start at any of the shapes, which then gets a program of its own, and go on to the
    others, which share a general one.
    """
    for first in range(len(all_shapes)):
        with observe() as observation:
            delegate = load_delegate(library_path(), options)
            interpreter = Interpreter(model_content=content, experimental_delegates=[delegate])
            for shapes in all_shapes[first:] + all_shapes[:first]:
                _allocate(interpreter, shapes)
    return [partition.variant.backend for partition in observation.partitions if partition.variant]


def _allocate(interpreter: Any, shapes: InputShapes | None) -> None:
    """Allocating prepares the partitions, and that compiles them."""
    if shapes is None:
        for key in interpreter.get_signature_list():
            Subgraph.of_signature(interpreter, key).allocate()
    else:
        details = interpreter.get_input_details()
        if len(shapes) != len(details):
            raise InvalidArgumentError(f"--shapes gives {len(shapes)} shapes for {len(details)} inputs")
        for detail, shape in zip(details, shapes, strict=True):
            interpreter.resize_tensor_input(detail["index"], shape)
    interpreter.allocate_tensors()

"""What the commands share: loading a model, with or without the delegate, and feeding it."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, load_delegate

from litekiln import library_path
from litekiln.graph.errors import ExecutionError, ParseError
from litekiln.graph.tensor import Array
from litekiln.options import TABLE, parse_options


def add_delegate_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("delegate options")
    for key, option in TABLE.items():
        summary = f"{option.metadata['meaning']} It takes {option.metadata['values'].description}."
        group.add_argument(f"--{key}", metavar="VALUE", help=summary)


def delegate_options(arguments: argparse.Namespace) -> dict[str, str]:
    given = {key: getattr(arguments, option.name) for key, option in TABLE.items()}
    options = {key: value for key, value in given.items() if value is not None}
    parse_options(options)
    return options


def read_tflite(path: Path) -> bytes:
    content = path.read_bytes()
    if content[4:8] != b"TFL3":
        raise ParseError(f"{path} is {'not a .tflite file' if content else 'empty'}")
    return content


@contextlib.contextmanager
def runtime_errors(action: str) -> Iterator[None]:
    """TfLite raises plain built-in exceptions."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise ExecutionError(f"cannot {action}: {error}") from error


def load(content: bytes, options: Mapping[str, str] | None, **arguments: Any) -> Any:
    """An allocated interpreter: with the delegate, or stock if `options` is None."""
    with runtime_errors("load the model"):
        delegates = [] if options is None else [load_delegate(library_path(), dict(options))]
        interpreter = Interpreter(model_content=content, experimental_delegates=delegates, **arguments)
        interpreter.allocate_tensors()
    return interpreter


def sample_inputs(interpreter: Any, seed: int = 0) -> list[Array]:
    """Noise: in [0, 1) for floats, over the whole range for quantized types, and 0 or 1 for indices."""
    generator, inputs = np.random.default_rng(seed), []
    for detail in interpreter.get_input_details():
        dtype, shape = np.dtype(detail["dtype"]), tuple(detail["shape"])
        if dtype.kind in "iu" and dtype.itemsize <= 2:
            values = generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
        else:
            values = generator.random(shape) if dtype.kind == "f" else generator.integers(0, 2, shape)
        inputs.append(np.array(values, dtype))
    return inputs


def infer(interpreter: Any, inputs: Sequence[Array]) -> list[Array]:
    with runtime_errors("run the model"):
        for detail, values in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(detail["index"], values)
        interpreter.invoke()
        return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]

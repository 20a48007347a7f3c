"""What the parsers share: reading the file, checking the arguments, and naming the file in errors."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from litekiln.graph.errors import (
    FileAccessError,
    InvalidArgumentError,
    ModelNotFoundError,
    ParseError,
    UnsupportedError,
)
from litekiln.graph.tensor import Shape

FilePath = str | os.PathLike[str]
InputShapes = Mapping[str, Sequence[int]] | None
OutputNames = Sequence[str] | None

_MAX_FILE_BYTES = 2**31 - 1  # the limit of protobuf and of FlatBuffers alike


@contextmanager
def naming(origin: FilePath) -> Iterator[None]:
    """Begin the message of any fault in a model with where the model came from."""
    try:
        yield
    except (ParseError, UnsupportedError) as error:
        raise ParseError(f"{os.fspath(origin)}: {error}") from error


def read_file(path: FilePath) -> bytes:
    try:
        if Path(path).stat().st_size > _MAX_FILE_BYTES:
            raise ParseError("the file is larger than 2 GiB")
        content = Path(path).read_bytes()
    except FileNotFoundError as error:
        raise ModelNotFoundError(f"{os.fspath(path)}: no such file") from error
    except OSError as error:
        raise FileAccessError(f"cannot read {os.fspath(path)}: {error.strerror}") from error
    if not content:
        raise ParseError("the file is empty")
    return content


def checked_shapes(input_shapes: InputShapes) -> dict[str, Shape]:
    shapes = {}
    for name, sizes in (input_shapes or {}).items():
        try:
            shapes[name] = tuple(map(operator.index, sizes))
        except TypeError:
            shapes[name] = (-1,)
        if min(shapes[name], default=0) < 0:
            raise InvalidArgumentError(
                f"the shape of {name!r} must be whole numbers from 0 up, not {sizes!r}"
            )
    return shapes


def checked_outputs(requested_outputs: OutputNames) -> OutputNames:
    return [requested_outputs] if isinstance(requested_outputs, str) else requested_outputs

"""The base of the three parsers whose formats are protocol buffers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from litekiln.graph.errors import ParseError
from litekiln.graph.writer import pack_model
from litekiln.parsers.network import Network
from litekiln.parsers.parser import (
    FilePath,
    InputShapes,
    OutputNames,
    checked_outputs,
    checked_shapes,
    naming,
    read_file,
)
from litekiln.parsers.source import SourceGraph, Translator
from litekiln.parsers.translation import translate

_MAX_QUOTED = 200  # protobuf quotes the whole line at fault, which may hold megabytes of weights


def parse_binary(content: bytes, message: Any) -> Any:
    try:
        message.ParseFromString(content)
    except (DecodeError, UnicodeDecodeError) as error:
        raise ParseError(f"not a binary {message.DESCRIPTOR.name}; is it truncated, or text?") from error
    return message


def parse_text(text: str, message: Any, *, skip_unknown: bool) -> Any:
    try:
        return text_format.Merge(text, message, allow_unknown_field=skip_unknown)
    except (text_format.Error, ValueError, RecursionError) as error:
        said = str(error)
        said = (
            said
            if len(said) <= _MAX_QUOTED
            else f"{said[: _MAX_QUOTED // 2]} ... {said[-_MAX_QUOTED // 2 :]}"
        )
        raise ParseError(f"not a {message.DESCRIPTOR.name} in text form: {said!r}") from error


def read_text(path: FilePath) -> str:
    # Data is escaped in these formats, so a byte that is not UTF-8 can only be in a comment or a name.
    return "\n".join(read_file(path).decode("utf-8-sig", errors="replace").splitlines())


class ProtobufParser(ABC):
    """`input_shapes` maps input names to shapes, and overrides the file's. `requested_outputs` names any
    tensors; only what they depend on is translated. Both are optional where the file says enough."""

    _translators: ClassVar[Mapping[str, Translator]]

    @abstractmethod
    def _from_binary(self, content: bytes, path: Path) -> SourceGraph: ...

    @abstractmethod
    def _from_text(self, text: str, path: Path | None) -> SourceGraph: ...

    def create_network_from_binary_file(
        self, path: FilePath, input_shapes: InputShapes = None, requested_outputs: OutputNames = None
    ) -> Network:
        return self._create(
            path, lambda: self._from_binary(read_file(path), Path(path)), input_shapes, requested_outputs
        )

    def create_network_from_text_file(
        self, path: FilePath, input_shapes: InputShapes = None, requested_outputs: OutputNames = None
    ) -> Network:
        return self._create(
            path, lambda: self._from_text(read_text(path), Path(path)), input_shapes, requested_outputs
        )

    def create_network_from_string(
        self, text: str, input_shapes: InputShapes = None, requested_outputs: OutputNames = None
    ) -> Network:
        """Parse a model in protobuf's text format."""
        text = text.removeprefix("\ufeff")
        return self._create("<string>", lambda: self._from_text(text, None), input_shapes, requested_outputs)

    def _create(
        self, origin: FilePath, read: Callable[[], SourceGraph], shapes: InputShapes, outputs: OutputNames
    ) -> Network:
        input_shapes = checked_shapes(shapes)
        with naming(origin):
            # Neither the source nor the graph is given a name, so that each is freed after its step.
            packed = pack_model(translate(read(), self._translators, input_shapes, checked_outputs(outputs)))
        return Network(bytes(packed))

"""A source model in a form common to all formats, and what a translator sees of one node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from litekiln.graph.errors import ParseError, UnsupportedError
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import Array, DType
from litekiln.parsers.builder.control_flow import imported
from litekiln.parsers.builder.draft import Draft
from litekiln.parsers.builder.extents import Extent, FreeAxisError
from litekiln.parsers.builder.indexing import extents_of
from litekiln.parsers.builder.value import Value, apply

_T = TypeVar("_T")
_REQUIRED: Any = object()


@dataclass(frozen=True, eq=False)
class SourceNode:
    name: str
    operator: str
    inputs: Sequence[str]  # tensor names; "" for an optional one that is left out
    outputs: Sequence[str]
    # Called only if the node is needed, so that a node which cannot be read does no harm elsewhere.
    attributes: Callable[[], dict[str, Any]]
    bodies: Sequence[SourceGraph] = ()  # its branches or its loop's body, which are among its attributes too
    captures: Sequence[str] = ()  # the tensors of enclosing graphs that those read

    @property
    def reads(self) -> list[str]:
        return [name for name in (*self.inputs, *self.captures) if name]


@dataclass(frozen=True)
class SourceInput:
    dtype: DType
    shape: Sequence[int | None] | None  # None stands for a free axis, or for an unknown rank


@dataclass(eq=False)
class SourceGraph:
    nodes: list[SourceNode] = field(default_factory=list)
    inputs: dict[str, SourceInput] = field(default_factory=dict)
    constants: dict[str, Callable[[], Array]] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)  # for when the caller names none
    aliases: dict[str, str] = field(default_factory=dict)  # other names by which a caller may know a tensor
    version: int = 0  # of the format's operator set
    types: dict[str, DType] = field(default_factory=dict)  # of the tensors for which the file states one


# Translates a graph in a draft, given the values of its inputs and of what it reads from enclosing graphs.
GraphTranslator = Callable[[SourceGraph, Draft, Mapping[str, Value]], list[Value]]


class Node:
    """A node's operands and attributes. It notes which attributes are read, so that none is ever ignored."""

    def __init__(
        self,
        source: SourceNode,
        values: Mapping[str, Value],
        draft: Draft,
        version: int,
        translate_graph: GraphTranslator,
    ) -> None:
        inputs = [values[name] if name else None for name in source.inputs]
        self.source, self._translate_graph = source, translate_graph
        self._captured = {name: values[name] for name in source.captures}
        self.operator, self.output_count = source.operator, len(source.outputs)
        self.draft, self.version = draft, version
        self._inputs, self._attributes = inputs, source.attributes()
        self.unread = set(self._attributes)
        self.unread_inputs = {position for position, value in enumerate(inputs) if value}

    def optional(self, position: int) -> Value | None:
        self.unread_inputs.discard(position)
        return self._inputs[position] if position < len(self._inputs) else None

    def input(self, position: int = 0) -> Value:
        value = self.optional(position)
        if value is None:
            raise ParseError(f"input {position} is missing")
        return value

    def inputs(self) -> list[Value]:
        return [self.input(position) for position in range(len(self._inputs) or 1)]

    def inputs_from(self, first: int) -> list[Value]:
        return [self.input(position) for position in range(first, len(self._inputs))]

    def replace_input(self, position: int, value: Value) -> None:
        self._inputs[position] = value

    def call(self, graph: SourceGraph, draft: Draft, arguments: Sequence[Value] = ()) -> list[Value]:
        """The outputs of one of the node's graphs, translated in its own draft or in a child of that."""
        check(
            len(arguments) == len(graph.inputs),
            f"its graph takes {len(graph.inputs)} inputs, not {len(arguments)}",
        )
        captured = {name: imported(draft, value) for name, value in self._captured.items()}
        return self._translate_graph(graph, draft, captured | dict(zip(graph.inputs, arguments, strict=True)))

    def data(self, position: int) -> Array:
        """The values of an input that must be known when the model is converted."""
        data = self.input(position).data
        if data is None:
            kind = UnsupportedError if self.input(position).sizes is None else FreeAxisError
            raise kind(f"input {position} must be a constant, or follow from fixed input shapes")
        return data

    def extents(self, position: int) -> list[Extent]:
        """The integers of an input that gives sizes or bounds, and may be computed at run time."""
        return extents_of(self.input(position))

    def extent(self, position: int) -> Extent:
        extents = self.extents(position)
        check(len(extents) == 1, f"input {position} must be one number, not {len(extents)}")
        return extents[0]

    def numbers(self, position: int) -> list[Any]:
        return list(self.data(position).reshape(-1).tolist())

    def number(self, position: int) -> Any:
        return self.data(position).item()

    def constant(self, data: ArrayLike, dtype: DType | None = None) -> Value:
        return Value.constant(self.draft, np.asarray(data, dtype.numpy if dtype else None))

    def has(self, name: str) -> bool:
        return name in self._attributes

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(name)
        if default is _REQUIRED and not self.has(name):
            raise ParseError(f"attribute {name!r} is missing")
        return self._attributes.get(name, default)

    def choose(self, name: str, meanings: Mapping[Any, _T], default: Any = _REQUIRED) -> _T:
        """What the attribute's value means, if it is one of those that are supported."""
        value = self.get(name, default)
        if value not in meanings:
            supported = ", ".join(map(repr, meanings))
            raise UnsupportedError(f"attribute {name!r} is {value!r}; supported: {supported}")
        return meanings[value]

    def require(self, name: str, value: Any) -> None:
        """Refuse the attribute with anything but its default value."""
        self.choose(name, {value: None}, value)

    def ignore(self, *names: str) -> None:
        """Pass over attributes that cannot change the result of an inference."""
        self.unread.difference_update(names)


Translator = Callable[[Node], Value | Sequence[Value]]


def elementwise(code: str, count: int) -> Translator:
    """The translator of an operator that is one of TfLite's elementwise ones under another name."""
    return lambda node: apply(code, *map(node.input, range(count)))


def unary(function: Callable[[Value], Value]) -> Translator:
    return lambda node: function(node.input())

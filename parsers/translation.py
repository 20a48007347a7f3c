"""Translate the part of a source graph that the wanted outputs need into a TfLite model."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from litekiln.graph.errors import ParseError, UnsupportedError
from litekiln.graph.model import Model, Signature
from litekiln.graph.tensor import DType, Shape
from litekiln.parsers.blame import blaming, is_caused_by, no_remedy
from litekiln.parsers.builder.draft import STORABLE, Draft, check_size
from litekiln.parsers.builder.extents import FreeAxisError, unknown_size
from litekiln.parsers.builder.finishing import finish
from litekiln.parsers.builder.value import Value, cast
from litekiln.parsers.names import unknown_name
from litekiln.parsers.selection import advice, ancestors, check_supported, resolve_outputs, tensor_names
from litekiln.parsers.source import Node, SourceGraph, SourceInput, SourceNode, Translator

Inputs = Mapping[str, SourceInput]

_logger = logging.getLogger("litekiln")


def translate(
    source: SourceGraph,
    translators: Mapping[str, Translator],
    input_shapes: Mapping[str, Shape],
    requested_outputs: Sequence[str] | None,
) -> Model:
    outputs = resolve_outputs(source, requested_outputs)
    inputs = _inputs(source, input_shapes)
    nodes = ancestors(source, outputs.values(), inputs)
    if requested_outputs or inputs.keys() != source.inputs.keys():  # the model is cut
        needed = {*outputs.values(), *[name for node in nodes for name in node.reads]}
        inputs = {name: declared for name, declared in inputs.items() if name in needed}
    check_supported(nodes, translators, inputs)
    convert = partial(_with_required_sizes, partial(_convert, source, translators, nodes, outputs))
    try:
        return convert(inputs)
    except ParseError as error:
        single = {name: _with_single_batch(declared) for name, declared in inputs.items()}
        if single == inputs:
            raise
        reason = str(error).partition("; ")[0]
    model = convert(single)
    _logger.warning("the first axis of each input is fixed at 1, because of %s", reason)
    return model


def _with_required_sizes(convert: Callable[[Draft, Inputs], Model], inputs: Inputs) -> Model:
    """Convert again once a free axis turns out to allow only one size, as an image's channels do."""
    while True:
        draft = Draft()
        try:
            model = convert(draft, inputs)
        except ParseError:
            if _narrowed(inputs, draft) == inputs:
                raise
        else:
            if _narrowed(inputs, draft) == inputs:
                return model
            del model  # so that the weights are not held twice
        inputs = _narrowed(inputs, draft)


def _narrowed(inputs: Inputs, draft: Draft) -> Inputs:
    narrowed = dict(inputs)
    for (name, declared), index in zip(inputs.items(), draft.builder.graph.inputs, strict=False):
        if extents := draft.free_shapes.get(index):
            sizes = [size if isinstance(size, int) else draft.required_size(size) for size in extents]
            narrowed[name] = replace(declared, shape=sizes)
    return narrowed


def _convert(
    source: SourceGraph,
    translators: Mapping[str, Translator],
    nodes: Sequence[SourceNode],
    outputs: Mapping[str, str],
    draft: Draft,
    inputs: Inputs,
) -> Model:
    values = {}
    for name, declared in inputs.items():
        with blaming(f"input {name!r}"):
            values[name] = _add_input(draft, name, declared)

    def remedy(error: Exception, node: SourceNode | None = None) -> str:
        free = [name for name, declared in inputs.items() if None in (declared.shape or ())]
        if free and is_caused_by(error, FreeAxisError):
            return f"; fix the free axes of {', '.join(map(repr, free))} with --input-shape"
        return advice(nodes, [node], inputs) if node else ""

    # NumPy is only folding constants here, and infinities among them are the model's business.
    with np.errstate(all="ignore"):
        _Walk(translators, source, draft, values).run(nodes, list(outputs.values()), remedy)
        for name, tensor in outputs.items():
            with blaming(f"output {name!r}", remedy):
                _add_output(draft, name, values[tensor], source.types.get(tensor))
        values.clear()
        with blaming("the model", remedy):
            graphs = finish(draft)
    main = graphs[0]
    named = ({main.tensors[index].name: index for index in group} for group in (main.inputs, main.outputs))
    return Model(graphs, [Signature("serving_default", 0, *named)])


def _inputs(source: SourceGraph, given: Mapping[str, Shape]) -> dict[str, SourceInput]:
    """The model's inputs with the caller's shapes. An inner tensor that is given a shape becomes one too."""
    inputs, tensors = dict(source.inputs), tensor_names(source)
    for name, shape in given.items():
        if name not in tensors:
            raise ParseError(unknown_name("input", name, source.inputs))
        tensor = name if name in source.inputs else tensors[name]
        declared = source.inputs.get(tensor) or SourceInput(source.types.get(tensor, DType.FLOAT32), None)
        if declared.shape is not None and len(declared.shape) != len(shape):
            spelled = ", ".join("?" if size is None else str(size) for size in declared.shape)
            raise ParseError(
                f"input {name!r}: the file gives it the shape [{spelled}], "
                f"which has another rank than {list(shape)}"
            )
        inputs[tensor] = replace(declared, shape=list(shape))
    return inputs


def _with_single_batch(declared: SourceInput) -> SourceInput:
    if not declared.shape or len(declared.shape) < 2 or declared.shape[0] is not None:
        return declared
    return replace(declared, shape=[1, *declared.shape[1:]])


def _add_input(draft: Draft, name: str, declared: SourceInput) -> Value:
    if declared.dtype not in STORABLE:
        kind = (
            "a sequence, or of an element type"
            if declared.dtype is DType.OTHER
            else f"{declared.dtype}, a type"
        )
        raise UnsupportedError(f"it is {kind} that is not supported")
    if declared.shape is None:
        raise ParseError("the file gives it no shape; supply one in input_shapes (--input-shape)")
    shape = [unknown_size() if size is None else size for size in declared.shape]
    check_size(shape)
    return Value.tensor(draft, draft.input(name, shape, declared.dtype))


def _add_output(draft: Draft, name: str, value: Value, declared: DType | None) -> None:
    if declared is DType.FLOAT16 and value.dtype is DType.FLOAT32:
        value = cast(value, declared)
    draft.scope, tensors = name, draft.builder.graph.tensors
    index = draft.add_output(value.stored(), value.shape)
    tensors[index] = replace(tensors[index], name=name)


def _widened(value: Value) -> Value:
    """float16 is only stored; all arithmetic on it is in float32."""
    if value.dtype is not DType.FLOAT16:
        return value
    value.draft.family.has_halves |= value.data is not None
    return cast(value, DType.FLOAT32)


@dataclass
class _Walk:
    """Translates the nodes of one graph, and adds their outputs to `values`."""

    translators: Mapping[str, Translator]
    source: SourceGraph
    draft: Draft
    values: dict[str, Value]
    _operands: dict[str, Value] = field(default_factory=dict)  # the values as translators see them

    def run(
        self, nodes: Sequence[SourceNode], outputs: Sequence[str], remedy: Callable[..., str] = no_remedy
    ) -> None:
        needed = {*outputs, *[name for node in nodes for name in node.reads]}
        for name, read in self.source.constants.items():
            if name in needed and name not in self.values:
                with blaming(f"constant {name!r}"):
                    self.values[name] = _widened(Value.constant(self.draft, read()))
        for node in nodes:
            with blaming(f"node {node.name!r} ({node.operator})", partial(remedy, node=node)):
                self._translate_node(node, needed)

    def _translate_node(self, source: SourceNode, needed: set[str]) -> None:
        self.draft.scope = source.name
        for name in source.reads:
            if name not in self._operands:
                self._operands[name] = _widened(self.values[name])
        node = Node(source, self._operands, self.draft, self.source.version, self._translate_graph)
        result = self.translators[source.operator](node)
        if node.unread:
            raise UnsupportedError(f"unsupported attributes: {', '.join(sorted(map(repr, node.unread)))}")
        if node.unread_inputs:
            raise UnsupportedError(f"input {min(node.unread_inputs)} is not expected")
        for name, value in zip(
            source.outputs, [result] if isinstance(result, Value) else result, strict=False
        ):
            self.values.setdefault(name, value)  # the caller may have made one of the outputs an input
        for position, name in enumerate(source.outputs):
            if name and name in needed and name not in self.values:
                raise UnsupportedError(f"its output {position} is not supported")

    def _translate_graph(self, graph: SourceGraph, draft: Draft, given: Mapping[str, Value]) -> list[Value]:
        values = {name: value for name, value in given.items() if name not in graph.constants}
        nodes = ancestors(graph, graph.outputs, values)
        check_supported(nodes, self.translators, ())
        _Walk(self.translators, graph, draft, values).run(nodes, graph.outputs)
        return [_widened(values[name]) for name in graph.outputs]

"""Functions: a model's own, and the standard operators that ONNX defines by other operators."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Iterator
from typing import Any

from onnx import FunctionProto, ModelProto, NodeProto, TypeProto, checker, defs, helper, inliner

from litekiln.graph.errors import ParseError, UnsupportedError
from litekiln.parsers.builder.extents import Size
from litekiln.parsers.builder.value import Value
from litekiln.parsers.onnx.graphs import source_graph
from litekiln.parsers.source import Node, Translator

_DEFINED = """
AffineGrid Attention Bernoulli BlackmanWindow HammingWindow HannWindow MeanVarianceNormalization
NegativeLogLikelihoodLoss RotaryEmbedding Shrink SoftmaxCrossEntropyLoss
"""
_OWN_DOMAIN = "litekiln"


def inlined(model: ModelProto) -> ModelProto:
    """The model with the bodies of its functions in place of the calls."""
    if not model.functions:
        return model
    _check_not_recursive(model)
    _add_default_attributes(model)
    try:
        return inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, checker.ValidationError) as error:
        raise ParseError(f"its functions cannot be inlined: {error}") from error


def _all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g.node)


def _check_not_recursive(model: ModelProto) -> None:
    """Older inliners would overflow the stack."""
    calls = {
        (function.domain, function.name): {(node.domain, node.op_type) for node in _all_nodes(function.node)}
        for function in model.functions
    }
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError as error:
        raise ParseError(f"its function {error.args[1][0][1]!r} calls itself") from None


def _add_default_attributes(model: ModelProto) -> None:
    """Give each call the function's default attributes, which the inliner would drop."""
    functions = {(item.domain, item.name, item.overload): item for item in model.functions}
    for nodes in (model.graph.node, *[function.node for function in model.functions]):
        for node in _all_nodes(nodes):
            if function := functions.get((node.domain, node.op_type, node.overload)):
                given = {attribute.name for attribute in node.attribute}
                node.attribute.extend(item for item in function.attribute_proto if item.name not in given)


def _type_of(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    shape = [None if isinstance(size, Size) else size for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype.numpy), shape)


def _definition(schema: Any, call: NodeProto, operands: list[Value | None]) -> FunctionProto:
    if schema.has_context_dependent_function:
        types = [_type_of(value).SerializeToString() for value in operands]
        try:
            content = schema.get_context_dependent_function(call.SerializeToString(), types)
        except RuntimeError as error:
            raise ParseError(f"ONNX cannot expand it: {error}") from error
        function = FunctionProto.FromString(content)
    else:
        function = schema.function_body
    if not function.node:
        raise UnsupportedError("ONNX does not define it for these inputs and attributes")
    function.domain, function.name = _OWN_DOMAIN, call.op_type
    return function


def _by_definition(node: Node) -> list[Value]:
    """Translate the operators by which the installed `onnx` package defines this one."""
    try:
        schema = defs.get_schema(node.operator, node.version)
    except defs.SchemaError as error:
        raise UnsupportedError(
            f"the installed onnx package does not have it in opset {node.version}"
        ) from error
    operands = [node.optional(position) for position in range(len(node.source.inputs))]
    inputs = [f"input {position}" if value else "" for position, value in enumerate(operands)]
    outputs = [f"output {position}" if name else "" for position, name in enumerate(node.source.outputs)]
    given = {name: node.get(name) for name in schema.attributes if node.has(name)}
    call = helper.make_node(node.operator, inputs, outputs, **given)
    call.attribute.extend(
        attribute.default_value
        for name, attribute in schema.attributes.items()
        if name not in given and attribute.default_value.type
    )
    function = _definition(schema, call, operands)
    call.domain = _OWN_DOMAIN
    ends = (
        [helper.make_empty_tensor_value_info(name) for name in names if name] for names in (inputs, outputs)
    )
    opsets = [*function.opset_import, helper.make_opsetid(_OWN_DOMAIN, 1)]
    graph = helper.make_graph([call], node.operator, next(ends), next(ends))
    model = inlined(helper.make_model(graph, functions=[function], opset_imports=opsets))
    version = max(entry.version for entry in opsets)
    results = node.call(source_graph(model.graph, version, None), node.draft, list(filter(None, operands)))
    # An output that is left out is never read, so any value will do in its place.
    return [
        results[max(0, len(list(filter(None, outputs[: place + 1]))) - 1)] for place in range(len(outputs))
    ]


TRANSLATORS: dict[str, Translator] = dict.fromkeys(_DEFINED.split(), _by_definition)

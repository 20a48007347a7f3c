"""Keep infinities where a model looks for them.

TfLite's ADD and REDUCE_MAX turn an infinity into the largest float. That is harmless before a softmax, where
most infinite masks end. It is mended only where the result reaches an output or a comparison with infinity.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from litekiln.graph.model import Graph, Operator
from litekiln.graph.pruning import live_operators
from litekiln.graph.tensor import DType
from litekiln.parsers.builder.arithmetic import is_infinite
from litekiln.parsers.builder.draft import Draft
from litekiln.parsers.builder.value import Value, apply

_CLAMPING = ("ADD", "REDUCE_MAX")
_PASSING_ON = {
    *_CLAMPING,
    *("ABS", "BROADCAST_TO", "CAST", "CONCATENATION", "GATHER", "PAD", "PADV2", "RESHAPE", "SELECT_V2"),
    *("SLICE", "STRIDED_SLICE", "TILE", "TRANSPOSE"),
}


def keep_infinities(draft: Draft) -> None:
    graph = draft.builder.graph
    operators = live_operators(graph)
    passing = [operator for operator in operators if operator.code in _PASSING_ON]
    constants = {
        index
        for operator in operators
        if operator.code in _PASSING_ON or operator.code == "EQUAL"
        for index in operator.inputs
        if _holds_infinity(graph, index)
    }
    comparisons = [item for item in operators if item.code == "EQUAL" and constants.intersection(item.inputs)]
    compared = {index for operator in comparisons for index in operator.inputs}
    # A constant mask is the sign that a model works with infinities; an input may be one if it is compared.
    mended = _between(passing, constants, graph.outputs) | _between(
        passing, {*constants, *graph.inputs}, compared
    )
    graph.operators = []
    for operator in operators:
        if operator in mended and draft.dtype(operator.outputs[0]) is DType.FLOAT32:
            _mend(draft, operator)
        else:
            graph.operators.append(operator)


def _holds_infinity(graph: Graph, index: int) -> bool:
    data = graph.tensors[index].data
    return data is not None and data.dtype.kind == "f" and bool(np.isinf(data).any())


def _between(
    operators: Sequence[Operator], sources: Collection[int], sinks: Collection[int]
) -> set[Operator]:
    """The clamping operators on the way from a source to a sink."""
    reached, needed = set(sources), set(sinks)
    for operator in operators:
        if reached.intersection(operator.inputs):
            reached.update(operator.outputs)
    for operator in reversed(operators):
        if needed.intersection(operator.outputs):
            needed.update(operator.inputs)
    both = reached & needed
    return {operator for operator in operators if operator.code in _CLAMPING and operator.outputs[0] in both}


def _mend(draft: Draft, operator: Operator) -> None:
    """Emit the operator, and then those that put the infinities back."""
    graph, shape = draft.builder.graph, draft.shape(operator.outputs[0])
    result = Value.tensor(
        draft, draft.emit(operator.code, operator.inputs, shapes=[shape], **operator.options)
    )
    if operator.code == "ADD":
        for index in operator.inputs:
            addend = Value.tensor(draft, index)
            result = apply("SELECT_V2", is_infinite(addend), addend, result)
    else:
        is_lowest = apply("EQUAL", Value.tensor(draft, operator.inputs[0]), -np.inf)
        inputs = [is_lowest.index, operator.inputs[1]]
        is_void = Value.tensor(draft, draft.emit("REDUCE_ALL", inputs, shapes=[shape], **operator.options))
        result = apply("SELECT_V2", is_void, result.like(-np.inf), result)
    graph.operators[-1] = replace(graph.operators[-1], outputs=operator.outputs)

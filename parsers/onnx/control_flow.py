"""ONNX's If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litekiln.graph.errors import LayerValidationError, ParseError, UnsupportedError
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.blame import is_caused_by
from litekiln.parsers.builder.control_flow import Step, branch, imported, repeat
from litekiln.parsers.builder.draft import Draft
from litekiln.parsers.builder.extents import LARGEST, maximum
from litekiln.parsers.builder.indexing import gather
from litekiln.parsers.builder.movement import move_axis
from litekiln.parsers.builder.slicing import reverse
from litekiln.parsers.builder.value import Value, apply, cast, checked
from litekiln.parsers.source import Node, SourceGraph, Translator


def _if(node: Node) -> list[Value]:
    condition, graphs = node.input(), [node.get("then_branch"), node.get("else_branch")]
    if condition.data is not None:
        return node.call(graphs[0 if condition.data.item() else 1], node.draft)
    drafts = [Draft(node.draft), Draft(node.draft)]
    chosen, other = map(_branch_outputs, [node] * 2, graphs, drafts)
    if chosen is None and other is None:
        return node.call(graphs[0], node.draft)  # which raises the reason
    if other is None or (chosen and chosen[0].rank < other[0].rank and _only_squeezes(graphs[0])):
        return [checked(value, condition) for value in node.call(graphs[0], node.draft)]
    if chosen is None:
        return [checked(value, apply("LOGICAL_NOT", condition)) for value in node.call(graphs[1], node.draft)]
    return branch(condition, chosen, other, drafts)


def _branch_outputs(node: Node, graph: SourceGraph, draft: Draft) -> list[Value] | None:
    """None if the branch's shapes disagree, so that any inference which took it would fail."""
    assumptions = set(draft.family.zeros), set(draft.family.naturals)
    try:
        return node.call(graph, draft)
    except ParseError as error:
        if not is_caused_by(error, LayerValidationError):
            raise
    draft.family.zeros, draft.family.naturals = assumptions
    return None


def _only_squeezes(graph: SourceGraph) -> bool:
    """PyTorch exports `squeeze` of a free axis as an If. TfLite fixes the rank, so the axis must be 1."""
    return [node.operator for node in graph.nodes if node.operator != "Constant"] == ["Squeeze"]


def _loop(node: Node) -> list[Value]:
    count = maximum(node.extent(0), 0) if node.optional(0) else LARGEST
    starts, states, graph = node.optional(1), node.inputs_from(2), node.get("body")
    check(starts or node.optional(0), "it has neither a trip count nor a condition, and would never end")

    def body(draft: Draft, number: Value, before: Sequence[Value]) -> Step:
        arguments = [cast(number, DType.INT64), Value.constant(draft, np.True_), *before]
        continues, *results = node.call(graph, draft, arguments)
        return Step(results[: len(before)], results[len(before) :], continues)

    return repeat(node.draft, min(count, LARGEST) if isinstance(count, int) else count, states, body, starts)


def _oriented(value: Value, is_reversed: int) -> Value:
    return reverse(value, 0) if is_reversed else value


def _scan(node: Node) -> list[Value]:
    if node.version < 9:
        raise UnsupportedError("the batched Scan of opset 8 is not supported")
    inputs, graph, scanned = node.inputs(), node.get("body"), node.get("num_scan_inputs")
    states = inputs[:-scanned]
    axes, directions = (node.get(f"scan_input_{name}", [0] * scanned) for name in ("axes", "directions"))
    sequences = [
        _oriented(move_axis(value, axis, 0), direction)
        for value, axis, direction in zip(inputs[-scanned:], axes, directions, strict=True)
    ]

    def body(draft: Draft, number: Value, before: Sequence[Value]) -> Step:
        elements = [gather(imported(draft, sequence), number, 0) for sequence in sequences]
        results = node.call(graph, draft, [*before, *elements])
        return Step(results[: len(before)], results[len(before) :])

    results = repeat(node.draft, sequences[0].shape[0], states, body)
    stacks = results[len(states) :]
    axes, directions = (node.get(f"scan_output_{name}", [0] * len(stacks)) for name in ("axes", "directions"))
    return results[: len(states)] + [
        move_axis(_oriented(value, direction), 0, axis)
        for value, axis, direction in zip(stacks, axes, directions, strict=True)
    ]


TRANSLATORS: dict[str, Translator] = {"If": _if, "Loop": _loop, "Scan": _scan}

"""ONNX's operators that read or write elements by their positions."""

from __future__ import annotations

from litekiln.graph.tensor import DType
from litekiln.parsers.builder import indexing, scattering
from litekiln.parsers.builder.indexing import counting, gather, true_positions, wrap_negative
from litekiln.parsers.builder.movement import along_axis, merge_axes, squeeze, transpose, unsqueeze
from litekiln.parsers.builder.value import Value, apply, cast
from litekiln.parsers.source import Node, Translator

_REDUCTIONS = {"none": None, "add": "ADD", "mul": "MUL", "max": "MAXIMUM", "min": "MINIMUM"}


def _scatter_elements(node: Node) -> Value:
    code = node.choose("reduction", _REDUCTIONS, "none")
    return scattering.scatter_elements(node.input(0), node.input(1), node.input(2), node.get("axis", 0), code)


def _scatter_tuples(node: Node) -> Value:
    code = node.choose("reduction", _REDUCTIONS, "none")
    return scattering.scatter_tuples(node.input(0), node.input(1), node.input(2), code)


def _non_zero(node: Node) -> Value:
    value = node.input()
    return transpose(
        true_positions(value if value.dtype is DType.BOOL else apply("NOT_EQUAL", value, 0)), [1, 0]
    )


def _compress(node: Node) -> Value:
    value = node.input() if node.has("axis") else merge_axes(node.input(), 0, node.input().rank)
    return gather(value, squeeze(true_positions(node.input(1)), [1]), node.get("axis", 0))


def _one_hot(node: Node) -> Value:
    (depth,), axis = indexing.extents_of(cast(node.input(1), DType.INT64)), node.get("axis", -1)
    positions = unsqueeze(wrap_negative(cast(node.input(), DType.INT64), depth), [axis])
    classes = along_axis(counting(node.draft, depth, DType.INT64), positions.rank, axis)
    off, on = (gather(node.input(2), node.constant(place), 0) for place in (0, 1))
    return apply("SELECT_V2", apply("EQUAL", positions, classes), on, off)


TRANSLATORS: dict[str, Translator] = {
    "Compress": _compress,
    "Gather": lambda node: indexing.gather_from_either_end(node.input(0), node.input(1), node.get("axis", 0)),
    "GatherElements": lambda node: indexing.gather_elements(
        node.input(0), node.input(1), node.get("axis", 0)
    ),
    "GatherND": lambda node: indexing.gather_tuples(node.input(0), node.input(1), node.get("batch_dims", 0)),
    "NonZero": _non_zero,
    "OneHot": _one_hot,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_tuples,
}

"""Comparisons, the logical operators, and selection by their results."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

from litekiln.graph.tensor import DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import BOOL, Expr, equal, not_equal, select
from litekiln.kernels.ir.indexing import Indices, load_broadcast
from litekiln.kernels.ir.requantize import Requantization, requantize
from litekiln.lowering.elementwise import FLOATS, INTEGERS, Rule, family, ignoring_node
from litekiln.lowering.node import Node, Support, require
from litekiln.lowering.quantized import QUANTIZED, on_common_scale, require_same_type

Compare = Callable[[Expr, Expr], Expr]
_NUMBERS = (*FLOATS, *INTEGERS, DType.INT16)


def _compare_quantized(compare: Compare, node: Node, left: Expr, right: Expr) -> Expr:
    first, second = node.inputs
    is_alike = first.quantization == second.quantization
    if first.dtype is DType.INT16:
        if not is_alike:
            left, right, _ = on_common_scale(node, (left, right), 14)
        return compare(left, right)
    # TfLite rounds 8-bit operands to 256ths of a real unit, which merges the values of a finer scale.
    require(max(first.scale, second.scale) < 1, "the scales of 8-bit inputs must be less than 1")
    if is_alike and first.scale >= 2 / 256:
        return compare(left, right)
    return compare(
        requantize((left - first.zero_point) << 8, Requantization.of(first.scale)),
        requantize((right - second.zero_point) << 8, Requantization.of(second.scale)),
    )


def _comparison(compare: Compare, *other_types: DType) -> Rule:
    plain_types = *_NUMBERS, *other_types
    quantized = partial(_compare_quantized, compare)
    return Rule(ignoring_node(compare), plain_types, quantized, QUANTIZED, "8-bit scales below 1")


PREDICATES = {
    "EQUAL": _comparison(equal, BOOL),
    "NOT_EQUAL": _comparison(not_equal, BOOL),
    "LESS": _comparison(operator.lt),
    "LESS_EQUAL": _comparison(operator.le),
    "GREATER": _comparison(operator.gt),
    "GREATER_EQUAL": _comparison(operator.ge),
    "LOGICAL_AND": Rule(ignoring_node(operator.and_), (BOOL,)),
    "LOGICAL_OR": Rule(ignoring_node(operator.or_), (BOOL,)),
    "LOGICAL_NOT": Rule(ignoring_node(operator.invert), (BOOL,)),
}


def validate_select_operator(node: Node) -> Buffer:
    condition, *sides = node.inputs
    output = node.output
    require(condition.dtype is BOOL, f"the condition must be bool, not {condition.dtype}")
    require_same_type(*sides, output)
    require(output.dtype is not DType.INT4, "int4 operands are not supported")
    picks_rows = node.operator.code == "SELECT" and len(condition.shape) == 1

    def element(at: Indices) -> Expr:
        chosen = load_broadcast(condition.buffer, at[:1] if picks_rows else at)
        return select(chosen, *(load_broadcast(side.buffer, at) for side in sides))

    return node.build.map(output.shape, output.dtype, element)


_SELECT = Support(validate_select_operator, "all")
OPERATORS = family(PREDICATES, BOOL) | {"SELECT": _SELECT, "SELECT_V2": _SELECT}

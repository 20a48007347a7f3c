"""Comparisons, the logical operators, and selection by their results."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

from litekiln.graph.tensor import DType
from litekiln.kernels.buffer import Buffer
from litekiln.kernels.expression import BOOL, Expr, equal, not_equal, select
from litekiln.kernels.indexing import Indices, load_broadcast
from litekiln.kernels.requantize import Requantization, requantize
from litekiln.operators.elementwise import FLOATS, INTEGERS, Rule, family, ignoring_node
from litekiln.operators.node import Node, Support, require
from litekiln.operators.quantized import EIGHT_BIT, QUANTIZED, require_same_type

Compare = Callable[[Expr, Expr], Expr]
_NUMBERS = (*FLOATS, *INTEGERS)


def _compare_quantized(compare: Compare, node: Node, *values: Expr) -> Expr:
    """TfLite compares real values that it has rounded to 256ths."""
    first, second = node.inputs
    require(max(first.scale, second.scale) < 1, "the inputs' scales must be less than 1")
    if first.quantization == second.quantization and first.scale >= 2 / 256:  # that rounding keeps the order
        return compare(*values)
    return compare(
        *(
            requantize((value - operand.zero_point) << 8, Requantization.of(operand.scale))
            for value, operand in zip(values, node.inputs, strict=True)
        )
    )


def _comparison(compare: Compare, plain: tuple[DType, ...], quantized: tuple[DType, ...]) -> Rule:
    formulas = ignoring_node(compare), partial(_compare_quantized, compare)
    return Rule(formulas[0], (*_NUMBERS, *plain), formulas[1], quantized, "quantized scales below 1")


PREDICATES = {
    "EQUAL": _comparison(equal, (BOOL, DType.INT16), QUANTIZED),
    "NOT_EQUAL": _comparison(not_equal, (BOOL,), QUANTIZED),
    "LESS": _comparison(operator.lt, (DType.INT16,), EIGHT_BIT),
    "LESS_EQUAL": _comparison(operator.le, (DType.INT16,), EIGHT_BIT),
    "GREATER": _comparison(operator.gt, (DType.INT16,), EIGHT_BIT),
    "GREATER_EQUAL": _comparison(operator.ge, (DType.INT16,), EIGHT_BIT),
    "LOGICAL_AND": Rule(ignoring_node(operator.and_), (BOOL,)),
    "LOGICAL_OR": Rule(ignoring_node(operator.or_), (BOOL,)),
    "LOGICAL_NOT": Rule(ignoring_node(operator.invert), (BOOL,)),
}


def validate_select_operator(node: Node) -> Buffer:
    (condition, *sides), output = node.inputs, node.output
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

"""TensorFlow's elementwise operators and reductions."""

from __future__ import annotations

from functools import partial, reduce

from litekiln.graph.tensor import DType
from litekiln.parsers.builder import arithmetic
from litekiln.parsers.builder.movement import along_axis
from litekiln.parsers.builder.value import Value, apply, cast
from litekiln.parsers.source import Node, Translator, elementwise, unary

_SAME_UNARY = "Abs Ceil Cos Elu Exp Floor Log Neg Relu Relu6 Round Rsqrt Sign Sin Sqrt Tanh"
_SAME_BINARY = "Add Div Greater Less Maximum Minimum Mul Pow Sub"
_UNARY = {
    **{name: name.upper() for name in _SAME_UNARY.split()},
    "LogicalNot": "LOGICAL_NOT",
    "Sigmoid": "LOGISTIC",
}
_BINARY = {
    **{name: name.upper() for name in _SAME_BINARY.split()},
    "AddV2": "ADD",
    "FloorDiv": "FLOOR_DIV",
    "FloorMod": "FLOOR_MOD",
    "GreaterEqual": "GREATER_EQUAL",
    "LessEqual": "LESS_EQUAL",
    "LogicalAnd": "LOGICAL_AND",
    "LogicalOr": "LOGICAL_OR",
    "RealDiv": "DIV",
    "SquaredDifference": "SQUARED_DIFFERENCE",
}
_REDUCTIONS = {
    **{name: f"REDUCE_{name.upper()}" for name in ("All", "Any", "Max", "Min", "Prod")},
    "Mean": "MEAN",
    "Sum": "SUM",
}


def _equality(code: str, node: Node) -> Value:
    node.ignore("incompatible_shape_error")  # such shapes are refused either way
    return apply(code, node.input(0), node.input(1))


def _select(node: Node) -> Value:
    """Unlike SelectV2's, a condition with fewer axes lines up with the first ones."""
    condition, chosen, other = map(node.input, range(3))
    return apply(
        "SELECT_V2", along_axis(condition, chosen.rank, 0) if condition.rank else condition, chosen, other
    )


def _cast(node: Node) -> Value:
    node.require("Truncate", False)
    return cast(node.input(), node.get("DstT"))


def _reduce(code: str, node: Node) -> Value:
    return arithmetic.reduce(code, node.input(), node.numbers(1), node.get("keep_dims", False))


def _arg_extreme(code: str, node: Node) -> Value:
    return arithmetic.arg_extreme(code, node.input(), node.number(1), node.get("output_type", DType.INT64))


def _cumulative_sum(node: Node) -> Value:
    exclusive, backwards = node.get("exclusive", False), node.get("reverse", False)
    return arithmetic.cumulative_sum(node.input(), node.number(1), exclusive, backwards)


TRANSLATORS: dict[str, Translator] = {
    **{name: elementwise(code, 1) for name, code in _UNARY.items()},
    **{name: elementwise(code, 2) for name, code in _BINARY.items()},
    **{name: partial(_reduce, code) for name, code in _REDUCTIONS.items()},
    "AddN": lambda node: reduce(Value.__add__, node.inputs()),
    "ArgMax": partial(_arg_extreme, "ARG_MAX"),
    "ArgMin": partial(_arg_extreme, "ARG_MIN"),
    "Cast": _cast,
    "Cumsum": _cumulative_sum,
    "Equal": partial(_equality, "EQUAL"),
    "Erf": unary(arithmetic.erf),
    "Erfc": unary(lambda value: value.like(1) - arithmetic.erf(value)),
    "LeakyRelu": lambda node: apply("LEAKY_RELU", node.input(), alpha=node.get("alpha", 0.2)),
    "LogSoftmax": unary(lambda value: arithmetic.softmax("LOG_SOFTMAX", value, -1)),
    "NotEqual": partial(_equality, "NOT_EQUAL"),
    "Reciprocal": unary(arithmetic.reciprocal),
    "Select": _select,
    "SelectV2": elementwise("SELECT_V2", 3),
    "Selu": unary(arithmetic.selu),
    "Softmax": unary(lambda value: arithmetic.softmax("SOFTMAX", value, -1)),
    "Softplus": unary(arithmetic.softplus),
    "Softsign": unary(arithmetic.softsign),
    "Square": unary(lambda value: value * value),
}

"""ONNX's elementwise operators and reductions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.tensor import DType
from litekiln.parsers.builder import arithmetic
from litekiln.parsers.builder.movement import along_axis, expand, unsqueeze
from litekiln.parsers.builder.value import Value, apply, cast
from litekiln.parsers.onnx.tensors import element_type
from litekiln.parsers.source import Node, Translator, elementwise, unary

_LARGEST = float(np.finfo(np.float32).max)
_SAME_UNARY = "Abs Ceil Cos Exp Floor Log Neg Relu Round Sign Sin Sqrt Tanh"
_UNARY = {
    **{name: name.upper() for name in _SAME_UNARY.split()},
    "HardSwish": "HARD_SWISH",
    "Not": "LOGICAL_NOT",
    "Sigmoid": "LOGISTIC",
}
_BINARY = {
    **{name: name.upper() for name in ("Add", "Sub", "Mul", "Div", "Equal", "Greater", "Less")},
    "And": "LOGICAL_AND",
    "Or": "LOGICAL_OR",
    "GreaterOrEqual": "GREATER_EQUAL",
    "LessOrEqual": "LESS_EQUAL",
}


def _operands(node: Node) -> tuple[Value, Value]:
    """Before opset 7, the right operand could be lined up with any axis of the left."""
    left, right = node.input(0), node.input(1)
    if node.version < 7:
        broadcasts, axis = node.get("broadcast", 0), node.get("axis", None)
        if broadcasts and axis is not None:
            right = along_axis(right, left.rank, axis)
    return left, right


def _binary(code: str, node: Node) -> Value:
    return apply(code, *_operands(node))


def _variadic(code: str, node: Node) -> Value:
    return reduce(partial(apply, code), node.inputs())


def _extreme(code: str, node: Node) -> Value:
    return reduce(partial(arithmetic.extreme, code), node.inputs())


def _pow(node: Node) -> Value:
    base, exponent = _operands(node)
    if exponent.dtype.is_float and not base.dtype.is_float:
        return cast(apply("POW", cast(base, exponent.dtype), exponent), base.dtype)
    return apply("POW", base, cast(exponent, base.dtype))


def _mod(node: Node) -> Value:
    left, right = _operands(node)
    if node.get("fmod", 0):  # the result takes the sign of the dividend
        return apply("FLOOR_MOD", apply("ABS", left), apply("ABS", right)) * apply("SIGN", left)
    return apply("FLOOR_MOD", left, right)


def _clip(node: Node) -> Value:
    if node.version < 11:
        return arithmetic.clip(node.input(), node.get("min", None), node.get("max", None))
    return arithmetic.clip(node.input(), node.optional(1), node.optional(2))


def _prelu(node: Node) -> Value:
    value, slope = node.input(0), node.input(1)
    if node.version < 7 and slope.rank == 1 and value.rank > 1:
        slope = along_axis(slope, value.rank, 1)
    return apply("PRELU", value, slope)


def _celu(node: Node) -> Value:
    value, alpha = node.input(), node.get("alpha", 1.0)
    return apply("RELU", value) + arithmetic.clip((apply("EXP", value / alpha) - 1) * alpha, None, 0)


def _thresholded_relu(node: Node) -> Value:
    return apply(
        "SELECT_V2",
        apply("GREATER", node.input(), node.get("alpha", 1.0)),
        node.input(),
        node.input().like(0),
    )


def _cast(node: Node) -> Value:
    node.ignore("saturate", "round_mode")  # they concern only the 8-bit floats
    dtype = node.input(1).dtype if node.operator == "CastLike" else element_type(node.get("to"))
    return cast(node.input(), dtype)


def _dropout(node: Node) -> list[Value]:
    node.ignore("ratio", "seed", "is_test")
    node.optional(1)
    if node.optional(2) and node.number(2):
        raise UnsupportedError("training mode is not supported")
    if node.version < 10:  # the mask was a float, of no agreed value
        return [node.input()]
    return [node.input(), expand(node.constant(True), node.input().shape)]


def _arc_tangent(value: Value) -> Value:
    if value.data is not None:
        return value.like(np.arctan(value.data))
    inputs = [item.stored(value.order) for item in (value, expand(value.like(1), value.shape))]
    return value.emit("ATAN2", inputs, value.shape, value.order)


def _is_infinite(node: Node) -> Value:
    value = node.input()
    below = apply("EQUAL", value, -np.inf if node.get("detect_negative", 1) else np.nan)
    return apply(
        "LOGICAL_OR", below, apply("EQUAL", value, np.inf if node.get("detect_positive", 1) else np.nan)
    )


def axes_of(node: Node) -> list[int]:
    """The axes that are an attribute in old opsets, and the second input in new ones."""
    return node.numbers(1) if node.optional(1) else list(node.get("axes", []))


def _same(value: Value) -> Value:
    return value


def _reduction(
    code: str, before: Callable[[Value], Value] = _same, after: Callable[[Value], Value] = _same
) -> Translator:
    def translate(node: Node) -> Value:
        return after(
            arithmetic.reduce(code, before(node.input()), _reduced_axes(node), node.get("keepdims", 1))
        )

    return translate


def _reduced_axes(node: Node) -> list[int] | Value:
    if (given := node.optional(1)) and given.data is None:
        node.ignore("noop_with_empty_axes")  # an empty list is a constant
        return given
    everything = [] if node.get("noop_with_empty_axes", 0) else list(range(node.input().rank))
    return axes_of(node) or everything


def _log_sum_exp(node: Node) -> Value:
    value, axes, keep = node.input(), _reduced_axes(node), node.get("keepdims", 1)
    # Kept finite, since an infinity less itself is NaN.
    shift = arithmetic.clip(arithmetic.reduce("REDUCE_MAX", value, axes), -_LARGEST, _LARGEST)
    logarithm = apply("LOG", arithmetic.reduce("SUM", apply("EXP", value - shift), axes))
    # TfLite's ADD would clamp an infinity to the largest float.
    result = apply("SELECT_V2", arithmetic.is_infinite(logarithm), logarithm, logarithm + shift)
    return arithmetic.reduce("SUM", result, axes, keep)  # over axes of size 1


def _arg_extreme(code: str, node: Node) -> Value:
    axis = node.get("axis", 0)
    found = arithmetic.arg_extreme(code, node.input(), axis, DType.INT64, node.get("select_last_index", 0))
    return unsqueeze(found, [axis]) if node.get("keepdims", 1) else found


def _top_k(node: Node) -> list[Value]:
    node.ignore("sorted")  # the result is always sorted, which either value allows
    sign, count = 1 if node.get("largest", 1) else -1, node.get("k") if node.version < 10 else node.extent(1)
    greatest, positions = arithmetic.top_k(node.input() * sign, count, node.get("axis", -1))
    return [greatest * sign, cast(positions, DType.INT64)]


TRANSLATORS: dict[str, Translator] = {
    **{name: elementwise(code, 1) for name, code in _UNARY.items()},
    **{name: partial(_binary, code) for name, code in _BINARY.items()},
    "ArgMax": partial(_arg_extreme, "ARG_MAX"),
    "ArgMin": partial(_arg_extreme, "ARG_MIN"),
    "Atan": unary(_arc_tangent),
    "Cast": _cast,
    "CastLike": _cast,
    "Celu": _celu,
    "Clip": _clip,
    "CumSum": lambda node: arithmetic.cumulative_sum(
        node.input(), node.number(1), node.get("exclusive", 0), node.get("reverse", 0)
    ),
    "Dropout": _dropout,
    "Elu": lambda node: arithmetic.elu(node.input(), node.get("alpha", 1.0)),
    "Erf": unary(arithmetic.erf),
    "Gelu": lambda node: apply(
        "GELU", node.input(), approximate=node.choose("approximate", {"none": False, "tanh": True}, "none")
    ),
    "HardSigmoid": lambda node: arithmetic.clip(
        node.input() * node.get("alpha", 0.2) + node.get("beta", 0.5), 0, 1
    ),
    "Identity": Node.input,
    "IsInf": _is_infinite,
    "IsNaN": unary(lambda value: apply("NOT_EQUAL", value, value)),
    "LeakyRelu": lambda node: apply("LEAKY_RELU", node.input(), alpha=node.get("alpha", 0.01)),
    "Max": partial(_extreme, "MAXIMUM"),
    "Mean": lambda node: _variadic("ADD", node) / len(node.inputs()),
    "Min": partial(_extreme, "MINIMUM"),
    "Mish": unary(lambda value: value * apply("TANH", arithmetic.softplus(value))),
    "Mod": _mod,
    "Pow": _pow,
    "PRelu": _prelu,
    "Reciprocal": unary(arithmetic.reciprocal),
    "ReduceL1": _reduction("SUM", partial(apply, "ABS")),
    "ReduceL2": _reduction("SUM", partial(apply, "SQUARE"), partial(apply, "SQRT")),
    "ReduceLogSum": _reduction("SUM", after=partial(apply, "LOG")),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _reduction("REDUCE_MAX"),
    "ReduceMean": _reduction("MEAN"),
    "ReduceMin": _reduction("REDUCE_MIN"),
    "ReduceProd": _reduction("REDUCE_PROD"),
    "ReduceSum": _reduction("SUM"),
    "ReduceSumSquare": _reduction("SUM", lambda value: value * value),
    "Selu": lambda node: arithmetic.selu(
        node.input(), **{name: node.get(name) for name in ("alpha", "gamma") if node.has(name)}
    ),
    "Softplus": unary(arithmetic.softplus),
    "Softsign": unary(arithmetic.softsign),
    "Sum": partial(_variadic, "ADD"),
    "Swish": lambda node: node.input() * apply("LOGISTIC", node.input() * node.get("alpha", 1.0)),
    "Tan": unary(lambda value: apply("SIN", value) / apply("COS", value)),
    "ThresholdedRelu": _thresholded_relu,
    "TopK": _top_k,
    "Xor": lambda node: apply("NOT_EQUAL", *[cast(side, DType.BOOL) for side in _operands(node)]),
    "Where": elementwise("SELECT_V2", 3),
}

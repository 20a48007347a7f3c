"""The mathematical functions of one operand."""

from __future__ import annotations

import math
import operator
from functools import partial

import numpy as np

from litekiln.graph.tensor import Array, DType
from litekiln.kernels.ir import functions
from litekiln.kernels.ir.expression import INT32, Expr, apply, cast, check, clamp, constant, equal, select
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.requantize import quantize_multiplier
from litekiln.lowering import fixed_point
from litekiln.lowering.elementwise import (
    FLOAT,
    FLOATS,
    INTEGERS,
    SIGNED_QUANTIZED,
    Rule,
    family,
    ignoring_node,
)
from litekiln.lowering.lookup import c_library, through_table, transformed
from litekiln.lowering.node import Node
from litekiln.lowering.quantized import dequantize, require_symmetric_int16, rescale

_RSQRT_BITS = 20


def _quantized_abs(node: Node, value: Expr) -> Expr:
    source = node.input(0)
    output = node.output
    require_symmetric_int16(source, output)
    return rescale(abs(value - source.zero_point), source.scale / output.scale, output)


def _round(value: Expr) -> Expr:
    """Half to even. TfLite rounds a small negative number to +0, and keeps only -0 itself."""
    return select(equal(value, 0), value, apply(Op.ROUND_EVEN, value) + 0.0)


def _sign(value: Expr) -> Expr:
    return select(value > 0, 1, select(value < 0, -1, abs(value)))


def _in_domain(node: Node, value: Expr, message: str) -> Expr:
    require_symmetric_int16(node.input(0), node.output)
    return check(value >= node.input(0).zero_point, value, message)


def _quantized_sqrt(node: Node, value: Expr) -> Expr:
    value = _in_domain(node, value, "Sqrt is only defined for non-negative values")
    output = node.output
    steps = functions.square_root(dequantize(value, node.input(0))) / output.scale
    return clamp(cast(steps, INT32) + output.zero_point, *output.dtype.limits)


def _quantized_rsqrt(node: Node, value: Expr) -> Expr:
    source = node.input(0)
    output = node.output
    value = _in_domain(node, value, "Rsqrt is only defined for positive values")
    greatest = output.dtype.limits[1]

    def real(x: Array) -> Array:
        return np.where(x > 0, 1 / np.sqrt(x), np.float32(greatest * output.scale))

    def fixed(stored: Expr) -> Expr:
        mantissa, exponent = fixed_point.inverse_square_root(stored - source.zero_point)
        root = fixed_point.scale_by(constant(1, INT32), mantissa, exponent + _RSQRT_BITS)
        multiplier = quantize_multiplier(1 / (math.sqrt(source.scale) * output.scale))
        mantissa, exponent = (constant(int(part), INT32) for part in multiplier)
        result = fixed_point.scale_by(root, mantissa, exponent - _RSQRT_BITS) + output.zero_point
        return select(stored > source.zero_point, clamp(result, *output.dtype.limits), greatest)

    if source.dtype is DType.INT16:
        return transformed(value, source, output, real)
    return through_table(value, source, output, fixed)


def _quantized_exp(node: Node, value: Expr) -> Expr:
    require_symmetric_int16(node.input(0), node.output)
    return transformed(value, node.input(0), node.output, partial(c_library, "expf"))


def _quantized_log(node: Node, value: Expr) -> Expr:
    source = node.input(0)
    output = node.output
    require_symmetric_int16(source, output)
    lowest = np.float32((output.dtype.limits[0] - output.zero_point) * output.scale)
    return transformed(value, source, output, lambda x: np.where(x > 0, c_library("logf", x), lowest))


UNARY = {
    "ABS": Rule(ignoring_node(abs), (*FLOAT, INT32, DType.INT16), _quantized_abs, SIGNED_QUANTIZED),
    "NEG": Rule(ignoring_node(operator.neg), (*FLOATS, *INTEGERS, *SIGNED_QUANTIZED)),
    "CEIL": Rule(ignoring_node(partial(apply, Op.CEILING)), FLOAT),
    "FLOOR": Rule(ignoring_node(partial(apply, Op.FLOOR)), FLOATS),
    "ROUND": Rule(ignoring_node(_round), FLOATS),
    "SIGN": Rule(ignoring_node(_sign), (*FLOAT, DType.FLOAT64, INT32)),
    "SQUARE": Rule(lambda _, value: value * value, FLOAT),
    "SQRT": Rule(ignoring_node(functions.square_root), FLOAT, _quantized_sqrt, SIGNED_QUANTIZED),
    "RSQRT": Rule(
        lambda _, value: 1 / functions.square_root(value), FLOAT, _quantized_rsqrt, SIGNED_QUANTIZED
    ),
    "EXP": Rule(ignoring_node(functions.exp), FLOAT, _quantized_exp, SIGNED_QUANTIZED),
    "LOG": Rule(ignoring_node(functions.log), FLOAT, _quantized_log, SIGNED_QUANTIZED),
    "SIN": Rule(ignoring_node(functions.sine), FLOATS),
    "COS": Rule(ignoring_node(functions.cosine), FLOATS),
}

OPERATORS = family(UNARY)

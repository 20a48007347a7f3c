"""Activation functions."""

from __future__ import annotations

import math
from functools import cache, partial

import numpy as np

from litekiln.graph.tensor import Array, DType
from litekiln.kernels.ir import functions
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import INT32, Expr, clamp, load, minimum, multiply_add, select
from litekiln.kernels.ir.requantize import Requantization, quantize_multiplier, requantize, rounding_shift
from litekiln.lowering.elementwise import FLOAT, FLOATS, Rule, family, ignoring_node, map_elements
from litekiln.lowering.lookup import Table, c_library, pack_segments, through_table, transformed
from litekiln.lowering.node import Node, Support, require
from litekiln.lowering.quantized import (
    EIGHT_BIT,
    QUANTIZED,
    activation_bounds,
    power_of_two_exponent,
    require_quantized,
    require_same_type,
    require_symmetric_int16,
    require_type,
    rescale,
    single,
)

_GELU_GAIN = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715

# TfLite's int16 table holds the logistic of i / 24 in 16 bits, but one step higher at these places.
_RAISED_KNOTS = """
4 8 12 14 15 16 17 19 20 21 22 25 27 28 29 30 31 33 34 35 37 39 40 41 43 44 45 46 49 50 54 62 63 64 66 82 86
93 100 103 112 116 135 255
"""


def _relu(node: Node, value: Expr) -> Expr:
    return clamp(value, *activation_bounds(node.operator.code))


def _quantized_relu(node: Node, value: Expr) -> Expr:
    source = node.input(0)
    output = node.output
    require_symmetric_int16(source, output)
    return rescale(value - source.zero_point, source.scale / output.scale, output, node.operator.code)


def _leaky_relu(node: Node, value: Expr) -> Expr:
    return select(value > 0, value, value * node.options["alpha"])


def _quantized_leaky_relu(node: Node, value: Expr) -> Expr:
    source = node.input(0)
    output = node.output
    alpha = single(node.options["alpha"])
    require_symmetric_int16(source, output)
    value = value - source.zero_point
    slope = source.scale * alpha / output.scale
    require(abs(slope) < 2**30, f"alpha {alpha:g} is out of range")
    if slope < 0:  # the negation follows the rounding, which is not symmetric
        leaked = clamp(output.zero_point - requantize(value, Requantization.of(-slope)), *output.dtype.limits)
    else:
        leaked = rescale(value, slope, output)
    return select(value < 0, leaked, rescale(value, source.scale / output.scale, output))


def _prelu(_: Node, value: Expr, alpha: Expr) -> Expr:
    return select(value < 0, value * alpha, value)


def _quantized_prelu(node: Node, value: Expr, alpha: Expr) -> Expr:
    source, slopes = node.inputs
    output = node.output
    require_quantized(source, slopes, output)
    value = value - source.zero_point
    slope = source.scale * slopes.scale / output.scale
    leaked = rescale(value * (alpha - slopes.zero_point), slope, output)
    return select(value < 0, leaked, rescale(value, source.scale / output.scale, output))


def validate_prelu_operator(node: Node) -> Buffer:
    source, slopes = node.inputs
    output = node.output
    require_type(source, (*FLOAT, *QUANTIZED))
    require_same_type(source, output)
    wanted = DType.INT8 if source.dtype is DType.INT16 else source.dtype
    require(slopes.dtype is wanted, f"alpha must be {wanted}, not {slopes.dtype}")
    require(output.shape == source.shape, "alpha must broadcast to the input's shape")
    return map_elements(node, _prelu if source.dtype.is_float else _quantized_prelu)


def _elu(value: Expr) -> Expr:
    return select(value < 0, functions.expm1_of_negative(value), value)


def _quantized_elu(node: Node, value: Expr) -> Expr:
    return transformed(
        value, node.input(0), node.output, lambda x: np.where(x < 0, c_library("expm1f", x), x)
    )


def _gelu(node: Node, value: Expr) -> Expr:
    if not node.options["approximate"]:
        return value * functions.normal_distribution(value)
    # (1 + tanh(u)) / 2 is logistic(2 u). Below the floor TfLite's sum cancels to zero; denormals are slow.
    doubled = value * multiply_add(value * value, 2 * _GELU_GAIN * _GELU_CUBIC, 2 * _GELU_GAIN)
    return value * functions.logistic(select(doubled < -64.0, -math.inf, doubled))


def _quantized_gelu(node: Node, value: Expr) -> Expr:
    def exact(x: Array) -> Array:
        return 0.5 * x * c_library("erfcf", x * -(0.5**0.5))

    def approximate(x: Array) -> Array:
        return np.asarray(0.5 * x * (1 + c_library("tanhf", _GELU_GAIN * (x + _GELU_CUBIC * x * x * x))))

    return transformed(
        value, node.input(0), node.output, approximate if node.options["approximate"] else exact
    )


def _hard_swish(value: Expr) -> Expr:
    return value * (1 / 6) * clamp(value + 3.0, 0.0, 6.0)


def _short_multiplier(real: float) -> tuple[int, int]:
    mantissa, exponent = map(int, quantize_multiplier(real))
    return min((mantissa + 2**15) >> 16, 2**15 - 1), exponent


def _quantized_hard_swish(node: Node, value: Expr) -> Expr:
    """TfLite's int16 arithmetic: the value on the output's scale, times a gate from 0 to 1."""
    source = node.input(0)
    output = node.output
    short = DType.INT16.limits
    gain, gain_exponent = _short_multiplier(single(source.scale / 128 / output.scale))
    gate_gain, gate_exponent = _short_multiplier(single(source.scale / 128 / (3 / 32768)))
    require(-16 < gain_exponent <= 0, "the output's scale is out of range for the input's")
    require(-16 < gate_exponent <= 16, "the input's scale is out of range")

    def formula(stored: Expr) -> Expr:
        fine = (stored - source.zero_point) << 7
        gate = (clamp(fine << max(gate_exponent - 1, 0), *short) * gate_gain + 2**14) >> 15
        gate = clamp(gate << 1, *short) if gate_exponent > 0 else rounding_shift(gate, -gate_exponent)
        product = ((gate + 2**15) >> 1) * ((fine * gain + 2**14) >> 15) / 2**15
        return clamp(rounding_shift(product, -gain_exponent) + output.zero_point, *output.dtype.limits)

    return through_table(value, source, output, formula)


@cache
def _logistic_segments(saturated: int) -> Table:
    def fill() -> Array:
        knots = np.rint(65536 / (1 + np.exp(np.arange(256) / -24)))
        knots[list(map(int, _RAISED_KNOTS.split()))] += 1
        return np.append(pack_segments(knots), saturated)

    return Table((256,), INT32, fill)


def _int16_logistic_of_size(node: Node, value: Expr, bits: int, saturated: int) -> tuple[Expr, Expr]:
    """The argument in 12288ths, and the logistic of its size as read with `bits` bits between knots."""
    source = node.input(0)
    require_symmetric_int16(source, node.output)
    require(power_of_two_exponent(node.output.scale) == -15, "the output's scale must be 1/32768")
    exponent = power_of_two_exponent(source.scale)
    multiplier = source.scale * 12288
    shift = 0
    exact_exponents = (-12, -11) if node.operator.code == "TANH" else (-12,)
    if exponent is not None and exponent in exact_exponents:
        multiplier = 3 << (exponent + 12)
    else:
        while multiplier <= 32767 / 2 and shift <= 30:
            multiplier = multiplier * 2
            shift = shift + 1
    require(1 <= multiplier < 2**16, "the input's scale is out of range")
    argument = (value * int(multiplier) + 2**shift // 2) >> shift
    segment = load(_logistic_segments(saturated), [minimum(abs(argument) >> bits, 255)])
    start = segment & 0xFFFF
    slope = segment >> 16
    return argument, (start << bits) + (abs(argument) & (2**bits - 1)) * slope


def _quantized_logistic(node: Node, value: Expr) -> Expr:
    source = node.input(0)
    output = node.output
    steps = 32768 if source.dtype is DType.INT16 else 256
    require(output.scale == 1 / steps, f"the output's scale must be 1/{steps}")
    if source.dtype is not DType.INT16:
        return transformed(value, source, output, lambda x: 1 / (1 + c_library("expf", -x)))
    argument, upper = _int16_logistic_of_size(node, value, 9, 0xFFFE)
    return select(argument < 0, (2**25 + 511) - upper, upper + 512) >> 10


def _quantized_tanh(node: Node, value: Expr) -> Expr:
    if node.output.dtype is not DType.INT16:
        return transformed(value, node.input(0), node.output, partial(c_library, "tanhf"))
    argument, upper = _int16_logistic_of_size(node, value, 8, 0xFFFF)  # tanh(x) = 2 logistic(2 x) - 1
    return select(argument < 0, (2**23 + 127) - upper, upper - (2**23 - 128)) >> 8


ACTIVATIONS = {
    "RELU": Rule(_relu, FLOAT, _quantized_relu, QUANTIZED),
    "RELU6": Rule(_relu, FLOAT, _quantized_relu, QUANTIZED),
    "RELU_N1_TO_1": Rule(_relu, FLOAT, _quantized_relu, EIGHT_BIT),
    "RELU_0_TO_1": Rule(_relu, FLOAT, _quantized_relu, EIGHT_BIT),
    "LEAKY_RELU": Rule(_leaky_relu, FLOAT, _quantized_leaky_relu, QUANTIZED),
    "ELU": Rule(ignoring_node(_elu), FLOAT, _quantized_elu, (DType.INT8,)),
    "GELU": Rule(_gelu, FLOATS, _quantized_gelu, QUANTIZED),
    "HARD_SWISH": Rule(ignoring_node(_hard_swish), FLOAT, _quantized_hard_swish, EIGHT_BIT),
    "LOGISTIC": Rule(ignoring_node(functions.logistic), FLOATS, _quantized_logistic, QUANTIZED),
    "TANH": Rule(ignoring_node(functions.tanh), FLOATS, _quantized_tanh, QUANTIZED),
}

OPERATORS = family(ACTIVATIONS) | {"PRELU": Support(validate_prelu_operator, "float32, int8, uint8, int16")}

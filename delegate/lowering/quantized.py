"""Quantization and fused activations, with the reference kernels' own arithmetic."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike

from litekiln.graph.tensor import Array, DType
from litekiln.kernels.ir.expression import FLOAT32, INT32, Expr, bitcast, cast, clamp, constant
from litekiln.kernels.ir.functions import flip_sign
from litekiln.kernels.ir.indexing import Indices
from litekiln.kernels.ir.requantize import Requantization, Rounding, per_channel, requantize
from litekiln.lowering.node import Node, Operand, require

EIGHT_BIT = (DType.INT8, DType.UINT8)
QUANTIZED = (*EIGHT_BIT, DType.INT16)
FLOAT32_MAX = float(np.finfo(np.float32).max)

# TfLite's kernels ignore the other fused activations, TANH and SIGN_BIT.
_ACTIVATIONS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def require_type(operand: Operand, dtypes: Collection[DType], role: str = "operands") -> None:
    require(operand.dtype in dtypes, f"{operand.dtype} {role} are not supported")


def require_same_type(first: Operand, *others: Operand) -> None:
    for other in others:
        require(other.dtype is first.dtype, f"operand types differ: {first.dtype}, {other.dtype}")


def require_quantized(*operands: Operand) -> None:
    for operand in operands:
        require(0 < operand.scale < math.inf, f"a quantized {operand.dtype} operand needs a positive scale")
        least, greatest = operand.dtype.limits
        require(least <= operand.zero_point <= greatest, f"zero point {operand.zero_point} is out of range")


def require_symmetric_int16(*operands: Operand) -> None:
    for operand in operands:
        require(operand.dtype is not DType.INT16 or operand.zero_point == 0, "int16 zero points must be 0")


def single(value: float) -> float:
    """`value` rounded to float32, which turns one float64 operation on float32s into the float32 one."""
    return float(constant(value, FLOAT32).detail)


def round_away(values: ArrayLike) -> Array:
    """C's round(), in the type of `values`."""
    fraction, whole = np.modf(values)
    return np.asarray(whole + np.trunc(fraction * fraction.dtype.type(2)))


def fused_activation(node: Node) -> str:
    return str(node.options.get("fused_activation_function", "NONE"))


def activation_bounds(activation: str) -> tuple[float, float]:
    return _ACTIVATIONS.get(activation, (-math.inf, math.inf))


def clamp_to_activation(value: Expr, activation: str) -> Expr:
    """A float or a plain integer after a fused activation. As in XNNPACK, NONE lets infinity pass."""
    least, greatest = (-math.inf, math.inf) if value.dtype.is_float else value.dtype.limits
    low, high = activation_bounds(activation)
    return clamp(value, max(low, least), min(high, greatest))


def saturate(value: Expr) -> Expr:
    """Infinity as the largest float, which is what the kernels give that XNNPACK leaves to TfLite."""
    return clamp(value, -FLOAT32_MAX, FLOAT32_MAX) if value.dtype.is_float else value


def activation_range(activation: str, output: Operand) -> tuple[int, int]:
    """The stored values that a quantized output may take."""

    def stored(bound: float) -> float:
        if math.isinf(bound):
            return bound
        steps = single(bound / output.scale)
        require(abs(steps) < 2**31, f"the output's scale is too small for {activation}")
        return output.zero_point + math.trunc(steps + math.copysign(0.5, steps))

    require_quantized(output)
    least, greatest = output.dtype.limits
    low, high = activation_bounds(activation)
    return int(max(least, stored(low))), int(min(greatest, stored(high)))


def requantization_to(
    output: Operand, multipliers: ArrayLike, activation: str = "NONE", rounding: Rounding = Rounding.DOUBLE
) -> Requantization:
    """Scales by `multipliers`, adds the output's zero point and applies the fused activation."""
    largest = np.abs(multipliers).max(initial=0)
    require(largest < 2**30, f"the scales give a multiplier of {largest:g}, which is out of range")
    return Requantization.of(multipliers, rounding, output.zero_point, activation_range(activation, output))


def rescale(value: Expr, multiplier: float, output: Operand, activation: str = "NONE") -> Expr:
    if multiplier == 1 and value.bounds != INT32.limits:
        return clamp(value + output.zero_point, *activation_range(activation, output))
    return requantize(value, requantization_to(output, multiplier, activation))


def on_common_scale(node: Node, values: tuple[Expr, Expr], bits: int) -> tuple[Expr, Expr, float]:
    """Both inputs in steps of twice the coarser scale over 2 ** bits, and that step."""
    unit = 2 * max(operand.scale for operand in node.inputs)
    left, right = (
        requantize((value - operand.zero_point) << bits, Requantization.of(operand.scale / unit))
        for value, operand in zip(values, node.inputs, strict=True)
    )
    return left, right, unit / 2**bits


def round_to_int32(value: Expr) -> Expr:
    """Round a float32 half away from zero. The float just under a half carries no smaller fraction over."""
    return cast(value + flip_sign(constant(0.5 - 2**-25, FLOAT32), bitcast(value, INT32)), INT32)


def _parameters(operand: Operand, indices: Indices) -> tuple[Expr, Expr]:
    """The scale and the zero point of the element at `indices`."""
    quantization = operand.quantization
    if quantization is None or not quantization.is_per_axis:
        return constant(operand.scale, FLOAT32), constant(operand.zero_point, INT32)
    axis = quantization.axis
    scales = quantization.scales
    require(
        0 <= axis < len(indices) and operand.shape[axis] == len(scales),
        f"{len(scales)} scales do not fit axis {axis} of shape {operand.shape}",
    )
    channel = indices[axis]
    return per_channel(scales, channel, FLOAT32), per_channel(quantization.zero_points, channel, INT32)


def quantize(value: Expr, output: Operand, indices: Indices = ()) -> Expr:
    """A float as `output` stores it. Per-axis scales need the element's `indices`."""
    scale, zero_point = _parameters(output, indices)
    return clamp(round_to_int32(value / scale) + zero_point, *output.dtype.limits)


def dequantize(value: Expr, operand: Operand, indices: Indices = ()) -> Expr:
    scale, zero_point = _parameters(operand, indices)
    return cast(value - zero_point, FLOAT32) * scale


def power_of_two_exponent(scale: float) -> int | None:
    """TfLite's CheckedLog2: the exponent, if the scale is within a thousandth of an octave of 2 ** it."""
    exponent = round(math.log2(scale))
    return exponent if abs(math.log2(scale) - exponent) < 1e-3 else None

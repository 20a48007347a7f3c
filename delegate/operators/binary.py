"""Arithmetic on two operands that broadcast, and ADD_N."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from litekiln.graph.extents import same_shape
from litekiln.graph.tensor import DType
from litekiln.kernels.ir import functions
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import (
    FLOAT32,
    INT32,
    Expr,
    apply,
    cast,
    check,
    clamp,
    constant,
    equal,
    maximum,
    minimum,
    not_equal,
    select,
)
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.requantize import quantize_multiplier, rounding_shift
from litekiln.lowering import fixed_point
from litekiln.lowering.elementwise import (
    FLOAT,
    FLOATS,
    INTEGERS,
    SIGNED_QUANTIZED,
    Rule,
    family,
    ignoring_node,
    map_elements,
    validate_elementwise_operator,
)
from litekiln.lowering.node import Node, require
from litekiln.lowering.quantized import (
    EIGHT_BIT,
    QUANTIZED,
    activation_range,
    clamp_to_activation,
    fused_activation,
    on_common_scale,
    power_of_two_exponent,
    require_symmetric_int16,
    rescale,
    saturate,
)

Combine = Callable[[Expr, Expr], Expr]
_LONGEST_PRODUCT = 64  # a greater power is more accurate through exp and log


def _arithmetic(combine: Combine, node: Node, left: Expr, right: Expr) -> Expr:
    if node.output.dtype is DType.UINT32:
        require(fused_activation(node) != "RELU_N1_TO_1", "uint32 cannot hold the bounds of RELU_N1_TO_1")
    return clamp_to_activation(cast(combine(left, right), node.output.dtype), fused_activation(node))


def _scale_down(node: Node, value: Expr, step: float) -> Expr:
    require(step < node.output.scale, "the output's scale is too small for the inputs' scales")
    return rescale(value, step / node.output.scale, node.output, fused_activation(node))


def _power_of_two_shifts(node: Node) -> list[int] | None:
    """How far to shift each int16 input, if TfLite adds these by shifting."""
    exponents = [power_of_two_exponent(operand.scale) for operand in (*node.inputs, node.output)]
    known = [exponent for exponent in exponents if exponent is not None]
    if node.output.dtype is not DType.INT16 or not node.options["pot_scale_int16"] or len(known) < 3:
        return None
    *of_inputs, of_output = known
    shifts = [of_output - exponent for exponent in of_inputs]
    require(
        min(shifts) == 0 and max(shifts) < 32,
        "with power-of-two scales, one input must have the output's scale and the other a finer one",
    )
    return shifts


def _quantized_sum(combine: Combine, node: Node, left: Expr, right: Expr) -> Expr:
    require_symmetric_int16(*node.inputs, node.output)
    if shifts := _power_of_two_shifts(node):
        result = combine(rounding_shift(left, shifts[0]), rounding_shift(right, shifts[1]))
        return clamp(result, *activation_range(fused_activation(node), node.output))
    left, right, step = on_common_scale(node, (left, right), 15 if node.output.dtype is DType.INT16 else 20)
    return _scale_down(node, combine(left, right), step)


def _quantized_product(node: Node, left: Expr, right: Expr) -> Expr:
    first, second = node.inputs
    output = node.output
    require_symmetric_int16(first, second, output)
    product = (left - first.zero_point) * (right - second.zero_point)
    return rescale(product, first.scale * second.scale / output.scale, output, fused_activation(node))


def _narrowing_product(node: Node, left: Expr, right: Expr) -> Expr:
    """Two int16 fractions to an 8-bit one, whatever their scales say."""
    product = rounding_shift(minimum((left * right + 2**14) >> 15, 2**15 - 1), 8)
    return clamp(product + node.output.zero_point, *activation_range(fused_activation(node), node.output))


def _squared_difference(left: Expr, right: Expr) -> Expr:
    return (left - right) * (left - right)


def _quantized_squared_difference(node: Node, left: Expr, right: Expr) -> Expr:
    left, right, step = on_common_scale(node, (left, right), 7)
    return _scale_down(node, _squared_difference(left, right), step * step)


def _nonzero(divisor: Expr, message: str = "Division by 0") -> Expr:
    return check(not_equal(divisor, 0), divisor, message)


def _nonzero_for_div(divisor: Expr) -> Expr:
    return _nonzero(divisor, "Division by 0: data[i] != zero_point was not true")


def _quotient(left: Expr, right: Expr) -> Expr:
    if left.dtype.is_float:
        return left / right
    least, greatest = left.dtype.limits
    return select(equal(left, least) & equal(right, -1), greatest, left / _nonzero_for_div(right))


def _quantized_quotient(node: Node, left: Expr, right: Expr) -> Expr:
    first, second = node.inputs
    output = node.output
    mantissa, exponent = quantize_multiplier(first.scale / (second.scale * output.scale))
    # Past this, TfLite shifts its largest quotients by a negative count, which is undefined.
    require(exponent <= 31 - 8 * output.dtype.size, "the output's scale is too small for the inputs' scales")
    divisor = _nonzero_for_div(right - second.zero_point)
    dividend = select(divisor < 0, -(left - first.zero_point), left - first.zero_point)
    headroom = fixed_point.leading_zeros(dividend ^ (dividend >> 31)) - 1
    quotient = fixed_point.multiply(dividend << headroom, fixed_point.reciprocal(abs(divisor)))
    shift = fixed_point.leading_zeros(abs(divisor)) - headroom + (int(exponent) - 31)
    scaled = fixed_point.scale_by(quotient, constant(int(mantissa), INT32), shift)
    return clamp(scaled + output.zero_point, *activation_range(fused_activation(node), output))


def _is_positive_integer_constant(value: Expr) -> bool:
    return value.is_constant and not value.dtype.is_float and value.detail > 0


def _signs_differ(remainder: Expr, divisor: Expr) -> Expr:
    return not_equal(remainder, 0) & ((remainder < 0) ^ (divisor < 0))


def _floor_quotient(left: Expr, right: Expr) -> Expr:
    if _is_positive_integer_constant(right):
        return left // int(right.detail)
    right = _nonzero(right)
    if left.dtype.is_float:
        # A float32 quotient can round up to a whole number: 1 / 0.1f must give 9.
        return apply(Op.FLOOR, cast(left, DType.FLOAT64) / cast(right, DType.FLOAT64))
    truncated = left / right
    remainder = left - truncated * right
    return truncated - cast(_signs_differ(remainder, right), left.dtype)


def _floor_remainder(left: Expr, right: Expr) -> Expr:
    if _is_positive_integer_constant(right):
        return left % int(right.detail)
    if left.dtype.is_float:
        remainder = apply(Op.REMAINDER, left, right)
    else:
        remainder = left - left / _nonzero(right) * right
    return select(_signs_differ(remainder, right), remainder + right, remainder)


def _repeated_product(base: Expr, count: int) -> Expr:
    if count == 1:
        return base
    half = _repeated_product(base, count // 2)
    return half * half * base if count % 2 else half * half


def _whole_power(base: Expr, exponent: Expr) -> Expr:
    """Square and multiply, over the bits that the int32 exponent may have."""
    result = constant(1, base.dtype)
    for bit in range(max(exponent.bounds[1], 0).bit_length()):
        is_set = not_equal(exponent & (1 << bit), 0)
        result = select(is_set, result * base, result)
        base = base * base
    return result


def _integer_power(base: Expr, exponent: Expr, wraps: bool) -> Expr:
    message = "POW does not support negative value for int32."
    result = check(exponent >= 0, _whole_power(base, exponent), message)
    if wraps:
        return result
    # C's pow, converted from a double, overflows to the least integer.
    error = abs(_whole_power(cast(base, FLOAT32), exponent) - cast(result, FLOAT32))
    return select(error < 2.0**30, result, INT32.limits[0])


def _power(node: Node, base: Expr, exponent: Expr) -> Expr:
    """TfLite multiplies a broadcast, nearly whole exponent out, and so overflows as MUL does."""
    first, second = node.inputs
    is_single = not same_shape(first.shape, second.shape) and second.info.size == 1
    is_broadcast = is_single and (first.info.rank != second.info.rank or first.info.size != 1)
    if not base.dtype.is_float:
        return _integer_power(base, exponent, wraps=is_broadcast)
    whole = apply(Op.ROUND_EVEN, exponent)
    is_multiplied = (abs(exponent - whole) < 1e-5) & (whole >= 1) & is_broadcast
    exponent = select(is_multiplied, whole, exponent)
    if exponent.is_constant and exponent.detail in range(1, _LONGEST_PRODUCT + 1):
        result = _repeated_product(base, int(exponent.detail))
    else:
        result = functions.power(base, exponent)
    return select(is_multiplied & (whole > 1), saturate(result), result)


def _sum_of_all(_: Node, *values: Expr) -> Expr:
    return reduce(lambda total, value: saturate(total + value), values)


_ORDERED = (*FLOATS, *INTEGERS, *QUANTIZED)
_ADDABLE = (*FLOATS, *INTEGERS, DType.INT16)
_32_BIT = (FLOAT32, INT32)
_DIV_LIMITS = "quantized: a multiplier below 2^23, or 2^15 for int16"

BINARY = {
    "ADD": Rule(
        partial(_arithmetic, operator.add), _ADDABLE, partial(_quantized_sum, operator.add), QUANTIZED
    ),
    "SUB": Rule(
        partial(_arithmetic, operator.sub),
        (*FLOAT, *INTEGERS),
        partial(_quantized_sum, operator.sub),
        QUANTIZED,
    ),
    "MUL": Rule(partial(_arithmetic, operator.mul), (*_ADDABLE, DType.UINT32), _quantized_product, QUANTIZED),
    "DIV": Rule(partial(_arithmetic, _quotient), _32_BIT, _quantized_quotient, QUANTIZED, _DIV_LIMITS),
    "MAXIMUM": Rule(ignoring_node(maximum), _ORDERED),
    "MINIMUM": Rule(ignoring_node(minimum), _ORDERED),
    "FLOOR_DIV": Rule(ignoring_node(_floor_quotient), (*_32_BIT, *SIGNED_QUANTIZED)),
    "FLOOR_MOD": Rule(ignoring_node(_floor_remainder), (*FLOAT, *INTEGERS, *SIGNED_QUANTIZED)),
    "POW": Rule(_power, _32_BIT),
    "SQUARED_DIFFERENCE": Rule(
        ignoring_node(_squared_difference), _32_BIT, _quantized_squared_difference, (DType.INT8,)
    ),
    "ATAN2": Rule(ignoring_node(functions.atan2), FLOATS),
    "ADD_N": Rule(_sum_of_all, _32_BIT),
}


def validate_mul_operator(node: Node) -> Buffer:
    if node.output.dtype in EIGHT_BIT and all(operand.dtype is DType.INT16 for operand in node.inputs):
        require(node.input(0).shape == node.input(1).shape, "int16 to 8-bit products do not broadcast")
        return map_elements(node, _narrowing_product)
    return validate_elementwise_operator(BINARY["MUL"], node)


OPERATORS = family(BINARY)
OPERATORS["MUL"] = replace(OPERATORS["MUL"], validate=validate_mul_operator)

"""QUANTIZE, DEQUANTIZE and CAST."""

from __future__ import annotations

from litekiln.graph.tensor import DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import FLOAT32, INT32, Expr, cast, load, maximum, select
from litekiln.lowering.elementwise import map_elements
from litekiln.lowering.node import Node, Support, require
from litekiln.lowering.quantized import (
    QUANTIZED,
    dequantize,
    quantize,
    require_quantized,
    require_symmetric_int16,
    require_type,
    rescale,
)

_QUANTIZES_TO = {
    FLOAT32: QUANTIZED,
    DType.FLOAT16: QUANTIZED,
    DType.INT8: QUANTIZED,
    DType.UINT8: QUANTIZED,
    DType.INT16: (DType.INT8, DType.INT16, INT32),
    INT32: (DType.INT8, DType.INT16),
}


def _requantized(node: Node, value: Expr) -> Expr:
    source = node.input(0)
    output = node.output
    require_quantized(source, output)
    if source.dtype is output.dtype:
        require_symmetric_int16(source, output)
    return rescale(value - source.zero_point, source.scale / output.scale, output)


def validate_quantize_operator(node: Node) -> Buffer:
    source = node.input(0)
    output = node.output
    require(
        output.dtype in _QUANTIZES_TO.get(source.dtype, ()),
        f"cannot quantize {source.dtype} to {output.dtype}",
    )
    require(output.quantization, "the output needs a scale")
    if not source.dtype.is_float:
        return map_elements(node, _requantized)
    return node.build.map(
        output.shape, output.dtype, lambda at: quantize(load(source.buffer, at), output, at)
    )


def validate_dequantize_operator(node: Node) -> Buffer:
    source = node.input(0)
    shape = node.output.shape
    require_type(source, (*QUANTIZED, DType.INT4, DType.FLOAT16))
    if source.dtype.is_float:
        return node.build.map(shape, FLOAT32, lambda at: load(source.buffer, at))
    require_symmetric_int16(source)
    return node.build.map(shape, FLOAT32, lambda at: dequantize(load(source.buffer, at), source, at))


def _converted(node: Node, value: Expr) -> Expr:
    """A value as CAST converts it. Integers wrap, floats saturate, and NaN becomes the greatest integer."""
    dtype = node.output.dtype
    if not (value.dtype.is_float and dtype.is_integer):
        return value
    least, greatest = dtype.limits
    return select(value < float(greatest + 1), cast(maximum(value, float(least)), dtype), greatest)


def validate_cast_operator(node: Node) -> Buffer:
    source = node.input(0)
    output = node.output
    require(
        output.dtype is not DType.INT4 and (source.dtype is not DType.INT4 or output.dtype is FLOAT32),
        f"cannot cast {source.dtype} to {output.dtype}",
    )
    return map_elements(node, _converted)


OPERATORS = {
    "QUANTIZE": Support(
        validate_quantize_operator, "float32, float16, int8, uint8, int16, int32", "no int4 output"
    ),
    "DEQUANTIZE": Support(validate_dequantize_operator, "float16, int8, uint8, int16, int4"),
    "CAST": Support(validate_cast_operator, "all", "no int4 output"),
}

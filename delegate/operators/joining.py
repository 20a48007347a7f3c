"""Operators that put tensors, or copies of one tensor, side by side."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litekiln.graph.shapes import resolve_axis
from litekiln.graph.tensor import DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import FLOAT32, INT32, Expr, cast, clamp, constant, load, select
from litekiln.kernels.ir.indexing import Indices, load_broadcast
from litekiln.kernels.ir.requantize import round_half_away
from litekiln.lowering.data_movement import (
    ANY,
    NUMBERS,
    USUAL,
    Types,
    copied_input,
    integers,
    is_quantized_alike,
    listed,
    only_element,
    require_copyable,
    require_quantized_alike,
)
from litekiln.lowering.node import Node, Operand, Support, require
from litekiln.lowering.quantized import require_symmetric_int16

CONCATENATION_TYPES: Types = USUAL | {DType.UINT32}
PACK_TYPES: Types = NUMBERS | {DType.UINT32}


def _piecewise(index: Expr, pieces: Sequence[tuple[int, Expr]]) -> Expr:
    """The value of the last (start, value) pair whose start `index` has reached."""
    if len(pieces) == 1:
        return pieces[0][1]
    middle = len(pieces) // 2
    first = _piecewise(index, pieces[:middle])
    second = _piecewise(index, pieces[middle:])
    return select(index < pieces[middle][0], first, second)


def validate_concatenation_operator(node: Node) -> Buffer:
    sources = node.inputs
    output = node.output
    require_copyable(node, CONCATENATION_TYPES, *sources)
    require(node.options["fused_activation_function"] == "NONE", "a fused activation is not supported")
    require_symmetric_int16(*sources, output)
    if output.dtype is DType.INT8:
        require_quantized_alike(node, *sources)
    if not sources[0].shape:
        require(all(source.buffer.is_known for source in sources), "scalar inputs must be constant")
        pieces = list(enumerate(only_element(source.buffer) for source in sources))
        return node.build.map(output.shape, output.dtype, lambda at: _piecewise(at[0], pieces))
    axis = resolve_axis(node.options["axis"], len(output.shape))

    def element(at: Indices) -> Expr:
        pieces = []
        start = 0
        for source in sources:
            if source.shape[axis]:
                value = load(source.buffer, (*at[:axis], at[axis] - start, *at[axis + 1 :]))
                pieces.append((start, _rescaled(value, source, output)))
                start += source.shape[axis]
        return _piecewise(at[axis], pieces) if pieces else constant(0, output.dtype)

    return node.build.map(output.shape, output.dtype, element)


def _rescaled(value: Expr, source: Operand, output: Operand) -> Expr:
    """An input's element as CONCATENATION stores it. It rescales only uint8, and that in float32."""
    if output.dtype is not DType.UINT8 or is_quantized_alike(source, output):
        return value
    require(output.scale > 0, "the output has no scale to bring the inputs to")
    with np.errstate(all="ignore"):
        scale = np.float32(source.scale) * (np.float32(1) / np.float32(output.scale))
        bias = np.float32(-source.zero_point) * scale
    rounded = cast(round_half_away(cast(value, FLOAT32) * float(scale) + float(bias)), INT32)
    return clamp(rounded + output.zero_point, *DType.UINT8.limits)


def validate_pack_operator(node: Node) -> Buffer:
    sources = node.inputs
    output = node.output
    require_copyable(node, PACK_TYPES, *sources)
    require_quantized_alike(node, *sources)
    if len(sources) == 1:
        return node.build.view(sources[0].buffer, output.shape)
    axis = resolve_axis(node.options["axis"], len(output.shape))

    def element(at: Indices) -> Expr:
        values = [load(source.buffer, (*at[:axis], *at[axis + 1 :])) for source in sources]
        return _piecewise(at[axis], list(enumerate(values)))

    return node.build.map(output.shape, output.dtype, element)


def validate_tile_operator(node: Node) -> Buffer:
    source = copied_input(node, ANY).buffer
    integers(node, 1, "multiples")

    def element(at: Indices) -> Expr:
        return load(source, [index % max(extent, 1) for index, extent in zip(at, source.shape, strict=True)])

    return node.build.map(node.output.shape, source.dtype, element)


def validate_broadcast_to_operator(node: Node) -> Buffer:
    source = copied_input(node, ANY).buffer
    integers(node, 1, "sizes")
    return node.build.map(node.output.shape, source.dtype, lambda at: load_broadcast(source, at))


OPERATORS = {
    "BROADCAST_TO": Support(validate_broadcast_to_operator, listed(ANY)),
    "CONCATENATION": Support(
        validate_concatenation_operator, listed(CONCATENATION_TYPES), "no fused activation"
    ),
    "PACK": Support(validate_pack_operator, listed(PACK_TYPES)),
    "TILE": Support(validate_tile_operator, listed(ANY)),
}

"""Pools over 2-D and 3-D windows, and MediaPipe's pool with indices and its inverse."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from litekiln.graph import extents, shapes
from litekiln.graph.tensor import DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Epilogue
from litekiln.kernels.ir.expression import (
    FLOAT32,
    INT32,
    Expr,
    Operand,
    as_index,
    cast,
    clamp,
    equal,
    load,
    maximum,
    select,
)
from litekiln.kernels.ir.functions import square_root
from litekiln.kernels.ir.indexing import Indices, flatten, load_padded
from litekiln.kernels.ir.primitives import Fold
from litekiln.lowering.node import Node, Support, require
from litekiln.lowering.quantized import (
    FLOAT32_MAX,
    activation_range,
    clamp_to_activation,
    fused_activation,
    saturate,
)

_TYPES_3D = (FLOAT32, DType.INT8, DType.INT16)
_TYPES_2D = (*_TYPES_3D, DType.UINT8)
_LONGEST_UNTRIMMED_WINDOW = 16
_LOWEST = -FLOAT32_MAX  # where MediaPipe's maxima start
_INDEX_MARGIN = 0.1  # MediaPipe adds this to an index held as a float, so that truncating it is safe


@dataclass(frozen=True)
class _Axis:
    """A window on one axis of `extent` elements, less the taps that only ever read padding."""

    window: shapes.Window
    extent: int

    @property
    def _is_trimmed(self) -> bool:
        """On a free axis a short window keeps all its taps, so that their number is a constant."""
        return extents.is_fixed(self.extent) or self.window.size > _LONGEST_UNTRIMMED_WINDOW

    @property
    def first_tap(self) -> int:
        last_start = extents.maximum(self.window.output - 1, 0) * self.window.stride
        return extents.maximum(self.window.before - last_start, 0) if self._is_trimmed else 0

    @property
    def taps(self) -> int:
        end = extents.minimum(self.window.size, self.extent + self.window.before)
        return extents.maximum(end - self.first_tap, 0) if self._is_trimmed else self.window.size

    def position(self, output: Expr, tap: Expr) -> Expr:
        return output * self.window.stride + tap + (self.first_tap - self.window.before)

    def count(self, output: Expr) -> Expr:
        """How many taps are inside the input."""
        start = output * self.window.stride - self.window.before
        count = self.window.size - maximum(-start, 0) - maximum(start + (self.window.size - self.extent), 0)
        # The clamp changes nothing, but gives the count the narrow range that a fast division needs.
        return count if extents.is_fixed(self.extent) else clamp(count, 1, self.window.size)


class _Pool:
    def __init__(self, node: Node, dtypes: tuple[DType, ...]) -> None:
        self.node = node
        self.source = node.input(0).buffer
        dtype = node.input(0).dtype
        sides = self.source.shape[1:-1]
        require(dtype in dtypes, f"{dtype} input is not supported")
        require(node.output.dtype is dtype, f"{dtype} input cannot give {node.output.dtype} output")
        self.axes = [_Axis(*pair) for pair in zip(shapes.windows(node.options, sides), sides, strict=True)]

    def read(self, at: Indices, taps: Indices, fill: Operand) -> Expr:
        where = [axis.position(*pair) for axis, *pair in zip(self.axes, at[1:-1], taps, strict=True)]
        return load_padded(self.source, (at[0], *where, at[-1]), fill)

    def count(self, at: Indices) -> Expr:
        counts = (axis.count(output) for axis, output in zip(self.axes, at[1:-1], strict=True))
        return math.prod(counts, start=as_index(1))

    def fold(self, fold: Fold, element: Callable[[Indices, Indices], Expr], finish: Epilogue) -> Buffer:
        taps = tuple(axis.taps for axis in self.axes)
        return self.node.build.reduce(self.node.output.shape, self.source.dtype, fold, taps, element, finish)

    def activated(self, value: Expr, _: Indices = ()) -> Expr:
        activation = fused_activation(self.node)
        if value.dtype.is_float:
            return clamp_to_activation(value, activation)
        return (
            value if activation == "NONE" else clamp(value, *activation_range(activation, self.node.output))
        )

    def greatest(self, finish: Epilogue) -> Buffer:
        least = -math.inf if self.source.dtype.is_float else self.source.dtype.limits[0]
        return self.fold(Fold.MAXIMUM, lambda at, taps: self.read(at, taps, least), finish)

    def average(self) -> Buffer:
        return self.fold(
            Fold.SUM,
            lambda at, taps: self.read(at, taps, 0),
            lambda total, at: self.activated(_mean(total, self.count(at))),
        )


def _mean(total: Expr, count: Expr) -> Expr:
    """total / count. Integers round half away from zero."""
    if total.dtype.is_float:
        return total / cast(count, FLOAT32)
    dividend = abs(total) + (count >> 1)
    if count.is_constant:
        quotient = dividend // max(count.detail, 1)
    elif dividend.bounds[0] >= 0 and dividend.bounds[1] < 2**23:
        # Vectors have no integer division, and at this size a float quotient cannot round up to a whole.
        quotient = cast(cast(dividend, FLOAT32) / cast(count, FLOAT32), INT32)
    else:
        quotient = dividend / count
    return select(total < 0, -quotient, quotient)


def validate_average_pool2d_operator(node: Node) -> Buffer:
    return _Pool(node, _TYPES_2D).average()


def validate_average_pool3d_operator(node: Node) -> Buffer:
    return _Pool(node, _TYPES_3D).average()


def validate_max_pool2d_operator(node: Node) -> Buffer:
    pool = _Pool(node, _TYPES_2D)
    return pool.greatest(pool.activated)


def validate_max_pool3d_operator(node: Node) -> Buffer:
    pool = _Pool(node, _TYPES_3D)
    return pool.greatest(pool.activated)


def validate_l2_pool2d_operator(node: Node) -> Buffer:
    pool = _Pool(node, (FLOAT32,))
    return pool.fold(
        Fold.SUM,
        lambda at, taps: pool.read(at, taps, 0) * pool.read(at, taps, 0),
        lambda total, at: saturate(pool.activated(square_root(_mean(total, pool.count(at))))),
    )


def validate_max_pool_with_argmax_operator(node: Node) -> list[Buffer]:
    """The maxima, and the index of each within its window: that of the first, row by row."""
    pool = _Pool(node, (FLOAT32,))
    require(len(node.outputs) == 2 and node.outputs[1].dtype is FLOAT32, "the indices must be float32")
    rows, columns = pool.axes
    sizes = rows.window.size, columns.window.size
    maxima = pool.greatest(lambda total, _: maximum(total, _LOWEST))

    def index_if_greatest(at: Indices, taps: Indices) -> Expr:
        value = pool.read(at, taps, _LOWEST)
        index = flatten((taps[0] + rows.first_tap, taps[1] + columns.first_tap), sizes)
        return select(equal(value, load(maxima, at)) & (value > _LOWEST), index, math.prod(sizes))

    indices = pool.fold(
        Fold.MINIMUM,
        index_if_greatest,
        lambda first, _: cast(select(first < math.prod(sizes), first, 0), FLOAT32) + _INDEX_MARGIN,
    )
    return [node.build.map(maxima.shape, FLOAT32, lambda at: pool.activated(load(maxima, at))), indices]


def validate_max_unpooling_operator(node: Node) -> Buffer:
    values, indices = node.inputs
    require(values.dtype is node.output.dtype is FLOAT32, "the values must be float32")
    require(indices.dtype in (FLOAT32, INT32), f"{indices.dtype} indices are not supported")
    unpool = _unpool_in_windows if indices.dtype is FLOAT32 else _unpool_in_images
    return unpool(node, values.buffer, indices.buffer)


def _unpool_in_windows(node: Node, values: Buffer, indices: Buffer) -> Buffer:
    """MediaPipe's operator: a float index counts the places of its own window."""
    options = node.options
    batch, height, width, channels = values.shape
    sizes = options["filter_height"], options["filter_width"]
    require(sizes == (options["stride_h"], options["stride_w"]), "the filter must be as large as the stride")

    def element(at: Indices) -> Expr:
        sample, y, row, x, column, channel = at
        source = sample, y, x, channel
        is_chosen = equal(cast(load(indices, source), INT32), flatten((row, column), sizes))
        return select(is_chosen, load(values, source), 0.0)

    blocks = node.build.map((batch, height, sizes[0], width, sizes[1], channels), FLOAT32, element)
    return node.build.view(blocks, node.output.shape)


def _unpool_in_images(node: Node, values: Buffer, indices: Buffer) -> Buffer:
    """TfLite's operator of the same name: an int32 index counts the elements of its output image."""
    batch = node.output.shape[0]
    size = math.prod(node.output.shape[1:])
    images = node.build.scatter(
        (batch, size),
        FLOAT32,
        lambda _: as_index(0),
        values.shape,
        lambda at: ((at[0], load(indices, at)), load(values, at)),
    )
    return node.build.view(images, node.output.shape)


OPERATORS: dict[str, Support] = {
    "AVERAGE_POOL_2D": Support(validate_average_pool2d_operator, "float32, int8, uint8, int16"),
    "MAX_POOL_2D": Support(validate_max_pool2d_operator, "float32, int8, uint8, int16"),
    "L2_POOL_2D": Support(validate_l2_pool2d_operator, "float32"),
    "AveragePool3D": Support(validate_average_pool3d_operator, "float32, int8, int16"),
    "MaxPool3D": Support(validate_max_pool3d_operator, "float32, int8, int16"),
    "MaxPoolingWithArgmax2D": Support(validate_max_pool_with_argmax_operator, "float32"),
    "MaxUnpooling2D": Support(
        validate_max_unpooling_operator, "float32", "with float32 indices, the filter equals the stride"
    ),
}

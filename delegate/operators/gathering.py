"""Operators that read or write at indices that another tensor holds."""

from __future__ import annotations

from collections.abc import Sequence

from litekiln.graph.shapes import gather_axes
from litekiln.graph.tensor import DType, Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import (
    BOOL,
    FLOAT32,
    INT32,
    Expr,
    as_index,
    cast,
    check,
    clamp,
    constant,
    load,
)
from litekiln.kernels.ir.indexing import Indices, is_inside, load_padded
from litekiln.kernels.ir.requantize import per_channel
from litekiln.lowering.data_movement import (
    ANY,
    INDICES,
    INT32_ONLY,
    NUMBERS,
    USUAL,
    Types,
    copied_input,
    listed,
    offset_by,
    require_copyable,
    tabulated,
)
from litekiln.lowering.node import Input, Node, Support, require
from litekiln.lowering.quantized import require_type

GATHER_INDICES: Types = INDICES | {DType.INT16}
SCATTER_TYPES: Types = NUMBERS - {DType.INT16} | {BOOL}
DYNAMIC_RANGE_TABLES: Types = frozenset({DType.INT4, DType.INT8, DType.UINT8})


def _indices(node: Node, position: int, types: Types) -> Buffer:
    require_type(node.input(position), types, "indices")
    return node.input(position).buffer


def _checked(value: Expr, indices: Indices, shape: Shape, name: str) -> Expr:
    return check(is_inside(indices, shape), value, f"{name} index out of bounds")


def _gathered(source: Input, indices: Buffer) -> Buffer:
    """What to load from. Indices that arrive at run time leave most of a large constant untouched on disk."""
    return source.buffer if source.table is None or indices.is_constant else source.table


def validate_gather_operator(node: Node) -> Buffer:
    indices = _indices(node, 1, GATHER_INDICES)
    source = _gathered(copied_input(node, USUAL), indices)
    axis, shared = gather_axes(node.options, source.shape, indices.shape)
    end = axis + indices.rank - shared

    def element(at: Indices) -> Expr:
        where = (*at[:shared], *at[axis:end])
        index = load(indices, where)
        if indices.is_constant and indices.rank == 1 and index.fits(INT32):
            index = tabulated(indices.value, where[0])
        value = load(source, (*at[:axis], index, *at[end:]))
        return _checked(value, [index], (source.shape[axis],), "gather")

    return node.build.map(node.output.shape, source.dtype, element)


def _addressed(indices: Buffer, at: Indices) -> list[Expr]:
    """For a point of the slices that the rows of `indices` address, its place in the whole tensor."""
    outer = indices.rank - 1
    return [*(load(indices, (*at[:outer], axis)) for axis in range(indices.shape[-1])), *at[outer:]]


def validate_gather_nd_operator(node: Node) -> Buffer:
    indices = _indices(node, 1, GATHER_INDICES)
    source = _gathered(copied_input(node, USUAL), indices)

    def element(at: Indices) -> Expr:
        where = _addressed(indices, at)
        return _checked(load(source, where), where, source.shape, "gather_nd")

    return node.build.map(node.output.shape, source.dtype, element)


def validate_embedding_lookup_operator(node: Node) -> Buffer:
    indices = _indices(node, 0, INT32_ONLY)
    table = node.input(1)
    output = node.output
    is_dynamic_range = table.dtype is not output.dtype and output.dtype in (FLOAT32, DType.FLOAT16)
    if is_dynamic_range:
        _require_dynamic_range_table(table)
    else:
        require_copyable(node, ANY, table)
        require(not (table.quantization and table.quantization.is_per_axis), "row scales need a float output")

    def element(at: Indices) -> Expr:
        row = load(indices, at[:1])
        value = load(_gathered(table, indices), (row, *at[1:]))
        if is_dynamic_range and table.quantization:
            # TfLite reads a uint8 table as the int8 one that old converters meant.
            steps = cast(cast(value, DType.INT8), FLOAT32)
            value = steps * per_channel(table.quantization.scales, row, FLOAT32)
        return _checked(value, [row], table.shape[:1], "Embedding Lookup:")

    return node.build.map(output.shape, output.dtype, element)


def _require_dynamic_range_table(table: Input) -> None:
    require_type(table, DYNAMIC_RANGE_TABLES, "tables with a float output")
    quantization = table.quantization
    rows = table.shape[0]
    require(quantization and not quantization.zero_points[0], "the table must have a zero point of 0")
    if quantization and quantization.is_per_axis:
        require(quantization.axis == 0, "scales must be one to a row")
    row_length = table.buffer.size // max(rows, 1)
    require(
        table.dtype is not DType.INT4 or row_length % 2 == 0,
        "the rows of an int4 table must have an even length",
    )


def validate_scatter_nd_operator(node: Node) -> Buffer:
    """Updates to one place add up around the output's zero point, and wrap around rather than saturate."""
    indices = _indices(node, 0, INT32_ONLY)
    updates = copied_input(node, SCATTER_TYPES, 1).buffer
    require_type(node.input(2), INT32_ONLY, "sizes")
    shape = node.output.shape
    dtype = INT32 if updates.dtype is BOOL else updates.dtype
    zero = node.output.zero_point

    def write(at: Indices) -> tuple[Indices, Expr]:
        where = _addressed(indices, at)
        return where, _checked(cast(load(updates, at), dtype) - zero, where, shape, "scatter_nd")

    sums = node.build.scatter(
        shape, dtype, lambda _: constant(zero, dtype), updates.shape, write, accumulates=True
    )
    return node.build.map(shape, BOOL, lambda at: load(sums, at)) if updates.dtype is BOOL else sums


def validate_dynamic_update_slice_operator(node: Node) -> Buffer:
    source = copied_input(node, ANY).buffer
    update = node.input(1).buffer
    require_copyable(node, ANY, node.input(1))
    starts = _clamped_starts(_indices(node, 2, INDICES), source.shape, update.shape)
    if not all(start.is_constant for start in starts):
        # Read as a map, the update would be read for every element of the output.
        return node.build.scatter(
            source.shape,
            source.dtype,
            lambda at: load(source, at),
            update.shape,
            lambda at: (offset_by(at, starts), load(update, at)),
            is_distinct=True,
        )
    back = [-start for start in starts]
    return node.build.map(
        source.shape, source.dtype, lambda at: load_padded(update, offset_by(at, back), load(source, at))
    )


def _clamped_starts(starts: Buffer, whole: Shape, part: Shape) -> Sequence[Expr]:
    """Where the update starts on each axis. One that would overhang is moved back inside."""
    return [as_index(clamp(load(starts, [axis]), 0, whole[axis] - size)) for axis, size in enumerate(part)]


OPERATORS = {
    "DYNAMIC_UPDATE_SLICE": Support(validate_dynamic_update_slice_operator, listed(ANY)),
    "EMBEDDING_LOOKUP": Support(
        validate_embedding_lookup_operator,
        f"{listed(ANY)}; {listed(DYNAMIC_RANGE_TABLES)} tables with a float output",
        "no blockwise scales",
    ),
    "GATHER": Support(validate_gather_operator, listed(USUAL)),
    "GATHER_ND": Support(validate_gather_nd_operator, listed(USUAL)),
    "SCATTER_ND": Support(validate_scatter_nd_operator, listed(SCATTER_TYPES)),
}

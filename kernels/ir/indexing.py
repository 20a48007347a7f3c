"""The usual ways to read a buffer: broadcast, padded, reshaped, or as a table."""

from __future__ import annotations

from collections.abc import Sequence

from litekiln.graph.extents import at_most, is_fixed, maximum, same
from litekiln.graph.tensor import Array, Shape
from litekiln.kernels.ir.buffer import Buffer, row_major_strides
from litekiln.kernels.ir.expression import (
    BOOL,
    Expr,
    Operand,
    as_index,
    constant,
    difference_range,
    linear_form,
    linear_sum,
    load,
    select,
)
from litekiln.kernels.ir.operations import Op

Indices = Sequence[Expr]


def load_broadcast(buffer: Buffer, indices: Indices) -> Expr:
    """An element, broadcast as in NumPy: the last axes align, and those of extent 1 ignore their index."""
    return load(buffer, indices[len(indices) - buffer.rank :])


def is_inside(indices: Indices, shape: Shape) -> Expr:
    inside = constant(True, BOOL)
    for index, extent in zip(indices, shape, strict=True):
        inside = inside & (index >= 0) & (index < extent)
    return inside


def is_below(index: Expr, extent: int, margin: int = 0) -> bool:
    """Whether an index is known to lie from 0 up to `extent`, give or take `margin`."""
    least, greatest = index.bounds if is_fixed(extent) else difference_range(index)
    return at_most(-margin, least) and at_most(greatest, extent - 1 + margin)


def where_test_changes(test: Expr) -> tuple[Expr, int] | None:
    """For an int32 comparison, clamp or absolute value of one axis: the axis, and where it flips."""
    difference = test.args[0] if test.op is Op.ABSOLUTE else test.args[0] - test.args[1]
    terms, offset = linear_form(difference)
    if len(terms) != 1:
        return None
    ((index, factor),) = terms.items()
    if index.op is not Op.AXIS or not is_fixed(index.extent, factor, offset):
        return None
    if test.op is Op.LESS_EQUAL:  # so that every test is factor * index + offset < 0
        offset -= 1
    change = -(offset // factor) if factor > 0 else offset // -factor + 1
    return (index, change) if 0 < change < index.extent else None


def load_padded(buffer: Buffer, indices: Indices, fill: Operand) -> Expr:
    """An element, or `fill` wherever an index is out of range. Passes recognise this form."""
    return select(is_inside(indices, buffer.shape), load(buffer, indices), fill)


def look_up(table: Array, index: Expr) -> Expr:
    return load(Buffer.constant(table), [index])


def flatten(indices: Indices, shape: Shape) -> Expr:
    position = as_index(0)
    for index, stride in zip(indices, row_major_strides(shape), strict=True):
        position = position + index * stride
    return _rejoin(position)


def _rejoin(position: Expr) -> Expr:
    """Turn x // d * d + x % d back into x."""
    terms, offset = linear_form(position)
    for term, factor in terms.items():
        if term.op is Op.MODULO:
            whole = term.args[0]
            divisor = term.args[1].detail
            if same(terms.get(whole // divisor, 0), factor * divisor):
                rest = {other: terms[other] for other in terms if other not in (term, whole // divisor)}
                return _rejoin(linear_sum(rest, offset) + whole * factor)
    return position


def unflatten(position: Expr, shape: Shape) -> tuple[Expr, ...]:
    """The indices of a row-major position.

    It divides by one axis at a time, the form that `flatten` undoes, so dense loads need no division.
    """
    indices = []
    for extent in reversed(shape):
        indices.append(position % maximum(extent, 1))
        position = position // maximum(extent, 1)
    return tuple(reversed(indices))


def is_same_position(first: Expr, second: Expr) -> bool:
    terms, offset = linear_form(first, minus=second)
    return not terms and same(offset, 0)


def reshape_indices(indices: Indices, shape: Shape, new_shape: Shape) -> tuple[Expr, ...]:
    """Where the element at `indices` of `shape` is in `new_shape`."""
    return unflatten(flatten(indices, shape), new_shape)

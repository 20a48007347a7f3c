"""Writing elements at given positions into a copy of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litekiln.graph import get_unsigned_axis
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder.control_flow import Step, imported, repeat
from litekiln.parsers.builder.draft import Draft
from litekiln.parsers.builder.extents import Extent, product
from litekiln.parsers.builder.indexing import flat_positions, flat_rows, gather
from litekiln.parsers.builder.movement import expand, reshape, stack
from litekiln.parsers.builder.value import Value, apply, cast, check_same_type


def scatter_elements(value: Value, positions: Value, updates: Value, axis: int, code: str | None) -> Value:
    """Put each update at its position along an axis, or combine the two with the operator `code`."""
    fits = value.draft.may_be_equal(positions.shape, updates.shape)
    check(fits, f"updates of shape {updates.shape} do not suit indices of shape {positions.shape}")
    rows = flat_positions(value.shape, positions, get_unsigned_axis(value.rank, axis))
    return _scatter(value, value.rank, rows, updates, code)


def scatter_tuples(value: Value, positions: Value, updates: Value, code: str | None) -> Value:
    """The same for the slices that the tuples along the last axis of `positions` name."""
    return _scatter(value, int(positions.shape[-1]), flat_rows(value.shape, positions), updates, code)


def _scatter(value: Value, depth: int, rows: Value, updates: Value, code: str | None) -> Value:
    check_same_type([value, updates])
    if rows.size == 0:
        return value
    if value.dtype not in (DType.FLOAT32, DType.INT32, DType.INT64) and not value.dtype.is_float:
        wide = _scatter(cast(value, DType.INT32), depth, rows, cast(updates, DType.INT32), code)
        return cast(wide, value.dtype)
    height, width = product(value.shape[:depth]), product(value.shape[depth:])
    table, updates = reshape(value, (height, width)), reshape(updates, (rows.size, width))
    rows = reshape(cast(rows, DType.INT32), (rows.size, 1))
    if code == "ADD":
        result = table + _summed(rows, updates, height)
    elif code:
        result = _combined_in_turn(code, table, rows, updates)
    else:
        counts = _summed(rows, expand(value.like(1), rows.shape), height)
        # A row that is named several times, with the same update, gets that update.
        written = _summed(rows, updates, height) / apply("MAXIMUM", counts, 1)
        result = apply("SELECT_V2", apply("GREATER", counts, 0), written, table)
    return reshape(result, value.shape)


def _summed(rows: Value, updates: Value, height: Extent) -> Value:
    """A table of zeros, with each update added to its row."""
    shape = (height, updates.shape[1])
    if rows.data is not None and updates.data is not None and isinstance(height, int):
        sums = np.zeros((height, updates.data.shape[1]), updates.data.dtype)
        np.add.at(sums, rows.data[:, 0], updates.data)
        return updates.like(sums)
    return rows.emit("SCATTER_ND", [rows.stored(), updates.stored(), rows.draft.sizes.vector(shape)], shape)


def _combined_in_turn(code: str, table: Value, rows: Value, updates: Value) -> Value:
    def update_row(draft: Draft, number: Value, states: Sequence[Value]) -> Step:
        row, update = (gather(imported(draft, value), number, 0) for value in (rows, updates))
        combined = apply(code, gather(states[0], row, 0), update)
        start = stack([reshape(row, ()), row.like(0)])
        inputs = [states[0].stored(), combined.stored(), start.stored()]
        return Step([states[0].emit("DYNAMIC_UPDATE_SLICE", inputs, table.shape)])

    return repeat(table.draft, rows.shape[0], [table], update_row)[0]

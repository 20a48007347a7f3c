"""Cheaper forms for functions of one or two 8-bit values, proved by trying every input."""

from __future__ import annotations

import itertools

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.ir.evaluate import evaluate
from litekiln.kernels.ir.expression import INT32, USES_CHECK, Expr, clamp, constant, is_data
from litekiln.kernels.ir.indexing import look_up
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.requantize import Rounding
from litekiln.kernels.ir.traversal import rewrite, substitute, walk

_COSTS = {Op.CONSTANT: 0, Op.REQUANTIZE: 5, Op.MULTIPLY_HIGH: 6, Op.DIVIDE: 12, Op.SQUARE_ROOT: 10}


def _is_narrow(value: Expr) -> bool:
    return is_data(value) and value.dtype is INT32 and value.bounds[1] - value.bounds[0] < 256


def _every_value(source: Expr) -> Array:
    return np.arange(source.bounds[0], source.bounds[1] + 1, dtype=np.int32)


def _sole_sources(root: Expr) -> dict[Expr, Expr | None]:
    """For each node, the deepest 8-bit value that alone decides it."""
    sources: dict[Expr, Expr | None] = {}
    for part in walk(root):
        found = {sources[arg] for arg in part.args if not arg.is_constant}
        is_opaque = part.op is Op.CHECK or (part.op is Op.LOAD and not part.detail.is_constant)
        if len(found) == 1 and None not in found and not is_opaque:
            sources[part] = found.pop()
        else:
            sources[part] = part if _is_narrow(part) else None
    return sources


def tabulate(root: Expr, byte_lookup_cost: int, lookup_cost: int) -> Expr:
    """Replace each function of one 8-bit value by a table, where that costs fewer operations."""
    sources = _sole_sources(root)
    outermost = [root] + [arg for part in sources for arg in part.args if sources[arg] is not sources[part]]
    replacements = {}
    for part in dict.fromkeys(outermost):
        source = sources[part]
        if source is None or source is part or source.uses & USES_CHECK:
            continue
        steps = walk(part, known={source})
        cost = sum(lookup_cost if step.op is Op.LOAD else _COSTS.get(step.op, 1) for step in steps)
        # Bytes that go from memory to memory are looked up without being widened at all.
        is_direct = (
            part is root and source.op is Op.LOAD and _is_narrow(part) and byte_lookup_cost < lookup_cost
        )
        if cost > (1 if is_direct else 3):
            table = np.broadcast_to(
                evaluate(part, {source: _every_value(source)}, {}), _every_value(source).shape
            )
            simpler = _as_offset(table, source) if part.dtype is INT32 else None
            if simpler is not None:
                replacements[part] = simpler
            elif is_direct or cost > (byte_lookup_cost if _is_narrow(part) else lookup_cost):
                replacements[part] = _as_table(table, source, part)
    return _substitute_nested(root, replacements)


def _substitute_nested(root: Expr, replacements: dict[Expr, Expr]) -> Expr:
    """Substitute, also inside the replacements, whose sources may hold tables of their own."""
    settled: dict[Expr, Expr] = {}
    for part in walk(root):
        if part in replacements:
            settled[part] = substitute(replacements[part], settled)
    return substitute(root, settled) if settled else root


def _as_offset(table: Array, source: Expr) -> Expr | None:
    """Many requantizations only move the zero point."""
    inputs, low, high = _every_value(source), int(table[0]), int(table[-1])
    middle = int(np.argmax(table > low))
    offset = int(table[middle]) - int(inputs[middle])
    is_offset = low <= high and (np.clip(inputs.astype(np.int64) + offset, low, high) == table).all()
    return clamp(source + offset, low, high) if is_offset else None


def _as_table(table: Array, source: Expr, result: Expr) -> Expr:
    index = source - source.bounds[0]
    if not _is_narrow(result):
        return look_up(np.array(table), index)
    least = int(table.min())
    if least >= 0 and table.max() < 256:
        return look_up(table.astype(np.uint8), index)
    return look_up((table - least).astype(np.uint8), index) + least


def straighten_sums(root: Expr) -> Expr:
    """Turn a requantized sum of two scaled 8-bit values into (a * A + b * B + C) >> shift."""

    def straightened(part: Expr) -> Expr:
        is_candidate = part.op is Op.REQUANTIZE and _is_narrow(part) and not part.uses & USES_CHECK
        slopes = _slopes(part, is_root=True) if is_candidate else None
        line = _fit_plane(part, slopes) if slopes and len(slopes) == 2 else None
        return part if line is None else line

    return rewrite(root, straightened)


def _slopes(part: Expr, is_root: bool = False) -> dict[Expr, float] | None:
    """The real coefficient of each 8-bit value in a nearly linear expression."""
    if part.is_constant:
        return {}
    is_byte_table = part.op is Op.LOAD and part.dtype is INT32 and part.detail.dtype.size == 1
    if (_is_narrow(part) or is_byte_table) and not is_root:
        is_offset = part.op is Op.ADD and part.args[1].is_constant
        return {part.args[0] if is_offset else part: 1.0}
    if part.op in (Op.ADD, Op.SUBTRACT):
        factors = [1.0, 1.0 if part.op is Op.ADD else -1.0]
    elif (
        part.op is Op.REQUANTIZE
        and len(part.detail.mantissas) == 1
        and part.detail.rounding is Rounding.DOUBLE
    ):
        factors = [float(part.detail.multipliers[0])]
    elif part.op in (Op.MULTIPLY, Op.SHIFT_LEFT) and part.args[1].is_constant:
        factors = [float(part.args[1].detail) if part.op is Op.MULTIPLY else 2.0 ** part.args[1].detail]
    else:
        return None
    slopes: dict[Expr, float] = {}
    for arg, factor in zip(part.args, factors, strict=False):
        inner = _slopes(arg)
        if inner is None:
            return None
        for source, slope in inner.items():
            slopes[source] = slopes.get(source, 0.0) + slope * factor
    return slopes


def _fit_plane(part: Expr, slopes: dict[Expr, float]) -> Expr | None:
    (first, first_slope), (second, second_slope) = slopes.items()
    rows, columns = _every_value(first)[:, None], _every_value(second)[None, :]
    wanted = evaluate(part, {first: rows, second: columns}, {}).astype(np.int64)
    low, high = part.bounds
    reach = 256 * (abs(first_slope) + abs(second_slope)) + max(abs(low), abs(high)) + 2
    shift = 31 - int(reach).bit_length()
    if shift < 8:
        return None
    least = np.where(wanted > low, wanted << shift, -(2**40))
    beyond = np.where(wanted < high, (wanted + 1) << shift, 2**40)
    for nudges in itertools.product((0, -1, 1), repeat=2):
        factors = [
            round(slope * 2**shift) + nudge for slope, nudge in zip(slopes.values(), nudges, strict=True)
        ]
        plane = rows.astype(np.int64) * factors[0] + columns.astype(np.int64) * factors[1]
        offset = int((least - plane).max())
        if (
            offset < (beyond - plane).min()
            and plane.min() + offset >= -(2**31)
            and plane.max() + offset < 2**31
        ):
            return clamp(
                (first * factors[0] + second * factors[1] + constant(offset, INT32)) >> shift, low, high
            )
    return None

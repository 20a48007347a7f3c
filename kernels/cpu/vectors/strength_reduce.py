"""Rewrites an expression into the cheapest exact form for a target."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from litekiln.graph.tensor import Array, DType
from litekiln.kernels.cpu.planning.memory import is_table
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.cpu.vectors.requantize_fma import LARGEST_RESULT, MAGIC_BITS, Fit, can_fit, fit
from litekiln.kernels.ir.expression import (
    FLOAT32,
    INT32,
    Expr,
    bitcast,
    clamp,
    maximum,
    minimum,
    multiply_add,
    node,
    select,
)
from litekiln.kernels.ir.indexing import look_up
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.requantize import Requantization, expand, per_channel, requantize
from litekiln.kernels.ir.traversal import rewrite
from litekiln.kernels.passes.byte_tables import straighten_sums, tabulate

_GATHER_COST = 14


@dataclass(frozen=True)
class Clamped:
    """clamp(value + offset, low, high)"""

    value: Expr
    offset: int
    low: int
    high: int

    @cached_property
    def unclamped(self) -> Expr:
        return self.value + self.offset


def peel_clamps(root: Expr) -> Clamped:
    """Separate the constant additions and clamps at the top of an integer expression."""
    offset, (low, high) = 0, root.bounds
    while root.op in (Op.ADD, Op.MAXIMUM, Op.MINIMUM) and any(arg.is_constant for arg in root.args):
        inner, number = root.args if root.args[1].is_constant else root.args[::-1]
        moved = offset + (number.detail if root.op is Op.ADD else 0)
        if (inner + moved).bounds == INT32.limits and moved:  # it may wrap around
            break
        root, offset = inner, moved
    # Each layer was monotonic, so the outermost bounds already hold every clamp.
    return Clamped(root, offset, low, high)


def _absorb_clamps(root: Expr) -> Expr:
    """A requantization or a table takes in what is added to it afterwards."""
    if root.dtype is not INT32:
        return root
    peeled = peel_clamps(root)
    inner = peeled.value
    if inner.op is Op.REQUANTIZE and inner is not root:
        moved = replace(inner.detail.shifted(peeled.offset), low=peeled.low, high=peeled.high)
        return requantize(inner.args[0], moved, inner.args[1]) if abs(moved.zero_point) < 2**20 else root
    if inner.op is Op.LOAD and inner.detail.rank == 1 and is_table(inner.detail) and inner is not root:
        table = (inner.detail.value.astype(np.int64) + peeled.offset).clip(peeled.low, peeled.high)
        dtype = next(dtype for dtype in (DType.UINT8, DType.INT8, INT32) if root.fits(dtype))
        return look_up(table.astype(dtype.numpy), inner.args[0])
    return root


def _merge_float_clamps(part: Expr) -> Expr:
    """Every float operator ends in a clamp, and an activation after it is a second one."""
    low, high, inner, depth = -np.inf, np.inf, part, 0
    while inner.op in (Op.MAXIMUM, Op.MINIMUM) and inner.dtype is FLOAT32 and inner.args[0].is_constant:
        limit = min(max(inner.args[0].detail, low), high)
        if limit != limit:
            return part
        low, high = (limit, high) if inner.op is Op.MAXIMUM else (low, limit)
        inner, depth = inner.args[1], depth + 1
    return minimum(high, maximum(low, inner)) if depth > 2 else part


def simplify(root: Expr, target: Target) -> Expr:
    """Everything but choosing the form of each requantization."""
    byte_lookup_cost = 6 if target.permutes_bytes else _GATHER_COST
    root = straighten_sums(_absorb_clamps(rewrite(root, _merge_float_clamps)))
    return _absorb_clamps(tabulate(root, byte_lookup_cost, _GATHER_COST))


class Form(NamedTuple):
    """What a group of channels needs of a fitted requantization. Each need costs an instruction."""

    is_fitted: bool
    has_factor: bool = False
    is_wide: bool = False  # results do not fit in 16 bits before the clamp


def form_for(fitted: Fit, channels: slice) -> Form:
    factors = fitted.factor[channels]
    if not factors.all():
        return Form(False)
    return Form(True, bool(factors.max() > 1), bool(fitted.reach[channels].max() >= 2**15))


def fitted_result(
    started: Expr, channel: Expr, fitted: Fit, form: Form, requantization: Requantization
) -> Expr:
    """The requantization of a value to which `fitted.start` has been added."""

    def table(values: Array, dtype: DType = INT32) -> Expr:
        return per_channel(values, channel, dtype)

    position = started * table(fitted.factor) if form.has_factor else started
    addend = table(fitted.addend, FLOAT32)
    if fitted.is_two_sided:
        is_negative = position < table(fitted.zero_crossing)
        position = select(is_negative, position + table(fitted.negative_shift), position)
        addend = select(is_negative, table(fitted.negative_addend, FLOAT32), addend)
    rounded = multiply_add(bitcast(position, FLOAT32), table(fitted.slope, FLOAT32), addend)
    reach = LARGEST_RESULT if form.is_wide else 2**15 - 1
    bits = node(Op.BITCAST, INT32, (rounded,), None, (MAGIC_BITS - reach, MAGIC_BITS + reach))
    return clamp(bits, MAGIC_BITS + requantization.low, MAGIC_BITS + requantization.high) - MAGIC_BITS


def resolve_requantizations(root: Expr, target: Target) -> Expr:
    def resolved(part: Expr) -> Expr:
        if part.op is not Op.REQUANTIZE:
            return part
        (value, channel), requantization = part.args, part.detail
        if target.has_fused_multiply_add and can_fit(requantization) and value.dtype is INT32:
            least, greatest = (np.full(len(requantization.mantissas), end) for end in value.bounds)
            fitted = fit(requantization, least, greatest)
            if (form := form_for(fitted, slice(None))).is_fitted:
                started = value + per_channel(fitted.start, channel, INT32)
                return fitted_result(started, channel, fitted, form, requantization)
        return expand(part)

    return rewrite(root, resolved)


def strength_reduce(root: Expr, target: Target) -> Expr:
    return resolve_requantizations(simplify(root, target), target)

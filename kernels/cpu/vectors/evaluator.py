"""Reads flattened expressions as LLVM IR, one vector of elements at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from litekiln.graph.extents import is_fixed, same, split_constant
from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.kernel import STATUS, Kernel
from litekiln.kernels.cpu.planning.memory import is_table
from litekiln.kernels.cpu.targets.element_types import stored_type
from litekiln.kernels.cpu.targets.instructions import half_to_float, look_up_bytes
from litekiln.kernels.cpu.vectors.access import Pattern, Place, gather, lane_mask, load_lanes
from litekiln.kernels.cpu.vectors.arithmetic import emit_operation
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.evaluate import evaluate
from litekiln.kernels.ir.expression import USES_AXES, USES_CHECK, Expr, Terms, linear_form
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.traversal import walk
from litekiln.kernels.llvm.function import Index
from litekiln.kernels.llvm.values import I8, I32, I64, Value, literal, literal_vector


class Position(NamedTuple):
    """An axis has the value base + offset + pattern[lane]. No pattern means the same in every lane."""

    base: Index = 0
    offset: int = 0
    pattern: Pattern = ()


@dataclass
class Point:
    """Where one vector is evaluated. An axis that is left out is zero."""

    positions: Mapping[Expr, Position]
    count: int  # of live lanes
    values: dict[Expr, Value] = field(default_factory=dict)  # given, or emitted so far
    stored: dict[Expr, Value] = field(default_factory=dict)  # loads that are done, not yet widened

    def position(self, axis: Expr) -> Position:
        return self.positions.get(axis, _ORIGIN)


_ORIGIN = Position()
_COSTLY_WIDE_OPERATIONS = 6


class Vectors:
    """What is the same in every lane stays a scalar until a vector needs it."""

    def __init__(self, kernel: Kernel, lanes: int) -> None:
        self.kernel, self.code, self.lanes = kernel, kernel.code, lanes
        self._forms: dict[Expr, tuple[Terms, int]] = {}
        self._costly: dict[Expr, bool] = {}
        self._orders: dict[Expr, list[Expr]] = {}

    def vector(self, root: Expr, point: Point) -> Value:
        return self.code.splat(self.value(root, point), self.lanes)

    def value(self, root: Expr, point: Point) -> Value:
        if root not in point.values:
            self.interleave(root, [point])
        return point.values[root]

    def interleave(self, root: Expr, points: Sequence[Point]) -> None:
        """Emit several vectors step by step, so that each one's latencies hide behind the others' work."""
        for part in self._order(root):
            for point in points:
                if part not in point.values:
                    point.values[part] = self._emit(part, point)

    def _order(self, root: Expr) -> list[Expr]:
        """Operands first. A load works its own address out, mostly without evaluating it."""
        if root not in self._orders:
            every, needed = walk(root), {root}
            for part in reversed(every):
                if part in needed and part.op is not Op.LOAD:
                    needed.update(part.args[::2] if self._is_costly_choice(part) else part.args)
            self._orders[root] = [part for part in every if part in needed]
        return self._orders[root]

    def _emit(self, part: Expr, point: Point) -> Value:
        if part.op is Op.CONSTANT:
            return self.kernel.constant(part)
        if part.op is Op.SIZE:
            return self.code.resize(self.code.value(part.detail), I32)
        if part.op is Op.AXIS:
            return self._axis(point.position(part))
        if part.op is Op.LOAD:
            return self._widened(self.load(part, point), part.detail.dtype)
        if self._is_costly_choice(part):
            return self._choose_lazily(part, point)
        args = [point.values[arg] for arg in part.args]
        if part.op is Op.CHECK:
            self._check(args[0], part.detail, point.count)
            return args[1]
        for arg in args:
            if arg.type.lanes:
                args = [each if each.type.lanes else self.code.splat(each, self.lanes) for each in args]
                break
        return emit_operation(self.kernel, part, args)

    def _is_costly_choice(self, part: Expr) -> bool:
        """A select whose first side is a slow path, such as that for the sine of a huge angle."""
        if part.op is Op.SELECT and part not in self._costly:
            own = walk(part.args[1], known=set(walk(*part.args[::2])))
            self._costly[part] = (
                sum(item.dtype.size == 8 and item.op is not Op.LOAD for item in own)
                >= _COSTLY_WIDE_OPERATIONS
                and not part.uses & USES_CHECK
            )
        return self._costly.get(part, False)

    def _choose_lazily(self, part: Expr, point: Point) -> Value:
        code, condition, usual = self.code, point.values[part.args[0]], point.values[part.args[2]]
        lanes = (
            self.lanes if point.count > 1 or any(value.type.lanes for value in point.values.values()) else 0
        )
        usual = code.splat(usual, lanes)
        slot = code.stack(8 * self.lanes)
        code.store(usual, slot)
        with code.when(code.any(condition)):
            rare = self.value(
                part.args[1], Point(point.positions, point.count, dict(point.values), point.stored)
            )
            code.store(code.select(condition, code.splat(rare, lanes), usual), slot)
        return code.load(usual.type, slot)

    def _axis(self, position: Position) -> Value:
        code, (base, offset, pattern) = self.code, position
        if isinstance(base, int):
            return self._lane_numbers(pattern, base + offset) if pattern else literal(I32, base + offset)
        narrow = code.resize(code.value(base), I32)
        if pattern:
            return code.binary("add", code.splat(narrow, self.lanes), self._lane_numbers(pattern, offset))
        return code.binary("add", narrow, offset) if offset else narrow

    def _lane_numbers(self, pattern: Pattern, offset: int) -> Value:
        padded = pattern + pattern[-1:] * (self.lanes - len(pattern))
        return literal_vector(I32, [offset + distance for distance in padded])

    def _check(self, condition: Value, message: str, count: int) -> None:
        code = self.code
        failed = code.binary("xor", condition, True)
        if condition.type.lanes:
            failed = code.binary("and", failed, lane_mask(count, self.lanes))
        with code.when(code.any(failed)):
            code.store(
                literal(I32, self.kernel.context.statuses.status_of(message)), self.kernel.pointer(STATUS)
            )

    def _widened(self, value: Value, dtype: DType) -> Value:
        if dtype is DType.BOOL:
            return self.code.compare("ne", value, 0)
        if dtype is DType.FLOAT16:
            return half_to_float(self.code, self.kernel.target, value)
        if dtype.is_float or dtype in (DType.INT32, DType.INT64):
            return value
        return self.code.resize(value, I64 if dtype is DType.UINT32 else I32, is_signed=dtype.limits[0] < 0)

    def load(self, read: Expr, point: Point) -> Value:
        """The elements as they are stored."""
        if read in point.stored:
            return point.stored[read]
        storage, kernel = read.detail, self.kernel
        scalar, may_overrun = stored_type(storage.dtype), kernel.memory.has_slack(storage)
        place, scattered = self.locate(storage, read.args[0], point)
        if scattered is None and not any(place.pattern):
            return self.code.load_fixed(scalar, place.pointer, place.offset * storage.dtype.size)
        if scattered is None:
            return load_lanes(kernel, scalar.vector(self.lanes), place, may_overrun)
        indices = self.code.binary("add", scattered, self._lane_numbers(place.pattern, place.offset))
        if is_table(storage) and place.pointer == kernel.pointer(storage):
            if scalar is I8 and kernel.target.permutes_bytes and self.lanes == kernel.target.lanes:
                found = look_up_bytes(
                    self.code, kernel.target, place.pointer, self.code.reinterpret(indices, I8)
                )
                return self.code.resize(self.code.reinterpret(found, I32), I8)
            indices = self.code.binary("and", indices, 255)  # spare lanes may hold anything
        return gather(kernel, scalar, place.pointer, indices, point.count, may_overrun)

    def locate(self, storage: Buffer, address: Expr, point: Point) -> tuple[Place, Value | None]:
        """The place, and what to add to each lane's position if that is not known while compiling."""
        if address not in self._forms:
            self._forms[address] = linear_form(address)
        (terms, offset), code, size = self._forms[address], self.code, storage.dtype.size
        pointer, pattern, scattered = self.kernel.pointer(storage), (0,) * point.count, None
        offset -= self.kernel.origins.get(storage, 0)
        for term, factor in terms.items():
            position = point.position(term) if term.op is Op.AXIS else self._static_position(term, point)
            if position is None or (any(position.pattern) and not is_fixed(factor)):
                value = self.value(term, point)
                if value.type.lanes:
                    value = value if same(factor, 1) else code.binary("mul", value, factor)
                    scattered = value if scattered is None else code.binary("add", scattered, value)
                    continue
                position = Position(code.resize(value, I64))
            if isinstance(position.base, int):
                offset += position.base * factor
            else:
                pointer = code.offset(pointer, code.linear(0, (position.base, factor * size)))
            offset += position.offset * factor
            if any(position.pattern):
                pattern = tuple(
                    [so_far + factor * step for so_far, step in zip(pattern, position.pattern, strict=False)]
                )
        varying, offset = split_constant(offset)
        return Place(
            code.offset(pointer, varying, size),
            offset + pattern[0],
            tuple([step - pattern[0] for step in pattern]) if pattern[0] else pattern,
        ), scattered

    def _static_position(self, term: Expr, point: Point) -> Position | None:
        """A term's value in each lane, if no loop and no data has a part in it."""
        if term.uses & ~USES_AXES:
            return None
        known = {}
        for axis in (part for part in walk(term) if part.op is Op.AXIS):
            base, offset, pattern = point.position(axis)
            if not isinstance(base, int):
                return None
            known[axis] = np.array(pattern or (0,) * point.count, np.int32)[: point.count] + np.int32(
                base + offset
            )
        return Position(0, 0, tuple(evaluate(term, known, {}).tolist()))

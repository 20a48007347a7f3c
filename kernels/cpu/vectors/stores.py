"""Evaluates an expression at several points and stores it, narrowing up to four vectors together."""

from __future__ import annotations

from collections.abc import Sequence

from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.planning.memory import is_table
from litekiln.kernels.cpu.targets import instructions
from litekiln.kernels.cpu.targets.element_types import stored_type
from litekiln.kernels.cpu.vectors.access import Place, store_lanes
from litekiln.kernels.cpu.vectors.evaluator import Point, Vectors
from litekiln.kernels.cpu.vectors.requantize_fma import MAGIC_BITS
from litekiln.kernels.cpu.vectors.strength_reduce import Clamped, peel_clamps
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import INT32, Expr
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.traversal import loads, walk
from litekiln.kernels.llvm.values import I8, Value, literal

_PACKED_TYPES = (DType.INT8, DType.UINT8, DType.INT16)


def is_plain_copy(value: Expr, dtype: DType) -> bool:
    """Whether elements can move as they are stored, a whole vector of bytes at a time."""
    return (value.is_constant and dtype is not DType.FLOAT16) or (
        value.op is Op.LOAD and value.detail.dtype is dtype and not is_table(value.detail)
    )


def _is_long_chain(value: Expr) -> bool:
    return sum(part.op is Op.MULTIPLY_ADD for part in walk(value)) >= 5


class Store:
    """storage[address] = value"""

    def __init__(self, vectors: Vectors, storage: Buffer, address: Expr, value: Expr) -> None:
        self._vectors, self._code, self._target = vectors, vectors.code, vectors.kernel.target
        self._storage, self._address, self._value = storage, address, value
        self._dtype: DType = storage.dtype
        is_native = vectors.lanes == self._target.lanes and not is_plain_copy(value, self._dtype)
        self._packs = is_native and self._dtype in _PACKED_TYPES and value.dtype is INT32
        self.group = 4 // self._dtype.size if self._packs else 1  # how many vectors narrow into one

        self._chains = self._target.registers // 8 if value.dtype.is_float and _is_long_chain(value) else 1

    def emit(self, points: Sequence[Point]) -> None:
        for first in range(0, len(points), self.group):
            group = points[first : first + self.group]
            if self._chains > 1 and first % self._chains == 0:
                self._vectors.interleave(self._value, points[first : first + self._chains])
            value = (
                self._packed(self._value, self._dtype, group) if self._packs else self._converted(group[0])
            )
            store_lanes(
                self._vectors.kernel, value, [self._place(point) for point in group], self._vectors.lanes
            )

    def emit_scalar(self, point: Point) -> None:
        place = self._place(point)
        value = self._narrowed(self._vectors.value(self._value, point))
        self._code.store(value, place.pointer, place.offset * self._dtype.size)

    def _place(self, point: Point) -> Place:
        place, scattered = self._vectors.locate(self._storage, self._address, point)
        assert scattered is None, "a store's lanes must be at known distances"
        return place

    def _converted(self, point: Point) -> Value:
        vectors = self._vectors
        if self._value.op is Op.LOAD and is_plain_copy(self._value, self._dtype):
            return self._code.splat(vectors.load(self._value, point), vectors.lanes)
        return self._code.splat(self._narrowed(vectors.value(self._value, point)), vectors.lanes)

    def _narrowed(self, value: Value) -> Value:
        if self._dtype is DType.FLOAT16:
            return instructions.float_to_half(self._code, self._target, value)
        if self._dtype.is_float:
            return self._code.convert("fptrunc", value, stored_type(self._dtype))
        return self._code.resize(value, stored_type(self._dtype), is_signed=False)

    def _packed(self, root: Expr, dtype: DType, points: Sequence[Point]) -> Value:
        code, target = self._code, self._target
        if self._is_byte_table(root, dtype):  # looking up after packing takes a quarter of the time
            indices = self._packed(root.args[0], DType.UINT8, points)
            return instructions.look_up_bytes(
                code, target, self._vectors.kernel.pointer(root.detail), indices
            )
        peeled = peel_clamps(root)
        if dtype.size == 1 and (moved := self._moved_bytes(peeled, points)):
            return moved
        is_low_half = self._is_in_low_half(peeled) and instructions.can_pack_low_halves(
            target, dtype, peeled.low, peeled.high
        )
        unclamped = peeled.value if is_low_half else peeled.value + peeled.offset
        values = [self._vectors.vector(unclamped, point) for point in points]
        values += values[-1:] * (self.group - len(values))
        pack = instructions.pack_low_halves if is_low_half else instructions.pack_saturating
        reached = instructions.low_halves_limits(target, dtype) if is_low_half else dtype.limits
        least, greatest = (peeled.value + peeled.offset).bounds
        packed, sign = pack(code, target, values, dtype), "u" if dtype is DType.UINT8 else "s"
        if peeled.low > max(reached[0], least):
            packed = code.generic(f"{sign}max", packed, literal(packed.type, peeled.low))
        if peeled.high < min(reached[1], greatest):
            packed = code.generic(f"{sign}min", packed, literal(packed.type, peeled.high))
        return packed

    def _moved_bytes(self, peeled: Clamped, points: Sequence[Point]) -> Value | None:
        """Bytes that lie end to end and only gain a constant need no widening."""
        read, vectors = peeled.value, self._vectors
        if (
            read.op is not Op.LOAD
            or read.detail.dtype not in (DType.INT8, DType.UINT8)
            or loads(read.args[0])
        ):
            return None
        if (read + peeled.offset).bounds != (peeled.low, peeled.high) or any(
            read in point.stored for point in points
        ):
            return None
        located = [vectors.locate(read.detail, read.args[0], point) for point in points]
        first, run = located[0][0], tuple(range(vectors.lanes))
        if located != [(Place(first.pointer, first.offset + n * vectors.lanes, run), None) for n in range(4)]:
            return None
        whole = self._code.load_fixed(I8.vector(4 * vectors.lanes), first.pointer, first.offset)
        return self._code.binary("add", whole, peeled.offset)

    def _is_byte_table(self, root: Expr, dtype: DType) -> bool:
        if (
            root.op is not Op.LOAD
            or not is_table(root.detail)
            or not instructions.can_look_up_bytes(self._target)
        ):
            return False
        return dtype.size == root.detail.dtype.size == 1 and root.args[0].fits(DType.UINT8)

    @staticmethod
    def _is_in_low_half(peeled: Clamped) -> bool:
        return peeled.offset == -MAGIC_BITS and (peeled.value + peeled.offset).fits(DType.INT16)

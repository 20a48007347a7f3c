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
from litekiln.kernels.ir.bounds import Bounds
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import INT32, Expr
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.traversal import loads, walk
from litekiln.kernels.llvm.values import I8, Value, literal

_PACKED_TYPES = (DType.INT8, DType.UINT8, DType.INT16)
_LONG_CHAIN = 5  # multiply-adds, as in the polynomial of an exponential
_REGISTERS_PER_CHAIN = 8  # its values, and its share of the constants


def is_plain_copy(value: Expr, dtype: DType) -> bool:
    """Whether elements can move as they are stored, a whole vector of bytes at a time."""
    if value.is_constant:
        return dtype is not DType.FLOAT16
    return value.op is Op.LOAD and value.detail.dtype is dtype and not is_table(value.detail)


def _is_long_chain(value: Expr) -> bool:
    """Whether the latencies of one vector's operations would leave the processor idle."""
    return value.dtype.is_float and sum(part.op is Op.MULTIPLY_ADD for part in walk(value)) >= _LONG_CHAIN


class Store:
    """storage[address] = value"""

    def __init__(self, vectors: Vectors, storage: Buffer, address: Expr, value: Expr) -> None:
        self._vectors = vectors
        self._code = vectors.code
        self._target = vectors.kernel.target
        self._storage = storage
        self._address = address
        self._value = value
        self._dtype: DType = storage.dtype
        is_native = vectors.lanes == self._target.lanes and not is_plain_copy(value, self._dtype)
        self._packs = is_native and self._dtype in _PACKED_TYPES and value.dtype is INT32
        # How many vectors narrow into one, and how many are computed side by side.
        self.group = INT32.size // self._dtype.size if self._packs else 1
        self.chains = self._target.registers // _REGISTERS_PER_CHAIN if _is_long_chain(value) else 1

    def emit(self, points: Sequence[Point]) -> None:
        """Store a vector at each point."""
        for first in range(0, len(points), self.group):
            group = points[first : first + self.group]
            if self.chains > 1 and first % self.chains == 0:
                self._vectors.interleave(self._value, points[first : first + self.chains])
            if self._packs:
                value = self._packed(self._value, self._dtype, group)
            else:
                value = self._converted(group[0])
            places = [self._place(point) for point in group]
            store_lanes(self._vectors.kernel, value, places, self._vectors.lanes)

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
        """One vector of `dtype`, which holds the values at all the points."""
        if self._is_byte_table(root, dtype):  # looking up after packing takes a quarter of the time
            indices = self._packed(root.args[0], DType.UINT8, points)
            table = self._vectors.kernel.pointer(root.detail)
            return instructions.look_up_bytes(self._code, self._target, table, indices)
        peeled = peel_clamps(root)
        if dtype.size == 1 and (moved := self._moved_bytes(peeled, points)):
            return moved
        if self._can_pack_low_halves(peeled, dtype):
            values = self._whole_group(peeled.value, points)
            packed = instructions.pack_low_halves(self._code, self._target, values, dtype)
            saturated = instructions.low_halves_limits(self._target, dtype)
        else:
            values = self._whole_group(peeled.unclamped, points)
            packed = instructions.pack_saturating(self._code, self._target, values, dtype)
            saturated = dtype.limits
        return self._clamped(packed, dtype, peeled, saturated)

    def _whole_group(self, root: Expr, points: Sequence[Point]) -> list[Value]:
        """A vector for each point. The last is repeated if there are too few to pack."""
        values = [self._vectors.vector(root, point) for point in points]
        return values + [values[-1]] * (self.group - len(values))

    def _clamped(self, packed: Value, dtype: DType, peeled: Clamped, saturated: Bounds) -> Value:
        """Apply each clamp that neither the value's range nor the packing's saturation makes needless."""
        least, greatest = peeled.unclamped.bounds
        sign = "u" if dtype is DType.UINT8 else "s"
        if peeled.low > max(saturated[0], least):
            packed = self._code.generic(f"{sign}max", packed, literal(packed.type, peeled.low))
        if peeled.high < min(saturated[1], greatest):
            packed = self._code.generic(f"{sign}min", packed, literal(packed.type, peeled.high))
        return packed

    def _moved_bytes(self, peeled: Clamped, points: Sequence[Point]) -> Value | None:
        """Bytes that lie end to end and only gain a constant need no widening."""
        read, lanes = peeled.value, self._vectors.lanes
        is_byte_load = read.op is Op.LOAD and read.detail.dtype in (DType.INT8, DType.UINT8)
        if not is_byte_load or loads(read.args[0]):
            return None
        is_clamped = peeled.unclamped.bounds != (peeled.low, peeled.high)
        if is_clamped or any(read in point.stored for point in points):
            return None
        located = [self._vectors.locate(read.detail, read.args[0], point) for point in points]
        first, _ = located[0]
        byte_count = INT32.size * lanes
        run = tuple(range(lanes))
        end_to_end = [
            Place(first.pointer, first.offset + start, run) for start in range(0, byte_count, lanes)
        ]
        if located != [(place, None) for place in end_to_end]:
            return None
        whole = self._code.load_fixed(I8.vector(byte_count), first.pointer, first.offset)
        return self._code.binary("add", whole, peeled.offset)

    def _is_byte_table(self, root: Expr, dtype: DType) -> bool:
        is_lookup = root.op is Op.LOAD and is_table(root.detail)
        if not (is_lookup and instructions.can_look_up_bytes(self._target)):
            return False
        return dtype.size == root.detail.dtype.size == 1 and root.args[0].fits(DType.UINT8)

    def _can_pack_low_halves(self, peeled: Clamped, dtype: DType) -> bool:
        """Whether it is a fitted requantization's result, which lies in the low half of each lane."""
        is_in_low_half = peeled.offset == -MAGIC_BITS and peeled.unclamped.fits(DType.INT16)
        return is_in_low_half and instructions.can_pack_low_halves(
            self._target, dtype, peeled.low, peeled.high
        )

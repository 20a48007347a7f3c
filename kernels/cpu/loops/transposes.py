"""Maps that read across rows. They take 16 bytes from each of a vector's rows, and transpose in registers."""

from __future__ import annotations

from dataclasses import dataclass

from litekiln.graph.extents import is_fixed, maximum, minimum, same, typical
from litekiln.graph.integers import ceil_divide
from litekiln.kernels.cpu.loops.nest import Loop, Strides
from litekiln.kernels.cpu.loops.region import Region
from litekiln.kernels.cpu.targets.element_types import stored_type
from litekiln.kernels.cpu.vectors.access import is_compact
from litekiln.kernels.cpu.vectors.evaluator import Point, Position, Vectors
from litekiln.kernels.cpu.vectors.stores import Store
from litekiln.kernels.ir.expression import Expr, linear_form
from litekiln.kernels.ir.traversal import loads, walk
from litekiln.kernels.llvm.function import Function, Index
from litekiln.kernels.llvm.values import I32, Value

_PIECE_BYTES = 16
_LARGEST_EXPRESSION = 40  # it is emitted for each element of a piece


@dataclass(frozen=True)
class Transposition:
    """`read` is contiguous along `along`, and the output along `across`."""

    read: Expr
    outer: list[Loop]
    across: Loop
    along: Loop
    rows: int  # in a block

    @staticmethod
    def find(value: Expr, loops: list[Loop], strides: Strides, lanes: int) -> Transposition | None:
        if len(loops) < 2 or 2 * typical(loops[-1].extent) < lanes or len(walk(value)) > _LARGEST_EXPRESSION:
            return None
        across = loops[-1]
        rows = min(lanes, across.extent) if is_fixed(across.extent) else lanes
        if not is_fixed(strides.addresses[0].get(across.axis, 0)):
            return None
        for read in loads(value):
            terms, size = linear_form(read.args[0])[0], read.detail.dtype.size
            pattern = tuple(typical(terms.get(across.axis, 0)) * lane for lane in range(rows))
            along = next((loop for loop in loops[:-1] if same(terms.get(loop.axis, 0), 1)), None)
            if along is None or size > 4 or typical(along.extent) * size < _PIECE_BYTES:
                continue
            if (
                not is_compact(pattern, lanes)
                and strides.are_regular(along.axis)
                and strides.are_regular(across.axis)
            ):
                outer = [loop for loop in loops[:-1] if loop is not along]
                return Transposition(read, outer, across, along, rows)
        return None

    @property
    def columns(self) -> int:
        """In a block."""
        return _PIECE_BYTES // int(self.read.detail.dtype.size)

    @property
    def fits(self) -> int:
        """1 at the sizes that hold a whole block, and 0 at others."""
        room = minimum(self.across.extent - self.rows, self.along.extent - self.columns)
        return maximum(minimum(room + 1, 1), 0)

    def emit(self, region: Region, vectors: Vectors, store: Store) -> None:
        """A last block moves back to stay inside, and writes some elements again."""
        code, rows, columns = region.code, self.rows, self.columns
        # Narrow outputs take several vectors to fill a cache line, so those come first.
        is_along_inner = self.read.detail.dtype.size == 4
        blocks = [
            Loop(self.across.axis, ceil_divide(self.across.extent, rows)),
            Loop(self.along.axis, ceil_divide(self.along.extent, columns)),
        ]
        loops = self.outer + (blocks if is_along_inner else blocks[::-1])
        with region.over(loops) as positions:
            row = _block_start(code, positions[self.across.axis].base, rows, self.across.extent)
            column = _block_start(code, positions[self.along.axis].base, columns, self.along.extent)
            lanes = {self.across.axis: Position(row, 0, tuple(range(rows)))}
            points = [
                Point({**positions, **lanes, self.along.axis: Position(column, offset)}, rows)
                for offset in range(columns)
            ]
            for point, stored in zip(points, self._load(vectors, points[0]), strict=True):
                point.stored[self.read] = stored
            store.emit(points)

    def _load(self, vectors: Vectors, first: Point) -> list[Value]:
        """The stored elements of each column."""
        code, dtype, lanes = vectors.code, self.read.detail.dtype, vectors.lanes
        corner = {**first.positions, self.across.axis: first.position(self.across.axis)._replace(pattern=())}
        place, _ = vectors.locate(self.read.detail, self.read.args[0], Point(corner, 1))
        pitch = linear_form(self.read.args[0])[0][self.across.axis]
        distances = [pitch * min(lane, self.rows - 1) for lane in range(lanes)]
        pieces = [
            code.load_fixed(I32.vector(4), place.pointer, (place.offset + distance) * dtype.size)
            for distance in distances
        ]
        words = _transpose_fours(code, [code.concatenate(pieces[start::4]) for start in range(4)])
        per_word = 4 // dtype.size
        narrow = [code.reinterpret(word, stored_type(dtype)) for word in words]
        return [
            code.shuffle(word, range(start, lanes * per_word, per_word))
            for word in narrow
            for start in range(per_word)
        ]


def _block_start(code: Function, number: Index, size: int, extent: int) -> Index:
    start = code.linear(0, (number, size))
    return start if same(extent % size, 0) else code.minimum(start, extent - size)


def _transpose_fours(code: Function, rows: list[Value]) -> list[Value]:
    """Transpose the 4x4 block that each 128 bits of the four vectors hold."""
    lanes = rows[0].type.lanes

    def mixed(first: Value, second: Value, picks: tuple[int, int, int, int]) -> Value:
        return code.shuffle(
            first,
            [start + pick % 4 + pick // 4 * lanes for start in range(0, lanes, 4) for pick in picks],
            second,
        )

    halves = [
        [mixed(rows[start], rows[start + 1], picks) for start in (0, 2)]
        for picks in ((0, 4, 1, 5), (2, 6, 3, 7))
    ]
    return [mixed(upper, lower, picks) for upper, lower in halves for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]

"""Kernels for Reduce: vectors run across the outputs, or along the folded axes if memory does."""

from __future__ import annotations

from functools import reduce

from litekiln.graph.extents import is_fixed, same, typical
from litekiln.kernels.cpu.kernel import Kernel, KernelContext, Task
from litekiln.kernels.cpu.loops.lanes import Lanes, Positions, nested_loops
from litekiln.kernels.cpu.loops.maps import boxes_for, unroll_for
from litekiln.kernels.cpu.loops.nest import Loop, Nest, Strides
from litekiln.kernels.cpu.loops.region import Region
from litekiln.kernels.cpu.vectors.access import lane_mask
from litekiln.kernels.cpu.vectors.evaluator import Point, Position, Vectors
from litekiln.kernels.cpu.vectors.stores import Store
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr, Terms, axes, linear_form, node
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Reduce
from litekiln.kernels.ir.traversal import loads, walk
from litekiln.kernels.llvm.values import Value

_LARGEST_SHORT_ROW = 160  # in nodes, which are emitted once for each lane


def emit_reduce(context: KernelContext, step: Reduce, is_banded: bool) -> list[Task]:
    folded = axes(step.extents, first=step.output.rank)
    boxes = boxes_for(context, step.output, [step.value, step.epilogue], is_banded, folded)
    return [_Reduction(context, step, context.memory.storage(step.output), box).emit() for box in boxes]


class _Reduction:
    def __init__(self, context: KernelContext, step: Reduce, storage: Buffer, box: Nest) -> None:
        self._step, self._box, self._kernel = step, box, Kernel(context)
        self._region = Region(self._kernel, box)
        address, self._element, self._epilogue = box.roots
        self._kernel.pointer(storage)
        self._kernel.prepare_for(box.roots)
        self._code, self._vectors = self._kernel.code, Vectors(self._kernel, context.target.lanes)
        self._store = Store(self._vectors, storage, address, self._epilogue)
        self._strides = Strides(address, box.roots[1:])
        self._unroll = unroll_for(self._store, self._element)
        dtype = self._element.dtype
        self._operands = [
            node(Op.TOTAL, dtype, (), name, (0, 0) if dtype.is_float else dtype.limits)
            for name in ("so far", "next")
        ]

    def emit(self) -> Task:
        leader = tuple(self._leading_address().items())
        choices = self._step.fold, self._step.is_ordered, self._box.geometry, leader
        return self._kernel.write_once(self._box.roots, choices, self._write)

    def _write(self) -> Task:
        leader = self._leading_address()
        outer = self._strides.merged(self._region.axes)
        folded = sorted(self._box.folded, key=lambda index: -abs(typical(leader.get(index, 0))))
        loops = self._strides.merged(self._box.folded if self._step.is_ordered else folded)
        lanes = self._vectors.lanes
        if not self._runs_along_folded_axes(leader, outer, loops):
            self._fold_across(outer, loops)
            return self._region.finish("reduce")
        row = Lanes.plan(loops, Strides(None, [self._element]), leader, lanes)
        if self._are_rows_short(outer, row):
            self._fold_short_rows(outer, row)
        else:
            with self._region.over(outer) as positions:
                self._fold_along(row, positions)
        return self._region.finish("reduce")

    def _are_rows_short(self, outer: list[Loop], row: Lanes) -> bool:
        if (
            not outer
            or row.outer
            or not is_fixed(row.extent, self._strides.addresses[0].get(outer[-1].axis, 0))
        ):
            return False
        size = row.vector_count * len(walk(self._element))
        return typical(outer[-1].extent) >= self._vectors.lanes and size <= _LARGEST_SHORT_ROW

    def _runs_along_folded_axes(self, leader: Terms, outer: list[Loop], folded: list[Loop]) -> bool:
        if self._step.is_ordered or not folded:
            return False
        is_contiguous = same(abs(leader.get(folded[-1].axis, 0)), 1)
        return not outer or (is_contiguous and not same(leader.get(outer[-1].axis, 0), 1))

    def _fold_across(self, outer: list[Loop], loops: list[Loop]) -> None:
        lanes = Lanes.plan(outer, self._strides, self._strides.addresses[0], self._vectors.lanes)
        for points in self._region.groups(lanes, self._unroll):
            totals = [self._identity()] * len(points)
            with nested_loops(self._code, loops, {}, totals) as inner:
                shifted = [Point({**point.positions, **inner}, point.count) for point in points]
                totals[:] = map(self._accumulate, totals, shifted)
            self._store.emit(
                [self._with_total(point, value) for point, value in zip(points, totals, strict=True)]
            )

    def _fold_short_rows(self, outer: list[Loop], row: Lanes) -> None:
        """A vector's worth of rows share the work of folding their lanes, and the epilogue."""
        lanes, axis = self._vectors.lanes, outer[-1].axis
        for (point,) in self._region.groups(Lanes(outer[:-1], outer[-1], [], lanes), 1):
            base, offset, _ = point.position(axis)
            places = ({**point.positions, axis: Position(base, offset + lane)} for lane in range(point.count))
            totals = [
                reduce(self._accumulate_live_lanes, row.points(place, 0, row.extent), self._identity())
                for place in places
            ]
            totals += totals[-1:] * (lanes - len(totals))
            while len(totals) > 1:
                pairs = zip(totals[::2], totals[1::2], strict=True)
                totals = [self._combine(*self._code.unzip(*pair)) for pair in pairs]
            self._store.emit([self._with_total(point, totals[0])])

    def _leading_address(self) -> Terms:
        """The address of the load from the largest buffer, whose order in memory the loops follow."""
        reads = loads(self._element)
        return linear_form(max(reads, key=lambda read: typical(read.detail.size)).args[0])[0] if reads else {}

    def _identity(self) -> Value:
        return self._vectors.vector(self._step.fold.identity(self._element.dtype), Point({}, 1))

    def _combine(self, so_far: Value, element: Value) -> Value:
        point = Point({}, self._vectors.lanes, dict(zip(self._operands, (so_far, element), strict=True)))
        return self._vectors.value(self._step.fold.combine(*self._operands), point)

    def _accumulate(self, so_far: Value, point: Point) -> Value:
        return self._combine(so_far, self._vectors.vector(self._element, point))

    def _accumulate_live_lanes(self, so_far: Value, point: Point) -> Value:
        combined, lanes = self._accumulate(so_far, point), self._vectors.lanes
        return (
            combined
            if point.count == lanes
            else self._code.select(lane_mask(point.count, lanes), combined, so_far)
        )

    def _with_total(self, point: Point, value: Value) -> Point:
        totals: dict[Expr, Value] = {part: value for part in walk(self._epilogue) if part.op is Op.TOTAL}
        return Point(point.positions, point.count, totals)

    def _fold_along(self, lanes: Lanes, positions: Positions) -> None:
        code, unroll = self._code, self._unroll if typical(lanes.vector_count) >= 8 else 1
        rounds, totals = unroll * lanes.pace, [self._identity()] * unroll
        with nested_loops(code, lanes.outer, positions, totals) as inner:
            done = 0
            # What a free extent leaves over is folded by single vectors, and then by single rounds.
            for length in [rounds] if is_fixed(lanes.extent) else dict.fromkeys([rounds, lanes.pace, 1]):
                count = (lanes.extent - done) // length
                totals[:] = self._fold_groups(lanes, inner, totals, done, count, length)
                done += count * length
            rest = lanes.extent - done if is_fixed(lanes.extent) else 0
            for number, point in enumerate(lanes.points(inner, done, rest)):
                totals[number] = self._accumulate_live_lanes(totals[number], point)
        while len(totals) > 1:
            totals = [*totals[2:], self._combine(totals[0], totals[1])]
        value, width = totals[0], self._vectors.lanes
        while width > 1:
            width //= 2
            value = self._combine(
                value, code.shuffle(value, [lane ^ width for lane in range(self._vectors.lanes)])
            )
        self._store.emit_scalar(self._with_total(Point(positions, 1), code.extract(value, 0)))

    def _fold_groups(
        self, lanes: Lanes, positions: Positions, totals: list[Value], start: int, count: int, length: int
    ) -> list[Value]:
        """The totals after `count` groups of `length` rounds each, which may be none."""
        code = self._code

        def folded() -> list[Value]:
            with code.loop(0, count, totals) as loop:
                points = lanes.points(positions, code.linear(start, (loop.index, length)), length)
                loop.carried[: len(points)] = map(self._accumulate_live_lanes, list(loop.carried), points)
            return loop.carried

        if is_fixed(count):
            return folded() if count else list(totals)
        return code.choose(code.compare("sgt", code.value(count), 0), folded, lambda: list(totals))

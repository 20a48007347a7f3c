"""Kernels for Map and Scatter."""

from __future__ import annotations

import math
from collections.abc import Sequence

from litekiln.graph.tensor import DType
from litekiln.kernels.buffer import Buffer
from litekiln.kernels.cpu.cheapen import cheapen
from litekiln.kernels.cpu.kernel import Kernel, Task, Workshop
from litekiln.kernels.cpu.lanes import Lanes, Positions, in_groups, nested_loops
from litekiln.kernels.cpu.layout import round_up
from litekiln.kernels.cpu.nest import Loop, Nest, Strides, extent_of, remove_divisions, settle_tests
from litekiln.kernels.cpu.stores import Store, is_plain_copy
from litekiln.kernels.cpu.vectors import Point, Vectors
from litekiln.kernels.expression import BOOL, INT32, USES_CHECK, Expr, axes, cast, constant, linear_form, load
from litekiln.kernels.operations import Op
from litekiln.kernels.primitives import Map, Scatter
from litekiln.kernels.traversal import loads, substitute, walk

_UNROLLED_NODES = 160  # a group of vectors has at most about this many operations


def boxes_for(
    workshop: Workshop, output: Buffer, values: Sequence[Expr], folded: Sequence[Expr] = ()
) -> list[Nest]:
    """The nests that cover an output. Their roots are its address and then `values`, flattened."""
    memory, indices = workshop.memory, axes(output.shape)
    roots = [
        memory.layout(output).position(indices),
        *(memory.flattened(cheapen(value, workshop.target)) for value in values),
    ]
    boxes = settle_tests(Nest.over(roots, indices, folded))
    if memory.is_blocked(output):
        boxes = [_with_spare_lanes(workshop, box, output) for box in boxes]
    return [
        settled.by_stride()
        for box in boxes
        for part in remove_divisions(box)
        for settled in settle_tests(part.by_stride())
    ]


def _with_spare_lanes(workshop: Workshop, box: Nest, output: Buffer) -> Nest:
    """Fill the last plane's vectors, which takes less code and lets loops merge."""
    channels, lanes = output.shape[3], workshop.target.lanes
    channel = next((index for index in box.outer if index.detail == 3), None)
    if channel is None or channels % lanes == 0 or any(root.uses & USES_CHECK for root in box.roots):
        return box
    last_lane = substitute(
        box.roots[0], {index: constant(extent_of(index) - 1, INT32) for index in box.outer}
    ).detail
    if not workshop.memory.image_layout(output).is_last_channel(last_lane):
        return box
    wider = box.resized(channel, 0, extent_of(channel) + round_up(channels, lanes) - channels)
    return wider if workshop.memory.tolerates_spare_lanes(*wider.roots[1:]) else box


def unroll_for(store: Store, *roots: Expr) -> int:
    size = len(walk(*roots, known={part.args[0] for part in loads(*roots) if not loads(part.args[0])}))
    return 4 if size * 4 <= _UNROLLED_NODES else store.group if size <= _UNROLLED_NODES else 1


def schedule_map(workshop: Workshop, step: Map) -> list[Task]:
    storage = workshop.memory.storage(step.output)
    return [_map_box(workshop, storage, box) for box in boxes_for(workshop, step.output, [step.value])]


def _map_box(workshop: Workshop, storage: Buffer, box: Nest) -> Task:
    kernel, (address, value) = Kernel(workshop), box.roots
    kernel.pointer(storage)
    kernel.prepare_for(box.roots)
    strides = Strides(address, [value])
    loops = strides.merged(box.outer)
    vectors = Vectors(kernel, _lane_count(workshop, storage.dtype, value, strides, loops))
    store = Store(vectors, storage, address, value)
    total, groups = in_groups(
        kernel, Lanes.plan(loops, strides, strides.addresses[0], vectors.lanes), unroll_for(store, value)
    )
    for points in groups:
        store.emit(points)
    return kernel.finish("map", total)


def _lane_count(workshop: Workshop, dtype: DType, value: Expr, strides: Strides, loops: list[Loop]) -> int:
    """A long run of narrow elements that only moves can fill whole registers."""
    lanes = workshop.target.lanes
    if not loops or not is_plain_copy(value, dtype) or not strides.are_regular(loops[-1].axis):
        return lanes
    if any(terms.get(loops[-1].axis, 0) not in (0, 1) for terms in strides.addresses):
        return lanes
    return max(
        lanes, min(workshop.target.vector_bytes // dtype.size, 1 << (loops[-1].extent - 1).bit_length())
    )


def schedule_scatter(workshop: Workshop, step: Scatter) -> list[Task]:
    """The writes alone, in order, on one thread. A run of them that is contiguous is a vector."""
    if not math.prod(step.extents):
        return []
    kernel, storage = Kernel(workshop), workshop.memory.storage(step.output)
    kernel.code.reads_what_it_writes = step.accumulates
    is_inside, address, value = (
        workshop.memory.flattened(cheapen(root, workshop.target)) for root in _guarded(step)
    )
    if step.accumulates:
        old = load(storage, [address])
        value = cast(old | value if value.dtype is BOOL else old + value, storage.dtype)
    kernel.pointer(storage)
    kernel.prepare_for([is_inside, address, value])
    strides = Strides(address, [is_inside, value])
    loops = strides.merged(Nest.over([], axes(step.extents)).outer)
    inner = loops[-1].axis if loops else None
    is_run = (
        inner is not None
        and linear_form(address)[0].get(inner) == 1
        and strides.are_regular(inner)
        and not is_inside.uses & inner.uses
    )
    vectors = Vectors(kernel, workshop.target.lanes)
    store = Store(vectors, storage, address, value)
    with nested_loops(kernel.code, loops[:-1] if is_run else loops, {}, []) as positions:
        point = Point(positions, 1)
        with kernel.code.when(vectors.value(is_inside, point)):
            if is_run:
                _scatter_run(kernel, store, Lanes([], loops[-1], [], vectors.lanes), positions)
            else:
                store.emit_scalar(point)
    return [kernel.finish("scatter", 1)]


def _scatter_run(kernel: Kernel, store: Store, lanes: Lanes, positions: Positions) -> None:
    whole, rest = divmod(lanes.extent, lanes.pace)
    if whole:
        with kernel.code.loop(0, whole) as loop:
            store.emit(lanes.points(positions, kernel.code.linear(0, (loop.index, lanes.pace)), lanes.pace))
    store.emit(lanes.points(positions, whole * lanes.pace, rest))


def _guarded(step: Scatter) -> tuple[Expr, Expr, Expr]:
    """(whether to write, where, what)"""
    position = step.position
    if position.op is Op.SELECT and position.args[2].is_constant and position.args[2].detail == -1:
        return position.args[0], position.args[1], step.value
    return (position >= 0) & (position < step.output.size), position, step.value

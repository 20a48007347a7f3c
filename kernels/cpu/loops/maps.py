"""Kernels for Map."""

from __future__ import annotations

from collections.abc import Sequence

from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.kernel import Kernel, Task, Workshop
from litekiln.kernels.cpu.loops.copies import copy_runs, is_long_copy
from litekiln.kernels.cpu.loops.lanes import Lanes, in_groups
from litekiln.kernels.cpu.loops.nest import Loop, Nest, Strides, extent_of, remove_divisions, settle_tests
from litekiln.kernels.cpu.loops.transposes import Transposition
from litekiln.kernels.cpu.planning.layout import round_up
from litekiln.kernels.cpu.vectors.evaluator import Vectors
from litekiln.kernels.cpu.vectors.stores import Store, is_plain_copy
from litekiln.kernels.cpu.vectors.strength_reduce import cheapen
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import INT32, USES_CHECK, Expr, axes, constant
from litekiln.kernels.ir.primitives import Map
from litekiln.kernels.ir.traversal import loads, substitute, walk

_UNROLLED_NODES = 200  # a group of vectors has at most about this many operations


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
    if is_long_copy(value, storage.dtype, strides, loops):
        return kernel.finish("copy", copy_runs(kernel, storage, box, loops))
    vectors = Vectors(kernel, _lane_count(workshop, storage.dtype, value, strides, loops))
    store = Store(vectors, storage, address, value)
    if transposition := Transposition.find(value, loops, strides, vectors.lanes):
        return kernel.finish("transpose", transposition.emit(kernel, vectors, store))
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

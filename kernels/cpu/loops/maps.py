"""Kernels for Map."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from litekiln.graph.extents import is_fixed, same, typical
from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.kernel import Kernel, KernelContext, Task
from litekiln.kernels.cpu.loops.borders import peel_borders
from litekiln.kernels.cpu.loops.copies import copy_runs, is_long_copy
from litekiln.kernels.cpu.loops.lanes import Lanes
from litekiln.kernels.cpu.loops.nest import Loop, Nest, Strides, remove_divisions, settle_tests
from litekiln.kernels.cpu.loops.region import ROW_AXIS, Region
from litekiln.kernels.cpu.loops.transposes import Transposition
from litekiln.kernels.cpu.vectors.evaluator import Vectors
from litekiln.kernels.cpu.vectors.stores import Store, is_plain_copy
from litekiln.kernels.cpu.vectors.strength_reduce import strength_reduce
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import USES_CHECK, Expr, axes, linear_form
from litekiln.kernels.ir.primitives import Map
from litekiln.kernels.ir.traversal import loads, walk

_CHANNEL_AXIS = 3
_UNROLLED_NODES = 200  # a group of vectors has at most about this many operations


def boxes_for(
    context: KernelContext,
    output: Buffer,
    values: Sequence[Expr],
    is_banded: bool,
    folded: Sequence[Expr] = (),
) -> list[Nest]:
    """The nests that cover an output. Their roots are its address and then `values`, flattened."""
    memory, indices = context.memory, axes(output.shape)
    roots = [
        memory.layout(output).position(indices),
        *(memory.flattened(strength_reduce(value, context.target)) for value in values),
    ]
    boxes = settle_tests(replace(Nest.over(roots, indices, folded), untiled=ROW_AXIS if is_banded else None))
    boxes = [part for box in boxes for part in peel_borders(box)]
    if memory.is_blocked(output):
        boxes = [_with_spare_lanes(context, box, output) for box in boxes]
    return [
        settled.by_stride()
        for box in boxes
        for part in remove_divisions(box)
        for settled in settle_tests(part.by_stride())
    ]


def _with_spare_lanes(context: KernelContext, box: Nest, output: Buffer) -> Nest:
    """Fill the last plane's vectors, which takes less code and lets loops merge."""
    channel, channels = box.axis_at(_CHANNEL_AXIS), output.shape[_CHANNEL_AXIS]
    spare = -channels % context.target.lanes
    if channel is None or not spare or sum(box.span(_CHANNEL_AXIS)) < channels:
        return box
    if any(root.uses & USES_CHECK for root in box.roots):
        return box
    wider = box.resized(channel, 0, channel.extent + spare)
    return wider if context.memory.tolerates_spare_lanes(*wider.roots[1:]) else box


def unroll_for(store: Store, *roots: Expr) -> int:
    size = len(walk(*roots, known={part.args[0] for part in loads(*roots) if not loads(part.args[0])}))
    if size * 4 <= _UNROLLED_NODES:
        return 4
    return store.group if size <= _UNROLLED_NODES else 1


def emit_map(context: KernelContext, step: Map, is_banded: bool) -> list[Task]:
    storage, tasks = context.memory.storage(step.output), []
    for box in boxes_for(context, step.output, [step.value], is_banded):
        kernel = _MapKernel(context, storage, box)
        if kernel.transposition is None:
            tasks.append(kernel.emit())
            continue
        fits = kernel.transposition.fits
        tasks.append(kernel.emit_transposition(fits))
        if not same(fits, 1):
            tasks.append(_MapKernel(context, storage, box).emit(1 - fits))
    return tasks


class _MapKernel:
    def __init__(self, context: KernelContext, storage: Buffer, box: Nest) -> None:
        kernel, (address, value) = Kernel(context), box.roots
        kernel.pointer(storage)
        kernel.prepare_for(box.roots)
        _move_origins(kernel, storage, box)
        self._storage, self._box, self._value = storage, box, value
        self._region, self._strides = Region(kernel, box), Strides(address, [value])
        self._loops = self._strides.merged(self._region.axes)
        self._vectors = Vectors(
            kernel, _lane_count(context, storage.dtype, value, self._strides, self._loops)
        )
        self._store = Store(self._vectors, storage, address, value)
        self.transposition = Transposition.find(value, self._loops, self._strides, self._vectors.lanes)

    def emit_transposition(self, condition: int) -> Task:
        assert self.transposition is not None
        self.transposition.emit(self._region, self._vectors, self._store)
        return self._region.finish("transpose", condition)

    def emit(self, condition: int = 1) -> Task:
        choices = "map", self._box.geometry, condition
        return self._region.kernel.write_once(self._box.roots, choices, lambda: self._write(condition))

    def _write(self, condition: int) -> Task:
        region, strides, loops = self._region, self._strides, self._loops
        if is_long_copy(self._value, self._storage.dtype, strides, loops):
            copy_runs(region, self._storage, self._box, loops)
            return region.finish("copy", condition)
        lanes = Lanes.plan(loops, strides, strides.addresses[0], self._vectors.lanes)
        for points in region.groups(lanes, unroll_for(self._store, self._value)):
            self._store.emit(points)
        return region.finish("map", condition)


def _move_origins(kernel: Kernel, storage: Buffer, box: Nest) -> None:
    """Start each pointer at the box's first access through it."""
    address, value = box.roots
    reads = [(read.detail, read.args[0]) for read in loads(value) if not read.detail.is_constant]
    for accessed, position in [(storage, address), *reads]:
        _, first = linear_form(position)
        if accessed not in kernel.origins and is_fixed(first):
            kernel.move_origin(accessed, first)


def _lane_count(
    context: KernelContext, dtype: DType, value: Expr, strides: Strides, loops: list[Loop]
) -> int:
    """A long run of narrow elements that only moves can fill whole registers."""
    lanes = context.target.lanes
    if not loops or not is_plain_copy(value, dtype) or not strides.are_regular(loops[-1].axis):
        return lanes
    if not strides.are_fixed(loops[-1].axis) or any(
        terms.get(loops[-1].axis, 0) not in (0, 1) for terms in strides.addresses
    ):
        return lanes
    return max(
        lanes,
        min(context.target.vector_bytes // dtype.size, 1 << (typical(loops[-1].extent) - 1).bit_length()),
    )

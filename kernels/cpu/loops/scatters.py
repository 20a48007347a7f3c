"""Kernels for Scatter: the writes in order, on one thread. A contiguous run of them is a vector."""

from __future__ import annotations

import math

from litekiln.graph.extents import same
from litekiln.kernels.cpu.kernel import Kernel, KernelContext, Task
from litekiln.kernels.cpu.loops.covering import cover
from litekiln.kernels.cpu.loops.lanes import Lanes, Positions, nested_loops
from litekiln.kernels.cpu.loops.nest import Loop, Nest, Strides
from litekiln.kernels.cpu.vectors.evaluator import Point, Vectors
from litekiln.kernels.cpu.vectors.stores import Store
from litekiln.kernels.cpu.vectors.strength_reduce import strength_reduce
from litekiln.kernels.ir.expression import BOOL, Expr, axes, cast, check, load
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Scatter
from litekiln.kernels.ir.traversal import walk


def emit_scatter(context: KernelContext, step: Scatter) -> list[Task]:
    if not math.prod(step.extents):
        return []
    kernel, storage = Kernel(context), context.memory.storage(step.output)
    is_inside, address, value = (
        context.memory.flattened(strength_reduce(root, context.target)) for root in _guarded(step)
    )
    if step.accumulates:
        old = load(storage, [address])
        value = cast(old | value if value.dtype is BOOL else old + value, storage.dtype)
    kernel.pointer(storage)
    kernel.prepare_for([is_inside, address, value])
    strides, vectors = Strides(address, [is_inside, value]), Vectors(kernel, context.target.lanes)
    loops = strides.merged(Nest.over([], axes(step.extents)).outer)
    is_run = bool(loops) and _is_run(loops[-1], strides, is_inside)
    store = Store(vectors, storage, address, value)
    with (
        kernel.code.rereading(),
        nested_loops(kernel.code, loops[:-1] if is_run else loops, {}, []) as positions,
    ):
        point = Point(positions, 1)
        with kernel.code.when(vectors.value(is_inside, point)):
            if is_run:
                _store_run(kernel, store, Lanes([], loops[-1], [], vectors.lanes), positions)
            else:
                store.emit_scalar(point)
    return [kernel.finish("scatter", 1)]


def _guarded(step: Scatter) -> tuple[Expr, Expr, Expr]:
    """(whether to write, where, what). Checks apply to the points that write nothing, too."""
    is_inside, position = step.guarded_position()
    for part in walk(position, step.value):
        if part.op is Op.CHECK:
            is_inside = check(part.args[0], is_inside, part.detail)
    return is_inside, position, step.value


def _is_run(loop: Loop, strides: Strides, is_inside: Expr) -> bool:
    is_contiguous = same(strides.addresses[0].get(loop.axis, 0), 1) and strides.are_regular(loop.axis)
    return is_contiguous and not is_inside.uses & loop.axis.uses


def _store_run(kernel: Kernel, store: Store, lanes: Lanes, positions: Positions) -> None:
    """Its tail goes element by element, since adding one twice would do harm."""
    for start, length in cover(kernel.code, lanes.extent, lanes.pace, tail_size=1):
        store.emit(lanes.points(positions, start, length))

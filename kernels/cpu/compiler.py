"""From a computation to a program image: passes, the schedule, kernels, and machine code."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from litekiln.graph.extents import FreeSizes
from litekiln.kernels.backend import TRACE
from litekiln.kernels.cpu.contraction.convolution import Convolution
from litekiln.kernels.cpu.contraction.dense import emit_dense
from litekiln.kernels.cpu.contraction.depthwise import emit_depthwise
from litekiln.kernels.cpu.contraction.free_product import emit_free_product
from litekiln.kernels.cpu.contraction.winograd_kernel import emit_winograd
from litekiln.kernels.cpu.kernel import KernelContext, Task
from litekiln.kernels.cpu.loops.halos import emit_halo, emit_slide
from litekiln.kernels.cpu.loops.maps import emit_map
from litekiln.kernels.cpu.loops.reductions import emit_reduce
from litekiln.kernels.cpu.loops.scatters import emit_scatter
from litekiln.kernels.cpu.planning.bands import halo_pace
from litekiln.kernels.cpu.planning.convert_operands import convert_operands, isolate_halos
from litekiln.kernels.cpu.planning.find_views import find_views
from litekiln.kernels.cpu.planning.layout import Planes
from litekiln.kernels.cpu.planning.legalize import legalize_contracts
from litekiln.kernels.cpu.planning.memory import Memory
from litekiln.kernels.cpu.planning.schedule import Allocate, Run, runs_in, schedule_text
from litekiln.kernels.cpu.planning.scheduler import make_schedule
from litekiln.kernels.cpu.runtime.image import ProgramImage
from litekiln.kernels.cpu.runtime.image_writer import Call, ImageWriter
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.ir.primitives import Computation, Contract, Map, Reduce, Scatter
from litekiln.kernels.ir.printing import Printer
from litekiln.kernels.llvm.batches import Batches
from litekiln.kernels.llvm.function import Module
from litekiln.kernels.passes.fusion import fuse_epilogues
from litekiln.kernels.passes.pipeline import FUSE, SIMPLIFY, Pass, run_passes
from litekiln.kernels.passes.plan import make_plan
from litekiln.kernels.progress import report_progress

_logger = logging.getLogger("litekiln.passes")


@dataclass(frozen=True)
class Schedule:
    """Everything that is decided before any code is written. It prints as a tree."""

    root: Allocate
    memory: Memory
    target: Target
    printer: Printer

    def __str__(self) -> str:
        return schedule_text(self.root, self.memory, self.printer)


@dataclass(frozen=True)
class Kernels:
    context: KernelContext  # its module holds the code
    calls: dict[Run, list[Call]]


def compile_computation(computation: Computation, target: Target) -> ProgramImage:
    report_progress("scheduling")
    scheduled = schedule(computation, target)
    with Batches(target.processor) as batches:
        kernels = emit_kernels(scheduled, batches.offer)
        writer = ImageWriter(kernels.context, scheduled.root, kernels.calls, computation.sizes or FreeSizes())
        return writer.finish(batches.finish(kernels.context.module))


def schedule(computation: Computation, target: Target) -> Schedule:
    passes: tuple[Pass, ...] = (
        *SIMPLIFY,
        partial(legalize_contracts, target),
        *FUSE,
        partial(convert_operands, target),
        *FUSE,
        isolate_halos,
        partial(find_views, target),
        fuse_epilogues,
    )
    printer = Printer()
    plan = make_plan(run_passes(computation, passes, printer))
    memory = Memory(plan, target)
    result = Schedule(make_schedule(plan, memory, target), memory, target, printer)
    _logger.log(TRACE, "the schedule:\n%s", result)
    return result


def emit_kernels(scheduled: Schedule, on_progress: Callable[[Module], None] = lambda _: None) -> Kernels:
    kernels = Kernels(KernelContext(scheduled.target, scheduled.memory), {})
    runs = list(runs_in(scheduled.root))
    for number, run in enumerate(runs, 1):
        report_progress(f"writing kernel {number} of {len(runs)}")
        kernels.calls[run] = _calls_for(kernels.context, run)
        on_progress(kernels.context.module)
    return kernels


def _calls_for(context: KernelContext, run: Run) -> list[Call]:
    output, calls = run.step.writes[0], []
    layout = context.memory.layout(output)
    if isinstance(layout, Planes) and layout.halo:
        pace = None if run.pace is None else halo_pace(run, context.memory)
        calls.append(Call(emit_halo(context, output, run.pace is not None), pace))
    calls += [Call(task, run.pace) for task in _tasks_for(context, run)]
    return calls + [Call(emit_slide(context, slide), is_slide=True) for slide in run.slides]


def _tasks_for(context: KernelContext, run: Run) -> list[Task]:
    step, method, is_banded = run.step, run.method, run.pace is not None
    if isinstance(step, Scatter):
        return emit_scatter(context, step)
    if isinstance(step, Map):
        return emit_map(context, step, is_banded)
    if isinstance(step, Reduce):
        return emit_reduce(context, step, is_banded)
    assert isinstance(step, Contract)
    if method.name == "product":
        return emit_free_product(context, step)
    convolution = Convolution(context, step, is_banded)
    if method.winograd:
        return emit_winograd(convolution, method.winograd)
    return emit_depthwise(convolution, method.rows) if method.name == "depthwise" else emit_dense(convolution)

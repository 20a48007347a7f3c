"""From a computation to machine code, constants, and the steps that tie them together."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.cache import Artifact
from litekiln.kernels.cpu.contraction.convolution import Convolution
from litekiln.kernels.cpu.contraction.dense import schedule_dense
from litekiln.kernels.cpu.contraction.depthwise import schedule_depthwise
from litekiln.kernels.cpu.contraction.winograd import choose_winograd
from litekiln.kernels.cpu.contraction.winograd_kernel import schedule_winograd
from litekiln.kernels.cpu.kernel import DOUBT, SCRATCH, STATUS, Argument, Task, Workshop
from litekiln.kernels.cpu.loops.halos import schedule_halo
from litekiln.kernels.cpu.loops.maps import schedule_map
from litekiln.kernels.cpu.loops.reductions import schedule_reduce
from litekiln.kernels.cpu.loops.scatters import schedule_scatter
from litekiln.kernels.cpu.planning.choose_layouts import Memory
from litekiln.kernels.cpu.planning.convert_operands import isolate_halos, stage_operands
from litekiln.kernels.cpu.planning.layout import CACHE_LINE, SLACK_BYTES, Planes, round_up
from litekiln.kernels.cpu.planning.legalize import reshape_contracts
from litekiln.kernels.cpu.planning.operands import is_depthwise
from litekiln.kernels.cpu.planning.thread_counts import threads_worth
from litekiln.kernels.cpu.runtime.program import DOUBT_OFFSET, Base
from litekiln.kernels.cpu.targets.catalogue import Target
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.costs import describe
from litekiln.kernels.ir.primitives import Computation, Contract, Map, Primitive, Reduce, Scatter
from litekiln.kernels.llvm.batches import Batches
from litekiln.kernels.llvm.function import Module
from litekiln.kernels.passes.loops import Repeat
from litekiln.kernels.passes.pipeline import FUSE, SIMPLIFY, Pass, run_passes
from litekiln.kernels.passes.plan import Plan, make_plan, place_in_arena


@dataclass(frozen=True)
class Scheduled:
    plan: Plan
    workshop: Workshop
    tasks: list[list[Task]]  # of each of the plan's steps
    retries: dict[Primitive, list[Task]]  # what to run after a step that raises DOUBT


def schedule(
    computation: Computation, target: Target, on_progress: Callable[[Module], None] = lambda _: None
) -> Scheduled:
    passes: tuple[Pass, ...] = (
        *SIMPLIFY,
        partial(reshape_contracts, target),
        *FUSE,
        partial(stage_operands, target),
        *FUSE,
        isolate_halos,
    )
    plan = make_plan(run_passes(computation, passes))
    scheduled = Scheduled(plan, Workshop(target, Memory(plan, target)), [], {})
    for step in plan.steps:
        scheduled.tasks.append(_tasks_for(scheduled, step))
        on_progress(scheduled.workshop.module)
    return scheduled


def _tasks_for(scheduled: Scheduled, step: Primitive) -> list[Task]:
    workshop = scheduled.workshop
    if isinstance(step, Repeat):
        return []
    if isinstance(step, Scatter):
        return schedule_scatter(workshop, step)
    layout = workshop.memory.layout(step.writes[0])
    halo = [schedule_halo(workshop, step.writes[0])] if isinstance(layout, Planes) and layout.has_halo else []
    if isinstance(step, Map):
        return halo + schedule_map(workshop, step)
    if isinstance(step, Reduce):
        return halo + schedule_reduce(workshop, step)
    assert isinstance(step, Contract)
    return halo + _contract_tasks(scheduled, Convolution(workshop, step))


def _contract_tasks(scheduled: Scheduled, convolution: Convolution) -> list[Task]:
    if is_depthwise(convolution.contract):
        return schedule_depthwise(convolution)
    method = choose_winograd(convolution)
    if method is None:
        return schedule_dense(convolution)
    scheduled.retries[convolution.contract] = schedule_dense(convolution, is_rarely_run=True)
    return [schedule_winograd(convolution, method)]


def compile_computation(computation: Computation, target: Target) -> Artifact:
    """What `CpuProgram` loads. The blobs are the code, the shape-dependent tables, and the weights."""
    with Batches(target.processor) as batches:
        scheduled = schedule(computation, target, batches.offer)
        places, workshop = _Places(scheduled), scheduled.workshop
        steps = _step_records(scheduled, places)
        constants = [places.pools[base].joined() for base in (Base.TABLES, Base.WEIGHTS)]
        objects = batches.finish(workshop.module)
    metadata = {
        "steps": steps,
        "object_ends": list(itertools.accumulate(map(len, objects))),
        "arena_bytes": places.arena_bytes,
        "scratch_bytes": workshop.scratch_bytes,
        "messages": workshop.messages,
    }
    return Artifact(metadata, [np.frombuffer(b"".join(objects), np.uint8), *constants])


def _step_records(scheduled: Scheduled, places: _Places) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    starts = []
    counts = threads_worth(scheduled.plan, scheduled.workshop.target)
    for step, tasks, parts in zip(scheduled.plan.steps, scheduled.tasks, counts, strict=True):
        starts.append(len(records))
        if isinstance(step, Repeat):
            counter = places.of(places.memory.storage(step.counter))[1]
            records.append({"loop": [counter, step.count, starts[-1] - starts[-1 - step.length]]})
            continue
        records.append(_task_record(tasks, parts, places) | {"workload": astuple(describe(step))})
        if step in scheduled.retries:
            records.append(_task_record(scheduled.retries[step], parts, places))
    return records


def _task_record(tasks: list[Task], parts: int, places: _Places) -> dict[str, Any]:
    return {
        "tasks": [
            [task.kernel, task.items.start, task.items.stop, task.total, list(map(places.of, task.arguments))]
            for task in tasks
        ],
        "parts": max(min(parts, max((task.total for task in tasks), default=1)), 1),
    }


class _Pool:
    """Constants end to end, each on a cache line, with slack at both ends."""

    def __init__(self) -> None:
        self._arrays: list[tuple[int, Array]] = []
        self._size = SLACK_BYTES

    def add(self, array: Array) -> int:
        self._arrays.append((self._size, array))
        self._size += round_up(array.nbytes, CACHE_LINE)
        return self._arrays[-1][0]

    def joined(self) -> Array:
        blob = np.zeros(self._size + SLACK_BYTES, np.uint8)
        for offset, array in self._arrays:
            blob[offset : offset + array.nbytes] = array.view(np.uint8)
        return blob


class _Places:
    """Where each storage is: (base, offset)."""

    def __init__(self, scheduled: Scheduled) -> None:
        self.memory, lifetimes = scheduled.workshop.memory, scheduled.plan.lifetimes()
        self._weights = scheduled.workshop.weights
        sizes = {
            home: round_up(self.memory.layout(home).size * home.dtype.size, CACHE_LINE) for home in lifetimes
        }
        offsets, end = place_in_arena(sizes, lifetimes)
        self.arena_bytes = end + 2 * SLACK_BYTES
        self.pools = {Base.TABLES: _Pool(), Base.WEIGHTS: _Pool()}
        self._known = {
            self.memory.storage(home): (Base.ARENA, SLACK_BYTES + offset) for home, offset in offsets.items()
        }
        self._known |= {storage: (Base.TENSOR, position) for storage, position in self.memory.tensors.items()}
        self._known |= {
            STATUS: (Base.FLAGS, 0),
            DOUBT: (Base.FLAGS, DOUBT_OFFSET),
            SCRATCH: (Base.SCRATCH, 0),
        }

    def of(self, argument: Argument) -> tuple[Base, int]:
        if not isinstance(argument, Buffer):
            return Base.NUMBER, argument
        if argument not in self._known:
            # Kept apart from what depends on the shapes, weights are one mapping for all of them.
            base = Base.WEIGHTS if argument in self._weights or argument.byte_count > 2**16 else Base.TABLES
            self._known[argument] = base, self.pools[base].add(argument.value)
        return self._known[argument]

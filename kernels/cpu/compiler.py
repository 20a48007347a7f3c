"""From a computation to machine code, constants, and the steps that tie them together."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.buffer import Buffer
from litekiln.kernels.cache import Artifact
from litekiln.kernels.costs import describe
from litekiln.kernels.cpu.convolution import Convolution
from litekiln.kernels.cpu.dense import schedule_dense
from litekiln.kernels.cpu.depthwise import schedule_depthwise
from litekiln.kernels.cpu.halos import schedule_halo
from litekiln.kernels.cpu.kernel import STATUS, Argument, Task, Workshop
from litekiln.kernels.cpu.layout import CACHE_LINE, SLACK_BYTES, Planes, round_up
from litekiln.kernels.cpu.maps import schedule_map
from litekiln.kernels.cpu.memory import Memory
from litekiln.kernels.cpu.operands import is_depthwise, reshape_contracts, stage_operands
from litekiln.kernels.cpu.program import Base
from litekiln.kernels.cpu.reductions import schedule_reduce
from litekiln.kernels.cpu.scatters import schedule_scatter
from litekiln.kernels.cpu.targets import Target
from litekiln.kernels.native.jit import compile_object
from litekiln.kernels.passes.loops import Repeat
from litekiln.kernels.passes.pipeline import FUSE, SIMPLIFY, Pass, run_passes
from litekiln.kernels.passes.plan import Plan, make_plan, place_in_arena
from litekiln.kernels.primitives import Computation, Contract, Map, Primitive, Reduce, Scatter

_CYCLES_PER_THREAD = 4000  # handing out less work than this costs more than it saves


@dataclass(frozen=True)
class Scheduled:
    plan: Plan
    workshop: Workshop
    tasks: list[list[Task]]  # of each of the plan's steps


def schedule(computation: Computation, target: Target) -> Scheduled:
    passes: tuple[Pass, ...] = (
        *SIMPLIFY,
        partial(reshape_contracts, target),
        *FUSE,
        partial(stage_operands, target),
        *FUSE,
    )
    plan = make_plan(run_passes(computation, passes))
    workshop = Workshop(target, Memory(plan, target))
    return Scheduled(plan, workshop, [_tasks_for(workshop, step) for step in plan.steps])


def _tasks_for(workshop: Workshop, step: Primitive) -> list[Task]:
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
    return halo + (schedule_depthwise if is_depthwise(step) else schedule_dense)(Convolution(workshop, step))


def compile_computation(computation: Computation, target: Target) -> Artifact:
    """What `CpuProgram` loads. The blobs are the code, the shape-dependent tables, and the weights."""
    scheduled = schedule(computation, target)
    places = _Places(scheduled)
    steps = [
        _step_record(step, tasks, places, target)
        for step, tasks in zip(scheduled.plan.steps, scheduled.tasks, strict=True)
    ]
    code = np.frombuffer(compile_object(scheduled.workshop.module, target.processor), np.uint8)
    metadata = {"steps": steps, "arena_bytes": places.arena_bytes, "messages": scheduled.workshop.messages}
    return Artifact(metadata, [code, places.pools[Base.TABLES].joined(), places.pools[Base.WEIGHTS].joined()])


def _step_record(step: Primitive, tasks: list[Task], places: _Places, target: Target) -> dict[str, Any]:
    if isinstance(step, Repeat):
        return {"loop": [places.of(places.memory.storage(step.counter))[1], step.count, step.length]}
    workload = describe(step)
    cycles = (
        workload.multiplies / target.lanes / (2 if step.writes[0].dtype.is_float else 4)
        + workload.bytes_moved / target.lanes
    )
    return {
        "tasks": [
            [task.kernel, task.items.start, task.items.stop, task.total, list(map(places.of, task.arguments))]
            for task in tasks
        ],
        "parts": max(
            min(int(cycles / _CYCLES_PER_THREAD), max((task.total for task in tasks), default=1)), 1
        ),
        "workload": astuple(workload),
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
        self._known[STATUS] = Base.STATUS, 0

    def of(self, argument: Argument) -> tuple[Base, int]:
        if not isinstance(argument, Buffer):
            return Base.NUMBER, argument
        if argument not in self._known:
            # Kept apart from what depends on the shapes, weights are one mapping for all of them.
            base = Base.WEIGHTS if argument in self._weights or argument.byte_count > 2**16 else Base.TABLES
            self._known[argument] = base, self.pools[base].add(argument.value)
        return self._known[argument]

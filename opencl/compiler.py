"""From a computation to a blueprint: the source, the launches and the memory. It needs no driver."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from litekiln.kernels.backend import DeclinedError, Workload
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.costs import describe, multiplies
from litekiln.kernels.ir.expression import as_index, load
from litekiln.kernels.ir.primitives import Computation, Contract, Map, Primitive, Reduce, Scatter
from litekiln.kernels.passes.loops import Repeat, Test
from litekiln.kernels.passes.pipeline import run_passes
from litekiln.kernels.passes.plan import Lifetime, make_plan
from litekiln.opencl import costs
from litekiln.opencl.blueprint import Blueprint, Float16Storage, Launch
from litekiln.opencl.chains import Chain, Chainer, finest_rows
from litekiln.opencl.contraction import ContractStage, DotStage
from litekiln.opencl.device import Device
from litekiln.opencl.elementwise import MapStage, ReduceStage, ScatterStage
from litekiln.opencl.halves import halved_activations
from litekiln.opencl.kernel import VECTOR_BYTES, Kernel
from litekiln.opencl.memory import Memory
from litekiln.opencl.passes import PASSES
from litekiln.opencl.schedule import Schedule, Scheduler, StageLoop, Statement, stages_of
from litekiln.opencl.stage import Stage, Tiling, batch_count, emit_batch


class Compiler:
    """Settles which steps share a launch. `launch_weight` scales what the cost model charges for one."""

    def __init__(
        self,
        computation: Computation,
        device: Device,
        *,
        storage: Float16Storage = Float16Storage.NONE,
        launch_weight: float = 1,
    ) -> None:
        self._computation = run_passes(computation, PASSES)
        self._device = device
        self._storage = storage
        self._plan = make_plan(self._computation)
        if any(isinstance(step, Test) for step in self._plan.steps):
            raise DeclinedError("its launches are a fixed list, but the data decides a branch or a loop")
        self._stages = list(map(self._stage, self._plan.steps))
        chainer = Chainer(self._plan, Scheduler(device), device.architecture.launch_cycles * launch_weight)
        self._sequence = chainer.launches(self._nest())
        self.chains = list(dict.fromkeys(self._sequence))

    def blueprint(self, assumed: Sequence[Device] | None = None) -> Blueprint:
        """Schedule and print every chain. `assumed` has the device that each is to be scheduled for."""
        schedules = [
            Scheduler(device).schedule(chain.statements, finest_rows(chain.statements, chain.row_counts))
            for chain, device in zip(self.chains, assumed or [self._device] * len(self.chains), strict=True)
        ]
        halves_activations = self._storage is Float16Storage.WEIGHTS_AND_ACTIVATIONS
        halved = halved_activations(self._plan) if halves_activations else set()
        memory = Memory(self._computation, self._plan, halved)
        lifetimes = self._lifetimes()
        slabs = [self._take_slabs(memory, lifetimes, number, each) for number, each in enumerate(schedules)]
        memory.place_arena(lifetimes)
        kernels = [
            self._emit(memory, chain, schedule, local)
            for chain, schedule, local in zip(self.chains, schedules, slabs, strict=True)
        ]
        names, sources = _name_kernels(kernels)
        launches = [
            Launch(name, schedule.groups, schedule.group_size, kernel.arguments, _workload(chain, kernel))
            for name, chain, schedule, kernel in zip(names, self.chains, schedules, kernels, strict=True)
        ]
        numbers = {chain: number for number, chain in enumerate(self.chains)}
        return Blueprint(
            source="\n".join([self._device.preamble, *sources]),
            launches=launches,
            order=[numbers[chain] for chain in self._sequence],
            exchange=memory.exchange,
            arena_bytes=memory.arena_bytes,
            statuses=memory.statuses,
            constants=memory.constants.contents(),
        )

    def _stage(self, step: Primitive) -> Stage:
        if isinstance(step, Contract):
            if DotStage.takes(step, self._device):
                return DotStage(step)
            return ContractStage(step, halves_weights=self._storage is not Float16Storage.NONE)
        if isinstance(step, Reduce):
            return ReduceStage(step)
        if isinstance(step, Scatter):
            return ScatterStage(step)
        if isinstance(step, Repeat):
            step = Map(step.counter, load(step.counter, ()) + 1, origin=step.origin)
        assert isinstance(step, Map)
        return MapStage(step)

    def _nest(self) -> list[Statement]:
        """The plan's flat steps, with those of each loop gathered into a `StageLoop`."""
        statements: dict[int, Statement] = {}  # by the position of each one's first step
        for position, (step, stage) in enumerate(zip(self._plan.steps, self._stages, strict=True)):
            if stage.units:
                statements[position] = stage
            if isinstance(step, Repeat):
                start = position - step.length
                body = [statements.pop(first) for first in list(statements) if first >= start]
                statements[start] = StageLoop(step.count, tuple(body))
        return list(statements.values())

    def _lifetimes(self) -> dict[Buffer, Lifetime]:
        """The first and the last launch that use each of the arena's buffers.

        Steps are too fine a measure: one work-group may be at its last stage while another is at its first.
        """
        numbers = {stage: number for number, chain in enumerate(self.chains) for stage in chain.stages}
        # A stage with nothing to do is in no chain, and counts as part of the launch before it.
        launch_of = list(itertools.accumulate((numbers.get(stage, 0) for stage in self._stages), max))
        return {
            home: (launch_of[first], launch_of[last])
            for home, (first, last) in self._plan.lifetimes().items()
        }

    def _take_slabs(
        self, memory: Memory, lifetimes: dict[Buffer, Lifetime], number: int, schedule: Schedule
    ) -> dict[Buffer, int]:
        """Move to local memory what lives and dies within launch `number`, as far as there is room.

        Those buffers leave `lifetimes`. The result has the bytes of each that one work-group holds.
        """
        if schedule.slabs is None or not self._device.has_fast_local_memory:
            return {}
        room = (self._device.local_bytes - schedule.scratch_bytes) // costs.RESIDENT_GROUPS
        slabs = {}
        for stage, units in schedule.slabs.items():
            home = self._plan.home(stage.step.output)
            if lifetimes.get(home) == (number, number) and schedule.rows in stage.row_counts:
                whole = memory.byte_count(home)
                byte_count = whole if schedule.groups == 1 else whole // stage.units * units
                if byte_count + VECTOR_BYTES <= room:
                    slabs[home] = byte_count
                    room -= byte_count + VECTOR_BYTES
                    del lifetimes[home]
        return slabs

    def _emit(self, memory: Memory, chain: Chain, schedule: Schedule, slabs: dict[Buffer, int]) -> Kernel:
        written = {self._plan.home(stage.step.output) for stage in chain.stages}
        kernel = Kernel(self._device, memory, schedule.groups, schedule.group_size, written, slabs)
        if schedule.slabs is None:
            ((stage, tiling),) = schedule.tilings.items()
            emit_batch(kernel, stage, tiling, stage.units, as_index(0), kernel.group)
        else:
            _emit_statements(kernel, chain.statements, schedule.tilings, schedule.slabs)
        kernel.count_as_finished()
        return kernel


def _emit_statements(
    kernel: Kernel, statements: Sequence[Statement], tilings: dict[Stage, Tiling], slabs: dict[Stage, int]
) -> None:
    for position, statement in enumerate(statements):
        if position > 0:
            kernel.barrier("local", "global")
        if isinstance(statement, StageLoop):
            with kernel.loop(statement.count):
                _emit_statements(kernel, statement.body, tilings, slabs)
                kernel.barrier("local", "global")
        else:
            tiling, slab = tilings[statement], slabs[statement]
            with kernel.loop(batch_count(tiling, slab, kernel.group_size)) as batch:
                emit_batch(kernel, statement, tiling, slab, kernel.group, batch)


def _name_kernels(kernels: Sequence[Kernel]) -> tuple[list[str], list[str]]:
    """Each kernel's name, and the source for each distinct name. Equal kernels share one."""
    name_of_text: dict[str, str] = {}
    names, sources = [], []
    for kernel in kernels:
        text = kernel.source("")
        if text not in name_of_text:
            name_of_text[text] = f"chain{len(name_of_text)}"
            sources.append(kernel.source(name_of_text[text]))
        names.append(name_of_text[text])
    return names, sources


def _workload(chain: Chain, kernel: Kernel) -> Workload:
    steps = [(stage.step, repeats) for stage, repeats in stages_of(chain.statements)]
    return Workload(
        " + ".join(describe(step).name for step, _ in steps),
        tuple(sorted({node for step, _ in steps for node in step.origin})),
        sum(multiplies(step) * repeats for step, repeats in steps),
        sum(kernel.touched.values()),
    )

"""From a computation to a blueprint: the source, the launches and the memory. It needs no driver."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from litekiln.kernels.backend import Workload
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.costs import describe, multiplies
from litekiln.kernels.ir.expression import as_index, load
from litekiln.kernels.ir.primitives import Computation, Contract, Map, Primitive, Reduce, Scatter
from litekiln.kernels.passes.loops import Repeat
from litekiln.kernels.passes.pipeline import run_passes
from litekiln.kernels.passes.plan import Lifetime, make_plan
from litekiln.opencl.blueprint import Blueprint, Float16Storage, Launch
from litekiln.opencl.chains import Chain, Chainer, finest_rows
from litekiln.opencl.contraction import ContractStage, DotStage
from litekiln.opencl.device import Device
from litekiln.opencl.elementwise import MapStage, ReduceStage, ScatterStage
from litekiln.opencl.halves import halved_activations
from litekiln.opencl.kernel import VECTOR_BYTES, Kernel
from litekiln.opencl.memory import Memory
from litekiln.opencl.passes import PASSES
from litekiln.opencl.schedule import Loop, Node, Schedule, Scheduler, stages_of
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
        self._stages = list(map(self._stage, self._plan.steps))
        chainer = Chainer(self._plan, Scheduler(device), device.architecture.launch_cycles * launch_weight)
        self._sequence = chainer.launches(self._nest())
        self.chains = list(dict.fromkeys(self._sequence))

    def blueprint(self, assumed: Sequence[Device] | None = None) -> Blueprint:
        """`assumed` has, for each chain, the device that the cost model is to schedule it for."""
        schedules = [
            Scheduler(device).schedule(chain.nodes, finest_rows(chain.nodes, chain.row_counts))
            for chain, device in zip(self.chains, assumed or [self._device] * len(self.chains), strict=True)
        ]
        halves_activations = self._storage is Float16Storage.WEIGHTS_AND_ACTIVATIONS
        halved = halved_activations(self._plan) if halves_activations else set()
        memory = Memory(self._computation, self._plan, halved)
        lifetimes = self._lifetimes()
        slabs = [self._take_slabs(memory, lifetimes, number, each) for number, each in enumerate(schedules)]
        memory.place_arena(lifetimes)
        names: dict[str, str] = {}
        sources, launches = [self._device.preamble], []
        for chain, schedule, local in zip(self.chains, schedules, slabs, strict=True):
            kernel = self._emit(memory, chain, schedule, local)
            if (text := kernel.source("")) not in names:
                names[text] = f"step{len(names)}"
                sources.append(kernel.source(names[text]))
            workload = _workload(chain, kernel)
            launches.append(
                Launch(names[text], schedule.groups, schedule.group_size, kernel.arguments, workload)
            )
        numbers = {chain: number for number, chain in enumerate(self.chains)}
        order = [numbers[chain] for chain in self._sequence]
        source = "\n".join(sources)
        return Blueprint(
            source,
            launches,
            order,
            memory.exchange,
            memory.arena_bytes,
            memory.statuses,
            memory.constants.contents(),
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

    def _nest(self) -> list[Node]:
        nodes: list[tuple[int, Node]] = []  # each with the position of its first step
        for position, (step, stage) in enumerate(zip(self._plan.steps, self._stages, strict=True)):
            nodes += [(position, stage)] if stage.units else []
            if isinstance(step, Repeat):
                start = position - step.length
                body = tuple(node for first, node in nodes if first >= start)
                nodes[-len(body) :] = [(start, Loop(step.count, body))]
        return [node for _, node in nodes]

    def _lifetimes(self) -> dict[Buffer, Lifetime]:
        """In launches: within one, a work-group may be at its last stage while another is at its first."""
        numbers = {stage: number for number, chain in enumerate(self.chains) for stage in chain.stages}
        launch_of = list(itertools.accumulate((numbers.get(stage, 0) for stage in self._stages), max))
        return {
            home: (launch_of[first], launch_of[last])
            for home, (first, last) in self._plan.lifetimes().items()
        }

    def _take_slabs(
        self, memory: Memory, lifetimes: dict[Buffer, Lifetime], number: int, schedule: Schedule
    ) -> dict[Buffer, int]:
        """Move to local memory what lives and dies within one launch, as far as there is room."""
        if schedule.slabs is None or not self._device.has_fast_local_memory:
            return {}
        room, slabs = (self._device.local_bytes - schedule.scratch_bytes) // 2, {}  # so that two groups fit
        for stage, units in schedule.slabs.items():
            home = self._plan.home(stage.step.output)
            if lifetimes.get(home) == (number, number) and schedule.rows in stage.row_counts:
                whole = memory.byte_count(home)
                byte_count = whole if schedule.groups == 1 else whole // stage.units * units
                if byte_count + VECTOR_BYTES <= room:
                    slabs[home], room = byte_count, room - byte_count - VECTOR_BYTES
                    del lifetimes[home]
        return slabs

    def _emit(self, memory: Memory, chain: Chain, schedule: Schedule, slabs: dict[Buffer, int]) -> Kernel:
        written = {self._plan.home(stage.step.output) for stage in chain.stages}
        kernel = Kernel(self._device, memory, (schedule.groups, schedule.group_size), written, slabs)
        if schedule.slabs is None:
            ((stage, tiling),) = schedule.tilings.items()
            emit_batch(kernel, stage, tiling, stage.units, as_index(0), kernel.group)
        else:
            _emit_nodes(kernel, chain.nodes, schedule.tilings, schedule.slabs)
        kernel.count_as_finished()
        return kernel


def _emit_nodes(
    kernel: Kernel, nodes: Sequence[Node], tilings: dict[Stage, Tiling], slabs: dict[Stage, int]
) -> None:
    for position, node in enumerate(nodes):
        if position:
            kernel.barrier("local", "global")
        if isinstance(node, Loop):
            with kernel.loop(node.count):
                _emit_nodes(kernel, node.body, tilings, slabs)
                kernel.barrier("local", "global")
        else:
            with kernel.loop(batch_count(tilings[node], slabs[node], kernel.group_size)) as batch:
                emit_batch(kernel, node, tilings[node], slabs[node], kernel.group, batch)


def _workload(chain: Chain, kernel: Kernel) -> Workload:
    steps = [(stage.step, repeats) for stage, repeats in stages_of(chain.nodes)]
    return Workload(
        " + ".join(describe(step).name for step, _ in steps),
        tuple(sorted({node for step, _ in steps for node in step.origin})),
        sum(multiplies(step) * repeats for step, repeats in steps),
        sum(kernel.touched.values()),
    )

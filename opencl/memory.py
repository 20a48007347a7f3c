"""Where each buffer lives on the device: three allocations hold them all."""

from __future__ import annotations

from collections.abc import Mapping

from litekiln.graph.integers import round_up
from litekiln.graph.tensor import DType
from litekiln.kernels.constants import ConstantPool
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.primitives import Computation
from litekiln.kernels.passes.plan import Lifetime, Plan, place_in_arena
from litekiln.kernels.status import StatusTable
from litekiln.opencl.blueprint import Exchange, Pool

ALIGNMENT = 128  # a cache line, so that neighbouring work-items' loads make as few transactions as can be


def _aligned(byte_count: int) -> int:
    return round_up(byte_count, ALIGNMENT)


class Memory:
    """`halved` are float32 buffers that are stored as float16."""

    def __init__(self, computation: Computation, plan: Plan, halved: set[Buffer]) -> None:
        self.plan, self.halved = plan, halved
        self.status = Buffer((), DType.INT32)
        self.statuses = StatusTable()
        self.arena_bytes = 0
        self._places: dict[Buffer, tuple[Pool, int]] = {}
        self.constants = ConstantPool(ALIGNMENT)
        self.exchange = self._place_tensors(computation)

    def byte_count(self, home: Buffer) -> int:
        return home.byte_count // 2 if home in self.halved else home.byte_count

    def place_arena(self, lifetimes: Mapping[Buffer, Lifetime]) -> None:
        sizes = {home: _aligned(self.byte_count(home)) for home in lifetimes}
        offsets, self.arena_bytes = place_in_arena(sizes, lifetimes)
        self._places.update((home, (Pool.ARENA, offset)) for home, offset in offsets.items())

    def locate(self, home: Buffer) -> tuple[Pool, int]:
        """The pool that holds `home`, and its offset there. A constant is placed on first use."""
        if home.is_constant and home not in self._places:
            return Pool.CONSTANTS, self.constants.offset_of(home)
        return self._places[home]

    def _place_tensors(self, computation: Computation) -> Exchange:
        positions, updated = self.plan.tensors, [target for target, _ in computation.updates]
        inputs = sorted(computation.inputs, key=updated.__contains__)
        outputs = [home for home, position in positions.items() if position >= len(inputs)]
        end = 0
        for home in (*inputs, self.status, *outputs):
            self._places[home] = Pool.EXCHANGE, end
            end += _aligned(home.byte_count)
        copies_in, copies_out = (
            [(positions[home], self._places[home][1], home.byte_count) for home in homes if home.size]
            for homes in (inputs, updated + outputs)
        )
        return Exchange(copies_in, copies_out, self._places[self.status][1], end)

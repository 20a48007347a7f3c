"""Where each buffer lives on the device: four allocations hold them all."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from litekiln.graph.integers import round_up
from litekiln.graph.tensor import DType
from litekiln.kernels.constants import ConstantPool
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.primitives import Computation
from litekiln.kernels.passes.plan import Lifetime, Plan, place_in_arena
from litekiln.kernels.status import StatusTable
from litekiln.opencl.blueprint import ALIGNMENT, Copy, Exchange, Pool, table_offsets
from litekiln.opencl.replay_h import ffi


class Place(NamedTuple):
    pool: Pool
    offset: int


class Memory:
    """The places of one program's buffers. `halved` are float32 buffers that are stored as float16."""

    def __init__(self, computation: Computation, plan: Plan, halved: set[Buffer]) -> None:
        self.plan = plan
        self.halved = halved
        self.report = Buffer((ffi.sizeof("Report"),), DType.UINT8)
        self.statuses = StatusTable()
        self.arena_bytes = 0
        self._places: dict[Buffer, Place] = {}
        self.constants = ConstantPool(ALIGNMENT)
        self.exchange = self._place_tensors(computation)
        offsets = table_offsets(table.byte_count for table in computation.tables)
        for table, offset in zip(computation.tables, offsets, strict=False):
            self._places[table] = Place(Pool.TABLES, offset)

    def byte_count(self, home: Buffer) -> int:
        return home.byte_count // 2 if home in self.halved else home.byte_count

    def place_arena(self, lifetimes: Mapping[Buffer, Lifetime]) -> None:
        sizes = {home: round_up(self.byte_count(home), ALIGNMENT) for home in lifetimes}
        offsets, self.arena_bytes = place_in_arena(sizes, lifetimes)
        self._places.update((home, Place(Pool.ARENA, offset)) for home, offset in offsets.items())

    def locate(self, home: Buffer) -> Place:
        """The pool that holds `home`, and its offset there. A constant is placed on first use."""
        if home.is_constant and home not in self._places:
            return Place(Pool.CONSTANTS, self.constants.offset_of(home))
        return self._places[home]

    def _place_tensors(self, computation: Computation) -> Exchange:
        updated = [target for target, _ in computation.updates]
        varying = (home for home in computation.inputs if home not in computation.tables)
        inputs = sorted(varying, key=lambda home: home in updated)
        outputs = [home for home in self.plan.tensors if home not in computation.inputs]
        offsets, end = {}, 0
        for home in (*inputs, self.report, *outputs):
            offsets[home] = end
            self._places[home] = Place(Pool.EXCHANGE, end)
            end += round_up(home.byte_count, ALIGNMENT)

        def copies(homes: list[Buffer]) -> list[Copy]:
            return [
                Copy(self.plan.tensors[home], offsets[home], home.byte_count) for home in homes if home.size
            ]

        return Exchange(copies(inputs), copies(updated + outputs), offsets[self.report], end)

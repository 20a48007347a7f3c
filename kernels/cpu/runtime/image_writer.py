"""Writes a schedule and its tasks as the records of a program image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from litekiln.graph.extents import Extent, FreeSizes
from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import Array
from litekiln.kernels import blobs
from litekiln.kernels.constants import ConstantPool
from litekiln.kernels.cpu.kernel import SCRATCH, STATUS, Argument, KernelContext, PitchedTable, Task, Weights
from litekiln.kernels.cpu.planning.arena import STATUS_OFFSET, plan_arena
from litekiln.kernels.cpu.planning.layout import CACHE_LINE
from litekiln.kernels.cpu.planning.schedule import (
    Allocate,
    For,
    ForBands,
    ForImages,
    If,
    Node,
    Pace,
    Parallel,
    Run,
    While,
    runs_in,
)
from litekiln.kernels.cpu.runtime.abi_h import ffi
from litekiln.kernels.cpu.runtime.functions import CONSTANTS
from litekiln.kernels.cpu.runtime.image import ARENA, FIRST_CONSTANT, RECORDS, ProgramImage
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.size_code import Register, Size, SizeCode

# From these sizes on, a constant is a blob of its own, which other programs share. Each blob is a file.
_SHARED_WEIGHT_BYTES = 2**12
_SHARED_CONSTANT_BYTES = 2**16
_FIELD_BYTES = 8
_UNBOUNDED = 2**40


@dataclass(frozen=True)
class Call:
    """A task as a step runs it. In a chain, it has a pace in rows; a slide has none, and takes the items."""

    task: Task
    pace: Pace | None = None
    is_slide: bool = False


class _Address(NamedTuple):
    symbol: int | str  # a kernel's name, until those are numbered
    offset: Size = 0


Field = Size | _Address
Fields = Mapping[str, Field]


class ImageWriter:
    def __init__(
        self, context: KernelContext, root: Allocate, calls: Mapping[Run, list[Call]], sizes: FreeSizes
    ) -> None:
        self._context, self._root, self._calls = context, root, calls
        self._sizes, self._size_code = sizes, SizeCode(sizes)
        self._arena = plan_arena(root, context.memory, context.scratch_bytes, self._size_code)
        self._pitched: dict[PitchedTable, Fields] = {}
        self._workloads = {run: number for number, run in enumerate(runs_in(root))}
        self._tables = ConstantPool(CACHE_LINE)
        self._blobs: list[Array] = []  # after the tables
        self._addresses: dict[Buffer | str, _Address] = {}  # of constants, and of blobs by name
        self._records: list[Field] = []
        self._most_threads: Size = 1
        self._write_program()
        if sizes.free:
            self._write_sizing()

    def finish(self, objects: list[bytes]) -> ProgramImage:
        constants = [blobs.intern(self._tables.contents()), *self._blobs]
        addresses = {at: value for at, value in enumerate(self._records) if isinstance(value, _Address)}
        kernels = list(dict.fromkeys(symbol for symbol, _ in addresses.values() if isinstance(symbol, str)))
        numbers = {name: number for number, name in enumerate(kernels, FIRST_CONSTANT + len(constants))}
        relocations = [
            (at, numbers[symbol] if isinstance(symbol, str) else symbol)
            for at, (symbol, _) in addresses.items()
        ]
        records = [value.offset if isinstance(value, _Address) else value for value in self._records]
        return ProgramImage(
            objects=objects,
            kernels=kernels,
            constants=constants,
            records=np.array(records, np.int64),
            relocations=np.array(relocations, np.int64),
            shared_bytes=_fixed_or_zero(self._arena.shared_bytes),
            thread_bytes=_fixed_or_zero(self._arena.thread_bytes),
            messages=self._context.statuses.messages,
            workloads=[run.workload for run in self._workloads],
        )

    def _write_program(self) -> None:
        self._append("Program", [{}])
        nodes = self._append("Node", [self._node(child) for child in self._root.body])
        program: Fields = {
            "nodes": nodes,
            "node_count": len(self._root.body),
            "most_threads": self._most_threads,
            "thread_bytes": self._arena.thread_bytes,
            "status": _Address(ARENA, STATUS_OFFSET),
        }
        fields = _laid_out("Program", program)
        self._records[: len(fields)] = fields

    def _write_sizing(self) -> None:
        """Take every field that follows the free sizes, or the arena as it moves, out into an Update."""
        code, tables = self._size_code, self._append("Table", list(self._pitched.values()))
        updates: list[Fields] = []
        for position, value in enumerate(self._records):
            is_in_arena = isinstance(value, _Address) and value.symbol == ARENA
            size = value.offset if isinstance(value, _Address) else value
            if is_in_arena or isinstance(size, Extent | Register):
                field = _Address(RECORDS, position * _FIELD_BYTES)
                updates.append({"field": field, "value": code.register(size), "is_in_arena": is_in_arena})
                self._records[position] = 0
        code.require(self._sizes.guards)
        sizing: Fields = {
            "shared_bytes": code.register(self._arena.shared_bytes),
            "thread_bytes": code.register(self._arena.thread_bytes),
            "instructions": self._weights(code.instructions),
            "instruction_count": len(code.instructions),
            "registers": self._append_values([0] * code.register_count),
            "free_count": len(self._sizes.free),
            "updates": self._append("Update", updates),
            "update_count": len(updates),
            "tables": tables,
            "table_count": len(self._pitched),
            "slack_bytes": blobs.SLACK_BYTES,
        }
        self._records[ffi.offsetof("Program", "sizing") // _FIELD_BYTES] = self._append("Sizing", [sizing])

    def _append(self, struct: str, array: Sequence[Fields]) -> _Address:
        return self._append_values([value for fields in array for value in _laid_out(struct, fields)])

    def _append_values(self, values: Sequence[Field]) -> _Address:
        start = _Address(RECORDS, len(self._records) * _FIELD_BYTES)
        self._records += values
        return start

    def _node(self, node: Node, threads: Size = 1, regions: Size = 1) -> Fields:
        if isinstance(node, Parallel):
            return self._node(node.body[0], node.threads, node.regions)
        if isinstance(node, Allocate):
            return self._node(node.body[0], threads, regions)
        code, is_shared = self._size_code, _fixed_or_zero(threads) != 1
        if isinstance(node, Run) and is_shared:
            totals: list[Size] = [1, *(call.task.total for call in self._calls[node])]
            items = reduce(code.maximum, totals)
            threads, regions = code.minimum(threads, items), code.minimum(regions, items)
        self._most_threads = code.maximum(self._most_threads, threads)
        own = self._step(node) if isinstance(node, Run) else self._loop(node)
        return {"most_threads": code.maximum(threads, 1), "most_regions": regions, **own}

    def _step(self, run: Run) -> Fields:
        calls = self._append("Call", [self._call(call) for call in self._calls[run]])
        counts = {"call_count": len(self._calls[run]), "workload": self._workloads[run]}
        return {"kind": CONSTANTS.RUN, "calls": calls, **counts}

    def _loop(self, loop: For | While | If | ForImages | ForBands) -> Fields:
        children = self._append("Node", [self._node(child) for child in loop.body])
        body: Fields = {"children": children, "child_count": len(loop.body)}
        if isinstance(loop, While | If):
            flag = self._argument(self._context.memory.storage(loop.flag))
            return {
                "kind": CONSTANTS.WHILE if isinstance(loop, While) else CONSTANTS.IF,
                "counter": flag,
                **body,
            }
        common: Fields = {**body, "count": loop.count}
        if isinstance(loop, For):
            counter = self._argument(self._context.memory.storage(loop.counter))
            return {"kind": CONSTANTS.REPEAT, "counter": counter, **common}
        if isinstance(loop, ForBands):
            return {"kind": CONSTANTS.BANDS, "band": loop.band, "warm_up": loop.warm_up, **common}
        return {"kind": CONSTANTS.IMAGES, **common}

    def _call(self, call: Call) -> Fields:
        task = call.task
        arguments = self._append_values([self._argument(argument) for argument in task.arguments])
        fields: Fields = {"kernel": _Address(task.kernel), "arguments": arguments, "total": task.total}
        if call.is_slide:
            return {**fields, "begin": -_UNBOUNDED, "end": _UNBOUNDED, "rate": 1, "lag": -_UNBOUNDED}
        paced = {} if call.pace is None else _in_items(call.pace, task)._asdict()
        return {**fields, "begin": task.begin, "end": task.end, **paced}

    def _argument(self, argument: Argument) -> Field:
        if isinstance(argument, int | Extent):
            return argument
        if isinstance(argument, PitchedTable):
            return self._pitched_table(argument)
        if isinstance(argument, Weights):
            return self._weights(argument.contents)
        if argument in (STATUS, SCRATCH):
            return _Address(ARENA, STATUS_OFFSET if argument is STATUS else self._arena.scratch_offset)
        if location := self._context.memory.location_of(argument):
            start = self._arena.offsets[location.owner]
            return _Address(ARENA, self._size_code.add(start, location.offset * argument.dtype.size))
        if argument.byte_count < _SHARED_CONSTANT_BYTES:
            return _Address(FIRST_CONSTANT, self._tables.offset_of(argument))
        if argument not in self._addresses:
            self._addresses[argument] = self._weights(argument.value)
        return self._addresses[argument]

    def _pitched_table(self, table: PitchedTable) -> Field:
        if table not in self._pitched:
            count = len(table.template)
            self._pitched[table] = {
                "entries": self._append_values([0] * ceil_divide(4 * count, _FIELD_BYTES)),
                "template": self._weights(table.template),
                "count": count,
                "plane_bytes": table.plane_bytes,
                "row_bytes": table.row_bytes,
            }
        return self._pitched[table]["entries"]

    def _weights(self, contents: Array) -> _Address:
        blob = blobs.intern(contents)
        name = blobs.name_of(blob)
        if name not in self._addresses and blob.nbytes < _SHARED_WEIGHT_BYTES:
            self._addresses[name] = _Address(FIRST_CONSTANT, self._tables.offset_of(Buffer.constant(blob)))
        elif name not in self._addresses:
            self._blobs.append(blob)
            self._addresses[name] = _Address(FIRST_CONSTANT + len(self._blobs))
        return self._addresses[name]


def _fixed_or_zero(size: Size) -> int:
    return 0 if isinstance(size, Extent | Register) else size


def _in_items(pace: Pace, task: Task) -> Pace:
    rows = pace.rate, pace.lead - task.first_row, pace.lag - task.first_row
    assert not any(count % task.rows_per_item for count in rows), "a band must be whole items of each task"
    return Pace(*(count // task.rows_per_item for count in rows))


def _laid_out(struct: str, fields: Fields) -> list[Field]:
    """The values of a struct whose fields all have 64 bits. Those that are not given are zero."""
    values: list[Field] = [0] * (ffi.sizeof(struct) // _FIELD_BYTES)
    for name, value in fields.items():
        values[ffi.offsetof(struct, name) // _FIELD_BYTES] = value
    return values

"""Writes a schedule and its tasks as the records of a program image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels import blobs
from litekiln.kernels.constants import ConstantPool
from litekiln.kernels.cpu.kernel import SCRATCH, STATUS, Argument, KernelContext, Task, Weights
from litekiln.kernels.cpu.planning.arena import STATUS_OFFSET, plan_arena
from litekiln.kernels.cpu.planning.layout import CACHE_LINE
from litekiln.kernels.cpu.planning.schedule import (
    Allocate,
    For,
    ForBands,
    ForImages,
    Node,
    Pace,
    Parallel,
    Run,
    runs_in,
)
from litekiln.kernels.cpu.runtime.abi_h import ffi
from litekiln.kernels.cpu.runtime.functions import CONSTANTS
from litekiln.kernels.cpu.runtime.image import ARENA, FIRST_CONSTANT, RECORDS, ProgramImage
from litekiln.kernels.ir.buffer import Buffer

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
    offset: int = 0


Fields = Mapping[str, int | _Address]


class ImageWriter:
    def __init__(self, context: KernelContext, root: Allocate, calls: Mapping[Run, list[Call]]) -> None:
        self._context, self._root, self._calls = context, root, calls
        self._arena = plan_arena(root, context.memory, context.scratch_bytes)
        self._workloads = {run: number for number, run in enumerate(runs_in(root))}
        self._tables = ConstantPool(CACHE_LINE)
        self._blobs: list[Array] = []  # after the tables
        self._addresses: dict[Buffer | str, _Address] = {}  # of constants, and of blobs by name
        self._records: list[int | _Address] = []
        self._most_threads = 1
        self._write_program()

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
            shared_bytes=self._arena.shared_bytes,
            thread_bytes=self._arena.thread_bytes,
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

    def _append(self, struct: str, array: Sequence[Fields]) -> _Address:
        return self._append_values([value for fields in array for value in _laid_out(struct, fields)])

    def _append_values(self, values: Sequence[int | _Address]) -> _Address:
        start = _Address(RECORDS, len(self._records) * _FIELD_BYTES)
        self._records += values
        return start

    def _node(self, node: Node, threads: int = 1, regions: int = 1) -> Fields:
        if isinstance(node, Parallel):
            return self._node(node.body[0], node.threads, node.regions)
        if isinstance(node, Allocate):
            return self._node(node.body[0], threads, regions)
        if isinstance(node, Run):
            items = max((call.task.total for call in self._calls[node]), default=1)
            threads, regions = min(threads, items), min(regions, items)
        self._most_threads = max(self._most_threads, threads)
        own = self._step(node) if isinstance(node, Run) else self._loop(node)
        return {"most_threads": max(threads, 1), "most_regions": regions, **own}

    def _step(self, run: Run) -> Fields:
        calls = self._append("Call", [self._call(call) for call in self._calls[run]])
        counts = {"call_count": len(self._calls[run]), "workload": self._workloads[run]}
        return {"kind": CONSTANTS.RUN, "calls": calls, **counts}

    def _loop(self, loop: For | ForImages | ForBands) -> Fields:
        children = self._append("Node", [self._node(child) for child in loop.body])
        common: Fields = {"children": children, "child_count": len(loop.body), "count": loop.count}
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
        return {**fields, "begin": task.items.start, "end": task.items.stop, **paced}

    def _argument(self, argument: Argument) -> int | _Address:
        if isinstance(argument, int):
            return argument
        if isinstance(argument, Weights):
            return self._weights(argument.contents)
        if argument in (STATUS, SCRATCH):
            return _Address(ARENA, STATUS_OFFSET if argument is STATUS else self._arena.scratch_offset)
        if location := self._context.memory.location_of(argument):
            return _Address(
                ARENA, self._arena.offsets[location.owner] + location.offset * argument.dtype.size
            )
        if argument.byte_count < _SHARED_CONSTANT_BYTES:
            return _Address(FIRST_CONSTANT, self._tables.offset_of(argument))
        if argument not in self._addresses:
            self._addresses[argument] = self._weights(argument.value)
        return self._addresses[argument]

    def _weights(self, contents: Array) -> _Address:
        blob = blobs.intern(contents)
        name = blobs.name_of(blob)
        if name not in self._addresses and blob.nbytes < _SHARED_WEIGHT_BYTES:
            self._addresses[name] = _Address(FIRST_CONSTANT, self._tables.offset_of(Buffer.constant(blob)))
        elif name not in self._addresses:
            self._blobs.append(blob)
            self._addresses[name] = _Address(FIRST_CONSTANT + len(self._blobs))
        return self._addresses[name]


def _in_items(pace: Pace, task: Task) -> Pace:
    rows = pace.rate, pace.lead - task.first_row, pace.lag - task.first_row
    assert not any(count % task.rows_per_item for count in rows), "a band must be whole items of each task"
    return Pace(*(count // task.rows_per_item for count in rows))


def _laid_out(struct: str, fields: Fields) -> list[int | _Address]:
    """The values of a struct whose fields all have 64 bits. Those that are not given are zero."""
    values: list[int | _Address] = [0] * (ffi.sizeof(struct) // _FIELD_BYTES)
    for name, value in fields.items():
        values[ffi.offsetof(struct, name) // _FIELD_BYTES] = value
    return values

"""A kernel being written, and the task that calls it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.planning.choose_layouts import Memory
from litekiln.kernels.cpu.targets.catalogue import Target
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import USES_CHECK, Expr
from litekiln.kernels.ir.traversal import buffers_read
from litekiln.kernels.llvm.function import Function, Module
from litekiln.kernels.llvm.values import F16, F32, F64, I1, I64, POINTER, VOID, Type, Value, integer

STATUS = Buffer((1,), DType.INT32)  # where a failed check leaves its number
DOUBT = Buffer((1,), DType.INT32)  # set by a shortcut that wants its step done again the long way
SCRATCH = Buffer((1,), DType.UINT8)  # working memory, of which each thread has its own part
Argument = Buffer | int  # a storage's address, or a number


@dataclass(frozen=True)
class Task:
    """`kernel(arguments, begin, end, thread)` does items begin..end. Threads share out range(total)."""

    kernel: str
    arguments: tuple[Argument, ...]
    items: range
    total: int


@dataclass
class Workshop:
    """What all the kernels of one program share."""

    target: Target
    memory: Memory
    module: Module = field(default_factory=Module)
    weights: set[Buffer] = field(default_factory=set)  # the constants that are packed weights
    scratch_bytes: int = 0  # for each thread
    messages: list[str] = field(default_factory=list)  # of checks; a status is a position here, plus one

    def status_for(self, message: str) -> int:
        if message not in self.messages:
            self.messages.append(message)
        return self.messages.index(message) + 1


class Kernel:
    """Code embeds no address, so layers of one shape share it. Ask for each argument before any loop."""

    def __init__(self, workshop: Workshop) -> None:
        self.workshop, self.target, self.memory = workshop, workshop.target, workshop.memory
        self.code = Function(VOID, [POINTER, I64, I64, I64])
        self._table, self.begin, self.end, self._thread = self.code.parameters
        self.arguments: list[Argument] = []
        self._pointers: dict[Buffer, Value] = {}

    def number(self, value: int) -> Value:
        return self._argument(value, I64)

    def pointer(self, storage: Buffer) -> Value:
        if storage not in self._pointers:
            self._pointers[storage] = self._argument(storage, POINTER)
        return self._pointers[storage]

    def scratch(self, byte_count: int) -> Value:
        self.workshop.scratch_bytes = max(self.workshop.scratch_bytes, byte_count)
        return self.code.offset(self.pointer(SCRATCH), self._thread, byte_count)

    def prepare_for(self, roots: Iterable[Expr]) -> None:
        for root in roots:
            for storage in buffers_read(root) + [STATUS] * bool(root.uses & USES_CHECK):
                self.pointer(storage)

    def _argument(self, argument: Argument, kind: Type) -> Value:
        self.arguments.append(argument)
        return self.code.load_fixed(kind, self._table, 8 * (len(self.arguments) - 1))

    def finish(self, name: str, total: int) -> Task:
        module = self.workshop.module
        return Task(
            module.define(f"{name}{len(module)}", self.code), tuple(self.arguments), range(total), total
        )


_FLOATS = {DType.FLOAT16: F16, DType.FLOAT32: F32, DType.FLOAT64: F64}


def stored_type(dtype: DType) -> Type:
    return _FLOATS.get(dtype) or integer(8 * dtype.size)


def register_type(dtype: DType) -> Type:
    return I1 if dtype is DType.BOOL else stored_type(dtype)

"""A kernel being written, and the task that calls it.

Every kernel is `void kernel(arguments, begin, end, frame)`. It computes items `begin` to `end` of its output,
from operands that `arguments` and the `Frame` of `runtime/abi.h` locate between them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from litekiln.graph.extents import same
from litekiln.graph.tensor import Array, DType
from litekiln.kernels.cpu.planning.memory import Location, Memory, is_table
from litekiln.kernels.cpu.runtime.abi_h import ffi
from litekiln.kernels.cpu.targets.element_types import register_type
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import USES_CHECK, Expr
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.traversal import buffers_read, loads, walk
from litekiln.kernels.llvm.function import Function, Module
from litekiln.kernels.llvm.structs import Record
from litekiln.kernels.llvm.values import I64, POINTER, VOID, Type, Value, literal
from litekiln.kernels.passes import pipeline
from litekiln.kernels.status import StatusTable

STATUS = Buffer((1,), DType.INT32)  # where a failed check leaves its number
SCRATCH = Buffer((1,), DType.UINT8)  # working memory, of which each thread has its own part


@dataclass(frozen=True, eq=False)
class Weights:
    """Packed weights: the same bytes for every shape and node, so that those share one copy."""

    contents: Array


@dataclass(frozen=True, eq=False)
class PitchedTable:
    """int32 offsets that are worked out at each resize, since they count planes and rows of free sizes."""

    template: Array  # [entries, 3]: bytes, planes and rows
    plane_bytes: int
    row_bytes: int


Argument = Buffer | Weights | PitchedTable | int  # the address of one of the first three, or a number


@dataclass(frozen=True)
class Task:
    """A call of a kernel. Threads share out `range(total)`, of which this task has `begin` to `end`.

    If the items are rows, item n is the `rows_per_item` rows from `first_row + n * rows_per_item`.
    """

    kernel: str
    arguments: tuple[Argument, ...]
    begin: int
    end: int
    total: int
    rows_per_item: int = 1
    first_row: int = 0


@dataclass
class KernelContext:
    """What all the kernels of one program share."""

    target: Target
    memory: Memory
    module: Module = field(default_factory=Module)
    statuses: StatusTable = field(default_factory=StatusTable)
    scratch_bytes: int = 0  # for each thread
    written: dict[Hashable, Task] = field(default_factory=dict)  # see `Kernel.write_once`


class Kernel:
    """Code embeds no address, so layers of one shape share it. Ask for each pointer before any loop."""

    def __init__(self, context: KernelContext) -> None:
        self.context, self.target, self.memory = context, context.target, context.memory
        self.code = Function(VOID, [POINTER, I64, I64, POINTER])
        self._table, self.begin, self.end, frame = self.code.parameters
        self._frame = Record(self.code, ffi.typeof("Frame"), frame)
        self._arguments: list[Argument] = []
        self._pointers: dict[Buffer, Value] = {}
        self.code.load_size = functools.cache(self.number)
        self.origins: dict[Buffer, int] = {}  # the element that a storage's pointer is at, if not the first
        self._factors: dict[Expr, int] = {}  # each one's position among the arguments

    def number(self, value: int) -> Value:
        return self._argument(value, I64)

    def weights(self, contents: Array) -> Value:
        return self._argument(Weights(contents), POINTER)

    def table(self, table: Buffer | PitchedTable) -> Value:
        return self._argument(table, POINTER)

    def pointer(self, storage: Buffer) -> Value:
        """Where element 0 of a storage is. In a band, that may lie before the rows that are held."""
        if storage not in self._pointers:
            location = self.memory.location_of(storage)
            self._pointers[storage] = (
                self._argument(storage, POINTER) if location is None else self._locate(storage, location)
            )
        return self._pointers[storage]

    def move_origin(self, storage: Buffer, element: int) -> None:
        """Have a storage's pointer start at `element`, so that slices that differ only in that share code."""
        distance = self.number(element * storage.dtype.size)
        self._pointers[storage] = self.code.offset(self.pointer(storage), distance)
        self.origins[storage] = element

    def pass_factors(self, factors: Iterable[Expr]) -> None:
        """Make arguments of these 32-bit constants, so that layers that differ only in them share code."""
        for factor in factors:
            self._factors[factor] = len(self._arguments)
            self._arguments.append(np.array(factor.detail, factor.dtype.numpy).view(np.int32).item())

    def constant(self, part: Expr) -> Value:
        """The scalar value of a constant expression."""
        kind = register_type(part.dtype)
        if part in self._factors:
            return self.code.load_fixed(kind, self._table, 8 * self._factors[part])
        return literal(kind, part.detail)

    def _locate(self, storage: Buffer, location: Location) -> Value:
        code, size = self.code, storage.dtype.size
        position = self.memory.tensor_position(location)
        if position is None:
            pointer = self._argument(storage, POINTER)
        else:
            pointer = code.load(POINTER, code.offset(self._frame.load("tensors"), self.number(position), 8))
            if not same(location.offset, 0):
                pointer = code.offset(pointer, self.number(location.offset * size))
        if copy_field := location.scope.frame_field:
            pointer = code.offset(pointer, self._frame.load(copy_field))
        for coordinate, step in (("image", location.image_step), ("band", location.band_step)):
            if not same(step, 0):
                distance = code.binary("mul", self._frame.load(coordinate), self.number(step * size))
                pointer = code.offset(pointer, distance)
        return pointer

    def scratch(self, byte_count: int) -> Value:
        self.context.scratch_bytes = max(self.context.scratch_bytes, byte_count)
        return self.code.offset(self.pointer(SCRATCH), self._frame.load("thread_offset"))

    def prepare_for(self, roots: Iterable[Expr]) -> None:
        """Ask for every pointer that these flattened expressions will need."""
        for root in roots:
            for storage in buffers_read(root):
                self.pointer(storage)
            if root.uses & USES_CHECK:
                self.pointer(STATUS)

    def _argument(self, argument: Argument, kind: Type) -> Value:
        self._arguments.append(argument)
        return self.code.load_on_entry(kind, self._table, 8 * (len(self._arguments) - 1))

    def write_once(self, roots: Sequence[Expr], choices: Hashable, write: Callable[[], Task]) -> Task:
        """What `write` gives. If an earlier layer needed the same code, only the arguments are new.

        The rest of the code must follow from these flattened `roots` and the `choices`. Tests check that.
        """
        if any(
            read.args[0].has_load for read in loads(*roots)
        ):  # a table of indices may be read into the code
            return write()
        key, arguments = (self.code.body, self._outline(roots), choices), tuple(self._arguments)
        earlier = self.context.written.get(key)
        if earlier is None:
            task = write()
            if len(task.arguments) == len(arguments):
                self.context.written[key] = task
            return task
        task = replace(earlier, arguments=arguments)
        assert not pipeline.VERIFIES or write() == task, f"{task.kernel} does not serve its second layer"
        return task

    def _outline(self, roots: Sequence[Expr]) -> Hashable:
        """Equal for expressions that differ only in the values of their arguments."""
        numbers: dict[Expr, int] = {}
        outline: list[Hashable] = []
        for part in walk(*roots):
            numbers[part] = len(numbers)
            operands = tuple([numbers[arg] for arg in part.args])
            if part in self._factors:
                outline.append((part.dtype, part.bounds, self._factors[part]))
            elif part.op is Op.LOAD:
                outline.append((self._outline_of_storage(part.detail), part.bounds, operands))
            elif part.args:
                outline.append((part.op, part.dtype, part.detail, part.bounds, operands))
            else:
                outline.append(part)
        pointers = tuple(map(self._outline_of_storage, self._pointers))
        return tuple(outline), tuple(numbers[root] for root in roots), pointers

    def _outline_of_storage(self, storage: Buffer) -> Hashable:
        place = self._pointers[storage].text, self.origins.get(storage)
        if storage.is_constant:
            return place, storage.dtype, is_table(storage)
        return place, storage.dtype, storage.size, self.memory.has_slack(storage)

    def finish(self, name: str, total: int, rows_per_item: int = 1, first_row: int = 0) -> Task:
        module = self.context.module
        defined = module.define(f"{name}{len(module)}", self.code)
        return Task(defined, tuple(self._arguments), 0, total, total, rows_per_item, first_row)

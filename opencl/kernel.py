"""One kernel's source: its parameters, and how its loads and stores reach memory.

Addresses are arguments, so that equal layers share one kernel and are compiled once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import DType, Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import (
    BOOL,
    INT32,
    Expr,
    Terms,
    as_index,
    equal,
    linear_form,
    linear_sum,
)
from litekiln.kernels.ir.indexing import flatten
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.traversal import walk
from litekiln.opencl.blueprint import ALIGNMENT, Argument, Pool
from litekiln.opencl.code import Code, named
from litekiln.opencl.device import Device
from litekiln.opencl.halves import checked_for_overflow
from litekiln.opencl.memory import Memory
from litekiln.opencl.printer import stored_type
from litekiln.opencl.replay_h import ffi

VECTOR_BYTES = 16
# A device takes at least 1024 bytes of arguments. Further addresses are printed into the source.
MOST_ARGUMENTS = 100


@dataclass(frozen=True)
class _Access:
    """A load is one `lane` of the vector of `width` elements at `index`, which counts such vectors."""

    index: Expr
    width: int
    lane: int


@dataclass(frozen=True)
class _Pointer:
    name: str
    space: str
    dtype: DType  # of the elements as they are stored
    size: int
    origin: Expr  # the position of the element that it points to


class Kernel(Code):
    """The source of one launch, which stores to the buffers in `written`.

    `slabs` has the buffers that never leave the work-group, and the bytes of each that a group owns.
    """

    def __init__(
        self,
        device: Device,
        memory: Memory,
        groups: int,
        group_size: int,
        written: Container[Buffer],
        slabs: Mapping[Buffer, int],
    ) -> None:
        super().__init__(device)
        self.group_size = group_size
        self.arguments: list[Argument] = []
        self.touched: dict[Buffer, int] = {}  # the bytes of each buffer in global memory
        self._memory = memory
        self._written = written
        self._slabs = slabs
        self._parameters: list[str] = []
        self._declarations: list[str] = []
        self._bases: dict[Buffer | tuple[Pool, bool], str] = {}
        self._aliases: dict[Buffer, Buffer] = {}
        self._accesses: dict[Expr, _Access] = {}
        self._scratch = Buffer((), INT32)
        self._scratch_bytes = 0
        self.group = self._work_index("get_group_id(0)", groups)
        self.item = self._work_index("get_local_id(0)", self.group_size)

    def source(self, name: str) -> str:
        scratch = [_local_array("scratch", self._scratch_bytes)] if self._scratch_bytes else []
        head = f"kernel __attribute__((reqd_work_group_size({self.group_size}, 1, 1)))"
        body = "\n".join([*scratch, *self._declarations, *self.lines])
        return f"{head}\nvoid {name}({', '.join(self._parameters)}) {{\n{body}\n}}\n"

    def alias(self, buffer: Buffer, shape: Shape, dtype: DType) -> Buffer:
        """A buffer that shows the bytes of `buffer` under another shape and type."""
        alias = Buffer(shape, dtype)
        self._aliases[alias] = buffer
        return alias

    def scratch(self, shape: Shape, dtype: DType) -> Buffer:
        """A buffer in local memory, which holds its contents only until the next call."""
        buffer = self.alias(self._scratch, shape, dtype)
        self._scratch_bytes = max(self._scratch_bytes, buffer.byte_count)
        return buffer

    def store(self, buffer: Buffer, positions: Sequence[Expr], values: Sequence[Expr]) -> None:
        """Store values at flat positions, which must be in range. A run of neighbours is one vector."""
        pointer = self._pointer(buffer)
        if pointer.dtype is not buffer.dtype:
            values = [checked_for_overflow(value) for value in values]
        forms = [linear_form(position - pointer.origin) for position in positions]
        texts = self.texts(values)
        done = 0
        while done < len(forms):
            terms, offset = forms[done]
            offsets = {other for same, other in forms if same == terms}
            width = _vector_width(pointer.dtype, terms, offset, offsets)
            if forms[done : done + width] != [(terms, offset + lane) for lane in range(width)]:
                width = 1
            index = self.text(_in_vectors(terms, offset, width))
            self._store_vector(pointer, index, texts[done : done + width])
            done += width

    def atomic_max(self, buffer: Buffer, position: Expr, value: Expr) -> None:
        """Atomically replace an int32 by `value`, if that is greater."""
        pointer = self._pointer(buffer)
        address = f"({pointer.space} int *){pointer.name} + {self.text(position - pointer.origin)}"
        self._line(f"atomic_max({address}, {self.text(value)});")

    def count_as_finished(self) -> None:
        """Add this work-group to the report, once all of its work-items have come this far."""
        self.barrier("global")
        with self.when(equal(self.item, 0)):
            self._line(f"atomic_inc({self._report_field('finished_groups')});")

    def _store_vector(self, pointer: _Pointer, index: str, texts: Sequence[str]) -> None:
        count = str(len(texts)) if len(texts) > 1 else ""
        if pointer.dtype is DType.FLOAT16:
            value = f"(float{count})({', '.join(texts)})"
            function = _half_function("vstore", count)
            self._line(f"{function}_rte({value}, {index}, ({pointer.space} half *){pointer.name});")
            return
        element = stored_type(pointer.dtype, self.device)
        value = f"({element}{count})({', '.join(f'({element}){text}' for text in texts)})"
        self._line(f"(({pointer.space} {element}{count} *){pointer.name})[{index}] = {value};")

    # Loads

    def _plan_loads(self, roots: Sequence[Expr]) -> None:
        # Loads from one buffer whose positions differ only by a constant may share a vector.
        offsets: defaultdict[object, set[int]] = defaultdict(set)
        found = []
        for part in walk(*roots, known=self._known):
            if part.op is Op.LOAD:
                pointer = self._pointer(part.detail)
                terms, offset = linear_form(flatten(part.args, part.detail.shape) - pointer.origin)
                neighbours = offsets[part.detail, frozenset(terms.items())]
                neighbours.add(offset)
                found.append((part, pointer, terms, offset, neighbours))
        for part, pointer, terms, offset, neighbours in found:
            self._accesses[part] = _access(pointer, terms, offset, neighbours)

    def _load_index(self, part: Expr) -> Expr:
        return self._accesses[part].index

    def _load(self, part: Expr, index: str) -> str:
        pointer = self._pointer(part.detail)
        access = self._accesses[part]
        width = access.width
        if not _is_in_range(pointer, access.index, width):
            index = self._shared("uint", f"min((uint){index}, {pointer.size // width - 1}u)")
        count = str(width) if width > 1 else ""
        if pointer.dtype is DType.FLOAT16:
            vector = f"float{count}"
            text = f"{_half_function('vload', count)}({index}, ({pointer.space} const half *){pointer.name})"
        else:
            vector = stored_type(pointer.dtype, self.device) + count
            text = f"(({pointer.space} const {vector} *){pointer.name})[{index}]"
        element = f"{self._shared(vector, text)}.s{access.lane:x}" if count else text
        return f"{element} != 0" if part.dtype is BOOL else element

    def _failure(self, message: str) -> str:
        status = self._memory.statuses.status_of(message)
        return f"atomic_cmpxchg({self._report_field('status')}, 0, {status});"

    def _report_field(self, name: str) -> str:
        """The address of a field of the `Report` that the host reads."""
        report = self._base(self._memory.report, is_written=True)
        return f"(global int *)({report} + {ffi.offsetof('Report', name)})"

    # Addresses

    def _pointer(self, buffer: Buffer) -> _Pointer:
        home = self._memory.plan.home(self._aliases.get(buffer, buffer))
        if home is self._scratch:
            return _Pointer("scratch", "local", buffer.dtype, buffer.size, as_index(0))
        dtype = DType.FLOAT16 if home in self._memory.halved else buffer.dtype
        if home not in self._slabs:
            base = self._base(home, is_written=home in self._written)
            return _Pointer(base, "global", dtype, buffer.size, as_index(0))
        if home not in self._bases:
            self._bases[home] = self._name("slab")
            self._declarations.append(_local_array(self._bases[home], self._slabs[home]))
        origin = self.group * (self._slabs[home] // dtype.size)
        return _Pointer(self._bases[home], "local", dtype, buffer.size, origin)

    def _base(self, home: Buffer, *, is_written: bool) -> str:
        """The name of a pointer to the first byte of `home`, which is declared on first use."""
        if home not in self._bases:
            pool, offset = self._memory.locate(home)
            # What is written gets no `restrict`, which would let loads and stores move past a barrier.
            kind = "global uchar *" if is_written else "global const uchar *restrict "
            if (pool, is_written) not in self._bases:
                self._bases[pool, is_written] = self._parameter(kind, pool)
            blocks = offset // ALIGNMENT
            has_room = len(self.arguments) < MOST_ARGUMENTS
            distance = self._parameter("uint ", blocks) if has_room else f"{blocks}u"
            self._bases[home] = name = self._name("m")
            address = f"{self._bases[pool, is_written]} + (size_t){distance} * {ALIGNMENT}"
            self._declarations.append(f"  {kind.removesuffix('restrict ')}{name} = {address};")
            if home is not self._memory.report:
                self.touched[home] = self._memory.byte_count(home)
        return self._bases[home]

    def _parameter(self, kind: str, argument: Argument) -> str:
        name = f"p{len(self.arguments)}"
        self._parameters.append(kind + name)
        self.arguments.append(argument)
        return name

    def _work_index(self, call: str, extent: int) -> Expr:
        return named(self._constant("int", call), INT32, (0, extent - 1)) if extent > 1 else as_index(0)


def _local_array(name: str, byte_count: int) -> str:
    return f"  local uint4 {name}[{ceil_divide(byte_count, VECTOR_BYTES)}];"


def _half_function(action: str, count: str) -> str:
    return f"{action}a_half{count}" if count else f"{action}_half"


def _vector_width(dtype: DType, terms: Terms, offset: int, offsets: set[int]) -> int:
    """The width of the widest aligned vector around an element whose other lanes are in `offsets` too."""
    width = VECTOR_BYTES // dtype.size
    while width > 1:
        first = offset - offset % width
        is_aligned = all(factor % width == 0 for factor in terms.values())
        if is_aligned and offsets.issuperset(range(first, first + width)):
            break
        width //= 2
    return width


def _in_vectors(terms: Terms, offset: int, width: int) -> Expr:
    return linear_sum({term: factor // width for term, factor in terms.items()}, offset // width)


def _is_in_range(pointer: _Pointer, index: Expr, width: int) -> bool:
    """Whether a load of vector `index` needs no clamp."""
    is_slab = not pointer.origin.is_constant  # steps share one only where each is proved to stay within it
    return is_slab or (index.bounds[0] >= 0 and index.bounds[1] < pointer.size // width)


def _access(pointer: _Pointer, terms: Terms, offset: int, offsets: set[int]) -> _Access:
    width = _vector_width(pointer.dtype, terms, offset, offsets)
    if pointer.size % width and not _is_in_range(pointer, _in_vectors(terms, offset, width), width):
        width = 1  # clamped as a vector, it could not reach the last elements
    return _Access(_in_vectors(terms, offset, width), width, offset % width)

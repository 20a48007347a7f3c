"""A small typed builder of LLVM IR.

It writes text, which is twenty times as fast as `llvmlite.ir`. No optimiser runs before code
generation, so the builder itself reuses an equal instruction wherever that one dominates.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache

from litekiln.graph.extents import Extent, same, split_constant
from litekiln.kernels.llvm.values import (
    I1,
    I32,
    I64,
    POINTER,
    VOID,
    Type,
    Value,
    literal,
    literal_vector,
    poison,
)

Index = Value | int  # an i64, a number known while compiling, or an Extent


@dataclass
class Loop:
    index: Index
    carried: list[Value]  # set it to the next round's values; after the loop, it holds the last ones


@dataclass
class Function:
    """The body of one function. `Module.define` gives it a name."""

    result: Type
    parameter_types: Sequence[Type]
    declarations: set[str] = field(default_factory=set)
    load_size: Callable[[int], Value] | None = None  # gives an Extent's value, anywhere in the function

    def __post_init__(self) -> None:
        self.parameters = [Value(kind, f"%p{number}") for number, kind in enumerate(self.parameter_types)]
        self._lines: list[str] = []
        self._variables: list[str] = []
        self._known: dict[str, Value] = {}
        self._count = 0
        self._is_rereading = False
        self._block = "entry"

    @property
    def body(self) -> str:
        ending = "ret void" if self.result is VOID else "unreachable"
        return "\n".join(["entry:", *self._variables, *self._lines, ending])

    def _name(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def _effect(self, kind: Type, instruction: str) -> Value:
        self._count += 1
        name = f"%v{self._count}"
        self._lines.append(instruction if kind is VOID else f"{name} = {instruction}")
        return Value(kind, name)

    def _pure(self, kind: Type, instruction: str) -> Value:
        value = self._known.get(instruction)
        if value is None:
            value = self._known[instruction] = self._effect(kind, instruction)
        return value

    def value(self, index: Index) -> Value:
        """An index as an i64."""
        if not isinstance(index, Extent):
            return as_value(index)
        assert self.load_size is not None
        varying, number = split_constant(index)
        size = self.load_size(varying)
        return self.binary("add", size, number) if number else size

    def _operand(self, number: Value | float, kind: Type) -> Value:
        if isinstance(number, Extent):
            return self.splat(self.resize(self.value(number), kind.scalar), kind.lanes)
        return number if isinstance(number, Value) else literal(kind, number)

    # Arithmetic

    def binary(self, opcode: str, left: Value, right: Value | float) -> Value:
        right = self._operand(right, left.type)
        assert left.type is right.type, f"{opcode} mixes {left.type.text} and {right.type.text}"
        return self._pure(left.type, f"{opcode} {left.type.text} {left.text}, {right.text}")

    def negate(self, value: Value) -> Value:
        return self._pure(value.type, f"fneg {value}")

    def compare(self, predicate: str, left: Value, right: Value | float) -> Value:
        right = self._operand(right, left.type)
        opcode = "fcmp" if left.type.is_float else "icmp"
        return self._pure(I1.vector(left.type.lanes), f"{opcode} {predicate} {left}, {right.text}")

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return self._pure(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def convert(self, opcode: str, value: Value, scalar: Type) -> Value:
        """Change the type of each lane."""
        kind = scalar.vector(value.type.lanes)
        return value if kind is value.type else self._pure(kind, f"{opcode} {value} to {kind.text}")

    def resize(self, value: Value, scalar: Type, is_signed: bool = True) -> Value:
        """Truncate or extend integers."""
        opcode = "trunc" if scalar.bits < value.type.bits else "sext" if is_signed else "zext"
        return self.convert(opcode, value, scalar)

    def reinterpret(self, value: Value, scalar: Type) -> Value:
        """The same bits, as however many `scalar` they make."""
        kind = _reinterpreted(value.type, scalar)
        return value if kind is value.type else self._pure(kind, f"bitcast {value} to {kind.text}")

    def freeze(self, value: Value) -> Value:
        return self._pure(value.type, f"freeze {value}")

    def opaque(self, value: Value, register_class: str) -> Value:
        """The same value, which LLVM cannot combine with what gave it."""
        return self._pure(
            value.type, f'call {value.type.text} asm "", "={register_class},0"({value}) memory(none)'
        )

    def pinned(self, value: Value, register_class: str) -> Value:
        """Like `opaque`. What gives it runs before the next such value's readers, which fixes a schedule."""
        return self._effect(
            value.type, f'call {value.type.text} asm sideeffect "", "={register_class},0"({value})'
        )

    def linear(self, offset: Index, *terms: tuple[Index, int]) -> Index:
        """offset + the sum of index * factor"""
        known, total = 0, None
        for index, factor in (*terms, (offset, 1)):
            if not isinstance(index, Value):
                known += index * factor
            elif isinstance(factor, Extent) or factor:
                is_one = not isinstance(factor, Extent) and factor == 1
                scaled = index if is_one else self.binary("mul", index, factor)
                total = scaled if total is None else self.binary("add", total, scaled)
        if total is None:
            return known
        return self.binary("add", total, known) if isinstance(known, Extent) or known else total

    def minimum(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return min(left, right)
        return self.generic("smin", self.value(left), self.value(right))

    def maximum(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return max(left, right)
        return self.generic("smax", self.value(left), self.value(right))

    def ceil_divide(self, dividend: Index, divisor: int) -> Index:
        """For a dividend that is not negative."""
        raised = self.linear(divisor - 1, (dividend, 1))
        return self.binary("udiv", raised, divisor) if isinstance(raised, Value) else raised // divisor

    def split(self, index: Index, size: int, count: int) -> tuple[Index, Index]:
        """divmod(index, size), for an index below size * count."""
        if not isinstance(index, Value):
            return divmod(index, size)
        if same(size, 1) or same(count, 1):
            return (index, 0) if same(size, 1) else (0, index)
        if isinstance(size, Extent):  # some processors divide 32 bits three times as fast as 64
            quotient = self.resize(self.binary("udiv", self.resize(index, I32), size), I64, is_signed=False)
            return quotient, self.binary("sub", index, self.binary("mul", quotient, size))
        return self.binary("udiv", index, size), self.binary("urem", index, size)

    # Vectors

    def shuffle(self, first: Value, order: Sequence[int], second: Value | None = None) -> Value:
        """Lanes by number; those of `second` follow those of `first`."""
        order = tuple(order)
        if len(order) == first.type.lanes and order == tuple(range(len(order))):
            return first
        operands = f"{first}, {second or poison(first.type)}, {_mask(order)}"
        return self._pure(first.type.vector(len(order)), f"shufflevector {operands}")

    def unzip(self, first: Value, second: Value) -> list[Value]:
        """The even lanes of the two, and then the odd ones."""
        return [self.shuffle(first, range(start, 2 * first.type.lanes, 2), second) for start in (0, 1)]

    def concatenate(self, parts: Sequence[Value]) -> Value:
        """Join a power of two of equal vectors."""
        while len(parts) > 1:
            order = range(2 * parts[0].type.lanes)
            parts = [
                self.shuffle(low, order, high) for low, high in zip(parts[::2], parts[1::2], strict=True)
            ]
        return parts[0]

    def splat(self, value: Value, lanes: int) -> Value:
        """A scalar in every lane. A vector stays as it is."""
        if value.type.lanes or not lanes:
            return value
        if not value.text.startswith("%"):
            return Value(value.type.vector(lanes), f"splat ({value})")
        return self.shuffle(self.insert(poison(value.type.vector(lanes)), value, 0), [0] * lanes)

    def any(self, condition: Value) -> Value:
        if not condition.type.lanes:
            return condition
        return self.intrinsic(f"vector.reduce.or.{condition.type.suffix}", I1, condition)

    def insert(self, vector: Value, value: Value, lane: int) -> Value:
        return self._pure(vector.type, f"insertelement {vector}, {value}, i32 {lane}")

    def extract(self, vector: Value, lane: int) -> Value:
        return self._pure(vector.type.scalar, f"extractelement {vector}, i32 {lane}")

    # Memory

    def offset(self, pointer: Value, byte_count: Index, scale: int = 1) -> Value:
        """pointer + byte_count * scale; a vector of counts gives a vector of pointers."""
        if isinstance(scale, Extent):
            return self.offset(pointer, self.linear(0, (byte_count, scale)))
        if isinstance(byte_count, Extent):  # neighbours then share a pointer, and differ by a displacement
            varying, number = split_constant(byte_count * scale)
            return self.offset(self.offset(pointer, self.value(varying)), number)
        if isinstance(byte_count, int):
            if not byte_count:
                return pointer
            return self._pure(POINTER, f"getelementptr i8, ptr {pointer.text}, i64 {byte_count * scale}")
        instruction = f"getelementptr [{scale} x i8], {pointer}, {byte_count}"
        return self._pure(POINTER.vector(byte_count.type.lanes), instruction)

    def load(self, kind: Type, pointer: Value, offset: Index = 0) -> Value:
        return self._effect(kind, f"load {kind.text}, {self.offset(pointer, offset)}, align 1")

    def load_fixed(self, kind: Type, pointer: Value, offset: Index = 0) -> Value:
        """Load from memory that does not change while the function runs."""
        if self._is_rereading:
            return self.load(kind, pointer, offset)
        return self._pure(
            kind, f"load {kind.text}, {self.offset(pointer, offset)}, align 1, !invariant.load !{{}}"
        )

    def load_on_entry(self, kind: Type, parameter: Value, offset: int) -> Value:
        """Like `load_fixed`, but at the start of the function, so that the result serves anywhere."""
        address, value = Value(POINTER, self._name("%a")), Value(kind, self._name("%v"))
        self._variables.append(f"{address.text} = getelementptr i8, {parameter}, i64 {offset}")
        self._variables.append(f"{value.text} = load {kind.text}, {address}, align 1, !invariant.load !{{}}")
        return value

    @contextmanager
    def rereading(self) -> Iterator[None]:
        """Inside, `load_fixed` is an ordinary load, for code that reads what the function has stored."""
        self._is_rereading = True
        yield
        self._is_rereading = False

    def store(self, value: Value, pointer: Value, offset: Index = 0) -> None:
        self._effect(VOID, f"store {value}, {self.offset(pointer, offset)}, align 1")

    def atomic_load(self, kind: Type, pointer: Value, ordering: str = "acquire") -> Value:
        return self._effect(kind, f"load atomic {kind.text}, {pointer} {ordering}, align {kind.bits // 8}")

    def atomic_store(self, value: Value, pointer: Value, ordering: str = "release") -> None:
        self._effect(VOID, f"store atomic {value}, {pointer} {ordering}, align {value.type.bits // 8}")

    def atomic_update(self, opcode: str, pointer: Value, value: Value) -> Value:
        """Returns the old value."""
        return self._effect(value.type, f"atomicrmw {opcode} {pointer}, {value} seq_cst")

    def stack(self, byte_count: int) -> Value:
        """The address of scratch memory that lasts for this call."""
        pointer = Value(POINTER, self._name("%s"))
        self._variables.append(f"{pointer.text} = alloca [{byte_count} x i8], align 64")
        return pointer

    # Calls

    def call(self, callee: str | Value, result: Type, *args: Value) -> Value:
        """Call a pointer, a function of this module or of the process, or an intrinsic with effects."""
        return self._effect(result, self._call(callee, result, args))

    def intrinsic(self, name: str, result: Type, *args: Value) -> Value:
        """Call an intrinsic that has no effects."""
        return self._pure(result, self._call(f"llvm.{name}", result, args))

    def generic(self, name: str, *args: Value) -> Value:
        """Call an intrinsic that is overloaded on its first operand's type, and returns that type."""
        return self.intrinsic(f"{name}.{args[0].type.suffix}", args[0].type, *args)

    def _call(self, callee: str | Value, result: Type, args: Sequence[Value]) -> str:
        if isinstance(callee, str):
            self.declarations.add(_declaration(callee, result, tuple([arg.type for arg in args])))
        target = f"@{callee}" if isinstance(callee, str) else callee.text
        operands = ", ".join([f"{arg.type.text} {arg.text}" for arg in args])
        return f"call {result.text} {target}({operands})"

    # Control flow

    def _begin(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block

    def _branch(self, condition: Value, if_true: str, if_false: str) -> None:
        self._lines.append(f"br {condition}, label %{if_true}, label %{if_false}")

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outer = self._known
        self._known = dict(outer)
        yield
        self._known = outer

    def ret(self, value: Value | None = None) -> None:
        """Return from the function."""
        self._lines.append(f"ret {value or 'void'}")
        self._begin(self._name("unreached"))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        inside, after = self._name("then"), self._name("after")
        self._branch(condition, inside, after)
        self._begin(inside)
        with self._scope():
            yield
        self._lines.append(f"br label %{after}")
        self._begin(after)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """An endless loop. It yields the label to pass to `leave_if`."""
        head, after = self._name("again"), self._name("after")
        self._lines.append(f"br label %{head}")
        self._begin(head)
        with self._scope():
            yield after
        self._lines.append(f"br label %{head}")
        self._begin(after)

    def leave_if(self, condition: Value, label: str) -> None:
        rest = self._name("stay")
        self._branch(condition, label, rest)
        self._begin(rest)

    @contextmanager
    def loop(self, start: Index, stop: Index, carried: Sequence[Value] = ()) -> Iterator[Loop]:
        """Run the body for each index from `start` up to `stop`, and at least once."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start == 1:
            yield Loop(start, list(carried))
            return
        start, stop = self.value(start), self.value(stop)
        head, before, after = self._name("loop"), self._block, self._name("after")
        self._lines.append(f"br label %{head}")
        self._begin(head)
        first = [start, *carried]
        merged = [Value(value.type, self._name("%m")) for value in first]
        slot, state = len(self._lines), Loop(merged[0], merged[1:])
        self._lines.append("")
        with self._scope():
            yield state
        following = self._effect(I64, f"add nuw nsw {merged[0]}, 1")
        self._lines[slot] = "\n".join(
            f"{name.text} = phi {name.type.text} [{old.text}, %{before}], [{new.text}, %{self._block}]"
            for name, old, new in zip(merged, first, [following, *state.carried], strict=True)
        )
        self._branch(self.compare("ne", following, stop), head, after)
        self._begin(after)

    @contextmanager
    def each(self, start: Index, stop: Index) -> Iterator[Index]:
        """Like `loop`, for a range that may be empty."""
        with ExitStack() as stack:
            if not (isinstance(start, int) and isinstance(stop, int) and start < stop):
                stack.enter_context(self.when(self.compare("slt", self.value(start), self.value(stop))))
            yield stack.enter_context(self.loop(start, stop)).index

    @contextmanager
    def chunks(self, start: Index, stop: Index, length: Index) -> Iterator[tuple[Index, Index]]:
        """Run the body for each (start, stop) of at most `length` that covers a range, which is not empty."""
        if isinstance(length, int):
            count = self.ceil_divide(self.linear(stop, (start, -1)), length)
        else:
            count = self.binary(
                "udiv", self.value(self.linear(-1, (stop, 1), (start, -1), (length, 1))), length
            )
        with self.loop(0, count) as loop:
            first = self.linear(start, (self.binary("mul", as_value(loop.index), self.value(length)), 1))
            yield first, self.minimum(self.linear(first, (length, 1)), stop)

    def choose(
        self, condition: Value, if_true: Callable[[], list[Value]], if_false: Callable[[], list[Value]]
    ) -> list[Value]:
        """The values of whichever branch runs. Each function emits its branch."""
        labels, after = (self._name("then"), self._name("else")), self._name("after")
        self._branch(condition, *labels)
        arrivals = []
        for label, emit in zip(labels, (if_true, if_false), strict=True):
            self._begin(label)
            with self._scope():
                arrivals.append([(value, self._block) for value in emit()])
            self._lines.append(f"br label %{after}")
        self._begin(after)
        return [self._merge(*pair) for pair in zip(*arrivals, strict=True)]

    def _merge(self, *arrivals: tuple[Value, str]) -> Value:
        kind, sources = (
            arrivals[0][0].type,
            ", ".join(f"[{value.text}, %{block}]" for value, block in arrivals),
        )
        return self._effect(kind, f"phi {kind.text} {sources}")


def as_value(index: Index) -> Value:
    return literal(I64, index) if isinstance(index, int) else index


@cache
def _reinterpreted(kind: Type, scalar: Type) -> Type:
    lanes = max(kind.lanes, 1) * kind.bits // scalar.bits
    return scalar.vector(lanes if kind.lanes or lanes > 1 else 0)


@cache
def _declaration(callee: str, result: Type, parameters: tuple[Type, ...]) -> str:
    return f"declare {result.text} @{callee}({', '.join(kind.text for kind in parameters)})"


@cache
def _mask(order: tuple[int, ...]) -> str:
    return str(literal_vector(I32, order)) if any(order) else f"<{len(order)} x i32> zeroinitializer"


class Module:
    """Named functions. Equal bodies are kept once."""

    # Without the width, LLVM splits 512-bit vectors in two on Intel processors.
    _ATTRIBUTES = 'nounwind "min-legal-vector-width"="512"'
    # A call into the process needs a writable table. The loader aborts unless the object has asked for room.
    _WRITABLE = "@room_for_calls = internal global [128 x i64] zeroinitializer"

    def __init__(self) -> None:
        self._names: dict[tuple[str, str, str], str] = {}
        self._declarations: set[str] = set()

    def define(self, name: str, function: Function) -> str:
        """Returns `name`, or that of an equal function defined before."""
        assert name.isidentifier()
        self._declarations |= function.declarations
        parameters = ", ".join(map(str, function.parameters))
        return self._names.setdefault((function.result.text, parameters, function.body), name)

    def size_from(self, first: int) -> int:
        """The length of the text of the functions from this one on."""
        return sum(len(body) for _, _, body in itertools.islice(self._names, first, None))

    def tail(self, first: int) -> Module:
        """The functions from this one on, which must call none before it."""
        module = Module()
        module._names = dict(itertools.islice(self._names.items(), first, None))
        module._declarations = set(self._declarations)
        return module

    def __len__(self) -> int:
        return len(self._names)

    def __str__(self) -> str:
        defined = set(self._names.values())
        parts = [
            line for line in sorted(self._declarations) if line.split("@")[1].split("(")[0] not in defined
        ]
        parts.append(self._WRITABLE)
        for (result, parameters, body), name in self._names.items():
            parts.append(f"define {result} @{name}({parameters}) {self._ATTRIBUTES} {{\n{body}\n}}")
        return "\n".join(parts)

"""Extents as a list of instructions, which native code runs at each resize. It takes no compiling.

The registers are int64: first the free sizes, and then the result of each instruction in turn.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from litekiln.graph.extents import LARGEST_FREE_SIZE, Extent, FreeSizes, Guard, Kind, Monomial
from litekiln.graph.tensor import Array
from litekiln.kernels.llvm.function import Function, as_value
from litekiln.kernels.llvm.values import I32, I64, POINTER, Value, literal

INSTRUCTION_FIELDS = 3  # the opcode and two operands


class Opcode(IntEnum):
    """Operands are registers. Sums and products saturate, so a guard on a size that is too large fails."""

    NUMBER = 0  # but this one's first operand is its value
    ADD = 1
    MULTIPLY = 2
    FLOOR_DIVIDE = 3
    MINIMUM = 4
    MAXIMUM = 5
    NOT_NEGATIVE = 6  # these three are guards
    ZERO = 7
    NOT_ZERO = 8


class Register(NamedTuple):
    """A value that only the code knows. It is never simplified as Extents are, so chains stay cheap."""

    number: int


Size = int | Register  # the int may be an Extent


class SizeCode:
    def __init__(self, sizes: FreeSizes) -> None:
        self._sizes = sizes
        self._registers: dict[tuple[Opcode, int, int], int] = {}  # by instruction, in order
        self._known: dict[Extent, int] = {free: number for number, free in enumerate(sizes.free)}
        for free in sizes.free:
            self._emit(Opcode.NOT_NEGATIVE, self.register(free - 1))
            self._emit(Opcode.NOT_NEGATIVE, self.register(LARGEST_FREE_SIZE - free))

    @property
    def instructions(self) -> Array:
        return np.array(list(self._registers), np.int64).reshape(-1, INSTRUCTION_FIELDS)

    @property
    def register_count(self) -> int:
        return len(self._sizes.free) + len(self._registers)

    def require(self, guards: Iterable[Guard]) -> None:
        for guard in guards:
            self._emit(Opcode[guard.relation.name], self.register(guard.extent))

    def add(self, left: Size, right: Size) -> Size:
        return self._combined(Opcode.ADD, operator.add, left, right)

    def subtract(self, left: Size, right: Size) -> Size:
        return self.add(left, self._combined(Opcode.MULTIPLY, operator.mul, right, -1))

    def minimum(self, left: Size, right: Size) -> Size:
        return self._combined(Opcode.MINIMUM, min, left, right)

    def maximum(self, left: Size, right: Size) -> Size:
        return self._combined(Opcode.MAXIMUM, max, left, right)

    def _combined(
        self, opcode: Opcode, on_numbers: Callable[[int, int], int], left: Size, right: Size
    ) -> Size:
        if isinstance(left, Extent | Register) or isinstance(right, Extent | Register):
            return Register(self._emit(opcode, self.register(left), self.register(right)))
        return on_numbers(left, right)

    def register(self, value: Size) -> int:
        """The register that will hold this value."""
        if isinstance(value, Register):
            return value.number
        if not isinstance(value, Extent):
            return self._emit(Opcode.NUMBER, value)
        if value not in self._known:
            total, *rest = (self._term(*term) for term in value.terms.items())
            for term in rest:
                total = self._emit(Opcode.ADD, total, term)
            self._known[value] = total
        return self._known[value]

    def _term(self, monomial: Monomial, factor: int) -> int:
        factors = [self._atom(number) for number in monomial]
        product, *rest = factors if factor == 1 and factors else [*factors, self.register(factor)]
        for other in rest:
            product = self._emit(Opcode.MULTIPLY, product, other)
        return product

    def _atom(self, number: int) -> int:
        atom = self._sizes.atoms[number]
        if atom.kind is Kind.FREE:
            return number
        return self._emit(Opcode[atom.kind.name], *map(self.register, atom.operands))

    def _emit(self, opcode: Opcode, left: int, right: int = 0) -> int:
        return self._registers.setdefault((opcode, left, right), self.register_count)


def write_size_interpreter() -> Function:
    """(instructions, their count, registers, the count of free sizes) -> 0, or 1 if a guard fails"""
    code = Function(I32, [POINTER, I64, POINTER, I64])
    instructions, count, registers, free_count = code.parameters
    with code.each(0, count) as number:
        instruction = code.offset(instructions, number, 8 * INSTRUCTION_FIELDS)
        opcode, first, second = (
            code.load(I64, instruction, 8 * field) for field in range(INSTRUCTION_FIELDS)
        )
        result = code.offset(registers, code.linear(free_count, (number, 1)), 8)
        code.store(first, result)
        with code.when(code.compare("ne", opcode, Opcode.NUMBER)):
            left, right = (
                code.load(I64, code.offset(registers, register, 8)) for register in (first, second)
            )
            _run_instruction(code, opcode, left, right, result)
    code.ret(literal(I32, 0))
    return code


def _run_instruction(code: Function, opcode: Value, left: Value, right: Value, result: Value) -> None:
    operations: dict[Opcode, Callable[[], Value]] = {
        Opcode.ADD: lambda: code.generic("sadd.sat", left, right),
        Opcode.MULTIPLY: lambda: code.generic("smul.fix.sat", left, right, literal(I32, 0)),
        Opcode.FLOOR_DIVIDE: lambda: _floor_divide(code, left, as_value(code.maximum(right, 1))),
        Opcode.MINIMUM: lambda: code.generic("smin", left, right),
        Opcode.MAXIMUM: lambda: code.generic("smax", left, right),
    }
    for own, emit in operations.items():
        with code.when(code.compare("eq", opcode, own)):
            code.store(emit(), result)
    for own, failure in ((Opcode.NOT_NEGATIVE, "slt"), (Opcode.ZERO, "ne"), (Opcode.NOT_ZERO, "eq")):
        with code.when(code.binary("and", code.compare("eq", opcode, own), code.compare(failure, left, 0))):
            code.ret(literal(I32, 1))


def _floor_divide(code: Function, dividend: Value, divisor: Value) -> Value:
    """For a positive divisor. Flipping every bit of a negative number mirrors it about -1/2."""
    sign = code.binary("ashr", dividend, 63)
    return code.binary("xor", code.binary("udiv", code.binary("xor", dividend, sign), divisor), sign)

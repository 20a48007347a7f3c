"""LLVM's types and constants."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache


class Type:
    """There is one object for each type, so `is` compares them."""

    def __init__(self, element: str, bits: int, lanes: int) -> None:
        self.element = element
        self.bits = bits  # of one element
        self.lanes = lanes  # 0 for a scalar
        self.text = f"<{lanes} x {element}>" if lanes else element
        self.is_float = element in ("half", "float", "double")
        short = "p0" if element == "ptr" else f"{'f' if self.is_float else 'i'}{bits}"
        self.suffix = f"v{lanes}{short}" if lanes else short  # as in the name of an overloaded intrinsic

    @property
    def scalar(self) -> Type:
        return self.vector(0)

    def vector(self, lanes: int) -> Type:
        """`lanes` of this type's element; 0 gives the scalar."""
        return _type(self.element, self.bits, lanes)


@cache
def _type(element: str, bits: int, lanes: int) -> Type:
    return Type(element, bits, lanes)


def integer(bits: int) -> Type:
    return _type(f"i{bits}", bits, 0)


I1, I8, I16, I32, I64 = map(integer, (1, 8, 16, 32, 64))
F16, F32, F64 = _type("half", 16, 0), _type("float", 32, 0), _type("double", 64, 0)
POINTER, VOID = _type("ptr", 64, 0), _type("void", 0, 0)


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen class is slow to make
class Value:
    type: Type
    text: str

    def __str__(self) -> str:
        return f"{self.type.text} {self.text}"


def _literal(scalar: Type, number: float) -> str:
    if scalar.is_float:  # LLVM spells every float as the bits of the equal double
        return "0x" + struct.pack(">d", number).hex()
    half = 1 << (scalar.bits - 1)
    return str(int(number) if scalar.bits == 1 else (int(number) + half) % (2 * half) - half)


def literal(kind: Type, number: float) -> Value:
    """A constant, the same in every lane. An integer wraps around."""
    text = _literal(kind, number)
    return Value(kind, f"splat ({kind.element} {text})" if kind.lanes else text)


def literal_vector(scalar: Type, numbers: Sequence[float]) -> Value:
    lanes = ", ".join(f"{scalar.element} {_literal(scalar, number)}" for number in numbers)
    return Value(scalar.vector(len(numbers)), f"<{lanes}>")


def zero(kind: Type) -> Value:
    return Value(kind, "zeroinitializer")


def poison(kind: Type) -> Value:
    return Value(kind, "poison")

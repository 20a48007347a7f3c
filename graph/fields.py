"""The kinds of option field, and how each is stored in TfLite's C structs and in a .tflite file."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from litekiln.graph.errors import InvalidArgumentError, UnsupportedError
from litekiln.graph.tensor import DType

# An element type has one number in C (TfLiteType) and another in the file (TensorType).
_TYPE_NUMBERS = {
    DType.FLOAT32: (1, 0),
    DType.INT32: (2, 2),
    DType.UINT8: (3, 3),
    DType.INT64: (4, 4),
    DType.STRING: (5, 5),
    DType.BOOL: (6, 6),
    DType.INT16: (7, 7),
    DType.INT8: (9, 9),
    DType.FLOAT16: (10, 1),
    DType.FLOAT64: (11, 10),
    DType.RESOURCE: (14, 13),
    DType.UINT32: (16, 15),
    DType.UINT16: (17, 16),
    DType.INT4: (18, 17),
}
C_TYPES = {in_c: dtype for dtype, (in_c, _) in _TYPE_NUMBERS.items()}
FILE_TYPES = {in_file: dtype for dtype, (_, in_file) in _TYPE_NUMBERS.items()}

# The types that DType calls OTHER, by their numbers in C.
_OTHER_TYPES = {
    8: "complex64",
    12: "complex128",
    13: "uint64",
    15: "variant",
    19: "bfloat16",
    20: "int2",
    21: "uint4",
    22: "float8_e4m3fn",
    23: "float8_e5m2",
}


def c_type_name(number: int) -> str:
    """The name of any TfLiteType, for a message."""
    return str(C_TYPES.get(number) or _OTHER_TYPES.get(number) or f"number {number}")


def file_type_number(dtype: DType) -> int:
    if dtype not in _TYPE_NUMBERS:
        raise UnsupportedError(f"elements of type {dtype} cannot be written")
    return _TYPE_NUMBERS[dtype][1]


class Field:
    """An int32 option, and the base of the other kinds.

    `since` is the operator version that brought the field, where old runtimes lack it.
    """

    c_format = "i"  # in the notation of `struct`

    def __init__(self, name: str, default: Any = 0, since: int = 1) -> None:
        self.name = name
        self.default = default
        self.since = since

    def checked(self, value: Any) -> Any:
        """A caller's value in the form that `Operator.options` holds."""
        return int(value)

    def from_c(self, stored: Any) -> Any:
        return self.from_file(stored)

    def to_c(self, value: Any) -> Any:
        return self.to_file(value)

    def from_file(self, stored: Any) -> Any:
        """The option's value; `stored` is None where the file has none, which TfLite takes as zero."""
        return self.checked(stored or 0)

    def to_file(self, value: Any) -> Any:
        return value


class Flag(Field):
    c_format = "B"

    def __init__(self, name: str, default: bool = False, since: int = 1) -> None:
        super().__init__(name, default, since)

    def checked(self, value: Any) -> bool:
        return bool(value)


class Real(Field):
    c_format = "f"

    def checked(self, value: Any) -> float:
        return float(struct.unpack("f", struct.pack("f", float(value)))[0])


class Choice(Field):
    """An enum. The file numbers `names` from 0, and C from `c_first`."""

    def __init__(self, name: str, names: Sequence[str], c_first: int = 0, since: int = 1) -> None:
        super().__init__(name, names[0], since)
        self.names = names
        self.c_first = c_first

    def checked(self, value: Any) -> str:
        if value not in self.names:
            raise InvalidArgumentError(f"{self.name} is {value!r}; it must be one of {', '.join(self.names)}")
        return str(value)

    def from_c(self, stored: int) -> str:
        return self.from_file(stored - self.c_first)

    def to_c(self, value: str) -> int:
        return self.to_file(value) + self.c_first

    def from_file(self, stored: int | None) -> str:
        if not 0 <= (stored or 0) < len(self.names):
            raise UnsupportedError(f"option {self.name} is none of {', '.join(self.names)}")
        return self.names[stored or 0]

    def to_file(self, value: str) -> int:
        return self.names.index(value)


class ElementType(Field):
    def checked(self, value: Any) -> DType:
        return DType(value)

    def from_c(self, stored: int) -> DType:
        return self._look_up(C_TYPES, stored or None)

    def from_file(self, stored: int | None) -> DType:
        return self._look_up(FILE_TYPES, stored)

    def to_file(self, value: DType) -> int:
        return file_type_number(value)

    def _look_up(self, types: Mapping[int, DType], stored: int | None) -> DType:
        return DType(self.default) if stored is None else types.get(stored, DType.OTHER)


class Integers(Field):
    """A vector of int32. C holds eight slots and then a count."""

    c_format = "36s"

    def __init__(self, name: str) -> None:
        super().__init__(name, ())

    def checked(self, value: Any) -> tuple[int, ...]:
        return tuple(int(item) for item in value)

    def from_c(self, stored: bytes) -> tuple[int, ...]:
        *slots, count = struct.unpack("9i", stored)
        if not 0 <= count <= len(slots):
            raise UnsupportedError(f"option {self.name} has {count} entries")
        return tuple(slots[:count])

    def from_file(self, stored: Any) -> tuple[int, ...]:
        return () if stored is None else self.checked(stored)

    def to_file(self, value: tuple[int, ...]) -> list[int]:
        return list(value)


class Text(Field):
    """A string. C holds a pointer, which is not followed, so only files are read for it."""

    c_format = "P"

    def from_c(self, stored: int) -> str:
        return str(self.default)

    def checked(self, value: Any) -> str:
        return str(value)

    def from_file(self, stored: bytes | None) -> str:
        return (stored or b"").decode(errors="replace")

"""Lets generated code use the structs that a header declares, by the names of their fields.

The build makes the cffi module `NAME_h.py` of each `NAME.h`. Python fills a struct through its `ffi`, which
also gives `ffi.sizeof("Step")` and `ffi.offsetof("Step", "tasks")`. Generated code uses a `Record`.
"""

from __future__ import annotations

from dataclasses import dataclass

from _cffi_backend import CType, sizeof

from litekiln.kernels.llvm.function import Function, Index
from litekiln.kernels.llvm.values import F32, F64, POINTER, Type, Value, integer, literal, zero

_FLOATS = {"float": F32, "double": F64}


@dataclass(frozen=True)
class Record:
    """A struct in memory, as a function sees it: `Record(code, ffi.typeof("Step"), pointer)`.

    Where a field is an array, `index` chooses its element.
    """

    code: Function
    struct: CType
    pointer: Value

    def address(self, field: str, index: Index = 0) -> Value:
        """The address of a field, such as an atomic operation takes."""
        start = self.code.offset(self.pointer, dict(self.struct.fields)[field].offset)
        return self.code.offset(start, index, sizeof(self._c_type(field)))

    def load(self, field: str, index: Index = 0) -> Value:
        return self.code.load(_scalar_type(self._c_type(field)), self.address(field, index))

    def store(self, field: str, value: Value | float, index: Index = 0) -> None:
        """Store a value of the field's type, or a number. To a pointer, 0 means NULL."""
        kind = _scalar_type(self._c_type(field))
        if not isinstance(value, Value):
            value = literal(kind, value) if value else zero(kind)
        assert value.type is kind, f"{self.struct.cname}.{field} is {kind.text}, not {value.type.text}"
        self.code.store(value, self.address(field, index))

    def follow(self, field: str, index: Index = 0) -> Record:
        """The struct that a field points to."""
        return Record(self.code, self._c_type(field).item, self.load(field, index))

    def member(self, field: str, index: Index = 0) -> Record:
        """The struct that a field holds in place."""
        return Record(self.code, self._c_type(field), self.address(field, index))

    def element(self, index: Index) -> Record:
        """The struct at `index` of the array that starts with this one."""
        return Record(self.code, self.struct, self.code.offset(self.pointer, index, sizeof(self.struct)))

    def _c_type(self, field: str) -> CType:
        """The type of a field, or of its elements if it is an array."""
        declared = dict(self.struct.fields)[field].type
        return declared.item if declared.kind == "array" else declared


def _scalar_type(c_type: CType) -> Type:
    if c_type.kind in ("pointer", "function"):
        return POINTER
    assert c_type.kind in ("primitive", "enum"), f"{c_type.cname} does not fit a register"
    return _FLOATS.get(c_type.cname) or integer(8 * sizeof(c_type))

"""Generated code and Python agree on where a struct's fields are."""

import cffi
import pytest

from litekiln.kernels.llvm.function import Function, Module
from litekiln.kernels.llvm.jit import Library, Processor, compile_object
from litekiln.kernels.llvm.structs import Record
from litekiln.kernels.llvm.values import I64, POINTER, VOID, literal

ffi = cffi.FFI()
ffi.cdef("""
    typedef struct { int8_t flag; double weight; int16_t sizes[3]; } Item;
    typedef struct { int32_t count; Item *items; Item own[2]; void *spare; } List;
""")


def test_fields_are_read_and_written_by_name():
    code = Function(VOID, [POINTER, I64])
    pointer, index = code.parameters
    record = Record(code, ffi.typeof("List"), pointer)
    source, target = record.follow("items").element(index), record.member("own", 1)
    target.store("weight", source.load("weight"))
    target.store("sizes", source.load("sizes", index), 2)
    target.store("flag", -3)
    record.store("spare", 0)
    module = Module()
    module.define("copy", code)
    library = Library(compile_object(module, Processor()))

    items = ffi.new("Item[]", [{}, {"weight": 2.5, "sizes": [7, 8, 9]}])
    filled = ffi.new("List *", {"count": 2, "items": items, "spare": items})
    ffi.cast("void (*)(List *, int64_t)", library.address("copy"))(filled, 1)
    copied = filled.own[1]
    assert (copied.flag, copied.weight, list(copied.sizes)) == (-3, 2.5, [0, 0, 8])
    assert (filled.count, filled.spare) == (2, ffi.NULL)


def test_a_value_of_another_width_is_refused():
    code = Function(VOID, [POINTER])
    with pytest.raises(AssertionError, match=r"List\.count is i32, not i64"):
        Record(code, ffi.typeof("List"), code.parameters[0]).store("count", literal(I64, 1))

"""Reads a general program's free sizes from TfLite's tensors, and works out what depends on them.

Nothing imports this until a partition meets its second shape.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from litekiln.graph.extents import FreeSizes, is_fixed
from litekiln.kernels.cache import Cache
from litekiln.kernels.host import CData
from litekiln.kernels.llvm.function import Function, Module
from litekiln.kernels.llvm.jit import cached_library
from litekiln.kernels.llvm.structs import Record
from litekiln.kernels.llvm.values import I32, I64, POINTER, Value
from litekiln.kernels.size_code import SizeCode, write_size_interpreter
from litekiln.tflite.emit_invoke import YES, refuse_if, refuse_unless_folded, tensor_at
from litekiln.tflite.fast_invoke import Expectation
from litekiln.tflite.fast_invoke_h import ffi


class Source(NamedTuple):
    """The record of the same name in `fast_invoke.h`."""

    tensor_offset: int
    position: int
    element_bytes: int


class SizePlan:
    """Keeps the expectations true to the sizes at `sources`. `resize` is that of the program's Entry."""

    def __init__(
        self,
        sizes: FreeSizes,
        sources: Sequence[Source],
        expectations: Sequence[Expectation],
        resize: int,
        cache: Cache,
    ) -> None:
        code = SizeCode(sizes)
        patches = [
            (address, byte_count, code.register(number))
            for expectation in expectations
            for address, byte_count, number in _numbers(expectation)
            if not is_fixed(number)
        ]
        self._arrays = {  # the record only points to them
            "sources": ffi.new("Source[]", list(sources)),
            "patches": ffi.new("Patch[]", patches),
            "instructions": ffi.new("int64_t[]", code.instructions.ravel().tolist()),
            "registers": ffi.new("int64_t[]", code.register_count),
        }
        fields = {
            "update": ffi.cast("void *", _update_function(cache)),
            "resize": ffi.cast("void *", resize),
            "source_count": len(sources),
            "patch_count": len(patches),
            "instruction_count": len(code.instructions),
        }
        self.record = ffi.new("SizePlan *", fields | self._arrays)


def _numbers(expectation: Expectation) -> Iterator[tuple[CData, int, int]]:
    """The address, the byte count and the value of each number that may be an Extent."""
    shape, dtype, values = expectation.known
    for axis, extent in enumerate(shape):
        yield expectation.dims.data + axis, ffi.sizeof("int"), extent
    if values is not None and values.dtype == object:
        for position, value in enumerate(values.flat):
            yield expectation.values + position * dtype.size, dtype.size, value


_update = 0


def _update_function(cache: Cache) -> int:
    global _update
    if not _update:
        _update = cached_library(cache, "size plan", _emit_update).keep_forever().address("update")
    return _update


def _emit_update() -> Module:
    code = Function(I32, (POINTER, POINTER))
    context, plan = code.parameters[0], Record(code, ffi.typeof("SizePlan"), code.parameters[1])
    registers, source_count = plan.load("registers"), plan.load("source_count")
    with code.each(0, source_count) as number:
        size = _read_size(code, context, plan.follow("sources").element(number))
        code.store(size, code.offset(registers, number, 8))
    instructions, count = plan.load("instructions"), plan.load("instruction_count")
    status = code.call("run_size_code", I32, instructions, count, registers, source_count)
    refuse_if(code, code.compare("ne", status, 0))
    with code.each(0, plan.load("patch_count")) as number:
        patch = plan.follow("patches").element(number)
        register = code.offset(registers, patch.load("register_index"), 8)
        code.call("memcpy", POINTER, patch.load("address"), register, patch.load("byte_count"))  # low bytes
    code.ret(YES)
    module = Module()
    module.define("run_size_code", write_size_interpreter())
    module.define("update", code)
    return module


def _read_size(code: Function, context: Value, source: Record) -> Value:
    """The size at a source. The function refuses if the tensor has no such axis or element."""
    tensor = tensor_at(code, context, source.load("tensor_offset"))
    index, element_bytes = source.load("index"), source.load("element_bytes")

    def read_axis() -> list[Value]:
        dims = tensor.follow("dims")
        refuse_if(code, code.compare("sge", index, code.resize(dims.load("size"), I64)))
        return [code.resize(dims.load("data", index), I64)]

    def read_element() -> list[Value]:
        refuse_unless_folded(code, tensor)
        start = code.binary("mul", index, element_bytes)
        refuse_if(code, code.compare("sge", start, tensor.load("bytes")))
        element = code.offset(tensor.load("data"), start)
        return code.choose(
            code.compare("eq", element_bytes, 8),
            lambda: [code.load(I64, element)],
            lambda: [code.resize(code.load(I32, element), I64)],
        )

    return code.choose(code.compare("eq", element_bytes, 0), read_axis, read_element)[0]

"""The native `invoke`: while a partition's shapes stay as they were prepared, an inference runs no Python.

A node's `user_data` points to a `Gate`'s header. Its plan lists the tensors to check, those that the program
takes first. Anything unexpected, and any failure, goes to `finish`, which is Python's `invoke`.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import c_int32, c_int64, c_void_p
from typing import TYPE_CHECKING

import numpy as np

from litekiln.graph.tensor import Shape
from litekiln.kernels.backend import Entry
from litekiln.kernels.cache import Cache
from litekiln.tflite import abi
from litekiln.tflite.context import int_array

if TYPE_CHECKING:
    from litekiln.kernels.llvm.function import Module

_ROW_SIZE = 16  # a tensor's offset among TfLite's, and the address of the dims that it must have


class _Header(ctypes.Structure):
    _fields_ = (
        ("plan", c_void_p),
        ("finish", c_void_p),
        ("least_threads", c_int32),
        ("most_threads", c_int32),
    )


class _Plan(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("state", c_void_p),
        ("rows", c_void_p),
        ("addresses", c_void_p),  # room for the program's arguments
        ("row_count", c_int64),
        ("argument_count", c_int64),
    )


class Plan:
    """Run `entry` on the first `argument_count` of these tensors, if all have these shapes."""

    def __init__(
        self, entry: Entry, tensors: Sequence[tuple[int, Shape]], argument_count: int, stride: int
    ) -> None:
        dims = [int_array(shape) for _, shape in tensors]
        self._dims = np.frombuffer(b"".join(dims), np.uint8)
        starts = itertools.accumulate(map(len, dims), initial=self._dims.ctypes.data)
        rows = [(index * stride, start) for (index, _), start in zip(tensors, starts, strict=False)]
        self._rows, self._addresses = np.array(rows, np.int64), np.zeros(len(rows), np.int64)
        tables = self._rows.ctypes.data, self._addresses.ctypes.data
        self.fields = _Plan(entry.function, entry.state, *tables, len(rows), argument_count)


class Gate:
    def __init__(self, finish: int) -> None:
        self._header = _Header(None, finish, 1, 1)
        self._plan: Plan | None = None
        self.address = ctypes.addressof(self._header)

    def open(self, plan: Plan | None) -> None:
        """With no plan, every inference goes to Python."""
        self._header.plan = plan and ctypes.addressof(plan.fields)
        self._plan = plan

    def limit_threads(self, least: int, most: int) -> None:
        self._header.least_threads, self._header.most_threads = least, most

    def threads(self, wanted: int) -> int:
        return int(min(max(wanted, self._header.least_threads), self._header.most_threads))


_native_invoke = 0


def native_invoke(cache: Cache) -> int:
    """The address of `int invoke(TfLiteContext *, TfLiteNode *)`, which serves every partition."""
    global _native_invoke
    if not _native_invoke:
        from litekiln.kernels.llvm.jit import cached_library

        _native_invoke = cached_library(cache, "gate", _write_invoke).keep_forever().address("invoke")
    return _native_invoke


def _write_invoke() -> Module:
    from litekiln.kernels.llvm.function import Function, Module
    from litekiln.kernels.llvm.values import I32, I64, POINTER, Value, literal, zero

    code = Function(I32, (POINTER, POINTER))
    context, node = code.parameters
    header = code.load(POINTER, node, abi.Node.user_data.offset)

    def finish_if(condition: Value, status: Value = literal(I32, 0)) -> None:  # noqa: B008 (it is immutable)
        with code.when(condition):
            code.give(
                code.call(code.load(POINTER, header, _Header.finish.offset), I32, context, node, status)
            )

    def is_null(pointer: Value) -> Value:
        return code.compare("eq", pointer, zero(POINTER))

    with code.when(is_null(header)):
        code.give(literal(I32, abi.ERROR))
    plan = code.load(POINTER, header, _Header.plan.offset)
    finish_if(is_null(plan))
    tensors = code.load(POINTER, context, abi.Context.tensors.offset)
    function, state, rows, addresses = (
        code.load(POINTER, plan, field.offset)
        for field in (_Plan.function, _Plan.state, _Plan.rows, _Plan.addresses)
    )
    with code.each(0, code.load(I64, plan, _Plan.row_count.offset)) as position:
        row = code.offset(rows, position, _ROW_SIZE)
        tensor = code.offset(tensors, code.load(I64, row))
        dims, expected = code.load(POINTER, tensor, abi.Tensor.dims.offset), code.load(POINTER, row, 8)
        rank = code.resize(code.load(I32, expected), I64)
        with code.loop(0, code.linear(1, (rank, 1))) as word:  # the first word is the rank
            pair = (code.load(I32, code.offset(array, word.index, 4)) for array in (dims, expected))
            finish_if(code.compare("ne", *pair))
        code.store(code.load(POINTER, tensor, abi.Tensor.data.offset), code.offset(addresses, position, 8))
    with code.each(0, code.load(I64, plan, _Plan.argument_count.offset)) as position:
        finish_if(is_null(code.load(POINTER, code.offset(addresses, position, 8))))
    threads = code.load(I32, context, abi.Context.thread_count.offset)
    threads = code.generic("smax", threads, code.load(I32, header, _Header.least_threads.offset))
    threads = code.generic("smin", threads, code.load(I32, header, _Header.most_threads.offset))
    status = code.call(function, I32, state, addresses, threads)
    finish_if(code.compare("ne", status, 0), status)
    code.give(status)
    module = Module()
    module.define("invoke", code)
    return module

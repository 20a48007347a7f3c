"""The native `invoke`: while a partition's shapes stay as they were prepared, an inference runs no Python.

A node's `user_data` points to a `Dispatcher`, which leads to the `FastPath` of the current program. Anything
unexpected, and any failure, goes to Python's `invoke` instead. `fast_invoke.h` declares the records, and
`emit_invoke.py` writes the code.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from litekiln.graph.tensor import Shape
from litekiln.kernels.backend import Entry
from litekiln.kernels.cache import Cache
from litekiln.kernels.host import CData, address_of
from litekiln.tflite.context import int_array
from litekiln.tflite.fast_invoke_h import ffi

if TYPE_CHECKING:
    from litekiln.kernels.llvm.function import Module


class FastPath:
    """Runs `entry` on the first `argument_count` of these tensors, if all of them have these shapes."""

    def __init__(
        self, entry: Entry, tensors: Sequence[tuple[int, Shape]], argument_count: int, stride: int
    ) -> None:
        # The record only points to these arrays, so they are kept here.
        self._dims = [int_array(shape) for _, shape in tensors]
        self._guards = ffi.new("Guard[]", len(tensors))
        self._addresses = ffi.new("void *[]", len(tensors))
        for guard, (index, _), dims in zip(self._guards, tensors, self._dims, strict=True):
            guard.tensor_offset, guard.dims = index * stride, dims
        fields = {
            "function": ffi.cast("void *", entry.function),
            "state": ffi.cast("void *", entry.state),
            "guards": self._guards,
            "guard_count": len(tensors),
            "argument_count": argument_count,
            "addresses": self._addresses,
        }
        self.record = ffi.new("FastPath *", fields)


class Dispatcher:
    """Sends a partition's inferences down a fast path or to `finish`, and limits their threads."""

    def __init__(self, finish: CData) -> None:
        self._record = ffi.new("Dispatcher *", {"finish": finish, "least_threads": 1, "most_threads": 1})
        self._fast_path: FastPath | None = None  # kept while the record points to it
        self.address = address_of(self._record)

    def open(self, fast_path: FastPath) -> None:
        self.close()
        self._fast_path = fast_path
        self._record.fast_path = fast_path.record

    def close(self) -> None:
        """Send every inference to Python."""
        self._record.fast_path = ffi.NULL
        self._fast_path = None

    def limit_threads(self, least: int, most: int) -> None:
        self._record.least_threads, self._record.most_threads = least, most

    def threads(self, wanted: int) -> int:
        """The number of threads that an inference gets, if the interpreter asks for `wanted`."""
        return int(min(max(wanted, self._record.least_threads), self._record.most_threads))


_native_invoke = 0


def native_invoke(cache: Cache) -> int:
    """The address of `int invoke(TfLiteContext *, TfLiteNode *)`, which serves every partition."""
    global _native_invoke
    if not _native_invoke:
        from litekiln.kernels.llvm.jit import cached_library

        _native_invoke = cached_library(cache, "fast invoke", _emit_invoke).keep_forever().address("invoke")
    return _native_invoke


def _emit_invoke() -> Module:
    from litekiln.tflite.emit_invoke import emit_invoke  # a warm start needs no generator

    return emit_invoke()

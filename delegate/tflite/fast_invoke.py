"""The native `prepare` and `invoke`: while one of a partition's programs suits its inputs, no Python runs.

A node's `user_data` points to a `Dispatcher`, which lists a `FastPath` for each program. `prepare` selects
the first that suits the inputs, and resizes the outputs. So does `invoke`, if the inputs have changed since.
A miss, and any failure, goes to Python. `fast_invoke.h` declares the records, and `emit_invoke.py` writes
the code.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from litekiln.graph.extents import current
from litekiln.graph.tensor import Array, DType, Shape
from litekiln.kernels.backend import Entry
from litekiln.kernels.cache import Cache
from litekiln.kernels.host import CData, address_of
from litekiln.tflite.context import int_array
from litekiln.tflite.fast_invoke_h import ffi

if TYPE_CHECKING:
    from litekiln.kernels.llvm.function import Module
    from litekiln.tflite.size_plan import SizePlan


class KnownTensor(NamedTuple):
    """What is known of a tensor before any inference. In a general program, any number may be an Extent."""

    shape: Shape
    dtype: DType
    values: Array | None = None  # if they were computed from shapes; an array of objects if any is an Extent

    @property
    def current_values(self) -> Array | None:
        if self.values is None or self.values.dtype != object:
            return self.values
        return np.array([current(value) for value in self.values.flat], np.int64).astype(self.dtype.numpy)


class Expectation:
    """A known tensor as native code reads it. The record only points to these arrays."""

    def __init__(self, known: KnownTensor) -> None:
        self.known = known
        self.dims = int_array([current(extent) for extent in known.shape])
        values = known.current_values
        self.values = ffi.NULL if values is None else ffi.new("char[]", values.tobytes())
        self.value_bytes = 0 if values is None else values.nbytes


class FastPath:
    """Runs `entry` on the tensors `arguments`, if the inputs are as they are known to be."""

    def __init__(
        self,
        entry: Entry,
        inputs: Mapping[int, KnownTensor],
        outputs: Mapping[int, KnownTensor],
        arguments: Sequence[int],
        stride: int,
    ) -> None:
        tensors = [*inputs.items(), *outputs.items()]
        self.expectations = [Expectation(known) for _, known in tensors]
        records = [
            (index * stride, expectation.dims, expectation.values, expectation.value_bytes)
            for (index, _), expectation in zip(tensors, self.expectations, strict=True)
        ]
        self._arrays = {
            "expectations": ffi.new("Expectation[]", records),
            "argument_offsets": ffi.new("int64_t[]", [index * stride for index in arguments]),
            "addresses": ffi.new("void *[]", len(arguments)),
        }
        fields = {
            "function": ffi.cast("void *", entry.function),
            "state": ffi.cast("void *", entry.state),
            "input_count": len(inputs),
            "expectation_count": len(tensors),
            "argument_count": len(arguments),
        }
        self.record = ffi.new("FastPath *", fields | self._arrays)

    def follow_sizes(self, plan: SizePlan) -> None:
        """Have the expectations, and the program, follow the inputs' free sizes."""
        self._size_plan = plan  # kept while the record points to it
        self.record.size_plan = plan.record


class Dispatcher:
    """Sends a partition's inferences down a fast path or to Python, and limits their threads."""

    def __init__(self, callbacks: CData) -> None:
        self._record = ffi.new("Dispatcher *", {"least_threads": 1, "most_threads": 1})
        self._record.prepare, self._record.finish = callbacks.prepare, callbacks.finish
        self.address = address_of(self._record)
        self.set_paths([])

    @property
    def selected(self) -> FastPath | None:
        """The path that native code has selected since the last `set_paths`."""
        return next((path for path in self._paths if path.record == self._record.selected), None)

    def set_paths(self, paths: Sequence[FastPath]) -> None:
        """Let native code select among these, the earlier ones first."""
        self._paths = list(paths)  # kept, like the array, while the record points to them
        self._array = ffi.new("FastPath *[]", [path.record for path in paths])
        self._record.selected, self._record.paths, self._record.path_count = ffi.NULL, self._array, len(paths)

    def limit_threads(self, least: int, most: int) -> None:
        self._record.least_threads, self._record.most_threads = least, most

    def threads(self, wanted: int) -> int:
        """The number of threads that an inference gets, if the interpreter asks for `wanted`."""
        return int(min(max(wanted, self._record.least_threads), self._record.most_threads))


_node_functions: dict[str, int] = {}


def node_functions(cache: Cache) -> dict[str, int]:
    """The addresses of "prepare" and "invoke", which serve every partition."""
    if not _node_functions:
        from litekiln.kernels.llvm.jit import cached_library

        library = cached_library(cache, "fast invoke", _emit_node_functions).keep_forever()
        _node_functions.update({name: library.address(name) for name in ("prepare", "invoke")})
    return _node_functions


def _emit_node_functions() -> Module:
    from litekiln.tflite.emit_invoke import emit_node_functions  # a warm start needs no generator

    return emit_node_functions()

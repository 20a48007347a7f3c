"""What the delegate asks of a back end."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.tensor import Array
from litekiln.kernels.ir.buffer import Buffer

if TYPE_CHECKING:
    from litekiln.kernels.ir.primitives import Computation

TRACE = 5  # the logging level at which a back end prints its intermediate forms

_ResizeFunction = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
_EntryFunction = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32)


class DeclinedError(UnsupportedError):
    """A back end does not take a computation. That is no failure: the next one is asked."""


@dataclass(frozen=True)
class Entry:
    """A program's native entry point: `int32 function(void *state, void **tensors, int32 threads)`.

    `tensors` holds the addresses of the inputs and then of the outputs, with any alignment. The
    result is 0, or a status that `Program.failure` explains. It takes no lock of Python's.
    """

    function: int
    state: int
    # Of a program with free sizes: `int32 resize(void *state, int64 *sizes)`, to be called before it runs at
    # new sizes. Unless the result is 0, a guard has failed or memory is short, and the program must not run.
    resize: int = 0

    def call_resize(self, sizes: Sequence[int]) -> bool:
        """Whether the program is now ready for these values of its free sizes."""
        values = np.array(sizes, np.int64)
        return not _ResizeFunction(self.resize)(self.state, values.ctypes.data)

    def call(self, tensors: Sequence[int], threads: int) -> int:
        """Run the program from Python, on the memory at these addresses, and return its status."""
        addresses = np.array(tensors, np.uint64)
        return int(_EntryFunction(self.function)(self.state, addresses.ctypes.data, threads))


@dataclass(frozen=True)
class Workload:
    """One kernel launch, as the tools report it."""

    name: str
    origin: tuple[int, ...]  # the model's nodes that it computes
    multiplies: int
    bytes_moved: int


class Program(ABC):
    """A compiled computation, for one set of shapes. One thread may run it at a time."""

    entry: Entry | None = None  # None if it can only run through Python
    workloads: Sequence[Workload] = ()
    arena_bytes = 0
    constant_bytes = 0

    @abstractmethod
    def run(self, tensors: Sequence[int], threads: int = 1) -> None:
        """Run on the memory at these addresses. Raises ExecutionError if a check fails."""

    @abstractmethod
    def profile(self, tensors: Sequence[int], threads: int = 1) -> list[float]:
        """Run, and return the seconds that each of `workloads` took."""

    def failure(self, status: int) -> str:
        """The message for a status that `entry` returned."""
        return f"the program failed with status {status}"


class Backend(ABC):
    name: str
    takes_free_sizes = False  # whether it compiles a Computation that has `sizes`

    @abstractmethod
    def compile(
        self, computation: Computation, key: str | None = None, tuning_key: str | None = None
    ) -> Program:
        """`key` identifies the computation, its constants included; with it the result may be cached.

        `tuning_key` identifies it in a tuning file, and stays the same from one release to the next.
        """


def array_at(address: int, buffer: Buffer) -> Array:
    """The caller's memory as an array like `buffer`."""
    if buffer.size == 0:
        return np.zeros(buffer.shape, buffer.dtype.numpy)
    memory = (ctypes.c_char * buffer.byte_count).from_address(address)
    return np.ndarray(buffer.shape, buffer.dtype.numpy, memoryview(memory))

"""Runs programs where a stray access faults, and where a read of stale scratch memory changes the result."""

import contextlib
import ctypes
import mmap
from unittest import mock

import numpy as np

from litekiln.graph.extents import value_at
from litekiln.graph.integers import round_up
from litekiln.kernels.backend import Entry, Program, array_at
from litekiln.kernels.cpu.backend import CpuBackend
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.primitives import Computation
from litekiln.kernels.passes import pipeline
from litekiln.partitioning.backends import Backends
from tests.kernels.small_caches import eager_threads, small_caches

PROT_NONE = 0
POISONS = (0xFF, 0x7B)  # as floats, NaN and a huge number
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_RunFunction = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int32
)
_ResizeFunction = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64))


def _beside_guard_page(buffer, is_at_end, poison):
    """An array like `buffer` whose end, or else whose start, touches a page that cannot be accessed."""
    usable = round_up(buffer.byte_count, mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = poison
    for offset in (0, mmap.PAGESIZE + usable):
        assert _mprotect(memory.ctypes.data + offset, mmap.PAGESIZE, PROT_NONE) == 0
    start = mmap.PAGESIZE + (usable - buffer.byte_count if is_at_end else 0)
    return memory[start : start + buffer.byte_count].view(buffer.dtype.numpy).reshape(buffer.shape)


class GuardedProgram(Program):
    """Runs the real program twice, once for each end of the tensors and with two poisons, and compares."""

    def __init__(self, program, computation):
        self._program, self._computation, self.workloads = program, computation, program.workloads

    def run(self, tensors, threads=1):
        buffers = self._computation.inputs + self._computation.outputs
        given = [array_at(address, buffer) for address, buffer in zip(tensors, buffers, strict=True)]
        first, second = (self._run_on_copies(given, *way, threads) for way in enumerate(POISONS))
        updated = {*self._computation.outputs, *(target for target, _ in self._computation.updates)}
        for buffer, original, one, other in zip(buffers, given, first, second, strict=True):
            assert one.tobytes() == other.tobytes(), f"{buffer} depends on what memory held before"
            assert buffer in updated or one.tobytes() == original.tobytes(), f"input {buffer} was overwritten"
            if buffer in updated:
                original[...] = one

    def profile(self, tensors, threads=1):
        return self._program.profile(tensors, threads)

    def _run_on_copies(self, given, is_at_end, poison, threads):
        inputs, outputs = self._computation.inputs, self._computation.outputs
        copies = [_beside_guard_page(buffer, is_at_end, poison) for buffer in inputs + outputs]
        for copy, original in zip(copies[: len(inputs)], given, strict=False):
            copy[...] = original
        if hasattr(self._program, "arena"):
            self._program.arena[:] = poison
        self._program.run([copy.ctypes.data for copy in copies], threads)
        return copies


class GuardedGeneralProgram(Program):
    """A GuardedProgram at whichever sizes it was last given. Native code calls it like the real one."""

    def __init__(self, program, computation):
        self._program, self._computation, self.workloads = program, computation, program.workloads
        self._sizes, self._failure = None, ""
        self._callbacks = _RunFunction(self._run_for_native_code), _ResizeFunction(self._resize)
        function, resize = (ctypes.cast(callback, ctypes.c_void_p).value for callback in self._callbacks)
        self.entry = Entry(function, 0, resize)

    def run(self, tensors, threads=1):
        assert self._sizes, "it runs after a resize that failed"
        general = self._computation
        fixed = {
            buffer: Buffer(tuple(value_at(extent, self._sizes) for extent in buffer.shape), buffer.dtype)
            for buffer in general.inputs + general.outputs
        }
        inputs, outputs = (tuple(map(fixed.get, buffers)) for buffers in (general.inputs, general.outputs))
        updates = tuple((fixed[target], None) for target, _ in general.updates)
        GuardedProgram(self._program, Computation(inputs, outputs, (), updates)).run(tensors, threads)

    def profile(self, tensors, threads=1):
        return self._program.profile(tensors, threads)

    def failure(self, status):
        return self._failure

    def _resize(self, _state, pointer):
        sizes = pointer[: len(self._computation.sizes.free)]
        self._sizes = sizes if self._program.entry.call_resize(sizes) else None
        return self._sizes is None

    def _run_for_native_code(self, _state, pointer, threads):
        try:
            self.run(pointer[: len(self._computation.inputs + self._computation.outputs)], threads)
        except Exception as error:
            self._failure = str(error)
            return 1
        return 0


@contextlib.contextmanager
def guarded_programs(has_small_caches=False):
    """Guards every program that the delegate compiles in the block."""
    compile_plainly, compile_for_cpu = Backends.compile, CpuBackend.compile

    def compile_guarded(backends, computation, *arguments):
        name, program = compile_plainly(backends, computation, *arguments)
        return name, GuardedProgram(program, computation)

    def compile_general_guarded(backend, computation, *arguments):
        program = compile_for_cpu(backend, computation, *arguments)
        return GuardedGeneralProgram(program, computation) if computation.sizes else program

    with (
        mock.patch.object(Backends, "compile", compile_guarded),
        mock.patch.object(CpuBackend, "compile", compile_general_guarded),
        mock.patch.object(pipeline, "VERIFIES", True),
        eager_threads(),
        small_caches() if has_small_caches else contextlib.nullcontext(),
    ):
        yield

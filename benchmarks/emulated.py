"""The process that benchmarks.neon_instructions runs under qemu: one inference between two markers."""

from __future__ import annotations

import mmap
import os
import pickle
import sys
from importlib import import_module
from pathlib import Path

UNLOGGED_BYTES = 2**31


def _start_logging() -> mmap.mmap:
    """While this lives, new code lands at addresses that qemu logs. Logging start-up would take minutes."""
    return mmap.mmap(-1, UNLOGGED_BYTES, mmap.MAP_PRIVATE, prot=0)


def run_stock(model: str) -> None:
    import_module("numpy")
    _gap = _start_logging()
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model, num_threads=1)
    interpreter.allocate_tensors()
    interpreter.invoke()  # the first one also sets XNNPACK up
    os.getppid()
    interpreter.invoke()
    os.getppid()


def run_litekiln(job: str, cache: str) -> None:
    """The job holds a cross-compiled program and its tensors. It is replaced by the tensors."""
    from litekiln.kernels.cache import Cache
    from litekiln.kernels.cpu.runtime.program import CpuProgram, Runtime

    image, tensors = pickle.loads(Path(job).read_bytes())
    _gap = _start_logging()
    program = CpuProgram(image, Runtime.shared(Cache(Path(cache))))
    os.getppid()
    program.profile([tensor.ctypes.data for tensor in tensors])
    os.getppid()
    Path(job).write_bytes(pickle.dumps(tensors))


if __name__ == "__main__":
    if sys.argv[1] == "stock":
        run_stock(*sys.argv[2:])
    else:
        run_litekiln(*sys.argv[2:])
    os._exit(0)  # unloading the libraries would only lengthen the log

"""The native entry point of every program: copy in, enqueue a list of launches, wait once, and copy out.

A driver may kill a kernel and still report success, so its error codes are not enough. Every work-group
counts itself finished, and no tensor is written unless the count comes back complete. `replay.h` declares
the records, and `emit_replay.py` writes the code.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from litekiln.kernels.cache import Cache
from litekiln.kernels.llvm.jit import cached_library
from litekiln.opencl.replay_h import ffi

if TYPE_CHECKING:
    from litekiln.kernels.llvm.function import Module

constants = ffi.dlopen(None)  # the header's enumerations
MAP_READ_AND_WRITE = constants.CL_MAP_READ | constants.CL_MAP_WRITE

_address = 0


def replay_address(cache: Cache) -> int:
    """The address of `int32 replay(State *, void **tensors, int32 threads)`."""
    global _address
    if not _address:
        _address = cached_library(cache, "opencl replay", _emit_replay).keep_forever().address("replay")
    return _address


def _emit_replay() -> Module:
    from litekiln.opencl.emit_replay import emit_replay  # a warm start needs no generator

    return emit_replay()

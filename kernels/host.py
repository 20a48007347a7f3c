"""Calls to the operating system, to the C library and to the Python process that hosts litekiln."""

from __future__ import annotations

import ctypes
from typing import Any, TypeAlias

from litekiln.kernels.host_h import ffi

CData: TypeAlias = Any  # a pointer, an array or a struct of cffi's

_libc = ffi.dlopen(None)


def address_of(pointer: CData) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def malloc(byte_count: int) -> CData:
    """Memory that C code will `free`."""
    pointer = _libc.malloc(byte_count)
    if not pointer:
        raise MemoryError(f"cannot allocate {byte_count} bytes")
    return pointer


def keep_forever(value: object) -> None:
    """Never free `value`, even while Python exits: other threads may still be using its memory."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))

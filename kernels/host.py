"""Calls to the operating system, to the C library and to the Python process that hosts litekiln."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
from pathlib import Path
from typing import Any, TypeAlias

from litekiln.graph.errors import CodeGenerationUnavailableError
from litekiln.kernels.host_h import ffi

CData: TypeAlias = Any  # a pointer, an array or a struct of cffi's

MAP_NORESERVE = 0x4000  # Python names it only from 3.13
_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")

_libc = ffi.dlopen(None)
_fork_locks: list[contextlib.AbstractContextManager[Any]] = []


# Memory


def address_of(pointer: CData) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def malloc(byte_count: int) -> CData:
    """Memory that C code will `free`."""
    pointer = _libc.malloc(byte_count)
    if not pointer:
        raise MemoryError(f"cannot allocate {byte_count} bytes")
    return pointer


def library_of(pointer: CData) -> int:
    """Where the library or the executable starts in which the pointer lies; 0 if it lies in none."""
    found = ffi.new("Dl_info *")
    return address_of(found.file_base) if _libc.dladdr(ffi.cast("void *", pointer), found) else 0


def zeroed_pages(byte_count: int) -> mmap.mmap:
    """Memory that costs nothing until it is touched, and goes back to the system when it is freed."""
    return mmap.mmap(-1, byte_count, mmap.MAP_PRIVATE | MAP_NORESERVE)


def unmap(address: int, byte_count: int) -> None:
    """Give back pages that native code has mapped."""
    _libc.munmap(ffi.cast("void *", address), byte_count)


def keep_forever(value: object) -> None:
    """Never free `value`, even while Python exits: other threads may still be using its memory."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def require_executable_memory() -> None:
    """Raise CodeGenerationUnavailableError unless this process may run code that it has written.

    PR_SET_MDWE, SELinux and seccomp can each forbid that. LLVM takes no notice, and its code then faults.
    """
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page, ffi.from_buffer(page) as start:
        start[0] = b"\0"  # a policy may tell a page that was written from a fresh one
        if _libc.mprotect(start, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
            reason = os.strerror(ffi.errno)
            raise CodeGenerationUnavailableError(f"this process may not make memory executable ({reason})")


# Forks


def hold_during_forks(lock: contextlib.AbstractContextManager[Any]) -> None:
    """Have every fork take this lock, so that no child inherits it from another thread.

    A fork already waits for threads that load or prepare a model. This is for locks that finalizers take.
    """
    _fork_locks.append(lock)


def acquire_fork_locks() -> contextlib.ExitStack:
    """The loader calls this before a fork, and closes the result in the parent and in the child."""
    held = contextlib.ExitStack()
    for lock in _fork_locks:
        held.enter_context(lock)
    return held


# Processors


def auxiliary_value(entry: int) -> int:
    """An entry of the kernel's auxiliary vector, such as the processor's features."""
    return int(_libc.getauxval(entry))


def usable_processors() -> int:
    """How many threads this process can keep busy, given its affinity and its container's quota."""
    return int(min(len(os.sched_getaffinity(0)), _own_processor_quota()))


@functools.cache
def _own_processor_quota() -> float:
    return processor_quota(_CONTROL_GROUPS, _MEMBERSHIP)


def processor_quota(groups: Path, membership: Path) -> float:
    """The processors' worth of time that the tightest enclosing control group allows, rounded up."""
    quotas = [math.inf]
    with contextlib.suppress(OSError):
        for line in membership.read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                if not controllers:
                    quotas.append(_read_quota(groups / folder, "cpu.max"))
                elif "cpu" in controllers.split(","):
                    quotas.append(
                        _read_quota(groups / "cpu" / folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
                    )
    return min(quotas)


def _read_quota(folder: Path, *names: str) -> float:
    """One group's quota, from files that between them hold the allowed time and then its period."""
    try:
        allowed, period = (int(word) for name in names for word in (folder / name).read_text().split())
    except (OSError, ValueError):  # "max" means no limit
        return math.inf
    return math.ceil(allowed / period) if allowed > 0 else math.inf

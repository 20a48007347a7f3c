"""Finds the OpenCL devices, without ever loading a driver that would take the process down."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from litekiln.graph.errors import ClRuntimeUnavailableError
from litekiln.opencl.binding import cl
from litekiln.opencl.trial import fatal_fault
from litekiln.opencl.vendors import environment_with, installed_libraries, loader_variables

_lock = threading.Lock()


@dataclass(frozen=True)
class FoundDevice:
    handle: cl.Device
    name: str  # the device's, and then its platform's in brackets
    merit: tuple[bool, bool, int]  # whether it is a GPU, whether it is discrete, and its compute units


@dataclass(frozen=True)
class Discovery:
    devices: list[FoundDevice]  # the best comes first, and the gpu-device option counts in this order
    problems: list[str]  # one for each driver or device that was left out because it failed


def discover() -> Discovery:
    """This machine's usable devices. A process looks only once."""
    require_own_process()  # first, because a forked child may have inherited the lock while it was held
    with _lock:
        return _discover()


def require_own_process() -> None:
    """Raise an error in a child that was forked after OpenCL was first used."""
    if _first_process() != os.getpid():
        raise ClRuntimeUnavailableError("OpenCL cannot be used after a fork; start processes with spawn")


@cache
def _first_process() -> int:
    return os.getpid()


@cache
def _discover() -> Discovery:
    fault = fatal_fault({})
    if fault is None:
        return _list_devices([])
    try:
        sound, problems = _sort_out(installed_libraries(), fault)
        if not sound:
            return Discovery([], problems)
        # The loader reads its variables at its first call, and never again.
        with loader_variables(sound) as variables, environment_with(variables):
            return _list_devices(problems)
    except OSError as error:
        return Discovery([], [f"an OpenCL driver {fault}, and cannot be left out: {error}"])


def _sort_out(libraries: Sequence[str], joint_fault: str) -> tuple[list[str], list[str]]:
    """The libraries that are safe to load together, and what is wrong with each of the others.

    Each is tried beside those kept so far, since two drivers may crash only in each other's company.
    """
    if len(libraries) < 2:
        return [], [" ".join(["the OpenCL driver", *libraries, joint_fault])]
    sound: list[str] = []
    problems = []
    for library in libraries:
        with loader_variables([*sound, library]) as variables:
            fault = fatal_fault(variables)
        if fault is None:
            sound.append(library)
        else:
            problems.append(f"the OpenCL driver {library} {fault}")
    return sound, problems


def _list_devices(known_problems: Sequence[str]) -> Discovery:
    """One platform that reports an error does not hide the others."""
    devices: list[FoundDevice] = []
    problems = list(known_problems)
    for platform in _platforms():
        try:
            devices += [_describe(device) for device in platform.get_devices() if _is_usable(device)]
        except cl.Error as error:
            problems.append(f"an OpenCL driver cannot list its devices: {error}")
    return Discovery(sorted(devices, key=lambda device: device.merit, reverse=True), problems)


def _platforms() -> Sequence[cl.Platform]:
    try:
        return cl.get_platforms()
    except cl.Error:  # the loader's way to say that there are none
        return []


def _is_usable(device: cl.Device) -> bool:
    has_int64 = device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions
    is_recent = not device.version.startswith(("OpenCL 1.0", "OpenCL 1.1"))
    return all((device.available, device.compiler_available, device.endian_little, has_int64, is_recent))


def _describe(device: cl.Device) -> FoundDevice:
    name = f"{device.name.strip()} ({device.platform.name.strip()})"
    is_gpu = bool(device.type & cl.device_type.GPU)
    is_discrete = not device.host_unified_memory
    return FoundDevice(device, name, (is_gpu, is_discrete, device.max_compute_units))

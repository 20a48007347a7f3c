"""The OpenCL runtime: finding a device, describing it, and building programs for it."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import cast
from weakref import WeakValueDictionary

from litekiln.graph.errors import BackendUnavailableError, ClRuntimeUnavailableError, InvalidArgumentError
from litekiln.graph.tensor import Array
from litekiln.opencl.device import ARCHITECTURES, OTHER_GPU, PROCESSOR, Architecture, Device

# pyopencl's own cache is in a folder that the user did not choose, and fails where that is read-only.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
try:
    import pyopencl as cl
except ImportError as error:
    raise ClRuntimeUnavailableError(f"GpuAcc needs pyopencl ({error}): install litekiln[opencl]") from error

__all__ = ["Driver", "cl", "describe_devices", "entry_point", "open_driver", "reported"]

LOCAL_BYTES_USED = 32_768  # every full-profile device has this much; using more would leave cores idle
_NO_DEVICE = (
    "GpuAcc found no OpenCL 1.2 device: install the GPU's OpenCL driver (such as intel-opencl-icd, "
    "mesa-opencl-icd or NVIDIA's), or name its library in OCL_ICD_VENDORS"
)


@cache
def _first_user() -> int:
    return os.getpid()


def _require_own_process() -> None:
    if _first_user() != os.getpid():
        raise ClRuntimeUnavailableError("OpenCL cannot be used after a fork; start processes with spawn")


def _devices() -> list[cl.Device]:
    """The best comes first. One platform that fails does not hide the others."""
    _require_own_process()
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    found: list[cl.Device] = []
    for platform in platforms:
        try:
            found += filter(_is_usable, platform.get_devices())
        except cl.Error:
            continue
    return sorted(found, key=_merit, reverse=True)


def _is_usable(device: cl.Device) -> bool:
    has_int64 = device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions
    is_recent = not device.version.startswith(("OpenCL 1.0", "OpenCL 1.1"))
    return all((device.available, device.compiler_available, device.endian_little, has_int64, is_recent))


def _merit(device: cl.Device) -> tuple[bool, bool, int]:
    return bool(device.type & cl.device_type.GPU), not device.host_unified_memory, device.max_compute_units


def _full_name(device: cl.Device) -> str:
    return f"{device.name.strip()} ({device.platform.name.strip()})"


def describe_devices() -> list[str]:
    """In the order that the gpu-device option counts them."""
    return list(map(_full_name, _devices()))


def open_driver(choice: str | None = None) -> Driver:
    """`choice` is a device's number, or part of its name. A process has one context for each device."""
    devices = _devices()
    if not devices:
        raise ClRuntimeUnavailableError(_NO_DEVICE)
    numbered = {str(number): device for number, device in enumerate(devices)}
    named = (device for device in devices if (choice or "").casefold() in _full_name(device).casefold())
    is_number = choice is not None and choice.isdecimal() and len(choice) <= 2  # "4090" is part of a name
    chosen = numbered.get(choice or "") if is_number else next(named, None)
    if chosen is None:
        listing = "; ".join(f"{number}: {_full_name(device)}" for number, device in numbered.items())
        raise InvalidArgumentError(f"gpu-device is {choice!r}, but the devices are {listing}")
    try:
        return _driver_of(chosen)
    except cl.Error as error:
        raise ClRuntimeUnavailableError(f"{_full_name(chosen)} does not start: {error}") from error


@contextmanager
def reported(action: str) -> Iterator[None]:
    """Turn the driver's errors into ours."""
    _require_own_process()
    try:
        yield
    except cl.Error as error:
        raise BackendUnavailableError(f"the OpenCL driver failed to {action}: {error}") from error


@cache
def entry_point(name: str) -> int:
    """The function that pyopencl itself calls: the process's, such as a debugger's, or its loader's."""
    function = getattr(ctypes.CDLL(None), name, None) or ctypes.CDLL(cl._cl.__file__)[name]
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Constants:
    """Weights on the device. Holding the array keeps its address from naming other weights."""

    def __init__(self, context: cl.Context, array: Array) -> None:
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        self.array, self.buffer = array, cl.Buffer(context, flags, hostbuf=array)


class Driver:
    def __init__(self, device: cl.Device) -> None:
        self.device, self.context = device, cl.Context([device])
        self.name, self.extensions = _full_name(device), device.extensions.split()
        self.identity = f"{self.name} {device.platform.version} {device.driver_version}"
        self._constants: WeakValueDictionary[int, Constants] = WeakValueDictionary()

    def advertised(self) -> Device:
        """What the device says of itself. Probes settle the rest."""
        device, architecture = self.device, self._architecture()
        return Device(
            architecture,
            cores=max(device.max_compute_units // architecture.units_per_core, 1),
            largest_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
            local_bytes=min(device.local_mem_size, LOCAL_BYTES_USED),
            has_fast_local_memory=device.local_mem_type == cl.device_local_mem_type.LOCAL,
            shares_host_memory=bool(device.host_unified_memory),
            has_float64="cl_khr_fp64" in self.extensions,
            has_fused_multiply_add=bool(device.single_fp_config & cl.device_fp_config.FMA),
            rounds_division=bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        )

    def _architecture(self) -> Architecture:
        if self.device.type & cl.device_type.CPU:
            return PROCESSOR
        vendor = self.device.vendor.casefold()
        return next((found for word, found in ARCHITECTURES.items() if word in vendor), OTHER_GPU)

    def build(self, source: str, options: list[str], binary: bytes = b"") -> cl.Program:
        """A `binary` from an earlier build saves compiling, unless the driver now turns it down."""
        with reported("build a program"):
            if binary:
                try:
                    program = cl.Program(self.context, [self.device], [binary])
                    program.build(options)
                    return program
                except cl.Error:
                    pass
            program = cl.Program(self.context, source)
            program.build(options)
            return program

    def binary(self, program: cl.Program) -> bytes:
        with reported("give a program's binary"):
            return bytes(program.binaries[0])

    def group_limit(self, program: cl.Program, name: str) -> int:
        """A kernel that needs many registers may allow a smaller work-group than its device does."""
        with reported("describe a kernel"):
            wanted = cl.kernel_work_group_info.WORK_GROUP_SIZE
            return cast(int, cl.Kernel(program, name).get_work_group_info(wanted, self.device))

    def constants(self, array: Array) -> Constants:
        """The cache gives equal weights one address, so interpreters share one copy on the device too."""
        shared = self._constants.get(array.ctypes.data)
        if shared is None:
            shared = self._constants[array.ctypes.data] = Constants(self.context, array)
        return shared


@cache
def _driver_of(device: cl.Device) -> Driver:
    return Driver(device)

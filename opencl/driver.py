"""An open OpenCL device: choosing it, describing it, and building programs for it."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import cast
from weakref import WeakValueDictionary

import numpy as np

from litekiln.graph.errors import BackendUnavailableError, ClRuntimeUnavailableError, InvalidArgumentError
from litekiln.graph.tensor import Array
from litekiln.opencl.binding import cl
from litekiln.opencl.blueprint import table_offsets
from litekiln.opencl.device import ARCHITECTURES, OTHER_GPU, PROCESSOR, Architecture, Device
from litekiln.opencl.discovery import FoundDevice, discover, require_own_process

LOCAL_BYTES_USED = 32_768  # every full-profile device has this much; using more would leave cores idle
_NO_DEVICE = "GpuAcc found no OpenCL 1.2 device"
_HOW_TO_INSTALL = (
    "install the GPU's OpenCL driver (such as intel-opencl-icd, mesa-opencl-icd or NVIDIA's), "
    "or name its library in OCL_ICD_VENDORS"
)

_logger = logging.getLogger("litekiln")


def open_driver(choice: str | None = None) -> Driver:
    """`choice` is a device's number, or part of its name. A process has one context for each device."""
    found = discover()
    if not found.devices:
        raise ClRuntimeUnavailableError(f"{_NO_DEVICE}: {'; '.join(found.problems) or _HOW_TO_INSTALL}")
    return _open(_choose(found.devices, choice or "0"))


def _choose(devices: Sequence[FoundDevice], choice: str) -> FoundDevice:
    is_number = choice.isdecimal() and len(choice) <= 2  # "4090" is part of a name
    for number, device in enumerate(devices):
        is_chosen = choice == str(number) if is_number else choice.casefold() in device.name.casefold()
        if is_chosen:
            return device
    listing = "; ".join(f"{number}: {device.name}" for number, device in enumerate(devices))
    raise InvalidArgumentError(f"gpu-device is {choice!r}, but the devices are {listing}")


@cache
def _open(device: FoundDevice) -> Driver:
    try:
        driver = Driver(device.handle, device.name)
    except cl.Error as error:
        raise ClRuntimeUnavailableError(f"{device.name} does not start: {error}") from error
    for problem in discover().problems:
        _logger.warning("%s; GpuAcc uses %s", problem, device.name)
    return driver


@contextmanager
def reported(action: str) -> Iterator[None]:
    """Turn pyopencl's errors into a BackendUnavailableError that names `action`."""
    require_own_process()
    try:
        yield
    except cl.Error as error:
        raise BackendUnavailableError(f"the OpenCL driver failed to {action}: {error}") from error


class Constants:
    """Weights on the device. Holding the array keeps its address from naming other weights."""

    def __init__(self, context: cl.Context, array: Array) -> None:
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        self.array, self.buffer = array, cl.Buffer(context, flags, hostbuf=array)


class Tables:
    """A computation's tables on the device. Holding the arrays keeps their identities from naming others."""

    def __init__(self, queue: cl.CommandQueue, arrays: Sequence[Array]) -> None:
        *offsets, byte_count = table_offsets(array.nbytes for array in arrays)
        self.arrays = arrays
        self.buffer = cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, byte_count)
        for array, offset in zip(arrays, offsets, strict=True):
            cl.enqueue_copy(queue, self.buffer, np.ascontiguousarray(array), dst_offset=offset)


class Driver:
    """One device and its context."""

    def __init__(self, device: cl.Device, name: str) -> None:
        self.device = device
        self.name = name
        self.context = cl.Context([device])
        self.extensions = device.extensions.split()
        self.identity = f"{self.name} {device.platform.version} {device.driver_version}"
        self.advertised = self._describe()  # what the device says of itself; probes settle the rest
        self._constants: WeakValueDictionary[int, Constants] = WeakValueDictionary()
        self._tables: WeakValueDictionary[tuple[int, ...], Tables] = WeakValueDictionary()

    def _describe(self) -> Device:
        device = self.device
        architecture = self._architecture()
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
        return next((found for name, found in ARCHITECTURES.items() if name in vendor), OTHER_GPU)

    def build(self, source: str, options: list[str], binary: bytes = b"") -> cl.Program:
        """Build `source`. A `binary` from an earlier build saves compiling, if the driver still takes it."""
        with reported("build a program"):
            if binary:
                with suppress(cl.Error):
                    program = cl.Program(self.context, [self.device], [binary])
                    program.build(options)
                    return program
            program = cl.Program(self.context, source)
            program.build(options)
            return program

    def binary(self, program: cl.Program) -> bytes:
        with reported("give a program's binary"):
            return bytes(program.binaries[0])

    def group_limit(self, program: cl.Program, name: str) -> int:
        """The largest work-group of a kernel. One that needs many registers allows less than its device."""
        with reported("describe a kernel"):
            wanted = cl.kernel_work_group_info.WORK_GROUP_SIZE
            return cast(int, cl.Kernel(program, name).get_work_group_info(wanted, self.device))

    def constants(self, array: Array) -> Constants:
        """`array` on the device. The cache gives equal weights one address, so programs share a copy."""
        shared = self._constants.get(array.ctypes.data)
        if shared is None:
            shared = self._constants[array.ctypes.data] = Constants(self.context, array)
        return shared

    def tables(self, queue: cl.CommandQueue, arrays: Sequence[Array]) -> Tables:
        """`arrays` on the device. A partition's programs for all shapes share one upload."""
        identities = tuple(map(id, arrays))
        shared = self._tables.get(identities)
        if shared is None:
            shared = self._tables[identities] = Tables(queue, arrays)
        return shared

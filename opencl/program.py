"""A blueprint made ready on a device: its memory is allocated and every argument is set, once."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Sequence

import numpy as np

from litekiln.graph.errors import BackendUnavailableError, ExecutionError
from litekiln.graph.tensor import Array
from litekiln.kernels.backend import Entry, Program
from litekiln.opencl.binding import cl, function_address
from litekiln.opencl.blueprint import Blueprint, Launch, Pool
from litekiln.opencl.device import Device
from litekiln.opencl.driver import Driver, reported
from litekiln.opencl.replay import CALLED, FORKED, MAP_READ_AND_WRITE, State

_FLUSH_COLUMN, _EVENT_COLUMN = 3, 4
_live: weakref.WeakSet[GpuProgram] = weakref.WeakSet()


class GpuProgram(Program):
    """`built` holds the blueprint's kernels, and `replay` is the address of the native entry point."""

    def __init__(
        self, driver: Driver, device: Device, blueprint: Blueprint, built: cl.Program | None, replay: int
    ) -> None:
        self._driver, self._blueprint = driver, blueprint
        self.workloads = [launch.workload for launch in blueprint.launches]
        self.launch_count = len(blueprint.order)
        self.arena_bytes = blueprint.arena_bytes + blueprint.exchange.byte_count
        self.constant_bytes = len(blueprint.constants)
        with reported("allocate memory"):
            self._queue = cl.CommandQueue(driver.context)
            self._allocate(device.shares_host_memory)
            self._kernels = [self._bind(built, launch) for launch in blueprint.launches if built]
        self._tables = self._make_tables(device.architecture.flush_interval)
        self.state = self._make_state(device.shares_host_memory)
        self.entry: Entry = Entry(replay, ctypes.addressof(self.state))
        _live.add(self)
        weakref.finalize(self, _unmap, self.state, self._queue, self._mappable).atexit = False

    def _allocate(self, shares_host_memory: bool) -> None:
        """A device that shares the host's memory works in the mappable buffer. Others copy through it."""
        context, blueprint, flags = self._driver.context, self._blueprint, cl.mem_flags
        size = blueprint.exchange.byte_count
        self._mappable = cl.Buffer(context, flags.READ_WRITE | flags.ALLOC_HOST_PTR, size)
        exchange = self._mappable if shares_host_memory else cl.Buffer(context, flags.READ_WRITE, size)
        self._pools = {Pool.EXCHANGE: exchange}
        if blueprint.arena_bytes:
            self._pools[Pool.ARENA] = cl.Buffer(context, flags.READ_WRITE, blueprint.arena_bytes)
        if len(blueprint.constants):
            self._constants = self._driver.constants(blueprint.constants)
            self._pools[Pool.CONSTANTS] = self._constants.buffer

    def _bind(self, built: cl.Program, launch: Launch) -> cl.Kernel:
        kernel = cl.Kernel(built, launch.kernel)
        for position, item in enumerate(launch.arguments):
            kernel.set_arg(position, self._pools[item] if isinstance(item, Pool) else np.uint32(item))
        return kernel

    def _make_tables(self, flush_interval: int) -> dict[str, Array]:
        blueprint = self._blueprint
        rows = [
            (kernel.int_ptr, launch.groups * launch.group_size, launch.group_size, 0, 0)
            for kernel, launch in zip(self._kernels, blueprint.launches, strict=True)
        ]
        launches = np.array(rows, np.int64).reshape(-1, 5)[blueprint.order]
        if flush_interval:
            launches[::flush_interval, _FLUSH_COLUMN] = 1
        return {
            "launches": launches,
            "copies_in": np.array(blueprint.exchange.copies_in, np.int64),
            "copies_out": np.array(blueprint.exchange.copies_out, np.int64),
        }

    def _make_state(self, is_mapped: bool) -> State:
        exchange = self._blueprint.exchange
        return State(
            **{name: function_address(name) for name in CALLED},
            **{name: table.ctypes.data for name, table in self._tables.items()},
            **{f"{name}_count": len(table) for name, table in self._tables.items()},
            process=os.getpid(),
            queue=self._queue.int_ptr,
            exchange=self._pools[Pool.EXCHANGE].int_ptr,
            exchange_bytes=exchange.byte_count,
            status_offset=exchange.status_offset,
            upload_bytes=exchange.status_offset + 4,
            download_offset=min([exchange.status_offset, *(offset for _, offset, _ in exchange.copies_out)]),
            host=_map(self._queue, self._mappable),
            is_mapped=is_mapped,
        )

    def run(self, tensors: Sequence[int], threads: int = 1) -> None:
        status = self.entry.call(tensors, threads)
        if status:
            raise (ExecutionError if status > 0 else BackendUnavailableError)(self.failure(status))

    def profile(self, tensors: Sequence[int], threads: int = 1) -> list[float]:
        """The times are the device's own, and leave out the gaps between launches."""
        launches, handles = self._tables["launches"], np.zeros(self.launch_count, np.int64)
        seconds = [0.0] * len(self.workloads)
        with reported("time the launches"):
            timing = cl.command_queue_properties.PROFILING_ENABLE
            queue = cl.CommandQueue(self._driver.context, properties=timing)
            launches[:, _EVENT_COLUMN] = handles.ctypes.data + handles.itemsize * np.arange(len(handles))
            self.state.queue = queue.int_ptr
            try:
                self.run(tensors, threads)
            finally:
                launches[:, _EVENT_COLUMN], self.state.queue = 0, self._queue.int_ptr
                events = [cl.Event.from_int_ptr(handle, False) for handle in handles.tolist() if handle]
            for number, event in zip(self._blueprint.order, events, strict=True):
                seconds[number] += (event.profile.end - event.profile.start) * 1e-9
        return seconds

    def failure(self, status: int) -> str:
        if status > 0:
            return self._blueprint.statuses.message_of(status)
        if status == FORKED:
            return "an OpenCL program cannot run in a forked process"
        names = {code: name for name, code in vars(cl.status_code).items() if isinstance(code, int)}
        return f"{self._driver.name} failed with OpenCL error {names.get(status, status)}"


# pyopencl would undo a mapping at the address where it began, but each inference may move it.
_handle, _size, _number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint32
_Map = ctypes.CFUNCTYPE(
    _handle, _handle, _handle, _number, ctypes.c_uint64, _size, _size, _number, *[_handle] * 3
)
_Unmap = ctypes.CFUNCTYPE(ctypes.c_int32, _handle, _handle, _handle, _number, _handle, _handle)


def _map(queue: cl.CommandQueue, buffer: cl.Buffer) -> int:
    region = MAP_READ_AND_WRITE, 0, buffer.size
    address = _Map(function_address("clEnqueueMapBuffer"))(
        queue.int_ptr, buffer.int_ptr, 1, *region, 0, None, None, None
    )
    if not address:
        raise BackendUnavailableError(f"the OpenCL driver failed to map {buffer.size} bytes")
    return int(address)


def _unmap(state: State, queue: cl.CommandQueue, buffer: cl.Buffer) -> None:
    if not state.failure:
        _Unmap(function_address("clEnqueueUnmapMemObject"))(
            queue.int_ptr, buffer.int_ptr, state.host, 0, None, None
        )
        queue.finish()


def _abandon_programs() -> None:
    """In a forked child, even releasing the driver's objects can hang."""
    for program in _live:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(program))


os.register_at_fork(after_in_child=_abandon_programs)

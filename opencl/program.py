"""A blueprint made ready on a device: its memory is allocated and every argument is set, once."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Sequence

import numpy as np

from litekiln.graph.errors import BackendUnavailableError, ExecutionError
from litekiln.graph.tensor import Array
from litekiln.kernels.backend import Entry, Program
from litekiln.kernels.host import CData, address_of, keep_forever
from litekiln.opencl.binding import cl, error_name, function_address
from litekiln.opencl.blueprint import Blueprint, Copy, Launch, Pool
from litekiln.opencl.device import Device
from litekiln.opencl.driver import Driver, reported
from litekiln.opencl.replay import MAP_READ_AND_WRITE, constants
from litekiln.opencl.replay_h import ffi

_live_programs: weakref.WeakSet[GpuProgram] = weakref.WeakSet()


class GpuProgram(Program):
    """Runs a blueprint, whose kernels are in `built`, through the native function at `replay`."""

    entry: Entry

    def __init__(
        self,
        driver: Driver,
        device: Device,
        blueprint: Blueprint,
        built: cl.Program | None,
        replay: int,
        tables: Sequence[Array],
    ) -> None:
        self.blueprint = blueprint
        self.workloads = [launch.workload for launch in blueprint.launches]
        self.launch_count = len(blueprint.order)
        self.arena_bytes = blueprint.arena_bytes + blueprint.exchange.byte_count
        self.constant_bytes = len(blueprint.constants) + sum(table.nbytes for table in tables)
        self._driver = driver
        self._wider: GpuProgram | None = None
        with reported("allocate memory"):
            self._queue = cl.CommandQueue(driver.context)
            self._allocate(device.shares_host_memory, tables)
            self._kernels = [self._bind(built, launch) for launch in blueprint.launches if built]
        self.state = ffi.new("State *", {"queue": _pointer(self._queue), "process": os.getpid()})
        self._describe_functions()
        self._describe_exchange(device.shares_host_memory)
        self._describe_launches(device.architecture.flush_interval)
        self.entry = Entry(replay, address_of(self.state))
        _live_programs.add(self)
        weakref.finalize(self, _unmap, self.state, self._queue, self._mappable).atexit = False

    def hand_over_on(self, status: int, wider: GpuProgram) -> None:
        """Have `wider` run the first inference that ends with `status`, and all those after it."""
        self._wider = wider
        self.state.wider = wider.state
        self.state.overflow_status = status
        self.arena_bytes += wider.arena_bytes

    def run(self, tensors: Sequence[int], threads: int = 1) -> None:
        status = self.entry.call(tensors, threads)
        if status > 0:
            raise ExecutionError(self.failure(status))
        if status < 0:
            raise BackendUnavailableError(self.failure(status))

    def profile(self, tensors: Sequence[int], threads: int = 1) -> list[float]:
        """Run, and return the device's own time for each workload, without the gaps between launches."""
        if self._wider and self.state.has_overflowed:
            return self._wider.profile(tensors, threads)
        seconds = [0.0] * len(self.workloads)
        with reported("time the launches"):
            events = self._run_with_events(tensors, threads)
            for number, event in zip(self.blueprint.order, events, strict=True):
                seconds[number] += (event.profile.end - event.profile.start) * 1e-9
        return seconds

    def failure(self, status: int) -> str:
        if status == constants.FORKED:
            return "an OpenCL program cannot run in a forked process"
        if self._wider and self.state.has_overflowed:
            return self._wider.failure(status)
        if status == constants.DRIVER_ERROR:
            return f"{self._driver.name} failed with OpenCL error {error_name(self.state.driver_error)}"
        if status == constants.UNFINISHED:
            return f"{self._driver.name} did not finish every kernel; its driver may have stopped one"
        return self.blueprint.statuses.message_of(status)

    def _allocate(self, shares_host_memory: bool, tables: Sequence[Array]) -> None:
        """Make the pools. A device with the host's memory works in the mappable buffer; others copy."""
        context, blueprint, flags = self._driver.context, self.blueprint, cl.mem_flags
        size = blueprint.exchange.byte_count
        self._mappable = cl.Buffer(context, flags.READ_WRITE | flags.ALLOC_HOST_PTR, size)
        exchange = self._mappable if shares_host_memory else cl.Buffer(context, flags.READ_WRITE, size)
        self._pools = {Pool.EXCHANGE: exchange}
        if blueprint.arena_bytes:
            self._pools[Pool.ARENA] = cl.Buffer(context, flags.READ_WRITE, blueprint.arena_bytes)
        if len(blueprint.constants):
            self._constants = self._driver.constants(blueprint.constants)
            self._pools[Pool.CONSTANTS] = self._constants.buffer
        if tables:
            self._tables = self._driver.tables(self._queue, tables)
            self._pools[Pool.TABLES] = self._tables.buffer

    def _bind(self, built: cl.Program, launch: Launch) -> cl.Kernel:
        kernel = cl.Kernel(built, launch.kernel)
        for position, item in enumerate(launch.arguments):
            kernel.set_arg(position, self._pools[item] if isinstance(item, Pool) else np.uint32(item))
        return kernel

    # The native state only points to its arrays, so the program keeps them.

    def _describe_functions(self) -> None:
        for name, field in ffi.typeof("Functions").fields:
            setattr(self.state.opencl, name, ffi.cast(field.type, function_address(name)))

    def _describe_exchange(self, is_mapped: bool) -> None:
        state, exchange = self.state, self.blueprint.exchange
        state.exchange = _pointer(self._pools[Pool.EXCHANGE])
        state.host = _map(state, self._mappable)
        state.is_mapped = is_mapped
        state.exchange_bytes = exchange.byte_count
        state.report_offset = exchange.report_offset
        state.upload_bytes = exchange.report_offset + ffi.sizeof("Report")
        state.download_offset = min([exchange.report_offset, *(copy.offset for copy in exchange.copies_out)])
        state.copies_in = self._copies_in = _native_copies(exchange.copies_in)
        state.copies_out = self._copies_out = _native_copies(exchange.copies_out)
        state.copy_in_count = len(exchange.copies_in)
        state.copy_out_count = len(exchange.copies_out)

    def _describe_launches(self, flush_interval: int) -> None:
        self._launches = ffi.new("Launch[]", self.launch_count)
        group_count = 0
        for position, number in enumerate(self.blueprint.order):
            launch, record = self.blueprint.launches[number], self._launches[position]
            record.kernel = _pointer(self._kernels[number])
            record.item_count = launch.groups * launch.group_size
            record.group_size = launch.group_size
            record.is_flushed = flush_interval > 0 and position % flush_interval == 0
            group_count += launch.groups
        self.state.launches = self._launches
        self.state.launch_count = self.launch_count
        self.state.group_count = group_count % 2**32  # the device's count wraps round too

    def _run_with_events(self, tensors: Sequence[int], threads: int) -> list[cl.Event]:
        """Run on a queue that times its commands, and return each launch's event."""
        properties = cl.command_queue_properties.PROFILING_ENABLE
        queue = cl.CommandQueue(self._driver.context, properties=properties)
        handles = ffi.new("void *[]", self.launch_count)
        try:
            self.state.queue = _pointer(queue)
            for position, launch in enumerate(self._launches):
                launch.event = handles + position
            self.run(tensors, threads)
        finally:
            self.state.queue = _pointer(self._queue)
            for launch in self._launches:
                launch.event = ffi.NULL
            # pyopencl takes the events over, and so releases them after a failure too.
            events = [cl.Event.from_int_ptr(address_of(handle), False) for handle in handles if handle]
        return events


def _pointer(handle: cl.CommandQueue | cl.Buffer | cl.Kernel) -> CData:
    return ffi.cast("void *", handle.int_ptr)


def _native_copies(copies: Sequence[Copy]) -> CData:
    return ffi.new("Copy[]", [copy._asdict() for copy in copies])


# pyopencl would undo a mapping at the address where it began, but each inference may move it.


def _map(state: CData, buffer: cl.Buffer) -> CData:
    error = ffi.new("int32_t *")
    is_blocking, offset = True, 0
    arguments = _pointer(buffer), is_blocking, MAP_READ_AND_WRITE, offset, buffer.size
    mapping = state.opencl.clEnqueueMapBuffer(state.queue, *arguments, 0, ffi.NULL, ffi.NULL, error)
    if error[0] or not mapping:
        reason = error_name(error[0] or constants.CL_MAP_FAILURE)
        raise BackendUnavailableError(f"the OpenCL driver failed to map {buffer.size} bytes: {reason}")
    return mapping


def _unmap(state: CData, queue: cl.CommandQueue, buffer: cl.Buffer) -> None:
    """Undo the mapping of a program that is being freed. Nobody is left to hear of an error."""
    if not state.failure:
        state.opencl.clEnqueueUnmapMemObject(state.queue, _pointer(buffer), state.host, 0, ffi.NULL, ffi.NULL)
        with contextlib.suppress(cl.Error):
            queue.finish()


def _abandon_programs() -> None:
    """Never free the programs that a forked child inherits: even releasing the driver's objects can hang."""
    for program in _live_programs:
        keep_forever(program)


os.register_at_fork(after_in_child=_abandon_programs)

"""The native code that walks a program's schedule and calls its kernels.

Regions write different elements, so results do not depend on the thread count.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from litekiln.kernels.cpu.runtime.functions import (
    CONSTANTS,
    is_set,
    new_record,
    record,
    wall_time,
    write_nanoseconds,
)
from litekiln.kernels.cpu.runtime.pool import holding_pool, pool_functions
from litekiln.kernels.cpu.targets.system import enter_kernel_mode, set_float_mode
from litekiln.kernels.llvm.function import Function, Index, Module, as_value
from litekiln.kernels.llvm.structs import Record
from litekiln.kernels.llvm.values import I32, I64, POINTER, VOID, Value, literal


def write_runtime(architecture: str) -> Module:
    functions = {
        "nanoseconds": write_nanoseconds(),
        "run_nodes": _run_nodes(),
        "run_region": _run_region(),
        "run_images": _run_images(),
        "run_band": _run_band(),
        "run_program": _run_program(architecture),
        **pool_functions(architecture),
    }
    module = Module()
    for name, function in functions.items():
        module.define(f"litekiln_{name}", function)
    return module


def _run_program(architecture: str) -> Function:
    """A program's entry point: see `backend.Entry`."""
    code = Function(I32, [POINTER, POINTER, I32])
    state, tensors, wanted = code.parameters
    program, frame = record(code, "Program", state), new_record(code, "Frame")
    frame.store("program", state)
    frame.store("tensors", tensors)
    frame.store("sharers", 1)
    status = program.load("status")
    code.store(literal(I32, 0), status)
    callers_mode = enter_kernel_mode(code, architecture)
    threads = code.minimum(code.resize(wanted, I64), program.load("most_threads"))
    with holding_pool(code, program.follow("pool"), as_value(threads), frame):
        code.call(
            "litekiln_run_nodes", VOID, program.load("nodes"), program.load("node_count"), frame.pointer
        )
    set_float_mode(code, architecture, callers_mode)
    code.ret(code.load(I32, status))
    return code


def _is_kind(code: Function, node: Record, kind: int) -> Value:
    return code.compare("eq", node.load("kind"), kind)


def _has_failed(code: Function, frame: Record) -> Value:
    return is_set(code, code.load(I32, frame.follow("program").load("status")))


def _flag(code: Function, node: Record) -> Value:
    return code.load(I32, node.load("counter"))


def _run_children(code: Function, node: Record, frame: Record) -> None:
    code.call("litekiln_run_nodes", VOID, node.load("children"), node.load("child_count"), frame.pointer)


@contextmanager
def _calls_of(code: Function, node: Record) -> Iterator[Record]:
    with code.each(0, node.load("call_count")) as number:
        yield node.follow("calls").element(number)


def _call(code: Function, call: Record, begin: Index, end: Index, frame: Record) -> None:
    """Run the call's own items among these, if it has any."""
    begin, end = (
        as_value(code.maximum(begin, call.load("begin"))),
        as_value(code.minimum(end, call.load("end"))),
    )
    with code.when(code.compare("slt", begin, end)):
        code.call(call.load("kernel"), VOID, call.load("arguments"), begin, end, frame.pointer)


@contextmanager
def _profiled(code: Function, node: Record, frame: Record) -> Iterator[None]:
    """Threads that share a loop each add their share of its time, so the profile adds up to the whole."""
    profile, started = frame.follow("program").load("profile"), code.stack(8)
    with code.when(is_set(code, profile)):
        code.store(wall_time(code), started)
    yield
    with code.when(is_set(code, profile)):
        elapsed = code.binary("sub", wall_time(code), code.load(I64, started))
        share = code.binary("udiv", elapsed, frame.load("sharers"))
        code.atomic_update("add", code.offset(profile, node.load("workload"), 8), share)


def _threads_for(code: Function, node: Record, frame: Record) -> Value:
    def shared() -> list[Value]:
        return [as_value(code.minimum(node.load("most_threads"), frame.follow("pool").load("threads")))]

    return code.choose(is_set(code, frame.load("pool")), shared, lambda: [as_value(1)])[0]


def _run_nodes() -> Function:
    """(nodes, their count, frame)"""
    code = Function(VOID, [POINTER, I64, POINTER])
    nodes, count, frame = code.parameters[0], code.parameters[1], record(code, "Frame", code.parameters[2])
    with code.each(0, count) as number:
        with code.when(_has_failed(code, frame)):  # so that no state is stored, and no loop goes on for ever
            code.ret()
        node = record(code, "Node", nodes).element(number)
        threads = _threads_for(code, node, frame)
        is_step = _is_kind(code, node, CONSTANTS.RUN)
        with code.when(is_step), _profiled(code, node, frame):
            _run_step(code, node, frame, threads)
        with code.when(code.binary("xor", is_step, True)):
            _run_loop(code, node, frame, threads)
    return code


def _run_step(code: Function, node: Record, frame: Record, threads: Value) -> None:
    with code.when(code.compare("eq", threads, 1)), _calls_of(code, node) as call:
        _call(code, call, call.load("begin"), call.load("end"), frame)
    with code.when(code.compare("ne", threads, 1)):
        code.call("litekiln_share", VOID, node.pointer, frame.pointer, as_value(0), threads)


def _run_loop(code: Function, node: Record, frame: Record, threads: Value) -> None:
    count = node.load("count")
    with code.when(_is_kind(code, node, CONSTANTS.REPEAT)), code.loop(0, count) as loop:
        code.store(code.resize(as_value(loop.index), I32), node.load("counter"))
        _run_children(code, node, frame)
    with code.when(_is_kind(code, node, CONSTANTS.WHILE)), code.forever() as done:
        code.leave_if(code.compare("eq", _flag(code, node), 0), done)
        code.leave_if(_has_failed(code, frame), done)
        _run_children(code, node, frame)
    with code.when(_is_kind(code, node, CONSTANTS.IF)), code.when(code.compare("ne", _flag(code, node), 0)):
        _run_children(code, node, frame)
    with code.when(_is_kind(code, node, CONSTANTS.BANDS)):
        with code.when(code.compare("eq", threads, 1)):
            frame.store("reached", -1)
            code.call(
                "litekiln_run_region", VOID, node.pointer, frame.pointer, count, as_value(0), as_value(1)
            )
        with code.when(code.compare("ne", threads, 1)):
            code.call("litekiln_share", VOID, node.pointer, frame.pointer, count, threads)
    with code.when(_is_kind(code, node, CONSTANTS.IMAGES)):
        _run_batch(code, node, frame)


def _run_batch(code: Function, node: Record, frame: Record) -> None:
    """Threads take whole images while there is one for each. They share each layer of those left over."""

    def shared() -> list[Value]:
        threads = frame.follow("pool").load("threads")
        extent = code.binary("sub", count, code.binary("urem", count, threads))
        extent = code.select(code.compare("eq", threads, 1), as_value(0), extent)
        with code.when(is_set(code, extent)):
            code.call("litekiln_share", VOID, node.pointer, frame.pointer, extent, threads)
        return [extent]

    count = node.load("count")
    (done,) = code.choose(is_set(code, frame.load("pool")), shared, lambda: [as_value(0)])
    code.call("litekiln_run_images", VOID, node.pointer, frame.pointer, done, count)


def _run_images() -> Function:
    """(node, frame, first group, stop)"""
    code = Function(VOID, [POINTER, POINTER, I64, I64])
    node, first, stop = record(code, "Node", code.parameters[0]), *code.parameters[2:]
    frame = new_record(code, "Frame", record(code, "Frame", code.parameters[1]))
    frame.store("image_offset", frame.load("thread_offset"))
    with code.each(first, stop) as image:
        frame.store("image", as_value(image))
        _run_children(code, node, frame)
    return code


def _run_region() -> Function:
    """(node, frame, the extent of a loop, region, regions)"""
    code = Function(VOID, [POINTER, POINTER, I64, I64, I64])
    node, frame = record(code, "Node", code.parameters[0]), record(code, "Frame", code.parameters[1])
    extent, region, regions = code.parameters[2:]

    def share_of(total: Value) -> list[Value]:
        ends = region, code.binary("add", region, 1)
        return [code.binary("udiv", code.binary("mul", total, end), regions) for end in ends]

    with code.when(_is_kind(code, node, CONSTANTS.RUN)), _calls_of(code, node) as call:
        begin, end = share_of(call.load("total"))
        _call(code, call, begin, end, frame)
    with code.when(_is_kind(code, node, CONSTANTS.IMAGES)):
        code.call("litekiln_run_images", VOID, node.pointer, frame.pointer, *share_of(extent))
    with code.when(_is_kind(code, node, CONSTANTS.BANDS)):
        begin, end = share_of(extent)
        with code.when(code.compare("slt", begin, end)):
            _run_bands(code, node, frame, begin, end)
    return code


def _run_bands(code: Function, node: Record, frame: Record, begin: Value, end: Value) -> None:
    """A thread that has just done the items before these goes straight on. Any other warms up first."""

    def run(start: Value, stop: Value) -> None:
        with code.chunks(start, stop, node.load("band")) as band:
            code.call("litekiln_run_band", VOID, node.pointer, frame.pointer, *map(as_value, band))

    with code.when(code.compare("ne", frame.load("reached"), begin)):
        frame.store("origin", begin)
        with code.when(is_set(code, node.load("warm_up"))):
            run(code.binary("sub", begin, node.load("warm_up")), begin)
    run(begin, end)
    frame.store("reached", end)


def _run_band() -> Function:
    """(node, frame, first item, stop): take each step of a chain as far as these items need."""
    code = Function(VOID, [POINTER, POINTER, I64, I64])
    node, frame = record(code, "Node", code.parameters[0]), record(code, "Frame", code.parameters[1])
    first, stop = code.parameters[2:]
    frame.store("band", first)
    with code.loop(0, node.load("child_count")) as number:
        step = node.follow("children").element(number.index)
        with _profiled(code, step, frame), _calls_of(code, step) as call:

            def paced(item: Value, field: str) -> Value:
                return code.binary("add", code.binary("mul", item, call.load("rate")), call.load(field))

            begin = code.maximum(paced(first, "lead"), paced(frame.load("origin"), "lag"))
            _call(code, call, begin, paced(stop, "lead"), frame)
    return code

"""The thread pool that the whole process shares.

Each thread has a counter of its own regions of a job. It takes those in order, so that from layer to layer
it reads mostly what it wrote itself, and then takes what the others have left. The caller waits only for
regions that have been taken, and never for a thread that is asleep, slow to start or lost in a fork.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from litekiln.kernels.cpu.runtime import stalls
from litekiln.kernels.cpu.runtime.functions import is_set, new_record, record, wall_time
from litekiln.kernels.cpu.targets.system import enter_kernel_mode, futex_call_number, relax
from litekiln.kernels.llvm.function import Function, Index, as_value
from litekiln.kernels.llvm.structs import Record
from litekiln.kernels.llvm.values import I1, I32, I64, POINTER, VOID, Value, literal, zero

_SPIN_NANOSECONDS = 200_000  # long enough to bridge back-to-back inferences
_SPINS_BETWEEN_LOOKS = 256
_MOST_REGIONS_PER_THREAD = 8
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129  # the private forms
_ZERO, _ONE = literal(I32, 0), literal(I32, 1)


def pool_functions(architecture: str) -> dict[str, Function]:
    return {
        "take_pool": _take_pool(),
        "work": _work(architecture),
        "take_regions": _take_regions(),
        "share": _share(architecture),
        "charge": stalls.write_charge(),
    }


@contextmanager
def holding_pool(code: Function, pool: Record, wanted: Value, frame: Record) -> Iterator[None]:
    """Inside, `frame` has the pool, unless one thread is wanted or another caller has it."""
    stopwatch = stalls.CallerStopwatch(code, pool)
    with code.when(code.compare("sgt", wanted, 1)):
        frame.store("pool", code.call("litekiln_take_pool", POINTER, pool.pointer, wanted))
    with code.when(is_set(code, frame.load("pool"))):
        stopwatch.start()
    yield
    with code.when(is_set(code, frame.load("pool"))):
        stopwatch.stop()
        code.atomic_store(as_value(0), pool.address("in_use"))


def _take_pool() -> Function:
    """(pool, threads wanted) -> the pool, or NULL if the caller is to run alone"""
    code = Function(POINTER, [POINTER, I64])
    pool, wanted = record(code, "Pool", code.parameters[0]), code.parameters[1]
    with code.when(is_set(code, code.atomic_update("xchg", pool.address("in_use"), as_value(1)))):
        code.ret(zero(POINTER))
    wanted = as_value(code.minimum(wanted, pool.load("most_threads")))
    _start_workers(code, pool, wanted)
    pool.store("threads", 1)
    now = wall_time(code)
    with code.forever() as enough:
        following = pool.load("threads")
        code.leave_if(code.compare("sge", following, wanted), enough)
        code.leave_if(code.compare("sgt", following, pool.load("workers")), enough)
        code.leave_if(stalls.is_resting(code, pool, following, now), enough)
        pool.store("threads", code.binary("add", following, 1))
    with code.when(code.compare("eq", pool.load("threads"), 1)):
        code.atomic_store(as_value(0), pool.address("in_use"))
        code.ret(zero(POINTER))
    code.ret(pool.pointer)
    return code


def _start_workers(code: Function, pool: Record, wanted: Value) -> None:
    """If no more threads can be had, the pool makes do with those that it has."""
    thread, work = code.stack(8), Value(POINTER, "@litekiln_work")
    with code.forever() as enough:
        index = code.binary("add", pool.load("workers"), 1)
        code.leave_if(code.compare("sge", index, wanted), enough)
        slot = pool.member("slots", index)
        slot.store("pool", pool.pointer)
        slot.store("index", index)
        code.leave_if(
            is_set(code, code.call("pthread_create", I32, thread, zero(POINTER), work, slot.pointer)), enough
        )
        clock = pool.member("accounts", index).address("clock")
        code.call("pthread_getcpuclockid", I32, code.load(I64, thread), clock)
        pool.store("workers", index)


def _has_regions(code: Function, slot: Record, ordering: str = "acquire") -> Value:
    return code.compare("sgt", code.atomic_load(I32, slot.address("left"), ordering), 0)


def _futex(code: Function, architecture: str, slot: Record, operation: int) -> None:
    """Wait while the slot's `asleep` is 1, or wake one waiter."""
    arguments = slot.address("asleep"), as_value(operation), as_value(1), zero(POINTER)
    code.call("syscall", I64, as_value(futex_call_number(architecture)), *arguments)


def _work(architecture: str) -> Function:
    """A worker thread."""
    code = Function(POINTER, [POINTER])
    slot, frame = record(code, "Slot", code.parameters[0]), new_record(code, "Frame")
    pool, index = slot.follow("pool"), slot.load("index")
    enter_kernel_mode(code, architecture)
    with code.forever():
        _wait_for_regions(code, architecture, slot)
        parts = code.call("litekiln_take_regions", I64, slot.pointer, frame.pointer, index, index)
        _help_others(code, pool, frame, index, parts)
    return code


def _wait_for_regions(code: Function, architecture: str, slot: Record) -> None:
    with code.forever() as posted:
        _spin_until_posted(code, architecture, slot, posted)
        # Whoever wakes it clears the very word that it waits on, so no wake-up can be lost.
        code.atomic_update("xchg", slot.address("asleep"), _ONE)
        with code.when(code.binary("xor", _has_regions(code, slot, "seq_cst"), True)):
            _futex(code, architecture, slot, _FUTEX_WAIT)
        code.atomic_store(_ZERO, slot.address("asleep"))


def _spin_until_posted(code: Function, architecture: str, slot: Record, posted: str) -> None:
    def spin() -> None:
        with code.loop(0, _SPINS_BETWEEN_LOOKS):
            code.leave_if(_has_regions(code, slot), posted)
            relax(code, architecture)

    spin()
    deadline = code.binary("add", wall_time(code), _SPIN_NANOSECONDS)
    with code.forever() as tired:
        spin()
        code.leave_if(code.compare("sgt", wall_time(code), deadline), tired)


def _help_others(code: Function, pool: Record, frame: Record, thread: Index, parts: Value) -> None:
    with code.each(1, parts) as distance:
        part = code.binary("urem", as_value(code.linear(thread, (distance, 1))), parts)
        other = pool.member("slots", part)
        code.call("litekiln_take_regions", I64, other.pointer, frame.pointer, part, as_value(thread))


def _take_regions() -> Function:
    """(slot, the thread's frame, the slot's part, thread) -> how many slots are worth a look afterwards

    A thread may come late, and find the slot in use for a later job. So it reads the job only once it has
    taken a region.
    """
    code = Function(I64, [POINTER, POINTER, I64, I64])
    slot, frame = record(code, "Slot", code.parameters[0]), record(code, "Frame", code.parameters[1])
    part, thread, worth_a_look = *code.parameters[2:], code.stack(8)
    code.store(as_value(0), worth_a_look)
    with code.forever() as empty:
        code.leave_if(code.binary("xor", _has_regions(code, slot), True), empty)
        left = code.resize(code.atomic_update("sub", slot.address("left"), _ONE), I64)
        code.leave_if(code.compare("sle", left, 0), empty)
        code.atomic_store(code.resize(thread, I32), slot.address("holder"), "monotonic")
        parts, each, extent = (code.resize(slot.load(field), I64) for field in ("parts", "regions", "extent"))
        code.store(code.select(code.compare("sgt", each, 1), parts, as_value(0)), worth_a_look)
        _join_job(code, slot, frame, thread, parts)
        region = code.binary("sub", code.binary("mul", code.binary("add", part, 1), each), left)
        regions = code.binary("mul", parts, each)
        code.call("litekiln_run_region", VOID, slot.load("node"), frame.pointer, extent, region, regions)
        code.atomic_update("add", slot.address("done"), _ONE)
        code.leave_if(code.compare("eq", left, 1), empty)
    code.ret(code.load(I64, worth_a_look))
    return code


def _join_job(code: Function, slot: Record, frame: Record, thread: Value, parts: Value) -> None:
    """Only the caller hands out the layers of an image, so `image_offset` stays at its zero."""
    with code.when(code.compare("ne", frame.load("job"), slot.load("serial"))):
        frame.store("job", slot.load("serial"))
        frame.store("reached", -1)
        frame.store("program", slot.load("program"))
        frame.store("tensors", slot.load("tensors"))
        frame.store("image", code.resize(slot.load("image"), I64))
        frame.store("thread_offset", code.binary("mul", thread, slot.follow("program").load("thread_bytes")))
        frame.store("sharers", parts)


def _share(architecture: str) -> Function:
    """(node, the caller's frame, the extent of a loop, threads): run a node on several threads."""
    code = Function(VOID, [POINTER, POINTER, I64, I64])
    node, outer = record(code, "Node", code.parameters[0]), record(code, "Frame", code.parameters[1])
    extent, parts = code.parameters[2:]
    pool, frame = outer.follow("pool"), new_record(code, "Frame")
    serial = code.binary("add", pool.load("serial"), 1)
    pool.store("serial", serial)
    each = code.binary("udiv", node.load("most_regions"), parts)
    each = as_value(code.maximum(code.minimum(each, _MOST_REGIONS_PER_THREAD), 1))
    narrow = {"parts": parts, "regions": each, "extent": extent, "image": outer.load("image")}
    job = {name: code.resize(value, I32) for name, value in narrow.items()}
    job |= {
        "serial": serial,
        "node": node.pointer,
        "program": outer.load("program"),
        "tensors": outer.load("tensors"),
    }
    with code.loop(0, parts) as loop:  # the workers' first, since theirs take longest to arrive
        _post(code, architecture, pool.member("slots", code.linear(-1, (parts, 1), (loop.index, -1))), job)
    code.call("litekiln_take_regions", I64, pool.address("slots"), frame.pointer, as_value(0), as_value(0))
    _help_others(code, pool, frame, 0, parts)
    with code.loop(0, parts) as loop:
        _wait_until_done(code, architecture, pool, pool.member("slots", loop.index), job["regions"])
    return code


def _post(code: Function, architecture: str, slot: Record, job: dict[str, Value]) -> None:
    slot.store("done", 0)
    for field, value in job.items():
        slot.store(field, value)
    code.atomic_update("xchg", slot.address("left"), job["regions"])
    with (
        code.when(is_set(code, code.atomic_load(I32, slot.address("asleep"), "seq_cst"))),
        code.when(is_set(code, code.atomic_update("xchg", slot.address("asleep"), _ZERO))),
    ):
        _futex(code, architecture, slot, _FUTEX_WAKE)


def _wait_until_done(code: Function, architecture: str, pool: Record, slot: Record, regions: Value) -> None:
    def spin(finished: str) -> None:
        with code.loop(0, 4 * _SPINS_BETWEEN_LOOKS):
            code.leave_if(code.compare("eq", code.atomic_load(I32, slot.address("done")), regions), finished)
            relax(code, architecture)

    with code.forever() as at_once:
        spin(at_once)
        holder = code.resize(code.atomic_load(I32, slot.address("holder"), "monotonic"), I64)
        with stalls.timing_wait(code, pool, holder), code.forever() as at_last:
            code.call("sched_yield", I32)  # the worker may be waiting for this very core
            spin(at_last)
        code.leave_if(literal(I1, True), at_once)

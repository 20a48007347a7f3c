"""The native code that runs a program's steps, and the thread pool that the whole process shares.

The caller posts a part of each step to every worker, runs its own, and then takes back any part that
nobody has started. So it never waits for a thread that is asleep, busy elsewhere or lost in a fork.
Parts write different elements, so results do not depend on the thread count.
"""

from __future__ import annotations

import platform

from litekiln.kernels.cpu.runtime.abi import MOST_THREADS, SLOT_BYTES, Call, Header, Patch, Slot, Step
from litekiln.kernels.llvm.function import Function, Index, Module, as_value
from litekiln.kernels.llvm.values import I32, I64, POINTER, VOID, Value, literal, zero

_SPIN_NANOSECONDS = 200_000  # long enough to bridge back-to-back inferences
_SPINS_BETWEEN_LOOKS = 256
_CLOCK_MONOTONIC = 1
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129  # the private forms
_FUTEX_CALLS = {"x86_64": 202, "aarch64": 98}  # the second is also that of newer architectures
_ZERO, _ONE = literal(I64, 0), literal(I64, 1)


def write_runtime() -> Module:
    module = Module()
    for write in (_nanoseconds, _run_part, _work, _take_pool, _run_shared, _run_program):
        module.define("litekiln" + write.__name__, write())
    return module


def _nanoseconds() -> Function:
    code = Function(I64, [])
    time = code.stack(16)
    code.call("clock_gettime", I32, literal(I32, _CLOCK_MONOTONIC), time)
    code.give(as_value(code.linear(code.load(I64, time, 8), (code.load(I64, time), 10**9))))
    return code


def _relax(code: Function) -> None:
    if platform.machine() == "x86_64":
        code.call("llvm.x86.sse2.pause", VOID)
    elif platform.machine() == "aarch64":
        code.call("llvm.aarch64.hint", VOID, literal(I32, 1))  # yield


def _futex(code: Function, slot: Value, operation: int, value: int) -> None:
    number = _FUTEX_CALLS.get(platform.machine(), _FUTEX_CALLS["aarch64"])
    arguments = literal(I64, operation), literal(I64, value), zero(POINTER)
    code.call("syscall", I64, literal(I64, number), code.offset(slot, Slot.POSTED), *arguments)


def _is_set(code: Function, slot: Value, field: Slot, ordering: str = "acquire") -> Value:
    return code.compare("ne", code.atomic_load(I64, code.offset(slot, field), ordering), 0)


def _swap(code: Function, slot: Value, field: Slot, value: Value) -> Value:
    """Whether the field was set."""
    return code.compare("ne", code.atomic_update("xchg", code.offset(slot, field), value), 0)


def _run_part() -> Function:
    code = Function(VOID, [POINTER, I64, I64])
    step, part, parts = code.parameters
    calls = code.load(POINTER, step, Step.TASKS)
    with code.each(0, code.load(I64, step, Step.TASK_COUNT)) as number:
        call = code.offset(calls, number, Call.SIZE)
        kernel, arguments = (code.load(POINTER, call, field) for field in (Call.KERNEL, Call.ARGUMENTS))
        begin, end, total = (code.load(I64, call, field) for field in (Call.BEGIN, Call.END, Call.TOTAL))
        with code.when(code.compare("eq", parts, 1)):
            code.call(kernel, VOID, arguments, begin, end, part)
        with code.when(code.compare("ne", parts, 1)):
            first, stop = (
                code.binary("udiv", code.binary("mul", total, share), parts)
                for share in (part, code.binary("add", part, 1))
            )
            first, stop = code.generic("smax", first, begin), code.generic("smin", stop, end)
            with code.when(code.compare("slt", first, stop)):
                code.call(kernel, VOID, arguments, first, stop, part)
    return code


def _run_slot(code: Function, slot: Value) -> None:
    parts = code.load(I64, slot, Slot.PART), code.load(I64, slot, Slot.PARTS)
    code.call("litekiln_run_part", VOID, code.load(POINTER, slot, Slot.STEP), *parts)


def _work() -> Function:
    """A worker thread."""
    code = Function(POINTER, [POINTER])
    (slot,) = code.parameters
    with code.forever():
        with code.forever() as awake:
            _spin_until_posted(code, slot, awake)
            _swap(code, slot, Slot.ASLEEP, _ONE)
            _futex(code, slot, _FUTEX_WAIT, 0)
            _swap(code, slot, Slot.ASLEEP, _ZERO)
        with code.when(_swap(code, slot, Slot.POSTED, _ZERO)):
            _run_slot(code, slot)
            code.atomic_store(_ONE, code.offset(slot, Slot.FINISHED))
    return code


def _spin_until_posted(code: Function, slot: Value, posted: str) -> None:
    def spin() -> None:
        with code.loop(0, _SPINS_BETWEEN_LOOKS):
            code.leave_if(_is_set(code, slot, Slot.POSTED), posted)
            _relax(code)

    spin()
    deadline = code.binary("add", code.call("litekiln_nanoseconds", I64), _SPIN_NANOSECONDS)
    with code.forever() as tired:
        spin()
        code.leave_if(code.compare("sgt", code.call("litekiln_nanoseconds", I64), deadline), tired)


def _take_pool() -> Function:
    """(pool, threads wanted) -> threads to be had. If that is more than one, the caller has the pool."""
    code = Function(I64, [POINTER, I64])
    pool, wanted = code.parameters
    with code.when(_swap(code, pool, Slot.IN_USE, _ONE)):
        code.give(_ONE)
    wanted, thread = code.generic("smin", wanted, literal(I64, MOST_THREADS)), code.stack(8)
    with code.forever() as enough:
        following = code.binary("add", code.load(I64, pool, Slot.WORKERS), 1)
        code.leave_if(code.compare("sge", following, wanted), enough)
        work, slot = Value(POINTER, "@litekiln_work"), code.offset(pool, following, SLOT_BYTES)
        # If no thread can be had, the caller will take its parts back.
        code.leave_if(
            code.compare("ne", code.call("pthread_create", I32, thread, zero(POINTER), work, slot), 0), enough
        )
        code.store(following, pool, Slot.WORKERS)
    code.give(wanted)
    return code


def _run_shared() -> Function:
    code = Function(VOID, [POINTER, POINTER, I64])
    pool, step, parts = code.parameters
    with code.loop(1, parts) as loop:
        _post(code, code.offset(pool, loop.index, SLOT_BYTES), step, loop.index, parts)
    code.call("litekiln_run_part", VOID, step, _ZERO, parts)
    with code.loop(1, parts) as loop:
        slot = code.offset(pool, loop.index, SLOT_BYTES)
        with code.when(_is_set(code, slot, Slot.POSTED)), code.when(_swap(code, slot, Slot.POSTED, _ZERO)):
            _run_slot(code, slot)
            code.store(_ONE, slot, Slot.FINISHED)
    with code.loop(1, parts) as loop, code.forever() as finished:
        with code.loop(0, 4 * _SPINS_BETWEEN_LOOKS):
            code.leave_if(_is_set(code, code.offset(pool, loop.index, SLOT_BYTES), Slot.FINISHED), finished)
            _relax(code)
        code.call("sched_yield", I32)  # the worker may be waiting for this very core
    return code


def _post(code: Function, slot: Value, step: Value, part: Index, parts: Value) -> None:
    for field, value in (
        (Slot.FINISHED, _ZERO),
        (Slot.STEP, step),
        (Slot.PART, as_value(part)),
        (Slot.PARTS, parts),
    ):
        code.store(value, slot, field)
    _swap(code, slot, Slot.POSTED, _ONE)
    with (
        code.when(_is_set(code, slot, Slot.ASLEEP, "seq_cst")),
        code.when(_swap(code, slot, Slot.ASLEEP, _ZERO)),
    ):
        _futex(code, slot, _FUTEX_WAKE, 1)


def _run_program() -> Function:
    """A program's entry point: see `backend.Entry`."""
    code = Function(I32, [POINTER, POINTER, I32])
    header, tensors, wanted = code.parameters
    pool, status, patches = (
        code.load(POINTER, header, field) for field in (Header.POOL, Header.STATUS, Header.PATCHES)
    )
    with code.each(0, code.load(I64, header, Header.PATCH_COUNT)) as number:
        patch = code.offset(patches, number, Patch.SIZE)
        address = code.load(POINTER, code.offset(tensors, code.load(I64, patch, Patch.TENSOR), 8))
        code.store(address, code.load(POINTER, patch, Patch.ARGUMENT))
    code.store(literal(I32, 0), status)
    threads = code.stack(8)
    code.store(_ONE, threads)
    with code.when(code.compare("sgt", wanted, 1)):
        code.store(code.call("litekiln_take_pool", I64, pool, code.resize(wanted, I64)), threads)
    _run_steps(code, header, pool, code.load(I64, threads))
    with code.when(code.compare("sgt", code.load(I64, threads), 1)):
        code.atomic_store(_ZERO, code.offset(pool, Slot.IN_USE))
    code.give(code.load(I32, status))
    return code


def _run_steps(code: Function, header: Value, pool: Value, threads: Value) -> None:
    steps, profile = code.load(POINTER, header, Header.STEPS), code.load(POINTER, header, Header.PROFILE)
    count, position = code.load(I64, header, Header.STEP_COUNT), code.stack(8)
    code.store(_ZERO, position)
    with code.forever() as done:
        number = code.load(I64, position)
        code.leave_if(code.compare("eq", number, count), done)
        code.store(code.binary("add", number, 1), position)
        step = code.offset(steps, number, Step.SIZE)
        parts = code.generic("smin", threads, code.load(I64, step, Step.MOST_PARTS))
        parts = code.select(_is_wanted(code, step), parts, _ZERO)
        _add_time(code, profile, number, "sub")
        with code.when(code.compare("eq", parts, 1)):
            code.call("litekiln_run_part", VOID, step, _ZERO, _ONE)
        with code.when(code.compare("sgt", parts, 1)):
            code.call("litekiln_run_shared", VOID, pool, step, parts)
        _add_time(code, profile, number, "add")
        counter = code.load(POINTER, step, Step.COUNTER)
        with code.when(code.compare("ne", counter, zero(POINTER))):
            rounds = code.binary("add", code.load(I32, counter), 1)
            code.store(rounds, counter)
            with code.when(code.compare("slt", code.resize(rounds, I64), code.load(I64, step, Step.ROUNDS))):
                code.store(code.binary("sub", number, code.load(I64, step, Step.BODY_STEPS)), position)


def _is_wanted(code: Function, step: Value) -> Value:
    """A step with a trigger runs only if that is set, and clears it."""
    trigger, is_wanted = code.load(POINTER, step, Step.TRIGGER), code.stack(4)
    code.store(literal(I32, 1), is_wanted)
    with code.when(code.compare("ne", trigger, zero(POINTER))):
        code.store(code.load(I32, trigger), is_wanted)
        code.store(literal(I32, 0), trigger)
    return code.compare("ne", code.load(I32, is_wanted), 0)


def _add_time(code: Function, profile: Value, number: Value, opcode: str) -> None:
    with code.when(code.compare("ne", profile, zero(POINTER))):
        entry = code.offset(profile, number, 8)
        code.store(code.binary(opcode, code.load(I64, entry), code.call("litekiln_nanoseconds", I64)), entry)

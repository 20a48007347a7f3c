"""The native code that prepares a general program for new sizes: see `backend.Entry.resize`."""

from __future__ import annotations

import mmap

from litekiln.kernels.cpu.runtime.functions import is_set, record
from litekiln.kernels.host import MAP_NORESERVE
from litekiln.kernels.llvm.function import Function, Module, as_value
from litekiln.kernels.llvm.structs import Record
from litekiln.kernels.llvm.values import I32, I64, POINTER, Value, literal, zero
from litekiln.kernels.size_code import write_size_interpreter

_MREMAP_MAYMOVE = 1


def write_resize() -> Module:
    module = Module()
    module.define("litekiln_run_size_code", write_size_interpreter())
    module.define("litekiln_resize", _resize())
    return module


def _resize() -> Function:
    code = Function(I32, [POINTER, POINTER])
    program, given = record(code, "Program", code.parameters[0]), code.parameters[1]
    sizing = program.follow("sizing")
    registers, free_count = sizing.load("registers"), sizing.load("free_count")
    with code.loop(0, free_count) as free:
        size, known = (code.load(I64, code.offset(array, free.index, 8)) for array in (given, registers))
        with code.when(code.compare("ne", size, known)):
            sizing.store("is_ready", 0)
        code.store(size, code.offset(registers, free.index, 8))
    with code.when(is_set(code, sizing.load("is_ready"))):
        code.ret(literal(I32, 0))
    instructions = sizing.load("instructions"), sizing.load("instruction_count")
    with code.when(
        is_set(code, code.call("litekiln_run_size_code", I32, *instructions, registers, free_count))
    ):
        code.ret(literal(I32, 1))
    _grow_arena(code, sizing)
    _write_updates(code, sizing)
    with code.each(0, sizing.load("table_count")) as number:
        _fill_table(code, sizing.follow("tables").element(number))
    sizing.store("is_ready", 1)
    code.ret(literal(I32, 0))
    return code


def _register(code: Function, sizing: Record, number: Value) -> Value:
    return code.load(I64, code.offset(sizing.load("registers"), number, 8))


def _grow_arena(code: Function, sizing: Record) -> None:
    """Pages cost nothing until they are touched, and those that have been stay with the arena as it grows."""
    shared, each = (_register(code, sizing, sizing.load(name)) for name in ("shared_bytes", "thread_bytes"))
    threads_bytes = code.binary("mul", each, sizing.load("threads"))
    wanted = code.binary("add", code.binary("add", shared, threads_bytes), sizing.load("slack_bytes"))
    arena, capacity = sizing.load("arena"), sizing.load("capacity")

    def remapped() -> list[Value]:
        return [code.call("mremap", POINTER, arena, capacity, wanted, literal(I32, _MREMAP_MAYMOVE))]

    def mapped() -> list[Value]:
        numbers = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE, -1
        flags = (literal(I32, number) for number in numbers)
        return [code.call("mmap", POINTER, zero(POINTER), wanted, *flags, as_value(0))]

    with code.when(code.compare("sgt", wanted, capacity)):
        (grown,) = code.choose(is_set(code, arena), remapped, mapped)
        with code.when(code.compare("eq", code.convert("ptrtoint", grown, I64), -1)):
            code.ret(literal(I32, 1))
        sizing.store("arena", grown)
        sizing.store("capacity", wanted)


def _write_updates(code: Function, sizing: Record) -> None:
    arena = code.convert("ptrtoint", sizing.load("arena"), I64)
    with code.each(0, sizing.load("update_count")) as number:
        update = sizing.follow("updates").element(number)
        base = code.select(is_set(code, update.load("is_in_arena")), arena, as_value(0))
        code.store(
            code.binary("add", base, _register(code, sizing, update.load("value"))), update.load("field")
        )


def _fill_table(code: Function, table: Record) -> None:
    count, template = table.load("count"), table.load("template")
    pitches = [code.resize(table.load(name), I32) for name in ("plane_bytes", "row_bytes")]
    with code.loop(0, count) as entry:
        value, *factors = (
            code.load(I32, code.offset(template, entry.index, 12), 4 * part) for part in range(3)
        )
        for factor, pitch in zip(factors, pitches, strict=True):
            value = code.binary("add", value, code.binary("mul", factor, pitch))
        code.store(value, code.offset(table.load("entries"), entry.index, 4))

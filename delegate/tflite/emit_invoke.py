"""Writes the code of the native `invoke`, which `fast_invoke.py` describes."""

from __future__ import annotations

from collections.abc import Callable

from litekiln.kernels.llvm.function import Function, Module
from litekiln.kernels.llvm.structs import Record
from litekiln.kernels.llvm.values import I32, I64, POINTER, Value, literal, zero
from litekiln.tflite import abi, fast_invoke_h

_NOT_RUN = literal(I32, 0)  # the status that asks Python to run the inference


def emit_invoke() -> Module:
    """A module with `int invoke(TfLiteContext *, TfLiteNode *)`."""
    code = Function(I32, (POINTER, POINTER))
    context = Record(code, abi.ffi.typeof("TfLiteContext"), code.parameters[0])
    node = Record(code, abi.ffi.typeof("TfLiteNode"), code.parameters[1])
    dispatcher = Record(code, fast_invoke_h.ffi.typeof("Dispatcher"), node.load("user_data"))

    def finish_if(condition: Value, status: Value = _NOT_RUN) -> None:
        with code.when(condition):
            code.ret(code.call(dispatcher.load("finish"), I32, context.pointer, node.pointer, status))

    with code.when(_is_null(code, dispatcher.pointer)):  # `init` failed
        code.ret(literal(I32, abi.constants.STATUS_ERROR))
    fast_path = dispatcher.follow("fast_path")
    finish_if(_is_null(code, fast_path.pointer))
    addresses = _gather_addresses(code, context, fast_path, finish_if)
    threads = code.generic("smax", context.load("thread_count"), dispatcher.load("least_threads"))
    threads = code.generic("smin", threads, dispatcher.load("most_threads"))
    status = code.call(fast_path.load("function"), I32, fast_path.load("state"), addresses, threads)
    finish_if(code.compare("ne", status, 0), status)
    code.ret(status)
    module = Module()
    module.define("invoke", code)
    return module


def _gather_addresses(
    code: Function, context: Record, fast_path: Record, finish_if: Callable[[Value], None]
) -> Value:
    """Check every guard, and return the array of the arguments' addresses."""
    tensors, guards = context.follow("tensors"), fast_path.follow("guards")
    addresses = fast_path.load("addresses")
    with code.each(0, fast_path.load("guard_count")) as position:
        guard = guards.element(position)
        tensor = Record(code, tensors.struct, code.offset(tensors.pointer, guard.load("tensor_offset")))
        dims = tensor.follow("dims")
        expected = Record(code, dims.struct, guard.load("dims"))
        rank = expected.load("size")
        finish_if(code.compare("ne", dims.load("size"), rank))
        with code.each(0, code.resize(rank, I64)) as axis:
            finish_if(code.compare("ne", dims.load("data", axis), expected.load("data", axis)))
        code.store(tensor.load("data"), code.offset(addresses, position, 8))
    with code.each(0, fast_path.load("argument_count")) as position:
        finish_if(_is_null(code, code.load(POINTER, code.offset(addresses, position, 8))))
    return addresses


def _is_null(code: Function, pointer: Value) -> Value:
    return code.compare("eq", pointer, zero(POINTER))

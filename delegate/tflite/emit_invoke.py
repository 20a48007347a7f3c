"""Writes the code of the native `prepare` and `invoke`, which `fast_invoke.py` describes.

The functions that answer a question, or may fail, return 1 or 0.
"""

from __future__ import annotations

from litekiln.kernels.llvm.function import Function, Module, as_value
from litekiln.kernels.llvm.structs import Record
from litekiln.kernels.llvm.values import I32, I64, POINTER, Value, literal, zero
from litekiln.tflite import abi, fast_invoke_h
from litekiln.tflite.abi import constants

YES, NO = literal(I32, 1), literal(I32, 0)
_NOT_RUN = literal(I32, 0)  # the status that asks Python to run the inference
_INT_BYTES = 4


def emit_node_functions() -> Module:
    """A module with `prepare` and `invoke`, which are both `int (TfLiteContext *, TfLiteNode *)`."""
    module = Module()
    for write in (_has_dims, _inputs_match, _is_ready, _resize, _publish, _select, _prepare, _invoke):
        module.define(write.__name__.removeprefix("_"), write())
    return module


def tensor_at(code: Function, context: Value, offset: Value) -> Record:
    """The tensor that lies this many bytes into the context's array."""
    tensors = _abi(code, "TfLiteContext", context).load("tensors")
    return _abi(code, "TfLiteTensor", code.offset(tensors, offset))


def refuse_if(code: Function, condition: Value) -> None:
    with code.when(condition):
        code.ret(NO)


def refuse_unless_folded(code: Function, tensor: Record) -> None:
    refuse_if(code, code.compare("ne", tensor.load("allocation_type"), constants.ALLOCATION_FOLDED))
    refuse_if(code, _is_null(code, tensor.load("data")))


def _prepare() -> Function:
    code, dispatcher = _node_function()
    context, node = code.parameters
    with code.when(_holds(code, "select", context, dispatcher.pointer, NO)):
        code.ret(literal(I32, constants.STATUS_OK))
    code.ret(code.call(dispatcher.load("prepare"), I32, context, node))
    return code


def _invoke() -> Function:
    code, dispatcher = _node_function()
    context, node = code.parameters

    def finish_if(condition: Value, status: Value = _NOT_RUN) -> None:
        with code.when(condition):
            code.ret(code.call(dispatcher.load("finish"), I32, context, node, status))

    with code.when(_fails(code, "is_ready", context, dispatcher.load("selected"))):
        finish_if(_fails(code, "select", context, dispatcher.pointer, YES))
        finish_if(_fails(code, "is_ready", context, dispatcher.load("selected")))
    path = dispatcher.follow("selected")
    threads = _abi(code, "TfLiteContext", context).load("thread_count")
    threads = code.generic("smax", threads, dispatcher.load("least_threads"))
    threads = code.generic("smin", threads, dispatcher.load("most_threads"))
    status = code.call(path.load("function"), I32, path.load("state"), path.load("addresses"), threads)
    finish_if(code.compare("ne", status, 0), status)
    code.ret(status)
    return code


def _node_function() -> tuple[Function, Record]:
    """The start of a function of a TfLiteRegistration, and its node's dispatcher."""
    code = Function(I32, (POINTER, POINTER))
    dispatcher = _own(code, "Dispatcher", _abi(code, "TfLiteNode", code.parameters[1]).load("user_data"))
    with code.when(_is_null(code, dispatcher.pointer)):  # `init` failed, and has reported why
        code.ret(literal(I32, constants.STATUS_ERROR))
    return code, dispatcher


def _select() -> Function:
    """(context, dispatcher, is_running): select the first path that suits the inputs, and resize for it."""
    code = Function(I32, (POINTER, POINTER, I32))
    context, pointer, is_running = code.parameters
    dispatcher = _own(code, "Dispatcher", pointer)
    dispatcher.store("selected", 0)  # a program must not run after a resize that it has refused
    with code.each(0, dispatcher.load("path_count")) as position:
        path = _own(code, "FastPath", code.load(POINTER, code.offset(dispatcher.load("paths"), position, 8)))
        with code.when(code.compare("ne", _accepts(code, context, path), 0)):
            with code.each(path.load("input_count"), path.load("expectation_count")) as output:
                expectation = path.follow("expectations").element(output)
                refuse_if(code, _fails(code, "publish", context, expectation.pointer, is_running))
            selections = code.binary("add", dispatcher.load("selections"), 1)
            dispatcher.store("selections", selections)
            path.store("last_use", selections)
            dispatcher.store("selected", path.pointer)
            code.ret(YES)
    code.ret(NO)
    return code


def _accepts(code: Function, context: Value, path: Record) -> Value:
    """Whether the path suits the inputs. If so, a general program is now ready for their sizes."""
    plan = path.follow("size_plan")

    def match_inputs() -> list[Value]:
        return [code.call("inputs_match", I32, context, path.pointer)]

    def resize() -> list[Value]:
        status = code.call(plan.load("resize"), I32, path.load("state"), plan.load("registers"))
        return [code.select(code.compare("eq", status, 0), YES, NO)]

    def follow_sizes() -> list[Value]:
        answer = code.call(plan.load("update"), I32, context, plan.pointer)
        for step in (match_inputs, resize):
            (answer,) = code.choose(code.compare("ne", answer, 0), step, lambda: [NO])
        return [answer]

    return code.choose(_is_null(code, plan.pointer), match_inputs, follow_sizes)[0]


def _inputs_match() -> Function:
    """(context, path): whether each input has the dims, and any values, that the path expects."""
    code = Function(I32, (POINTER, POINTER))
    context, path = code.parameters[0], _own(code, "FastPath", code.parameters[1])
    with code.each(0, path.load("input_count")) as position:
        expectation = path.follow("expectations").element(position)
        tensor = tensor_at(code, context, expectation.load("tensor_offset"))
        refuse_if(code, _fails(code, "has_dims", tensor.pointer, expectation.load("dims")))
        values = expectation.load("values")
        with code.when(_is_set(code, values)):
            refuse_unless_folded(code, tensor)
            order = code.call("memcmp", I32, tensor.load("data"), values, expectation.load("value_bytes"))
            refuse_if(code, code.compare("ne", order, 0))
    code.ret(YES)
    return code


def _is_ready() -> Function:
    """(context, path or NULL): whether the path can run as things are. If so, it has its addresses."""
    code = Function(I32, (POINTER, POINTER))
    context, path = code.parameters[0], _own(code, "FastPath", code.parameters[1])
    refuse_if(code, _is_null(code, path.pointer))
    refuse_if(code, _fails(code, "inputs_match", context, path.pointer))
    with code.each(path.load("input_count"), path.load("expectation_count")) as position:
        expectation = path.follow("expectations").element(position)
        tensor = tensor_at(code, context, expectation.load("tensor_offset"))
        refuse_if(code, _fails(code, "has_dims", tensor.pointer, expectation.load("dims")))
    with code.each(0, path.load("argument_count")) as position:
        offset = code.load(I64, code.offset(path.load("argument_offsets"), position, 8))
        data = tensor_at(code, context, offset).load("data")
        refuse_if(code, _is_null(code, data))
        code.store(data, code.offset(path.load("addresses"), position, 8))
    code.ret(YES)
    return code


def _has_dims() -> Function:
    """(tensor, dims)"""
    code = Function(I32, (POINTER, POINTER))
    dims = _abi(code, "TfLiteTensor", code.parameters[0]).follow("dims")
    expected = _abi(code, "TfLiteIntArray", code.parameters[1])
    refuse_if(code, _is_null(code, dims.pointer))
    rank = expected.load("size")
    refuse_if(code, code.compare("ne", dims.load("size"), rank))
    with code.each(0, code.resize(rank, I64)) as axis:
        refuse_if(code, code.compare("ne", dims.load("data", axis), expected.load("data", axis)))
    code.ret(YES)
    return code


def _publish() -> Function:
    """(context, expectation, is_running): the native form of `Context.publish`."""
    code = Function(I32, (POINTER, POINTER, I32))
    context, pointer, is_running = code.parameters
    expectation = _own(code, "Expectation", pointer)
    tensor = tensor_at(code, context, expectation.load("tensor_offset"))
    dims = expectation.load("dims")
    with code.when(_is_set(code, expectation.load("values"))):
        _fold(code, context, tensor, expectation)
        code.ret(YES)
    _reallocate(code, tensor, constants.ALLOCATION_FOLDED, constants.ALLOCATION_DYNAMIC)
    with code.when(code.compare("ne", is_running, 0)):
        is_empty = code.compare("eq", tensor.load("bytes"), 0)
        has_room = code.binary("or", is_empty, _is_set(code, tensor.load("data")))
        with code.when(code.binary("and", has_room, _holds(code, "has_dims", tensor.pointer, dims))):
            code.ret(YES)
        _reallocate(code, tensor, constants.ALLOCATION_ARENA, constants.ALLOCATION_DYNAMIC)
    code.ret(code.call("resize", I32, context, tensor.pointer, dims))
    return code


def _fold(code: Function, context: Value, tensor: Record, expectation: Record) -> None:
    for before in (constants.ALLOCATION_DYNAMIC, constants.ALLOCATION_ARENA):
        _reallocate(code, tensor, before, constants.ALLOCATION_FOLDED)
    refuse_if(code, _fails(code, "resize", context, tensor.pointer, expectation.load("dims")))
    is_folded = code.compare("eq", tensor.load("allocation_type"), constants.ALLOCATION_FOLDED)
    data = tensor.load("data")
    with code.when(code.binary("and", is_folded, _is_set(code, data))):
        code.call("memcpy", POINTER, data, expectation.load("values"), expectation.load("value_bytes"))


def _reallocate(code: Function, tensor: Record, before: int, after: int) -> None:
    """Move the tensor to another allocation type, if it has this one."""
    with code.when(code.compare("eq", tensor.load("allocation_type"), before)):
        tensor.store("allocation_type", after)
        if before == constants.ALLOCATION_ARENA:
            tensor.store("data", 0)


def _resize() -> Function:
    """(context, tensor, dims)"""
    code = Function(I32, (POINTER, POINTER, POINTER))
    context, tensor, dims = code.parameters
    rank = code.resize(_abi(code, "TfLiteIntArray", dims).load("size"), I64)
    byte_count = as_value(code.linear(_INT_BYTES, (rank, _INT_BYTES)))
    given = code.call("malloc", POINTER, byte_count)  # TfLite frees it
    refuse_if(code, _is_null(code, given))
    code.call("memcpy", POINTER, given, dims, byte_count)
    resize_tensor = _abi(code, "TfLiteContext", context).load("resize_tensor")
    status = code.call(resize_tensor, I32, context, tensor, given)
    code.ret(code.select(code.compare("eq", status, constants.STATUS_OK), YES, NO))
    return code


def _abi(code: Function, struct: str, pointer: Value) -> Record:
    return Record(code, abi.ffi.typeof(struct), pointer)


def _own(code: Function, struct: str, pointer: Value) -> Record:
    return Record(code, fast_invoke_h.ffi.typeof(struct), pointer)


def _holds(code: Function, function: str, *arguments: Value) -> Value:
    return code.compare("ne", code.call(function, I32, *arguments), 0)


def _fails(code: Function, function: str, *arguments: Value) -> Value:
    return code.compare("eq", code.call(function, I32, *arguments), 0)


def _is_null(code: Function, pointer: Value) -> Value:
    return code.compare("eq", pointer, zero(POINTER))


def _is_set(code: Function, pointer: Value) -> Value:
    return code.compare("ne", pointer, zero(POINTER))

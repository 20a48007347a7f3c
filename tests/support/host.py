"""Runs models in whichever TfLite runtime is installed. Other hosts import it, so it needs no pytest."""

import contextlib
import logging.handlers
import sys

import numpy as np

import litekiln

try:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType, load_delegate
except ImportError:
    try:
        from tflite_runtime.interpreter import Interpreter, OpResolverType, load_delegate
    except ImportError:
        from tensorflow.lite.python.interpreter import Interpreter, OpResolverType, load_delegate

RESET = "reset"  # a step that resets the variables; every other step is a list with one array for each input
Steps = list[list[np.ndarray] | str]
STRICT = {"disable-tflite-runtime-fallback": "true"}
EAGER = {"claim-small-fragments": "true"}


def backend_options(backend):
    """The delegate's options for a name such as "CpuRef" or "CpuAcc:avx2"."""
    name, _, target = backend.partition(":")
    return {"backends": name} | ({"cpu-target": target} if target else {})


def oracle(model, **arguments):
    arguments.setdefault("experimental_op_resolver_type", OpResolverType.BUILTIN_REF)
    return Interpreter(model_content=model, **arguments)


def stock(model):
    """An interpreter as an application gets it, with XNNPACK."""
    return Interpreter(model_content=model)


def make_delegate(backend="CpuAcc", options=None):
    return load_delegate(litekiln.library_path(), backend_options(backend) | (options or {}))


def delegated(model, backend="CpuAcc", options=None, **arguments):
    """An interpreter with litekiln. What it leaves runs on the reference kernels."""
    return oracle(model, experimental_delegates=[make_delegate(backend, options)], **arguments)


def run_steps(interpreter, steps):
    """The outputs of each step that has inputs. An input of a new shape is a resize."""
    results, is_allocated = [], False
    for step in steps:
        if isinstance(step, str):
            interpreter.reset_all_variables()
            continue
        feeds = list(zip(interpreter.get_input_details(), map(np.asarray, step), strict=True))
        for detail, array in feeds:
            if tuple(detail["shape"]) != array.shape:
                interpreter.resize_tensor_input(detail["index"], array.shape)
                is_allocated = False
        if not is_allocated:
            interpreter.allocate_tensors()
            is_allocated = True
        for detail, array in feeds:
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        results.append([read(interpreter, detail) for detail in interpreter.get_output_details()])
    return results


def read(interpreter, detail):
    if 0 in detail["shape"]:  # an empty tensor may have no memory, which `get_tensor` takes for an error
        return np.zeros(detail["shape"], detail["dtype"])
    return np.asarray(interpreter.get_tensor(detail["index"]))


def partition_count(interpreter):
    return sum(node["op_name"] == "DELEGATE" for node in interpreter._get_ops_details())


@contextlib.contextmanager
def logged_warnings():
    """Gives a list that, after the block, holds the messages of litekiln's warnings."""
    handler, messages = logging.handlers.BufferingHandler(capacity=10**6), []
    handler.setLevel(logging.WARNING)
    logging.getLogger("litekiln").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("litekiln").removeHandler(handler)
        messages += map(handler.format, handler.buffer)


@contextlib.contextmanager
def python_calls():
    """The names of the Python functions that run inside the block."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        yield names
    finally:
        sys.setprofile(None)

"""Mutates valid models, and looks for one that stock TfLite survives and litekiln does not.

    python -m tests.delegate.mutations 20000 [--seed N] [--keep DIR] [MODEL.tflite | DIR ...]

A directory holds recorded conformance cases (see LITEKILN_TEST_RECORD), which cover every operator.
Each mutant runs in forked processes, first without the delegate and then with it.
"""

import argparse
import os
import random
import resource
import signal
import sys
from collections import Counter
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.delegate.models import quantized_network, split_network
from tests.support.case import Case
from tests.support.conformance import model_bytes
from tests.support.host import EAGER, delegated, logged_warnings, oracle, run_steps
from tests.support.inputs import random_array

INTEGERS = (0, 1, 2, 3, 5, 17, 255, -1, -2, 1000, 65536, 2**31 - 1, -(2**31))
REALS = (0.0, -1.0, 1e-38, 1e-9, 0.5, 3.0, 1e9, 3e38, float("inf"), float("nan"))
SECONDS = 2  # for stock; litekiln, which compiles, gets 15 times as long
RAN, REFUSED, CRASHED, HUNG = "ran", "refused", "crashed", "hung"


def _changed(values, choose, choices):
    values = [] if values is None else list(values)
    position, kind = choose.randrange(len(values) + 1), choose.random()
    if kind < 0.15 or not values:
        return [*values[:position], choose.choice(choices), *values[position:]]
    position %= len(values)
    return [*values[:position], *([] if kind < 0.3 else [choose.choice(choices)]), *values[position + 1 :]]


def _shape(model, graph, choose):
    tensor = choose.choice(graph.tensors)
    tensor.shape = _changed(tensor.shape, choose, INTEGERS)


def _reorder(model, graph, choose):
    """Keeps the size, so that a constant still loads."""
    tensor = choose.choice(graph.tensors)
    shape = [] if tensor.shape is None else list(tensor.shape)
    tensor.shape = choose.choice([choose.sample(shape, len(shape)), [1, *shape], shape[1:]])


def _type(model, graph, choose):
    choose.choice(graph.tensors).type = choose.choice([0, 1, 2, 3, 4, 6, 7, 9, 17])


def _option(model, graph, choose):
    options = choose.choice(graph.operators).builtinOptions
    if options is not None and vars(options):
        name, old = choose.choice(sorted(vars(options).items()))
        choices = {bool: (True, False), float: REALS, int: INTEGERS}.get(type(old))
        setattr(options, name, choose.choice(choices) if choices else _changed(old, choose, INTEGERS))


def _quantization(model, graph, choose):
    tensor = choose.choice(graph.tensors)
    stored = tensor.quantization = tensor.quantization or schema.QuantizationParametersT()
    name, choices = choose.choice([("scale", REALS), ("scale", REALS), ("zeroPoint", INTEGERS)])
    setattr(stored, name, _changed(getattr(stored, name), choose, choices))
    if choose.random() < 0.2:
        stored.quantizedDimension = choose.randrange(-1, 5)


def _buffer(model, graph, choose):
    buffer = model.buffers[choose.choice(graph.tensors).buffer]
    if buffer.data is not None and len(buffer.data) >= 4:
        data, at = bytes(buffer.data), 4 * choose.randrange(len(buffer.data) // 4)
        word = choose.choice([np.int32(choose.choice(INTEGERS)), np.float32(choose.choice(REALS))]).tobytes()
        buffer.data = np.frombuffer(data[:at] + (word + data[at + 4 :]) * (choose.random() < 0.9), np.uint8)


def _operands(model, graph, choose):
    operator, name = choose.choice(graph.operators), choose.choice(["inputs", "inputs", "outputs"])
    setattr(operator, name, _changed(getattr(operator, name), choose, range(-1, len(graph.tensors))))


def _code(model, graph, choose):
    code = choose.choice(model.operatorCodes)
    code.builtinCode, code.version = choose.randrange(160), 1
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)


MUTATIONS = (
    _shape,
    _reorder,
    _type,
    _option,
    _option,
    _quantization,
    _quantization,
    _buffer,
    _operands,
    _code,
)


def mutate(content, choose):
    while True:
        model = schema.ModelT.InitFromPackedBuf(content, 0)
        for mutation in choose.choices(MUTATIONS, k=choose.randint(1, 3)):
            mutation(model, choose.choice([graph for graph in model.subgraphs if graph.operators]), choose)
        builder = flatbuffers.Builder()
        try:
            builder.Finish(model.Pack(builder), b"TFL3")
        except TypeError:  # a number that does not fit its field
            continue
        return bytes(builder.Output())


def _attempt(load, content):
    with logged_warnings() as warnings:
        try:
            interpreter = load(content)
            interpreter.allocate_tensors()
            details = interpreter.get_input_details()
            run_steps(interpreter, [[random_array(d["shape"], d["dtype"], limits=(0, 1)) for d in details]])
            result = RAN
        except (RuntimeError, ValueError, MemoryError, TypeError) as error:
            result = f"{REFUSED}: {error}"
    return f"warned: {warnings[0][-1500:]}" if warnings else result


def outcome(load, content, seconds):
    """What happens to the model in a process of its own."""
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))
            signal.alarm(seconds)
            os.write(writer, _attempt(load, content).encode(errors="replace")[:4000])
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        text = pipe.read().decode(errors="replace")
    status = os.waitpid(child, 0)[1]
    return text or (HUNG if os.WTERMSIG(status) == signal.SIGALRM else CRASHED)


def _with_litekiln(content):
    return delegated(content, options=EAGER | {"cache-dir": "none"})


def fuzz(seeds, count, seed, keep=None):
    """Returns how often each pair of outcomes came up, and the number of faults."""
    _with_litekiln(seeds[0]).allocate_tensors()  # children then start with everything imported
    tally, faults = Counter(), 0
    for number in range(count):
        choose = random.Random(f"{seed} {number}")
        content = mutate(choose.choice(seeds), choose)
        stock = outcome(oracle, content, SECONDS).partition(":")[0]
        ours = outcome(_with_litekiln, content, 15 * SECONDS) if stock in (RAN, REFUSED) else "not tried"
        tally[stock, ours.partition(":")[0]] += 1
        if ours not in (RAN, "not tried") and not (stock == REFUSED and ours.startswith(REFUSED)):
            faults += 1
            print(f"mutant {number}: stock {stock}, litekiln {ours}", flush=True)
            if keep:
                keep.mkdir(parents=True, exist_ok=True)
                (keep / f"{seed}-{number}.tflite").write_bytes(content)
    return tally, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("sources", nargs="*", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a directory for the mutants that show a fault")
    arguments = parser.parse_intermixed_args()
    seeds = [model_bytes(quantized_network()), model_bytes(split_network())]
    for source in arguments.sources:
        is_recorded = source.is_dir()
        seeds += (
            [Case.load(path).model for path in sorted(source.glob("*.npz"))]
            if is_recorded
            else [source.read_bytes()]
        )
    tally, faults = fuzz(seeds, arguments.count, arguments.seed, arguments.keep)
    for (stock, ours), count in sorted(tally.items()):
        print(f"{count:6} stock {stock}, litekiln {ours}")
    print(f"{faults} faults in {arguments.count} mutants")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())

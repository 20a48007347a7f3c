"""Random graphs as the bodies of loops and branches. Each round computes one of a sample's steps."""

import random

import numpy as np
import pytest

from litekiln.graph.tensor import DType, TensorInfo
from tests.delegate.programs import Scope
from tests.delegate.random_graphs import guarded_programs, random_sample
from tests.delegate.random_graphs.sample import STEPS, UNCLAIMED
from tests.support.conformance import model_bytes
from tests.support.host import STRICT, delegated, logged_warnings, run_steps


def looped(graph, is_counted, is_branching):
    """A model that takes the rounds, a true condition and each of the graph's inputs for all rounds."""
    results = [graph.tensors[tensor].info for tensor in graph.outputs]

    def step(body, counter, condition, *stacks):
        inputs, lists = stacks[: len(graph.inputs)], stacks[len(graph.inputs) :]
        rows = [body.add("GATHER", [stack, counter]) for stack in inputs]
        operands = [condition if is_branching else np.array(True), *rows]
        outputs = body.call("IF", operands, results, then_subgraph_index=1, else_subgraph_index=1)
        return [
            condition,
            *inputs,
            *(with_row(body, *pair, counter) for pair in zip(lists, outputs, strict=True)),
        ]

    main = Scope()
    main.graphs.append(graph)
    count, condition = main.takes((), DType.INT32), main.takes((), DType.BOOL)
    infos = [graph.tensors[tensor].info for tensor in graph.inputs]
    stacks = [main.input("", TensorInfo((STEPS, *info.shape), info.dtype)) for info in infos]
    lists = [np.zeros((STEPS, *info.shape), info.dtype.numpy) for info in results]
    final = main.repeat(np.int32(STEPS) if is_counted else count, [condition, *stacks, *lists], step)
    return main.model(*final[-len(lists) :])


def with_row(body, whole, row, counter):
    start = body.add("PACK", [counter, *[np.int32(0)] * body.info(row).rank])
    return body.add("DYNAMIC_UPDATE_SLICE", [whole, body.add("EXPAND_DIMS", [row, np.int32(0)]), start])


def draw(seed):
    """A sample that litekiln takes whole, and that keeps no state."""
    choose = random.Random(seed)
    while True:
        sample = random_sample(choose, largest=4000)
        graph = sample.standalone()
        has_state = any(tensor.is_variable for tensor in graph.tensors)
        if not has_state and all(operator.code != UNCLAIMED for operator in graph.operators):
            return sample


@pytest.mark.parametrize("seed", range(8))
def test_a_random_body(seed):
    sample = draw(seed)
    model = looped(sample.standalone(), is_counted=seed % 4 != 3, is_branching=seed % 4 >= 2)
    feeds = [np.int32(STEPS), np.bool_(True), *(sample.values[tensor].exact for tensor in sample.inputs)]
    with logged_warnings() as warnings, guarded_programs(sample.has_small_caches):
        interpreter = delegated(model_bytes(model), "CpuAcc", STRICT, num_threads=sample.threads)
        (outputs,) = run_steps(interpreter, [feeds])
    assert not warnings, "\n".join(warnings)
    for tensor, actual in zip(sample.outputs, outputs, strict=True):
        wanted = sample.values[tensor]
        np.testing.assert_allclose(actual.astype(np.float64), wanted.exact, rtol=0, atol=wanted.tolerance)

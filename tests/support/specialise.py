"""Lowers a graph once with free sizes, and compares that computation with the oracle at several."""

import itertools
import os
from dataclasses import replace
from functools import partial

import numpy as np

from litekiln.graph.extents import FreeSizes, holds_at, value_at
from litekiln.graph.writer import write_model
from litekiln.kernels.cache import Cache
from litekiln.kernels.cpu.backend import CpuBackend
from litekiln.kernels.ir.evaluate import read, run_primitives
from litekiln.kernels.ir.specialise import Specialiser
from litekiln.kernels.ir.verify import verify
from litekiln.lowering.graph_lowering import Lowering
from tests.support.case import assert_matches
from tests.support.conformance import tolerance_of
from tests.support.dynamic_range import with_asymmetric_inputs
from tests.support.host import oracle, run_steps
from tests.support.inputs import seeded_inputs

# The lowerings are under test, so by default nothing is compiled. GpuAcc takes no free sizes.
BACKENDS = os.environ.get("LITEKILN_TEST_BACKENDS", "CpuRef").replace("all", "CpuRef,CpuAcc").split(",")


def specialise(computation, free):
    """The computation for these values of its free sizes."""
    rebuilt = Specialiser(lambda extent: value_at(extent, free))
    parts = ("inputs", "outputs", "primitives", "updates")
    return replace(computation, sizes=None, **{name: rebuilt(getattr(computation, name)) for name in parts})


def lower_general(graph, shapes, first):
    """The Lowering and its computation. `shapes(*sizes)` gives the inputs' shapes, now those of `first`."""
    sizes = FreeSizes()
    lowering = Lowering(graph, dict(zip(graph.inputs, shapes(*map(sizes.add, first)), strict=True)))
    for index in range(len(graph.operators)):
        lowering.add(index)
    computation = replace(lowering.computation(graph.outputs), sizes=sizes)
    verify(computation, "lowering")
    return lowering, computation


def failing_guards(computation, free):
    return {
        repr(guard): line for guard, line in computation.sizes.guards.items() if not holds_at(guard, free)
    }


def run_specialised(computation, free, inputs):
    special = specialise(computation, free)
    memory = dict(zip(special.inputs, inputs, strict=True))
    run_primitives(special.primitives, memory)
    return [read(output, memory) for output in special.outputs]


def run_natively(program, computation, free, inputs):
    assert program.entry.call_resize(free)
    shapes = [[value_at(size, free) for size in output.shape] for output in computation.outputs]
    outputs = [
        np.zeros(shape, each.dtype.numpy) for shape, each in zip(shapes, computation.outputs, strict=True)
    ]
    program.run([array.ctypes.data for array in (*inputs, *outputs)])
    return outputs


def _runner(backend, computation):
    name, _, target = backend.partition(":")
    if name != "CpuAcc":
        return partial(run_specialised, computation)
    return partial(run_natively, CpuBackend(target or None, Cache(None)).compile(computation), computation)


def assert_general(graph, shapes, sizes, limits=None):
    """Whether lowered at the first of `sizes` or at the last, the graph is right at all of them."""
    model = write_model(with_asymmetric_inputs(graph))
    steps = [seeded_inputs(graph, limits, shapes(*free), count=1)[0] for free in sizes]
    expected = [run_steps(oracle(model), [step])[0] for step in steps]
    for first, backend in itertools.product((sizes[0], sizes[-1]), BACKENDS):
        lowering, computation = lower_general(graph, shapes, first)
        run, actual = _runner(backend, computation), []
        for free, step in zip(sizes, steps, strict=True):
            failing = failing_guards(computation, free)
            assert not failing, f"lowered at {first}, run at {free} on {backend}"
            given = dict(zip(graph.inputs, step, strict=True))
            inputs = [given[index] if index in given else _reset(graph, index) for index in lowering.inputs]
            actual.append(run(free, inputs))
        assert_matches(actual, expected, tolerance_of(graph))


def _reset(graph, variable):
    """A variable's first value."""
    info = graph.tensors[variable].info
    zero = info.quantization.zero_points[0] if info.quantization else 0
    return np.full(info.shape, zero, info.dtype.numpy)

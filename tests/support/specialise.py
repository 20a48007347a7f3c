"""Lowers a graph once with free sizes, and compares that computation with the oracle at several."""

from dataclasses import replace

import numpy as np

from litekiln.graph.extents import FreeSizes, holds_at, value_at
from litekiln.graph.writer import write_model
from litekiln.kernels.ir.evaluate import read, run_primitives
from litekiln.kernels.ir.specialise import Specialiser
from litekiln.kernels.ir.verify import verify
from litekiln.lowering.graph_lowering import Lowering
from tests.support.case import assert_matches
from tests.support.conformance import tolerance_of
from tests.support.dynamic_range import with_asymmetric_inputs
from tests.support.host import oracle, run_steps
from tests.support.inputs import seeded_inputs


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


def assert_general(graph, shapes, sizes, limits=None):
    """Whether lowered at the first of `sizes` or at the last, the graph is right at all of them."""
    model = write_model(with_asymmetric_inputs(graph))
    steps = [seeded_inputs(graph, limits, shapes(*free), count=1)[0] for free in sizes]
    expected = [run_steps(oracle(model), [step])[0] for step in steps]
    for first in (sizes[0], sizes[-1]):
        lowering, computation = lower_general(graph, shapes, first)
        actual = []
        for free, step in zip(sizes, steps, strict=True):
            assert not failing_guards(computation, free), f"lowered at {first}, run at {free}"
            given = dict(zip(graph.inputs, step, strict=True))
            inputs = [
                given[tensor] if tensor in given else _reset(graph, tensor) for tensor in lowering.inputs
            ]
            actual.append(run_specialised(computation, free, inputs))
        assert_matches(actual, expected, tolerance_of(graph))


def _reset(graph, variable):
    """A variable's first value."""
    info = graph.tensors[variable].info
    zero = info.quantization.zero_points[0] if info.quantization else 0
    return np.full(info.shape, zero, info.dtype.numpy)

"""A graph together with the oracle's values for all its tensors, so that any part of it is a test too."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.model import ABSENT, Graph
from litekiln.graph.pruning import prune
from litekiln.graph.writer import write_model
from litekiln.partitioning import generalizing
from litekiln.plugin import observe
from tests.support import delegated, logged_warnings, run_steps
from tests.support.host import STRICT

STEPS = 3
UNCLAIMED = "MATRIX_SET_DIAG"  # keeps its input's shape and type, and is always left to TfLite
ERROR_MARGIN = 16
NEW_GENERAL_PROGRAM, KNOWN_GENERAL_PROGRAM = "a new general program", "a known general program"


@dataclass(frozen=True)
class Values:
    """A tensor at each step. `shaken` is the same with noise added wherever a float was rounded freely.

    How far the noise carries tells how far a right result may be from the oracle's. It is None where the
    result must be equal.
    """

    exact: np.ndarray
    shaken: np.ndarray | None = None

    @property
    def tolerance(self):
        if self.shaken is None:
            return 0.0
        distance = np.abs(self.shaken.astype(np.float64) - self.exact).max()
        return ERROR_MARGIN * distance + (self.exact.dtype.kind != "f")


@dataclass(frozen=True)
class Sample:
    graph: Graph  # its inputs and outputs are left empty, and follow from the operators
    values: dict[int, Values]
    exposed: frozenset[int] = frozenset()  # inner tensors that are outputs as well
    threads: int = 1
    has_small_caches: bool = False  # with guards, it then runs image by image and in bands
    resizes: tuple[dict[int, Values], ...] = ()  # like `values`, at other shapes

    @property
    def inputs(self):
        written = {index for operator in self.graph.operators for index in operator.outputs}
        return [index for index in self._read() if index in self.values and index not in written]

    @property
    def outputs(self):
        written = [index for operator in self.graph.operators for index in operator.outputs]
        return [index for index in written if index in self.exposed or index not in self._read()]

    def _read(self):
        return dict.fromkeys(index for operator in self.graph.operators for index in operator.inputs)

    def with_operators(self, operators):
        """What the others wrote becomes an input."""
        return replace(self, graph=replace(self.graph, operators=list(operators)))

    def standalone(self):
        return prune(replace(self.graph, inputs=self.inputs, outputs=self.outputs))

    def steps(self, shaken=False, values=None):
        columns = [(values or self.values)[index] for index in self.inputs]
        arrays = [item.shaken if shaken and item.shaken is not None else item.exact for item in columns]
        return [[array[step] for array in arrays] for step in range(STEPS)]

    def check(self, backend):
        """Run at the first shape, at each other, and at the first again. Says how the resizes were served."""
        is_whole = all(operator.code != UNCLAIMED for operator in self.graph.operators)
        options = {"claim-small-fragments": "true"} | (STRICT if is_whole else {})
        served = Counter()
        with logged_warnings() as warnings, _faults_in_generalizing_raised(), observe() as observation:
            model = write_model(self.standalone())
            interpreter = delegated(model, backend, options, num_threads=self.threads)
            self._check_at(interpreter, self.values)
            for values in self.resizes:
                known = [variant for partition in observation.partitions for variant in partition.variants]
                self._check_at(interpreter, values)
                served[_describe_service(observation.partitions, known)] += 1
            if self.resizes:
                self._check_at(interpreter, self.values)
        assert not warnings, "\n".join(warnings)
        return served

    def _check_at(self, interpreter, values):
        results = run_steps(interpreter, self.steps(values=values))
        interpreter.reset_all_variables()
        shapes = [list(values[index].exact.shape[1:]) for index in self.inputs]
        for index, steps in zip(self.outputs, zip(*results, strict=True), strict=True):
            actual, expected, tolerance = np.stack(steps), values[index].exact, values[index].tolerance
            assert actual.shape == expected.shape, f"t{index} has shape {actual.shape[1:]} at {shapes}"
            wrong = ~(np.abs(actual.astype(np.float64) - expected) <= tolerance)
            assert not wrong.any(), (
                f"t{index} at {shapes}: {wrong.sum()} of {wrong.size} differ by over {tolerance:.3g}, first "
                f"at {np.argwhere(wrong)[0].tolist()}: got {actual[wrong][:4]}, not {expected[wrong][:4]}"
            )

    def __str__(self):
        lines = [
            f"{', '.join(map(self._describe, operator.outputs))} = "
            f"{operator.code}({', '.join(map(self._describe, operator.inputs))}) {operator.options}"
            for operator in self.graph.operators
        ]
        lines += [f"resized to {[values[i].exact.shape[1:] for i in self.inputs]}" for values in self.resizes]
        return "\n".join([*lines, f"outputs {self.outputs}, {self.threads} threads"])

    def _describe(self, index):
        if index == ABSENT:
            return "-"
        tensor = self.graph.tensors[index]
        info, scaling = tensor.info, tensor.info.quantization
        if tensor.data is not None and info.size <= 8 and not scaling:
            return str(tensor.data.tolist())
        text = f"{'t' if tensor.data is None else 'const'}{index} {info.dtype}{list(info.shape)}"
        return f"{text}@{scaling.scales[0]:.3g},{scaling.zero_points[0]}" if scaling else text


def _describe_service(partitions, known):
    """What has just run a resize. `known` are the variants that there were before it."""
    used = [partition.variant for partition in partitions if partition.variant]
    new = [variant for variant in used if variant not in known]
    if any(not variant.pattern for variant in new):
        return "a new fixed program"
    if new:
        return NEW_GENERAL_PROGRAM
    return KNOWN_GENERAL_PROGRAM if any(variant.pattern for variant in used) else "a known fixed program"


def _faults_in_generalizing_raised():
    """A partition would hide them, by compiling for the shape at hand."""
    return mock.patch.object(generalizing, "_quietly", lambda: suppress(UnsupportedError))

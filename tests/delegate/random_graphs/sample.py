"""A graph together with the oracle's values for all its tensors, so that any part of it is a test too."""

from dataclasses import dataclass, replace

import numpy as np

from litekiln.graph.model import ABSENT, Graph
from litekiln.graph.pruning import prune
from litekiln.graph.writer import write_model
from tests.support import delegated, logged_warnings, run_steps
from tests.support.host import STRICT

STEPS = 3
UNCLAIMED = "MATRIX_SET_DIAG"  # keeps its input's shape and type, and is always left to TfLite
ERROR_MARGIN = 16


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

    def steps(self, shaken=False):
        columns = [self.values[index] for index in self.inputs]
        arrays = [item.shaken if shaken and item.shaken is not None else item.exact for item in columns]
        return [[array[step] for array in arrays] for step in range(STEPS)]

    def check(self, backend):
        is_whole = all(operator.code != UNCLAIMED for operator in self.graph.operators)
        options = {"claim-small-fragments": "true"} | (STRICT if is_whole else {})
        with logged_warnings() as warnings:
            interpreter = delegated(
                write_model(self.standalone()), backend, options, num_threads=self.threads
            )
            results = run_steps(interpreter, self.steps())
        assert not warnings, "\n".join(warnings)
        for index, steps in zip(self.outputs, zip(*results, strict=True), strict=True):
            actual, expected, tolerance = (
                np.stack(steps),
                self.values[index].exact,
                self.values[index].tolerance,
            )
            assert actual.shape == expected.shape, f"t{index} has shape {actual.shape[1:]}"
            wrong = ~(np.abs(actual.astype(np.float64) - expected) <= tolerance)
            assert not wrong.any(), (
                f"t{index}: {wrong.sum()} of {wrong.size} differ by over {tolerance:.3g}, first at "
                f"{np.argwhere(wrong)[0].tolist()}: got {actual[wrong][:4]}, expected {expected[wrong][:4]}"
            )

    def __str__(self):
        lines = [
            f"{', '.join(map(self._describe, operator.outputs))} = "
            f"{operator.code}({', '.join(map(self._describe, operator.inputs))}) {operator.options}"
            for operator in self.graph.operators
        ]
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

"""The operands of an LSTM and the order of a step, which are the same in every number type.

Buffers within a step are [1, 1, batch, width], as a Contract has them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from litekiln.graph.shapes.products import LstmInputs
from litekiln.graph.tensor import DType, Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder, Element
from litekiln.kernels.ir.expression import Expr, equal, load, select
from litekiln.kernels.ir.indexing import Indices
from litekiln.kernels.ir.primitives import Fold
from litekiln.lowering.node import Input, Node, require

_INPUT_GATE = 0
_FORGET_GATE = 1
_GATE_COUNT = 4


@dataclass(frozen=True)
class Gate:
    number: int  # TfLite's order: input, forget, cell, output
    input_weights: Input
    recurrent_weights: Input
    bias: Input
    peephole: Input | None
    norm: Input | None  # the layer norm's factors


def _read_gate(node: Node, number: int, is_normalized: bool) -> Gate:
    peephole = LstmInputs.PEEPHOLES.get(number)
    return Gate(
        number,
        node.input(LstmInputs.WEIGHTS[number]),
        node.input(LstmInputs.RECURRENT_WEIGHTS[number]),
        node.input(LstmInputs.BIASES[number]),
        None if peephole is None else node.optional_input(peephole),
        node.input(LstmInputs.NORMS[number]) if is_normalized else None,
    )


def require_all(operands: Iterable[Input | None], dtype: DType, role: str) -> None:
    for operand in filter(None, operands):
        require(operand.dtype is dtype, f"the {role} must be {dtype}, not {operand.dtype}")
        require(not operand.is_sparse, f"the {role} must not be sparse")


def stack(build: Builder, parts: Sequence[Buffer]) -> Buffer:
    """Join buffers of one shape along their first axis."""

    def element(at: Indices) -> Expr:
        value = load(parts[0], at[1:])
        for position, part in enumerate(parts[1:], 1):
            value = select(equal(at[0], position), load(part, at[1:]), value)
        return value

    first, *rest = parts[0].shape
    stacked = build.map((len(parts), first, *rest), parts[0].dtype, element)
    return build.view(stacked, (len(parts) * first, *rest))


def sum_rows(build: Builder, shape: Shape, dtype: DType, element: Element) -> Buffer:
    """The sum of each row, in the shape [1, 1, batch, 1], which `load` broadcasts."""
    return build.reduce(
        (*shape[:3], 1), dtype, Fold.SUM, shape[3:], lambda at, inner: element((*at[:3], *inner))
    )


class Cell(ABC):
    """An LSTM cell, less its arithmetic. The gates lie side by side, so that one Contract serves them all."""

    gate_type: DType
    hidden_type: DType

    def __init__(self, node: Node) -> None:
        self.node = node
        self.is_normalized = node.optional_input(LstmInputs.NORMS[_FORGET_GATE]) is not None
        has_input_gate = node.optional_input(LstmInputs.WEIGHTS[_INPUT_GATE]) is not None
        first = _INPUT_GATE if has_input_gate else _FORGET_GATE
        self.gates = [_read_gate(node, number, self.is_normalized) for number in range(first, _GATE_COUNT)]
        self.projection = node.optional_input(LstmInputs.PROJECTION)
        self.projection_bias = node.optional_input(LstmInputs.PROJECTION_BIAS)
        self.cells, self.outputs = self.gates[0].recurrent_weights.shape
        require(self.cells and self.outputs and node.input(0).shape[-1], "the weights are empty")
        require(
            self.projection or self.cells == self.outputs, "an output of another width needs a projection"
        )

    def require_types(self, *, weights: DType, peepholes: DType, biases: DType, norms: DType) -> None:
        matrices = [item for gate in self.gates for item in (gate.input_weights, gate.recurrent_weights)]
        require_all([*matrices, self.projection], weights, "weights")
        require_all((gate.peephole for gate in self.gates), peepholes, "peephole weights")
        require_all([*(gate.bias for gate in self.gates), self.projection_bias], biases, "biases")
        require_all((gate.norm for gate in self.gates), norms, "layer norms")

    def stacked(self, operand: Callable[[Gate], Input]) -> Buffer:
        return stack(self.node.build, [operand(gate).buffer for gate in self.gates])

    def input_bias(self) -> Buffer | None:
        """The gates' biases, or None if layer norms add them afterwards."""
        return None if self.is_normalized else self.stacked(lambda gate: gate.bias)

    def step(self, build: Builder, from_inputs: Element, output: Buffer, state: Buffer) -> list[Buffer]:
        """The next output and cell state. `from_inputs` reads this step's rows of `weigh_inputs`."""
        sums = self.add_recurrence(build, output, from_inputs)
        *early, last = range(len(self.gates))
        *admit, forget, candidate = (self._gate(build, sums, position, state) for position in early)

        def next_state(at: Indices) -> Expr:
            return self.update(load(state, at), forget(at), candidate(at), admit[0](at) if admit else None)

        updated = build.map(state.shape, state.dtype, next_state)
        emit = self._gate(build, sums, last, updated)
        hidden = build.map(state.shape, self.hidden_type, lambda at: self.hidden(load(updated, at), emit(at)))
        return [hidden if self.projection is None else self.project(build, hidden, self.projection), updated]

    def _gate(self, build: Builder, sums: Buffer, position: int, state: Buffer) -> Element:
        """A gate before its activation."""
        gate = self.gates[position]

        def element(at: Indices) -> Expr:
            value = load(sums, (*at[:3], at[3] + position * self.cells))
            if gate.peephole is None:
                return value
            return self.add_peephole(gate, gate.peephole, value, load(state, at), at[3])

        if gate.norm is None:
            return element
        return self.normalize(build, gate, gate.norm, build.map(state.shape, self.gate_type, element))

    @abstractmethod
    def weigh_inputs(self, rows: Buffer) -> Buffer:
        """The inputs' share of every gate, for all steps at once."""

    @abstractmethod
    def add_recurrence(self, build: Builder, output: Buffer, from_inputs: Element) -> Buffer: ...

    @abstractmethod
    def add_peephole(self, gate: Gate, weights: Input, value: Expr, state: Expr, channel: Expr) -> Expr: ...

    @abstractmethod
    def normalize(self, build: Builder, gate: Gate, factors: Input, values: Buffer) -> Element: ...

    @abstractmethod
    def update(self, state: Expr, forget: Expr, candidate: Expr, admit: Expr | None) -> Expr:
        """The next cell state. Without an input gate, it admits as much as it forgets."""

    @abstractmethod
    def hidden(self, state: Expr, emit: Expr) -> Expr: ...

    @abstractmethod
    def project(self, build: Builder, hidden: Buffer, weights: Input) -> Buffer: ...

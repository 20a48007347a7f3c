"""ONNX's LSTM, GRU and RNN.

TfLite's own recurrent operators keep their state from one inference to the next, and can neither be given a
state nor return one, so these are loops. The inputs of all steps are multiplied at once, before the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.shapes.operands import check
from litekiln.parsers.builder import arithmetic
from litekiln.parsers.builder.control_flow import Step, imported, repeat
from litekiln.parsers.builder.draft import Draft
from litekiln.parsers.builder.indexing import gather
from litekiln.parsers.builder.layers import matmul, swap_last_axes
from litekiln.parsers.builder.movement import expand, move_axis, stack, unsqueeze
from litekiln.parsers.builder.quantized import dynamic_weights
from litekiln.parsers.builder.slicing import reverse, split
from litekiln.parsers.builder.value import Value, apply
from litekiln.parsers.source import Node, Translator

Activation = Callable[[Value], Value]

# Each function, and the defaults of the parameters that it takes: alpha, and then beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "elu": (arithmetic.elu, (1,)),
    "hardsigmoid": (lambda x, alpha, beta: arithmetic.clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda x, alpha: apply("LEAKY_RELU", x, alpha=alpha), (0.01,)),
    "relu": (partial(apply, "RELU"), ()),
    "scaledtanh": (lambda x, alpha, beta: apply("TANH", x * beta) * alpha, (1, 1)),
    "sigmoid": (partial(apply, "LOGISTIC"), ()),
    "softplus": (arithmetic.softplus, ()),
    "softsign": (arithmetic.softsign, ()),
    "tanh": (partial(apply, "TANH"), ()),
    "thresholdedrelu": (lambda x, alpha: apply("SELECT_V2", apply("GREATER", x, alpha), x, x.like(0)), (1,)),
}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Layer:
    """One direction of a layer. Its weights are [inputs, gates * units], and its biases [gates * units]."""

    node: Node
    input_weights: Value
    state_weights: Value
    input_bias: Value
    state_bias: Value
    peepholes: Value | None
    activations: Sequence[Activation]

    def gate(self, activation: int, total: Value) -> Value:
        limit = self.node.get("clip", None)
        return self.activations[activation](arithmetic.clip(total, -limit, limit) if limit else total)

    def recurrence(self, hidden: Value) -> Value:
        weights, bias = (imported(hidden.draft, item) for item in (self.state_weights, self.state_bias))
        return matmul(hidden, weights) + bias


# Takes the layer, one step's inputs times their weights, and the states. The first state is the output too.
Cell = Callable[[_Layer, Value, Sequence[Value]], list[Value]]


def _plain_cell(layer: _Layer, projected: Value, states: Sequence[Value]) -> list[Value]:
    return [layer.gate(0, projected + layer.recurrence(states[0]))]


def _lstm_cell(layer: _Layer, projected: Value, states: Sequence[Value]) -> list[Value]:
    hidden, cell = states
    admit, emit, forget, candidate = split(projected + layer.recurrence(hidden), -1, 4)
    peepholes = split(imported(cell.draft, layer.peepholes), 0, 3) if layer.peepholes else None
    if peepholes:
        admit, forget = admit + cell * peepholes[0], forget + cell * peepholes[2]
    admitted = layer.gate(0, admit)
    kept = cell.like(1) - admitted if layer.node.get("input_forget", 0) else layer.gate(0, forget)
    cell = kept * cell + admitted * layer.gate(1, candidate)
    emitted = layer.gate(0, emit + cell * peepholes[1] if peepholes else emit)
    return [emitted * layer.activations[2](cell), cell]


def _gru_cell(layer: _Layer, projected: Value, states: Sequence[Value]) -> list[Value]:
    (hidden,) = states
    sizes = [2 * hidden.shape[-1], hidden.shape[-1]]
    gates, candidate = split(projected, -1, sizes)
    if layer.node.get("linear_before_reset", 0):
        recurrent_gates, recurrent = split(layer.recurrence(hidden), -1, sizes)
        update, reset = split(layer.gate(0, gates + recurrent_gates), -1, 2)
        recurrent = reset * recurrent
    else:
        weights, biases = (
            split(imported(hidden.draft, item), -1, sizes) for item in (layer.state_weights, layer.state_bias)
        )
        update, reset = split(layer.gate(0, gates + (matmul(hidden, weights[0]) + biases[0])), -1, 2)
        recurrent = matmul(reset * hidden, weights[1]) + biases[1]
    candidate = layer.gate(1, candidate + recurrent)
    return [candidate + update * (hidden - candidate)]


def _activations(node: Node, defaults: Sequence[str]) -> Iterator[Activation]:
    """Each function takes its parameters from the front of the node's lists."""
    parameters = [iter(node.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    for name in node.get("activations", defaults):
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        function, usual = _ACTIVATIONS[name.lower()]
        yield partial(_activate, function, list(map(next, parameters, usual)))


def _activate(function: Callable[..., Value], parameters: Sequence[float], value: Value) -> Value:
    return function(value, *parameters)


def _of_direction(value: Value, direction: int) -> Value:
    return gather(value, Value.constant(value.draft, direction), 0)


def _weights(node: Node, position: int, direction: int) -> Value:
    if not node.operator.endswith("DynamicQuantizeLSTM"):
        return swap_last_axes(_of_direction(node.input(position), direction))
    integers, scales, zero_points = (
        node.data(place)[direction] for place in (position, 6 + 2 * position, 7 + 2 * position)
    )
    return dynamic_weights(node.draft, integers, scales, zero_points, 1)


def _layer(node: Node, direction: int, activations: Sequence[Activation]) -> _Layer:
    weights = [_weights(node, position, direction) for position in (1, 2)]
    bias, peepholes = node.optional(3), node.optional(7) if node.operator.endswith("LSTM") else None
    biases = (
        split(_of_direction(bias, direction), 0, 2)
        if bias
        else [weights[0].like([0] * int(weights[0].shape[1]))] * 2
    )
    return _Layer(
        node,
        weights[0],
        weights[1],
        biases[0],
        biases[1],
        peepholes and _of_direction(peepholes, direction),
        activations,
    )


def _run(cell: Cell, layer: _Layer, sequence: Value, states: Sequence[Value], backwards: bool) -> list[Value]:
    """The last states, and then the output of every step."""
    projected, count = matmul(sequence, layer.input_weights) + layer.input_bias, sequence.shape[0]
    lengths = layer.node.optional(4)

    def body(draft: Draft, number: Value, before: Sequence[Value]) -> Step:
        time = number.like(count - 1) - number if backwards else number
        after = cell(layer, gather(imported(draft, projected), time, 0), before)
        if not lengths:
            return Step(after, after[:1])
        is_running = apply("LESS", time, unsqueeze(imported(draft, lengths), [1]))
        kept = [apply("SELECT_V2", is_running, new, old) for new, old in zip(after, before, strict=True)]
        return Step(kept, [apply("SELECT_V2", is_running, after[0], after[0].like(0))])

    *last, outputs = repeat(sequence.draft, count, states, body)
    return [*last, reverse(outputs, 0) if backwards else outputs]


def _recurrent(cell: Cell, state_count: int, default_activations: Sequence[str], node: Node) -> list[Value]:
    batch_first, directions = node.get("layout", 0), node.choose("direction", _DIRECTIONS, "forward")
    node.ignore("output_sequence")  # of old opsets, where it only says whether the first output is used

    def time_first(value: Value) -> Value:
        return move_axis(value, 1, 0) if batch_first else value

    check(node.input().rank == 3, f"a sequence of shape {node.input().shape} does not have 3 axes")
    sequence, each = time_first(node.input()), len(default_activations)
    activations = list(_activations(node, list(default_activations) * len(directions)))
    results = []
    for direction, backwards in enumerate(directions):
        layer = _layer(node, direction, activations[direction * each :][:each])
        units = layer.state_weights.shape[0]
        node.require("hidden_size", units)
        given = [node.optional(5 + place) for place in range(state_count)]
        initial = [
            _of_direction(time_first(state), direction) if state else sequence.like(0) for state in given
        ]
        states = [expand(state, (sequence.shape[1], units)) for state in initial]
        results.append(_run(cell, layer, sequence, states, backwards))
    *last, outputs = zip(*results, strict=True)
    joined = stack(outputs, 1)
    return [move_axis(joined, 2, 0) if batch_first else joined, *[time_first(stack(state)) for state in last]]


_lstm = partial(_recurrent, _lstm_cell, 2, ["Sigmoid", "Tanh", "Tanh"])

TRANSLATORS: dict[str, Translator] = {
    "com.microsoft.DynamicQuantizeLSTM": _lstm,
    "GRU": partial(_recurrent, _gru_cell, 1, ["Sigmoid", "Tanh"]),
    "LSTM": _lstm,
    "RNN": partial(_recurrent, _plain_cell, 1, ["Tanh"]),
}

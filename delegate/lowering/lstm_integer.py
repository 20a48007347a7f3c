"""The arithmetic of an LSTM with int8 activations and weights, and int16 gates and cell state."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litekiln.graph.shapes.products import LstmInputs
from litekiln.graph.tensor import DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder, Element
from litekiln.kernels.ir.expression import Expr, cast, clamp, load, select
from litekiln.kernels.ir.indexing import Indices
from litekiln.kernels.ir.requantize import Requantization, requantize, rounding_shift
from litekiln.lowering import fixed_point
from litekiln.lowering.lstm_cell import Cell, Gate, require_all, sum_rows
from litekiln.lowering.lstm_tables import GATE_BITS, ONE, logistic, saturate, tanh
from litekiln.lowering.node import Input, Node, Operand, require
from litekiln.lowering.products import INT8, INT16, INT32, INT64, matrix_product
from litekiln.lowering.quantized import power_of_two_exponent, require_quantized, single

_INTERMEDIATES = 5  # the four gates before their layer norms, and the output before its projection
_GATE_SCALE = 2.0 ** (GATE_BITS - 15)
_LARGEST_STATE_BITS = 6
_NORM_BITS = 10  # the extra precision of a layer norm's mean
_VECTOR = 16  # TfLite's peephole rounds one way in whole vectors of this many, and another in the rest


def _scaling(
    multipliers: Sequence[float], repeats: int = 1, zero_point: int = 0, dtype: DType = INT32
) -> Requantization:
    require(max(multipliers) < 2**30, "the scales give a multiplier that is out of range")
    return Requantization.of(np.repeat(multipliers, repeats), zero_point=zero_point, limits=dtype.limits)


def _multiplier(weights: Operand, source: Operand, scale: float) -> float:
    """From a sum of products to steps of `scale`. TfLite works it out in float32, unlike a convolution's."""
    return single(single(weights.scale * source.scale) / scale)


def _clipped(value: Expr, limit: float, operand: Operand) -> Expr:
    steps = int(min(single(limit / operand.scale), operand.dtype.limits[1]))
    return clamp(value, -steps, steps) if steps > 0 else value


class IntegerCell(Cell):
    gate_type = INT16
    hidden_type = INT8

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        require(len(node.intermediates) == _INTERMEDIATES, "an int8 LSTM must have 16-bit gates")
        self.require_types(weights=INT8, peepholes=INT16, biases=INT32, norms=INT16)
        self.output_state = node.input(LstmInputs.OUTPUT_STATE)
        self.cell_state = node.input(LstmInputs.CELL_STATE)
        require_all([self.output_state], INT8, "output state")
        require_all([self.cell_state], INT16, "cell state")
        require_quantized(node.input(0), node.output, self.output_state, self.cell_state)
        self.unprojected = node.intermediates[-1]
        used = [node.intermediates[gate.number] for gate in self.gates if self.is_normalized]
        require(all(item.scale > 0 for item in [*used, self.unprojected]), "an intermediate has no scale")
        self.state_bits = 15 + (power_of_two_exponent(self.cell_state.scale) or 0)
        require(
            0 <= self.state_bits <= _LARGEST_STATE_BITS,
            "the cell state's scale must be a power of two from 2**-15 to 2**-9",
        )
        # TfLite steps through the cells by the output's width.
        require(
            self.gates[-1].peephole is None or self.cells == self.outputs,
            "an int8 LSTM with peepholes must have as many outputs as cells",
        )
        self.recurrent_weights = self.stacked(lambda gate: gate.recurrent_weights)

    def _gate_scale(self, gate: Gate) -> float:
        return self.node.intermediates[gate.number].scale if self.is_normalized else _GATE_SCALE

    def _to_gates(self, source: Input, weights: Sequence[Input], dtype: DType) -> Requantization:
        pairs = zip(weights, self.gates, strict=True)
        multipliers = [_multiplier(item, source, self._gate_scale(gate)) for item, gate in pairs]
        return _scaling(multipliers, self.cells, dtype=dtype)

    def weigh_inputs(self, rows: Buffer) -> Buffer:
        build = self.node.build
        source = self.node.input(0)
        product = matrix_product(
            build, rows, self.stacked(lambda gate: gate.input_weights), self.input_bias()
        )
        to_gates = self._to_gates(source, [gate.input_weights for gate in self.gates], INT16)
        return product.contract(
            build,
            INT16,
            lambda total, at: requantize(product.biased(total, at), to_gates, at[3]),
            (source.zero_point, 0),
        )

    def add_recurrence(self, build: Builder, output: Buffer, from_inputs: Element) -> Buffer:
        to_gates = self._to_gates(self.output_state, [gate.recurrent_weights for gate in self.gates], INT32)
        return matrix_product(build, output, self.recurrent_weights).contract(
            build,
            INT16,
            lambda total, at: saturate(requantize(total, to_gates, at[3]) + from_inputs(at)),
            (self.output_state.zero_point, 0),
        )

    def add_peephole(self, gate: Gate, weights: Input, value: Expr, state: Expr, channel: Expr) -> Expr:
        to_gate = _scaling([single(2.0 ** (self.state_bits - 15) * weights.scale / self._gate_scale(gate))])
        mantissa = int(to_gate.mantissas[0])
        exponent = int(to_gate.exponents[0])
        product = load(weights.buffer, [channel]) * state
        high = fixed_point.multiply(product << max(exponent, 0), mantissa)
        count = max(-exponent, 0)
        half_up = ((high >> (count - 1)) + 1) >> 1 if count else high
        is_in_vector = channel < self.cells // _VECTOR * _VECTOR
        return saturate(value + select(is_in_vector, half_up, rounding_shift(high, count)))

    def normalize(self, build: Builder, gate: Gate, factors: Input, values: Buffer) -> Element:
        means, variances = self._moments(build, values, max(int(single(10000 * factors.scale)), 1))
        gain = fixed_point.inverse_square_root
        mantissas = build.map(means.shape, INT32, lambda at: gain(load(variances, at))[0])
        exponents = build.map(means.shape, INT32, lambda at: gain(load(variances, at))[1])
        to_gate = _scaling([factors.scale / _GATE_SCALE], dtype=INT16)

        def element(at: Indices) -> Expr:
            centred = (load(values, at) << _NORM_BITS) - load(means, at)
            normal = fixed_point.scale_by(centred, load(mantissas, at), load(exponents, at))
            weighed = normal * load(factors.buffer, at[3:]) + load(gate.bias.buffer, at[3:])
            return requantize(rounding_shift(weighed, _NORM_BITS), to_gate)

        return element

    def _moments(self, build: Builder, values: Buffer, fallback: int) -> tuple[Buffer, Buffer]:
        """Each row's mean, with extra bits, and its variance, or `fallback` if that is under one."""
        sums = sum_rows(build, values.shape, INT64, lambda at: cast(load(values, at), INT64))
        squares = sum_rows(
            build, values.shape, INT64, lambda at: cast(load(values, at) * load(values, at), INT64)
        )
        means = build.map(sums.shape, INT32, lambda at: (load(sums, at) << _NORM_BITS) / self.cells)

        def variance(at: Indices) -> Expr:
            mean = cast(load(means, at), INT64)
            bits = 2 * _NORM_BITS
            whole = cast((load(squares, at) * ((1 << bits) // self.cells) - mean * mean) >> bits, INT32)
            return select(whole < 1, fallback, whole)

        return means, build.map(sums.shape, INT32, variance)

    def update(self, state: Expr, forget: Expr, candidate: Expr, admit: Expr | None) -> Expr:
        kept = logistic(forget)
        admitted = ONE - kept if admit is None else logistic(admit)
        added = rounding_shift(admitted * tanh(candidate), 15 + self.state_bits)
        updated = saturate(rounding_shift(kept * state, 15) + added)
        return _clipped(updated, self.node.options["cell_clip"], self.cell_state)

    def hidden(self, state: Expr, emit: Expr) -> Expr:
        to_hidden = _scaling([single(2.0**-30 / self.unprojected.scale)], 1, self._hidden_zero(), INT8)
        return requantize(logistic(emit) * tanh(state, self.state_bits), to_hidden)

    def _hidden_zero(self) -> int:
        """The hidden state's zero point, which TfLite negates if a projection follows."""
        return -self.unprojected.zero_point if self.projection else self.unprojected.zero_point

    def project(self, build: Builder, hidden: Buffer, weights: Input) -> Buffer:
        bias = self.projection_bias.buffer if self.projection_bias else None
        product = matrix_product(build, hidden, weights.buffer, bias)
        multiplier = _multiplier(weights, self.unprojected, self.output_state.scale)
        to_output = _scaling([multiplier], 1, self.output_state.zero_point, INT8)

        def finish(total: Expr, at: Indices) -> Expr:
            value = requantize(product.biased(total, at), to_output)
            return _clipped(value, self.node.options["proj_clip"], self.node.output)

        return product.contract(build, INT8, finish, (self._hidden_zero(), 0))

"""The arithmetic of an LSTM with float activations, and float or dynamic-range weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litekiln.graph.shapes.products import LstmInputs
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder, Element, Epilogue
from litekiln.kernels.ir.expression import Expr, cast, clamp, load
from litekiln.kernels.ir.functions import logistic, square_root
from litekiln.kernels.ir.indexing import Indices
from litekiln.lowering.dynamic_range import Sharing, apply_activation, lower_dynamic_range, quantize_source
from litekiln.lowering.lstm_cell import Cell, Gate, require_all, sum_rows
from litekiln.lowering.node import Input, Node, require
from litekiln.lowering.products import FLOAT32, INT8, UINT8, Product, matrix_product
from litekiln.lowering.quantized import fused_activation

_VARIANCE_FLOOR = 1e-8


def _clipped(value: Expr, limit: float) -> Expr:
    return clamp(value, -limit, limit) if limit > 0 else value


class FloatCell(Cell):
    gate_type = hidden_type = FLOAT32

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        weights = self.gates[0].input_weights.dtype
        require(weights in (FLOAT32, INT8, UINT8), f"float32 input cannot have {weights} weights")
        self.require_types(weights=weights, peepholes=weights, biases=FLOAT32, norms=FLOAT32)
        require_all(
            [node.input(LstmInputs.OUTPUT_STATE), node.input(LstmInputs.CELL_STATE)], FLOAT32, "states"
        )
        self.activation = fused_activation(node)
        # With none, TfLite reads stale scratch memory.
        require(self.activation != "NONE", "the cell needs an activation")
        self.recurrent_weights = self.stacked(lambda gate: gate.recurrent_weights)

    def _multiply(self, build: Builder, product: Product, parts: Sequence[Input], finish: Epilogue) -> Buffer:
        """The product's weights are `parts`, stacked."""
        if product.weights.dtype.is_float:
            return product.contract(build, FLOAT32, lambda total, at: finish(product.biased(total, at), at))
        scales = np.array([part.scale for part in parts], np.float32).repeat(parts[0].shape[0])
        return lower_dynamic_range(
            build, product, quantize_source(build, product, Sharing.ROW), scales, finish
        )

    def weigh_inputs(self, rows: Buffer) -> Buffer:
        build = self.node.build
        weights = self.stacked(lambda gate: gate.input_weights)
        product = matrix_product(build, rows, weights, self.input_bias())
        return self._multiply(
            build, product, [gate.input_weights for gate in self.gates], lambda sums, _: sums
        )

    def add_recurrence(self, build: Builder, output: Buffer, from_inputs: Element) -> Buffer:
        product = matrix_product(build, output, self.recurrent_weights)
        parts = [gate.recurrent_weights for gate in self.gates]
        return self._multiply(build, product, parts, lambda sums, at: from_inputs(at) + sums)

    def add_peephole(self, gate: Gate, weights: Input, value: Expr, state: Expr, channel: Expr) -> Expr:
        weight = load(weights.buffer, [channel])
        if not weights.dtype.is_float:
            weight = cast(cast(weight, INT8), FLOAT32) * weights.scale
        return value + weight * state

    def normalize(self, build: Builder, gate: Gate, factors: Input, values: Buffer) -> Element:
        sums = sum_rows(build, values.shape, FLOAT32, lambda at: load(values, at))

        def centred(at: Indices) -> Expr:
            return load(values, at) - load(sums, at) / self.cells

        squares = sum_rows(build, values.shape, FLOAT32, lambda at: centred(at) * centred(at))
        gains = build.map(
            squares.shape,
            FLOAT32,
            lambda at: 1 / square_root(load(squares, at) / self.cells + _VARIANCE_FLOOR),
        )
        return lambda at: (
            centred(at) * load(gains, at) * load(factors.buffer, at[3:]) + load(gate.bias.buffer, at[3:])
        )

    def update(self, state: Expr, forget: Expr, candidate: Expr, admit: Expr | None) -> Expr:
        kept = logistic(forget)
        admitted = 1 - kept if admit is None else logistic(admit)
        updated = kept * state + admitted * apply_activation(candidate, self.activation)
        return _clipped(updated, self.node.options["cell_clip"])

    def hidden(self, state: Expr, emit: Expr) -> Expr:
        return logistic(emit) * apply_activation(state, self.activation)

    def project(self, build: Builder, hidden: Buffer, weights: Input) -> Buffer:
        bias = self.projection_bias.buffer if self.projection_bias else None
        product = matrix_product(build, hidden, weights.buffer, bias)
        limit = self.node.options["proj_clip"]
        return self._multiply(build, product, [weights], lambda sums, _: _clipped(sums, limit))

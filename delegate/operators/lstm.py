"""LSTM and UNIDIRECTIONAL_SEQUENCE_LSTM: one Contract for the inputs of all steps, then a Scan."""

from __future__ import annotations

from collections.abc import Sequence

from litekiln.graph.extents import same
from litekiln.graph.shapes.products import LstmInputs
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.expression import Expr, as_index, load
from litekiln.kernels.ir.indexing import Indices
from litekiln.lowering.lstm_basic import lower_basic_lstm
from litekiln.lowering.lstm_cell import Cell
from litekiln.lowering.lstm_float import FloatCell
from litekiln.lowering.lstm_integer import IntegerCell
from litekiln.lowering.node import Node, Support
from litekiln.lowering.products import FLOAT32, INT8
from litekiln.lowering.quantized import require_same_type, require_type


def validate_lstm_operator(node: Node) -> Buffer | list[Buffer]:
    if node.options["kernel_type"] == "BASIC":
        return lower_basic_lstm(node)
    return node.build.view(
        _lower_steps(node, 1, node.input(0).shape[0], is_time_major=True), node.output.shape
    )


def validate_unidirectional_sequence_lstm_operator(node: Node) -> Buffer:
    first, second, _ = node.input(0).shape
    if node.options["time_major"]:
        return _lower_steps(node, first, second, is_time_major=True)
    return node.build.transpose(_lower_steps(node, second, first, is_time_major=False), (1, 0, 2))


def _cell(node: Node) -> Cell:
    require_type(node.input(0), (FLOAT32, INT8))
    require_same_type(node.input(0), node.output)
    return FloatCell(node) if node.output.dtype.is_float else IntegerCell(node)


def _lower_steps(node: Node, steps: int, batch: int, is_time_major: bool) -> Buffer:
    """The outputs, as [steps, batch, width]."""
    build = node.build
    cell = _cell(node)
    from_inputs = cell.weigh_inputs(node.input(0).buffer)

    def body(inner: Builder, step: Expr, states: Sequence[Buffer]) -> list[Buffer]:
        def this_step(at: Indices) -> Expr:
            row = step * batch + at[2] if is_time_major else at[2] * steps + step
            return load(from_inputs, (0, 0, row, at[3]))

        return cell.step(inner, this_step, *states)

    widths = {LstmInputs.OUTPUT_STATE: cell.outputs, LstmInputs.CELL_STATE: cell.cells}
    initial = [build.view(node.input(state).buffer, (1, 1, batch, width)) for state, width in widths.items()]
    if same(steps, 1):
        final = body(build, as_index(0), initial)
        outputs = final[0]
    else:
        carries = build.scan(steps, initial, body)
        final = [carry.state for carry in carries]
        outputs = carries[0].history
    for state, value in zip(widths, final, strict=True):
        node.updates[state] = build.view(value, node.input(state).shape)
    return build.view(outputs, (steps, batch, cell.outputs))


_TYPES = "float32, dynamic range, int8 with 16-bit gates"
_LIMITS = "no sparse or diagonal weights; int8 with peepholes needs as many outputs as cells"

OPERATORS: dict[str, Support] = {
    "LSTM": Support(validate_lstm_operator, f"{_TYPES}; the basic kernel in float32", _LIMITS),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Support(validate_unidirectional_sequence_lstm_operator, _TYPES, _LIMITS),
}

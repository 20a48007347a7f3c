"""Shape rules of the matrix products and the recurrent cells."""

from __future__ import annotations

import math
from typing import ClassVar

from litekiln.graph.shapes.elementwise import broadcast_shape
from litekiln.graph.shapes.operands import Operands, check
from litekiln.graph.shapes.sliding import check_bias
from litekiln.graph.tensor import Shape


class LstmInputs:
    """The positions of a full LSTM cell's inputs. Its gates are numbered: input, forget, cell, output."""

    WEIGHTS = range(1, 5)
    RECURRENT_WEIGHTS = range(5, 9)
    PEEPHOLES: ClassVar = {0: 9, 1: 10, 3: 11}  # by gate
    BIASES = range(12, 16)
    PROJECTION = 16
    PROJECTION_BIAS = 17
    OUTPUT_STATE = 18
    CELL_STATE = 19
    NORMS = range(20, 24)


def fully_connected(operands: Operands) -> Shape:
    operands.expect(2, 3)
    shape = operands.shape(0)
    units, depth = operands.shape(1, 2)
    check(
        depth and math.prod(shape) % depth == 0, f"an input of shape {shape} is not made of rows of {depth}"
    )
    check_bias(operands, 2, units)
    if not operands.options["keep_num_dims"]:
        return (math.prod(shape) // depth, units)
    check(shape[-1:] == (depth,), f"the last axis of the input {shape} must be {depth}")
    return (*shape[:-1], units)


def _matrix_shape(shape: Shape, is_transposed: bool) -> tuple[int, int]:
    *_, rows, columns = shape
    return (columns, rows) if is_transposed else (rows, columns)


def batch_matmul(operands: Operands) -> Shape:
    operands.expect(2)
    left, right = (operands.shape(position, 2, 3, 4, 5) for position in (0, 1))
    rows, left_depth = _matrix_shape(left, operands.options["adj_x"])
    right_depth, columns = _matrix_shape(right, operands.options["adj_y"])
    check(left_depth == right_depth, f"matrices of shapes {left} and {right} cannot be multiplied")
    return (*broadcast_shape(left[:-2], right[:-2]), rows, columns)


def _cell_outputs(operands: Operands, batches: int) -> int:
    """Check the operands of a full LSTM cell against each other, and give the width of its output."""
    operands.expect(20, 24)
    has = operands.has
    depth = operands.shape(0)[-1]
    cells, _ = operands.shape(LstmInputs.WEIGHTS[-1], 2)
    _, outputs = operands.shape(LstmInputs.RECURRENT_WEIGHTS[-1], 2)
    expected: dict[int, Shape] = {
        **dict.fromkeys(LstmInputs.WEIGHTS, (cells, depth)),
        **dict.fromkeys(LstmInputs.RECURRENT_WEIGHTS, (cells, outputs)),
        **dict.fromkeys([*LstmInputs.PEEPHOLES.values(), *LstmInputs.BIASES, *LstmInputs.NORMS], (cells,)),
        LstmInputs.PROJECTION: (outputs, cells),
        LstmInputs.PROJECTION_BIAS: (outputs,),
    }
    input_gate, *other_gates = zip(
        LstmInputs.WEIGHTS, LstmInputs.RECURRENT_WEIGHTS, LstmInputs.BIASES, strict=True
    )
    required = {position for gate in other_gates for position in gate}
    for position, shape in expected.items():
        if has(position) or position in required:
            operands.require_shape(position, shape)
    has_input_gate = any(map(has, input_gate))
    check(
        has_input_gate == all(map(has, input_gate)),
        "the input gate needs all of its weights and its bias, or none",
    )
    peepholes = [position for gate, position in LstmInputs.PEEPHOLES.items() if gate > 0 or has_input_gate]
    check(any(map(has, peepholes)) == all(map(has, peepholes)), "some peephole weights are missing")
    has_stray_bias = has(LstmInputs.PROJECTION_BIAS) and not has(LstmInputs.PROJECTION)
    check(not has_stray_bias, "there is a projection bias but no projection")
    check(min(operands.options["cell_clip"], operands.options["proj_clip"]) >= 0, "a clip is negative")
    operands.require_size(LstmInputs.OUTPUT_STATE, batches * outputs)
    operands.require_size(LstmInputs.CELL_STATE, batches * cells)
    return outputs


def _basic_lstm(operands: Operands) -> list[Shape]:
    """The shapes of the output, the state, and two temporaries: the joined inputs and the gates."""
    operands.expect(5)
    batches, depth = operands.shape(0, 2)
    _, cells = operands.shape(1, 2)
    expected = [(batches, cells), (4 * cells, depth + cells), (4 * cells,), (batches, cells)]
    for position, shape in enumerate(expected, 1):
        operands.require_shape(position, shape)
    return [(batches, cells), (batches, cells), (batches, depth + cells), (batches, 4 * cells)]


def lstm(operands: Operands) -> Shape | list[Shape]:
    if operands.options["kernel_type"] == "BASIC":
        return _basic_lstm(operands)
    batches, _ = operands.shape(0, 2)
    return (batches, _cell_outputs(operands, batches))


def sequence_lstm(operands: Operands) -> Shape:
    shape = operands.shape(0, 3)
    batches = shape[1] if operands.options["time_major"] else shape[0]
    return (*shape[:2], _cell_outputs(operands, batches))

"""Shape rules of the matrix products and the recurrent cells."""

from __future__ import annotations

import math

from litekiln.graph.shapes.elementwise import broadcast_shape
from litekiln.graph.shapes.operands import Operands, check
from litekiln.graph.shapes.sliding import check_bias
from litekiln.graph.tensor import Shape


def fully_connected(operands: Operands) -> Shape:
    operands.expect(2, 3)
    shape, (units, depth) = operands.shape(0), operands.shape(1, 2)
    check(depth and not math.prod(shape) % depth, f"an input of shape {shape} is not made of rows of {depth}")
    check_bias(operands, 2, units)
    if not operands.options["keep_num_dims"]:
        return (math.prod(shape) // depth, units)
    check(shape[-1:] == (depth,), f"the last axis of the input {shape} must be {depth}")
    return (*shape[:-1], units)


def batch_matmul(operands: Operands) -> Shape:
    operands.expect(2)
    left, right = (operands.shape(position, 2, 3, 4, 5) for position in (0, 1))
    rows, left_depth = left[-2:][:: -1 if operands.options["adj_x"] else 1]
    right_depth, columns = right[-2:][:: -1 if operands.options["adj_y"] else 1]
    check(left_depth == right_depth, f"matrices of shapes {left} and {right} cannot be multiplied")
    return (*broadcast_shape(left[:-2], right[:-2]), rows, columns)


def _cell_outputs(operands: Operands, batches: int) -> int:
    """Check the operands of a full LSTM cell against each other, and give the width of its output."""
    operands.expect(20, 24)
    depth, cells, outputs = operands.shape(0)[-1], operands.shape(4, 2)[0], operands.shape(8, 2)[1]
    expected: dict[int, Shape] = {
        **dict.fromkeys(range(1, 5), (cells, depth)),  # input weights of the four gates
        **dict.fromkeys(range(5, 9), (cells, outputs)),  # recurrent weights
        **dict.fromkeys([*range(9, 16), *range(20, 24)], (cells,)),  # peepholes, biases, layer norms
        16: (outputs, cells),  # projection
        17: (outputs,),
    }
    for position, shape in expected.items():
        if operands.has(position) or position in (2, 3, 6, 7, 13, 14, 15):
            operands.require_shape(position, shape)
    has = operands.has
    check(has(1) == has(5) == has(12), "the input gate needs all of its weights and its bias, or none")
    check(has(10) == has(11) and (not has(1) or has(9) == has(10)), "some peephole weights are missing")
    check(has(16) or not has(17), "there is a projection bias but no projection")
    check(min(operands.options["cell_clip"], operands.options["proj_clip"]) >= 0, "a clip is negative")
    operands.require_size(18, batches * outputs)
    operands.require_size(19, batches * cells)
    return outputs


def _basic_lstm(operands: Operands) -> list[Shape]:
    """Gives the output, the state, and two temporaries: the joined inputs and the gates."""
    operands.expect(5)
    (batches, depth), (_, cells) = operands.shape(0, 2), operands.shape(1, 2)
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
    return (*shape[:2], _cell_outputs(operands, shape[1 if operands.options["time_major"] else 0]))

"""The BASIC kernel of LSTM: one matrix over the input and the last output."""

from __future__ import annotations

from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import FLOAT32, Expr, load, select
from litekiln.kernels.ir.functions import logistic, tanh
from litekiln.kernels.ir.indexing import Indices
from litekiln.lowering.node import Node, require
from litekiln.lowering.products import matrix_product

_LAST_OUTPUT = 1
_LAST_STATE = 4
_ADMIT, _CANDIDATE, _FORGET, _EMIT = range(4)


def lower_basic_lstm(node: Node) -> list[Buffer]:
    """The output, the state, and the two temporaries that TfLite lists as outputs."""
    # TfLite's uint8 form has no reference kernel: it rounds as the host's matrix library does.
    require(all(operand.dtype is FLOAT32 for operand in node.inputs), "a basic LSTM must be all float32")
    source, last_output, weights, bias, last_state = (operand.buffer for operand in node.inputs)
    require(weights.size, "the weights are empty")
    build = node.build
    depth = source.shape[1]
    cells = last_state.shape[1]
    joined = build.map(
        node.outputs[2].shape,
        FLOAT32,
        lambda at: select(at[1] < depth, load(source, at), load(last_output, (at[0], at[1] - depth))),
    )
    product = matrix_product(build, joined, weights, bias)
    sums = build.view(product.contract(build, FLOAT32, product.biased), node.outputs[3].shape)

    def gate(number: int, at: Indices) -> Expr:
        total = load(sums, (at[0], at[1] + number * cells))
        return tanh(total) if number == _CANDIDATE else logistic(total)

    state = build.map(
        last_state.shape,
        FLOAT32,
        lambda at: gate(_ADMIT, at) * gate(_CANDIDATE, at) + gate(_FORGET, at) * load(last_state, at),
    )
    output = build.map(state.shape, FLOAT32, lambda at: gate(_EMIT, at) * tanh(load(state, at)))
    node.updates.update({_LAST_OUTPUT: output, _LAST_STATE: state})
    return [output, state, joined, sums]

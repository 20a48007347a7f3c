"""Writing rows of a tensor list, which converters spell as `x[:i]`, the rows and `x[i + n:]`, concatenated.

The data decides the two slices' shapes, but not the result's, so the three nodes are lowered as one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from litekiln.graph.model import ABSENT, Graph
from litekiln.graph.shapes.operands import check as check_operands
from litekiln.graph.shapes.operands import resolve_axis, with_size
from litekiln.graph.tensor import Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.expression import Expr, as_index, check, linear_form, load
from litekiln.kernels.ir.indexing import Indices
from litekiln.kernels.ir.scalars import Scalars
from litekiln.lowering.data_movement import INDICES, is_quantized_alike
from litekiln.lowering.node import Input, Operand, require

_NOT_FIXED = "the data decides the shape of a concatenation of slices"
_REST = -1  # as the size of a slice


class Splice(NamedTuple):
    """Three nodes. Only the concatenation reads the slices, and both are of one tensor."""

    head: int
    tail: int
    concatenation: int


def find_splices(graph: Graph) -> list[Splice]:
    operators = graph.operators
    reads = Counter([*graph.outputs, *(tensor for operator in operators for tensor in operator.inputs)])
    slices = {
        operator.outputs[0]: node
        for node, operator in enumerate(operators)
        if operator.code == "SLICE" and (len(operator.inputs), len(operator.outputs)) == (3, 1)
        if ABSENT not in operator.inputs and reads[operator.outputs[0]] == 1
    }
    splices = []
    for node, operator in enumerate(operators):
        if operator.code == "CONCATENATION" and (len(operator.inputs), len(operator.outputs)) == (3, 1):
            head, rows, tail = operator.inputs
            if head in slices and tail in slices and rows != ABSENT:
                splices.append(Splice(slices[head], slices[tail], node))
    return [one for one in splices if operators[one.head].inputs[0] == operators[one.tail].inputs[0]]


def lower_splice(
    graph: Graph, splice: Splice, read: Callable[[int], Input], scalars: Scalars, build: Builder
) -> Buffer:
    """The list with its rows replaced. `read` gives the value of a tensor."""
    head, tail, concatenation = (graph.operators[node] for node in splice)
    whole, rows = read(head.inputs[0]), read(concatenation.inputs[1])
    others = [Operand(graph.tensors[operator.outputs[0]].info) for operator in (head, tail, concatenation)]
    are_alike = all(one.dtype is whole.dtype and is_quantized_alike(one, whole) for one in (rows, *others))
    require(are_alike, "the parts differ in type, scale or zero point")
    require(
        concatenation.options["fused_activation_function"] == "NONE", "a fused activation is not supported"
    )
    axis = resolve_axis(concatenation.options["axis"], len(whole.shape))
    fits = len(rows.shape) == len(whole.shape) and with_size(rows.shape, axis) == with_size(whole.shape, axis)
    check_operands(fits, f"rows of shape {rows.shape} do not fit a list of shape {whole.shape}")
    bounds = [read(tensor).buffer for tensor in (*head.inputs[1:], *tail.inputs[1:])]
    are_vectors = all(buffer.dtype in INDICES and buffer.shape == (len(whole.shape),) for buffer in bounds)
    require(are_vectors, "the bounds of a slice are not vectors of integers")
    start = _first_row(list(map(scalars.elements, bounds)), whole.shape, axis, rows.shape[axis])
    is_inside = (start >= 0) & (start <= whole.shape[axis] - rows.shape[axis])

    def write(at: Indices) -> tuple[Indices, Expr]:
        value = check(is_inside, load(rows.buffer, at), "slice index out of bounds")
        return (*at[:axis], at[axis] + as_index(start), *at[axis + 1 :]), value

    return build.scatter(
        whole.shape, whole.dtype, lambda at: load(whole.buffer, at), rows.shape, write, is_distinct=True
    )


def _first_row(bounds: Sequence[Sequence[Expr]], shape: Shape, axis: int, count: int) -> Expr:
    """Where the head ends. The slices must leave out `count` rows there, and nothing else."""
    head_begin, head_size, tail_begin, tail_size = bounds
    for position, extent in enumerate(shape):
        require(_is_among(head_begin[position], 0), _NOT_FIXED)
        if position != axis:
            require(_is_among(tail_begin[position], 0), _NOT_FIXED)
            require(
                all(_is_among(size[position], _REST, extent) for size in (head_size, tail_size)), _NOT_FIXED
            )
    start, stop = head_size[axis], tail_begin[axis]
    require(start.dtype is stop.dtype and linear_form(stop - start) == ({}, count), _NOT_FIXED)
    require(_is_among(tail_size[axis], _REST), _NOT_FIXED)
    return start


def _is_among(value: Expr, *numbers: int) -> bool:
    return value.is_constant and value.detail in numbers

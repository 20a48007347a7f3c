"""Lowers a whole subgraph for the node that calls it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from litekiln.graph.errors import LayerValidationError, UnsupportedError
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.scalars import Scalars
from litekiln.lowering.node import require
from litekiln.lowering.splices import Splice, find_splices, lower_splice

if TYPE_CHECKING:
    from litekiln.lowering.graph_lowering import Lowering


def lower_callee(lowering: Lowering, arguments: Sequence[Buffer], is_claimed: bool) -> list[Buffer]:
    """The outputs of `lowering.graph` for these inputs. Bytes pass as they are, whatever their scales."""
    graph = lowering.graph
    require(len(graph.inputs) == len(arguments), "its subgraph takes another number of inputs")
    for tensor, argument in zip(graph.inputs, arguments, strict=True):
        lowering.bind(tensor, argument)
    splices = {splice.concatenation: splice for splice in find_splices(graph)}
    deferred = {node for splice in splices.values() for node in (splice.head, splice.tail)}
    for node, operator in enumerate(graph.operators):
        with _naming_in_errors(f"{operator.code!r}, node {node} of its subgraph"):
            if node in splices:
                _add_splice(lowering, splices[node], is_claimed)
            elif node not in deferred:
                lowering.add(node, is_claimed=is_claimed)
    results = [lowering.buffer(tensor) for tensor in graph.outputs]
    require(not lowering.inputs, "its subgraph keeps state in a tensor of its own")
    return results


def _add_splice(lowering: Lowering, splice: Splice, is_claimed: bool) -> None:
    graph, operators = lowering.graph, lowering.graph.operators
    bounds = (tensor for node in (splice.head, splice.tail) for tensor in operators[node].inputs[1:])
    if all(lowering.buffer(tensor).is_constant for tensor in bounds):
        for node in splice:
            lowering.add(node, is_claimed=is_claimed)
        return
    build = Builder(lowering.origin or ())
    result = lower_splice(graph, splice, lowering.operand, Scalars(lowering.primitives), build)
    lowering.primitives += build.primitives
    lowering.bind(operators[splice.concatenation].outputs[0], result)


@contextlib.contextmanager
def _naming_in_errors(place: str) -> Iterator[None]:
    try:
        yield
    except (UnsupportedError, LayerValidationError) as error:
        raise type(error)(f"{place}: {error}") from error

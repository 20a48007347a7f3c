"""Finds the loops, branches and variables that litekiln could not run after a resize that TfLite allows.

An application may resize any axis, not only those that the file marks as free, and by then TfLite cannot take
a node back.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from litekiln.graph.errors import LayerValidationError, UnsupportedError
from litekiln.graph.model import Graph
from litekiln.graph.tensor import Shape
from litekiln.lowering.graph_lowering import Lowering
from litekiln.lowering.limits import UNSTEADY_SHAPE

_MOST_LONE_INPUTS = 4  # each trial lowers the graph again, so further inputs only grow together


def fail_when_resized(graph: Graph, order: Sequence[int], claimed: Container[int]) -> dict[int, str]:
    """The claimed nodes whose shapes would no longer agree, each with its reason."""
    refusals: dict[int, str] = {}
    for shapes in _grown_inputs(graph):
        refusals |= _unsteady_nodes(Lowering(graph, shapes), order, claimed)
    return refusals


def _grown_inputs(graph: Graph) -> Iterator[dict[int, Shape]]:
    """One axis longer by one: in every input that has it, and in each input alone."""
    stored = {index: graph.tensors[index].info.shape for index in graph.inputs}
    for axis in range(max(map(len, stored.values()), default=0)):
        grown = {
            index: (*shape[:axis], shape[axis] + 1, *shape[axis + 1 :])
            for index, shape in stored.items()
            if axis < len(shape)
        }
        yield grown
        if 1 < len(grown) <= _MOST_LONE_INPUTS:
            yield from ({index: shape} for index, shape in grown.items())


def _unsteady_nodes(lowering: Lowering, order: Sequence[int], claimed: Container[int]) -> dict[int, str]:
    """The search ends at a node that TfLite could not run at these shapes either."""
    unsteady = {}
    for node in order:
        try:
            if node in claimed:
                lowering.add(node, is_claimed=True)
            else:
                lowering.pass_over(node)
        except LayerValidationError:
            break
        except UnsupportedError as error:
            if UNSTEADY_SHAPE in str(error):
                unsteady[node] = f"after a resize, {error}"
    return unsteady

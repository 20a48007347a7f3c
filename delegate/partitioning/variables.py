"""Decides which resource variables litekiln keeps.

A delegate cannot reach the value that TfLite holds. So a variable is claimed with every node that names it,
in every subgraph, or not at all.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from litekiln.graph.errors import LayerValidationError, UnsupportedError
from litekiln.graph.model import Graph, Operator
from litekiln.graph.tensor import Array
from litekiln.lowering.graph_lowering import Lowering
from litekiln.partitioning.claim import Claim, Fragment, Subgraph
from litekiln.partitioning.linking import Linker, ReadSubgraph, callee_numbers, variable_name


@dataclass
class Initializer:
    """What the subgraph that a CALL_ONCE runs does to variables."""

    number: int
    values: dict[str, Array] = field(default_factory=dict)  # of those that it only assigns constants to
    does_no_more: bool = True

    def is_settled_by(self, claimed: Iterable[str]) -> bool:
        return self.does_no_more and self.values.keys() <= set(claimed)


def initializer_number(operator: Operator) -> int | None:
    numbers = callee_numbers(operator)
    return numbers[0] if operator.code == "CALL_ONCE" and numbers else None


def read_initializer(number: int, read: ReadSubgraph) -> Initializer:
    subgraph, initializer = read(number), Initializer(number)
    lowering, handles, others = Lowering(subgraph.graph), dict[int, str](), set[str]()
    for node, operator in enumerate(subgraph.graph.operators):
        if node in subgraph.unreadable or callee_numbers(operator):
            return Initializer(number, does_no_more=False)
        if name := variable_name(operator):
            handles |= dict.fromkeys(operator.outputs, name)
        elif (
            operator.code == "ASSIGN_VARIABLE"
            and (value := _assigned_constant(lowering, operator, handles)) is not None
        ):
            initializer.values[handles[operator.inputs[0]]] = value
        elif not _folds(lowering, node):
            initializer.does_no_more = False
            others.update(handles[tensor] for tensor in operator.inputs if tensor in handles)
    initializer.values = {name: value for name, value in initializer.values.items() if name not in others}
    return initializer


def _assigned_constant(lowering: Lowering, operator: Operator, handles: dict[int, str]) -> Array | None:
    if len(operator.inputs) == 2 and operator.inputs[0] in handles:
        with contextlib.suppress(UnsupportedError):
            operand = lowering.operand(operator.inputs[1])
            if operand.buffer.is_constant and operand.buffer.size and operand.buffer.dtype is operand.dtype:
                return operand.buffer.value
    return None


def _folds(lowering: Lowering, node: int) -> bool:
    try:
        lowering.add(node)
    except (UnsupportedError, LayerValidationError):
        return False
    return all(lowering.buffer(tensor).is_constant for tensor in lowering.graph.operators[node].outputs)


def names_in(subgraph: Subgraph) -> set[str]:
    return set(filter(None, map(variable_name, subgraph.graph.operators)))


def stranded_variables(
    linker: Linker, claim: Claim, fragments: Sequence[Fragment], initializer: int
) -> Iterator[str]:
    """The variables that this subgraph's claim cannot keep.

    All nodes of one must lie in one partition, since another delegate may reorder partitions that share no
    tensor. Its first value is stored early, which only goes unnoticed if the CALL_ONCE comes before its use.
    """
    operators, order = claim.graph.operators, claim.subgraph.order
    calls = (at for at, node in enumerate(order) if initializer_number(operators[node]) == initializer)
    too_early = {node for node in order[: next(calls, len(order))] if not variable_name(operators[node])}
    for name, users in linker.users.items():
        is_together = any(set(users).issubset(fragment.nodes) for fragment in fragments)
        if not is_together or not too_early.isdisjoint(users):
            yield name
    for fragment in fragments:
        yield from (linker.handles[tensor] for tensor in fragment.outputs if tensor in linker.handles)


def with_variables(fragment: Fragment, graph: Graph) -> Fragment:
    """The fragment with its variables' tensors among its inputs. TfLite does not know that it reads them."""
    read = {tensor for node in fragment.nodes for tensor in graph.operators[node].inputs}
    return replace(fragment, inputs=(*fragment.inputs, *sorted(read.intersection(graph.states))))

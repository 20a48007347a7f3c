"""Remove from a graph what its outputs do not need."""

from __future__ import annotations

from dataclasses import replace

from litekiln.graph.model import ABSENT, Graph, Operator


def live_operators(graph: Graph) -> list[Operator]:
    """The operators that the outputs depend on, and those without outputs, which have side effects."""
    needed, live = set(graph.outputs), []
    for operator in reversed(graph.operators):
        if not operator.outputs or not needed.isdisjoint(operator.outputs):
            needed.update(operator.inputs)
            live.append(operator)
    return live[::-1]


def prune(graph: Graph) -> Graph:
    """The graph with only its live operators, and with its tensors renumbered. It keeps all its inputs."""
    operators = live_operators(graph)
    used = {index for item in operators for index in item.inputs + item.outputs + item.intermediates}
    kept = sorted(used.union(graph.inputs, graph.outputs) - {ABSENT})
    renumbered = {ABSENT: ABSENT} | {old: new for new, old in enumerate(kept)}

    def moved(operator: Operator) -> Operator:
        inputs, outputs, intermediates = (
            tuple(renumbered[index] for index in group)
            for group in (operator.inputs, operator.outputs, operator.intermediates)
        )
        return replace(operator, inputs=inputs, outputs=outputs, intermediates=intermediates)

    return Graph(
        [graph.tensors[index] for index in kept],
        [moved(operator) for operator in operators],
        [renumbered[index] for index in graph.inputs],
        [renumbered[index] for index in graph.outputs],
        graph.name,
    )

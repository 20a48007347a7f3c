"""Remove from a graph what its outputs do not need."""

from __future__ import annotations

from dataclasses import replace

from litekiln.graph.model import ABSENT, Graph, Operator, Tensor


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
    used = used.union(graph.inputs, graph.outputs) - {ABSENT}
    for blocks in filter(None, [graph.tensors[index].blockwise for index in used]):
        used.update((blocks.scales, blocks.zero_points))
    kept = sorted(used - {ABSENT})
    renumbered = {ABSENT: ABSENT} | {old: new for new, old in enumerate(kept)}

    def moved(operator: Operator) -> Operator:
        inputs, outputs, intermediates = (
            tuple(renumbered[index] for index in group)
            for group in (operator.inputs, operator.outputs, operator.intermediates)
        )
        return replace(operator, inputs=inputs, outputs=outputs, intermediates=intermediates)

    def relinked(tensor: Tensor) -> Tensor:
        if not (blocks := tensor.blockwise):
            return tensor
        scales, zero_points = renumbered[blocks.scales], renumbered[blocks.zero_points]
        return replace(tensor, blockwise=replace(blocks, scales=scales, zero_points=zero_points))

    return Graph(
        [relinked(graph.tensors[index]) for index in kept],
        [moved(operator) for operator in operators],
        [renumbered[index] for index in graph.inputs],
        [renumbered[index] for index in graph.outputs],
        graph.name,
    )

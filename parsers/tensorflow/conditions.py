"""Resolve TensorFlow 1's Switch and Merge on a constant, such as a frozen `is_training`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from litekiln.parsers.blame import blaming
from litekiln.parsers.source import SourceGraph, SourceNode

_PASSING_ON = ("Identity", "PlaceholderWithDefault", "Snapshot", "Squeeze", "StopGradient", "Switch")


def resolve_conditions(graph: SourceGraph, controls: Mapping[str, Sequence[str]]) -> None:
    """Drop the branches that are never taken, and make their Switch and Merge nodes identities.

    `controls` names the nodes that each node waits for. They are how a constant belongs to a branch.
    """
    writers = {name: node for node in graph.nodes for name in node.outputs}
    predicates = {
        node: _truth(node.inputs[1], writers)
        for node in graph.nodes
        if node.operator == "Switch" and len(node.inputs) == 2
    }
    # A Switch passes its input to output 1 if the predicate is true, and to output 0 if not.
    taken = {node: int(truth) for node, truth in predicates.items() if truth is not None}
    untaken = [
        name for node, port in taken.items() for name in node.outputs if node.outputs.index(name) != port
    ]
    dead_nodes, dead_tensors = _never_run(graph.nodes, untaken, controls)
    kept = []
    for node in graph.nodes:
        live_inputs = [name for name in node.inputs if name not in dead_tensors]
        if node in dead_nodes:
            continue
        if node in taken:
            kept.append(
                replace(
                    node, operator="Identity", inputs=node.inputs[:1], outputs=node.outputs[taken[node] :][:1]
                )
            )
        elif node.operator == "Merge" and len(live_inputs) == 1:
            kept.append(replace(node, operator="Identity", inputs=live_inputs))
        else:
            kept.append(node)
    graph.nodes = kept
    # `tf.cond` copies its predicate for each branch. A copy that nothing reads is still no output.
    copies = {
        name
        for node in kept
        for name in node.outputs
        if node.operator == "Identity" and _is_predicate(node, writers)
    }
    graph.outputs = [name for name in graph.outputs if name not in dead_tensors and name not in copies]


def _is_predicate(identity: SourceNode, writers: Mapping[str, SourceNode]) -> bool:
    sources = [writers[name] for name in identity.inputs if name in writers]
    return any(source.operator == "Switch" and len(set(source.inputs)) == 1 for source in sources) or (
        identity.name.endswith("pred_id")
    )


def _truth(name: str, writers: Mapping[str, SourceNode]) -> bool | None:
    """The value of a predicate, if it is a constant."""
    is_negated = False
    for _ in writers:  # bounded, since a damaged graph may have a cycle
        node = writers.get(name)
        if node and node.operator == "Const":
            with blaming(f"node {node.name!r} (Const)"):
                return bool(node.attributes()["value"].item()) != is_negated
        if not node or not node.inputs or node.operator not in (*_PASSING_ON, "LogicalNot"):
            break
        name, is_negated = node.inputs[0], is_negated != (node.operator == "LogicalNot")
    return None


def _never_run(
    nodes: Sequence[SourceNode], untaken: Sequence[str], controls: Mapping[str, Sequence[str]]
) -> tuple[set[SourceNode], set[str]]:
    """The nodes and tensors that depend on untaken outputs. A Merge needs only one of its inputs."""
    readers, waiters = defaultdict(list), defaultdict(list)
    for node in nodes:
        for name in node.inputs:
            readers[name].append(node)
        for name in controls.get(node.name, ()):
            waiters[name].append(node)
    dead_nodes, dead_tensors = set(), set(untaken)
    pending = [node for name in untaken for node in readers[name]]
    while pending:
        node = pending.pop()
        if node in dead_nodes or (node.operator == "Merge" and not dead_tensors.issuperset(node.inputs)):
            continue
        dead_nodes.add(node)
        dead_tensors.update(node.outputs)
        pending += [*waiters[node.name], *[reader for name in node.outputs for reader in readers[name]]]
    return dead_nodes, dead_tensors

"""Choose the nodes of a source graph that some outputs need, and say how to leave others out."""

from __future__ import annotations

import graphlib
import shlex
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Sequence

from litekiln.graph.errors import ParseError
from litekiln.parsers.names import unknown_name
from litekiln.parsers.source import SourceGraph, SourceNode

_MAX_SUGGESTED = 6  # a cut through more tensors than this helps nobody


def _producers(source: SourceGraph) -> dict[str, SourceNode]:
    producers: dict[str, SourceNode] = {}
    for node in source.nodes:
        for name in filter(None, node.outputs):
            if name in producers or name in source.inputs or name in source.constants:
                raise ParseError(f"node {node.name!r} writes {name!r}, which is already defined")
            producers[name] = node
    return producers


def tensor_names(source: SourceGraph) -> dict[str, str]:
    """The tensor behind each name that a caller may use."""
    return {name: name for name in (*source.inputs, *source.constants, *_producers(source))} | source.aliases


def resolve_outputs(source: SourceGraph, requested: Sequence[str] | None) -> dict[str, str]:
    """The tensor behind each output name."""
    tensors = tensor_names(source)
    names = source.outputs if requested is None else requested
    if not names:
        raise ParseError("the model has no outputs" if requested is None else "no outputs were requested")
    for name in names:
        if name not in tensors:
            raise ParseError(unknown_name("tensor", name, tensors))
    return {name: tensors[name] for name in names}


def ancestors(source: SourceGraph, tensors: Collection[str], given: Container[str]) -> list[SourceNode]:
    """The nodes between the given tensors and the wanted ones, in an order in which they can run."""
    producers = {name: node for name, node in _producers(source).items() if name not in given}
    parents: dict[SourceNode, list[SourceNode]] = {}
    waiting = [producers[name] for name in tensors if name in producers]
    while waiting:
        node = waiting.pop()
        if node in parents:
            continue
        for name in node.reads:
            if not (name in producers or name in given or name in source.inputs or name in source.constants):
                raise ParseError(f"node {node.name!r} reads {name!r}, which nothing defines")
        parents[node] = [producers[name] for name in node.reads if name in producers]
        waiting += parents[node]
    # The file's own order, where it is valid, is the one that keeps the fewest tensors alive.
    place = {node: number for number, node in enumerate(source.nodes)}
    if all(place[parent] < place[node] for node, group in parents.items() for parent in group):
        return sorted(parents, key=place.__getitem__)
    try:
        return list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        raise ParseError(
            "the graph has a cycle: " + " -> ".join(repr(n.name) for n in error.args[1])
        ) from None


def _with_nested(node: SourceNode) -> Iterator[SourceNode]:
    yield node
    for body in node.bodies:
        for inner in ancestors(body, body.outputs, node.captures):
            yield from _with_nested(inner)


def check_supported(nodes: Sequence[SourceNode], supported: Container[str], inputs: Collection[str]) -> None:
    """Refuse all the unsupported operators at once."""
    users, culprits = defaultdict(list), set()
    for outer in nodes:
        for node in _with_nested(outer):
            if node.operator not in supported:
                users[node.operator].append(node.name)
                culprits.add(outer)
    if users:
        described = [
            f"{operator!r} (node {first!r}{f' and {len(rest)} more' if rest else ''})"
            for operator, (first, *rest) in users.items()
        ]
        raise ParseError(f"unsupported operators: {', '.join(described)}{advice(nodes, culprits, inputs)}")


def advice(nodes: Sequence[SourceNode], culprits: Collection[SourceNode], inputs: Collection[str]) -> str:
    """The end of a message, with the options that would convert the model without these nodes."""
    computed = _descendants(nodes, inputs)  # as opposed to constants, at which nobody cuts a model
    written = {name for node in computed for name in node.outputs}
    behind = _descendants(nodes, [name for node in culprits for name in node.outputs]) | set(culprits)
    before = set(culprits)
    needed = {name for node in culprits for name in node.reads}
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            before.add(node)
            needed.update(node.reads)
    ends = [name for name in _crossing(nodes, set(nodes) - behind) if name in written]
    starts = [
        name
        for name in _crossing(nodes, before)
        if name in written or any(name in node.outputs for node in behind)
    ]
    choices = []
    if 0 < len(ends) <= _MAX_SUGGESTED:
        choices.append("to end before that, pass " + " ".join(f"--output {_argument(name)}" for name in ends))
    if 0 < len(starts) <= _MAX_SUGGESTED:
        options = " ".join(f"--input-shape {_argument(f'{name}=SIZES')}" for name in starts)
        choices.append(f"to start after that, pass {options}")
    return "".join(f"; {choice}" for choice in choices)


def _argument(text: str) -> str:
    return shlex.quote(text) if text.isprintable() else repr(text)


def _descendants(nodes: Sequence[SourceNode], tensors: Collection[str]) -> set[SourceNode]:
    reached, found = set(tensors), set()
    for node in nodes:
        if not reached.isdisjoint(node.reads):
            found.add(node)
            reached.update(node.outputs)
    return found


def _crossing(nodes: Sequence[SourceNode], part: Collection[SourceNode]) -> list[str]:
    """The tensors that one part of a graph writes and the rest reads."""
    read = {name for node in nodes if node not in part for name in node.reads}
    return [name for node in nodes if node in part for name in node.outputs if name in read]

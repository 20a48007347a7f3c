"""Finds out where each node of a model runs, without running it."""

from __future__ import annotations

import contextlib
import graphlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from litekiln.analysis.report import NodeReport, PartitionReport, Report, WorkloadReport
from litekiln.analysis.session import DelegateOptions, Session, Subject
from litekiln.diagnostics.dot import dot_graph
from litekiln.diagnostics.layers import TFLITE, Diagram, Layer, workload_name
from litekiln.graph.errors import ExecutionError, ModelNotFoundError
from litekiln.graph.model import ABSENT, Graph
from litekiln.options import parse_options
from litekiln.partitioning.linking import callee_numbers
from litekiln.partitioning.partition import Partition

_NOT_OFFERED = "litekiln was not offered its subgraph, or could not read it"


def inspect(model: str | os.PathLike[str] | bytes, options: DelegateOptions | None = None) -> Report:
    """Compile a .tflite file, or its bytes, with these delegate options, and say what became of each node."""
    try:
        content = model if isinstance(model, bytes) else Path(model).read_bytes()
    except FileNotFoundError as error:
        raise ModelNotFoundError(f"{error.filename}: no such file") from error
    return inspect_subject(Subject(content), {key: str(value) for key, value in (options or {}).items()})


def inspect_subject(subject: Subject, options: DelegateOptions) -> Report:
    preferred = parse_options(options).backends[0]
    session = Session(subject, options)
    problems = []
    for subgraph in sorted({subject.entry.subgraph, *(each.subgraph for each in subject.model.signatures)}):
        try:
            session.allocate(subgraph)
        except ExecutionError as error:  # the claims are known all the same, and may be what explains it
            problems.append(" ".join(str(error).split()))
    subgraphs = {claim: number for number, claim in session.claims.items()}
    partitions = {
        _describe(partition, index, subgraphs[partition.claim], preferred): partition
        for index, partition in enumerate(session.observation.partitions)
        if partition.claim in subgraphs
    }
    nodes: list[NodeReport] = []
    layers: list[Layer] = []
    guids, hosts = itertools.count(), _hosts(session, partitions)
    for number in range(len(subject.model.subgraphs)):
        own = {report: partition for report, partition in partitions.items() if report.subgraph == number}
        reports = list(_describe_nodes(session, number, list(own), hosts.get(number)))
        nodes += reports
        layers += _draw(session, number, reports, own, guids)
    return Report(tuple(nodes), tuple(partitions), tuple(problems), dot_graph(layers))


def _hosts(session: Session, partitions: Iterable[PartitionReport]) -> dict[int, PartitionReport]:
    """For each subgraph that claimed control flow calls, a partition inside which it runs."""
    hosts: dict[int, PartitionReport] = {}
    pending = [(partition, partition.subgraph, partition.nodes) for partition in partitions]
    while pending:
        partition, subgraph, nodes = pending.pop()
        operators = session.claims[subgraph].graph.operators
        for callee in (number for node in nodes for number in callee_numbers(operators[node])):
            if callee not in hosts and callee in session.claims:
                hosts[callee] = partition
                pending.append((partition, callee, tuple(session.claims[callee].subgraph.order)))
    return hosts


def _describe(partition: Partition, index: int, subgraph: int, preferred: str) -> PartitionReport:
    variant, nodes = partition.variant, partition.fragment.nodes
    if variant is None:
        return PartitionReport(index, subgraph, preferred, nodes, is_compiled=False)
    program, graph = variant.program, partition.claim.graph
    workloads = tuple(
        WorkloadReport(
            workload_name(graph, each),
            each.name,
            tuple(sorted(each.origin)),
            each.multiplies,
            each.bytes_moved,
        )
        for each in program.workloads
    )
    return PartitionReport(
        index,
        subgraph,
        variant.backend,
        nodes,
        is_compiled=True,
        workloads=workloads,
        arena_bytes=program.arena_bytes,
        constant_bytes=program.constant_bytes,
    )


def _describe_nodes(
    session: Session, subgraph: int, partitions: Sequence[PartitionReport], host: PartitionReport | None
) -> Iterator[NodeReport]:
    graph, claim = session.subject.model.subgraphs[subgraph], session.claims.get(subgraph)
    homes = {node: partition for partition in partitions for node in partition.nodes}
    if host and claim:
        homes = dict.fromkeys(claim.nodes, host) | homes
    for node, operator in enumerate(graph.operators):
        name = graph.tensors[operator.outputs[0]].name if operator.outputs else ""
        if home := homes.get(node):
            yield NodeReport(subgraph, node, operator.code, name, home.backend, None, home.index)
        else:
            reason = claim.refusals.get(node, _NOT_OFFERED) if claim else _NOT_OFFERED
            yield NodeReport(subgraph, node, operator.code, name, TFLITE, reason, None)


def _draw(
    session: Session,
    subgraph: int,
    nodes: Sequence[NodeReport],
    partitions: dict[PartitionReport, Partition],
    guids: Iterator[int],
) -> list[Layer]:
    graph = session.subject.model.subgraphs[subgraph]
    variants = {report.index: part.variant for report, part in partitions.items() if part.variant}
    shapes = {}
    for tensor in range(len(graph.tensors)):
        with contextlib.suppress(ValueError):  # a tensor that nothing uses has no shape
            shapes[tensor] = session.shape(subgraph, tensor)
    for variant in variants.values():  # TfLite's own go stale inside a partition
        shapes |= variant.all_shapes
    diagram = Diagram(graph, shapes, guids)
    diagram.add_inputs(graph.inputs, TFLITE)
    compiled = {report.nodes: variants[report.index] for report in partitions if report.is_compiled}
    for step in _in_running_order(graph, list(compiled)):
        if step in compiled:
            diagram.add_program(step, compiled[step].program.workloads, compiled[step].backend)
        else:
            node = nodes[step[0]]
            diagram.add_node(node.index, node.backend, {"Reason": node.reason} if node.reason else {})
    diagram.add_outputs(graph.outputs, TFLITE)
    return diagram.layers


def _in_running_order(graph: Graph, groups: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """The groups, and each other node alone, with writers before their readers."""
    grouped = {node: group for group in groups for node in group}
    steps = [*groups, *((node,) for node in range(len(graph.operators)) if node not in grouped)]
    places = {node: place for place, step in enumerate(steps) for node in step}
    writers: dict[int, int] = {}
    order: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for node, operator in enumerate(graph.operators):
        needed = {writers[tensor] for tensor in operator.inputs if tensor in writers}
        order.add(places[node], *needed - {places[node]})
        writers |= {tensor: places[node] for tensor in operator.outputs if tensor != ABSENT}
    return [steps[place] for place in order.static_order()]

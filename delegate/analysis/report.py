"""What `litekiln.inspect` returns."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class NodeReport:
    subgraph: int
    index: int  # what `exclude-nodes` takes
    operator: str
    output: str  # the name of its first output
    backend: str  # "TfLite" if it stays there
    reason: str | None  # why it stays
    partition: int | None


@dataclass(frozen=True)
class WorkloadReport:
    name: str
    kernel: str
    nodes: tuple[int, ...]  # more than one makes it a fusion
    multiplies: int
    bytes_moved: int


@dataclass(frozen=True)
class PartitionReport:
    index: int
    subgraph: int
    backend: str
    nodes: tuple[int, ...]
    is_compiled: bool  # if not, its shapes are known only in an inference, and the rest is empty
    workloads: tuple[WorkloadReport, ...] = ()
    arena_bytes: int = 0
    constant_bytes: int = 0


@dataclass(frozen=True)
class Report:
    nodes: tuple[NodeReport, ...]
    partitions: tuple[PartitionReport, ...]
    problems: tuple[str, ...]  # why TfLite could not prepare the model, such as an unknown custom operator
    dot: str  # the optimised graph, for Graphviz

    @property
    def claimed(self) -> list[NodeReport]:
        return [node for node in self.nodes if node.reason is None]

    @property
    def unclaimed(self) -> list[NodeReport]:
        return [node for node in self.nodes if node.reason is not None]

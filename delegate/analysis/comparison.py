"""Checks litekiln against TfLite's reference kernels, and finds the first node that differs."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version

from litekiln.analysis.differences import FLOAT_TOLERANCE, Difference, difference
from litekiln.analysis.session import DelegateOptions, Session, Subject
from litekiln.graph.errors import ExecutionError
from litekiln.graph.model import ABSENT
from litekiln.graph.tensor import Array, DType, Shape
from litekiln.graph.writer import write_model

ORACLE = "LiteRT 2.5.1 on x86_64"
REFERENCE, STOCK = "the reference kernels", "stock TfLite"


@dataclass(frozen=True)
class OutputComparison:
    name: str
    dtype: str
    shape: Shape
    litekiln: Difference
    stock: Difference | None  # None if stock TfLite cannot run the model, or is itself the peer


@dataclass(frozen=True)
class Culprit:
    node: int
    operator: str
    tensor: str
    difference: Difference
    has_inexact_inputs: bool  # they differ within the tolerance, which this node may only have magnified
    is_fused: bool  # it differs only while it is fused with the nodes before it


def host() -> str:
    return f"LiteRT {version('ai-edge-litert')} on {platform.machine()}"


class Comparison:
    """Unclaimed nodes run on the peer's kernels on both sides, so that every difference is litekiln's."""

    def __init__(
        self,
        subject: Subject,
        options: DelegateOptions,
        inputs: Sequence[Array],
        threads: int = 1,
        tolerance: float = FLOAT_TOLERANCE,
    ) -> None:
        self._subject, self._options, self._inputs = subject, options, inputs
        self._threads, self._tolerance = threads, tolerance
        try:
            self.peer = REFERENCE
            self._expected = self._run(subject, None)
        except ExecutionError:  # such as for a custom operator that only XNNPACK has
            self.peer = STOCK
            self._expected = self._run(subject, None)
        session = Session(subject, options, threads, is_reference=self.peer == REFERENCE)
        self.differences = self._against(session.infer(inputs), self._expected)
        self.agrees = all(each.agrees for each in self.differences)
        self.claimed = sum(len(claim.nodes) for claim in session.observation.claims)
        # XNNPACK folds a constant into its readers, and does not write it even if it is an output.
        claim = session.claims.get(subject.entry.subgraph)
        self._unwritten = {ABSENT, *(claim.static if claim and self.peer == STOCK else ())}

    def outputs(self) -> list[OutputComparison]:
        stock: Sequence[Difference | None] = [None] * len(self._expected)
        if self.peer == REFERENCE:
            try:
                results = Session(self._subject, None, self._threads).infer(self._inputs)
                stock = self._against(results, self._expected)
            except ExecutionError:
                pass
        rows = zip(self._subject.graph.outputs, self._expected, self.differences, stock, strict=True)
        return [
            OutputComparison(self._subject.name(index), want.dtype.name, want.shape, ours, theirs)
            for index, want, ours, theirs in rows
        ]

    def culprit(self, progress: Callable[[str], None] = lambda _: None) -> Culprit | None:
        """Making every tensor an output prevents fusion. If that hides the fault, cut the graph instead."""
        operators = self._subject.graph.operators
        progress("comparing every node")
        found = self._probe(len(operators), (tensor for each in operators for tensor in each.outputs))
        if culprit := self._first_wrong(found, is_fused=False):
            return culprit
        right, wrong = 0, len(operators) + 1
        while wrong - right > 1:
            count = (right + wrong) // 2
            progress(f"comparing the first {count} nodes, fused")
            read_later = {tensor for each in operators[count:] for tensor in each.inputs}
            live = read_later.union(self._subject.graph.outputs)
            cut = self._probe(count, (i for each in operators[:count] for i in each.outputs if i in live))
            if candidate := self._first_wrong(found | cut, is_fused=True):
                wrong, culprit = count, candidate
            else:
                right = count
        return culprit

    def _probe(self, count: int, tensors: Iterable[int]) -> dict[int, Difference]:
        """Compare these tensors, as the outputs of a model that has only the first `count` nodes."""
        subject, graph = self._subject, self._subject.graph
        unreadable = (DType.RESOURCE, DType.OTHER)
        outputs = [
            i for i in tensors if i not in self._unwritten and graph.tensors[i].info.dtype not in unreadable
        ]
        if not outputs:
            return {}
        subgraphs = list(subject.model.subgraphs)
        subgraphs[subject.entry.subgraph] = replace(graph, operators=graph.operators[:count], outputs=outputs)
        probe = replace(
            subject, content=write_model(replace(subject.model, subgraphs=subgraphs, metadata={}))
        )
        differences = self._against(self._run(probe, self._options), self._run(probe, None))
        return dict(zip(outputs, differences, strict=True))

    def _first_wrong(self, found: dict[int, Difference], is_fused: bool) -> Culprit | None:
        graph = self._subject.graph
        for node, operator in enumerate(graph.operators):
            for tensor in operator.outputs:
                if tensor in found and not found[tensor].agrees:
                    is_inexact = any(found[read].count for read in operator.inputs if read in found)
                    name = graph.tensors[tensor].name
                    return Culprit(node, operator.code, name, found[tensor], is_inexact, is_fused)
        return None

    def _run(self, subject: Subject, options: DelegateOptions | None) -> list[Array]:
        return Session(subject, options, self._threads, is_reference=self.peer == REFERENCE).infer(
            self._inputs
        )

    def _against(self, results: Sequence[Array], expected: Sequence[Array]) -> list[Difference]:
        return [difference(got, want, self._tolerance) for got, want in zip(results, expected, strict=True)]

"""Checks litekiln against TfLite's reference kernels, and finds the first node that differs."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version

from litekiln.analysis.differences import FLOAT_TOLERANCE, Difference
from litekiln.analysis.judge import Judge
from litekiln.analysis.session import DelegateOptions, Session, Subject
from litekiln.graph.errors import ExecutionError, UnsupportedError
from litekiln.graph.model import ABSENT, Operator
from litekiln.graph.tensor import Array, DType, Shape
from litekiln.graph.writer import write_model
from litekiln.options import parse_options

ORACLE = "LiteRT 2.5.1 on x86_64"
REFERENCE, STOCK = "the reference kernels", "stock TfLite"
FLOAT16_TOLERANCE = 1e-2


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
        tolerance: float | None = None,
    ) -> None:
        self._subject = subject
        self._options = options
        self._inputs = inputs
        self._threads = threads
        self._tolerance = _default_tolerance(options) if tolerance is None else tolerance
        try:
            self.peer = REFERENCE
            self.judge = self._judge_of(subject)
        except ExecutionError:  # such as for a custom operator that only XNNPACK has
            self.peer = STOCK
            self.judge = self._judge_of(subject)
        session = self._delegated(subject)
        self.differences = self.judge.differences(session.infer(inputs))
        self.agrees = all(each.agrees for each in self.differences)
        self.claimed = sum(len(claim.nodes) for claim in session.observation.claims)
        # XNNPACK folds a constant into its readers, and does not write it even if it is an output.
        claim = session.claims.get(subject.entry.subgraph)
        self._unwritten = {ABSENT, *(claim.static if claim and self.peer == STOCK else ())}

    def outputs(self) -> list[OutputComparison]:
        stock = self.judge.strict_differences(self.judge.stock) if self.judge.stock else None
        rows = []
        for place, index in enumerate(self._subject.graph.outputs):
            want = self.judge.expected[place]
            name = self._subject.name(index)
            theirs = stock[place] if stock else None
            rows.append(OutputComparison(name, want.dtype.name, want.shape, self.differences[place], theirs))
        return rows

    def culprit(self, progress: Callable[[str], None] = lambda _: None) -> Culprit | None:
        """Making every tensor an output prevents fusion. If that hides the fault, cut the graph instead."""
        operators = self._subject.graph.operators
        progress("comparing every node")
        try:
            unfused = self._probe(len(operators), _written_by(operators))
            return self._first_wrong(unfused, is_fused=False) or self._bisect(unfused, progress)
        except (UnsupportedError, ExecutionError):  # the model cannot be cut, but the verdict stands
            return None

    def _bisect(self, unfused: dict[int, Difference], progress: Callable[[str], None]) -> Culprit | None:
        """Find the shortest run of nodes, from the first, whose results are wrong with fusion on."""
        graph = self._subject.graph
        culprit = None
        right, wrong = 0, len(graph.operators) + 1
        while wrong - right > 1:
            count = (right + wrong) // 2
            progress(f"comparing the first {count} nodes, fused")
            live = {tensor for each in graph.operators[count:] for tensor in each.inputs}.union(graph.outputs)
            cut = self._probe(
                count, [index for index in _written_by(graph.operators[:count]) if index in live]
            )
            if candidate := self._first_wrong(unfused | cut, is_fused=True):
                wrong, culprit = count, candidate
            else:
                right = count
        return culprit

    def _probe(self, count: int, tensors: Iterable[int]) -> dict[int, Difference]:
        """Compare these tensors, as the outputs of a model that has only the first `count` nodes."""
        subject = self._subject
        outputs = [index for index in tensors if self._is_readable(index)]
        if not outputs:
            return {}
        subgraphs = list(subject.model.subgraphs)
        cut = replace(subject.graph, operators=subject.graph.operators[:count], outputs=outputs)
        subgraphs[subject.entry.subgraph] = cut
        content = write_model(replace(subject.model, subgraphs=subgraphs, metadata={}))
        probe = replace(subject, content=content)
        results = self._delegated(probe).infer(self._inputs)
        return dict(zip(outputs, self._judge_of(probe).differences(results), strict=True))

    def _is_readable(self, tensor: int) -> bool:
        dtype = self._subject.graph.tensors[tensor].info.dtype
        return tensor not in self._unwritten and dtype not in (DType.RESOURCE, DType.OTHER)

    def _first_wrong(self, found: dict[int, Difference], is_fused: bool) -> Culprit | None:
        graph = self._subject.graph
        for node, operator in enumerate(graph.operators):
            for tensor in operator.outputs:
                if tensor in found and not found[tensor].agrees:
                    is_inexact = any(found[read].count for read in operator.inputs if read in found)
                    name = graph.tensors[tensor].name
                    return Culprit(node, operator.code, name, found[tensor], is_inexact, is_fused)
        return None

    def _delegated(self, subject: Subject) -> Session:
        return Session(subject, self._options, self._threads, is_reference=self.peer == REFERENCE)

    def _judge_of(self, subject: Subject) -> Judge:
        return Judge(subject, self._inputs, self._threads, self._tolerance, self.peer == REFERENCE)


def _default_tolerance(options: DelegateOptions) -> float:
    return FLOAT16_TOLERANCE if parse_options(options).reduce_fp32_to_fp16 else FLOAT_TOLERANCE


def _written_by(operators: Iterable[Operator]) -> list[int]:
    return [tensor for operator in operators for tensor in operator.outputs]

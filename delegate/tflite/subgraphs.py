"""Reaches an interpreter's other subgraphs from the one that TfLite is offering."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from litekiln.graph.errors import UnsupportedError
from litekiln.lowering.node import require
from litekiln.partitioning.claim import Subgraph, find_ends
from litekiln.partitioning.linking import callee_numbers
from litekiln.tflite.context import Context

if TYPE_CHECKING:
    from litekiln.tflite.model_file import ModelFile


class Subgraphs:
    """It points into the interpreter, so it must not outlive the offer. Failures are UnsupportedErrors."""

    def __init__(self, context: Context, offered: Subgraph) -> None:
        self._context, self._offered = context, offered
        self._read: dict[int, Subgraph] = {}

    @cached_property
    def file(self) -> ModelFile | None:
        """Only a constant leads to it. So this is None if neither this subgraph nor its callees have one."""
        from litekiln.tflite.model_file import ModelFile  # slow to import, and few models need it

        contents = (context.model_bytes() for context in self._reachable_contexts())
        content = next(filter(None, contents), None)
        return ModelFile(content) if content else None

    def _reachable_contexts(self) -> Iterator[Context]:
        yield self._context
        seen, pending = set[int](), _callees_in(self._offered, self._offered.order)
        while pending:
            if (number := pending.pop()) not in seen:
                seen.add(number)
                with self._context.other(number) as context:
                    subgraph = context.read()
                pending += _callees_in(subgraph, subgraph.order)
                yield context

    def read(self, number: int) -> Subgraph:
        """The subgraph as the file has it, with its inputs and outputs in order."""
        if number not in self._read:
            file = self.file
            require(file is None or 0 <= number < file.subgraph_count, f"there is no subgraph {number}")
            with self._context.other(number) as context:
                self._read[number] = _read_as_filed(context, file, number) if file else _read_unary(context)
        return self._read[number]

    def reached_from(self, subgraph: Subgraph, nodes: Sequence[int]) -> set[int]:
        """The subgraphs that these nodes run, at any depth."""
        reached, pending = set[int](), _callees_in(subgraph, nodes)
        while pending:
            if (number := pending.pop()) not in reached:
                reached.add(number)
                with contextlib.suppress(UnsupportedError):  # then no claimed node can run it either
                    callee = self.read(number)
                    pending += _callees_in(callee, callee.order)
        return reached


def _callees_in(subgraph: Subgraph, nodes: Sequence[int]) -> list[int]:
    return [number for node in nodes for number in callee_numbers(subgraph.graph.operators[node])]


def _read_as_filed(context: Context, file: ModelFile, number: int) -> Subgraph:
    subgraph = context.read(range(file.node_count(number)))
    subgraph.graph.inputs, subgraph.graph.outputs = file.ends(number)
    return subgraph


def _read_unary(context: Context) -> Subgraph:
    """Without the file, the ends are known only as sets. That gives their order if each has one member."""
    subgraph = context.read()
    graph, is_untouched = subgraph.graph, list(subgraph.order) == list(range(len(subgraph.graph.operators)))
    if is_untouched:
        find_ends(graph, context.preview(subgraph.order))
    is_unary = is_untouched and len(graph.inputs) == len(graph.outputs) == 1
    require(is_unary, "the model has no constant through which to read the order of its subgraphs' inputs")
    return subgraph

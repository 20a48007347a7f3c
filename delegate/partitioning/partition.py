"""A fragment that litekiln has claimed: TfLite's one node for it, and its program for each set of shapes."""

from __future__ import annotations

import hashlib
import logging
import time
import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from litekiln.graph.errors import BackendUnavailableError, ExecutionError, LayerValidationError
from litekiln.graph.model import ABSENT
from litekiln.graph.tensor import Array, Shape
from litekiln.kernels.backend import Program
from litekiln.lowering.graph_lowering import Lowering
from litekiln.options import Options
from litekiln.partitioning.backends import Backends
from litekiln.partitioning.cache_key import digest_nodes
from litekiln.partitioning.claim import Claim, Fragment
from litekiln.partitioning.processors import usable_processors
from litekiln.tflite.context import Context
from litekiln.tflite.fast_invoke import FastPath, Gate

if TYPE_CHECKING:
    from litekiln.diagnostics.monitor import Monitor

VARIANTS_KEPT = 8  # each has an arena of its own; an older one comes back from the cache

_logger = logging.getLogger("litekiln")


class Arrival(NamedTuple):
    """What a program is compiled for: each input's shape, and its values if they come from shapes."""

    shape: Shape
    values: bytes | None


@dataclass(frozen=True, eq=False)
class Variant:
    backend: str
    program: Program
    arguments: tuple[int, ...]  # the tensors that the program takes: inputs, and then outputs
    shapes: dict[int, Shape]  # of the partition's outputs
    folded: dict[int, Array]  # the outputs that are known before the inference
    fast_path: FastPath | None  # None if the program can only run through Python
    all_shapes: dict[int, Shape]  # of every tensor that the partition reads or computes


class Partition:
    def __init__(
        self,
        context: Context,
        claim: Claim,
        fragment: Fragment,
        backends: Backends,
        options: Options,
        gate: Gate,
    ) -> None:
        self.claim, self.fragment, self.gate = claim, fragment, gate
        self.variant: Variant | None = None
        self.monitor: Monitor | None = None  # only if something diagnostic is asked for
        self.siblings: weakref.WeakSet[Partition] = weakref.WeakSet()  # the partitions of this subgraph
        self._context, self._backends, self._options = context, backends, options
        self._variants: dict[tuple[Arrival, ...], Variant] = {}  # the most recently used comes last
        self._failed_backends: set[str] = set()
        # No reader of a static tensor takes it from TfLite's memory, unless it is the application.
        unseen = claim.static.intersection(fragment.outputs).difference(claim.graph.outputs)
        self.outputs = [tensor for tensor in fragment.outputs if tensor not in unseen]
        self._unseen = sorted(unseen)
        self.nodes = self._needed_nodes()
        self.inputs = [
            tensor
            for tensor in fragment.inputs
            if tensor != ABSENT and claim.graph.tensors[tensor].data is None and tensor not in claim.static
        ]

    def prepare(self) -> None:
        most, fixed = usable_processors(), self._options.number_of_threads
        self.gate.limit_threads(fixed or 1, min(fixed or most, most))
        for tensor in self._unseen:
            self._context.resize(tensor, (0,))
        try:
            self._select(is_running=False)
        except LayerValidationError:
            tensors = self.claim.graph.tensors
            if any(self._context.shape(tensor) != tensors[tensor].info.shape for tensor in self.inputs):
                raise
            # The file's shapes are placeholders, and a resize may follow. Only running at them is an error.
            for tensor in self.outputs:
                self._context.make_dynamic(tensor)

    def invoke(self, status: int) -> None:
        """Finish an inference: one that the gate could not start, or whose program gave it this status."""
        if status and self.variant:
            message = self.variant.program.failure(status)
            if status > 0:
                raise ExecutionError(message)
            self._abandon(self.variant.backend, BackendUnavailableError(message))
        while True:
            variant = self._select(is_running=True)
            addresses = [self._context.data(tensor) for tensor in variant.arguments]
            if not all(addresses):
                raise ExecutionError(f"tensor {variant.arguments[addresses.index(0)]} has no memory")
            try:
                return variant.program.run(addresses, self.gate.threads(self._context.thread_count))
            except BackendUnavailableError as error:
                self._abandon(variant.backend, error)

    def _abandon(self, backend: str, error: Exception) -> None:
        """A device was lost before it wrote any tensor, so the next back end can run the same inference."""
        self._backends.report_failure(backend, error)
        self._failed_backends.add(backend)
        self._variants.clear()

    def _select(self, is_running: bool) -> Variant:
        """Switch to the program for the inputs as they are now, and give the outputs their shapes."""
        context, previous, self.variant = self._context, self.variant, None
        self.gate.close()
        arrivals = tuple(
            Arrival(
                context.shape(tensor),
                context.folded_bytes(tensor) if tensor in self.claim.shape_values else None,
            )
            for tensor in self.inputs
        )
        variant = self._variants.pop(arrivals) if arrivals in self._variants else self._compile(arrivals)
        self._variants[arrivals] = variant
        if len(self._variants) > VARIANTS_KEPT:
            del self._variants[next(iter(self._variants))]
        for tensor, shape in variant.shapes.items():
            if tensor in variant.folded:
                context.fold(tensor, variant.folded[tensor])
            elif not is_running:
                context.resize(tensor, shape)
            elif context.shape(tensor) != shape or (all(shape) and not context.data(tensor)):
                context.make_dynamic(tensor)
                context.resize(tensor, shape)
        if variant.folded and variant is not previous:  # a gate checks shapes, not values
            for sibling in self.siblings:
                if not variant.folded.keys().isdisjoint(sibling.inputs):
                    sibling.gate.close()
        self.variant = variant
        if variant.fast_path:
            self.gate.open(variant.fast_path)
        return variant

    def _compile(self, arrivals: tuple[Arrival, ...]) -> Variant:
        start, lowering = time.perf_counter(), self._lower(arrivals)
        results = {tensor: lowering.buffer(tensor) for tensor in self.outputs}
        shapes = {tensor: buffer.shape for tensor, buffer in results.items()}
        folded = {
            tensor: buffer.value
            for tensor, buffer in results.items()
            if buffer.is_constant and tensor in self.claim.shape_values
        }
        written = [tensor for tensor, buffer in results.items() if buffer.size]
        arguments = (*lowering.inputs, *written)
        inner = self.monitor.inner_tensors(lowering, written) if self.monitor else []
        key = hashlib.sha256(repr((self._digest, arguments, inner, arrivals)).encode()).hexdigest()
        computation, lowered = lowering.computation(written + inner), time.perf_counter()
        backend, program = self._backends.compile(computation, key, self._failed_backends)
        if self.monitor:
            program = self.monitor.watch(backend, program, lowering, written, (start, lowered))
        _logger.info(
            "%s runs %d nodes as %d workloads", backend, len(self.fragment.nodes), len(program.workloads)
        )
        known = shapes | {
            tensor: arrival.shape for tensor, arrival in zip(self.inputs, arrivals, strict=True)
        }
        checked = [(tensor, known[tensor]) for tensor in dict.fromkeys([*arguments, *self.inputs])]
        fast_path = (
            FastPath(program.entry, checked, len(arguments), self._context.stride) if program.entry else None
        )
        return Variant(backend, program, arguments, shapes, folded, fast_path, lowering.shapes)

    def _lower(self, arrivals: tuple[Arrival, ...]) -> Lowering:
        tensors, shapes, values = self.claim.graph.tensors, {}, {}
        for tensor, (shape, folded) in zip(self.inputs, arrivals, strict=True):
            shapes[tensor] = shape
            if folded is not None:
                values[tensor] = np.frombuffer(folded, tensors[tensor].info.dtype.numpy).reshape(shape)
        ready, self.claim.lowering = self.claim.lowering, None
        is_whole = len(self.fragment.nodes) == len(self.claim.subgraph.order)
        if (
            ready
            and is_whole
            and all(shape == tensors[tensor].info.shape for tensor, shape in shapes.items())
        ):
            return ready
        lowering = Lowering(self.claim.graph, shapes, values)
        for node in self.nodes:
            lowering.add(node, is_claimed=True)
        return lowering

    @cached_property
    def _digest(self) -> str:
        return digest_nodes(self.claim.graph, self.nodes)

    def _needed_nodes(self) -> list[int]:
        """Its own, after those that give the static tensors that it needs, whoever has claimed them."""
        claim, operators = self.claim, self.claim.graph.operators
        own = [node for node in self.fragment.nodes if not claim.is_static(node)]
        pending, folding = (
            [*self.outputs, *(tensor for node in own for tensor in operators[node].inputs)],
            set(),
        )
        while pending:
            tensor = pending.pop()
            if tensor in claim.static and (node := claim.subgraph.writers[tensor]) not in folding:
                folding.add(node)
                pending += operators[node].inputs
        return sorted(folding, key=claim.subgraph.positions.__getitem__) + own

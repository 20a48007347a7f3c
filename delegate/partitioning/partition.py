"""A fragment that litekiln has claimed: TfLite's one node for it, and its program for each set of shapes."""

from __future__ import annotations

import hashlib
import logging
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from litekiln.graph.errors import BackendUnavailableError, ExecutionError, LayerValidationError
from litekiln.graph.model import ABSENT
from litekiln.graph.tensor import Array, Shape
from litekiln.kernels.backend import Program
from litekiln.kernels.cancellation import Cancelled, cancel_when, check_cancelled
from litekiln.kernels.host import usable_processors
from litekiln.lowering.graph_lowering import Lowering
from litekiln.options import Options
from litekiln.partitioning.backends import Backends
from litekiln.partitioning.cache_key import digest_nodes
from litekiln.partitioning.claim import Claim, Fragment
from litekiln.partitioning.tuning_key import tuning_key
from litekiln.tflite.context import Context
from litekiln.tflite.fast_invoke import Dispatcher, FastPath

if TYPE_CHECKING:
    from litekiln.diagnostics.monitor import Monitor

VARIANTS_KEPT = 8  # each has an arena of its own; an older one comes back from the cache

_logger = logging.getLogger("litekiln")


class KnownInput(NamedTuple):
    """What a program may assume of one input: its shape, and its values if they were computed from shapes."""

    shape: Shape
    values: bytes | None


KnownInputs = tuple[KnownInput, ...]  # in the order of `Partition.inputs`


class KnownOutput(NamedTuple):
    """What follows for one output from the known inputs, before any inference."""

    shape: Shape
    values: Array | None


@dataclass(frozen=True, eq=False)
class Variant:
    """A partition, compiled for one set of known inputs."""

    backend: str
    program: Program
    arguments: tuple[int, ...]  # the tensors that the program takes: inputs, and then outputs
    outputs: dict[int, KnownOutput]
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
        dispatcher: Dispatcher,
    ) -> None:
        self.claim, self.fragment, self.dispatcher = claim, fragment, dispatcher
        self.variant: Variant | None = None  # the one in use
        self.monitor: Monitor | None = None  # only if something diagnostic is asked for
        self.siblings: weakref.WeakSet[Partition] = weakref.WeakSet()  # the partitions of this subgraph
        self._context, self._backends, self._options = context, backends, options
        self._variants: dict[KnownInputs, Variant] = {}  # the most recently used comes last
        self._failed_backends: set[str] = set()
        self._digests: dict[frozenset[int], str] = {}  # of the nodes, by the constants that each leaves out
        # No reader of a static tensor takes it from TfLite's memory, unless it is the application.
        unread = claim.static.intersection(fragment.outputs).difference(claim.graph.outputs)
        self.outputs = [tensor for tensor in fragment.outputs if tensor not in unread]
        self._unread_outputs = sorted(unread)
        self.nodes = self._needed_nodes()
        self.inputs = [
            tensor
            for tensor in fragment.inputs
            if tensor != ABSENT and claim.graph.tensors[tensor].data is None and tensor not in claim.static
        ]

    def prepare(self, is_interrupted: Callable[[], bool]) -> None:
        """Give the outputs their shapes, and compile. After an interruption, the next call compiles."""
        most, fixed = usable_processors(), self._options.number_of_threads
        self.dispatcher.limit_threads(fixed or 1, min(fixed or most, most))
        for tensor in self._unread_outputs:
            self._context.resize(tensor, (0,))
        try:
            self._select(is_running=False, should_stop=is_interrupted)
        except Cancelled:
            # A failure would give the application TfLite's RuntimeError instead of its own exception.
            _logger.info("a signal stopped the compiling of %d nodes", len(self.fragment.nodes))
        except LayerValidationError:
            tensors = self.claim.graph.tensors
            if any(self._context.shape(tensor) != tensors[tensor].info.shape for tensor in self.inputs):
                raise
            # The file's shapes are placeholders, and a resize may follow. Only running at them is an error.
            for tensor in self.outputs:
                self._context.make_dynamic(tensor)

    def invoke(self, status: int) -> None:
        """Finish an inference: one that took no fast path, or whose program gave this status there."""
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
                return variant.program.run(addresses, self.dispatcher.threads(self._context.thread_count))
            except BackendUnavailableError as error:
                self._abandon(variant.backend, error)

    def _abandon(self, backend: str, error: Exception) -> None:
        """Give up a back end whose device was lost. It wrote no tensor, so the next can run the inference."""
        self._backends.report_failure(backend, error)
        self._failed_backends.add(backend)
        self._variants.clear()

    def _select(self, is_running: bool, should_stop: Callable[[], bool] | None = None) -> Variant:
        """Switch to the variant for the inputs as they are now, and give the outputs their shapes."""
        previous, self.variant = self.variant, None
        self.dispatcher.close()
        inputs = tuple(map(self._known_input, self.inputs))
        if variant := self._variants.pop(inputs, None):
            self._publish(variant.outputs, is_running, is_new=variant is not previous)
        else:
            started = time.perf_counter()
            lowering = self._lower(inputs)
            outputs = {tensor: self._known_output(lowering, tensor) for tensor in self.outputs}
            self._publish(outputs, is_running, is_new=True)  # first, as the compiling may be cancelled
            with cancel_when(should_stop):
                variant = self._compile(lowering, inputs, outputs, started)
        self._variants[inputs] = variant
        if len(self._variants) > VARIANTS_KEPT:
            del self._variants[next(iter(self._variants))]
        self.variant = variant
        if variant.fast_path:
            self.dispatcher.open(variant.fast_path)
        return variant

    def _known_input(self, tensor: int) -> KnownInput:
        values = self._context.folded_bytes(tensor) if tensor in self.claim.shape_values else None
        return KnownInput(self._context.shape(tensor), values)

    def _known_output(self, lowering: Lowering, tensor: int) -> KnownOutput:
        buffer = lowering.buffer(tensor)
        is_folded = buffer.is_constant and tensor in self.claim.shape_values
        return KnownOutput(buffer.shape, buffer.value if is_folded else None)

    def _publish(self, outputs: dict[int, KnownOutput], is_running: bool, is_new: bool) -> None:
        """Tell TfLite the outputs' shapes, and the values of those that are known."""
        context = self._context
        for tensor, (shape, values) in outputs.items():
            if values is not None:
                context.fold(tensor, values)
                if is_new:
                    self._close_readers_of(tensor)
            elif not is_running:
                context.resize(tensor, shape)
            elif context.shape(tensor) != shape or (all(shape) and not context.data(tensor)):
                context.make_dynamic(tensor)
                context.resize(tensor, shape)

    def _close_readers_of(self, tensor: int) -> None:
        """Make the partitions that read the tensor select again: their guards check shapes, not values."""
        for sibling in self.siblings:
            if tensor in sibling.inputs:
                sibling.dispatcher.close()

    def _compile(
        self, lowering: Lowering, inputs: KnownInputs, outputs: dict[int, KnownOutput], started: float
    ) -> Variant:
        """`started` is the time at which the lowering began, for the monitor."""
        check_cancelled()
        written = [tensor for tensor, output in outputs.items() if all(output.shape)]
        arguments = (*lowering.arguments, *written)
        inner = self.monitor.inner_tensors(lowering, written) if self.monitor else []
        key = hashlib.sha256(
            repr((self._digest(lowering), lowering.fingerprints, arguments, inner, inputs)).encode()
        ).hexdigest()
        lasting_key = None
        if self._options.gpu_tuning_file:
            lasting_key = tuning_key(
                self.claim.graph, self.nodes, (*lowering.inputs, *written), inner, inputs
            )
        computation = lowering.computation(written + inner)
        lowered = time.perf_counter()
        backend, program = self._backends.compile(computation, key, lasting_key, self._failed_backends)
        if self.monitor:
            program = self.monitor.watch(backend, program, lowering, written, (started, lowered))
        _logger.info(
            "%s runs %d nodes as %d workloads", backend, len(self.fragment.nodes), len(program.workloads)
        )
        shapes = {tensor: output.shape for tensor, output in outputs.items()}
        shapes |= {tensor: known.shape for tensor, known in zip(self.inputs, inputs, strict=True)}
        shapes |= {tensor: table.shape for tensor, table in lowering.tables.items()}
        fast_path = self._fast_path(program, arguments, shapes)
        return Variant(backend, program, arguments, outputs, fast_path, lowering.shapes)

    def _fast_path(
        self, program: Program, arguments: Sequence[int], shapes: dict[int, Shape]
    ) -> FastPath | None:
        if program.entry is None:
            return None
        # An input that the program does not take may still have decided its shapes.
        guarded = [(tensor, shapes[tensor]) for tensor in dict.fromkeys([*arguments, *self.inputs])]
        return FastPath(program.entry, guarded, len(arguments), self._context.stride)

    def _lower(self, inputs: KnownInputs) -> Lowering:
        tensors = self.claim.graph.tensors
        shapes, values = {}, {}
        for tensor, (shape, folded) in zip(self.inputs, inputs, strict=True):
            shapes[tensor] = shape
            if folded is not None:
                values[tensor] = np.frombuffer(folded, tensors[tensor].info.dtype.numpy).reshape(shape)
        # Claiming lowered the whole subgraph at the file's shapes. That can serve once.
        from_claim, self.claim.lowering = self.claim.lowering, None
        is_whole = len(self.fragment.nodes) == len(self.claim.subgraph.order)
        has_file_shapes = all(shape == tensors[tensor].info.shape for tensor, shape in shapes.items())
        if from_claim and is_whole and has_file_shapes:
            return from_claim
        lowering = Lowering(self.claim.graph, shapes, values)
        for node in self.nodes:
            lowering.add(node, is_claimed=True)
        return lowering

    def _digest(self, lowering: Lowering) -> str:
        left_out = lowering.only_gathered
        if left_out not in self._digests:
            self._digests[left_out] = digest_nodes(self.claim.graph, self.nodes, left_out)
        return self._digests[left_out]

    def _needed_nodes(self) -> list[int]:
        """The nodes to lower: those that give its static tensors, whoever claimed them, and then its own."""
        claim, operators = self.claim, self.claim.graph.operators
        own = [node for node in self.fragment.nodes if not claim.is_static(node)]
        pending = [*self.outputs, *(tensor for node in own for tensor in operators[node].inputs)]
        static_nodes = set()
        while pending:
            tensor = pending.pop()
            if tensor in claim.static and (node := claim.subgraph.writers[tensor]) not in static_nodes:
                static_nodes.add(node)
                pending += operators[node].inputs
        return sorted(static_nodes, key=claim.subgraph.positions.__getitem__) + own

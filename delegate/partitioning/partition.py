"""A fragment that litekiln has claimed: TfLite's one node for it, and its programs.

The first shape gets a program of its own, and the later ones share a general program where they can. Native
code selects among those that there are, so TfLite comes here only if none will do.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from blake3 import blake3

from litekiln.graph.errors import BackendUnavailableError, ExecutionError, LayerValidationError
from litekiln.kernels.cancellation import Cancelled, cancel_when, check_cancelled
from litekiln.kernels.host import usable_processors
from litekiln.lowering.graph_lowering import Lowering
from litekiln.options import Options
from litekiln.partitioning.backends import Backends
from litekiln.partitioning.claim import Claim, Fragment
from litekiln.partitioning.history import Histories
from litekiln.partitioning.source import PartitionSource
from litekiln.partitioning.variant import Inputs, KnownInput, Variant
from litekiln.tflite.context import Context
from litekiln.tflite.fast_invoke import Dispatcher, FastPath, KnownTensor

if TYPE_CHECKING:
    from litekiln.diagnostics.monitor import Monitor
    from litekiln.partitioning.generalizing import Generalizer

VARIANTS_KEPT = 8  # each has an arena of its own; an older one comes back from the cache

_logger = logging.getLogger("litekiln")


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
        self.variants: list[Variant] = []  # the most recently used comes last, as of the last miss
        self.histories = Histories()
        self.monitor: Monitor | None = None  # only if something diagnostic is asked for
        self._context, self._backends, self._options = context, backends, options
        self._source = PartitionSource(claim, fragment)
        self._selected: Variant | None = None  # by Python; native code may since have selected another
        self._failed_backends: set[str] = set()

    @property
    def variant(self) -> Variant | None:
        """The one in use."""
        if path := self.dispatcher.selected:
            return next(variant for variant in self.variants if variant.fast_path is path)
        return self._selected

    def prepare(self, is_interrupted: Callable[[], bool]) -> None:
        """Give the outputs their shapes, and compile. After an interruption, the next call compiles."""
        most, fixed = usable_processors(), self._options.number_of_threads
        self.dispatcher.limit_threads(fixed or 1, min(fixed or most, most))
        for tensor in self._source.unread_outputs:
            self._context.resize(tensor, (0,))
        try:
            self._select(is_running=False, should_stop=is_interrupted)
        except Cancelled:
            # A failure would give the application TfLite's RuntimeError instead of its own exception.
            _logger.info("a signal stopped the compiling of %d nodes", len(self.fragment.nodes))
        except LayerValidationError:
            tensors = self.claim.graph.tensors
            if any(self._context.shape(i) != tensors[i].info.shape for i in self._source.inputs):
                raise
            # The file's shapes are placeholders, and a resize may follow. Only running at them is an error.
            for tensor in self._source.outputs:
                self._context.make_dynamic(tensor)

    def invoke(self, status: int) -> None:
        """Finish an inference: one that took no fast path, or whose program gave this status there."""
        if status and (variant := self.variant):
            message = variant.program.failure(status)
            if status > 0:
                raise ExecutionError(message)
            self._abandon(variant.backend, BackendUnavailableError(message))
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
        self._keep([])

    def _select(self, is_running: bool, should_stop: Callable[[], bool] | None = None) -> Variant:
        """Switch to a variant for the inputs as they are now, and give the outputs their shapes."""
        self._keep(sorted(self.variants, key=lambda variant: variant.last_use))
        inputs = {tensor: self._known_input(tensor) for tensor in self._source.inputs}
        own = (each for each in self.variants if not each.pattern and each.inputs == inputs)
        if variant := next(own, None):
            self._publish(variant.outputs, is_running)
        else:
            with cancel_when(should_stop):
                variant = self._find_variant(inputs, is_running)
        others = [other for other in self.variants if other is not variant]
        self._keep([*others, variant][-VARIANTS_KEPT:])
        self._selected = variant
        return variant

    def _keep(self, variants: list[Variant]) -> None:
        """Hold just these variants, with none selected. A program for one shape goes before a general one."""
        in_order = sorted(variants, key=lambda variant: variant.pattern is not None)
        self.dispatcher.set_paths([variant.fast_path for variant in in_order if variant.fast_path])
        self.variants, self._selected = variants, None

    def _find_variant(self, inputs: Inputs, is_running: bool) -> Variant:
        """A variant for inputs that have none of their own. Lowering for them says if the model can run."""
        started = time.perf_counter()
        known = {tensor: self._known_tensor(tensor, arrived) for tensor, arrived in inputs.items()}
        lowering = self._source.lower(known)
        outputs = self._source.known_outputs(lowering)
        self._publish(outputs, is_running)  # first, as the compiling may be cancelled
        check_cancelled()
        if variant := self._general_variant(inputs, lowering):
            late = {i: each for i, each in outputs.items() if variant.outputs[i].values is None}
            self._publish({i: each._replace(values=None) for i, each in late.items()}, is_running)
            return variant
        return self._compile(lowering, inputs, known, outputs, started)

    def _general_variant(self, inputs: Inputs, lowering: Lowering) -> Variant | None:
        """One that is ready for these inputs, unless they are the first, or no general program can be had."""
        history = self.histories.of(inputs)
        backend = self._backends.for_free_sizes(self._failed_backends)
        if inputs == history.first or backend is None or self.monitor:
            return None
        generalizer = self._generalizer
        for variant in reversed(self.variants):
            if generalizer.prepare(variant, inputs):
                return variant
        new = generalizer.compile(backend, history, inputs, lowering, self.variants)
        if new is None:
            return None
        self._report(new)
        self._keep(
            [old for old in self.variants if old.inputs == history.first or not generalizer.covers(new, old)]
        )
        return new if generalizer.prepare(new, inputs) else None

    @cached_property
    def _generalizer(self) -> Generalizer:
        from litekiln.partitioning.generalizing import Generalizer  # one shape needs none of it

        return Generalizer(self._source, self._backends.cache, self._context.stride)

    def _known_input(self, tensor: int) -> KnownInput:
        values = self._context.folded_bytes(tensor) if tensor in self.claim.shape_values else None
        return KnownInput(self._context.shape(tensor), values)

    def _known_tensor(self, tensor: int, arrived: KnownInput) -> KnownTensor:
        (shape, stored), dtype = arrived, self.claim.graph.tensors[tensor].info.dtype
        values = None if stored is None else np.frombuffer(stored, dtype.numpy).reshape(shape)
        return KnownTensor(shape, dtype, values)

    def _publish(self, outputs: Mapping[int, KnownTensor], is_running: bool) -> None:
        for tensor, (shape, _, values) in outputs.items():
            self._context.publish(tensor, shape, values, is_running)

    def _compile(
        self,
        lowering: Lowering,
        inputs: Inputs,
        known: Mapping[int, KnownTensor],
        outputs: dict[int, KnownTensor],
        started: float,
    ) -> Variant:
        """A variant for just these inputs. `started` is when the lowering began, for the monitor."""
        written = [tensor for tensor, output in outputs.items() if all(output.shape)]
        arguments, arrived = (*lowering.arguments, *written), tuple(inputs.values())
        inner = self.monitor.inner_tensors(lowering, written) if self.monitor else []
        key = blake3(
            repr((self._source.digest(lowering), lowering.fingerprints, arguments, inner, arrived)).encode()
        ).hexdigest()
        lasting_key = None
        if self._options.gpu_tuning_file:
            from litekiln.partitioning.tuning_key import tuning_key  # its hash is slow to import

            lasting_key = tuning_key(
                self.claim.graph, self._source.nodes, (*lowering.inputs, *written), inner, arrived
            )
        computation = lowering.computation(written + inner)
        lowered = time.perf_counter()
        backend, program = self._backends.compile(computation, key, lasting_key, self._failed_backends)
        if self.monitor:
            program = self.monitor.watch(backend, program, lowering, written, (started, lowered))
        entry, stride = program.entry, self._context.stride
        path = FastPath(entry, known, outputs, arguments, stride) if entry else None
        variant = Variant(backend, program, key, inputs, arguments, outputs, path, lowering.shapes)
        self._report(variant)
        return variant

    def _report(self, variant: Variant) -> None:
        _logger.info(
            "%s runs %d nodes as %d workloads%s",
            variant.backend,
            len(self.fragment.nodes),
            len(variant.program.workloads),
            f", with {len(variant.pattern.groups)} free sizes" if variant.pattern else "",
        )

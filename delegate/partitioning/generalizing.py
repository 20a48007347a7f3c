"""Compiles a partition once for all sizes. Nothing imports this until a partition meets its second shape.

Whatever goes wrong here, the partition can still be compiled for the shape at hand, so it is no error.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from blake3 import blake3

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.extents import FreeSizes, greatest, least
from litekiln.graph.model import ABSENT
from litekiln.kernels.backend import Backend, Program
from litekiln.kernels.cache import Artifact, Cache
from litekiln.kernels.cancellation import check_cancelled
from litekiln.kernels.ir.primitives import Computation
from litekiln.kernels.ir.specialise import Specialiser
from litekiln.lowering.graph_lowering import Lowering
from litekiln.partitioning.history import History, Part, Place
from litekiln.partitioning.pattern import Pattern
from litekiln.partitioning.source import PartitionSource
from litekiln.partitioning.variant import Inputs, Variant
from litekiln.tflite.fast_invoke import FastPath, KnownTensor
from litekiln.tflite.size_plan import SizePlan, Source

# A back end's own guards are not in the key. So a key has several slots, which are tried in turn.
MOST_ATTEMPTS = 8

_logger = logging.getLogger("litekiln")


class GeneralLowering(NamedTuple):
    pattern: Pattern
    lowering: Lowering
    outputs: dict[int, KnownTensor]
    written: list[int]  # the outputs that are not empty


class Generalizer:
    """Makes the general variants of one partition."""

    def __init__(self, source: PartitionSource, cache: Cache, stride: int) -> None:
        self._source, self._cache, self._stride = source, cache, stride
        self._graph = source.claim.graph
        self._failed_keys: set[str] = set()

    def compile(
        self, backend: Backend, history: History, inputs: Inputs, fixed: Lowering, held: Sequence[Variant]
    ) -> Variant | None:
        """A new variant that is ready for these inputs, if one can be had. `fixed` is their own lowering."""
        choices: list[set[Place]] = []
        with _quietly():
            history.note(self._graph, inputs)
            self._share_changes(history, fixed)
            choices += self._choices(history, inputs)
        for places in choices:
            with _quietly():
                general = self._lower(Pattern.freeing(self._graph, inputs, places, history.typical))
                if general and (found := self._find_program(backend, general, inputs, held)):
                    return self._variant(backend, *found, general, inputs, fixed)
        return None

    def prepare(self, variant: Variant, inputs: Inputs) -> bool:
        """Make a general variant ready for these inputs, if it takes them."""
        sizes = variant.pattern.sizes_in(inputs) if variant.pattern else None
        return sizes is not None and _resize(variant.program, sizes)

    def covers(self, new: Variant, old: Variant) -> bool:
        """Whether `new` has the free sizes of `old`, and takes its inputs. Prepare it again after."""
        if new.pattern is None or (old.pattern and not old.pattern.places <= new.pattern.places):
            return False
        return self.prepare(new, old.inputs)

    def _share_changes(self, history: History, fixed: Lowering) -> None:
        """Learn what changed under `litekiln compile`, so as to ask for the program that it stored."""
        ranks = [len(known.shape) for known in history.first.values()]
        key = f"changes {self._source.digest(fixed)} {ranks}"
        if stored := self._cache.load(key):
            places = stored.metadata["places"]
            history.changed.update(Place(tensor, Part(part), position) for tensor, part, position in places)
        if self._cache.is_published:
            self._cache.save(key, Artifact({"places": sorted(history.changed)}))

    def _choices(self, history: History, inputs: Inputs) -> Iterator[set[Place]]:
        """The places to free. An axis that the file marks, but that has not changed, may be in the way."""
        marked = set()
        for tensor, (shape, _) in inputs.items():
            signature = self._graph.tensors[tensor].signature or ()
            if len(signature) == len(shape) and tensor not in self._source.claim.shape_values:
                marked |= {Place(tensor, Part.AXIS, axis) for axis, size in enumerate(signature) if size < 0}
        yield history.changed | marked
        if not marked <= history.changed:
            yield history.changed

    def _lower(self, pattern: Pattern | None) -> GeneralLowering | None:
        """Lower with ever fewer free sizes, until the guards fix or equate none. None if none is left."""
        while pattern and pattern.groups:
            check_cancelled()
            lowering = self._source.lower(pattern.inputs)
            outputs = self._source.known_outputs(lowering)
            written = [tensor for tensor, output in outputs.items() if all(output.shape)]
            if simpler := pattern.simplified():
                pattern = simpler
                continue
            self._require_values_for_readers(outputs)
            return GeneralLowering(pattern, lowering, outputs, written)
        return None

    def _require_values_for_readers(self, outputs: dict[int, KnownTensor]) -> None:
        """Raise an error if a later node needs a shape value that this program gives only once it has run."""
        claim = self._source.claim
        late = {i for i, output in outputs.items() if i in claim.shape_values and output.values is None}
        readers = {node for i in late for node in claim.subgraph.readers[i]} - set(self._source.nodes)
        for node in readers & claim.refusals.keys():
            # TfLite has folded such a node at the first shape, and would go on reading that result.
            if all(self._is_known_early(tensor) for tensor in self._graph.operators[node].inputs):
                raise UnsupportedError(f"TfLite folds node {node} while it prepares")
        if readers - claim.refusals.keys():
            self._lower_subgraph_without(late)

    def _is_known_early(self, tensor: int) -> bool:
        claim = self._source.claim
        is_constant = tensor == ABSENT or self._graph.tensors[tensor].data is not None
        return is_constant or tensor in claim.static or tensor in claim.shape_values

    def _lower_subgraph_without(self, late: Collection[int]) -> None:
        """Lower the claimed nodes as they were for the claim, but with no values for these tensors."""
        claim = self._source.claim
        lowering = Lowering(self._graph, claim.trial_shapes)
        for node in claim.subgraph.order:
            if node in claim.refusals and not claim.is_static(node):
                lowering.pass_over(node)
            else:
                lowering.add(node)
            for tensor in self._graph.operators[node].outputs:
                if tensor in late:
                    lowering.forget(tensor)

    def _find_program(
        self, backend: Backend, general: GeneralLowering, inputs: Inputs, held: Sequence[Variant]
    ) -> tuple[Program, str] | None:
        """The first program that takes the inputs, and its key. One from the cache may refuse them."""
        pattern, lowering, _, written = general
        computation = _with_sizes(lowering.computation(written), pattern.sizes)
        guards = dict(pattern.sizes.guards)  # before a back end adds its own
        arguments = (*lowering.arguments, *written)
        parts = (self._source.digest(lowering), lowering.fingerprints, arguments, pattern.description())
        stem = blake3(repr((*parts, list(guards))).encode()).hexdigest()
        if stem in self._failed_keys:
            return None
        sizes = pattern.sizes_in(inputs)
        assert sizes is not None
        try:
            for attempt in range(MOST_ATTEMPTS):
                key = f"{stem} {attempt}"
                if any(variant.key == key for variant in held):
                    continue
                program = backend.compile(computation, key)
                if _resize(program, sizes):
                    return program, key
                if len(pattern.sizes.guards) > len(guards):  # so it was new, and memory is short
                    break
        except Exception:
            self._failed_keys.add(stem)
            raise
        self._failed_keys.add(stem)
        return None

    def _variant(
        self,
        backend: Backend,
        program: Program,
        key: str,
        general: GeneralLowering,
        inputs: Inputs,
        fixed: Lowering,
    ) -> Variant:
        pattern, lowering, outputs, written = general
        assert program.entry
        arguments = (*lowering.arguments, *written)
        path = FastPath(program.entry, pattern.inputs, outputs, arguments, self._stride)
        sources = [self._source_of(group[0]) for group in pattern.groups]
        path.follow_sizes(
            SizePlan(pattern.sizes, sources, path.expectations, program.entry.resize, self._cache)
        )
        return Variant(backend.name, program, key, inputs, arguments, outputs, path, fixed.shapes, pattern)

    def _source_of(self, place: Place) -> Source:
        element_bytes = 0 if place.part is Part.AXIS else self._graph.tensors[place.tensor].info.dtype.size
        return Source(place.tensor * self._stride, place.position, element_bytes)


def _with_sizes(computation: Computation, sizes: FreeSizes) -> Computation:
    """An extent that the guards fix, such as (s + 1) // 2, becomes a number, as channels must be."""
    if all(atom.least < atom.greatest for atom in sizes.atoms):
        return replace(computation, sizes=sizes)
    settled = Specialiser(lambda extent: least(extent) if least(extent) == greatest(extent) else extent)
    tables = {settled(buffer): values for buffer, values in computation.tables.items()}
    return replace(settled(computation), sizes=sizes, tables=tables)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    try:
        yield
    except Exception:
        _logger.debug("a general program could not be made", exc_info=True)


def _resize(program: Program, sizes: Sequence[int]) -> bool:
    return program.entry is not None and program.entry.call_resize(sizes)

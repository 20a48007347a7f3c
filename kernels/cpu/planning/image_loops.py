"""Runs a batch image by image, wherever that keeps its activations in the cache."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace

from litekiln.graph.extents import is_fixed, same, same_shape, typical
from litekiln.kernels.cpu.planning.cycles import activation_bytes, cycles, weight_bytes
from litekiln.kernels.cpu.planning.layout import Planes
from litekiln.kernels.cpu.planning.memory import Location, Memory, Scope
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr, axes, load
from litekiln.kernels.ir.primitives import Contract, Producer
from litekiln.kernels.ir.traversal import loads, substitute
from litekiln.kernels.passes.regions import image_reads

_FEWEST_CYCLES_PER_CALL = 2000  # small images go in groups, so that calling a kernel costs little
_FREE_BATCH = 32  # a batch that arrives at run time is taken to be at least this
_FEWEST_PIXELS = 32  # fewer do not hide the loading of weights, even from the second level


@dataclass(frozen=True)
class ImageLoop:
    count: int
    steps: list[Producer]  # for one group of images
    buffers: list[Buffer]  # the owners that nothing outside the loop uses


def find_image_loops(steps: Sequence[Producer], memory: Memory, target: Target) -> Iterator[range]:
    """The runs of these consecutive steps that are worth a loop."""
    start = 0
    while start < len(steps):
        stop = start + _separable_length(steps[start:], memory, target)
        large = [at for at in range(start, stop) if _is_large(steps[at], target)]
        if len(large) > 1:
            yield range(large[0], large[-1] + 1)
        start = max(stop, start + 1)


def _is_large(step: Producer, target: Target) -> bool:
    batch = step.output.shape[0]
    growth = 1 if is_fixed(batch) else max(_FREE_BATCH / typical(batch), 1)
    return activation_bytes(step) * growth > target.caches.near_bytes


def _separable_length(steps: Sequence[Producer], memory: Memory, target: Target) -> int:
    """How many of the steps, from the first, can take one image all the way through."""
    batch, written = steps[0].output.shape[:1], set[Buffer]()
    has_images = bool(batch) and not same(batch[0], 1)
    for position, step in enumerate(steps):
        reads = image_reads(step) if has_images and same_shape(step.output.shape[:1], batch) else None
        if reads is None or _needs_whole_batch(step, target):
            return position
        own, shared = reads
        if any(memory.location(buffer).owner in written for buffer in shared):
            return position
        if not all(_spans_its_owner(buffer, memory) for buffer in (*own, step.output)):
            return position
        written.add(memory.location(step.output).owner)
    return len(steps)


def _needs_whole_batch(step: Producer, target: Target) -> bool:
    """Whether reading its weights again for each image would cost more than the loop saves."""
    weights, (batch, *pixels) = weight_bytes(step, target), map(typical, step.output.shape[:3])
    if not isinstance(step, Contract) or weights <= activation_bytes(step) / batch:
        return False
    return weights > target.caches.near_bytes / 2 or pixels[0] * pixels[1] < _FEWEST_PIXELS


def _spans_its_owner(buffer: Buffer, memory: Memory) -> bool:
    """Whether its images are those of the memory that it lies in. A run of rows has others."""
    location = memory.location(buffer)
    return isinstance(location.layout, Planes) or same(buffer.size, location.owner.size)


def make_image_loop(
    steps: Sequence[Producer], used_outside: Container[Buffer], memory: Memory, target: Target
) -> ImageLoop:
    """Gives each buffer of the batch a smaller one, for a group. `used_outside` holds owners."""
    batch = steps[0].output.shape[0]
    per_image = sum(cycles(step, target) for step in steps) / typical(batch) / len(steps)
    sizes = [size for size in range(1, batch // 2 + 1) if batch % size == 0] if is_fixed(batch) else [1]
    group = next((size for size in sizes if size * per_image >= _FEWEST_CYCLES_PER_CALL), sizes[-1])
    splitter = _Splitter(batch, group, used_outside, memory)
    return ImageLoop(batch // group, [splitter.split(step) for step in steps], splitter.private_owners)


class _Splitter:
    def __init__(self, batch: int, group: int, used_outside: Container[Buffer], memory: Memory) -> None:
        self._batch, self._group, self._used_outside, self._memory = batch, group, used_outside, memory
        self._groups: dict[Buffer, Buffer] = {}
        self.private_owners: list[Buffer] = []

    def split(self, step: Producer) -> Producer:
        reads, output = image_reads(step), self._group_of(step.output)
        assert reads is not None
        image, own_image = axes(step.output.shape)[0], axes(output.shape)[0]
        replacements: dict[Expr, Expr] = {}
        for read in loads(*step.expressions):  # those that give indices come before those that use them
            if read.args[:1] == (image,):
                rest = (substitute(index, replacements) for index in read.args[1:])
                replacements[read] = load(self._group_of(read.detail), (own_image, *rest))
        rebound = step.rebound(
            {buffer: self._group_of(buffer) for buffer in step.whole_reads if buffer in reads[0]}
        )
        return replace(rebound.rewritten(lambda root: substitute(root, replacements)), output=output)

    def _group_of(self, buffer: Buffer) -> Buffer:
        if buffer not in self._groups:
            group = self._groups[buffer] = replace(buffer, shape=(self._group, *buffer.shape[1:]))
            self._memory.move(group, self._location(buffer, group))
        return self._groups[buffer]

    def _location(self, buffer: Buffer, group: Buffer) -> Location:
        whole = self._memory.location(buffer)
        location = replace(whole, layout=replace(whole.layout, shape=group.shape))
        is_private = self._memory.is_in_arena(buffer) and whole.owner not in self._used_outside
        if not is_private or not same_shape(whole.owner.shape[:1], [self._batch]):
            return replace(location, image_step=self._group * whole.layout.image_pitch)
        if whole.owner is buffer:
            self.private_owners.append(group)
        return replace(location, owner=self._group_of(whole.owner), scope=Scope.IMAGE)

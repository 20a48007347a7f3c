"""Turns the maps that only slice or concatenate into views, where the layouts allow it.

A run of channels is a view if the buffers are in planes and it starts at a whole plane. A run along the
first axis that is longer than 1 is a view if they are row-major.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from litekiln.graph.extents import at_most, is_fixed, same, same_shape
from litekiln.kernels.cpu.planning.choose_layouts import Wishes
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import INT32, Expr, axes, axis, linear_form
from litekiln.kernels.ir.indexing import where_test_changes
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Contract, Map, Primitive, Reduce, View
from litekiln.kernels.ir.traversal import substitute, walk
from litekiln.kernels.passes.cleanup import has_check
from litekiln.kernels.passes.fusion import is_in_step
from litekiln.kernels.passes.loops import Closing, Opening
from litekiln.kernels.passes.slices import Concatenate, Slice, is_contiguous


@dataclass(eq=False)
class _Family:
    """Buffers that lie in one block of memory, and so share a layout."""

    members: list[Buffer]
    is_in_planes: bool


def find_views(target: Target, primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    finder, result, depth = _ViewFinder(target, primitives, kept), [], 0
    for primitive in primitives:
        if isinstance(primitive, Opening | Closing):  # a loop overwrites its buffers, so they stay apart
            depth += 1 if isinstance(primitive, Opening) else -1
        result += [primitive] if depth else finder.replacement(primitive)
    return result


class _ViewFinder:
    def __init__(self, target: Target, primitives: list[Primitive], kept: set[Buffer]) -> None:
        views = [(step.output, step.source) for step in primitives if isinstance(step, View)]
        self._lanes, self._wishes = target.lanes, Wishes(primitives, views, target)
        self._homes: dict[Buffer, Buffer] = {}
        for view, source in views:
            self._homes[view] = self._home(source)
        contracts = [step for step in primitives if isinstance(step, Contract)]
        self._overrun = {self._home(buffer) for step in contracts for buffer in step.whole_reads}
        self._kept = {self._home(buffer) for buffer in kept}
        self._reader_counts = Counter(buffer for step in primitives for buffer in step.reads)
        self._makers: dict[Buffer, Primitive] = {}  # outside loops
        self._placed: set[Buffer] = set()  # those that lie inside another already
        self._families: dict[Buffer, _Family] = {}

    def _home(self, buffer: Buffer) -> Buffer:
        return self._homes.get(buffer, buffer)

    def replacement(self, primitive: Primitive) -> list[Primitive]:
        steps = [primitive]
        if isinstance(primitive, Map) and not has_check(primitive):
            steps = self._as_slice(primitive) or self._as_concatenation(primitive) or steps
        if isinstance(primitive, Map | Reduce | Contract):
            self._makers[primitive.output] = primitive
        return steps

    def _as_slice(self, step: Map) -> list[Primitive]:
        read, output = step.value, step.output
        if read.op is not Op.LOAD or read.detail.dtype is not output.dtype or read.detail.rank != output.rank:
            return []
        source, home = read.detail, self._home(read.detail)
        cut = [
            position
            for position in range(output.rank)
            if not same(source.shape[position], output.shape[position])
        ]
        starts = [linear_form(index - own) for index, own in zip(read.args, axes(output.shape), strict=True)]
        if len(cut) != 1 or home not in self._makers or output in self._kept:
            return []
        (along,), start = cut, starts[cut[0]][1]
        if any(
            terms or (position != along and not same(offset, 0))
            for position, (terms, offset) in enumerate(starts)
        ):
            return []
        is_inside = at_most(0, start) and at_most(start + output.shape[along], source.shape[along])
        if not (is_inside and self._join(source, [output], along, [start])):
            return []
        self._placed.add(output)
        return [Slice(output, source, along, start, origin=step.origin)]

    def _as_concatenation(self, step: Map) -> list[Primitive]:
        found = _find_cuts(step)
        if found is None:
            return []
        along, cuts = found
        if not self._can_cut(step.output, along, cuts[:-1]):
            return []
        pieces = [_piece(step, along, start, stop) for start, stop in itertools.pairwise(cuts)]
        parts: list[Buffer] = []
        for piece in pieces:
            source = self._copied_buffer(piece)
            is_new = source is not None and self._home(source) not in map(self._home, parts)
            parts.append(source if source is not None and is_new else piece.output)
        computed = [piece for piece, part in zip(pieces, parts, strict=True) if part is piece.output]
        if len(computed) == len(pieces) and not any(map(self._would_fuse, computed)):
            return []
        if not is_contiguous(step.output.shape, along) and any(map(_reshapes, computed)):
            return []  # fusing would make such a piece a view, which cannot be in planes
        if not self._join(step.output, parts, along, cuts[:-1]):
            return []
        self._placed.update(map(self._home, parts))
        return [*computed, Concatenate(step.output, tuple(parts), along, origin=step.origin)]

    def _copied_buffer(self, piece: Map) -> Buffer | None:
        """The buffer that a piece only copies, if its producer could write it somewhere else instead."""
        read = piece.value
        if read.op is not Op.LOAD or read.detail.dtype is not piece.output.dtype:
            return None
        source, home = read.detail, self._home(read.detail)
        is_movable = home in self._makers and home not in self._kept and home not in self._placed
        return (
            source
            if is_movable and same_shape(source.shape, piece.output.shape) and is_in_step(read, piece)
            else None
        )

    def _would_fuse(self, piece: Map) -> bool:
        return any(
            isinstance(self._makers.get(buffer), Contract | Reduce)
            and self._reader_counts[buffer] == 1
            and same(buffer.size, piece.output.size)
            for buffer in piece.reads
        )

    def _can_cut(self, whole: Buffer, along: int, starts: Sequence[int]) -> bool:
        """Whether parts that start there are runs of memory, or else whole planes."""
        if is_contiguous(whole.shape, along):
            return True
        return along == 3 and is_fixed(*starts) and not any(start % self._lanes for start in starts)

    def _join(self, whole: Buffer, parts: Sequence[Buffer], along: int, starts: Sequence[int]) -> bool:
        """Put them in one family, if one layout can suit them and all that they share memory with."""
        is_in_planes = not is_contiguous(whole.shape, along)
        if not self._can_cut(whole, along, starts):
            return False
        homes = [self._home(buffer) for buffer in (whole, *parts)]
        families = {self._families.get(home) or _Family([home], is_in_planes) for home in homes}
        members = [member for family in families for member in family.members]
        if any(family.is_in_planes != is_in_planes for family in families):
            return False
        suits = self._suit_planes if is_in_planes else self._suit_rows
        if not suits([whole, *parts, *members]):
            return False
        self._families |= dict.fromkeys(members, _Family(members, is_in_planes))
        return True

    def _suit_planes(self, buffers: list[Buffer]) -> bool:
        wishes = self._wishes
        fills = {wishes.halos[buffer].fill for buffer in buffers if wishes.halos[buffer]}
        is_allowed = all(map(wishes.allows_planes, buffers)) and self._kept.isdisjoint(buffers)
        return is_allowed and len(fills) <= 1 and not wishes.planes.isdisjoint(buffers)

    def _suit_rows(self, buffers: list[Buffer]) -> bool:
        if any(self._wishes.halos[buffer] for buffer in buffers):
            return False
        # A Contract reads past its operands, and past the caller's tensors there may be no memory.
        return self._kept.isdisjoint(buffers) or self._overrun.isdisjoint(buffers)


def _find_cuts(step: Map) -> tuple[int, list[int]] | None:
    """The one axis that the map's selects test, and the ends of the runs between those tests."""
    tested: set[Expr] = set()
    cuts = set()
    for part in walk(step.value):
        is_test = part.op in (Op.LESS, Op.LESS_EQUAL) and part.args[0].dtype is INT32
        if is_test and (change := where_test_changes(part)):
            index, cut = change
            tested.add(index)
            cuts.add(cut)
    if len(tested) != 1:
        return None
    along = tested.pop().detail
    return along, sorted({0, *cuts, step.output.shape[along]})


def _piece(step: Map, along: int, start: int, stop: int) -> Map:
    shape = step.output.shape
    value = substitute(step.value, {axis(along, shape[along]): axis(along, stop - start) + start})
    output = replace(step.output, shape=(*shape[:along], stop - start, *shape[along + 1 :]))
    return Map(output, value, origin=step.origin)


def _reshapes(piece: Map) -> bool:
    output = piece.output
    return any(
        same(buffer.size, output.size) and not same_shape(buffer.shape, output.shape)
        for buffer in piece.reads
    )

"""Cuts an iteration space into boxes in which tests are settled and addresses are linear."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from litekiln.graph.extents import exact_quotient, is_fixed, same, typical
from litekiln.kernels.ir.expression import INT32, Expr, axis, linear_form
from litekiln.kernels.ir.indexing import where_test_changes
from litekiln.kernels.ir.operations import COMPARISONS, Op
from litekiln.kernels.ir.traversal import loads, substitute, walk

# A last axis this short is not cut: a vector holds it whole, with each lane at a known place.
LONGEST_UNCUT_AXIS = 4
TESTS = (Op.LESS, Op.LESS_EQUAL, Op.MAXIMUM, Op.MINIMUM, Op.ABSOLUTE)
_MOST_AXES = 40
_MOST_NODES = 2500  # in all the boxes together, which bounds compile time


@dataclass(frozen=True)
class Nest:
    """Expressions over some axes. The first root is the address that is written."""

    roots: tuple[Expr, ...]
    outer: tuple[Expr, ...]
    folded: tuple[Expr, ...] = ()
    starts: Mapping[int, int] = field(default_factory=dict)  # by position: how much was cut off each axis
    untiled: int | None = None  # the position of an axis that must stay one loop

    @staticmethod
    def over(roots: Sequence[Expr], outer: Iterable[Expr], folded: Iterable[Expr] = ()) -> Nest:
        return Nest(tuple(roots), _varying(outer), _varying(folded))

    @property
    def geometry(self) -> Hashable:
        """Everything but the roots."""
        return self.outer, self.folded, tuple(self.starts.items()), self.untiled

    def reindexed(self, old: Expr, value: Expr, new: Sequence[Expr]) -> Nest:
        """Replace the axis `old` by `value`, an expression in the axes `new`."""

        def swapped(indices: tuple[Expr, ...]) -> Iterable[Expr]:
            return (item for index in indices for item in (new if index is old else [index]))

        roots = tuple(substitute(root, {old: value}) for root in self.roots)
        return replace(
            self, roots=roots, outer=_varying(swapped(self.outer)), folded=_varying(swapped(self.folded))
        )

    def axis_at(self, position: int) -> Expr | None:
        """None if its extent is 1."""
        return next((index for index in self.outer if index.detail == position), None)

    def span(self, position: int) -> tuple[int, int]:
        """Where the box starts along an axis of the output that has not been tiled, and its extent there."""
        start, index = self.starts.get(position, 0), self.axis_at(position)
        return start, 1 if index is None else index.extent

    def resized(self, old: Expr, start: int, stop: int) -> Nest:
        new = axis(old.detail, stop - start)
        starts = {**self.starts, old.detail: self.starts.get(old.detail, 0) + start}
        return replace(self.reindexed(old, new + start, [new]), starts=starts)

    def cut(self, index: Expr, at: int) -> list[Nest]:
        return [self.resized(index, 0, at), self.resized(index, at, index.extent)]

    def tiled(self, index: Expr, size: int) -> Nest:
        unused = max(self.untiled or 0, *(other.detail for other in self.outer + self.folded)) + 1
        major, minor = axis(index.detail, index.extent // size), axis(unused, size)
        return self.reindexed(index, major * size + minor, [major, minor])

    def by_stride(self) -> Nest:
        """The outer axes in the order of the output's memory."""
        strides = linear_form(self.roots[0])[0]
        return replace(
            self, outer=tuple(sorted(self.outer, key=lambda index: -abs(typical(strides.get(index, 2**40)))))
        )


def _varying(indices: Iterable[Expr]) -> tuple[Expr, ...]:
    return tuple(index for index in indices if index.op is Op.AXIS)


def settle_tests(nest: Nest) -> list[Nest]:
    """Cut wherever a comparison or a clamp of one axis changes its mind."""
    most_boxes = max(_MOST_NODES // len(walk(*nest.roots)), 2 * len(loads(*nest.roots)))
    done: list[Nest] = []
    pending = [nest]
    while pending:
        box = pending.pop()
        cut = _find_cut(box) if len(done) + len(pending) < most_boxes else None
        if cut is None:
            done.append(box)
        else:
            pending += reversed(box.cut(*cut))
    return done


def _find_cut(nest: Nest) -> tuple[Expr, int] | None:
    cuttable = set(nest.outer)
    if len(nest.outer) > 1 and typical(nest.outer[-1].extent) <= LONGEST_UNCUT_AXIS:
        cuttable.remove(nest.outer[-1])
    tests = [part for part in reversed(walk(*nest.roots)) if part.op in TESTS and part.args[0].dtype is INT32]
    # A pad's comparisons settle the clamps of its load too, which on their own would cut one element off.
    comparisons = [test for test in tests if test.op in COMPARISONS]
    for group in (comparisons, [test for test in tests if test.op not in COMPARISONS]):
        changes = [change for change in map(where_test_changes, group) if change and change[0] in cuttable]
        if changes:
            index, _ = changes[0]
            # Halving a long concatenation rewrites far fewer nodes than taking its parts off one by one.
            places = sorted(at for along, at in changes if along is index)
            return index, places[len(places) // 2]
    return None


def remove_divisions(nest: Nest) -> list[Nest]:
    """Split each axis that is divided by a constant into its quotient and its remainder."""
    most_boxes = max(_MOST_NODES // len(walk(*nest.roots)), 1)
    done: list[Nest] = []
    pending = [nest]
    while pending:
        box = pending.pop()
        has_room = len(done) + len(pending) < most_boxes and len(box.outer + box.folded) < _MOST_AXES
        parts = _split_division(box, box.roots[:1]) or (
            _split_division(box, box.roots[1:]) if has_room else []
        )
        pending += reversed(parts)
        if not parts:
            done.append(box)
    return done


def _split_division(nest: Nest, roots: Sequence[Expr]) -> list[Nest]:
    for part in walk(*roots):
        if part.op in (Op.FLOOR_DIVIDE, Op.MODULO):
            divisor, (terms, offset) = part.args[1].detail, linear_form(part.args[0])
            index = next(iter(terms), part)
            if (
                len(terms) == 1
                and index.op is Op.AXIS
                and same(terms[index], 1)
                and index.detail != nest.untiled
            ):
                parts = _split_axis(nest, index, divisor, offset % divisor)
                if parts:
                    return parts
    return []


def _split_axis(nest: Nest, index: Expr, divisor: int, phase: int) -> list[Nest]:
    extent = index.extent
    if not is_fixed(extent, divisor, phase):
        is_whole = exact_quotient(extent, divisor) is not None and not same(extent, divisor)
        return [nest.tiled(index, divisor)] if is_whole and same(phase, 0) else []
    if extent > divisor and extent % divisor == 0:
        return [nest.tiled(index, divisor)]
    if index in nest.folded:
        return []
    at = divisor - phase if phase else extent // divisor * divisor
    return nest.cut(index, at) if 0 < at < extent else []


@dataclass(frozen=True)
class Loop:
    """`axis` may run past its own extent, where it stands for several axes that are merged."""

    axis: Expr
    extent: int


class Strides:
    """How each address of some expressions moves with the axes."""

    def __init__(self, address: Expr | None, roots: Sequence[Expr]) -> None:
        reads = loads(*roots)
        written = [] if address is None else [address]
        self.addresses = [linear_form(part)[0] for part in written + [read.args[0] for read in reads]]
        rest = [term for terms in self.addresses for term in terms if term.op not in (Op.AXIS, Op.LOAD)]
        self._used_otherwise = {part for part in walk(*roots, *rest, known=set(reads)) if part.op is Op.AXIS}

    def can_merge(self, outer: Expr, inner: Loop) -> bool:
        if outer in self._used_otherwise or inner.axis in self._used_otherwise:
            return False
        return all(
            same(terms.get(outer, 0), terms.get(inner.axis, 0) * inner.extent) for terms in self.addresses
        )

    def merged(self, indices: Sequence[Expr]) -> list[Loop]:
        """As few loops as cover these axes, outermost first."""
        result: list[Loop] = []
        for index in reversed(indices):
            if result and self.can_merge(index, result[-1]):
                result[-1] = Loop(result[-1].axis, result[-1].extent * index.extent)
            else:
                result.append(Loop(index, index.extent))
        return result[::-1]

    def are_fixed(self, index: Expr) -> bool:
        """Whether the distance between neighbours along this axis is known while compiling."""
        return is_fixed(*(terms.get(index, 0) for terms in self.addresses))

    def are_regular(self, index: Expr) -> bool:
        """Whether every address is linear in this axis."""
        return not any(
            term.uses & index.uses for terms in self.addresses for term in terms if term.op is not Op.AXIS
        )

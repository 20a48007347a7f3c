"""Settles the tests of a nest whose extents arrive at run time, by peeling its borders off.

Along each axis, the interior is where every test comes out as it does in the middle. The borders keep their
tests. Any of the three may be empty at run time.
"""

from __future__ import annotations

from dataclasses import replace

from litekiln.graph.extents import at_most, is_fixed, maximum, minimum, typical
from litekiln.kernels.cpu.loops.nest import TESTS, Nest
from litekiln.kernels.ir.expression import BOOL, INT32, Expr, as_index, constant, linear_form
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.traversal import rewrite

_MOST_BOXES = 12  # which bounds compile time
_WIDE_BORDER = 4  # a border is peeled in its turn if it is one part in this many, as in a concatenation


def peel_borders(nest: Nest) -> list[Nest]:
    done: list[Nest] = []
    pending = [nest]
    while pending:
        box = pending.pop()
        peels = (_Interior(box, index) for index in box.outer if not is_fixed(index.extent))
        interior = next((peel for peel in peels if peel.settles_tests), None)
        if interior is None or len(done) + len(pending) >= _MOST_BOXES:
            done.append(box)
            continue
        index, (start, stop) = interior.index, interior.ends
        for first, last in ((0, start), (stop, index.extent)):
            if not at_most(last, first):
                is_wide = typical(last - first) * _WIDE_BORDER > typical(index.extent) > 2 * _WIDE_BORDER
                (pending if is_wide else done).append(box.resized(index, first, last))
        pending.append(replace(box, roots=interior.roots).resized(index, start, stop))
    return done


class _Interior:
    def __init__(self, box: Nest, index: Expr) -> None:
        self.index, self._middle = index, typical(index.extent) // 2
        self._start, self._stop = 0, index.extent
        self.roots = tuple(rewrite(root, self._settled) for root in box.roots)
        self.settles_tests = self.roots != box.roots

    @property
    def ends(self) -> tuple[int, int]:
        start = minimum(self._start, self.index.extent)
        return start, maximum(self._stop, start)

    def _settled(self, test: Expr) -> Expr:
        if test.op not in TESTS or test.args[0].dtype is not INT32 or not test.uses & self.index.uses:
            return test
        left, right = test.args[0], as_index(0) if test.op is Op.ABSOLUTE else test.args[1]
        terms, offset = linear_form(left, minus=right)
        factor = terms.pop(self.index, 0)
        is_narrow = all(term.op is Op.AXIS and is_fixed(term.extent, own) for term, own in terms.items())
        if not (is_narrow and is_fixed(factor) and factor):
            return test
        reaches = [own * (term.extent - 1) for term, own in terms.items()]
        least = offset + sum(min(reach, 0) for reach in reaches)
        greatest = offset + sum(max(reach, 0) for reach in reaches)
        # In all but a strict comparison, equal operands may count for either side.
        if self._holds(-factor, -greatest - (1 if test.op is Op.LESS else 0)):
            return {Op.MINIMUM: left, Op.MAXIMUM: right, Op.ABSOLUTE: -left}.get(
                test.op, constant(True, BOOL)
            )
        if self._holds(factor, least - (1 if test.op is Op.LESS_EQUAL else 0)):
            return {Op.MINIMUM: right, Op.MAXIMUM: left, Op.ABSOLUTE: left}.get(
                test.op, constant(False, BOOL)
            )
        return test

    def _holds(self, factor: int, offset: int) -> bool:
        """Whether factor * index + offset >= 0 in the middle. If so, the interior shrinks to where it is."""
        if factor * self._middle + typical(offset) < 0:
            return False
        if factor > 0:
            self._start = maximum(self._start, -(offset // factor))
        else:
            self._stop = minimum(self._stop, offset // -factor + 1)
        return True

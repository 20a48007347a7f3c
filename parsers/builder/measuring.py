"""The operators that compute free sizes at run time.

A size is read from the shape of a tensor that has it if there is one. TfLite works SHAPE, STRIDED_SLICE,
PACK, ADD and MUL out while it prepares a graph, so the tensors behind them keep their place in the arena.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from litekiln.graph.tensor import Array, DType
from litekiln.parsers.builder.extents import (
    LARGEST,
    Extent,
    FreeAxisError,
    Size,
    Unknown,
    constant_term,
    is_fixed,
    size_of,
    sole_unknown,
    terms_of,
)

if TYPE_CHECKING:
    from litekiln.parsers.builder.draft import Draft

_CODES: dict[Callable[..., int] | None, str] = {
    operator.floordiv: "FLOOR_DIV",
    max: "MAXIMUM",
    min: "MINIMUM",
}


def indices(values: object) -> Array:
    """Sizes or axes as the int32 constant that TfLite's operators take."""
    return np.array(values, np.int32)


class Measurer:
    """Gives extents as int32 operands of one draft."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._scalars: dict[Extent, int] = {}
        # A size less its constant term -> a tensor and an axis that have it.
        self._holders: dict[Extent, tuple[int, int]] = {}

    def note(self, index: int) -> None:
        """Read this tensor's sizes from it, unless a later one has them too."""
        for axis, extent in enumerate(self._draft.shape(index)):
            if isinstance(extent, Size):
                self._holders[extent - constant_term(extent)] = index, axis

    def define(self, size: Size, scalar: int) -> None:
        self._scalars[size] = scalar

    def is_length(self, extent: Extent) -> bool:
        """Whether the extent is that of some tensor's axis, or more, and so is never negative."""
        if not (holder := self._holders.get(extent - constant_term(extent))):
            return False
        return constant_term(extent) >= constant_term(self._draft.shape(holder[0])[holder[1]])

    def can_compute(self, extent: Extent) -> bool:
        if extent in self._scalars or extent - constant_term(extent) in self._holders:
            return True
        if not (unknown := sole_unknown(extent)):
            return all(self.can_compute(size_of(part)) for term, _ in terms_of(extent) for part in term)
        if unknown.function in _CODES:
            return all(map(self.can_compute, unknown.operands))
        return self._draft.parent is not None and self._draft.parent.sizes.can_compute(extent)

    def vector(self, extents: Sequence[Extent]) -> int | Array:
        if is_fixed(extents):
            return indices(extents)
        return self._draft.emit_once("PACK", [self.scalar(extent) for extent in extents])

    def scalar(self, extent: Extent) -> int:
        if extent not in self._scalars:
            self._scalars[extent] = self._computed(extent)
        return self._scalars[extent]

    def _computed(self, extent: Extent) -> int:
        draft = self._draft
        if not isinstance(extent, Size):
            return draft.builder.constant(indices(min(max(extent, -LARGEST), LARGEST)))
        if holder := self._holders.get(extent - constant_term(extent)):
            index, axis = holder
            held = draft.shape(index)[axis]
            return self._axis(index, axis) if held == extent else self._fold("ADD", [held, extent - held])
        if unknown := sole_unknown(extent):
            return self._unknown(unknown)
        (monomial, factor), *others = extent.terms
        if others:
            first = Size(((monomial, factor),)) if monomial else factor
            return self._fold("ADD", [extent - first, first])
        return self._fold("MUL", [*map(size_of, monomial), *([] if factor == 1 else [factor])])

    def _axis(self, index: int, axis: int) -> int:
        rank = len(self._draft.shape(index))
        shape = self._draft.emit_once("SHAPE", [index], shapes=((rank,),), out_type=DType.INT32)
        bounds = indices([axis]), indices([axis + 1]), indices([1])
        return self._draft.emit("STRIDED_SLICE", [shape, *bounds], shrink_axis_mask=1)

    def _unknown(self, unknown: Unknown) -> int:
        if unknown.function in _CODES:
            return self._fold(_CODES[unknown.function], unknown.operands)
        if self._draft.parent is None:
            raise FreeAxisError("it needs a size that no tensor has at that point")
        return self._draft.capture(self._draft.parent.sizes.scalar(size_of(unknown)))

    def _fold(self, code: str, operands: Sequence[Extent]) -> int:
        scalars = [self.scalar(operand) for operand in operands]
        return functools.reduce(lambda left, right: self._draft.emit(code, [left, right]), scalars)

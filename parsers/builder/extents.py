"""Sizes that are known only at run time, as polynomials over unknowns, and shapes that hold them.

Equal polynomials compare equal, so `==` means "equal at every size", and `!=` only "not known to be equal".
A question that the polynomial does not settle, such as `int(size)` or `size < 4`, raises `FreeAxisError`.
"""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsIndex, TypeAlias

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import Shape

LARGEST = 2**31 - 1  # TfLite keeps sizes in ints


class FreeAxisError(UnsupportedError):
    """Something that must be known when converting depends on a size that arrives at run time."""


@dataclass(frozen=True, eq=False)
class Unknown:
    """A free axis, a number computed at run time, or a function of sizes that is no polynomial."""

    least: float = 0
    function: Callable[..., int] | None = None
    operands: tuple[Extent, ...] = ()
    serial: int = field(default_factory=itertools.count().__next__)


Monomial = tuple[Unknown, ...]  # in order of their serial numbers; empty in the constant term


@dataclass(frozen=True, repr=False)
class Size:
    terms: tuple[tuple[Monomial, int], ...]  # sorted, and not all constant

    def __add__(self, other: Extent) -> Extent:
        return _polynomial([*self.terms, *terms_of(other)])

    def __mul__(self, other: Extent) -> Extent:
        pairs = itertools.product(self.terms, terms_of(other))
        return _polynomial((left + right, first * second) for (left, first), (right, second) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Extent) -> Extent:
        return _floor_divide(other, self)

    def __mod__(self, other: Extent) -> Extent:
        return self - self // other * other

    def __rmod__(self, other: Extent) -> Extent:
        return other - other // self * self

    def __ge__(self, other: Extent) -> bool:
        if least(self - other) >= 0:
            return True
        if least(other - self) > 0:
            return False
        raise self._not_fixed()

    def __lt__(self, other: Extent) -> bool:
        return not self >= other

    def __gt__(self, other: Extent) -> bool:
        return self >= other + 1

    def __le__(self, other: Extent) -> bool:
        return not self > other

    def __index__(self) -> int:
        raise self._not_fixed()

    def _not_fixed(self) -> FreeAxisError:
        return FreeAxisError("it needs a fixed size where the model has one that is known only at run time")

    def __repr__(self) -> str:
        return "?"


Extent: TypeAlias = int | Size
Extents: TypeAlias = tuple[Extent, ...]

_derived: weakref.WeakValueDictionary[Any, Unknown] = weakref.WeakValueDictionary()


def terms_of(extent: Extent) -> tuple[tuple[Monomial, int], ...]:
    return extent.terms if isinstance(extent, Size) else (((), operator.index(extent)),)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Extent:
    totals: Counter[Monomial] = Counter()
    for monomial, factor in terms:
        totals[tuple(sorted(monomial, key=lambda unknown: unknown.serial))] += factor
    kept = [(monomial, factor) for monomial, factor in totals.items() if factor]
    if not any(monomial for monomial, _ in kept):
        return totals[()]
    return Size(tuple(sorted(kept, key=lambda term: [unknown.serial for unknown in term[0]])))


def size_of(unknown: Unknown) -> Size:
    return Size((((unknown,), 1),))


def unknown_size(lowest: float = 0) -> Size:
    return size_of(Unknown(lowest))


def derived(function: Callable[..., int], operands: Sequence[Extent], lowest: float = 0) -> Extent:
    """`function` of the operands. Asking twice gives the same unknown."""
    if is_fixed(operands):
        return function(*operands)
    unknown = Unknown(lowest, function, tuple(operands))
    return size_of(_derived.setdefault((function, unknown.operands), unknown))


def varying(typical: Extent) -> Size:
    """A new unknown for a size that only a run decides. The file states it as `typical`."""
    return size_of(Unknown(0, int, (typical,)))


def sole_unknown(extent: Extent) -> Unknown | None:
    match terms_of(extent):
        case [((unknown,), 1)]:
            return unknown
    return None


def is_read_from_data(extent: Extent) -> bool:
    """Whether the extent is an element of a tensor, of which not even the sign is known."""
    unknown = sole_unknown(extent)
    return unknown is not None and unknown.function is None and unknown.least < 0


def constant_term(extent: Extent) -> int:
    return dict(terms_of(extent)).get((), 0)


def root(extent: Extent) -> tuple[Extent, int] | None:
    """The one unknown of a linear extent, and the positive size of it that makes the extent 0."""
    match terms_of(extent):
        case [((), offset), ((unknown,), factor)] if not offset % factor and offset * factor < 0:
            return size_of(unknown), -offset // factor
    return None


def least(extent: Extent) -> float:
    """A bound that the extent is never below."""
    total: float = 0
    for monomial, factor in terms_of(extent):
        bounds = [unknown.least for unknown in monomial]
        if bounds and (factor < 0 or (len(bounds) > 1 and min(bounds) < 0)):
            return -math.inf
        total += factor * math.prod(bounds)
    return total


def _exact_quotient(dividend: Extent, divisor: Extent) -> Extent | None:
    if dividend == divisor:
        return 1
    (unknowns, scale), *others = terms_of(divisor)
    quotients = []
    for monomial, factor in terms_of(dividend):
        if others or factor % scale or Counter(unknowns) - Counter(monomial):
            return None
        quotients.append((tuple((Counter(monomial) - Counter(unknowns)).elements()), factor // scale))
    return _polynomial(quotients)


def _floor_divide(dividend: Extent, divisor: Extent) -> Extent:
    """Kept in one form, so that two chains of strides that give the same size compare equal."""
    if (exact := _exact_quotient(dividend, divisor)) is not None:
        return exact
    if isinstance(divisor, Size) or divisor < 0:
        is_natural = least(dividend) >= 0 and least(divisor) >= 0
        return derived(operator.floordiv, [dividend, divisor], 0 if is_natural else -math.inf)
    whole = _polynomial(
        (monomial, factor // divisor)
        for monomial, factor in terms_of(dividend)
        if not monomial or not factor % divisor
    )
    rest = dividend - whole * divisor
    offset = constant_term(rest)
    inner = sole_unknown(rest - offset)
    if inner and inner.function is operator.floordiv:
        numerator, step = inner.operands
        if isinstance(step, int) and step > 0:
            return whole + (numerator + offset * step) // (step * divisor)
    return whole + derived(operator.floordiv, [rest, divisor], 0 if least(rest) >= 0 else -math.inf)


def ceiling_quotient(dividend: Extent, divisor: int) -> Extent:
    return (dividend + divisor - 1) // divisor


def maximum(left: Extent, right: Extent) -> Extent:
    if least(left - right) >= 0:
        return left
    if least(right - left) >= 0:
        return right
    return derived(max, [left, right], max(least(left), least(right)))


def minimum(left: Extent, right: Extent) -> Extent:
    if least(left - right) >= 0:
        return right
    if least(right - left) >= 0:
        return left
    return derived(min, [left, right], min(least(left), least(right)))


def product(extents: Iterable[Extent]) -> Extent:
    total: Extent = 1
    for extent in extents:
        total = total * extent
    return total


def is_fixed(extents: Iterable[object]) -> bool:
    return not any(isinstance(extent, Size) for extent in extents)


def fixed(extents: Iterable[SupportsIndex]) -> Shape:
    """The sizes as integers, or a FreeAxisError."""
    return tuple(map(operator.index, extents))


def with_placeholders(extents: Iterable[Extent], placeholder: int = 1) -> Shape:
    return tuple(placeholder if isinstance(extent, Size) else int(extent) for extent in extents)


def with_extent(shape: Sequence[Extent], axis: int, *extents: Extent) -> Extents:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def _stretched(*sizes: int) -> int:
    long = set(sizes) - {1} or {1}
    check(len(long) == 1, f"sizes {sizes} do not broadcast")
    return long.pop()


def broadcast(*shapes: Sequence[Extent]) -> Extents:
    """The shape that these broadcast to. A free axis beside a fixed one must be 1 or equal to it."""
    result: list[Extent] = []
    for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        long = {extent for extent in extents if extent != 1 and not isinstance(extent, Size)}
        check(len(long) <= 1, f"shapes {', '.join(str(tuple(shape)) for shape in shapes)} do not broadcast")
        free = [extent for extent in extents if isinstance(extent, Size)]
        result.append(long.pop() if long else _broadcast_free(free))
    return tuple(reversed(result))


def _broadcast_free(sizes: Sequence[Size]) -> Extent:
    members: dict[Extent, None] = {}
    for size in sizes:
        unknown = sole_unknown(size)
        members |= dict.fromkeys(unknown.operands if unknown and unknown.function is _stretched else [size])
    if len(members) <= 1:
        return next(iter(members), 1)
    return derived(_stretched, sorted(members, key=_age))


def _age(extent: Extent) -> list[tuple[list[int], int]]:
    return [([unknown.serial for unknown in monomial], factor) for monomial, factor in terms_of(extent)]


class Assignment:
    """The values of extents for given sizes of the free axes. Those that depend on data have none."""

    def __init__(self, sizes: Mapping[Unknown, int]) -> None:
        self._values: dict[Unknown, int | None] = dict(sizes)

    def __call__(self, extent: Extent) -> int | None:
        total = 0
        for monomial, factor in terms_of(extent):
            values = [value for value in map(self._unknown, monomial) if value is not None]
            if len(values) < len(monomial):
                return None
            total += factor * math.prod(values)
        return total

    def _unknown(self, unknown: Unknown) -> int | None:
        if unknown not in self._values:
            operands = list(map(self, unknown.operands))
            function = None if None in operands else unknown.function
            self._values[unknown] = function(*operands) if function else None
        return self._values[unknown]

"""Extents that arrive at run time: integer expressions over a partition's free sizes.

An `Extent` stands wherever an int may. Arithmetic gives another Extent. A question, such as a comparison or
`int()`, gets the answer for the current shape, and leaves a guard unless the answer is the same for all.
The functions at the end of this file ask without leaving a guard, and take plain ints too.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

LARGEST_FREE_SIZE = 2**24  # products with a stride or a window then still fit 32 bits

if TYPE_CHECKING:
    _Integer = int  # so that it passes for one in a Shape
else:
    _Integer = object  # a true subclass would give its value to `range` and NumPy with no guard


class Kind(Enum):
    FREE = "free"
    FLOOR_DIVIDE = "floor_divide"
    MINIMUM = "minimum"
    MAXIMUM = "maximum"


OPERATIONS: dict[Kind, Callable[[int, int], int]] = {
    Kind.FLOOR_DIVIDE: lambda dividend, divisor: dividend // divisor if divisor else 0,
    Kind.MINIMUM: min,
    Kind.MAXIMUM: max,
}


@dataclass(eq=False)
class Atom:
    """A free size, or an operation that a polynomial cannot express."""

    number: int  # in order of creation, the free sizes first
    kind: Kind
    operands: tuple[int, ...]
    current: int
    typical: int  # what to tune for
    least: int  # guards narrow these two
    greatest: int

    def __repr__(self) -> str:
        if self.kind is Kind.FREE:
            return f"s{self.number}"
        left, right = self.operands
        return (
            f"(({left})//({right}))"
            if self.kind is Kind.FLOOR_DIVIDE
            else f"{self.kind.value}({left}, {right})"
        )


Monomial = tuple[int, ...]  # the numbers of the atoms that it multiplies, in order
Polynomial = dict[Monomial, int]
FrozenPolynomial = frozenset[tuple[Monomial, int]]


class Relation(Enum):
    NOT_NEGATIVE = ">= 0"
    ZERO = "== 0"
    NOT_ZERO = "!= 0"


class Guard(NamedTuple):
    """What must hold at run time for a program to be right."""

    extent: Extent
    relation: Relation

    def __repr__(self) -> str:
        return f"{self.extent} {self.relation.value}"


@dataclass(eq=False)
class FreeSizes:
    """The free sizes of one compilation, and the guards that it has left so far."""

    free: list[Extent] = field(default_factory=list)
    guards: dict[Guard, str] = field(default_factory=dict)  # each with the line that asked
    atoms: list[Atom] = field(default_factory=list)
    known_least: dict[Extent, int] = field(default_factory=dict)  # until a guard narrows an atom
    floors: dict[FrozenPolynomial, int] = field(default_factory=dict)  # the least that the guards allow
    _operations: dict[tuple[Kind, int, int], Extent] = field(default_factory=dict)
    _extents: dict[FrozenPolynomial, Extent] = field(default_factory=dict)

    def add(self, current: int, typical: int | None = None) -> int:
        """A new free size, from 1 to LARGEST_FREE_SIZE. Add them all before any arithmetic."""
        assert len(self.atoms) == len(self.free) and 1 <= current <= LARGEST_FREE_SIZE
        self.free.append(self._atom(Kind.FREE, (), current, typical or current, (1, LARGEST_FREE_SIZE)))
        return self.free[-1]

    def operation(self, kind: Kind, left: int, right: int) -> Extent:
        if (kind, left, right) not in self._operations:
            values = [OPERATIONS[kind](of(left), of(right)) for of in (current, typical)]
            bounds = _operation_bounds(kind, left, right)
            self._operations[kind, left, right] = self._atom(
                kind, (left, right), values[0], values[1], bounds
            )
        return self._operations[kind, left, right]

    def _atom(
        self, kind: Kind, operands: tuple[int, ...], now: int, usual: int, ends: tuple[int, int]
    ) -> Extent:
        self.atoms.append(Atom(len(self.atoms), kind, operands, now, usual, *ends))
        result = self.extent({(len(self.atoms) - 1,): 1})
        assert isinstance(result, Extent)
        return result

    def extent(self, terms: Polynomial) -> int:
        """The one Extent for this polynomial, or an int if it is constant."""
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._extents:
            self._extents[key] = Extent(self, dict(sorted(terms.items(), reverse=True)))
        return self._extents[key]

    def require(self, extent: Extent, relation: Relation) -> None:
        caller = sys._getframe(1)
        while caller.f_back and caller.f_code.co_filename == __file__:
            caller = caller.f_back
        self.guards.setdefault(Guard(extent, relation), f"{caller.f_globals['__name__']}:{caller.f_lineno}")
        if relation is not Relation.NOT_ZERO:
            self._narrow(extent)
        if relation is Relation.ZERO:
            self._narrow(-extent)

    def _narrow(self, extent: int) -> None:
        """Learn from extent >= 0."""
        assert isinstance(extent, Extent)
        terms, scale, offset = extent.factored
        floor = -(offset // scale)
        self.floors[terms] = max(self.floors.get(terms, floor), floor)
        (monomial, sign), *others = terms
        if not others and len(monomial) == 1:
            atom = self.atoms[monomial[0]]
            self.known_least.clear()
            if sign > 0:
                atom.least = max(atom.least, floor)
            else:
                atom.greatest = min(atom.greatest, -floor)


def _terms(value: int) -> Polynomial:
    return value.terms if isinstance(value, Extent) else {(): value}


def _sum(left: Mapping[Monomial, Any], right: Mapping[Monomial, Any], scale: Any = 1) -> dict[Monomial, Any]:
    result = dict(left)
    for monomial, factor in right.items():
        result[monomial] = result.get(monomial, 0) + factor * scale
    return result


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for first, first_factor in left.items():
        for second, second_factor in right.items():
            monomial = tuple(sorted(first + second, reverse=True))
            result[monomial] = result.get(monomial, 0) + first_factor * second_factor
    return result


def _binary(method: Callable[[Any, Any], Any], on_floats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """An operator. With a float, the extent is fixed to its current value. Other types get their turn."""

    def apply(self: Extent, other: Any) -> Any:
        if isinstance(other, Extent):
            return method(self, other)
        if hasattr(other, "__index__") and not getattr(other, "ndim", 0):
            return method(self, operator.index(other))
        return on_floats(int(self), other) if hasattr(other, "__float__") else NotImplemented

    return apply


def _swapped(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda left, right: function(right, left)


def _add(left: Extent, right: int) -> int:
    return left.sizes.extent(_sum(left.terms, _terms(right)))


def _multiply(left: Extent, right: int) -> int:
    return left.sizes.extent(_product(left.terms, _terms(right)))


def _is_not_negative(value: int) -> bool:
    """Answers for the current shape, and leaves a guard if need be."""
    if not isinstance(value, Extent):
        return value >= 0
    held = value if value.current >= 0 else -value - 1
    assert isinstance(held, Extent)
    if least(held) < 0:
        value.sizes.require(held, Relation.NOT_NEGATIVE)
    return value.current >= 0


def _is_zero(value: int) -> bool:
    """Answers for the current shape, and leaves a guard if need be."""
    if not isinstance(value, Extent):
        return value == 0
    low, high = bounds(value)
    if low == 0 < value.current:
        return not _is_not_negative(value - 1)  # unlike "not zero", this narrows the range
    if low <= 0 <= high and low != high:
        value.sizes.require(value, Relation.NOT_ZERO if value.current else Relation.ZERO)
    return value.current == 0


def _floor_divide(dividend: int, divisor: int) -> int:
    if (quotient := exact_quotient(dividend, divisor)) is not None and divisor != 0:
        return quotient
    if not divisor > 0:
        return int(dividend) // int(divisor)
    if isinstance(divisor, Extent):
        return divisor.sizes.operation(Kind.FLOOR_DIVIDE, dividend, divisor)
    assert isinstance(dividend, Extent)
    return _divide_by_number(dividend, divisor)


def _divide_by_number(dividend: Extent, divisor: int) -> int:
    """Takes the multiples out and joins nested divisions, so that equal extents look alike."""
    sizes: FreeSizes = dividend.sizes
    terms = dividend.terms
    whole = {monomial: factor // divisor for monomial, factor in terms.items() if factor % divisor == 0}
    whole[()] = terms.get((), 0) // divisor
    rest: int = dividend - sizes.extent(whole) * divisor
    low, high = (end // divisor for end in bounds(rest))
    if low == high:
        return sizes.extent(whole) + low
    for monomial, factor in _terms(rest).items():
        atom = sizes.atoms[monomial[0]] if len(monomial) == 1 else None
        if atom and factor == 1 and atom.kind is Kind.FLOOR_DIVIDE and is_fixed(atom.operands[1]):
            inner, by = atom.operands
            others = rest - sizes.extent({monomial: 1})
            return sizes.extent(whole) + (inner + others * by) // (by * divisor)
    common = math.gcd(divisor, *(factor for monomial, factor in _terms(rest).items() if monomial))
    reduced = sizes.extent({monomial: factor // common for monomial, factor in _terms(rest).items()})
    return _add(sizes.operation(Kind.FLOOR_DIVIDE, reduced, divisor // common), sizes.extent(whole))


def _modulo(dividend: int, divisor: int) -> int:
    return dividend - dividend // divisor * divisor


class Extent(_Integer):
    """A polynomial in atoms. Equal polynomials are the same object."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the operators below

    def __init__(self, sizes: FreeSizes, terms: Polynomial) -> None:
        self.sizes, self.terms = sizes, terms
        self.current = self.given([atom.current for atom in sizes.atoms])
        self.typical = self.given([atom.typical for atom in sizes.atoms])

    def given(self, atoms: Sequence[int]) -> int:
        """Its value, given that of each atom."""
        return sum(
            factor * math.prod(atoms[at] for at in monomial) for monomial, factor in self.terms.items()
        )

    @cached_property
    def first_bounds(self) -> tuple[int, int]:
        """Bounds that stay the same when later guards narrow them, as interned expressions need."""
        return bounds(self)

    @cached_property
    def factored(self) -> tuple[FrozenPolynomial, int, int]:
        """As terms * scale + offset, where the terms have no constant and no common factor."""
        varying = {monomial: factor for monomial, factor in self.terms.items() if monomial}
        scale = math.gcd(*varying.values())
        terms = frozenset((monomial, factor // scale) for monomial, factor in varying.items())
        return terms, scale, self.terms.get((), 0)

    __add__ = __radd__ = _binary(_add, operator.add)
    __sub__ = _binary(lambda left, right: left + -right, operator.sub)
    __rsub__ = _binary(lambda left, right: -left + right, _swapped(operator.sub))
    __mul__ = __rmul__ = _binary(_multiply, operator.mul)
    __floordiv__ = _binary(_floor_divide, operator.floordiv)
    __rfloordiv__ = _binary(_swapped(_floor_divide), _swapped(operator.floordiv))
    __mod__ = _binary(_modulo, operator.mod)
    __rmod__ = _binary(_swapped(_modulo), _swapped(operator.mod))
    __divmod__ = _binary(lambda left, right: (left // right, left % right), divmod)
    __rdivmod__ = _binary(lambda left, right: (right // left, right % left), _swapped(divmod))
    __truediv__ = _binary(lambda left, right: int(left) / int(right), operator.truediv)
    __rtruediv__ = _binary(lambda left, right: int(right) / int(left), _swapped(operator.truediv))
    __ge__ = _binary(lambda left, right: _is_not_negative(left - right), operator.ge)
    __gt__ = _binary(lambda left, right: _is_not_negative(left - right - 1), operator.gt)
    __le__ = _binary(lambda left, right: _is_not_negative(right - left), operator.le)
    __lt__ = _binary(lambda left, right: _is_not_negative(right - left - 1), operator.lt)
    __eq__ = _binary(lambda left, right: _is_zero(left - right), operator.eq)
    __ne__ = _binary(lambda left, right: not _is_zero(left - right), operator.ne)

    def __hash__(self) -> int:
        return id(self)

    def __neg__(self) -> int:
        return _multiply(self, -1)

    def __abs__(self) -> int:
        return maximum(self, _multiply(self, -1))

    def __bool__(self) -> bool:
        return not _is_zero(self)

    def __index__(self) -> int:
        """Fixes the extent to its current value."""
        _is_zero(self - self.current)
        return self.current

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        """Cached, since every check of a shape prepares its message."""

        def term(monomial: Monomial, factor: int) -> str:
            names = [repr(self.sizes.atoms[number]) for number in monomial]
            return "*".join(names if factor == 1 and names else [str(factor), *names])

        return " + ".join(term(*item) for item in self.terms.items()).replace("+ -", "- ")


# These leave no guard.


def is_fixed(*values: int) -> bool:
    """Whether they are all plain ints."""
    return not any(isinstance(value, Extent) for value in values)


def as_extent(value: int) -> int:
    """An Extent as it is, and any other integer as an int."""
    return value if isinstance(value, Extent) else int(value)


def current(value: int) -> int:
    return value.current if isinstance(value, Extent) else value


def typical(value: int) -> int:
    """For choices that affect only speed."""
    return max(value.typical, least(value)) if isinstance(value, Extent) else value


def split_constant(value: int) -> tuple[int, int]:
    """(the part that varies, the constant term)"""
    number = value.terms.get((), 0) if isinstance(value, Extent) else value
    return value - number, number


def same(left: int, right: int) -> bool:
    """Whether they are equal at every shape."""
    if not (isinstance(left, Extent) or isinstance(right, Extent)):
        return left == right
    return left is right or (current(left) == current(right) and bounds(left - right) == (0, 0))


def same_shape(left: Sequence[int], right: Sequence[int]) -> bool:
    return len(left) == len(right) and all(map(same, left, right))


def at_most(left: int, right: int) -> bool:
    """Whether left <= right at every shape."""
    return current(left) <= current(right) and least(right - left) >= 0


def minimum(left: int, right: int) -> int:
    if at_most(left, right) or at_most(right, left):
        return left if at_most(left, right) else right
    return _sizes_of(left, right).operation(Kind.MINIMUM, left, right)


def maximum(left: int, right: int) -> int:
    if at_most(left, right) or at_most(right, left):
        return right if at_most(left, right) else left
    return _sizes_of(left, right).operation(Kind.MAXIMUM, left, right)


def _sizes_of(*values: int) -> FreeSizes:
    return next(value.sizes for value in values if isinstance(value, Extent))


def exact_quotient(dividend: int, divisor: int) -> int | None:
    """The quotient, if the division is exact at every shape."""
    if is_fixed(dividend, divisor):
        return dividend // divisor if divisor and dividend % divisor == 0 else None
    sizes, quotient = _sizes_of(dividend, divisor), 0
    leading, by = next(iter(_terms(divisor).items()))
    while not (is_fixed(dividend) and dividend == 0):
        monomial, factor = next(iter(_terms(dividend).items()))
        rest = list(monomial)
        for number in leading:
            if number not in rest:
                return None
            rest.remove(number)
        if not by or factor % by:
            return None
        part = sizes.extent({tuple(rest): factor // by})
        quotient, dividend = quotient + part, dividend - part * divisor
    return quotient


def bounds(value: int) -> tuple[int, int]:
    return (least(value), greatest(value)) if isinstance(value, Extent) else (value, value)


def greatest(value: int) -> int:
    return -least(-value)


def least(value: int) -> int:
    if not isinstance(value, Extent):
        return value
    known = value.sizes.known_least
    if value not in known:
        known[value] = _find_least(value.terms, value.sizes.atoms)
    terms, scale, offset = value.factored
    floor = value.sizes.floors.get(terms)
    return known[value] if floor is None else max(known[value], floor * scale + offset)


def _find_least(terms: Polynomial, atoms: list[Atom]) -> int:
    plain = _least_of_sum(terms, atoms)
    lowest: Fraction = max(plain, _least_without_operations(terms, atoms)) if len(terms) > 1 else plain
    return math.ceil(lowest)


def _least_of_sum(terms: Mapping[Monomial, Any], atoms: list[Atom]) -> Any:
    """By the range of each term on its own."""
    total = 0
    for monomial, factor in terms.items():
        ends = [factor]
        for number in monomial:
            products = [end * own for end in ends for own in (atoms[number].least, atoms[number].greatest)]
            ends = [min(products), max(products)]
        total += min(ends)
    return total


def _least_without_operations(terms: Mapping[Monomial, Any], atoms: list[Atom]) -> Any:
    """Put an operand in place of the latest operation, which may then cancel, as in 2 * (x // 2) - x."""
    lone = [monomial[0] for monomial, factor in terms.items() if len(monomial) == 1 and factor]
    atom = atoms[max(lone)] if len(lone) > 1 else None
    if atom is None or atom.kind is Kind.FREE:
        return _least_of_sum(terms, atoms)
    factor, rest = terms[atom.number,], {**terms, (atom.number,): 0}
    if atom.kind is not Kind.FLOOR_DIVIDE:
        options = [
            _least_without_operations(_sum(rest, _terms(each), factor), atoms) for each in atom.operands
        ]
        holds_for_either = (factor > 0) == (atom.kind is Kind.MAXIMUM)
        replaced = max(options) if holds_for_either else min(options)
    elif is_fixed(divisor := atom.operands[1]):
        lowest = atom.operands[0] - (divisor - 1 if factor > 0 else 0)
        replaced = _least_without_operations(_sum(rest, _terms(lowest), Fraction(factor, divisor)), atoms)
    else:
        return _least_of_sum(terms, atoms)
    return max(replaced, _least_of_sum(terms, atoms))


def _operation_bounds(kind: Kind, left: int, right: int) -> tuple[int, int]:
    rights = [max(end, 1) for end in bounds(right)] if kind is Kind.FLOOR_DIVIDE else bounds(right)
    corners = [OPERATIONS[kind](first, second) for first in bounds(left) for second in rights]
    return min(corners), max(corners)


def value_at(value: int, free: Sequence[int]) -> int:
    """Its value for these free sizes."""
    if not isinstance(value, Extent):
        return value
    return value.given(_AtomValues(value.sizes, free))  # type: ignore[arg-type]


class _AtomValues(dict[int, int]):
    def __init__(self, sizes: FreeSizes, free: Sequence[int]) -> None:
        super().__init__(enumerate(free))
        self._atoms = sizes.atoms

    def __missing__(self, number: int) -> int:
        atom = self._atoms[number]
        left, right = (
            each.given(self) if isinstance(each, Extent) else each  # type: ignore[arg-type]
            for each in atom.operands
        )
        self[number] = OPERATIONS[atom.kind](left, right)
        return self[number]


def holds_at(guard: Guard, free: Sequence[int]) -> bool:
    value = value_at(guard.extent, free)
    return (
        value >= 0
        if guard.relation is Relation.NOT_NEGATIVE
        else (value == 0) == (guard.relation is Relation.ZERO)
    )

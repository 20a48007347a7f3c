"""Element expressions: the one IR that NumPy, LLVM and OpenCL C all read.

An expression gives one element as a function of a primitive's axes. Nodes are immutable and
interned, so equal expressions are the same object. They are simplified as they are built, and
each integer node knows its range.

Arithmetic happens in bool, int32, int64, float32 and float64 only: a load widens what it reads
and a store narrows. Float arithmetic is never reordered or contracted.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from litekiln.graph import extents
from litekiln.graph.extents import Extent, exact_quotient, is_fixed, same
from litekiln.graph.tensor import DType
from litekiln.kernels.ir.bounds import Bounds, operation_bounds
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.operations import COMMUTATIVE, COMPARISONS, Op, arithmetic_type, compute

BOOL, INT32, INT64, FLOAT32 = DType.BOOL, DType.INT32, DType.INT64, DType.FLOAT32

# Bits of `Expr.uses`. Axis n has bit n.
USES_SIZE = 1 << 59
USES_TOTAL = 1 << 60
USES_CHECK = 1 << 61
USES_VARIABLE = 1 << 62  # loads from a buffer that is not constant
USES_AXES = USES_SIZE - 1

_REMEMBERED = 8192  # constants, and operations on indices: layers repeat the same few again and again


class Expr:
    """A node. Python's operators build more of them; `==` stays identity, so use `equal`."""

    __slots__ = (
        "__weakref__",
        "args",
        "below",
        "bounds",
        "detail",
        "dtype",
        "extent",
        "has_load",
        "is_constant",
        "op",
        "uses",
    )

    op: Op
    dtype: DType
    args: tuple[Expr, ...]
    detail: Any  # the constant's value, the axis's position, the load's buffer, ...
    bounds: Bounds  # of an integer or a bool
    uses: int
    extent: int  # of an axis
    is_constant: bool
    has_load: bool  # here or below
    below: list[Expr] | None  # the nodes under this one, once `walk` has listed them

    def __init__(
        self, op: Op, dtype: DType, args: tuple[Expr, ...], detail: Any, bounds: Bounds, uses: int
    ) -> None:
        """Only this module makes nodes, so that it can intern them."""
        self.op, self.dtype, self.args, self.detail, self.bounds = op, dtype, args, detail, bounds
        self.is_constant, self.has_load = op is Op.CONSTANT, op is Op.LOAD
        self.uses, self.below = uses, None
        for arg in args:
            self.uses |= arg.uses
            self.has_load |= arg.has_load

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the operators below

    def fits(self, dtype: DType) -> bool:
        return dtype.limits[0] <= self.bounds[0] and self.bounds[1] <= dtype.limits[1]

    def __add__(self, other: Operand) -> Expr:
        return apply(Op.ADD, self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply(Op.ADD, other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply(Op.SUBTRACT, self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply(Op.SUBTRACT, other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply(Op.MULTIPLY, self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply(Op.MULTIPLY, other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply(Op.DIVIDE, self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply(Op.DIVIDE, other, self)

    def __floordiv__(self, divisor: int) -> Expr:
        return apply(Op.FLOOR_DIVIDE, self, divisor)

    def __mod__(self, divisor: int) -> Expr:
        return apply(Op.MODULO, self, divisor)

    def __lshift__(self, count: Operand) -> Expr:
        return apply(Op.SHIFT_LEFT, self, count)

    def __rshift__(self, count: Operand) -> Expr:
        return apply(Op.SHIFT_RIGHT, self, count)

    def __and__(self, other: Operand) -> Expr:
        return apply(Op.AND, self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply(Op.OR, self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply(Op.XOR, self, other)

    def __invert__(self) -> Expr:
        return self ^ (True if self.dtype is BOOL else -1)

    def __neg__(self) -> Expr:
        return apply(Op.NEGATE, self)

    def __abs__(self) -> Expr:
        return apply(Op.ABSOLUTE, self)

    def __lt__(self, other: Operand) -> Expr:
        return apply(Op.LESS, self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply(Op.LESS_EQUAL, self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply(Op.LESS, other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply(Op.LESS_EQUAL, other, self)

    def __bool__(self) -> NoReturn:
        raise TypeError("an expression has no truth value while compiling; use select()")

    def __repr__(self) -> str:
        if self.op in (Op.CONSTANT, Op.SIZE):
            return repr(self.detail)
        if self.op is Op.AXIS:
            return f"i{self.detail}"
        name = repr(self.detail) if self.op is Op.LOAD else self.op.value
        return f"{name}({', '.join(map(repr, self.args))})"


Operand = Expr | int | float
_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def node(op: Op, dtype: DType, args: tuple[Expr, ...], detail: Any, bounds: Bounds, uses: int = 0) -> Expr:
    """The one node with these fields, unsimplified."""
    # As text, -0.0 differs from 0.0 and NaN equals itself.
    key = (op, dtype, args, detail.hex() if type(detail) is float else detail, bounds)
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Expr(op, dtype, args, detail, bounds, uses)
    return found


def constant(value: float, dtype: DType) -> Expr:
    """A float is rounded to `dtype`, and an integer wraps around. An Extent becomes a size."""
    if isinstance(value, Extent):
        return cast(_size(value), dtype)
    if type(value) is int or (type(value) is float and value):  # as a key, -0.0 would be taken for 0.0
        return _remembered_constant(value, dtype)
    return _constant(value, dtype)


def _constant(value: float, dtype: DType) -> Expr:
    dtype = arithmetic_type(dtype)
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return node(Op.CONSTANT, dtype, (), float(dtype.numpy.type(value)), (0, 0))
    if value != int(value):
        raise TypeError(f"{value} is not of type {dtype}; cast() the other operand to a float")
    least, greatest = dtype.limits
    whole = (int(value) - least) % (greatest - least + 1) + least
    return node(Op.CONSTANT, dtype, (), whole, (whole, whole))


_remembered_constant = lru_cache(_REMEMBERED, typed=True)(_constant)


def _size(extent: Extent) -> Expr:
    least, greatest = extent.first_bounds
    if least == greatest:
        return constant(least, INT32)
    limits = INT32.limits
    return node(Op.SIZE, INT32, (), extent, (max(least, limits[0]), min(greatest, limits[1])), USES_SIZE)


def as_index(value: Expr | int) -> Expr:
    return cast(value, INT32) if isinstance(value, Expr) else constant(value, INT32)


def axis(position: int, extent: int) -> Expr:
    """An axis whose extent arrives at run time stays an axis, even if that is 1."""
    greatest = extent.first_bounds[1] if isinstance(extent, Extent) else extent
    if greatest == 1 and is_fixed(extent):
        return constant(0, INT32)
    key = (Op.AXIS, position, extent)
    found = _interned.get(key)
    if found is None:
        bounds = 0, min(max(greatest, 1), INT32.limits[1]) - 1
        found = _interned[key] = Expr(Op.AXIS, INT32, (), position, bounds, 1 << position)
        found.extent = extent
    return found


def axes(shape: Sequence[int], first: int = 0) -> tuple[Expr, ...]:
    return tuple(axis(position, extent) for position, extent in enumerate(shape, first))


def total(dtype: DType, bounds: Bounds) -> Expr:
    return node(Op.TOTAL, dtype, (), None, bounds, USES_TOTAL)


def load(buffer: Buffer, indices: Iterable[Expr | int]) -> Expr:
    """An element. An index out of range reads an arbitrary value, but never faults."""
    args, dtype = tuple(map(as_index, indices)), arithmetic_type(buffer.dtype)
    assert len(args) == buffer.rank, f"{len(args)} indices for {buffer}"
    if any(is_fixed(extent) and extent == 0 for extent in buffer.shape):
        return constant(0, dtype)
    args = tuple(
        as_index(0) if same(extent, 1) else arg for arg, extent in zip(args, buffer.shape, strict=True)
    )
    if buffer.is_constant and all(arg.is_constant for arg in args):
        position = tuple(arg.detail % extent for arg, extent in zip(args, buffer.shape, strict=True))
        return constant(buffer.value[position].item(), dtype)
    bounds = (0, 0) if dtype.is_float else buffer.limits
    if not dtype.is_float and bounds[0] == bounds[1]:
        return constant(bounds[0], dtype)
    return node(Op.LOAD, dtype, args, buffer, bounds, 0 if buffer.is_constant else USES_VARIABLE)


def check(condition: Expr, value: Expr, message: str) -> Expr:
    """`value`; the inference fails with `message` if `condition` is false for any element.

    A `select` around a check does not switch it off, so put the exemption in `condition`.
    """
    if condition.is_constant and condition.detail:
        return value
    return node(Op.CHECK, value.dtype, (condition, value), message, value.bounds, USES_CHECK)


def apply(op: Op, *operands: Operand) -> Expr:
    """An arithmetic operation. Python numbers take the type of the other operands."""
    for operand in operands:
        if isinstance(operand, Expr):
            dtype = operand.dtype
            break
    args = tuple([item if isinstance(item, Expr) else constant(item, dtype) for item in operands])
    for arg in args:
        if arg.dtype is not dtype:
            raise TypeError(
                f"{op.value} mixes {' and '.join(each.dtype for each in args)}; cast() one operand"
            )
    return operation(op, BOOL if op in COMPARISONS else dtype, args)


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """Both sides are evaluated. Two Python numbers give float32 if either is a float, else int32."""
    sides = (if_true, if_false)
    default = FLOAT32 if any(isinstance(side, float) for side in sides) else INT32
    dtype = next((side.dtype for side in sides if isinstance(side, Expr)), default)
    first, second = (side if isinstance(side, Expr) else constant(side, dtype) for side in sides)
    assert condition.dtype is BOOL and first.dtype is second.dtype
    return operation(Op.SELECT, dtype, (condition, first, second))


def cast(value: Expr, dtype: DType) -> Expr:
    """Convert as C does. An integer wraps into the range of a narrow `dtype`, but stays widened."""
    if dtype is BOOL:
        return value if value.dtype is BOOL else not_equal(value, 0)
    wide = arithmetic_type(dtype)
    value = value if value.dtype is wide else operation(Op.CAST, wide, (value,))
    if dtype.is_float or value.fits(dtype):
        return value
    least, greatest = dtype.limits
    return ((value - least) & (greatest - least)) + least


def bitcast(value: Expr, dtype: DType) -> Expr:
    assert value.dtype.size == dtype.size
    return operation(Op.BITCAST, dtype, (value,))


def maximum(left: Operand, right: Operand) -> Expr:
    return apply(Op.MAXIMUM, left, right)


def minimum(left: Operand, right: Operand) -> Expr:
    return apply(Op.MINIMUM, left, right)


def clamp(value: Expr, low: Operand, high: Operand) -> Expr:
    """NaN passes through."""
    return minimum(high, maximum(low, value))


def equal(left: Operand, right: Operand) -> Expr:
    return apply(Op.EQUAL, left, right)


def not_equal(left: Operand, right: Operand) -> Expr:
    return apply(Op.NOT_EQUAL, left, right)


def multiply_add(left: Operand, right: Operand, addend: Operand) -> Expr:
    return apply(Op.MULTIPLY_ADD, left, right, addend)


def operation(op: Op, dtype: DType, args: tuple[Expr, ...]) -> Expr:
    """An arithmetic node, simplified."""
    for arg in args:
        # To remember a load would keep its buffer's values alive, and a size may have guards to leave.
        if arg.has_load or arg.uses > USES_AXES:
            return _simplified(op, dtype, args)
    return _remembered_operation(op, dtype, args)


def _simplified(op: Op, dtype: DType, args: tuple[Expr, ...]) -> Expr:
    if args[0].is_constant and all(arg.is_constant for arg in args):
        operands = (np.array(arg.detail, arg.dtype.numpy) for arg in args)
        return constant(compute(op, dtype, *operands).item(), dtype)
    if op is Op.SELECT and (args[0].is_constant or args[1] is args[2]):
        return args[1] if args[0].detail else args[2]
    if op in COMMUTATIVE and is_number(args[0]) and not args[1].is_constant:
        args = args[::-1]
    if dtype.is_float:
        unchanged = _unchanged_float(op, args)
        return node(op, dtype, args, None, (0, 0)) if unchanged is None else unchanged
    if args[0].dtype.is_float:
        return node(op, dtype, args, None, dtype.limits)
    simpler = _simplify_integer(op, args)
    if simpler is None and args[0].dtype is INT32 and (args[0].uses | args[-1].uses) & USES_SIZE:
        simpler = _simplify_with_sizes(op, args)
    if simpler is not None:
        return simpler
    result = node(op, dtype, args, None, operation_bounds(op, dtype, [arg.bounds for arg in args]))
    is_settled = result.bounds[0] == result.bounds[1] and not result.uses & USES_CHECK
    return constant(result.bounds[0], dtype) if is_settled else result


_remembered_operation = lru_cache(_REMEMBERED)(_simplified)


def _unchanged_float(op: Op, args: tuple[Expr, ...]) -> Expr | None:
    """The operand that a float operation returns as it is, whatever its value."""
    if op in (Op.MULTIPLY, Op.DIVIDE) and args[1].is_constant and args[1].detail == 1:
        return args[0]
    if op in (Op.MAXIMUM, Op.MINIMUM) and args[0].is_constant:
        return args[1] if args[0].detail == (-np.inf if op is Op.MAXIMUM else np.inf) else None
    return None


def _simplify_integer(op: Op, args: tuple[Expr, ...]) -> Expr | None:
    if op in (Op.MAXIMUM, Op.MINIMUM):
        lesser, greater = sorted(args, key=lambda arg: arg.bounds)
        if lesser.bounds[1] > greater.bounds[0]:
            return None
        return greater if op is Op.MAXIMUM else lesser
    if len(args) == 2 and args[1].is_constant:
        return _simplify_with_constant(op, args[0], args[1].detail)
    return None


_IDENTITIES = {
    Op.ADD: 0,
    Op.MULTIPLY: 1,
    Op.DIVIDE: 1,
    Op.OR: 0,
    Op.XOR: 0,
    Op.SHIFT_LEFT: 0,
    Op.SHIFT_RIGHT: 0,
}


def _simplify_with_constant(op: Op, value: Expr, number: int) -> Expr | None:
    if _IDENTITIES.get(op) == number or (op is Op.AND and value.dtype is BOOL and number):
        return value
    if op is Op.OR and value.dtype is BOOL:
        return constant(True, BOOL)
    if op is Op.SUBTRACT:
        return value + -number
    if op is Op.ADD and value.op is Op.ADD and value.args[1].is_constant:
        return value.args[0] + int(value.args[1].detail + number)
    if op is Op.LESS and value.op is Op.ADD and value.args[1].is_constant:
        moved, (least, greatest) = number - value.args[1].detail, value.dtype.limits
        if value.bounds != (least, greatest) and least <= moved <= greatest:  # neither side wraps around
            return value.args[0] < int(moved)
    if op in (Op.FLOOR_DIVIDE, Op.MODULO):
        return _simplify_division(op, value, number)
    return None


_SIZE_OPERATIONS: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.FLOOR_DIVIDE: operator.floordiv,
    Op.MODULO: operator.mod,
    Op.MINIMUM: extents.minimum,
    Op.MAXIMUM: extents.maximum,
}


def is_number(value: Expr) -> bool:
    """Whether it is a constant or a size, and so has its value in `detail`."""
    return value.op is Op.CONSTANT or value.op is Op.SIZE


def _simplify_with_sizes(op: Op, args: tuple[Expr, ...]) -> Expr | None:
    """What ranges of plain numbers cannot show, such as that an axis is below its own extent."""
    if len(args) != 2 or (args[0].uses | args[1].uses) & USES_CHECK:
        return None
    left, right = args
    if op in _SIZE_OPERATIONS and is_number(left) and is_number(right):
        return constant(_SIZE_OPERATIONS[op](left.detail, right.detail), INT32)
    if op in (Op.FLOOR_DIVIDE, Op.MODULO) and right.op is Op.SIZE:
        return _simplify_division(op, left, right.detail)
    if op not in (Op.LESS, Op.LESS_EQUAL, Op.MINIMUM, Op.MAXIMUM) or any(map(_may_have_wrapped, args)):
        return None
    least, greatest = difference_range(left, right)
    margin = 1 if op is Op.LESS else 0
    if extents.at_most(greatest, -margin):
        return {Op.MINIMUM: left, Op.MAXIMUM: right}.get(op, constant(True, BOOL))
    if extents.at_most(1 if op is Op.LESS_EQUAL else 0, least):
        return {Op.MINIMUM: right, Op.MAXIMUM: left}.get(op, constant(False, BOOL))
    return None


def is_data(value: Expr) -> bool:
    return bool(value.uses & (USES_VARIABLE | USES_TOTAL))


def _may_have_wrapped(value: Expr) -> bool:
    """Arithmetic on data wraps around, and then its linear form says nothing of its order."""
    return is_data(value) and value.bounds == INT32.limits


def difference_range(left: Expr, right: Expr | int = 0) -> tuple[int, int]:
    """The least and the greatest of left - right, which may be Extents."""
    terms, offset = linear_form(left, minus=as_index(right))
    least = greatest = offset
    for term, factor in terms.items():
        low, high = (end * factor for end in _term_range(term))
        if extents.at_most(factor, 0):
            low, high = high, low
        elif not extents.at_most(0, factor):
            low, high = extents.minimum(low, high), extents.maximum(low, high)
        least, greatest = least + low, greatest + high
    return least, greatest


def _term_range(term: Expr) -> tuple[int, int]:
    if term.op is Op.AXIS:
        return 0, term.extent - 1
    if term.op is Op.MODULO:
        return 0, term.args[1].detail - 1
    if term.op is Op.FLOOR_DIVIDE and not is_data(term):
        least, greatest = difference_range(term.args[0])
        return least // term.args[1].detail, greatest // term.args[1].detail
    if term.op in (Op.MINIMUM, Op.MAXIMUM) and term.uses & USES_SIZE:
        # An operand that the data decides may have wrapped around.
        ranges = [arg.bounds if is_data(arg) else difference_range(arg) for arg in term.args]
        (left_least, left_greatest), (right_least, right_greatest) = ranges
        choose = _SIZE_OPERATIONS[term.op]
        return choose(left_least, right_least), choose(left_greatest, right_greatest)
    return term.bounds


Terms = dict[Expr, int]


def linear_form(value: Expr, minus: Expr | None = None) -> tuple[Terms, int]:
    """(coefficient of each term, offset), modulo the integer type's range. Both may be Extents."""
    terms: Terms = {}
    offset, pending = 0, [(value, 1)] if minus is None else [(minus, -1), (value, 1)]
    while pending:
        part, factor = pending.pop()
        if is_number(part):
            offset += part.detail * factor
        elif part.op in (Op.ADD, Op.SUBTRACT):
            pending += [(part.args[1], factor if part.op is Op.ADD else -factor), (part.args[0], factor)]
        elif part.op is Op.MULTIPLY and is_number(part.args[1]):
            pending.append((part.args[0], factor * part.args[1].detail))
        elif part.op is Op.NEGATE:
            pending.append((part.args[0], -factor))
        else:
            terms[part] = terms.get(part, 0) + factor
    return {term: factor for term, factor in terms.items() if isinstance(factor, Extent) or factor}, offset


def linear_sum(terms: Terms, offset: int, dtype: DType = INT32) -> Expr:
    result = constant(0, dtype)
    for term, factor in terms.items():
        result = result + term * factor
    return result + offset


def _simplify_division(op: Op, value: Expr, divisor: int) -> Expr | None:
    """Take the multiples of the divisor out, which undoes the flattening of indices."""
    if divisor <= 0:
        raise ValueError(f"// and % take a positive divisor, not {divisor}")
    # An index that is made of axes and sizes lies in some buffer, so it cannot wrap around.
    may_wrap = value.bounds == value.dtype.limits and (is_data(value) or not value.uses & USES_SIZE)
    if may_wrap or value.uses & USES_CHECK:
        return None
    terms, offset = linear_form(value)
    quotients = {term: exact_quotient(factor, divisor) for term, factor in terms.items()}
    whole = {term: quotient for term, quotient in quotients.items() if quotient is not None}
    carried = offset // divisor if is_fixed(offset, divisor) else exact_quotient(offset, divisor)
    carried = 0 if carried is None else carried
    others = {term: terms[term] for term in terms if term not in whole}
    rest = linear_sum(others, offset - carried * divisor, value.dtype)
    quotient = linear_sum(whole, carried, value.dtype)
    if (settled := _settled_quotient(rest, divisor)) is not None:
        return quotient + settled if op is Op.FLOOR_DIVIDE else rest - settled * divisor
    if not whole or (rest.bounds == value.dtype.limits and not rest.uses & USES_SIZE):
        return None
    return quotient + rest // divisor if op is Op.FLOOR_DIVIDE else rest % divisor


def _settled_quotient(value: Expr, divisor: int) -> int | None:
    """value // divisor, if that is always the same."""
    if is_fixed(divisor):
        least, greatest = (end // divisor for end in value.bounds)
        return least if least == greatest else None
    least, greatest = difference_range(value)
    return 0 if extents.at_most(0, least) and extents.at_most(greatest, divisor - 1) else None

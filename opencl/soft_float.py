"""IEEE arithmetic in int64 expressions, for what plain OpenCL 1.2 leaves out or rounds loosely.

That is all of float64, and float32's division and square root. Every function works on a float's bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import DType
from litekiln.kernels.ir.expression import (
    FLOAT32,
    INT32,
    INT64,
    Expr,
    apply,
    bitcast,
    cast,
    clamp,
    constant,
    equal,
    maximum,
    not_equal,
    select,
)
from litekiln.kernels.ir.operations import Op
from litekiln.opencl.device import Device

FLOAT64 = DType.FLOAT64
_ZERO, _ONE = constant(0, INT64), constant(1, INT64)
_GUARD_BITS = 8  # below a mantissa during an addition: as many as keep a float64 sum under 2**62


@dataclass(frozen=True)
class _Format:
    width: int
    precision: int
    least_exponent: int  # the least positive number is two to this power

    @property
    def infinity(self) -> int:
        return (1 << (self.width - 1)) - (1 << (self.precision - 1))

    def signed(self, is_negative: Expr, magnitude: Expr) -> Expr:
        return (cast(is_negative, INT64) << (self.width - 1)) | magnitude

    def rounded(self, mantissa: Expr, exponent: Expr) -> Expr:
        """The magnitude nearest to mantissa * 2**exponent. The mantissa is below 2**62."""
        dropped = maximum(_bit_length(mantissa) - self.precision, self.least_exponent - exponent)
        count = clamp(dropped, 1, 63)
        to_even = (mantissa + ((_ONE << (count - 1)) - 1) + ((mantissa >> count) & 1)) >> count
        kept = select(dropped > 0, to_even, mantissa << clamp(-dropped, 0, 63))
        field = exponent + dropped - self.least_exponent
        is_huge = field >= (self.infinity >> (self.precision - 1)) - 1
        # The leading bit, and any carry out of rounding, add themselves to the exponent's field.
        magnitude = select(is_huge, self.infinity, (field << (self.precision - 1)) + kept)
        return select(equal(mantissa, 0), 0, magnitude)

    def result(self, is_negative: Expr, magnitude: Expr, is_infinite: Expr, is_nan: Expr) -> Expr:
        quiet_nan = self.infinity + (1 << (self.precision - 2))
        return select(
            is_nan, quiet_nan, self.signed(is_negative, select(is_infinite, self.infinity, magnitude))
        )


_FORMATS = {FLOAT32: _Format(32, 24, -149), FLOAT64: _Format(64, 53, -1074)}


class _Number:
    """A float taken apart. Unless it is zero, its mantissa has exactly `precision` bits."""

    def __init__(self, bits: Expr, form: _Format) -> None:
        self.bits, self.form = bits, form
        self.is_negative = bits < 0
        self.magnitude = bits & ((1 << (form.width - 1)) - 1)
        self.is_zero = equal(self.magnitude, 0)
        self.is_infinite = equal(self.magnitude, form.infinity)
        self.is_nan = self.magnitude > form.infinity
        field = maximum((self.magnitude >> (form.precision - 1)) - 1, 0)
        stored = self.magnitude - (field << (form.precision - 1))
        shift = clamp(form.precision - _bit_length(stored), 0, form.precision)
        self.mantissa = stored << shift
        self.exponent = field + form.least_exponent - shift

    @cached_property
    def rank(self) -> Expr:
        """An integer that orders as the floats do."""
        return select(self.is_negative, -self.magnitude, self.magnitude)


def _bit_length(value: Expr) -> Expr:
    high, low = (apply(Op.LEADING_ZEROS, cast(half, INT32)) for half in (value >> 32, value))
    return cast(select(high < 32, 64 - high, 32 - low), INT64)


def _sticky(kept: Expr, lost: Expr) -> Expr:
    """`kept`, with its lowest bit set if anything was `lost`. Rounding needs to know no more."""
    return kept | cast(not_equal(lost, 0), INT64)


def _add(left: _Number, right: _Number) -> Expr:
    form = left.form
    is_left_greater = left.magnitude > right.magnitude
    greater = _Number(select(is_left_greater, left.bits, right.bits), form)
    lesser = _Number(select(is_left_greater, right.bits, left.bits), form)
    gap = clamp(greater.exponent - lesser.exponent, 0, 62)
    raised = lesser.mantissa << _GUARD_BITS
    aligned = _sticky(raised >> gap, raised & ((_ONE << gap) - 1))
    is_difference = left.is_negative ^ right.is_negative
    mantissa = (greater.mantissa << _GUARD_BITS) + select(is_difference, -aligned, aligned)
    is_negative = greater.is_negative & ~(is_difference & equal(mantissa, 0))
    is_nan = greater.is_nan | (is_difference & lesser.is_infinite)
    magnitude = form.rounded(mantissa, greater.exponent - _GUARD_BITS)
    return form.result(is_negative, magnitude, greater.is_infinite, is_nan)


def _negate(value: _Number) -> Expr:
    return value.bits ^ (-1 << (value.form.width - 1))


def _multiply(left: _Number, right: _Number) -> Expr:
    """A float64 product. Its 106 bits come from halves of 27 bits, and the lowest 46 are lost."""
    left_high, left_low = left.mantissa >> 27, left.mantissa & (2**27 - 1)
    right_high, right_low = right.mantissa >> 27, right.mantissa & (2**27 - 1)
    low = left_low * right_low
    middle = left_high * right_low + left_low * right_high + (low >> 27)
    kept = (left_high * right_high << 8) + (middle >> 19)
    lost = (middle & (2**19 - 1)) | (low & (2**27 - 1))
    mantissa = _sticky(kept, lost)
    magnitude = left.form.rounded(mantissa, left.exponent + right.exponent + 46)
    is_infinite = left.is_infinite | right.is_infinite
    is_nan = left.is_nan | right.is_nan | (is_infinite & (left.is_zero | right.is_zero))
    return left.form.result(left.is_negative ^ right.is_negative, magnitude, is_infinite, is_nan)


def _divide(left: _Number, right: _Number) -> Expr:
    """Long division, with digits as wide as int64 allows."""
    form = left.form
    divisor = maximum(right.mantissa, 1)
    digit_bits = 61 - form.precision
    digits = ceil_divide(form.precision + 3, digit_bits)
    quotient, remainder = _ZERO, left.mantissa
    for _ in range(digits):
        digit = (remainder << digit_bits) / divisor
        quotient = (quotient << digit_bits) + digit
        remainder = (remainder << digit_bits) - digit * divisor
    exponent = left.exponent - right.exponent - digits * digit_bits
    magnitude = select(right.is_infinite, 0, form.rounded(_sticky(quotient, remainder), exponent))
    is_undefined = (left.is_zero & right.is_zero) | (left.is_infinite & right.is_infinite)
    is_nan = left.is_nan | right.is_nan | is_undefined
    return form.result(
        left.is_negative ^ right.is_negative, magnitude, left.is_infinite | right.is_zero, is_nan
    )


def _square_root(value: _Number) -> Expr:
    """A float32 square root. Newton's iterations come down to the integer root, or to one above it."""
    shift = 28 + (value.exponent & 1)
    square = value.mantissa << shift
    root = (square >> 27) + 2**25
    for _ in range(3):
        root = (root + square / maximum(root, 1)) >> 1
    root = root - cast(root * root > square, INT64)
    magnitude = value.form.rounded(_sticky(root, square - root * root), (value.exponent - shift) >> 1)
    is_nan = value.is_nan | (value.is_negative & ~value.is_zero)
    return value.form.result(
        value.is_negative, select(value.is_zero, 0, magnitude), value.is_infinite, is_nan
    )


def _truncate(value: _Number) -> Expr:
    fraction = (_ONE << clamp(-value.exponent, 0, 62)) - 1
    whole = select(value.exponent <= -value.form.precision, 0, value.magnitude & ~fraction)
    return value.form.signed(value.is_negative, whole)


def _floor(value: _Number) -> Expr:
    """The floor of a float64. A negative number that lost a fraction goes one further down."""
    whole = _truncate(value)
    minus_one = bitcast(constant(-1, FLOAT64), INT64)
    lower = _add(_Number(whole, value.form), _Number(minus_one, value.form))
    return select(value.is_negative & not_equal(whole, value.bits), lower, whole)


def _comparison(op: Op) -> Callable[[_Number, _Number], Expr]:
    return lambda left, right: apply(op, left.rank, right.rank) & ~(left.is_nan | right.is_nan)


_less, _equal = _comparison(Op.LESS), _comparison(Op.EQUAL)

_OPERATIONS: dict[Op, Callable[..., Expr]] = {
    Op.ADD: _add,
    Op.SUBTRACT: lambda left, right: _add(left, _Number(_negate(right), right.form)),
    Op.MULTIPLY: _multiply,
    Op.DIVIDE: _divide,
    Op.NEGATE: _negate,
    Op.ABSOLUTE: lambda value: value.magnitude,
    Op.TRUNCATE: _truncate,
    Op.FLOOR: _floor,
    Op.MAXIMUM: lambda left, right: select(_less(right, left), left.bits, right.bits),
    Op.MINIMUM: lambda left, right: select(_less(left, right), left.bits, right.bits),
    Op.LESS: _less,
    Op.LESS_EQUAL: _comparison(Op.LESS_EQUAL),
    Op.EQUAL: _equal,
    Op.NOT_EQUAL: lambda left, right: ~_equal(left, right),
}


def _from_integer(value: Expr, form: _Format) -> Expr:
    magnitude = abs(value)
    is_large = (magnitude < 0) | (magnitude >= 2**60)
    mantissa = select(is_large, _sticky((magnitude >> 4) & (2**60 - 1), magnitude & 15), magnitude)
    return form.signed(value < 0, form.rounded(mantissa, select(is_large, 4, _ZERO)))


def _to_integer(value: _Number, dtype: DType) -> Expr:
    whole = (value.mantissa << clamp(value.exponent, 0, 63)) >> clamp(-value.exponent, 0, 63)
    fits = value.exponent + value.form.precision < 8 * dtype.size
    return cast(select(fits, select(value.is_negative, -whole, whole), dtype.limits[0]), dtype)


def _convert(value: _Number, form: _Format) -> Expr:
    magnitude = form.rounded(value.mantissa, value.exponent)
    return form.result(value.is_negative, magnitude, value.is_infinite, value.is_nan)


def is_emulated(part: Expr, device: Device) -> bool:
    """Whether the device lacks this arithmetic node."""
    if part.dtype is FLOAT32 and part.op in (Op.DIVIDE, Op.SQUARE_ROOT):
        return not device.rounds_division
    only_moves = part.op in (Op.SELECT, Op.BITCAST)
    return FLOAT64 in (part.dtype, part.args[0].dtype) and not (device.has_float64 or only_moves)


def emulate(part: Expr, operands: Sequence[Expr]) -> Expr:
    """`part` applied to `operands`. In these and in the result, a float64 is an int64 with its bits."""
    source = part.args[0].dtype
    if not source.is_float:
        return _from_integer(cast(operands[0], INT64), _FORMATS[part.dtype])
    bits = [cast(bitcast(operand, INT32), INT64) for operand in operands] if source is FLOAT32 else operands
    numbers = [_Number(pattern, _FORMATS[source]) for pattern in bits]
    if part.op is Op.CAST and not part.dtype.is_float:
        return _to_integer(numbers[0], part.dtype)
    if part.op is Op.CAST:
        result = _convert(numbers[0], _FORMATS[part.dtype])
    elif part.op is Op.SQUARE_ROOT and source is FLOAT32:
        result = _square_root(numbers[0])
    elif part.op in _OPERATIONS:
        result = _OPERATIONS[part.op](*numbers)
    else:
        raise UnsupportedError(f"the device has no float64, which {part.op.value} needs here")
    return bitcast(cast(result, INT32), FLOAT32) if part.dtype is FLOAT32 else result

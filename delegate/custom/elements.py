"""Functions of one element of a tensor. They check their arguments, which the compiler's own do not."""

from __future__ import annotations

import numbers

import numpy as np
from numpy.typing import DTypeLike

from litekiln.graph.tensor import DType
from litekiln.kernels.ir import expression, functions
from litekiln.kernels.ir.expression import BOOL, FLOAT32, INT32, INT64, Expr, Operand, apply, constant
from litekiln.kernels.ir.operations import COMPARISONS, Op
from litekiln.kernels.ir.traversal import walk

_ARITHMETIC_TYPES = (BOOL, INT32, INT64, FLOAT32, DType.FLOAT64)
_BITWISE = (Op.AND, Op.OR, Op.XOR, Op.SHIFT_LEFT, Op.SHIFT_RIGHT)
_ON_BOOLS = (Op.AND, Op.OR, Op.XOR, Op.SELECT, Op.CAST, Op.LOAD, Op.CONSTANT, *COMPARISONS)


def as_element(value: object) -> Expr:
    """An element as it is, and a number as a constant one."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, bool):
        raise TypeError("got a Python bool in place of an element; compare elements with equal(), not ==")
    if not isinstance(value, numbers.Real):
        raise TypeError(f"expected an element, such as x[i], or a number, but got {type(value).__name__}")
    return constant(float(value), INT32 if isinstance(value, numbers.Integral) else FLOAT32)


def checked_element(value: object) -> Expr:
    """The element, if every back end can compute it. Python's operators accept more than that."""
    element = as_element(value)
    for part in walk(element):
        if part.op in _BITWISE and part.dtype.is_float:
            raise TypeError("&, |, ^, ~, << and >> do not take floats")
        if part.dtype is BOOL and part.op not in _ON_BOOLS:
            raise TypeError(f"cannot {part.op.value} bools; cast() them first")
        is_floor_division = part.op in (Op.FLOOR_DIVIDE, Op.MODULO)
        if is_floor_division and (part.dtype.is_float or not part.args[1].is_constant):
            raise TypeError("// and % take an integer element and a positive Python integer")
    return element


def cast(value: Operand, dtype: DTypeLike) -> Expr:
    """Convert as C does, so that a float is cut toward zero."""
    name = np.dtype(dtype).name
    if name not in _ARITHMETIC_TYPES:
        raise TypeError(f"cannot cast to {name}; elements are {', '.join(_ARITHMETIC_TYPES)}")
    return expression.cast(as_element(value), DType(name))


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """`if_true` where the condition holds, and `if_false` elsewhere."""
    if as_element(condition).dtype is not BOOL:
        raise TypeError("the condition of select() must be a comparison of elements")
    sides = {side.dtype.value for side in (if_true, if_false) if isinstance(side, Expr)}
    if len(sides) > 1:
        raise TypeError(f"select() mixes {' and '.join(sorted(sides))}; cast() one side")
    return expression.select(condition, if_true, if_false)


def equal(left: Operand, right: Operand) -> Expr:
    return expression.equal(*_pair(left, right))


def maximum(left: Operand, right: Operand) -> Expr:
    return expression.maximum(*_pair(left, right))


def minimum(left: Operand, right: Operand) -> Expr:
    return expression.minimum(*_pair(left, right))


def clamp(value: Operand, low: Operand, high: Operand) -> Expr:
    return expression.clamp(as_element(value), low, high)


def floor(value: Operand) -> Expr:
    return apply(Op.FLOOR, _real(value))


def ceil(value: Operand) -> Expr:
    return apply(Op.CEILING, _real(value))


def sqrt(value: Operand) -> Expr:
    return functions.square_root(_real(value))


def exp(value: Operand) -> Expr:
    return functions.exp(_real(value))


def log(value: Operand) -> Expr:
    return functions.log(_real(value))


def power(base: Operand, exponent: Operand) -> Expr:
    return functions.power(_real(base), _real(exponent))


def tanh(value: Operand) -> Expr:
    return functions.tanh(_real(value))


def logistic(value: Operand) -> Expr:
    return functions.logistic(_real(value))


def sin(value: Operand) -> Expr:
    return functions.sine(_real(value))


def cos(value: Operand) -> Expr:
    return functions.cosine(_real(value))


def _real(value: Operand) -> Expr:
    return expression.cast(as_element(value), FLOAT32)


def _pair(left: Operand, right: Operand) -> tuple[Operand, Operand]:
    """Operands of which at least one is an element, and so gives the other its type."""
    return (left, right) if isinstance(right, Expr) else (as_element(left), right)

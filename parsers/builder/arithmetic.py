"""Casts, activations that TfLite lacks, reductions, and operators that work along one axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from litekiln.graph import DType, get_unsigned_axis
from litekiln.graph.errors import UnsupportedError
from litekiln.graph.shapes.operands import check
from litekiln.parsers.builder.extents import Extent, is_fixed, unknown_size, with_extent
from litekiln.parsers.builder.measuring import indices
from litekiln.parsers.builder.movement import move_axis, squeeze
from litekiln.parsers.builder.slicing import reverse
from litekiln.parsers.builder.value import Operand, Value, apply, cast

# erf(x) = tanh(x * P(x^2)) to within 1e-7: a least-squares fit, with the highest power first.
_ERF = (
    1.507450372e-07,
    -5.811252936e-06,
    8.841860234e-05,
    -6.215585002e-04,
    -1.90211215e-04,
    0.1027685816,
    1.128379294,
)

_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "MEAN": np.mean,
    "SUM": np.sum,
    "REDUCE_PROD": np.prod,
    "REDUCE_MAX": np.max,
    "REDUCE_MIN": np.min,
    "REDUCE_ALL": np.all,
    "REDUCE_ANY": np.any,
}


def clip(value: Value, least: Operand | None, greatest: Operand | None) -> Value:
    value = value if least is None else apply("MAXIMUM", value, least)
    return value if greatest is None else apply("MINIMUM", value, greatest)


def extreme(code: str, left: Value, right: Value) -> Value:
    """MAXIMUM or MINIMUM, and NaN where either operand is. TfLite's kernels may return the other one."""
    result = apply(code, left, right)
    if not left.dtype.is_float or _are_nan_together(left, right):
        return result
    for operand in (left, right):
        if operand.data is None or np.isnan(operand.data).any():
            result = apply("SELECT_V2", apply("NOT_EQUAL", operand, operand), operand, result)
    return result


def _are_nan_together(left: Value, right: Value) -> bool:
    """Whether one is a function of the other that makes no NaN of its own, as in a leaky ReLU."""
    curve = left.curves.get(right, right.curves.get(left))
    return curve is not None and not np.isnan(curve).any()


def is_infinite(value: Value) -> Value:
    return apply("EQUAL", apply("ABS", value), np.inf)


def erf(value: Value) -> Value:
    square = apply("SQUARE", value)
    polynomial = value.like(_ERF[0])
    for coefficient in _ERF[1:]:
        polynomial = polynomial * square + coefficient
    return apply("TANH", value * polynomial)


def reciprocal(value: Value) -> Value:
    return value.like(1) / value


def softplus(value: Value) -> Value:
    """log(1 + exp(x)), in a form that does not overflow."""
    return apply("RELU", value) + apply("LOG", apply("EXP", apply("ABS", value) * -1) + 1)


def softsign(value: Value) -> Value:
    return value / (apply("ABS", value) + 1)


def elu(value: Value, alpha: float) -> Value:
    result = apply("ELU", value)
    return result if alpha == 1 else apply("LEAKY_RELU", result, alpha=alpha)


def selu(value: Value, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return elu(value, alpha) * gamma


def reduce(code: str, value: Value, axes: Sequence[int] | Value, keep_dims: bool = True) -> Value:
    if value.dtype is DType.BOOL:
        code = {"REDUCE_MAX": "REDUCE_ANY", "REDUCE_MIN": "REDUCE_ALL"}.get(code, code)
    if isinstance(axes, Value):
        return _reduce_at_run_time(code, value, axes, keep_dims)
    axes = sorted({get_unsigned_axis(value.rank, axis) for axis in axes})
    if value.data is not None:
        return value.like(_REDUCTIONS[code](value.data, axis=tuple(axes), keepdims=keep_dims))
    if value.sizes is not None and code in ("SUM", "REDUCE_PROD"):
        return value.like(_REDUCTIONS[code](value.sizes, axis=tuple(axes), keepdims=keep_dims))
    if any(value.shape[axis] != 1 for axis in axes):
        places = indices(sorted(map(value.order.index, axes)))
        shape = [1 if axis in axes else extent for axis, extent in enumerate(value.shape)]
        value = value.emit(code, [value.stored(value.order), places], shape, value.order, keep_dims=True)
    return value if keep_dims else squeeze(value, axes)


def _reduce_at_run_time(code: str, value: Value, axes: Value, keep_dims: bool) -> Value:
    if value.size == 0:
        raise UnsupportedError("the axes of an empty tensor must be constants")
    shape = [unknown_size() for _ in range(value.rank - (0 if keep_dims else int(axes.size)))]
    inputs = [value.stored(), cast(axes, DType.INT32).stored()]
    return Value.tensor(value.draft, value.draft.emit(code, inputs, shapes=[shape], keep_dims=keep_dims))


def arg_extreme(code: str, value: Value, axis: int, dtype: DType, last: bool = False) -> Value:
    """ARG_MAX or ARG_MIN, without the axis. Of equal values it finds the first, or else the `last`."""
    axis = get_unsigned_axis(value.rank, axis)
    if last:
        found = arg_extreme(code, reverse(value, axis), axis, dtype)
        return found.like(value.shape[axis] - 1) - found
    check(dtype in (DType.INT32, DType.INT64), f"indices must be int32 or int64, not {dtype}")
    inputs = [value.stored(value.order), indices(value.order.index(axis))]
    order = [other - (other > axis) for other in value.order if other != axis]
    return value.emit(code, inputs, with_extent(value.shape, axis), order, output_type=dtype)


def _innermost(value: Value, axis: int) -> list[int]:
    """The order nearest to the value's that ends in `axis`."""
    axis = get_unsigned_axis(value.rank, axis)
    return [*[other for other in value.order if other != axis], axis]


def softmax(code: str, value: Value, axis: int) -> Value:
    """SOFTMAX or LOG_SOFTMAX along any axis."""
    order = _innermost(value, axis)
    return value.emit(code, [value.stored(order)], value.shape, order)


def top_k(value: Value, count: Extent, axis: int) -> tuple[Value, Value]:
    """The greatest values along an axis, in falling order, and their int32 positions."""
    rows, draft = move_axis(value, axis, -1), value.draft
    extent, shape = rows.shape[-1], (*rows.shape[:-1], count)
    check(not is_fixed([count, extent]) or 0 < count <= extent, f"cannot take the top {count} of {extent}")
    draft.family.naturals.add(extent - count)
    inputs = [rows.stored(), draft.sizes.scalar(count)]
    outputs = draft.emit_many("TOPK_V2", inputs, shapes=[shape, shape], dtypes=[value.dtype, DType.INT32])
    greatest, positions = (move_axis(Value.tensor(draft, index), -1, axis) for index in outputs)
    return greatest, positions


def cumulative_sum(value: Value, axis: int, exclusive: bool, backwards: bool) -> Value:
    place = indices(value.order.index(get_unsigned_axis(value.rank, axis)))
    inputs = [value.stored(value.order), place]
    return value.emit("CUMSUM", inputs, value.shape, value.order, exclusive=exclusive, reverse=backwards)


def moments(value: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The value less its mean over the given axes, that mean, and the inverse of the standard deviation."""
    mean = reduce("MEAN", value, axes)
    centred = value - mean
    return centred, mean, apply("RSQRT", reduce("MEAN", apply("SQUARE", centred), axes) + epsilon)


def standardize(value: Value, axes: Sequence[int], epsilon: float) -> Value:
    """Shift and scale to a mean of 0 and a variance of 1 over the given axes."""
    centred, _, gain = moments(value, axes, epsilon)
    return centred * gain


def batch_norm(
    value: Value, scale: Value, shift: Value, mean: Value, variance: Value, epsilon: float
) -> Value:
    """With the channels last. Constant statistics give one MUL and one ADD, which fold into a convolution."""
    for parameter in (scale, shift, mean, variance):
        check(
            value.draft.may_be_equal(parameter.shape, value.shape[-1:]),
            f"statistics of shape {parameter.shape} do not suit {value.shape[-1]} channels",
        )
    gain = scale * apply("RSQRT", variance + epsilon)
    return value * gain + (shift - mean * gain)

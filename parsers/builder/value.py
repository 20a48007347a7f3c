"""A tensor as the source model sees it, and elementwise operations on such tensors.

A transpose or a reshape only changes how a `Value` describes its tensor. An operator is emitted for it when
something needs the axes in a particular order, which is how NCHW models come out as NHWC throughout.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from litekiln.graph.builder import Input
from litekiln.graph.errors import LayerValidationError
from litekiln.graph.shapes import broadcast_shape
from litekiln.graph.specs import spec_of
from litekiln.graph.tensor import Array, DType, Shape
from litekiln.parsers.builder.draft import Draft, check_size
from litekiln.parsers.builder.numerics import CONTINUOUS, PROBES, evaluate, recognise

Order = tuple[int, ...]  # a value's axes, from the outermost in memory to the innermost

_NEUTRAL = {"ADD": 0, "SUB": 0, "MUL": 1, "DIV": 1, "POW": 1}
_MAX_CURVES = 4


@dataclass(frozen=True, eq=False)
class Value:
    """A constant (`data`), or the tensor `index`, whose elements lie in memory in the given `order`."""

    draft: Draft
    shape: Shape
    dtype: DType
    order: Order
    index: int = -1
    data: Array | None = None
    # For each value that this one is an elementwise function of: that function at the probes.
    curves: Mapping[Value, Array] = field(default_factory=dict)

    @staticmethod
    def constant(draft: Draft, data: ArrayLike) -> Value:
        array = np.asarray(data)
        return Value(draft, array.shape, DType.of(array), tuple(range(array.ndim)), data=array)

    @staticmethod
    def tensor(draft: Draft, index: int, order: Sequence[int] | None = None) -> Value:
        """The value whose axis `order[k]` is axis k of a tensor."""
        info = draft.builder.info(index)
        order = tuple(range(info.rank) if order is None else order)
        shape = tuple(info.shape[order.index(axis)] for axis in range(info.rank))
        if not info.size:  # many kernels reject empty tensors, and there is nothing to compute
            return Value.constant(draft, np.empty(shape, info.dtype.numpy))
        return Value(draft, shape, info.dtype, order, index)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def like(self, data: ArrayLike) -> Value:
        """A constant of this value's type."""
        return Value.constant(self.draft, np.asarray(data, self.dtype.numpy))

    def viewed(self, shape: Shape, order: Order) -> Value:
        """The same memory, described another way."""
        return replace(self, shape=shape, order=order, curves={})

    def in_order(self, items: Sequence[Any]) -> list[Any]:
        """Something given for each axis, in the order of the axes in memory."""
        return [items[axis] for axis in self.order]

    def long_axes(self, order: Sequence[int] | None = None) -> list[int]:
        """The axes whose place in an order matters: all but those of size 1."""
        return [axis for axis in (self.order if order is None else order) if self.shape[axis] != 1]

    def arranged(self, order: Sequence[int]) -> Value:
        """This value with its elements in memory in the given order."""
        if self.long_axes() == self.long_axes(order):
            return self.viewed(self.shape, tuple(order))
        source = self.draft.reshape(self.index, tuple(self.in_order(self.shape)))
        return Value.tensor(
            self.draft, self.draft.transpose(source, tuple(map(self.order.index, order))), order
        )

    def stored(self, order: Sequence[int] | None = None) -> Input:
        """An operand that has these axes, or all in their plain order."""
        order = range(self.rank) if order is None else order
        if self.data is not None:
            return self.data.transpose(order)
        return self.draft.reshape(self.arranged(order).index, tuple(self.shape[axis] for axis in order))

    def with_rank(self, rank: int) -> Value:
        """This value with leading axes of size 1, as broadcasting adds them."""
        added = rank - self.rank
        if not added:
            return self
        if self.data is not None:
            return self.like(self.data[(None,) * added])
        return self.viewed((1,) * added + self.shape, (*range(added), *[axis + added for axis in self.order]))

    def __add__(self, other: Value | float) -> Value:
        return apply("ADD", self, other)

    def __sub__(self, other: Value | float) -> Value:
        return apply("SUB", self, other)

    def __mul__(self, other: Value | float) -> Value:
        return apply("MUL", self, other)

    def __truediv__(self, other: Value | float) -> Value:
        return apply("DIV", self, other)


def common_order(values: Sequence[Value]) -> Order:
    """The order that costs the least transposing: the largest tensor's. A tie goes to a rearranged one."""

    def weight(value: Value) -> tuple[bool, int, bool]:
        return value.data is None, value.size, value.long_axes() != sorted(value.long_axes())

    return max(values, key=weight).order


def check_same_type(values: Sequence[Value]) -> None:
    if len({value.dtype for value in values}) > 1:
        raise LayerValidationError(f"the operands' types differ: {', '.join(v.dtype for v in values)}")


def apply(code: str, first: Value, *others: Value | float, **options: Any) -> Value:
    """An elementwise operator, with broadcasting. A number stands for a constant of the first's type."""
    operands = [first, *[other if isinstance(other, Value) else first.like(other) for other in others]]
    check_same_type(operands[code == "SELECT_V2" :])
    shape = broadcast_shape(*[operand.shape for operand in operands])
    check_size(shape)
    dtype = spec_of(code).output_type or operands[-1].dtype
    constants = [operand.data for operand in operands if operand.data is not None]
    if len(constants) == len(operands):
        return Value.constant(
            first.draft, evaluate(code, constants, **options).astype(dtype.numpy, copy=False)
        )
    if code in ("ADD", "MUL") and first.data is not None:
        operands.reverse()  # the fusions look for constants on the right
    last = operands[-1].data
    if (
        code in _NEUTRAL
        and last is not None
        and operands[0].shape == shape
        and (last == _NEUTRAL[code]).all()
    ):
        return operands[0]
    curves = _curves(code, operands, shape, options)
    for root, curve in curves.items():
        if activation := recognise(curve):
            return replace(_emit(activation[0], [root], shape, activation[1]), curves=curves)
    result = _emit(code, [operand.with_rank(len(shape)) for operand in operands], shape, options)
    return replace(result, curves=curves)


def _curves(code: str, operands: list[Value], shape: Shape, options: Mapping[str, Any]) -> dict[Value, Array]:
    """The result as a function of each earlier value that alone decides it, the earliest first."""
    if code not in CONTINUOUS or operands[0].dtype is not DType.FLOAT32:
        return {}
    if any(operand.shape != shape if operand.data is None else operand.size != 1 for operand in operands):
        return {}
    known = {operand: {**operand.curves, operand: PROBES} for operand in operands if operand.data is None}
    roots = [root for root in next(iter(known.values())) if all(root in curves for curves in known.values())]
    return {
        root: evaluate(
            code,
            [known[item][root] if item.data is None else item.data.reshape(()) for item in operands],
            **options,
        )
        for root in roots[:_MAX_CURVES]
    }


def _emit(code: str, operands: list[Value], shape: Shape, options: Mapping[str, Any]) -> Value:
    draft = operands[0].draft
    carrier = next(operand for operand in operands if operand.data is None)
    inputs = [_without_reshaping(operand, carrier) for operand in operands]
    if carrier.shape == shape and all(item is not None for item in inputs):
        index = draft.emit(code, inputs, **options)
        return Value(draft, shape, draft.builder.info(index).dtype, carrier.order, index)
    order = common_order(operands)
    return Value.tensor(draft, draft.emit(code, [item.stored(order) for item in operands], **options), order)


def _without_reshaping(operand: Value, carrier: Value) -> Input:
    """An operand that lines up with the carrier's tensor as it is, if there is one.

    With no RESHAPE in between, a bias or an activation can later fuse into the operator before it.
    """
    actual = carrier.draft.shape(carrier.index)
    if operand.data is None:
        same = (operand.shape, operand.long_axes()) == (carrier.shape, carrier.long_axes())
        return operand.index if same and operand.draft.shape(operand.index) == actual else None
    if operand.size == 1:
        return operand.data.reshape(())
    if operand.long_axes() == carrier.long_axes()[-1:] and actual[-1:] == (operand.size,):
        return operand.data.reshape(-1)
    return None

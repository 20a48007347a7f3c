"""A tensor as the source model sees it, and elementwise operations on such tensors.

A transpose or a reshape only changes how a `Value` describes its tensor. An operator is emitted for it when
something needs the axes in a particular order, which is how NCHW models come out as NHWC throughout.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from litekiln.graph.builder import Input
from litekiln.graph.errors import LayerValidationError, UnsupportedError
from litekiln.graph.shapes.operands import check
from litekiln.graph.specs import spec_of
from litekiln.graph.tensor import Array, DType
from litekiln.parsers.builder.draft import STORABLE, Draft, check_size
from litekiln.parsers.builder.extents import (
    LARGEST,
    Extent,
    Extents,
    Size,
    fixed,
    is_fixed,
    product,
    with_placeholders,
)
from litekiln.parsers.builder.numerics import CONTINUOUS, PROBES, evaluate, recognise
from litekiln.parsers.builder.size_arithmetic import fold_sizes

Order = tuple[int, ...]  # a value's axes, from the outermost in memory to the innermost

INDEX_TYPES = (DType.INT32, DType.INT64)
_SHORT_INTEGERS = (DType.INT8, DType.UINT8, DType.INT16, DType.UINT16)
_NEUTRAL = {"ADD": 0, "SUB": 0, "MUL": 1, "DIV": 1, "POW": 1}
_MAX_CURVES = 4
_TYPICAL_SIZE = 16  # of a free axis, when tensors are weighed against each other


class Dequantized(NamedTuple):
    """The real values that a tensor of 8-bit integers stands for."""

    reals: Value
    scale: float
    zero_point: int


@dataclass(frozen=True, eq=False)
class Value:
    """A constant (`data`), or the tensor `index`, whose elements lie in memory in the given `order`."""

    draft: Draft
    shape: Extents
    dtype: DType
    order: Order
    index: int = -1
    data: Array | None = None
    # For each value that this one is an elementwise function of: that function at the probes.
    curves: Mapping[Value, Array] = field(default_factory=dict)
    sizes: Array | None = None  # the elements as extents, where they follow from the free axes
    parts: Sequence[Value] = ()  # the pieces of a short vector of integers, of which some may be known
    whole: Value | None = None  # the extents that these floats were cast from
    dequantized: Dequantized | None = None

    @staticmethod
    def constant(draft: Draft, data: ArrayLike) -> Value:
        array = np.asarray(data)
        return Value(draft, array.shape, DType.of(array), tuple(range(array.ndim)), data=array)

    @staticmethod
    def of_sizes(draft: Draft, extents: Any, dtype: DType) -> Value:
        """An extent, or an array of them. Its tensor is pruned later if only the extents are ever used."""
        sizes = np.asarray(extents, object)
        if is_fixed(sizes.flat):
            return Value.constant(draft, sizes.astype(dtype.numpy))
        index = draft.sizes.vector(list(sizes.flat)) if sizes.ndim else draft.sizes.scalar(sizes.item())
        assert isinstance(index, int)
        value = cast(Value.tensor(draft, draft.reshape(index, sizes.shape)), dtype)
        return replace(value, sizes=sizes) if dtype in INDEX_TYPES else value

    @staticmethod
    def tensor(draft: Draft, index: int, order: Sequence[int] | None = None) -> Value:
        """The value whose axis `order[k]` is axis k of a tensor."""
        stored, dtype = draft.shape(index), draft.dtype(index)
        order = tuple(range(len(stored)) if order is None else order)
        shape = tuple(stored[order.index(axis)] for axis in range(len(stored)))
        if 0 in shape and is_fixed(
            shape
        ):  # many kernels reject empty tensors, and there is nothing to compute
            return Value.constant(draft, np.empty(fixed(shape), dtype.numpy))
        return Value(draft, shape, dtype, order, index)

    def emit(
        self,
        code: str,
        inputs: Sequence[Input],
        shape: Sequence[Extent],
        order: Sequence[int] | None = None,
        **options: Any,
    ) -> Value:
        """The result of an operator in this value's draft, which has `shape` with its axes in `order`."""
        stored = shape if order is None else [shape[axis] for axis in order]
        return Value.tensor(self.draft, self.draft.emit(code, inputs, shape=stored, **options), order)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Extent:
        return product(self.shape)

    @property
    def known(self) -> Array | None:
        """The elements, if they are constants or extents."""
        return self.sizes if self.data is None else self.data

    def like(self, data: ArrayLike | Size) -> Value:
        """A constant of this value's type, or extents in it."""
        if np.asarray(data).dtype == object:
            return Value.of_sizes(self.draft, data, self.dtype)
        return Value.constant(self.draft, np.asarray(data, self.dtype.numpy))

    def viewed(self, shape: Extents, order: Order) -> Value:
        """The same memory, described another way."""
        return Value(self.draft, shape, self.dtype, order, self.index)

    def in_order(self, items: Sequence[Any]) -> list[Any]:
        """Something given for each axis, in the order of the axes in memory."""
        return [items[axis] for axis in self.order]

    def long_axes(self, order: Sequence[int] | None = None) -> list[int]:
        """The axes whose place in an order matters: all but those of size 1."""
        return [axis for axis in (self.order if order is None else order) if self.shape[axis] != 1]

    def arranged(self, order: Sequence[int]) -> Value:
        """This value with its elements in memory in the given order."""
        if self.data is not None:
            return self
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
        if self.known is not None:
            return self.like(self.known[(None,) * added])
        return self.viewed((1,) * added + self.shape, (*range(added), *[axis + added for axis in self.order]))

    def __add__(self, other: Operand) -> Value:
        return apply("ADD", self, other)

    def __sub__(self, other: Operand) -> Value:
        return apply("SUB", self, other)

    def __mul__(self, other: Operand) -> Value:
        return apply("MUL", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return apply("DIV", self, other)


Operand = Value | Size | float


def common_order(values: Sequence[Value]) -> Order:
    """The order that costs the least transposing: the largest tensor's. A tie goes to a rearranged one."""

    def weight(value: Value) -> tuple[bool, int, bool]:
        size = math.prod(with_placeholders(value.shape, _TYPICAL_SIZE))
        return value.data is None, size, value.long_axes() != sorted(value.long_axes())

    return max(values, key=weight).order


def check_same_type(values: Sequence[Value]) -> None:
    if len({value.dtype for value in values}) > 1:
        raise LayerValidationError(f"the operands' types differ: {', '.join(v.dtype for v in values)}")


def cast(value: Value, dtype: DType) -> Value:
    if dtype is value.dtype:
        return value
    if value.data is not None:
        return Value.constant(value.draft, value.data.astype(dtype.numpy))
    if value.sizes is not None and dtype in INDEX_TYPES:
        return Value.of_sizes(value.draft, value.sizes, dtype)
    if dtype not in STORABLE:
        raise UnsupportedError(f"casts to {dtype} are not supported")
    index = value.draft.emit_once("CAST", [value.index], dtype=dtype, shape=value.draft.shape(value.index))
    parts = value.parts if dtype in INDEX_TYPES else ()
    whole = value if value.sizes is not None and dtype is DType.FLOAT32 else None
    return Value(value.draft, value.shape, dtype, value.order, index, parts=parts, whole=whole)


def checked(value: Value, holds: Value) -> Value:
    """The value, from operators that make the inference fail unless every element of `holds` is true."""
    if holds.data is not None:
        check(holds.data.all(), "it would fail at every size")
        return value
    draft, rows = value.draft, holds.draft.reshape(holds.index, (holds.size,))
    axis = np.zeros(1, np.int32)
    is_broken = apply("LOGICAL_NOT", holds.emit("REDUCE_ALL", [rows, axis], (), keep_dims=False))
    single = value.with_rank(value.rank + 1)
    inputs = [single.stored(), cast(is_broken, DType.INT32).stored()]
    return Value.tensor(draft, draft.emit("GATHER", inputs, shape=value.shape))


def apply(code: str, first: Value, *others: Operand, **options: Any) -> Value:
    """An elementwise operator, with broadcasting. A number stands for a constant of the first's type."""
    operands = [first, *[other if isinstance(other, Value) else first.like(other) for other in others]]
    check_same_type(operands[code == "SELECT_V2" :])
    shape = first.draft.broadcast(*[operand.shape for operand in operands])
    check_size(shape)
    dtype = spec_of(code).output_type or operands[-1].dtype
    constants = [operand.data for operand in operands if operand.data is not None]
    if len(constants) == len(operands):
        return Value.constant(
            first.draft, evaluate(code, constants, **options).astype(dtype.numpy, copy=False)
        )
    known = [operand.known for operand in operands if operand.known is not None]
    is_of_sizes = len(known) == len(operands) and operands[-1].dtype in INDEX_TYPES
    if is_of_sizes and (sizes := fold_sizes(first.draft, code, known)) is not None:
        return Value.of_sizes(first.draft, sizes, dtype)
    if (in_int32 := _in_int32(code, operands)) is not None:
        return cast(in_int32, dtype)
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
        if activation := recognise(curve, first.draft.family.has_halves):
            return replace(_emit(activation[0], [root], shape, activation[1]), curves=curves)
    result = _emit(code, [operand.with_rank(len(shape)) for operand in operands], shape, options)
    return replace(result, curves=curves)


def _in_int32(code: str, operands: list[Value]) -> Value | None:
    """The result by way of int32, if TfLite lacks the operator for the operands' integer type."""
    dtype = operands[-1].dtype
    if dtype in _SHORT_INTEGERS and code != "SELECT_V2":
        return apply(code, *[cast(operand, DType.INT32) for operand in operands])
    if dtype is not DType.INT64:
        return None
    if code == "ABS":
        return apply("MAXIMUM", operands[0], apply("NEG", operands[0]))
    if code == "SIGN":
        return apply("MINIMUM", apply("MAXIMUM", operands[0], -1), 1)
    if code in ("DIV", "FLOOR_DIV"):
        return apply(code, *map(_narrowed, operands))
    return None


def _narrowed(value: Value) -> Value:
    """An int64 value as int32. An inference in which it does not fit fails."""
    if value.sizes is not None:
        return cast(value, DType.INT32)
    fits = apply("LESS_EQUAL", apply("ABS", value), LARGEST)
    if fits.data is None:
        return checked(cast(value, DType.INT32), fits)
    if not fits.data.all():
        raise UnsupportedError("TfLite cannot divide integers of over 32 bits")
    return cast(value, DType.INT32)


def _curves(
    code: str, operands: list[Value], shape: Extents, options: Mapping[str, Any]
) -> dict[Value, Array]:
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


def _emit(code: str, operands: list[Value], shape: Extents, options: Mapping[str, Any]) -> Value:
    draft = operands[0].draft
    carrier = next(operand for operand in operands if operand.data is None)
    inputs = [_without_reshaping(operand, carrier) for operand in operands]
    if carrier.shape == shape and all(item is not None for item in inputs):
        index = draft.emit(code, inputs, shape=draft.shape(carrier.index), **options)
        return Value(draft, shape, draft.dtype(index), carrier.order, index)
    order = common_order(operands)
    return carrier.emit(code, [item.stored(order) for item in operands], shape, order, **options)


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

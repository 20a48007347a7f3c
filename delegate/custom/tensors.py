"""The tensors that a custom operator's lowering reads, and the ways in which it makes more."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from litekiln.custom.elements import as_element, checked_element
from litekiln.graph.shapes import reshaped
from litekiln.graph.tensor import Array, DType, Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.expression import BOOL, FLOAT32, INT32, Expr, Operand, axes, cast, load, select
from litekiln.kernels.ir.indexing import Indices, is_inside
from litekiln.kernels.ir.operations import arithmetic_type
from litekiln.kernels.ir.primitives import Fold
from litekiln.lowering.limits import MAX_RANK, MAX_TENSOR_BYTES
from litekiln.lowering.node import require
from litekiln.lowering.products import matrix_product

Index = Expr | int
Formula = Callable[..., Operand]  # (one index for each axis) -> an element

_WIDEST_ELEMENT = 8  # bytes


class Tensor:
    """An input, or a result of `Build`. Its values exist only when the model runs."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer

    @property
    def shape(self) -> Shape:
        return self.buffer.shape

    @property
    def dtype(self) -> str:
        """The type of its elements. Narrow integers are read as int32, and float16 as float32."""
        return arithmetic_type(self.buffer.dtype).value

    @property
    def values(self) -> Array:
        """The values of a constant. If the tensor is not one, the node stays with TfLite."""
        require(self.buffer.is_constant, f"a tensor of shape {self.shape} must be constant")
        return self.buffer.value.copy()

    def __getitem__(self, indices: Index | Sequence[Index]) -> Expr:
        """An element. It broadcasts: extra indices in front, and those of axes of extent 1, are ignored."""
        pairs = zip(self._last_indices(indices), self.shape, strict=True)
        return load(self.buffer, [_from_the_start(index, extent) for index, extent in pairs])

    def padded(self, indices: Index | Sequence[Index], fill: Operand = 0) -> Expr:
        """An element, or `fill` where an index is outside the tensor."""
        position = [as_element(index) for index in self._last_indices(indices)]
        return select(is_inside(position, self.shape), load(self.buffer, position), fill)

    def _last_indices(self, indices: Index | Sequence[Index]) -> list[Index]:
        given = list(indices) if isinstance(indices, Sequence) else [indices]
        if len(given) < len(self.shape):
            raise IndexError(
                f"a tensor of shape {self.shape} takes {len(self.shape)} indices, not {len(given)}"
            )
        if not all(as_element(index).dtype.is_integer for index in given):
            raise TypeError("an index must be an integer; cast() it")
        return given[len(given) - len(self.shape) :]

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)})"


class Build:
    """Makes tensors. A formula is called once, while the model is compiled, with symbolic indices."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def map(self, shape: Sequence[int], formula: Formula) -> Tensor:
        """result[at] = formula(*at)"""
        shape = _checked_shape(shape)
        value = _element_of(formula, axes(shape))
        return Tensor(self._builder.map(shape, value.dtype, lambda _: value))

    def sum(self, shape: Sequence[int], over: Sequence[int], formula: Formula) -> Tensor:
        """result[at] = the sum of formula(*at, *inner), for every `inner` within the extents `over`"""
        return self._reduce(Fold.SUM, shape, over, formula)

    def max(self, shape: Sequence[int], over: Sequence[int], formula: Formula) -> Tensor:
        """result[at] = the greatest formula(*at, *inner), for every `inner` within the extents `over`"""
        return self._reduce(Fold.MAXIMUM, shape, over, formula)

    def min(self, shape: Sequence[int], over: Sequence[int], formula: Formula) -> Tensor:
        """result[at] = the least formula(*at, *inner), for every `inner` within the extents `over`"""
        return self._reduce(Fold.MINIMUM, shape, over, formula)

    def matmul(self, rows: Tensor, matrix: Tensor) -> Tensor:
        """[..., depth] times [depth, columns], in float32. It is many times as fast as the same `sum`."""
        if len(matrix.shape) != 2 or rows.shape[-1:] != matrix.shape[:1] or not matrix.shape[0]:
            raise ValueError(f"cannot multiply a tensor of shape {rows.shape} by one of {matrix.shape}")
        shape = _checked_shape((*rows.shape[:-1], matrix.shape[1]))
        weights = self._builder.transpose(self._in_float32(matrix), (1, 0))
        product = matrix_product(self._builder, self._in_float32(rows), weights)
        return Tensor(self._builder.view(product.contract(self._builder, FLOAT32, product.biased), shape))

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """The same elements under another shape, of which one size may be -1."""
        return Tensor(self._builder.view(tensor.buffer, _checked_shape(reshaped(tensor.shape, shape))))

    def constant(self, values: ArrayLike) -> Tensor:
        """A copy of an array, in float32, int32 or bool."""
        array = np.asarray(values)
        dtype = {"f": FLOAT32, "i": INT32, "u": INT32, "b": BOOL}.get(array.dtype.kind)
        if dtype is None:
            raise TypeError(f"a constant must hold numbers or bools, not {array.dtype}")
        converted = array.astype(dtype.numpy)
        if dtype is INT32 and not np.array_equal(converted, array):
            raise ValueError("a constant's integers must fit int32")
        return Tensor(Buffer.constant(converted))

    def _reduce(self, fold: Fold, shape: Sequence[int], over: Sequence[int], formula: Formula) -> Tensor:
        shape = _checked_shape(shape)
        over = _checked_shape(over)
        value = _element_of(formula, axes(shape + over))
        if fold is Fold.SUM and value.dtype is BOOL:
            value = cast(value, INT32)  # which counts
        return Tensor(self._builder.reduce(shape, value.dtype, fold, over, lambda *_: value))

    def _in_float32(self, tensor: Tensor) -> Buffer:
        if tensor.buffer.dtype is DType.FLOAT32:
            return tensor.buffer
        return self._builder.map(tensor.shape, FLOAT32, tensor.__getitem__)


def _from_the_start(index: Index, extent: int) -> Index:
    """A Python integer must be in range, and counts from the end if it is negative."""
    if isinstance(index, Expr):
        return index
    if not -extent <= index < extent:
        raise IndexError(f"index {index} is outside an axis of {extent}")
    return index % extent


def as_shape(sizes: Sequence[int]) -> Shape:
    try:
        return tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"a shape is a sequence of integers, not {sizes!r}") from None


def _checked_shape(sizes: Sequence[int]) -> Shape:
    shape = as_shape(sizes)
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {shape} has a negative size")
    require(len(shape) <= MAX_RANK, f"rank {len(shape)} is over the limit of {MAX_RANK}")
    require(math.prod(shape) * _WIDEST_ELEMENT <= MAX_TENSOR_BYTES, f"the shape {shape} is too large")
    return shape


def _element_of(formula: Formula, indices: Indices) -> Expr:
    return checked_element(formula(*indices))

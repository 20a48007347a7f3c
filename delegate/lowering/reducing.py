"""Folding a tensor over some of its axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from litekiln.graph.tensor import DType, Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder, Element
from litekiln.kernels.ir.expression import Expr
from litekiln.kernels.ir.indexing import Indices
from litekiln.kernels.ir.primitives import Fold


@dataclass(frozen=True)
class Folding:
    """Folds tensors of `shape` over `axes`. Results keep those with extent 1, so that they broadcast."""

    build: Builder
    shape: Shape
    axes: Sequence[int]

    @staticmethod
    def rows(build: Builder, shape: Shape) -> Folding:
        return Folding(build, shape, [len(shape) - 1])

    @property
    def extents(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def result_shape(self) -> Shape:
        return tuple(1 if axis in self.axes else extent for axis, extent in enumerate(self.shape))

    def position(self, at: Indices, folded: Indices) -> Indices:
        """The indices of one of the elements that make up the result at `at`."""
        moving = dict(zip(self.axes, folded, strict=True))
        return [moving.get(axis, index) for axis, index in enumerate(at)]

    def fold(
        self, fold: Fold, dtype: DType, element: Element, finish: Callable[[Expr], Expr] = lambda total: total
    ) -> Buffer:
        return self.build.reduce(
            self.result_shape,
            dtype,
            fold,
            self.extents,
            lambda at, folded: element(self.position(at, folded)),
            lambda total, _: finish(total),
        )

    def each_result(self, dtype: DType, element: Element) -> Buffer:
        return self.build.map(self.result_shape, dtype, element)

    def each_element(self, dtype: DType, element: Element) -> Buffer:
        return self.build.map(self.shape, dtype, element)

"""The arrays that primitives read and write."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from litekiln.graph.tensor import Array, DType, Shape

if TYPE_CHECKING:
    from litekiln.kernels.ir.primitives import Producer

# Tables of indices are this small. Weights are not, and scanning them would slow lowering down.
LARGEST_SCANNED_CONSTANT = 4096


@dataclass(frozen=True, eq=False)
class Buffer:
    """A dense array, written once. A constant is computed when its value is first asked for."""

    shape: Shape
    dtype: DType
    compute: Callable[[], Array] | None = None
    bounds: tuple[int, int] | None = None  # on its elements, if narrower than the type
    derivation: Producer | None = None  # what makes it, if that takes only free sizes and constants

    @staticmethod
    def constant(array: Array) -> Buffer:
        return Buffer(array.shape, DType.of(array), lambda: array)

    @property
    def is_constant(self) -> bool:
        return self.compute is not None

    @property
    def is_known(self) -> bool:
        """Whether it would be a constant if the free sizes were fixed."""
        return self.is_constant or self.derivation is not None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_count(self) -> int:
        return self.size * self.dtype.size

    @cached_property
    def value(self) -> Array:
        assert self.compute is not None, "only a constant has a value"
        return np.require(self.compute(), self.dtype.numpy, ["C", "ALIGNED"]).reshape(self.shape)

    @cached_property
    def limits(self) -> tuple[int, int]:
        """Bounds on the elements of an integer buffer."""
        if self.is_constant and 0 < self.size <= LARGEST_SCANNED_CONSTANT:
            return int(self.value.min()), int(self.value.max())
        return self.bounds or self.dtype.limits

    def __repr__(self) -> str:
        return f"{'const ' * self.is_constant}{self.dtype}{list(self.shape)}"


def row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

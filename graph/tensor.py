"""What is known of a tensor apart from its values: shape, type and quantization."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Array = NDArray[Any]


class DType(str, Enum):
    """An element type. Where NumPy has the type, the value is NumPy's name for it."""

    BOOL = "bool"
    INT4 = "int4"
    INT8 = "int8"
    UINT8 = "uint8"
    INT16 = "int16"
    UINT16 = "uint16"
    INT32 = "int32"
    UINT32 = "uint32"
    INT64 = "int64"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    RESOURCE = "resource"
    STRING = "string"
    OTHER = "other"

    def __str__(self) -> str:
        return self.value

    @staticmethod
    def of(array: Array) -> DType:
        return DType(array.dtype.name)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The type of arrays that hold these elements; int4 is held unpacked, one to a byte."""
        return np.dtype("int8" if self is DType.INT4 else self.value)

    @cached_property
    def size(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.value.startswith("float")

    @cached_property
    def is_integer(self) -> bool:
        return "int" in self.value

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type or of bool."""
        if self in (DType.BOOL, DType.INT4):
            return (0, 1) if self is DType.BOOL else (-8, 7)
        limits = np.iinfo(self.numpy)
        return int(limits.min), int(limits.max)


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (stored - zero point), with one pair in all or one for each index of `axis`."""

    scales: NDArray[np.float32]
    zero_points: NDArray[np.int64]  # as long as `scales`
    axis: int = 0

    @staticmethod
    def per_tensor(scale: float, zero_point: int = 0) -> Quantization:
        return Quantization(np.array([scale], np.float32), np.array([zero_point], np.int64))

    @property
    def is_per_axis(self) -> bool:
        return len(self.scales) > 1

    def _identity(self) -> tuple[bytes, bytes, int]:
        return self.scales.tobytes(), self.zero_points.tobytes(), self.axis * self.is_per_axis

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantization) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())


@dataclass(frozen=True)
class TensorInfo:
    shape: Shape
    dtype: DType
    quantization: Quantization | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

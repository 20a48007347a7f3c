"""Constants that the source model stores as 8-bit integers.

They are translated as the floats that they stand for, so that every layer can lay them out as it needs. When
such floats reach an operator they are recognised, in whatever order, and the integers are written instead.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from litekiln.graph.tensor import Array, Quantization


class StoredWeights(NamedTuple):
    integers: Array  # int8
    quantization: Quantization
    is_dynamic: bool  # whether the layer quantizes its input as it arrives


def _along(parameters: Array, rank: int, axis: int) -> Array:
    return parameters.reshape(-1, *[1] * (rank - 1 - axis))


def _fingerprint(reals: Array) -> tuple[int, int]:
    """The same for the same values in any order."""
    return reals.size, int(reals.view(np.uint32).sum(dtype=np.uint64))


class QuantizedWeights:
    def __init__(self) -> None:
        self._grids: dict[tuple[int, int], list[tuple[Array, Array, bool]]] = defaultdict(list)

    def add(self, reals: Array, scales: Array, zero_points: Array, is_dynamic: bool = False) -> None:
        """Note that `reals` are int8 values with these scales and zero points, one pair or one a channel."""
        if reals.size > 1 and (scales > 0).all():
            zero_points = np.broadcast_to(zero_points.reshape(-1), scales.size).astype(np.int64)
            self._grids[_fingerprint(reals)].append((scales.reshape(-1), zero_points, is_dynamic))

    def find(self, reals: Array, channel_axis: int | None = None) -> StoredWeights | None:
        """The integers that give exactly these values, with their channels along the given axis or any."""
        if not self._grids or reals.dtype != np.float32:
            return None
        axes = range(reals.ndim) if channel_axis is None else [channel_axis]
        for scales, zero_points, is_dynamic in self._grids.get(_fingerprint(reals), ()):
            for axis in axes:
                if len(scales) not in (1, reals.shape[axis]):
                    continue
                steps, zeros = _along(scales, reals.ndim, axis), _along(zero_points, reals.ndim, axis)
                offsets = zeros.astype(np.float32)
                integers = np.clip(np.rint(reals / steps) + offsets, -128, 127)
                if np.array_equal((integers - offsets) * steps, reals):
                    quantization = Quantization(scales, zero_points, axis)
                    return StoredWeights(integers.astype(np.int8), quantization, is_dynamic)
        return None

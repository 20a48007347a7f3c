"""Winograd's minimal filtering for float 3x3 convolutions: the algebra, and when it pays.

A patch of m x m outputs takes (m + 2)**2 multiplies for each pair of channels, rather than 9 * m**2.
The polynomials are evaluated at 0, at infinity, and at pairs of opposite points.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.contraction.convolution import Convolution
from litekiln.kernels.llvm.values import Value

Weighted = Callable[[Sequence[tuple[float, Value]]], Value]  # emits a linear combination

# Weights beyond the second-level cache arrive at about this many bytes a cycle.
_STREAMED_BYTES_PER_CYCLE = 5
_CACHED_WEIGHT_BYTES = 2**19


@dataclass(frozen=True)
class Winograd:
    magnitudes: tuple[float, ...]  # of the pairs of points

    @property
    def outputs(self) -> int:
        return 2 * len(self.magnitudes)

    @property
    def inputs(self) -> int:
        return self.outputs + 2

    @property
    def _points(self) -> list[float]:
        return [0.0, *(sign * magnitude for magnitude in self.magnitudes for sign in (1, -1))]

    def _without(self, point: float | None) -> list[float]:
        """The coefficients, lowest first, of the polynomial with a root at every other point."""
        return [
            float(factor) for factor in np.poly([other for other in self._points if other != point])[::-1]
        ]

    def transform_weights(self, weights: Array) -> Array:
        """[outputs, 3, 3, channels] to [points, outputs, channels], rounded once."""
        rows = [
            np.array([1, point, point**2]) / np.polyval(self._without(point)[::-1], point)
            for point in self._points
        ]
        matrix = np.array([*rows, [0, 0, 1]])
        taps = weights.transpose(1, 2, 0, 3).reshape(9, -1)
        return np.asarray(
            (np.kron(matrix, matrix) @ taps).astype(np.float32).reshape(-1, *weights.shape[::3])
        )

    def transform_inputs(self, weighted: Weighted, values: Sequence[Value]) -> list[Value]:
        result = [weighted(list(zip(self._without(0), values, strict=False)))]
        for magnitude in self.magnitudes:  # opposite points share the even and the odd terms
            terms = list(zip(self._without(magnitude), values, strict=False))
            even, odd = (
                weighted(terms[::2]),
                weighted([(factor / magnitude, value) for factor, value in terms[1::2]]),
            )
            result += [weighted([(1, even), (sign * magnitude, odd)]) for sign in (1, -1)]
        return [*result, weighted(list(zip(self._without(None), values, strict=True)))]

    def transform_outputs(self, weighted: Weighted, values: Sequence[Value]) -> list[Value]:
        pairs = list(zip(self.magnitudes, values[1:-1:2], values[2:-1:2], strict=True))
        result = []
        for power in range(self.outputs):
            terms = [
                (magnitude**power, weighted([(1, plus), ((-1) ** power, minus)]))
                for magnitude, plus, minus in pairs
            ]
            ends = [values[0]] * (power == 0) + [values[-1]] * (power == self.outputs - 1)
            result.append(weighted(terms + [(1, end) for end in ends]))
        return result

    def patch_count(self, convolution: Convolution) -> int:
        return (
            convolution.batch * -(-convolution.height // self.outputs) * -(-convolution.width // self.outputs)
        )


# These points of F(4, 3) are exact in binary, and round far less than the usual 1 and 2.
_CANDIDATES = (Winograd((1.0,)), Winograd((0.625, 1.5)))


def choose_winograd(convolution: Convolution) -> Winograd | None:
    contract = convolution.contract
    is_plain = (
        contract.taps == (3, 3)
        and contract.window.stride == contract.window.dilation == (1, 1)
        and contract.groups == 1
    )
    if not is_plain or convolution.weights is None or not contract.accumulator.is_float:
        return None
    pixels = convolution.batch * convolution.height * convolution.width
    direct = _product_cycles(convolution, 9, pixels) / convolution.pixels_per_vector
    costs: dict[Winograd | None, float] = {None: 0.85 * direct}
    for method in _CANDIDATES:
        if (
            min(convolution.height, convolution.width) >= method.outputs
            and method.patch_count(convolution) >= 8
        ):
            vectors = -(-contract.input.shape[3] // convolution.lanes) + convolution.plane_count
            transforms = 2.5 * method.inputs**2 * vectors * method.patch_count(convolution)
            costs[method] = transforms + _product_cycles(
                convolution, method.inputs**2, method.patch_count(convolution)
            )
    return min(costs, key=costs.__getitem__)


def _product_cycles(convolution: Convolution, points: int, columns: int) -> float:
    vectors = points * convolution.contract.input.shape[3] * convolution.plane_count
    weight_bytes = vectors * convolution.target.vector_bytes
    return (
        vectors * columns / 2
        + (weight_bytes > _CACHED_WEIGHT_BYTES) * weight_bytes / _STREAMED_BYTES_PER_CYCLE
    )

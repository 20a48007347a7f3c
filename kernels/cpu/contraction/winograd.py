"""Winograd's minimal filtering for float 3x3 convolutions: the algebra, and when it pays.

A patch of m x m outputs takes (m + 2)**2 multiplies for each pair of channels, rather than 9 * m**2.
The polynomials are evaluated at 0, at infinity, and at pairs of opposite points.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from litekiln.graph.extents import current, typical
from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.planning.operands import PackedContract
from litekiln.kernels.cpu.targets.microkernels import DOTS_PER_CYCLE
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.ir.primitives import Contract
from litekiln.kernels.llvm.values import Value

Weighted = Callable[[Sequence[tuple[float, Value]]], Value]  # emits a linear combination

# The costs are estimates, chosen on a Zen 5.
_STREAMED_BYTES_PER_CYCLE = 5  # the rate of weights that are beyond the second-level cache
_CACHED_WEIGHT_BYTES = 2**19
_TRANSFORM_CYCLES = 2.5  # for each vector of a patch
_WORTHWHILE_SHARE = 0.85  # of the direct method's time; a smaller gain is not worth the larger weights
_FEWEST_PATCHES = 8
_GREATEST_WEIGHT = 2.0**24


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
            even = weighted(terms[::2])
            odd = weighted([(factor / magnitude, value) for factor, value in terms[1::2]])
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
            if power == 0:
                terms.append((1, values[0]))
            if power == self.outputs - 1:
                terms.append((1, values[-1]))
            result.append(weighted(terms))
        return result

    def patch_count(self, contract: Contract) -> int:
        batch, height, width, _ = contract.output.shape
        return batch * ceil_divide(height, self.outputs) * ceil_divide(width, self.outputs)

    def __str__(self) -> str:
        return f"F({self.outputs}x{self.outputs}, 3x3)"


# These points of F(4, 3) are exact in binary, and round far less than the usual 1 and 2.
_CANDIDATES = (Winograd((1.0,)), Winograd((0.625, 1.5)))


def choose_winograd(contract: Contract, target: Target) -> Winograd | None:
    """The fastest method for this layer. None is the direct convolution."""
    window, (batch, height, width, channels) = contract.window, contract.output.shape
    is_plain = contract.taps == (3, 3) and window.stride == window.dilation == (1, 1) and contract.groups == 1
    if not is_plain or isinstance(contract, PackedContract) or not contract.accumulator.is_float:
        return None
    pixels_per_vector = max(target.lanes // channels, 1)
    direct = _product_cycles(contract, target, 9, typical(batch * height * width)) / pixels_per_vector
    costs: dict[Winograd | None, float] = {None: _WORTHWHILE_SHARE * direct}
    vectors = ceil_divide(contract.input.shape[3], target.lanes) + ceil_divide(channels, target.lanes)
    for method in _CANDIDATES:
        patches, points = typical(method.patch_count(contract)), method.inputs**2
        if min(current(height), current(width)) >= method.outputs and patches >= _FEWEST_PATCHES:
            transforms = _TRANSFORM_CYCLES * points * vectors * patches
            costs[method] = transforms + _product_cycles(contract, target, points, patches)
    best = min(costs, key=costs.__getitem__)
    # A free height or width leaves a guard here.
    fits = best is not None and height >= best.outputs and width >= best.outputs
    return best if fits and _has_moderate_weights(contract) else None


def _product_cycles(contract: Contract, target: Target, points: int, columns: int) -> float:
    vectors = points * contract.input.shape[3] * ceil_divide(contract.output.shape[3], target.lanes)
    weight_bytes = vectors * target.vector_bytes
    streaming = weight_bytes / _STREAMED_BYTES_PER_CYCLE if weight_bytes > _CACHED_WEIGHT_BYTES else 0
    return vectors * columns / DOTS_PER_CYCLE + streaming


def _has_moderate_weights(contract: Contract) -> bool:
    """Whether the transforms cannot overflow, given inputs whose squares do not."""
    weights = contract.weights.value
    return bool(max(weights.max(), -weights.min()) < _GREATEST_WEIGHT)

"""Layers whose channels fill at most half a vector.

A dense layer gives its spare lanes further inputs of the same pixel, and adds those lanes up at the
end. Several pixels then share each vector of the epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.contraction.convolution import Convolution, Sum
from litekiln.kernels.cpu.contraction.packing import Units
from litekiln.kernels.cpu.targets.instructions import dot_product, unit_type
from litekiln.kernels.cpu.targets.microkernels import TileStep
from litekiln.kernels.cpu.vectors.access import lane_mask
from litekiln.kernels.llvm.function import Function
from litekiln.kernels.llvm.values import Value, zero

_MOST_VECTORS = 6  # of one pixel in a step
_MOST_PLANES_WITH_TAIL = 6
_FEWEST_TAIL_UNITS = 24


class SpreadStep(TileStep):
    """Its units are one run of memory. Each channel has `ways` neighbouring lanes, one unit in each."""

    @property
    def weight_bytes(self) -> int:
        return self.unit_bytes * -(-len(self.units) // self.ways)

    def entering(self, code: Function, sums: list[Value]) -> list[Value]:
        lanes = self.target.lanes
        order = [lanes if lane % self.ways else lane // self.ways for lane in range(lanes)]
        return [code.shuffle(start, order, zero(start.type)) for start in sums]

    def leaving(self, code: Function, sums: list[Value]) -> list[Value]:
        """Each vector of the result holds `ways` pixels."""
        opcode = "fadd" if self.dot.inputs.is_float else "add"
        for _ in range(self.ways.bit_length() - 1):
            sums = [code.binary(opcode, *code.unzip(*pair)) for pair in _pairs(sums)]
        return sums

    def emit(self, code: Function, sums: list[Value], inputs: Value, weights: Value) -> None:
        unit, lanes = unit_type(self.dot), self.target.lanes
        order = [lane % self.ways for lane in range(lanes)]
        # Neighbouring pixels may share inputs, so finish with each at once.
        for offset, first, pixel in sorted(
            item for item in self._work(len(sums)) if item[1] % self.ways == 0
        ):
            repeated = code.shuffle(code.load_fixed(unit.vector(self.ways), inputs, offset), order)
            if (live := len(self.units) - first) < self.ways and unit.is_float:  # a NaN may follow the run
                repeated = code.select(
                    code.shuffle(lane_mask(live, self.ways), order), repeated, zero(repeated.type)
                )
            vector = code.load_fixed(unit.vector(lanes), weights, first // self.ways * self.unit_bytes)
            sums[pixel] = dot_product(code, self.target, self.dot, sums[pixel], repeated, vector)

    @staticmethod
    def arranged(weights: Array, ways: int) -> Array:
        steps, span, lanes = weights.shape
        used = np.pad(weights[..., : lanes // ways], [(0, 0), (0, -span % ways), (0, 0)])
        return np.ascontiguousarray(used.reshape(steps, -1, ways, lanes // ways).swapaxes(2, 3))


def choose_spread(convolution: Convolution, units: Units, channels: int) -> tuple[int, int] | None:
    """(ways, units in a step), if spreading saves instructions."""
    dot, count = convolution.dot, len(units.offsets)
    if convolution.weights is None or dot.adds_in_words or unit_type(dot).bits != 32:
        return None
    # A filter bank on a raw signal nearly cancels, and a logarithm often follows, so it keeps TfLite's order.
    if dot.inputs.is_float and convolution.contract.input.shape[3] == 1:
        return None
    each = 2 if convolution.target.is_neon else 1  # it gives up multiplying by lane
    costs: dict[tuple[int, int] | None, float] = {None: count + 1}
    for ways in (2, 4, 8, 16):
        for span in range(2, _MOST_VECTORS * ways + 1) if ways * channels <= convolution.lanes else ():
            if units.pattern(span) == tuple(range(0, span * dot.depth, dot.depth)):
                costs[ways, span] = (
                    count / span * (-(-span // ways) * each + 0.1) + 3 * (1 - 1 / ways) + 0.05 * span
                )
    return min(costs, key=costs.__getitem__)


def has_thin_tail(convolution: Convolution, units: Units) -> bool:
    """Whether the last of a few planes is worth a pass of its own."""
    tail, count = convolution.channels % convolution.lanes, convolution.plane_count
    is_worth_it = 1 < count <= _MOST_PLANES_WITH_TAIL and len(units.offsets) >= _FEWEST_TAIL_UNITS
    is_plain = convolution.contract.groups == 1 and convolution.shares_pixels
    return bool(tail and is_worth_it and is_plain and choose_spread(convolution, units, tail))


def gather_pixels(code: Function, sums: list[Value], each: int, pixels: int, channels: int) -> list[Sum]:
    """Close the gaps in vectors that hold `each` pixels, evenly spaced."""
    lanes = sums[0].type.lanes
    pitch = lanes // each
    while pitch >= 2 * channels and len(sums) > 1:
        order = [lane for lane in range(2 * lanes) if lane % pitch < pitch // 2]
        sums, pitch = [code.shuffle(first, order, second) for first, second in _pairs(sums)], pitch // 2
    each = lanes // pitch
    order = [min(lane // channels, each - 1) * pitch + lane % channels for lane in range(lanes)]
    return [
        Sum(code.shuffle(value, order), 0, x, 0, min(each, pixels - x))
        for value, x in zip(sums, range(0, pixels, each), strict=True)
    ]


def _pairs(values: Sequence[Value]) -> list[tuple[Value, Value]]:
    return list(zip(values[::2], [*values[1::2], values[-1]], strict=False))

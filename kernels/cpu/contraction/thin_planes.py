"""Finishing a plane whose channels fill at most half a vector: several pixels share each vector."""

from __future__ import annotations

from litekiln.kernels.cpu.contraction.convolution import Sum
from litekiln.kernels.cpu.targets.microkernels import in_pairs
from litekiln.kernels.llvm.function import Function
from litekiln.kernels.llvm.values import Value


def gather_pixels(code: Function, sums: list[Value], each: int, pixels: int, channels: int) -> list[Sum]:
    """Close the gaps in vectors that hold `each` pixels, evenly spaced."""
    lanes = sums[0].type.lanes
    pitch = lanes // each
    while pitch >= 2 * channels and len(sums) > 1:
        order = [lane for lane in range(2 * lanes) if lane % pitch < pitch // 2]
        sums, pitch = [code.shuffle(first, order, second) for first, second in in_pairs(sums)], pitch // 2
    each = lanes // pitch
    order = [min(lane // channels, each - 1) * pitch + lane % channels for lane in range(lanes)]
    return [
        Sum(code.shuffle(value, order), 0, x, 0, min(each, pixels - x))
        for value, x in zip(sums, range(0, pixels, each), strict=True)
    ]

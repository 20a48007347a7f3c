"""Chooses a dense convolution's register tile, by a model of the cycles that each would take."""

from __future__ import annotations

import math
from dataclasses import dataclass

from litekiln.kernels.cpu.contraction.convolution import Convolution

_DOT_LATENCY = 4
_MOST_PLANES = 12
_MOST_PIXELS = 24


@dataclass(frozen=True)
class Tile:
    pixels: int
    planes: int


def pieces(extent: int, size: int) -> list[tuple[int, int]]:
    """(size, how many) of the whole pieces and of the remainder."""
    whole, rest = divmod(extent, size)
    return [(length, count) for length, count in ((size, whole), (rest, 1)) if length and count]


def choose_tile(convolution: Convolution, planes: range, width: int, units: int) -> Tile:
    depth, registers = len(planes) // convolution.contract.groups, convolution.target.registers
    if convolution.is_thin(planes) and not convolution.target.is_neon:
        registers -= registers // 4 + 2  # a step holds several vectors of weights
    candidates = [
        Tile(pixels, count)
        for count in range(1, min(depth, _MOST_PLANES) + 1)
        for pixels in range(1, min(width, _MOST_PIXELS) + 1)
        if registers_for(convolution, Tile(pixels, count)) <= registers
    ]
    together = 1 << max(convolution.lanes // convolution.channels_in(planes), 1).bit_length() - 1

    def cost(tile: Tile) -> float:
        return _cost(convolution, tile, width, depth, units) * (1.05 if tile.pixels % together else 1)

    return min(candidates, key=cost)


def registers_for(convolution: Convolution, tile: Tile, span: int = 1) -> int:
    target, dot = convolution.target, convolution.dot
    sums = tile.pixels * tile.planes
    if convolution.has_matrices and tile.pixels > 1:
        pairs = -(-tile.pixels // 2)
        return 2 * pairs * tile.planes + pairs + 6
    if target.is_neon:  # the inputs stay in registers, and are multiplied lane by lane
        weights = -(-tile.planes * dot.depth * dot.weights.size // 4)
        unit_bytes = 2 if dot.adds_in_words else dot.depth * dot.inputs.size
        alignments = unit_bytes // math.gcd(unit_bytes, convolution.pixel_bytes)
        inputs = min(-(-tile.pixels * convolution.pixel_bytes // 16) * alignments, tile.pixels)
        return sums + weights + inputs + (tile.planes + 3 if dot.adds_in_words else 1)
    is_two_instructions = not (dot.accumulates or (dot.inputs.is_float and target.has_fused_multiply_add))
    return sums + (tile.planes * span if tile.pixels > 1 else 1) + 1 + is_two_instructions


def _cost(convolution: Convolution, tile: Tile, width: int, planes: int, units: int) -> float:
    shapes = [
        (Tile(pixels, count), across * deep)
        for pixels, across in pieces(width, tile.pixels)
        for count, deep in pieces(planes, tile.planes)
    ]
    cycles = sum(_cycles(convolution, shape, units) * count for shape, count in shapes)
    # Code costs compile time and instruction cache, which settles near ties.
    return cycles * (1 + 0.0006 * sum(shape.pixels * shape.planes for shape, _ in shapes))


def _cycles(convolution: Convolution, tile: Tile, units: int) -> float:
    sums, output = tile.pixels * tile.planes, convolution.contract.output
    loads = tile.planes + tile.pixels / (4 if convolution.target.is_neon else 1) + 1
    step = max(sums / 2, loads / 2, _DOT_LATENCY) + 0.06 * loads + 0.2
    if convolution.dot.adds_in_words:
        step += 1.5 * max(tile.planes, _DOT_LATENCY) * tile.pixels + tile.pixels
    elif convolution.has_matrices and tile.pixels > 1:
        step = -(-tile.pixels // 2) * (tile.planes + 0.5) / 2 + 0.06 * loads + 0.2
    together = 4 // min(output.dtype.size, 4)
    if convolution.workshop.memory.is_blocked(output):
        stores = tile.planes * -(-tile.pixels // together) * together
    else:
        stores = sums
    return units * step + 0.5 * sums + 0.7 * stores + 12

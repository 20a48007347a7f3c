"""Microkernels: the innermost loop of every dense product.

A *tile* is the sums that stay in registers: one vector for each of a few pixels and planes of channels.
A *unit* is the `depth` neighbouring inputs that one dot product takes. A *round* of the tile's loop adds
a few units, its *span*, into every sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from litekiln.graph.extents import split_constant
from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.targets.instructions import dot_product, unit_type
from litekiln.kernels.cpu.targets.target import Dot, Target
from litekiln.kernels.llvm.function import Function
from litekiln.kernels.llvm.values import F16, F32, I1, Value, literal_vector, zero

# The cycle model is that of current x86 and Cortex-A7x cores, as their optimisation guides give it.
DOTS_PER_CYCLE = 2
LOADS_PER_CYCLE = 2
DOT_LATENCY = 4
# These two only settle ties, in favour of the tile with fewer loads and fewer rounds.
_CYCLES_PER_LOAD = 0.06
_CYCLES_PER_ROUND = 0.2
_STREAM_SPACING = 2**40
_LARGEST_UNROLLED_TILE = 12  # sums; a larger tile has work enough in one unit


class Tile(NamedTuple):
    pixels: int
    planes: int

    @property
    def sum_count(self) -> int:
        return self.pixels * self.planes


class Product(NamedTuple):
    """One unit of one pixel, which meets the weights of every plane."""

    offset: int  # of its inputs, as `Round.place` numbers it
    unit: int
    pixel: int


@dataclass(frozen=True)
class Round:
    """Where one round of a tile's loop finds its operands. All distances are in bytes."""

    tile: Tile
    units: tuple[int, ...]  # where each unit of the first pixel's inputs is
    pixel_bytes: int
    vector_bytes: int  # of the weights of one plane for one unit
    panel: int  # how many planes have their weights for a unit side by side
    panel_bytes: int = 0  # between panels, if the tile has several
    _streams: dict[int, int] = field(default_factory=dict)  # numbers for the varying parts of distances

    @property
    def products(self) -> list[Product]:
        return [
            Product(self.place(start + pixel * self.pixel_bytes), unit, pixel)
            for unit, start in enumerate(self.units)
            for pixel in range(self.tile.pixels)
        ]

    def place(self, distance: int) -> int:
        """A plain number for a distance that may be an Extent. Only true neighbours get neighbouring ones."""
        varying, number = split_constant(distance)
        return self._streams.setdefault(varying, len(self._streams)) * _STREAM_SPACING + number

    def address(self, code: Function, pointer: Value, place: int) -> Value:
        stream = (place + _STREAM_SPACING // 2) // _STREAM_SPACING
        return code.offset(pointer, list(self._streams)[stream] + place - stream * _STREAM_SPACING)

    def weight_offsets(self, unit: int, together: int = 1) -> list[int]:
        """Where a unit's weights are, for each plane, if each plane keeps `together` units in one piece."""
        start = unit * self.panel * self.vector_bytes
        return [
            start + plane // self.panel * self.panel_bytes + plane % self.panel * together * self.vector_bytes
            for plane in range(self.tile.planes)
        ]


@dataclass(frozen=True)
class Microkernel:
    """Broadcasts each unit of inputs from memory, as x86 does. Subclasses replace what differs."""

    target: Target
    dot: Dot
    stores_halves: bool = False  # float weights are kept in 16 bits, and widened as they are loaded

    spans: ClassVar[tuple[int, ...]] = (4, 3, 2, 1)  # those that it can run, the best first
    broadcasts: ClassVar[bool] = True  # then pixels can share the inputs of neighbouring taps
    has_lane_dot: ClassVar[bool] = True  # `dot_product` works on any two vectors, as depthwise layers need
    can_spread: ClassVar[bool] = True

    @property
    def pixels_per_vector(self) -> int:
        """Of the sums, after the loop."""
        return 1

    @property
    def vector_bytes(self) -> int:
        """Of the weights of one plane for one unit."""
        weight_bytes = 2 if self.stores_halves else self.dot.weights.size
        return self.target.lanes * self.dot.depth * weight_bytes

    def round_bytes(self, span: int) -> int:
        """Of the weights of one plane for one round."""
        return self.vector_bytes * span

    def arranged(self, weights: Array) -> Array:
        """Whole units as [rounds, span, channels], put in the order in which `emit` reads their bytes."""
        return weights.view(np.float32).astype(np.float16) if self.stores_halves else weights

    def registers(self, tile: Tile, pixel_bytes: int, held_units: int = 1) -> int:
        """How many are live in the loop, if it holds the weights of `held_units` at once."""
        is_fused = self.dot.accumulates or (self.dot.inputs.is_float and self.target.has_fused_multiply_add)
        weights = tile.planes * held_units if tile.pixels > 1 else 1
        return tile.sum_count + weights + (1 if is_fused else 2)

    def cycles(self, tile: Tile) -> float:
        """For one unit of the whole tile."""
        busy = max(tile.sum_count / DOTS_PER_CYCLE, self._loads(tile) / LOADS_PER_CYCLE, DOT_LATENCY)
        return busy + self._overhead(tile)

    def _loads(self, tile: Tile) -> float:
        return tile.planes + tile.pixels + 1

    def _overhead(self, tile: Tile) -> float:
        return _CYCLES_PER_LOAD * self._loads(tile) + _CYCLES_PER_ROUND

    def span_for(self, tile: Tile, stored_span: int, shares_inputs: bool) -> int:
        """The units in a round. It divides `stored_span`, which the weights were packed for."""
        if shares_inputs:
            is_worth_it = self.registers(tile, 0, stored_span) <= self.target.registers
        else:
            has_room = self.registers(tile, 0) < self.target.registers
            is_worth_it = has_room and tile.sum_count <= _LARGEST_UNROLLED_TILE
        return stored_span if is_worth_it else 1

    def enter(self, code: Function, tile: Tile, sums: list[Value]) -> list[Value]:
        """What the loop carries, given the sums of each pixel's planes in turn."""
        return sums

    def leave(self, code: Function, tile: Tile, carried: list[Value]) -> list[Value]:
        """The sums of each pixel's planes in turn, given what the loop carried."""
        return carried

    def emit(self, code: Function, round_: Round, sums: list[Value], inputs: Value, weights: Value) -> None:
        """Emit one round, which updates `sums`."""
        unit, products = unit_type(self.dot), round_.products
        if len({product.offset for product in products}) < len(products):
            products.sort()  # pixels share inputs, so finish with each input at once
        for product in products:
            vectors = [self._weights(code, weights, offset) for offset in round_.weight_offsets(product.unit)]
            repeated = code.splat(
                code.load_fixed(unit, round_.address(code, inputs, product.offset)), self.target.lanes
            )
            self._accumulate(code, sums, product.pixel, repeated, vectors)

    def _weights(self, code: Function, weights: Value, offset: int) -> Value:
        if self.stores_halves:
            return code.convert("fpext", code.load_fixed(F16.vector(self.target.lanes), weights, offset), F32)
        return code.load_fixed(unit_type(self.dot).vector(self.target.lanes), weights, offset)

    def _accumulate(
        self, code: Function, sums: list[Value], pixel: int, inputs: Value, weights: Sequence[Value]
    ) -> None:
        for cell, vector in enumerate(weights, pixel * len(weights)):
            sums[cell] = dot_product(code, self.target, self.dot, sums[cell], inputs, vector)


@dataclass(frozen=True)
class SpreadMicrokernel(Microkernel):
    """For a thin plane: each channel takes `ways` neighbouring lanes, with one unit in each.

    The units of a round are one run of memory. The lanes are added up at the end, which leaves several
    pixels in each vector of the epilogue.
    """

    ways: int = 2

    @property
    def pixels_per_vector(self) -> int:
        return self.ways

    def round_bytes(self, span: int) -> int:
        return self.vector_bytes * ceil_divide(span, self.ways)

    def arranged(self, weights: Array) -> Array:
        rounds, span, lanes = weights.shape
        used = np.pad(weights[..., : lanes // self.ways], [(0, 0), (0, -span % self.ways), (0, 0)])
        return used.reshape(rounds, -1, self.ways, lanes // self.ways).swapaxes(2, 3)

    def registers(self, tile: Tile, pixel_bytes: int, held_units: int = 1) -> int:
        held_weights = self.target.registers // 4 + 2  # a round holds several vectors of them
        return super().registers(tile, pixel_bytes) + held_weights

    def span_for(self, tile: Tile, stored_span: int, shares_inputs: bool) -> int:
        return stored_span

    def enter(self, code: Function, tile: Tile, sums: list[Value]) -> list[Value]:
        lanes = self.target.lanes
        order = [lanes if lane % self.ways else lane // self.ways for lane in range(lanes)]
        return [code.shuffle(start, order, zero(start.type)) for start in sums]

    def leave(self, code: Function, tile: Tile, carried: list[Value]) -> list[Value]:
        for _ in range(self.ways.bit_length() - 1):
            carried = add_neighbours(code, carried)
        return carried

    def emit(self, code: Function, round_: Round, sums: list[Value], inputs: Value, weights: Value) -> None:
        unit = unit_type(self.dot)
        order = [lane % self.ways for lane in range(self.target.lanes)]
        # Neighbouring pixels may share inputs, so finish with each input at once.
        for product in sorted(product for product in round_.products if product.unit % self.ways == 0):
            repeated = code.shuffle(
                code.load_fixed(unit.vector(self.ways), round_.address(code, inputs, product.offset)), order
            )
            live = len(round_.units) - product.unit
            if live < self.ways and unit.is_float:  # a NaN may follow the run
                is_live = literal_vector(I1, [way < live for way in order])
                repeated = code.select(is_live, repeated, zero(repeated.type))
            vector = self._weights(code, weights, product.unit // self.ways * round_.vector_bytes)
            self._accumulate(code, sums, product.pixel, repeated, [vector])


def in_pairs(values: Sequence[Value]) -> list[tuple[Value, Value]]:
    """Neighbours, two by two. An odd last one is paired with itself."""
    return list(zip(values[::2], [*values[1::2], values[-1]], strict=False))


def add_neighbours(code: Function, vectors: Sequence[Value]) -> list[Value]:
    """Half as many vectors, which hold the sum of each two neighbouring lanes, in order."""
    opcode = "fadd" if vectors[0].type.is_float else "add"
    return [code.binary(opcode, *code.unzip(*pair)) for pair in in_pairs(vectors)]

"""NEON's microkernels. A register holds several units of inputs, and an instruction picks one by its lane."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.targets.instructions import unit_type
from litekiln.kernels.cpu.targets.microkernels import DOT_LATENCY, DOTS_PER_CYCLE, Microkernel, Round, Tile
from litekiln.kernels.llvm.function import Function
from litekiln.kernels.llvm.values import I8, I16, I32, Type, Value, poison

_REGISTER_BYTES = 16


class LaneMicrokernel(Microkernel):
    """`fmla`, `sdot` or `smlal`, by element."""

    broadcasts = False

    def registers(self, tile: Tile, pixel_bytes: int, held_units: int = 1) -> int:
        unit_bytes = self.dot.depth * self.dot.inputs.size
        weights = ceil_divide(tile.planes * unit_bytes * self.target.lanes, _REGISTER_BYTES)
        return tile.sum_count + weights + _input_registers(tile, pixel_bytes, unit_bytes) + 1

    def _loads(self, tile: Tile) -> float:
        return tile.planes + tile.pixels / self.target.lanes + 1

    def span_for(self, tile: Tile, stored_span: int, shares_inputs: bool) -> int:
        return stored_span

    def emit(self, code: Function, round_: Round, sums: list[Value], inputs: Value, weights: Value) -> None:
        unit, lanes = unit_type(self.dot), self.target.lanes
        input_reader = _LaneReader(
            code, round_, inputs, [product.offset for product in round_.products], unit
        )
        places = [
            list(map(round_.place, round_.weight_offsets(number))) for number in range(len(round_.units))
        ]
        weight_reader = _LaneReader(code, round_, weights, itertools.chain(*places), unit)
        for product in round_.products:
            if self.stores_halves:
                vectors = [
                    self._weights(code, weights, offset) for offset in round_.weight_offsets(product.unit)
                ]
            else:
                vectors = [weight_reader.run(place, lanes) for place in places[product.unit]]
            self._accumulate(code, sums, product.pixel, input_reader.repeated(product.offset, lanes), vectors)


class PairwiseMicrokernel(LaneMicrokernel):
    """Armv8.0's bytes: `smull`, `smlal2` and `sadalp`. Two products are first added in 16 bits.

    A pixel's planes go through each of the three instructions together, as in-order cores need.
    """

    spans = (2, 3, 1)
    has_lane_dot = False
    can_spread = False

    def arranged(self, weights: Array) -> Array:
        return weights.view(np.uint16).reshape(len(weights), -1, 4, 2).swapaxes(2, 3)

    def registers(self, tile: Tile, pixel_bytes: int, held_units: int = 1) -> int:
        partial_sums = tile.planes + 3  # and the pairs of inputs, repeated
        return tile.sum_count + tile.planes + _input_registers(tile, pixel_bytes, 2) + partial_sums

    def cycles(self, tile: Tile) -> float:
        further_instructions = 3 / DOTS_PER_CYCLE * max(tile.planes, DOT_LATENCY) + 1
        return super().cycles(tile) + further_instructions * tile.pixels

    def emit(self, code: Function, round_: Round, sums: list[Value], inputs: Value, weights: Value) -> None:
        products = round_.products
        halves = [product.offset + half for product in products for half in (0, 2)]
        reader = _LaneReader(code, round_, inputs, halves, I16)

        def pairs_at(offset: int) -> list[Value]:
            return _pinned(code, [reader.repeated(offset, 4), reader.repeated(offset + 2, 8)])

        def vectors_of(unit: int) -> list[Value]:
            return [code.load(I32.vector(4), weights, offset) for offset in round_.weight_offsets(unit)]

        vectors, pairs = vectors_of(0), pairs_at(products[0].offset)
        for product, following in itertools.zip_longest(products, products[1:]):
            partial_sums = _pair_sums(code, vectors, *pairs)
            if following is not None:  # its loads overlap the additions below
                vectors = vectors if following.unit == product.unit else vectors_of(following.unit)
                pairs = pairs_at(following.offset)
            for cell, partial in enumerate(partial_sums, product.pixel * round_.tile.planes):
                name = "aarch64.neon.saddlp.v4i32.v8i16"
                wide = code.intrinsic(name, sums[cell].type, code.pinned(partial, "w"))
                sums[cell] = code.pinned(code.binary("add", sums[cell], wide), "w")


def _pinned(code: Function, values: Iterable[Value]) -> list[Value]:
    return [code.pinned(value, "w") for value in values]


def _pair_sums(code: Function, weights: list[Value], low: Value, high: Value) -> list[Value]:
    """Each vector's low half times one pair of inputs, plus its high half times the other, in 16 bits."""

    def product(vector: Value, pair: Value, lanes: range) -> Value:
        operands = (code.shuffle(code.reinterpret(part, I8), lanes) for part in (vector, pair))
        return code.intrinsic("aarch64.neon.smull.v8i16", I16.vector(8), *operands)

    firsts = _pinned(code, (product(vector, low, range(8)) for vector in weights))
    high = code.pinned(high, "w")
    both = zip(firsts, weights, strict=True)
    return _pinned(code, (code.binary("add", first, product(own, high, range(8, 16))) for first, own in both))


class MatrixMicrokernel(LaneMicrokernel):
    """`smmla`, which takes two units of two pixels, and keeps two channels of both in one register."""

    spans = (4, 2)
    _OPERAND_REGISTERS = 6  # for the weights, and for inputs on their way to being paired

    def arranged(self, weights: Array) -> Array:
        return weights.reshape(len(weights), -1, 2, weights.shape[2]).swapaxes(2, 3)

    def registers(self, tile: Tile, pixel_bytes: int, held_units: int = 1) -> int:
        pairs = ceil_divide(tile.pixels, 2)
        return 2 * pairs * tile.planes + pairs + self._OPERAND_REGISTERS

    def cycles(self, tile: Tile) -> float:
        instructions = ceil_divide(tile.pixels, 2) * (tile.planes + 0.5)  # pairing takes one for two units
        return max(instructions / DOTS_PER_CYCLE, DOT_LATENCY / 2) + self._overhead(tile)

    def enter(self, code: Function, tile: Tile, sums: list[Value]) -> list[Value]:
        if tile.pixels % 2:  # pixels go in pairs, so repeat the last one
            sums = sums + sums[-tile.planes :]
        return _swap_quarters(code, sums, tile.planes)

    def leave(self, code: Function, tile: Tile, carried: list[Value]) -> list[Value]:
        return _swap_quarters(code, carried, tile.planes)[: tile.sum_count]

    def emit(self, code: Function, round_: Round, sums: list[Value], inputs: Value, weights: Value) -> None:
        pixels, planes = round_.tile
        reader = _LaneReader(code, round_, inputs, [product.offset for product in round_.products], I32)
        for unit, plane, half, pixel in itertools.product(
            range(0, len(round_.units), 2), range(planes), range(2), range(0, pixels, 2)
        ):
            pair, starts = (pixel, min(pixel + 1, pixels - 1)), round_.units[unit : unit + 2]
            rows = reader.picked(
                [round_.place(start + row * round_.pixel_bytes) for row in pair for start in starts]
            )
            offset = round_.weight_offsets(unit, together=2)[plane] + half * _REGISTER_BYTES
            operands = code.reinterpret(rows, I8), code.load_fixed(I8.vector(16), weights, offset)
            cell = (pixel + half) * planes + plane
            name = "aarch64.neon.smmla.v4i32.v16i8"
            sums[cell] = code.intrinsic(name, sums[cell].type, sums[cell], *operands)


def _swap_quarters(code: Function, sums: list[Value], planes: int) -> list[Value]:
    """Trade one pixel's last two channels for the next pixel's first two. Doing it twice undoes it."""
    result = list(sums)
    for first in range(0, len(sums), 2 * planes):
        for cell in range(first, first + planes):
            upper, lower = sums[cell], sums[cell + planes]
            result[cell] = code.shuffle(upper, (0, 1, 4, 5), lower)
            result[cell + planes] = code.shuffle(upper, (2, 3, 6, 7), lower)
    return result


def _input_registers(tile: Tile, pixel_bytes: int, lane_bytes: int) -> int:
    """Pixels that lie close together share registers, unless their units straddle lanes."""
    alignments = lane_bytes // math.gcd(lane_bytes, pixel_bytes)
    return min(ceil_divide(tile.pixels * pixel_bytes, _REGISTER_BYTES) * alignments, tile.pixels)


class _LaneReader:
    """Loads the units at some offsets into as few registers as hold them."""

    def __init__(
        self, code: Function, round_: Round, pointer: Value, offsets: Iterable[int], unit: Type
    ) -> None:
        self._code, self._pointer, self._unit, self._size = code, pointer, unit, unit.bits // 8
        self._round = round_
        self._starts: dict[int, int] = {}  # of the register that holds each offset
        for offset in sorted(set(offsets)):
            if offset not in self._starts:
                self._starts |= dict.fromkeys(range(offset, offset + _REGISTER_BYTES, self._size), offset)

    def _locate(self, offset: int) -> tuple[Value, int]:
        """The register that holds `offset`, and its lane there."""
        start, kind = self._starts[offset], self._unit.vector(_REGISTER_BYTES // self._size)
        address = self._round.address(self._code, self._pointer, start)
        return self._code.load_fixed(kind, address), (offset - start) // self._size

    def repeated(self, offset: int, lanes: int) -> Value:
        register, lane = self._locate(offset)
        return self._code.shuffle(register, [lane] * lanes)

    def run(self, offset: int, lanes: int) -> Value:
        register, lane = self._locate(offset)
        return self._code.shuffle(register, range(lane, lane + lanes))

    def picked(self, offsets: Sequence[int]) -> Value:
        """A vector of the units at these offsets."""
        result = poison(self._unit.vector(len(offsets)))
        for lane, offset in enumerate(offsets):
            result = self._code.insert(result, self._code.extract(*self._locate(offset)), lane)
        return result

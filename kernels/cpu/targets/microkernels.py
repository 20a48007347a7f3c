"""One step of a register tile: the innermost loop of every dense product, on every instruction set."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.targets.catalogue import Dot, Target
from litekiln.kernels.cpu.targets.instructions import dot_product, unit_type
from litekiln.kernels.llvm.function import Function
from litekiln.kernels.llvm.values import F16, F32, I8, I16, I32, Type, Value, poison


@dataclass(frozen=True)
class TileStep:
    """Adds a few units into pixels x planes sums. All distances are in bytes."""

    target: Target
    dot: Dot
    planes: int
    units: tuple[int, ...]  # where each unit of the first pixel's inputs is
    pixel_bytes: int
    unit_bytes: int  # between the weights of one unit and of the next
    plane_bytes: int
    ways: int = 1  # how many pixels a vector holds after the loop

    @property
    def weight_bytes(self) -> int:
        """How far a step moves through the weights."""
        return self.unit_bytes * len(self.units)

    def entering(self, code: Function, sums: list[Value]) -> list[Value]:
        """From a vector for each pixel and plane to what the loop carries."""
        return sums

    def leaving(self, code: Function, sums: list[Value]) -> list[Value]:
        return sums

    def emit(self, code: Function, sums: list[Value], inputs: Value, weights: Value) -> None:
        """Updates `sums`, which lists the planes of each pixel in turn."""
        target, planes = self.target, self.planes
        work = self._work(len(sums) // planes)
        offsets = {offset for offset, _, _ in work}
        input_reader = _Reader(code, inputs, offsets, unit_type(self.dot), target.is_neon)
        weight_reader = _Reader(code, weights, set(self._places), unit_type(self.dot), target.is_neon)
        is_shared = len(offsets) < len(work) and not target.is_neon  # then finish with each input at once
        for offset, unit, pixel in sorted(work) if is_shared else work:
            vectors = [
                self._weights(weight_reader, place)
                for place in self._places[unit * planes : (unit + 1) * planes]
            ]
            repeated = input_reader.repeated(offset, target.lanes)
            for cell, vector in enumerate(vectors, pixel * planes):
                sums[cell] = dot_product(code, target, self.dot, sums[cell], repeated, vector)

    def _weights(self, reader: _Reader, place: int) -> Value:
        return reader.run(place, self.target.lanes)

    def _work(self, pixels: int) -> list[tuple[int, int, int]]:
        """(where its inputs are, unit, pixel)"""
        return [
            (start + pixel * self.pixel_bytes, unit, pixel)
            for unit, start in enumerate(self.units)
            for pixel in range(pixels)
        ]

    @cached_property
    def _places(self) -> list[int]:
        """Of the weights of each unit's planes in turn."""
        return [
            unit * self.unit_bytes + plane * self.plane_bytes
            for unit in range(len(self.units))
            for plane in range(self.planes)
        ]

    @staticmethod
    def arranged(weights: Array, ways: int) -> Array:
        """[steps, units, channels] of whole units, in the order in which `emit` reads their bytes."""
        return weights


class WordStep(TileStep):
    """Armv8.0's byte dot product: each half of the weights meets a pair of inputs, in 16 bits.

    A pixel's planes go through each of the three instructions together, as in-order cores need.
    """

    def emit(self, code: Function, sums: list[Value], inputs: Value, weights: Value) -> None:
        work, planes = self._work(len(sums) // self.planes), self.planes
        reader = _Reader(code, inputs, {offset + half for offset, _, _ in work for half in (0, 2)}, I16, True)

        def pinned(values: Iterable[Value]) -> list[Value]:
            return [code.pinned(value, "w") for value in values]

        def pairs_at(offset: int) -> list[Value]:
            return pinned([reader.repeated(offset, 4), reader.repeated(offset + 2, 8)])

        def product(vector: Value, pair: Value, half: int) -> Value:
            lanes = range(8 * half, 8 * half + 8)
            operands = (code.shuffle(code.reinterpret(part, I8), lanes) for part in (vector, pair))
            return code.intrinsic("aarch64.neon.smull.v8i16", I16.vector(8), *operands)

        def vectors_of(unit: int) -> list[Value]:
            places = self._places[unit * planes : (unit + 1) * planes]
            return [code.load(I32.vector(4), weights, place) for place in places]

        vectors, pairs = vectors_of(0), pairs_at(work[0][0])
        for (_, unit, pixel), (following, next_unit, _) in zip(work, [*work[1:], work[-1]], strict=True):
            words = pinned(product(vector, pairs[0], 0) for vector in vectors)
            high = code.pinned(pairs[1], "w")
            words = pinned(
                code.binary("add", word, product(vector, high, 1))
                for word, vector in zip(words, vectors, strict=True)
            )
            if (unit, pixel) != work[-1][1:]:
                vectors, pairs = vectors if next_unit == unit else vectors_of(next_unit), pairs_at(following)
            for cell, word in enumerate(words, pixel * planes):
                wide = code.intrinsic(
                    "aarch64.neon.saddlp.v4i32.v8i16", sums[cell].type, code.pinned(word, "w")
                )
                sums[cell] = code.pinned(code.binary("add", sums[cell], wide), "w")

    @staticmethod
    def arranged(weights: Array, ways: int) -> Array:
        halves = weights.view(np.uint16).reshape(len(weights), -1, 4, 2)
        return np.ascontiguousarray(halves.swapaxes(2, 3))


class MatrixStep(TileStep):
    """For `smmla`, which takes two units of two pixels, and keeps two channels of both in one register."""

    def entering(self, code: Function, sums: list[Value]) -> list[Value]:
        planes = self.planes
        result = sums + sums[-planes:] * (len(sums) // planes % 2)
        for first in range(0, len(result), 2 * planes):
            for cell in range(first, first + planes):
                upper, lower = result[cell], result[cell + planes]
                result[cell] = code.shuffle(upper, (0, 1, 4, 5), lower)
                result[cell + planes] = code.shuffle(upper, (2, 3, 6, 7), lower)
        return result

    leaving = entering

    def emit(self, code: Function, sums: list[Value], inputs: Value, weights: Value) -> None:
        pixels, planes = len(sums) // self.planes, self.planes
        reader = _Reader(code, inputs, {offset for offset, _, _ in self._work(pixels)}, I32, True)
        for unit, plane, half, pixel in itertools.product(
            range(0, len(self.units), 2), range(planes), range(2), range(0, pixels, 2)
        ):
            starts = [start + pixel * self.pixel_bytes for start in self.units[unit : unit + 2]]
            rows = reader.picked([start + row * self.pixel_bytes for row in (0, 1) for start in starts])
            columns = code.load_fixed(I8.vector(16), weights, unit * self.unit_bytes + 32 * plane + 16 * half)
            cell = (pixel + half) * planes + plane
            sums[cell] = code.intrinsic(
                "aarch64.neon.smmla.v4i32.v16i8",
                sums[cell].type,
                sums[cell],
                code.reinterpret(rows, I8),
                columns,
            )

    @staticmethod
    def arranged(weights: Array, ways: int) -> Array:
        return np.ascontiguousarray(weights.reshape(len(weights), -1, 2, weights.shape[2]).swapaxes(2, 3))


class HalfStep(TileStep):
    """Float weights are kept in 16 bits, and widened as they are loaded."""

    @property
    def weight_bytes(self) -> int:
        return super().weight_bytes // 2

    def _weights(self, reader: _Reader, place: int) -> Value:
        return reader.widened(place // 2, self.target.lanes)

    @staticmethod
    def arranged(weights: Array, ways: int) -> Array:
        return weights.view(np.float32).astype(np.float16)


class _Reader:
    """Loads units. On NEON one register holds several, and an instruction picks the one that it needs."""

    def __init__(self, code: Function, pointer: Value, offsets: set[int], unit: Type, by_lane: bool) -> None:
        self._code, self._pointer, self._unit, self._size = code, pointer, unit, unit.bits // 8
        self._starts: dict[int, int] = {}  # of the register that holds each offset
        for offset in sorted(offsets) if by_lane else ():
            if offset not in self._starts:
                self._starts |= dict.fromkeys(range(offset, offset + 16, self._size), offset)

    def _register(self, offset: int) -> tuple[Value, int]:
        """And the lane."""
        start = self._starts[offset]
        register = self._code.load_fixed(self._unit.vector(16 // self._size), self._pointer, start)
        return register, (offset - start) // self._size

    def repeated(self, offset: int, lanes: int) -> Value:
        if not self._starts:
            return self._code.splat(self._code.load_fixed(self._unit, self._pointer, offset), lanes)
        register, lane = self._register(offset)
        return self._code.shuffle(register, [lane] * lanes)

    def run(self, offset: int, lanes: int) -> Value:
        if not self._starts:
            return self._code.load_fixed(self._unit.vector(lanes), self._pointer, offset)
        register, lane = self._register(offset)
        return self._code.shuffle(register, range(lane, lane + lanes))

    def widened(self, offset: int, lanes: int) -> Value:
        return self._code.convert(
            "fpext", self._code.load_fixed(F16.vector(lanes), self._pointer, offset), F32
        )

    def picked(self, offsets: Sequence[int]) -> Value:
        """A vector of these units."""
        result = poison(self._unit.vector(len(offsets)))
        for lane, offset in enumerate(offsets):
            result = self._code.insert(result, self._code.extract(*self._register(offset)), lane)
        return result

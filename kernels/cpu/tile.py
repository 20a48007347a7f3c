"""One step of a register tile: the innermost loop of every dense product, on every instruction set."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from litekiln.kernels.cpu.instructions import dot_product, unit_type
from litekiln.kernels.cpu.targets import Dot, Target
from litekiln.kernels.native.function import Function
from litekiln.kernels.native.values import Type, Value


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

    def emit(self, code: Function, sums: list[Value], inputs: Value, weights: Value) -> None:
        """Updates `sums`, which lists the planes of each pixel in turn."""
        target, planes = self.target, self.planes
        work = [
            (start + pixel * self.pixel_bytes, unit, pixel)
            for unit, start in enumerate(self.units)
            for pixel in range(len(sums) // planes)
        ]
        offsets = {offset for offset, _, _ in work}
        places = [
            unit * self.unit_bytes + plane * self.plane_bytes
            for unit in range(len(self.units))
            for plane in range(planes)
        ]
        input_reader = _Reader(code, inputs, offsets, unit_type(self.dot), target.is_neon)
        weight_reader = _Reader(code, weights, set(places), unit_type(self.dot), target.is_neon)
        is_shared = len(offsets) < len(work) and not target.is_neon  # then finish with each input at once
        for offset, unit, pixel in sorted(work) if is_shared else work:
            vectors = [
                weight_reader.run(place, target.lanes)
                for place in places[unit * planes : (unit + 1) * planes]
            ]
            repeated = input_reader.repeated(offset, target.lanes)
            for cell, vector in enumerate(vectors, pixel * planes):
                sums[cell] = dot_product(code, target, self.dot, sums[cell], repeated, vector)


class _Reader:
    """Loads units. On NEON one register holds several, and an instruction picks the one that it needs."""

    def __init__(self, code: Function, pointer: Value, offsets: set[int], unit: Type, by_lane: bool) -> None:
        self._code, self._pointer, self._unit, self._size = code, pointer, unit, unit.bits // 8
        sharers = Counter(offset // 16 for offset in offsets if by_lane and offset % self._size == 0)
        self._in_registers = {
            offset for offset in offsets if sharers[offset // 16] > 1 and offset % self._size == 0
        }

    def _from_register(self, offset: int, lanes: list[int]) -> Value:
        register = self._code.load_fixed(
            self._unit.vector(16 // self._size), self._pointer, offset // 16 * 16
        )
        return self._code.shuffle(register, [offset % 16 // self._size + lane for lane in lanes])

    def repeated(self, offset: int, lanes: int) -> Value:
        if offset in self._in_registers:
            return self._from_register(offset, [0] * lanes)
        return self._code.splat(self._code.load_fixed(self._unit, self._pointer, offset), lanes)

    def run(self, offset: int, lanes: int) -> Value:
        if offset in self._in_registers:
            return self._from_register(offset, list(range(lanes)))
        return self._code.load_fixed(self._unit.vector(lanes), self._pointer, offset)

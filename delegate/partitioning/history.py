"""Remembers which of the numbers that describe a partition's inputs have changed."""

from __future__ import annotations

import zlib
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from litekiln.graph.model import Graph
from litekiln.graph.tensor import DType
from litekiln.partitioning.variant import Inputs

MOST_SHAPE_ELEMENTS = 32  # a longer tensor that is computed from shapes is data, such as a mask
LEAST_TYPICAL_SIZE = 64  # of any axis but a batch: a sequence that starts short rarely stays so


class Part(IntEnum):
    AXIS = 0
    ELEMENT = 1  # of a shape value
    CONTENTS = 2  # of a shape value whose elements cannot be free sizes; its number is a checksum


class Place(NamedTuple):
    """Where a number lies in a partition's inputs."""

    tensor: int
    part: Part
    position: int


def numbers_of(graph: Graph, inputs: Inputs) -> dict[Place, int]:
    numbers: dict[Place, int] = {}
    for tensor, (shape, values) in inputs.items():
        numbers |= {Place(tensor, Part.AXIS, axis): extent for axis, extent in enumerate(shape)}
        if values is None:
            continue
        dtype = graph.tensors[tensor].info.dtype
        if dtype in (DType.INT32, DType.INT64) and len(values) <= MOST_SHAPE_ELEMENTS * dtype.size:
            elements = np.frombuffer(values, dtype.numpy).tolist()
            numbers |= {Place(tensor, Part.ELEMENT, at): element for at, element in enumerate(elements)}
        else:
            numbers[Place(tensor, Part.CONTENTS, 0)] = zlib.crc32(values)
    return numbers


class History:
    """The inputs that a partition has met, at one set of ranks. It only guides what is compiled."""

    def __init__(self, first: Inputs) -> None:
        self.first = first
        self.changed: set[Place] = set()
        self._largest: dict[Place, int] = {}

    def note(self, graph: Graph, inputs: Inputs) -> None:
        first, numbers = numbers_of(graph, self.first), numbers_of(graph, inputs)
        for place, number in numbers.items():
            before = first.get(place, number)
            self._largest[place] = max(number, self._largest.get(place, before))
            if number != before:
                self.changed.add(place)

    def typical(self, place: Place) -> int:
        """The size to tune for."""
        is_batch = place.position == 0 and (
            place.part is Part.ELEMENT or len(self.first[place.tensor].shape) > 1
        )
        return max(self._largest[place], 1 if is_batch else LEAST_TYPICAL_SIZE)


class Histories:
    """One for each set of ranks, as no program serves two."""

    def __init__(self) -> None:
        self._by_ranks: dict[tuple[tuple[int, int], ...], History] = {}

    def of(self, inputs: Inputs) -> History:
        ranks = tuple((tensor, len(known.shape)) for tensor, known in inputs.items())
        return self._by_ranks.setdefault(ranks, History(inputs))

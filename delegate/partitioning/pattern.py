"""A partition's inputs with free sizes in place of some of their numbers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from litekiln.graph.extents import LARGEST_FREE_SIZE, FreeSizes, Relation, bounds, is_fixed, value_at
from litekiln.graph.model import Graph
from litekiln.graph.tensor import Array
from litekiln.partitioning.history import Part, Place, numbers_of
from litekiln.partitioning.variant import Inputs
from litekiln.tflite.fast_invoke import KnownTensor

Groups = list[list[Place]]  # for each free size, the places that have it


class Pattern:
    """Each group of places shares a free size. The other numbers stay as they are in `example`.

    The shape values in `unknown` are read while the program runs, like any other input.
    """

    def __init__(
        self,
        graph: Graph,
        example: Inputs,
        groups: Groups,
        unknown: Collection[int],
        typical: Callable[[Place], int],
    ) -> None:
        self.groups, self.sizes = groups, FreeSizes()
        self._graph, self._example, self._unknown, self._typical = graph, example, unknown, typical
        self._numbers = _known_numbers(graph, example, unknown)
        for group in groups:
            size = self.sizes.add(self._numbers[group[0]], min(max(map(typical, group)), LARGEST_FREE_SIZE))
            self._numbers.update(dict.fromkeys(group, size))
        self.inputs = {tensor: self._known_tensor(tensor) for tensor in example}

    @staticmethod
    def freeing(
        graph: Graph, example: Inputs, places: Collection[Place], typical: Callable[[Place], int]
    ) -> Pattern:
        """With a free size at each of these places that can have one. An empty axis, for one, cannot."""
        unknown = {place.tensor for place in places if place.part is not Part.ELEMENT}
        numbers = _known_numbers(graph, example, unknown)
        free = [place for place in sorted(places) if 1 <= numbers.get(place, 0) <= LARGEST_FREE_SIZE]
        return Pattern(graph, example, [[place] for place in free], unknown, typical)

    @property
    def places(self) -> set[Place]:
        return {place for group in self.groups for place in group}

    def simplified(self) -> Pattern | None:
        """Without the free sizes that the guards so far fix, or equate to others. None if there are none."""
        groups = {number: list(group) for number, group in enumerate(self.groups)}
        owners = list(groups)
        for pair in self._equal_pairs():
            kept, joined = sorted(owners[number] for number in pair)
            if kept != joined:
                groups[kept] += groups.pop(joined)
                owners = [kept if owner == joined else owner for owner in owners]
        for number, size in enumerate(self.sizes.free):
            least, greatest = bounds(size)
            if least == greatest:
                groups.pop(owners[number], None)
        if len(groups) == len(self.groups):
            return None
        left = [sorted(group) for group in groups.values()]
        return Pattern(self._graph, self._example, left, self._unknown, self._typical)

    def sizes_in(self, inputs: Inputs) -> list[int] | None:
        """The values of the free sizes, if these inputs fit the pattern."""
        if any(len(inputs[tensor].shape) != len(known.shape) for tensor, known in self.inputs.items()):
            return None
        numbers = numbers_of(self._graph, inputs)
        if not self._numbers.keys() <= numbers.keys():
            return None
        sizes = [numbers[group[0]] for group in self.groups]
        if any(value_at(number, sizes) != numbers[place] for place, number in self._numbers.items()):
            return None
        checksummed = (place.tensor for place in self._numbers if place.part is Part.CONTENTS)
        return sizes if all(inputs[i].values == self._example[i].values for i in checksummed) else None

    def description(self) -> Sequence[object]:
        """For a cache key. It says nothing of the free sizes' current values."""
        return [(known.shape, _describe(known.values)) for known in self.inputs.values()]

    def _equal_pairs(self) -> Iterator[tuple[int, int]]:
        """The numbers of each two free sizes that a guard equates."""
        for extent, relation in self.sizes.guards:
            monomials, factors = list(extent.terms), list(extent.terms.values())
            if relation is Relation.ZERO and list(map(len, monomials)) == [1, 1] and sum(factors) == 0:
                (first,), (second,) = monomials
                if max(first, second) < len(self.groups):
                    yield first, second

    def _known_tensor(self, tensor: int) -> KnownTensor:
        (stored_shape, stored), dtype = self._example[tensor], self._graph.tensors[tensor].info.dtype
        shape = tuple(self._numbers[Place(tensor, Part.AXIS, axis)] for axis in range(len(stored_shape)))
        if stored is None or tensor in self._unknown:
            return KnownTensor(shape, dtype)
        values = np.frombuffer(stored, dtype.numpy)
        elements = [n for place, n in self._numbers.items() if place[:2] == (tensor, Part.ELEMENT)]
        if not is_fixed(*elements):
            values = np.array(elements, object)
        return KnownTensor(shape, dtype, values.reshape(shape))


def _known_numbers(graph: Graph, inputs: Inputs, unknown: Collection[int]) -> dict[Place, int]:
    numbers = numbers_of(graph, inputs).items()
    return {place: n for place, n in numbers if place.part is Part.AXIS or place.tensor not in unknown}


def _describe(values: Array | None) -> object:
    if values is None:
        return None
    return values.tolist() if values.dtype == object else values.tobytes()

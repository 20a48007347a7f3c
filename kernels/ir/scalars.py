"""Counters, bounds and conditions as expressions, seen through the small buffers that hold them."""

from __future__ import annotations

from collections.abc import Iterable

from litekiln.graph.extents import is_fixed
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.derived import known_values
from litekiln.kernels.ir.expression import USES_CHECK, Expr, as_index, constant, load
from litekiln.kernels.ir.indexing import flatten, unflatten
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Map, Primitive, View
from litekiln.kernels.ir.traversal import at_indices, rewrite, walk

_MOST_ELEMENTS = 8  # one for each axis of a tensor
_LARGEST_EXPRESSION = 64


class Scalars:
    """The elements of the small integer and bool buffers that some primitives write."""

    def __init__(self, primitives: Iterable[Primitive]) -> None:
        self._known: dict[Buffer, list[Expr]] = {}
        for primitive in primitives:
            if isinstance(primitive, Map | View) and _is_small(primitive.output):
                self._learn(primitive)

    def elements(self, buffer: Buffer) -> list[Expr]:
        """In row-major order. Those of a buffer that is not known are loads."""
        return [self._resolved(load(buffer, at)) for at in _positions(buffer)]

    def forwarded(self, primitive: Primitive) -> Primitive:
        """The primitive, computing each known element where it used to load it."""
        if self._known.keys().isdisjoint(primitive.reads):
            return primitive
        return primitive.rewritten(lambda root: rewrite(root, self._resolved))

    def _learn(self, primitive: Map | View) -> None:
        if isinstance(primitive, View):
            elements = self.elements(primitive.source)
        else:
            values = [at_indices(primitive.value, at) for at in _positions(primitive.output)]
            elements = [rewrite(value, self._resolved) for value in values]
        has_check = any(element.uses & USES_CHECK for element in elements)
        if not has_check and len(walk(*elements)) <= _LARGEST_EXPRESSION:
            self._known[primitive.output] = elements

    def _learn_from_sizes(self, buffer: Buffer) -> None:
        if (values := known_values(buffer)) is not None:
            self._known[buffer] = [constant(value, buffer.dtype) for value in values.reshape(-1).tolist()]

    def _resolved(self, part: Expr) -> Expr:
        if part.op is not Op.LOAD:
            return part
        if part.detail.derivation and part.detail not in self._known and _is_small(part.detail):
            self._learn_from_sizes(part.detail)
        if part.detail not in self._known:
            return part
        position = flatten(part.args, part.detail.shape)
        return self._known[part.detail][position.detail % part.detail.size] if position.is_constant else part


def _is_small(buffer: Buffer) -> bool:
    return not buffer.dtype.is_float and is_fixed(*buffer.shape) and 0 < buffer.size <= _MOST_ELEMENTS


def _positions(buffer: Buffer) -> list[tuple[Expr, ...]]:
    return [unflatten(as_index(position), buffer.shape) for position in range(buffer.size)]

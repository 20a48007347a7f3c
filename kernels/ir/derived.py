"""The values of buffers that depend only on free sizes and constants, as in shape arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from litekiln.graph.errors import ExecutionError, UnsupportedError
from litekiln.graph.extents import is_fixed
from litekiln.graph.tensor import Array
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.evaluate import evaluate_producer
from litekiln.kernels.ir.expression import Expr, as_index, load
from litekiln.kernels.ir.extent_forms import extent_of
from litekiln.kernels.ir.indexing import Indices, reshape_indices
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Map, Reduce, View
from litekiln.kernels.ir.specialise import Specialiser
from litekiln.kernels.ir.traversal import at_indices, rewrite, with_total

MOST_KNOWN_VALUES = 64


def known_values(buffer: Buffer) -> Array | None:
    """A constant's array, or for a small derived buffer an array of numbers and Extents. It fixes no size."""
    return buffer.value if buffer.is_constant else _elements(buffer, _number)


def general_values(buffer: Buffer) -> Array:
    """The array of a known buffer. An element that no Extent expresses fixes the sizes that it depends on."""

    def number_or_fixed(element: Expr) -> float | None:
        value = _number(element)
        return _number(Specialiser(int)(element)) if value is None else value

    values = _elements(buffer, number_or_fixed)
    return fixed_values(buffer) if values is None else values


def _number(element: Expr) -> float | None:
    return element.detail if element.is_constant else extent_of(element)


def _elements(buffer: Buffer, number: Callable[[Expr], Any]) -> Array | None:
    if buffer.derivation is None or not _is_small(buffer.shape):
        return None
    inliner = _Inliner()
    values = [number(inliner.element(buffer, point)) for point in _points(buffer.shape)]
    if any(value is None for value in values):
        return None
    return np.array(values, buffer.dtype.numpy if is_fixed(*values) else object).reshape(buffer.shape)


def fixed_values(buffer: Buffer) -> Array:
    """The array of a known buffer at the current sizes. Guards fix each size that it depends on."""
    if buffer.derivation is None:
        return buffer.value
    specialise = Specialiser(int)
    memory: dict[Buffer, Array] = {}

    def compute(derived: Buffer) -> None:
        if derived.derivation is not None and specialise(derived) not in memory:
            for source in derived.derivation.reads:
                compute(source)
            memory[specialise(derived)] = evaluate_producer(specialise(derived.derivation), memory)

    try:
        compute(buffer)
    except ExecutionError as error:
        raise UnsupportedError(f"the arithmetic on shapes fails: {error}") from error
    return memory[specialise(buffer)]


def _is_small(shape: Sequence[int]) -> bool:
    return is_fixed(*shape) and math.prod(shape) <= MOST_KNOWN_VALUES


def _points(shape: Sequence[int]) -> list[tuple[Expr, ...]]:
    return [tuple(map(as_index, point)) for point in itertools.product(*map(range, shape))]


class _Inliner:
    """Writes elements of derived buffers as expressions of sizes. What it cannot follow stays a load."""

    def __init__(self) -> None:
        self._elements: dict[Expr, Expr] = {}

    def element(self, buffer: Buffer, indices: Indices) -> Expr:
        return self._inlined(load(buffer, indices))

    def _inlined(self, part: Expr) -> Expr:
        if part.op is not Op.LOAD or part.detail.derivation is None:
            return part
        if part not in self._elements:
            definition = _definition(part.detail, part.args)
            self._elements[part] = part if definition is None else rewrite(definition, self._inlined)
        return self._elements[part]


def _definition(buffer: Buffer, indices: Indices) -> Expr | None:
    """An element of a derived buffer, in terms of the buffers that its primitive reads."""
    primitive = buffer.derivation
    if isinstance(primitive, View):
        return load(primitive.source, reshape_indices(indices, buffer.shape, primitive.source.shape))
    if isinstance(primitive, Map):
        return at_indices(primitive.value, indices)
    if isinstance(primitive, Reduce) and _is_small(primitive.extents) and not primitive.value.dtype.is_float:
        terms = [at_indices(primitive.value, (*indices, *point)) for point in _points(primitive.extents)]
        total = reduce(primitive.fold.combine, terms, primitive.fold.identity(primitive.value.dtype))
        return with_total(at_indices(primitive.epilogue, indices), total)
    return None

"""Rebuilding primitives with a number in place of each Extent."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from litekiln.graph.extents import Extent
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr, axis, constant, load
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.traversal import walk, with_args

Item = TypeVar("Item")


class Specialiser:
    """Copies primitives, buffers and tuples of them. Each buffer is copied once, and constants are kept."""

    def __init__(self, value_of: Callable[[int], int]) -> None:
        self._value_of = value_of
        self._buffers: dict[Buffer, Buffer] = {}

    def __call__(self, item: Item) -> Item:
        result: Any = item
        if isinstance(item, Extent):
            result = self._value_of(item)
        elif isinstance(item, Buffer):
            result = self._buffer(item)
        elif isinstance(item, Expr):
            result = self._expression(item)
        elif isinstance(item, tuple):
            result = tuple(map(self, item))
        elif is_dataclass(item) and not isinstance(item, type):
            result = replace(item, **{each.name: self(getattr(item, each.name)) for each in fields(item)})
        return result  # type: ignore[no-any-return]

    def _buffer(self, buffer: Buffer) -> Buffer:
        if buffer.is_constant and buffer.size:
            return buffer
        if buffer not in self._buffers:
            self._buffers[buffer] = replace(buffer, shape=self(buffer.shape), derivation=None)
        return self._buffers[buffer]

    def _expression(self, root: Expr) -> Expr:
        results: dict[Expr, Expr] = {}
        for part in walk(root):
            args = tuple(results[arg] for arg in part.args)
            if part.op is Op.AXIS:
                results[part] = axis(part.detail, self(part.extent))
            elif part.op is Op.SIZE:
                results[part] = constant(self(part.detail), part.dtype)
            elif part.op is Op.LOAD:
                results[part] = load(self._buffer(part.detail), args)
            else:
                results[part] = with_args(part, args)
        return results[root]

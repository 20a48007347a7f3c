"""Removing what nothing reads, and reading through views."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace

from litekiln.graph.extents import same_shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import USES_CHECK, Expr, load
from litekiln.kernels.ir.indexing import is_below, reshape_indices
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Primitive, Producer, View
from litekiln.kernels.ir.traversal import rewrite, walk


def has_check(primitive: Primitive) -> bool:
    return any(value.uses & USES_CHECK for value in primitive.expressions)


def drop_unused(primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    wanted, result = set(kept), []
    for primitive in reversed(primitives):
        if not isinstance(primitive, Producer) or primitive.output in wanted or has_check(primitive):
            wanted.update(primitive.reads)
            result.append(primitive)
    return result[::-1]


def redirect_loads(
    primitive: Primitive, buffers: Container[Buffer], rule: Callable[[Expr], Expr]
) -> Primitive:
    """Replace each load from one of `buffers` by `rule(load)`."""
    if not any(buffer in buffers for buffer in primitive.reads):
        return primitive

    def redirect(part: Expr) -> Expr:
        return rule(part) if part.op is Op.LOAD and part.detail in buffers else part

    return primitive.rewritten(lambda root: rewrite(root, redirect))


def count_divisions(*indices: Expr) -> int:
    return sum(part.op in (Op.FLOOR_DIVIDE, Op.MODULO) for part in walk(*indices))


def see_through_views(primitives: list[Primitive], kept: set[Buffer]) -> list[Primitive]:
    """Read a view's source instead, wherever that takes no more divisions. It lets fusion cross reshapes."""
    sources: dict[Buffer, Buffer] = {}
    alike: dict[Buffer, Buffer] = {}

    def from_source(part: Expr) -> Expr:
        source = sources[part.detail]
        indices = reshape_indices(part.args, part.detail.shape, source.shape)
        is_simple = count_divisions(*indices) <= count_divisions(*part.args)
        return load(source, indices) if is_simple and _is_in_range(part) else part

    result = []
    for primitive in primitives:
        if isinstance(primitive, View):
            source = sources[primitive.output] = sources.get(primitive.source, primitive.source)
            if same_shape(source.shape, primitive.output.shape):
                alike[primitive.output] = source
            primitive = replace(primitive, source=source)
        result.append(redirect_loads(primitive.rebound(alike), sources, from_source))
    return result


def _is_in_range(part: Expr) -> bool:
    pairs = zip(part.args, part.detail.shape, strict=True)
    return all(is_below(index, extent) for index, extent in pairs)

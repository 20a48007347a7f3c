"""Covers an extent with tiles, whose sizes must be known while compiling even if the extent is not."""

from __future__ import annotations

from collections.abc import Iterator

from litekiln.graph.extents import at_most, exact_quotient, is_fixed
from litekiln.graph.integers import ceil_divide, pieces
from litekiln.kernels.llvm.function import Function, Index


def cover(
    code: Function, extent: int, size: int, tail_size: int, tiles: tuple[Index, Index] | None = None
) -> Iterator[tuple[Index, int]]:
    """Yield (where it starts, its length) for each kind of tile, inside the loop that repeats it.

    `tiles` limits it to some of the `ceil_divide(extent, size)` tiles. If the extent is fixed, the last has
    what is left. Otherwise tiles of `tail_size` stand in for it, and overlap those before: computing an
    element twice must do no harm.
    """
    start, stop = tiles or (0, ceil_divide(extent, size))
    whole = extent // size
    if is_fixed(extent):
        first = 0
        for length, count in pieces(extent, size):
            with code.each(
                code.maximum(start, first) if first else start, code.minimum(stop, first + count)
            ) as tile:
                yield code.linear(0, (first if count == 1 else tile, size)), length
            first += count
        return
    with code.each(start, whole if tiles is None else code.minimum(stop, whole)) as tile:
        yield code.linear(0, (tile, size)), size
    if exact_quotient(extent, size) is None:
        with code.when(code.compare("sgt", code.value(stop), whole)):
            yield from _cover_tail(code, extent, whole * size, tail_size)


def _cover_tail(code: Function, extent: int, done: int, size: int) -> Iterator[tuple[Index, int]]:
    has_room = code.compare("sge", code.value(extent), size)
    with code.when(has_room), code.chunks(done, extent, size) as (_, stop):
        yield code.linear(-size, (stop, 1)), size
    if not at_most(size, extent):
        with code.when(code.binary("xor", has_room, True)), code.loop(0, extent) as loop:
            yield loop.index, 1

"""Loads and stores of lanes whose distances apart are known while compiling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from litekiln.kernels.cpu.kernel import Kernel
from litekiln.kernels.cpu.targets.instructions import narrowest_gather
from litekiln.kernels.llvm.values import (
    I1,
    POINTER,
    VOID,
    Type,
    Value,
    integer,
    literal_vector,
    poison,
    zero,
)

Pattern = tuple[int, ...]  # for each live lane, its distance in elements from a base
MOST_WINDOWS = 4  # a pattern that takes more vector loads than this is gathered


@dataclass(frozen=True)
class Place:
    """Lane n is at pointer + (offset + pattern[n]) elements."""

    pointer: Value
    offset: int
    pattern: Pattern

    @property
    def is_contiguous(self) -> bool:
        return self.pattern == tuple(range(len(self.pattern)))


def lane_mask(count: int, lanes: int) -> Value:
    return literal_vector(I1, [lane < count for lane in range(lanes)])


@cache
def windows_over(pattern: Pattern, lanes: int) -> tuple[int, ...]:
    """The starts of the fewest runs of `lanes` elements that cover the pattern."""
    starts: list[int] = []
    for distance in sorted(set(pattern)):
        if not starts or distance >= starts[-1] + lanes:
            starts.append(distance)
    return tuple(starts)


def is_compact(pattern: Pattern, lanes: int) -> bool:
    return len(windows_over(pattern, lanes)) <= min(MOST_WINDOWS, max(len(pattern) // 2, 1))


def load_lanes(kernel: Kernel, kind: Type, place: Place, may_overrun: bool) -> Value:
    """A vector of `kind`. Lanes past the pattern hold anything."""
    code, lanes, size = kernel.code, kind.lanes, kind.bits // 8
    if not is_compact(place.pattern, lanes):
        return _load_one_by_one(kernel, kind, place)
    if place.is_contiguous:
        return load_run(
            kernel,
            kind,
            code.offset(place.pointer, place.offset * size),
            lanes if may_overrun else len(place.pattern),
        )
    pattern = place.pattern + place.pattern[-1:] * (lanes - len(place.pattern))
    result, order = None, [0] * lanes
    for start in windows_over(place.pattern, lanes):
        count = lanes if may_overrun else min(lanes, max(pattern) + 1 - start)
        run = load_run(kernel, kind, code.offset(place.pointer, (place.offset + start) * size), count)
        taken = {
            lane: distance - start for lane, distance in enumerate(pattern) if 0 <= distance - start < lanes
        }
        if result is None:
            result, order = run, [taken.get(lane, 0) for lane in range(lanes)]
        else:
            result = code.shuffle(
                result, [lanes + taken[lane] if lane in taken else order[lane] for lane in range(lanes)], run
            )
            order = list(range(lanes))
    assert result is not None
    return code.shuffle(result, order)


def _load_one_by_one(kernel: Kernel, kind: Type, place: Place) -> Value:
    code, result = kernel.code, zero(kind)
    for lane, distance in enumerate(place.pattern):
        element = code.load_fixed(kind.scalar, place.pointer, (place.offset + distance) * kind.bits // 8)
        result = code.insert(result, element, lane)
    return result


def load_run(kernel: Kernel, kind: Type, pointer: Value, count: int) -> Value:
    """Touches only the first `count` elements."""
    code = kernel.code
    if count == kind.lanes:
        return code.load_fixed(kind, pointer)
    if kernel.target.has_masks:
        loaded = code.intrinsic(
            f"masked.load.{kind.suffix}.p0", kind, pointer, lane_mask(count, kind.lanes), poison(kind)
        )
        return code.freeze(loaded)
    return code.shuffle(
        code.load_fixed(kind.vector(count), pointer), [lane % count for lane in range(kind.lanes)]
    )


def store_lanes(kernel: Kernel, value: Value, places: Sequence[Place], lanes: int) -> None:
    """`value` is one vector of `lanes` for each place, end to end. Neighbouring runs make one store."""
    code, size = kernel.code, value.type.bits // 8
    runs: list[tuple[Value, int, list[int]]] = []
    for number, place in enumerate(places):
        for lane, distance in enumerate(place.pattern):
            offset = place.offset + distance
            if runs and runs[-1][0] == place.pointer and runs[-1][1] + len(runs[-1][2]) == offset:
                runs[-1][2].append(number * lanes + lane)
            else:
                runs.append((place.pointer, offset, [number * lanes + lane]))
    for pointer, offset, order in runs:
        _store_run(kernel, value, order, code.offset(pointer, offset * size))


def _store_run(kernel: Kernel, value: Value, order: list[int], pointer: Value) -> None:
    code, count = kernel.code, len(order)
    whole = 1 << (count - 1).bit_length()
    if count == 1:
        code.store(code.extract(value, order[0]), pointer)
    elif count == whole or not kernel.target.has_masks or count * value.type.bits < 128:
        code.store(code.shuffle(value, order), pointer)
    else:
        spare = [lane % value.type.lanes for lane in range(order[-1] + 1, order[-1] + 1 + whole - count)]
        padded = code.shuffle(value, order + spare)
        code.call(
            f"llvm.masked.store.{padded.type.suffix}.p0", VOID, padded, pointer, lane_mask(count, whole)
        )


def gather(
    kernel: Kernel, scalar: Type, pointer: Value, indices: Value, count: int, may_overrun: bool
) -> Value:
    """pointer[indices], for the first `count` lanes."""
    code, lanes = kernel.code, indices.type.lanes
    fetched = integer(narrowest_gather(kernel.target))
    if not may_overrun or scalar.bits >= fetched.bits:
        fetched = scalar
    kind, pointers = fetched.vector(lanes), code.offset(pointer, indices, scalar.bits // 8)
    name = f"masked.gather.{kind.suffix}.{POINTER.vector(lanes).suffix}"
    values = code.freeze(code.intrinsic(name, kind, pointers, lane_mask(count, lanes), poison(kind)))
    if fetched is scalar:
        return values
    return code.reinterpret(code.resize(values, integer(scalar.bits)), scalar)

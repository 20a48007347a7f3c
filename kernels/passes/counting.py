"""Turns a While into a Scan where its rounds can be counted, and takes work out of its body."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litekiln.graph.extents import greatest, is_fixed, maximum, minimum, same
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.control import Block, Carried, If, While
from litekiln.kernels.ir.evaluate import evaluate
from litekiln.kernels.ir.expression import (
    INT32,
    INT64,
    USES_CHECK,
    USES_SIZE,
    Expr,
    cast,
    constant,
    linear_form,
    load,
)
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Carry, Map, Primitive, Scan, View
from litekiln.kernels.ir.scalars import Scalars
from litekiln.kernels.ir.traversal import loads
from litekiln.kernels.passes.cleanup import drop_unused
from litekiln.kernels.passes.hoisting import hoist_invariants, hoist_products
from litekiln.kernels.passes.loops import Hold, copied_buffer

_MOST_ROUNDS = 2**16  # a longer loop stays a While; a GPU lists the launches of every round


class _Counter(NamedTuple):
    """A state that starts at a constant, and grows by a constant in each round."""

    carry: Carried
    start: int
    stride: int


def simplify_loops(primitives: Sequence[Primitive], kept: set[Buffer]) -> list[Primitive]:
    return [step for primitive in primitives for step in _simplified(primitive)]


def _simplified(primitive: Primitive) -> list[Primitive]:
    if isinstance(primitive, If):
        then, otherwise = (
            Block(tuple(simplify_loops(block.primitives, set())), block.results)
            for block in (primitive.then, primitive.otherwise)
        )
        return [replace(primitive, then=then, otherwise=otherwise)]
    if not isinstance(primitive, While):
        return [primitive]
    body = [_view_if_copy(step) for step in simplify_loops(primitive.body, set())]
    loop = replace(primitive, body=tuple(body))
    scalars = Scalars(body)
    counters = [counter for carry in loop.carries if (counter := _as_counter(carry, scalars))]
    rounds = _count_rounds(loop, counters, scalars)
    return _uncounted(loop) if rounds is None else _counted(loop, counters, rounds)


def _view_if_copy(step: Primitive) -> Primitive:
    if isinstance(step, Map) and (source := copied_buffer(step.value, step.output)):
        return step if source.is_constant else View(step.output, source, origin=step.origin)
    return step


def _as_counter(carry: Carried, scalars: Scalars) -> _Counter | None:
    initial = carry.initial
    if not initial.is_constant or not same(initial.size, 1) or initial.dtype not in (INT32, INT64):
        return None
    (current,), (update,) = scalars.elements(carry.current), scalars.elements(carry.update)
    terms, stride = linear_form(update)
    is_steady = list(terms) == [current] and same(terms[current], 1) and is_fixed(stride)
    return _Counter(carry, initial.value.item(), stride) if is_steady else None


def _count_rounds(loop: While, counters: Sequence[_Counter], scalars: Scalars) -> int | None:
    """None unless the condition depends on the counters alone, and none of them wraps around."""
    (enters,), (repeats,) = scalars.elements(loop.enters), scalars.elements(loop.repeats)
    if enters.is_constant and not enters.detail:
        return 0
    by_value = {scalars.elements(counter.carry.current)[0]: counter for counter in counters}
    if not enters.is_constant or repeats.uses & USES_CHECK or not by_value.keys() >= set(loads(repeats)):
        return None
    find = _solve_last_round if repeats.uses & USES_SIZE else _search_last_round
    if (last := find(repeats, by_value)) is None:
        return None
    reaches = (abs(start) + abs(stride) * (greatest(last) + 1) for _, start, stride in counters)
    return last + 1 if max(reaches, default=0) <= INT32.limits[1] else None


def _search_last_round(repeats: Expr, counters: Mapping[Expr, _Counter]) -> int | None:
    rounds = np.arange(_MOST_ROUNDS)
    with np.errstate(all="ignore"):
        known = {
            value: (start + stride * rounds).astype(value.dtype.numpy)
            for value, (_, start, stride) in counters.items()
        }
        stops = np.flatnonzero(~evaluate(repeats, known, {}))
    return int(stops[0]) if len(stops) else None


def _solve_last_round(repeats: Expr, counters: Mapping[Expr, _Counter]) -> int | None:
    """For free sizes: the condition must be that counters which grow by one are below their limits."""
    if repeats.op is Op.AND:
        first, second = (_solve_last_round(part, counters) for part in repeats.args)
        return None if first is None or second is None else minimum(first, second)
    if repeats.op is not Op.LESS or repeats.args[0].dtype is not INT32:
        return None
    terms, offset = linear_form(repeats.args[0], minus=repeats.args[1])
    for value, (_, start, stride) in counters.items():
        if list(terms) == [value] and same(terms[value], 1) and stride == 1:
            return maximum(-offset - start, 0)
    return None


def _tidied(body: Sequence[Primitive], results: Sequence[Buffer]) -> list[Primitive]:
    return drop_unused(list(map(Scalars(body).forwarded, body)), set(results))


def _uncounted(loop: While) -> list[Primitive]:
    currents = [carry.current for carry in loop.carries]
    before, body = hoist_invariants(_tidied(loop.body, loop.block.results), currents)
    loop = replace(loop, body=tuple(body))
    return [*before, Hold(tuple(loop.block.captured(currents))), loop]


def _counted(loop: While, counters: Sequence[_Counter], rounds: int) -> list[Primitive]:
    origin, step = loop.origin, Buffer((), INT32, bounds=(0, max(greatest(rounds) - 1, 0)))
    counted = [counter.carry for counter in counters]
    carries = tuple(_with_history(carry, rounds) for carry in loop.carries if carry not in counted)
    updates = tuple(carry.update for carry in carries)
    currents = [carry.current for carry in carries]
    counts = [_count_at(counter, load(step, ()), counter.carry.current, origin) for counter in counters]
    totals = [
        _count_at(counter, constant(rounds, INT32), counter.carry.state, origin) for counter in counters
    ]
    body = _tidied([*counts, *loop.body], updates)
    invariants, body = hoist_invariants(body, [step, *currents])
    products, body = hoist_products(body, step, rounds, currents)
    body = drop_unused(body, set(updates))
    hold = Hold(tuple(Block(tuple(body), updates).captured([step, *currents])))
    return [*invariants, *products, hold, Scan(rounds, step, carries, tuple(body), origin=origin), *totals]


def _with_history(carry: Carried, rounds: int) -> Carry:
    history = Buffer((rounds, *carry.state.shape), carry.state.dtype)
    return Carry(carry.initial, carry.current, carry.update, carry.state, history)


def _count_at(counter: _Counter, rounds: Expr, output: Buffer, origin: tuple[int, ...]) -> Map:
    """Stores the counter's value after so many rounds."""
    return Map(output, cast(rounds * counter.stride + counter.start, output.dtype), origin=origin)

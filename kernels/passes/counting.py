"""Turns a While into a Scan where its rounds can be counted, and takes work out of its body."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.control import Block, Carried, If, While
from litekiln.kernels.ir.evaluate import evaluate
from litekiln.kernels.ir.expression import INT32, INT64, USES_CHECK, Expr, cast, constant, linear_form, load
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
    if not initial.is_constant or initial.size != 1 or initial.dtype not in (INT32, INT64):
        return None
    (current,), (update,) = scalars.elements(carry.current), scalars.elements(carry.update)
    terms, stride = linear_form(update)
    return _Counter(carry, initial.value.item(), stride) if terms == {current: 1} else None


def _count_rounds(loop: While, counters: Sequence[_Counter], scalars: Scalars) -> int | None:
    """None unless the condition depends on the counters alone, and none of them wraps around."""
    if not loop.enters.is_constant:
        return None
    if not loop.enters.value.item():
        return 0
    rounds = np.arange(_MOST_ROUNDS)
    known = {}
    for carry, start, stride in counters:
        if abs(start) + abs(stride) * (_MOST_ROUNDS + 1) > INT32.limits[1]:
            return None
        (current,) = scalars.elements(carry.current)
        known[current] = (start + stride * rounds).astype(carry.current.dtype.numpy)
    (repeats,) = scalars.elements(loop.repeats)
    if repeats.uses & USES_CHECK or not all(part in known for part in loads(repeats)):
        return None
    with np.errstate(all="ignore"):
        stops = np.flatnonzero(~evaluate(repeats, known, {}))
    return int(stops[0]) + 1 if len(stops) else None


def _tidied(body: Sequence[Primitive], results: Sequence[Buffer]) -> list[Primitive]:
    return drop_unused(list(map(Scalars(body).forwarded, body)), set(results))


def _uncounted(loop: While) -> list[Primitive]:
    currents = [carry.current for carry in loop.carries]
    before, body = hoist_invariants(_tidied(loop.body, loop.block.results), currents)
    loop = replace(loop, body=tuple(body))
    return [*before, Hold(tuple(loop.block.captured(currents))), loop]


def _counted(loop: While, counters: Sequence[_Counter], rounds: int) -> list[Primitive]:
    origin, step = loop.origin, Buffer((), INT32, bounds=(0, max(rounds - 1, 0)))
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

"""Moves work out of a loop's body: what is the same in every round, and what only the round decides."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from litekiln.graph.extents import same, same_shape, typical
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr, axes, load
from litekiln.kernels.ir.indexing import Indices, unflatten
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Contract, Map, Primitive, Producer, Reduce, View, Window
from litekiln.kernels.ir.traversal import at_indices, rewrite
from litekiln.kernels.passes.cleanup import has_check

_MOST_BYTES = 2**23  # of one buffer for all the rounds

Split = tuple[list[Primitive], list[Primitive]]  # what runs before the loop, and its new body


def hoist_invariants(body: Sequence[Primitive], changing: Iterable[Buffer]) -> Split:
    """A check stays inside, since there may be no round."""
    varying = set(changing)
    before: list[Primitive] = []
    inside: list[Primitive] = []
    for step in body:
        if isinstance(step, Producer) and not has_check(step) and varying.isdisjoint(step.reads):
            before.append(step)
        else:
            inside.append(step)
            varying.update(step.writes)
    return before, inside


def hoist_products(
    body: Sequence[Primitive], counter: Buffer, rounds: int, states: Iterable[Buffer]
) -> Split:
    """Compute the matrix products that read no state for all rounds at once, which reads weights once."""
    candidates = _free_of_state(body, rounds, states) if typical(rounds) > 1 else []
    needed: set[Buffer] = set()
    for step in reversed(candidates):
        if isinstance(step, Contract) or step.output in needed:
            needed.update([step.output, *step.reads])
    widener = _Widener(counter, rounds)
    before: list[Primitive] = []
    inside: list[Primitive] = []
    for primitive in body:
        if isinstance(primitive, Producer) and primitive in candidates and primitive.output in needed:
            before += widener.for_all_rounds(primitive)
            inside.append(widener.for_this_round(primitive))
        else:
            inside.append(primitive)
    return before, inside


def _free_of_state(body: Sequence[Primitive], rounds: int, states: Iterable[Buffer]) -> list[Producer]:
    """The steps that could be computed for all rounds before the first."""
    blocked, free = set(states), dict[Buffer, Producer]()
    for step in body:
        if isinstance(step, Producer) and blocked.isdisjoint(step.reads) and _can_stack(step, rounds, free):
            free[step.output] = step
        else:
            blocked.update(step.writes)
    return list(free.values())


def _can_stack(step: Producer, rounds: int, stacked: Container[Buffer]) -> bool:
    """Whether one step can give its results for all rounds, one after another."""
    if typical(step.output.byte_count * rounds) > _MOST_BYTES:
        return False
    if isinstance(step, View):
        return step.source in stacked
    if not isinstance(step, Contract):
        return isinstance(step, Map | Reduce)
    is_pointwise = step.taps == (1, 1) and step.window == Window()
    keeps_pixels = same_shape(step.input.shape[:3], step.output.shape[:3])
    shares_weights = same(step.weights.shape[0], 1) and step.weights not in stacked
    return is_pointwise and keeps_pixels and shares_weights and step.input in stacked


class _Widener:
    """Gives steps and their outputs the round as a first axis."""

    def __init__(self, counter: Buffer, rounds: int) -> None:
        self._counter, self._rounds = counter, rounds
        self._wide: dict[Buffer, Buffer] = {}

    def for_all_rounds(self, step: Producer) -> list[Primitive]:
        output = self._wide[step.output] = replace(
            step.output, shape=(self._rounds, *step.output.shape), derivation=None
        )
        if isinstance(step, View):
            return [replace(step, output=output, source=self._wide[step.source])]
        if isinstance(step, Contract):
            return self._as_one_product(step, output)
        indices = axes(output.shape + (step.extents if isinstance(step, Reduce) else ()))
        return [replace(step.rewritten(lambda root: self._widened(root, indices)), output=output)]

    def for_this_round(self, step: Producer) -> Map:
        indices = load(self._counter, ()), *axes(step.output.shape)
        return Map(step.output, load(self._wide[step.output], indices), origin=step.origin)

    def _as_one_product(self, step: Contract, output: Buffer) -> list[Primitive]:
        source, rows = self._wide[step.input], math.prod(output.shape[:-1])
        flat_source = replace(source, shape=(1, 1, rows, source.shape[-1]))
        flat_output = replace(output, shape=(1, 1, rows, output.shape[-1]))
        _, _, row, channel = axes(flat_output.shape)
        epilogue = self._widened(step.epilogue, (*unflatten(row, output.shape[:-1]), channel))
        product = replace(step, input=flat_source, output=flat_output, epilogue=epilogue)
        return [View(flat_source, source), product, View(output, flat_output)]

    def _widened(self, root: Expr, indices: Indices) -> Expr:
        """`indices` has the round, and then what stands for each of the expression's axes."""

        def in_round(part: Expr) -> Expr:
            if part.op is Op.LOAD and part.detail is self._counter:
                return indices[0]
            if part.op is Op.LOAD and part.detail in self._wide:
                return load(self._wide[part.detail], (indices[0], *part.args))
            return part

        return rewrite(at_indices(root, indices[1:]), in_round)

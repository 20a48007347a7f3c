"""The last step that back ends share: what runs in which order, and whose memory each buffer uses."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import constant
from litekiln.kernels.ir.primitives import Computation, Map, Primitive, Scatter, View
from litekiln.kernels.passes.control import LeaveBranch
from litekiln.kernels.passes.loops import Closing, Hold, Opening, Repeat, Test, copied_buffer, copy
from litekiln.kernels.passes.slices import Concatenate, Part, Slice

Lifetime = tuple[int, int]  # the first and the last step that use a buffer


@dataclass
class Plan:
    """`steps` are Map, Reduce, Contract, Scatter, Repeat and Test. A loop's may overwrite a buffer."""

    steps: list[Primitive] = field(default_factory=list)
    views: dict[Buffer, Buffer] = field(default_factory=dict)  # each view, and the buffer that it shows
    tensors: dict[Buffer, int] = field(default_factory=dict)  # positions among the caller's tensors
    parts: dict[Buffer, Part] = field(default_factory=dict)  # the homes that lie inside another buffer

    def home(self, buffer: Buffer) -> Buffer:
        return self.views.get(buffer, buffer)

    def owner(self, buffer: Buffer) -> Buffer:
        """The outermost buffer, which is the one that memory is set aside for."""
        home = self.home(buffer)
        return self.owner(self.parts[home].whole) if home in self.parts else home

    def is_private(self, buffer: Buffer) -> bool:
        """Whether its memory is in the arena."""
        return not buffer.is_constant and self.owner(buffer) not in self.tensors

    def lifetimes(self) -> dict[Buffer, Lifetime]:
        """Of each owner in the arena."""
        spans: dict[Buffer, Lifetime] = {}
        for position, step in enumerate(self.steps):
            for home in map(self.owner, filter(self.is_private, step.reads + step.writes)):
                spans[home] = spans.get(home, (position,))[0], position
            if isinstance(step, Repeat):
                self._hold_through_loop(spans, position - step.length, position)
        return spans

    def _hold_through_loop(self, spans: dict[Buffer, Lifetime], start: int, end: int) -> None:
        """What the loop reads from before it, or fills bit by bit, must last through every round."""
        for step in self.steps[start:end]:
            filled = step.writes if isinstance(step, Scatter) else []
            for home in map(self.owner, filter(self.is_private, step.reads + step.writes)):
                if spans[home][0] < start or home in filled:
                    spans[home] = min(spans[home][0], start), end


def make_plan(computation: Computation) -> Plan:
    plan = Plan(tensors={buffer: position for position, buffer in enumerate(computation.inputs)})
    wanted = {buffer for primitive in computation.primitives for buffer in primitive.reads}
    wanted.update(computation.outputs, (value for _, value in computation.updates))
    open_bodies: list[tuple[Opening, int]] = []  # with the position of each one's first step
    for position, primitive in enumerate(computation.primitives):
        if isinstance(primitive, View):
            plan.views[primitive.output] = plan.home(primitive.source)
        elif isinstance(primitive, Slice):
            plan.parts[primitive.output] = Part(primitive.source, primitive.axis, primitive.start)
        elif isinstance(primitive, Concatenate):
            _place_parts(plan, primitive)
        elif isinstance(primitive, Opening):
            plan.steps += primitive.steps()
            open_bodies.append((primitive, len(plan.steps)))
        elif isinstance(primitive, Closing):
            _close_body(plan, primitive, wanted, open_bodies.pop()[1])
        elif isinstance(primitive, Scatter) and primitive.initial is not None:
            states = open_bodies[-1][0].writes if open_bodies else []
            _add_scatter(plan, primitive, states, computation.primitives[position + 1 :])
        elif not isinstance(primitive, Hold):
            plan.steps.append(primitive)
    _bind_outputs(plan, computation)
    _store_updates(plan, computation)
    return plan


def _add_scatter(plan: Plan, scatter: Scatter, states: Container[Buffer], later: Sequence[Primitive]) -> None:
    """It works in place on one of the `states` of its loop, if nothing reads the old value afterwards."""
    assert scatter.initial is not None
    writes, source = replace(scatter, initial=None), copied_buffer(scatter.initial, scatter.output)
    if source is not None and (home := plan.home(source)) in states:
        still_read = (plan.home(buffer) for step in (writes, *later) for buffer in step.reads)
        if home not in still_read:
            plan.views[scatter.output] = home
            plan.steps.append(writes)
            return
    plan.steps += [Map(scatter.output, scatter.initial, origin=scatter.origin), writes]


def _close_body(plan: Plan, closing: Closing, wanted: Container[Buffer], start: int) -> None:
    """Add the closing steps, less the copies of what already lies in its place."""
    if isinstance(closing, LeaveBranch):
        for result, output in zip(closing.results, closing.outputs, strict=True):
            plan.views.setdefault(result, output)
    for step in closing.steps(wanted, len(plan.steps) - start):
        if isinstance(step, Repeat | Test):
            plan.steps.append(replace(step, length=len(plan.steps) - start))
        elif not _is_idle_copy(plan, step):
            plan.steps.append(step)


def _is_idle_copy(plan: Plan, step: Primitive) -> bool:
    if not isinstance(step, Map):
        return False
    source = copied_buffer(step.value, step.output)
    return source is not None and plan.home(source) is plan.home(step.output)


def _place_parts(plan: Plan, concatenation: Concatenate) -> None:
    start = 0
    for part in concatenation.parts:
        plan.parts[plan.home(part)] = Part(concatenation.output, concatenation.axis, start)
        start += part.shape[concatenation.axis]


def _bind_outputs(plan: Plan, computation: Computation) -> None:
    """A producer writes straight into the caller's tensor, unless its buffer has a place already."""
    for position, output in enumerate(computation.outputs, len(computation.inputs)):
        if output.size and not plan.is_private(output):
            plan.steps.append(_filled_or_copied(output))
            output = plan.steps[-1].writes[0]
        if output.size:
            plan.tensors[plan.home(output)] = position


def _filled_or_copied(source: Buffer) -> Map:
    target = Buffer(source.shape, source.dtype)
    if source.is_constant and not source.value.reshape(-1).view("u1").any():
        return Map(target, constant(0, source.dtype))
    return copy(source, target)


def _store_updates(plan: Plan, computation: Computation) -> None:
    stores = []
    for target, value in computation.updates:
        if plan.home(value) in computation.inputs:  # another update may be about to overwrite it
            plan.steps.append(copy(value, Buffer(value.shape, value.dtype)))
            value = plan.steps[-1].writes[0]
        plan.views[alias := Buffer(value.shape, target.dtype)] = target
        if value.size:
            stores.append(copy(value, alias))
    plan.steps += stores


def place_in_arena(
    sizes: Mapping[Buffer, int], lifetimes: Mapping[Buffer, Lifetime]
) -> tuple[dict[Buffer, int], int]:
    """Offsets at which no two live buffers overlap, and the arena's size. Sizes include any alignment.

    The largest go first, each to the lowest place that is free throughout its life.
    """
    taken_at: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    offsets, end = {}, 0
    for buffer in sorted(lifetimes, key=lambda buffer: -sizes[buffer]):
        life, offset = range(lifetimes[buffer][0], lifetimes[buffer][1] + 1), 0
        for start, stop in sorted({span for step in life for span in taken_at[step]}):
            if start >= offset + sizes[buffer]:
                break
            offset = max(offset, stop)
        for step in life:
            _occupy(taken_at[step], offset, offset + sizes[buffer])
        offsets[buffer], end = offset, max(end, offset + sizes[buffer])
    return offsets, end


def _occupy(spans: list[tuple[int, int]], start: int, stop: int) -> None:
    """Add a span, joined to the one before it if they touch, which keeps wide graphs' lists short."""
    position = bisect.bisect(spans, (start, stop))
    if position and spans[position - 1][1] == start:
        spans[position - 1] = spans[position - 1][0], stop
    else:
        spans.insert(position, (start, stop))

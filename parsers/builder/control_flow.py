"""Branches and loops, as TfLite's IF and WHILE. Each body is built in a draft of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from litekiln.graph.builder import Input
from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder.draft import Draft
from litekiln.parsers.builder.extents import Extent, Extents, FreeAxisError, varying, with_extent
from litekiln.parsers.builder.movement import concatenate, expand, reshape, stack, unsqueeze
from litekiln.parsers.builder.slicing import take
from litekiln.parsers.builder.value import Value, apply, check_same_type

_MAX_UNROLLED = 16


class Step(NamedTuple):
    """What one pass through a loop gives."""

    states: Sequence[Value]
    rows: Sequence[Value] = ()  # each is stacked with those of the other passes
    continues: Value | None = None


# Takes the draft to build in, the int32 number of the pass, and the states.
Body = Callable[[Draft, Value, Sequence[Value]], Step]


def imported(draft: Draft, value: Value) -> Value:
    """A value of the draft or of its parent, as one of the draft."""
    if value.draft is draft:
        return value
    if value.data is not None:
        return Value.constant(draft, value.data)
    if value.sizes is not None:
        return Value.of_sizes(draft, value.sizes, value.dtype)
    # Reshaped outside, since the subgraph may not know the sizes of a view.
    return Value.tensor(draft, draft.capture(_tensor(value, value.order)), value.order)


def _tensor(value: Value, order: Sequence[int] | None = None) -> int:
    """The value as a tensor that is computed, which is what a subgraph's arguments must be."""
    stored = value.stored(order)
    return stored if isinstance(stored, int) else value.draft.copy(stored, value.shape)


def _new_input(draft: Draft, shape: Extents, dtype: DType) -> Value:
    return Value(draft, shape, dtype, tuple(range(len(shape))), draft.input("", shape, dtype))


def _common_shape(first: Value, second: Value) -> Extents:
    """The shape of a tensor that may be either value."""
    check_same_type([first, second])
    check(
        first.rank == second.rank, f"one value has shape {first.shape} or {second.shape}, of different ranks"
    )
    return tuple(
        size if size == other else varying(size)
        for size, other in zip(first.shape, second.shape, strict=True)
    )


def branch(
    condition: Value, chosen: Sequence[Value], other: Sequence[Value], drafts: Sequence[Draft]
) -> list[Value]:
    """An IF between values that were built in two drafts, whose parent is the condition's."""
    check(len(chosen) == len(other), f"the branches give {len(chosen)} and {len(other)} outputs")
    shapes = list(map(_common_shape, chosen, other))
    for draft, values in zip(drafts, (chosen, other), strict=True):
        for value in values:
            draft.add_output(value.stored(), value.shape)
    arguments = list(dict.fromkeys(index for draft in drafts for index in draft.captured))
    for draft in drafts:
        draft.builder.graph.inputs = [draft.capture(index) for index in arguments]
    outputs = condition.draft.emit_many(
        "IF",
        [reshape(condition, ()).stored(), *arguments],
        shapes=shapes,
        dtypes=[value.dtype for value in chosen],
        then_subgraph_index=drafts[0].number,
        else_subgraph_index=drafts[1].number,
    )
    return [Value.tensor(condition.draft, index) for index in outputs]


def repeat(
    draft: Draft, count: Extent, states: Sequence[Value], body: Body, starts: Value | None = None
) -> list[Value]:
    """Run a body `count` times, and give its last states and then its stacked rows.

    With the condition `starts`, the loop also ends once the body says that it does not continue.
    """
    if starts is None and isinstance(count, int) and 0 < count <= _MAX_UNROLLED:
        return _unrolled(draft, count, states, body)
    shapes = [state.shape for state in states]
    while True:
        loop = _Loop(draft, count, states, shapes, body)
        # A state whose shape changes from pass to pass needs a body that takes any size there.
        changed = [
            (place, axis)
            for place, (state, after) in enumerate(zip(states, loop.step.states, strict=True))
            for axis, size in enumerate(_common_shape(state, after))
            if size != state.shape[axis] == shapes[place][axis]
        ]
        if not changed:
            return loop.emit(starts)
        for place, axis in changed:
            shapes[place] = with_extent(shapes[place], axis, varying(shapes[place][axis]))


def _unrolled(draft: Draft, count: int, states: Sequence[Value], body: Body) -> list[Value]:
    passes = []
    for number in range(count):
        states, rows, _ = body(draft, Value.constant(draft, np.int32(number)), states)
        passes.append(rows)
    return [*states, *[stack(rows) for rows in zip(*passes, strict=True)]]


class _Carried(NamedTuple):
    """A tensor that a WHILE hands from pass to pass."""

    initial: Value
    before: Value  # an input of the body
    after: Value


def _is_true(condition: Value | None) -> bool:
    return condition is None or (condition.data is not None and bool(condition.data.all()))


class _Loop:
    def __init__(
        self, outer: Draft, count: Extent, states: Sequence[Value], shapes: Sequence[Extents], body: Body
    ) -> None:
        self.outer, self.count, self.states = outer, count, states
        self.inner = Draft(outer)
        self.number = _new_input(self.inner, (), DType.INT32)
        self.before = [
            _new_input(self.inner, shape, state.dtype) for state, shape in zip(states, shapes, strict=True)
        ]
        self.step = body(self.inner, self.number, self.before)

    def emit(self, starts: Value | None) -> list[Value]:
        is_counted = starts is None or (_is_true(starts) and _is_true(self.step.continues))
        fits = [is_counted and all(map(self.outer.sizes.can_compute, row.shape)) for row in self.step.rows]
        results = [
            *map(_Carried, self.states, self.before, self.step.states),
            *[
                self._filled(row) if fit else self._grown(row)
                for row, fit in zip(self.step.rows, fits, strict=True)
            ],
        ]
        outputs = self._call([*self._control(None if is_counted else starts), *results])[2:]
        states, stacks = outputs[: len(self.states)], outputs[len(self.states) :]
        return [
            *states,
            *[rows if fit else take(rows, 0, slice(1, None)) for rows, fit in zip(stacks, fits, strict=True)],
        ]

    def _control(self, starts: Value | None) -> list[_Carried]:
        """Whether to run another pass, and its number. The condition's subgraph reads only the first."""
        zero, following = Value.constant(self.outer, np.int32(0)), self.number + 1
        limit = zero.like(self.count)
        first, again = apply("LESS", zero, limit), apply("LESS", following, imported(self.inner, limit))
        if starts and self.step.continues:
            first = apply("LOGICAL_AND", first, reshape(starts, ()))
            again = apply("LOGICAL_AND", again, reshape(self.step.continues, ()))
        return [
            _Carried(first, _new_input(self.inner, (), DType.BOOL), again),
            _Carried(zero, self.number, following),
        ]

    def _zeros(self, row: Value, count: Extent) -> Value:
        return expand(Value.constant(self.outer, np.zeros((), row.dtype.numpy)), (count, *row.shape))

    def _filled(self, row: Value) -> _Carried:
        """A stack of the final size, of which each pass writes its own row."""
        initial = self._zeros(row, self.count)
        before = _new_input(self.inner, initial.shape, row.dtype)
        start = stack([self.number, *[self.number.like(0)] * row.rank])
        inputs = [before.stored(), unsqueeze(row, [0]).stored(), start.stored()]
        return _Carried(initial, before, before.emit("DYNAMIC_UPDATE_SLICE", inputs, before.shape))

    def _grown(self, row: Value) -> _Carried:
        """A stack that each pass lengthens. It starts with a spare row, as kernels reject empty tensors."""
        if not all(map(self.outer.sizes.can_compute, row.shape)):
            raise FreeAxisError("the size of what each pass gives is known only inside the loop")
        before = _new_input(self.inner, (varying(1), *row.shape), row.dtype)
        return _Carried(self._zeros(row, 1), before, concatenate([before, unsqueeze(row, [0])], 0))

    def _call(self, carried: Sequence[_Carried]) -> list[Value]:
        inner, outer = self.inner, self.outer
        for item in carried:
            inner.add_output(item.after.stored(), item.after.shape)
        graph = inner.builder.graph
        graph.inputs = [*[item.before.index for item in carried], *inner.captured.values()]
        graph.outputs += inner.captured.values()
        shapes, dtypes = list(map(inner.shape, graph.inputs)), list(map(inner.dtype, graph.inputs))
        condition = Draft(outer)
        arguments = [condition.input("", shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        condition.add_output(arguments[0], ())
        inputs: list[Input] = [*[_tensor(item.initial) for item in carried], *inner.captured]
        outputs = outer.emit_many(
            "WHILE",
            inputs,
            shapes=shapes,
            dtypes=dtypes,
            cond_subgraph_index=condition.number,
            body_subgraph_index=inner.number,
        )
        return [Value.tensor(outer, index) for index in outputs[: len(carried)]]

"""How a lowering makes primitives. Each method returns the buffer that holds the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from litekiln.graph.extents import greatest, is_fixed, least, same_shape
from litekiln.graph.tensor import Array, DType, Shape
from litekiln.kernels.ir.bounds import Bounds, within_type
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.evaluate import evaluate_producer
from litekiln.kernels.ir.expression import (
    USES_CHECK,
    USES_SIZE,
    Expr,
    axes,
    cast,
    constant,
    equal,
    load,
    select,
    total,
)
from litekiln.kernels.ir.indexing import Indices, flatten, is_inside
from litekiln.kernels.ir.primitives import (
    Carry,
    Contract,
    Fold,
    Map,
    Primitive,
    Producer,
    Reduce,
    Scan,
    Scatter,
    View,
    Window,
)

Element = Callable[[Indices], Expr]  # (output indices) -> value
Epilogue = Callable[[Expr, Indices], Expr]  # (total, output indices) -> value
ScanBody = Callable[["Builder", Expr, Sequence[Buffer]], Sequence[Buffer]]  # (_, step, states) -> states


def _unchanged(value: Expr, _: Indices) -> Expr:
    return value


class Builder:
    """Collects primitives. One that reads only constants is not kept: its result is a lazy constant.

    Every value is cast to its buffer's type as C would, so saturate it first.
    """

    def __init__(self, origin: tuple[int, ...] = ()) -> None:
        self.origin = origin
        self.primitives: list[Primitive] = []

    def map(self, shape: Shape, dtype: DType, element: Element) -> Buffer:
        return self._add(Map(Buffer(shape, dtype), cast(element(axes(shape)), dtype)))

    def literal(self, values: Array, dtype: DType) -> Buffer:
        """A buffer of these values. A small array of objects may have Extents among them."""
        if values.dtype != object or is_fixed(*values.flat):
            return Buffer.constant(np.asarray(values, dtype.numpy))

        def element(at: Indices) -> Expr:
            result = constant(values.flat[0], dtype)
            for position in range(1, values.size):
                is_here = equal(flatten(at, values.shape), position)
                result = select(is_here, constant(values.flat[position], dtype), result)
            return result

        return self.map(values.shape, dtype, element)

    def view(self, source: Buffer, shape: Shape) -> Buffer:
        assert math.prod(shape) == source.size, f"cannot view {source} as {shape}"
        is_alike = same_shape(shape, source.shape) and is_fixed(*shape) == is_fixed(*source.shape)
        return source if is_alike else self._add(View(Buffer(shape, source.dtype), source))

    def transpose(self, source: Buffer, permutation: Sequence[int]) -> Buffer:
        shape = tuple(source.shape[position] for position in permutation)
        inverse = sorted(range(source.rank), key=permutation.__getitem__)
        return self.map(shape, source.dtype, lambda at: load(source, (at[position] for position in inverse)))

    def reduce(
        self,
        shape: Shape,
        dtype: DType,
        fold: Fold,
        extents: Shape,
        element: Callable[[Indices, Indices], Expr],
        epilogue: Epilogue = _unchanged,
        *,
        is_ordered: bool = False,
    ) -> Buffer:
        """Fold `element(output indices, folded indices)` over `extents`. The total has the element's type."""
        value = element(axes(shape), axes(extents, first=len(shape)))
        folded = total(value.dtype, _fold_bounds(fold, value, math.prod(extents)))
        finished = cast(epilogue(folded, axes(shape)), dtype)
        return self._add(Reduce(Buffer(shape, dtype), fold, extents, value, finished, is_ordered))

    def contract(
        self,
        shape: Shape,
        dtype: DType,
        source: Buffer,
        weights: Buffer,
        epilogue: Epilogue = _unchanged,
        *,
        window: Window = Window(),  # noqa: B008 (it is immutable)
        input_zero: int = 0,
        weight_zero: int = 0,
        accumulator: DType = DType.INT32,
    ) -> Buffer:
        """Add a `Contract`. Weights of rank 4 serve the whole batch. Floats accumulate in float32."""
        assert len(shape) == source.rank == 4
        weights = self.view(weights, (1, *weights.shape)) if weights.rank == 4 else weights
        accumulator = DType.FLOAT32 if source.dtype.is_float else accumulator
        if weights.size == 0:  # an empty sum reads nothing, so no NaN in the source can reach it
            return self.map(shape, dtype, lambda at: epilogue(constant(0, accumulator), at))
        bounds = (0, 0)
        if not accumulator.is_float:
            most = greatest(greatest_total(source, weights, input_zero, weight_zero))
            bounds = within_type((-most, most), accumulator)
        finished = cast(epilogue(total(accumulator, bounds), axes(shape)), dtype)
        output = Buffer(shape, dtype)
        return self._add(
            Contract(output, source, weights, window, accumulator, finished, input_zero, weight_zero)
        )

    def scatter(
        self,
        shape: Shape,
        dtype: DType,
        initial: Element,
        extents: Shape,
        write: Callable[[Indices], tuple[Indices, Expr]],
        *,
        accumulates: bool = False,
        is_distinct: bool = False,
    ) -> Buffer:
        """Add a `Scatter`. `write` gives the output indices and the value for a point of `extents`."""
        indices, value = write(axes(extents))
        position = select(is_inside(indices, shape), flatten(indices, shape), -1)
        start = cast(initial(axes(shape)), dtype)
        value = cast(value, dtype)
        return self._add(
            Scatter(Buffer(shape, dtype), start, extents, position, value, accumulates, is_distinct)
        )

    def scan(self, steps: int, initial: Sequence[Buffer], body: ScanBody) -> list[Carry]:
        """Run `body` for each step. The results are in each carry's `state` and `history`."""
        counter = Buffer((), DType.INT32, bounds=(0, max(greatest(steps) - 1, 0)))
        inner = Builder(self.origin)
        states = [Buffer(start.shape, start.dtype) for start in initial]
        updates = body(inner, load(counter, ()), states)
        carries = [
            Carry(start, state, update, replace(state), Buffer((steps, *state.shape), state.dtype))
            for start, state, update in zip(initial, states, updates, strict=True)
        ]
        self.primitives.append(
            Scan(steps, counter, tuple(carries), tuple(inner.primitives), origin=self.origin)
        )
        return carries

    def _add(self, primitive: Producer) -> Buffer:
        # A failing check is an error of the inference, not of loading the model.
        has_check = any(value.uses & USES_CHECK for value in primitive.expressions)
        is_known = all(buffer.is_known for buffer in primitive.reads)
        if primitive.output.size and is_known and _depends_on_sizes(primitive):
            primitive = replace(primitive, output=replace(primitive.output, derivation=primitive))
        elif not primitive.output.size or (is_known and not has_check):
            return replace(primitive.output, compute=lambda: evaluate_producer(primitive, {}))
        self.primitives.append(replace(primitive, origin=self.origin))
        return primitive.output


def _depends_on_sizes(primitive: Producer) -> bool:
    return (
        not is_fixed(*primitive.output.shape, *getattr(primitive, "extents", ()))
        or any(value.uses & USES_SIZE for value in primitive.expressions)
        or any(buffer.derivation for buffer in primitive.reads)
    )


def reach(buffer: Buffer, zero: int) -> int:
    """How far from its zero point an element of the buffer's type can be."""
    return max(abs(end - zero) for end in buffer.dtype.limits)


def greatest_total(source: Buffer, weights: Buffer, input_zero: int, weight_zero: int) -> int:
    """A bound on the size of an integer Contract's totals, from its operands' types alone."""
    depth = math.prod(weights.shape[-3:])
    return depth * reach(source, input_zero) * reach(weights, weight_zero)


def _fold_bounds(fold: Fold, value: Expr, count: int) -> Bounds:
    if value.dtype.is_float:
        return 0, 0
    if fold is Fold.PRODUCT or count == 0:
        return value.dtype.limits
    scale = greatest(count) if fold is Fold.SUM else 1
    fewest = max(least(count), 1) if fold is Fold.SUM else 1
    ends = [end * times for end in value.bounds for times in (fewest, scale)]
    return within_type((min(ends), max(ends)), value.dtype)

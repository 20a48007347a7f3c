"""The primitives: all that a back end implements. They know nothing of TfLite.

Expressions number a primitive's axes from 0: first the output's, then those that it folds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from litekiln.graph.extents import FreeSizes, same, same_shape
from litekiln.graph.tensor import Array, DType, Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr, axes, cast, constant, maximum, minimum
from litekiln.kernels.ir.expression import load as load_element
from litekiln.kernels.ir.indexing import load_padded
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.traversal import buffers_read

Self = TypeVar("Self", bound="Primitive")
Pair = tuple[int, int]  # (vertical, horizontal)


@dataclass(frozen=True, eq=False)
class Primitive:
    origin: tuple[int, ...] = field(default=(), kw_only=True)  # the model's nodes that it computes

    expression_fields: ClassVar[tuple[str, ...]] = ()
    buffer_fields: ClassVar[tuple[str, ...]] = ()  # buffers read whole, not through an expression

    @property
    def expressions(self) -> list[Expr]:
        return [value for name in self.expression_fields if (value := getattr(self, name)) is not None]

    @property
    def whole_reads(self) -> list[Buffer]:
        return [getattr(self, name) for name in self.buffer_fields]

    @cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(self.whole_reads + buffers_read(*self.expressions)))

    @property
    def writes(self) -> list[Buffer]:
        raise NotImplementedError

    def rewritten(self: Self, rule: Callable[[Expr], Expr]) -> Self:
        """A copy with each expression passed through `rule`."""
        fields = {name: getattr(self, name) for name in self.expression_fields}
        changed: dict[str, Any] = {name: rule(old) for name, old in fields.items() if old is not None}
        return self if all(new is fields[name] for name, new in changed.items()) else replace(self, **changed)

    def rebound(self: Self, renamed: Mapping[Buffer, Buffer]) -> Self:
        """A copy whose whole reads are of other buffers."""
        old = {name: getattr(self, name) for name in self.buffer_fields}
        changed: dict[str, Any] = {name: renamed[buffer] for name, buffer in old.items() if buffer in renamed}
        return replace(self, **changed) if changed else self


@dataclass(frozen=True, eq=False)
class Producer(Primitive):
    """A primitive with one output."""

    output: Buffer

    @property
    def writes(self) -> list[Buffer]:
        return [self.output]


@dataclass(frozen=True, eq=False)
class View(Producer):
    """The source's elements, in row-major order, under another shape."""

    source: Buffer
    buffer_fields = ("source",)


@dataclass(frozen=True, eq=False)
class Map(Producer):
    """output[axes] = value"""

    value: Expr
    expression_fields = ("value",)

    def transposition(self) -> list[int] | None:
        """If this only reorders a whole buffer, the permutation, leaving out axes of extent 1."""
        if self.value.op is not Op.LOAD or not same(self.value.detail.size, self.output.size):
            return None
        read = [index for index in self.value.args if not index.is_constant]
        written = [index for index in axes(self.output.shape) if not index.is_constant]
        extents = [extent for extent in self.value.detail.shape if not same(extent, 1)]
        if set(read) != set(written) or not same_shape([index.extent for index in read], extents):
            return None
        return [read.index(index) for index in written]


class Fold(Enum):
    """How a Reduce combines elements, in any order. Extrema pass over NaN; on bools they are any and all."""

    SUM = "sum"
    PRODUCT = "product"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"

    def identity(self, dtype: DType) -> Expr:
        least, greatest = (float("-inf"), float("inf")) if dtype.is_float else dtype.limits
        return constant({"sum": 0, "product": 1, "maximum": least, "minimum": greatest}[self.value], dtype)

    def combine(self, so_far: Expr, element: Expr) -> Expr:
        if self in (Fold.SUM, Fold.PRODUCT):
            return so_far + element if self is Fold.SUM else so_far * element
        if element.dtype is DType.BOOL:
            return so_far | element if self is Fold.MAXIMUM else so_far & element
        return maximum(element, so_far) if self is Fold.MAXIMUM else minimum(element, so_far)


@dataclass(frozen=True, eq=False)
class Reduce(Producer):
    """output[axes] = epilogue(total), where total folds `value` over further axes of `extents`."""

    fold: Fold
    extents: Shape
    value: Expr
    epilogue: Expr
    is_ordered: bool = False  # fold in row-major order, for a float total that must be exact
    expression_fields = ("value", "epilogue")


@dataclass(frozen=True)
class Window:
    """Output (y, x) and tap (i, j) read the input at (y, x) * stride + (i, j) * dilation - before."""

    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)

    def position(self, dimension: int, output: Expr, tap: Expr) -> Expr:
        return output * self.stride[dimension] + tap * self.dilation[dimension] - self.before[dimension]


@dataclass(frozen=True, eq=False)
class Contract(Producer):
    """A grouped convolution, of which a matrix product is the 1x1 case.

    output[n, y, x, o] = epilogue(sum of (input - input_zero) * (weights - weight_zero))

    The input is [batch, height, width, channels], and adds nothing outside its bounds. The weights
    are [1 or batch, outputs, height, width, channels / groups].
    """

    input: Buffer
    weights: Buffer
    window: Window
    accumulator: DType
    epilogue: Expr
    input_zero: int = 0
    weight_zero: int = 0
    expression_fields = ("epilogue",)
    buffer_fields = ("input", "weights")

    @property
    def taps(self) -> Pair:
        return self.weights.shape[2], self.weights.shape[3]

    @property
    def groups(self) -> int:
        return max(self.input.shape[3] // max(self.weights.shape[4], 1), 1)

    @property
    def depth(self) -> int:
        """How many products each output sums."""
        return math.prod(self.weights.shape[2:])

    def as_reduce(self) -> Reduce:
        """The same values, for shapes that a back end has no better schedule for."""
        extents = self.weights.shape[2:]
        batch, y, x, output, row, column, channel = axes(self.output.shape + extents)
        group = output // max(self.output.shape[3] // self.groups, 1)
        where = self.window.position(0, y, row), self.window.position(1, x, column)
        element = load_padded(self.input, (batch, *where, group * extents[2] + channel), self.input_zero)
        weight = load_element(self.weights, (batch, output, row, column, channel))
        if not self.accumulator.is_float:
            element, weight = element - self.input_zero, weight - self.weight_zero
        product = cast(element, self.accumulator) * cast(weight, self.accumulator)
        return Reduce(self.output, Fold.SUM, extents, product, self.epilogue, origin=self.origin)


@dataclass(frozen=True, eq=False)
class Scatter(Producer):
    """Indexed writes into an output that starts as `initial`.

    For each point of `extents`, in row-major order, `value` replaces or is added to the element at
    the flat `position`. A position outside the output writes nothing. `initial` is over the output's
    axes; `position` and `value` are over those of `extents`, also numbered from 0.
    """

    initial: Expr | None  # None keeps what is there, which only a Plan's steps may do
    extents: Shape
    position: Expr
    value: Expr
    accumulates: bool = False
    is_distinct: bool = False  # no two points share a position, so they may run in any order
    expression_fields = ("initial", "position", "value")

    def guarded_position(self) -> tuple[Expr, Expr]:
        """Whether a point writes, and where it does if so.

        `Builder.scatter` sends a point with an index out of range to -1, through a select. Without that
        select the position is usually linear in the axes.
        """
        position = self.position
        if position.op is Op.SELECT:
            is_inside, inside, outside = position.args
            if outside.is_constant and outside.detail == -1:
                return is_inside, inside
        return (position >= 0) & (position < self.output.size), position


@dataclass(frozen=True)
class Carry:
    """One state of a Scan. All have the same shape, but `history` has the step as a first axis."""

    initial: Buffer
    current: Buffer  # what the body reads
    update: Buffer  # what the body computes for the next step
    state: Buffer  # the value after the last step
    history: Buffer  # `update` at every step


@dataclass(frozen=True, eq=False)
class Scan(Primitive):
    """Runs `body` once for each step. The scalar `counter` holds the step's number."""

    steps: int
    counter: Buffer
    carries: tuple[Carry, ...]
    body: tuple[Primitive, ...]

    @property
    def whole_reads(self) -> list[Buffer]:
        inner = {self.counter, *(carry.current for carry in self.carries)}
        inner.update(buffer for step in self.body for buffer in step.writes)
        wanted = [buffer for step in self.body for buffer in step.reads]
        wanted += [buffer for carry in self.carries for buffer in (carry.initial, carry.update)]
        return [buffer for buffer in wanted if buffer not in inner]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for carry in self.carries for buffer in (carry.state, carry.history)]


@dataclass(frozen=True, eq=False)
class Computation:
    """What a back end compiles. The caller provides the memory of `inputs` and `outputs`.

    An output may be any buffer: a constant, an input, or one listed twice. `updates` pairs an input
    with the value to store over it once everything else is done.

    `tables` has the values of those inputs that are the same in every run. They are for a back end that
    cannot read the caller's memory. Code must not depend on them, since a cache key leaves them out.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    primitives: tuple[Primitive, ...]
    updates: tuple[tuple[Buffer, Buffer], ...] = ()
    sizes: FreeSizes | None = None  # if any extent arrives at run time
    tables: Mapping[Buffer, Array] = field(default_factory=dict)

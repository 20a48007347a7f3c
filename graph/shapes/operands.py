"""What a shape rule sees of an operator, and the checks that all rules share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from litekiln.graph.errors import LayerValidationError
from litekiln.graph.model import Operator
from litekiln.graph.tensor import Array, Shape, TensorInfo


def check(condition: object, message: str) -> None:
    if not condition:
        raise LayerValidationError(message)


def resolve_axis(axis: int, rank: int) -> int:
    """An axis counted from the front; a negative one counts from the back."""
    check(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def with_size(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class Operands:
    def __init__(
        self, operator: Operator, inputs: Sequence[TensorInfo | None], constant: Callable[[int], Array]
    ) -> None:
        self.options = operator.options
        self.inputs = inputs
        self.constant = constant

    def expect(self, *counts: int) -> None:
        if len(self.inputs) not in counts:
            expected = " or ".join(map(str, counts))
            raise LayerValidationError(f"expected {expected} inputs, got {len(self.inputs)}")

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def info(self, position: int) -> TensorInfo:
        info = self.inputs[position] if position < len(self.inputs) else None
        if info is None:
            raise LayerValidationError(f"input {position} is missing")
        return info

    def shape(self, position: int, *ranks: int) -> Shape:
        """The shape of an input, which must have one of `ranks` if any are given."""
        shape = self.info(position).shape
        if ranks and len(shape) not in ranks:
            expected = " or ".join(map(str, ranks))
            raise LayerValidationError(f"input {position} must have rank {expected}, but has shape {shape}")
        return shape

    def shapes(self) -> list[Shape]:
        """The shapes of all the inputs, of which there is at least one."""
        return [self.shape(position) for position in range(len(self.inputs) or 1)]

    def require_shape(self, position: int, shape: Shape) -> None:
        actual = self.shape(position)
        check(actual == shape, f"input {position} must have shape {shape}, but has {actual}")

    def require_size(self, position: int, size: int) -> None:
        actual = self.info(position).size
        check(actual == size, f"input {position} must have {size} elements, but has {actual}")

    def integers(self, position: int, shape: Shape | None = None) -> list[int]:
        """The values of a shape operand, flattened. They may be Extents."""
        dtype = self.info(position).dtype
        check(dtype.is_integer, f"input {position} must hold integers, not {dtype}")
        if shape is not None:
            self.require_shape(position, shape)
        return list(self.constant(position).reshape(-1).tolist())

    def vector(self, position: int) -> Shape:
        return tuple(self.integers(position, self.shape(position, 1)))

    def integer(self, position: int) -> int:
        self.require_size(position, 1)
        return self.integers(position)[0]

    def pairs(self, position: int, count: int) -> list[tuple[int, int]]:
        """Paddings or crops: the amounts before and after each of `count` axes."""
        amounts = self.integers(position, (count, 2))
        check(all(amount >= 0 for amount in amounts), f"input {position} has negative amounts: {amounts}")
        return list(zip(amounts[::2], amounts[1::2], strict=True))


ShapeRule = Callable[[Operands], Shape | list[Shape]]

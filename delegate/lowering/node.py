"""What a `validate_*_operator` function is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.model import Graph, Operator
from litekiln.graph.tensor import Array, DType, Quantization, Shape, TensorInfo
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.derived import fixed_values, general_values

Result = TypeVar("Result")
Call = Callable[[Graph, Sequence[Buffer], Builder], list[Buffer]]  # (subgraph, its inputs, _) -> its outputs


def require(condition: object, reason: str) -> None:
    """Leave the node to TfLite, for this reason, unless `condition` holds."""
    if not condition:
        raise UnsupportedError(reason)


@dataclass(frozen=True)
class Operand:
    """An input or an output of a node, with its current shape."""

    info: TensorInfo

    @property
    def shape(self) -> Shape:
        return self.info.shape

    @property
    def dtype(self) -> DType:
        return self.info.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self.info.quantization

    @property
    def scale(self) -> float:
        """The one scale, or 0 if there is none, as in TfLite."""
        return 0.0 if self.quantization is None else float(self._per_tensor().scales[0])

    @property
    def zero_point(self) -> int:
        return 0 if self.quantization is None else int(self._per_tensor().zero_points[0])

    def _per_tensor(self) -> Quantization:
        assert self.quantization is not None
        require(not self.quantization.is_per_axis, "per-axis quantization is not supported on this operand")
        return self.quantization


@dataclass(frozen=True)
class Input(Operand):
    """An input and the `buffer` of its values, which is dense if they are sparse, and int8 for int4."""

    buffer: Buffer
    is_variable: bool = False
    is_sparse: bool = False
    # For a large constant: the same values as an input of the computation, read where they lie in the model.
    table: Buffer | None = None

    def constant(self, role: str) -> Array:
        """The values, which must be known while compiling. It fixes any free size that they depend on."""
        require(self.buffer.is_known, f"the {role} must be constant")
        return fixed_values(self.buffer)

    def sizes(self, role: str) -> Array:
        """As `constant`, but values that depend on free sizes stay Extents where they can."""
        return general_values(self.buffer) if self.buffer.derivation else self.constant(role)


def _no_call(graph: Graph, arguments: Sequence[Buffer], build: Builder) -> list[Buffer]:
    raise UnsupportedError("only control flow calls subgraphs")


@dataclass(frozen=True)
class Node:
    """An operator whose shape rule has passed, so its operand counts and output shapes are right."""

    operator: Operator
    operands: Sequence[Input | None]  # None where an optional input is left out
    outputs: Sequence[Operand]
    build: Builder
    intermediates: Sequence[Operand] = ()
    updates: dict[int, Buffer] = field(default_factory=dict)  # new values of variables, by input position
    shared: MutableMapping[Hashable, Any] = field(default_factory=dict)  # see `once`
    call: Call = _no_call  # lowers one of the operator's subgraphs into a builder
    is_claimed: bool = False  # then only these shapes matter, and TfLite cannot take the node back

    def once(self, key: Hashable, make: Callable[[], Result]) -> Result:
        """What `make` builds, unless an earlier node has built it under the same key."""
        if key not in self.shared:
            self.shared[key] = make()
        result: Result = self.shared[key]
        return result

    @property
    def options(self) -> Mapping[str, Any]:
        """Every option of the operator, defaults included."""
        return self.operator.options

    @property
    def inputs(self) -> list[Input]:
        return [self.input(position) for position in range(len(self.operands))]

    @property
    def output(self) -> Operand:
        return self.outputs[0]

    def input(self, position: int) -> Input:
        operand = self.optional_input(position)
        if operand is None:
            raise UnsupportedError(f"input {position} is missing")
        return operand

    def optional_input(self, position: int) -> Input | None:
        return self.operands[position] if position < len(self.operands) else None


Validator = Callable[[Node], Buffer | Sequence[Buffer]]


@dataclass(frozen=True)
class Support:
    """How litekiln runs an operator. `types` and `limits` are the text of its row in the manual."""

    validate: Validator  # returns the outputs' buffers, or raises UnsupportedError
    types: str
    limits: str = ""
    is_user_defined: bool = False  # then the cache knows nothing of its code
    finds_shapes: bool = False  # there is no shape rule: the outputs get the shapes of the buffers

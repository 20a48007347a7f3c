"""A model as TfLite describes it: tensors, and operators that name them by index."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from litekiln.graph.tensor import Array, Shape, TensorInfo

ABSENT = -1  # the index of an optional input that is left out


@dataclass(frozen=True, eq=False)
class SparseLevel:
    """One level of a sparse tensor: dense with `size` entries, or compressed rows."""

    size: int = 0
    segments: Array | None = None
    indices: Array | None = None


@dataclass(frozen=True, eq=False)
class Sparsity:
    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    levels: tuple[SparseLevel, ...]


@dataclass(frozen=True)
class Blockwise:
    """Quantization with a scale for each block of elements. Other tensors of the graph hold the scales."""

    scales: int
    zero_points: int  # or ABSENT
    block_size: int  # along the last axis
    block_shape: tuple[int, ...] = ()  # where blocks span several axes


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    info: TensorInfo
    data: Array | None = None  # a constant's values; flat if the tensor is sparse
    is_variable: bool = False
    signature: Shape | None = None  # the shape with -1 on each free axis
    sparsity: Sparsity | None = None
    blockwise: Blockwise | None = None
    calibration: tuple[Array, Array] | None = None  # the least and greatest values that a quantizer saw
    type_name: str = ""  # what the elements really are, where `info.dtype` is OTHER


@dataclass(frozen=True, eq=False)
class Operator:
    code: str  # a builtin's name in the schema, such as "CONV_2D", or a custom operator's name
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any] = field(default_factory=dict)  # see `graph.options`
    version: int = 1
    intermediates: tuple[int, ...] = ()
    is_custom: bool = False
    mutates: tuple[bool, ...] = ()  # for each input, whether it is a variable that is written; seldom stated
    subgraphs: tuple[Graph, ...] = field(default=(), repr=False)  # those that it calls, once it is linked


@dataclass(eq=False)
class Graph:
    """One subgraph, with its operators in an order in which they can run."""

    tensors: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    name: str = "main"
    # Once it is linked: the tensor that holds each resource variable, and the one with its last value.
    states: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Signature:
    """A named entry point: a subgraph, and its input and output tensors by name."""

    key: str
    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(eq=False)
class Model:
    subgraphs: list[Graph]  # the first is the one that `Interpreter.invoke` runs
    signatures: list[Signature] = field(default_factory=list)
    description: str = "litekiln"
    metadata: dict[str, bytes] = field(default_factory=dict)
    omissions: list[str] = field(default_factory=list)  # what its file holds that these classes cannot

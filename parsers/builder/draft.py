"""A graph under construction. It lets through only what TfLite's kernels can run."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from litekiln.graph.builder import GraphBuilder, Input
from litekiln.graph.errors import UnsupportedError
from litekiln.graph.model import Tensor
from litekiln.graph.specs import spec_of
from litekiln.graph.tensor import Array, DType, Quantization, Shape, TensorInfo
from litekiln.parsers.builder.extents import (
    Extent,
    Extents,
    FreeAxisError,
    Size,
    broadcast,
    is_fixed,
    least,
    root,
    with_placeholders,
)
from litekiln.parsers.builder.measuring import Measurer, indices
from litekiln.parsers.builder.weights import QuantizedWeights

MAX_ELEMENTS = 2**29  # 2 GiB of float32, the most that a .tflite file or a tensor arena holds
MAX_RANK = 6

_REALS = (DType.FLOAT32,)
_NARROW = (*_REALS, DType.INT32)
_NUMBERS = (*_NARROW, DType.INT64)
_BYTES = (DType.INT8, DType.UINT8)
_MOVABLE = (*_NUMBERS, *_BYTES, DType.BOOL)
STORABLE = (*_MOVABLE, DType.INT16, DType.UINT16, DType.FLOAT16, DType.FLOAT64)

# The types that an operator's kernel gives, or compares; float32 alone for any other operator.
_TYPES: dict[str, tuple[DType, ...]] = {
    code: types
    for codes, types in [
        ("ABS DIV FLOOR_DIV POW SIGN SQUARED_DIFFERENCE RANGE", _NARROW),
        ("ADD SUB MUL NEG MAXIMUM MINIMUM FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL", _NUMBERS),
        ("SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD CUMSUM PAD PADV2 MIRROR_PAD TOPK_V2 SCATTER_ND", _NUMBERS),
        ("ARG_MAX ARG_MIN", (*_NARROW, *_BYTES)),
        ("EQUAL NOT_EQUAL", (*_NUMBERS, DType.BOOL)),
        ("LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ALL REDUCE_ANY WHERE IF", (DType.BOOL,)),
        ("BROADCAST_TO CONCATENATION GATHER SELECT_V2 SLICE STRIDED_SLICE TILE TRANSPOSE", _MOVABLE),
        ("GATHER_ND", _MOVABLE),
        ("DYNAMIC_UPDATE_SLICE", (*_NUMBERS, DType.INT8, DType.BOOL)),
        ("BROADCAST_ARGS PACK RANDOM_UNIFORM RANDOM_STANDARD_NORMAL", (DType.INT32,)),
        ("DEQUANTIZE", _BYTES),
        ("CAST RESHAPE SHAPE SQUEEZE WHILE", STORABLE),
    ]
    for code in codes.split()
}
_MAX_RANKS = {"PAD": 5, "PADV2": 5, "SLICE": 5, "STRIDED_SLICE": 5, "RESHAPE": 8}


def check_size(shape: Sequence[Extent]) -> None:
    """Refuse a tensor that no model can hold, before any memory goes to it."""
    sizes = with_placeholders(shape)
    if min(sizes, default=0) < 0 or math.prod(size or 1 for size in sizes) > MAX_ELEMENTS:
        raise UnsupportedError(
            f"a tensor of shape {tuple(shape)} is negative or over {MAX_ELEMENTS} elements"
        )


@dataclass
class Family:
    """What the drafts of one model share."""

    drafts: list[Draft] = field(default_factory=list)  # in the order of their subgraphs
    weights: QuantizedWeights = field(default_factory=QuantizedWeights)
    has_halves: bool = False  # whether the source stores constants in float16
    # What only a run can check. The sizes that the file states are chosen to meet these.
    zeros: set[Extent] = field(default_factory=set)
    naturals: set[Extent] = field(default_factory=set)


class Draft:
    """The builder's tensors have 1 on each free axis; `shape` gives the true extents."""

    def __init__(self, parent: Draft | None = None) -> None:
        self.parent = parent
        self.family: Family = parent.family if parent else Family()
        self.number = len(self.family.drafts)
        self.family.drafts.append(self)
        # The source node being translated; new tensors are named after it.
        self.scope: str = parent.scope if parent else ""
        self.builder = GraphBuilder(self.scope if parent else "main")
        self.sizes = Measurer(self)
        self.free_shapes: dict[int, Extents] = {}
        self.captured: dict[int, int] = {}  # a tensor of the parent -> the input that stands for it
        self._required: dict[Extent, int] = {}
        self._known: dict[Hashable, int] = {}

    def shape(self, index: int) -> Extents:
        return self.free_shapes.get(index) or self.builder.info(index).shape

    def dtype(self, index: int) -> DType:
        return self.builder.info(index).dtype

    def input(self, name: str, shape: Sequence[Extent], dtype: DType) -> int:
        index = self.builder.input(name, TensorInfo(with_placeholders(shape), dtype))
        self._set_shape(index, shape)
        for extent in shape:  # so that no later tensor is asked for a size that the input has
            if isinstance(extent, Size):
                self.sizes.scalar(extent)
        return index

    def capture(self, index: int) -> int:
        """The input of this subgraph that receives a tensor of its parent."""
        assert self.parent
        if index not in self.captured:
            self.captured[index] = self.input("", self.parent.shape(index), self.parent.dtype(index))
        return self.captured[index]

    def may_be_equal(self, left: Sequence[Extent], right: Sequence[Extent]) -> bool:
        """Whether two shapes can agree. Where free axes decide it, TfLite checks at run time."""
        differences = [first - second for first, second in zip(left, right, strict=False)]
        if len(left) != len(right) or any(with_placeholders(differences, 0)):
            return False
        self.family.zeros.update(differences)
        self._required.update(filter(None, map(root, differences)))
        return True

    def broadcast(self, *shapes: Sequence[Extent]) -> Extents:
        result = broadcast(*shapes)
        for shape in shapes:
            for extent, wanted in zip(reversed(shape), reversed(result), strict=False):
                if isinstance(extent, Size) and not isinstance(wanted, Size):
                    self.family.zeros.add((extent - 1) * (extent - wanted))
        return result

    def required_size(self, axis: Extent) -> int | None:
        """The only size at which a free axis of an input can suit the model, if there is just one."""
        return self._required.get(axis)

    def is_natural(self, extent: Extent) -> bool:
        """Whether the extent is known never to be negative."""
        if least(extent) >= 0 or self.sizes.is_length(extent):
            return True
        return self.parent is not None and self.parent.is_natural(extent)

    def emit(self, code: str, inputs: Sequence[Input], **arguments: Any) -> int:
        return self.emit_many(code, inputs, **arguments)[0]

    def emit_once(self, code: str, inputs: Sequence[int], **arguments: Any) -> int:
        key = (code, *inputs, *arguments.items())
        if key not in self._known:
            self._known[key] = self.emit(code, inputs, **arguments)
        return self._known[key]

    def emit_many(
        self,
        code: str,
        inputs: Sequence[Input],
        *,
        shape: Sequence[Extent] | None = None,
        shapes: Sequence[Sequence[Extent]] | None = None,
        dtypes: Sequence[DType] = (),
        **arguments: Any,
    ) -> tuple[int, ...]:
        """Add an operator.

        `shape` is its result's, and is used where free axes keep the operator's shape rule from working.
        `shapes` always stands in for the rule. `dtypes` is for outputs whose types differ.
        """
        operands = [self._constant(item) if isinstance(item, np.ndarray) else item for item in inputs]
        main = operands[spec_of(code).main_input]
        assert main is not None
        if self.dtype(main) not in _TYPES.get(code, _REALS):
            raise UnsupportedError(f"TfLite's {code} does not take {self.dtype(main)}")
        if shapes is None and not (self.free_shapes.keys().isdisjoint(operands) and is_fixed(shape or ())):
            if shape is None:
                raise FreeAxisError("it cannot be converted with a free axis")
            shapes = [shape]
        name = f"{self.scope}/{code.lower()}_{len(self.builder.graph.operators)}"
        stated = None if shapes is None else list(map(with_placeholders, shapes))
        outputs = self.builder.add_many(code, operands, name=name, shapes=stated, **arguments)
        for index, dtype in zip(outputs, dtypes, strict=False):
            self.builder.graph.tensors[index] = _retyped(self.builder.graph.tensors[index], dtype)
        for index, extents in zip(outputs, shapes or (), strict=False):
            self._set_shape(index, extents)
        result, limit = self.shape(outputs[0]), _MAX_RANKS.get(code, MAX_RANK)
        check_size(result)
        if len(result) > limit:
            raise UnsupportedError(f"TfLite's {code} takes at most {limit} axes, and {result} has more")
        return outputs

    def _set_shape(self, index: int, shape: Sequence[Extent]) -> None:
        if not is_fixed(shape):
            self.free_shapes[index] = tuple(shape)
            self.sizes.note(index)

    def copy(self, source: Input, shape: Extents) -> int:
        """A new tensor with the elements of `source` in the given shape."""
        if not shape:  # an empty shape tensor would have no data, and TfLite would not take it for a constant
            return self.emit("RESHAPE", [source], shape=())
        if sum(isinstance(extent, Size) for extent in shape) <= (0 not in shape):
            return self.emit("RESHAPE", [source, indices(with_placeholders(shape, -1))], shape=shape)
        if isinstance(source, int):
            self.sizes.note(source)
        return self.emit("RESHAPE", [source, self.sizes.vector(shape)], shape=shape)

    def reshape(self, index: int, shape: Extents) -> int:
        if self.shape(index) == shape:
            return index
        key = ("RESHAPE", index, shape)
        if key not in self._known:
            self._known[key] = self.copy(index, shape)
        return self._known[key]

    def transpose(self, index: int, axes: Shape) -> int:
        key = ("TRANSPOSE", index, axes)
        if key not in self._known:
            shape = [self.shape(index)[axis] for axis in axes]
            self._known[key] = self.emit("TRANSPOSE", [index, indices(axes)], shape=shape)
        return self._known[key]

    def add_output(self, source: Input, shape: Extents) -> int:
        """Make an operand the next output, through a copy if it is not a computed tensor of its own."""
        graph = self.builder.graph
        if not isinstance(source, int) or source in graph.inputs or source in graph.outputs:
            source = self.copy(source, shape)
        graph.outputs.append(source)
        return source

    def filter(self, weights: Input, output_axis: int) -> Input:
        """A layer's weights: the integers behind them, if the model multiplies by those."""
        found = self.family.weights.find(weights, output_axis) if isinstance(weights, np.ndarray) else None
        if not found or not found.is_dynamic:
            return weights
        # TfLite's convolutions quantize their input asymmetrically only if each channel has a scale.
        scales = np.broadcast_to(found.quantization.scales, found.integers.shape[output_axis])
        quantization = Quantization(scales, np.zeros(len(scales), np.int64), output_axis)
        key = (
            "filter",
            found.integers.shape,
            hashlib.sha256(found.integers.tobytes()).digest(),
            quantization,
        )
        if key not in self._known:
            self._known[key] = self.builder.constant(found.integers, quantization)
        return self._known[key]

    def _constant(self, array: Array) -> int:
        """Shared weights are stored once, and as integers if the model has them so."""
        key = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
        if key not in self._known:
            # The graph keeps the array alive, even where it is unused, and so the key valid.
            index = self.builder.constant(array)
            if found := self.family.weights.find(array):
                integers = self.builder.constant(found.integers, found.quantization)
                index = self.emit("DEQUANTIZE", [integers])
            self._known[key] = index
        return self._known[key]


def _retyped(tensor: Tensor, dtype: DType) -> Tensor:
    return replace(tensor, info=TensorInfo(tensor.info.shape, dtype))

"""The graph under construction. It lets through only what TfLite's kernels can run."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from litekiln.graph.builder import GraphBuilder, Input
from litekiln.graph.errors import UnsupportedError
from litekiln.graph.specs import spec_of
from litekiln.graph.tensor import Array, DType, Shape

MAX_ELEMENTS = 2**29  # 2 GiB of float32, the most that a .tflite file or a tensor arena holds
MAX_RANK = 6

_REALS = (DType.FLOAT32,)
_NARROW = (*_REALS, DType.INT32)
_NUMBERS = (*_NARROW, DType.INT64)
_BYTES = (DType.INT8, DType.UINT8)
_MOVABLE = (*_NUMBERS, *_BYTES, DType.BOOL)
STORABLE = (*_MOVABLE, DType.INT16, DType.FLOAT16, DType.FLOAT64)

# The types that an operator's kernel takes without quantization; float32 alone for any other operator.
_TYPES: dict[str, tuple[DType, ...]] = {
    code: types
    for codes, types in [
        ("ABS DIV FLOOR_DIV POW SIGN SQUARED_DIFFERENCE", _NARROW),
        ("ADD SUB MUL NEG MAXIMUM MINIMUM FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL", _NUMBERS),
        ("SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD CUMSUM PAD PADV2 MIRROR_PAD TOPK_V2", _NUMBERS),
        ("ARG_MAX ARG_MIN", (*_NARROW, *_BYTES)),
        ("EQUAL NOT_EQUAL", (*_NUMBERS, DType.BOOL)),
        ("LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ALL REDUCE_ANY", (DType.BOOL,)),
        ("BROADCAST_TO CONCATENATION GATHER SELECT_V2 SLICE STRIDED_SLICE TILE TRANSPOSE", _MOVABLE),
        ("CAST RESHAPE", STORABLE),
    ]
    for code in codes.split()
}


def check_size(shape: Sequence[int]) -> None:
    """Refuse a tensor that no model can hold, before any memory goes to it."""
    if min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise UnsupportedError(
            f"a tensor of shape {tuple(shape)} is negative or over {MAX_ELEMENTS} elements"
        )


def indices(values: Any) -> Array:
    """Sizes or axes as the int32 constant that TfLite's operators take."""
    return np.array(values, np.int32)


class Draft:
    def __init__(self) -> None:
        self.builder = GraphBuilder()
        self.scope = ""  # the source node being translated; new tensors are named after it
        self._known: dict[Hashable, int] = {}

    def shape(self, index: int) -> Shape:
        return self.builder.info(index).shape

    def emit(self, code: str, inputs: Sequence[Input], **arguments: Any) -> int:
        return self.emit_many(code, inputs, **arguments)[0]

    def emit_many(self, code: str, inputs: Sequence[Input], **arguments: Any) -> tuple[int, ...]:
        operands = [self._constant(item) if isinstance(item, np.ndarray) else item for item in inputs]
        main = operands[spec_of(code).main_input]
        assert main is not None
        dtype = self.builder.info(main).dtype
        if dtype not in _TYPES.get(code, _REALS):
            raise UnsupportedError(f"TfLite's {code} does not take {dtype}")
        name = f"{self.scope}/{code.lower()}_{len(self.builder.graph.operators)}"
        outputs = self.builder.add_many(code, operands, name=name, **arguments)
        shape = self.shape(outputs[0])
        check_size(shape)
        limit = MAX_RANK - (code in ("PAD", "PADV2"))
        if len(shape) > limit:
            raise UnsupportedError(f"TfLite's {code} takes at most {limit} axes, and {shape} has more")
        return outputs

    def copy(self, source: Input, shape: Shape) -> int:
        """A new tensor with the elements of `source` in the given shape."""
        # An empty shape tensor would have no data, and TfLite would not take it for a constant.
        return self.emit("RESHAPE", [source, indices(shape)] if shape else [source])

    def reshape(self, index: int, shape: Shape) -> int:
        if self.shape(index) == shape:
            return index
        key = ("RESHAPE", index, shape)
        if key not in self._known:
            self._known[key] = self.copy(index, shape)
        return self._known[key]

    def transpose(self, index: int, axes: Shape) -> int:
        key = ("TRANSPOSE", index, axes)
        if key not in self._known:
            self._known[key] = self.emit("TRANSPOSE", [index, indices(axes)])
        return self._known[key]

    def _constant(self, array: Array) -> int:
        """Shared weights are stored once. The graph keeps the memory alive, and so the key valid."""
        key = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
        if key not in self._known:
            self._known[key] = self.builder.constant(array)
        return self._known[key]

"""Build a graph one operator at a time, with the shapes and types of the outputs inferred."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from litekiln.graph.errors import InvalidArgumentError, UnsupportedError
from litekiln.graph.model import ABSENT, Graph, Operator, Tensor
from litekiln.graph.options import Options, with_defaults
from litekiln.graph.shapes import resolve_axis
from litekiln.graph.specs import infer_shapes, is_known_custom, spec_of
from litekiln.graph.tensor import Array, DType, Quantization, Shape, TensorInfo

# A tensor's index, values for a new constant, or None for an optional input that is left out.
Input = int | Array | None


class GraphBuilder:
    """Tensors are named by their indices, which `input`, `constant` and `add` return."""

    def __init__(self, name: str = "main") -> None:
        self.graph = Graph(name=name)

    def info(self, index: int) -> TensorInfo:
        return self.graph.tensors[index].info

    def tensor(self, tensor: Tensor) -> int:
        """Add any tensor, such as a variable, a sparse constant or an intermediate."""
        index = len(self.graph.tensors)
        self.graph.tensors.append(tensor if tensor.name else replace(tensor, name=f"tensor_{index}"))
        return index

    def input(self, name: str, info: TensorInfo, signature: Shape | None = None) -> int:
        self.graph.inputs.append(self.tensor(Tensor(name, info, signature=signature)))
        return self.graph.inputs[-1]

    def constant(
        self, array: Array, quantization: Quantization | None = None, *, dtype: DType | None = None
    ) -> int:
        """Add a constant of the array's type, or of `dtype`, which int4 values need."""
        array = np.asarray(array, dtype.numpy if dtype else None)
        return self.tensor(Tensor("", TensorInfo(array.shape, dtype or DType.of(array), quantization), array))

    def add(self, code: str, inputs: Sequence[Input], **arguments: Any) -> int:
        """Add an operator that has one output, and return that. The arguments are those of `add_many`."""
        outputs = self.add_many(code, inputs, **arguments)
        if len(outputs) != 1:
            raise InvalidArgumentError(f"{code} has {len(outputs)} outputs here; use add_many")
        return outputs[0]

    def add_many(
        self,
        code: str,
        inputs: Sequence[Input],
        *,
        dtype: DType | None = None,
        quantization: Quantization | None = None,
        shapes: Sequence[Shape] | None = None,
        name: str = "",
        version: int = 1,
        intermediates: Sequence[int] = (),
        **options: Any,
    ) -> tuple[int, ...]:
        """Add an operator, and return its outputs.

        By default they have the operator's usual type, and the quantization of its main input if the types
        are the same. `shapes` stands in for the shape rule where there is none or it lacks a constant.
        """
        indices = tuple(self._index(item) for item in inputs)
        infos = [None if index == ABSENT else self.info(index) for index in indices]
        options = with_defaults(code, _implied_options(code, infos, options) | options)
        operator = Operator(code, indices, (), options, version, tuple(intermediates), is_known_custom(code))
        if shapes is None:
            shapes = infer_shapes(operator, infos, lambda position: self._value(indices[position]))
        dtype, inherited = _element_type(operator, infos, dtype)
        outputs = tuple(
            self.tensor(
                Tensor(
                    f"{name}:{position}" if name and position else name,
                    TensorInfo(tuple(shape), dtype, quantization or inherited),
                )
            )
            for position, shape in enumerate(shapes)
        )
        self.graph.operators.append(replace(operator, outputs=outputs))
        return outputs

    def finish(self, outputs: Sequence[int]) -> Graph:
        self.graph.outputs = list(outputs)
        return self.graph

    def _index(self, item: Input) -> int:
        if item is None:
            return ABSENT
        return item if isinstance(item, int) else self.constant(item)

    def _value(self, index: int) -> Array:
        tensor = self.graph.tensors[index]
        if tensor.data is None:
            raise UnsupportedError(f"an output's shape depends on {tensor.name!r}, which is not a constant")
        return tensor.data


def _implied_options(code: str, inputs: Sequence[TensorInfo | None], given: Options) -> Options:
    """The options that only repeat what the operands say."""
    match code, inputs:
        case "PACK", _:
            return {"values_count": len(inputs)}
        case "UNPACK", [TensorInfo(shape)]:
            return {"num": shape[resolve_axis(given.get("axis", 0), len(shape))]}
        case "SPLIT_V", [_, TensorInfo() as sizes, _]:
            return {"num_splits": sizes.size}
        case "DEPTHWISE_CONV_2D", [TensorInfo([*_, channels]), TensorInfo([*_, outputs]), *_] if channels:
            return {"depth_multiplier": outputs // channels}
    return {}


def _element_type(
    operator: Operator, inputs: Sequence[TensorInfo | None], dtype: DType | None
) -> tuple[DType, Quantization | None]:
    spec = spec_of(operator.code)
    main = dict(enumerate(inputs)).get(spec.main_input) or TensorInfo((), DType.FLOAT32)
    stated = operator.options.get("output_type") or operator.options.get("out_type")
    dtype = dtype or stated or spec.output_type or main.dtype
    return dtype, main.quantization if dtype is main.dtype else None

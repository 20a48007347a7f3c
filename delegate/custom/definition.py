"""Turns a user's two functions into an operator's spec and lowering."""

from __future__ import annotations

import contextlib
import inspect
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from litekiln.custom.tensors import Build, Tensor, as_shape
from litekiln.graph.builtins import builtin_number
from litekiln.graph.errors import InvalidArgumentError, LayerValidationError, UnsupportedError
from litekiln.graph.option_layouts import FLEXBUFFER, RAW, read_flexbuffer
from litekiln.graph.shapes import broadcast_shape
from litekiln.graph.shapes.operands import Operands
from litekiln.graph.specs import OperatorSpec
from litekiln.graph.tensor import Array, Shape
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.builder import Builder
from litekiln.kernels.ir.expression import FLOAT32, cast, load
from litekiln.lowering.node import Input, Node, Operand, Support
from litekiln.lowering.quantized import dequantize, quantize
from litekiln.lowering.registry import define

Function = TypeVar("Function", bound=Callable[..., Any])


def operator(name: str, *, shape: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """Define the custom operator `name` by the function below, in place of any earlier definition.

    The function takes a `Build`, then the node's inputs, then any of its options by name. It returns a
    tensor for each output. `shape` takes the same inputs and options, and returns the output's shape or
    a list of shapes. By default the output has the shape to which the inputs broadcast.
    """
    if not isinstance(name, str) or not name:
        raise InvalidArgumentError('an operator needs its name, as in @litekiln.operator("MyOp")')
    if builtin_number(name) is not None:
        raise InvalidArgumentError(f"{name} is the name of a builtin operator, not of a custom one")
    if shape is not None and not callable(shape):
        raise InvalidArgumentError(f"the shape rule of {name!r} must be a function of its inputs")

    def decorate(lower: Function) -> Function:
        if not callable(lower) or not inspect.signature(lower).parameters:
            raise InvalidArgumentError(f"the lowering of {name!r} must be a function of (build, *inputs)")
        user = _UserOperator(name, lower, shape or _broadcast)
        define(
            OperatorSpec(name, 1, user.shapes, FLEXBUFFER), Support(user.validate, "", is_user_defined=True)
        )
        return lower

    return decorate


@dataclass(frozen=True)
class _ShapeOperand:
    """An input as a shape rule sees it."""

    _operands: Operands
    _position: int

    @property
    def shape(self) -> Shape:
        return as_shape(self._operands.shape(self._position))

    @property
    def values(self) -> Array:
        return self._operands.constant(self._position).astype(self._operands.info(self._position).dtype.numpy)


def _broadcast(*inputs: _ShapeOperand | None) -> Shape:
    return broadcast_shape(*(operand.shape for operand in inputs if operand))


@dataclass(frozen=True)
class _UserOperator:
    name: str
    lower: Callable[..., Any]
    shape_rule: Callable[..., Any]

    def shapes(self, operands: Operands) -> list[Shape]:
        positions = range(len(operands.inputs))
        inputs = [
            _ShapeOperand(operands, position) if operands.has(position) else None for position in positions
        ]
        with self._reporting("shape rule"):
            result = _call(self.shape_rule, inputs, operands.options[RAW], _defaults(self.lower))
            is_several = isinstance(result, Sequence) and any(isinstance(item, Sequence) for item in result)
            return [as_shape(shape) for shape in (result if is_several else [result])]

    def validate(self, node: Node) -> list[Buffer]:
        inputs = [operand and Tensor(_real_values(node.build, operand)) for operand in node.operands]
        with self._reporting("lowering"):
            result = _call(self.lower, [Build(node.build), *inputs], node.options[RAW], {})
            results = result if isinstance(result, Sequence) else [result]
            if len(results) != len(node.outputs):
                raise ValueError(f"it returned {len(results)} tensors for {len(node.outputs)} outputs")
            return [_stored(node.build, *pair) for pair in zip(results, node.outputs, strict=True)]

    @contextlib.contextmanager
    def _reporting(self, part: str) -> Iterator[None]:
        """Turns a mistake into a refusal that names the user's line."""
        try:
            yield
        except (UnsupportedError, LayerValidationError):
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise UnsupportedError(
                f"the {part} of {self.name!r} failed{_users_line(error)}: {problem}"
            ) from error


def _users_line(error: Exception) -> str:
    """The innermost place outside litekiln, as " at FILE:LINE"; empty if there is none."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("litekiln", "contextlib", "inspect", "numpy"):
            place = f" at {os.path.basename(frame.f_code.co_filename)}:{line}"
    return place


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _call(
    function: Callable[..., Any], inputs: Sequence[Any], stored: bytes, defaults: Mapping[str, Any]
) -> Any:
    """Call with the inputs, and with those options in the FlexBuffer that the function has parameters for.

    Converters store more options than anyone wants, such as TensorFlow's `T`.
    """
    signature = inspect.signature(function)
    filled = signature.bind_partial(*inputs).arguments
    open_parameters = [each for each in signature.parameters.values() if each.name not in filled]
    names = {each.name for each in open_parameters if each.kind is not each.VAR_POSITIONAL}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in open_parameters)
    available = {**defaults, **(read_flexbuffer(stored) if stored and names else {})}
    options = {
        key: value for key, value in available.items() if key in names or (takes_any and key not in filled)
    }
    return function(*inputs, **options)


def _real_values(build: Builder, operand: Input) -> Buffer:
    """An input, as the floats that it stands for if it is quantised. Users get plain ints as its shape."""
    source = build.view(operand.buffer, as_shape(operand.shape))
    if operand.quantization is None:
        return source
    return build.map(source.shape, FLOAT32, lambda at: dequantize(load(source, at), operand, at))


def _stored(build: Builder, result: object, output: Operand) -> Buffer:
    """A lowering's result in the type that the model gives the output."""
    if not isinstance(result, Tensor):
        raise TypeError(f"it must return a tensor, such as build.map(...), not {type(result).__name__}")
    if result.shape != output.shape:
        raise ValueError(f"it gave the shape {result.shape}, but the shape rule gives {output.shape}")
    if output.quantization is not None:
        return build.map(
            output.shape, output.dtype, lambda at: quantize(cast(result[at], FLOAT32), output, at)
        )
    if result.buffer.dtype.is_float and not output.dtype.is_float:
        raise TypeError(f"it gave {result.dtype}, but the model's output is {output.dtype}; cast() it")
    if result.buffer.dtype is output.dtype:
        return result.buffer
    return build.map(output.shape, output.dtype, result.__getitem__)

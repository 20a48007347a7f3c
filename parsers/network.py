"""A parsed model, ready to run through the delegate or to be saved as a .tflite file."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter, load_delegate
from numpy.typing import ArrayLike

import litekiln
from litekiln.graph.errors import ExecutionError, InvalidArgumentError
from litekiln.graph.model import Graph, Tensor
from litekiln.graph.reader import read_model
from litekiln.graph.tensor import Array, DType, TensorInfo
from litekiln.graph.writer import save_model
from litekiln.parsers.names import unknown_name


class BindingInfo(NamedTuple):
    id: int  # the position among the network's inputs, or among its outputs
    info: TensorInfo


class Network:
    """A .tflite model with named inputs and outputs. Calls to `run` from several threads take turns."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self._lock = threading.Lock()
        self._settings: object = None  # those that `_interpreter` was made with
        self._interpreter: Any = None

    @cached_property
    def graph(self) -> Graph:
        """The model's main subgraph."""
        return read_model(self.content).subgraphs[0]

    @property
    def input_names(self) -> list[str]:
        return [self.graph.tensors[index].name for index in self.graph.inputs]

    @property
    def output_names(self) -> list[str]:
        return [self.graph.tensors[index].name for index in self.graph.outputs]

    def input_binding_info(self, name: str) -> BindingInfo:
        return self._binding("input", name, self.input_names, self.graph.inputs)

    def output_binding_info(self, name: str) -> BindingInfo:
        return self._binding("output", name, self.output_names, self.graph.outputs)

    def _binding(self, kind: str, name: str, names: list[str], tensors: list[int]) -> BindingInfo:
        if name not in names:
            raise InvalidArgumentError(unknown_name(kind, name, names))
        return BindingInfo(names.index(name), self.graph.tensors[tensors[names.index(name)]].info)

    def save(self, path: str | os.PathLike[str]) -> None:
        save_model(self.content, Path(path))

    def run(
        self,
        inputs: Mapping[str, ArrayLike],
        options: Mapping[str, Any] | None = None,
        *,
        num_threads: int | None = None,
    ) -> dict[str, Array]:
        """Run one inference through the delegate, to which `options` go as they would to `load_delegate`.

        The interpreter, with its compiled code and any recurrent state, is kept until the settings change.
        """
        arrays = self._checked(inputs)
        with self._lock:
            interpreter = self._prepared(dict(options or {}), num_threads)
            try:
                for index, array in arrays.items():
                    interpreter.resize_tensor_input(index, array.shape)
                interpreter.allocate_tensors()  # like the resizes, it does nothing if no shape changed
                for index, array in arrays.items():
                    interpreter.set_tensor(index, array)
                interpreter.invoke()
            except RuntimeError as error:
                raise ExecutionError(str(error)) from error
            return dict(
                zip(
                    self.output_names,
                    [_output(interpreter, index) for index in self.graph.outputs],
                    strict=True,
                )
            )

    def _checked(self, inputs: Mapping[str, ArrayLike]) -> dict[int, Array]:
        tensors = {name: self.graph.inputs[self.input_binding_info(name).id] for name in inputs}
        if missing := [name for name in self.input_names if name not in inputs]:
            raise InvalidArgumentError(f"no values were given for {', '.join(map(repr, missing))}")
        return {index: _as_input(inputs[name], self.graph.tensors[index]) for name, index in tensors.items()}

    def _prepared(self, options: dict[str, Any], num_threads: int | None) -> Any:
        if self._settings != (options, num_threads):
            try:
                delegate = load_delegate(litekiln.library_path(), options)
                self._interpreter = Interpreter(
                    model_content=self.content, experimental_delegates=[delegate], num_threads=num_threads
                )
            except ValueError as error:
                raise InvalidArgumentError(str(error)) from error
            except RuntimeError as error:
                raise ExecutionError(str(error)) from error
            self._settings = (options, num_threads)
        return self._interpreter


def _output(interpreter: Any, index: int) -> Array:
    try:
        return np.asarray(interpreter.get_tensor(index))
    except ValueError as error:  # LiteRT cannot read a tensor that an inference left empty
        details = next(item for item in interpreter.get_output_details() if item["index"] == index)
        if details["shape"].all():
            raise ExecutionError(str(error)) from error
        return np.empty(details["shape"], details["dtype"])


def _as_input(values: ArrayLike, tensor: Tensor) -> Array:
    """The values in the input's type. Only a float input may round them."""
    given, dtype = np.asarray(values), tensor.info.dtype
    sizes = tensor.signature or tensor.info.shape
    if given.ndim != len(sizes) or any(
        size not in (-1, got) for size, got in zip(sizes, given.shape, strict=True)
    ):
        raise InvalidArgumentError(f"input {tensor.name!r} must have shape {sizes}, not {given.shape}")
    if dtype is DType.STRING:
        return given
    if given.dtype.kind in ("biuf" if dtype.is_float else "biu"):
        array = given.astype(dtype.numpy, copy=False)
        if dtype.is_float or array is given or np.array_equal(array, given):
            return array
    raise InvalidArgumentError(
        f"input {tensor.name!r} is {dtype}, which cannot hold these {given.dtype} values"
    )

"""Runs any subgraph of an interpreter. This is the only use of LiteRT's private wrapper.

The public interface reaches other subgraphs only through a signature's runner, which resizes and copies on
every call, and cannot allocate without running. Start-up is measured through this module, so it imports
nothing of litekiln.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from litekiln.graph.tensor import Array, Shape


class Subgraph:
    """Tensors are named by their indices in the subgraph."""

    def __init__(self, interpreter: Any, number: int) -> None:
        self._interpreter = interpreter  # it keeps the delegates alive
        self._wrapper = _wrapper_of(interpreter)
        self._number = number
        self.invoke = partial(self._wrapper.Invoke, number)  # no Python frame, since this is what is timed

    @staticmethod
    def of_signature(interpreter: Any, key: str) -> Subgraph:
        return Subgraph(interpreter, _wrapper_of(interpreter).GetSubgraphIndexFromSignature(key))

    def resize(self, tensor: int, shape: Shape) -> None:
        is_strict = False
        self._wrapper.ResizeInputTensor(tensor, np.array(shape, np.int32), is_strict, self._number)

    def allocate(self) -> None:
        self._wrapper.AllocateTensors(self._number)

    def shape(self, tensor: int) -> Shape:
        return tuple(self._wrapper.TensorSize(tensor, self._number).tolist())

    def write(self, tensor: int, values: Array) -> None:
        self._wrapper.SetTensor(tensor, values, self._number)

    def read(self, tensor: int) -> Array:
        shape = self.shape(tensor)
        if 0 in shape:  # it may have no memory, which TfLite refuses to read
            return np.zeros(shape, self._wrapper.TensorType(tensor, self._number))
        return np.asarray(self._wrapper.GetTensor(tensor, self._number))


def _wrapper_of(interpreter: Any) -> Any:
    return interpreter._interpreter

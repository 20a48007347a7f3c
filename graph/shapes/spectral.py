"""The operators of audio front ends. TfLite runs them, but the nodes behind them need their shapes."""

from __future__ import annotations

from litekiln.graph.shapes.operands import Operands, check
from litekiln.graph.tensor import Shape


def real_transform(operands: Operands) -> Shape:
    operands.expect(2)
    shape = operands.shape(0)
    height, width = operands.integers(1, (2,))
    check(len(shape) >= 2, f"the input must have at least two axes, but has shape {shape}")
    return (*shape[:-2], height, width // 2 + 1)

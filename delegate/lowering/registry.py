"""Every operator that litekiln takes. Each family's file lists its own."""

from __future__ import annotations

from litekiln.lowering.node import Support
from litekiln.operators import (
    activation,
    binary,
    comparison,
    conversion,
    convolution,
    gathering,
    generating,
    joining,
    lstm,
    matrix,
    normalization,
    padding,
    pooling,
    reduction,
    reshaping,
    resizing,
    slicing,
    softmax,
    unary,
)

_FAMILIES: list[dict[str, Support]] = [
    activation.OPERATORS,
    binary.OPERATORS,
    comparison.OPERATORS,
    conversion.OPERATORS,
    normalization.OPERATORS,
    reduction.OPERATORS,
    softmax.OPERATORS,
    unary.OPERATORS,
    gathering.OPERATORS,
    generating.OPERATORS,
    joining.OPERATORS,
    padding.OPERATORS,
    reshaping.OPERATORS,
    resizing.OPERATORS,
    slicing.OPERATORS,
    convolution.OPERATORS,
    lstm.OPERATORS,
    matrix.OPERATORS,
    pooling.OPERATORS,
]

OPERATORS = {code: support for family in _FAMILIES for code, support in family.items()}

"""Every operator that litekiln takes. Each family's file lists its own."""

from __future__ import annotations

from litekiln.operators import (
    convolution,
    gathering,
    generating,
    joining,
    matrix,
    padding,
    pooling,
    reshaping,
    resizing,
    slicing,
)
from litekiln.operators.node import Support

_FAMILIES: list[dict[str, Support]] = [
    gathering.OPERATORS,
    generating.OPERATORS,
    joining.OPERATORS,
    padding.OPERATORS,
    reshaping.OPERATORS,
    resizing.OPERATORS,
    slicing.OPERATORS,
    convolution.OPERATORS,
    matrix.OPERATORS,
    pooling.OPERATORS,
]

OPERATORS = {code: support for family in _FAMILIES for code, support in family.items()}

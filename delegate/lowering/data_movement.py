"""What the operators that only move elements have in common: the types they take, and their checks."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from litekiln.graph.tensor import Array, DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import INT32, INT64, Expr, load
from litekiln.kernels.ir.indexing import look_up
from litekiln.lowering.elementwise import type_names
from litekiln.lowering.node import Input, Node, Operand, require
from litekiln.lowering.quantized import QUANTIZED, require_same_type, require_symmetric_int16, require_type

Types = frozenset[DType]

INT32_ONLY: Types = frozenset({INT32})
INDICES: Types = frozenset({INT32, INT64})
NUMBERS: Types = INDICES | {DType.FLOAT32, *QUANTIZED}
USUAL: Types = NUMBERS | {DType.BOOL, DType.FLOAT16}
ANY: Types = USUAL | {DType.UINT16, DType.UINT32, DType.FLOAT64}


def listed(types: Types) -> str:
    return "any but int4" if types == ANY else type_names(dtype for dtype in DType if dtype in types)


def require_copyable(node: Node, types: Types, *sources: Input) -> None:
    """Refuse the node unless the sources and its outputs have one type, which is among `types`."""
    require_type(sources[0], types)
    require_same_type(*sources, *node.outputs)


def copied_input(node: Node, types: Types, position: int = 0) -> Input:
    """The input whose elements the outputs hold."""
    source = node.input(position)
    require_copyable(node, types, source)
    return source


def is_quantized_alike(first: Operand, second: Operand) -> bool:
    return (first.scale, first.zero_point) == (second.scale, second.zero_point)


def require_quantized_alike(node: Node, *sources: Operand) -> None:
    is_alike = all(is_quantized_alike(source, output) for source in sources for output in node.outputs)
    require(is_alike, "the inputs and the output differ in scale or zero point")


def require_quantization_kept(node: Node, source: Operand) -> None:
    """What TfLite asks of the operators that copy quantized elements and check them at all."""
    require_quantized_alike(node, source)
    require_symmetric_int16(source)


def integers(node: Node, position: int, role: str, types: Types = INDICES) -> list[int]:
    """The values of a shape operand, flattened. They may be Extents."""
    require_type(node.input(position), types, role)
    return list(node.input(position).sizes(role).reshape(-1).tolist())


def only_element(buffer: Buffer) -> Expr:
    return load(buffer, [0] * buffer.rank)


def offset_by(indices: Iterable[Expr], offsets: Iterable[Expr | int]) -> list[Expr]:
    return [index + offset for index, offset in zip(indices, offsets, strict=True)]


def tabulated(table: Array, index: Expr) -> Expr:
    """table[index], as a formula if there is a simple one: back ends see through those."""
    if len(table) < 2:
        return look_up(table.astype(np.int32), index)
    first = int(table[0])
    steps = np.arange(len(table))
    stride = int(table[1]) - first
    repeats = int((table == first).sum())
    if (table == first + steps * stride).all():
        return index * stride + first
    if (table == first + steps // repeats).all():
        return index // repeats + first
    return look_up(table.astype(np.int32), index)

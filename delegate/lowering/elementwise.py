"""What the families of elementwise operators share: each is a table of rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from litekiln.graph.tensor import DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr
from litekiln.kernels.ir.indexing import load_broadcast
from litekiln.lowering.node import Node, Support
from litekiln.lowering.quantized import require_quantized, require_same_type, require_type

Formula = Callable[..., Expr]  # (node, an element of each input) -> the output's element

FLOAT = (DType.FLOAT32,)
FLOATS = (DType.FLOAT32, DType.FLOAT16)
INTEGERS = (DType.INT32, DType.INT64)
SIGNED_QUANTIZED = (DType.INT8, DType.INT16)


@dataclass(frozen=True)
class Rule:
    """An operator's formula on the stored values, and the one that takes their scales into account."""

    plain: Formula
    plain_types: tuple[DType, ...]
    quantized: Formula | None = None
    quantized_types: tuple[DType, ...] = ()
    limits: str = ""


def ignoring_node(function: Callable[..., Expr]) -> Formula:
    return lambda _, *values: function(*values)


def type_names(dtypes: Iterable[DType]) -> str:
    return ", ".join(dict.fromkeys(map(str, dtypes)))


def map_elements(node: Node, formula: Formula) -> Buffer:
    return node.build.map(
        node.output.shape,
        node.output.dtype,
        lambda at: formula(node, *(load_broadcast(operand.buffer, at) for operand in node.inputs)),
    )


def validate_elementwise_operator(rule: Rule, node: Node, result_type: DType | None = None) -> Buffer:
    """Lower a node by its family's rule. The output has the inputs' type, unless `result_type` is given."""
    first = node.input(0)
    operands = [*node.inputs] if result_type else [*node.inputs, node.output]
    require_type(first, rule.plain_types + rule.quantized_types)
    require_same_type(*operands)
    require_type(node.output, [result_type or first.dtype])
    needs_scales = first.dtype not in rule.plain_types or any(operand.quantization for operand in operands)
    if rule.quantized and first.dtype in rule.quantized_types and needs_scales:
        require_quantized(*operands)
        return map_elements(node, rule.quantized)
    return map_elements(node, rule.plain)


def family(rules: Mapping[str, Rule], result_type: DType | None = None) -> dict[str, Support]:
    return {
        code: Support(
            partial(validate_elementwise_operator, rule, result_type=result_type),
            type_names(rule.plain_types + rule.quantized_types),
            rule.limits,
        )
        for code, rule in rules.items()
    }

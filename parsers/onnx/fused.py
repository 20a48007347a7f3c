"""The simpler of the fused operators that ONNX Runtime's optimizer leaves in published models."""

from __future__ import annotations

from functools import partial

from litekiln.parsers.builder.arithmetic import moments
from litekiln.parsers.builder.layers import matmul, swap_last_axes
from litekiln.parsers.builder.value import Value, apply
from litekiln.parsers.source import Node, Translator


def _biased(node: Node, value: Value, position: int) -> Value:
    return value + bias if (bias := node.optional(position)) else value


def _gelu(approximate: bool, node: Node) -> Value:
    return apply("GELU", _biased(node, node.input(), 1), approximate=approximate)


def _skip_layer_norm(node: Node) -> list[Value]:
    total = _biased(node, node.input(0), 4) + node.input(1)
    centred, mean, gain = moments(total, [-1], node.get("epsilon", 1e-12))
    return [_biased(node, centred * gain * node.input(2), 3), mean, gain, total]


def _product(node: Node) -> Value:
    node.require("transBatchA", 0)
    node.require("transBatchB", 0)
    left, right = (
        swap_last_axes(node.input(place), node.get(f"trans{name}", 0)) for place, name in enumerate("AB")
    )
    return matmul(left, right) * float(node.get("alpha", 1))


TRANSLATORS: dict[str, Translator] = {
    "com.microsoft.BiasGelu": partial(_gelu, False),
    "com.microsoft.FastGelu": partial(_gelu, True),
    "com.microsoft.FusedMatMul": _product,
    "com.microsoft.Gelu": partial(_gelu, False),
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
}

"""ONNX's random operators. They follow ONNX's distributions, but draw other numbers than its runtimes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
from onnx import TensorProto

from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder.arithmetic import arg_extreme, clip
from litekiln.parsers.builder.extents import Extent, product
from litekiln.parsers.builder.movement import reshape, unsqueeze
from litekiln.parsers.builder.value import Value, apply, cast
from litekiln.parsers.onnx.tensors import element_type
from litekiln.parsers.source import Node, Translator


def _draw(code: str, node: Node, shape: Sequence[Extent]) -> Value:
    """Without a seed, TfLite picks one for each interpreter."""
    seeds = {"seed": int(np.float32(node.get("seed")).view(np.int32)), "seed2": 1} if node.has("seed") else {}
    count = product(shape)
    index = node.draft.emit(
        code, [node.draft.sizes.vector([count])], shapes=[[count]], dtype=DType.FLOAT32, **seeds
    )
    return reshape(Value.tensor(node.draft, index), shape)


def _random(is_normal: bool, node: Node) -> Value:
    shape = node.input().shape if node.operator.endswith("Like") else node.get("shape")
    if is_normal:
        drawn = _draw("RANDOM_STANDARD_NORMAL", node, shape) * node.get("scale", 1.0) + node.get("mean", 0.0)
    else:
        low, high = node.get("low", 0.0), node.get("high", 1.0)
        drawn = _draw("RANDOM_UNIFORM", node, shape) * (high - low) + low
    usual = node.input().dtype if node.operator.endswith("Like") else DType.FLOAT32
    return cast(drawn, element_type(node.get("dtype")) if node.has("dtype") else usual)


def _multinomial(node: Node) -> Value:
    """The class with the greatest sum of its logarithmic odds and Gumbel noise."""
    odds = node.input()
    check(odds.rank == 2, f"odds of shape {odds.shape} are not a matrix")
    uniform = _draw("RANDOM_UNIFORM", node, (odds.shape[0], node.get("sample_size", 1), odds.shape[1]))
    noise = apply("LOG", apply("NEG", apply("LOG", clip(uniform, 1e-30, None))))
    return arg_extreme(
        "ARG_MAX", unsqueeze(odds, [1]) - noise, 2, element_type(node.get("dtype", TensorProto.INT32))
    )


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(["RandomNormal", "RandomNormalLike"], partial(_random, True)),
    **dict.fromkeys(["RandomUniform", "RandomUniformLike"], partial(_random, False)),
    "Multinomial": _multinomial,
}

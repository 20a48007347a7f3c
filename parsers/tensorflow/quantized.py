"""TensorFlow's FakeQuant operators, which training with quantization leaves in a graph."""

from __future__ import annotations

import numpy as np

from litekiln.graph.shapes.operands import check
from litekiln.graph.tensor import DType
from litekiln.parsers.builder.arithmetic import clip
from litekiln.parsers.builder.quantized import dequantize, rounded
from litekiln.parsers.builder.value import Value, apply, cast
from litekiln.parsers.source import Node, Translator


def _fake_quantize(node: Node) -> Value:
    value, bits = node.input(), node.get("num_bits", 8)
    check(2 <= bits <= 16, f"num_bits is {bits}, and not from 2 to 16")
    if node.operator.endswith("Args"):
        least, greatest = (
            np.asarray(node.get("min", -6), np.float32),
            np.asarray(node.get("max", 6), np.float32),
        )
    else:
        least, greatest = node.data(1), node.data(2)
    check((least <= greatest).all(), "its minimum is over its maximum")
    first, last = int(node.get("narrow_range", False)), 2**bits - 1
    step = (greatest - least) / np.float32(last - first)
    if not step.any():
        return value * 0
    # The range is nudged so that zero is one of the steps.
    zero_step = np.floor(np.clip(first - np.nan_to_num(least / step), first, last) + np.float32(0.5))
    scale, zero_point = value.like(np.where(step > 0, step, 1)), value.like(zero_step)
    lowest, highest = value.like((first - zero_step) * step), value.like((last - zero_step) * step)
    if bits <= 8 and value.data is None and step.size == 1:
        is_full_range = (first, last) == (0, 255)
        return rounded(
            value if is_full_range else clip(value, lowest, highest), step.item(), int(zero_step.item()) - 128
        )
    steps = apply("FLOOR", (clip(value, lowest, highest) - lowest) * (scale.like(1) / scale) + 0.5) + first
    if bits <= 8 and value.data is not None:
        return dequantize(cast(steps, DType.UINT8), scale, cast(zero_point, DType.UINT8))
    return (steps - zero_point) * scale


TRANSLATORS: dict[str, Translator] = {
    f"FakeQuantWithMinMax{kind}": _fake_quantize for kind in ("Args", "Vars", "VarsPerChannel")
}

"""What `reduce-fp32-to-fp16` stores as float16. Arithmetic stays in float32, and no value is ever clipped."""

from __future__ import annotations

import numpy as np

from litekiln.graph.tensor import Array, DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr, check
from litekiln.kernels.ir.primitives import Contract, Fold, Primitive, Reduce, Scatter
from litekiln.kernels.passes.plan import Plan
from litekiln.opencl.blueprint import FLOAT16_OVERFLOW

_LARGEST = float(np.finfo(np.float16).max)
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)


def halved_activations(plan: Plan) -> set[Buffer]:
    """The arena's float32 buffers that contractions read or write, but for those that hold totals.

    The rest are small, or are scales, sums and coordinates that need their precision.
    """
    operands: list[Buffer] = []
    totals = set()
    for step in plan.steps:
        if isinstance(step, Contract) and step.accumulator.is_float:
            operands += [step.input, step.output]
        elif _is_total(step):
            totals.add(plan.home(step.writes[0]))
    private = [buffer for buffer in operands if buffer.dtype is DType.FLOAT32 and plan.is_private(buffer)]
    return {plan.home(buffer) for buffer in private} - totals


def _is_total(step: Primitive) -> bool:
    if isinstance(step, Reduce):
        return step.fold in (Fold.SUM, Fold.PRODUCT)
    return isinstance(step, Scatter) and step.accumulates


def halved_weights(weights: Array) -> Array:
    """Float weights as float16, unless they are too large for it, or all too small."""
    if weights.dtype.kind == "f" and _SMALLEST_NORMAL <= np.abs(weights).max() <= _LARGEST:
        return weights.astype(np.float16)
    return weights


def checked_for_overflow(value: Expr) -> Expr:
    """`value`, with a check that fails if it is finite but too large for float16."""
    overflows = (abs(value) > _LARGEST) & (abs(value) < float("inf"))
    return check(~overflows, value, FLOAT16_OVERFLOW)

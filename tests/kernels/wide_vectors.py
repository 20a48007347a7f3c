"""AVX-512 VNNI's tiles, formats and masks on any processor, with plain LLVM in place of its instructions."""

import contextlib
from dataclasses import replace
from unittest import mock

from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.targets import instructions
from litekiln.kernels.cpu.targets.catalogue import AVX512_CASCADE, TARGETS, runnable_targets
from litekiln.kernels.cpu.targets.element_types import stored_type
from litekiln.kernels.llvm.values import I32

WIDE = "emulated-wide"


def plain_dot_product(code, target, dot, sums, inputs, weights):
    if target.name != WIDE or dot.inputs.is_float:
        return instructions.dot_product(code, target, dot, sums, inputs, weights)
    inputs, weights = (code.reinterpret(part, stored_type(dot.weights)) for part in (inputs, weights))
    wide_inputs = code.resize(inputs, I32, is_signed=dot.inputs is not DType.UINT8)
    products = code.binary("mul", wide_inputs, code.resize(weights, I32))
    for first in range(dot.depth):
        sums = code.binary("add", sums, code.shuffle(products, range(first, products.type.lanes, dot.depth)))
    return sums


@contextlib.contextmanager
def wide_vectors():
    """Inside, WIDE names a target."""
    own = TARGETS[runnable_targets()[0]]
    target = replace(
        AVX512_CASCADE,
        name=WIDE,
        processor=own.processor,
        needs=own.needs,
        has_fused_multiply_add=own.has_fused_multiply_add,
        x86_prefix=None,
    )
    with (
        mock.patch.dict(TARGETS, {WIDE: target}),
        mock.patch("litekiln.kernels.cpu.targets.microkernels.dot_product", plain_dot_product),
        mock.patch("litekiln.kernels.cpu.contraction.depthwise.dot_product", plain_dot_product),
    ):
        yield

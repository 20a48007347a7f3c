import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from litekiln.graph.writer import write_model
from tests.delegate.operators.variants import FLOAT32, INT8, UINT8, Variants, scaled, single
from tests.support import assert_conforms, assert_refused
from tests.support.host import run_steps


@pytest.mark.parametrize("dtype", [FLOAT32, INT8, UINT8], ids=str)
def test_l2_normalization(backend, dtype):
    variants, quantization = Variants(), scaled(dtype, 0.1, 3)
    zero = 0 if dtype is FLOAT32 else quantization.zero_points[0]
    tiny = zero + np.array([[0, 0, 0], [0, 1, 0], [1, -1, 0], [1, 1, 1], [0, 0, 2]])
    inputs = [
        variants.random(shape, dtype, quantization)
        for shape in [(1,), (0, 3), (90, 2), (2, 3, 5, 33), (2, 40000)]
    ]
    for source in [*inputs, variants.holding(tiny.astype(dtype.numpy), quantization)]:
        variants.add("L2_NORMALIZATION", source, quantization=scaled(dtype, 1 / 128))
    assert_conforms(backend, *variants.case())


def test_local_response_normalization_follows_the_default_kernel(backend):
    """The reference kernel's window is one channel short."""
    variants = Variants()
    for depth, radius, beta in [(19, 2, 0.75), (5, 0, 0.5), (3, 20, 1.0), (33, 5, 0.6)]:
        options = {"radius": radius, "bias": 2.0, "alpha": 0.3, "beta": beta}
        variants.add("LOCAL_RESPONSE_NORMALIZATION", variants.random((2, 3, 2, depth)), **options)
    graph, steps = variants.case()
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    default = Interpreter(model_content=write_model(graph), experimental_op_resolver_type=resolver)
    default.allocate_tensors()
    assert_conforms(backend, graph, steps, expected=run_steps(default, steps))


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (single("L2_NORMALIZATION", ((4,), FLOAT32), fused_activation_function="RELU"), "fused activation"),
        (single("L2_NORMALIZATION", ((4,), INT8, scaled(INT8, 0.1))), "scale 1/128 and zero point 0"),
        (single("LOCAL_RESPONSE_NORMALIZATION", ((1, 1, 1, 4), INT8, scaled(INT8, 0.1))), "int8 operands"),
        (single("LOCAL_RESPONSE_NORMALIZATION", ((1, 1, 1, 4), FLOAT32), radius=-1), "must not be negative"),
    ],
)
def test_refusal(graph, reason):
    assert_refused(graph, reason)

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

from litekiln.graph.tensor import Quantization
from tests.delegate.operators.layers import (
    ACTIVATIONS,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    SCHEMES,
    UINT8,
    Layers,
    per_axis,
    with_operand,
)
from tests.support import assert_conforms, assert_refused, model_bytes, oracle, run_steps, seeded_inputs

COMMON = ["float32", "int8", "int8-ties", "uint8", "int16", "dynamic"]


def stepping(stride=(1, 1), dilation=None, padding="SAME"):
    options = {"stride_h": stride[0], "stride_w": stride[1], "padding": padding}
    return options | (
        {"dilation_h_factor": dilation[0], "dilation_w_factor": dilation[1]} if dilation else {}
    )


CONVOLUTIONS = [  # image, filter, options
    ((1, 9, 17, 3), (8, 3, 3, 3), stepping((2, 2))),
    ((2, 3, 5, 33), (70, 1, 1, 33), stepping()),
    ((1, 6, 9, 8), (17, 2, 3, 8), stepping((1, 2), padding="VALID")),
    ((2, 7, 15, 1), (33, 3, 2, 1), stepping(dilation=(2, 3))),
    ((1, 2, 3, 70), (3, 5, 4, 70), stepping((3, 1))),
]
GROUPED = [
    ((2, 4, 7, 6), (9, 3, 3, 2), stepping()),
    ((1, 5, 4, 34), (16, 1, 1, 17), stepping((2, 2), padding="VALID")),
]
DEPTHWISE = [
    ((1, 9, 17, 8), (1, 3, 3, 8), stepping()),
    ((2, 8, 7, 33), (1, 3, 3, 33), stepping((2, 2))),
    ((1, 7, 9, 70), (1, 5, 5, 70), stepping((1, 2), padding="VALID")),
    ((1, 6, 15, 3), (1, 2, 3, 12), stepping(dilation=(3, 2))),
    ((2, 3, 5, 1), (1, 4, 7, 17), stepping((2, 1))),
]
TRANSPOSED = [  # image, filter, output, options
    ((1, 4, 5, 17), (3, 2, 2, 17), (1, 8, 10, 3), stepping((2, 2))),
    ((2, 3, 5, 8), (17, 3, 4, 8), (2, 5, 10, 17), stepping((2, 2))),
    ((1, 3, 4, 3), (8, 3, 5, 3), (1, 8, 14, 8), stepping((2, 3), padding="VALID")),
    ((1, 3, 9, 33), (2, 1, 3, 33), (1, 9, 9, 2), stepping((3, 1))),
    ((1, 2, 3, 1), (5, 9, 7, 1), (1, 4, 5, 5), stepping((2, 2))),
]


def graph_of(scheme, code, cases, **shared):
    layers = Layers(scheme)
    for (image, weights, *output, options), activation in zip(cases, cycle(ACTIVATIONS), strict=False):
        options = {"fused_activation_function": activation, **options, **shared}
        layers.layer(code, image, weights, output=next(iter(output), None), **options)
    return layers.graph()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_conv2d(backend, scheme):
    assert_conforms(backend, graph_of(scheme, "CONV_2D", CONVOLUTIONS + GROUPED))


@pytest.mark.parametrize("scheme", [*COMMON, "int8-int4"])
def test_depthwise_conv2d(backend, scheme):
    assert_conforms(backend, graph_of(scheme, "DEPTHWISE_CONV_2D", DEPTHWISE))


@pytest.mark.parametrize("scheme", [*COMMON, "int16-int32", "dynamic-one-scale"])
def test_transpose_conv(backend, scheme):
    assert_conforms(backend, graph_of(scheme, "TRANSPOSE_CONV", TRANSPOSED))


def test_transpose_conv_with_a_stride_far_past_the_output(backend):
    case = ((1, 1, 1, 3), (2, 3, 5, 3), (1, 2, 7, 2), stepping((30000, 20000)))
    assert_conforms(backend, graph_of("int8", "TRANSPOSE_CONV", [case]))


@pytest.mark.parametrize("scheme", ["float32", "int8", "uint8", "int16", "dynamic"])
def test_weights_that_arrive_at_run_time_and_no_bias(backend, scheme):
    layers = Layers(scheme)
    layers.layer("CONV_2D", (1, 4, 5, 3), (17, 3, 3, 3), is_constant=False)
    layers.layer("DEPTHWISE_CONV_2D", (1, 4, 5, 17), (1, 3, 2, 17), is_constant=False, has_bias=False)
    transposed = stepping((2, 2)) | {"output": (1, 5, 6, 3), "has_bias": False}
    layers.layer("TRANSPOSE_CONV", (1, 3, 3, 8), (3, 3, 3, 8), is_constant=False, **transposed)
    assert_conforms(backend, layers.graph())


@pytest.mark.parametrize("scheme", ["float32", "int8", "uint8", "int16"])
def test_one_output_channel_and_one_pixel(backend, scheme):
    layers = Layers(scheme).layer("CONV_2D", (1, 1, 1, 1), (1, 1, 1, 1))
    layers.layer("CONV_2D", (1, 5, 9, 17), (1, 3, 3, 17)).layer(
        "DEPTHWISE_CONV_2D", (1, 3, 3, 1), (1, 3, 3, 1)
    )
    layers.layer("TRANSPOSE_CONV", (1, 3, 5, 8), (1, 2, 2, 8), output=(1, 6, 10, 1), **stepping((2, 2)))
    assert_conforms(backend, layers.graph())


@pytest.mark.parametrize("scheme", ["float32", "int8", "uint8", "int16"])
def test_thin_layers_put_several_pixels_in_a_vector(backend, scheme):
    layers = Layers(scheme)
    for outputs, size, depth in (
        (1, 1, 64),
        (1, 3, 8),
        (2, 3, 5),
        (3, 1, 16),
        (4, 2, 2),
        (7, 3, 32),
        (8, 3, 3),
    ):
        layers.layer("CONV_2D", (1, 5, 37, depth), (outputs, size, size, depth), **stepping((1, size)))
    for outputs in (18, 24, 35):  # only the last plane is thin
        layers.layer("CONV_2D", (1, 5, 21, 16), (outputs, 3, 3, 16), **stepping((1, 1), (2, 1)))
    for channels, size, stride in ((2, 3, 1), (3, 3, 2), (4, 5, 1), (5, 2, 3), (8, 3, 1), (8, 3, 2)):
        layers.layer(
            "DEPTHWISE_CONV_2D", (1, 4, 75, channels), (1, size, size, channels), **stepping((1, stride))
        )
    assert_conforms(backend, layers.graph())


@pytest.mark.parametrize("scheme", ["int8", "int16", "int16-int32"])
def test_multipliers_from_vanishing_to_above_one(backend, scheme):
    scales = np.array([0, 1e-20, 3e-10, 2e-9, 1e-6, 0.25, 0.5, 0.99999994, 1, 1.5, 37], np.float32)
    graph = Layers(scheme).layer("CONV_2D", (1, 8, 16, 2), (11, 1, 1, 2)).graph()
    with_operand(graph, 1, quantization=Quantization(scales, np.zeros(11, np.int64)))
    with_operand(graph, -1, quantization=graph.tensors[0].info.quantization)
    assert_conforms(backend, graph, limits=(-3, 3))


def test_int16_sums_that_leave_int32(backend):
    graph = Layers(replace(SCHEMES["int16"], is_per_channel=False)).layer(
        "CONV_2D", (1, 3, 4, 70), (3, 3, 3, 70)
    )
    graph = with_operand(graph.graph(), -1, quantization=Quantization.per_tensor(0.01))
    graph.tensors[1].data[:] = 127
    assert_conforms(backend, graph, limits=(30000, 32767))


def test_infinity_and_nan(backend):
    graph = graph_of("float32", "CONV_2D", [((1, 3, 9, 2), (5, 1, 2, 2), {})] * 2)
    steps = seeded_inputs(graph, count=1)
    for image in steps[0]:
        image[0, 0, 0, 0], image[0, 2, 5, 1] = np.nan, np.nan
    assert_conforms(backend, graph, steps)
    for image in steps[0]:
        image[0, 1, 3, 0] = np.inf
    assert_conforms(backend, graph, steps)


def test_transpose_conv_keeps_infinity_and_nan_in_their_windows(backend):
    ordinary = ((1, 4, 4, 16), (8, 3, 3, 16), (1, 8, 8, 8), stepping((2, 2)))
    graph = graph_of(
        "float32", "TRANSPOSE_CONV", [ordinary, *TRANSPOSED[1:4]], fused_activation_function="NONE"
    )
    steps = seeded_inputs(graph, count=2)
    for step, special in zip(steps, (np.inf, np.nan), strict=True):
        for image in step:
            image[0, 1, 2, 0] = special
    assert_conforms(backend, graph, steps)


def test_dynamic_range_inputs_of_one_sign_or_all_zero(backend):
    graph = graph_of("dynamic", "CONV_2D", [((4, 3, 5, 3), (8, 3, 3, 3), {})])
    [[images]] = seeded_inputs(graph, count=1)
    images[0], images[1], images[2] = 0, abs(images[1]) + 1, -abs(images[2]) / 100
    assert_conforms(backend, graph, [[images]])


def test_resizing_and_empty_outputs(backend):
    graph = graph_of("int8", "CONV_2D", [((1, 5, 5, 3), (8, 3, 3, 3), stepping(padding="VALID"))])
    sizes = [(1, 5, 5, 3), (0, 5, 5, 3), (1, 2, 6, 3), (3, 4, 9, 3)]
    assert_conforms(backend, graph, [seeded_inputs(graph, shapes=[size], count=1)[0] for size in sizes])


def test_conv3d(backend):
    layers = Layers("float32")
    layers.layer("CONV_3D", (2, 4, 5, 9, 3), (3, 3, 3, 3, 17), fused_activation_function="RELU6")
    layers.layer("CONV_3D", (1, 7, 4, 5, 8), (2, 1, 3, 8, 3), stride_d=2, has_bias=False, **stepping((1, 2)))
    dilated = stepping((2, 1), (1, 2), "VALID") | {"dilation_d_factor": 3}
    layers.layer("CONV_3D", (1, 8, 5, 7, 1), (3, 2, 2, 1, 8), is_constant=False, **dilated)
    assert_conforms(backend, layers.graph())


def test_mediapipe_transposed_convolution_equals_the_builtin(backend):
    custom, builtin = Layers("float32"), Layers("float32")
    for image, weights, _, options in TRANSPOSED:
        custom.layer("Convolution2DTransposeBias", image, weights, **options)
        output = custom.builder.info(custom.outputs[-1]).shape
        builtin.layer("TRANSPOSE_CONV", image, weights, output=output, **options)
    steps = seeded_inputs(builtin.graph())
    expected = run_steps(oracle(model_bytes(builtin.graph())), steps)
    assert_conforms(backend, custom.graph(), steps, expected=expected)


def conv(scheme, channels=4, **options):
    return Layers(scheme).layer("CONV_2D", (1, 3, 3, 4), (4, 2, 2, channels), **options).graph()


def depthwise(scheme, **options):
    return Layers(scheme).layer("DEPTHWISE_CONV_2D", (1, 3, 3, 4), (1, 2, 2, 4), **options).graph()


SHIFTED = Quantization.per_tensor(0.01, 3)
REFUSALS = [
    (conv("float32", has_bias=False), "input 2 is missing"),
    (with_operand(conv("float32"), 0, dtype=INT32), "int32 input is not supported"),
    (with_operand(conv("int8"), 1, dtype=FLOAT32), "int8 input cannot have float32 weights"),
    (with_operand(conv("int8"), -1, dtype=INT16), "int8 input cannot give int16 output"),
    (with_operand(conv("int8"), 2, dtype=FLOAT32), "the bias must be int32"),
    (with_operand(conv("int16"), 2, dtype=INT32), "the bias must be int64"),
    (conv("int16", quantized_bias_type=INT8), "quantized_bias_type cannot be int8"),
    (with_operand(conv("int8"), 2, quantization=SHIFTED), "the bias must have a zero point of 0"),
    (with_operand(conv("int8"), 1, quantization=SHIFTED), "the weights must have a zero point of 0"),
    (with_operand(conv("int8"), 1, quantization=None), "the weights have no scale"),
    (with_operand(conv("int8"), 0, quantization=None), "needs a positive scale"),
    (with_operand(conv("int8"), 1, quantization=per_axis(4, 3)), "scales must run along axis 0"),
    (with_operand(conv("uint8"), 1, quantization=per_axis(4)), "uint8 weights cannot have a scale for each"),
    (with_operand(conv("uint8"), 2, quantization=Quantization.per_tensor(1)), "the bias's scale"),
    (with_operand(conv("int16"), 0, quantization=SHIFTED), "int16 zero points"),
    (with_operand(conv("int16"), -1, quantization=Quantization.per_tensor(1e-14)), "multiplier"),
    (depthwise("dynamic-one-scale"), "need a scale for each channel"),
    (depthwise("int16", depth_multiplier=2), "depth_multiplier disagrees"),
    (with_operand(depthwise("float32"), 2, shape=(1, 4)), "the bias must be a vector"),
    (with_operand(depthwise("dynamic-one-scale"), 1, dtype=UINT8), "cannot have uint8 weights"),
    (
        Layers("int8").layer("CONV_3D", (1, 2, 2, 2, 2), (1, 1, 1, 2, 2)).graph(),
        "int8 input is not supported",
    ),
]


@pytest.mark.parametrize(("graph", "reason"), REFUSALS, ids=[reason for _, reason in REFUSALS])
def test_refusals(graph, reason):
    assert_refused(graph, reason)

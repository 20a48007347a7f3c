from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

from litekiln.graph.shapes import windows
from litekiln.graph.tensor import Quantization
from tests.delegate.operators.layers import ACTIVATIONS, FLOAT32, INT8, INT32, Layers, with_operand
from tests.support import assert_conforms, assert_refused, random_array, seeded_inputs


def window(sizes, strides, padding="SAME"):
    options = {"padding": padding}
    for name, size, stride in zip(("depth", "height", "width")[-len(sizes) :], sizes, strides, strict=True):
        options |= {f"filter_{name}": size, f"stride_{name[0]}": stride}
    return options


POOLS = [
    ((1, 8, 16, 8), window((2, 2), (2, 2), "VALID")),
    ((2, 7, 9, 17), window((3, 3), (2, 2))),
    ((1, 5, 17, 3), window((2, 5), (1, 1))),
    ((1, 7, 7, 70), window((7, 7), (1, 1), "VALID")),
    ((1, 3, 5, 33), window((100, 9), (2, 3))),
    ((1, 30, 25, 1), window((20, 18), (7, 4))),
    ((0, 4, 4, 3), window((1, 1), (3, 3))),
]
VOLUMES = [
    ((2, 4, 5, 9, 3), window((2, 3, 2), (2, 1, 3))),
    ((1, 5, 4, 7, 17), window((3, 2, 2), (1, 2, 2), "VALID")),
]


def pools(scheme, code, cases=POOLS):
    layers = Layers(scheme)
    for (shape, options), activation in zip(cases, cycle(ACTIVATIONS), strict=False):
        fused = {"fused_activation_function": activation} if len(shape) == 4 else {}
        layers.add(code, [layers.input(shape)], quantization=None, **options, **fused)
    return layers.graph()


@pytest.mark.parametrize("code", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
@pytest.mark.parametrize("scheme", ["float32", "int8", "uint8", "int16"])
def test_pool(backend, code, scheme):
    assert_conforms(backend, pools(scheme, code))


def test_l2_pool(backend):
    assert_conforms(backend, pools("float32", "L2_POOL_2D"))


@pytest.mark.parametrize("quantization", [None, Quantization.per_tensor(0.5, 9)], ids=["none", "other"])
def test_the_output_scale_is_ignored(backend, quantization):
    graph = pools("int8", "AVERAGE_POOL_2D", POOLS[1:2])
    assert_conforms(backend, with_operand(graph, -1, quantization=quantization))


def test_max_pool_passes_over_nan_and_limits_infinity(backend):
    graph = pools("float32", "MAX_POOL_2D", [((1, 1, 8, 1), window((1, 2), (1, 2)))])
    values = np.array([np.nan, 1, np.nan, np.nan, -np.inf, -np.inf, 2, np.inf], np.float32)
    assert_conforms(backend, graph, [[values.reshape(1, 1, 8, 1)]])


def patches(values, options):
    """[batch, *output, channels, taps] in float64, with NaN for padding."""
    axes = windows(options, values.shape[1:-1])
    padding = [(0, 0), *[(axis.before, axis.after) for axis in axes], (0, 0)]
    padded = np.pad(values.astype(np.float64), padding, constant_values=np.nan)
    sizes = [axis.size for axis in axes]
    view = np.lib.stride_tricks.sliding_window_view(padded, sizes, range(1, values.ndim - 1))
    view = view[(slice(None), *[slice(None, None, axis.stride) for axis in axes])]
    return view.reshape(*view.shape[: values.ndim], -1)


@pytest.mark.parametrize(("code", "fold"), [("AveragePool3D", np.nanmean), ("MaxPool3D", np.nanmax)])
@pytest.mark.parametrize("scheme", ["float32", "int8", "int16"])
def test_pool3d(backend, code, fold, scheme):
    def pooled(values, options):
        exact = fold(patches(values, options), -1)
        return (exact if scheme == "float32" else exact + np.copysign(0.5, exact)).astype(values.dtype)

    graph = pools(scheme, code, VOLUMES)
    steps = seeded_inputs(graph)
    expected = [[pooled(item, case[1]) for item, case in zip(step, VOLUMES, strict=True)] for step in steps]
    assert_conforms(backend, graph, steps, expected=expected)


def with_argmax(shape, options):
    layers = Layers("float32")
    layers.outputs += layers.builder.add_many("MaxPoolingWithArgmax2D", [layers.input(shape)], **options)
    return layers


@pytest.mark.parametrize(("shape", "options"), POOLS[:3] + POOLS[4:5], ids=str)
def test_max_pool_with_argmax_gives_the_first_maximum(backend, shape, options):
    graph = with_argmax(shape, options | {"fused_activation_function": "RELU"}).graph()
    values = random_array(shape, FLOAT32).round() - 2
    taps = patches(values, options)
    maxima, indices = np.nanmax(taps, -1).astype(np.float32), np.nanargmax(taps, -1).astype(np.float32)
    assert_conforms(backend, graph, [[values]], expected=[[maxima.clip(0), indices + np.float32(0.1)]])


def test_unpooling_puts_each_maximum_back(backend):
    options, values = window((2, 3), (2, 3)), random_array((2, 4, 9, 17), FLOAT32)
    layers = with_argmax(values.shape, options)
    graph = layers.builder.finish([layers.builder.add("MaxUnpooling2D", layers.outputs, **options)])
    maxima = patches(values, options).max(-1).repeat(2, 1).repeat(3, 2)
    assert_conforms(
        backend, graph, [[values]], expected=[[np.where(values == maxima, values, np.float32(0))]]
    )


def unpooling(index_type, options):
    layers = Layers("float32")
    inputs = [layers.input((2, 1, 2, 2)), layers.input((2, 1, 2, 2), index_type)]
    return layers.add("MaxUnpooling2D", inputs, **options).graph()


def test_unpooling_with_flat_indices_skips_those_outside_the_image(backend):
    values = np.arange(1, 9, dtype=np.float32).reshape(2, 1, 2, 2)
    indices = np.array([0, 15, 16, 5, -1, 3, 3, 8], np.int32).reshape(values.shape)
    expected = np.zeros((2, 2, 4, 2), np.float32)
    expected.flat[[0, 15, 5, 16 + 3, 16 + 8]] = 1, 2, 4, 7, 8
    graph = unpooling(INT32, window((2, 2), (2, 2)))
    assert_conforms(backend, graph, [[values, indices]], expected=[[expected]])


def with_integer_indices():
    graph = with_argmax(*POOLS[0]).graph()
    graph.tensors[-1] = replace(graph.tensors[-1], info=replace(graph.tensors[-1].info, dtype=INT32))
    return graph


REFUSALS = [
    (pools("int8", "L2_POOL_2D", POOLS[:1]), "int8 input is not supported"),
    (pools("uint8", "MaxPool3D", VOLUMES[:1]), "uint8 input is not supported"),
    (with_operand(pools("float32", "MAX_POOL_2D", POOLS[:1]), -1, dtype=INT8), "cannot give int8 output"),
    (with_integer_indices(), "the indices must be float32"),
    (unpooling(FLOAT32, window((3, 3), (2, 2))), "the filter must be as large as the stride"),
    (unpooling(INT8, window((2, 2), (2, 2))), "int8 indices are not supported"),
    (with_operand(unpooling(INT32, window((2, 2), (2, 2))), 0, dtype=INT32), "the values must be float32"),
]


@pytest.mark.parametrize(("graph", "reason"), REFUSALS, ids=[reason for _, reason in REFUSALS])
def test_refusals(graph, reason):
    assert_refused(graph, reason)

"""Recipes with weights or windows, and the blocks that image models are made of."""

import math

import numpy as np

from litekiln.graph.model import Tensor
from litekiln.graph.tensor import DType, Quantization, TensorInfo
from tests.delegate.random_graphs.arithmetic import activation, fused_activation, logistic
from tests.delegate.random_graphs.grower import FLOAT, REAL, insist, integers

CHANNELS = (1, 2, 3, 4, 5, 7, 8, 8, 12, 15, 16, 16, 17, 24, 31, 32, 32, 33, 48, 63, 64, 65, 96, 130)
MULTIPLIES_PER_ELEMENT = 400  # of the largest tensor; the reference kernels are slow
_BIAS_TYPES = {DType.INT8: np.int32, DType.UINT8: np.int32, DType.INT16: np.int64}


def _parameters(grower, source, shape, axis, may_be_hybrid=True):
    """Weights with their outputs along `axis`, and a bias, that keep the size of the source."""
    info, outputs, magnitude = grower.info(source), shape[axis], grower.magnitude(source)
    insist(math.prod(shape) <= 8 * grower.largest)
    reach = math.sqrt(3 * outputs / math.prod(shape))
    bias = grower.generator.uniform(-0.3, 0.3, outputs) * magnitude
    is_hybrid = info.dtype.is_float and may_be_hybrid and grower.is_exact(source) and grower.chance(0.15)
    if info.dtype.is_float and not is_hybrid:
        make = grower.input if grower.chance(0.05) else grower.constant
        return make(shape, info.dtype, reach), bias.astype(np.float32)
    if info.dtype is DType.UINT8:
        dtype, scaling = DType.UINT8, Quantization.per_tensor(reach / 127, grower.random.randint(100, 156))
    else:
        count, spread = outputs if grower.chance(0.8) else 1, 8 if grower.chance(grower.wild_scales) else 1
        scales = reach / 127 * 2 ** grower.generator.uniform(-spread, spread / 2, count)
        dtype, scaling = DType.INT8, Quantization(scales.astype(np.float32), np.zeros(count, np.int64), axis)
    weights = grower.builder.constant(
        np.maximum(grower.random_values(shape, dtype), np.int8(-127)), scaling, dtype=dtype
    )
    if is_hybrid:
        return weights, bias.astype(np.float32)
    scales = scaling.scales * info.quantization.scales[0]
    steps = (bias / scales).clip(-(2**30), 2**30).astype(_BIAS_TYPES[info.dtype])
    return weights, grower.builder.constant(steps, Quantization(scales, np.zeros(len(scales), np.int64)))


def _stepping(grower):
    strides = grower.random.choice([(1, 1)] * 6 + [(2, 2)] * 3 + [(1, 2), (2, 1), (3, 2)])
    padding = grower.random.choice(["SAME", "SAME", "VALID"])
    return {"stride_h": strides[0], "stride_w": strides[1], "padding": padding}


def _window(grower):
    return grower.random.choice(
        [(3, 3)] * 6 + [(5, 5), (5, 5), (2, 2), (1, 3), (3, 1), (4, 3), (7, 7), (1, 1)]
    )


def _dilation(grower):
    factors = grower.random.choice([(1, 1)] * 9 + [(2, 2), (1, 3), (4, 2)])
    return {"dilation_h_factor": factors[0], "dilation_w_factor": factors[1]}


def _image(grower, dtypes=REAL):
    return grower.pick(dtypes, ranks=[4])


def convolution(grower, source=None, channels=None, window=None, **options):
    source = _image(grower) if source is None else source
    *positions, depth = grower.shape(source)
    groups = (
        grower.random.choice([n for n in (1, 2, 3, 4) if not depth % n])
        if grower.chance(0.1) and not channels
        else 1
    )
    window = window or (_window(grower) if grower.chance(0.6) else (1, 1))
    shape = (channels or groups * grower.random.choice(CHANNELS), *window, depth // groups)
    insist(math.prod(positions) * math.prod(shape) <= MULTIPLIES_PER_ELEMENT * grower.largest)
    options = _stepping(grower) | _dilation(grower) | fused_activation(grower) | options
    # With one output channel, the oracle cannot be made to quantise asymmetrically.
    parameters = _parameters(grower, source, shape, 0, may_be_hybrid=shape[0] > 1)
    return grower.add("CONV_2D", [source, *parameters], grower.magnitude(source), **options)


def depthwise(grower, source=None, multiplier=None, **options):
    source = _image(grower) if source is None else source
    channels = grower.shape(source)[3] * (multiplier or grower.random.choice([1] * 8 + [2, 3, 8]))
    options = _stepping(grower) | _dilation(grower) | fused_activation(grower) | options
    parameters = _parameters(grower, source, (1, *_window(grower), channels), 3)
    return grower.add("DEPTHWISE_CONV_2D", [source, *parameters], grower.magnitude(source), **options)


def transposed_convolution(grower):
    source, options, window = _image(grower), _stepping(grower), _window(grower)
    batches, height, width, depth = grower.shape(source)
    strides, channels = (options["stride_h"], options["stride_w"]), grower.random.choice(CHANNELS[:16])
    sizes = [
        (extent - 1) * stride
        + (size if options["padding"] == "VALID" else 1)
        + grower.random.randrange(stride)
        for extent, stride, size in zip((height, width), strides, window, strict=True)
    ]
    weights, bias = _parameters(grower, source, (channels, *window, depth), 0, may_be_hybrid=False)
    inputs = [integers([batches, *sizes, channels]), weights, source, bias][: grower.random.choice([3, 4, 4])]
    scaling = grower.quantization(grower.info(source).dtype, grower.magnitude(source))
    grower.add("TRANSPOSE_CONV", inputs, quantization=scaling, **options)


def convolution_3d(grower):
    source = grower.pick(FLOAT, ranks=[5])
    shape = (
        grower.random.randint(1, 3),
        *_window(grower),
        grower.shape(source)[4],
        grower.random.choice(CHANNELS[:12]),
    )
    grower.add("CONV_3D", [source, *_parameters(grower, source, shape, 4, False)], **_stepping(grower))


def pool(grower):
    source, (height, width) = _image(grower), _window(grower)
    code = grower.random.choice(["MAX_POOL_2D"] * 4 + ["AVERAGE_POOL_2D"] * 4 + ["L2_POOL_2D"])
    options = _stepping(grower) | fused_activation(grower)
    grower.add(code, [source], filter_height=height, filter_width=width, **options)


def fully_connected(grower):
    source = grower.pick(ranks=range(1, 6))
    shape, flattens = grower.shape(source), grower.chance(0.2)
    depth = math.prod(shape[1:]) if flattens else shape[-1]
    weights, bias = _parameters(grower, source, (grower.random.choice(CHANNELS), depth), 0)
    options = {
        "keep_num_dims": not flattens and grower.chance(0.7),
        "asymmetric_quantize_inputs": grower.chance(0.5),
    }
    inputs = [source, weights, bias if grower.chance(0.8) else None]
    grower.add("FULLY_CONNECTED", inputs, grower.magnitude(source), **options, **fused_activation(grower))


def matrix_product(grower):
    left, flips = grower.pick(ranks=range(2, 6)), [grower.chance(0.3), grower.chance(0.5)]
    *batches, rows, columns = grower.shape(left)
    depth, outputs = rows if flips[0] else columns, grower.random.choice([rows, *CHANNELS[::4]])
    batches = [size if grower.chance(0.8) else 1 for size in batches] if grower.chance(0.8) else []
    right = grower.like(left, (*batches, *((outputs, depth) if flips[1] else (depth, outputs))))
    magnitude = grower.magnitude(left) * grower.magnitude(right) * math.sqrt(depth)
    grower.add("BATCH_MATMUL", [left, right], magnitude, adj_x=flips[0], adj_y=flips[1])


def recurrence(grower):
    source, cells, is_time_major = (
        grower.pick(FLOAT, ranks=[3]),
        grower.random.choice(CHANNELS[:14]),
        grower.chance(0.5),
    )
    shape = grower.shape(source)
    weights = [
        grower.constant((cells, depth), DType.FLOAT32, depth**-0.5) for depth in [shape[2]] * 4 + [cells] * 4
    ]
    biases = [grower.constant((cells,), DType.FLOAT32) for _ in range(4)]
    state = Tensor("", TensorInfo((shape[is_time_major], cells), DType.FLOAT32), is_variable=True)
    states = [grower.builder.tensor(state) for _ in range(2)]
    inputs = [source, *weights, None, None, None, *biases, None, None, *states]
    grower.add(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, time_major=is_time_major, fused_activation_function="TANH"
    )


_KEEP_THE_SIZE = {"stride_h": 1, "stride_w": 1, "padding": "SAME"}


def padded_convolution(grower):
    borders = [[grower.random.randint(0, 2), grower.random.randint(0, 2)] for _ in range(2)]
    padded = grower.add("PAD", [_image(grower), integers([[0, 0], *borders, [0, 0]])])
    grower.random.choice([convolution, depthwise])(grower, padded, padding="VALID")


def activated_convolution(grower):
    result = grower.random.choice([convolution, depthwise])(grower, fused_activation_function="NONE")
    if grower.chance(0.4):
        grower.add("MUL", [result, logistic(grower, result)], grower.magnitude(result))
    else:
        activation(grower, result)


def residual_block(grower):
    source = features = _image(grower)
    if grower.chance(0.6):
        features = convolution(grower, features, window=(1, 1), **_KEEP_THE_SIZE)
        features = depthwise(grower, features, 1, **_KEEP_THE_SIZE)
    operands = [source, convolution(grower, features, grower.shape(source)[3], **_KEEP_THE_SIZE)]
    grower.random.shuffle(operands)
    grower.add("ADD", operands, 1.5 * grower.magnitude(*operands), **fused_activation(grower))


def parallel_branches(grower):
    source = _image(grower)
    scaling = {"quantization": grower.info(source).quantization}
    branches = [
        grower.random.choice([convolution, depthwise])(grower, source, **_KEEP_THE_SIZE, **scaling)
        for _ in range(grower.random.randint(1, 3))
    ]
    branches.insert(grower.random.randrange(len(branches) + 1), source)
    grower.add("CONCATENATION", branches[: grower.random.randint(2, 4)], axis=3)


def squeeze_and_excite(grower):
    source = _image(grower)
    summary = grower.add("MEAN", [source, integers([1, 2])], grower.magnitude(source) / 2, keep_dims=True)
    gate = logistic(grower, convolution(grower, summary, grower.shape(source)[3], (1, 1)))
    grower.add("MUL", [source, gate], grower.magnitude(source))


IMAGE_RECIPES = {
    convolution: 8,
    depthwise: 5,
    pool: 4,
    transposed_convolution: 2,
    padded_convolution: 2,
    activated_convolution: 3,
    residual_block: 3,
    parallel_branches: 2,
    squeeze_and_excite: 1,
}
RECIPES = {fully_connected: 4, matrix_product: 3, convolution_3d: 2, recurrence: 2}

"""Caffe layers: the type, its parameters, its weights, and what it makes of the image X."""

import numpy as np

from tests.parsers.support import noise, onnx_reference, positive

X, C = noise(2, 4, 8, 7), positive(4)
CHANNELS = C[:, None, None]
HEADER = 'layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [2, 4, 8, 7] } } }\n'


def layer(kind, parameters, name="y", bottoms="x", tops=None):
    ends = [f'bottom: "{blob}"' for blob in bottoms.split()] + [
        f'top: "{blob}"' for blob in (tops or name).split()
    ]
    return f'layer {{\n  name: "{name}"\n  type: "{kind}"\n  {" ".join(ends)}\n  {parameters}\n}}\n'


def as_onnx(body, *weights):
    return onnx_reference(f"y = {body}", {"x": X}, dict(zip("wb", weights, strict=False)))[0]


def with_weights(kind, parameters, body, *weights):
    return layer(kind, parameters), weights, as_onnx(body, *weights)


def _average_pool():
    """Windows of 3 by 3 at a stride of 2, rounded up; the padding counts, but what lies past it does not."""
    padded = np.pad(X, [(0, 0), (0, 0), (1, 1), (1, 1)])
    rows = [[padded[..., y : y + 3, x : x + 3].mean((2, 3)) for x in range(0, 7, 2)] for y in range(0, 9, 2)]
    return np.array(rows).transpose(2, 3, 0, 1)


_FLAT, _DENSE = X.reshape(2, -1), noise(5, 224)
_NEIGHBOURS = np.stack([(X[:, max(0, c - 1) : c + 2] ** 2).sum(1) for c in range(4)], 1)
_AROUND = onnx_reference(
    "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)", {"x": X * X}
)[0]

CASES = {
    "normalize": (
        layer("Normalize", "norm_param { across_spatial: false channel_shared: false }"),
        [C],
        X / np.sqrt((X * X).sum(1, keepdims=True)) * CHANNELS,
    ),
    "convolution": with_weights(
        "Convolution",
        "convolution_param { num_output: 6 kernel_size: 3 pad: 1 stride: "
        '2 group: 2 weight_filler { type: "xavier" } } '
        "param { lr_mult: 1 }",
        "Conv<pads=[1,1,1,1], strides=[2,2], group=2>(x, w, b)",
        noise(6, 2, 3, 3),
        noise(6),
    ),
    "uneven convolution": with_weights(
        "Convolution",
        "convolution_param { num_output: 3 kernel_h: 1 kernel_w: 3 pad_h: "
        "0 pad_w: 2 dilation: 2 bias_term: false }",
        "Conv<pads=[0,2,0,2], dilations=[2,2]>(x, w)",
        noise(3, 4, 1, 3),
    ),
    "deconvolution": with_weights(
        "Deconvolution",
        "convolution_param { num_output: 3 kernel_size: 4 pad: 1 stride: 2 }",
        "ConvTranspose<pads=[1,1,1,1], strides=[2,2]>(x, w, b)",
        noise(4, 3, 4, 4),
        noise(3),
    ),
    "inner product": (
        layer("InnerProduct", "inner_product_param { num_output: 5 }"),
        [_DENSE, noise(5)],
        _FLAT @ _DENSE.T + noise(5),
    ),
    "max pool": with_weights(
        "Pooling",
        "pooling_param { kernel_size: 3 stride: 2 }",
        "MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)",
    ),
    "average pool": (
        layer("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"),
        [],
        _average_pool(),
    ),
    "global pool": with_weights(
        "Pooling", "pooling_param { pool: AVE global_pooling: true }", "GlobalAveragePool(x)"
    ),
    "response": (
        layer("LRN", "lrn_param { local_size: 3 alpha: 0.6 }"),
        [],
        X / (1 + 0.2 * _NEIGHBOURS) ** 0.75,
    ),
    "spatial response": (
        layer("LRN", "lrn_param { local_size: 3 alpha: 1 norm_region: WITHIN_CHANNEL }"),
        [],
        X / (1 + _AROUND) ** 0.75,
    ),
    "batch norm": (
        layer("BatchNorm", "batch_norm_param { eps: 0.1 use_global_stats: true }"),
        [-C, C, np.array([4], np.float32)],
        (X + CHANNELS / 4) / np.sqrt(CHANNELS / 4 + 0.1),
    ),
    "scale": (layer("Scale", "scale_param { bias_term: true }"), [C, -C], X * CHANNELS - CHANNELS),
    "prelu": (layer("PReLU", ""), [C], np.where(X > 0, X, X * CHANNELS)),
    "relu": with_weights("ReLU", "relu_param { negative_slope: 0.1 }", "LeakyRelu<alpha=0.1>(x)"),
    "elu": with_weights("ELU", "elu_param { alpha: 0.5 }", "Elu<alpha=0.5>(x)"),
    "softplus": with_weights("BNLL", "", "Softplus(x)"),
    "softmax": with_weights("Softmax", "", "Softmax<axis=1>(x)"),
    "power": (layer("Power", "power_param { power: 2 scale: 3 shift: 1 }"), [], (3 * X + 1) ** 2),
    "dropout": (layer("Dropout", "dropout_param { dropout_ratio: 0.3 }"), [], X),
    "sum": (
        layer("TanH", "", "t") + layer("Eltwise", "eltwise_param { coeff: 2 coeff: -1 }", bottoms="x t"),
        [],
        2 * X - np.tanh(X),
    ),
    "split": (
        layer("Split", "", "s", tops="a b")
        + layer("Eltwise", "eltwise_param { operation: PROD }", bottoms="a b"),
        [],
        X * X,
    ),
    "slice": (
        layer("Slice", "slice_param { axis: 2 slice_point: 3 }", "s", tops="a b")
        + layer("Concat", "concat_param { axis: 2 }", bottoms="b a"),
        [],
        np.roll(X, -3, 2),
    ),
    "crop": (
        layer("Pooling", "pooling_param { kernel_size: 4 }", "p")
        + layer("Crop", "crop_param { offset: 1 offset: 2 }", bottoms="x p"),
        [],
        X[:, :, 1:6, 2:6],
    ),
    "flatten": (layer("Flatten", "flatten_param { end_axis: 2 }"), [], X.reshape(2, 32, 7)),
    "reshape": (layer("Reshape", "reshape_param { shape { dim: [0, 2, -1] } }"), [], X.reshape(2, 2, -1)),
    "permute": (layer("Permute", "permute_param { order: [0, 2, 3, 1] }"), [], X.transpose(0, 2, 3, 1)),
}

_TOP = np.argsort(-_FLAT)[:, :3]
BEYOND_OPENCV = {
    "bias": (layer("Bias", ""), [C], X + CHANNELS),
    "arg max": (
        layer("ArgMax", "argmax_param { axis: 1 }"),
        [],
        X.argmax(1, keepdims=True).astype(np.float32),
    ),
    "top three": (
        layer("ArgMax", "argmax_param { top_k: 3 out_max_val: true }"),
        [],
        np.stack([_TOP, np.take_along_axis(_FLAT, _TOP, 1)], 1).astype(np.float32)[..., None],
    ),
}

# The old format, with layers that work in place and one that is only for training.
OLD_NETWORK = """
input: "x" input_dim: 2 input_dim: 4 input_dim: 8 input_dim: 7
layers { name: "conv" type: CONVOLUTION bottom: "x" top: "conv" blobs_lr: 1
         convolution_param { num_output: 3 kernel_size: 3 } }
layers { name: "relu" type: RELU bottom: "conv" top: "conv" }
layers { name: "pool" type: POOLING bottom: "conv" top: "pool" pooling_param { kernel_size: 2 stride: 2 } }
layers { name: "y" type: INNER_PRODUCT bottom: "pool" top: "y" inner_product_param { num_output: 5 } }
"""
OLD_WEIGHTS = {"conv": [noise(3, 4, 3, 3), noise(1, 1, 1, 3)], "y": [noise(1, 1, 5, 27), noise(1, 1, 1, 5)]}

"""Build MobileNetV2 as a float graph from timm's pretrained weights."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from litekiln.graph import DType, get_tensor_info
from litekiln.graph.builder import GraphBuilder
from litekiln.graph.model import Graph
from litekiln.graph.tensor import Array

WEIGHTS_REPOSITORY = "timm/mobilenetv2_100.ra_in1k"
IMAGE_SIZE = 224

_STAGES = [(1, 1), (2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1)]  # blocks, and the stride of the first
_PIXEL_MEAN = np.array([0.485, 0.456, 0.406], np.float32)  # of the training images, with pixels from 0 to 1
_PIXEL_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
_EPSILON = 1e-5


def build_mobilenet(weights: Mapping[str, Array]) -> Graph:
    """A graph from an NHWC image with pixels from -1 to 1 to the probabilities of ImageNet's classes."""
    builder = GraphBuilder()
    image = builder.input("image", get_tensor_info(1, 3, IMAGE_SIZE, IMAGE_SIZE, "NHWC", DType.FLOAT32))
    stem = _fold_pixel_statistics(*_fold_batch_norm(weights, "conv_stem", "bn1"))
    features = _convolve(builder, image, *stem, stride=2)
    for stage, (blocks, stride) in enumerate(_STAGES):
        for block in range(blocks):
            features = _block(builder, features, weights, f"blocks.{stage}.{block}", 1 if block else stride)
    features = _convolve(builder, features, *_fold_batch_norm(weights, "conv_head", "bn2"))
    pooled = builder.add("MEAN", [features, np.array([1, 2], np.int32)])
    scores = builder.add(
        "FULLY_CONNECTED", [pooled, weights["classifier.weight"], weights["classifier.bias"]]
    )
    return builder.finish([builder.add("SOFTMAX", [scores], name="probabilities")])


def _block(builder: GraphBuilder, source: int, weights: Mapping[str, Array], name: str, stride: int) -> int:
    """Widen the channels, filter each alone, and narrow them again. The very first block does not widen."""
    widens = f"{name}.conv_pwl.weight" in weights
    layers = ["conv_pw", "conv_dw", "conv_pwl"] if widens else ["conv_dw", "conv_pw"]
    features = source
    for number, layer in enumerate(layers, 1):
        features = _convolve(
            builder,
            features,
            *_fold_batch_norm(weights, f"{name}.{layer}", f"{name}.bn{number}"),
            stride=stride if layer == "conv_dw" else 1,
            activation="NONE" if number == len(layers) else "RELU6",
        )
    if builder.info(features).shape == builder.info(source).shape:
        return builder.add("ADD", [source, features])
    return features


def _fold_batch_norm(weights: Mapping[str, Array], convolution: str, norm: str) -> tuple[Array, Array]:
    """The filter, laid out [outputs, height, width, inputs], and the bias that do the work of both layers."""
    gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + _EPSILON)
    kernel = weights[f"{convolution}.weight"].transpose(0, 2, 3, 1) * gain.reshape(-1, 1, 1, 1)
    return kernel, weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain


def _fold_pixel_statistics(kernel: Array, bias: Array) -> tuple[Array, Array]:
    """Let the first layer take pixels from -1 to 1, as most .tflite classifiers do."""
    shift = (0.5 - _PIXEL_MEAN) / _PIXEL_DEVIATION
    return kernel * 0.5 / _PIXEL_DEVIATION, bias + (kernel * shift).sum(axis=(1, 2, 3))


def _convolve(
    builder: GraphBuilder, source: int, kernel: Array, bias: Array, stride: int = 1, activation: str = "RELU6"
) -> int:
    code, padding = "CONV_2D", "SAME"
    if kernel.shape[3] == 1:
        code, kernel = "DEPTHWISE_CONV_2D", kernel.transpose(3, 1, 2, 0)
    if stride > 1:  # PyTorch pads both sides, where SAME would pad only the far one
        paddings = np.array([[0, 0], [1, 1], [1, 1], [0, 0]], np.int32)
        source, padding = builder.add("PAD", [source, paddings]), "VALID"
    return builder.add(
        code,
        [source, kernel, bias],
        padding=padding,
        stride_h=stride,
        stride_w=stride,
        fused_activation_function=activation,
    )

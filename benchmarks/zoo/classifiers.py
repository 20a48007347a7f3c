"""Image classifiers: one bound by its 3x3 convolutions, and one by everything between its convolutions."""

from __future__ import annotations

import numpy as np

from benchmarks.zoo.network import Network
from litekiln.graph.model import Graph

CLASSES = 1000

# Window, widened channels, output channels, squeezed channels, activation and stride.
_MOBILENET_V3_LARGE = [
    (3, 16, 16, 0, "RELU", 1),
    (3, 64, 24, 0, "RELU", 2),
    (3, 72, 24, 0, "RELU", 1),
    (5, 72, 40, 24, "RELU", 2),
    *[(5, 120, 40, 32, "RELU", 1)] * 2,
    (3, 240, 80, 0, "HARD_SWISH", 2),
    (3, 200, 80, 0, "HARD_SWISH", 1),
    *[(3, 184, 80, 0, "HARD_SWISH", 1)] * 2,
    (3, 480, 112, 120, "HARD_SWISH", 1),
    (3, 672, 112, 168, "HARD_SWISH", 1),
    (5, 672, 160, 168, "HARD_SWISH", 2),
    *[(5, 960, 160, 240, "HARD_SWISH", 1)] * 2,
]


def resnet18() -> Graph:
    network = Network()
    features = network.convolution(network.source("image", 1, 224, 224, 3), 64, 7, 2, "RELU", padding="TORCH")
    features = network.max_pool(network.padded(features, 1), 3, 2, "VALID")
    for channels, stride in [(64, 1), (128, 2), (256, 2), (512, 2)]:
        features = _basic_block(network, _basic_block(network, features, channels, stride), channels, 1)
    return network.finish([network.dense(network.mean(features, [1, 2], keep_dims=False), CLASSES)])


def _basic_block(network: Network, source: int, channels: int, stride: int) -> int:
    features = network.convolution(source, channels, 3, stride, "RELU", padding="TORCH")
    features = network.convolution(features, channels, 3, gain=0.5)
    shortcut = source if stride == 1 else network.convolution(source, channels, 1, stride, padding="VALID")
    return network.add("ADD", [features, shortcut], fused_activation_function="RELU")


def mobilenet_v3() -> Graph:
    network = Network()
    features = network.convolution(network.source("image", 1, 224, 224, 3), 16, 3, 2, "HARD_SWISH")
    for window, widened, channels, squeezed, activation, stride in _MOBILENET_V3_LARGE:
        source = features
        if widened != network.channels(source):
            features = network.convolution(features, widened, activation=activation)
        features = network.convolution(features, None, window, stride, activation)
        features = _squeeze_and_excite(network, features, squeezed) if squeezed else features
        is_residual = stride == 1 and channels == network.channels(source)
        features = network.convolution(
            features, channels, gain=0.5 if is_residual else 1.0 + 0.5 * bool(squeezed)
        )
        features = network.add("ADD", [source, features]) if is_residual else features
    features = network.mean(network.convolution(features, 960, activation="HARD_SWISH"), [1, 2])
    scores = network.convolution(
        network.convolution(features, 1280, activation="HARD_SWISH"), CLASSES, gain=8
    )
    return network.finish([network.add("SOFTMAX", [network.reshaped(scores, 1, CLASSES)])])


def _squeeze_and_excite(network: Network, source: int, squeezed: int) -> int:
    summary = network.convolution(network.mean(source, [1, 2]), squeezed, activation="RELU")
    scores = network.convolution(summary, network.channels(source))
    shifted = network.add("ADD", [scores, np.array(3, np.float32)], fused_activation_function="RELU6")
    return network.add("MUL", [source, network.add("MUL", [shifted, np.array(1 / 6, np.float32)])])

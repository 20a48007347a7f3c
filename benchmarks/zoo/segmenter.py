"""A U-Net with instance normalization and transposed convolutions."""

from __future__ import annotations

from benchmarks.zoo.network import Network, integers
from litekiln.graph.model import Graph

WIDTHS = (16, 32, 64, 128)
CLASSES = 3


def unet() -> Graph:
    network = Network()
    features, skips = network.source("image", 1, 128, 128, 3), []
    for channels in WIDTHS:
        skips.append(_block(network, features, channels))
        features = network.max_pool(skips[-1], 2, 2)
    features = _block(network, features, 2 * WIDTHS[-1])
    for skip, window in zip(reversed(skips), (2, 2, 3, 4), strict=True):  # every window in common use
        channels = network.channels(skip)
        weights, bias = network.parameters((channels, window, window, network.channels(features)), 0, window)
        doubled = network.add(
            "TRANSPOSE_CONV", [integers(network.shape(skip)), weights, features, bias], stride_h=2, stride_w=2
        )
        features = _block(network, network.joined([skip, doubled]), channels)
    return network.finish([network.add("SOFTMAX", [network.convolution(features, CLASSES)])])


def _block(network: Network, features: int, channels: int) -> int:
    for _ in range(2):
        features = network.normalized(network.convolution(features, channels, 3), [1, 2], "RELU")
    return features

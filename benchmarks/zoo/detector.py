"""A detector with the layout of YOLOv8n, at 320 by 320 pixels, with its boxes decoded in the graph."""

from __future__ import annotations

import numpy as np

from benchmarks.zoo.network import Network, integers
from litekiln.graph.model import Graph

CLASSES = 80
BINS = 16  # each side of a box is a distribution over this many distances


def yolo() -> Graph:
    network = Network()
    features, levels = _layer(network, network.source("image", 1, 320, 320, 3), 16, 3, 2), []
    for channels, repeats in [(32, 1), (64, 2), (128, 2), (256, 1)]:
        features = _cross_stage(network, _layer(network, features, channels, 3, 2), channels, repeats, True)
        levels.append(features)
    coarse = _pyramid_pool(network, features)
    middle = _cross_stage(network, network.joined([_doubled(network, coarse), levels[2]]), 128)
    fine = _cross_stage(network, network.joined([_doubled(network, middle), levels[1]]), 64)
    middle = _cross_stage(network, network.joined([_layer(network, fine, 64, 3, 2), middle]), 128)
    coarse = _cross_stage(network, network.joined([_layer(network, middle, 128, 3, 2), coarse]), 256)
    return network.finish([_head(network, [fine, middle, coarse])])


def _layer(
    network: Network, source: int, channels: int, size: int = 1, stride: int = 1, gain: float = 1.0
) -> int:
    return network.convolution(source, channels, size, stride, "SILU", padding="TORCH", gain=gain)


def _cross_stage(
    network: Network, source: int, channels: int, repeats: int = 1, is_residual: bool = False
) -> int:
    parts = list(network.add_many("SPLIT", [integers(3), _layer(network, source, channels)], num_splits=2))
    for _ in range(repeats):
        features = _layer(network, _layer(network, parts[-1], channels // 2, 3), channels // 2, 3)
        parts.append(network.add("ADD", [parts[-1], features]) if is_residual else features)
    return _layer(network, network.joined(parts), channels, gain=0.8 if is_residual else 1.0)


def _pyramid_pool(network: Network, source: int) -> int:
    parts = [_layer(network, source, network.channels(source) // 2)]
    for _ in range(3):
        parts.append(network.max_pool(parts[-1], 5, 1))
    return _layer(network, network.joined(parts), network.channels(source), gain=0.7)


def _doubled(network: Network, image: int) -> int:
    return network.add("RESIZE_NEAREST_NEIGHBOR", [image, 2 * integers(network.shape(image)[1:3])])


def _head(network: Network, levels: list[int]) -> int:
    """For each cell of each level: a box's corners, as fractions of the image, and the classes' scores."""

    def branch(channels: int) -> int:
        hidden = [_layer(network, _layer(network, level, channels, 3), channels, 3) for level in levels]
        cells = [network.reshaped(network.convolution(level, channels), 1, -1, channels) for level in hidden]
        return network.transposed(network.joined(cells, axis=1), 0, 2, 1)

    sides = network.transposed(network.reshaped(branch(4 * BINS), 1, 4, BINS, -1), 0, 1, 3, 2)
    expectation = [np.arange(BINS, dtype=np.float32).reshape(1, 1, 1, BINS), np.zeros(1, np.float32)]
    distances = network.reshaped(
        network.add("CONV_2D", [network.add("SOFTMAX", [sides]), *expectation]), 1, 4, -1
    )
    before, after = network.add_many("SPLIT", [integers(1), distances], num_splits=2)
    sizes = [network.shape(level)[1] for level in levels]
    centres = np.hstack([np.indices((size, size), np.float32).reshape(2, -1) + 0.5 for size in sizes])
    corners = [network.add("SUB", [centres[None], before]), network.add("ADD", [centres[None], after])]
    cell_sizes = np.concatenate([np.full(size * size, 1 / size, np.float32) for size in sizes])
    boxes = network.add("MUL", [network.joined(corners, axis=1), cell_sizes])
    return network.joined([boxes, network.add("LOGISTIC", [branch(CLASSES)])], axis=1)

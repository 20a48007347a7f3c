"""Models of the kinds that users bring, with seeded weights, each in float32 and in int8."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from benchmarks.zoo.classifiers import mobilenet_v3, resnet18
from benchmarks.zoo.detector import yolo
from benchmarks.zoo.segmenter import unet
from benchmarks.zoo.sequences import streaming_audio, transformer
from examples.quantization import observe_ranges, quantize
from litekiln.graph.model import Graph
from litekiln.graph.tensor import Array

MODELS: dict[str, Callable[[], Graph]] = {
    build.__name__: build for build in (resnet18, mobilenet_v3, yolo, unet, transformer, streaming_audio)
}
CALIBRATION_SAMPLES = 4


def sample_inputs(graph: Graph, seed: int = 0) -> list[Array]:
    """Values from -1 to 1, or for an integer input any that it can hold."""
    generator, infos = np.random.default_rng(seed), [graph.tensors[index].info for index in graph.inputs]
    ranges = [(-1, 1) if info.dtype.is_float else info.dtype.limits for info in infos]
    return [
        np.array(generator.uniform(*ends, info.shape), info.dtype.numpy)
        for info, ends in zip(infos, ranges, strict=True)
    ]


def in_int8(graph: Graph) -> Graph:
    return quantize(
        graph, observe_ranges(graph, (sample_inputs(graph, seed) for seed in range(CALIBRATION_SAMPLES)))
    )

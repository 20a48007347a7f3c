"""Layers with seeded weights, each laid out as TfLite's converter emits it, with batch norms folded."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.tensor import Array, DType, Shape, TensorInfo

_FUSED = ("NONE", "RELU", "RELU6")
# Weights are scaled so that a layer, with its activation, keeps the size of its input.
_GAINS = {"NONE": 1.0, "RELU": 1.41, "RELU6": 1.41, "HARD_SWISH": 1.5, "SILU": 1.62, "GELU": 1.45}
_BIAS_SPREAD = 0.2


def integers(values: int | Sequence[int] | Sequence[Sequence[int]]) -> Array:
    return np.array(values, np.int32)


class Network(GraphBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._generator = np.random.default_rng(0)

    def source(self, name: str, *shape: int) -> int:
        return self.input(name, TensorInfo(shape, DType.FLOAT32))

    def shape(self, tensor: int) -> Shape:
        return self.info(tensor).shape

    def channels(self, tensor: int) -> int:
        return self.shape(tensor)[-1]

    def normal(self, shape: Shape, spread: float, mean: float = 0.0) -> Array:
        return self._generator.normal(mean, spread, shape).astype(np.float32)

    def parameters(self, shape: Shape, axis: int, gain: float) -> tuple[Array, Array]:
        """Weights whose outputs lie along `axis`, and their bias."""
        outputs = shape[axis]
        spread = gain / math.sqrt(math.prod(shape) / outputs)
        return self.normal(shape, spread), self.normal((outputs,), _BIAS_SPREAD)

    def convolution(
        self,
        source: int,
        channels: int | None,
        size: int | tuple[int, int] = 1,
        stride: int = 1,
        activation: str = "NONE",
        *,
        padding: str = "SAME",
        gain: float = 1.0,
    ) -> int:
        """Depthwise if `channels` is None. The padding "TORCH" is even on both sides, whatever the stride."""
        window = (size, size) if isinstance(size, int) else size
        if padding == "TORCH":
            source, padding = (
                (self.padded(source, window[0] // 2), "VALID") if stride > 1 else (source, "SAME")
            )
        shape, axis = (channels or 1, *window, self.channels(source)), 0 if channels else 3
        result = self.add(
            "CONV_2D" if channels else "DEPTHWISE_CONV_2D",
            [source, *self.parameters(shape, axis, gain * _GAINS[activation])],
            padding=padding,
            stride_h=stride,
            stride_w=stride,
            fused_activation_function=activation if activation in _FUSED else "NONE",
        )
        return self._unfused(result, activation)

    def dense(self, source: int, channels: int, activation: str = "NONE") -> int:
        result = self.add(
            "FULLY_CONNECTED",
            [source, *self.parameters((channels, self.channels(source)), 0, _GAINS[activation])],
            keep_num_dims=len(self.shape(source)) > 2,
            fused_activation_function=activation if activation in _FUSED else "NONE",
        )
        return self._unfused(result, activation)

    def _unfused(self, source: int, activation: str) -> int:
        if activation == "SILU":
            return self.add("MUL", [source, self.add("LOGISTIC", [source])])
        return source if activation in _FUSED else self.add(activation, [source])

    def padded(self, image: int, border: int, code: str = "PAD") -> int:
        return self.add(code, [image, integers([[0, 0], [border, border], [border, border], [0, 0]])])

    def max_pool(self, image: int, size: int, stride: int, padding: str = "SAME") -> int:
        return self.add(
            "MAX_POOL_2D",
            [image],
            padding=padding,
            stride_h=stride,
            stride_w=stride,
            filter_height=size,
            filter_width=size,
        )

    def mean(self, source: int, axes: Sequence[int], keep_dims: bool = True) -> int:
        return self.add("MEAN", [source, integers(axes)], keep_dims=keep_dims)

    def reshaped(self, source: int, *shape: int) -> int:
        return self.add("RESHAPE", [source, integers(shape)])

    def transposed(self, source: int, *order: int) -> int:
        return self.add("TRANSPOSE", [source, integers(order)])

    def joined(self, sources: Sequence[int], axis: int = -1) -> int:
        return self.add("CONCATENATION", sources, axis=axis)

    def normalized(self, source: int, axes: Sequence[int], activation: str = "NONE") -> int:
        """Layer or instance normalization, which arrives as ten operators."""
        mean, channels = self.mean(source, axes), (self.channels(source),)
        variance = self.mean(self.add("SQUARED_DIFFERENCE", [source, mean]), axes)
        inverse = self.add("RSQRT", [self.add("ADD", [variance, np.array(1e-3, np.float32)])])
        factor = self.add("MUL", [inverse, self.normal(channels, 0.1, mean=1.0)])
        shift = self.add("SUB", [self.normal(channels, _BIAS_SPREAD), self.add("MUL", [mean, factor])])
        return self.add(
            "ADD", [self.add("MUL", [source, factor]), shift], fused_activation_function=activation
        )

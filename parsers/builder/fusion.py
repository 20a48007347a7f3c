"""Merge the operators of a finished graph into the forms that runtimes are fast at."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from litekiln.graph.model import Operator
from litekiln.graph.pruning import live_operators
from litekiln.graph.tensor import Array, DType
from litekiln.parsers.builder.draft import Draft
from litekiln.parsers.builder.extents import fixed, product
from litekiln.parsers.builder.geometry import Sweep

OUTPUT_AXIS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "CONV_3D": 4, "TRANSPOSE_CONV": 0, "FULLY_CONNECTED": 0}
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D")
_ACTIVATIONS = ("RELU", "RELU6", "RELU_N1_TO_1")
_FUSED = "fused_activation_function"
_TAKE_ACTIVATIONS = (*OUTPUT_AXIS, "ADD", "SUB", "MUL", "DIV", "AVERAGE_POOL_2D", "MAX_POOL_2D")


def fuse(draft: Draft) -> None:
    """Rewrite the draft's graph in place. What is no longer needed is left for `prune` to remove."""
    _Fusion(draft).run()


class _Fusion:
    def __init__(self, draft: Draft) -> None:
        self.draft, self.builder, self.graph = draft, draft.builder, draft.builder.graph
        self.graph.operators = live_operators(self.graph)
        self.readers = Counter(
            index
            for operator in self.graph.operators
            if operator.code != "SHAPE"
            for index in operator.inputs
        )
        self.readers.update(self.graph.outputs)
        self.kept: list[Operator] = []
        self.writer: dict[int, int] = {}  # tensor -> the place in `kept` of the operator that writes it

    def run(self) -> None:
        for original in self.graph.operators:
            operator = self.absorb_flattening(self.absorb_padding(original))
            merged = self.merge_into_producer(operator)
            if merged:
                place = self.writer[operator.inputs[0]]
                self.kept[place] = replace(merged, outputs=operator.outputs)
            else:
                place = len(self.kept)
                self.kept.append(operator)
            self.writer.update(dict.fromkeys(operator.outputs, place))
        self.graph.operators = [self.measuring_survivors(operator) for operator in self.kept]

    def measuring_survivors(self, operator: Operator) -> Operator:
        """A SHAPE of a tensor that was fused away reads the one that took its place."""
        if operator.code != "SHAPE" or operator.inputs[0] not in self.writer:
            return operator
        writer = self.kept[self.writer[operator.inputs[0]]]
        return operator if operator.inputs[0] in writer.outputs else replace(operator, inputs=writer.outputs)

    def producer(self, operator: Operator | None, *codes: str) -> Operator | None:
        """The operator that writes the first input of `operator`, if it is one of `codes`."""
        place = self.writer.get(operator.inputs[0]) if operator else None
        return self.kept[place] if place is not None and self.kept[place].code in codes else None

    def data(self, operator: Operator, position: int) -> Array | None:
        """The values of an input, if it is a constant that is not quantized."""
        tensor = self.graph.tensors[operator.inputs[position]]
        return None if tensor.info.quantization or tensor.blockwise else tensor.data

    def with_constant(self, operator: Operator, position: int, values: Array) -> Operator:
        inputs = list(operator.inputs)
        old, inputs[position] = inputs[position], self.builder.constant(values, dtype=DType.FLOAT32)
        self.readers.update({old: -1, inputs[position]: 1})
        if not self.readers[old]:  # so that the weights are not held twice
            self.graph.tensors[old] = replace(self.graph.tensors[old], data=None)
        return replace(operator, inputs=tuple(inputs))

    def absorb_padding(self, operator: Operator) -> Operator:
        """A PAD before a convolution becomes SAME padding, where that gives the same windows."""
        padder = self.producer(operator, "PAD") if operator.code in _CONVOLUTIONS else None
        amounts = self.data(padder, 1) if padder else None
        if not padder or amounts is None or amounts[[0, -1]].any():
            return operator
        extents, options = self.draft.shape(padder.inputs[0])[1:-1], operator.options
        weights = self.builder.info(operator.inputs[1]).shape
        sizes = weights[:3] if operator.code == "CONV_3D" else weights[1:3]
        for name, size, extent, pair in zip(
            "dhw"[-len(sizes) :], sizes, extents, amounts[1:-1].tolist(), strict=True
        ):
            axis = Sweep(size, options[f"stride_{name}"], options[f"dilation_{name}_factor"], *pair)
            if (options["padding"] == "SAME" and axis.span > 1) or not axis.is_same(extent):
                return operator
        options = {**options, "padding": "SAME"}
        return replace(operator, inputs=(padder.inputs[0], *operator.inputs[1:]), options=options)

    def absorb_flattening(self, operator: Operator) -> Operator:
        """Permute the weights of a FULLY_CONNECTED, and not the image that is flattened for it."""
        if operator.code != "FULLY_CONNECTED" or operator.options["keep_num_dims"]:
            return operator
        transposer = self.producer(self.producer(operator, "RESHAPE"), "TRANSPOSE")
        axes, weights = self.data(transposer, 1) if transposer else None, self.data(operator, 1)
        if not transposer or axes is None or weights is None:
            return operator
        shape = self.draft.shape(transposer.outputs[0])
        if axes[0] or product(shape[1:]) != weights.shape[1]:
            return operator
        permuted = weights.reshape(-1, *fixed(shape[1:])).transpose(np.argsort(axes)).reshape(weights.shape)
        return self.with_constant(
            replace(operator, inputs=(transposer.inputs[0], *operator.inputs[1:])), 1, permuted
        )

    def merge_into_producer(self, operator: Operator) -> Operator | None:
        """One operator that does the work of this one and of the one before it, if there is such."""
        producer = self.producer(operator, *_TAKE_ACTIVATIONS)
        if not producer or self.readers[operator.inputs[0]] > 1 or producer.options[_FUSED] != "NONE":
            return None
        if operator.code in _ACTIVATIONS:
            return replace(producer, options={**producer.options, _FUSED: operator.code})
        if operator.code in ("ADD", "SUB", "MUL", "DIV") and producer.code in OUTPUT_AXIS:
            return self.fold_into_weights(producer, operator)
        return None

    def fold_into_weights(self, layer: Operator, operator: Operator) -> Operator | None:
        """Fold a bias, a scale or a batch norm's half: a constant for each channel."""
        constant, weights, bias = self.data(operator, 1), self.data(layer, 1), self.data(layer, -1)
        if constant is None or bias is None or constant.shape not in ((), bias.shape):
            return None
        if operator.code in ("ADD", "SUB"):
            return self.with_constant(
                layer, -1, bias + constant if operator.code == "ADD" else bias - constant
            )
        gain = constant if operator.code == "MUL" else 1 / constant
        if weights is None or not np.isfinite(gain).all():
            return None
        spread = gain.reshape(-1, *[1] * (weights.ndim - 1 - OUTPUT_AXIS[layer.code]))
        return self.with_constant(self.with_constant(layer, 1, weights * spread), -1, bias * gain)

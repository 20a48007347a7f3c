"""Rewrite float operators that lie between a DEQUANTIZE and a QUANTIZE as quantized ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from litekiln.graph.model import Operator, Tensor
from litekiln.graph.pruning import live_operators
from litekiln.graph.tensor import DType, Quantization, TensorInfo
from litekiln.parsers.builder.draft import Draft
from litekiln.parsers.builder.fusion import OUTPUT_AXIS

# These give elements of their first input, so they work on any grid.
_MOVING = {
    *(
        "RESHAPE",
        "TRANSPOSE",
        "SLICE",
        "STRIDED_SLICE",
        "SQUEEZE",
        "GATHER",
        "TILE",
        "PAD",
        "PADV2",
        "MIRROR_PAD",
    ),
    *("MAX_POOL_2D", "RESIZE_NEAREST_NEIGHBOR", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"),
    *("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
}
# These rescale to any grid. The number is how many of their inputs are quantized.
_RESCALING = {
    **dict.fromkeys(["ADD", "SUB", "MUL", "BATCH_MATMUL"], 2),
    **dict.fromkeys(["MEAN", "RELU", "RELU6", "LEAKY_RELU", "HARD_SWISH"], 1),
}
_KEEPING_GRID = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR")
_FIXED_GRIDS = {
    "LOGISTIC": Quantization.per_tensor(1 / 256, -128),
    "SOFTMAX": Quantization.per_tensor(1 / 256, -128),
    "TANH": Quantization.per_tensor(1 / 128, 0),
}


def use_integer_operators(draft: Draft) -> None:
    """Rewrite the draft's graph in place. The float operators that it replaces are left for `prune`."""
    _IntegerForm(draft).run()


def _shifted(grid: Quantization, offset: int) -> Quantization:
    return replace(grid, zero_points=grid.zero_points + offset)


class _IntegerForm:
    def __init__(self, draft: Draft) -> None:
        self.draft, self.graph = draft, draft.builder.graph
        self.writers: dict[int, Operator] = {}
        self.exact_forms: dict[int, int | None] = {}  # a float tensor -> the int8 tensor with its very values
        self.other_signs: dict[int, int] = {}  # int8 <-> uint8
        # Whether some layer must be uint8. The operators around it then are too, so that nothing converts.
        self.is_unsigned = False

    def run(self) -> None:
        originals, self.graph.operators = live_operators(self.graph), []
        self.is_unsigned = any(self.has_offset_weights(operator) for operator in originals)
        replaced: dict[int, int] = {}
        for original in originals:
            operator = replace(
                original, inputs=tuple(replaced.get(index, index) for index in original.inputs)
            )
            if operator.code == "QUANTIZE":
                replaced[operator.outputs[0]] = self.on_grid(
                    operator.inputs[0], self.grid(operator.outputs[0])
                )
                continue
            if operator.code == "SHAPE" and (integers := self.exact(operator.inputs[0])) is not None:
                operator = replace(operator, inputs=(integers,))
            self.writers.update(dict.fromkeys(operator.outputs, operator))
            if self.is_unsigned and operator.code in ("DEQUANTIZE", "SHAPE"):
                source = operator.inputs[0]
                operator = replace(operator, inputs=(self.other_signs.get(source, source),))
            self.graph.operators.append(operator)

    def has_offset_weights(self, operator: Operator) -> bool:
        if operator.code != "DEQUANTIZE" or (data := self.graph.tensors[operator.inputs[0]].data) is None:
            return False
        return data.ndim > 1 and bool(self.grid(operator.inputs[0]).zero_points.any())

    def grid(self, index: int) -> Quantization:
        grid = self.graph.tensors[index].info.quantization
        assert grid
        return grid

    def add(
        self, operator: Operator, inputs: Sequence[int], grid: Quantization, dtype: DType = DType.INT8
    ) -> int:
        """A copy of a float operator with other first inputs, and a quantized output."""
        original = self.graph.tensors[operator.outputs[0]]
        index = self.draft.builder.tensor(Tensor("", TensorInfo(original.info.shape, dtype, grid)))
        if shape := self.draft.free_shapes.get(operator.outputs[0]):
            self.draft.free_shapes[index] = shape
        inputs = (*inputs, *operator.inputs[len(inputs) :])
        self.graph.operators.append(replace(operator, inputs=inputs, outputs=(index,)))
        return index

    def rewritten(self, operator: Operator, inputs: Sequence[int], grid: Quantization) -> int:
        """The int8 output of an operator that has both an int8 and a uint8 kernel."""
        if not self.is_unsigned or operator.code == "BATCH_MATMUL":
            return self.add(operator, inputs, grid)
        unsigned = [
            self.other_sign(index) if self.draft.dtype(index) is DType.INT8 else index for index in inputs
        ]
        return self.other_sign(self.add(operator, unsigned, _shifted(grid, 128), DType.UINT8))

    def converted(self, index: int, grid: Quantization) -> int:
        return self.rewritten(Operator("QUANTIZE", (), (index,)), [index], grid)

    def exact(self, reals: int) -> int | None:
        """The int8 tensor that has exactly the values of a float one, if there is such."""
        if reals not in self.exact_forms:
            self.exact_forms[reals] = self._exact(self.writers.get(reals))
        return self.exact_forms[reals]

    def _exact(self, writer: Operator | None) -> int | None:
        if writer and writer.code == "DEQUANTIZE":
            return writer.inputs[0]
        if not writer or writer.code not in _MOVING or (source := self.activations(writer.inputs[0])) is None:
            return None
        if writer.code != "PADV2":
            return self.rewritten(writer, [source], self.grid(source))
        fill, grid = self.graph.tensors[writer.inputs[2]].data, self.grid(source)
        if (
            fill is None or fill != -np.inf
        ):  # which comes before a maximum, where the least integer does as well
            return None
        return self.rewritten(
            writer,
            [source, writer.inputs[1], self.draft.builder.constant(np.array(-128, np.int8), grid)],
            grid,
        )

    def activations(self, reals: int) -> int | None:
        """The same, if it has one scale."""
        integers = self.exact(reals)
        return None if integers is None or self.grid(integers).is_per_axis else integers

    def on_grid(self, reals: int, grid: Quantization) -> int:
        """An int8 tensor with a float one's values rounded to a grid."""
        if (integers := self.activations(reals)) is not None:
            return integers if self.grid(integers) == grid else self.converted(integers, grid)
        writer = self.writers.get(reals)
        computed = self.computed(writer, grid) if writer else None
        return self.converted(reals, grid) if computed is None else computed

    def computed(self, operator: Operator, grid: Quantization) -> int | None:
        """The output of the operator's quantized form, if it has one for these operands."""
        code = operator.code
        if code == "CONCATENATION":
            return self.rewritten(operator, [self.on_grid(index, grid) for index in operator.inputs], grid)
        if code in _MOVING - {"PADV2", "GATHER"}:
            return self.rewritten(operator, [self.on_grid(operator.inputs[0], grid)], grid)
        if code in OUTPUT_AXIS and code != "CONV_3D":
            return self.layer(operator, grid)
        if code not in _RESCALING and code not in _KEEPING_GRID and _FIXED_GRIDS.get(code) != grid:
            return None
        operands = [self.activations(index) for index in operator.inputs[: _RESCALING.get(code, 1)]]
        inputs = [index for index in operands if index is not None]
        if inputs != operands or (code in _KEEPING_GRID and self.grid(inputs[0]) != grid):
            return None
        return self.rewritten(operator, inputs, grid)

    def layer(self, operator: Operator, grid: Quantization) -> int | None:
        """A convolution or a FULLY_CONNECTED, whose bias is its last input."""
        place, axis = 2 if operator.code == "TRANSPOSE_CONV" else 0, OUTPUT_AXIS[operator.code]
        image, stored = self.activations(operator.inputs[place]), self.exact(operator.inputs[1])
        bias = self.graph.tensors[operator.inputs[-1]].data
        if image is None or stored is None or bias is None or self.graph.tensors[stored].data is None:
            return None
        weight_grid = self.grid(stored)
        # Only the uint8 kernels take weights with a zero point, and then only with one scale.
        is_unsigned = bool(weight_grid.zero_points.any())
        if weight_grid.is_per_axis and (is_unsigned or weight_grid.axis != axis):
            return None
        bias_scales = weight_grid.scales * self.grid(image).scales
        steps = np.rint(bias.astype(np.float64) / bias_scales)
        if not (np.abs(steps) < 2**30).all():
            return None
        constant, inputs = self.draft.builder.constant, list(operator.inputs)
        inputs[-1] = constant(
            steps, Quantization(bias_scales, weight_grid.zero_points * 0), dtype=DType.INT32
        )
        if not is_unsigned:
            inputs[place], inputs[1] = image, stored
            return self.add(operator, inputs, grid)
        inputs[place], inputs[1] = self.other_sign(image), self.other_sign(stored)
        return self.other_sign(self.add(operator, inputs, _shifted(grid, 128), DType.UINT8))

    def other_sign(self, index: int) -> int:
        """The same values in uint8 if they are int8, and in int8 if they are uint8."""
        if index not in self.other_signs:
            offset, dtype = (
                (128, DType.UINT8) if self.draft.dtype(index) is DType.INT8 else (-128, DType.INT8)
            )
            grid, data = _shifted(self.grid(index), offset), self.graph.tensors[index].data
            if data is None:
                other = self.add(Operator("QUANTIZE", (), (index,)), [index], grid, dtype)
            else:
                other = self.draft.builder.constant(data.astype(np.int16) + offset, grid, dtype=dtype)
            self.other_signs |= {index: other, other: index}
        return self.other_signs[index]

"""The shape rules against TfLite's kernels, on operands that are random and often invalid."""

import random

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from litekiln.graph import DType, TensorInfo
from litekiln.graph.builder import GraphBuilder
from litekiln.graph.errors import LayerValidationError, UnsupportedError
from litekiln.graph.model import Operator
from litekiln.graph.options import with_defaults
from litekiln.graph.shapes import IndexRange, strided_slice, window
from litekiln.graph.specs import SPECS, infer_shapes
from litekiln.graph.writer import write_model


class Dice(random.Random):
    def shape(self, rank=None, least=1):
        return tuple(self.randint(least, 4) for _ in range(self.randint(0, 4) if rank is None else rank))

    def ints(self, shape, low, high):
        return np.array([self.randint(low, high) for _ in range(int(np.prod(shape)))], np.int32).reshape(
            shape
        )

    def axis(self):
        return self.ints((), -4, 4)

    def steps(self, *names):
        return {"padding": self.choice(["SAME", "VALID"])} | {
            name: self.randint(1, 3) for name in ("stride_h", "stride_w", *names)
        }

    def flags(self, *names):
        return {name: self.random() < 0.5 for name in names}


def strided(d):
    masks = {
        f"{name}_mask": d.choice([0, 0, d.randrange(8)])
        for name in ("begin", "end", "new_axis", "shrink_axis")
    }
    return [d.shape(4), d.ints(3, -5, 5), d.ints(3, -5, 5), d.ints(3, -2, 3)], masks | {
        "ellipsis_mask": d.choice([0, 1, 2, 4])
    }


# Each draws the operands, as the shapes of float inputs or as constants, and the options.
DRAWS = {
    "ADD": lambda d: ([d.shape(least=0), d.shape(least=0)], {}),
    "ARG_MAX": lambda d: ([d.shape(), d.axis()], {}),
    "BATCH_MATMUL": lambda d: ([d.shape(3), d.shape(d.randint(1, 4))], d.flags("adj_x", "adj_y")),
    "BATCH_TO_SPACE_ND": lambda d: ([d.shape(4), d.ints(2, 1, 2), d.ints((2, 2), 0, 1)], {}),
    "BROADCAST_TO": lambda d: ([d.shape(), d.ints(3, 1, 3)], {}),
    "CONCATENATION": lambda d: ([d.shape(2, 0), d.shape(2, 0)], {"axis": int(d.axis())}),
    "CONV_2D": lambda d: (
        [(1, 5, 6, 4), (2, *d.shape(3)), (2,)],
        d.steps("dilation_h_factor", "dilation_w_factor"),
    ),
    "CONV_3D": lambda d: ([(1, 4, 5, 6, 2), d.shape(5)], d.steps("stride_d", "dilation_d_factor")),
    "DEPTHWISE_CONV_2D": lambda d: ([(1, 5, 6, 2), (1, *d.shape(3)), (4,)], d.steps("dilation_w_factor")),
    "DEPTH_TO_SPACE": lambda d: ([d.shape(4)], {"block_size": d.randint(1, 2)}),
    "EXPAND_DIMS": lambda d: ([d.shape(), d.axis()], {}),
    "FULLY_CONNECTED": lambda d: ([d.shape(3), d.shape(2), None], d.flags("keep_num_dims")),
    "GATHER": lambda d: (
        [d.shape(), d.ints(d.shape(2), 0, 0)],
        {"axis": int(d.axis()), "batch_dims": d.randint(-1, 1)},
    ),
    "GATHER_ND": lambda d: ([d.shape(), d.ints(d.shape(2), 0, 0)], {}),
    "MAX_POOL_2D": lambda d: ([d.shape(4)], d.steps("filter_height", "filter_width")),
    "MIRROR_PAD": lambda d: (
        [d.shape(2), d.ints((2, 2), 0, 2)],
        {"mode": d.choice(["REFLECT", "SYMMETRIC"])},
    ),
    "ONE_HOT": lambda d: ([d.ints(d.shape(), 0, 1), d.ints((), 0, 3), (), ()], {"axis": d.randint(-1, 2)}),
    "PACK": lambda d: ([d.shape(1), d.shape(1)], {"axis": int(d.axis())}),
    "PAD": lambda d: ([d.shape(2, 0), d.ints((2, 2), -1, 3)], {}),
    "RANGE": lambda d: ([d.axis(), d.axis(), d.axis()], {}),
    "RESHAPE": lambda d: ([d.shape(least=0), d.ints(2, -1, 4)], {}),
    "SCATTER_ND": lambda d: ([d.ints((2, 1), 0, 0), (2, *d.shape(1)), d.ints(2, 1, 4)], {}),
    "SLICE": lambda d: ([d.shape(2), d.ints(2, 0, 2), d.ints(2, -1, 2)], {}),
    "SPACE_TO_BATCH_ND": lambda d: ([d.shape(4), d.ints(2, 1, 2), d.ints((2, 2), 0, 1)], {}),
    "SPLIT": lambda d: ([d.axis(), d.shape()], {"num_splits": 2}),
    "SPLIT_V": lambda d: ([d.shape(3), d.ints(2, -1, 2), d.axis()], {}),
    "SQUEEZE": lambda d: ([d.shape()], {"squeeze_dims": d.ints(d.randint(0, 1), -2, 2)}),
    "STRIDED_SLICE": strided,
    "SUM": lambda d: ([d.shape(least=0), d.ints(d.randint(1, 3), -3, 3)], d.flags("keep_dims")),
    "TILE": lambda d: ([d.shape(), d.ints(2, 0, 3)], {}),
    "TRANSPOSE": lambda d: ([d.shape(2), d.ints(2, -2, 1)], {}),
    "TRANSPOSE_CONV": lambda d: (
        [np.array([1, 4, 4, 2], np.int32), (2, 2, 3, 1), (1, *d.shape(2), 1)],
        d.steps(),
    ),
}


def operands(builder, drawn):
    return [
        builder.input("", TensorInfo(item, DType.FLOAT32)) if isinstance(item, tuple) else item
        for item in drawn
    ]


@pytest.mark.parametrize("code", DRAWS)
def test_tflite_gives_the_shapes_that_the_rule_does(code):
    dice, agreed = Dice(0), 0
    for _ in range(120):
        builder, (drawn, options) = GraphBuilder(), DRAWS[code](dice)
        try:
            outputs = builder.add_many(code, operands(builder, drawn), **options)
        except LayerValidationError:
            continue
        content = write_model(builder.finish(outputs))
        interpreter = Interpreter(
            model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF
        )
        interpreter.allocate_tensors()
        shapes = [tuple(detail["shape"]) for detail in interpreter.get_output_details()]
        assert shapes == [builder.info(index).shape for index in outputs], (drawn, options)
        agreed += 1
    assert agreed >= 3


@pytest.mark.parametrize("code", [name for name, spec in SPECS.items() if spec.shapes])
def test_any_operands_give_shapes_or_a_validation_error(code):
    dice, refused = Dice(0), 0
    for _ in range(200):
        values = [
            dice.ints(dice.shape(dice.choice([0, 1, 1, 2, 4]), 0), -2, 3) for _ in range(dice.randint(0, 4))
        ]
        inputs = [TensorInfo(array.shape, DType.INT32) if dice.random() < 0.95 else None for array in values]
        options = {
            name: dice.randint(-1, 3) if type(value) is int else value
            for name, value in with_defaults(code, {}).items()
        }
        try:
            shapes = infer_shapes(Operator(code, (), (), options), inputs, values.__getitem__)
            assert all(type(size) is int and size >= 0 for shape in shapes for size in shape)
        except LayerValidationError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("code", "drawn", "options", "message"),
    [
        ("ADD", [(2, 3)], {}, "expected 2 inputs, got 1"),
        ("ADD", [(2, 3), (2,)], {}, r"shapes \(2, 3\), \(2,\) do not broadcast"),
        ("CONV_2D", [(1, 4, 4), (1, 1, 1, 4)], {}, "input 0 must have rank 4"),
        ("CONV_2D", [(1, 4, 4, 3), (2, 1, 1, 2)], {}, "channels of the image"),
        ("CONV_2D", [(1, 4, 4, 3), (2, 1, 1, 3), (3,)], {}, "input 2 must have 2 elements"),
        ("MAX_POOL_2D", [(1, 4, 4, 3)], {"stride_h": 0}, "must all be positive"),
        ("MEAN", [(2, 3), np.array([2], np.int32)], {}, "axis 2 is out of range for rank 2"),
        ("RESHAPE", [(2, 3), np.array([4, -1], np.int32)], {}, "cannot be reshaped"),
    ],
)
def test_errors_name_the_cause(code, drawn, options, message):
    builder = GraphBuilder()
    with pytest.raises(LayerValidationError, match=message):
        builder.add(code, operands(builder, drawn), **options)


def test_a_shape_operand_must_be_known():
    builder = GraphBuilder()
    sizes = builder.input("sizes", TensorInfo((1,), DType.INT32))
    with pytest.raises(UnsupportedError, match="depends on 'sizes'"):
        builder.add("RESHAPE", [np.zeros(3, np.float32), sizes])


def test_geometry():
    assert window(6, 3, 2, 1, "SAME")[3:] == (0, 1, 3)
    assert window(7, 3, 1, 2, "VALID")[3:] == (0, 0, 3)
    options = with_defaults("STRIDED_SLICE", {"end_mask": 1, "shrink_axis_mask": 2})
    assert strided_slice((5, 4, 2), [-2, -1], [0, 0], [-2, 1], options) == (
        (IndexRange(3, 2, -2), IndexRange(3, 1), IndexRange(0, 2)),
        (2, 2),
    )

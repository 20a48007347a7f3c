"""Each operator, lowered once with free sizes, is right at other sizes and leaves no guard that they fail."""

import numpy as np
import pytest

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.extents import FreeSizes, value_at
from litekiln.graph.tensor import DType, Quantization
from litekiln.lowering.graph_lowering import Lowering
from tests.delegate.operators.layers import FLOAT32, INT8, INT16, INT32, INT64, UINT8, Layers
from tests.delegate.operators.test_lstm import Lstm
from tests.delegate.operators.uses import tensor
from tests.support import random_array
from tests.support.specialise import assert_general, failing_guards, lower_general

SIZES = [(2, 6, 7), (1, 2, 3), (3, 5, 1), (1, 9, 12), (1, 1, 1)]  # batch, height and width
LARGER_SIZES = [(2, 6, 7), (1, 4, 5), (3, 9, 4), (1, 3, 3)]
FLOAT_AND_INT8 = (FLOAT32, INT8)
NUMBERS = (FLOAT32, INT8, UINT8, INT16)


def image(batch, height, width):
    return [(batch, height, width, 4)]


def two_images(batch, height, width):
    return image(batch, height, width) * 2


class Network(GraphBuilder):
    def __call__(self, code, *operands, **arguments):
        """Add a node. A list is an int32 constant. The file's shapes count for nothing here."""
        operands = [np.array(item, np.int32) if isinstance(item, list) else item for item in operands]
        return self.add(code, operands, shapes=[()], **arguments)

    def size(self, source, axis):
        shape = self("SHAPE", source, out_type=INT32)
        return self("STRIDED_SLICE", shape, [axis], [0], [1], shrink_axis_mask=1)

    def vector(self, *items):
        """Of scalar tensors and of NumPy scalars."""
        return self("PACK", *items)


def check(build, shapes=image, dtypes=FLOAT_AND_INT8, sizes=SIZES, limits=None):
    for dtype in dtypes:
        network = Network()
        inputs = [network.input("", tensor(shape, dtype)) for shape in shapes(*sizes[0])]
        outputs = build(network, *inputs)
        assert_general(network.finish(np.ravel(outputs).tolist()), shapes, sizes, limits)


def number(value):
    return np.array(value, np.int32)


def quantized(scale, zero_point=0):
    return {"quantization": Quantization.per_tensor(scale, zero_point)}


@pytest.mark.parametrize("scheme", ["float32", "int8", "uint8", "int16", "dynamic"])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_convolutions(scheme, padding):
    layers = Layers(scheme)
    [shape] = image(*SIZES[0])
    for stride, taps in ((1, 3), (2, 3), (2, 1), (3, 2), (1, 1)):
        options = {"padding": padding, "stride_h": stride, "stride_w": stride}
        layers.layer("CONV_2D", shape, (5, taps, taps, 4), **options)
        layers.layer("DEPTHWISE_CONV_2D", shape, (1, taps, taps, 4), **options)
    layers.layer("FULLY_CONNECTED", shape, (5, 4), keep_num_dims=True).layer("FULLY_CONNECTED", shape, (3, 2))
    assert_general(
        layers.graph(), lambda *free: image(*free) * 12, SIZES if padding == "SAME" else LARGER_SIZES
    )


def test_convolution_of_a_volume():
    layers = Layers("float32").layer("CONV_3D", (2, 6, 7, 6, 2), (2, 3, 3, 2, 3), padding="SAME", stride_d=2)
    assert_general(layers.graph(), lambda batch, depth, side: [(batch, depth, side, depth, 2)], SIZES)


@pytest.mark.parametrize("scheme", ["float32", "int8", "dynamic"])
@pytest.mark.parametrize("taps", [2, 3, 4])
def test_transposed_convolution_back_to_an_earlier_size(scheme, taps):
    layers = Layers(scheme)
    source = layers.input(image(*SIZES[0])[0])
    add = layers.builder.add
    options = {"padding": "SAME", "stride_h": 2, "stride_w": 2}
    halved = add("MAX_POOL_2D", [source], filter_height=2, filter_width=2, **options)
    operands = [add("SHAPE", [source], out_type=INT32), layers.weights((4, taps, taps, 4), 0), halved]
    assert_general(layers.add("TRANSPOSE_CONV", operands, shapes=[()], **options).graph(), image, SIZES)


@pytest.mark.parametrize("scheme", ["float32", "int8-ties", "int16-int32", "dynamic-one-scale"])
@pytest.mark.parametrize("adj_x", [False, True])
def test_matrix_products(scheme, adj_x):
    def shapes(batch, rows, depth):
        left = (depth, rows) if adj_x else (rows, depth)
        return [(batch, *left), (batch, depth, rows + 1), (batch, *left), (1, 3, depth)]

    layers = Layers(scheme)
    first, second, third, fourth = shapes(*SIZES[0])
    for left, right, adj_y in ((first, second, False), (third, fourth, True)):
        operands = [layers.input(left), layers.weights(right, 0, is_constant=False)]
        layers.add("BATCH_MATMUL", operands, adj_x=adj_x, adj_y=adj_y)
    limits = {1: (-127, 127), 3: (-127, 127)} if scheme != "float32" else None
    assert_general(layers.graph(), shapes, SIZES, limits)


@pytest.mark.parametrize("scheme", ["float32", "dynamic", "int8"])
@pytest.mark.parametrize("time_major", [False, True])
def test_lstm_of_any_length(scheme, time_major):
    def shapes(steps):
        return [(steps, 2, 3) if time_major else (2, steps, 3)]

    lstm = Lstm(scheme, *shapes(4), 5, time_major=time_major)
    assert_general(lstm.graph(), shapes, [(4,), (7,), (1,)])


@pytest.mark.parametrize("code", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_pools(code, padding):
    windows = [(3, 1), (3, 2), (2, 2)] + [(19, 2)] * (padding == "SAME")

    def build(add, x):
        return [
            add(code, x, padding=padding, filter_height=size, filter_width=size, stride_h=step, stride_w=step)
            for size, step in windows
        ]

    check(build, dtypes=NUMBERS, sizes=SIZES if padding == "SAME" else LARGER_SIZES)


def test_broadcasting():
    def shapes(batch, height, width):
        return [(batch, height, width, 4), (batch, 1, 1, 4), (width, 1), (height, 1, 1)]

    def build(add, x, gate, row, column):
        larger = add("GREATER", row, column)
        return [add("MUL", x, gate), add("ADD", row, column), add("SELECT_V2", larger, x, gate)]

    check(build, shapes)


def test_inputs_with_sizes_of_their_own():
    def shapes(first, second):
        return [(first, 3), (second, 3)]

    check(lambda add, x, y: add("SUB", x, y), shapes, sizes=[(4, 4), (7, 7), (1, 1)])
    check(lambda add, x, y: add("SUB", x, y), shapes, sizes=[(4, 1), (7, 1), (2, 1)])
    check(lambda add, x, y: add("CONCATENATION", x, y, axis=0), shapes, sizes=[(4, 4), (2, 7), (1, 1)])


def test_a_product_of_sizes_that_is_one_broadcasts():
    def build(add, x, y):
        return add("ADD", add("RESHAPE", x, [-1]), y)

    check(build, lambda rows, columns, length: [(rows, columns), (length,)], sizes=[(1, 1, 5), (1, 1, 3)])


@pytest.mark.parametrize("code", ["MEAN", "SUM", "REDUCE_MAX"])
def test_reductions(code):
    def build(add, x):
        scaled = quantized(0.07) if code != "REDUCE_MAX" and add.info(x).quantization else {}
        return [add(code, x, axes, **scaled) for axes in ([1, 2], [0], [3], [0, 1, 2, 3])]

    check(build, dtypes=(*NUMBERS, INT32))


def test_operators_along_a_free_axis():
    def shapes(batch, height, width):
        return [(batch, height, width)]

    def in_float(add, x):
        along_rows = [add(code, x) for code in ("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION")]
        sums = [add("CUMSUM", x, number(axis), reverse=True, exclusive=True) for axis in range(3)]
        largest = add("ARG_MAX", x, number(2), output_type=INT32)
        return [*along_rows, *sums, largest, add("POW", x, np.full((1, 1, 1), 2, np.float32))]

    def in_int8(add, x):
        softmax = add("SOFTMAX", x, beta=1.0, **quantized(1 / 256, -128))
        return [softmax, add("ARG_MIN", x, number(1), output_type=INT64)]

    check(in_float, shapes, [FLOAT32], sizes=SIZES[:-1])
    check(in_int8, shapes, [INT8])


MOVEMENTS = {
    "pad": lambda add, x: add("PAD", x, [[0, 0], [1, 2], [0, 1], [0, 3]]),
    "mirror": lambda add, x: add("MIRROR_PAD", x, [[0, 0], [1, 0], [1, 1], [0, 0]], mode="SYMMETRIC"),
    "concatenation": lambda add, x: [add("CONCATENATION", x, x, x, axis=axis) for axis in range(4)],
    "pack": lambda add, x: add("PACK", x, x, axis=2),
    "reshape": lambda add, x: [add("RESHAPE", x, [-1, 2]), add("EXPAND_DIMS", x, number(1))],
    "transpose": lambda add, x: [add("TRANSPOSE", x, order) for order in ([0, 2, 1, 3], [3, 1, 0, 2])],
    "reverse": lambda add, x: add("REVERSE_V2", x, [1, 2]),
    "tile": lambda add, x: add("TILE", x, [2, 1, 3, 1]),
    "depth-to-space": lambda add, x: add(
        "SPACE_TO_DEPTH", add("DEPTH_TO_SPACE", x, block_size=2), block_size=2
    ),
    "slice": lambda add, x: add("SLICE", x, [0, 0, 0, 1], [-1, 1, -1, 2]),
    "last": lambda add, x: add("STRIDED_SLICE", x, [0, -1], [0, 0], [1, 1], end_mask=1, shrink_axis_mask=2),
    "strides": lambda add, x: add("STRIDED_SLICE", x, [0, -1, -3], [2, 0, 99], [1, -2, 2], end_mask=2),
    "split": lambda add, x: add.add_many(
        "SPLIT", [number(1), add("TILE", x, [1, 2, 1, 1])], num_splits=2, shapes=[()] * 2
    ),
    "gather": lambda add, x: [add("GATHER", x, [0, 0], axis=1), add("GATHER", x, [3, 1], axis=3)],
    "update": lambda add, x: add(
        "DYNAMIC_UPDATE_SLICE", x, add("SLICE", x, [0] * 4, [1, 1, -1, 4]), [1, 3, 0, 0]
    ),
}


@pytest.mark.parametrize("name", MOVEMENTS)
def test_data_movement(name):
    check(MOVEMENTS[name])


def test_look_ups():
    def build(add, ids):
        table = random_array((10, 3), np.float32)
        flat = add("RESHAPE", ids, [-1])
        hot = add("ONE_HOT", ids, add.size(ids, 1), number(1), number(0), axis=-1, dtype=INT32)
        return [add("GATHER", table, ids), add("EMBEDDING_LOOKUP", flat, table, dtype=FLOAT32), hot]

    check(build, lambda batch, length, _: [(batch, length)], [INT32], limits=(0, 9))


@pytest.mark.parametrize("code", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
@pytest.mark.parametrize("options", [{}, {"align_corners": True}, {"half_pixel_centers": True}], ids=str)
def test_resizing(code, options):
    def build(add, x):
        sides = add("SLICE", add("SHAPE", x, out_type=INT32), [1], [2])
        wanted = [add("MUL", sides, [2, 3]), add("REVERSE_V2", sides, [0]), [5, 4]]
        return [add(code, x, size, **options) for size in wanted]

    check(build, dtypes=NUMBERS)


def _flattened(add, x):
    pixels = add("REDUCE_PROD", add("GATHER", add("SHAPE", x, out_type=INT32), [1, 2]), [0])
    return add("RESHAPE", x, add.vector(add.size(x, 0), pixels, number(-1)))


def _positions(add, x):
    table = random_array((16, 4), np.float32)
    rows = add("SLICE", table, [0, 0], add.vector(add.size(x, 2), number(4)))
    strided = add("STRIDED_SLICE", table, [0], add.vector(add.size(x, 2)), [1])
    return add("ADD", add("ADD", x, rows), strided)


def _causal_mask(add, x):
    positions = add("RANGE", number(0), add.size(x, 2), number(1))
    return add("LESS_EQUAL", positions, add("EXPAND_DIMS", positions, number(1)))


def _dilated(add, x):
    sides = add("SLICE", add("SHAPE", x, out_type=INT32), [1], [2])
    margins = add("PACK", [0, 0], add("FLOOR_MOD", add("NEG", sides), [2, 3]), axis=1)
    return add("BATCH_TO_SPACE_ND", add("SPACE_TO_BATCH_ND", x, [2, 3], margins), [2, 3], margins)


def _padded_to_a_multiple(add, x):
    shape = add("SHAPE", x, out_type=INT32)
    blocks = add("CEIL", add("DIV", add("CAST", shape, dtype=FLOAT32), np.float32([1, 3, 4, 1])))
    wanted = add("CAST", add("MUL", blocks, np.float32([1, 3, 4, 1])), dtype=INT32)
    return add("PAD", x, add("PACK", [0] * 4, add("SUB", wanted, shape), axis=1))


def _expanded(add, x):
    """As PyTorch writes `expand`, in int64."""
    shape = add("SHAPE", x, out_type=INT64)
    wanted = add("SELECT_V2", add("EQUAL", shape, np.int64([-1])), np.int64([1]), shape, dtype=INT64)
    return add("BROADCAST_TO", np.float32([1, 2, 3, 4]), add("BROADCAST_ARGS", wanted, np.int64([1])))


def _scaled_by_a_root(add, x):
    return add("MUL", x, add("SQRT", add("CAST", add.size(x, 1), dtype=FLOAT32)))


SHAPE_ARITHMETIC = {
    "flattened": _flattened,
    "positions": _positions,
    "causal-mask": _causal_mask,
    "dilated": _dilated,
    "padded": _padded_to_a_multiple,
    "expanded": _expanded,
    "as-data": _scaled_by_a_root,
    "fill": lambda add, x: add("FILL", add("SHAPE", x, out_type=INT32), np.float32(2)),
    "tile": lambda add, x: add("TILE", np.float32([[1, 2]]), add.vector(add.size(x, 0), add.size(x, 1))),
    "float-range": lambda add, x: add(
        "RANGE", np.float32(0), add("CAST", add.size(x, 1), dtype=FLOAT32), np.float32(2)
    ),
}


@pytest.mark.parametrize("name", SHAPE_ARITHMETIC)
def test_shape_arithmetic(name):
    check(SHAPE_ARITHMETIC[name], dtypes=[FLOAT32])


def test_arithmetic_that_extents_lack_fixes_only_its_own_size():
    add = Network()
    x = add.input("", tensor((2, 9, 3, 4)))
    root = add("CAST", add("SQRT", add("CAST", add.size(x, 1), dtype=FLOAT32)), dtype=INT32)
    graph = add.finish([add("TILE", x, add.vector(number(1), number(1), root, number(1)))])
    assert_general(graph, image, [(2, 9, 3), (1, 9, 5)])
    lowering, computation = lower_general(graph, image, (2, 9, 3))
    assert lowering.known_values(root) is None
    assert failing_guards(computation, (2, 16, 3))


def test_a_range_of_fractions_fixes_its_length():
    add = Network()
    x = add.input("", tensor((2, 9, 3, 4)))
    limit = add("CAST", add.size(x, 1), dtype=FLOAT32)
    graph = add.finish([add("RANGE", np.float32(0), limit, np.float32(0.1))])
    assert_general(graph, image, [(2, 9, 3), (1, 9, 5)])
    assert failing_guards(lower_general(graph, image, (2, 9, 3))[1], (2, 8, 3))


def test_values_from_another_partition_may_hold_extents():
    add = Network()
    x, wanted = add.input("", tensor((6, 4))), add.input("", tensor((2,), DType.INT32))
    doubled = add("ADD", wanted, wanted)
    graph = add.finish([add("RESHAPE", x, wanted), doubled])
    rows = FreeSizes().add(6)
    lowering = Lowering(graph, {x: (rows, 4)}, {wanted: np.array([2, 2 * rows], object)})
    lowering.add(0)
    lowering.add(1)
    assert [value_at(size, [5]) for size in lowering.shapes[graph.outputs[0]]] == [2, 10]
    assert [value_at(size, [5]) for size in lowering.known_values(doubled)] == [4, 20]
    assert list(lowering.inputs) == [x]

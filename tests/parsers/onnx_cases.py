"""ONNX graphs that between them reach every translator and every path of the builder."""

import numpy as np

from tests.parsers.support import noise, positive

IMAGE = {"x": noise(2, 4, 7, 6)}
# A convolution first leaves the tensor in another order than the model's, as most operators will find it.
MIX = {"mix": noise(4, 4, 1, 1)}


def on_image(body, outputs="y", opset=18, **constants):
    """A case whose nodes read the image `i`."""
    return f"i = Conv(x, mix) {body}", IMAGE, MIX | constants, outputs, opset


def case(body, inputs, outputs="y", opset=18, **constants):
    return body, inputs, constants, outputs, opset


def each(*bodies, opset=18, **constants):
    """One case with several operators side by side."""
    names = [f"y{number}" for number in range(len(bodies))]
    body = " ".join(f"{name} = {body}" for name, body in zip(names, bodies, strict=True))
    return on_image(body, " ".join(names), opset, **constants)


_UNARY = "Abs Ceil Cos Elu Erf Exp Floor HardSigmoid HardSwish Identity LeakyRelu Mish Neg Relu Round Selu"
_MORE_UNARY = "Sigmoid Sign Sin Softplus Softsign Tanh ThresholdedRelu Celu Dropout IsNaN"
_REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare"
_STATISTICS = {"s": noise(4), "b": noise(4) + 1, "m": noise(4) - 1, "v": positive(4)}

CASES = {
    "unary": each(*[f"{name}(i)" for name in f"{_UNARY} {_MORE_UNARY}".split()]),
    "positive": case(
        "a = Log(x) b = Sqrt(x) c = Reciprocal(x) d = Pow(x, p)", {"x": positive(3, 5)}, "a b c d", p=1.5
    ),
    "with options": each(
        "Elu<alpha=2.0>(i)", "Celu<alpha=0.5>(i)", "Clip(i, low, high)", "Clip(i, , high)", low=-0.5, high=0.7
    ),
    "gelu": each("Gelu(i)", 'Gelu<approximate="tanh">(i)', opset=20),
    "binary": each(
        *[
            f"{name}(i, c)"
            for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Less", "GreaterOrEqual", "PRelu")
        ],
        *("Sub(row, i)", "Sum(i, x, row)", "Mean(i, x)", "Equal(i, x)", "Mod<fmod=1>(i, c)", "Mul(i, wide)"),
        c=positive(4, 1, 1),
        row=noise(6),
        wide=noise(3, 1, 1, 1, 1),
    ),
    "logic": on_image(
        "a = Greater(i, x) b = Less(i, z) c = And(a, b) d = Xor(a, b) e = Not(d) "
        "f = Or(c, e) y = Where(f, i, z) n = Cast<to=6>(f)",
        "y n",
        z=0.1,
    ),
    "integers": case(
        "a = Div(x, d) b = Mod(x, d) c = Mul(x, x)",
        {"x": np.arange(-5, 7, dtype=np.int32)},
        "a b c",
        d=np.int32(3),
    ),
    "reductions": each(
        *[f"Reduce{name}<keepdims=0>(i, axes)" for name in _REDUCTIONS.split()], "ReduceMean(i)", axes=[1, -1]
    ),
    "along an axis": each(
        *("Softmax<axis=1>(i)", "Softmax(i)", "LogSoftmax<axis=0>(i)", "ArgMax<axis=1>(i)"),
        *("ArgMin<axis=2, keepdims=0, select_last_index=1>(i)", "CumSum<exclusive=1, reverse=1>(i, two)"),
        two=2,
    ),
    "convolutions": each(
        "Conv<pads=[1,1,1,1]>(i, w, b)",
        "Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(i, w)",
        'Conv<auto_pad="SAME_LOWER", strides=[2,2]>(i, w, b)',
        "Conv<group=2>(i, grouped, b)",
        "Conv<group=4, pads=[1,1,1,1], strides=[2,2]>(i, depthwise)",
        "Conv(i, x)",
        w=noise(6, 4, 3, 3),
        b=noise(6),
        grouped=noise(6, 2, 2, 3),
        depthwise=noise(8, 1, 3, 3),
    ),
    "transposed convolutions": each(
        "ConvTranspose<strides=[2,2]>(i, w, b)",
        "ConvTranspose<strides=[2,3], pads=[1,1,1,0], output_padding=[1,2]>(i, w, b)",
        'ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(i, w)',
        "ConvTranspose<strides=[2,1], dilations=[2,2], pads=[1,0,2,5]>(i, w)",
        "ConvTranspose<strides=[2,2], group=4>(i, depthwise)",
        w=noise(4, 3, 3, 3),
        b=noise(3),
        depthwise=noise(4, 1, 4, 4),
    ),
    "one axis": case(
        "a = Conv<pads=[2,0], dilations=[2]>(x, w) b = ConvTranspose<strides=[2]>(a, w) "
        "y = MaxPool<kernel_shape=[3]>(b)",
        {"x": noise(2, 3, 9)},
        w=noise(5, 3, 2),
    ),
    "three axes": case(
        "a = Conv<pads=[1,1,1,1,1,1]>(x, w) b = Conv<group=2, strides=[1,2,1]>(x, g) "
        "c = ConvTranspose<strides=[2,1,2]>(x, w) "
        "d = MaxPool<kernel_shape=[2,2,2], strides=[2,2,1]>(a) "
        "e = AveragePool<kernel_shape=[3,2,2], pads=[1,0,1,1,0,0]>(a)",
        {"x": noise(1, 4, 4, 5, 3)},
        "b c d e",
        w=noise(4, 4, 3, 3, 3),
        g=noise(6, 2, 2, 2, 1),
    ),
    "pools": each(
        "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(i)",
        "MaxPool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1>(i)",
        "MaxPool<kernel_shape=[2,2], dilations=[2,3]>(i)",
        "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(i)",
        "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(i)",
        "AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(i)",
        *("AveragePool<kernel_shape=[7,6]>(i)", "GlobalAveragePool(i)", "GlobalMaxPool(i)"),
        opset=19,
    ),
    "normalizations": each(
        *("BatchNormalization(i, s, b, m, v)", "InstanceNormalization(i, s, b)"),
        *("LayerNormalization<axis=-2>(i, plane, row)", "GroupNormalization<num_groups=2>(i, s, b)"),
        opset=21,
        plane=noise(7, 6),
        row=noise(6),
        **_STATISTICS,
    ),
    "products": case(
        "a = MatMul(x, w) b = MatMul(left, x) t = Transpose<perm=[0,2,1]>(x) "
        "c = MatMul(x, t) d = MatMul(x, v) "
        "e = MatMul(x, stack) f = Gemm<transA=1, alpha=0.5, beta=2.0>(d, d, bias) "
        "g = Gemm<transB=1>(d, left)",
        {"x": noise(2, 3, 4)},
        "a b c d e f g",
        w=noise(4, 5),
        left=noise(6, 3),
        v=noise(4),
        stack=noise(3, 1, 4, 2),
        bias=noise(3),
    ),
    "reshaping": each(
        *(
            "Reshape(i, rows)",
            "Reshape(i, groups)",
            "Reshape(i, mixed)",
            "Flatten<axis=3>(i)",
            "Transpose(i)",
        ),
        *(
            "Unsqueeze(i, ends)",
            "Expand(i, wider)",
            "Tile(i, copies)",
            "Concat<axis=2>(i, x, i)",
            "Trilu<upper=0>(i)",
        ),
        *(
            "DepthToSpace<blocksize=2>(i)",
            'DepthToSpace<blocksize=2, mode="CRD">(i)',
            "Size(i)",
            "Shape<start=1>(i)",
        ),
        rows=[0, 4, -1],
        groups=[2, 2, 2, 7, 6],
        mixed=[8, 3, 14],
        ends=[-1, 1],
        wider=[3, 1, 1, 1, 1],
        copies=[1, 2, 1, 3],
    ),
    "blocks": case("y = SpaceToDepth<blocksize=2>(x)", {"x": noise(1, 3, 4, 6)}),
    "slicing": on_image(
        "a = Slice(i, starts, ends, axes, steps) b, c = Split<axis=2, num_outputs=2>(i) "
        "d, e = Split<axis=1>(i, sizes) "
        "f = Gather<axis=1>(i, picks) g = Gather<axis=3>(i, last) h = Squeeze(d) k = Concat<axis=1>(d, none)",
        "a b c e f g h k",
        starts=[-1, 1],
        ends=[-99, 2**62],
        axes=[1, 3],
        steps=[-2, 2],
        sizes=[1, 3],
        picks=[[0, -1], [2, 2]],
        last=-1,
        none=np.empty((2, 0, 7, 6)),
    ),
    "computed indices": case(
        "a = Gather(table, n) b = GatherElements<axis=1>(x, n)",
        {"n": np.array([[0, -1, 2], [3, 1, -4]]), "x": noise(2, 4)},
        "a b",
        table=noise(5, 3),
    ),
    "padding": each(
        "Pad(i, amounts, fill)",
        *[f'Pad<mode="{mode}">(i, amounts)' for mode in ("constant", "reflect", "edge", "wrap")],
        opset=19,
        amounts=[0, 1, 2, 0, 0, 0, 1, 3],
        fill=1.5,
    ),
    "resizing": each(
        'Resize<nearest_mode="floor", coordinate_transformation_mode="asymmetric">(i, , double)',
        *("Resize(i, , odd)", 'Resize<mode="linear">(i, , double)', 'Resize<mode="linear">(i, , uneven)'),
        'Resize<mode="linear", coordinate_transformation_mode="align_corners">(i, , , sizes)',
        double=[1.0, 1.0, 2.0, 2.0],
        odd=[1.0, 1.5, 0.6, 1.7],
        uneven=[1.0, 1.0, 0.6, 1.7],
        sizes=[2, 4, 5, 9],
    ),
    "the head of a YOLO": on_image(
        """wide = Conv(i, w) s = Sigmoid(wide) big = Mul(wide, s) small = MaxPool<kernel_shape=[3,3]>(big)
        a = Reshape(big, rows) b = Reshape(small, rows) cells = Concat<axis=2>(a, b)
        bins, classes = Split<axis=1>(cells, sizes) sides = Reshape(bins, grid)
        t = Transpose<perm=[0,2,1,3]>(sides) odds = Softmax<axis=1>(t) mean = Conv(odds, steps)
        distances = Squeeze(mean, one) boxes = Sub(anchors, distances) scores = Sigmoid(classes)
        y = Concat<axis=1>(boxes, scores)""",
        w=noise(15, 4, 1, 1),
        rows=[2, 15, -1],
        sizes=[12, 3],
        grid=[2, 4, 3, -1],
        steps=np.arange(3.0).reshape(1, 3, 1, 1),
        one=[1],
        anchors=noise(4, 62),
    ),
    "shape arithmetic": on_image(
        "s = Shape(i) n = Gather(s, first) half = Div(n, two) "
        "u = Unsqueeze(half, zero) t = Concat<axis=0>(u, rest) "
        "y = Reshape(i, t) ones = ConstantOfShape<value=float[1] {1.0}>(t2) "
        "r = Range(first, n, one) c = Constant<value_float=2.0>()",
        "y ones r c x",
        first=1,
        one=1,
        two=2,
        zero=[0],
        rest=[-1],
        t2=[2, 3],
    ),
}


_GRID = np.tanh(noise(2, 3, 5, 2)) * 1.4
_BOXES = np.float32([[[0, 0, 1, 1], [0, 0.1, 1, 1.1], [1, 11, 0, 10], [0, 0, 1, 2], [0, 50, 1, 51]]])
_HEADS = {"q": noise(2, 4, 3, 8), "k": noise(2, 2, 5, 8), "v": positive(2, 2, 5, 8)}

# These need operators that the delegate may leave to TfLite, or sizes that only a run decides.
COMPOSED = {
    "scatters": case(
        " ".join(
            f'{name} = ScatterElements<axis=1, reduction="{name}">(x, twice, u)'
            for name in ("add", "mul", "max")
        )
        + " none = ScatterElements<axis=1>(x, n, u) rows = ScatterND(x, row, line)",
        {"x": noise(2, 4), "n": np.array([[0, -1], [2, 1]]), "u": noise(2, 2)},
        "none add mul max rows",
        twice=[[1, 1], [3, 0]],
        row=[[-1]],
        line=noise(1, 4),
    ),
    "masks": on_image(
        "m = Greater(i, zero) n = NonZero(m) t = Transpose(n) a = GatherND(i, t) d = Neg(a) "
        "b = ScatterND(i, t, d) "
        "c = GatherND<batch_dims=1>(i, pairs) e = Compress<axis=1>(i, flags) "
        "f = OneHot<axis=1>(pairs, four, ends)",
        "n a b c e f",
        zero=0.0,
        pairs=[[[0, -1]], [[3, 2]]],
        flags=[True, False, True, True],
        four=4,
        ends=[2.0, 5.0],
    ),
    "einsum": each(
        'Einsum<equation="bchw,bdhw->bcd">(i, x)',
        'Einsum<equation="...w,wv">(i, square)',
        'Einsum<equation="vv,bchv,w->wb">(square, i, row)',
        square=noise(6, 6),
        row=noise(5),
    ),
    "sampling": each(
        "GridSample(i, grid)",
        'GridSample<mode="nearest", padding_mode="border">(i, grid)',
        'GridSample<mode="cubic", padding_mode="reflection", align_corners=1>(i, grid)',
        'GridSample<padding_mode="reflection">(i, grid)',
        opset=20,
        grid=_GRID,
    ),
    "finer resizing": case(
        'a = Resize<mode="cubic">(x, , s) b = Resize<mode="cubic", exclude_outside=1, antialias=1>(x, , s) '
        'c = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(x, region, , sizes)',
        {"x": noise(7, 4)},
        "a b c",
        s=[0.6, 1.5],
        region=[0.2, 0.3, 1.3, 0.8],
        sizes=[4, 3],
    ),
    "spectra": case(
        "y = STFT(x, step, window, length)", {"x": noise(2, 40, 1)}, step=4, window=positive(10), length=10
    ),
    "suppression": case(
        "y = NonMaxSuppression(boxes, scores, most, half, half)",
        {"boxes": _BOXES, "scores": np.float32([[[0.9, 0.8, 0.7, 0.6, 0.5], [0.1, 0.9, 0.2, 0.3, 0.8]]])},
        most=[4],
        half=[0.5],
    ),
    "attention": case(
        "a = Attention<is_causal=1>(q, k, v) b = RotaryEmbedding(q, cosines, sines, places)",
        _HEADS,
        "a b",
        23,
        cosines=noise(6, 4),
        sines=positive(6, 4),
        places=[[0, 1, 2], [5, 3, 4]],
    ),
    "sizes from inputs": case(
        "a = Reshape(x, shape) b = Slice(x, one, three, axis) c = ReduceSum<keepdims=0>(x, one) "
        "d, e = TopK(x, three) f = Tile(x, copies) g = Pad(x, pads) h = Resize(x, , scales) "
        "k = Trilu(x, one)",
        {
            "x": noise(2, 3, 4),
            "shape": np.array([0, -1]),
            "one": np.array([1]),
            "three": np.array([3]),
            "copies": np.array([2, 1, 3]),
            "pads": np.array([0, 1, 2, 1, 0, 0]),
            "scales": np.float32([1, 2, 0.5]),
        },
        "a b c d e f g h k",
        axis=[2],
    ),
    "bytes": case("a = Add(x, x) y = Max(a, x)", {"x": np.uint8([3, 200])}),
}

import numpy as np
import pytest
from google.protobuf import text_format

from litekiln.parsers import load_network
from tests.parsers.support import assert_close, codes, noise, positive, run_claimed, run_stock

pytestmark = pytest.mark.slow

UNARY = "Ceil Cos Erf Erfc Exp Floor Log Neg Reciprocal Round Rsqrt"


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


def frozen(tf, function, image, folder):
    """The files of a function's frozen graph, in binary and in text."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    traced = tf.function(lambda x: function(x), autograph=False)
    concrete = traced.get_concrete_function(tf.TensorSpec(image.shape, tf.float32, "x"))
    graph = convert_variables_to_constants_v2(concrete).graph.as_graph_def(add_shapes=True)
    (folder / "model.pb").write_bytes(graph.SerializeToString())
    (folder / "model.pbtxt").write_text(text_format.MessageToString(graph))
    return folder / "model.pb", folder / "model.pbtxt"


def test_keras_mobilenet_v2(tf, tmp_path):
    tf.keras.utils.set_random_seed(0)
    model, images = tf.keras.applications.MobileNetV2(weights=None), noise(4, 224, 224, 3)
    # With their initial statistics the batch norms would let the signal die away, and prove nothing.
    for layer in model.layers:
        layer.momentum = 0.0
    model(images, training=True)
    binary, text = frozen(tf, model, images[:1], tmp_path)
    network, expected = load_network(binary), model(images[:1]).numpy()
    assert np.ptp(expected) > expected.mean()
    assert set(codes(network)) == {
        "CONV_2D",
        "DEPTHWISE_CONV_2D",
        "ADD",
        "MEAN",
        "RESHAPE",
        "FULLY_CONNECTED",
        "SOFTMAX",
    }
    assert_close(run_stock(network, {"x": images[:1]}), [expected], 1e-4)
    assert_close(run_stock(load_network(text), {"x": images[:1]}), [expected], 1e-4)
    assert_close(run_claimed(network, {"x": images[:1]}, "CpuAcc"), [expected], 1e-4)


def test_operators(tf, tmp_path):
    raw, nn, w, c = tf.raw_ops, tf.nn, noise(3, 3, 4, 2), positive(4)

    def operators(x):
        p, volume = tf.abs(x) + 0.5, tf.reshape(x, (1, 2, 6, 6, 4))
        modes = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
        return [
            *[getattr(raw, name)(x=p) for name in UNARY.split()],
            *[
                getattr(raw, name)(features=x)
                for name in ("Elu", "Selu", "Softplus", "Softsign", "LeakyRelu")
            ],
            *[
                getattr(raw, name)(x=x, y=p)
                for name in ("FloorDiv", "FloorMod", "SquaredDifference", "NotEqual")
            ],
            *[getattr(raw, name)(input=p, axis=[0, -2]) for name in ("Max", "Min", "Prod", "Sum", "Mean")],
            *[raw.ResizeBilinear(images=x, size=[9, 4], **mode) for mode in modes],
            *[raw.ResizeNearestNeighbor(images=x, size=[11, 4], **mode) for mode in modes],
            *(nn.gelu(x), nn.gelu(x, approximate=True), nn.log_softmax(x), nn.lrn(x, 1, 2.0, 0.5, 0.75)),
            *(
                nn.conv2d(x, w, 2, "SAME"),
                nn.conv2d(x, w[:, :, :2], 1, "VALID"),
                nn.atrous_conv2d(x, w, 2, "SAME"),
            ),
            *(nn.depthwise_conv2d(x, w, [1, 2, 2, 1], "SAME"), nn.conv3d(volume, w[None], [1] * 5, "SAME")),
            *[
                nn.conv2d_transpose(x, w.swapaxes(2, 3), [2, n, n, 2], 2, pad)
                for n, pad in [(11, "SAME"), (14, "VALID")]
            ],
            *(
                nn.avg_pool(x, 3, 2, "SAME"),
                nn.max_pool(x, 2, 1, "SAME"),
                nn.avg_pool3d(volume, 2, 1, "SAME"),
            ),
            *(nn.depth_to_space(x, 2), nn.space_to_depth(x, 3), tf.cumsum(x, 1, True, True), tf.argmin(x, 2)),
            tf.compat.v1.nn.fused_batch_norm(x, c, -c, c / 2, c, is_training=False)[0],
            tf.compat.v1.nn.fused_batch_norm(x, c, -c)[0],
            *(tf.where(x > 0, x, c), raw.Select(condition=[True, False], x=x, y=p), tf.reverse(x, [0, 2])),
            *(
                x[1, ..., None, ::-2],
                x[:, ..., 1:, 2, -3:],
                tf.tile(x, [1, 2, 1, 1]),
                tf.pad(x, [[1, 1]] * 4, "REFLECT"),
            ),
            *(
                tf.reshape(x, [tf.shape(x)[0], -1]),
                tf.zeros_like(x) + tf.range(4.0),
                tf.stack(tf.unstack(x, axis=3)),
            ),
            *(tf.matmul(x, x, transpose_a=True), tf.gather(x, [3, 0], axis=3), tf.split(x, [1, -1], 2)[1]),
            tf.reduce_any(x > 1, 3) & tf.reduce_all(x < 2, 3),
        ]

    image = noise(2, 6, 6, 4)
    expected = [result.numpy() for result in operators(tf.constant(image))]
    names = ["Identity", *[f"Identity_{number}" for number in range(1, len(expected))]]
    for path in frozen(tf, operators, image, tmp_path):
        assert_close(run_stock(load_network(path, requested_outputs=names), {"x": image}), expected)

import numpy as np
import pytest

from litekiln.graph.errors import ParseError
from litekiln.parsers import CaffeParser, load_network
from tests.parsers.caffe_cases import BEYOND_OPENCV, CASES, HEADER, OLD_NETWORK, OLD_WEIGHTS, C, X, layer
from tests.parsers.support import (
    assert_close,
    assert_right_everywhere,
    codes,
    noise,
    onnx_reference,
    run_claimed,
    run_stock,
    write_caffe,
)


@pytest.mark.parametrize("name", CASES | BEYOND_OPENCV)
def test_layer(tmp_path, name):
    text, weights, expected = (CASES | BEYOND_OPENCV)[name]
    network = CaffeParser().create_network_from_text_file(
        write_caffe(tmp_path, HEADER + text, {"y": weights})
    )
    assert_close(run_stock(network, {"x": X}), [expected])
    if "TOPK_V2" not in codes(network):
        assert_close(run_claimed(network, {"x": X}), [expected])


def test_the_old_format_from_a_pair_of_files_or_from_one(tmp_path):
    path = write_caffe(tmp_path, OLD_NETWORK, OLD_WEIGHTS)
    (w, b), (dense, bias) = OLD_WEIGHTS.values()
    body = """a = Conv(x, w, b) r = Relu(a) p = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(r)
              f = Flatten(p) y = Gemm<transB=1>(f, dense, bias)"""
    weights = {"w": w, "b": b.ravel(), "dense": dense[0, 0], "bias": bias.ravel()}
    network = load_network(path, requested_outputs=["y", "conv"])
    assert_close(run_stock(network, {"x": X}), onnx_reference(body, {"x": X}, weights, "y r"))
    alone = path.with_suffix(".caffemodel").rename(tmp_path / "other.caffemodel")
    assert load_network(alone).content == load_network(path, weights=alone).content
    with pytest.raises(
        ParseError, match=r"node 'conv' .* needs 2 blobs of weights, but has 0; is the .caffemodel"
    ):
        load_network(path)


def test_batch_norm_and_scale_fold_into_the_convolution(tmp_path):
    text = HEADER + layer(
        "Convolution", "convolution_param { num_output: 4 kernel_size: 1 bias_term: false }"
    )
    for kind in ("BatchNorm", "Scale", "ReLU"):
        text += layer(kind, "", kind, "y", "y")
    weights = {"y": [noise(4, 4, 1, 1)], "BatchNorm": [C, C, C[:1]], "Scale": [C]}
    assert codes(load_network(write_caffe(tmp_path, text, weights))) == ["TRANSPOSE", "CONV_2D", "TRANSPOSE"]


def test_a_training_network_needs_an_input_shape_and_leaves_training_out():
    text = layer("Data", 'data_param { source: "db" }', "x", "", "x label") + layer("AbsVal", "")
    text += layer("SoftmaxWithLoss", "include { phase: TRAIN }", "loss", "y label")
    with pytest.raises(ParseError, match="input 'x': the file gives it no shape"):
        CaffeParser().create_network_from_string(text)
    network = CaffeParser().create_network_from_string(text, {"x": X.shape}, ["y"])
    assert_close(run_stock(network, {"x": X}), [abs(X)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            layer("Pooling", "pooling_param { kernel_size: 2 ceil_mode: false }"),
            "unsupported attributes: 'ceil_mode'",
        ),
        (layer("ReLU", "own_param { a { b: 1 } }"), "unsupported attributes: 'own_param'"),
        (layer("ReLU", "elu_param { alpha: 1 }"), "unsupported attributes: 'elu_param'"),
        (layer("Proposal", "proposal_param { ratio: 1 }") + layer("MVN", "", "z"), "'Proposal' .*, 'MVN'"),
        (layer("Pooling", "pooling_param { pool: STOCHASTIC }"), "'pool' is 'STOCHASTIC'"),
        ("base_lr: 0.1", "no field 'base_lr'"),
        ("layer { name: ", "not a NetParameter in text form"),
    ],
)
def test_refusals_name_the_cause(text, message):
    with pytest.raises(ParseError, match=message):
        CaffeParser().create_network_from_string(HEADER + text)


def test_a_fork_s_fields_do_no_harm_in_layers_that_are_not_needed():
    text = HEADER + layer("Proposal", "proposal_param { ratio: 1 }", "boxes") + layer("AbsVal", "# not: this")
    assert codes(CaffeParser().create_network_from_string(text, requested_outputs=["y"])) == ["ABS"]


def test_weights_of_another_network_are_refused(tmp_path):
    with pytest.raises(ParseError, match=r"needs weights of shape \(4,\), but has \(5,\)"):
        load_network(write_caffe(tmp_path, HEADER + layer("Scale", ""), {"y": [noise(5)]}))


def test_an_ssd_head_suppresses_overlaps_and_lists_the_best_first():
    text = "".join(
        layer("Input", f"input_param {{ shape {{ dim: {shape} }} }}", name, "")
        for name, shape in [("x", [1, 3, 1, 3]), ("offsets", [1, 12]), ("scores", [1, 9])]
    )
    text += layer("PriorBox", "prior_box_param { min_size: 1 variance: 0.5 }", "priors", "x x")
    settings = "num_classes: 3 code_type: CENTER_SIZE keep_top_k: %d confidence_threshold: 0.2"
    detection = f"detection_output_param {{ {settings} nms_param {{ nms_threshold: 0.5 }} }}"
    # The second box moves onto the first, and the third doubles its width.
    offsets = np.float32([[0, 0, 0, 0, -2, 0, 0, 0, 0, 0, 2 * np.log(2), 0]])
    scores = np.float32([[0.9, 0.5, 0.1, 0.9, 0.4, 0.8, 0.9, 0.6, 0.3]])
    left, right = [0, 0, 1 / 3, 1], [1 / 2, 0, 7 / 6, 1]
    rows = np.float32(
        [[0, 2, 0.8, *left], [0, 1, 0.6, *right], [0, 1, 0.5, *left], [0, 2, 0.3, *right], [0] * 7]
    )
    for most in (3, 5):
        whole = text + layer("DetectionOutput", detection % most, "y", "offsets scores priors")
        inputs = {"x": noise(1, 3, 1, 3), "offsets": offsets, "scores": scores}
        assert_right_everywhere(
            CaffeParser().create_network_from_string(whole), inputs, [rows[None, None, :most]]
        )


def test_upsample_repeats_pixels():
    network = CaffeParser().create_network_from_string(
        HEADER + layer("Upsample", "upsample_param { scale: 3 }")
    )
    assert_close(run_claimed(network, {"x": X}), [X.repeat(3, 2).repeat(3, 3)])

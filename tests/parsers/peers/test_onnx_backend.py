"""ONNX's own backend test cases, which its wheel ships as files up to version 1.17."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from litekiln.graph.errors import ParseError
from litekiln.parsers import load_network
from tests.parsers.support import run_stock

pytestmark = pytest.mark.slow

DATA = Path(onnx.__file__).parent / "backend" / "test" / "data"
# Those that expect ONNX's own random numbers, and an empty output, which LiteRT's `get_tensor` cannot read.
UNCHECKABLE = ("test_bernoulli", "test_constantofshape_int_shape_zero")


def arrays(case, kind):
    paths = sorted(case.glob(f"test_data_set_0/{kind}_*.pb"), key=lambda path: (len(path.name), path.name))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]


@pytest.mark.parametrize(
    ("suite", "least"), [("pytorch-converted", 82), ("pytorch-operator", 30), ("node", 908), ("simple", 7)]
)
def test_every_case_is_right_or_refused(suite, least):
    if not (DATA / "node").is_dir():
        pytest.skip("needs onnx 1.17")
    right = 0
    for path in sorted((DATA / suite).glob("*/model.onnx")):
        if path.parent.name.startswith(UNCHECKABLE):
            continue
        try:
            network = load_network(path)
        except ParseError as error:
            assert "malformed" not in str(error)
            continue
        inputs = dict(zip(network.input_names, arrays(path.parent, "input"), strict=True))
        for actual, expected in zip(run_stock(network, inputs), arrays(path.parent, "output"), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), path
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5, err_msg=str(path))
        right += 1
    assert right >= least

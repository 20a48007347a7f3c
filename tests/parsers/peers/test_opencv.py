"""OpenCV parses the same files with Caffe's real schema, so these tests check the field numbers too."""

import pytest

from litekiln.parsers import load_network
from tests.parsers.caffe_cases import CASES, HEADER, OLD_NETWORK, OLD_WEIGHTS, X
from tests.parsers.support import assert_close, run_stock, write_caffe

pytestmark = pytest.mark.slow

NETWORKS = {name: (HEADER + text, {"y": weights}) for name, (text, weights, _) in CASES.items()}
NETWORKS["old format"] = (OLD_NETWORK, OLD_WEIGHTS)


@pytest.mark.parametrize("name", NETWORKS)
def test_layer(tmp_path, name):
    cv2 = pytest.importorskip("cv2")
    path = write_caffe(tmp_path, *NETWORKS[name])
    peer = cv2.dnn.readNetFromCaffe(str(path), str(path.with_suffix(".caffemodel")))
    peer.setInput(X)
    assert_close(run_stock(load_network(path), {"x": X}), [peer.forward()])

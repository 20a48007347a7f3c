import math

import numpy as np
import pytest

from litekiln import graph
from litekiln.graph import DType, Quantization, TensorInfo
from litekiln.graph.errors import InvalidArgumentError


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("get_tensor_shape", (1, 2, 3, 4, "NCHW"), (1, 2, 3, 4)),
        ("get_tensor_info", (1, 2, 3, 4, "NHWC", "int8"), TensorInfo((1, 3, 4, 2), DType.INT8)),
        ("find_min_max", ([math.nan, 3, -1],), (-1, 3)),
        ("expand_dims", ((2, 3), -1), (2, 3, 1)),
        ("expand_dims", ((2, 3), -3), (1, 2, 3)),
        ("get_num_elements_between", ((2, 3, 4), 0, 2), 6),
        ("get_num_elements_between", ((2, 3, 4), 3, 3), 1),
        ("get_num_elements_after", ((2, 3, 4), 1), 4),
        ("get_unsigned_axis", (4, -1), 3),
    ],
)
def test_results(name, arguments, expected):
    assert getattr(graph, name)(*arguments) == expected


def test_per_axis_params():
    quantization = Quantization(np.array([1, 2, 3], np.float32), np.zeros(3, np.int64), 1)
    run, scales = graph.get_per_axis_params(TensorInfo((2, 3, 4), DType.INT8, quantization))
    assert (run, scales.tolist()) == (4, [1, 2, 3])


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("get_tensor_shape", (1, 2, 3, 4, "CHWN"), "unknown layout 'CHWN'"),
        ("find_min_max", ([],), "empty"),
        ("expand_dims", ((2, 3), 3), "axis 3 .* rank 2"),
        ("get_num_elements_between", ((2, 3), 2, 1), "axes 2 to 1"),
        ("get_num_elements_after", ((2, 3), 2), "axis 2 is out of range"),
        ("get_unsigned_axis", (0, 0), "rank 0"),
        (
            "get_per_axis_params",
            (TensorInfo((2,), DType.INT8, Quantization.per_tensor(1)),),
            "int8 tensor is not",
        ),
    ],
)
def test_errors(name, arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        getattr(graph, name)(*arguments)

import numpy as np
import pytest

from litekiln.analysis.differences import Difference, difference

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("got", "want", "dtype", "expected"),
    [
        ([0, 255], [255, 255], np.uint8, Difference(1, 2, 255, False)),
        ([2**62], [2**62 + 1], np.int64, Difference(1, 1, 0, False)),
        ([True], [False], bool, Difference(1, 1, 1, False)),
        ([NAN, INF, 1], [NAN, INF, 1], np.float32, Difference(0, 3, 0, True)),
        ([1024.0625, INF], [1024, INF], np.float32, Difference(1, 2, 0.0625, True)),
        ([1024.5, INF], [1024, INF], np.float32, Difference(1, 2, 0.5, False)),
        ([-1e9, -3000, 9000], [-1e9, 5, -7], np.float32, Difference(2, 3, 9007, False)),
        ([2**-30], [2**-31], np.float32, Difference(1, 1, 2**-31, False)),
        ([1 + 1j], [1], np.complex64, Difference(1, 1, 1, False)),
        (2, 1, np.float32, Difference(1, 1, 1, False)),
        ([NAN], [1], np.float32, Difference(1, 1, None, False)),
        ([1], [INF], np.float32, Difference(1, 1, None, False)),
        ([1], [1, 1], np.int8, Difference(2, 2, None, False)),
        ([], [], np.float32, Difference(0, 0, 0, True)),
        ([b"a"], [b"b"], bytes, Difference(1, 1, 1, False)),
    ],
)
def test_integers_must_be_equal_and_floats_close(got, want, dtype, expected):
    assert difference(np.array(got, dtype), np.array(want, dtype)) == expected

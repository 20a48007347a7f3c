import numpy as np
import pytest

from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.targets.catalogue import runnable_targets
from litekiln.kernels.ir.expression import load
from tests.kernels.support import Sketch


@pytest.mark.parametrize("target", runnable_targets())
def test_every_half_and_every_tie_converts_as_in_numpy(target):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        ties = (halves[:-1].astype(np.float32) + halves[1:]) / 2
    near = [np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf)]
    singles = np.concatenate([ties, *near, np.float32([65519.9, 65520, 1e10, -1e38, 1e-40])])
    sketch = Sketch()
    wide, narrow = sketch.given(singles), sketch.given(halves)
    narrowed = sketch.map(wide.shape, DType.FLOAT16, lambda at: load(wide, at))
    widened = sketch.map(narrow.shape, DType.FLOAT32, lambda at: load(narrow, at))
    sketch.finish([narrowed, widened]).checked(target)

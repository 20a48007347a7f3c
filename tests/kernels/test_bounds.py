import pytest

from litekiln.kernels.cpu.targets.catalogue import runnable_targets
from tests.delegate.random_graphs.guards import GuardedProgram
from tests.kernels.support import Sketch, assert_all_equal


@pytest.mark.parametrize("target", runnable_targets())
def test_a_product_never_reads_past_the_callers_tensor(target):
    sketch = Sketch()
    sources = [sketch.input((1, 1, 1, 372)), sketch.input((1, 3, 7, 12))]
    sketch.finish([sketch.convolution(source, channels) for source in sources for channels in (1, 17, 31)])
    guarded = GuardedProgram(sketch.compile(target), sketch.computation)
    assert_all_equal(sketch.outputs(guarded), sketch.expected())

import pytest

from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.compiler import emit_kernels, schedule
from litekiln.kernels.cpu.targets.catalogue import PORTABLE
from litekiln.kernels.ir.expression import load
from litekiln.kernels.ir.indexing import load_padded
from tests.kernels.support import Sketch, assert_all_equal


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.INT8], ids=str)
def test_large_copies_and_clears_call_the_c_library(dtype):
    sketch = Sketch()
    source = sketch.input((70, 9001), dtype)
    cropped = sketch.map((69, 8000), dtype, lambda at: load(source, (at[0] + 1, at[1] + 7)))
    padded = sketch.map((140, 9001), dtype, lambda at: load_padded(source, at, 0))
    sketch.finish([cropped, padded])
    text = str(emit_kernels(schedule(sketch.computation, PORTABLE)).context.module)
    assert (text.count("call void @llvm.memcpy"), text.count("call void @llvm.memset")) == (2, 1)
    program = sketch.checked()
    assert_all_equal(sketch.outputs(program, 3), sketch.expected())

"""The IR prints readably, and the verifier names the pass that breaks it."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from litekiln.graph.tensor import DType
from litekiln.kernels import cpu
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import axis, load, total
from litekiln.kernels.ir.printing import Printer
from litekiln.kernels.passes.pipeline import run_passes
from tests.kernels.support import Sketch


def squared_layer():
    sketch = Sketch()
    image = sketch.convolution(sketch.input((1, 4, 4, 2)), 3, 3, border=1)
    return sketch.finish([sketch.each(lambda value: value * value + 1, image)]).computation


def test_primitives_print_with_their_settings_and_expressions():
    assert Printer().listing(squared_layer().primitives).splitlines() == [
        "%2: float32[1, 4, 4, 3] = "
        "Contract(%0: float32[1, 4, 4, 2], @1: float32[1, 3, 3, 3, 2], before=(1, 1))",
        "    epilogue = total",
        "%3: float32[1, 4, 4, 3] = Map()",
        "    t0 = %2[0, i1, i2, i3]",
        "    value = ((t0 * t0) + 1.0)",
    ]


BREAKAGES = {
    "is read before it is written": lambda first, last: [replace(first, input=replace(first.input)), last],
    "is written twice": lambda first, last: [first, first, last],
    "nothing writes the result": lambda first, last: [first],
    "a total is used outside": lambda first, last: [replace(last, value=total(DType.FLOAT32, (0, 0)))],
    "a int32 is stored in float32": lambda first, last: [replace(last, value=axis(1, 4))],
    "axis i1 runs to 8": lambda first, last: [
        first,
        replace(last, value=load(first.output, [axis(1, 9)] * 4)),
    ],
    "not a batch of images": lambda first, last: [
        replace(first, input=Buffer.constant(first.weights.value)),
        last,
    ],
}


@pytest.mark.parametrize("message", BREAKAGES)
def test_the_verifier_names_the_pass_and_the_fault(message):
    def careless(primitives, kept):
        return BREAKAGES[message](*primitives)

    with pytest.raises(AssertionError, match=f"after careless, .*{message}"):
        run_passes(squared_layer(), [careless])


def test_only_the_targets_folder_asks_which_architecture_it_is():
    folder = Path(cpu.__file__).parent
    asking = {
        path.parent.name for path in folder.rglob("*.py") if re.search("is_neon|x86_prefix", path.read_text())
    }
    assert asking == {"targets"}

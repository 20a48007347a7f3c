from benchmarks.operator_cases import CASES
from benchmarks.operators import cases, contenders
from litekiln.lowering.registry import DEFINITIONS
from litekiln.operators import control_flow
from tests.support.host import partition_count

FOLDED_AWAY = {"BROADCAST_ARGS", "DENSIFY", "RANGE", "RANK", "SHAPE"}


def test_every_builtin_that_does_work_has_a_case():
    builtins = {name for name, definition in DEFINITIONS.items() if not definition.spec.is_custom}
    assert {name.split()[0] for name in CASES} == builtins - FOLDED_AWAY - control_flow.OPERATORS.keys()


def test_every_case_runs_in_stock_tflite_and_is_claimed():
    claimed = {
        case.label: partition_count(contenders(case, {"backends": "CpuRef"})[1].interpreter)
        for case in cases("small")
    }
    assert len(claimed) > len(CASES)
    assert [label for label, count in claimed.items() if count != 1] == []

"""Runs recorded conformance cases in this host: python -m tests.support.replay DIRECTORY [COUNT]"""

import os
import sys
from pathlib import Path

from tests.support.case import Case
from tests.support.host import oracle


def is_loadable(case):
    """Delegate or none, an old runtime refuses newer operator versions, and has no uint16 inputs."""
    if "tflite_runtime" in sys.modules and any(array.dtype == "uint16" for array in case.steps[0]):
        return False
    try:
        oracle(case.model)
    except ValueError:
        return False
    return True


def main(directory, count=None):
    os.environ["LITEKILN_CACHE_DIR"] = "none"
    paths = sorted(Path(directory).glob("*.npz"))[
        : count and int(count)
    ]  # named by hash, so it is a fair sample
    passed = failed = 0
    for path in paths:
        case = Case.load(path)
        if case.is_whole and is_loadable(case):  # the host's own kernels are not the oracle
            try:
                case.check("CpuAcc")
                passed += 1
            except (AssertionError, RuntimeError, ValueError) as error:
                print(f"{case.name} ({path.name}): {error}", flush=True)
                failed += 1
    print(f"{len(paths)} cases: {passed} right, {failed} wrong, {len(paths) - passed - failed} left out")
    return int(failed > 0 or passed < len(paths) / 2 or not paths)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

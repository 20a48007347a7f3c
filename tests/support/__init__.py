"""What tests share. Most need only `assert_conforms` and `assert_refused`."""

from tests.support.conformance import assert_conforms, assert_fails, assert_refused, model_bytes
from tests.support.host import RESET, Steps, delegated, logged_warnings, oracle, run_steps, stock
from tests.support.inputs import random_array, seeded_inputs

__all__ = [
    "RESET",
    "Steps",
    "assert_conforms",
    "assert_fails",
    "assert_refused",
    "delegated",
    "logged_warnings",
    "model_bytes",
    "oracle",
    "random_array",
    "run_steps",
    "seeded_inputs",
    "stock",
]

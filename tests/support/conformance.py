"""Compares the delegate with the oracle, LiteRT's reference kernels."""

import os
import re
from pathlib import Path

import pytest

from litekiln.graph.model import Model
from litekiln.graph.writer import write_model
from litekiln.lowering.registry import is_user_defined
from litekiln.plugin import observe
from tests.support.case import Case
from tests.support.dynamic_range import with_asymmetric_inputs
from tests.support.host import EAGER, STRICT, delegated, logged_warnings, oracle, run_steps
from tests.support.inputs import seeded_inputs

_SUMS = re.compile("CONV|FULLY_CONNECTED|MATMUL|LSTM|MEAN|SUM|PROD|ADD_N|AVERAGE|L2_|NORMAL|BILINEAR|SOFTMAX")
_FUNCTIONS = re.compile("EXP|LOG|SIN|COS|ATAN2|POW|RSQRT|LOGISTIC|TANH|G?ELU|HARD_SWISH")


def model_bytes(model):
    return model if isinstance(model, bytes) else write_model(model)


def _graphs(model):
    return model.subgraphs if isinstance(model, Model) else [model]


def tolerance_of(model):
    """The row of the tolerance table, by the operators that give floats."""
    codes = [
        operator.code.upper()
        for graph in _graphs(model)
        for operator in graph.operators
        if any(graph.tensors[index].info.dtype.is_float for index in operator.outputs)
    ]
    has_function = any(map(_FUNCTIONS.fullmatch, codes))
    if any(map(_SUMS.search, codes)) or (has_function and len(codes) > 1):
        return "sum"
    return "function" if has_function else "exact"


def assert_conforms(backend, model, steps=None, *, limits=None, expected=None, unclaimed=(), options=None):
    """The delegate claims the Graph or Model, warns of nothing, and gives what the oracle gives.

    `steps` are run in order on one interpreter; by default they are `seeded_inputs(graph, limits)`.
    `expected` has each step's outputs, for operators that the oracle lacks. `unclaimed` lists the codes of
    the nodes that stay with TfLite.
    """
    __tracebackhide__ = True
    content = model_bytes(model)
    steps = steps or seeded_inputs(_graphs(model)[0], limits)
    expected = expected or run_steps(oracle(write_model(with_asymmetric_inputs(model))), steps)
    name = os.environ.get("PYTEST_CURRENT_TEST", "")
    case = Case(name, content, steps, expected, tolerance_of(model), is_whole=not unclaimed)
    if unclaimed:
        found = refusals(content, EAGER | (options or {}))
        assert sorted(code for code, _ in found) == sorted(unclaimed), found
    operators = [operator for graph in _graphs(model) for operator in graph.operators]
    is_replayable = not options and not any(map(is_user_defined, operators))
    if (directory := os.environ.get("LITEKILN_TEST_RECORD")) and is_replayable:
        case.save(Path(directory))
    case.check(backend, options)


def refusals(model, options=None):
    """The code of each node that stays with TfLite, and the reason."""
    with observe() as observation, logged_warnings() as warnings:
        delegated(model_bytes(model), "CpuRef", options)
    assert not warnings, "\n".join(warnings)
    return [
        (claim.graph.operators[index].code, reason)
        for claim in observation.claims
        for index, reason in sorted(claim.refusals.items())
    ]


def assert_refused(model, reason):
    """A node stays with TfLite, for a reason that the regular expression `reason` finds."""
    __tracebackhide__ = True
    found = refusals(model)
    assert any(re.search(reason, text) for _, text in found), f"the refusals are {found}"


def assert_fails(backend, model, inputs, message):
    """The oracle fails on these inputs, and so does the delegate, with an error that `message` finds."""
    content = model_bytes(model)
    with pytest.raises(RuntimeError):
        run_steps(oracle(content), [inputs])
    interpreter = delegated(content, backend, STRICT)
    with logged_warnings() as warnings, pytest.raises(RuntimeError, match=message):
        run_steps(interpreter, [inputs])
    assert not warnings, "\n".join(warnings)

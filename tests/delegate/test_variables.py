"""Resource variables keep their state as TfLite's do."""

import numpy as np
import pytest

from litekiln.graph.tensor import DType
from tests.delegate.models import left_to_tflite
from tests.delegate.programs import Scope
from tests.support import random_array
from tests.support.case import assert_matches
from tests.support.conformance import assert_conforms, assert_refused, model_bytes, refusals
from tests.support.host import EAGER, RESET, STRICT, delegated, make_delegate, oracle, run_steps

START = np.arange(4, dtype=np.float32)
STEPS = [[random_array((4,), np.float32, seed)] for seed in range(3)]


def accumulate(scope, values, handle, through=lambda _, total: total):
    """Add to a variable, and return what it held before."""
    old = scope.read(handle, values)
    scope.assign(handle, through(scope, scope.add("ADD", [old, values])))
    return old


def accumulator():
    main = Scope()
    main.initialize(total=START)
    values, handle = main.takes((4,)), main.handle("total")
    return main.model(accumulate(main, values, handle), main.read(handle, values))


def two_signatures(through=lambda _, total: total, initializes=True):
    main = Scope()
    second = Scope(main.graphs)
    number = main.initialize(total=START, own=START)
    if initializes:
        second.call("CALL_ONCE", [], [], init_subgraph_index=number)
    second.finish([accumulate(second, second.takes((4,)), second.handle("total"), through)])
    values = main.takes((4,))
    outputs = [accumulate(main, values, main.handle(name)) for name in ("total", "own")]
    return main.model(*outputs, entries=[second])


def run_signatures(interpreter, keys):
    runners = {key: interpreter.get_signature_runner(key) for key in keys}
    return [list(runners[key](x0=START + position).values()) for position, key in enumerate(keys)]


def assert_same_in_turn(model, keys, backend="CpuAcc", options=EAGER):
    content = model_bytes(model)
    assert_matches(
        run_signatures(delegated(content, backend, options), keys), run_signatures(oracle(content), keys)
    )


def test_state_lasts_through_inferences_and_resets(backend):
    assert_conforms(backend, accumulator(), [*STEPS, RESET, *STEPS])


def test_state_lasts_through_a_resize(backend):
    assert_conforms(backend, accumulator(), [*STEPS, [np.ones(1, np.float32)], *STEPS])


def test_reads_keep_their_shape_when_a_larger_value_is_assigned(backend):
    wide = [np.ones((3, 4), np.float32)]
    assert_conforms(backend, accumulator(), [*STEPS, wide, wide, wide, *STEPS])


def test_interpreters_that_share_a_delegate_do_not_share_state():
    content, delegate = model_bytes(accumulator()), make_delegate("CpuAcc", STRICT)
    first, second = (oracle(content, experimental_delegates=[delegate]) for _ in range(2))
    assert_matches(run_steps(first, STEPS), run_steps(second, STEPS))


@pytest.mark.parametrize("code", ["VAR_HANDLE", "READ_VARIABLE"])
def test_excluding_an_operator_leaves_the_variable_to_tflite(code):
    content, options = model_bytes(accumulator()), EAGER | {"exclude-operators": code}
    assert "ASSIGN_VARIABLE" in dict(refusals(content, options))
    assert_matches(run_steps(delegated(content, options=options), STEPS), run_steps(oracle(content), STEPS))


def test_signatures_share_state(backend):
    assert_same_in_turn(two_signatures(), "10011", backend, STRICT)


def test_a_variable_stays_with_tflite_if_another_signature_cannot_keep_it():
    model = two_signatures(through=left_to_tflite)
    left = [code for code, reason in refusals(model, EAGER) if "its variable stays" in reason]
    assert left.count("READ_VARIABLE") == 2  # of `total` in each signature, and not of `own`
    assert_same_in_turn(model, "10011")


def test_a_variable_stays_with_tflite_if_it_may_be_used_before_it_is_initialised():
    model = two_signatures(initializes=False)
    assert_refused(model, "its variable stays with TfLite")
    with pytest.raises(RuntimeError):
        run_signatures(delegated(model_bytes(model)), "1")
    assert_same_in_turn(model, "0110")


@pytest.mark.parametrize("is_passed", [False, True])
def test_a_loop_and_a_branch_assign_a_variable(backend, is_passed):
    def step(body, counter, values, *passed):
        def then(scope, values, *passed):
            return [accumulate(scope, values, passed[0] if passed else scope.handle("total"))]

        is_later = body.add("GREATER", [counter, np.int32(0)])
        (result,) = body.branch(
            is_later, [values, *passed], then, lambda other, x, *_: [other.add("NEG", [x])]
        )
        return [result, *passed]

    main = Scope()
    main.initialize(total=START)
    count, values, handle = main.takes((), DType.INT32), main.takes((4,)), main.handle("total")
    result, *_ = main.repeat(count, [values, handle] if is_passed else [values], step)
    steps = [[np.int32(count), START + count] for count in (3, 0, 1, 2)]
    assert_conforms(backend, main.model(result, main.read(handle, values)), steps)


def test_a_variable_stays_with_tflite_if_a_loop_of_its_own_names_it():
    def step(body, _, values):
        return [left_to_tflite(body, accumulate(body, values, body.handle("total")))]

    main = Scope()
    main.initialize(total=START)
    values = main.takes((4,))
    before = accumulate(main, values, main.handle("total"))
    content = model_bytes(main.model(before, *main.repeat(np.int32(2), [values], step)))
    assert_refused(content, "its variable stays with TfLite")
    assert_matches(run_steps(delegated(content, options=EAGER), STEPS), run_steps(oracle(content), STEPS))


@pytest.mark.parametrize("first", [np.float32(0), START], ids=["scalar", "vector"])
def test_a_variable_whose_reads_follow_a_free_axis_stays_with_tflite(first):
    main = Scope()
    main.initialize(last=first)
    values, handle = main.takes((4,), signature=(-1,)), main.handle("last")
    old = main.read(handle, main.constant(np.float32(0)))  # TfLite takes rank 0 for an unknown shape
    main.assign(handle, values)
    content, steps = model_bytes(main.model(old)), [[START], [START[:2]], [START]]
    assert_refused(content, "its variable stays with TfLite")
    assert_matches(run_steps(delegated(content), steps), run_steps(oracle(content), steps))


def test_a_failed_inference_leaves_the_state_alone(backend):
    main = Scope()
    main.initialize(total=START)
    values = main.add("GATHER", [START + 1, main.takes((4,), DType.INT32)])
    interpreter = delegated(
        model_bytes(main.model(accumulate(main, values, main.handle("total")))), backend, STRICT
    )
    with pytest.raises(RuntimeError, match="out of bounds"):
        run_steps(interpreter, [[np.full(4, 9, np.int32)]])
    assert_matches(run_steps(interpreter, [[np.zeros(4, np.int32)]]), [[START]])

"""WHILE, IF and composites run inside the partition."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from litekiln.graph.model import Operator
from litekiln.graph.options import RAW
from litekiln.graph.tensor import DType
from litekiln.kernels.backend import TRACE
from litekiln.plugin import observe
from tests.delegate.models import convolve, integers, left_to_tflite
from tests.delegate.programs import Scope
from tests.support import random_array
from tests.support.case import assert_matches
from tests.support.conformance import assert_conforms, assert_fails, assert_refused, model_bytes
from tests.support.host import STRICT, delegated, run_steps, stock


def noise(*shape, seed=0):
    return random_array(shape, np.float32, seed, (-1, 1))


def recurrence(batch=1, update="splice"):
    """An RNN as Keras writes it, of any length. Its recurrent weights are passed through the loop."""

    def step(body, counter, outputs, state, inputs, weights):
        from_input = body.add("FULLY_CONNECTED", [body.add("GATHER", [inputs, counter]), noise(16, 8), None])
        from_state = body.add("FULLY_CONNECTED", [state, weights, None])
        state = body.add("TANH", [body.add("ADD", [from_input, from_state])])
        if update == "splice":
            return [body.spliced(outputs, state, counter), state, inputs, weights]
        start = body.add("PACK", [counter, np.int32(0), np.int32(0)])
        row = body.add("EXPAND_DIMS", [state, np.int32(0)])
        return [body.add("DYNAMIC_UPDATE_SLICE", [outputs, row, start]), state, inputs, weights]

    main = Scope()
    inputs = main.takes((5, batch, 8), signature=(-1, batch, 8))
    length = main.add("GATHER", [main.add("SHAPE", [inputs]), np.int32(0)])
    shape = main.add("PACK", [length, np.int32(batch), np.int32(16)])
    empty = main.add("FILL", [shape, np.float32(0)], shapes=[(5, batch, 16)])
    outputs, state, *_ = main.repeat(length, [empty, noise(batch, 16), inputs, noise(16, 16, seed=1)], step)
    return main.model(outputs, state)


def counted_by_input(shape, body):
    main = Scope()
    count, values = main.takes((), DType.INT32), main.takes(shape)
    return main.model(*main.repeat(count, [values], body))


def with_counts(shape, *counts):
    return [[np.int32(count), noise(*shape, seed=seed)] for seed, count in enumerate(counts)]


def schedule_of(model, caplog):
    with caplog.at_level(TRACE, "litekiln"):
        delegated(model_bytes(model), options=STRICT).allocate_tensors()
    (text,) = [message for message in caplog.messages if message.startswith("the schedule")]
    return text


@pytest.mark.parametrize(("batch", "update"), [(1, "splice"), (3, "splice"), (2, "update")])
def test_a_recurrent_layer_of_any_length(backend, batch, update):
    steps = [[noise(length, batch, 8)] for length in (5, 1, 7, 5)]
    assert_conforms(backend, recurrence(batch, update), steps)


@pytest.mark.parametrize("update", ["splice", "update"])
def test_a_counted_loop_writes_one_row_and_weighs_its_inputs_beforehand(update, caplog):
    _, loop = schedule_of(recurrence(2, update), caplog).split("For ")
    body = [line for line in loop.splitlines() if line.startswith("    Run")]
    assert [("scatter" in line) for line in body if "[5, 2, " in line] == [True]
    assert sum("dense" in line for line in body) == 1
    assert len(body) <= 5


def test_later_lengths_share_one_counted_loop(caplog):
    with observe() as observation:
        interpreter = delegated(model_bytes(recurrence()), options=STRICT)
    run_steps(interpreter, [[noise(5, 1, 8)]])
    with caplog.at_level(TRACE, "litekiln"):
        run_steps(interpreter, [[noise(length, 1, 8)] for length in (9, 2, 30, 1)])
    (schedule,) = [message for message in caplog.messages if message.startswith("the schedule")]
    assert "below s0:" in schedule
    assert len(observation.partitions[0].variants) == 2


def test_the_data_decides_the_rounds_even_none(backend):
    def step(body, counter, rows):
        row = body.add("ADD", [body.add("GATHER", [rows, np.int32(0)]), np.float32(1)])
        return [body.spliced(rows, row, counter)]

    assert_conforms(backend, counted_by_input((4, 19), step), with_counts((4, 19), 3, 0, 4, -1, 1))


@pytest.mark.parametrize("count", [0, 1, 5])
def test_states_may_swap_and_the_counter_is_a_result(backend, count):
    def step(body, counter, first, second):
        return [body.following(counter, 2), second, body.add("ADD", [first, second])]

    main = Scope()
    operands = [np.int32(3), main.takes((7,)), main.takes((7,))]
    limit = np.int32(3 + 2 * count)
    results = main.loop(operands, lambda test, counter, *_: test.add("LESS", [counter, limit]), step)
    assert_conforms(backend, main.model(*results), [[noise(7), noise(7, seed=1)]])


def test_a_list_whose_old_rows_are_read_afterwards_is_not_overwritten(backend):
    def step(body, counter, rows, total):
        updated = body.spliced(rows, noise(6), counter)
        return [updated, body.add("ADD", [total, body.add("SUB", [updated, rows])])]

    main = Scope()
    results = main.repeat(np.int32(3), [main.takes((3, 6)), main.takes((3, 6))], step)
    assert_conforms(backend, main.model(*results), [[noise(3, 6, seed=1), noise(3, 6, seed=2)]])


def test_nested_loops_and_branches(backend):
    def inner(body, counter, values):
        is_odd = body.add("EQUAL", [body.add("FLOOR_MOD", [counter, np.int32(2)]), np.int32(1)])
        return body.branch(
            is_odd,
            [values],
            lambda then, x: [then.add("ADD", [x, np.float32(1)])],
            lambda other, x: other.repeat(np.int32(2), [x], lambda b, _, y: [b.add("MUL", [y, noise(9)])]),
        )

    model = counted_by_input((9,), lambda body, counter, values: body.repeat(counter, [values], inner))
    assert_conforms(backend, model, with_counts((9,), 4, 0, 1, 5))


def test_a_branch_that_does_not_run_converts_nothing_for_later_layers(backend):
    def convolved(scope, source, **options):
        return convolve(scope, source, channels=3, size=1, **options)

    main = Scope()
    condition, image = main.takes((), DType.BOOL), main.takes((1, 9, 9, 3))
    chosen, _ = main.branch(
        condition,
        [image],
        lambda then, x: [convolve(then, convolved(then, x), channels=3), then.constant(noise(2))],
        lambda other, x: [other.add("NEG", [x]), other.constant(noise(2, seed=1))],
    )
    model = main.model(convolve(main, chosen), convolved(main, image), _)
    flags = enumerate([False, True, False])
    assert_conforms(backend, model, [[np.bool_(flag), noise(1, 9, 9, 3, seed=seed)] for seed, flag in flags])


def test_large_layers_in_a_loop_on_two_threads():
    def step(body, _, image):
        return [body.add("TANH", [convolve(body, convolve(body, image, channels=32), channels=8, size=1)])]

    shape = (2, 96, 96, 8)
    content, steps = model_bytes(counted_by_input(shape, step)), with_counts(shape, 1, 0)
    actual = run_steps(delegated(content, options=STRICT | {"number-of-threads": "2"}), steps)
    for (got,), (wanted,) in zip(actual, run_steps(stock(content), steps), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-3)


def test_a_failing_check_ends_a_loop_that_would_not_end(backend):
    def step(body, counter, total, table):
        return [
            body.following(counter),
            body.add("ADD", [total, body.add("GATHER", [table, counter])]),
            table,
        ]

    main = Scope()
    operands = [np.int32(0), np.float32(0), main.takes((4,))]
    results = main.loop(operands, lambda test, _, total, __: test.add("LESS", [total, np.float32(1)]), step)
    assert_fails(backend, main.model(results[1]), [np.zeros(4, np.float32)], "gather index out of bounds")


def test_a_row_past_the_end_of_a_list_fails(backend):
    model = counted_by_input(
        (2, 3), lambda body, at, rows: [body.spliced(rows, noise(3), body.following(at, 3))]
    )
    assert_fails(backend, model, *with_counts((2, 3), 1), "slice index out of bounds")


def test_a_resize_that_makes_the_first_round_change_a_shape(backend):
    main = Scope()
    operands = [noise(1, 4), main.takes((1, 4))]
    total, _ = main.repeat(np.int32(3), operands, lambda body, _, a, b: [body.add("ADD", [a, b]), b])
    assert_conforms(backend, main.model(total), [[noise(1, 4)], [noise(3, 4)]])


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda body, _, x: [body.add("CONCATENATION", [x, x])], "a shape changes from round to round"),
        (lambda body, at, x: [body.spliced(x, noise(3), at, stride=0)], "the data decides the shape"),
        (lambda body, _, x: [left_to_tflite(body, x)], "'BITCAST', node 1 of its subgraph"),
    ],
)
def test_a_loop_that_stays_with_tflite_still_works(step, reason):
    model, steps = counted_by_input((2, 3), step), with_counts((2, 3), 2, 0)
    assert_refused(model, reason)
    content = model_bytes(model)
    assert_matches(run_steps(delegated(content), steps), run_steps(stock(content), steps))


@pytest.mark.parametrize("signature", [(-1, 1), (1, -1), None])
def test_branches_that_agree_only_at_placeholder_sizes_stay_with_tflite(signature):
    main = Scope()
    results = main.branch(
        main.takes((), DType.BOOL),
        [main.takes((1, 1), signature=signature)],
        lambda then, x: [then.add("NEG", [x])],
        lambda other, x: [other.add("SLICE", [x, integers(0, 0), integers(1, 1)])],
    )
    assert_refused(main.model(*results), "a shape changes from branch to branch")


def test_without_a_constant_the_order_of_operands_is_never_guessed(backend):
    def model(operand_count, code):
        main = Scope()
        condition, operands = main.takes((), DType.BOOL), [main.takes((3,)) for _ in range(operand_count)]
        branches = (lambda scope, *x, step=step: [scope.add(code, x[::step])] for step in (1, -1))
        return main.model(*main.branch(condition, operands, *branches))

    assert_refused(model(2, "SUB"), "no constant")
    assert_conforms(backend, model(1, "NEG"), [[np.bool_(True), noise(3)]])


def test_an_excluded_operator_keeps_the_loop_around_it_with_tflite():
    options = {"exclude-operators": "TANH"}
    with observe() as observation:
        delegated(model_bytes(recurrence()), "CpuRef", options)
    assert list(observation.claims[0].refusals.values()) == ["an option excludes it"]


def test_the_bodies_of_a_claimed_loop_have_no_partitions():
    with observe() as observation:
        delegated(model_bytes(recurrence()), "CpuRef")
    assert len(observation.partitions) == 1


def test_the_cache_tells_bodies_apart(tmp_path):
    for amount in (1, 2):
        model = counted_by_input((3,), lambda body, _, x, n=amount: [body.add("ADD", [x, np.float32(n)])])
        assert_conforms("CpuAcc", model, with_counts((3,), 2), options={"cache-dir": str(tmp_path)})


def test_a_composite_runs_as_its_decomposition(backend):
    main = Scope()
    operands = [main.takes((2, 8)), main.constant(noise(4, 8))]
    inner = main.subgraph(lambda body, x, w: [body.add("FULLY_CONNECTED", [x, w, None])], operands)
    options = schema.StableHLOCompositeOptionsT()
    options.name, options.decompositionSubgraphIndex, options.compositeAttributes = (
        "any.name",
        inner.number,
        [0],
    )
    (product,) = main.call("STABLEHLO_COMPOSITE", operands, map(inner.info, inner.graph.outputs))
    stored = (0, None, schema.BuiltinOptions2.StableHLOCompositeOptions, options)
    main.graph.operators[0] = Operator("STABLEHLO_COMPOSITE", tuple(operands), (product,), {RAW: stored})
    assert_conforms(backend, main.model(main.add("NEG", [product])), [[noise(2, 8)], [noise(5, 8)]])

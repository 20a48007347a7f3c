import re
from dataclasses import replace

import numpy as np
import pytest

import litekiln
from litekiln import custom
from litekiln.graph.builder import GraphBuilder
from litekiln.graph.options import RAW
from litekiln.graph.reader import read_model
from litekiln.graph.tensor import DType, Quantization, TensorInfo
from tests.delegate.custom.support import VALUES, one_node, result_of
from tests.delegate.models import integers, start
from tests.support import assert_conforms, delegated, logged_warnings, model_bytes, random_array, run_steps
from tests.support.conformance import refusals
from tests.support.host import STRICT, Interpreter, make_delegate

pytestmark = pytest.mark.usefixtures("private_operators")


def define_scale():
    @litekiln.operator("Own")
    def scale(build, x, factor=2.0):
        return build.map(x.shape, lambda *at: x[at] * factor)


def test_every_kind_of_tensor_and_a_resize(backend):
    weights = random_array((6, 5), np.float32)

    def shapes(x, picks, *, copies):
        rows = x.shape[0]
        return [(rows, 5), (rows,), (rows,), (rows, 6 * copies), (len(picks.values),), (2,)]

    @litekiln.operator("Own", shape=shapes)
    def several(build, x, picks, *, copies=1):
        rows, depth = x.shape
        flat = build.reshape(x, [-1])
        return (
            build.matmul(x, build.constant(weights)),
            build.sum([rows], [depth], lambda row, column: x[row, column] > 0),
            build.max([rows], [depth], lambda row, column: x.padded([row, column - 1], -9.0)),
            build.map([rows, depth * copies], lambda row, column: x[row, column // copies] + x[row, -1]),
            build.map(picks.shape, lambda place: flat[picks[place]]),
            build.min([2], [rows], lambda column, row: x[row, column]),
        )

    def in_numpy(x):
        counts = (x > 0).sum(1).astype(np.float32)
        return [
            x @ weights,
            counts,
            x[:, :-1].max(1),
            x.repeat(3, 1) + x[:, -1:],
            x.flat[[7, 0]],
            x[:, :2].min(0),
        ]

    builder, x = start((2, 6))
    graph = builder.finish(builder.add_many("Own", [x, integers(7, 0)], copies=3, ignored="text"))
    steps = [[random_array((rows, 6), np.float32)] for rows in (2, 19)]
    with logged_warnings() as warnings:
        results = run_steps(delegated(model_bytes(graph), backend, STRICT), steps)
    assert not warnings
    for [values], outputs in zip(steps, results, strict=True):
        for got, want in zip(outputs, in_numpy(values), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


FUNCTIONS = {
    "exp": (custom.exp, np.exp),
    "log": (lambda x: custom.log(x + 1), np.log1p),
    "sqrt": (custom.sqrt, np.sqrt),
    "tanh": (custom.tanh, np.tanh),
    "logistic": (custom.logistic, lambda x: 1 / (1 + np.exp(-x))),
    "sin": (custom.sin, np.sin),
    "cos": (custom.cos, np.cos),
    "power": (lambda x: custom.power(2, x), np.exp2),
    "floor": (lambda x: custom.floor(x / 2) + custom.ceil(x / 4), lambda x: x // 2 + np.ceil(x / 4)),
    "clamp": (lambda x: custom.clamp(x, 1, 3), lambda x: x.clip(1, 3)),
    "extrema": (lambda x: custom.maximum(2, custom.minimum(x, 4)), lambda x: x.clip(2, 4)),
    "select": (lambda x: custom.select(custom.equal(x, 2), -1, x), lambda x: np.where(x == 2, -1, x)),
    "cast": (lambda x: custom.cast(x / 2, np.int32) % 2, lambda x: x // 2 % 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_an_element(name):
    function, in_numpy = FUNCTIONS[name]
    litekiln.operator("Own")(lambda build, x: build.map(x.shape, lambda *at: function(x[at])))
    np.testing.assert_allclose(result_of(one_node()), in_numpy(VALUES), rtol=1e-6, atol=1e-7)


def test_options_come_from_the_file_or_the_defaults_and_survive_a_rewrite():
    define_scale()
    graph = one_node(factor=0.5)
    np.testing.assert_array_equal(result_of(graph), VALUES / 2)
    np.testing.assert_array_equal(result_of(one_node()), VALUES * 2)
    assert read_model(model_bytes(graph)).subgraphs[0].operators[0].options == graph.operators[0].options


def test_quantized_tensors_are_read_and_written_as_real_numbers(backend):
    define_scale()
    builder = GraphBuilder()
    x = builder.input("x", TensorInfo((4,), DType.INT8, Quantization.per_tensor(0.5, 10)))
    graph = builder.finish([builder.add("Own", [x], quantization=Quantization.per_tensor(0.25, -3))])
    steps, expected = [[np.int8([10, 11, -10, 127])]], [[np.int8([-3, 1, -83, 127])]]
    assert_conforms(backend, graph, steps, expected=expected)


def test_it_fuses_with_its_neighbours():
    define_scale()
    builder, x = start((4, 16))
    product = builder.add("FULLY_CONNECTED", [x, random_array((16, 16), np.float32)])
    graph = builder.finish([builder.add("TANH", [builder.add("Own", [product])])])
    [partition] = litekiln.inspect(model_bytes(graph)).partitions
    assert (0, 1, 2) in [workload.nodes for workload in partition.workloads]


@pytest.mark.parametrize("is_constant", [False, True])
def test_it_is_claimed_however_small_its_fragment(is_constant):
    define_scale()
    builder, x = start(VALUES.shape)
    source = builder.constant(-VALUES) if is_constant else builder.add("NEG", [x])
    graph = builder.finish([builder.add("ADD", [builder.add("Own", [source]), x])])
    options = {"exclude-operators": "NEG,ADD"}
    assert "Own" not in dict(refusals(graph, options))
    np.testing.assert_array_equal(result_of(graph, options=options), -VALUES)


def test_xnnpack_runs_behind_it_though_the_file_has_no_shapes():
    define_scale()
    builder, x = start(VALUES.shape)
    graph = builder.finish([builder.add("NEG", [builder.add("Own", [x], shapes=[()])])])
    delegate = make_delegate("CpuAcc", {"exclude-operators": "NEG"})
    interpreter = Interpreter(model_content=model_bytes(graph), experimental_delegates=[delegate])
    first, second = run_steps(interpreter, [[VALUES], [VALUES[:1]]])
    np.testing.assert_array_equal(first[0], VALUES * -2, strict=True)
    np.testing.assert_array_equal(second[0], VALUES[:1] * -2, strict=True)


def elementwise(formula):
    return lambda build, x: build.map(x.shape, lambda *at: formula(x, at))


MISTAKES = [
    (elementwise(lambda x, at: x[at] + missing), r"test_lowerings.py:\d+: NameError"),  # noqa: F821
    (elementwise(lambda x, at: x[at] if x[at] > 0 else 0), r"no truth value .* use select"),
    (elementwise(lambda x, at: x[at] == 0), r"with equal\(\)"),
    (elementwise(lambda x, at: x[at] + at[0]), "add mixes float32 and int32"),
    (elementwise(lambda x, at: at[0] * 0.5), "0.5 is not of type int32"),
    (elementwise(lambda x, at: x[at] // 2), "// and % take an integer"),
    (elementwise(lambda x, at: x[at] & x[at]), "do not take floats"),
    (elementwise(lambda x, at: (x[at] > 0) + (x[at] > 1)), "cannot add bools"),
    (elementwise(lambda x, at: x[at[0]]), "takes 2 indices, not 1"),
    (elementwise(lambda x, at: x[0, 3]), "index 3 is outside an axis of 3"),
    (elementwise(lambda x, at: x[0, x[at]]), "an index must be an integer"),
    (elementwise(lambda x, at: x), "expected an element, .* got Tensor"),
    (elementwise(lambda x, at: x.values[0, 0]), "must be constant"),
    (lambda build, x: None, "must return a tensor"),
    (lambda build, x: (x, x), "2 tensors for 1 outputs"),
    (lambda build, x: build.map(3, lambda i: 0.0), "a shape is a sequence of integers"),
    (lambda build, x: build.reshape(x, [6]), r"shape \(6,\), but the shape rule gives \(2, 3\)"),
    (lambda build, x: build.matmul(x, x), "cannot multiply"),
    (lambda build, x, *, alpha: x, "missing 1 required keyword-only argument: 'alpha'"),
    (lambda build: None, "too many positional arguments"),
    (lambda build, x: custom.require(False, "not today"), "not today"),
]


@pytest.mark.parametrize(("lower", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_in_a_lowering_is_explained(lower, message):
    litekiln.operator("Own")(lower)
    assert_explained(one_node(), message)


def assert_explained(graph, message):
    with logged_warnings() as warnings, pytest.raises(RuntimeError, match="unresolved custom op"):
        result_of(graph)
    assert len(warnings) == 1 and re.search(f"'Own'.*{message}", warnings[0]), warnings


def test_a_mistake_in_a_shape_rule_a_type_or_the_options_is_explained():
    litekiln.operator("Own", shape=lambda x: x.shape[0] / 2)(lambda build, x: x)
    assert_explained(one_node(), "the shape rule of 'Own' failed.* not 1.0")
    define_scale()
    graph = one_node(dtype=DType.INT32)
    assert_explained(graph, "gave float32, but the model's output is int32")
    graph.operators[0] = replace(graph.operators[0], options={RAW: b"\xff\xff"})
    assert_explained(graph, "not a FlexBuffer map")


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: litekiln.operator(print), "needs its name"),
        (lambda: litekiln.operator("ADD"), "name of a builtin"),
        (lambda: litekiln.operator("Own", shape=(1, 2)), "must be a function"),
        (lambda: litekiln.operator("Own")(lambda: None), r"function of \(build"),
    ],
)
def test_a_mistake_in_the_decorator_is_an_error(define, message):
    with pytest.raises(litekiln.LitekilnError, match=message):
        define()


def test_a_lowering_meets_no_stale_code_whatever_it_reads(backend, tmp_path):
    settings, table = {"offset": 1.0, "function": custom.maximum}, np.ones(3, np.float32)

    @litekiln.operator("Own")
    def lower(build, x):
        factors = build.constant(table)
        return build.map(x.shape, lambda *at: settings["function"](x[at] * factors[at], settings["offset"]))

    def run():
        return result_of(one_node(), backend, {"cache-dir": str(tmp_path)})

    np.testing.assert_array_equal(run(), np.maximum(VALUES, 1))
    stored = set(tmp_path.rglob("*"))
    run()
    assert set(tmp_path.rglob("*")) == stored  # an unchanged lowering is found again
    settings["offset"] = 2.0
    np.testing.assert_array_equal(run(), np.maximum(VALUES, 2))
    settings["function"] = custom.minimum
    np.testing.assert_array_equal(run(), np.minimum(VALUES, 2))
    table[1] = -1
    np.testing.assert_array_equal(run(), np.minimum(VALUES * table, 2))

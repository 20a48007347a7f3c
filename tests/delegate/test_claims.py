"""Which nodes litekiln takes, and that a model works whichever way it is cut."""

from dataclasses import replace

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from litekiln.graph.model import Blockwise, Model, Operator, Signature, Tensor
from litekiln.graph.tensor import DType, Quantization, TensorInfo
from litekiln.kernels.cpu.backend import CpuBackend
from litekiln.lowering.graph_lowering import Lowering
from litekiln.partitioning import claim
from litekiln.plugin import observe
from tests.delegate.models import convolve, integers, left_to_tflite, quantized_network, split_network, start
from tests.support import assert_conforms, assert_refused, model_bytes, random_array, seeded_inputs
from tests.support.case import assert_matches
from tests.support.conformance import refusals
from tests.support.host import EAGER, STRICT, OpResolverType, delegated, oracle, partition_count, run_steps

BITCASTS = ["BITCAST"] * 2
DEFAULT_RESOLVER = {"experimental_op_resolver_type": OpResolverType.AUTO}


def resizes(graph, *shapes):
    return [step for shape in shapes for step in seeded_inputs(graph, shapes=[shape], count=2)]


def test_weights_and_shapes_cross_partitions(backend):
    graph = split_network()
    steps = resizes(graph, (1, 6, 6, 8), (1, 4, 9, 8), (1, 9, 4, 8), (1, 6, 6, 8))
    assert_conforms(backend, graph, steps, unclaimed=BITCASTS)


def test_folded_weights_are_constants_in_every_partition():
    graph = split_network()
    with observe() as observation:
        interpreter = delegated(model_bytes(graph))
    interpreter.allocate_tensors()
    weights = graph.operators[0].outputs[0]
    assert len(observation.partitions) == 2
    assert all(weights not in partition.variant.arguments for partition in observation.partitions)


def test_weights_that_tflite_also_reads_stay_with_it_and_are_still_folded(backend):
    graph, options = split_network(), {"exclude-nodes": "4"}
    assert graph.operators[4].code == "CONV_2D"
    assert_conforms(backend, graph, unclaimed=["DEQUANTIZE", "CONV_2D", *BITCASTS], options=options)
    with observe() as observation:
        interpreter = delegated(model_bytes(graph), backend, options, **DEFAULT_RESOLVER)
    steps = seeded_inputs(graph)
    assert_matches(run_steps(interpreter, steps), run_steps(oracle(model_bytes(graph)), steps), "sum")
    assert graph.operators[0].outputs[0] not in observation.partitions[-1].variant.arguments


def test_tflite_gets_a_computed_shape_in_time_to_prepare(backend):
    graph = split_network()
    steps = resizes(graph, (1, 6, 6, 8), (1, 4, 9, 8), (1, 9, 4, 8))
    options = {"exclude-operators": "RESHAPE"}
    assert_conforms(backend, graph, steps, unclaimed=["RESHAPE", *BITCASTS], options=options)


def test_a_shape_that_tflite_computes_costs_only_its_reader():
    unclaimed = ["SHAPE", "RESHAPE", *BITCASTS]
    assert_conforms("CpuAcc", split_network(), unclaimed=unclaimed, options={"exclude-operators": "SHAPE"})


def test_a_constant_and_an_inner_tensor_can_be_outputs(backend):
    builder, x = start((2, 3))
    constant = builder.add("DEQUANTIZE", [random_array((3,), np.float16)])
    inner = builder.add("ADD", [x, constant])
    outputs = [constant, inner, builder.add("SHAPE", [inner]), builder.add("NEG", [inner]), x]
    assert_conforms(backend, builder.finish(outputs))


def test_a_long_chain_of_constants_folds():
    builder, x = start((2,))
    value = builder.constant(np.ones(2, np.float32))
    for _ in range(300):
        value = builder.add("NEG", [value])
    assert_conforms("CpuAcc", builder.finish([builder.add("ADD", [x, value])]))


def behind_where():
    builder, x = start((12,))
    where = builder.add(
        "WHERE", [builder.add("GREATER", [x, np.float32(0)])], dtype=DType.INT64, shapes=[(1, 1)]
    )
    builder.graph.tensors[where] = replace(builder.graph.tensors[where], signature=(-1, 1))
    kept = builder.add("GATHER_ND", [x, where])
    return builder.finish([builder.add("MUL", [kept, kept])])


def test_nodes_behind_a_dynamic_tensor_follow_its_shape(backend):
    steps = [[np.where(np.arange(12) < count, 2.5, -1).astype(np.float32)] for count in (3, 3, 12, 0, 1, 3)]
    assert_conforms(backend, behind_where(), steps, unclaimed=["WHERE"])


def test_a_small_fragment_is_not_compiled_for_each_shape_of_the_data(monkeypatch):
    monkeypatch.setattr(CpuBackend, "takes_free_sizes", False)
    assert_refused(behind_where(), "compiling each shape")


def test_a_shape_that_changes_with_no_prepare_is_noticed(backend):
    builder, x = start((12,))
    shape = builder.input("shape", TensorInfo((2,), DType.INT32))
    reshaped = builder.add("RESHAPE", [x, shape], shapes=[(3, 4)])
    graph = builder.finish([builder.add("TRANSPOSE", [reshaped, integers(1, 0)])])
    values = random_array((12,), np.float32)
    shapes = [(3, 4), (3, 4), (2, 6), (12, 1), (3, 4)]
    steps, expected = (
        [[values, integers(*shape)] for shape in shapes],
        [[values.reshape(s).T] for s in shapes],
    )
    assert_conforms(backend, graph, steps, expected=expected, unclaimed=["RESHAPE"])


@pytest.mark.parametrize(("size", "is_claimed"), [(4, False), (40_000, True)])
def test_a_fragment_that_splits_xnnpacks_partition_must_pay_for_its_boundary(size, is_claimed):
    builder, x = start((size,))
    model = builder.finish([builder.add("ABS", [builder.add("NEG", [builder.add("ABS", [x])])])])
    excluded = {"exclude-operators": "ABS"}
    reasons = dict(refusals(model, excluded))
    assert reasons.get("NEG") == (None if is_claimed else "its fragment is too small to pay for its boundary")
    assert "NEG" not in dict(refusals(model, excluded | EAGER))


def test_a_tiny_fragment_is_claimed_where_the_boundary_is_there_anyway():
    builder, x = start((4,))
    model = builder.finish([left_to_tflite(builder, builder.add("NEG", [left_to_tflite(builder, x)]))])
    assert "NEG" not in dict(refusals(model))


def test_shapes_are_followed_through_a_fourier_transform():
    builder, x = start((5, 1, 16))
    graph = builder.finish([x])
    stale = [(DType.OTHER, "spectrum"), (DType.FLOAT32, "magnitudes"), (DType.FLOAT32, "pairs")]
    graph.tensors += [
        Tensor(name, TensorInfo((1, 1, 1), dtype), signature=(-1, 1, -1)) for dtype, name in stale
    ]
    graph.tensors += [
        Tensor("", TensorInfo((2,), DType.INT32), integers(*sizes)) for sizes in ((1, 16), (3, 15))
    ]
    graph.operators += [
        Operator("RFFT2D", (0, 4), (1,)),
        Operator("COMPLEX_ABS", (1,), (2,)),
        Operator("RESHAPE", (2, 5), (3,), {"new_shape": ()}),
    ]
    lowering = Lowering(graph)
    assert lowering.pass_over(0) and lowering.pass_over(1)
    lowering.add(2)
    assert [lowering.shapes[tensor] for tensor in (2, 3)] == [(5, 1, 9), (3, 15)]


def test_a_tiny_model_that_is_supported_whole_is_claimed():
    builder, x = start((1,))
    assert refusals(builder.finish([builder.add("NEG", [x])])) == []


def test_disabled_fallback_names_the_node_and_the_reason():
    with pytest.raises(
        RuntimeError, match=r"node 5 \('BITCAST'\).* not an operator.* at function \w+ \[\w+.py:\d+\]"
    ):
        delegated(model_bytes(split_network()), options=STRICT)


def test_a_placeholder_shape_is_claimed_and_never_compiled():
    builder, x = start((1, 1, 1, 4), (1, -1, -1, 4))
    graph = builder.finish([builder.add("DEPTH_TO_SPACE", [x], block_size=2)])
    pairs = builder.add("RESHAPE", [graph.outputs[0], integers(-1, 16)], shapes=[(1, 16)])
    content = model_bytes(builder.finish([builder.add("NEG", [pairs])]))
    with observe() as observation:
        interpreter = delegated(content, options=STRICT)
    interpreter.allocate_tensors()
    assert observation.partitions[0].variant is None
    with pytest.raises(RuntimeError, match="litekiln"):
        interpreter.invoke()
    steps = resizes(graph, (1, 4, 6, 4))
    assert_matches(run_steps(interpreter, steps), run_steps(oracle(content), steps))


def with_quantization(scale, zero_point):
    builder, x = start((4,), None, DType.INT8, Quantization.per_tensor(scale, zero_point))
    return builder.finish([builder.add("DEQUANTIZE", [x])])


def negation(shape, dtype=DType.FLOAT32):
    builder, x = start(shape, dtype=dtype)
    return builder.finish([builder.add("NEG", [x])])


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (with_quantization(-1.0, 0), "scale is not a positive"),
        (with_quantization(float("nan"), 0), "scale is not a positive"),
        (with_quantization(float("inf"), 0), "scale is not a positive"),
        (with_quantization(0.5, 128), "zero point is outside int8"),
        (negation((1,) * 9), "rank 9 is over the limit"),
        (negation((2**15, 2**14)), "over the limit of 2 GiB"),
        (negation((2,), DType.STRING), "type string"),
    ],
)
def test_tensors_past_the_limits_stay_with_tflite(graph, reason):
    assert_refused(graph, reason)


def test_a_window_past_the_limit_stays_with_tflite():
    builder, x = start((1, 4, 4, 1))
    assert_refused(builder.finish([convolve(builder, x, stride_h=2**15)]), "stride_h is over the limit")


def test_a_graph_of_too_many_nodes_stays_with_tflite(monkeypatch):
    monkeypatch.setattr(claim, "MAX_NODES", 2)
    assert_refused(quantized_network(), "over the limit of 2 nodes")


def test_a_graph_that_overwrites_a_tensor_stays_with_tflite():
    graph = negation((2,))
    graph.operators.append(replace(graph.operators[0], code="ABS"))
    assert_refused(graph, "overwrites tensor 1")


def test_a_variable_is_not_shared_across_partitions():
    builder, x = start((2,))
    state = builder.tensor(Tensor("state", TensorInfo((2,), DType.FLOAT32), is_variable=True))
    total = builder.add("ADD", [left_to_tflite(builder, builder.add("ADD", [x, state])), state])
    assert_refused(builder.finish([total]), "shares a variable")


def test_loop_bodies_are_claimed_and_may_grow(backend):
    def carrying():
        builder, values = start((2,), (-1,))
        return builder, values, builder.input("count", TensorInfo((), DType.INT32))

    condition, _, count = carrying()
    condition.finish([condition.add("LESS", [count, np.int32(3)])])
    body, values, count = carrying()
    body.finish(
        [
            body.add("CONCATENATION", [values, body.add("NEG", [values])]),
            body.add("ADD", [count, np.int32(1)]),
        ]
    )
    main, values, count = carrying()
    results = main.add_many(
        "WHILE", [values, count], shapes=[(2,), ()], cond_subgraph_index=1, body_subgraph_index=2
    )
    main.graph.tensors[results[1]] = Tensor("rounds", TensorInfo((), DType.INT32))
    model = Model([main.finish([main.add("ABS", [results[0]]), results[1]]), condition.graph, body.graph])
    steps = [[random_array((2,), np.float32, first), np.array(first, np.int32)] for first in (0, 2, 3, 0)]
    assert_conforms(backend, model, steps, unclaimed=["WHILE"])


def test_each_signature_is_compiled_when_it_is_first_used():
    graphs = [negation((3,)), negation((2, 5))]
    signatures = [Signature(key, index, {"x": 0}, {"y": 1}) for index, key in enumerate(["first", "second"])]
    with observe() as observation:
        interpreter = delegated(model_bytes(Model(graphs, signatures)), options=STRICT)
    assert [partition.variant for partition in observation.partitions] == [None, None]
    for key, shape in [("second", (2, 5)), ("first", (3,)), ("second", (4, 5))]:
        values = random_array(shape, np.float32)
        np.testing.assert_array_equal(interpreter.get_signature_runner(key)(x=values)["y"], -values)


def test_an_unknown_custom_operator_fails_as_it_does_without_litekiln():
    graph = negation((2,))
    graph.operators[0] = replace(graph.operators[0], code="Mystery{}", is_custom=True)
    assert_refused(graph, "not a custom operator that litekiln runs")
    with pytest.raises(RuntimeError, match="unresolved custom op"):
        delegated(model_bytes(graph)).allocate_tensors()


@pytest.mark.parametrize("graph", [quantized_network(), split_network()], ids=["whole", "split"])
def test_preserved_tensors_have_their_values(graph):
    content, steps = model_bytes(graph), seeded_inputs(graph, count=2)
    ours, reference = (make(content, experimental_preserve_all_tensors=True) for make in (delegated, oracle))
    inner = [operator.outputs[0] for operator in graph.operators if operator.code != "BITCAST"]
    results = []
    for interpreter in (ours, reference):
        run_steps(interpreter, steps)
        results.append([[interpreter.get_tensor(tensor) for tensor in inner]])
    assert partition_count(ours) >= 3
    assert_matches(*results, "sum")


def test_a_fused_tensor_is_an_error_and_never_stale():
    graph = split_network()
    interpreter = delegated(model_bytes(graph))
    run_steps(interpreter, seeded_inputs(graph))
    with pytest.raises(ValueError, match="null"):
        interpreter.get_tensor(graph.operators[7].outputs[0])  # of the second convolution
    assert (
        interpreter.get_tensor(graph.operators[0].outputs[0]).size == 0
    )  # weights that both partitions fold


def test_xnnpack_takes_what_is_left():
    builder, x = start((1, 8, 8, 4))
    graph = builder.finish([builder.add("NEG", [convolve(builder, builder.add("ABS", [x]))])])
    content, steps = model_bytes(graph), resizes(graph, (1, 8, 8, 4), (1, 5, 7, 4))
    interpreter = delegated(content, options={"exclude-operators": "CONV_2D"}, **DEFAULT_RESOLVER)
    assert_matches(run_steps(interpreter, steps), run_steps(oracle(content), steps), "sum")
    assert partition_count(interpreter) == 3


@pytest.mark.parametrize("name", ["complex64", "uint64", "bfloat16", "uint4"])
def test_a_refusal_names_a_type_that_litekiln_lacks(name):
    builder, x = start((4,))
    content = model_bytes(builder.finish([builder.add("CAST", [x], dtype=DType.INT32)]))
    stored = schema.ModelT.InitFromPackedBuf(content)
    stored.subgraphs[0].tensors[x].type = getattr(schema.TensorType, name.upper())
    packer = flatbuffers.Builder()
    packer.Finish(stored.Pack(packer), b"TFL3")
    with observe() as observation:
        delegated(bytes(packer.Output()))
    assert observation.claims[0].refusals == {0: f"tensors of type {name} are not supported"}


def test_a_refusal_names_a_quantization_that_litekiln_lacks():
    builder, x = start((1, 64))
    blocks = Blockwise(builder.constant(np.ones((4, 2), np.float16)), -1, 32)
    weights = builder.constant(np.ones((4, 64), np.float32))
    graph = builder.finish([builder.add("FULLY_CONNECTED", [x, weights, -1])])
    values = np.ones((4, 64), np.int8)
    graph.tensors[weights] = Tensor("", TensorInfo(values.shape, DType.INT4), values, blockwise=blocks)
    assert_refused(graph, "^tensors of type int4 with blockwise quantization are not supported$")

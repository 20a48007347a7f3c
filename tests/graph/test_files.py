"""The reader and the writer, against each other and against TfLite."""

from dataclasses import replace

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from litekiln.graph import DType, Quantization, TensorInfo
from litekiln.graph.builder import GraphBuilder
from litekiln.graph.errors import InvalidArgumentError, LayerValidationError, ParseError, UnsupportedError
from litekiln.graph.fields import Choice, Integers, Text
from litekiln.graph.model import Blockwise, Graph, Model, Operator, Signature, Tensor
from litekiln.graph.options import RAW, layout_of, with_defaults
from litekiln.graph.pruning import prune
from litekiln.graph.reader import read_model
from litekiln.graph.sparsity import densify, sparsify
from litekiln.graph.specs import SPECS
from litekiln.graph.writer import write_model

VECTOR = TensorInfo((3,), DType.FLOAT32)


def round_trip(graph):
    return read_model(write_model(graph)).subgraphs[0]


def reference(content):
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    return interpreter


def result_of(builder, output):
    interpreter = reference(write_model(builder.finish([output])))
    interpreter.invoke()
    return interpreter.get_tensor(output)


def another_value(field, place):
    if isinstance(field, Choice):
        return field.names[1]
    if isinstance(field.default, DType | bool):
        return DType.INT64 if isinstance(field.default, DType) else not field.default
    return {Integers: (2, -1), Text: "é"}.get(type(field), place + 2)


def test_every_option_of_every_operator_round_trips():
    operators = [
        Operator(
            code,
            (0, -1),
            (0,),
            {field.name: another_value(field, place) for place, field in enumerate(layout_of(code).fields)},
        )
        for code in [*SPECS, "TOPK_V2", "BUILTIN_300"]
    ]
    operators.append(
        Operator("Own", (0,), (0,), {RAW: b"\x01\x02"}, version=3, intermediates=(0,), is_custom=True)
    )
    for written, read in zip(
        operators, round_trip(Graph([Tensor("x", VECTOR)], operators)).operators, strict=True
    ):
        assert (read.code, read.inputs, read.intermediates) == (
            written.code,
            written.inputs,
            written.intermediates,
        )
        assert read.options == written.options
        assert written.version <= read.version <= (SPECS[read.code].max_version if read.code in SPECS else 3)


def test_tensors_round_trip_with_aligned_data():
    scales = Quantization(np.array([1, 2, 3], np.float32), np.array([0, 1, 0]), 1)
    tensors = [
        Tensor("odd", TensorInfo((1, 3), DType.INT4, scales), np.array([[-8, 7, -1]], np.int8)),
        Tensor("wide", TensorInfo((2, 2), DType.INT64), np.arange(4).reshape(2, 2).T),
        Tensor("words", TensorInfo((2,), DType.STRING), np.array([b"", b"kiln"], object)),
        Tensor("scalar", TensorInfo((), DType.FLOAT16), np.array(1.5, np.float16)),
        Tensor("empty", TensorInfo((0,), DType.INT32), np.empty(0, np.int32)),
        Tensor("state ✓", VECTOR, is_variable=True, signature=(-1,)),
    ]
    content = write_model(Graph(tensors))
    read = read_model(content).subgraphs[0].tensors
    for before, after in zip(tensors, read, strict=True):
        assert vars(replace(after, data=None)) == vars(replace(before, data=None))
        np.testing.assert_array_equal(after.data, before.data)
    assert content.index(tensors[1].data.tobytes()) % 16 == 0


def test_tflite_unpacks_int4_as_it_was_packed():
    builder, values = GraphBuilder(), np.arange(-8, 7)
    packed = builder.constant(values, Quantization.per_tensor(0.5), dtype=DType.INT4)
    np.testing.assert_array_equal(result_of(builder, builder.add("DEQUANTIZE", [packed])), values / 2)


@pytest.mark.parametrize(
    ("shape", "block"), [((5, 6), ()), ((4, 8), (1, 4)), ((4, 6), (2, 3)), ((2, 1, 3, 4), ())]
)
def test_sparse_tensors_densify_as_in_tflite(shape, block):
    generator, builder = np.random.default_rng(0), GraphBuilder()
    dense = (generator.random(shape) * (generator.random(shape) < 0.2)).astype(np.float32)
    values, sparsity = sparsify(dense, block)
    sparse = builder.tensor(Tensor("sparse", TensorInfo(shape, DType.FLOAT32), values, sparsity=sparsity))
    np.testing.assert_array_equal(result_of(builder, builder.add("DENSIFY", [sparse])), dense)
    tensor = round_trip(builder.graph).tensors[sparse]
    np.testing.assert_array_equal(densify(tensor), dense)
    with pytest.raises(LayerValidationError, match="'sparse' is malformed"):
        densify(replace(tensor, data=np.zeros(len(values) + 1)))


def test_subgraphs_and_signatures_run():
    main, branches = GraphBuilder(), [GraphBuilder("then"), GraphBuilder("else")]
    for builder, code in zip(branches, ("NEG", "ABS"), strict=True):
        builder.finish([builder.add(code, [builder.input("x", VECTOR)])])
    inputs = {"flip": main.input("flip", TensorInfo((), DType.BOOL)), "x": main.input("x", VECTOR)}
    y = main.add(
        "IF",
        [*inputs.values()],
        shapes=[(3,)],
        dtype=DType.FLOAT32,
        then_subgraph_index=1,
        else_subgraph_index=2,
    )
    graphs = [main.finish([y]), *[builder.graph for builder in branches]]
    model = read_model(
        write_model(Model(graphs, [Signature("run", 0, inputs, {"y": y})], metadata={"a": b"b"}))
    )
    assert model.metadata == {"a": b"b"}
    run = reference(write_model(model)).get_signature_runner("run")
    assert run(flip=np.array(True), x=np.array([1, -2, 3], np.float32))["y"].tolist() == [-1, 2, -3]


@pytest.mark.parametrize(
    ("code", "dtype", "options", "version"),
    [
        ("ADD", DType.FLOAT32, {}, 1),
        ("ADD", DType.INT8, {}, 2),
        ("GATHER", DType.INT8, {"batch_dims": 1}, 5),
        ("STRIDED_SLICE", DType.FLOAT32, {"offset": True}, 8),
    ],
)
def test_versions_follow_types_and_options(code, dtype, options, version):
    graph = Graph([Tensor("x", TensorInfo((1,), dtype))], [Operator(code, (0, 0), (0,), options)])
    (operator,) = round_trip(graph).operators
    assert (operator.version, operator.options) == (version, with_defaults(code, options))


def test_bad_files_raise_parse_errors():
    whole = write_model(Graph([Tensor("x", VECTOR, np.ones(3, np.float32))], [Operator("ABS", (0,), (0,))]))
    dangling = write_model(Graph([Tensor("x", VECTOR)], outputs=[7]))
    for content, message in [(b"", "empty"), (b"GIF89a" * 9, "not a .tflite"), (dangling, "names tensor 7")]:
        with pytest.raises(ParseError, match=message):
            read_model(content)
    for size in range(8, len(whole) - 16):
        with pytest.raises(ParseError, match="truncated"):
            read_model(whole[:size])


def test_bad_graphs_are_not_written():
    with pytest.raises(InvalidArgumentError, match="'ADDD' is not a builtin"):
        write_model(Graph([Tensor("x", VECTOR)], [Operator("ADDD", (0,), (0,))]))
    with pytest.raises(InvalidArgumentError, match="has 2 values but shape"):
        write_model(Graph([Tensor("x", VECTOR, np.zeros(2))]))
    with pytest.raises(UnsupportedError, match="bytes of constants"):
        write_model(
            Graph([Tensor("x", TensorInfo((2**29,), DType.FLOAT32), np.broadcast_to(np.float32(0), 2**29))])
        )


def test_blockwise_scales_and_calibration_survive_pruning_and_rewriting():
    builder, scales = GraphBuilder(), np.float16([[0.5, 0.25]])
    builder.constant(np.float32(0))  # unused, so that pruning renumbers the rest
    blocks = Blockwise(builder.constant(scales), -1, 32)
    limits = (np.float32([-1]), np.float32([2]))
    weights = Tensor("w", TensorInfo((1, 64), DType.INT4), np.ones((1, 64), np.int8), blockwise=blocks)
    x = builder.input("x", TensorInfo((1, 64), DType.FLOAT32))
    y = builder.add("FULLY_CONNECTED", [x, builder.tensor(replace(weights, calibration=limits))])
    graph = round_trip(prune(builder.finish([y])))
    kept = graph.tensors[graph.operators[0].inputs[1]]
    assert (kept.blockwise, kept.calibration) == (Blockwise(0, -1, 32), limits)
    np.testing.assert_array_equal(graph.tensors[0].data, scales)


def test_a_model_is_not_rewritten_without_a_field_that_it_had():
    root = schema.ModelT.InitFromPackedBuf(write_model(Graph([Tensor("x", VECTOR)], [], [0], [0])), 0)
    custom = root.subgraphs[0].tensors[0].quantization = schema.QuantizationParametersT()
    custom.detailsType, custom.details = 1, schema.CustomQuantizationT()
    packer = flatbuffers.Builder()
    packer.Finish(root.Pack(packer), b"TFL3")
    with pytest.raises(UnsupportedError, match=r"would lose the custom .* quantization of tensor 'x'"):
        write_model(read_model(bytes(packer.Output())))

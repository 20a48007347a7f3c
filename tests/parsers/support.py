"""Small models in each format, and ways to run what they convert to."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from google.protobuf import text_format
from onnx import ValueInfoProto, helper, numpy_helper, parser
from onnx.reference import ReferenceEvaluator

from litekiln.parsers import OnnxParser
from litekiln.parsers.caffe.schema import NetParameter
from litekiln.parsers.tensorflow.schema import TYPES, GraphDef


def noise(*shape):
    return np.asarray(np.random.default_rng([1, *shape]).standard_normal(shape), np.float32)


def positive(*shape):
    return np.abs(noise(*shape)) + np.float32(0.5)


def run_stock(network, inputs, resolver=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
    """The outputs, in order, from TfLite's own kernels."""
    interpreter = Interpreter(model_content=network.content, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()  # at the sizes that the file states
    for detail in interpreter.get_input_details():
        interpreter.resize_tensor_input(detail["index"], np.shape(inputs[detail["name"]]), strict=True)
    interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], inputs[detail["name"]])
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def run_claimed(network, inputs, backends="CpuRef"):
    """The outputs, in order, from the delegate, which must claim every node."""
    return list(
        network.run(inputs, {"backends": backends, "disable-tflite-runtime-fallback": "true"}).values()
    )


def assert_right_everywhere(network, inputs, expected, share=1e-5):
    """TfLite's kernels, XNNPACK and the delegate, on whatever it claims, all give the expected outputs."""
    assert_close(run_stock(network, inputs), expected, share)
    assert_close(run_stock(network, inputs, OpResolverType.AUTO), expected, share)
    assert_close(network.run(inputs, {"backends": "CpuRef"}).values(), expected, share)


def assert_close(actual, expected, share=1e-5):
    """The outputs agree in shape and type, and to within a share of each one's largest magnitude."""
    for got, wanted in zip(actual, map(np.asarray, expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(
            got * 1.0, wanted * 1.0, rtol=0, atol=share * np.abs(wanted * 1.0).max(initial=0)
        )


def codes(network):
    return [operator.code for operator in network.graph.operators]


def onnx_model(body, inputs, constants=None, outputs="y", opset=18):
    """A model whose nodes are written in ONNX's own syntax; the arrays in `inputs` give its input types."""
    graph = parser.parse_graph(f"test () => (float unused) {{ {body} }}")
    graph.ClearField("output")
    graph.output.extend(ValueInfoProto(name=name) for name in outputs.split())
    for name, array in inputs.items():
        graph.input.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        )
    for name, values in (constants or {}).items():
        array = np.asarray(values)
        graph.initializer.append(
            numpy_helper.from_array(array.astype(np.float32) if array.dtype == float else array, name)
        )
    return helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)],
        ir_version=9,
    )


def with_free_axes(model, *axes):
    """The ONNX model with these axes of each input left free."""
    for entry in model.graph.input:
        for axis, size in enumerate(entry.type.tensor_type.shape.dim):
            if axis in axes:
                size.dim_param = "free"
    return model


def onnx_reference(body, inputs, constants=None, outputs="y", opset=18):
    return ReferenceEvaluator(onnx_model(body, inputs, constants, outputs, opset)).run(None, inputs)


def parse_onnx(model, *arguments):
    return OnnxParser().create_network_from_string(text_format.MessageToString(model), *arguments)


class TfGraph:
    """Writes a GraphDef. Operands are node names, or values, which become constants."""

    def __init__(self, **inputs):
        self.message, self.inputs = GraphDef(), inputs
        for name, array in inputs.items():
            self.add("Placeholder", name=name, dtype=array.dtype)
            _set_shape(self.message.node[-1].attr.add(key="shape").value.shape, array.shape)

    def add(self, operator, *operands, name=None, **attributes):
        names = [item if isinstance(item, str) else self.constant(item) for item in operands]
        node = self.message.node.add(
            name=name or f"{operator}_{len(self.message.node)}", op=operator, input=names
        )
        for key, value in attributes.items():
            _set_attribute(node.attr.add(key=key).value, value)
        return node.name

    def constant(self, values):
        array = np.asarray(values)
        if not isinstance(values, np.ndarray):
            array = array.astype(np.float32 if array.dtype == float else np.int32)
        return self.add("Const", value=array, dtype=array.dtype)

    def text(self):
        return text_format.MessageToString(self.message)


def _set_shape(message, shape):
    message.SetInParent()
    for size in shape:
        message.dim.add(size=size)


def _set_attribute(message, value):
    numbers = {dtype.numpy: number for number, (dtype, _) in TYPES.items()}
    if isinstance(value, np.ndarray):
        message.tensor.dtype, message.tensor.tensor_content = numbers[value.dtype], value.tobytes()
        _set_shape(message.tensor.tensor_shape, value.shape)
    elif isinstance(value, np.dtype):
        message.type = numbers[value]
    elif isinstance(value, list):
        message.list.i.extend(value)
    elif isinstance(value, str):
        message.s = value.encode()
    else:
        setattr(message, {bool: "b", int: "i", float: "f"}[type(value)], value)


def write_caffe(folder, text, blobs):
    """Write net.prototxt and net.caffemodel, with the weights given for each layer's name."""
    (folder / "net.prototxt").write_text(text)
    network = text_format.Merge(text, NetParameter(), allow_unknown_field=True)
    for layer in network.layer or network.layers:
        for array in blobs.get(layer.name, ()):
            blob = layer.blobs.add(data=array.reshape(-1).tolist())
            blob.shape.dim.extend(array.shape)
    (folder / "net.caffemodel").write_bytes(network.SerializeToString())
    return folder / "net.prototxt"

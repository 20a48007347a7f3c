"""The parser for models that are .tflite already."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ai_edge_litert.interpreter import Interpreter, OpResolverType

from litekiln.graph.errors import ParseError
from litekiln.graph.model import Graph, Model
from litekiln.graph.pruning import prune
from litekiln.graph.reader import read_model
from litekiln.graph.tensor import Shape
from litekiln.graph.writer import write_model
from litekiln.parsers.names import unknown_name
from litekiln.parsers.network import Network
from litekiln.parsers.parser import (
    FilePath,
    InputShapes,
    OutputNames,
    checked_outputs,
    checked_shapes,
    naming,
    read_file,
)


class TfLiteParser:
    def create_network_from_binary_file(
        self, path: FilePath, input_shapes: InputShapes = None, requested_outputs: OutputNames = None
    ) -> Network:
        """The file as it is, byte for byte, unless the arguments resize or cut its main subgraph."""
        shapes, outputs = checked_shapes(input_shapes), checked_outputs(requested_outputs)
        with naming(path):
            content = read_file(path)
            model = read_model(content)
            if outputs is not None:
                _cut(model, outputs)
            if shapes:
                _resize(model, shapes)
            return Network(write_model(model) if shapes or outputs else content)


def _find(graph: Graph, name: str, kind: str) -> int:
    candidates = graph.inputs if kind == "input" else range(len(graph.tensors))
    indices = {graph.tensors[index].name: index for index in candidates}
    if name not in indices:
        raise ParseError(unknown_name(kind, name, indices))
    return indices[name]


def _cut(model: Model, outputs: Sequence[str]) -> None:
    if not outputs:
        raise ParseError("no outputs were requested")
    graph = model.subgraphs[0]
    model.subgraphs[0] = prune(replace(graph, outputs=[_find(graph, name, "tensor") for name in outputs]))
    model.signatures = [signature for signature in model.signatures if signature.subgraph]
    model.metadata = {}  # it describes tensors that may be gone


def _resize(model: Model, shapes: Mapping[str, Shape]) -> None:
    """Have TfLite, which knows every operator, work out the shapes that follow from the new ones."""
    graph = model.subgraphs[0]
    resized = {_find(graph, name, "input"): shape for name, shape in shapes.items()}
    try:
        interpreter = Interpreter(
            model_content=write_model(model),
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
        for index, shape in resized.items():
            interpreter.resize_tensor_input(index, shape)
        interpreter.allocate_tensors()
    except (RuntimeError, ValueError) as error:
        raise ParseError(f"TfLite cannot give the model these input shapes: {error}") from error
    for details in interpreter.get_tensor_details():
        index, shape = details["index"], tuple(details["shape"].tolist())
        if index < len(graph.tensors) and shape != (tensor := graph.tensors[index]).info.shape:
            graph.tensors[index] = replace(tensor, info=replace(tensor.info, shape=shape), signature=None)

"""Read a .tflite file."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from litekiln.graph.builtins import CUSTOM, builtin_name
from litekiln.graph.errors import ParseError
from litekiln.graph.fields import FILE_TYPES
from litekiln.graph.file_options import read_options, unread_options
from litekiln.graph.model import (
    ABSENT,
    Blockwise,
    Graph,
    Model,
    Operator,
    Signature,
    SparseLevel,
    Sparsity,
    Tensor,
)
from litekiln.graph.storage import from_bytes
from litekiln.graph.tensor import Array, DType, Quantization, TensorInfo

IDENTIFIER = b"TFL3"  # bytes 4 to 8 of every .tflite file
_BLOCKWISE = 2  # in the schema's QuantizationDetails


def read_model(content: bytes) -> Model:
    """The model in a .tflite file. Constants are read-only views of `content`.

    A tensor whose element type litekiln lacks has the type `OTHER` and no data.
    """
    if not content:
        raise ParseError("the model file is empty")
    if content[4:8] != IDENTIFIER:
        raise ParseError("this is not a .tflite file: it lacks the TFL3 identifier")
    try:
        return _Reader(content).model()
    except ParseError:
        raise
    # The generated code checks nothing, so a bad offset comes out as any of these.
    except (struct.error, ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise ParseError(f"the .tflite file is truncated or damaged: {error}") from error


def _integers(vector: Array | None) -> tuple[int, ...]:
    return () if vector is None else tuple(vector.tolist())


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


class _Reader:
    def __init__(self, content: bytes) -> None:
        self.content = content
        self.root = schema.ModelT.InitFromPackedBuf(content, 0)
        self.omissions: list[str] = []

    def model(self) -> Model:
        root = self.root
        if not root.subgraphs:
            raise ParseError("the .tflite file holds no graph")
        subgraphs = [self.subgraph(subgraph) for subgraph in root.subgraphs]
        return Model(
            subgraphs,
            [_signature(signature, subgraphs) for signature in root.signatureDefs or ()],
            _text(root.description),
            {_text(entry.name): self.buffer(entry.buffer).tobytes() for entry in root.metadata or ()},
            self.omissions,
        )

    def buffer(self, index: int) -> Array:
        buffer = self.root.buffers[index]
        if buffer.offset > 1:  # large models keep their data behind the FlatBuffer
            return np.frombuffer(self.content, np.uint8, buffer.size, buffer.offset)
        return np.empty(0, np.uint8) if buffer.data is None else np.asarray(buffer.data)

    def subgraph(self, stored: Any) -> Graph:
        operators = [self.operator(operator) for operator in stored.operators or ()]
        inputs, outputs = list(_integers(stored.inputs)), list(_integers(stored.outputs))
        computed = {*inputs, *[index for operator in operators for index in operator.outputs]}
        tensors = [
            self.tensor(tensor, index in computed) for index, tensor in enumerate(stored.tensors or ())
        ]
        read = {index for operator in operators for index in operator.inputs + operator.intermediates}
        for blocks in filter(None, (tensor.blockwise for tensor in tensors)):
            read.update((blocks.scales, blocks.zero_points))
        for index in (read - {ABSENT}).union(computed, outputs):
            if not 0 <= index < len(tensors):
                raise ParseError(f"the .tflite file names tensor {index}, but has {len(tensors)} tensors")
        return Graph(tensors, operators, inputs, outputs, _text(stored.name))

    def tensor(self, stored: Any, is_computed: bool) -> Tensor:
        dtype = FILE_TYPES.get(stored.type, DType.OTHER)
        info = TensorInfo(_integers(stored.shape), dtype, _quantization(stored.quantization))
        sparsity = stored.sparsity and _sparsity(stored.sparsity)
        raw = self.buffer(stored.buffer)
        data = None
        if dtype not in (DType.OTHER, DType.RESOURCE) and (len(raw) or not (info.size or is_computed)):
            data = from_bytes(raw, dtype, None if sparsity else info.size)
            data = data if sparsity else data.reshape(info.shape)
        signature = _integers(stored.shapeSignature) or None
        name = _text(stored.name)
        self.omissions += [f"the {field} of tensor {name!r}" for field in _unread_fields(stored)]
        return Tensor(
            name,
            info,
            data,
            bool(stored.isVariable),
            signature,
            sparsity,
            _blockwise(stored.quantization),
            _calibration(stored.quantization),
        )

    def operator(self, stored: Any) -> Operator:
        entry = self.root.operatorCodes[stored.opcodeIndex]
        number = max(entry.builtinCode, entry.deprecatedBuiltinCode)
        code = _text(entry.customCode) if number == CUSTOM else builtin_name(number)
        if stored.largeCustomOptionsOffset > 1:
            stored.customOptions = self.content[stored.largeCustomOptionsOffset :][
                : stored.largeCustomOptionsSize
            ]
        options = read_options(code, number == CUSTOM, stored)
        self.omissions += [f"option {name} of {code}" for name in unread_options(options, stored)]
        return Operator(
            code,
            _integers(stored.inputs),
            _integers(stored.outputs),
            options,
            entry.version,
            _integers(stored.intermediates),
            is_custom=number == CUSTOM,
            mutates=tuple(map(bool, _integers(stored.mutatingVariableInputs))),
        )


def _quantization(stored: Any) -> Quantization | None:
    if stored is None or stored.scale is None or not len(stored.scale):
        return None
    zero_points = np.zeros(len(stored.scale), np.int64)
    if stored.zeroPoint is not None and len(stored.zeroPoint):
        zero_points[:] = stored.zeroPoint  # one zero point may stand for all
    return Quantization(stored.scale, zero_points, stored.quantizedDimension)


def _blockwise(stored: Any) -> Blockwise | None:
    if stored is None or stored.detailsType != _BLOCKWISE:
        return None
    blocks = stored.details
    shape = _integers(getattr(blocks, "blockShape", None))  # older schemas lack it
    return Blockwise(blocks.scales, blocks.zeroPoints, blocks.blockSize, shape)


def _calibration(stored: Any) -> tuple[Array, Array] | None:
    if stored is None or stored.min is None or stored.max is None:
        return None
    return stored.min, stored.max


def _unread_fields(tensor: Any) -> list[str]:
    """What a stored tensor has that `Tensor` has no place for."""
    details = tensor.quantization.detailsType if tensor.quantization else 0
    present = {
        "custom or multi-axis quantization": details not in (0, _BLOCKWISE),
        "external buffer": getattr(tensor, "externalBuffer", 0),
        "variant types": tensor.variantTensors,
    }
    return [field for field, is_present in present.items() if is_present]


def _sparsity(stored: Any) -> Sparsity:
    levels = tuple(
        SparseLevel(level.denseSize)
        if level.format == schema.DimensionType.DENSE
        else SparseLevel(0, level.arraySegments.values, level.arrayIndices.values)
        for level in stored.dimMetadata
    )
    return Sparsity(_integers(stored.traversalOrder), _integers(stored.blockMap), levels)


def _signature(stored: Any, subgraphs: list[Graph]) -> Signature:
    inputs, outputs = (
        {_text(entry.name): entry.tensorIndex for entry in entries or ()}
        for entries in (stored.inputs, stored.outputs)
    )
    count = len(subgraphs[stored.subgraphIndex].tensors)
    if any(index >= count for index in (*inputs.values(), *outputs.values())):
        raise ParseError(f"signature {_text(stored.signatureKey)!r} names a tensor that does not exist")
    return Signature(_text(stored.signatureKey), stored.subgraphIndex, inputs, outputs)

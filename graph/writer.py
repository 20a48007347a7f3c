"""Write a model as a .tflite file."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from litekiln.graph.builtins import BUILTIN_NUMBERS, CUSTOM, builtin_number
from litekiln.graph.errors import FileAccessError, InvalidArgumentError, UnsupportedError
from litekiln.graph.fields import file_type_number
from litekiln.graph.file_options import write_options
from litekiln.graph.model import ABSENT, Graph, Model, Operator, Signature, SparseLevel, Sparsity, Tensor
from litekiln.graph.options import with_defaults
from litekiln.graph.specs import is_known_custom
from litekiln.graph.storage import as_stored
from litekiln.graph.tensor import Array, DType
from litekiln.graph.versions import needed_version

_SCHEMA_VERSION = 3
_ALIGNMENT = 16  # of buffers, as the schema asks
_MAX_TABLE_BYTES = 2**24
_MAX_DATA_BYTES = 2**31 - 1 - _MAX_TABLE_BYTES  # a FlatBuffer's offsets are 31 bits
_LAST_BYTE_CODE = BUILTIN_NUMBERS["PLACEHOLDER_FOR_GREATER_OP_CODES"]


def write_model(model: Model | Graph) -> bytes:
    """The bytes of a .tflite file. Missing options take their defaults; versions are raised as needed."""
    return bytes(pack_model(model))


def pack_model(model: Model | Graph) -> memoryview:
    """The same as a view, for a caller that wants to let go of a large model before that is copied."""
    return _Writer().write(model if isinstance(model, Model) else Model([model]))


def save_model(content: bytes, path: Path) -> None:
    """Write a file whole or not at all: a failure leaves what was there before."""
    partial = path.parent / f".litekiln-{uuid.uuid4().hex}.partial"
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise FileAccessError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if partial.exists():
            partial.unlink()


def _table(name: str, /, **fields: Any) -> Any:
    table = getattr(schema, f"{name}T")()
    vars(table).update(fields)
    return table


class _Buffer:
    """Stands in for the generated BufferT, which does not align its data, and copies it twice."""

    def __init__(self, values: Array, dtype: DType) -> None:
        self.values, self.dtype = values, dtype

    def Pack(self, builder: Any) -> Any:
        stored = as_stored(self.values, self.dtype)
        if stored.size:
            builder.StartVector(1, stored.nbytes, _ALIGNMENT)
            builder.head -= stored.nbytes
            np.ndarray(stored.shape, stored.dtype, builder.Bytes, builder.head)[...] = stored
            vector = builder.EndVector()
        schema.BufferStart(builder)
        if stored.size:
            schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)


class _Writer:
    def __init__(self) -> None:
        self.buffers = [_Buffer(np.empty(0), DType.UINT8)]  # tensors without data all name the first
        self.codes: dict[tuple[int, str | None, int], int] = {}  # (number, custom name, version) -> index

    def write(self, model: Model) -> memoryview:
        if model.omissions:
            raise UnsupportedError(f"rewriting the model would lose {model.omissions[0]}")
        root = _table(
            "Model",
            version=_SCHEMA_VERSION,
            description=model.description,
            subgraphs=[self.subgraph(graph) for graph in model.subgraphs],
            operatorCodes=[_operator_code(*key) for key in self.codes],
            signatureDefs=[_signature(signature) for signature in model.signatures],
            metadata=[
                _table("Metadata", name=name, buffer=self.buffer(np.frombuffer(data, np.uint8)))
                for name, data in model.metadata.items()
            ],
            buffers=self.buffers,
        )
        size = sum(buffer.values.nbytes for buffer in self.buffers)
        if size > _MAX_DATA_BYTES:
            raise UnsupportedError(f"the model has {size} bytes of constants; at most {_MAX_DATA_BYTES} fit")
        # A builder that runs out of room doubles, so the room for the tables is generous.
        tables = sum(len(tensor.name) + 512 for graph in model.subgraphs for tensor in graph.tensors)
        builder = flatbuffers.Builder(size + min(tables, _MAX_TABLE_BYTES))
        builder.Finish(root.Pack(builder), file_identifier=b"TFL3")
        return memoryview(builder.Bytes)[builder.Head() :]

    def buffer(self, values: Array, dtype: DType = DType.UINT8) -> int:
        self.buffers.append(_Buffer(values, dtype))
        return len(self.buffers) - 1

    def subgraph(self, graph: Graph) -> Any:
        return _table(
            "SubGraph",
            name=graph.name,
            tensors=[self.tensor(tensor) for tensor in graph.tensors],
            operators=[self.operator(operator, graph) for operator in graph.operators],
            inputs=list(graph.inputs),
            outputs=list(graph.outputs),
        )

    def tensor(self, tensor: Tensor) -> Any:
        info = tensor.info
        if tensor.data is not None and tensor.sparsity is None and tensor.data.size != info.size:
            raise InvalidArgumentError(
                f"{tensor.name!r} has {tensor.data.size} values but shape {info.shape}"
            )
        return _table(
            "Tensor",
            name=tensor.name,
            shape=list(info.shape),
            hasRank=True,
            type=file_type_number(info.dtype),
            buffer=0 if tensor.data is None else self.buffer(tensor.data, info.dtype),
            quantization=_quantization(tensor),
            isVariable=tensor.is_variable,
            shapeSignature=None if tensor.signature is None else list(tensor.signature),
            sparsity=tensor.sparsity and _sparsity(tensor.sparsity),
        )

    def operator(self, operator: Operator, graph: Graph) -> Any:
        code = operator.code
        number = CUSTOM if operator.is_custom or is_known_custom(code) else builtin_number(code)
        if number is None:
            raise InvalidArgumentError(f"{code!r} is not a builtin operator, and is not marked as custom")
        operator = replace(operator, options=with_defaults(code, operator.options))
        inputs = [None if index == ABSENT else graph.tensors[index].info for index in operator.inputs]
        version = max(operator.version, needed_version(code, operator.options, inputs))
        key = (number, code if number == CUSTOM else None, version)
        stored = _table(
            "Operator",
            opcodeIndex=self.codes.setdefault(key, len(self.codes)),
            inputs=list(operator.inputs),
            outputs=list(operator.outputs),
            intermediates=list(operator.intermediates) or None,
            mutatingVariableInputs=list(operator.mutates) or None,
        )
        write_options(operator, number == CUSTOM, stored)
        return stored


def _operator_code(number: int, custom_name: str | None, version: int) -> Any:
    return _table(
        "OperatorCode",
        builtinCode=number,
        deprecatedBuiltinCode=min(number, _LAST_BYTE_CODE),
        customCode=custom_name,
        version=version,
    )


def _quantization(tensor: Tensor) -> Any:
    fields: dict[str, Any] = {}
    if affine := tensor.info.quantization:
        fields["scale"] = np.asarray(affine.scales, np.float32)
        fields["zeroPoint"] = np.asarray(affine.zero_points, np.int64)
        fields["quantizedDimension"] = affine.axis
    if tensor.calibration:
        fields["min"], fields["max"] = tensor.calibration
    if blocks := tensor.blockwise:
        fields["detailsType"] = schema.QuantizationDetails.BlockwiseQuantization
        fields["details"] = _table(
            "BlockwiseQuantization",
            scales=blocks.scales,
            zeroPoints=blocks.zero_points,
            blockSize=blocks.block_size,
            blockShape=list(blocks.block_shape) or None,
        )
    return _table("QuantizationParameters", **fields) if fields else None


def _sparsity(sparsity: Sparsity) -> Any:
    return _table(
        "SparsityParameters",
        traversalOrder=list(sparsity.traversal_order),
        blockMap=list(sparsity.block_map),
        dimMetadata=[_sparse_level(level) for level in sparsity.levels],
    )


def _sparse_level(level: SparseLevel) -> Any:
    if level.segments is None or level.indices is None:
        return _table("DimensionMetadata", format=schema.DimensionType.DENSE, denseSize=level.size)
    return _table(
        "DimensionMetadata",
        format=schema.DimensionType.SPARSE_CSR,
        arraySegmentsType=schema.SparseIndexVector.Int32Vector,
        arraySegments=_table("Int32Vector", values=level.segments.astype(np.int32)),
        arrayIndicesType=schema.SparseIndexVector.Int32Vector,
        arrayIndices=_table("Int32Vector", values=level.indices.astype(np.int32)),
    )


def _signature(signature: Signature) -> Any:
    def tensor_maps(tensors: Mapping[str, int]) -> list[Any]:
        return [_table("TensorMap", name=name, tensorIndex=index) for name, index in tensors.items()]

    return _table(
        "SignatureDef",
        signatureKey=signature.key,
        subgraphIndex=signature.subgraph,
        inputs=tensor_maps(signature.inputs),
        outputs=tensor_maps(signature.outputs),
    )

"""Reads and resizes a subgraph in TfLite's own memory. Nothing else in Python follows TfLite's pointers."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence
from ctypes import byref, c_int, c_void_p
from functools import partial
from typing import Any

import numpy as np

from litekiln.graph.builtins import CUSTOM, builtin_name
from litekiln.graph.errors import ExecutionError, UnsupportedError
from litekiln.graph.fields import C_TYPES
from litekiln.graph.model import Graph, Operator, SparseLevel, Sparsity, Tensor
from litekiln.graph.options import decode_builtin_options, decode_custom_options
from litekiln.graph.storage import from_bytes
from litekiln.graph.tensor import Array, DType, Quantization, Shape, TensorInfo
from litekiln.partitioning.claim import Fragment, Subgraph
from litekiln.tflite import abi
from litekiln.tflite.abi import Allocation

_Memory = ctypes.c_char * (1 << 62)  # one type for every length, since ctypes keeps each array type for good
_malloc = ctypes.CFUNCTYPE(c_void_p, ctypes.c_size_t)(("malloc", ctypes.CDLL(None)))
_TENSOR_SIZE = ctypes.sizeof(abi.Tensor)
_NOT_IN_PLAN = Operator("DELEGATE", (), ())


def _view(address: int, dtype: Any, count: int) -> Array:
    return np.frombuffer(memoryview(_Memory.from_address(address)), dtype, count)


def _vector(address: int | None, dtype: Any = np.int32) -> Array:
    """A TfLiteIntArray or a TfLiteFloatArray: a count, and then the elements."""
    return _view(address + 4, dtype, c_int.from_address(address).value) if address else np.zeros(0, dtype)


def _integers(address: int | None) -> tuple[int, ...]:
    count = c_int.from_address(address).value if address else 0
    return struct.unpack(f"{count}i", ctypes.string_at(address + 4, 4 * count)) if address else ()


def int_array(values: Sequence[int]) -> bytes:
    """The bytes of a TfLiteIntArray."""
    return struct.pack(f"{len(values) + 1}i", len(values), *values)


def read_fragment(address: int) -> Fragment:
    params = abi.DelegateParams.from_address(address)
    return Fragment(_integers(params.nodes), _integers(params.inputs), _integers(params.outputs))


def report_error(context: int, message: str) -> None:
    """The text ends up in the exception that the application gets."""
    abi.Context.from_address(context).report_error(context, b"%s\n", message.encode(errors="replace")[:1000])


def find_stride(context: int) -> int:
    """The size of TfLite's tensor struct, which no call tells. It is the first at which all look right."""
    fields = abi.Context.from_address(context)
    memory = ctypes.string_at(fields.tensors, fields.tensor_count * _TENSOR_SIZE)
    telltales = struct.Struct("I28xI36xi")  # type, allocation_type, buffer_handle
    for stride in range(_TENSOR_SIZE, _TENSOR_SIZE + 40, 8):
        found = (
            telltales.unpack_from(memory, at) for at in range(0, len(memory) - telltales.size + 1, stride)
        )
        if all(kind < 64 and allocation < 16 and handle == -1 for kind, allocation, handle in found):
            return stride
    raise UnsupportedError("this runtime lays its tensors out in an unknown way")


class Context:
    """One subgraph's TfLiteContext. Its tensors move, so their addresses are never kept."""

    def __init__(self, address: int, stride: int) -> None:
        self.address, self.stride = address, stride
        self._fields = abi.Context.from_address(address)

    # While claiming

    def read(self) -> Subgraph:
        """The constants of the result are views of the model, and last as long as the interpreter."""
        plan = c_void_p()
        self._check(self._fields.get_execution_plan(self.address, byref(plan)), "list the nodes")
        order = _integers(plan.value)
        tensors = [self._read_tensor(index) for index in range(self._fields.tensor_count)]
        graph, unreadable = Graph(tensors, [_NOT_IN_PLAN] * (max(order, default=-1) + 1)), {}
        for index in order:
            graph.operators[index], reason = self._read_node(index)
            if reason:
                unreadable[index] = reason
        return Subgraph(graph, order, unreadable)

    def preview(self, nodes: Sequence[int]) -> list[Fragment]:
        """The partitions that TfLite would make of these nodes."""
        first, count = c_void_p(), c_int()
        status = self._fields.preview_partitions(self.address, int_array(nodes), byref(first), byref(count))
        self._check(status, "partition the graph")
        size = ctypes.sizeof(abi.DelegateParams)
        return [read_fragment((first.value or 0) + position * size) for position in range(count.value)]

    def replace(self, nodes: Sequence[int], registration: abi.Registration, delegate: int) -> None:
        status = self._fields.replace_nodes(self.address, registration, int_array(nodes), delegate)
        self._check(status, "hand the nodes over")

    # While preparing and running

    @property
    def thread_count(self) -> int:
        return int(self._fields.thread_count)

    def shape(self, index: int) -> Shape:
        return _integers(self._tensor(index).dims)

    def data(self, index: int) -> int:
        return self._tensor(index).data or 0

    def folded_bytes(self, index: int) -> bytes | None:
        """The values that `fold` stored, if it could."""
        tensor = self._tensor(index)
        is_folded = tensor.allocation_type == Allocation.FOLDED and tensor.data
        return ctypes.string_at(tensor.data, tensor.bytes) if is_folded else None

    def resize(self, index: int, shape: Shape) -> None:
        dims = int_array(shape)
        owned = ctypes.memmove(_malloc(len(dims)), dims, len(dims))  # TfLite frees it
        status = self._fields.resize_tensor(self.address, byref(self._tensor(index)), owned)
        self._check(status, f"resize tensor {index} to {shape}")

    def make_dynamic(self, index: int) -> None:
        """Let the tensor be resized during an inference. TfLite then prepares the nodes behind it again."""
        self._leave_arena(index, Allocation.DYNAMIC)

    def fold(self, index: int, values: Array) -> None:
        """Fill a tensor now, as TfLite's own SHAPE does, so that its readers can prepare with it."""
        if self._tensor(index).allocation_type == Allocation.DYNAMIC:
            self._tensor(index).allocation_type = Allocation.FOLDED
        self._leave_arena(index, Allocation.FOLDED)
        self.resize(index, values.shape)
        if self._tensor(index).allocation_type == Allocation.FOLDED and values.size:
            ctypes.memmove(self.data(index), values.tobytes(), values.nbytes)

    def _leave_arena(self, index: int, allocation: Allocation) -> None:
        tensor = self._tensor(index)
        if tensor.allocation_type == Allocation.ARENA:
            tensor.allocation_type, tensor.data = allocation, None

    def _tensor(self, index: int) -> abi.Tensor:
        return abi.Tensor.from_address(self._fields.tensors + index * self.stride)

    @staticmethod
    def _check(status: int, action: str) -> None:
        if status != abi.OK:
            raise ExecutionError(f"TfLite could not {action}")

    def _read_node(self, index: int) -> tuple[Operator, str]:
        """The operator, and the reason if its options cannot be read."""
        found = c_void_p(), c_void_p()
        self._check(self._fields.get_node(self.address, index, *map(byref, found)), f"find node {index}")
        node = abi.Node.from_address(found[0].value or 0)
        registration = abi.Registration.from_address(found[1].value or 0)
        code, version, options, reason = builtin_name(registration.builtin_code), registration.version, {}, ""
        is_custom = registration.builtin_code == CUSTOM
        try:
            if is_custom:
                code = _text(registration.custom_name)
                data = ctypes.string_at(node.custom_data, node.custom_data_size) if node.custom_data else b""
                options = decode_custom_options(code, data)
            else:
                read = partial(ctypes.string_at, node.builtin_data) if node.builtin_data else None
                options = decode_builtin_options(code, version, read)
        except UnsupportedError as error:
            reason = str(error)
        inputs, outputs, intermediates = map(_integers, (node.inputs, node.outputs, node.intermediates))
        return Operator(code, inputs, outputs, options, version, intermediates, is_custom), reason

    def _read_tensor(self, index: int) -> Tensor:
        tensor = self._tensor(index)
        dtype, quantization, data = C_TYPES.get(tensor.type, DType.OTHER), None, None
        if tensor.quantization_type == abi.AFFINE_QUANTIZATION and tensor.quantization:
            quantization = _read_quantization(abi.AffineQuantization.from_address(tensor.quantization))
        if quantization is None and tensor.quantization_type != abi.NO_QUANTIZATION:
            dtype = DType.OTHER
        info = TensorInfo(_integers(tensor.dims), dtype, quantization)
        sparsity = _read_sparsity(abi.Sparsity.from_address(tensor.sparsity)) if tensor.sparsity else None
        is_readable = dtype not in (DType.OTHER, DType.STRING, DType.RESOURCE)
        if tensor.allocation_type == Allocation.CONSTANT and tensor.data and is_readable:
            raw = _view(tensor.data, np.uint8, tensor.bytes - tensor.bytes % dtype.size)
            data = _read_values(raw, info, is_sparse=sparsity is not None)
        signature = _integers(tensor.dims_signature) or None
        return Tensor(_text(tensor.name), info, data, tensor.is_variable, signature, sparsity)


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def _read_values(raw: Array, info: TensorInfo, is_sparse: bool) -> Array:
    """They stay flat if they do not fit the shape, for which the lowering refuses them."""
    raw.flags.writeable = False
    values = from_bytes(raw, info.dtype, info.size if info.dtype is DType.INT4 and not is_sparse else None)
    fits = values.size == math.prod(info.shape) and min(info.shape, default=0) >= 0
    return values.reshape(info.shape) if fits and not is_sparse else values


def _read_quantization(affine: abi.AffineQuantization) -> Quantization | None:
    scales, zero_points = _vector(affine.scales, np.float32), _vector(affine.zero_points)
    if not len(scales) or len(zero_points) not in (1, len(scales)):
        return None
    spread = np.empty(len(scales), np.int64)
    spread[:] = zero_points  # one may stand for all
    return Quantization(scales.copy(), spread, affine.axis)


def _read_sparsity(sparsity: abi.Sparsity) -> Sparsity:
    size = ctypes.sizeof(abi.SparseLevel)
    stored = [abi.SparseLevel.from_address(sparsity.levels + at * size) for at in range(sparsity.level_count)]
    levels = tuple(
        SparseLevel(0, _vector(level.segments), _vector(level.indices))
        if level.is_compressed
        else SparseLevel(level.size)
        for level in stored
    )
    return Sparsity(_integers(sparsity.traversal_order), _integers(sparsity.block_map), levels)

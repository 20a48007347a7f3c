"""Reads and resizes a subgraph in TfLite's own memory. Nothing else in Python follows TfLite's pointers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from litekiln.graph.builtins import CUSTOM, builtin_name
from litekiln.graph.errors import ExecutionError, UnsupportedError
from litekiln.graph.fields import C_TYPES, c_type_name
from litekiln.graph.model import Graph, Operator, SparseLevel, Sparsity, Tensor
from litekiln.graph.options import decode_builtin_options, decode_custom_options
from litekiln.graph.storage import from_bytes
from litekiln.graph.tensor import Array, DType, Quantization, Shape, TensorInfo
from litekiln.kernels.host import CData, address_of, keep_forever, library_of, malloc
from litekiln.partitioning.claim import Fragment, Subgraph
from litekiln.tflite.abi import constants, ffi

_TENSOR_SIZE = ffi.sizeof("TfLiteTensor")
_STRIDES = range(_TENSOR_SIZE, _TENSOR_SIZE + 40, 8)  # a later runtime may add a few fields
_LONGEST_ERROR = 1000  # bytes; TfLite's Python wrapper cuts a message at 1024
_UNREAD_QUANTIZATIONS = {
    constants.QUANTIZATION_AFFINE: "unequal numbers of scales and zero points",
    constants.QUANTIZATION_BLOCKWISE: "blockwise quantization",
    constants.QUANTIZATION_MULTI_AXIS: "multi-axis quantization",
}
_TYPE_NUMBERS = {dtype: number for number, dtype in C_TYPES.items()}
_NOT_IN_PLAN = Operator("DELEGATE", (), ())


def int_array(values: Sequence[int]) -> CData:
    """A TfLiteIntArray that Python owns."""
    return ffi.new("TfLiteIntArray *", {"size": len(values), "data": list(values)})


def _given_array(values: Sequence[int]) -> CData:
    """A TfLiteIntArray that TfLite will free."""
    array = ffi.buffer(int_array(values))
    given = malloc(len(array))
    ffi.memmove(given, array, len(array))
    return given


@cache
def _lasting_text(text: str) -> CData:
    array = ffi.new("char[]", text.encode())
    keep_forever(array)
    return array


def read_fragment(params: CData) -> Fragment:
    """The nodes and the border of the partition that a TfLiteDelegateParams describes."""
    return Fragment(_integers(params.nodes), _integers(params.inputs), _integers(params.outputs))


def report_error(context: CData, message: str) -> None:
    """Add the message to the exception that the application gets from TfLite."""
    text = ffi.new("char[]", message.encode(errors="replace")[:_LONGEST_ERROR])
    context.report_error(context, b"%s\n", text)


def find_stride(context: CData) -> int:
    """The size of TfLite's tensor struct, which no call tells. It is the first at which all look right."""
    memory = ffi.cast("char *", context.tensors)
    last_start = (context.tensor_count - 1) * _TENSOR_SIZE  # only so much memory is sure to exist
    for stride in _STRIDES:
        tensors = (ffi.cast("TfLiteTensor *", memory + start) for start in range(0, last_start + 1, stride))
        if all(map(_looks_like_tensor, tensors)):
            return stride
    raise UnsupportedError("this runtime lays its tensors out in an unknown way")


def _looks_like_tensor(tensor: CData) -> bool:
    """Whether its enums are small and it has no buffer handle, as is so before any delegate has run."""
    return bool(0 <= tensor.type < 64 and 0 <= tensor.allocation_type < 16 and tensor.buffer_handle == -1)


class Context:
    """One subgraph's TfLiteContext. Its tensors move, so their addresses are never kept."""

    def __init__(self, context: CData, stride: int) -> None:
        self._context, self.stride = context, stride
        self.first_shapes: dict[tuple[int, str], Shape] = {}  # which `read` keeps to, by index and name

    # While claiming

    @property
    def address(self) -> int:
        return address_of(self._context)

    def plan(self) -> tuple[int, ...]:
        """The nodes that TfLite would run, in order."""
        plan = ffi.new("TfLiteIntArray **")
        _check(self._context.get_execution_plan(self._context, plan), "list the nodes")
        return _integers(plan[0])

    def read(self, nodes: Sequence[int] | None = None) -> Subgraph:
        """The subgraph, by default as planned. Its constants are views, valid as long as the interpreter."""
        order = self.plan() if nodes is None else nodes
        tensors = [self._as_first_read(index) for index in range(self._context.tensor_count)]
        graph = Graph(tensors, [_NOT_IN_PLAN] * (max(order, default=-1) + 1))
        unreadable = {}
        for index in order:
            graph.operators[index], reason = self._read_node(index)
            if reason:
                unreadable[index] = reason
        return Subgraph(graph, order, unreadable)

    def was_delegated(self) -> bool:
        """Whether any delegate has been applied to the subgraph, even one that was then undone."""
        return any(self._tensor(index).delegate for index in range(self._context.tensor_count))

    def preview(self, nodes: Sequence[int]) -> list[Fragment]:
        """The partitions that TfLite would make of these nodes."""
        partitions, count = ffi.new("TfLiteDelegateParams **"), ffi.new("int *")
        status = self._context.preview_partitions(self._context, int_array(nodes), partitions, count)
        _check(status, "partition the graph")
        return [read_fragment(partitions[0][position]) for position in range(count[0])]

    def replace(self, nodes: Sequence[int], registration: CData, delegate: CData) -> None:
        """Take the nodes from TfLite, which calls `registration.init` for each partition of them."""
        status = self._context.replace_nodes(self._context, registration[0], int_array(nodes), delegate)
        _check(status, "hand the nodes over")

    @contextlib.contextmanager
    def other(self, number: int) -> Iterator[Context]:
        """Another subgraph of the interpreter, whose nodes can be read inside the block."""
        context, found = self._context, ffi.new("TfLiteContext **")
        if not self._reaches_others:
            raise UnsupportedError("this runtime does not let a delegate read other subgraphs")
        if context.acquire_subgraph(context, number, found) != constants.STATUS_OK:
            raise UnsupportedError(f"there is no subgraph {number}")
        try:
            yield Context(found[0], self.stride)
        finally:
            context.release_subgraph(context, number)

    @cached_property
    def _reaches_others(self) -> bool:
        """No call tells a runtime's version. But where its context ends sooner, these point to the heap."""
        functions = self._context.acquire_subgraph, self._context.release_subgraph
        runtime = library_of(self._context.get_node)
        return bool(runtime) and all(library_of(function) == runtime for function in functions)

    def model_bytes(self) -> memoryview | None:
        """The model's file, if one of this subgraph's constants lies in it."""
        for tensor in map(self._tensor, range(self._context.tensor_count)):
            if tensor.allocation_type == constants.ALLOCATION_CONSTANT and (file := tensor.allocation):
                start, size = file.methods.base(file), file.methods.bytes(file)
                is_inside = 0 < address_of(tensor.data) - address_of(start) < size
                if is_inside and _copy(start, min(size, 8))[4:] == b"TFL3":
                    return memoryview(ffi.buffer(start, size))
        return None

    def add_tensor(self, name: str, values: Array, shared_address: int = 0) -> int:
        """A new tensor that no node names. It holds a copy of `values`, or lies at `shared_address`."""
        first = ffi.new("int *")
        _check(self._context.add_tensors(self._context, 1, first), "add a tensor")
        index: int = first[0]
        tensor = self._tensor(index)
        tensor.name, tensor.type = _lasting_text(name), _TYPE_NUMBERS[DType.of(values)]
        if shared_address:
            tensor.allocation_type, tensor.dims = constants.ALLOCATION_CUSTOM, _given_array(values.shape)
            tensor.data, tensor.bytes = ffi.cast("void *", shared_address), values.nbytes
        else:
            tensor.allocation_type = constants.ALLOCATION_FOLDED
            self._fold(index, values)
        return index

    def is_added(self, index: int) -> bool:
        """Whether the tensor is allocated as those of `add_tensor` are."""
        return self._tensor(index).allocation_type in (
            constants.ALLOCATION_FOLDED,
            constants.ALLOCATION_CUSTOM,
        )

    # While preparing and running

    @property
    def thread_count(self) -> int:
        return int(self._context.thread_count)

    def shape(self, index: int) -> Shape:
        return _integers(self._tensor(index).dims)

    def data(self, index: int) -> int:
        """The address of the tensor's elements, or 0 if it has no memory."""
        return address_of(self._tensor(index).data)

    def folded_bytes(self, index: int) -> bytes | None:
        """The values that `publish` stored, if it could."""
        tensor = self._tensor(index)
        is_folded = tensor.allocation_type == constants.ALLOCATION_FOLDED and tensor.data
        return _copy(tensor.data, tensor.bytes) if is_folded else None

    def resize(self, index: int, shape: Shape) -> None:
        status = self._context.resize_tensor(self._context, self._tensor(index), _given_array(shape))
        _check(status, f"resize tensor {index} to {shape}")

    def make_dynamic(self, index: int) -> None:
        """Let the tensor be resized during an inference. TfLite then prepares the nodes behind it again."""
        self._leave_arena(index, constants.ALLOCATION_DYNAMIC)

    def publish(self, index: int, shape: Shape, values: Array | None, is_running: bool) -> None:
        """Tell TfLite an output's shape, and its values if they are known before the inference."""
        if values is not None:
            self._fold(index, values)
            return
        tensor = self._tensor(index)
        if tensor.allocation_type == constants.ALLOCATION_FOLDED:  # its readers must now wait for the run
            tensor.allocation_type = constants.ALLOCATION_DYNAMIC
        if not is_running:
            self.resize(index, shape)
        elif self.shape(index) != shape or (all(shape) and not self.data(index)):
            self.make_dynamic(index)
            self.resize(index, shape)

    def _fold(self, index: int, values: Array) -> None:
        """Fill a tensor now, as TfLite's own SHAPE does, so that its readers can prepare with it."""
        tensor = self._tensor(index)
        if tensor.allocation_type == constants.ALLOCATION_DYNAMIC:
            tensor.allocation_type = constants.ALLOCATION_FOLDED
        self._leave_arena(index, constants.ALLOCATION_FOLDED)
        self.resize(index, values.shape)
        if tensor.allocation_type == constants.ALLOCATION_FOLDED and values.size:
            ffi.memmove(tensor.data, values.tobytes(), values.nbytes)

    def _leave_arena(self, index: int, allocation_type: int) -> None:
        tensor = self._tensor(index)
        if tensor.allocation_type == constants.ALLOCATION_ARENA:
            tensor.allocation_type, tensor.data = allocation_type, ffi.NULL

    def _tensor(self, index: int) -> CData:
        return ffi.cast("TfLiteTensor *", ffi.cast("char *", self._context.tensors) + index * self.stride)

    def _as_first_read(self, index: int) -> Tensor:
        tensor = _read_tensor(self._tensor(index))
        first = self.first_shapes.setdefault((index, tensor.name), tensor.info.shape)
        if first == tensor.info.shape or tensor.data is not None:
            return tensor
        return replace(tensor, info=replace(tensor.info, shape=first))

    def _read_node(self, index: int) -> tuple[Operator, str]:
        """The operator, and the reason if its options cannot be read."""
        found_node, found_registration = ffi.new("TfLiteNode **"), ffi.new("TfLiteRegistration **")
        status = self._context.get_node(self._context, index, found_node, found_registration)
        _check(status, f"find node {index}")
        node, registration = found_node[0], found_registration[0]
        is_custom, version = registration.builtin_code == CUSTOM, registration.version
        code = _text(registration.custom_name) if is_custom else builtin_name(registration.builtin_code)
        options, reason = {}, ""
        try:
            if is_custom:
                data = _copy(node.custom_data, node.custom_data_size) if node.custom_data else b""
                options = decode_custom_options(code, data)
            else:
                read = partial(_copy, node.builtin_data) if node.builtin_data else None
                options = decode_builtin_options(code, version, read)
                if code == "VAR_HANDLE" and read:
                    options = _read_variable_names(node.builtin_data)
        except UnsupportedError as error:
            reason = str(error)
        inputs, outputs, intermediates = map(_integers, (node.inputs, node.outputs, node.intermediates))
        return Operator(code, inputs, outputs, options, version, intermediates, is_custom), reason


def _check(status: int, action: str) -> None:
    if status != constants.STATUS_OK:
        raise ExecutionError(f"TfLite could not {action}")


def _copy(pointer: CData, byte_count: int) -> bytes:
    return bytes(ffi.buffer(pointer, byte_count))


def _text(pointer: CData) -> str:
    return str(ffi.string(pointer), errors="replace") if pointer else ""


def _read_variable_names(builtin_data: CData) -> dict[str, str]:
    """A VAR_HANDLE's options. Names that differ in any byte stay different."""
    params = ffi.cast("TfLiteVarHandleParams *", builtin_data)
    pointers = {"container": params.container, "shared_name": params.shared_name}
    return {
        key: str(ffi.string(text), errors="surrogateescape") if text else "" for key, text in pointers.items()
    }


def _integers(array: CData) -> tuple[int, ...]:
    """The elements of a TfLiteIntArray, which may be NULL."""
    return tuple(ffi.unpack(array.data, array.size)) if array else ()


def _view(array: CData, dtype: DType) -> Array:
    """The elements of a TfLiteIntArray or a TfLiteFloatArray, which may be NULL, where they lie."""
    return np.frombuffer(ffi.buffer(array.data, array.size * dtype.size) if array else b"", dtype.numpy)


def _read_tensor(tensor: CData) -> Tensor:
    dtype, quantization, data = C_TYPES.get(tensor.type, DType.OTHER), None, None
    if tensor.quantization_type == constants.QUANTIZATION_AFFINE and tensor.quantization:
        quantization = _read_quantization(ffi.cast("TfLiteAffineQuantization *", tensor.quantization))
    if quantization is None and tensor.quantization_type != constants.QUANTIZATION_NONE:
        dtype = DType.OTHER  # its numbers mean nothing without their scales
    info = TensorInfo(_integers(tensor.dims), dtype, quantization)
    sparsity = _read_sparsity(tensor.sparsity) if tensor.sparsity else None
    is_readable = dtype not in (DType.OTHER, DType.STRING, DType.RESOURCE)
    if tensor.allocation_type == constants.ALLOCATION_CONSTANT and tensor.data and is_readable:
        raw = np.frombuffer(ffi.buffer(tensor.data, tensor.bytes - tensor.bytes % dtype.size), np.uint8)
        data = _read_values(raw, info, is_sparse=sparsity is not None)
    signature = _integers(tensor.dims_signature) or None
    type_name = _type_name(tensor, quantization) if dtype is DType.OTHER else ""
    return Tensor(
        _text(tensor.name), info, data, tensor.is_variable, signature, sparsity, type_name=type_name
    )


def _type_name(tensor: CData, quantization: Quantization | None) -> str:
    """The tensor's type, with its kind of quantization if that could not be read."""
    name, kind = c_type_name(tensor.type), tensor.quantization_type
    if quantization is not None or kind == constants.QUANTIZATION_NONE:
        return name
    return f"{name} with {_UNREAD_QUANTIZATIONS.get(kind, f'quantization of kind {kind}')}"


def _read_values(raw: Array, info: TensorInfo, is_sparse: bool) -> Array:
    """A constant's values. They stay flat if they do not fit its shape, and the lowering then refuses it."""
    raw.flags.writeable = False
    values = from_bytes(raw, info.dtype, info.size if info.dtype is DType.INT4 and not is_sparse else None)
    fits = values.size == math.prod(info.shape) and min(info.shape, default=0) >= 0
    return values.reshape(info.shape) if fits and not is_sparse else values


def _read_quantization(affine: CData) -> Quantization | None:
    """None if the scales and the zero points do not pair up."""
    scales, zero_points = _view(affine.scales, DType.FLOAT32), _view(affine.zero_points, DType.INT32)
    if not len(scales) or len(zero_points) not in (1, len(scales)):
        return None
    spread = np.empty(len(scales), np.int64)
    spread[:] = zero_points  # one may stand for all
    return Quantization(scales.copy(), spread, affine.axis)


def _read_sparsity(sparsity: CData) -> Sparsity:
    levels = tuple(_read_sparse_level(sparsity.levels[position]) for position in range(sparsity.level_count))
    return Sparsity(_integers(sparsity.traversal_order), _integers(sparsity.block_map), levels)


def _read_sparse_level(level: CData) -> SparseLevel:
    if level.is_compressed:
        return SparseLevel(0, _view(level.segments, DType.INT32), _view(level.indices, DType.INT32))
    return SparseLevel(level.size)

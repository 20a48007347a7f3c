"""The layouts of TfLite's C structs on 64-bit Linux, as far as every runtime since 2.7 agrees on them."""

from __future__ import annotations

from ctypes import CFUNCTYPE, Structure, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum

OK, ERROR = 0, 1
ALLOW_DYNAMIC_TENSORS = (
    1  # the one flag with which we may infer shapes, and claim unresolved custom operators
)
NO_QUANTIZATION, AFFINE_QUANTIZATION = 0, 1


class Allocation(IntEnum):
    CONSTANT = 1
    ARENA = 2
    PERSISTENT = 3
    DYNAMIC = 4
    FOLDED = 5  # on the heap, and filled while preparing
    CUSTOM = 6


def _pointers(names: str) -> list[tuple[str, type[c_void_p]]]:
    return [(name, c_void_p) for name in names.split()]


class Tensor(Structure):
    _fields_ = (
        ("type", c_int),
        *_pointers("data dims"),
        ("scale", c_float),
        ("zero_point", c_int),
        ("allocation_type", c_int),
        ("bytes", c_size_t),
        ("allocation", c_void_p),
        ("name", c_char_p),
        ("delegate", c_void_p),
        ("buffer_handle", c_int),
        ("data_is_stale", c_bool),
        ("is_variable", c_bool),
        ("quantization_type", c_int),
        *_pointers("quantization sparsity dims_signature"),
    )


class AffineQuantization(Structure):
    _fields_ = (*_pointers("scales zero_points"), ("axis", c_int))


class SparseLevel(Structure):
    _fields_ = (("is_compressed", c_int), ("size", c_int), *_pointers("segments indices"))


class Sparsity(Structure):
    _fields_ = (*_pointers("traversal_order block_map levels"), ("level_count", c_int))


class Node(Structure):
    _fields_ = (
        *_pointers("inputs outputs intermediates temporaries user_data builtin_data custom_data"),
        ("custom_data_size", c_int),
    )


class Registration(Structure):
    _fields_ = (
        *_pointers("init free prepare invoke profiling_string"),
        ("builtin_code", c_int),
        ("custom_name", c_char_p),
        ("version", c_int),
        ("zeros", c_int64 * 16),  # it is passed by value, so it must outgrow every runtime's
    )


class Delegate(Structure):
    _fields_ = (
        *_pointers("data prepare copy_from_handle copy_to_handle free_handle"),
        ("flags", c_int64),
        ("zeros", c_int64 * 8),
    )


class DelegateParams(Structure):
    _fields_ = tuple(_pointers("delegate nodes inputs outputs"))


class Context(Structure):
    _fields_ = (
        ("tensor_count", c_size_t),
        ("get_execution_plan", CFUNCTYPE(c_int, c_void_p, c_void_p)),
        *_pointers("tensors implementation"),
        ("resize_tensor", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
        ("report_error", CFUNCTYPE(None, c_void_p, c_char_p, c_char_p)),
        ("add_tensors", c_void_p),
        ("get_node", CFUNCTYPE(c_int, c_void_p, c_int, c_void_p, c_void_p)),
        ("replace_nodes", CFUNCTYPE(c_int, c_void_p, Registration, c_void_p, c_void_p)),
        ("thread_count", c_int),
        ("unused", c_void_p * 9),
        ("preview_partitions", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_void_p)),
    )


class Callbacks(Structure):
    """The loader's functions. `finish` is `invoke` with the status of a program that has already run."""

    _fields_ = tuple(_pointers("claim init release prepare invoke finish"))

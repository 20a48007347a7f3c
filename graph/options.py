"""Completes, decodes and encodes an operator's options, by the layout that its spec gives.

`Operator.options` maps the schema's snake_case field names to values: enums are upper-case strings,
element types are `DType`s and vectors are tuples.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.option_layouts import FLEXBUFFER, RAW, OptionLayout, Options
from litekiln.graph.specs import SPECS, is_known_custom, spec_of

__all__ = [
    "RAW",
    "Options",
    "decode_builtin_options",
    "decode_custom_options",
    "encode_custom_options",
    "layout_of",
    "with_defaults",
]


def layout_of(code: str) -> OptionLayout:
    """The options of a builtin or custom operator; empty if it has no spec."""
    return spec_of(code).options


def with_defaults(code: str, options: Mapping[str, Any]) -> Options:
    """Every option of the operator: those given, checked, and the defaults of the rest."""
    return dict(options) if RAW in options else layout_of(code).complete(code, options)


def decode_builtin_options(code: str, version: int, read: Callable[[int], bytes] | None) -> Options:
    """Decode a node's `builtin_data`, whose first n bytes `read(n)` gives; `read` is None if it is NULL."""
    if code not in SPECS:
        return {}
    newest = SPECS[code].max_version
    layout = SPECS[code].options
    if version > newest:
        raise UnsupportedError(f"version {version} of {code} is newer than {newest}, the last known")
    if read is None or not layout.fields:
        return layout.defaults()
    return layout.decode(read(layout.c_struct.size), version)


def decode_custom_options(name: str, data: bytes) -> Options:
    """Decode a custom operator's bytes. Those of an unknown one are kept, for a user may yet define it."""
    layout = layout_of(name) if is_known_custom(name) else FLEXBUFFER
    return layout.decode(data)


def encode_custom_options(name: str, options: Mapping[str, Any]) -> bytes:
    """The bytes from which `decode_custom_options` gives these options."""
    options = with_defaults(name, options)
    return bytes(options[RAW]) if RAW in options else layout_of(name).encode(options)

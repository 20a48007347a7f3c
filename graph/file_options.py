"""Operator options to and from the objects of LiteRT's generated schema."""

from __future__ import annotations

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from litekiln.graph.errors import UnsupportedError
from litekiln.graph.model import Operator
from litekiln.graph.options import (
    RAW,
    Options,
    decode_custom_options,
    encode_custom_options,
    layout_of,
)
from litekiln.graph.specs import SPECS

_RAW_ATTRIBUTES = ("builtinOptionsType", "builtinOptions", "builtinOptions2Type", "builtinOptions2")


def _camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.capitalize() for word in rest)


def read_options(code: str, is_custom: bool, stored: Any) -> Options:
    """The options of a schema operator. What the table does not understand is kept under `RAW`."""
    if is_custom:
        data = b"" if stored.customOptions is None else bytes(stored.customOptions)
        try:
            return decode_custom_options(code, data)
        except UnsupportedError:
            return {RAW: data}
    raw = {RAW: tuple(getattr(stored, name) for name in _RAW_ATTRIBUTES)}
    if code not in SPECS:
        return raw if stored.builtinOptions or stored.builtinOptions2 else {}
    layout = layout_of(code)
    table = _table_of(stored) if type(_table_of(stored)).__name__ == f"{layout.table}T" else None
    try:
        options = {
            field.name: field.from_file(getattr(table, _camel_case(field.name), None))
            for field in layout.fields
        }
    except UnsupportedError:
        return raw
    # A composite's attributes are in no layout.
    return raw if stored.builtinOptions2 and unread_options(options, stored) else options


def _table_of(stored: Any) -> Any:
    """The schema has two unions of option tables, and an operator uses one."""
    return stored.builtinOptions or stored.builtinOptions2


def unread_options(options: Options, stored: Any) -> list[str]:
    """The fields that a schema operator sets, and that the `options` read from it lack."""
    table = _table_of(stored)
    if table is None or not options or RAW in options:
        return []
    known = set(map(_camel_case, options))
    defaults = vars(type(table)())
    return [
        name
        for name, value in vars(table).items()
        if name not in known and not np.array_equal(value, defaults[name])
    ]


def write_options(operator: Operator, is_custom: bool, stored: Any) -> None:
    """Put the options of `operator`, which must be complete, into a schema operator."""
    layout = layout_of(operator.code)
    if is_custom:
        stored.customOptions = list(encode_custom_options(operator.code, operator.options)) or None
    elif RAW in operator.options:
        for name, value in zip(_RAW_ATTRIBUTES, operator.options[RAW], strict=True):
            setattr(stored, name, value)
    elif layout.fields:
        table = getattr(schema, f"{layout.table}T")()
        for field in layout.fields:
            setattr(table, _camel_case(field.name), field.to_file(operator.options[field.name]))
        if hasattr(schema.BuiltinOptions, layout.table):
            stored.builtinOptions, stored.builtinOptionsType = (
                table,
                getattr(schema.BuiltinOptions, layout.table),
            )
        else:
            stored.builtinOptions2 = table
            stored.builtinOptions2Type = getattr(schema.BuiltinOptions2, layout.table)

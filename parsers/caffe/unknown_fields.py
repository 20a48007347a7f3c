"""Find the fields that `schema` lacks. Caffe has many forks, each with fields of its own.

Such a field must fail the layer that has it, and only if that layer is needed.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet

from litekiln.graph.errors import ParseError
from litekiln.parsers.caffe.schema import NetParameter

_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|[{}<>:]""")


def _matters(descriptor: Any) -> bool:
    return descriptor is not None and descriptor.name not in ("Training", "Blob")


def unknown_in_binary(message: Any) -> list[str]:
    """The unknown fields of a layer, which are known only by their numbers."""
    unknown: Any = UnknownFieldSet(message)
    found = [f"field {item.field_number} of {message.DESCRIPTOR.name}" for item in unknown]
    for field, value in message.ListFields():
        if field.name.endswith("_param") and _matters(field.message_type):
            found += unknown_in_binary(value)
    return found


def unknown_in_text(text: str) -> dict[int, list[str]]:
    """The unknown fields of each layer, by its position, in a text that protobuf accepted."""
    found = defaultdict(list)
    scopes, layer, name = [NetParameter.DESCRIPTOR], -1, ""
    for token in _TOKEN.findall(text):
        if token in (":", "{", "<") and _matters(scopes[-1]) and name not in scopes[-1].fields_by_name:
            if len(scopes) == 1:
                raise ParseError(f"a Caffe network has no field {name!r}")
            found[layer].append(name)
        if token in ("{", "<"):
            field = scopes[-1].fields_by_name.get(name) if scopes[-1] else None
            layer += len(scopes) == 1 and name in ("layer", "layers")
            scopes.append(field and field.message_type)
        elif token in ("}", ">"):
            scopes = scopes[:-1] or scopes
        elif token[0] not in "#:":
            name = token
    return found

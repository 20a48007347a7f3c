"""Errors about names that a caller gave."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

_MAX_LISTED = 8


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """A message for a name that is not among `known`, with the nearest of those, or all if they are few."""
    candidates = list(dict.fromkeys(known))
    message = f"there is no {kind} named {name!r}"
    if len(candidates) <= _MAX_LISTED:
        return f"{message}; the names are {', '.join(map(repr, candidates)) or 'none'}"
    near = difflib.get_close_matches(name, candidates, cutoff=0.4)
    return f"{message}; the nearest names are {', '.join(map(repr, near))}" if near else message

"""Reads a text file of numbers. It has no shape, so the count must be the input's own."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from litekiln.graph.errors import InvalidArgumentError
from litekiln.graph.tensor import Array

_FIELD = re.compile(r"""[^\s,;|\[\]"']+""")
_SPELLINGS = str.maketrans({"\N{MINUS SIGN}": "-", "\ufeff": None})  # joined files have a BOM at each joint


def read_numbers(path: Path, count: int) -> Array:
    """Blanks, commas, semicolons and brackets separate them. Comments and titles above them are skipped."""
    try:
        lines = path.read_text(encoding="utf-8-sig").translate(_SPELLINGS).splitlines()
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{path} is not UTF-8 text, an image, or a .npy or .npz file") from None
    lines = [line.partition("#")[0] for line in lines]
    # Spreadsheets write semicolons where the comma is the decimal mark.
    has_decimal_commas = any(";" in line for line in lines) and not any(
        re.search(r"\d\.\d", line) for line in lines
    )
    values: list[int | float] = []
    title = ""
    for line_number, line in enumerate(lines, 1):
        fields = _FIELD.findall(re.sub(r"(?<=\d),(?=\d)", ".", line) if has_decimal_commas else line)
        parsed = [number for field in fields if (number := _number(field)) is not None]
        if len(parsed) == len(fields):
            values += parsed
        elif values or _number(fields[0]) is not None:
            wrong = next(field for field in fields if _number(field) is None)
            raise InvalidArgumentError(f"{path}, line {line_number}: {wrong[:40]!r} is not a number")
        else:
            title = f"; line {line_number} was taken for a title, as {fields[0][:40]!r} is not a number"
    if len(values) != count:
        hint = "; a comma separates numbers, so write decimals with a point" * (
            len(values) > count and any("," in line for line in lines)
        )
        hint += title * (len(values) < count)
        raise InvalidArgumentError(f"{path} has {len(values)} numbers, but the input takes {count}{hint}")
    array = np.array(values)
    if array.dtype == object:
        raise InvalidArgumentError(f"{path} has a whole number of more than 64 bits")
    return array


def _number(field: str) -> int | float | None:
    """Whole numbers stay whole, since a float cannot hold every int64."""
    try:
        return int(field) if field.lstrip("+-").isdecimal() else float(field)
    except ValueError:
        return {"true": 1, "false": 0}.get(field.lower())

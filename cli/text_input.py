"""Reads a text file of numbers. It has no shape, so the count must be the input's own."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
from bs4.dammit import UnicodeDammit

from litekiln.graph.errors import InvalidArgumentError
from litekiln.graph.tensor import Array

_FIELD = re.compile(r"""[^\s,;|\[\]"']+""")
_COMMENT = re.compile(r"#(?!DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!).*")  # those are a spreadsheet's errors
_EMPTY_CELL = re.compile(r"^\s*[,;]\s*[-\d]|\d\s*[,;]\s*[,;]")
_SPELLINGS = str.maketrans({"\N{MINUS SIGN}": "-", "\ufeff": None})  # joined files have a BOM at each joint
_LONGEST_QUOTE = 40


def decode_text(content: bytes) -> str:
    """By its byte order mark, or else in the first of these encodings that fits. The last fits anything."""
    return UnicodeDammit(content, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""


def parse_numbers(text: str, path: Path, count: int) -> Array:
    """Blanks, commas, semicolons and brackets separate them. Comments and titles above them are skipped."""
    lines = [_COMMENT.sub("", line) for line in text.translate(_SPELLINGS).splitlines()]
    values, last_title = _scan(_with_decimal_points(lines), path)
    if len(values) != count:
        hint = _why_too_many(lines) if len(values) > count else _why_too_few(lines, last_title)
        raise InvalidArgumentError(f"{path} has {len(values)} numbers, but the input takes {count}{hint}")
    array = np.array(values)
    if array.dtype == object:
        raise InvalidArgumentError(f"{path} has a whole number of more than 64 bits")
    return array


def _why_too_many(lines: list[str]) -> str:
    has_commas = any("," in line for line in lines)
    return "; a comma separates numbers, so write decimals with a point" if has_commas else ""


def _why_too_few(lines: list[str], last_title: str | None) -> str:
    for line_number, line in enumerate(lines, 1):
        if _EMPTY_CELL.search(line):
            return f"; line {line_number} has an empty cell"
    return f"; {last_title}" if last_title else ""


def _with_decimal_points(lines: list[str]) -> list[str]:
    """Spreadsheets write semicolons where the comma is the decimal mark."""
    has_semicolons = any(";" in line for line in lines)
    has_points = any(re.search(r"\d\.\d", line) for line in lines)
    if has_semicolons and not has_points:
        return [re.sub(r"(?<=\d),(?=\d)", ".", line) for line in lines]
    return lines


def _scan(lines: list[str], path: Path) -> tuple[list[int | float], str | None]:
    """The numbers, and a remark on the last line that was skipped as a title."""
    values: list[int | float] = []
    last_title = None
    for line_number, line in enumerate(lines, 1):
        fields = _FIELD.findall(line)
        parsed = [_number(field) for field in fields]
        if None not in parsed:
            values += [number for number in parsed if number is not None]
            continue
        wrong = fields[parsed.index(None)][:_LONGEST_QUOTE]
        if values or parsed[0] is not None:
            raise InvalidArgumentError(f"{path}, line {line_number}: {wrong!r} is not a number")
        last_title = f"line {line_number} was taken for a title, as {wrong!r} is not a number"
    return values, last_title


def _number(field: str) -> int | float | None:
    """Whole numbers stay whole, since a float cannot hold every int64."""
    try:
        return int(field) if field.lstrip("+-").isdecimal() else float(field)
    except ValueError:
        return {"true": 1, "false": 0}.get(field.lower())

"""Flags that several commands have. This imports no runtime, because `exec` must leave that to the app."""

from __future__ import annotations

import argparse
import math

from litekiln.options import MAX_THREADS, TABLE, parse_options


def add_delegate_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("delegate options")
    for key, option in TABLE.items():
        row = option.metadata
        summary = f"{row['meaning'].replace('`', '')} It takes {row['values'].description}."
        group.add_argument(
            f"--{key}", metavar="VALUE", help=argparse.SUPPRESS if row["is_ignored"] else summary
        )


def delegate_options(arguments: argparse.Namespace) -> dict[str, str]:
    given = {key: getattr(arguments, option.name) for key, option in TABLE.items()}
    options = {key: value for key, value in given.items() if value is not None}
    parse_options(options)
    return options


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=thread_count, default=1, metavar="N", help="the interpreter's threads (default: 1)"
    )


def add_seconds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=not_negative, default=2.0, help="how long to time for (default: 2)")


def thread_count(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of threads from 1 to {MAX_THREADS}")
    return int(text)


def numbers(text: str) -> list[float]:
    try:
        values = [float(part) for part in text.split(",")]
    except ValueError:
        values = [math.nan]
    if not all(map(math.isfinite, values)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, or a comma-separated list of numbers")
    return values


def not_negative(text: str) -> float:
    first, *rest = numbers(text)
    if rest or first < 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not one number from 0 up")
    return first


def positive(text: str) -> float:
    first, *rest = numbers(text)
    if rest or first <= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not one number above 0")
    return first

"""The delegate's options. Each field of `Options` is a row of the table: its key is its name with dashes."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_cache_path

from litekiln.graph.builtins import BUILTIN_NUMBERS
from litekiln.graph.errors import InvalidArgumentError
from litekiln.graph.options import CUSTOM_OPERATORS

BACKENDS = ("CpuAcc", "GpuAcc", "CpuRef")
MAX_THREADS = 64


class Values(NamedTuple):
    """What an option takes. `parse` raises ValueError or LookupError for anything else."""

    description: str
    parse: Callable[[str], Any]


def _one_of(choices: Mapping[str, Any]) -> Values:
    folded = {name.lower(): value for name, value in choices.items()}
    return Values(", ".join(choices), lambda text: folded[text.lower()])


def _list_of(item: Values, least: int = 0) -> Values:
    def parse(text: str) -> tuple[Any, ...]:
        items = tuple(dict.fromkeys(item.parse(part.strip()) for part in text.split(",") if part.strip()))
        if len(items) < least:
            raise ValueError(text)
        return items

    return Values(f"a comma-separated list of {item.description}", parse)


def _whole_number(description: str, stop: int) -> Values:
    return Values(description, lambda text: range(stop).index(int(text)))


def _path(kind: str) -> Values:
    return Values(
        f"{kind}, or none", lambda text: None if text.lower() in ("", "none") else Path(text).absolute()
    )


_BOOL = _one_of({"true": True, "false": False, "1": True, "0": False})
_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
}
_OPERATOR = _one_of({code: code for code in (*BUILTIN_NUMBERS, *CUSTOM_OPERATORS)})._replace(
    description="operator names, such as CONV_2D"
)
_NAME = Values("a name", lambda text: text or None)


def _option(values: Values, default: Any, meaning: str) -> Any:
    """`default` is a value, or a function that gives it."""
    factory = default if callable(default) else lambda: default
    return field(default_factory=factory, metadata={"values": values, "meaning": meaning})


@dataclass(frozen=True)
class Options:
    backends: tuple[str, ...] = _option(
        _list_of(_one_of({name: name for name in BACKENDS}), least=1),
        ("CpuAcc",),
        "The back ends, in order of preference.",
    )
    cpu_target: str | None = _option(
        _NAME,
        None,
        "The instruction set of CpuAcc. By default it is the best that the processor has.",
    )
    number_of_threads: int = _option(
        _whole_number(f"0 to {MAX_THREADS}", MAX_THREADS + 1),
        0,
        "Threads for one inference; 0 follows the interpreter. Affinity and container quotas cap it.",
    )
    gpu_device: str | None = _option(
        _NAME, None, "The OpenCL device of GpuAcc. By default it is the first GPU."
    )
    gpu_tuning_level: int = _option(
        _whole_number("0 to 3", 4), 0, "How long GpuAcc searches for the best work-group sizes."
    )
    gpu_tuning_file: Path | None = _option(
        _path("a file"), None, "Where GpuAcc keeps the results of that search."
    )
    reduce_fp32_to_fp16: bool = _option(_BOOL, False, "Let GpuAcc use float16 for float32 tensors.")
    cache_dir: Path | None = _option(
        _path("a directory"),
        lambda: user_cache_path("litekiln"),
        "Where compiled code and packed weights are kept.",
    )
    logging_severity: int | None = _option(
        _one_of(_LEVELS), None, "The lowest level that the `litekiln` logger prints."
    )
    disable_tflite_runtime_fallback: bool = _option(
        _BOOL, False, "Fail to create the interpreter if any node would stay with TfLite."
    )
    claim_small_fragments: bool = _option(
        _BOOL, False, "Also take fragments that are too small to be faster than TfLite."
    )
    exclude_operators: tuple[str, ...] = _option(_list_of(_OPERATOR), (), "Operators that stay with TfLite.")
    exclude_nodes: tuple[int, ...] = _option(
        _list_of(_whole_number("node indices", 2**31)), (), "Nodes that stay with TfLite, in every subgraph."
    )


TABLE = {option.name.replace("_", "-"): option for option in fields(Options)}


def parse_options(given: Mapping[str, str]) -> Options:
    """An option that is not given may come from a variable, such as LITEKILN_CACHE_DIR."""
    for key in given:
        if key not in TABLE:
            raise InvalidArgumentError(f"unknown option {key!r}; the options are {', '.join(TABLE)}")
    parsed = {}
    for key, option in TABLE.items():
        variable, values = f"LITEKILN_{option.name.upper()}", option.metadata["values"]
        source, text = (key, given[key]) if key in given else (variable, os.environ.get(variable) or None)
        try:
            if text is not None:
                parsed[option.name] = values.parse(text.strip())
        except (ValueError, LookupError):
            raise InvalidArgumentError(f"{source} is {text!r}; it takes {values.description}") from None
    return Options(**parsed)

"""The delegate's options. Each field of `Options` is a row of the table: its key is its name with dashes."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_cache_path

from litekiln.graph.builtins import BUILTIN_NUMBERS
from litekiln.graph.errors import InvalidArgumentError, LitekilnError
from litekiln.kernels.backend import TRACE
from litekiln.kernels.cache import DEFAULT_SIZE_LIMIT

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
    def parse(text: str) -> int:
        if not 0 <= int(text) < stop:
            raise ValueError(text)
        return int(text)

    return Values(description, parse)


def _path(kind: str) -> Values:
    return Values(
        f"{kind}, or none", lambda text: None if text.lower() in ("", "none") else Path(text).absolute()
    )


def _operator_name(text: str) -> str:
    if text.upper() in BUILTIN_NUMBERS:
        return text.upper()
    from litekiln.lowering.registry import DEFINITIONS, find_custom

    if find_custom(text):
        return text
    return {name.lower(): name for name in DEFINITIONS}[text.lower()]


def _operator_file(text: str) -> Path:
    """Run a file of operators at once, so that later options and every command know them."""
    from litekiln.lowering.registry import run_operator_file

    path = Path(text).absolute()
    run_operator_file(path)
    return path


_BOOL = _one_of({"true": True, "false": False, "1": True, "0": False})
_FLAG = _one_of({"true": True, "false": False, "1": True, "0": False, "on": True, "off": False})
_LEVELS = {
    "trace": TRACE,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
}
_OPERATOR = Values("operator names, such as CONV_2D", _operator_name)
_NAME = Values("a name", lambda text: text or None)
_NUMBER = _whole_number("a whole number", 2**32)
_FILE = _path("a file")
_DIRECTORY = _path("a directory")


def _option(values: Values, default: Any, meaning: str, is_ignored: bool = False) -> Any:
    """A row of the table. `default` is a value, or a function that gives it."""
    factory = default if callable(default) else lambda: default
    row = {"values": values, "default": default, "meaning": meaning, "is_ignored": is_ignored}
    return field(default_factory=factory, metadata=row)


def _ignored(values: Values, advice: str) -> Any:
    """An option of Arm NN's that is accepted, but whose job litekiln does not have."""
    return _option(values, None, advice, is_ignored=True)


_INFERRED = "Shapes are always inferred, and the file's are not checked; remove it."
_GPU_TIMERS = "Use `enable-internal-profiling`, which always times each kernel of GpuAcc."
_NO_STREAM = "There is no stream to an outside profiler; use `timeline-profiling`, which writes a trace."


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
        "The instruction set of CpuAcc, such as avx2. By default it is the processor's best.",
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
    gpu_tuning_file: Path | None = _option(_FILE, None, "Where GpuAcc keeps the results of that search.")
    reduce_fp32_to_fp16: bool = _option(_BOOL, False, "Let GpuAcc use float16 for float32 tensors.")
    cache_dir: Path | None = _option(
        _DIRECTORY,
        lambda: user_cache_path("litekiln"),
        "Where compiled code and packed weights are kept. By default it is `~/.cache/litekiln`.",
    )
    cache_size: int = _option(
        _whole_number("a whole number of MiB", 2**32),
        DEFAULT_SIZE_LIMIT >> 20,
        "The most that the cache keeps on disk. What was used least recently goes first.",
    )
    cached_network_filepath: Path | None = _option(
        _FILE, None, "Keep the cache in the directory `FILE.litekiln`, unless `cache-dir` is given."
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
    operator_files: tuple[Path, ...] = _option(
        _list_of(Values("Python files", _operator_file)),
        (),
        "Files that define custom operators. Each is run.",
    )
    exclude_operators: tuple[str, ...] = _option(_list_of(_OPERATOR), (), "Operators that stay with TfLite.")
    exclude_nodes: tuple[int, ...] = _option(
        _list_of(_whole_number("node indices", 2**31)), (), "Nodes that stay with TfLite, in every subgraph."
    )
    serialize_to_dot: Path | None = _option(
        _FILE, None, "Draw the optimised graph. After `g.dot`, later partitions write `g.1.dot` and so on."
    )
    debug_data: bool = _option(_BOOL, False, "Print each claimed node's outputs after every inference.")
    dump_dir: Path | None = _option(
        _DIRECTORY, None, "Write each partition's graph and profile, and its inputs and outputs in every run."
    )
    enable_internal_profiling: bool = _option(
        _FLAG, False, "Print a partition's JSON profile when its interpreter is destroyed."
    )
    internal_profiling_detail: int = _option(
        _NUMBER, 1, "What that profile holds: 1 for layers and timings, 2 for layers, any other for timings."
    )
    timeline_profiling: bool = _option(
        _BOOL, False, "Write a partition's trace for Perfetto when its interpreter is destroyed."
    )
    outgoing_capture_file: Path | None = _option(
        _FILE, None, "Where that trace goes. By default it is in `dump-dir`, or `litekiln_timeline.json`."
    )

    dynamic_backends_path: Path | None = _ignored(
        _DIRECTORY, "All back ends are built in; choose among them with `backends`."
    )
    infer_output_shape: bool | None = _ignored(_BOOL, _INFERRED)
    allow_expanded_dims: bool | None = _ignored(_BOOL, _INFERRED)
    memory_import: bool | None = _ignored(_BOOL, "CpuAcc always works on TfLite's own buffers; remove it.")
    enable_fast_math: bool | None = _ignored(
        _BOOL,
        "CpuAcc always keeps float32's accuracy; on a GPU, `reduce-fp32-to-fp16` trades precision for speed.",
    )
    save_cached_network: bool | None = _ignored(
        _BOOL, "The cache is always saved; `cache-dir` moves it or turns it off."
    )
    gpu_mlgo_tuning_file: Path | None = _ignored(_FILE, "Use `gpu-tuning-level` with `gpu-tuning-file`.")
    gpu_kernel_profiling_enabled: bool | None = _ignored(_BOOL, _GPU_TIMERS)
    gpu_enable_profiling: bool | None = _ignored(_FLAG, _GPU_TIMERS)
    enable_external_profiling: bool | None = _ignored(_BOOL, _NO_STREAM)
    file_only_external_profiling: bool | None = _ignored(_BOOL, _NO_STREAM)
    incoming_capture_file: Path | None = _ignored(_FILE, _NO_STREAM)
    counter_capture_period: int | None = _ignored(_NUMBER, _NO_STREAM)
    profiling_file_format: str | None = _ignored(_one_of({"binary": "binary"}), _NO_STREAM)

    @property
    def watches_inferences(self) -> bool:
        """Whether a diagnostic option makes each inference go through Python."""
        return bool(
            self.debug_data or self.dump_dir or self.enable_internal_profiling or self.timeline_profiling
        )


TABLE = {option.name.replace("_", "-"): option for option in fields(Options)}


def parse_options(given: Mapping[str, str]) -> Options:
    """Check and convert the options. One that is not given may come from a variable: LITEKILN_CACHE_DIR."""
    for key in given:
        if key not in TABLE:
            raise InvalidArgumentError(f"unknown option {key!r}; the options are {', '.join(TABLE)}")
    parsed = {}
    for key, option in TABLE.items():
        variable = f"LITEKILN_{option.name.upper()}"
        values = option.metadata["values"]
        source, text = (key, given[key]) if key in given else (variable, os.environ.get(variable) or None)
        try:
            if text is not None:
                parsed[option.name] = values.parse(text.strip())
        except LitekilnError:
            raise
        except (ValueError, LookupError):
            raise InvalidArgumentError(f"{source} is {text!r}; it takes {values.description}") from None
    # Arm NN's own cache may still be at that path, and must stay sound for a user who goes back.
    file = parsed.get("cached_network_filepath")
    # A passed option wins over a variable, and between two of a kind, cache-dir wins.
    is_overruled = "cache-dir" in given or ("cache_dir" in parsed and "cached-network-filepath" not in given)
    if file and not is_overruled:
        parsed["cache_dir"] = Path(f"{file}.litekiln")
    return Options(**parsed)


def idle_options(options: Options) -> Iterator[str]:
    """A warning for each option that is set but does nothing."""
    for key, option in TABLE.items():
        if option.metadata["is_ignored"] and getattr(options, option.name) is not None:
            yield f"{key} has no effect. {option.metadata['meaning']}"
    for key in ("gpu-tuning-level", "gpu-tuning-file", "reduce-fp32-to-fp16"):
        if getattr(options, TABLE[key].name) and "GpuAcc" not in options.backends:
            yield f"{key} has no effect. Add GpuAcc to `backends`."
    if options.outgoing_capture_file and not options.timeline_profiling:
        yield "outgoing-capture-file has no effect. Turn `timeline-profiling` on."

"""litekiln info: what a bug report needs to say of this machine."""

from __future__ import annotations

import argparse
import contextlib
import platform
from importlib import metadata

from litekiln import library_path
from litekiln.cli.flags import add_json
from litekiln.cli.terminal import print_json, print_line, size_text
from litekiln.graph.errors import BackendUnavailableError
from litekiln.kernels.cache import Cache
from litekiln.kernels.cpu.targets.catalogue import runnable_targets
from litekiln.kernels.host import usable_processors
from litekiln.options import parse_options

_RUNTIMES = ("ai-edge-litert", "tflite-runtime", "tensorflow", "tensorflow-cpu")
_LIBRARIES = ("litekiln", "numpy", "llvmlite", "pyopencl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--clear-cache", action="store_true", help="first delete all compiled code and weights"
    )
    parser.add_argument("--cache-dir", metavar="DIR", help="the cache to report on or to clear")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    options = parse_options({} if arguments.cache_dir is None else {"cache-dir": arguments.cache_dir})
    cache = Cache(options.cache_dir)
    if arguments.clear_cache:
        cache.clear()
        if cache.size():
            raise PermissionError(f"some files in {cache.directory} could not be deleted")
    versions = {"python": platform.python_version(), **_versions(_LIBRARIES)}
    runtimes = _versions(_RUNTIMES)
    machine = platform.machine()
    threads = usable_processors()
    targets = runnable_targets()
    target = options.cpu_target or targets[0]
    devices, problem = _opencl_devices()
    size = cache.size()
    if arguments.json:
        print_json(
            {
                "versions": versions,
                "runtimes": runtimes,
                "library": library_path(),
                "cpu": {"machine": machine, "threads": threads, "target": target, "targets": targets},
                "opencl": {"devices": devices, "problem": problem},
                "cache": {"directory": cache.directory and str(cache.directory), "bytes": size},
            }
        )
        return 0
    lines = {
        "versions": ", ".join(map(" ".join, versions.items())),
        "runtimes": ", ".join(map(" ".join, runtimes.items())),
        "library": library_path(),
        "processor": f"{machine}, with {threads} usable",
        "cpu-target": f"{target}, of {', '.join(targets)}",
        "gpu-device": _device_listing(devices, problem),
        "cache": f"{cache.directory}, {size_text(size)}" if cache.directory else "off",
    }
    for label, text in lines.items():
        print_line(f"{label:12}{text}")
    return 0


def _versions(names: tuple[str, ...]) -> dict[str, str]:
    installed = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            installed[name] = metadata.version(name)
    return installed


def _opencl_devices() -> tuple[list[str], str | None]:
    """The OpenCL devices' names, and what is wrong if there are none or a driver has failed."""
    try:
        from litekiln.opencl.discovery import discover

        found = discover()
    except BackendUnavailableError as error:
        return [], str(error)
    names = [device.name for device in found.devices]
    if found.problems:
        return names, "; ".join(found.problems)
    return names, None if names else "no OpenCL device was found"


def _device_listing(devices: list[str], problem: str | None) -> str:
    parts = [f"{number}: {name}" for number, name in enumerate(devices)]
    if problem:
        parts.append(problem)
    return "; ".join(parts)

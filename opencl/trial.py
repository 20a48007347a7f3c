"""A first use of the OpenCL drivers, made in a child process, where a crash or a hang does no harm."""

from __future__ import annotations

import contextlib
import importlib
import json
import logging
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

from litekiln.opencl.binding import cl
from litekiln.opencl.vendors import Variables, set_variables

# Long enough for a small board to build its first kernel, or for a server to wake all of its GPUs.
TIMEOUT_SECONDS = 20

_STARTED = "litekiln trial started"
_FINISHED = "litekiln trial finished"
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from litekiln.opencl import trial; trial.main(sys.argv[1])"
_KERNEL = "kernel void trial(global int *result) { *result = 1; }"

_logger = logging.getLogger("litekiln")


def fatal_fault(variables: Variables) -> str | None:
    """How the drivers that load under these environment variables would take a process down, if they would.

    Drivers get the benefit of the doubt where no child can be started.
    """
    try:
        child = _start_child(variables)
    except OSError as error:
        _logger.info("the OpenCL drivers are loaded untried: %s", error)
        return None
    output, exit_code = _wait_for(child)
    if _STARTED not in output:
        _logger.info("the OpenCL drivers are loaded untried: %s", output)
        return None
    if exit_code is None:
        return f"does not answer in {TIMEOUT_SECONDS} s"
    if exit_code < 0:
        return f"crashes ({signal.strsignal(-exit_code)})"
    # An exit code of 0 is no proof: a driver may call exit(0), and a host may ignore SIGCHLD.
    return None if exit_code == 0 and _FINISHED in output else "ends the process"


def _python() -> Path:
    """This installation's interpreter. In a host that embeds Python, `sys.executable` may be the host."""
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return Path(sys.base_exec_prefix, "bin", f"python{version}{sys.abiflags}")


def _start_child(variables: Variables) -> subprocess.Popen[bytes]:
    """The child imports from this process's path, and runs none of the site's start-up code."""
    command = [str(_python()), "-I", "-S", "-c", _CHILD, json.dumps(variables), *map(str, sys.path)]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def _wait_for(child: subprocess.Popen[bytes]) -> tuple[str, int | None]:
    """What the child printed, and its exit code, which is None if it ran out of time."""
    try:
        output, _ = child.communicate(timeout=TIMEOUT_SECONDS)
        return os.fsdecode(output), child.returncode
    except subprocess.TimeoutExpired as timeout:
        return os.fsdecode(timeout.output or b""), child.poll()
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in the kernel never dies
            child.communicate(timeout=1)


def main(variables: str) -> None:
    """The child's work: list every device, and run a kernel on each platform's first."""
    importlib.import_module("llvmlite.binding")  # a driver's own LLVM may clash with this one
    signal.alarm(2 * TIMEOUT_SECONDS)  # ends a hung trial whose parent has died
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    set_variables(json.loads(variables))  # after the import of pyopencl, which sets one of them
    print(_STARTED, flush=True)
    with contextlib.suppress(cl.Error):  # an error that is reported is not fatal
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                _use_platform(platform)
    print(_FINISHED, flush=True)


def _use_platform(platform: cl.Platform) -> None:
    for device in platform.get_devices()[:1]:
        context = cl.Context([device])
        kernel = cl.Kernel(cl.Program(context, _KERNEL).build(), "trial")
        result = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, 4)
        kernel.set_arg(0, result)
        cl.enqueue_nd_range_kernel(cl.CommandQueue(context), kernel, (1,), (1,)).wait()

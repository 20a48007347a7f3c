"""What only a whole process shows: forks, exits, signals, idling, leaks and start-up."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from litekiln.partitioning.processors import quota, usable_processors

PRELUDE = """
import os, signal, sys, threading, time
from tests.delegate.models import quantized_network
from tests.support.case import assert_matches
from tests.support.conformance import model_bytes
from tests.support.host import delegated, oracle, run_steps
from tests.support.inputs import seeded_inputs

graph = quantized_network(size=48)  # large enough to be shared among threads
model, steps = model_bytes(graph), seeded_inputs(graph, count=1)
expected = run_steps(oracle(model), steps)

def check(interpreter):
    assert_matches(run_steps(interpreter, steps), expected)
"""


def run_script(script, **variables):
    """Its output. It must succeed, and print no error."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_fork_before_and_after_an_inference():
    script = """
    def fork(interpreter):
        child = os.fork()
        check(interpreter)
        check(delegated(model, num_threads=2))
        if not child:
            signal.alarm(60)
            del interpreter
            sys.exit(0)
        print(os.waitpid(child, 0)[1], flush=True)

    interpreter = delegated(model, num_threads=2)
    fork(interpreter)
    fork(interpreter)
    """
    assert run_script(script) == "0\n0\n"


def test_exit_with_interpreters_alive_in_cycles_and_running():
    script = """
    cycle = [delegated(model)]
    cycle.append(cycle)
    check(cycle[0])

    def spin(interpreter):
        while True:
            interpreter.invoke()

    for threads in (1, 2):
        interpreter = delegated(model, num_threads=threads)
        check(interpreter)
        threading.Thread(target=spin, args=[interpreter], daemon=True).start()
    time.sleep(0.05)
    print("done")
    """
    assert run_script(script) == "done\n"


@pytest.mark.parametrize(
    "stage", ["plugin.Plugin.claim", "partition.Partition._lower", "partition.Partition.invoke"]
)
def test_ctrl_c_reaches_the_application_and_breaks_nothing(stage):
    script = f"""
    from litekiln.partitioning import partition
    from litekiln import plugin
    original, {stage} = {stage}, lambda *_: signal.raise_signal(signal.SIGINT)
    try:
        try:
            check(delegated(model, "CpuRef"))
        finally:
            time.sleep(0)
    except KeyboardInterrupt:
        print("interrupted")
    {stage} = original
    check(delegated(model, "CpuRef"))
    """
    assert run_script(script) == "interrupted\n"


def test_threads_sleep_when_idle():
    script = """
    def states():
        tasks = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
        return {open(f"/proc/self/task/{task}/stat").read().rpartition(")")[2].split()[0] for task in tasks}

    interpreter = delegated(model, num_threads=2)
    check(interpreter)
    while states() - {"S"}:  # a thread that spins for good runs into the time limit
        time.sleep(0.01)
    print("asleep")
    """
    assert run_script(script) == "asleep\n"


def test_loading_again_and_again_leaks_no_threads_files_or_mappings(tmp_path):
    script = """
    import gc

    def usage():
        for _ in range(20):
            check(delegated(model, num_threads=2))
        gc.collect()
        mappings = [line for line in open("/proc/self/maps") if "x" in line.split()[1] or ".blob" in line]
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), len(mappings)

    print(usage() == usage())
    """
    assert run_script(script, LITEKILN_CACHE_DIR=str(tmp_path)) == "True\n"


def test_a_second_process_compiles_nothing_and_cpu_use_never_touches_opencl(tmp_path):
    script = """
    from litekiln.kernels.llvm import jit
    compiled, verified = [], jit._verified
    jit._verified = lambda module: compiled.append(module) or verified(module)
    check(delegated(model))
    print(bool(compiled), "pyopencl" in sys.modules or "OpenCL" in open("/proc/self/maps").read())
    """
    variables = {"XDG_CACHE_HOME": str(tmp_path), "LITEKILN_CACHE_DIR": ""}
    assert [run_script(script, **variables) for _ in range(2)] == ["True False\n", "False False\n"]
    assert (tmp_path / "litekiln").stat().st_mode & 0o777 == 0o700


def test_no_home_directory():
    variables = {"HOME": "/dev/null", "XDG_CACHE_HOME": "", "LITEKILN_CACHE_DIR": ""}
    assert run_script("check(delegated(model)); print('right')", **variables) == "right\n"


def test_affinity_caps_the_threads():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert usable_processors() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/pod/app", {"pod/cpu.max": "50000 100000", "pod/app/cpu.max": "400000 100000"}, 1),
        ("3:cpu,cpuacct:/unseen", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_container_quotas(tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert quota(tmp_path, tmp_path / "membership") == expected

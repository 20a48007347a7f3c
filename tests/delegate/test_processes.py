"""What only a whole process shows: forks, exits, signals, idling, leaks and start-up."""

import ctypes
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from litekiln.kernels.host import processor_quota, usable_processors
from tests.delegate.models import quantized_network
from tests.support import model_bytes

PRELUDE = """
import os, signal, sys, threading, time
from tests.delegate.models import quantized_network
from tests.support.case import assert_matches
from tests.support.conformance import model_bytes
from tests.support.host import delegated, logged_warnings, make_delegate, oracle, partition_count, run_steps
from tests.support.inputs import seeded_inputs

graph = quantized_network(size=48)  # large enough to be shared among threads
model, steps = model_bytes(graph), seeded_inputs(graph, count=1)
expected = run_steps(oracle(model), steps)

def check(interpreter):
    assert_matches(run_steps(interpreter, steps), expected)
"""


def run_script(script, prelude=PRELUDE, **variables):
    """Its output. It must succeed, and print no error."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", prelude + textwrap.dedent(script)]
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


def test_a_fork_waits_for_a_thread_that_is_importing_lowering_or_in_llvm(tmp_path):
    script = """
    import os, signal, sys, threading, time
    from ai_edge_litert.interpreter import Interpreter, load_delegate
    import litekiln
    inside = threading.Semaphore(0)

    def load():
        delegate = load_delegate(litekiln.library_path(), {"disable-tflite-runtime-fallback": "true"})
        interpreter = Interpreter(os.environ["MODEL"], experimental_delegates=[delegate])
        interpreter.allocate_tensors()
        interpreter.invoke()

    def fork_and_load():
        if not (child := os.fork()):
            signal.alarm(30)
            load()
            os._exit(0)
        return os.waitpid(child, 0)[1]

    def stall_at(name):
        def trace(frame, event, _):
            if name in (frame.f_code.co_name, frame.f_globals["__name__"]):
                sys.settrace(None)
                inside.release()
                time.sleep(0.1)  # with whatever locks it has

        sys.settrace(trace)
        load()

    # Two imports, and the work on a partition.
    for name in ("litekiln.plugin", "litekiln.kernels.cpu.compiler", "digest_nodes"):
        thread = threading.Thread(target=stall_at, args=[name])
        thread.start()
        assert inside.acquire(timeout=60)
        print(fork_and_load())
        thread.join()

    def finalize():  # as the garbage collector does, outside any call from TfLite
        with sys.modules["llvmlite.binding"].ffi.lib._lock:
            inside.release()
            time.sleep(0.1)

    threading.Thread(target=finalize).start()
    inside.acquire()
    print(fork_and_load())
    """
    model = tmp_path / "model.tflite"
    model.write_bytes(model_bytes(quantized_network()))
    assert run_script(script, prelude="", MODEL=str(model), LITEKILN_CACHE_DIR="none") == "0\n" * 4


def test_a_signal_while_a_fork_waits_reaches_the_parent_alone():
    script = """
    from litekiln.partitioning.source import PartitionSource
    inside, parent, lower = threading.Event(), os.getpid(), PartitionSource.lower

    def interrupt_the_fork(*arguments):
        inside.set()
        while signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            time.sleep(0.001)
        os.kill(parent, signal.SIGINT)
        return lower(*arguments)

    PartitionSource.lower = interrupt_the_fork
    threading.Thread(target=lambda: check(delegated(model))).start()
    inside.wait()
    try:
        if not os.fork():
            os._exit(signal.getsignal(signal.SIGINT) is not signal.default_int_handler)
        time.sleep(0)
    except KeyboardInterrupt:
        print(os.getpid() == parent, os.wait()[1])
    """
    assert run_script(script) == "True 0\n"


def test_a_handlers_exception_reaches_the_application_from_every_stage():
    script = """
    from ai_edge_litert.interpreter import Delegate
    from litekiln.plugin import observe
    Delegate._delegate_ptr = None  # its `__del__` complains if loading was interrupted

    def signal_at(name):
        def trace(frame, event, _):
            if frame.f_code.co_name == name and frame.f_globals["__name__"].startswith("litekiln"):
                sys.settrace(None)
                os.kill(os.getpid(), signal.SIGTERM)

        sys.settrace(trace)

    def handler(*_):
        raise error

    signal.signal(signal.SIGTERM, handler)
    # An `except OSError` or `except Exception` would take some of these for their own.
    stages = ["<module>", "create", "decide", "init", "lower", "fetch", "offer", "compile_object", "release"]
    errors = [TimeoutError(), SystemExit(0), KeyboardInterrupt(), ValueError()]
    for stage, error in zip(stages, errors * 3):
        signal_at(stage)
        try:
            delegated(model, options={"cache-dir": "none"}).allocate_tensors()
            time.sleep(0)
        except BaseException as caught:
            assert caught is error and caught.__context__ is None, stage
        else:
            raise AssertionError(f"lost in {stage}")
        assert signal.getsignal(signal.SIGTERM) is handler

    with observe() as observation:
        interpreter = delegated(model, options={"cache-dir": "none"})
    signal_at("offer")
    try:
        interpreter.allocate_tensors()
    except BaseException as caught:
        print(caught is error, observation.partitions[0].variant)  # the compiling has stopped
    check(interpreter)
    print(observation.partitions[0].variant.backend)

    interpreter = delegated(model, "CpuRef")
    signal_at("invoke")
    try:
        check(interpreter)
    except BaseException as caught:
        print(caught is error)
    check(interpreter)
    """
    assert run_script(script) == "True None\nCpuAcc\nTrue\n"


def test_handlers_run_on_time_and_keep_their_settings():
    script = """
    import faulthandler, tempfile
    from litekiln.partitioning.source import PartitionSource
    events, lower = [], PartitionSource.lower

    def signal_and_lower(*arguments):
        signal.raise_signal(signal.SIGUSR1)
        events.append("lowering")
        return lower(*arguments)

    def once(number, frame):
        events.append("handler")
        signal.signal(number, signal.SIG_IGN)

    signal.signal(signal.SIGUSR1, once)
    signal.signal(signal.SIGUSR2, lambda *_: None)
    dump = tempfile.TemporaryFile()
    faulthandler.register(signal.SIGUSR2, dump, chain=True)  # a native handler in front of Python's
    PartitionSource.lower = signal_and_lower
    check(delegated(model))
    signal.raise_signal(signal.SIGUSR2)
    print(*events, signal.getsignal(signal.SIGUSR1).name, dump.tell() > 0)
    """
    assert run_script(script) == "handler lowering SIG_IGN True\n"


FORBID_EXECUTABLE_MEMORY = "import ctypes; ctypes.CDLL(None).prctl(65, 1, 0, 0, 0)"  # PR_SET_MDWE
PR_GET_MDWE = 66
with_mdwe = pytest.mark.skipif(ctypes.CDLL(None).prctl(PR_GET_MDWE, 0, 0, 0, 0) < 0, reason="needs Linux 6.3")


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        pytest.param(FORBID_EXECUTABLE_MEMORY, "", "may not make memory executable", marks=with_mdwe),
        pytest.param("", FORBID_EXECUTABLE_MEMORY, "may not make memory executable", marks=with_mdwe),
        ("sys.modules['llvmlite'] = None", "", "CpuAcc cannot be loaded"),
    ],
    ids=["sandboxed", "sandboxed after loading", "no llvmlite"],
)
def test_where_no_code_can_be_generated_models_stay_with_tflite(before, after, reason):
    script = f"""
    with logged_warnings() as warnings:
        {before}
        delegate = make_delegate(options={{"backends": "CpuAcc,CpuRef"}})
        {after}
        for _ in range(2):
            interpreter = oracle(model, experimental_delegates=[delegate])
            check(interpreter)
            assert partition_count(interpreter) == 0
    print(*warnings, sep="\\n")
    """
    (warning,) = run_script(script).splitlines()
    assert reason in warning and warning.endswith("models stay with TfLite")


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
    assert processor_quota(tmp_path, tmp_path / "membership") == expected

import os
import subprocess
import sys

import pytest

from tests.delegate.diagnostics.support import chain
from tests.support import model_bytes

APP = """
import sys
assert "ai_edge_litert" not in sys.modules
import neighbour
from ai_edge_litert.interpreter import Interpreter, OpResolverType

class Own(Interpreter):
    pass

plain = OpResolverType.BUILTIN_REF
by_keyword = Own("m.tflite", experimental_op_resolver_type=plain)
for made in (Interpreter("m.tflite", None, [], 1, plain), by_keyword):
    made.allocate_tensors()
    made.invoke()
    print(made._get_ops_details()[-1]["op_name"])
print(__name__, sys.argv[1:])
sys.exit(7)
"""
WORKERS = """
import multiprocessing, subprocess, sys

def work():
    from ai_edge_litert.interpreter import Interpreter
    print(Interpreter("m.tflite")._get_ops_details()[-1]["op_name"])

if __name__ == "__main__":
    if sys.argv[1] == "subprocess":
        subprocess.run([sys.executable, "-c", "import workers; workers.work()"])
    else:
        multiprocessing.get_context(sys.argv[1]).Process(target=work).start()  # it is joined at exit
"""
IDLE = """
import os, subprocess, sys
if not os.fork():
    sys.exit()
os.wait()
subprocess.run([sys.executable, "-c", "import sitecustomize; print(sitecustomize.OWNER)"])
"""


@pytest.fixture
def execute(tmp_path, tmp_path_factory):
    files = {
        "app.py": APP,
        "neighbour.py": "",
        "failing.py": "open('missing')",
        "workers.py": WORKERS,
        "idle.py": IDLE,
        "bin/detector": WORKERS,
        "bin/wrapper": '#!/bin/sh\nexec python "$@"',
        "site/sitecustomize.py": "OWNER = 'the user'",
    }
    for folder in ("bin", "site", "detector"):
        (tmp_path / folder).mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "m.tflite").write_bytes(model_bytes(chain("NEG")))
    temporary = tmp_path_factory.mktemp("tmp")  # the fork server's socket needs a short path
    folders = {"PATH": tmp_path / "bin", "PYTHONPATH": tmp_path / "site", "TMPDIR": temporary}
    environment = os.environ | {variable: str(folder) for variable, folder in folders.items()}

    def run(*words):
        command = [sys.executable, "-m", "litekiln.cli", "exec", "--backends", "CpuRef", *words]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert not list(temporary.iterdir())
        return done

    return run


@pytest.mark.parametrize("app", [["app.py"], ["-m", "app"]], ids=["script", "module"])
def test_every_interpreter_gets_the_delegate_and_the_app_its_arguments(execute, app):
    words = ["--backends", "x", "-m", "--help", "--", "last"]
    done = execute(*app, *words)
    assert (done.returncode, done.stdout.splitlines()) == (7, ["DELEGATE", "DELEGATE", f"__main__ {words}"])


@pytest.mark.parametrize(
    "words",
    [
        "workers.py fork",
        "workers.py forkserver",
        "workers.py subprocess",
        "-m workers spawn",
        "detector spawn",
    ],
)
def test_children_get_the_delegate_and_its_options(execute, words):
    done = execute("--logging-severity", "info", *words.split())
    assert (done.returncode, done.stdout) == (0, "DELEGATE\n")
    assert "claimed 1 of 1" in done.stderr and "not used" not in done.stderr


def test_an_app_without_an_interpreter_gets_one_warning_and_keeps_its_sitecustomize(execute):
    done = execute("idle.py")
    assert (done.returncode, done.stdout) == (0, "the user\n")
    (warning,) = done.stderr.splitlines()
    assert "the delegate was not used" in warning


def test_the_apps_own_error_keeps_its_traceback(execute):
    done = execute("failing.py")
    assert done.returncode == 1 and 'failing.py", line 1' in done.stderr


@pytest.mark.parametrize("words", [[], ["-m"], ["missing.py"], ["-m", "missing"], ["wrapper"]], ids=str)
def test_a_missing_app_is_one_line(execute, words):
    done = execute(*words)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)

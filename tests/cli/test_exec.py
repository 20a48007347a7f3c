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


@pytest.fixture
def execute(tmp_path):
    files = {"app.py": APP, "neighbour.py": "", "failing.py": "open('missing')"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "m.tflite").write_bytes(model_bytes(chain("NEG")))
    command = [sys.executable, "-m", "litekiln.cli", "exec", "--backends", "CpuRef"]
    return lambda *words: subprocess.run([*command, *words], cwd=tmp_path, capture_output=True, text=True)


@pytest.mark.parametrize("app", [["app.py"], ["-m", "app"]], ids=["script", "module"])
def test_every_interpreter_gets_the_delegate_and_the_app_its_arguments(execute, app):
    words = ["--backends", "x", "-m", "--help", "--", "last"]
    done = execute(*app, *words)
    assert (done.returncode, done.stdout.splitlines()) == (7, ["DELEGATE", "DELEGATE", f"__main__ {words}"])


def test_the_apps_own_error_keeps_its_traceback(execute):
    done = execute("failing.py")
    assert done.returncode == 1 and 'failing.py", line 1' in done.stderr


@pytest.mark.parametrize("words", [[], ["-m"], ["missing.py"], ["-m", "missing"]], ids=str)
def test_a_missing_app_is_one_line(execute, words):
    done = execute(*words)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)

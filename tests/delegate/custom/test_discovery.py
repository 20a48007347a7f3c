import subprocess
import sys

import numpy as np
import pytest

from litekiln.graph.errors import InvalidArgumentError
from litekiln.graph.model import Operator
from litekiln.lowering import registry
from litekiln.options import parse_options
from tests.delegate.custom.support import VALUES, one_node, result_of
from tests.support import logged_warnings, model_bytes

pytestmark = pytest.mark.usefixtures("private_operators")

SOURCE = """
import litekiln

@litekiln.operator("Own")
def lower(build, x):
    return build.map(x.shape, lambda *at: x[at] + 1)
"""


def undefined_node():
    graph = one_node("NEG")
    graph.operators[0] = Operator("Own", (0,), (1,), is_custom=True)
    return graph


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package whose entry point for the operator is a module with the given source."""

    def install(source):
        (tmp_path / "own_operators.py").write_text(source)
        record = tmp_path / "own-1.dist-info"
        record.mkdir()
        (record / "METADATA").write_text("Name: own\nVersion: 1\n")
        (record / "entry_points.txt").write_text("[litekiln.operators]\nOwn = own_operators\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry._entry_points.cache_clear()

    yield install
    registry._entry_points.cache_clear()
    sys.modules.pop("own_operators", None)


def test_an_entry_point_defines_the_operator(install):
    install(SOURCE)
    np.testing.assert_array_equal(result_of(undefined_node()), VALUES + 1)
    assert parse_options({"exclude-operators": "own"}).exclude_operators == ("Own",)


@pytest.mark.parametrize(
    ("source", "message"), [("1 / 0", "cannot be loaded: ZeroDivisionError"), ("", "defines no operator")]
)
def test_a_broken_entry_point_is_explained(install, source, message):
    install(source)
    with logged_warnings() as warnings, pytest.raises(RuntimeError, match="unresolved custom op"):
        result_of(undefined_node())
    assert f"Own = own_operators {message}" in warnings[0]


def test_an_operator_file_is_run_afresh(tmp_path):
    file = tmp_path / "own.py"
    options = {"operator-files": str(file), "cache-dir": str(tmp_path / "cache")}
    for addend in (1, 2):
        file.write_text(SOURCE.replace("+ 1", f"+ {addend}"))
        np.testing.assert_array_equal(result_of(undefined_node(), "CpuAcc", options), VALUES + addend)
    file.write_text("def")
    with pytest.raises(InvalidArgumentError, match=r"operator file .*own.py: SyntaxError"):
        parse_options(options)


def test_nothing_is_imported_before_it_is_needed(tmp_path):
    (tmp_path / "model.tflite").write_bytes(model_bytes(one_node("NEG")))
    script = """
import sys, litekiln
path = litekiln.library_path()
assert "numpy" not in sys.modules
from ai_edge_litert.interpreter import Interpreter, load_delegate
delegate = load_delegate(path, {"backends": "CpuRef"})
Interpreter("model.tflite", experimental_delegates=[delegate]).allocate_tensors()
assert "litekiln.custom" not in sys.modules
assert not sys.modules["litekiln.lowering.registry"]._entry_points.cache_info().misses
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

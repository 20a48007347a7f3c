import json
from typing import NamedTuple

import pytest

from litekiln.cli.main import main
from tests.support import model_bytes


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def error(self):
        """The one line of a command that refused its input."""
        assert (self.code, self.out, self.err.count("\n")) == (2, "", 1), self
        return self.err


@pytest.fixture
def litekiln(tmp_path, monkeypatch, capsys):
    """Runs a command in a scratch folder. A graph or a model among its arguments is saved as a file."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        words = list(arguments)
        for position, word in enumerate(words):
            if not isinstance(word, str):
                words[position] = f"model{position}.tflite"
                (tmp_path / words[position]).write_bytes(model_bytes(word))
        try:
            code = main(words)
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run

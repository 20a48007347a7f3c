"""Writes the files that a command was asked for."""

from __future__ import annotations

from pathlib import Path

from litekiln.graph.errors import FileAccessError, InvalidArgumentError


def write_text(path: Path, text: str, model: Path) -> None:
    """It refuses to replace the model, which a slip in the order of the arguments would do."""
    if path.suffix.lower() == ".tflite" or (path.exists() and path.samefile(model)):
        raise InvalidArgumentError(f"{path} is the name of a model; choose another for this file")
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise FileAccessError(f"cannot write {path}: {error.strerror}") from error

"""Name the part of a model that an error comes from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from litekiln.graph.errors import LitekilnError, ParseError


def is_caused_by(error: BaseException | None, kind: type[Exception]) -> bool:
    return error is not None and (isinstance(error, kind) or is_caused_by(error.__cause__, kind))


def no_remedy(error: Exception, node: object = None) -> str:
    return ""


@contextmanager
def blaming(culprit: str, remedy: Callable[[Exception], str] = no_remedy) -> Iterator[None]:
    """Name the part of the model at fault. Operands of the wrong kind or count surface as built-in errors."""
    try:
        yield
    except LitekilnError as error:
        raise ParseError(f"{culprit}: {error}{remedy(error)}") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ParseError(f"{culprit} is malformed: {error}") from error

"""Every operator that litekiln runs: its own, and the custom ones that users define."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from litekiln.graph.errors import InvalidArgumentError, UnsupportedError
from litekiln.graph.model import Operator
from litekiln.graph.specs import SPECS, OperatorSpec, spec_of
from litekiln.lowering.node import Support
from litekiln.operators import FAMILIES

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "litekiln.operators"


class OperatorDefinition(NamedTuple):
    """What the operator is to a model, and how litekiln runs it."""

    spec: OperatorSpec
    support: Support


DEFINITIONS: dict[str, OperatorDefinition] = {}


def define(spec: OperatorSpec, support: Support) -> None:
    """Add an operator, or replace the one of that name. Readers, writers and parsers then know it too."""
    if spec.shapes is None and not support.finds_shapes:
        raise InvalidArgumentError(f"{spec.name} has a lowering, but no spec with a shape rule")
    SPECS[spec.name] = spec
    DEFINITIONS[spec.name] = OperatorDefinition(spec, support)


def definition_of(operator: Operator) -> OperatorDefinition:
    """The definition that lowers a node, or an UnsupportedError."""
    definition = find_custom(operator.code) if operator.is_custom else DEFINITIONS.get(operator.code)
    if definition is None and operator.is_custom:
        raise UnsupportedError(f"{operator.code!r} is not a custom operator that litekiln runs")
    if definition is None:
        raise UnsupportedError(f"{operator.code} is not an operator that litekiln runs")
    return definition


def find_custom(name: str) -> OperatorDefinition | None:
    """A custom operator's definition. If there is none yet, a package's entry point may give it."""
    if name not in DEFINITIONS and name in _entry_points():
        _load_entry_point(_entry_points()[name])
    definition = DEFINITIONS.get(name)
    return definition if definition and definition.spec.is_custom else None


def is_user_defined(operator: Operator) -> bool:
    """Whether a user has supplied the operator, even if by an entry point that does not load."""
    if operator.is_custom and operator.code in DEFINITIONS:
        return DEFINITIONS[operator.code].support.is_user_defined
    return operator.is_custom and operator.code in _entry_points()


def run_operator_file(path: Path) -> None:
    """Run a Python file for the operators that it defines. No bytecode is kept, so an edit always counts."""
    import runpy  # few processes need it, and every one would pay for it

    try:
        runpy.run_path(str(path))
    except Exception as error:
        raise InvalidArgumentError(
            f"cannot run the operator file {path}: {type(error).__name__}: {error}"
        ) from error


@functools.cache
def _entry_points() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points  # slow to import, and few models need it

    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def _load_entry_point(entry: EntryPoint) -> None:
    source = f"the entry point {entry.name} = {entry.value}"
    try:
        entry.load()
    except Exception as error:
        raise UnsupportedError(f"{source} cannot be loaded: {type(error).__name__}: {error}") from error
    if entry.name not in DEFINITIONS:
        raise UnsupportedError(f"{source} defines no operator of that name")


def _define_built_in_operators() -> None:
    for family in FAMILIES:
        for name, support in family.OPERATORS.items():
            define(spec_of(name), support)


_define_built_in_operators()

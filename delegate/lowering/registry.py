"""Every operator that litekiln runs: its own, and the custom ones that users define."""

from __future__ import annotations

from typing import NamedTuple

from litekiln.graph.errors import InvalidArgumentError, UnsupportedError
from litekiln.graph.model import Operator
from litekiln.graph.specs import SPECS, OperatorSpec, spec_of
from litekiln.lowering.node import Support
from litekiln.operators import FAMILIES


class OperatorDefinition(NamedTuple):
    """What the operator is to a model, and how litekiln runs it."""

    spec: OperatorSpec
    support: Support


DEFINITIONS: dict[str, OperatorDefinition] = {}


def define(spec: OperatorSpec, support: Support) -> None:
    """Add an operator, or replace the one of that name. Readers, writers and parsers then know it too."""
    if spec.shapes is None:
        raise InvalidArgumentError(f"{spec.name} has a lowering, but no spec with a shape rule")
    SPECS[spec.name] = spec
    DEFINITIONS[spec.name] = OperatorDefinition(spec, support)


def definition_of(operator: Operator) -> OperatorDefinition:
    """The definition that lowers a node, or an UnsupportedError."""
    definition = DEFINITIONS.get(operator.code)
    if operator.is_custom and not (definition and definition.spec.is_custom):
        raise UnsupportedError(f"{operator.code!r} is not a custom operator that litekiln runs")
    if definition is None:
        raise UnsupportedError(f"{operator.code} is not an operator that litekiln runs")
    return definition


def _define_built_in_operators() -> None:
    for family in FAMILIES:
        for name, support in family.OPERATORS.items():
            define(spec_of(name), support)


_define_built_in_operators()

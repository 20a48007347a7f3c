"""A small typed builder of OpenCL C. Its values are element expressions, indices included.

Each node is printed once in a scope, as a constant of its own. Subclasses say what a load reads.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from litekiln.graph.tensor import DType
from litekiln.kernels.ir.bounds import Bounds
from litekiln.kernels.ir.expression import (
    INT32,
    INT64,
    USES_VARIABLE,
    Expr,
    as_index,
    bitcast,
    node,
)
from litekiln.kernels.ir.operations import Op
from litekiln.opencl.device import Device
from litekiln.opencl.printer import literal, operation_text, value_type
from litekiln.opencl.soft_float import emulate, is_emulated


def named(name: str, dtype: DType = INT32, bounds: Bounds | None = None) -> Expr:
    """A value that the kernel has computed already: an axis with a name in place of a position."""
    return node(Op.AXIS, dtype, (), name, (0, 0) if dtype.is_float else bounds or dtype.limits, USES_VARIABLE)


@dataclass(frozen=True)
class Variable:
    """A value that changes, and so is no expression. `Code.read` gives its present value."""

    name: str
    dtype: DType


class Code(ABC):
    def __init__(self, device: Device) -> None:
        self.device = device
        self.lines: list[str] = []
        self._known: dict[Expr, str] = {}
        self._known_texts: dict[str, str] = {}
        self._depth = 1
        self._count = 0

    # Values

    def texts(self, roots: Sequence[Expr]) -> list[str]:
        """Compute `roots`, and return their names. Loads in one call may merge into vector loads."""
        self._plan_loads(roots)
        pending = list(reversed(roots))
        while pending:
            part = pending.pop()
            if part not in self._known:
                missing = [operand for operand in self._operands(part) if operand not in self._known]
                if missing:
                    pending += [part, *reversed(missing)]
                else:
                    self._known[part] = self._define(part)
        return [self._known[root] for root in roots]

    def text(self, root: Expr) -> str:
        return self.texts([root])[0]

    def let(self, value: Expr, bounds: Bounds) -> Expr:
        """An opaque copy of `value`, which the caller knows to be within `bounds` wherever it is used."""
        if value.dtype is INT32 and bounds[0] == bounds[1]:
            return as_index(bounds[0])
        return named(self.text(value), value.dtype, bounds)

    def computed(self, roots: Sequence[Expr]) -> list[Expr]:
        """Opaque copies of `roots`, so that many statements can share one batch of loads."""
        pairs = zip(roots, self.texts(roots), strict=True)
        return [root if root.is_constant else named(text, root.dtype, root.bounds) for root, text in pairs]

    def dot(self, left: Expr, right: Expr, total: Expr) -> Expr:
        """`total` plus the four products of the signed bytes of two 32-bit words."""
        assert self.device.dot
        names = dict(zip(("left", "right", "total"), self.texts([left, right, total]), strict=True))
        result = self._name("v")
        self._line(f"int {result}; " + self.device.dot.statement.format(result=result, **names))
        return named(result)

    def variable(self, initial: Expr) -> Variable:
        variable = Variable(self._name("a"), initial.dtype)
        self._line(f"{self._type(initial.dtype)} {variable.name} = {self.text(initial)};")
        return variable

    def read(self, variable: Variable) -> Expr:
        return named(self._constant(self._type(variable.dtype), variable.name), variable.dtype)

    def assign(self, variables: Sequence[Variable], values: Sequence[Expr]) -> None:
        assert [variable.dtype for variable in variables] == [value.dtype for value in values]
        for variable, text in zip(variables, self.texts(values), strict=True):
            self._line(f"{variable.name} = {text};")

    # Control flow

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        """A scope. What is computed inside is forgotten at its end, so a later load sees later stores."""
        self._line(f"{head} {{".lstrip())
        outer = self._known, self._known_texts
        self._known, self._known_texts = dict(self._known), dict(self._known_texts)
        self._depth += 1
        yield
        self._depth -= 1
        self._known, self._known_texts = outer
        self._line("}")

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        is_certain = condition.is_constant and condition.detail
        with self.block("" if is_certain else f"if ({self.text(condition)})"):
            yield

    @contextmanager
    def loop(self, stop: int, start: Expr | int = 0, stride: int = 1) -> Iterator[Expr]:
        """Run the block for each index of range(start, stop, stride)."""
        first = as_index(start)
        if first.bounds[1] < stop <= stride:
            with self.block():
                yield first
            return
        name = self._name("i")
        with self.block(f"for (uint {name} = {self.text(first)}; {name} < {stop}; {name} += {stride})"):
            yield named(self._constant("int", name), INT32, (0, max(stop - 1, 0)))

    def barrier(self, *spaces: str) -> None:
        self._line(f"barrier({' | '.join(f'CLK_{space.upper()}_MEM_FENCE' for space in spaces)});")

    # Printing

    def _line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def _name(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def _type(self, dtype: DType) -> str:
        return value_type(dtype, self.device)

    def _constant(self, type_name: str, text: str, qualifier: str = "const") -> str:
        name = self._name("v")
        self._line(f"{qualifier} {type_name} {name} = {text};")
        return name

    def _shared(self, type_name: str, text: str) -> str:
        """The name of a constant that holds `text`, which is computed only once in a scope."""
        if text not in self._known_texts:
            self._known_texts[text] = self._constant(type_name, text)
        return self._known_texts[text]

    def _operands(self, part: Expr) -> Sequence[Expr]:
        return [self._load_index(part)] if part.op is Op.LOAD else part.args

    def _define(self, part: Expr) -> str:
        if part.op is Op.CONSTANT:
            return literal(part.detail, part.dtype, self.device)
        if part.op is Op.AXIS:
            assert isinstance(part.detail, str), "an axis was left unbound"
            return part.detail
        operands = [self._known[operand] for operand in self._operands(part)]
        if part.op is Op.LOAD:
            return self._constant(self._type(part.dtype), self._load(part, operands[0]))
        if part.op is Op.CHECK:
            self._line(f"if (!{operands[0]}) {self._failure(part.detail)}")
            return operands[1]
        if is_emulated(part, self.device):
            return self.text(emulate(part, list(map(_emulation_operand, part.args, operands))))
        must_round = part.op is Op.MULTIPLY and part.dtype.is_float
        qualifier = "volatile" if must_round and not self.device.obeys_contraction_pragma else "const"
        return self._constant(self._type(part.dtype), operation_text(part, operands, self.device), qualifier)

    @abstractmethod
    def _plan_loads(self, roots: Sequence[Expr]) -> None:
        """Decide how each load of these expressions reaches memory."""

    @abstractmethod
    def _load_index(self, part: Expr) -> Expr:
        """The index that must be computed before a load."""

    @abstractmethod
    def _load(self, part: Expr, index: str) -> str:
        """The text of a load, given the name of its index."""

    @abstractmethod
    def _failure(self, message: str) -> str:
        """The statement that reports a failed check."""


def _emulation_operand(operand: Expr, name: str) -> Expr:
    if operand.dtype is DType.FLOAT64:
        return bitcast(operand, INT64) if operand.is_constant else named(name, INT64)
    return operand if operand.is_constant else named(name, operand.dtype, operand.bounds)

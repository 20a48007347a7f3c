"""Primitives as text, for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields

from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.control import blocks_of
from litekiln.kernels.ir.expression import Expr
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Fold, Primitive, Scan, Window
from litekiln.kernels.ir.traversal import walk

_INFIX = {
    Op.ADD: "+",
    Op.SUBTRACT: "-",
    Op.MULTIPLY: "*",
    Op.DIVIDE: "/",
    Op.FLOOR_DIVIDE: "//",
    Op.MODULO: "%",
    Op.SHIFT_LEFT: "<<",
    Op.SHIFT_RIGHT: ">>",
    Op.AND: "&",
    Op.OR: "|",
    Op.LESS: "<",
    Op.LESS_EQUAL: "<=",
    Op.EQUAL: "==",
}


class Printer:
    """Numbers buffers as it meets them. One printer gives a buffer the same name in every listing."""

    def __init__(self) -> None:
        self._names: dict[Buffer, str] = {}

    def name(self, buffer: Buffer) -> str:
        return self._names.setdefault(buffer, f"{'@' if buffer.is_constant else '%'}{len(self._names)}")

    def typed(self, buffer: Buffer) -> str:
        return f"{self.name(buffer)}: {buffer.dtype}{list(buffer.shape)}"

    def listing(self, primitives: Iterable[Primitive]) -> str:
        return "\n".join(line for primitive in primitives for line in self._lines(primitive))

    def _lines(self, primitive: Primitive) -> Iterator[str]:
        operands = [self.typed(buffer) for buffer in primitive.whole_reads]
        results = ", ".join(map(self.typed, primitive.writes))
        call = f"{type(primitive).__name__}({', '.join([*operands, *_settings(primitive)])})"
        yield f"{results} = {call}" + (f"  # nodes {list(primitive.origin)}" if primitive.origin else "")
        for name in primitive.expression_fields:
            if (root := getattr(primitive, name)) is not None:
                yield from (f"    {line}" for line in self._expression(name, root))
        if isinstance(primitive, Scan):
            yield from (f"    {line}" for line in self.listing(primitive.body).splitlines())
        for block in blocks_of(primitive):
            yield from (f"    {line}" for line in self.listing(block.primitives).splitlines())
            yield f"    give {', '.join(map(self.name, block.results))}"

    def _expression(self, name: str, root: Expr) -> Iterator[str]:
        """A node that is used twice gets a line of its own, so the text grows no faster than the graph."""
        nodes = walk(root)
        uses = Counter(arg for part in nodes for arg in part.args)
        texts: dict[Expr, str] = {}
        shared = 0
        for part in nodes:
            texts[part] = self._text(part, [texts[arg] for arg in part.args])
            if uses[part] > 1 and part.args:
                yield f"t{shared} = {texts[part]}"
                texts[part] = f"t{shared}"
                shared += 1
        yield f"{name} = {texts[root]}"

    def _text(self, part: Expr, args: list[str]) -> str:
        if part.op in (Op.CONSTANT, Op.AXIS):
            return repr(part)
        if part.op is Op.SIZE:
            return f"({part.detail})"
        if part.op is Op.LOAD:
            return f"{self.name(part.detail)}[{', '.join(args)}]"
        if part.op in _INFIX:
            return f"({args[0]} {_INFIX[part.op]} {args[1]})"
        name = str(part.dtype) if part.op is Op.CAST else part.op.value
        return f"{name}({', '.join(args)})" if args else name


def _settings(primitive: Primitive) -> Iterator[str]:
    """The plain fields that differ from their defaults."""
    for field in fields(primitive):
        value = getattr(primitive, field.name)
        if isinstance(value, Fold):
            yield value.value
        elif isinstance(value, Window):
            yield from (
                f"{name}={pair}" for name, pair in vars(value).items() if pair != getattr(Window, name)
            )
        elif field.name == "extents" or (isinstance(value, int) and value != field.default):
            yield f"{field.name}={value}"

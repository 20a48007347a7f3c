"""Walking and rewriting expressions, without recursion: fused chains get deep."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Mapping, Sequence

from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr, check, load, node, operation
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.requantize import requantize


def walk(*roots: Expr, known: Container[Expr] = ()) -> list[Expr]:
    """Each node once, operands first. Nodes in `known` are neither listed nor entered."""
    if known:
        return _search(roots, known)
    order: list[Expr] = []
    for root in roots:
        if root.below is None:
            root.below = _search(root.args, ())
        order += root.below
        order.append(root)
    return order if len(roots) == 1 else list(dict.fromkeys(order))


def _search(roots: Sequence[Expr], known: Container[Expr]) -> list[Expr]:
    order: list[Expr] = []
    seen: set[Expr] = set()
    path: list[Expr] = []  # the nodes that have been entered, and not yet left
    unvisited = [iter(roots)]  # the roots, and then the operands of each node of the path
    while True:
        for part in unvisited[-1]:
            if part in seen or part in known:
                continue
            seen.add(part)
            if part.args:
                path.append(part)
                unvisited.append(iter(part.args))
                break
            order.append(part)
        else:
            if not path:
                return order
            unvisited.pop()
            order.append(path.pop())


def loads(*roots: Expr) -> list[Expr]:
    return [part for part in walk(*roots) if part.has_load and part.op is Op.LOAD]


def buffers_read(*roots: Expr) -> list[Buffer]:
    return list(dict.fromkeys(part.detail for part in loads(*roots)))


def with_args(original: Expr, args: tuple[Expr, ...]) -> Expr:
    if args == original.args:
        return original
    if original.op is Op.LOAD:
        return load(original.detail, args)
    if original.op is Op.CHECK:
        return check(args[0], args[1], original.detail)
    if original.op is Op.REQUANTIZE:
        return requantize(args[0], original.detail, args[1])
    if original.op is Op.BITCAST and not args[0].is_constant:  # its maker may have proved a range
        return node(Op.BITCAST, original.dtype, args, None, original.bounds)
    return operation(original.op, original.dtype, args)


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Pass each node through `rule`, once its operands have been."""
    results: dict[Expr, Expr] = {}
    for part in walk(root):
        results[part] = rule(with_args(part, tuple([results[arg] for arg in part.args])))
    return results[root]


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Replace nodes all at once; the replacements themselves are left as they are."""
    results = dict(replacements)
    # A node's `uses` has every bit of its operands', so most nodes show at once that they hold none of these.
    wanted = functools.reduce(operator.or_, (old.uses or -1 for old in replacements), 0)
    are_leaves = not any(old.args for old in replacements)
    for part in walk(root, known=() if are_leaves else replacements):
        if part.args and (wanted < 0 or part.uses & wanted):
            results[part] = with_args(part, tuple([results.get(arg, arg) for arg in part.args]))
    return results.get(root, root)


def at_indices(root: Expr, indices: Sequence[Expr]) -> Expr:
    """`root` with each axis replaced by the index at its position."""
    return substitute(root, {part: indices[part.detail] for part in walk(root) if part.op is Op.AXIS})


def with_total(epilogue: Expr, value: Expr) -> Expr:
    return substitute(epilogue, {part: value for part in walk(epilogue) if part.op is Op.TOTAL})

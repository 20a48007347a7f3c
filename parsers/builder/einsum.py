"""Einstein summation, as transposes, sums and matrix products."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from litekiln.graph.shapes.operands import check
from litekiln.parsers.builder.arithmetic import reduce
from litekiln.parsers.builder.extents import product
from litekiln.parsers.builder.indexing import positions_along
from litekiln.parsers.builder.layers import matmul
from litekiln.parsers.builder.movement import reshape, transpose
from litekiln.parsers.builder.value import Value, apply


class _Term(NamedTuple):
    value: Value
    labels: list[str]  # of its axes; those under an ellipsis are numbered from the back

    def ordered(self, labels: Sequence[str]) -> Value:
        return transpose(self.value, [self.labels.index(label) for label in labels])


def _labels(subscripts: str, covered: int) -> list[str]:
    head, ellipsis, tail = subscripts.partition("...")
    check(all(letter.isalpha() for letter in head + tail), f"{subscripts!r} are not subscripts")
    return [*head, *(map(str, range(-covered, 0)) if ellipsis else ()), *tail]


def einsum(equation: str, values: Sequence[Value]) -> Value:
    sources, arrow, target = equation.replace(" ", "").partition("->")
    check(sources.count(",") + 1 == len(values), f"{equation!r} does not suit {len(values)} inputs")
    terms = []
    for subscripts, value in zip(sources.split(","), values, strict=True):
        terms.append(_Term(value, _labels(subscripts, value.rank - len(subscripts.replace("...", "")))))
        check(len(terms[-1].labels) == value.rank, f"{subscripts!r} does not suit shape {value.shape}")
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        target = "..." + "".join(sorted(label for label in counts if label.isalpha() and counts[label] == 1))
    wanted = _labels(target, sum(not label.isalpha() for label in counts))
    check(set(wanted) <= set(counts), f"the output of {equation!r} has a subscript that no input has")
    result, *rest = map(_diagonal, terms)
    while rest:
        following, *rest = rest
        result = _product(result, following, {*wanted, *[label for term in rest for label in term.labels]})
    return _summed(result, set(wanted)).ordered(wanted)


def _diagonal(term: _Term) -> _Term:
    """The term with each repeated label only once."""
    value, labels = term.value, list(term.labels)
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) != axis:
            is_on_diagonal = apply("EQUAL", positions_along(value, first), positions_along(value, axis))
            value = reduce("SUM", apply("SELECT_V2", is_on_diagonal, value, value.like(0)), [axis], False)
            del labels[axis]
    return _Term(value, labels)


def _summed(term: _Term, kept: set[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    return _Term(reduce("SUM", term.value, axes, False), [label for label in term.labels if label in kept])


def _product(left: _Term, right: _Term, kept: set[str]) -> _Term:
    left, right = _summed(left, kept.union(right.labels)), _summed(right, kept.union(left.labels))
    batch = [label for label in left.labels if label in right.labels and label in kept]
    inner = [label for label in left.labels if label not in kept]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    first, second = left.ordered(batch + rows + inner), right.ordered(batch + inner + columns)
    row_shape = first.shape[len(batch) : len(batch + rows)]
    column_shape = second.shape[len(batch + inner) :]
    first = reshape(
        first, (*first.shape[: len(batch)], product(row_shape), product(first.shape[len(batch + rows) :]))
    )
    depth = product(second.shape[len(batch) : len(batch + inner)])
    second = reshape(second, (*second.shape[: len(batch)], depth, product(column_shape)))
    result = matmul(first, second) if inner else first * second
    return _Term(reshape(result, (*result.shape[:-2], *row_shape, *column_shape)), batch + rows + columns)

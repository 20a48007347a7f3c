"""Turn the drafts of a model into its subgraphs."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from litekiln.graph.errors import LayerValidationError
from litekiln.graph.model import Graph, Operator
from litekiln.graph.pruning import live_operators, prune
from litekiln.parsers.builder.draft import Draft, Family
from litekiln.parsers.builder.extents import (
    Assignment,
    Extent,
    FreeAxisError,
    Unknown,
    sole_unknown,
    with_placeholders,
)
from litekiln.parsers.builder.fusion import OUTPUT_AXIS, fuse
from litekiln.parsers.builder.infinities import keep_infinities
from litekiln.parsers.builder.integer_form import use_integer_operators

Sizes = dict[Unknown, int]  # of the free axes

_TRIAL_SIZES = (*[2**power for power in range(17)], 224, *range(3, 1024))


def finish(main: Draft) -> list[Graph]:
    drafts = _called_drafts(main)
    for draft in drafts:
        keep_infinities(draft)
        fuse(draft)
        use_integer_operators(draft)
        if draft.family.has_halves:
            _store_halves(draft)
    assignment = _stated_sizes(main)
    numbers = {draft.number: place for place, draft in enumerate(drafts)}
    for draft in drafts:
        _state_shapes(draft, assignment)
        _renumber_calls(draft.builder.graph, numbers)
    graphs = [prune(draft.builder.graph) for draft in drafts]
    for draft in main.family.drafts:  # their cycles would keep the weights until a collection
        draft.builder.graph.tensors.clear()
    return graphs


def _store_halves(draft: Draft) -> None:
    """Store each layer's weights in float16 if that holds them exactly, as TfLite's own converter would."""
    graph, narrowing = draft.builder.graph, []
    for index in sorted({item.inputs[1] for item in live_operators(graph) if item.code in OUTPUT_AXIS}):
        reals = graph.tensors[index].data
        if (
            reals is not None
            and reals.dtype == np.float32
            and np.array_equal(halves := reals.astype(np.float16), reals)
        ):
            narrowing.append(Operator("DEQUANTIZE", (draft.builder.constant(halves),), (index,)))
            graph.tensors[index] = replace(graph.tensors[index], data=None)
    graph.operators[:0] = narrowing


def _called_drafts(main: Draft) -> list[Draft]:
    """The main draft, and those that it needs. Others were only tried, or give nothing that is used."""
    drafts = [main]
    for draft in drafts:
        for operator in live_operators(draft.builder.graph):
            called = [number for name, number in operator.options.items() if name.endswith("subgraph_index")]
            drafts += [main.family.drafts[number] for number in called]
    return drafts


def _renumber_calls(graph: Graph, numbers: dict[int, int]) -> None:
    graph.operators = [
        replace(
            operator,
            options={
                name: numbers[value] if name.endswith("subgraph_index") else value
                for name, value in operator.options.items()
            },
        )
        for operator in live_operators(graph)
    ]


def _stated_sizes(main: Draft) -> Assignment:
    """Small sizes at which the model is valid, since TfLite prepares it before any resize."""
    shapes = [shape for draft in _called_drafts(main) for shape in draft.free_shapes.values()]
    lengths: set[Extent] = {extent for shape in shapes for extent in shape if not isinstance(extent, int)}
    inputs = [main.shape(index) for index in main.builder.graph.inputs]
    axes = [(axis, sole_unknown(extent)) for shape in inputs for axis, extent in enumerate(shape)]
    for shortest, keeps_batch, size in itertools.product((1, 0), (True, False), _TRIAL_SIZES):
        is_valid = partial(_is_valid, main.family, lengths, shortest)
        sizes = {unknown: 1 if keeps_batch and not axis else size for axis, unknown in axes if unknown}
        if is_valid(sizes):
            return Assignment(_shrunk(sizes, is_valid))
    raise FreeAxisError("no sizes were found for the free axes at which the model's shapes agree")


def _shrunk(sizes: Sizes, is_valid: Callable[[Sizes], bool]) -> Sizes:
    """The sizes with 1 for each that needs no more."""
    for unknown in list(sizes):
        if sizes[unknown] > 1 and is_valid(smaller := sizes | {unknown: 1}):
            sizes = smaller
    return sizes


def _is_valid(family: Family, lengths: set[Extent], shortest: int, sizes: Sizes) -> bool:
    assignment = Assignment(sizes)

    def at_least(extents: set[Extent], bound: int) -> bool:
        return all(value is None or value >= bound for value in map(assignment, extents))

    try:
        are_long_enough = at_least(lengths, shortest) and at_least(family.naturals, 0)
        return are_long_enough and not any(map(assignment, family.zeros))
    except (LayerValidationError, ZeroDivisionError):
        return False


def _state_shapes(draft: Draft, assignment: Assignment) -> None:
    tensors = draft.builder.graph.tensors
    for index, extents in draft.free_shapes.items():
        shape = tuple(1 if size is None else size for size in map(assignment, extents))
        info = replace(tensors[index].info, shape=shape)
        tensors[index] = replace(tensors[index], info=info, signature=with_placeholders(extents, -1))

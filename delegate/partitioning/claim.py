"""Decides which nodes of a subgraph litekiln takes, and keeps the reason for each that it leaves."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from litekiln.graph.errors import LayerValidationError, UnsupportedError
from litekiln.graph.model import ABSENT, Graph, Operator
from litekiln.graph.tensor import Shape
from litekiln.kernels.ir.costs import bytes_moved, multiplies
from litekiln.lowering.graph_lowering import Lowering
from litekiln.lowering.limits import MAX_NODES, UNSTEADY_SHAPE
from litekiln.lowering.registry import DEFINITIONS, is_user_defined
from litekiln.options import Options
from litekiln.partitioning.resize_trials import fail_when_resized

# Stand-ins for the free axes of a model whose stored shapes are placeholders at which it cannot run.
TRIAL_SIZES = (256, 4096)

# A rough model of TfLite's own time, in nanoseconds. A fragment must take longer there than its boundary
# costs: splitting XNNPACK's partition in two or, on a back end with no general programs, compiling again
# whenever the data gives it a new shape.
NODE_COST = 100
MULTIPLY_COST = 0.02
BYTE_COST = 0.05
BOUNDARY_COST = 1_000
RECOMPILING_COST = 100_000

_NEED_STEADY_SHAPES = ("ASSIGN_VARIABLE", "IF", "WHILE")
_EXCLUDED = "an option excludes it"

_logger = logging.getLogger("litekiln")


@dataclass(frozen=True)
class Fragment:
    """Nodes that TfLite runs as one, with the tensors that cross their boundary."""

    nodes: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Subgraph:
    graph: Graph  # an operator's position is TfLite's index for the node
    order: Sequence[int]  # the nodes on offer, as they run
    unreadable: Mapping[int, str]  # why a node's options could not be decoded

    @cached_property
    def positions(self) -> dict[int, int]:
        return {node: position for position, node in enumerate(self.order)}

    @cached_property
    def writers(self) -> dict[int, int]:
        operators = self.graph.operators
        return {tensor: node for node in self.order for tensor in operators[node].outputs if tensor != ABSENT}

    @cached_property
    def readers(self) -> defaultdict[int, list[int]]:
        readers = defaultdict(list)
        for node in self.order:
            for tensor in dict.fromkeys(self.graph.operators[node].inputs):
                readers[tensor].append(node)
        return readers


@dataclass(eq=False)
class Claim:
    subgraph: Subgraph
    refusals: dict[int, str] = field(default_factory=dict)
    # Tensors computed from the file's constants alone. Each partition folds those that it reads for itself.
    static: set[int] = field(default_factory=set)
    # Tensors computed from shapes and constants. They cross partitions while TfLite prepares them.
    shape_values: set[int] = field(default_factory=set)
    # Tensors whose shapes the data may decide.
    unpredictable: set[int] = field(default_factory=set)
    costs: dict[int, float] = field(default_factory=dict)
    has_impossible_shapes: bool = False
    trial_shapes: Mapping[int, Shape] = field(default_factory=dict)  # of the inputs, if not the file's
    lowering: Lowering | None = None  # of the whole subgraph, if it can serve for the first compilation

    @property
    def graph(self) -> Graph:
        return self.subgraph.graph

    @property
    def nodes(self) -> list[int]:
        return [node for node in self.subgraph.order if node not in self.refusals]

    def is_static(self, node: int) -> bool:
        return not self.static.isdisjoint(self.graph.operators[node].outputs)


def decide(
    subgraph: Subgraph,
    options: Options,
    preview: Callable[[Sequence[int]], list[Fragment]],
    compiles_each_shape: bool,
) -> Claim:
    if reason := _reason_to_claim_nothing(subgraph):
        return Claim(subgraph, dict.fromkeys(subgraph.order, reason))
    find_ends(subgraph.graph, preview(subgraph.order))
    claim = _try_nodes(subgraph, options, {})
    for size in TRIAL_SIZES:
        if claim.has_impossible_shapes and (shapes := _trial_shapes(subgraph.graph, size)):
            claim = min(claim, _try_nodes(subgraph, options, shapes), key=lambda tried: len(tried.refusals))
    _leave_unsteady_shapes(claim, options)
    if claim.refusals:
        claim.lowering = None
        _leave_shared_variables(claim)
        is_strict = options.disable_tflite_runtime_fallback or options.claim_small_fragments
        if not is_strict and not _trial_shapes(subgraph.graph, 1):  # placeholder sizes say nothing of costs
            _leave_small_fragments(
                claim, preview([n for n in claim.nodes if not claim.is_static(n)]), compiles_each_shape
            )
        _leave_shared_constants(claim)
        _warn_of_refused_user_operators(claim)
    return claim


def _leave_unsteady_shapes(claim: Claim, options: Options) -> None:
    """Refuse the loops, branches and variables whose shapes may agree only at the file's sizes."""
    graph = claim.graph
    rigid = [node for node in claim.nodes if graph.operators[node].code in _NEED_STEADY_SHAPES]
    if not rigid:
        return
    for node in rigid:
        if not claim.unpredictable.isdisjoint(graph.operators[node].inputs):
            claim.refusals[node] = "the data decides the shape of an input"
    for shapes in filter(None, (_trial_shapes(graph, TRIAL_SIZES[0]), _larger_batch(graph))):
        reasons = _try_nodes(claim.subgraph, options, shapes).refusals
        claim.refusals |= {node: reasons[node] for node in rigid if UNSTEADY_SHAPE in reasons.get(node, "")}
    claim.refusals |= fail_when_resized(graph, claim.subgraph.order, set(claim.nodes))


def _larger_batch(graph: Graph) -> dict[int, Shape]:
    shapes = {}
    for index in graph.inputs:
        stored, signature = graph.tensors[index].info.shape, graph.tensors[index].signature or ()
        if len(stored) > 1 and signature[:1] == (-1,):
            shapes[index] = (stored[0] + 1, *stored[1:])
    return shapes


def _is_excluded(node: int, operator: Operator, options: Options) -> bool:
    """Whether an option names the node, or one in a subgraph that it calls."""
    inner = (pair for graph in operator.subgraphs for pair in enumerate(graph.operators))
    is_named = node in options.exclude_nodes or operator.code in options.exclude_operators
    return is_named or any(_is_excluded(*pair, options) for pair in inner)


def _warn_of_refused_user_operators(claim: Claim) -> None:
    """TfLite is about to fail on such a node, and will say only that its operator is unresolved."""
    for node, reason in claim.refusals.items():
        operator = claim.graph.operators[node]
        if reason != _EXCLUDED and is_user_defined(operator):
            _logger.warning("node %d (%r) stays with TfLite: %s", node, operator.code, reason)


def _reason_to_claim_nothing(subgraph: Subgraph) -> str:
    if len(subgraph.order) > MAX_NODES:
        return f"the graph is over the limit of {MAX_NODES} nodes"
    tensors = subgraph.graph.tensors
    used = set[int]()
    for node in subgraph.order:
        operator = subgraph.graph.operators[node]
        used.update(operator.inputs)
        for tensor in operator.outputs:
            if tensor == ABSENT:
                continue
            if tensor in used or tensors[tensor].data is not None or tensors[tensor].is_variable:
                return f"node {node} overwrites tensor {tensor}, so results depend on the order of the nodes"
            used.add(tensor)
    return ""


def find_ends(graph: Graph, whole: Sequence[Fragment]) -> None:
    """Set the graph's inputs and outputs, which TfLite tells only as the boundary of all its nodes."""
    graph.outputs = [index for fragment in whole for index in fragment.outputs]
    read = {index for fragment in whole for index in fragment.inputs} - {ABSENT, *graph.outputs}
    graph.inputs = [
        i for i in sorted(read) if graph.tensors[i].data is None and not graph.tensors[i].is_variable
    ]


def _trial_shapes(graph: Graph, size: int) -> dict[int, Shape]:
    """The inputs that have a free axis other than the batch, with `size` along it."""
    shapes = {}
    for index in graph.inputs:
        stored = graph.tensors[index].info.shape
        signature = graph.tensors[index].signature or ()
        free = [axis for axis, extent in enumerate(signature) if extent < 0 and (axis or len(stored) == 1)]
        if free:
            shapes[index] = tuple(size if axis in free else extent for axis, extent in enumerate(stored))
    return shapes


def _try_nodes(subgraph: Subgraph, options: Options, shapes: Mapping[int, Shape]) -> Claim:
    """Lower each node at these input shapes. Those that can be lowered are supported."""
    lowering = Lowering(subgraph.graph, shapes)
    claim = Claim(subgraph, trial_shapes=shapes, lowering=None if shapes else lowering)

    def free_axes(tensor: int) -> int:
        return (subgraph.graph.tensors[tensor].signature or ()).count(-1)

    free_in_inputs = max(map(free_axes, subgraph.graph.inputs), default=0)
    for node in subgraph.order:
        operator = subgraph.graph.operators[node]
        first = len(lowering.primitives)
        reason, is_shaped = _lower(claim, lowering, node)
        if not is_shaped or not claim.unpredictable.isdisjoint(operator.inputs):
            claim.unpredictable.update(i for i in operator.outputs if free_axes(i) > free_in_inputs)
        if reason:
            claim.refusals[node] = reason
            continue
        if _is_excluded(node, operator, options):
            claim.refusals[node] = _EXCLUDED
        claim.costs[node] = NODE_COST + sum(
            MULTIPLY_COST * multiplies(primitive) + BYTE_COST * bytes_moved(primitive)
            for primitive in lowering.primitives[first:]
        )
        if all(lowering.buffer(tensor).is_constant for tensor in operator.outputs):
            _note_constants(claim, lowering, operator, is_claimed=node not in claim.refusals)
    return claim


def _lower(claim: Claim, lowering: Lowering, node: int) -> tuple[str, bool]:
    """The reason to refuse the node, if any, and whether its outputs' shapes are known."""
    if node in claim.subgraph.unreadable:
        return claim.subgraph.unreadable[node], False
    try:
        lowering.add(node)
    except UnsupportedError as error:
        return str(error), lowering.pass_over(node)
    except LayerValidationError as error:
        claim.has_impossible_shapes = True
        return str(error), False
    except Exception as error:
        _logger.warning("node %d stays with TfLite, because of a fault in litekiln", node, exc_info=True)
        return f"litekiln failed on it: {error!r}", False
    return "", True


def _note_constants(claim: Claim, lowering: Lowering, operator: Operator, is_claimed: bool) -> None:
    """Sort a node's constant outputs. Readers may rely only on those that are constant in every partition."""
    tensors = claim.graph.tensors
    varying = {i for i in operator.inputs if i != ABSENT and tensors[i].data is None} - claim.static
    if not varying and not operator.is_custom:  # a static node may be left to TfLite, which needs a kernel
        claim.static.update(operator.outputs)
    elif is_claimed and (operator.code in ("SHAPE", "RANK") or varying <= claim.shape_values):
        claim.shape_values.update(operator.outputs)
    else:
        claim.lowering = None
        for tensor in operator.outputs:
            lowering.forget(tensor)


def _leave_shared_variables(claim: Claim) -> None:
    """Refuse nodes that share a variable: TfLite orders partitions without seeing who updates one."""
    for node in claim.nodes:
        operator = claim.graph.operators[node]
        variables = [i for i in operator.inputs if i != ABSENT and claim.graph.tensors[i].is_variable]
        is_shared = any(len(claim.subgraph.readers[tensor]) > 1 for tensor in variables)
        if is_shared and claim.shape_values.isdisjoint(operator.outputs):
            claim.refusals[node] = "it shares a variable with other nodes, in a graph that is split"


def _leave_small_fragments(claim: Claim, fragments: Sequence[Fragment], compiles_each_shape: bool) -> None:
    subgraph = claim.subgraph
    left = set(claim.refusals)
    # Beside these, XNNPACK may run a fragment with no boundary. Beside the others, claiming costs no time.
    joinable = {node for node in left if claim.graph.operators[node].code in DEFINITIONS}
    for fragment in fragments:
        if any(claim.graph.operators[node].is_custom for node in fragment.nodes):
            continue  # TfLite may have no kernel for it
        if any(claim.graph.operators[node].code in _NEED_STEADY_SHAPES for node in fragment.nodes):
            continue  # in TfLite, these would keep boundaries of their own
        before = {subgraph.writers.get(tensor) for tensor in fragment.inputs} & left
        if not before or not claim.shape_values.isdisjoint(fragment.outputs):
            continue
        after = {reader for tensor in fragment.outputs for reader in subgraph.readers[tensor]} & left
        cost = sum(claim.costs[node] for node in fragment.nodes)
        recompiles = compiles_each_shape and not claim.unpredictable.isdisjoint(fragment.inputs)
        if recompiles and cost < RECOMPILING_COST:
            reason = "its fragment is too small to pay for compiling each shape that the data gives it"
        elif cost < BOUNDARY_COST and after and not joinable.isdisjoint(before | after):
            reason = "its fragment is too small to pay for its boundary"
        else:
            continue
        claim.refusals.update(dict.fromkeys(fragment.nodes, reason))


def _leave_shared_constants(claim: Claim) -> None:
    """Refuse nodes whose constants TfLite reads: XNNPACK takes no weights from another delegate."""
    for node in reversed(claim.nodes):
        outputs = claim.graph.operators[node].outputs
        readers = (reader for tensor in outputs for reader in claim.subgraph.readers[tensor])
        if claim.is_static(node) and any(reader in claim.refusals for reader in readers):
            claim.refusals[node] = "a node that stays with TfLite reads the constant that it gives"

"""How a dense layer's weights are stored. That follows from the tensor and the target, never from a shape."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from litekiln.graph.integers import ceil_divide
from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.contraction.choose_tile import choose_panel
from litekiln.kernels.cpu.contraction.units import Filter, TapOrder, Units, find_units
from litekiln.kernels.cpu.planning.operands import PackedContract, dot_for
from litekiln.kernels.cpu.targets.microkernels import Microkernel, SpreadMicrokernel
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.ir.primitives import Contract

# Float weights this large leave the second-level cache, so halving them pays for widening them again.
_FEWEST_HALVED_BYTES = 2**18
_MOST_SPREAD_VECTORS = 6  # of one pixel in a round
# A thin last plane gets a pass of its own if it is a fair share of the planes, and has work to spread.
_MOST_PLANES_WITH_TAIL = 6
_FEWEST_TAIL_UNITS = 24


@dataclass(frozen=True)
class WeightFormat:
    """Weights lie as [panel][round][what the microkernel reads]. A panel is a few planes of channels."""

    microkernel: Microkernel  # it sets the weights' width, and their order within a round
    filter: Filter
    order: TapOrder
    span: int
    planes: range
    panel: int = 1

    @cached_property
    def groups(self) -> list[Units]:
        """The units of each group of channels."""
        return _units_by_group(self.filter, self.microkernel, self.order)

    @property
    def planes_per_group(self) -> int:
        return len(self.planes) // self.filter.groups

    @property
    def panels_per_group(self) -> int:
        return ceil_divide(self.planes_per_group, self.panel)

    def panel_of(self, plane: int) -> int:
        group, own = divmod(plane - self.planes.start, self.planes_per_group)
        return group * self.panels_per_group + own // self.panel

    @property
    def unit_count(self) -> int:
        return max(map(len, self.groups))


def choose_formats(contract: Contract, target: Target) -> list[WeightFormat]:
    """Formats that cover the layer's planes between them."""
    plain = plain_format(contract, target)
    if isinstance(contract, PackedContract):
        return [plain]
    return [
        replace(part, panel=choose_panel(part.microkernel, part.planes_per_group, part.unit_count))
        for part in _specialised(plain, contract.output.shape[3])
    ]


def _specialised(plain: WeightFormat, channels: int) -> list[WeightFormat]:
    if plain.filter.groups > 1:
        return [plain]
    last, tail = plain.planes[-1], channels % plain.microkernel.target.lanes
    if last == 0:
        return [_spread(plain, channels) or _sharing_inputs(plain)]
    is_worth_a_pass = tail and last < _MOST_PLANES_WITH_TAIL and plain.unit_count >= _FEWEST_TAIL_UNITS
    if is_worth_a_pass and (spread := _spread(replace(plain, planes=range(last, last + 1)), tail)):
        return [_sharing_inputs(replace(plain, planes=range(last))), spread]
    return [plain]


def plain_format(contract: Contract, target: Target) -> WeightFormat:
    """Panels of one whole plane, for the target's fastest microkernel whose rounds are all alike."""
    dot, filter_ = dot_for(contract, target), Filter.of(contract)
    order = TapOrder.CHANNELS_LAST if isinstance(contract, PackedContract) else TapOrder.BY_PLANE
    microkernel, span = next(
        (microkernel, span)
        for microkernel in target.microkernels
        if microkernel.dot is dot
        for span in microkernel.spans
        if _are_rounds_alike(_units_by_group(filter_, microkernel, order), span)
    )
    if order is TapOrder.BY_PLANE and _gains_by_halves(contract.weights.value, target):
        microkernel = replace(microkernel, stores_halves=True)
    planes = range(ceil_divide(contract.output.shape[3], target.lanes))
    return WeightFormat(microkernel, filter_, order, span, planes)


def _units_by_group(filter_: Filter, microkernel: Microkernel, order: TapOrder) -> list[Units]:
    lanes, depth = microkernel.target.lanes, microkernel.dot.depth
    return [find_units(filter_, lanes, depth, order, group) for group in range(filter_.groups)]


def _are_rounds_alike(groups: list[Units], span: int) -> bool:
    patterns = {units.pattern(span) for units in groups}
    return len(patterns) == 1 and None not in patterns


def _gains_by_halves(weights: Array, target: Target) -> bool:
    """Weights that the model stored as float16 lose nothing by staying so."""
    if weights.dtype.kind != "f" or weights.nbytes < _FEWEST_HALVED_BYTES or not target.converts_halves:
        return False
    with np.errstate(over="ignore"):
        samples = (weights[0, :1], weights)  # the first nearly always settles it
        return all((part.astype(np.float16) == part).all() for part in samples)


def _sharing_inputs(plain: WeightFormat) -> WeightFormat:
    """With one plane, each broadcast serves one product, unless a round holds a whole row of the filter."""
    columns = plain.filter.taps[1]
    if len(plain.planes) > 1 or columns == 1 or not plain.microkernel.broadcasts:
        return plain
    shared = replace(plain, order=TapOrder.COLUMNS_LAST, span=columns)
    is_whole = plain.filter.channels % plain.microkernel.dot.depth == 0
    return shared if is_whole and _are_rounds_alike(shared.groups, columns) else plain


def _spread(plain: WeightFormat, channels: int) -> WeightFormat | None:
    """The format that fills a thin plane's spare lanes with further inputs, if that saves instructions."""
    microkernel, (units,) = plain.microkernel, plain.groups
    target, dot = microkernel.target, microkernel.dot
    if not microkernel.can_spread or dot.depth * dot.inputs.size != 4:
        return None
    # A filter bank on a raw signal nearly cancels, and a logarithm often follows, so it keeps TfLite's order.
    if dot.inputs.is_float and plain.filter.channels == 1:
        return None
    choices = [
        (ways, span)
        for ways in (2, 4, 8, 16)
        if ways * channels <= target.lanes
        for span in range(2, _MOST_SPREAD_VECTORS * ways + 1)
        if units.pattern(span) == tuple(range(0, span * dot.depth, dot.depth))
    ]
    costs = {choice: _spread_instructions(microkernel, len(units), *choice) for choice in choices}
    if not costs or min(costs.values()) >= len(units) + 1:
        return None
    ways, span = min(costs, key=costs.__getitem__)
    return replace(plain, microkernel=SpreadMicrokernel(target, dot, ways=ways), span=span)


def _spread_instructions(plain: Microkernel, unit_count: int, ways: int, span: int) -> float:
    """For one pixel. Without spreading, it takes one for each unit and one to start."""
    each = 1 if plain.broadcasts else 2  # inputs that were picked by lane now need a load of their own
    loop_overhead, code_size = 0.1, 0.05 * span  # these only settle ties
    adding_up = 3 * (1 - 1 / ways)  # two shuffles and an addition for each pair of vectors
    return unit_count / span * (ceil_divide(span, ways) * each + loop_overhead) + adding_up + code_size

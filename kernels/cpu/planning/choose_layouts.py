"""Chooses each buffer's layout. Every kernel reads and writes either, so this only affects speed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from litekiln.graph.extents import exact_quotient, is_fixed, same, typical
from litekiln.kernels.cpu.planning.layout import Halo, Planes
from litekiln.kernels.cpu.planning.operands import halo_for, is_free_product
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr, axes, linear_form
from litekiln.kernels.ir.primitives import Contract, Map, Primitive, Reduce, Scatter
from litekiln.kernels.ir.traversal import loads
from litekiln.kernels.passes.plan import Plan
from litekiln.kernels.passes.slices import is_contiguous

_WIDEST_CHANNEL_ALIGNMENT = 8  # a load that starts half way through a 16-lane plane is still cheap


class Wishes:
    """What some steps want of the layouts of their buffers."""

    def __init__(
        self, steps: Iterable[Primitive], views: Iterable[tuple[Buffer, Buffer]], target: Target
    ) -> None:
        self._target = target
        self.halos: defaultdict[Buffer, Halo] = defaultdict(Halo)
        self.planes: set[Buffer] = set()
        self._rows = {buffer for pair in views for buffer in pair}
        for step in steps:
            if isinstance(step, Contract):
                self.halos[step.input] = halo_for(step).joined(self.halos[step.input])
                self._rows.add(step.weights)
                if is_free_product(step):
                    self._rows.update((step.input, step.output))
                elif typical(step.output.shape[1] * step.output.shape[2]) > 1:
                    self.planes.update((step.input, step.output))
            self._rows.update(_awkward_in_planes(step, target.lanes))

    def allows_planes(self, buffer: Buffer) -> bool:
        is_image = buffer.rank == 4 and is_fixed(buffer.shape[3])
        return is_image and buffer not in self._rows and not self._target.is_thin(buffer.shape[3])


def choose_layouts(plan: Plan, target: Target) -> dict[Buffer, Planes]:
    """Of the owners that are not plain row-major."""
    wishes = Wishes(plan.steps, plan.views.items(), target)
    halos: defaultdict[Buffer, Halo] = defaultdict(Halo)
    for buffer, halo in wishes.halos.items():
        halos[plan.owner(buffer)] = halo.joined(halos[plan.owner(buffer)])
    blocked = {buffer: wishes.allows_planes(buffer) for buffer in wishes.planes}
    for part in plan.parts.values():  # a run of channels is a view only in planes, and any other only in rows
        blocked[plan.owner(part.whole)] = not is_contiguous(part.whole.shape, part.axis)
    layouts = {}
    for owner in {*blocked, *halos}:
        is_blocked = blocked.get(owner, False)
        if plan.is_private(owner) and plan.owner(owner) is owner and (is_blocked or halos[owner]):
            block = target.lanes if is_blocked else owner.shape[3]
            layouts[owner] = Planes.of(owner.shape, owner.dtype, block, halos[owner])
    return layouts


def _awkward_in_planes(step: Primitive, lanes: int) -> list[Buffer]:
    """The buffers whose channels this step does not visit a vector at a time."""
    if not isinstance(step, Map | Reduce | Contract):
        return step.reads + step.writes if isinstance(step, Scatter) else []
    along = set(axes(step.output.shape)[-1:])
    if isinstance(step, Reduce):
        folded = axes(step.extents, first=step.output.rank)
        along.update(index for index in folded if not index.is_constant and _is_multiple(index.extent, lanes))
    return [
        part.detail for part in loads(*step.expressions) if part.args and not _runs_along(part, along, lanes)
    ]


def _is_multiple(value: int, divisor: int) -> bool:
    return exact_quotient(value, divisor) is not None


def _runs_along(part: Expr, along: set[Expr], lanes: int) -> bool:
    terms, offset = linear_form(part.args[-1])
    stepping = [term for term, factor in terms.items() if not _is_multiple(factor, lanes)]
    if len(stepping) != 1 or stepping[0] not in along or not same(terms[stepping[0]], 1):
        return False
    is_aligned = _is_multiple(offset, min(lanes, _WIDEST_CHANNEL_ALIGNMENT))
    return is_aligned and not any(index.uses & stepping[0].uses for index in part.args[:-1])

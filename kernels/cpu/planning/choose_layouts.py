"""Chooses each buffer's layout, and turns loads by index into loads from flat storage."""

from __future__ import annotations

from collections.abc import Sequence

from litekiln.kernels.cpu.planning.layout import SLACK_BYTES, Halo, Layout, Planes, RowMajor
from litekiln.kernels.cpu.planning.operands import halo_for
from litekiln.kernels.cpu.targets.catalogue import Target
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr, axes, clamp, linear_form, load
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.primitives import Contract, Map, Primitive, Reduce, Scatter
from litekiln.kernels.ir.traversal import loads, rewrite
from litekiln.kernels.passes.plan import Plan

LARGEST_TABLE = 256


class Memory:
    """A storage is a buffer of rank 1 that stands for a block of memory."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self._plan, self._lanes = plan, target.lanes
        self._layouts = _choose_layouts(plan, target)
        self.storages: dict[Buffer, Buffer] = {}  # by home
        self.tensors: dict[Buffer, int] = {}  # by storage: positions among the caller's tensors

    def layout(self, buffer: Buffer) -> Layout:
        return self._layouts.get(buffer) or RowMajor(buffer.shape)

    def image_layout(self, buffer: Buffer) -> Planes:
        return self._layouts.get(buffer) or Planes(buffer.shape, buffer.dtype, buffer.shape[3])

    def is_blocked(self, buffer: Buffer) -> bool:
        """Whether every plane has a whole vector of channels, so that writing spare lanes does no harm."""
        return buffer in self._layouts and self._layouts[buffer].block == self._lanes

    def storage(self, buffer: Buffer) -> Buffer:
        home = self._plan.home(buffer)
        if home not in self.storages:
            # One element more, so that `load` does not take the index into a single element for zero.
            flat = Buffer((self.layout(home).size + 1,), home.dtype, bounds=home.bounds)
            self.storages[home] = Buffer.constant(home.value.ravel()) if home.is_constant else flat
            if home in self._plan.tensors:
                self.tensors[flat] = self._plan.tensors[home]
        return self.storages[home]

    def element(self, buffer: Buffer, indices: Sequence[Expr]) -> Expr:
        """A load from the buffer's storage, which cannot fault."""
        layout, storage = self.layout(buffer), self.storage(buffer)
        safe = [clamp(index, 0, extent - 1) for index, extent in zip(indices, buffer.shape, strict=True)]
        if indices and storage not in self.tensors and not loads(indices[-1]):
            # Clamping lane by lane would turn a vector load into a gather.
            channel, (least, greatest) = indices[-1], indices[-1].bounds
            if isinstance(layout, Planes) and self.is_blocked(buffer):
                plane = clamp(channel // layout.block, 0, layout.plane_count - 1)
                return load(
                    storage, [layout.position_in_plane(safe[0], plane, *safe[1:3]) + channel % layout.block]
                )
            if -self._lanes <= least and greatest < buffer.shape[-1] + self._lanes and buffer.size > 1:
                safe[-1] = channel
        return load(storage, [layout.position(safe)])

    def flattened(self, root: Expr) -> Expr:
        return rewrite(
            root, lambda part: self.element(part.detail, part.args) if part.op is Op.LOAD else part
        )

    def tolerates_spare_lanes(self, *roots: Expr) -> bool:
        """Whether flattened expressions stay inside litekiln's memory over the whole range of their axes."""
        return all(self._stays_inside(part) for part in loads(*roots))

    def _stays_inside(self, part: Expr) -> bool:
        storage, (least, greatest) = part.detail, part.args[0].bounds
        if loads(part.args[0]):
            return is_table(storage)
        slack = 0 if storage in self.tensors else SLACK_BYTES // 2 // storage.dtype.size
        return bool(-slack <= least and greatest < storage.size - 1 + slack)


def is_table(storage: Buffer) -> bool:
    """Small enough that any index's low byte is a safe one."""
    return storage.is_constant and storage.size <= LARGEST_TABLE and storage.dtype.size <= 4


def _choose_layouts(plan: Plan, target: Target) -> dict[Buffer, Planes]:
    lanes = target.lanes
    halos: dict[Buffer, Halo] = {}
    wants_planes: set[Buffer] = set()
    wants_rows = set(plan.views) | set(plan.views.values())
    for step in plan.steps:
        if isinstance(step, Contract):
            halos[step.input] = halo_for(step).joined(halos.get(step.input, Halo()))
            is_image = step.output.shape[1] * step.output.shape[2] > 1
            wants_planes.update([step.input, step.output] if is_image else [])
            wants_rows.add(step.weights)
        wants_rows.update(_awkward_in_planes(step, lanes))
    layouts = {}
    for buffer in filter(plan.is_private, wants_planes | set(halos)):
        is_blocked = (
            buffer in wants_planes and buffer not in wants_rows and not target.is_thin(buffer.shape[3])
        )
        halo = halos.get(buffer, Halo())
        if is_blocked or any(halo.sides):
            layouts[buffer] = Planes(
                buffer.shape, buffer.dtype, lanes if is_blocked else buffer.shape[3], halo
            )
    return layouts


def _awkward_in_planes(step: Primitive, lanes: int) -> list[Buffer]:
    """The buffers whose channels this step does not visit a vector at a time."""
    if not isinstance(step, Map | Reduce | Contract):
        return step.reads + step.writes if isinstance(step, Scatter) else []
    along = set(axes(step.output.shape)[-1:])
    if isinstance(step, Reduce):
        folded = axes(step.extents, first=step.output.rank)
        along.update(index for index in folded if (index.bounds[1] + 1) % lanes == 0)
    return [
        part.detail for part in loads(*step.expressions) if part.args and not _runs_along(part, along, lanes)
    ]


def _runs_along(part: Expr, along: set[Expr], lanes: int) -> bool:
    terms, offset = linear_form(part.args[-1])
    stepping = [term for term, factor in terms.items() if factor % lanes]
    if len(stepping) != 1 or stepping[0] not in along or terms[stepping[0]] != 1 or offset % min(lanes, 8):
        return False
    return not any(index.uses & stepping[0].uses for index in part.args[:-1])

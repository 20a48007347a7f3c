"""Where each buffer lies, and loads by index as loads from flat storage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from litekiln.graph.extents import same
from litekiln.graph.integers import round_up
from litekiln.kernels.blobs import SLACK_BYTES
from litekiln.kernels.cpu.planning.choose_layouts import choose_layouts
from litekiln.kernels.cpu.planning.layout import CACHE_LINE, Halo, Layout, Planes, RowMajor
from litekiln.kernels.cpu.targets.target import Target
from litekiln.kernels.ir.buffer import Buffer, row_major_strides
from litekiln.kernels.ir.expression import Expr, clamp, load
from litekiln.kernels.ir.indexing import is_below
from litekiln.kernels.ir.operations import Op
from litekiln.kernels.ir.traversal import loads, rewrite
from litekiln.kernels.passes.plan import Plan

LARGEST_TABLE = 256


class Scope(Enum):
    """Who has a copy of a buffer."""

    PROGRAM = "program"
    IMAGE = "image"  # each thread that takes images
    BAND = "band"  # each thread that takes bands

    @property
    def frame_field(self) -> str | None:
        """The field of a kernel's frame that says how far its copy is from the first."""
        return {Scope.IMAGE: "image_offset", Scope.BAND: "thread_offset"}.get(self)


@dataclass(frozen=True)
class Location:
    """Element 0 is `offset + image * image_step + band * band_step` elements into the owner's memory.

    `image` and `band` are the counters of the loops around a kernel.
    """

    owner: Buffer
    layout: Layout
    offset: int = 0
    scope: Scope = Scope.PROGRAM
    image_step: int = 0
    band_step: int = 0


class Memory:
    """A storage is a buffer of rank 1 that stands for the memory of a buffer, as its layout has it."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self._plan, self._lanes = plan, target.lanes
        self._layouts = choose_layouts(plan, target)
        self._locations: dict[Buffer, Location] = {}
        self._storages: dict[Buffer, Buffer] = {}
        self._stored: dict[Buffer, Buffer] = {}  # by storage, but for constants

    def location(self, buffer: Buffer) -> Location:
        if buffer not in self._locations:
            self._locations[buffer] = self._planned_location(buffer)
        return self._locations[buffer]

    def _planned_location(self, buffer: Buffer) -> Location:
        home = self._plan.home(buffer)
        if home is not buffer:
            return replace(self.location(home), layout=RowMajor(buffer.shape))
        if buffer not in self._plan.parts:
            return Location(buffer, self._layouts.get(buffer) or RowMajor(buffer.shape))
        whole, axis, start = self._plan.parts[buffer]
        outer = self.location(whole)
        if isinstance(outer.layout, Planes):
            offset = start // outer.layout.block * outer.layout.plane_pitch
        else:
            offset = start * row_major_strides(whole.shape)[axis]
        return Location(outer.owner, replace(outer.layout, shape=buffer.shape), outer.offset + offset)

    def move(self, buffer: Buffer, location: Location) -> None:
        """For the loops of the schedule, before any kernel is written."""
        assert not self._storages
        self._locations[buffer] = location

    def location_of(self, storage: Buffer) -> Location | None:
        """None for a constant."""
        return self.location(self._stored[storage]) if storage in self._stored else None

    def tensor_position(self, location: Location) -> int | None:
        """Among the caller's tensors, if it lies in one."""
        return self._plan.tensors.get(location.owner)

    def is_in_arena(self, buffer: Buffer) -> bool:
        location = self.location(buffer)
        return not location.owner.is_constant and self.tensor_position(location) is None

    def has_slack(self, storage: Buffer) -> bool:
        """Whether a load may overrun it. Past the caller's tensors there may be no memory."""
        location = self.location_of(storage)
        return location is None or self.tensor_position(location) is None

    def byte_count(self, owner: Buffer) -> int:
        return round_up(self.layout(owner).size * owner.dtype.size, CACHE_LINE)

    def layout(self, buffer: Buffer) -> Layout:
        return self.location(buffer).layout

    def image_layout(self, buffer: Buffer) -> Planes:
        layout = self.layout(buffer)
        if isinstance(layout, Planes):
            return layout
        return Planes.of(buffer.shape, buffer.dtype, buffer.shape[3], Halo())

    def is_blocked(self, buffer: Buffer) -> bool:
        """Whether every plane has a whole vector of channels, so that writing spare lanes does no harm."""
        layout = self.layout(buffer)
        return isinstance(layout, Planes) and same(layout.block, self._lanes)

    def storage(self, buffer: Buffer) -> Buffer:
        if buffer not in self._storages:
            home = self._plan.home(buffer)
            if home.is_constant:
                self._storages[buffer] = Buffer.constant(home.value.ravel())
            else:
                # One element more, so that `load` does not take the index into a single element for zero.
                flat = Buffer((self.layout(buffer).reach + 1,), buffer.dtype, bounds=home.bounds)
                self._storages[buffer], self._stored[flat] = flat, buffer
        return self._storages[buffer]

    def element(self, buffer: Buffer, indices: Sequence[Expr]) -> Expr:
        """A load from the buffer's storage, which cannot fault."""
        layout, storage = self.layout(buffer), self.storage(buffer)
        safe = [clamp(index, 0, extent - 1) for index, extent in zip(indices, buffer.shape, strict=True)]
        if indices and self.has_slack(storage) and not loads(indices[-1]):
            # Clamping lane by lane would turn a vector load into a gather.
            channel = indices[-1]
            if isinstance(layout, Planes) and self.is_blocked(buffer):
                image, y, x, _ = safe
                plane = clamp(channel // layout.block, 0, layout.plane_count - 1)
                return load(storage, [layout.position_in_plane(image, plane, y, x) + channel % layout.block])
            if is_below(channel, buffer.shape[-1], self._lanes) and not same(buffer.size, 1):
                safe[-1] = channel
        return load(storage, [layout.position(safe)])

    def flattened(self, root: Expr) -> Expr:
        def from_storage(part: Expr) -> Expr:
            # A node may simplify to one of its operands, which is flat already.
            is_unflattened = part.op is Op.LOAD and part.detail not in self._stored
            return self.element(part.detail, part.args) if is_unflattened else part

        return rewrite(root, from_storage)

    def tolerates_spare_lanes(self, *roots: Expr) -> bool:
        """Whether flattened expressions stay inside litekiln's memory over the whole range of their axes."""
        return all(self._stays_inside(part) for part in loads(*roots))

    def _stays_inside(self, part: Expr) -> bool:
        storage = part.detail
        if loads(part.args[0]):
            return is_table(storage)
        slack = SLACK_BYTES // 2 // storage.dtype.size if self.has_slack(storage) else 0
        return is_below(part.args[0], storage.size - 1, slack)


def is_table(storage: Buffer) -> bool:
    """Whether it is a constant so small that any index's low byte is a safe one."""
    return storage.is_constant and storage.size <= LARGEST_TABLE and storage.dtype.size <= 4

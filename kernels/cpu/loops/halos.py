"""Kernels that maintain the memory round an image's pixels: its halo, and the rows that a band keeps."""

from __future__ import annotations

from litekiln.kernels.cpu.kernel import Kernel, KernelContext, Task
from litekiln.kernels.cpu.loops.covering import cover
from litekiln.kernels.cpu.planning.schedule import Slide
from litekiln.kernels.cpu.targets.element_types import stored_type
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.llvm.function import Index
from litekiln.kernels.llvm.values import I1, VOID, Value, literal


def emit_halo(context: KernelContext, buffer: Buffer, is_banded: bool) -> Task:
    """The arena is shared, so a halo is filled each time that its image is written.

    The items are rows, those above and below the image included.
    """
    kernel, layout = Kernel(context), context.memory.image_layout(buffer)
    code, size, (batch, height, width, _), halo = kernel.code, buffer.dtype.size, buffer.shape, layout.halo
    storage, pixels = kernel.pointer(context.memory.storage(buffer)), width * layout.block
    rows = halo.top + height + halo.bottom

    def fill(row: Value, start: int, stop: int) -> None:
        lanes = context.target.vector_bytes // size
        for first, length in cover(code, stop - start, lanes, min(lanes, layout.block)):
            value = literal(stored_type(buffer.dtype).vector(length), halo.fill)
            code.store(value, code.offset(row, first, size), start * size)

    def fill_row(plane: Index, item: Index) -> None:
        image, number = code.split(item, rows, batch)
        y = code.value(code.linear(-halo.top, (number, 1)))
        start = code.linear(layout.start, (image, layout.image_pitch), (plane, layout.plane_pitch))
        row = code.offset(storage, code.linear(start, (y, layout.row_pitch)), size)
        # A row's left halo is the gap after the row above it, which a band may not have.
        with code.when(code.compare("eq", code.value(number), kernel.begin if is_banded else 0)):
            fill(row, -halo.left * layout.block, 0)
        with code.when(code.compare("uge", y, height)):
            fill(row, 0, pixels)
        fill(row, pixels, layout.row_pitch)

    with code.loop(0, layout.plane_count) as plane, code.loop(kernel.begin, kernel.end) as item:
        fill_row(plane.index, item.index)
    return kernel.finish("halo", batch * rows, first_row=-halo.top)


def emit_slide(context: KernelContext, slide: Slide) -> Task:
    """Its items are the chain's: those of the band that has just been done."""
    kernel, layout = Kernel(context), context.memory.image_layout(slide.buffer)
    code, size, left = kernel.code, slide.buffer.dtype.size, layout.halo.left * layout.block
    storage = kernel.pointer(context.memory.storage(slide.buffer))
    first = layout.start + slide.rows.start * layout.row_pitch - left
    byte_count = code.value((len(slide.rows) * layout.row_pitch + left) * size)
    with code.loop(0, layout.plane_count) as plane:
        start = code.linear(first, (plane.index, layout.plane_pitch))
        target, source = (
            code.offset(storage, code.linear(start, (item, slide.rate * layout.row_pitch)), size)
            for item in (kernel.begin, kernel.end)
        )
        code.call("llvm.memmove.p0.p0.i64", VOID, target, source, byte_count, literal(I1, False))
    return kernel.finish("slide", 0)

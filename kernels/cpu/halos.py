"""Fills the halo of an image. The arena is shared, so that is done before each time that it is written."""

from __future__ import annotations

from litekiln.kernels.buffer import Buffer
from litekiln.kernels.cpu.kernel import Kernel, Task, Workshop, stored_type
from litekiln.kernels.cpu.tiling import pieces
from litekiln.kernels.native.values import Value, literal


def schedule_halo(workshop: Workshop, buffer: Buffer) -> Task:
    kernel, layout = Kernel(workshop), workshop.memory.image_layout(buffer)
    code, size, (batch, height, width, _) = kernel.code, buffer.dtype.size, buffer.shape
    storage, row = kernel.pointer(workshop.memory.storage(buffer)), width * layout.block

    def fill(pointer: Value, first: int, count: int) -> None:
        for lanes, rounds in pieces(count, workshop.target.vector_bytes // size):
            with code.loop(0, rounds) as loop:
                value = literal(stored_type(buffer.dtype).vector(lanes), layout.halo.fill)
                code.store(value, code.offset(pointer, loop.index, lanes * size), first * size)
            first += lanes * rounds

    with code.loop(kernel.begin, kernel.end) as planes:
        plane = code.offset(storage, planes.index, layout.plane_pitch * size)
        fill(plane, 0, layout.start)
        if layout.row_pitch > row:
            with code.loop(0, height) as rows:
                fill(
                    code.offset(plane, rows.index, layout.row_pitch * size),
                    layout.start + row,
                    layout.row_pitch - row,
                )
        fill(plane, layout.start + height * layout.row_pitch, layout.halo.bottom * layout.row_pitch)
    return kernel.finish("halo", batch * layout.plane_count)

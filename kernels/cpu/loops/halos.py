"""Fills the halo of an image. The arena is shared, so that is done before each time that it is written."""

from __future__ import annotations

from litekiln.kernels.cpu.contraction.choose_tile import pieces
from litekiln.kernels.cpu.kernel import Kernel, Task, Workshop, stored_type
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.llvm.function import as_value
from litekiln.kernels.llvm.values import Value, literal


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

    # Threads share out the rows, as they do in the kernel that writes the image.
    with code.loop(0, layout.plane_count) as planes, code.loop(kernel.begin, kernel.end) as rows:
        image, y = code.split(rows.index, height, batch)
        start = code.linear(0, (image, layout.image_pitch), (planes.index, layout.plane_pitch))
        plane = code.offset(storage, start, size)
        with code.when(code.compare("eq", as_value(y), 0)):
            fill(plane, 0, layout.start)
        fill(code.offset(plane, y, layout.row_pitch * size), layout.start + row, layout.row_pitch - row)
        with code.when(code.compare("eq", as_value(y), height - 1)):
            fill(plane, layout.start + height * layout.row_pitch, layout.halo.bottom * layout.row_pitch)
    return kernel.finish("halo", batch * height)

"""The kernel of a Winograd convolution: transform a block of patches, multiply, transform back.

A block stays in one thread's cache throughout. The transforms would smear an infinity or a NaN over a
whole patch, so the kernel raises DOUBT when it meets one, and the direct convolution then runs too.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from litekiln.kernels.cpu.contraction.choose_tile import pieces
from litekiln.kernels.cpu.contraction.convolution import Convolution, Corner, Finisher, Sum
from litekiln.kernels.cpu.contraction.winograd import Weighted, Winograd
from litekiln.kernels.cpu.kernel import DOUBT, Kernel, Task
from litekiln.kernels.cpu.planning.layout import CACHE_LINE, round_up
from litekiln.kernels.cpu.targets.instructions import multiply_add
from litekiln.kernels.cpu.targets.microkernels import TileStep
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.llvm.function import Index, as_value
from litekiln.kernels.llvm.values import F32, I32, I64, Value, literal, zero

_BLOCK_BYTES = 320 * 1024  # of transformed inputs and sums
_STREAMING_PATCHES = 48  # enough to hide the fetching of weights that no cache holds


def schedule_winograd(convolution: Convolution, method: Winograd) -> Task:
    return _WinogradKernel(convolution, method).emit()


def _choose_tile(convolution: Convolution) -> tuple[int, int]:
    """(patches, planes), with planes dividing the layer's."""
    target = convolution.target

    def most_patches(planes: int) -> int:
        return min((target.registers - planes - 2) // (planes + target.is_neon), 16)

    options = [
        (most_patches(planes), planes) for planes in range(1, 6) if convolution.plane_count % planes == 0
    ]
    return max(options, key=lambda tile: tile[0] * tile[1] / (tile[0] + tile[1]))


class _WinogradKernel:
    """An item is one tile of output planes for one block of patches."""

    def __init__(self, convolution: Convolution, method: Winograd) -> None:
        self._convolution, self._method, self._kernel = convolution, method, Kernel(convolution.workshop)
        self._code, self._vector = self._kernel.code, F32.vector(convolution.lanes)
        self._vector_bytes, self._points = convolution.target.vector_bytes, method.inputs**2
        self._depth, self._patch_count = convolution.contract.input.shape[3], method.patch_count(convolution)
        self._tile_patches, self._planes = _choose_tile(convolution)
        self._patch_bytes = 4 * round_up(self._depth, convolution.lanes)
        self._block = self._choose_block()
        # Odd numbers of cache lines keep the points of one patch in different sets.
        self._input_pitch = round_up(self._block * self._patch_bytes, CACHE_LINE) | CACHE_LINE
        self._sum_pitch = round_up(self._block * self._planes * self._vector_bytes, CACHE_LINE) | CACHE_LINE
        kernel = self._kernel
        self._inputs = kernel.scratch(self._points * (self._input_pitch + self._sum_pitch))
        self._sums = self._code.offset(self._inputs, self._points * self._input_pitch)
        planes = [range(plane, plane + 1) for plane in range(convolution.plane_count)]
        variants, start = convolution.variants(planes, is_epilogue_negligible=True)
        self._finishers = [Finisher(convolution, kernel, variant) for variant in dict.fromkeys(variants)]
        self._source = kernel.pointer(kernel.memory.storage(convolution.contract.input))
        self._start, self._weights, self._doubt = map(kernel.pointer, (start, self._packed_weights(), DOUBT))

    def _choose_block(self) -> int:
        fitting = _BLOCK_BYTES // (self._points * (self._patch_bytes + self._planes * self._vector_bytes))
        weight_bytes = self._points * self._depth * self._convolution.plane_count * self._vector_bytes
        wanted = (
            max(min(fitting, 2 * self._tile_patches), self._tile_patches)
            if weight_bytes <= 2 * _BLOCK_BYTES
            else _STREAMING_PATCHES
        )
        count = max(round(self._patch_count / wanted), 1)
        return (
            self._patch_count if count == 1 else round_up(-(-self._patch_count // count), self._tile_patches)
        )

    def _packed_weights(self) -> Buffer:
        """[tiles of planes, points, depth, the tile's channels]"""
        convolution = self._convolution
        weights = self._method.transform_weights(convolution.contract.weights.value[0])
        weights = np.pad(weights, [(0, 0), (0, -convolution.channels % convolution.lanes), (0, 0)])
        packed = Buffer.constant(
            weights.reshape(self._points, -1, self._planes * convolution.lanes, self._depth)
            .transpose(1, 0, 3, 2)
            .ravel()
        )
        convolution.workshop.weights.add(packed)
        return packed

    def emit(self) -> Task:
        kernel, code = self._kernel, self._code
        blocks, tiles = -(-self._patch_count // self._block), self._convolution.plane_count // self._planes
        with code.loop(kernel.begin, kernel.end) as item:
            block, tile = code.split(item.index, tiles, blocks)
            first = code.linear(0, (block, self._block))
            count = code.generic(
                "smin", as_value(code.linear(self._patch_count, (first, -1))), literal(I64, self._block)
            )
            is_new = code.binary(
                "or",
                code.compare("eq", as_value(tile), 0),
                code.compare("eq", as_value(item.index), kernel.begin),
            )
            with (
                code.when(is_new),
                code.loop(0, -(-self._depth // self._convolution.lanes)) as plane,
                code.loop(0, count) as patch,
            ):
                self._transform_inputs(first, patch.index, plane.index)
            with code.loop(0, self._points) as point:
                self._multiply(tile, point.index, count)
            with code.loop(0, self._planes) as plane, code.loop(0, count) as patch:
                self._transform_outputs(first, patch.index, tile, plane.index)
        return kernel.finish("winograd", blocks * tiles)

    def _locate(self, patch: Index) -> tuple[Index, list[Index], list[Index]]:
        """(batch, corner, where the corner would be). The last patches move back to stay inside."""
        code, convolution, size = self._code, self._convolution, self._method.outputs
        extents = convolution.height, convolution.width
        down, across = (-(-extent // size) for extent in extents)
        rest, column = code.split(patch, across, convolution.batch * down)
        batch, row = code.split(rest, down, convolution.batch)
        nominal = [code.linear(0, (index, size)) for index in (row, column)]
        corner = [
            code.generic("smin", as_value(start), literal(I64, extent - size)) if extent % size else start
            for start, extent in zip(nominal, extents, strict=True)
        ]
        return batch, corner, nominal

    def _weighted(self, terms: Sequence[tuple[float, Value]]) -> Value:
        code = self._code
        (factor, total), *rest = sorted(
            (term for term in terms if abs(term[0]) > 1e-9), key=lambda term: term[0] != 1
        )
        total = total if factor == 1 else code.binary("fmul", total, float(np.float32(factor)))
        for factor, value in rest:
            if abs(factor) == 1:
                total = code.binary("fadd" if factor > 0 else "fsub", total, value)
            else:
                total = multiply_add(
                    code,
                    self._convolution.target,
                    value,
                    literal(value.type, float(np.float32(factor))),
                    total,
                )
        return total

    def _both_ways(
        self, transform: Callable[[Weighted, Sequence[Value]], list[Value]], load: Callable[[int, int], Value]
    ) -> Iterator[list[Value]]:
        """Transform a patch along its columns, and yield its rows as each is transformed in turn."""
        size = range(self._method.inputs)
        columns = [transform(self._weighted, [load(row, column) for row in size]) for column in size]
        return (transform(self._weighted, row) for row in zip(*columns, strict=True))

    def _transform_inputs(self, first: Index, patch: Index, plane: Index) -> None:
        code, convolution, source = self._code, self._convolution, self._convolution.source
        batch, (y, x), _ = self._locate(code.linear(first, (patch, 1)))
        corner = code.offset(
            self._source,
            code.linear(
                convolution.origin,
                (batch, source.image_pitch),
                (plane, convolution.vector_pitch),
                (y, source.row_pitch),
                (x, source.block),
            ),
            4,
        )
        target = code.offset(
            self._inputs, code.linear(0, (patch, self._patch_bytes), (plane, self._vector_bytes))
        )

        def load(row: int, column: int) -> Value:
            return code.load_fixed(self._vector, corner, 4 * (row * source.row_pitch + column * source.block))

        for point, value in enumerate(
            itertools.chain.from_iterable(self._both_ways(self._method.transform_inputs, load))
        ):
            code.store(value, target, point * self._input_pitch)

    def _multiply(self, tile: Index, point: Index, count: Value) -> None:
        code, convolution = self._code, self._convolution
        unit_bytes, span = (
            self._planes * self._vector_bytes,
            4 if convolution.target.is_neon and self._depth % 4 == 0 else 1,
        )
        step = TileStep(
            convolution.target,
            convolution.dot,
            self._planes,
            tuple(range(0, 4 * span, 4)),
            self._patch_bytes,
            unit_bytes,
            self._vector_bytes,
        )
        weights = code.offset(
            self._weights, code.linear(point, (tile, self._points)), self._depth * unit_bytes
        )
        done = 0
        for patches, rounds in pieces(self._block, self._tile_patches):
            # A last block that is short of patches multiplies what an earlier one left, at worst.
            needed = (
                code.binary("udiv", code.binary("add", count, patches - 1), patches)
                if self._block < self._patch_count
                else rounds
            )
            with code.loop(0, needed) as group:
                patch = code.linear(done, (group.index, patches))
                inputs = code.offset(
                    self._inputs, code.linear(0, (point, self._input_pitch), (patch, self._patch_bytes))
                )
                with (
                    code.rereading(),
                    code.loop(
                        0, self._depth // span, [zero(self._vector)] * (patches * self._planes)
                    ) as loop,
                ):
                    step.emit(
                        code,
                        loop.carried,
                        code.offset(inputs, loop.index, 4 * span),
                        code.offset(weights, loop.index, span * unit_bytes),
                    )
                sums = code.offset(self._sums, code.linear(0, (point, self._sum_pitch), (patch, unit_bytes)))
                for cell, value in enumerate(loop.carried):
                    code.store(value, sums, cell * self._vector_bytes)
            done += patches * rounds

    def _transform_outputs(self, first: Index, patch: Index, tile: Index, own_plane: Index) -> None:
        code, method, plane = self._code, self._method, self._code.linear(own_plane, (tile, self._planes))
        sums = code.offset(self._sums, code.linear(own_plane, (patch, self._planes)), self._vector_bytes)
        bias = code.load_fixed(self._vector, code.offset(self._start, plane, self._vector_bytes))
        rows = list(
            self._both_ways(
                method.transform_outputs,
                lambda row, column: code.load(
                    self._vector, sums, (row * method.inputs + column) * self._sum_pitch
                ),
            )
        )
        self._doubt_unless_finite([rows[row][column] for row in (0, -1) for column in (0, -1)])
        rows = [[code.binary("fadd", value, bias) for value in row] for row in rows]
        batch, (y, x), nominal = self._locate(code.linear(first, (patch, 1)))
        for finisher, predicate in zip(self._finishers, ("ne", "eq"), strict=False):
            with ExitStack() as stack:
                if len(self._finishers) > 1:
                    stack.enter_context(
                        code.when(code.compare(predicate, as_value(plane), self._convolution.plane_count - 1))
                    )
                self._finish(finisher, Corner(batch, y, x, plane), nominal, rows)

    def _doubt_unless_finite(self, corners: list[Value]) -> None:
        """Every product has a part in some corner of the patch."""
        code = self._code
        is_odd = code.compare(
            "uge", code.generic("fabs", self._weighted([(1, corner) for corner in corners])), 2.0**120
        )
        with code.when(code.any(is_odd)):
            code.store(literal(I32, 1), self._doubt)

    def _finish(
        self, finisher: Finisher, corner: Corner, nominal: list[Index], rows: list[list[Value]]
    ) -> None:
        """A patch that has moved back leaves what it overlaps to its neighbour, or threads would race."""
        code, size = self._code, self._method.outputs
        overlaps = [-extent % size for extent in (self._convolution.height, self._convolution.width)]
        spans = [[(range(overlap), True), (range(overlap, size), False)] for overlap in overlaps]
        for (down, may_overlap_above), (across, may_overlap_left) in itertools.product(*spans):
            with ExitStack() as stack:
                for is_doubtful, start, wanted in zip(
                    (may_overlap_above, may_overlap_left), (corner.y, corner.x), nominal, strict=True
                ):
                    if is_doubtful and down and across:
                        stack.enter_context(code.when(code.compare("eq", as_value(start), as_value(wanted))))
                finisher.finish(corner, [[Sum(rows[y][x], y, x, 0) for x in across] for y in down])

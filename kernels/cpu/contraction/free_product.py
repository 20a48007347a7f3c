"""Products of two run-time matrices whose depth or width arrives at run time, as in attention.

The input and the output are row-major. The weights are packed by a map, with the width padded to whole tiles.
"""

from __future__ import annotations

import itertools

from litekiln.graph.extents import typical
from litekiln.graph.integers import ceil_divide
from litekiln.kernels.cpu.kernel import Kernel, KernelContext, Task
from litekiln.kernels.cpu.loops.covering import cover
from litekiln.kernels.cpu.planning.operands import dot_for, free_product_tile
from litekiln.kernels.cpu.targets.element_types import stored_type
from litekiln.kernels.cpu.targets.microkernels import Round, Tile
from litekiln.kernels.cpu.vectors.evaluator import Point, Position, Vectors
from litekiln.kernels.cpu.vectors.stores import Store
from litekiln.kernels.cpu.vectors.strength_reduce import strength_reduce
from litekiln.kernels.ir.expression import FLOAT32, INT32, axes, cast, total
from litekiln.kernels.ir.primitives import Contract
from litekiln.kernels.ir.traversal import with_total
from litekiln.kernels.llvm.function import Index
from litekiln.kernels.llvm.values import zero

_FEWEST_SHARED_MATRICES = 4


def emit_free_product(context: KernelContext, contract: Contract) -> list[Task]:
    return [_FreeProduct(context, contract).emit()]


class _FreeProduct:
    def __init__(self, context: KernelContext, contract: Contract) -> None:
        self._contract, self._kernel, memory, target = (
            contract,
            Kernel(context),
            context.memory,
            context.target,
        )
        self._code, self._lanes, self._tile = (
            self._kernel.code,
            target.lanes,
            free_product_tile(contract, target),
        )
        dot = dot_for(contract, target)
        self._microkernel = next(each for each in target.microkernels if each.dot is dot and 1 in each.spans)
        self._sums = total(FLOAT32, (0, 0)) if dot.inputs.is_float else total(INT32, INT32.limits)
        self._axes, output = axes(contract.output.shape), memory.storage(contract.output)
        epilogue = with_total(contract.epilogue, cast(self._sums, contract.accumulator))
        value = memory.flattened(strength_reduce(epilogue, target))
        self._input, self._weights, _ = (
            self._kernel.pointer(storage) for storage in (*map(memory.storage, contract.whole_reads), output)
        )
        self._kernel.prepare_for([value])
        address = memory.layout(contract.output).position(self._axes)
        self._store = Store(Vectors(self._kernel, target.lanes), output, address, value)

    def emit(self) -> Task:
        """Its items are whole matrices if there are several, and else tiles of rows."""
        kernel, (matrices, _, rows, _) = self._kernel, self._contract.output.shape
        row_tiles = ceil_divide(rows, self._tile.pixels)
        if typical(matrices) >= _FEWEST_SHARED_MATRICES:
            self._compute((kernel.begin, kernel.end), (0, row_tiles))
            return kernel.finish("product", matrices)
        self._compute((0, matrices), (kernel.begin, kernel.end))
        return kernel.finish("product", row_tiles)

    def _compute(self, matrices: tuple[Index, Index], row_tiles: tuple[Index, Index]) -> None:
        code, tile, (_, _, rows, columns) = self._code, self._tile, self._contract.output.shape
        with code.loop(*matrices) as matrix, code.loop(0, columns // (tile.planes * self._lanes)) as panel:
            plane = code.linear(0, (panel.index, tile.planes))
            for row, length in cover(code, rows, tile.pixels, tile.pixels // 2, row_tiles):
                self._compute_tile(matrix.index, row, plane, Tile(length, tile.planes))

    def _compute_tile(self, matrix: Index, row: Index, plane: Index, tile: Tile) -> None:
        code, microkernel, dot = self._code, self._microkernel, self._microkernel.dot
        _, _, rows, depth = self._contract.input.shape
        weight_matrices, planes, _, _, units, _, _ = self._contract.weights.shape
        plane_bytes, row_bytes = units * microkernel.vector_bytes, depth * dot.inputs.size
        inputs = code.offset(self._input, code.linear(row, (matrix, rows)), row_bytes)
        own_planes = code.linear(plane, (code.minimum(matrix, weight_matrices - 1), planes))
        weights = code.offset(self._weights, own_planes, plane_bytes)
        round_ = Round(tile, (0,), row_bytes, microkernel.vector_bytes, 1, plane_bytes)
        zeros = [zero(stored_type(self._sums.dtype).vector(self._lanes))] * tile.sum_count
        with code.loop(0, units, zeros) as loop:
            unit_inputs = code.offset(inputs, loop.index, dot.depth * dot.inputs.size)
            unit_weights = code.offset(weights, loop.index, microkernel.vector_bytes)
            microkernel.emit(code, round_, loop.carried, unit_inputs, unit_weights)
        matrix_axis, _, row_axis, column_axis = self._axes
        column, lanes = code.linear(0, (plane, self._lanes)), tuple(range(self._lanes))
        points = []
        for value, (down, across) in zip(loop.carried, itertools.product(*map(range, tile)), strict=True):
            positions = {
                matrix_axis: Position(matrix),
                row_axis: Position(row, down),
                column_axis: Position(column, across * self._lanes, lanes),
            }
            points.append(Point(positions, self._lanes, {self._sums: value}))
        self._store.emit(points)

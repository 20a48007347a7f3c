"""Large copies and clears. The C library does them without first reading the lines that it overwrites."""

from __future__ import annotations

import math

from litekiln.graph.extents import same, typical
from litekiln.graph.tensor import DType
from litekiln.kernels.cpu.kernel import Kernel
from litekiln.kernels.cpu.loops.lanes import Positions
from litekiln.kernels.cpu.loops.nest import Loop, Nest, Strides
from litekiln.kernels.cpu.loops.region import Region
from litekiln.kernels.cpu.vectors.evaluator import Point, Position, Vectors
from litekiln.kernels.cpu.vectors.stores import is_plain_copy
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr
from litekiln.kernels.llvm.function import Index
from litekiln.kernels.llvm.values import I1, I8, VOID, Value, literal

_LONG_COPY_BYTES = 2**18
_MOST_RUNS = 64  # in that many bytes


def is_long_copy(value: Expr, dtype: DType, strides: Strides, loops: list[Loop]) -> bool:
    if not loops or not is_plain_copy(value, dtype) or not strides.are_regular(loops[-1].axis):
        return False
    extent = min(typical(math.prod(loop.extent for loop in loops)), typical(loops[-1].extent) * _MOST_RUNS)
    is_bytes = not value.is_constant or repr(value.detail) in ("0", "0.0")
    is_dense = all(same(terms.get(loops[-1].axis, 0), 1) for terms in strides.addresses)
    return extent * dtype.size >= _LONG_COPY_BYTES and is_bytes and is_dense


def copy_runs(region: Region, storage: Buffer, box: Nest, loops: list[Loop]) -> None:
    *outer, run = loops
    if outer:
        with region.over(outer) as positions:
            _copy(region.kernel, storage, box, positions, run.extent)
        return
    with region.part_of(run.extent) as (positions, start, stop):
        count = region.code.linear(stop, (start, -1))
        _copy(region.kernel, storage, box, {**positions, run.axis: Position(start)}, count)


def _copy(kernel: Kernel, storage: Buffer, box: Nest, positions: Positions, count: Index) -> None:
    code, (address, value), size = kernel.code, box.roots, storage.dtype.size

    def start(buffer: Buffer, position: Expr) -> Value:
        place, _ = Vectors(kernel, 1).locate(buffer, position, Point(positions, 1))
        return code.offset(place.pointer, place.offset * size)

    name = "llvm.memset.p0.i64" if value.is_constant else "llvm.memcpy.p0.p0.i64"
    source = literal(I8, 0) if value.is_constant else start(value.detail, value.args[0])
    byte_count = code.value(code.linear(0, (count, size)))
    code.call(name, VOID, start(storage, address), source, byte_count, literal(I1, False))

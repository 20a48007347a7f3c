"""Finds the patches that Winograd's method would get wrong.

The transforms give each output a rounding error in proportion to the largest input of its whole patch, and
smear an infinity or a NaN over it. That is harmless if the output's own window holds inputs that are nearly
as large. Every 3x3 window holds a whole *cell* of 2x2 inputs, so it is enough to compare each cell's sum of
squares with the patch's.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import reduce

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.contraction.convolution import Convolution
from litekiln.kernels.cpu.contraction.winograd import Winograd
from litekiln.kernels.cpu.kernel import Kernel
from litekiln.kernels.cpu.targets.instructions import multiply_add
from litekiln.kernels.cpu.targets.microkernels import add_neighbours
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.llvm.function import Index
from litekiln.kernels.llvm.values import F32, I8, Value, zero

# Of the patch's sum of squares to a cell's. One pixel may then be up to 128 times its neighbours.
_GREATEST_RATIO = 4096.0
_LEAST_IMPORTANCE = 2.0**-20


class PatchGuard:
    """Judges the patches of one block. `scratch` is `scratch_bytes` of the thread's own memory."""

    def __init__(self, convolution: Convolution, kernel: Kernel, method: Winograd, scratch: Value) -> None:
        self._code, self._target, self._scratch = kernel.code, convolution.target, scratch
        self._vector, self._side = F32.vector(convolution.lanes), method.inputs // 2
        self._has_spare_lanes = convolution.contract.input.shape[3] % convolution.lanes != 0
        self._importances = kernel.pointer(Buffer.constant(_importances(convolution)))

    @staticmethod
    def scratch_bytes(convolution: Convolution, method: Winograd, patches: int) -> int:
        """Each patch has a vector for each cell, and one for the verdict."""
        return patches * ((method.inputs // 2) ** 2 + 1) * convolution.target.vector_bytes

    def _slot(self, patch: Index, cell: int) -> Value:
        position = self._code.linear(cell, (patch, self._side**2 + 1))
        return self._code.offset(self._scratch, position, self._target.vector_bytes)

    def clear(self, patch: Index) -> None:
        for cell in range(self._side**2):
            self._code.store(zero(self._vector), self._slot(patch, cell))

    def add_columns(self, patch: Index, plane: Index, pair: int, load: Callable[[int, int], Value]) -> None:
        """Count one plane of the cells in a pair of columns. `load` takes a row and a column."""
        code, target = self._code, self._target
        importance = code.load_fixed(self._vector, code.offset(self._importances, plane, target.vector_bytes))
        for down in range(self._side):
            places = itertools.product((2 * down, 2 * down + 1), (2 * pair, 2 * pair + 1))
            first, *rest = (load(row, column) for row, column in places)
            squares = code.binary("fmul", first, first)
            for value in rest:
                squares = multiply_add(code, target, value, value, squares)
            if self._has_spare_lanes:  # they hold anything
                squares = code.select(code.compare("ogt", importance, 0.0), squares, zero(self._vector))
            slot = self._slot(patch, pair * self._side + down)
            code.store(multiply_add(code, target, squares, importance, code.load(self._vector, slot)), slot)

    def judge(self, patch: Index) -> None:
        """Call this once every plane has been counted."""
        code, lanes = self._code, self._vector.lanes
        cells = [code.load(self._vector, self._slot(patch, cell)) for cell in range(self._side**2)]
        sums = [reduce(lambda total, cell: code.binary("fadd", total, cell), cells), *cells]
        for _ in range(lanes.bit_length() - 1):
            sums = add_neighbours(code, sums)
        total = code.shuffle(sums[0], [0] * lanes)
        # The total is among the sums, so an infinite one leaves a NaN here, and fails too.
        margins = [code.binary("fsub", code.binary("fmul", each, _GREATEST_RATIO), total) for each in sums]
        failures = [code.compare("ult", margin, 0.0) for margin in margins]
        verdict = code.any(reduce(lambda left, right: code.binary("or", left, right), failures))
        code.store(code.resize(verdict, I8, is_signed=False), self._slot(patch, self._side**2))

    def is_unsafe(self, patch: Index) -> Value:
        return self._code.compare("ne", self._code.load(I8, self._slot(patch, self._side**2)), 0)


def _importances(convolution: Convolution) -> Array:
    """The weight of each input channel's squares, so that a large but unimportant one hides nothing."""
    weights = convolution.contract.weights.value
    by_channel = weights.reshape(-1, weights.shape[-1])
    sizes = np.maximum(by_channel.max(0), -by_channel.min(0)).astype(np.float64)
    importances = np.maximum((sizes / (sizes.max() or 1)) ** 2, _LEAST_IMPORTANCE)
    return np.pad(importances, (0, -len(sizes) % convolution.lanes)).astype(np.float32)

"""What the dense and the depthwise schedules share: the input's geometry, and finishing a tile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from litekiln.graph.tensor import Array
from litekiln.kernels.cpu.contraction.epilogue import Epilogue
from litekiln.kernels.cpu.kernel import Kernel, Workshop
from litekiln.kernels.cpu.planning.operands import PackedContract, dot_for
from litekiln.kernels.cpu.vectors.evaluator import Point, Position, Vectors
from litekiln.kernels.cpu.vectors.stores import Store
from litekiln.kernels.cpu.vectors.strength_reduce import Form
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import Expr, axes, axis
from litekiln.kernels.ir.primitives import Contract
from litekiln.kernels.ir.traversal import substitute
from litekiln.kernels.llvm.function import Index
from litekiln.kernels.llvm.values import Value

_MANY_PIXELS = 96


class Variant(NamedTuple):
    """Tiles of channels that agree in these share a kernel."""

    form: Form
    planes: int
    last_lanes: int  # how many lanes of the last plane are written


class Corner(NamedTuple):
    """Where a tile starts."""

    batch: Index
    y: Index
    x: Index
    plane: Index


class Sum(NamedTuple):
    """A finished accumulator, and its place in the tile."""

    value: Value
    y: int
    x: int
    plane: int
    pixels: int = 1  # a thin layer has several in a vector, end to end


class Convolution:
    def __init__(self, workshop: Workshop, contract: Contract) -> None:
        self.workshop, self.contract, self.target = workshop, contract, workshop.target
        self.dot, self.lanes = dot_for(contract, workshop.target), workshop.target.lanes
        self.source = workshop.memory.image_layout(contract.input)
        self.batch, self.height, self.width, self.channels = contract.output.shape
        self.plane_count = -(-self.channels // self.lanes)
        self.axes = (*axes(contract.output.shape[:3]), axis(3, self.plane_count), axis(4, self.lanes))
        self.weights = None if isinstance(contract, PackedContract) else _weight_matrix(contract)
        self.epilogue = Epilogue(contract, self.weights, workshop.target)
        self._roots: dict[Form, tuple[Expr, Expr]] = {}

    @property
    def element_bytes(self) -> int:
        return self.dot.inputs.size

    @property
    def pixel_bytes(self) -> int:
        """Between the inputs of neighbouring outputs."""
        return self.contract.window.stride[1] * self.source.block * self.element_bytes

    @property
    def vector_pitch(self) -> int:
        """Elements from one vector of a pixel's input channels to the next."""
        return self.source.plane_pitch if self.source.block == self.lanes else self.lanes

    @property
    def origin(self) -> int:
        """The element under the first output's first tap."""
        top, left = self.contract.window.before
        return self.source.start - top * self.source.row_pitch - left * self.source.block

    @property
    def has_small_weights(self) -> bool:
        """If so, the loop over pixels encloses the one over output channels."""
        activations = self.contract.input.byte_count + self.contract.output.byte_count
        return self.contract.weights.size * self.dot.weights.size < activations

    @property
    def shares_pixels(self) -> bool:
        """Whether threads share out rows rather than channels. Each then keeps its own activations."""
        return self.batch * self.height * self.width >= _MANY_PIXELS or self.plane_count < 4

    @property
    def pixels_per_vector(self) -> int:
        return max(self.lanes // self.channels, 1)

    @property
    def has_matrices(self) -> bool:
        return self.target.multiplies_matrices and self.dot is self.target.byte_dot

    def channels_in(self, planes: range) -> int:
        return min(self.channels - planes.start * self.lanes, len(planes) * self.lanes)

    def is_thin(self, planes: range) -> bool:
        return self.target.is_thin(self.channels_in(planes))

    def roots(self, form: Form) -> tuple[Expr, Expr]:
        """The output's address and value, flattened, with the channel as a plane and a lane."""
        if form not in self._roots:
            memory, output = self.workshop.memory, self.contract.output
            indices, (*_, plane, lane) = axes(output.shape), self.axes
            split = {} if indices[3].is_constant else {indices[3]: plane * self.lanes + lane}
            address, value = (
                memory.layout(output).position(indices),
                memory.flattened(self.epilogue.expression(form)),
            )
            self._roots[form] = substitute(address, split), substitute(value, split)
        return self._roots[form]

    def variants(self, tiles: Sequence[range], is_epilogue_negligible: bool) -> tuple[list[Variant], Buffer]:
        """Of each tile of planes; and what each channel's sum starts from."""
        memory = self.workshop.memory
        spans = [slice(tile.start * self.lanes, tile.stop * self.lanes) for tile in tiles]
        forms, variants = self.epilogue.forms(spans, is_epilogue_negligible), []
        for tile, span, form in zip(tiles, spans, forms, strict=True):
            spare = max(span.stop - self.channels, 0)
            if (
                spare
                and memory.is_blocked(self.contract.output)
                and memory.tolerates_spare_lanes(self.roots(form)[1])
            ):
                spare = 0
            variants.append(Variant(form, len(tile), self.lanes - spare))
        return variants, Buffer.constant(
            np.pad(self.epilogue.start(spans, forms), (0, -self.channels % self.lanes))
        )


def _weight_matrix(contract: Contract) -> Array:
    """[outputs, taps], less the zero point."""
    matrix = contract.weights.value.reshape(contract.output.shape[3], -1)
    if contract.accumulator.is_float:
        return matrix
    return np.asarray(matrix.astype(np.int16) - np.int16(contract.weight_zero))


def split_weights(weights: Array, convolution: Convolution) -> Array:
    """[parts, ...] that add up to the weights.

    uint8 weights less their zero point need 9 bits. What does not fit is nearly all zeros, and runs as
    a few more steps.
    """
    dtype, least, parts = convolution.dot.weights, -127 if convolution.dot.adds_in_words else -128, []
    while dtype.size == 1 and weights.size and (weights.min() < least or weights.max() > 127):
        parts.append(weights.clip(least, 127))
        weights = weights - parts[-1]
    return np.stack([*parts, weights]).astype(dtype.numpy)


class Finisher:
    """Emits a variant's epilogue. Make it before the kernel's loops."""

    def __init__(self, convolution: Convolution, kernel: Kernel, variant: Variant) -> None:
        self._convolution, self._variant = convolution, variant
        storage, (address, value) = (
            kernel.memory.storage(convolution.contract.output),
            convolution.roots(variant.form),
        )
        kernel.pointer(storage)
        kernel.prepare_for([value])
        self._store = Store(Vectors(kernel, convolution.lanes), storage, address, value)

    def finish(self, corner: Corner, runs: Sequence[Sequence[Sum]]) -> None:
        """Each run lists sums that are neighbours in the output's memory."""
        for run in runs:
            self._store.emit([self._point(corner, item) for item in run])

    def _point(self, corner: Corner, item: Sum) -> Point:
        convolution, variant = self._convolution, self._variant
        count = variant.last_lanes if item.plane == variant.planes - 1 else convolution.lanes
        positions = list(map(Position, corner, (0, item.y, item.x, item.plane)))
        if item.pixels > 1:
            count = convolution.channels % convolution.lanes
            positions[2] = Position(
                corner.x, item.x, tuple(lane // count for lane in range(count * item.pixels))
            )
        positions.append(Position(0, 0, tuple(range(count)) * item.pixels))
        return Point(
            dict(zip(convolution.axes, positions, strict=True)),
            count * item.pixels,
            {convolution.epilogue.sums: item.value},
        )

"""L2_NORMALIZATION and LOCAL_RESPONSE_NORMALIZATION, over the last axis."""

from __future__ import annotations

from litekiln.graph.extents import greatest
from litekiln.graph.tensor import DType
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import FLOAT32, INT32, Expr, axes, clamp, constant, load, maximum
from litekiln.kernels.ir.functions import power, square_root
from litekiln.kernels.ir.indexing import Indices, load_padded
from litekiln.kernels.ir.primitives import Fold
from litekiln.lowering.elementwise import FLOAT
from litekiln.lowering.fixed_point import inverse_square_root, scale_by
from litekiln.lowering.node import Node, Support, require
from litekiln.lowering.quantized import EIGHT_BIT, fused_activation, require_same_type, require_type
from litekiln.lowering.reducing import Folding

_LEAST_NORM = 1e-6


def _square(value: Expr) -> Expr:
    return value * value


def _quantized_l2_normalization(node: Node, rows: Folding) -> Buffer:
    source = node.input(0)
    output = node.output
    middle = output.dtype.limits[0] + 128
    require(
        (output.scale, output.zero_point) == (1 / 128, middle),
        f"the output must have scale 1/128 and zero point {middle}",
    )

    def centred(at: Indices) -> Expr:
        return load(source.buffer, at) - source.zero_point

    sums = rows.fold(Fold.SUM, INT32, lambda at: _square(centred(at)))
    mantissa, exponent = inverse_square_root(load(sums, axes(sums.shape)))
    mantissas = rows.each_result(INT32, lambda _: mantissa)
    # uint8 gains its factor of 128 before the multiplication, and int8 through the exponent.
    early = 7 if output.dtype is DType.UINT8 else 0

    def element(at: Indices) -> Expr:
        scaled = scale_by(centred(at) << early, load(mantissas, at), exponent + (7 - early))
        return clamp(scaled + middle, *output.dtype.limits)

    return rows.each_element(output.dtype, element)


def validate_l2_normalization_operator(node: Node) -> Buffer:
    source = node.input(0).buffer
    rows = Folding.rows(node.build, node.output.shape)
    require_type(node.input(0), (*FLOAT, *EIGHT_BIT))
    require_same_type(node.input(0), node.output)
    require(fused_activation(node) == "NONE", "a fused activation is not supported")
    if source.dtype in EIGHT_BIT:
        return _quantized_l2_normalization(node, rows)
    gains = rows.fold(
        Fold.SUM,
        FLOAT32,
        lambda at: _square(load(source, at)),
        lambda total: 1 / maximum(_LEAST_NORM, square_root(total)),
    )
    return rows.each_element(FLOAT32, lambda at: load(source, at) * load(gains, at))


def _over_power(value: Expr, base: Expr, exponent: float) -> Expr:
    """value / base ** exponent, by square roots for the exponents that networks use."""
    root = square_root(base)
    usual = {1.0: base, 0.5: root, 0.75: root * square_root(root)}
    return value / usual[exponent] if exponent in usual else value * power(base, constant(-exponent, FLOAT32))


def validate_local_response_normalization_operator(node: Node) -> Buffer:
    """The window reaches `radius` channels each way, as in TensorFlow and TfLite's default kernel.

    The reference kernel alone leaves out the last of them.
    """
    source = node.input(0).buffer
    options = node.options
    require_type(node.input(0), FLOAT)
    require(options["radius"] >= 0, "the radius must not be negative")
    radius = min(options["radius"], greatest(source.shape[-1]))

    def neighbour(at: Indices, offset: Indices) -> Expr:
        return _square(load_padded(source, [*at[:-1], at[-1] + offset[0] - radius], 0.0))

    def finish(total: Expr, at: Indices) -> Expr:
        return _over_power(load(source, at), total * options["alpha"] + options["bias"], options["beta"])

    return node.build.reduce(source.shape, FLOAT32, Fold.SUM, (2 * radius + 1,), neighbour, finish)


OPERATORS = {
    "L2_NORMALIZATION": Support(validate_l2_normalization_operator, "float32, int8, uint8"),
    "LOCAL_RESPONSE_NORMALIZATION": Support(
        validate_local_response_normalization_operator,
        "float32",
        "the default kernel's window, one channel wider than the reference kernel's",
    ),
}

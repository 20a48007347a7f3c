"""Recipes of elementwise operators and reductions. Those with jumps take only operands that are exact."""

import math

import numpy as np

from litekiln.graph.tensor import DType, Quantization
from tests.delegate.random_graphs.grower import FLOAT, QUANTIZED, REAL, insist, integers

NUMBERS = (*REAL, DType.INT32)
LONGEST_SOFTMAX = 512  # the oracle aborts if an 8-bit row's exponentials add up to this
_MAGNITUDES = {  # of a result, given those of the operands
    **dict.fromkeys(["ADD", "SUB"], lambda left, right: left + right),
    "MUL": lambda left, right: left * right,
    "SQUARED_DIFFERENCE": lambda left, right: (left + right) ** 2,
}
_ACTIVATIONS = (
    "RELU",
    "RELU6",
    "RELU_N1_TO_1",
    "RELU_0_TO_1",
    "HARD_SWISH",
    "GELU",
    "ELU",
    "LEAKY_RELU",
    "PRELU",
)
_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")


def fused_activation(grower):
    return {
        "fused_activation_function": grower.random.choice(
            ["NONE"] * 4 + ["RELU", "RELU", "RELU6", "RELU_N1_TO_1"]
        )
    }


def _exact(grower, dtypes):
    return grower.pick(dtypes, where=grower.is_exact)


def _pair(grower, first, same_scale=False):
    """`first` and an operand that broadcasts with it, in either order."""
    shape = grower.shape(first)
    some_axes = [size if grower.chance(0.5) else 1 for size in shape]
    widened = [grower.random.randint(1, 4) if size == 1 else size for size in shape]
    pair = [
        first,
        grower.like(
            first, grower.random.choice([shape] * 3 + [shape[-1:], (), some_axes, widened]), same_scale
        ),
    ]
    return pair if grower.chance(0.7) else pair[::-1]


def binary(grower):
    code = grower.random.choice(
        ["ADD"] * 3 + ["MUL"] * 3 + ["SUB", "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM"]
    )
    operands = _pair(grower, grower.pick(NUMBERS), same_scale=code not in _MAGNITUDES)
    magnitude = _MAGNITUDES[code](*map(grower.magnitude, operands)) if code in _MAGNITUDES else None
    insist(grower.info(operands[0]).dtype is not DType.INT32 or (magnitude or 0) < 2**31)
    options = fused_activation(grower) if code in ("ADD", "SUB", "MUL") else {}
    if code in ("ADD", "SUB"):  # the oracle aborts if it has to broadcast on its power-of-two path
        options["pot_scale_int16"] = grower.shape(operands[0]) == grower.shape(operands[1])
    grower.add(code, operands, magnitude, **options)


def division(grower):
    code = grower.random.choice(["DIV", "DIV", "FLOOR_DIV", "FLOOR_MOD", "ATAN2"])
    left, right = _pair(grower, grower.pick(NUMBERS))
    divisors = np.abs(grower.real(right))
    insist(divisors.min() > 0 and (code == "DIV" or (grower.is_exact(left) and grower.is_exact(right))))
    insist(code == "DIV" or not grower.info(left).quantization)
    grower.add(code, [left, right], 3 * grower.magnitude(left) / np.median(divisors))


def sum_of_many(grower):
    first = grower.pick((*FLOAT, DType.INT32))
    grower.add("ADD_N", [first, *(grower.like(first) for _ in range(grower.random.randint(1, 3)))])


def activation(grower, source=None):
    source, code = grower.pick() if source is None else source, grower.random.choice(_ACTIVATIONS)
    options = {
        "LEAKY_RELU": {"alpha": grower.random.uniform(0, 1.5)},
        "GELU": {"approximate": grower.chance(0.5)},
    }
    slopes = (
        [grower.constant(grower.shape(source)[-1:], grower.info(source).dtype)] if code == "PRELU" else []
    )
    grower.add(code, [source, *slopes], grower.magnitude(source), **options.get(code, {}))


def _fixed_scale(dtype, least, greatest):
    """The one quantization that TfLite allows for a result between these bounds."""
    if dtype not in QUANTIZED:
        return None
    scale = (greatest - least) / 256
    zero = dtype.limits[0] + min(round(-least / scale), 255)
    return Quantization.per_tensor(*((2**-15, 0) if dtype is DType.INT16 else (scale, zero)))


def logistic(grower, source):
    return grower.add("LOGISTIC", [source], quantization=_fixed_scale(grower.info(source).dtype, 0, 1))


def bounded(grower):
    bounds = {
        "LOGISTIC": (0, 1),
        "SOFTMAX": (0, 1),
        "TANH": (-1, 1),
        "L2_NORMALIZATION": (-1, 1),
        "LOG_SOFTMAX": (-16, 0),
    }
    source, code = grower.pick(ranks=range(1, 5)), grower.random.choice([*bounds, "SOFTMAX"])
    insist(
        code != "SOFTMAX" or grower.info(source).dtype.size > 1 or grower.shape(source)[-1] < LONGEST_SOFTMAX
    )
    options = {"beta": grower.random.choice([1.0, 0.3, 2.5])} if code == "SOFTMAX" else {}
    grower.add(code, [source], quantization=_fixed_scale(grower.info(source).dtype, *bounds[code]), **options)


def function(grower):
    source, code = grower.pick(NUMBERS), grower.random.choice(["ABS", "NEG", "SQUARE", "SIN", "COS", "EXP"])
    magnitude = grower.magnitude(source)
    grower.add(code, [source], math.exp(min(magnitude, 8)) if code == "EXP" else magnitude)


def function_of_positives(grower):
    source, code = grower.pick(), grower.random.choice(["SQRT", "RSQRT", "LOG", "POW"])
    if grower.real(source).min() <= 0:
        source = grower.add("ABS", [source], grower.magnitude(source))
    if grower.info(source).dtype.is_float:
        source = grower.add("ADD", [source, np.array(0.1, np.float32)])
    exponent = [np.array(grower.random.choice([2, 3, 0.5, -1.3]), np.float32)] if code == "POW" else []
    grower.add(code, [source, *exponent], 4.0)


def rounding(grower):
    grower.add(grower.random.choice(["FLOOR", "CEIL", "ROUND", "SIGN"]), [_exact(grower, FLOAT)])


def conversion(grower):
    source, dtype = grower.pick(), grower.random.choice(REAL)
    if dtype.is_float:
        grower.add("DEQUANTIZE", [source])
    else:
        grower.add("QUANTIZE", [source], grower.magnitude(source), dtype=dtype)


def cast(grower):
    source = grower.pick(
        DType, where=lambda index: grower.is_exact(index) and not grower.info(index).quantization
    )
    dtype = grower.random.choice([DType.FLOAT32] * 3 + [DType.INT32, DType.INT64, DType.BOOL])
    grower.add("CAST", [source], dtype=dtype)


def choice(grower):
    def comparison(source):
        operands = _pair(grower, source)
        insist(all(map(grower.is_exact, operands)))
        return grower.add(grower.random.choice(_COMPARISONS), operands)

    source = _exact(grower, NUMBERS)
    condition = comparison(source)
    if grower.chance(0.3):
        condition = grower.add(
            grower.random.choice(["LOGICAL_AND", "LOGICAL_OR"]), [condition, comparison(source)]
        )
    if grower.chance(0.2):
        condition = grower.add("LOGICAL_NOT", [condition])
    grower.add(
        grower.random.choice(["SELECT", "SELECT_V2", "SELECT_V2"]), [condition, *_pair(grower, source, True)]
    )


def reduction(grower):
    source = grower.pick((*NUMBERS, DType.BOOL), range(1, 7))
    shape, dtype = grower.shape(source), grower.info(source).dtype
    codes = ["MEAN"] * 3 + ["SUM"] * 2 + ["REDUCE_MAX", "REDUCE_MIN"] + ["REDUCE_PROD"] * dtype.is_float
    code = grower.random.choice(["REDUCE_ANY", "REDUCE_ALL"] if dtype is DType.BOOL else codes)
    axes = grower.random.sample(range(-len(shape), 0), grower.random.randint(1, min(len(shape), 2)))
    count = math.prod(shape[axis] for axis in axes)
    insist(code != "REDUCE_PROD" or count < 8)
    growth = {"MEAN": 0.7, "SUM": count**0.7}.get(code) if grower.chance(0.8) else None
    grower.add(
        code,
        [source, integers(axes)],
        growth and growth * grower.magnitude(source),
        keep_dims=grower.chance(0.7),
    )


def position_of_extreme(grower):
    source = grower.pick(NUMBERS, range(1, 7), grower.is_exact)
    axis = integers(grower.random.randrange(len(grower.shape(source))))
    grower.add(grower.random.choice(["ARG_MAX", "ARG_MIN"]), [source, axis])


def running_sum(grower):
    source = grower.pick((*FLOAT, DType.INT32), range(1, 7))
    axis = integers(grower.random.randrange(len(grower.shape(source))))
    grower.add("CUMSUM", [source, axis], exclusive=grower.chance(0.5), reverse=grower.chance(0.5))


def local_response(grower):
    options = {"radius": grower.random.randint(0, 4), "alpha": 0.3, "beta": grower.random.choice([0.5, 0.75])}
    grower.add("LOCAL_RESPONSE_NORMALIZATION", [grower.pick(FLOAT, [4])], **options)


def normalization(grower):
    source = grower.pick((DType.FLOAT32, DType.INT8), [2, 3, 4])
    axes = integers([1, 2] if len(grower.shape(source)) == 4 and grower.chance(0.6) else [-1])
    size = grower.magnitude(source)
    mean = grower.add("MEAN", [source, axes], size, keep_dims=True)
    squares = grower.add("SQUARED_DIFFERENCE", [source, mean], 2 * size**2)
    variance = grower.add("MEAN", [squares, axes], size**2 / 2, keep_dims=True)
    factor = grower.add("RSQRT", [variance], 4 / size)
    grower.add("MUL", [grower.add("SUB", [source, mean], 1.5 * size), factor], 3.0)


RECIPES = {
    binary: 10,
    activation: 5,
    bounded: 4,
    conversion: 5,
    reduction: 4,
    division: 3,
    **dict.fromkeys([function, function_of_positives, choice, cast, rounding], 2),
    **dict.fromkeys([sum_of_many, position_of_extreme, running_sum, local_response, normalization], 1),
}

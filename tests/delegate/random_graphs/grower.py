"""Grows a graph one operator at a time, running each on the oracle to learn its values."""

import math
from dataclasses import replace

import numpy as np

from litekiln.graph.builder import GraphBuilder
from litekiln.graph.errors import LayerValidationError, UnsupportedError
from litekiln.graph.model import Tensor
from litekiln.graph.tensor import DType, Quantization, TensorInfo
from litekiln.graph.writer import write_model
from litekiln.lowering.graph_lowering import lower_graph
from tests.delegate.random_graphs.sample import STEPS, UNCLAIMED, Sample, Values
from tests.support import oracle, random_array, run_steps
from tests.support.conformance import tolerance_of
from tests.support.dynamic_range import with_asymmetric_inputs
from tests.support.host import OpResolverType

FLOAT = (DType.FLOAT32,)
QUANTIZED = (DType.INT8, DType.UINT8, DType.INT16)
REAL = FLOAT + QUANTIZED

NOISE = 1e-6  # about ten roundings of a float32
SANE_MAGNITUDES = (1e-12, 1e7)  # clear of denormals, which TfLite may flush, and of overflow
WORST_CONDITION = 0.01  # a result less certain than this share of its size would test nothing
# The reference kernel's window is one channel short, so litekiln follows the default kernel.
_RESOLVERS = {"LOCAL_RESPONSE_NORMALIZATION": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES}


class MisfitError(Exception):
    """The recipe does not suit the tensors at hand, so another is tried."""


def insist(condition):
    if not condition:
        raise MisfitError


def integers(values):
    return np.array(values, np.int32)


class Grower:
    def __init__(self, random, largest):
        self.random, self.largest = random, largest
        self.generator = np.random.default_rng(random.getrandbits(32))  # for whole arrays
        self.builder, self.values, self.pool = GraphBuilder(), {}, []
        self.info = self.builder.info
        self.wild_scales = random.choice([0, 0, 0.1, 0.4])  # the chance that a scale is far off

    @property
    def sample(self):
        return Sample(self.builder.graph, self.values)

    def chance(self, probability):
        return self.random.random() < probability

    def shape(self, index):
        return self.info(index).shape

    def real(self, index):
        """The numbers that a tensor stands for."""
        stored = self.values[index].exact if index in self.values else self.builder.graph.tensors[index].data
        stored, scaling = stored.astype(np.float64), self.info(index).quantization
        return (stored - scaling.zero_points[0]) * scaling.scales[0] if scaling else stored

    def magnitude(self, *indices):
        return max(float(np.abs(self.real(index)).max(initial=0)) for index in indices) or 1.0

    def is_exact(self, index):
        return index not in self.values or self.values[index].shaken is None

    def pick(self, dtypes=REAL, ranks=range(7), where=lambda _: True):
        """Mostly the latest tensor that will do, which makes chains; otherwise any, which makes branches."""
        fitting = [
            i for i in self.pool if self.info(i).dtype in dtypes and self.info(i).rank in ranks and where(i)
        ]
        insist(fitting)
        return fitting[-1] if self.chance(0.75) else self.random.choice(fitting)

    def quantization(self, dtype, magnitude):
        if dtype not in QUANTIZED:
            return None
        least, greatest = dtype.limits
        stretch = (
            self.random.uniform(-12, 12) if self.chance(self.wild_scales) else self.random.uniform(-1, 1)
        )
        scale = 2 * magnitude / (greatest - least) * 2**stretch
        scale = 2.0 ** round(math.log2(scale)) if self.chance(0.15) else scale  # these make ties in rounding
        middle = (least + greatest + 1) // 2
        zero = self.random.choice(
            [middle, least, *[self.random.randint(middle - 60, middle + 60)] * 4, greatest]
        )
        return Quantization.per_tensor(scale, 0 if dtype is DType.INT16 else zero)

    def random_values(self, shape, dtype, magnitude=1.0):
        limits = (-magnitude, magnitude) if dtype.is_float else None
        return random_array(shape, dtype, self.generator.integers(2**32), limits, extremes=self.chance(0.2))

    def input(self, shape, dtype, magnitude=1.0, quantization=None):
        insist(math.prod(shape) <= self.largest)
        info = TensorInfo(tuple(shape), dtype, quantization or self.quantization(dtype, magnitude))
        index = self.builder.tensor(Tensor("", info))
        self.values[index] = Values(self.random_values((STEPS, *shape), dtype, magnitude))
        return index

    def constant(self, shape, dtype, magnitude=1.0, quantization=None):
        values = self.random_values(shape, dtype, magnitude)
        return self.builder.constant(values, quantization or self.quantization(dtype, magnitude))

    def like(self, index, shape=None, same_scale=False):
        """Another operand of this one's type: a tensor of the graph, a new input or a constant."""
        info = self.info(index)
        wanted = replace(info, shape=info.shape if shape is None else tuple(shape))
        scale = info.quantization if same_scale else None
        others = [i for i in self.pool if replace(self.info(i), quantization=info.quantization) == wanted]
        others = [i for i in others if not same_scale or self.info(i).quantization == scale]
        if others and self.chance(0.15 if others == [index] else 0.8):
            return self.random.choice([i for i in others if i != index] or others)
        make = self.input if self.chance(0.4) else self.constant
        return make(wanted.shape, info.dtype, self.magnitude(index) * self.random.uniform(0.3, 2), scale)

    def add(self, code, inputs, magnitude=None, **arguments):
        """Add an operator and return its first output. Given a `magnitude`, that gets a scale of its own."""
        if magnitude is not None:
            dtype = arguments.get("dtype") or self.info(next(i for i in inputs if isinstance(i, int))).dtype
            arguments.setdefault("quantization", self.quantization(dtype, magnitude))
        operators = self.builder.graph.operators
        count = len(operators)
        try:
            outputs = self.builder.add_many(code, inputs, **arguments)
            insist(
                all(
                    0 < self.info(index).size <= self.largest and self.info(index).rank <= 6
                    for index in outputs
                )
            )
            alone = self.sample.with_operators(operators[count:])
            if code != UNCLAIMED:
                lower_graph(alone.standalone())  # what litekiln refuses may abort the oracle
            results = self.evaluate(alone)
        except (MisfitError, LayerValidationError, UnsupportedError):
            del operators[count:]
            raise MisfitError from None
        self.values.update(zip(outputs, results, strict=True))
        # An integer that may be a step off is only ever an output: the step would grow without bound.
        self.pool += [index for index in outputs if self.is_exact(index) or self.info(index).dtype.is_float]
        return outputs[0]

    def evaluate(self, alone, may_be_constant=False):
        """The values of the outputs of a sample of one operator."""
        graph = alone.standalone()
        model, resolver = (
            write_model(with_asymmetric_inputs(graph)),
            _RESOLVERS.get(graph.operators[0].code, OpResolverType.BUILTIN_REF),
        )

        def run(shaken):
            try:
                results = run_steps(
                    oracle(model, experimental_op_resolver_type=resolver), alone.steps(shaken)
                )
            except (RuntimeError, ValueError):
                raise MisfitError from None
            return [np.stack(steps) for steps in zip(*results, strict=True)]

        exact, rounding = run(shaken=False), tolerance_of(graph)
        if rounding == "exact" and all(map(self.is_exact, alone.inputs)):
            return [self._vetted(Values(array), may_be_constant) for array in exact]
        # A sum is off in proportion to its terms, and a function such as log or sin even where it is zero.
        floor = {"exact": 0, "function": 0.1, "sum": self.magnitude(*alone.inputs) if alone.inputs else 1}[
            rounding
        ]
        pairs = zip(exact, run(shaken=True), strict=True)
        return [
            self._vetted(Values(array, self._with_noise(shaken, floor)), may_be_constant)
            for array, shaken in pairs
        ]

    def _with_noise(self, array, floor):
        if array.dtype.kind != "f":
            return array
        insist(np.isfinite(array).all())
        size = max(float(np.abs(array).max()), floor)
        noise = self.generator.uniform(0.5, 1, array.shape) * self.generator.choice([-1, 1], array.shape)
        return (array + NOISE * size * noise).astype(array.dtype)

    def _vetted(self, values, may_be_constant):
        sizes = np.abs(values.exact.astype(np.float64))
        insist(sizes.max() < SANE_MAGNITUDES[1] and sizes[sizes > 0].min(initial=1) > SANE_MAGNITUDES[0])
        if values.exact.dtype.kind == "f":
            insist(values.tolerance <= WORST_CONDITION * sizes.max())
        # A constant result hides what came before.
        insist(may_be_constant or len(np.unique(values.exact)) > 1 or self.chance(0.1))
        return values

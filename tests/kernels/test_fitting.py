"""A fitted multiply-add equals the requantization's definition on every accumulator in its range."""

import numpy as np
import pytest

from litekiln.kernels.cpu.vectors import requantize_fma as fitting
from litekiln.kernels.ir.evaluate import evaluate
from litekiln.kernels.ir.expression import INT32, total
from litekiln.kernels.ir.requantize import Requantization, Rounding, requantize

RANGES = {
    "relu": (-128, (-128, 127)),
    "relu6": (-20, (-20, 93)),
    "both signs": (7, (-128, 127)),
    "uint8": (131, (0, 255)),
    "negative only": (127, (-128, 127)),
}
TIES = [2.0**-9, 3 * 2.0**-8, 0.5, 0.1, 1.0, 1.75]


def defined(requantization, channel, values):
    source = total(INT32, INT32.limits)
    return evaluate(requantize(source, requantization, channel), {source: values}, {})


def fitted(fit, channel, values):
    """What the documentation of `Fit` says. In float64, the product of two float32s is exact."""

    def wrapped(field):
        return field[channel].astype(np.int32)

    bits = (values + wrapped(fit.start)) * wrapped(fit.factor)
    is_negative = (bits < wrapped(fit.zero_crossing)) & fit.is_two_sided
    bits = np.where(is_negative, bits + wrapped(fit.negative_shift), bits)
    addend = np.where(is_negative, fit.negative_addend[channel], fit.addend[channel])
    product = bits.view(np.float32).astype(np.float64) * float(fit.slope[channel])
    # The addend is whole and even or odd, and float32 holds only whole numbers there.
    parity = addend.astype(np.float64) % 2
    result = (np.rint(product + parity) - parity + addend).astype(np.float32)
    return result.view(np.int32) - fitting.MAGIC_BITS


@pytest.mark.parametrize("rounding", [Rounding.DOUBLE, Rounding.FLOAT64], ids=lambda item: item.value)
@pytest.mark.parametrize("kind", RANGES)
def test_a_fit_is_exact_on_every_reachable_accumulator(kind, rounding):
    random = np.random.default_rng(list(RANGES).index(kind))
    multipliers = np.append(np.exp2(random.uniform(-10, -2, 26)), TIES)
    requantization = Requantization.of(multipliers, rounding, *RANGES[kind])
    # Some ranges saturate at both ends, and some cover a few steps of the output or none.
    least, greatest = np.sort(random.uniform(-330, 330, (2, len(multipliers))) / multipliers, 0).astype(int)
    assert fitting.can_fit(requantization)
    fit = fitting.fit(requantization, least, greatest)
    assert np.count_nonzero(fit.factor[: -len(TIES)]) >= 23, "nearly every ordinary channel has a fit"
    for channel in map(int, np.flatnonzero(fit.factor)):
        values = np.arange(least[channel], greatest[channel] + 1, dtype=np.int32)
        results = fitted(fit, channel, values)
        assert np.abs(results).max() <= fit.reach[channel]
        clamped = results.clip(requantization.low, requantization.high)
        np.testing.assert_array_equal(clamped, defined(requantization, channel, values), f"channel {channel}")


def test_a_channel_that_could_overflow_is_not_fitted():
    requantization = Requantization.of([1.5, 2.0**-40], limits=(-128, 127))
    assert not fitting.fit(requantization, np.full(2, -(2**30)), np.full(2, 2**30)).factor.any()

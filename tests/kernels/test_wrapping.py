"""Simplifying with free sizes must not forget that arithmetic on data wraps around."""

import pytest

from litekiln.graph.extents import FreeSizes
from litekiln.kernels.ir.buffer import Buffer
from litekiln.kernels.ir.expression import INT32, as_index, clamp, load, maximum, minimum, total


@pytest.mark.parametrize("source", [total(INT32, INT32.limits), load(Buffer((1,), INT32), (as_index(0),))])
def test_a_product_that_wraps_around_is_compared_as_it_wraps(source):
    size = FreeSizes().add(5)
    small = clamp(source, 0, as_index(size))
    wrapped = (clamp(small, -128, 127) - 0x13000000) * 23
    limit = 0x4B000000
    assert not (wrapped < limit).is_constant
    assert maximum(wrapped, limit).op.name == "MAXIMUM"
    assert minimum(wrapped, limit).op.name == "MINIMUM"

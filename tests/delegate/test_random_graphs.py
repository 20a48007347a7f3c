import contextlib
import random
import zlib
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, assume, given, note, seed, settings
from hypothesis import strategies as st

from litekiln.kernels.reference import ReferenceProgram
from tests.delegate.random_graphs import guarded_programs, random_sample, with_resizes
from tests.delegate.random_graphs.sample import KNOWN_GENERAL_PROGRAM

GRAPHS = {"CpuRef": 40}  # any other back end has to compile them
FEW_GRAPHS = 8


def test_random_graphs_match_the_reference(backend):
    @seed(zlib.crc32(backend.encode()))
    @settings(
        max_examples=GRAPHS.get(backend, FEW_GRAPHS),
        database=None,
        deadline=None,
        phases=[Phase.generate],  # the script shrinks by dropping operators, which is far quicker
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True), st.booleans())
    def check(source, is_guarded):
        sample = random_sample(source)
        assume(sample.graph.operators)
        note(str(sample))
        with guarded_programs(sample.has_small_caches) if is_guarded else contextlib.nullcontext():
            sample.check(backend)

    check()


def test_resized_graphs_match_the_reference():
    served = Counter()
    for number in range(FEW_GRAPHS // 2):
        source = random.Random(number)
        sample = with_resizes(random_sample(source, 2000), source, 4, 2000)
        with guarded_programs(sample.has_small_caches) if number % 2 else contextlib.nullcontext():
            served += sample.check("CpuAcc")
    assert served[KNOWN_GENERAL_PROGRAM]


def test_a_wrong_result_is_noticed():
    sample = random_sample(random.Random(1))
    expected = sample.values[sample.outputs[-1]]
    for array in (expected.exact, expected.shaken):
        if array is not None:
            array[...] = array[::-1].copy()
    with pytest.raises(AssertionError, match="differ"):
        sample.check("CpuRef")


def test_the_guards_notice_an_output_that_is_not_written(monkeypatch):
    monkeypatch.setattr(ReferenceProgram, "run", lambda *_: None)
    with guarded_programs(), pytest.raises(RuntimeError, match="depends on what memory held"):
        random_sample(random.Random(1)).check("CpuRef")

"""Right answers that were computed another way must pass, and slightly wrong ones must not."""

from dataclasses import replace

import numpy as np
import pytest

from litekiln.analysis.differences import FLOAT_TOLERANCE
from litekiln.analysis.judge import Judge
from litekiln.analysis.session import Session, Subject
from litekiln.graph.tensor import DType, Quantization
from tests.delegate.models import integers, quantized_network, start
from tests.support import model_bytes


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def judge_of(graph, *inputs):
    return Judge(Subject(model_bytes(graph)), inputs, 1, FLOAT_TOLERANCE, is_reference=True)


def accepts(judge, values):
    (found,) = judge.differences([np.asarray(values).astype(judge.expected[0].dtype)])
    return found.agrees


def product(rows, weights, finish=lambda builder, y: y, **options):
    builder, x = start((rows, weights.shape[1]))
    return builder.finish([finish(builder, builder.add("FULLY_CONNECTED", [x, weights, None], **options))])


def exactly(values, weights):
    return values.astype(np.float64) @ weights.T


@pytest.mark.parametrize("activation", ["NONE", "RELU"])
def test_a_sum_that_cancels_is_judged_by_its_terms(activation):
    weights = normal(256, 2048)
    weights -= weights.mean(axis=1, keepdims=True)
    values = np.ones((1, 2048), np.float32)
    judge = judge_of(product(1, weights, fused_activation_function=activation), values)
    right = exactly(values, weights)
    right = right.clip(0) if activation == "RELU" else right
    assert not judge.strict_differences([right.astype(np.float32)])[0].agrees
    assert accepts(judge, right)
    assert not accepts(judge, right + 0.02)


def test_large_rows_do_not_loosen_the_bound_of_a_small_one():
    weights, values = normal(64, 256), normal(32, 256, seed=1)
    values[1:] *= 1e9
    judge = judge_of(product(32, weights), values)
    answer = exactly(values, weights)
    assert accepts(judge, answer)
    answer[0, 5] += 0.05
    assert not accepts(judge, answer)


def dynamic_range_network(layers, is_float=False, **options):
    builder, x = start((16, 128))
    for seed in range(layers):
        steps = np.rint(normal(128, 128, seed=seed) * 30).clip(-127, 127).astype(np.int8)
        weights = (
            steps * np.float32(0.004) if is_float else builder.constant(steps, Quantization.per_tensor(0.004))
        )
        x = builder.add("FULLY_CONNECTED", [x, weights, None], fused_activation_function="RELU", **options)
    return builder.finish([x])


@pytest.mark.parametrize("layers", [1, 4])
def test_dynamic_range_layers_may_quantize_their_inputs_another_way(layers):
    values = normal(16, 128, seed=9)
    judge = judge_of(dynamic_range_network(layers), values)
    for way in ({"is_float": True}, {"asymmetric_quantize_inputs": True}):
        subject = Subject(model_bytes(dynamic_range_network(layers, **way)))
        (answer,) = Session(subject, None, is_reference=True).infer([values])
        assert np.abs(answer - judge.expected[0]).max() > 0.01
        assert accepts(judge, answer)
    assert not accepts(judge, answer * 1.2)


def test_an_index_may_flip_only_at_a_near_tie():
    weights, values = normal(3, 512), normal(64, 512, seed=1)
    weights[1] = np.nextafter(weights[0], normal(512, seed=2) * 100)
    graph = product(
        64, weights, lambda builder, y: builder.add("ARG_MAX", [y, integers(1)], output_type=DType.INT32)
    )
    judge = judge_of(graph, values)
    answer = exactly(values, weights).argmax(axis=1)
    assert (answer != judge.expected[0]).any()
    assert accepts(judge, answer)
    assert not accepts(judge, np.where(answer == 2, 0, answer))


def test_integers_that_no_float_sum_feeds_must_be_equal():
    graph = quantized_network()
    judge = judge_of(graph, *Subject(model_bytes(graph)).random_inputs())
    answer = judge.expected[0].copy()
    assert accepts(judge, answer)
    answer.flat[7] ^= 1
    assert not accepts(judge, answer)


def test_a_model_that_cannot_be_rewritten_is_held_to_stocks_error():
    weights, values = normal(512, 1024), normal(8, 1024, seed=1)
    subject = Subject(model_bytes(product(8, weights)))
    vars(subject)["model"] = replace(subject.model, omissions=["a field of a newer schema"])
    judge = Judge(subject, [values], 1, FLOAT_TOLERANCE, is_reference=True)
    assert accepts(judge, exactly(values, weights)) and judge.has_estimated_from_stock
    assert not accepts(judge, exactly(values, weights) + 0.01)

"""Models of sequences: a transformer encoder, and a keyword spotter that takes one step of audio a call."""

from __future__ import annotations

import numpy as np

from benchmarks.zoo.network import Network, integers
from litekiln.graph.model import Graph

TOKENS, WIDTH, HEADS, LAYERS = 128, 256, 4, 4  # BERT-Mini's sizes
BANDS, KEYWORDS = 40, 12


def transformer() -> Graph:
    network = Network()
    features = network.source("embeddings", 1, TOKENS, WIDTH)
    features = network.normalized(
        network.add("ADD", [features, network.normal((1, TOKENS, WIDTH), 0.5)]), [2]
    )
    for _ in range(LAYERS):
        features = network.normalized(network.add("ADD", [features, _attention(network, features)]), [2])
        mixed = network.dense(network.dense(features, 4 * WIDTH, "GELU"), WIDTH)
        features = network.normalized(network.add("ADD", [features, mixed]), [2])
    return network.finish([features])


def _attention(network: Network, source: int) -> int:
    def by_head(*order: int) -> int:
        return network.transposed(
            network.reshaped(network.dense(source, WIDTH), 1, TOKENS, HEADS, -1), *order
        )

    scores = network.add("BATCH_MATMUL", [by_head(0, 2, 1, 3), by_head(0, 2, 3, 1)])
    weights = network.add(
        "SOFTMAX", [network.add("MUL", [scores, np.array((WIDTH / HEADS) ** -0.5, np.float32)])]
    )
    values = network.transposed(network.add("BATCH_MATMUL", [weights, by_head(0, 2, 1, 3)]), 0, 2, 1, 3)
    return network.dense(network.reshaped(values, 1, TOKENS, WIDTH), WIDTH)


def streaming_audio() -> Graph:
    """Each convolution's past inputs are an input and an output, which the caller carries over."""
    network = Network()
    states: list[int] = []

    def over_time(frame: int, length: int) -> int:
        past = network.source(f"state_{len(states)}", 1, length - 1, 1, network.channels(frame))
        window = network.joined([past, frame], axis=1)
        bounds = [integers([0, 1, 0, 0]), integers([0] * 4), integers([1] * 4)]
        states.append(network.add("STRIDED_SLICE", [window, *bounds], begin_mask=0b1101, end_mask=0b1111))
        return window

    frame = network.reshaped(network.source("bands", 1, 1, BANDS), 1, 1, 1, BANDS)
    features = network.convolution(over_time(frame, 5), 48, (5, 1), activation="RELU", padding="VALID")
    for length in (3, 5, 9, 13, 17, 21):
        filtered = network.convolution(over_time(features, length), None, (length, 1), padding="VALID")
        signal, gate = network.add_many(
            "SPLIT", [integers(3), network.convolution(filtered, 96)], num_splits=2
        )
        gated = network.add("MUL", [network.add("TANH", [signal]), network.add("LOGISTIC", [gate])])
        features = network.add(
            "ADD", [features, network.convolution(gated, 48)], fused_activation_function="RELU"
        )
    scores = network.dense(network.reshaped(over_time(features, 16), 1, -1), KEYWORDS)
    return network.finish([network.add("SOFTMAX", [scores]), *states])

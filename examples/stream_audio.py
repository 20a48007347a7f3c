"""Remove noise from a WAV file 8 ms at a time, as a live stream would, and print the time a block takes.

The model maps a block's spectrum and its own state to a mask and the next state, as DTLN's first stage does.
Without --model it is a small noise gate, whose state is a running estimate of the noise.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import soundfile
from ai_edge_litert.interpreter import Interpreter, load_delegate

import litekiln
from litekiln.graph.builder import GraphBuilder
from litekiln.graph.tensor import Array, DType, TensorInfo
from litekiln.graph.writer import write_model

RATE, WINDOW, BLOCK = 16_000, 512, 128
SPECTRUM = (1, 1, WINDOW // 2 + 1)


def noise_gate() -> bytes:
    """The estimate moves a small step up or down in each block, so it settles on each frequency's median."""
    graph, info = GraphBuilder(), TensorInfo(SPECTRUM, DType.FLOAT32)
    spectrum, state = graph.input("spectrum", info), graph.input("log_noise", info)

    def apply(code: str, *operands: int | float) -> int:
        return graph.add(code, [np.array(x, np.float32) if isinstance(x, float) else x for x in operands])

    excess = apply("SUB", apply("LOG", apply("ADD", spectrum, 1e-6)), state)
    mask = apply("LOGISTIC", apply("MUL", apply("SUB", excess, 1.0), 4.0))
    return write_model(graph.finish([mask, apply("ADD", state, apply("MUL", apply("TANH", excess), 0.03))]))


class Denoiser:
    """All the compiling happens here, so the first block is as quick as the rest."""

    def __init__(self, model: bytes) -> None:
        delegate = load_delegate(litekiln.library_path())
        self._interpreter = interpreter = Interpreter(model_content=model, experimental_delegates=[delegate])
        interpreter.allocate_tensors()
        inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
        if (len(inputs), len(outputs)) != (2, 2) or tuple(inputs[0]["shape"]) != SPECTRUM:
            raise ValueError(
                f"the model must take a spectrum of {SPECTRUM} and a state, and give two outputs"
            )
        self._inputs, self._outputs = ([each["index"] for each in group] for group in (inputs, outputs))
        self._state = np.zeros(inputs[1]["shape"], np.float32)
        self._heard, self._pending = np.zeros(WINDOW), np.zeros(WINDOW)

    def process(self, block: Array) -> Array:
        """The result is WINDOW - BLOCK samples behind the input."""
        self._heard = np.concatenate([self._heard[BLOCK:], block])
        spectrum = np.fft.rfft(self._heard)
        magnitudes = np.abs(spectrum).astype(np.float32).reshape(SPECTRUM)
        for index, values in zip(self._inputs, (magnitudes, self._state), strict=True):
            self._interpreter.set_tensor(index, values)
        self._interpreter.invoke()
        mask, self._state = map(self._interpreter.get_tensor, self._outputs)
        cleaned = np.fft.irfft(spectrum * mask.ravel()) * (BLOCK / WINDOW)
        self._pending = np.concatenate([self._pending[BLOCK:], np.zeros(BLOCK)]) + cleaned
        return self._pending[:BLOCK]


def read_samples(path: Path) -> Array:
    """As one channel, from -1 to 1."""
    with path.open("rb") as file:
        samples, rate = soundfile.read(file, always_2d=True)
    if rate != RATE:
        raise ValueError(f"{path} must be at {RATE} Hz, not {rate}")
    return samples.mean(axis=1)


def write_samples(path: Path, samples: Array) -> None:
    with path.open("wb") as file:
        soundfile.write(file, samples.clip(-1, 1), RATE, "PCM_16", format="WAV")


def stream(denoiser: Denoiser, samples: Array) -> Array:
    delay = WINDOW - BLOCK
    blocks, seconds = [], []
    for block in np.pad(samples, (0, delay + -len(samples) % BLOCK)).reshape(-1, BLOCK):
        start = time.perf_counter()
        blocks.append(denoiser.process(block))
        seconds.append(time.perf_counter() - start)
    median, longest = np.median(seconds) * 1e6, max(seconds) * 1e6
    print(
        f"{len(blocks)} blocks of {BLOCK / RATE * 1e6:.0f} us: "
        f"median {median:.0f} us, longest {longest:.0f} us"
    )
    return np.concatenate(blocks)[delay:][: len(samples)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("noisy", type=Path, help="a WAV file at 16 kHz")
    parser.add_argument("cleaned", type=Path, help="the WAV file to write")
    parser.add_argument("--model", type=Path, help="a .tflite file (default: a noise gate)")
    arguments = parser.parse_args()
    try:
        samples = read_samples(arguments.noisy)
        denoiser = Denoiser(arguments.model.read_bytes() if arguments.model else noise_gate())
        write_samples(arguments.cleaned, stream(denoiser, samples))
    except soundfile.LibsndfileError:
        sys.exit(f"stream_audio.py: {arguments.noisy} is not a WAV file")
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"stream_audio.py: {error}")


if __name__ == "__main__":
    main()

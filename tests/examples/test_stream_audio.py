import sys

import numpy as np
import pytest

from examples import stream_audio
from examples.stream_audio import RATE, read_samples, write_samples
from litekiln.plugin import observe


def test_the_gate_keeps_a_tone_and_lowers_the_noise(tmp_path, monkeypatch):
    seconds = np.arange(3 * RATE + 5) / RATE
    tone = 0.3 * np.sin(2 * np.pi * 500 * seconds) * (seconds > 2.8)
    noise = np.random.default_rng(0).normal(0, 0.02, len(seconds))
    write_samples(tmp_path / "noisy.wav", tone + noise)
    monkeypatch.setattr(sys, "argv", ["stream", str(tmp_path / "noisy.wav"), str(tmp_path / "cleaned.wav")])
    with observe() as observation:
        stream_audio.main()
    assert observation.claims[0].nodes and not observation.claims[0].refusals
    error = read_samples(tmp_path / "cleaned.wav") - tone
    assert error[2 * RATE :].std() < noise.std() * 0.7 and error[RATE : 2 * RATE].std() < noise.std() / 3


def test_another_kind_of_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "a.wav").write_bytes(b"ID3")
    monkeypatch.setattr(sys, "argv", ["stream", str(tmp_path / "a.wav"), str(tmp_path / "b.wav")])
    with pytest.raises(SystemExit, match="not a WAV file"):
        stream_audio.main()

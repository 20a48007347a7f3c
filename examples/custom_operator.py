"""Define a custom operator, RmsNorm, and run a model that stock TfLite has no kernel for.

    uv run examples/custom_operator.py
    uv run litekiln inspect rms_norm.tflite --operator-files examples/custom_operator.py

It writes a small model that uses the operator, runs it, and prints how far the result is from NumPy's.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, load_delegate

import litekiln
from litekiln.custom import Build, Tensor, require, sqrt
from litekiln.graph import DType, TensorInfo
from litekiln.graph.builder import GraphBuilder
from litekiln.graph.writer import write_model

ROWS, DEPTH, EPSILON = 16, 96, 1e-3


@litekiln.operator("RmsNorm", shape=lambda x, gain: x.shape)
def rms_norm(build: Build, x: Tensor, gain: Tensor, epsilon: float = 1e-6) -> Tensor:
    """Each row over its root mean square, times a gain for each channel."""
    rows, depth = x.shape[:-1], x.shape[-1]
    require(gain.shape == (depth,), "the gain must be as long as a row")
    squares = build.sum(rows, [depth], lambda *at: x[at] * x[at])
    factors = build.map(rows, lambda *row: 1 / sqrt(squares[row] / depth + epsilon))
    return build.map(x.shape, lambda *at: x[at] * factors[at[:-1]] * gain[at[-1]])


def small_model(gain: np.ndarray) -> bytes:
    """RmsNorm and then a ReLU, as a converter would write them."""
    builder = GraphBuilder()
    x = builder.input("x", TensorInfo((ROWS, DEPTH), DType.FLOAT32))
    normalized = builder.add("RmsNorm", [x, gain], epsilon=EPSILON)
    return write_model(builder.finish([builder.add("RELU", [normalized])]))


def run(model: Path, x: np.ndarray) -> np.ndarray:
    interpreter = Interpreter(str(model), experimental_delegates=[load_delegate(litekiln.library_path())])
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--output", type=Path, default=Path("rms_norm.tflite"), help="where to write the model"
    )
    model = parser.parse_args().output
    generator = np.random.default_rng(0)
    x = generator.standard_normal((ROWS, DEPTH), np.float32)
    gain = generator.standard_normal(DEPTH, np.float32)
    model.write_bytes(small_model(gain))
    expected = np.maximum(x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * gain, 0)
    print(f"largest difference from NumPy: {np.abs(run(model, x) - expected).max():.1e}")


if __name__ == "__main__":
    main()

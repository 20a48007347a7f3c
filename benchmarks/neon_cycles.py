"""A stand-in for timing on Arm: llvm-mca's cycles for the inner loops of convolutions.

They are a model's figures, with every load hitting the first cache. The peak is the rate at which that
model issues the loop's own multiply instruction.
"""

from __future__ import annotations

import argparse
import json
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from benchmarks.inner_loops import InnerLoop, inner_loops
from litekiln.kernels.cpu.targets.catalogue import TARGETS

_ITERATIONS = 100
_DEPTHWISE_TAPS = 9
_REGISTER_BYTES = {"q": 16, "d": 8, "x": 8, "s": 4, "w": 4}
_ACCUMULATORS = 24  # enough independent sums to hide any latency


class Core(NamedTuple):
    name: str
    model: str  # the nearest that LLVM has
    target: str


CORES = (
    Core("A53", "cortex-a53", "neon"),
    Core("A55", "cortex-a55", "neon-dot"),
    Core("A72", "cortex-a57", "neon"),
    Core("A76", "neoverse-n1", "neon-dot"),
    Core("N2", "neoverse-n2", "neon-i8mm"),
)


def cycles(program: str, core: Core, instructions: Sequence[str]) -> float:
    """For one round of a loop."""
    command = [program, "-mtriple=aarch64", f"-mcpu={core.model}", f"-iterations={_ITERATIONS}", "-json"]
    report = subprocess.run(
        command, input="\n".join(instructions), stdout=subprocess.PIPE, text=True, check=True
    )
    return float(json.loads(report.stdout)["CodeRegions"][0]["SummaryView"]["TotalCycles"] / _ITERATIONS)


def _products_of(instruction: str) -> int:
    mnemonic = instruction.split()[0]
    return {"sdot": 16, "smmla": 32}.get(mnemonic, 8 if ".8h," in instruction.split()[1] else 4)


def _peak(program: str, core: Core, loop: InnerLoop) -> float:
    """Products a cycle."""
    mnemonic = Counter(line.split()[0] for line in loop.multiplies).most_common(1)[0][0]
    sample = re.sub(r"\bv\d+", "v0", next(line for line in loop.multiplies if line.split()[0] == mnemonic))
    alone = [sample.replace("v0", f"v{number + 1}", 1) for number in range(_ACCUMULATORS)]
    return len(alone) * _products_of(sample) / cycles(program, core, alone)


def _stored_bytes(instruction: str) -> int:
    if store := re.match(r"stu?([rp])\s+([qdxsw])", instruction):
        return _REGISTER_BYTES[store[2]] * (2 if store[1] == "p" else 1)
    if store := re.match(r"st[1-4]\s+\{(.*)\}(\[?)", instruction):
        return _REGISTER_BYTES[store[1].strip()[-1]] if store[2] else 16 * store[1].count("v")
    return 0


def useful_products(kind: str, loop: InnerLoop) -> int:
    """A depthwise loop also multiplies by zeros and requantizes, so it is judged by what it stores."""
    if kind == "pointwise":
        return sum(map(_products_of, loop.multiplies))
    stored = sum(_stored_bytes(line) for line in loop.instructions if line not in loop.spills)
    return _DEPTHWISE_TAPS * stored // loop.element_bytes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.neon_cycles", description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19", help="the program to run (default: %(default)s)")
    parser.add_argument("--assembly", action="store_true", help="also print each loop")
    arguments = parser.parse_args()
    if not shutil.which(arguments.mca):
        parser.error(f"{arguments.mca} is not installed: it comes with LLVM, and --mca names another")
    loops_for, listings = cache(lambda target, dtype: inner_loops(TARGETS[target], dtype == "float32")), {}
    print("Inner loops as llvm-mca models them: a stand-in, not a timing.\n")
    print("| Layer | Core (model) | Instructions | Spills | Products a cycle | Share of peak |")
    print("|---|---|--:|--:|--:|--:|")
    for kind in ("pointwise", "depthwise"):
        for dtype, core in ((dtype, core) for dtype in ("float32", "int8") for core in CORES):
            loop = listings[f"{kind} {dtype}, {core.target}"] = loops_for(core.target, dtype)[kind]
            products, taken = useful_products(kind, loop), cycles(arguments.mca, core, loop.instructions)
            share = products / taken / _peak(arguments.mca, core, loop)
            counts = f"{len(loop.instructions)} | {len(loop.spills)} | {products / taken:.1f}"
            print(f"| {kind} {dtype} | {core.name} ({core.model}) | {counts} | {share:.0%} |")
    for title, loop in listings.items() if arguments.assembly else ():
        print(f"\n### {title}\n\n```", *loop.instructions, "```", sep="\n")


if __name__ == "__main__":
    main()

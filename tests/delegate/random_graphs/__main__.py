"""Check many random graphs, each in a process of its own, and shrink and save those that fail."""

import argparse
import contextlib
import multiprocessing
import os
import random
import signal
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from litekiln.graph.writer import write_model
from tests.delegate.random_graphs import guarded_programs, random_sample, with_resizes
from tests.support import delegated

SECONDS_ALLOWED = 120
LARGEST_TENSORS = (2_000, 20_000, 20_000, 150_000)  # by seed; the last is past the sizes that tile and thread


def in_child(function, *arguments):
    """(result, None), or (None, what went wrong): an exception, a crash or a hang."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work():
        signal.alarm(SECONDS_ALLOWED)
        try:
            sender.send((function(*arguments), None))
        except Exception as error:
            sender.send((None, f"{type(error).__name__}: {error}"))

    child = context.Process(target=work)
    child.start()
    sender.close()
    with receiver, contextlib.suppress(EOFError):
        outcome = receiver.recv()
        child.join()
        return outcome
    child.join()
    return (
        None,
        f"the process died: {signal.strsignal(-child.exitcode) if child.exitcode < 0 else child.exitcode}",
    )


def _smaller_samples(sample):
    operators = sample.graph.operators
    for length in sorted({max(len(operators) // parts, 1) for parts in (2, 4, len(operators))}, reverse=True):
        for start in range(0, len(operators) if len(operators) > 1 else 0, length):
            yield sample.with_operators(operators[:start] + operators[start + length :])
    for index in sample.exposed.intersection(sample.outputs):
        yield replace(sample, exposed=sample.exposed - {index})
    for position in range(len(sample.resizes)):
        yield replace(sample, resizes=sample.resizes[:position] + sample.resizes[position + 1 :])
    if sample.threads > 1:
        yield replace(sample, threads=1)


def shrink(sample, fault, find_fault):
    """Drop operators, outputs, resizes and threads while the sample fails with the same kind of error."""
    for smaller in _smaller_samples(sample):
        found = find_fault(smaller)
        if found and found.partition(":")[0] == fault.partition(":")[0]:
            return shrink(smaller, found, find_fault)
    return sample, fault


def save(sample, fault, stem):
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".tflite").write_bytes(write_model(sample.standalone()))
    stem.with_suffix(".txt").write_text(f"{fault}\n{sample}\n")
    arrays = {
        f"{kind}_{position}": sample.values[index].exact
        for kind, indices in (("input", sample.inputs), ("output", sample.outputs))
        for position, index in enumerate(indices)
    }
    np.savez(stem.with_suffix(".npz"), **arrays)


def warm_up(backend):
    """Load the compiler once, for every child to inherit. An OpenCL driver would not survive the fork."""
    if backend != "GpuAcc":
        delegated(write_model(random_sample(random.Random(0), 500).standalone()), backend).allocate_tensors()


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.delegate.random_graphs", description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--backend", default="CpuAcc", help="such as CpuRef, CpuAcc:avx2 or GpuAcc")
    parser.add_argument("--resizes", type=int, default=5, help="how many other shapes each graph runs at")
    parser.add_argument("--no-guards", action="store_true", help="run on TfLite's own memory, with no Python")
    parser.add_argument("--no-shrinking", action="store_true")
    parser.add_argument("--failures", type=Path, default=Path("build/failures"), help="where to save them")
    return parser.parse_args()


def samples_of(seed, resize_count):
    """The seed's graph with resizes. If they cost it any operators, the whole graph comes first."""
    source, largest = random.Random(seed), LARGEST_TENSORS[seed % len(LARGEST_TENSORS)]
    whole = random_sample(source, largest)
    resized = with_resizes(whole, source, resize_count, largest)
    return [resized] if len(resized.graph.operators) == len(whole.graph.operators) else [whole, resized]


def passes(sample, seed, arguments, served):
    """Check the sample and add to `served`, or else shrink, save and print it."""

    def check(candidate):
        is_guarded = not arguments.no_guards
        with guarded_programs(candidate.has_small_caches) if is_guarded else contextlib.nullcontext():
            return in_child(candidate.check, arguments.backend)

    counts, fault = check(sample)
    if not fault:
        served.update(counts)
        return True
    if not arguments.no_shrinking:
        sample, fault = shrink(sample, fault, lambda smaller: check(smaller)[1])
    save(sample, fault, arguments.failures / f"seed_{seed}")
    print(f"seed {seed} FAILED: {fault}\n{sample}\n", flush=True)
    return False


def main():
    arguments, failed, skipped, served = parse_arguments(), 0, 0, Counter()
    os.environ["LITEKILN_CACHE_DIR"] = "none"
    warm_up(arguments.backend)
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
        samples, problem = in_child(samples_of, seed, arguments.resizes)
        if problem:
            skipped += 1
            print(f"seed {seed} gave no graph: {problem}", flush=True)
        elif not all(passes(sample, seed, arguments, served) for sample in samples):
            failed += 1
    print(f"{arguments.count - failed - skipped} passed, {failed} failed, {skipped} gave no graph")
    for service, count in served.most_common():
        print(f"{count} resizes ran on {service}")
    return 1 if failed or skipped else 0


if __name__ == "__main__":
    sys.exit(main())

"""Counts the instructions that an AArch64 process executes, from qemu's log of the blocks that it runs."""

from __future__ import annotations

import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import litekiln
from benchmarks.emulated import UNLOGGED_BYTES
from litekiln.graph.errors import ExecutionError

PROJECT = Path(__file__).resolve().parent.parent
_LAUNCHER = PROJECT / ".ci" / "aarch64"
_ROOT = Path(os.environ.get("LITEKILN_AARCH64_ROOT", PROJECT / ".environments" / "aarch64"))
CACHE = PROJECT / ".environments" / "instruction-counts"
_ADDRESS_SPACE = 2**34  # qemu fills it from the top down
_LOGGED = f"{2**32:#x}..{_ADDRESS_SPACE - UNLOGGED_BYTES:#x}"  # Python's executable lies lower still
_CHUNK_BYTES = 2**22

_TRANSLATED = re.compile(rb"IN:.*\n0x0*(\w+)(:.*\n(?:0x.*\n)*)")
_MNEMONIC = re.compile(r":  \w{8}  (.*)")
_EXECUTED = re.compile(rb"\[\w+/0*(\w+)/")
_CLOCK, _MARKER = b" clock_gettime(", b" getppid("


class Core(NamedTuple):
    name: str  # qemu's
    target: str  # litekiln's
    part: int  # XNNPACK picks its kernels by this number
    features: str


CORES = {
    "a53": Core("cortex-a53", "neon", 0xD03, "fp asimd crc32"),
    "a76": Core("cortex-a76", "neon-dot", 0xD0B, "fp asimd crc32 atomics fphp asimdhp asimdrdm asimddp"),
}


def count_instructions(core: Core, *arguments: str) -> list[Counter[str]]:
    """Run benchmarks.emulated, and count each mnemonic between its two calls of `getppid`.

    Each reading of the clock starts a new count. Python and the C library are not counted.
    """
    if not _ROOT.exists():
        subprocess.run([_LAUNCHER], check=True)
    root, (reading, writing) = _root_of(core), os.pipe()
    with open(reading, "rb") as log:
        environment = os.environ | {
            "LITEKILN_AARCH64_ROOT": str(root),
            "PYTHONPATH": os.pathsep.join([str(root), str(PROJECT)]),
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(CACHE / "bytecode"),
            "OPENBLAS_NUM_THREADS": "1",
            "QEMU_LOG": "in_asm,exec,nochain,strace",
            "QEMU_RESERVED_VA": str(_ADDRESS_SPACE),
            "QEMU_DFILTER": _LOGGED,
            "QEMU_LOG_FILENAME": f"/dev/fd/{writing}",
        }
        command = [str(_LAUNCHER), core.name, "-m", "benchmarks.emulated", *arguments]
        with subprocess.Popen(command, env=environment, pass_fds=[writing]) as process:
            os.close(writing)
            counts = read_log(log)
    if process.returncode:
        raise ExecutionError(f"the emulated {core.name} ended with status {process.returncode}")
    if not any(counts):
        raise ExecutionError("qemu logged no instruction: it did not fill the address space from the top")
    return counts


def _root_of(core: Core) -> Path:
    """A file system that describes this core, and holds the litekiln that this process runs."""
    directory = CACHE / core.name
    (directory / "proc").mkdir(parents=True, exist_ok=True)
    for entry in (*_ROOT.resolve().iterdir(), Path(litekiln.__file__).parent):
        if entry.name != "proc":
            (directory / entry.name).unlink(missing_ok=True)
            (directory / entry.name).symlink_to(entry)
    description = (
        f"Features\t: {core.features}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
        f"CPU variant\t: 0x0\nCPU part\t: {core.part:#x}\nCPU revision\t: 0\n\n"
    )
    (directory / "proc" / "cpuinfo").write_text(
        "".join(f"processor\t: {number}\n{description}" for number in range(os.cpu_count() or 1))
    )
    return directory


def read_log(log: IO[bytes]) -> list[Counter[str]]:
    listings: dict[bytes, bytes] = {}
    runs: list[Counter[bytes]] = [Counter()]
    markers = 0
    for chunk in _chunks(log):
        if markers < 2:  # afterwards, an address may hold other code
            listings.update(_TRANSLATED.findall(chunk))
        for position, stretch in enumerate(chunk.split(_MARKER)):
            markers += position > 0
            if markers == 1:
                first, *others = (Counter(_EXECUTED.findall(part)) for part in stretch.split(_CLOCK))
                runs[-1].update(first)
                runs += others
    return [_mnemonics(blocks, listings) for blocks in runs]


def _chunks(log: IO[bytes]) -> Iterator[bytes]:
    """Pieces that divide no line and no listing."""
    rest = b""
    while fresh := log.read(_CHUNK_BYTES):
        text = rest + fresh
        end = text.rfind(b"\nTrace") + 1
        rest = text[end:]
        yield text[:end]
    yield rest


def _mnemonics(blocks: Counter[bytes], listings: dict[bytes, bytes]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for address, runs in blocks.items():
        for instruction in _MNEMONIC.findall(listings[address].decode()):
            counts[_name(instruction)] += runs
    return counts


def _name(instruction: str) -> str:
    """The mnemonic, with spills and scalar arithmetic told apart from the vector work."""
    mnemonic, _, operands = instruction.partition(" ")
    if "[sp" in operands:
        return "stack"
    if mnemonic == ".byte":  # qemu's disassembler predates the dot products
        word = int.from_bytes(bytes(int(byte, 16) for byte in operands.split(",")), "little")
        return "dot" if word & 0x9FC0F400 in (0x0E809400, 0x0F80E000) else "unknown"
    if mnemonic in ("sdot", "udot"):
        return "dot"
    return mnemonic if re.search(r"\b[vqdshb]\d", operands) else "scalar"

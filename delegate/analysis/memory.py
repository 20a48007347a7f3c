"""This process's resident memory, in bytes."""

from __future__ import annotations

from pathlib import Path


def resident_bytes() -> int:
    return _status_bytes("VmRSS")


def peak_resident_bytes() -> int:
    return _status_bytes("VmHWM")


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")  # see proc(5)


def _status_bytes(key: str) -> int:
    lines = Path("/proc/self/status").read_text(errors="replace").splitlines()
    kilobytes = next(line.split()[1] for line in lines if line.startswith(f"{key}:"))
    return int(kilobytes) * 1024

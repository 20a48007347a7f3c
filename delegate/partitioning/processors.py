"""How many threads this process can keep busy."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from pathlib import Path

_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_processors() -> int:
    return int(min(len(os.sched_getaffinity(0)), _process_quota()))


@functools.cache
def _process_quota() -> float:
    return quota(_GROUPS, _MEMBERSHIP)


def quota(groups: Path, membership: Path) -> float:
    """The processors' worth of time that the tightest enclosing control group allows, rounded up."""
    quotas = [math.inf]
    with contextlib.suppress(OSError):
        for line in membership.read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                if not controllers:
                    quotas.append(_ratio(groups / folder, "cpu.max"))
                elif "cpu" in controllers.split(","):
                    quotas.append(_ratio(groups / "cpu" / folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min(quotas)


def _ratio(folder: Path, *names: str) -> float:
    try:
        allowed, period = (int(word) for name in names for word in (folder / name).read_text().split())
    except (OSError, ValueError):  # "max" means no limit
        return math.inf
    return math.ceil(allowed / period) if allowed > 0 else math.inf

"""How many cores this process may use, by its affinity and its container's quota."""

import functools
import math
import os
import sys
from contextlib import suppress
from pathlib import Path

from rlkit.process.control_groups import group_folders


def usable_cores() -> int:
    """The cores that this thread may run on, or as many whole ones as its quota pays for."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return max(1, int(min(len(os.sched_getaffinity(0)), cpu_quota())))


@functools.cache
def cpu_quota(root: str = "/") -> float:
    """In cores: the least quota of this process's control groups and their parents, or infinity."""
    return min(map(_quota, group_folders("cpu", root)), default=math.inf)


def _quota(group: Path) -> float:
    """Version 2 has quota and period in one file, and version 1 in two. "max" and -1 mean none."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((group / name).read_text() for name in names).split()
            return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    return math.inf

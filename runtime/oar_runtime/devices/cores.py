"""How many threads a CPU device takes by default."""

import math
import os
from contextlib import suppress
from pathlib import Path


def default_threads(root: Path = Path("/")) -> int:
    """The fewest that the affinity mask, any cgroup's CPU quota and OMP_NUM_THREADS allow."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]))
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text("utf-8", "surrogateescape").splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):  # version 2, or version 1's own hierarchy
                own, mount = Path(group.lstrip("/")), root / "sys/fs/cgroup" / ("cpu" if controllers else "")
                limits += [_quota(mount / each) for each in (own, *own.parents)]
    return min(limit for limit in limits if limit > 0)


def _quota(cgroup: Path) -> int:
    """In cores, rounded up. A cgroup with none gives 0."""
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in (cgroup / name).read_bytes().split())
            return math.ceil(quota / period)
    return 0

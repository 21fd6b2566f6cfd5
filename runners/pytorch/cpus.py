"""How many threads can really run. A container sees all of the host's cores, but has a quota."""

import os
from collections.abc import Iterator
from pathlib import Path


def usable_cpus(root: Path = Path("/")) -> int:
    """The cores that this process may run on, cut to the tightest CPU quota above it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Rounded down: threads that overrun a quota are all frozen until its period ends.
    return max(1, int(min([cores or 1, *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """In cores, for the process's control group and each one above it, in cgroup v2 and v1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in [group, *group.parents]:
            folder = root / "sys/fs/cgroup" / controllers / level
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            match " ".join(_read(folder / name) for name in names).split():
                case [quota, period] if quota.isdigit():  # "max" and "-1" mean no quota
                    yield int(quota) / int(period)


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""

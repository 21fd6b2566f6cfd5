"""What this process can really use. A container sees all of the host, but has quotas."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cpus(root: Path = Path("/")) -> int:
    """Count the cores that this process may run on, cut to the tightest CPU quota above it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = _limits(root, "cpu", v2=["cpu.max"], v1=["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    # Rounded down: threads that overrun a quota are all frozen until its period ends.
    return max(1, min([cores or 1, *(quota // period for quota, period in limits)]))


def spare_ram(root: Path = Path("/")) -> int:
    """Return the bytes that this process can still take, within the tightest limit above it."""
    resident = psutil.Process().memory_info().rss
    spare = (limit - resident for limit in _memory_limits(root))
    return max(0, min([psutil.virtual_memory().available, *spare]))


def total_ram(root: Path = Path("/")) -> int:
    """Return the bytes that this process could have if nothing else ran."""
    return min([psutil.virtual_memory().total, *_memory_limits(root)])


def _memory_limits(root: Path) -> list[int]:
    limits = _limits(root, "memory", v2=["memory.max"], v1=["memory.limit_in_bytes"])
    return [limit for [limit] in limits]


def _limits(root: Path, controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """Yield the limits of the process's control group, and of each one above it.

    `v2` and `v1` name the files that hold the numbers, in each version of cgroups.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in [group, *group.parents]:
            folder = root / "sys/fs/cgroup" / controllers / level
            words = " ".join(_read(folder / name) for name in (v1 if controllers else v2)).split()
            if words and all(map(str.isdigit, words)):  # "max" and "-1" mean no limit
                yield [int(word) for word in words]


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""

"""What the CPU is, and which instructions it has."""

import contextlib
import functools
import os
import platform
import sys
from pathlib import Path

import psutil

VNNI = {"avx512_vnni", "avx_vnni"}
BFLOAT16 = {"avx512_bf16", "amx_bf16", "bf16"}


def has_any(instructions: set[str]) -> bool:
    listed = _cpu_info().get("flags") or _cpu_info().get("Features", "")  # x86, or ARM
    return not instructions.isdisjoint(listed.split())


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def describe() -> str:
    widest = "AVX-512" if has_any({"avx512f"}) else "AVX2" if has_any({"avx2"}) else None
    vectors = [widest or platform.machine()]
    for name, instructions in (("VNNI", VNNI), ("bfloat16", BFLOAT16)):
        vectors.append(name if has_any(instructions) else f"no {name}")
    cpu = _cpu_info().get("model name", platform.processor())
    memory = psutil.virtual_memory().total / 2**30
    cores = f"{usable_cores()} cores ({', '.join(vectors)})"
    return f"{cpu}, {cores}, {memory:.0f} GiB, {platform.system()}"


@functools.cache
def _cpu_info() -> dict[str, str]:
    with contextlib.suppress(OSError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        return {key.strip(): value.strip() for key, _, value in lines}
    return {}

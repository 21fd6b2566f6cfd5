"""What `sandbox` and `sandbox_process` agree on."""

from typing import NamedTuple

MEMORY_BYTES = 512 << 20
MODULE_NAME_BYTES = 256


class BuildRequest(NamedTuple):
    """One grammar to build, with the CPU time and the priority that it gets."""

    constraint: bytes  # pickled separately, so that reading it counts against the limits
    cpu_seconds: float
    niceness: int

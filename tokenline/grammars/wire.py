"""What the two sides of the sandbox agree on."""

from typing import NamedTuple

MEMORY_BYTES = 512 << 20
MODULE_NAME_BYTES = 256


class Order(NamedTuple):
    """One grammar to build, and what it may use."""

    constraint: bytes  # pickled apart, so that reading it counts against the limits
    cpu_seconds: float
    niceness: int

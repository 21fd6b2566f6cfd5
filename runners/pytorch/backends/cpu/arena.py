"""The memory that kernels work on."""

import ctypes
import mmap
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .native import Floats, Record, address_of, round_up, to_words
from .vectors import LINE_BYTES

_LIBC = ctypes.CDLL(None)


def prefer_huge_pages(memory: NDArray[np.uint8]) -> None:
    """Ask Linux for huge pages, as streaming through small ones stalls on the TLB."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = round_up(address_of(memory), mmap.PAGESIZE)
        size = ctypes.c_size_t(max(0, address_of(memory) + memory.nbytes - start))
        _LIBC.madvise(ctypes.c_void_p(start), size, mmap.MADV_HUGEPAGE)


def return_freed_memory() -> None:
    """Give freed memory back to the system. glibc would keep what loading used, for good."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


class Arena:
    """Hands out zeroed memory, one piece after another, that lasts as long as this object."""

    def __init__(self, slab_bytes: int = 64 << 20) -> None:
        self.taken_bytes = 0
        self._slab_bytes = slab_bytes
        self._slabs: list[NDArray[np.uint8]] = []
        self._free = np.empty(0, np.uint8)

    def take(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        size = count * np.dtype(dtype).itemsize
        self.taken_bytes += size
        if size > len(self._free):
            slab = mmap.mmap(-1, max(size, self._slab_bytes), flags=mmap.MAP_PRIVATE)
            self._free = np.frombuffer(slab, np.uint8)
            prefer_huge_pages(self._free)
            self._slabs.append(self._free)
        taken, self._free = self._free[:size], self._free[round_up(size, LINE_BYTES) :]
        return taken.view(dtype)

    def buffer(self, rows: int, width: int) -> NDArray[np.float32]:
        """[rows, at least width]. An odd number of cache lines per row spreads the cache sets."""
        lines = -(-4 * width // LINE_BYTES) | 1
        return self.take(rows * lines * LINE_BYTES // 4, np.float32).reshape(rows, -1)

    def vector(self, values: ArrayLike) -> Floats:
        """A flat float32 copy."""
        flat = np.ravel(values)
        copy = self.take(len(flat), np.float32)
        copy[:] = flat
        return Floats(address_of(copy))

    def table(self, *records: Record) -> int:
        """The address of a copy that kernels can `read`."""
        words = to_words(*records)
        copy = self.take(len(words), np.int64)
        copy[:] = words
        return address_of(copy)

"""Who holds which KV page, and which pages can be found again by the tokens that filled them.

A page is in exactly one state: held by sequences, idle (cached, held by none), free, or never
touched. Touched pages are reused first, so memory that was never needed never becomes resident.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def root_key(adapter: str | None) -> bytes:
    return hashlib.sha256((adapter or "").encode()).digest()


def page_key(previous: bytes, token_ids: Sequence[int]) -> bytes:
    """Stands for the adapter and every token up to the page's end. Nobody can forge a clash."""
    return hashlib.sha256(previous + array("i", token_ids).tobytes()).digest()


class PagePool:
    def __init__(self, num_pages: int, idle_limit: int | None = None) -> None:
        """With more than `idle_limit` idle pages, one is evicted before a new one is touched."""
        self.num_pages = num_pages
        self.num_touched = 0
        self.holders: dict[int, int] = {}  # page -> how many sequences hold it
        self.idle: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self.free: list[int] = []
        self.cached: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle_limit = num_pages if idle_limit is None else idle_limit

    @property
    def num_available(self) -> int:
        return self.num_pages - len(self.holders)

    def take(self) -> int:
        """Hold a page to write to. One must be available."""
        if self.free:
            page = self.free.pop()
        elif self.num_touched < self.num_pages and len(self.idle) <= self._idle_limit:
            page = self.num_touched
            self.num_touched += 1
        else:
            page, _ = self.idle.popitem(last=False)
            self.forget(page)
        self.holders[page] = 1
        return page

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages for the longest run of `keys` from the first."""
        pages = []
        for key in keys:
            if key not in self.cached:
                break
            pages.append(self.cached[key])
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.idle.pop(page, None)
            self.holders[page] = self.holders.get(page, 0) + 1

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: a page is of no use once the one before it is evicted.
        for page in reversed(pages):
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            del self.holders[page]
            if page in self._keys:
                self.idle[page] = None
            else:
                self.free.append(page)

    def remember(self, page: int, key: bytes) -> bool:
        """Cache a held page, unless another already has this content."""
        if key in self.cached:
            return False
        self.cached[key] = page
        self._keys[page] = key
        return True

    def forget(self, page: int) -> None:
        del self.cached[self._keys.pop(page)]

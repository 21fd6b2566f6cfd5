"""Who holds which KV page, and which pages can be found again by the tokens that filled them.

A page is in exactly one state: held by sequences, idle (cached, held by none), free, or never
touched. Touched pages are reused first, so memory that was never needed never becomes resident.
Window pages and state slots are kept in pools of the same kind.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from ..model import PAGE_TOKENS


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)


def root_key(salt: str, *, is_long: bool = False) -> bytes:
    """Where the chain of a sequence's page keys begins."""
    return hashlib.sha256(bytes([is_long]) + salt.encode(errors="surrogatepass")).digest()


def adapter_key(previous: bytes, adapter: str, position: int) -> bytes:
    """Enters an adapter in the chain, before the page in which it begins to apply."""
    return hashlib.blake2s(f"{position} {adapter}".encode(), key=previous).digest()


def image_key(previous: bytes, digest: str, position: int) -> bytes:
    """Enters an image's content in the chain, before each page that holds tokens of it."""
    return hashlib.blake2s(f"image {position} {digest}".encode(), key=previous).digest()


def page_key(previous: bytes, token_ids: Sequence[int]) -> bytes:
    """A key for the salt, the adapter, and every image and token up to the page's end."""
    return hashlib.sha256(previous + array("i", token_ids).tobytes()).digest()


class PagePool:
    """Lends out page ids, counts their holders, and evicts the least recently used idle page."""

    def __init__(
        self, num_pages: int, idle_limit: int | None = None, idle_per_held: int = 0
    ) -> None:
        """With more than `idle_limit` idle pages, one is evicted before a new one is touched.

        The limit rises by `idle_per_held` for each page that is held.
        """
        self.num_pages = num_pages
        self.num_touched = 0
        self.holders: dict[int, int] = {}  # page -> how many sequences hold it
        self.idle: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self.free: list[int] = []
        self.cached: dict[bytes, int] = {}
        self.unfilled_keys: list[bytes] = []  # keys of pages that the planned step has yet to fill
        self.idle_limit = num_pages if idle_limit is None else idle_limit
        self._idle_per_held = idle_per_held
        self._keys: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return self.num_pages - len(self.holders)

    def take(self) -> int:
        """Hold a page to write to. One must be available."""
        idle_limit = self.idle_limit + self._idle_per_held * len(self.holders)
        if self.free:
            page = self.free.pop()
        elif self.num_touched < self.num_pages and len(self.idle) <= idle_limit:
            page = self.num_touched
            self.num_touched += 1
        else:
            page, _ = self.idle.popitem(last=False)
            del self.cached[self._keys.pop(page)]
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
        """Add a holder to each of these cached pages."""
        for page in pages:
            self.idle.pop(page, None)
            self.holders[page] = self.holders.get(page, 0) + 1

    def release(self, pages: Sequence[int], *, evict_first: bool = False) -> None:
        # Last page first: a page is of no use once the one before it is evicted.
        for page in reversed(pages):
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            del self.holders[page]
            if page in self._keys:
                self.idle[page] = None
                if evict_first:
                    self.idle.move_to_end(page, last=False)
            else:
                self.free.append(page)

    def publish(self, page: int, key: bytes, *, replace: bool = False) -> None:
        """Put a held page in the prefix cache, unless another page has this content.

        With `replace`, it takes the place of such a page if that one is idle.
        """
        if replace and self.cached.get(key) in self.idle:
            self.discard(key)
        if key not in self.cached:
            self.cached[key] = page
            self._keys[page] = key
            self.unfilled_keys.append(key)

    def touch(self, key: bytes) -> None:
        """Count the page with this content as just used, if there is one."""
        if (page := self.cached.get(key, -1)) in self.idle:
            self.idle.move_to_end(page)

    def discard(self, key: bytes) -> None:
        """Take this content out of the cache, if it is there."""
        if (page := self.cached.pop(key, None)) is not None:
            del self._keys[page]
            if page in self.idle:
                del self.idle[page]
                self.free.append(page)

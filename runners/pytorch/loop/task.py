"""A job while the runner has it. Once submitted, only the model thread writes to it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

from tokenline.contract import Job, Logprobs

from ..model import PAGE_TOKENS
from ..prompt_images import ImageTokens, PromptImages
from ..sampling import Sampler
from .pages import adapter_key, image_key, page_key, pages_for, root_key
from .prompt_lookup import Draft, PromptLookup

# The next turn may differ in this many last tokens of a prompt or a reply: chat templates drop an
# opening `<think>`, and a reply runs a little past its stop string.
REWRITTEN_TOKENS = 8

_ids = itertools.count()


class Task:
    """One sequence: its tokens so far, its sampler, and what it holds of the caches."""

    def __init__(
        self,
        job: Job,
        sampler: Sampler,
        invocation_ids: Sequence[int] = (),
        images: PromptImages | None = None,
    ) -> None:
        self.id = next(_ids)
        self.job = job
        self.sampler = sampler
        self.images = images
        self.state: Literal["waiting", "running", "ended"] = "waiting"
        self.token_ids = [*job.prompt_ids, *job.output_ids]
        self.prompt_length = len(job.prompt_ids)
        # The adapter applies from `adapter_start` on. An activated LoRA needs its invocation.
        start = _last_match(job.prompt_ids, invocation_ids)
        self.adapter = None if start is None else job.adapter
        self.adapter_start = start or 0
        self.lookup = PromptLookup(self.token_ids)
        self.draft: Draft | None = None  # the drafted tokens that end its latest span
        self.last_row: int | None = None  # its next token is on the device, among the last picks
        self.has_slow_mask = False  # its grammar's last mask took too long to run ahead of
        self.mask_seconds = 0.0  # recent time spent on its masks, relative to other tasks
        self.cached_tokens: int | None = None  # set when it first runs
        self.prompt_logprobs: list[Logprobs | None] | None = (
            None if job.sampling.prompt_logprobs is None else [None]
        )
        self.is_long = False  # it has more tokens than the model's `rope_switch`
        # These start again after a preemption.
        self.pages: list[int] = []
        self.num_computed = 0  # tokens whose keys and values are in `pages`
        self.num_published_pages = 0  # its first pages, which were put in the prefix cache
        self.window_pages: list[int] = []
        self.num_passed_pages = 0  # its first `window_pages`, which the window has left
        self.state_slot = 0
        self.resume_points: list[int] = []  # in order, from where it started; see caches.py
        self.rolling_keys: list[bytes] = []  # of the latest snapshots of its reply
        self._keys = [root_key(job.cache_salt)]

    @property
    def num_pending(self) -> int:
        """Tokens that it has, and that have not run yet."""
        return len(self.token_ids) - self.num_computed

    @property
    def is_decoding(self) -> bool:
        """Only its last token is still to run, though that one may not have come back yet."""
        return self.num_pending <= 1

    @property
    def tokens_left(self) -> int:
        """Tokens that it may still write."""
        return self.prompt_length + self.job.max_tokens - len(self.token_ids)

    @property
    def is_scoring(self) -> bool:
        """Some of the prompt's logprobs are still to come."""
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length

    @property
    def unscored_ids(self) -> list[int]:
        return self.token_ids[len(self.prompt_logprobs or ()) : self.prompt_length]

    @property
    def first_logit(self) -> int:
        """The first position whose logits are needed, so the first that no cache can supply."""
        if self.prompt_logprobs and self.is_scoring:
            return len(self.prompt_logprobs) - 1
        return len(self.token_ids) - 1

    @property
    def longest_bidirectional_run(self) -> int:
        """The most image tokens that are still to come and must run in one step."""
        runs = self._image_runs(self.num_computed, self.prompt_length)
        return max((len(run.features) for run in runs if run.is_bidirectional), default=0)

    def pages_wanted(self, headroom_tokens: int) -> int:
        """Pages for its tokens, and for up to that many more."""
        return pages_for(len(self.token_ids) + min(self.tokens_left, headroom_tokens))

    def become_long(self) -> None:
        """Every position is rotated differently from now on, so its pages get other keys."""
        self.is_long = True
        self._keys = [root_key(self.job.cache_salt, is_long=True)]

    def key_at(self, boundary: int) -> bytes:
        """The key of the page that ends at this position."""
        count = boundary // PAGE_TOKENS
        return next(self.page_keys(count - 1, count))

    def page_keys(self, first: int, last: int) -> Iterator[bytes]:
        """The keys of a range of full pages. Each is hashed once, and only if asked for."""
        for index in range(first, last):
            while len(self._keys) <= index + 1:
                start = (len(self._keys) - 1) * PAGE_TOKENS
                tokens = self.token_ids[start : start + PAGE_TOKENS]
                key = self._keys[-1]
                if self.adapter and start <= self.adapter_start < start + PAGE_TOKENS:
                    key = adapter_key(key, self.adapter, self.adapter_start)
                for run in self._image_runs(start, start + PAGE_TOKENS):
                    key = image_key(key, run.digest, run.start)
                self._keys.append(page_key(key, tokens))
            yield self._keys[index + 1]

    def _image_runs(self, start: int, end: int) -> Sequence[ImageTokens]:
        return self.images.overlapping(start, end) if self.images else ()


def _last_match(token_ids: Sequence[int], wanted: Sequence[int]) -> int | None:
    """Where `wanted` last begins, if anywhere; 0 if it is empty."""
    if not wanted:
        return 0
    # With a character for each id, the search is the string's own, which is far faster.
    found = "".join(map(chr, token_ids)).rfind("".join(map(chr, wanted)))
    return found if found >= 0 else None

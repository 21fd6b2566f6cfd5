"""What the batching loop asks of a model: run these spans, and return logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenline.contract import Adapter, LoadedAdapter, Logprobs, ModelInfo, Sampling

from .prompt_images import PromptImages

PAGE_TOKENS = 32
NO_PAGE = -1
NOT_NUMBERS = -1  # in place of a picked id: the logits hold a NaN or +inf
NONE_ALLOWED = -2  # the same: every score is -inf


@dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """What a sequence keeps between steps. Each layer uses one of three kinds of memory.

    A size is that of all layers of the kind together, and 0 if the model has none.
    """

    page_bytes: int  # PAGE_TOKENS tokens, in the layers that attend to all before them
    window_page_bytes: int = 0  # the same, in the layers with a sliding window
    window: int = 0  # there a token sees at most this many, itself included
    state_bytes: int = 0  # one sequence, in the recurrent layers
    rope_switch: int | None = None  # a sequence that outgrows this length must be read again


class CacheMemory(NamedTuple):
    """A pool for each kind: uint8 [count, bytes]. What was never written may hold any bits."""

    pages: Tensor
    window_pages: Tensor
    states: Tensor  # a copy of a row is a snapshot, from which another sequence can go on


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's share of a step. The scheduler fills every field."""

    sequence_id: int
    token_ids: Sequence[int]  # the tokens to run now; all before them are in the cache
    start: int  # the position of token_ids[0]
    pages: Sequence[int]  # position p lives in pages[p // PAGE_TOKENS]
    num_logits: int  # logits are wanted for this many of the last tokens; may be 0
    adapter: str | None = None  # a digest
    prompt_length: int = 0  # where an encoder's input ends
    # Indexed like `pages`. One that no token of this span can see may be NO_PAGE.
    window_pages: Sequence[int] = ()
    # The row of `CacheMemory.states` that holds the state at `start`, and is left holding the
    # one after the span. At position 0 the model ignores what it held.
    state: int = 0
    is_long: bool = False  # the sequence has more tokens than `CacheSpec.rope_switch`
    # Earlier positions ran without `adapter`, and must do so if the model reads them again.
    adapter_start: int = 0
    # For `SamplingModel.launch`: the span's one token is still on the device, at this index of
    # `last_ids`, and `token_ids` holds a stand-in.
    last_row: int | None = None
    images: PromptImages | None = None  # all of the sequence's; no span ends in a bidirectional one

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


def image_features(spans: Sequence[Span]) -> list[tuple[slice, Tensor]]:
    """The features of the image tokens in a step, each with its rows among the step's tokens."""
    found, row = [], 0
    for span in spans:
        if span.images:
            for offset, part in span.images.features(span.start, span.end):
                found.append((slice(row + offset, row + offset + len(part)), part))
        row += len(span.token_ids)
    return found


def rope_positions(spans: Sequence[Span]) -> NDArray[np.int64]:
    """[tokens, 3]: the time, row and column of a step's tokens, for multimodal rope."""
    return np.concatenate(
        [
            span.images.rope_positions(span.start, span.end)
            if span.images
            else np.repeat(np.arange(span.start, span.end)[:, None], 3, axis=1)
            for span in spans
        ]
    )


class Model(Protocol):
    """A model owns its weights, its adapters, and the layout inside a page or a state."""

    info: ModelInfo
    description: str  # which path this is and why, for the log
    device: torch.device
    cache: CacheSpec
    # A model that is not paged keeps a cache per sequence: `attach` is not called, pages only
    # count its memory, none is shared, and no token is taken back. An encoder-decoder model is
    # never paged, and gets its whole prompt in a sequence's first span.
    paged: bool

    def attach(self, memory: CacheMemory) -> None:
        """Take the memory that spans refer to, in place of any that it had."""

    def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        """Raise `AdapterError` if it does not fit. Another thread may be in `forward`."""

    def unload_adapter(self, digest: str) -> None: ...

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Return float32 [sum of num_logits, vocab], in span order, good until the next call.

        In each layer, all spans' keys and values are stored before any is read, so a span may
        use pages that another span of the same step fills. A sequence has one span at most.
        `vocab` is the widest in the step; a row holds -inf past its own.
        """

    def release(self, sequence_id: int) -> None:
        """The sequence ended, or was preempted and will start again from position 0."""

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Draw:
    """How to pick a token from one row of logits. It holds all that the pick depends on."""

    sequence_id: int
    options: Sampling  # `seed`, `min_tokens` and the two counts of logprobs are settled below
    vocab_size: int  # the row's own
    seed: int  # below 2**63; with `index`, it fixes the random numbers
    index: int  # how many tokens of the output come before this one
    # The prompt and the output so far, for penalties. From one draw to the next it only grows, so
    # a sampler may keep counts until `Model.release`. A sequence with penalties has no drafts.
    token_ids: Sequence[int]
    prompt_length: int
    allowed: NDArray[np.bool_] | None = None  # [vocab_size], from a grammar
    banned: Sequence[int] = ()  # end ids, before `min_tokens`
    num_top: int | None = None  # logprobs are wanted, with this many alternatives
    given: int | None = None  # a prompt's token: report it as the pick, and use no `options`


class Pick(NamedTuple):
    """What comes back from the device for one `Draw`."""

    token: int  # or NOT_NUMBERS, or NONE_ALLOWED
    logprobs: Logprobs | None = None


class Picks(Protocol):
    """A step's picks, which the device may still be computing."""

    @property
    def ids(self) -> Tensor:
        """int64 [draws], on the device. Each is in its vocabulary, even where the pick failed."""

    def collect(self) -> Sequence[Pick]:
        """Wait for these picks, but not for a step that was launched after them."""


@runtime_checkable
class SamplingModel(Model, Protocol):
    """A model that samples on its device, so that the host need not wait between steps.

    The loop calls `launch` for step n + 1, then `collect` for step n, then `sample` for step n + 1.
    So the draws know every earlier token, and two steps' inputs may be on their way at once.
    The device must do its work in the order of the calls.
    """

    def launch(self, spans: Sequence[Span], last_ids: Tensor | None) -> Tensor:
        """`forward`, without waiting for the device. `last_ids` are those of the last `sample`."""

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Picks:
        """Start a pick for each row of the last `launch`, without waiting. There may be none."""

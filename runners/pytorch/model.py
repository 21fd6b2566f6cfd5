"""What the batching loop asks of a model: run these spans, and return logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tokenline.contract import Adapter, LoadedAdapter, ModelInfo

PAGE_TOKENS = 32
NO_PAGE = -1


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

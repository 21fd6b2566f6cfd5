"""What the batching loop asks of a model: run these spans, and return logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tokenline.contract import Adapter, LoadedAdapter, ModelInfo

PAGE_TOKENS = 32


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


class Model(Protocol):
    """A model owns its weights, its adapters, and the layout of keys and values inside a page.

    A page is only ever written and read under one adapter, so two models can share one pool as
    long as each adapter is run by just one of them.
    """

    info: ModelInfo
    description: str  # which path this is and why, for the log
    device: torch.device
    page_bytes: int
    # A model that is not paged keeps a cache per sequence: `attach` is not called, pages only
    # count its memory, none is shared, and no token is taken back. An encoder-decoder model is
    # never paged, and gets its whole prompt in a sequence's first span.
    paged: bool

    def attach(self, pool: Tensor) -> None:
        """Take the KV memory: uint8 [num_pages, page_bytes]. A new page may hold any bits."""

    def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        """Raise `AdapterError` if it does not fit. Another thread may be in `forward`."""

    def unload_adapter(self, digest: str) -> None: ...

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Return float32 [sum of num_logits, vocab], in span order, good until the next call.

        In each layer, all spans' keys and values are stored before any is read, so a span may
        use pages that another span of the same step fills. `vocab` is the widest in the step;
        a row holds -inf past its own.
        """

    def release(self, sequence_id: int) -> None:
        """The sequence ended, or was preempted and will start again from position 0."""

    def close(self) -> None: ...

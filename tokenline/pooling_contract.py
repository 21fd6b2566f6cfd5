"""What the engine shares with the runner of an embedding or rerank model. It imports no torch.

A pooling runner takes a `PoolingJob` (one text, or one pair, as ids) and returns one vector. It
reads the model's weights and the modules that follow them. Prompts, truncation and the activation
of a reranker's score belong to the layers above.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenline.contract import AdapterHost, RunnerStatus

Task = Literal["embed", "rerank"]
Vector = NDArray[np.float32]


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    """The settings that concern a pooling runner."""

    model: str  # a folder on this machine
    task: Task
    dtype: str = "auto"
    device: str = "auto"
    trust_remote_code: bool = False


@dataclass(frozen=True, kw_only=True)
class PoolingInfo:
    """What a pooling runner reports of its model."""

    context_length: int  # by its positions; sentence-transformers' files may set a lower limit
    vocab_size: int
    dimensions: int  # of a vector; for a reranker, the number of its labels
    is_normalized: bool = False  # vectors have length 1


@dataclass(frozen=True, kw_only=True, slots=True)
class PoolingJob:
    """One input. Its ids are in the vocabulary, and it fits the context."""

    token_ids: Sequence[int]  # never empty; special tokens included
    type_ids: Sequence[int] = ()  # one for each id, as the tokenizer gives them; empty is all 0
    # The leading tokens that are the prompt. A model with `include_prompt: false` leaves them out
    # of its pooling, and others pay no heed.
    num_prompt_tokens: int = 0
    adapter: str | None = None  # the digest of an adapter that stays loaded until the job ends
    caller: str = ""  # callers share the runner's time in proportion to their `weight`
    weight: float = 1.0


class PoolingRunner(AdapterHost, Protocol):
    """Runs one embedding or rerank model. Call it on one event loop; nothing blocks that loop."""

    async def start(self) -> PoolingInfo:
        """Load the model, or raise `StartupError`."""

    async def stop(self) -> None:
        """End open jobs with `UnavailableError`, and release the thread."""

    def status(self) -> RunnerStatus: ...

    async def pool(self, jobs: Sequence[PoolingJob]) -> list[Vector]:
        """Each job's embedding, or a reranker's logits before any activation.

        Jobs are batched with those of other calls. Cancelling the call drops the jobs that have
        not run. A failure is a `TokenlineError`.
        """

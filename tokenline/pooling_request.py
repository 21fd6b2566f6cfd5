"""What the embeddings and rerank routes hand to the engine, and what they get back."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenline.callers import ANYONE, Caller
from tokenline.pooling_contract import Task, Vector


@dataclass(frozen=True, kw_only=True)
class PoolingRequest:
    """Texts to embed, or documents to score. What depends on the model is left to the engine."""

    id: str
    task: Task
    inputs: Sequence[str] | Sequence[Sequence[int]]  # never empty; a reranker's are texts
    query: str | None = None  # for a reranker
    model: str | None = None  # a name of the model, or an adapter's
    caller: Caller = ANYONE
    user: str | None = None  # the end user, who stays on one version when traffic is split
    # At most one of these three chooses the prompt. With none, it is the model's default.
    prompt_name: str | None = None
    input_type: str | None = None
    instruction: str | None = None
    truncate_tokens: int | None = None  # keep this many of each input; -1 is as many as fit
    keeps_end: bool = False  # truncation drops the beginning of a text, and not its end
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None
    dimensions: int | None = None
    size_bytes: int = 0  # of the body that it came in, as a measure of the work of preparing it

    @property
    def n(self) -> int:
        """The sequences that it counts as in the queue, however many inputs it has."""
        return 1

    @property
    def inputs_param(self) -> str:
        """The field that the inputs came in, for errors."""
        return "input" if self.task == "embed" else "documents"


@dataclass(frozen=True, kw_only=True)
class PoolingResult:
    """The answer to a `PoolingRequest`."""

    model: str  # the name that was asked for, or else the model's
    outputs: Vector  # [num_inputs, dimensions]; a reranker's one dimension is the score
    prompt_tokens: int
    adapter_digest: str | None

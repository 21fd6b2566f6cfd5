"""What turns a job's hidden states into its one vector."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .batch import PackedBatch

POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


class PoolingHead(Protocol):
    """From hidden states [num_tokens, hidden] to vectors [num_jobs, dimensions]."""

    @property
    def reads_only_first_token(self) -> bool: ...

    def __call__(self, hidden: Tensor, batch: PackedBatch) -> Tensor: ...


class TokenPooling:
    """sentence-transformers' pooling, and then the modules that follow it."""

    def __init__(
        self, modes: Sequence[str], *, includes_prompt: bool, after: Callable[[Tensor], Tensor]
    ) -> None:
        self._modes, self._includes_prompt, self._after = modes, includes_prompt, after
        self.reads_only_first_token = includes_prompt and set(modes) == {"cls"}

    def __call__(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        skipped = np.zeros_like(batch.lengths)
        if not self._includes_prompt:  # one token is always left to pool
            skipped = np.minimum([job.num_prompt_tokens for job in batch.jobs], batch.lengths - 1)
        rows = np.flatnonzero(batch.positions >= batch.per_token(skipped))
        counts = batch.lengths - skipped
        offsets = counts.cumsum() - counts
        hidden = hidden.float()

        def reduce(how: str, weights: Tensor | None = None) -> Tensor:
            bags = batch.tensor(rows), hidden, batch.tensor(offsets)
            return functional.embedding_bag(*bags, mode=how, per_sample_weights=weights)

        def pool(mode: str) -> Tensor:
            match mode:
                case "cls":
                    return hidden[batch.tensor(batch.starts + skipped)]
                case "lasttoken":
                    return hidden[batch.tensor(batch.ends - 1)]
                case "mean_sqrt_len_tokens":
                    return reduce("sum") / batch.tensor(counts).sqrt()[:, None]
                case "weightedmean":
                    weights = batch.positions[rows] + 1
                    shares = weights / np.repeat(np.add.reduceat(weights, offsets), counts)
                    return reduce("sum", batch.tensor(shares.astype(np.float32)))
            return reduce(mode)

        return self._after(torch.cat([pool(mode) for mode in self._modes], dim=1))


class FirstTokenClassifier:
    """An encoder's classifier. `score` takes the first tokens, as [num_jobs, 1, hidden]."""

    reads_only_first_token = True

    def __init__(self, score: Callable[[Tensor], Tensor]) -> None:
        self._score = score

    def __call__(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        return self._score(hidden[batch.tensor(batch.starts), None])


class LastTokenClassifier:
    """A decoder's classifier, which scores the last token that is not the padding token."""

    reads_only_first_token = False

    def __init__(self, network: Any) -> None:
        self._score: nn.Module = network.score
        self._padding_id = network.config.get_text_config().pad_token_id

    def __call__(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        positions = batch.positions * (batch.token_ids != self._padding_id)
        rows = batch.starts + np.maximum.reduceat(positions, batch.starts)
        logits: Tensor = self._score(hidden[batch.tensor(rows)])
        return logits


def classifier_of(network: Any) -> PoolingHead | None:
    """The head of a sequence classifier, if it is of a kind that can run apart from the rest."""
    match network.config.model_type:
        case "bert":
            return FirstTokenClassifier(lambda x: network.classifier(network.bert.pooler(x)))
        case "roberta" | "xlm-roberta" | "camembert" | "electra" | "mpnet":
            return FirstTokenClassifier(network.classifier)
        case "distilbert":
            return FirstTokenClassifier(
                lambda x: network.classifier(network.pre_classifier(x[:, 0]).relu())
            )
        case "modernbert":
            return TokenPooling(
                [network.config.classifier_pooling],
                includes_prompt=True,
                after=lambda x: network.classifier(network.head(x.to(network.dtype))),
            )
    return LastTokenClassifier(network) if hasattr(network, "score") else None

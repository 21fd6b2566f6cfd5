"""What the packed and the unpacked model share: a transformers network, and adapters on it."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokenline.contract import Adapter, LoadedAdapter, ModelInfo

from ..lora import LoraLayers
from ..model import Span


class FallbackModel:
    """A `Model` on transformers' own modules, for an architecture that has no family file."""

    def __init__(self, network: PreTrainedModel, info: ModelInfo, device: torch.device) -> None:
        self.info = info
        self.device = device
        self.description = ""
        self._network: Any = network  # its arguments and methods vary with the architecture
        self._arguments = inspect.signature(network.forward).parameters
        self._lora = LoraLayers(network)

    def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        return self._lora.load(adapter)

    def unload_adapter(self, digest: str) -> None:
        self._lora.unload(digest)

    def close(self) -> None:
        """The weights go with the last reference to the model."""

    def _vocab_size(self, span: Span) -> int:
        return self._lora.vocab_sizes[span.adapter] if span.adapter else self.info.vocab_size

    def _mask_foreign_ids(self, logits: Tensor, spans: Sequence[Span]) -> Tensor:
        """Rule out the ids that only another row's adapter has, which softcapping lets back in."""
        row = 0
        for span in spans:
            if (own := self._vocab_size(span)) < logits.shape[1]:
                logits[row : row + span.num_logits, own:] = -torch.inf
            row += span.num_logits
        return logits

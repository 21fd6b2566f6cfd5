"""Runs each span on the compiled model, or on the general one if its adapter needs that.

The general model is a second copy of the weights, so it loads only with the first such adapter.
Both use one pool: a page belongs to one adapter, and an adapter to one model.
"""

import logging
import math
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tokenline.contract import Adapter, LoadedAdapter
from tokenline.errors import AdapterError, StartupError

from ...model import Model, Span
from ...quotas import spare_ram
from .model import CompiledModel

logger = logging.getLogger("tokenline")


class RoutedModel:
    paged = True

    def __init__(self, compiled: CompiledModel, load_general: Callable[[], Model]) -> None:
        self.info, self.description = compiled.info, compiled.description
        self.device, self.page_bytes = compiled.device, compiled.page_bytes
        self._compiled, self._load_general = compiled, load_general
        self._general: Model | None = None
        self._is_unusable = False  # the general model cannot share the pool
        self._loading = threading.Lock()
        self._routed: dict[str | None, Model] = {}  # the adapters that the general model runs
        self._pool: Tensor | None = None

    def attach(self, pool: Tensor) -> None:
        self._compiled.attach(pool)
        self._pool = pool
        if self._general:
            self._general.attach(pool)

    def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        if (obstacle := self._compiled.weights.obstacle(adapter)) is None:
            return self._compiled.load_adapter(adapter)
        general = self._general_for(obstacle)
        loaded = general.load_adapter(adapter)
        self._routed[adapter.digest] = general
        return loaded

    def _general_for(self, obstacle: str) -> Model:
        refusal = f"it has {obstacle}, which this model runs only with TOKENLINE_DTYPE=float32"
        with self._loading:
            if self._general is None:
                if self._is_unusable:
                    raise AdapterError(refusal)
                shapes = self._compiled.weights.decoder.tensor_shapes().values()
                if (needed := 4 * sum(map(math.prod, shapes))) > (spare := spare_ram()):
                    raise AdapterError(
                        f"it has {obstacle}, which needs a second copy of the model: that takes "
                        f"{needed:,} bytes to load, and {spare:,} are spare"
                    )
                logger.info("Loading the general model as well, for an adapter with %s.", obstacle)
                try:
                    general = self._load_general()
                except StartupError as error:
                    logger.error("%s", error)
                    raise AdapterError(refusal) from error
                if not general.paged or general.page_bytes > self.page_bytes:
                    self._is_unusable = True
                    raise AdapterError(refusal)
                if self._pool is not None:
                    general.attach(self._pool)
                self._general = general
            return self._general

    def unload_adapter(self, digest: str) -> None:
        self._routed.pop(digest, self._compiled).unload_adapter(digest)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        shares: dict[Model, list[Span]] = {}
        owners = [self._routed.get(span.adapter, self._compiled) for span in spans]
        for span, owner in zip(spans, owners, strict=True):
            shares.setdefault(owner, []).append(span)
        if len(shares) == 1:
            return owners[0].forward(spans)
        results = {model: model.forward(share) for model, share in shares.items()}
        width = max(result.shape[1] for result in results.values())
        logits = torch.full((sum(span.num_logits for span in spans), width), -torch.inf)
        row = 0
        for span, owner in zip(spans, owners, strict=True):
            part, results[owner] = results[owner].tensor_split([span.num_logits])
            logits[row : row + len(part), : part.shape[1]] = part
            row += len(part)
        return logits

    def release(self, sequence_id: int) -> None:
        """Both models are paged, and keep nothing else for a sequence."""

    def close(self) -> None:
        self._compiled.close()
        if self._general:
            self._general.close()

"""A 16-bit checkpoint that is quantized a tensor at a time, with the results kept on disk."""

import contextlib
import functools
import logging
import uuid
from pathlib import Path

import numpy as np
import torch

from ..cache_folder import cache_folder, weights_identity
from ..graph import Graph
from .bits import bits_by_tensor, block_type_for
from .blocks import Quantized
from .checkpoint import Checkpoint
from .files import Weight
from .quantize import quantize

FORMAT_VERSION = 2  # of the cache; raise it when the rounding changes

logger = logging.getLogger("tokenline")


class QuantizingCheckpoint(Checkpoint):
    """Gives the weights of linear layers and experts as int4 or int8 blocks."""

    def __init__(self, folder: Path, graph: Graph, quantization: str) -> None:
        super().__init__(folder, graph)
        self._bits = bits_by_tensor(graph, quantization)
        self._head = f"{graph.head.name}.weight"
        self._tied_table = f"{graph.head.tied_to}.weight" if self.is_tied else None
        name = f"v{FORMAT_VERSION}-{quantization}-{weights_identity(folder)}"
        self._cache = cache_folder("tokenline-weights") / name

    def stored(self, name: str) -> Weight:
        name = self._head if name == self._tied_table else name
        weight = super().stored(name)
        return self._quantized(weight, name, f"{name}.npy") if len(weight.shape) == 2 else weight

    def stored_expert(self, name: str, index: int) -> Weight:
        return self._quantized(super().stored_expert(name, index), name, f"{name}.{index}.npy")

    def _quantized(self, weight: Weight, name: str, file: str) -> Weight:
        if isinstance(weight, Quantized) or name not in self._bits:
            return weight
        if (kind := block_type_for(self._bits[name], weight.shape[1])) is None:
            return weight
        with contextlib.suppress(OSError, ValueError, EOFError):
            cached = Quantized(kind, torch.from_numpy(np.load(self._cache / file, mmap_mode="c")))
            if cached.shape == weight.shape:
                return cached
        quantized = quantize(weight, kind)
        self._save(quantized, self._cache / file)
        return quantized

    def _save(self, weight: Quantized, path: Path) -> None:
        """Write to the cache. The file gets its name only once it is whole."""
        partial = path.with_name(f"{uuid.uuid4().hex}.partial.npy")
        try:
            self._cache.mkdir(parents=True, exist_ok=True)
            np.save(partial, weight.blocks.numpy())
            partial.replace(path)
        except OSError as error:
            _warn_once(self._cache, error.strerror)
            with contextlib.suppress(OSError):
                partial.unlink()


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    logger.warning("Weights cannot be cached in %s (%s), so each start quantizes.", folder, reason)

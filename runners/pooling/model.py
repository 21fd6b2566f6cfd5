"""The three ways to run an embedding or rerank model: compiled, packed, or one job at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenline.contract import Adapter, LoadedAdapter
from tokenline.errors import AdapterError
from tokenline.pooling_contract import PoolingJob

from ..pytorch.lora import LoraLayers
from ..quotas import usable_cpus
from .batch import PackedBatch
from .heads import PoolingHead
from .network import packed_inputs, token_inputs
from .packed import encode_packed

if TYPE_CHECKING:
    from .kernels.encoder import CompiledLayers

# A batch is short, so that a query does not wait long behind bulk work, nor a cancelled job run on.
CORE_BATCH_WORK = 6_000_000_000  # tokens times weights: about 0.1 s of one core
MIN_BATCH_TOKENS = 256  # fewer would wait for the weights to come from memory
GPU_BATCH_TOKENS = 16384


class TorchPoolingModel(ABC):
    """A network, its head and its adapters. Adapters may load while another thread runs it."""

    description: str  # which path this is, for the log

    def __init__(self, network: Any) -> None:
        self.network = network
        self.vocab_size: int = network.get_input_embeddings().num_embeddings
        self.device: torch.device = network.device
        self._lora = LoraLayers(network)
        self.torch_threads = usable_cpus()
        self.batch_tokens = GPU_BATCH_TOKENS
        if self.device.type == "cpu":
            weights = network.num_parameters(exclude_embeddings=True)
            self.batch_tokens = max(MIN_BATCH_TOKENS, CORE_BATCH_WORK * usable_cpus() // weights)

    @torch.inference_mode()
    def forward(self, jobs: Sequence[PoolingJob]) -> NDArray[np.float32]:
        """[num_jobs, dimensions]."""
        order = sorted(range(len(jobs)), key=lambda index: jobs[index].adapter or "")
        vectors = self._run(PackedBatch([jobs[index] for index in order], self.device))
        return vectors.float().cpu().numpy()[np.argsort(order)]

    def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        if adapter.invocation_ids:
            raise AdapterError("it is an activated LoRA, which needs a model that generates text")
        loaded = self._lora.load(adapter)
        vocab_size = loaded.vocab_size or self.vocab_size  # 0 unless it adds tokens
        return LoadedAdapter(size_bytes=loaded.size_bytes, vocab_size=vocab_size)

    def unload_adapter(self, digest: str) -> None:
        self._lora.unload(digest)

    def close(self) -> None:  # noqa: B027
        """End its threads, if it has any."""

    @abstractmethod
    def _run(self, batch: PackedBatch) -> Tensor: ...


class SerialPoolingModel(TorchPoolingModel):
    """Runs each job alone, which is right for any network. With no head, it gives the logits."""

    description = "transformers' modules, one input at a time"

    def __init__(self, network: Any, head: PoolingHead | None) -> None:
        super().__init__(network)
        self._head = head

    def _run(self, batch: PackedBatch) -> Tensor:
        return torch.cat([self._run_one(PackedBatch([job], batch.device)) for job in batch.jobs])

    def _run_one(self, batch: PackedBatch) -> Tensor:
        inputs = token_inputs(self.network, batch)
        with self._lora.applied(batch.token_segments, []):
            output = self.network(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]))
        vectors: Tensor = self._head(output[0][0], batch) if self._head else output.logits
        return vectors


class PackedPoolingModel(TorchPoolingModel):
    """Runs a batch as one flat sequence, on a network whose attention implementation is ours."""

    description = "transformers' modules, packed"

    def __init__(self, network: Any, head: PoolingHead) -> None:
        super().__init__(network)
        self._head = head

    def _run(self, batch: PackedBatch) -> Tensor:
        with self._lora.applied(batch.token_segments, []):
            hidden = self._encode(batch)
        with self._lora.applied(batch.job_segments, []):
            return self._head(hidden, batch)

    def _encode(self, batch: PackedBatch) -> Tensor:
        return encode_packed(self.network, batch)


class CompiledPoolingModel(PackedPoolingModel):
    """Runs an encoder's layers on the CPU kernels, and its embeddings and head in PyTorch."""

    def __init__(self, network: Any, head: PoolingHead, layers: "CompiledLayers") -> None:
        super().__init__(network, head)
        self._layers = layers
        self.description = layers.description
        self.torch_threads = 1  # PyTorch's other threads would spin on the kernels' cores

    def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        loaded = super().load_adapter(adapter)
        try:
            size = self._layers.load_adapter(adapter.digest, self._lora.patches(adapter.digest))
        except AdapterError:
            super().unload_adapter(adapter.digest)
            raise
        return LoadedAdapter(size_bytes=loaded.size_bytes + size, vocab_size=loaded.vocab_size)

    def unload_adapter(self, digest: str) -> None:
        super().unload_adapter(digest)
        self._layers.unload_adapter(digest)

    def close(self) -> None:
        self._layers.close()

    def _encode(self, batch: PackedBatch) -> Tensor:
        embedded = self.network.base_model.embeddings(**packed_inputs(self.network, batch))
        return torch.from_numpy(self._layers.run(embedded[0].numpy(), batch))

"""The transformers network of an embedding or rerank model, and the inputs that it takes."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig

from tokenline.errors import StartupError
from tokenline.pooling_contract import PoolingConfig

from ..pytorch.architecture import context_length
from .batch import PackedBatch


def load_network(
    config: PoolingConfig,
    folder: Path,
    architecture: PreTrainedConfig,
    dtype: torch.dtype | str,
    *,
    is_classifier: bool,
) -> Any:
    """In the class that sentence-transformers picks, so that adapters name the same modules."""
    auto: Any = transformers.AutoModel
    if is_classifier:
        auto = transformers.AutoModelForSequenceClassification
    elif architecture.is_encoder_decoder:
        auto = transformers.AutoModelForTextEncoding
    transformers.logging.disable_progress_bar()
    network, report = auto.from_pretrained(
        folder, dtype=dtype, trust_remote_code=config.trust_remote_code, output_loading_info=True
    )
    # transformers fills a missing tensor with random numbers. Only a classifier uses the pooler.
    missing = [name for name in report["missing_keys"] if is_classifier or "pooler." not in name]
    if missing:
        raise StartupError(f"its weights have no {min(missing)}")
    return network.eval().requires_grad_(False)


def longest_input(network: Any) -> int:
    padding = _padding_position(network)
    return context_length(network.config, None) - (0 if padding is None else padding + 1)


def token_inputs(network: Any, batch: PackedBatch) -> dict[str, Tensor]:
    """The ids, and the token types if the network has them; each is [1, num_tokens]."""
    inputs = {"input_ids": batch.tensor(batch.token_ids[None])}
    has_types = getattr(network.config, "type_vocab_size", 0) > 1
    if has_types and "token_type_ids" in inspect.signature(network.forward).parameters:
        inputs["token_type_ids"] = batch.tensor(batch.type_ids[None])
    return inputs


def packed_inputs(network: Any, batch: PackedBatch) -> dict[str, Tensor]:
    """`token_inputs`, and the position that each token would have if its job ran alone."""
    positions = batch.positions
    if (padding := _padding_position(network)) is not None:
        is_counted = batch.token_ids != padding
        counts = is_counted.cumsum()
        counts_before_job = (counts - is_counted)[batch.starts]
        positions = padding + np.where(is_counted, counts - batch.per_token(counts_before_job), 0)
    return token_inputs(network, batch) | {"position_ids": batch.tensor(positions[None])}


def _padding_position(network: Any) -> int | None:
    """RoBERTa and its kin give the padding token this position, and count the others from there."""
    embeddings = getattr(network.base_model, "embeddings", None)
    return getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)

"""Runs all jobs of a batch through transformers' modules as one flat sequence.

That is right only if tokens meet nowhere but in attention, and take their place from
`position_ids` alone. The self-check at the start sees to it.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..pytorch.backends.reference.attention import Visibility, without_cudnn_attention
from ..pytorch.fallback.attention import attending
from .batch import PackedBatch
from .network import packed_inputs

QUERY_ROWS = 256  # that attend at a time, which bounds the mask of a long input


@without_cudnn_attention()
def encode_packed(network: Any, batch: PackedBatch) -> Tensor:
    """[num_tokens, hidden], from a network whose attention implementation is ours."""
    inputs = packed_inputs(network, batch)
    # Without a mask, transformers would look for sequence starts in the positions.
    mask = torch.ones_like(inputs["input_ids"])
    with attending(functools.partial(_attend, batch)):
        hidden: Tensor = network.base_model(**inputs, attention_mask=mask, use_cache=False)[0]
    return hidden[0]


def _attend(
    batch: PackedBatch,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visibility: Visibility,
    *,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Each token attends within its own job. All tensors are [num_tokens, heads, head_dim]."""
    if softcap or sinks is not None:
        raise NotImplementedError("its attention caps scores or has sinks")
    job_of_row = batch.per_token(np.arange(len(batch.jobs)))
    jobs, positions = torch.from_numpy(job_of_row), torch.from_numpy(batch.positions)
    zero, outputs = torch.tensor(0), []
    for first in range(0, len(query), QUERY_ROWS):
        rows = slice(first, first + QUERY_ROWS)
        start, end = int(batch.starts[job_of_row[first]]), int(batch.ends[job_of_row[rows][-1]])
        mask = jobs[rows, None] == jobs[None, start:end]
        mask &= visibility.allows(zero, zero, positions[rows, None], positions[None, start:end])
        seen = mask.any(dim=0).nonzero()  # a causal or a sliding mask hides many keys from all
        low, high = int(seen[0]), int(seen[-1]) + 1
        keys = slice(start + low, start + high)
        output = functional.scaled_dot_product_attention(
            query[rows].transpose(0, 1)[None],
            key[keys].transpose(0, 1)[None],
            value[keys].transpose(0, 1)[None],
            attn_mask=mask[:, low:high].to(query.device, non_blocking=True),
            scale=scaling,
            enable_gqa=True,
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)

"""The decoder in plain PyTorch: what the kernels compute, and what the self-check holds them to.

It reads one weight at a time, so it needs neither a second copy of the model nor the seconds that
transformers' model code takes to import.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .decoder import EMBEDDING, FUSED, HEAD_NORMS, LAST_NORM, NORMS, Decoder, in_layer
from .matrix import PACK_ROWS, to_int8
from .tensors import Checkpoint


def plain_logits(
    decoder: Decoder, checkpoint: Checkpoint, sequences: Sequence[Sequence[int]], is_int8: bool
) -> Sequence[Tensor]:
    """[len(ids), vocab] for each sequence. With int8, the weights are rounded as when packed."""

    def linear(x: Tensor, module: str) -> Tensor:
        pieces = (piece.float() for piece in checkpoint[f"{module}.weight"].split(PACK_ROWS))
        if is_int8:
            pieces = (torch.mul(*to_int8(piece)) for piece in pieces)
        y = torch.cat([x @ piece.T for piece in pieces], -1)
        return y + checkpoint[f"{module}.bias"] if f"{module}.bias" in checkpoint else y

    def norm(x: Tensor, module: str) -> Tensor:
        gains = checkpoint[f"{module}.weight"].float()
        return functional.rms_norm(x, gains.shape, gains, decoder.epsilon)

    def rotate(x: Tensor) -> Tensor:  # [heads, tokens, head_dim]
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    lengths = [len(ids) for ids in sequences]
    positions = torch.cat([torch.arange(length) for length in lengths])
    owners = torch.repeat_interleave(torch.tensor(lengths))
    distance = positions[:, None] - positions
    is_earlier = (owners[:, None] == owners) & (distance >= 0)
    angles = positions[:, None] * decoder.frequencies
    cos, sin = angles.cos() * decoder.rope_scale, angles.sin() * decoder.rope_scale

    x = checkpoint[f"{EMBEDDING}.weight"][[i for ids in sequences for i in ids]].float()
    for layer, window in enumerate(decoder.windows):
        normed = norm(x, in_layer(layer, NORMS[0]))
        q, k, v = (
            linear(normed, in_layer(layer, name)).view(len(x), -1, decoder.head_dim).transpose(0, 1)
            for name in FUSED["qkv"]
        )
        if decoder.has_head_norms:
            q, k = norm(q, in_layer(layer, HEAD_NORMS[0])), norm(k, in_layer(layer, HEAD_NORMS[1]))
        mixed = functional.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_earlier & (distance < window), enable_gqa=True
        )
        x = x + linear(mixed.transpose(0, 1).flatten(1), in_layer(layer, *FUSED["out"]))
        normed = norm(x, in_layer(layer, NORMS[1]))
        gate, up = (linear(normed, in_layer(layer, name)) for name in FUSED["gate_up"])
        x = x + linear(functional.silu(gate) * up, in_layer(layer, *FUSED["down"]))
    return list(linear(norm(x, LAST_NORM), checkpoint.head).split(lengths))

"""Dequantizes blocks to float32, in plain PyTorch. `gguf` gives the same values, but more slowly.

Each function takes uint8 [blocks, bytes], and gives the blocks' weights in order.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def _float_at(blocks: Tensor, start: int, dtype: torch.dtype = torch.float16) -> Tensor:
    """Read the float at byte `start` of each block, as [blocks, 1, 1]."""
    return (
        blocks[:, start : start + dtype.itemsize]
        .clone(memory_format=torch.contiguous_format)
        .view(dtype)
        .float()[..., None]
    )


def _unpack(packed: Tensor, size: int, bits: int) -> Tensor:
    """Unpack each run of `size` bytes: first their lowest `bits`, then the next, and so on."""
    runs, mask = packed.reshape(len(packed), -1, size), (1 << bits) - 1
    return torch.stack([runs >> shift & mask for shift in range(0, 8, bits)], 2).flatten(1)


def _scaled(codes: Tensor, scales: Tensor, offsets: Tensor | float) -> Tensor:
    """Return `codes * scales + offsets`. scales: [blocks, groups, 1]."""
    return codes.float().view(*scales.shape[:2], -1).mul_(scales).add_(offsets)


def _five_bits(packed: Tensor) -> Tensor:
    return _unpack(packed[:, 4:], 16, 4) | _unpack(packed[:, :4], 1, 1) << 4


def _q4_0(blocks: Tensor) -> Tensor:
    return _scaled(_unpack(blocks[:, 2:], 16, 4), _float_at(blocks, 0), -8 * _float_at(blocks, 0))


def _q4_1(blocks: Tensor) -> Tensor:
    return _scaled(_unpack(blocks[:, 4:], 16, 4), _float_at(blocks, 0), _float_at(blocks, 2))


def _q5_0(blocks: Tensor) -> Tensor:
    return _scaled(_five_bits(blocks[:, 2:]), _float_at(blocks, 0), -16 * _float_at(blocks, 0))


def _q5_1(blocks: Tensor) -> Tensor:
    return _scaled(_five_bits(blocks[:, 4:]), _float_at(blocks, 0), _float_at(blocks, 2))


def _q8_0(blocks: Tensor) -> Tensor:
    return _scaled(blocks[:, 2:].view(torch.int8), _float_at(blocks, 0), 0.0)


def _k_scaled(codes: Tensor, blocks: Tensor) -> Tensor:
    """Scale the codes of Q4_K or Q5_K blocks.

    Twelve bytes hold a 6-bit factor of the scale and of the minimum for each of 8 groups.
    """
    scales, minimums, rest = blocks[:, 4:16, None].chunk(3, dim=1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1)
    minimums = torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], 1)
    return _scaled(codes, _float_at(blocks, 0) * scales, -_float_at(blocks, 2) * minimums)


def _q4_k(blocks: Tensor) -> Tensor:
    return _k_scaled(_unpack(blocks[:, 16:], 32, 4), blocks)


def _q5_k(blocks: Tensor) -> Tensor:
    return _k_scaled(_unpack(blocks[:, 48:], 32, 4) | _unpack(blocks[:, 16:48], 32, 1) << 4, blocks)


def _q6_k(blocks: Tensor) -> Tensor:
    codes = _unpack(blocks[:, :128], 64, 4) | _unpack(blocks[:, 128:192], 32, 2) << 4
    scales = _float_at(blocks, 208) * blocks[:, 192:208, None].view(torch.int8)
    return _scaled(codes, scales, -32 * scales)


def dequantize_affine(blocks: Tensor, bits: int) -> Tensor:
    codes = _unpack(blocks[:, 8:], 16, 4) if bits == 4 else blocks[:, 8:].view(torch.int8)
    return _scaled(codes, _float_at(blocks, 0, torch.float32), _float_at(blocks, 4, torch.float32))


DEQUANTIZE_GGUF: dict[str, Callable[[Tensor], Tensor]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}

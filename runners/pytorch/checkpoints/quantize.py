"""Rounds float weights to GGUF's blocks, for TOKENLINE_QUANTIZATION."""

import gguf
import torch
from torch import Tensor

from .blocks import GROUP, BlockType, Quantized

_CHUNK_WEIGHTS = 1 << 19  # rounded at a time, so that the temporaries stay in the CPU's cache
_MAX_CODES = {"Q4_K": 15, "Q5_K": 31}
_REFITS = 2
_TINY = 1e-20


def quantize(weight: Tensor, kind: BlockType) -> Quantized:
    def blocks(rows: Tensor) -> Tensor:
        if max_code := _MAX_CODES.get(kind.name):  # `gguf` reads these types, but cannot write them
            return _k_blocks(rows.view(-1, kind.inputs // GROUP, GROUP), max_code).view(
                len(rows), -1
            )
        return torch.from_numpy(gguf.quantize(rows.numpy(), gguf.GGMLQuantizationType[kind.name]))

    pieces = weight.split(max(1, _CHUNK_WEIGHTS // weight.shape[1]))
    return Quantized(kind, torch.cat([blocks(piece.float().contiguous()) for piece in pieces]))


def _k_blocks(groups: Tensor, max_code: int) -> Tensor:
    """Round [blocks, 8, 32] to Q4_K or Q5_K blocks, as uint8 [blocks, bytes].

    A weight becomes `scale * code - minimum`, with a code from 0 to `max_code`.
    """
    scales, minimums = _fit_scales(groups, max_code)
    scale_unit, scale_factors = _six_bits(scales)
    minimum_unit, minimum_factors = _six_bits(minimums)
    scales, minimums = scale_unit.float() * scale_factors, minimum_unit.float() * minimum_factors
    codes = _codes(groups, scales, minimums, max_code).to(torch.uint8)
    pairs = (codes & 15).unflatten(1, (4, 2))

    # The first four groups' factors have a byte each. The others' are split among what is left.
    (scale_first, scale_last), (minimum_first, minimum_last) = (
        factors[..., 0].chunk(2, dim=1) for factors in (scale_factors, minimum_factors)
    )
    fields = [
        scale_unit[:, 0].view(torch.uint8),
        minimum_unit[:, 0].view(torch.uint8),
        scale_first | scale_last >> 4 << 6,
        minimum_first | minimum_last >> 4 << 6,
        scale_last & 15 | minimum_last << 4,
        (pairs[:, :, 0] | pairs[:, :, 1] << 4).flatten(1),
    ]
    if max_code > 15:  # bit g of each of 32 bytes is the fifth bit of a code of group g
        shifts = torch.arange(codes.shape[1], dtype=torch.uint8)[:, None]
        fields.insert(-1, (codes >> 4 << shifts).sum(1, dtype=torch.uint8))
    return torch.cat(fields, dim=1)


def _fit_scales(groups: Tensor, max_code: int) -> tuple[Tensor, Tensor]:
    """Fit each group's scale and minimum: first to its range, then by least squares."""
    minimums = -groups.amin(-1, keepdim=True).clamp_max(0)
    scales = (groups.amax(-1, keepdim=True) + minimums) / max_code
    # Large weights matter most to a model, and an even fit would shrink them.
    importance = groups.abs() + _TINY
    importance = importance / importance.sum(-1, keepdim=True) / 2 + 0.5 / GROUP

    def average(values: Tensor) -> Tensor:
        return (importance * values).sum(-1, keepdim=True)

    mean = average(groups)
    for _ in range(_REFITS):
        codes = _codes(groups, scales, minimums, max_code)
        mean_code = average(codes)
        codes -= mean_code
        variance = average(codes.square())
        fitted = average(codes * groups) / variance
        is_usable = (variance > 0.1) & (fitted * mean_code >= mean)  # a minimum cannot be negative
        scales = torch.where(is_usable, fitted, scales)
        minimums = torch.where(is_usable, fitted * mean_code - mean, minimums)
    return scales, minimums


def _codes(groups: Tensor, scales: Tensor, minimums: Tensor, max_code: int) -> Tensor:
    return (groups + minimums).mul_(1 / scales.clamp_min(_TINY)).round_().clamp_(0, max_code)


def _six_bits(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return a float16 unit for each block, and each of its values as a 6-bit count of units."""
    unit = (values.amax(1, keepdim=True) / 63).half()
    return unit, (values / unit.float().clamp_min(_TINY)).round().clamp(0, 63).to(torch.uint8)

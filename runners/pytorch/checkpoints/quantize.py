"""Rounds float weights to GGUF's blocks, for TOKENLINE_QUANTIZATION."""

import gguf
import torch
from torch import Tensor

from .blocks import GGUF_TYPES, GROUP, BlockType, Quantized

_PIECE_WEIGHTS = 1 << 19  # rounded at a time, so that the temporaries stay in the CPU's cache
_REFITS = 3
_TINY = 1e-20


def block_type_for(quantization: str, inputs: int) -> BlockType | None:
    """None for rows that cannot be cut into blocks."""
    names = ("Q4_K", "Q4_1") if quantization == "int4" else ("Q8_0",)
    return next((GGUF_TYPES[name] for name in names if inputs % GGUF_TYPES[name].inputs == 0), None)


def quantize(weight: Tensor, kind: BlockType) -> Quantized:
    def blocks(rows: Tensor) -> Tensor:
        if kind.name == "Q4_K":  # `gguf` reads this type, but cannot write it
            return _q4_k(rows.view(-1, kind.inputs // GROUP, GROUP)).view(len(rows), -1)
        return torch.from_numpy(gguf.quantize(rows.numpy(), gguf.GGMLQuantizationType[kind.name]))

    pieces = weight.split(max(1, _PIECE_WEIGHTS // weight.shape[1]))
    return Quantized(kind, torch.cat([blocks(piece.float().contiguous()) for piece in pieces]))


def _q4_k(groups: Tensor) -> Tensor:
    """From [blocks, 8, 32] to uint8 [blocks, 144]. A weight becomes `scale * code - minimum`."""
    scales, minimums = _fit_lines(groups)
    scale_unit, scale_factors = _six_bits(scales)
    minimum_unit, minimum_factors = _six_bits(minimums)
    scales, minimums = scale_unit.float() * scale_factors, minimum_unit.float() * minimum_factors
    pairs = _codes(groups, scales, minimums).to(torch.uint8).unflatten(1, (4, 2))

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
    return torch.cat(fields, dim=1)


def _fit_lines(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's scale and minimum: first by its range, then by least squares on its codes."""
    minimums = -groups.amin(-1, keepdim=True).clamp_max(0)
    scales, mean = (groups.amax(-1, keepdim=True) + minimums) / 15, groups.mean(-1, keepdim=True)
    for _ in range(_REFITS):
        codes = _codes(groups, scales, minimums)
        mean_code = codes.mean(-1, keepdim=True)
        codes -= mean_code
        spread = codes.square().sum(-1, keepdim=True)
        fitted = (codes * groups).sum(-1, keepdim=True) / spread
        is_usable = (spread > 0) & (fitted * mean_code >= mean)  # a minimum cannot be negative
        scales = torch.where(is_usable, fitted, scales)
        minimums = torch.where(is_usable, fitted * mean_code - mean, minimums)
    return scales, minimums


def _codes(groups: Tensor, scales: Tensor, minimums: Tensor) -> Tensor:
    return (groups + minimums).mul_(1 / scales.clamp_min(_TINY)).round_().clamp_(0, 15)


def _six_bits(values: Tensor) -> tuple[Tensor, Tensor]:
    """A float16 unit for each block, and how many units each of its groups' values is."""
    unit = (values.amax(1, keepdim=True) / 63).half()
    return unit, (values / unit.float().clamp_min(_TINY)).round().clamp(0, 63).to(torch.uint8)

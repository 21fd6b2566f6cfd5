"""Quantized weights. Each row is cut into blocks that hold small integers and their scales.

GGUF's common types stay as the file has them. AWQ, GPTQ and compressed-tensors use affine blocks:
a float32 scale, a float32 offset, then the codes. A weight there is `scale * code + offset`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .dequantize import DEQUANTIZE_GGUF, dequantize_affine

GROUP = 32  # every block holds a multiple of this many weights


class BlockType(NamedTuple):
    """A quantization format: it stores `inputs` neighbouring weights of a row in `size_bytes`."""

    name: str
    inputs: int
    size_bytes: int


GGUF_TYPES = {
    kind.name: kind
    for kind in (
        BlockType("Q4_0", 32, 18),
        BlockType("Q4_1", 32, 20),
        BlockType("Q5_0", 32, 22),
        BlockType("Q5_1", 32, 24),
        BlockType("Q8_0", 32, 34),
        BlockType("Q4_K", 256, 144),
        BlockType("Q5_K", 256, 176),
        BlockType("Q6_K", 256, 210),
    )
}
# By bits and inputs. As in GGUF, byte i of a group of 4-bit codes holds the codes i and i + 16,
# and 8-bit codes are signed.
AFFINE_TYPES = {
    (bits, inputs): BlockType(f"affine{bits}x{inputs}", inputs, 8 + inputs * bits // 8)
    for bits in (4, 8)
    for inputs in (32, 128)
}


@dataclass(frozen=True)
class Quantized:
    """A quantized matrix of [outputs, inputs]. Like a tensor, it has row slices and `float`."""

    kind: BlockType
    blocks: Tensor  # uint8 [outputs, bytes of a row]
    # int64 [inputs], if the columns are stored in another order: column j meets input_order[j].
    input_order: Tensor | None = None

    @classmethod
    def from_codes(
        cls, codes: Tensor, bits: int, scales: Tensor, zeros: Tensor, order: Tensor | None = None
    ) -> "Quantized":
        """Pack the weight `scales * (codes - zeros)`, for unsigned codes of at most 8 bits.

        codes: uint8 [outputs, inputs]; scales and zeros: [outputs, groups]. Each group is a run
        of neighbouring columns, and a multiple of GROUP long.
        """
        outputs, inputs = codes.shape
        bits = 4 if bits <= 4 else 8
        group = inputs // scales.shape[1]
        kind = AFFINE_TYPES[bits, 128 if group % 128 == 0 else GROUP]
        if bits == 4:
            halves = codes.reshape(outputs, -1, 2, GROUP // 2)
            codes, zeros = halves[:, :, 0] | halves[:, :, 1] << 4, zeros.float()
        else:
            codes, zeros = codes ^ 0x80, zeros.float() - 128  # from unsigned to signed
        header = torch.stack([scales.float(), -scales.float() * zeros], -1)
        header = header.repeat_interleave(group // kind.inputs, 1).view(torch.uint8)
        blocks = torch.cat([header, codes.reshape(outputs, inputs // kind.inputs, -1)], -1)
        return cls(kind, blocks.view(outputs, -1), order)

    @property
    def shape(self) -> tuple[int, int]:
        outputs, row_bytes = self.blocks.shape
        return outputs, row_bytes // self.kind.size_bytes * self.kind.inputs

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        return replace(self, blocks=self.blocks[rows])

    def split(self, rows: int) -> list["Quantized"]:
        return [self[start : start + rows] for start in range(0, len(self), rows)]

    def float(self) -> Tensor:
        """Dequantize to float32."""
        kind, blocks = self.kind, self.blocks.reshape(-1, self.kind.size_bytes)
        if kind.name in GGUF_TYPES:
            values = DEQUANTIZE_GGUF[kind.name](blocks).view(self.shape)
        else:
            bits = 4 if kind.size_bytes < kind.inputs else 8
            values = dequantize_affine(blocks, bits).view(self.shape)
        return values if self.input_order is None else values[:, self.input_order.argsort()]

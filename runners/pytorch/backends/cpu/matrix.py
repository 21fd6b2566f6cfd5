"""Weights, packed into the panels that tiles read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .arena import Arena
from .native import Buffer, address_of, call, helper, round_up
from .tile import Format, Tile, product_address

PACK_ROWS = 2048  # packed at a time, which bounds the temporary copies; whole panels


class Matrix(NamedTuple):
    """A linear layer's weight. Its output is padded with zeros to whole panels."""

    product: int  # the function that reads its format
    address: int
    panel_bytes: int
    panels: int
    depth: int  # steps in a panel


NO_MATRIX = Matrix(0, 0, 0, 0, 0)


@helper
def multiply(x: Buffer, rows: int, w: Matrix, y: Buffer, add: int, ahead: int) -> None:
    """y = x @ w.T, or y += that; prefetches what lies `ahead` bytes past the weights in use."""
    left, right = (x.address, x.row_bytes, rows), (w.address, w.panel_bytes, w.panels, w.depth)
    call(w.product, left + right + (y.address, y.row_bytes, add, ahead))


def exact_format(parts: Sequence[Tensor]) -> Format:
    """The narrowest format that holds every weight unchanged."""
    for form, dtype in ((Format.BFLOAT16, torch.bfloat16), (Format.FLOAT16, torch.float16)):
        pieces = (piece for part in parts if part.dtype != dtype for piece in part.split(PACK_ROWS))
        if all(torch.equal(piece.to(dtype).float(), piece.float()) for piece in pieces):
            return form
    return Format.FLOAT32


def to_int8(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers from -127 to 127, and the scale of each output's row of them."""
    scales = weights.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (weights / scales).round(), scales


def packed_bytes(shape: Sequence[int], tile: Tile, form: Format) -> int:
    return -(-shape[0] // tile.columns) * _panel_size(shape[1], tile, form)[1]


def _panel_size(inputs: int, tile: Tile, form: Format) -> tuple[int, int]:
    """Steps and bytes."""
    if form is Format.INT8:
        depth = -(-inputs // 2)
        return depth, depth * tile.step_bytes(form) + 4 * tile.columns
    return inputs, inputs * tile.step_bytes(form)


def pack(parts: Sequence[Tensor], tile: Tile, form: Format, arena: Arena) -> Matrix:
    """Stack weights of [outputs, inputs], each from the start of a panel."""
    depth, panel_bytes = _panel_size(parts[0].shape[1], tile, form)
    memory = arena.take(sum(packed_bytes(part.shape, tile, form) for part in parts), np.uint8)
    panels, filled = torch.from_numpy(memory).view(-1, panel_bytes), 0
    for part in parts:
        for piece in part.split(PACK_ROWS):
            if missing := -len(piece) % tile.columns:
                piece = torch.nn.functional.pad(piece, (0, 0, 0, missing))
            count = len(piece) // tile.columns
            _fill(panels[filled : filled + count], piece.reshape(count, tile.columns, -1), form)
            filled += count
    return Matrix(product_address(tile, form), address_of(memory), panel_bytes, filled, depth)


def pack_small(weight: NDArray[np.float32], tile: Tile, arena: Arena) -> Matrix:
    """As `pack` does in float32, without the cost of torch calls: an adapter has hundreds."""
    (outputs, inputs), columns = weight.shape, tile.columns
    whole, rest = divmod(outputs, columns)
    memory = arena.take(round_up(outputs, columns) * inputs, np.float32)
    panels = memory.reshape(-1, inputs, columns)
    panels[:whole] = weight[: whole * columns].reshape(whole, columns, inputs).transpose(0, 2, 1)
    panels[whole:, :, :rest] = weight[whole * columns :].T
    product = product_address(tile, Format.FLOAT32)
    return Matrix(product, address_of(memory), 4 * inputs * columns, len(panels), inputs)


def _fill(panels: Tensor, weights: Tensor, form: Format) -> None:
    """panels: uint8 [count, panel_bytes]; weights: [count, columns, inputs]."""
    count, columns, inputs = weights.shape
    if form is Format.INT8:
        whole, scales = to_int8(torch.nn.functional.pad(weights.float(), (0, inputs % 2)))
        pairs = whole.to(torch.int8).view(torch.int16)
        steps = panels[:, : -4 * columns].view(torch.int16)
        steps.view(count, -1, columns).copy_(pairs.transpose(1, 2))
        panels[:, -4 * columns :].view(torch.float32).copy_(scales[..., 0])
    elif form is Format.BFLOAT16:
        steps = panels.view(torch.bfloat16).view(count, inputs, -1, 2)
        for half, vector in enumerate(weights.chunk(2, dim=1)):
            steps[..., half].copy_(vector.transpose(1, 2))
    else:
        steps = panels.view(getattr(torch, form.value))
        steps.view(count, inputs, columns).copy_(weights.transpose(1, 2))

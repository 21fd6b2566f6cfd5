import pytest
import torch
from torch.nn import functional

from runners.pytorch.backends.cpu import rowwise
from runners.pytorch.backends.cpu.arena import Arena
from runners.pytorch.backends.cpu.matrix import exact_format, pack
from runners.pytorch.backends.cpu.tile import best_tile

from .kit import buffer, noise, run, span_of, tables_of


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_embeddings_come_out_of_a_packed_table_unchanged(dtype):
    table, ids, arena, tile = noise(53, 19).to(dtype), [52, 0, 17, 8, 17], Arena(), best_tile()
    packed = pack([table], tile, exact_format([table]), arena)
    tables, y = tables_of(span_of(ids)), torch.empty(5, 19)
    run(rowwise.embed, rowwise.Embed(tables.all_rows, packed, tile.columns, buffer(y)), 5)
    assert torch.equal(y, table[ids].float())


def test_angles_hold_far_into_a_context():
    frequencies, y = noise(7).abs(), torch.empty(3, 14)
    tables = tables_of(span_of([0] * 3, start=100_000))
    operands = rowwise.Angles(tables.all_rows, frequencies.data_ptr(), 7, 1.25, buffer(y))
    run(rowwise.angles, operands, 3)
    angles = torch.arange(100_000, 100_003)[:, None] * frequencies
    torch.testing.assert_close(y, 1.25 * torch.cat([angles.cos(), angles.sin()], 1))


@pytest.mark.parametrize("width", [1, 7, 131])
def test_norm(width):
    x, gains, y = noise(5, width) * 0.01, noise(width), torch.empty(5, width)
    run(rowwise.norm, rowwise.Norm(buffer(x), buffer(y), width, gains.data_ptr(), 1e-4), 5)
    torch.testing.assert_close(y, functional.rms_norm(x, (width,), gains, 1e-4))


def test_swiglu_holds_from_tiny_gates_to_huge_ones():
    gate = noise(5, 131) * torch.tensor([0, 0.01, 1, 30, 1e6])[:, None]
    up, y = noise(5, 131, seed=1), torch.empty(5, 131)
    run(rowwise.swiglu, rowwise.Swiglu(buffer(gate), buffer(up), buffer(y), 131), 5)
    torch.testing.assert_close(y, functional.silu(gate) * up, atol=1e-20, rtol=1e-5)


def test_each_row_is_quantized_on_its_own_scale():
    x, y = noise(3, 131) * torch.tensor([1e-6, 1, 1e6])[:, None], torch.full((3, 67), torch.nan)
    run(rowwise.quantize, rowwise.Quantize(buffer(x), buffer(y), 131), 3)
    restored = y[:, :66].view(torch.int16) * y[:, 66:]
    error = (restored - functional.pad(x, (0, 1))).abs()
    assert (error <= x.abs().amax(1, keepdim=True) / 60_000).all()

import pytest
import torch
from torch.nn import functional

from runners.pytorch.backends.cpu import linear, rowwise
from runners.pytorch.backends.cpu.arena import Arena
from runners.pytorch.backends.cpu.formats import exact_format

from .kit import TILE, buffer, noise, run, span_of, tables_of


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_embeddings_come_out_of_a_packed_table_unchanged(dtype):
    table, ids, arena, tile = noise(53, 19).to(dtype), [52, 0, 17, 8, 17], Arena(), TILE
    packed = exact_format([table]).pack([table], tile, arena)
    tables, y = tables_of(span_of(ids)), torch.empty(5, 19)
    run(
        linear.embed,
        linear.Embed(tables.all_rows.batch, packed, 0, 19, 53, -1, tile.columns, 0, buffer(y)),
        5,
    )
    assert torch.equal(y, table[ids].float())


def test_angles_hold_far_into_a_context():
    frequencies, y = noise(7).abs(), torch.empty(3, 14)
    tables = tables_of(span_of([0] * 3, start=100_000))
    batch, long_frequencies, axes = tables.all_rows.batch, 0, 0
    operands = rowwise.Angles(
        batch, frequencies.data_ptr(), long_frequencies, axes, 7, 1.25, buffer(y)
    )
    run(rowwise.angles, operands, 3)
    angles = torch.arange(100_000, 100_003)[:, None] * frequencies
    torch.testing.assert_close(y, 1.25 * torch.cat([angles.cos(), angles.sin()], 1))


@pytest.mark.parametrize("size", [1, 7, 131])
def test_norm(size):
    x, gains, y = noise(5, 3, size) * 0.01, noise(size), torch.empty(5, 3, size)
    tables = tables_of(span_of([0] * 5))
    batch = tables.all_rows.batch
    operands = rowwise.Norm(batch, buffer(x), 3, size, gains.data_ptr(), -1, 1e-4, buffer(y))
    run(rowwise.norm, operands, 5)
    torch.testing.assert_close(y, functional.rms_norm(x, (size,), gains, 1e-4))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", functional.silu),
        ("sigmoid", torch.sigmoid),
        ("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh")),
    ],
)
def test_activations_hold_from_tiny_inputs_to_huge_ones(name, function):
    x, y = noise(5, 131) * torch.tensor([0, 0.01, 1, 30, 1e6])[:, None], torch.empty(5, 131)
    run(rowwise.activate, rowwise.Activate(buffer(x), 131, rowwise.CURVES[name], buffer(y)), 5)
    torch.testing.assert_close(y, function(x.double()).float(), atol=1e-12, rtol=2e-5)

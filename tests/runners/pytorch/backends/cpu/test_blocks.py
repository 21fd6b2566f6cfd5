"""The kernels for quantized weights, against `gguf`'s own reading of the blocks."""

import gguf
import pytest
import torch

from runners.pytorch.backends.cpu import linear
from runners.pytorch.backends.cpu.arena import Arena
from runners.pytorch.backends.cpu.formats import block_format
from runners.pytorch.checkpoints.blocks import AFFINE_TYPES, GGUF_TYPES, Quantized

from .kit import (
    TILE,
    assert_is_product,
    buffer,
    converted,
    exact_in_8_bits,
    multiply,
    noise,
    random_blocks,
    run,
    span_of,
    tables_of,
)

KINDS = {kind.name: kind for kind in (*GGUF_TYPES.values(), *AFFINE_TYPES.values())}


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_blocks_widen_to_ggufs_values(name):
    weight = random_blocks(KINDS[name])
    expected = gguf.dequantize(weight.blocks.numpy(), gguf.GGMLQuantizationType[name])
    assert torch.equal(weight.float(), torch.from_numpy(expected))


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_row_gets_the_exact_product_and_the_same_bits_in_any_batch(kind):
    weight, x, form = random_blocks(kind), exact_in_8_bits(131, 512), block_format(kind)
    whole = multiply(x, weight, TILE, form)
    assert_is_product(whole, x, weight)
    for rows in (1, 2, 33):
        assert torch.equal(multiply(x[-rows:], weight, TILE, form), whole[-rows:])


@pytest.mark.parametrize("name", ["Q5_0", "Q4_K", "Q6_K", "Q8_0", "affine4x128"])
def test_embeddings_come_out_of_a_packed_table_unchanged(name):
    table, form, arena = random_blocks(KINDS[name]), block_format(KINDS[name]), Arena()
    ids, packed = [74, 0, 17, 8, 17], form.pack([table], TILE, arena)
    tables, y = tables_of(span_of(ids)), torch.empty(5, 512)
    sizes = 512, 75, -1, TILE.columns
    run(
        linear.embed,
        linear.Embed(tables.all_rows.batch, packed, form.widen(TILE), *sizes, 0, buffer(y)),
        5,
    )
    assert torch.equal(y, table.float()[ids])


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K"])
def test_packing_keeps_the_size_of_the_file(name):
    weight, arena = random_blocks(KINDS[name], outputs=64), Arena()
    block_format(weight.kind).pack([weight], TILE, arena)
    assert arena.taken_bytes == weight.blocks.numel()


def test_an_outlier_costs_only_its_own_group_precision():
    x = noise(3, 4, 32) * torch.tensor([0, 1, 1e6])[:, None, None]
    x[1, 2, 7] = 30_000
    groups = converted(x.flatten(1), block_format(KINDS["Q8_0"])).view(3, 4, -1)
    restored = groups[..., :8].contiguous().view(torch.int8) * groups[..., 8:9]
    assert ((restored - x).abs() <= x.abs().amax(-1, keepdim=True) / 253).all()


@pytest.mark.parametrize(("bits", "group"), [(3, 32), (4, 64), (4, 256), (8, 32), (8, 128)])
def test_codes_with_a_zero_point_keep_their_values(bits, group):
    codes = torch.randint(2**bits, (5, 256), dtype=torch.uint8)
    scales, zeros = noise(5, 256 // group).half(), torch.randint(2**bits, (5, 256 // group))
    order, expected = torch.randperm(256), torch.empty(5, 256)
    steps = codes.view(5, -1, group) - zeros[..., None]
    expected[:, order] = (scales[..., None].float() * steps).flatten(1)
    assert torch.equal(Quantized.from_codes(codes, bits, scales, zeros, order).float(), expected)

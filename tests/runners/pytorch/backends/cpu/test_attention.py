import random

import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from runners.pytorch.backends.cpu import attention
from runners.pytorch.backends.cpu.decoder import NO_WINDOW
from runners.pytorch.backends.cpu.native import round_up
from runners.pytorch.backends.cpu.tables import PARTIAL_ROWS
from runners.pytorch.backends.cpu.team import Phase, Plan, Team
from runners.pytorch.backends.cpu.tile import AVX2, AVX512, product_address
from runners.pytorch.model import PAGE_TOKENS, Span

from .kit import buffer, noise, tables_of

LENGTH = 541


def inputs(kv_heads, group, dim):
    """q, k and v as [LENGTH, heads, dim], and rope's angles."""
    q, k, v = (
        noise(LENGTH, n, dim, seed=i) for i, n in enumerate([kv_heads * group, *[kv_heads] * 2])
    )
    return q * 2, k, v, noise(LENGTH, dim // 2) * 3


def attend_in_steps(q, k, v, angles, tile, window, sizes, fan_out, size=4):
    dim, kv_heads = q.shape[2], k.shape[1]
    width = round_up(dim, tile.columns)
    heads = attention.Heads(kv_heads, q.shape[1] // kv_heads, dim, width, tile.columns, size)
    pages = random.Random(0).sample(range(20), -(-LENGTH // PAGE_TOKENS))
    pool = torch.full((20, heads.layer_bytes), 0xFF, dtype=torch.uint8)  # NaN
    partials = torch.full((PARTIAL_ROWS, heads.state_cells), torch.nan)
    q, k, v = (functional.pad(x.flatten(1), (0, 1), value=torch.nan) for x in (q, k, v))
    turns, y = torch.cat([angles.cos(), angles.sin()], 1), torch.empty(LENGTH, q.shape[1] - 1)
    team, product, start = Team(3, heads.scratch_bytes), product_address(tile, heads.form), 0
    for rows in sizes:
        tables = tables_of(Span(0, [0] * rows, start, pages, rows), fan_out=fan_out)
        batch, (*qkv, turn, out) = tables.all_rows, (buffer(x[start:]) for x in (q, k, v, turns, y))
        store = attention.Store(batch, heads, *qkv, 0, 0, 0.0, turn, buffer(pool))
        attend = attention.Attend(
            batch, heads, product, qkv[0], buffer(pool), window, buffer(partials), out
        )
        phases = [
            Phase(attention.rotate_and_store, store, tables.count(batch, "num_rows")),
            Phase(attention.attend, attend, tables.count(batch, "num_queries"), kv_heads),
            Phase(attention.merge, attend, tables.count(batch, "num_splits")),
        ]
        team.run(Plan(phases))
        start += rows
    team.close()
    return y


@pytest.mark.parametrize("window", [NO_WINDOW, 1, 45, 260])
@pytest.mark.parametrize(
    ("tile", "kv_heads", "group", "dim"), [(AVX2, 3, 1, 10), (AVX2, 1, 7, 64), (AVX512, 2, 3, 38)]
)
def test_attention_equals_pytorchs_and_has_the_same_bits_however_it_is_cut(
    tile, kv_heads, group, dim, window
):
    q, k, v, angles = given = inputs(kv_heads, group, dim)
    both = angles.repeat(1, 2)
    q, k = apply_rotary_pos_emb(q, k, both.cos(), both.sin())
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    expected = functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)),
        attn_mask=(distance >= 0) & (distance < window),
        enable_gqa=True,
    )

    whole = attend_in_steps(*given, tile, window, [LENGTH], fan_out=1)
    torch.testing.assert_close(whole, expected.transpose(0, 1).flatten(1), atol=2e-5, rtol=0)
    sizes = [1, 30, 1, 1, 217, 11, 1, 249, 1, 1, 28]
    assert torch.equal(attend_in_steps(*given, tile, window, sizes, fan_out=1), whole)
    assert torch.equal(attend_in_steps(*given, tile, window, sizes, fan_out=64), whole)


def test_float16_pages_hold_what_pytorch_would_round_to():
    q, k, v, angles = inputs(2, 2, 10)
    v = v * torch.logspace(-8, 6, 10)  # from below float16's least value to above its greatest
    rounded = [x.clamp(-65504, 65504).half().float() for x in (k, v)]
    options = AVX2, NO_WINDOW, [LENGTH - 1, 1], 1
    actual = attend_in_steps(q, k, v, angles * 0, *options, size=2)
    expected = attend_in_steps(q, *rounded, angles * 0, *options)
    assert ((actual - expected).abs() <= 1e-3 * expected.abs().amax(0)).all()  # ties may differ
    assert not torch.equal(actual, attend_in_steps(q, k, v, angles * 0, *options))

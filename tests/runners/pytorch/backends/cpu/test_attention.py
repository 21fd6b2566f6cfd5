import random

import pytest
import torch
from torch.nn import functional

from runners.pytorch.backends.cpu import attention
from runners.pytorch.backends.cpu.formats import BFLOAT16, FLOAT16, FLOAT32
from runners.pytorch.backends.cpu.native import round_up
from runners.pytorch.backends.cpu.records import PARTIAL_ROWS
from runners.pytorch.backends.cpu.threads import Call, Phase, Plan, ThreadPool
from runners.pytorch.backends.cpu.tile import product_address
from runners.pytorch.backends.cpu.vectors import AVX2, AVX512
from runners.pytorch.model import NO_PAGE, PAGE_TOKENS, Span

from .kit import buffer, noise, tables_of

LENGTH = 541
NO_WINDOW = 1 << 40


def inputs(kv_heads, group, dim):
    """q, k and v as [LENGTH, heads, dim]."""
    q, k, v = (
        noise(LENGTH, n, dim, seed=i) for i, n in enumerate([kv_heads * group, *[kv_heads] * 2])
    )
    return q * 2, k, v


def attend_in_steps(q, k, v, tile, window, sizes, fan_out, form=FLOAT32):
    (_, query_heads, dim), kv_heads, slides = q.shape, k.shape[1], window != NO_WINDOW
    group = query_heads // kv_heads
    width, size = round_up(dim, tile.columns), form.dtype.itemsize
    heads = attention.Heads(kv_heads, dim, width, tile.columns, size, form is BFLOAT16)
    pages = random.Random(0).sample(range(20), -(-LENGTH // PAGE_TOKENS))
    pool = torch.full((20, heads.layer_bytes), 0xFF, dtype=torch.uint8)  # NaN
    partials = torch.full((PARTIAL_ROWS, query_heads * heads.state_cells), torch.nan)
    q, k, v = (functional.pad(x.flatten(1), (0, 1), value=torch.nan) for x in (q, k, v))
    y, start = torch.empty(LENGTH, q.shape[1] - 1), 0
    threads = ThreadPool(3, heads.scratch_bytes(group))
    for count in sizes:
        passed = max(0, start + 1 - window) // PAGE_TOKENS
        held = [NO_PAGE] * passed + pages[passed:]
        span = Span(0, [0] * count, start, pages, count, window_pages=held)
        tables = tables_of(span, fan_out=fan_out, window_page_bytes=slides, window=window)
        rows, (keys, values) = tables.all_rows, (buffer(x[start:]) for x in (k, v))
        store = attention.Store(rows.batch, heads, keys, values, buffer(pool), slides)
        attend = attention.Attend(
            paging=rows.paging(slides),
            heads=heads,
            group=group,
            product=product_address(tile, form.layout),
            q=buffer(q[start:]),
            scale=dim**-0.5,
            cache=buffer(pool),
            window=window,
            sinks=0,
            partials=buffer(partials),
            y=buffer(y[start:]),
        )
        queries, splits = (rows.paging_count(slides, f"num_{x}") for x in ("queries", "splits"))
        phases = [
            Phase([Call(attention.store, store)], rows.count("num_rows")),
            Phase([Call(attention.attend, attend)], queries, kv_heads),
            Phase([Call(attention.merge, attend)], splits),
        ]
        threads.run(Plan(phases))
        start += count
    threads.close()
    return y


@pytest.mark.parametrize("window", [NO_WINDOW, 1, 45, 260])
@pytest.mark.parametrize(
    ("tile", "kv_heads", "group", "dim"), [(AVX2, 3, 1, 10), (AVX2, 1, 7, 64), (AVX512, 2, 3, 38)]
)
def test_attention_equals_pytorchs_and_has_the_same_bits_however_it_is_cut(
    tile, kv_heads, group, dim, window
):
    q, k, v = given = inputs(kv_heads, group, dim)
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


@pytest.mark.parametrize("form", [FLOAT16, BFLOAT16], ids=lambda form: form.name)
def test_16_bit_pages_hold_what_pytorch_would_round_to(form):
    q, k, v = inputs(2, 2, 10)
    v = v * torch.logspace(-8, 6, 10)  # from below float16's least value to above its greatest
    most = torch.finfo(form.dtype).max
    rounded = [x.clamp(-most, most).to(form.dtype).float() for x in (k, v)]
    options = AVX2, NO_WINDOW, [LENGTH - 1, 1], 1
    actual = attend_in_steps(q, k, v, *options, form=form)
    expected = attend_in_steps(q, *rounded, *options)
    assert ((actual - expected).abs() <= 1e-3 * expected.abs().amax(0)).all()  # ties may differ
    assert not torch.equal(actual, attend_in_steps(q, k, v, *options))

"""Runs single kernels on PyTorch tensors."""

import numpy as np
import torch

from runners.pytorch.backends.cpu.native import Buffer, address_of
from runners.pytorch.backends.cpu.tables import Limits, Tables, Variant
from runners.pytorch.backends.cpu.threads import Call, Phase, Plan, ThreadPool
from runners.pytorch.model import PAGE_TOKENS, CacheSpec, Span

ONE = np.ones(1, np.int64)
ROOMY = Limits(context_length=1 << 20, num_pages=1 << 20, num_window_pages=1 << 20, num_states=9)


def run(kernel, operands, items, threads=3):
    pool = ThreadPool(threads, 1 << 20)
    pool.run(Plan([Phase([Call(kernel, operands)], address_of(ONE), items)]))
    pool.close()


def buffer(tensor):
    return Buffer.of(tensor.numpy())


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def span_of(ids, start=0, adapter=None):
    return Span(0, ids, start, range((start + len(ids)) // PAGE_TOKENS + 1), len(ids), adapter)


def tables_of(*spans, adapters=None, fan_out=1, **cache):
    tables = Tables(CacheSpec(**{"page_bytes": 1, **cache}), fan_out)
    updates = {None: 0, **(adapters or {})}
    tables.fill(spans, ROOMY, {name: Variant(1 << 20, at) for name, at in updates.items()})
    return tables

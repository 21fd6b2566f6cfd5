"""Runs single kernels on PyTorch tensors."""

import numpy as np
import torch

from runners.pytorch.backends.cpu.native import Buffer, address_of
from runners.pytorch.backends.cpu.tables import Limits, Tables
from runners.pytorch.backends.cpu.team import Phase, Plan, Team
from runners.pytorch.model import PAGE_TOKENS, Span

ONE = np.ones(1, np.int64)
ROOMY = Limits(vocab_size=1 << 20, context_length=1 << 20, num_pages=1 << 20)


def run(kernel, operands, items, threads=3):
    team = Team(threads, 1 << 20)
    team.run(Plan([Phase(kernel, operands, address_of(ONE), items)]))
    team.close()


def buffer(tensor):
    return Buffer.of(tensor.numpy())


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def span_of(ids, start=0, adapter=None):
    return Span(0, ids, start, range((start + len(ids)) // PAGE_TOKENS + 1), len(ids), adapter)


def tables_of(*spans, adapters=None, fan_out=1):
    tables = Tables(fan_out, shares=True)
    tables.fill(spans, ROOMY, adapters or {})
    return tables

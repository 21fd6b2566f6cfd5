"""The jobs of one forward pass, laid end to end with no padding."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenline.pooling_contract import PoolingJob

Ints = NDArray[np.int64]


class Group(NamedTuple):
    """Neighbouring jobs that have one adapter."""

    adapter: str | None
    num_jobs: int
    num_tokens: int


class PackedBatch:
    """Each token has a row, and each job a run of rows."""

    def __init__(self, jobs: Sequence[PoolingJob], device: torch.device) -> None:
        self.jobs, self.device = jobs, device
        self.lengths = np.array([len(job.token_ids) for job in jobs], np.int64)
        self.ends = self.lengths.cumsum()
        self.starts = self.ends - self.lengths
        self.token_ids = np.concatenate([job.token_ids for job in jobs], dtype=np.int64)
        self.type_ids = np.zeros_like(self.token_ids)
        for job, start, end in zip(jobs, self.starts, self.ends, strict=True):
            if len(job.type_ids):
                self.type_ids[start:end] = job.type_ids
        self.positions = np.arange(len(self.token_ids)) - self.per_token(self.starts)
        self.groups = []
        for adapter, alike in itertools.groupby(jobs, lambda job: job.adapter):
            lengths = [len(job.token_ids) for job in alike]
            self.groups.append(Group(adapter, len(lengths), sum(lengths)))

    @property
    def token_segments(self) -> list[tuple[str | None, int]]:
        """The adapter of each run of rows, where a row is a token."""
        return [(group.adapter, group.num_tokens) for group in self.groups]

    @property
    def job_segments(self) -> list[tuple[str | None, int]]:
        """The same, where a row is a job."""
        return [(group.adapter, group.num_jobs) for group in self.groups]

    def per_token(self, per_job: Ints) -> Ints:
        return np.repeat(per_job, self.lengths)

    def tensor(self, values: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(values).to(self.device)

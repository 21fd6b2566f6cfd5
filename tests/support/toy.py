"""A model with no weights, for testing the batching loop above it.

Its "keys and values" are the token ids and the adapter, kept in the real pages, and its logits
are a function of all that it reads back. So a wrong, stale or unwritten page changes the output.
"""

import zlib
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import torch

from runners.pytorch.grammar import GrammarCompiler
from runners.pytorch.loop.batcher import Batcher
from runners.pytorch.loop.pages import PagePool
from runners.pytorch.loop.scheduler import Policy
from runners.pytorch.loop.task import Task
from runners.pytorch.model import PAGE_TOKENS, CacheSpec
from runners.pytorch.sampling import Sampler
from tests.support.stepping import attach_dirty_pool, random_ids
from tokenline.contract import LoadedAdapter, ModelInfo

VOCAB = 300
END = 256
VOCABULARY = SimpleNamespace(
    pieces=[bytes([byte]) for byte in range(256)] + [b"<end>", b"", b'{"', b'":', b"  ", b"true"],
    special_ids={END},
)
GRAMMARS = GrammarCompiler()


def noise(history, adapter=None):
    seed = zlib.crc32(np.array(history).tobytes() + str(adapter).encode())
    return np.random.default_rng(seed).standard_normal(VOCAB, dtype=np.float32) * 2


def copier(history, adapter=None, lean=20.0):
    """Leans to the token that stood 40 places back."""
    logits = noise(history, adapter)
    logits[history[-min(40, len(history))]] += lean
    return logits


def greedy(job, logits_after=noise):
    ids = list(job.prompt_ids)
    for _ in range(job.max_tokens):
        ids.append(int(logits_after(ids, job.adapter).argmax()))
    return ids[len(job.prompt_ids) :]


def prompt(length, seed=0):
    return random_ids(length, seed, vocab_size=END)


class ToyModel:
    description = "a toy"
    device = torch.device("cpu")
    cache = CacheSpec(page_bytes=PAGE_TOKENS * 8)

    def __init__(self, logits_after=noise, *, paged=True, context=8192, is_encoder_decoder=False):
        self.info = ModelInfo(
            context_length=context, vocab_size=VOCAB, is_encoder_decoder=is_encoder_decoder
        )
        self.paged = paged and not is_encoder_decoder
        self.logits_after = logits_after
        self.before_step = lambda spans: None
        self.steps = []
        self.caches = defaultdict(list)
        self.adapters = set()
        self.closed = False

    def attach(self, memory):
        pool = memory.pages
        self.slots = pool.numpy().view(np.int32).reshape(len(pool), PAGE_TOKENS, 2)
        self.slots[:] = -1

    def forward(self, spans):
        self.steps.append(spans)
        self.before_step(spans)
        for span in spans:
            self._write(span)
        rows = []
        for span in spans:
            history = self._read(span)
            ends = range(len(history) - span.num_logits + 1, len(history) + 1)
            rows += [self.logits_after(history[:end], span.adapter) for end in ends]
        return torch.from_numpy(np.array(rows, dtype=np.float32).reshape(-1, VOCAB))

    def _write(self, span):
        if not self.paged:
            assert len(self.caches[span.sequence_id]) == span.start
            self.caches[span.sequence_id] += span.token_ids
            return
        for position, token in enumerate(span.token_ids, span.start):
            page, offset = divmod(position, PAGE_TOKENS)
            self.slots[span.pages[page], offset] = token, hash(span.adapter) % 2**31

    def _read(self, span):
        if not self.paged:
            return self.caches[span.sequence_id]
        slots = self.slots[list(span.pages)].reshape(-1, 2)[: span.start + len(span.token_ids)]
        assert (slots[:, 1] == hash(span.adapter) % 2**31).all()
        return slots[:, 0].tolist()

    def load_adapter(self, adapter):
        self.adapters.add(adapter.digest)
        return LoadedAdapter(size_bytes=1, vocab_size=VOCAB)

    def unload_adapter(self, digest):
        self.adapters.remove(digest)

    def release(self, sequence_id):
        self.caches.pop(sequence_id, None)

    def close(self):
        self.closed = True

    @property
    def num_tokens_run(self):
        return sum(len(span.token_ids) for spans in self.steps for span in spans)


class Rig:
    """Steps any model by hand, with no thread, and checks the page pool after every step."""

    def __init__(self, model=None, num_pages=64, idle_limit=None, **policy):
        self.model = model = model or ToyModel()
        attach_dirty_pool(model, num_pages)
        self.pool = PagePool(num_pages, idle_limit)
        kind = {"paged": model.paged, "whole_prompts": model.info.is_encoder_decoder}
        self.batcher = Batcher(model, self.pool, Policy(**{"max_running": 256, **kind, **policy}))
        self.scheduler = self.batcher.scheduler
        self.outcomes = defaultdict(list)
        self.num_preemptions = 0

    def add(self, job):
        matcher = job.grammar and GRAMMARS.matcher(job.grammar)
        task = Task(job, Sampler(job, self.model.info.vocab_size, matcher))
        self.scheduler.add(task)
        return task

    def step(self):
        held = {task: task.pages for task in self.scheduler.running}
        plan = self.scheduler.schedule()
        self.num_preemptions += sum(task.pages is not pages for task, pages in held.items())
        with torch.inference_mode():
            for task, outcome in self.batcher.run(plan) if plan else []:
                self.outcomes[task].append(outcome)
        self.check_pool()
        return bool(plan)

    def run(self, *jobs):
        """Run these jobs, and any that were added before, to their ends."""
        tasks = [self.add(job) for job in jobs]
        while self.step():
            pass
        assert not (self.pool.holders or self.scheduler.waiting or self.scheduler.running)
        return tasks

    def ids(self, task):
        return [token for step in self.outcomes[task] for token in step.token_ids]

    def logprobs(self, task):
        return [entry for step in self.outcomes[task] for entry in step.logprobs]

    def check_pool(self):
        pool = self.pool
        held = Counter(page for task in self.scheduler.running for page in task.pages)
        assert held == pool.holders
        assert sorted([*held, *pool.idle, *pool.free]) == list(range(pool.num_touched))
        assert pool.num_touched <= pool.num_pages
        cached = set(pool.cached.values())
        assert len(cached) == len(pool.cached)
        assert set(pool.idle) <= cached and not cached & set(pool.free)
        assert all(page in cached for page, count in held.items() if count > 1)
        assert not any(task.pages for task in self.scheduler.waiting)

"""A model with no weights, for testing the batching loop above it.

Its "keys and values" are the token ids and the adapter, kept in the real pages, and its logits
are a function of all that it reads back. So a wrong, stale or unwritten page changes the output.
It may also have window pages, and a state that is a checksum of the tokens so far.
"""

import dataclasses
import zlib
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import torch

from runners.pytorch.loop.caches import MIN_SNAPSHOT_TOKENS, Caches
from runners.pytorch.loop.draft_model import DraftModel
from runners.pytorch.loop.memory import make_caches
from runners.pytorch.loop.overlap import make_batcher
from runners.pytorch.loop.pages import PagePool
from runners.pytorch.loop.policy import Policy
from runners.pytorch.loop.task import Task
from runners.pytorch.model import (
    NO_PAGE,
    NOT_NUMBERS,
    PAGE_TOKENS,
    CacheMemory,
    CacheSpec,
    Pick,
    SamplingModel,
)
from runners.pytorch.sampling import Sampler
from runners.pytorch.selfcheck import attach_scratch
from tests.support.stepping import random_ids
from tokenline.contract import Job, LoadedAdapter, ModelInfo
from tokenline.grammars.matcher import Matchers

VOCAB = 300
END = 256
VOCABULARY = SimpleNamespace(
    pieces=[bytes([byte]) for byte in range(256)] + [b"<end>", b"", b'{"', b'":', b"  ", b"true"],
    special_ids={END},
)
MATCHERS = Matchers()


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


def toy_cache(*, has_pages=True, window=0, has_state=False, rope_switch=None):
    return CacheSpec(
        page_bytes=PAGE_TOKENS * 8 * has_pages,
        window_page_bytes=PAGE_TOKENS * 8 * bool(window),
        window=window,
        state_bytes=8 * has_state,
        rope_switch=rope_switch,
    )


def _salts(span, positions):
    """What each position's keys depend on, besides the tokens. Earlier ones lack the adapter."""
    before, after = (hash((adapter, span.is_long)) % 2**31 for adapter in (None, span.adapter))
    first = min(span.adapter_start, span.start)
    return np.where(positions < first, before, after)


def _fold(span, token_ids, start, state):
    salts = _salts(span, np.arange(start, start + len(token_ids)))
    return zlib.crc32((np.array(token_ids) ^ salts).tobytes(), state % 2**32)


class ToyModel:
    description = "a toy"
    device = torch.device("cpu")

    def __init__(
        self, logits_after=noise, *, paged=True, context=8192, is_encoder_decoder=False, **cache
    ):
        self.cache = toy_cache(**cache)
        self.tokens_of = None  # by sequence id; a model with no full pages must be told them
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
        self.slots, self.window_slots = (
            pool.numpy().reshape(-1).view(np.int32).reshape(-1, PAGE_TOKENS, 2)
            for pool in (memory.pages, memory.window_pages)
        )
        self.states = memory.states.numpy().reshape(-1).view(np.int64).reshape(-1, 1)
        self.slots[:] = self.window_slots[:] = self.states[:] = -1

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
        salt = int(_salts(span, span.start))
        for position, token in enumerate(span.token_ids, span.start):
            page, offset = divmod(position, PAGE_TOKENS)
            if self.cache.page_bytes:
                self.slots[span.pages[page], offset] = token, salt
            if self.cache.window:
                assert span.window_pages[page] != NO_PAGE
                self.window_slots[span.window_pages[page], offset] = token, salt ^ position

    def _read(self, span):
        """The sequence's tokens. If a window or a state disagrees with them, they are spoiled."""
        if not self.paged:
            return self.caches[span.sequence_id]
        end = span.start + len(span.token_ids)
        if self.cache.page_bytes:
            slots = self.slots[list(span.pages)].reshape(-1, 2)[:end]
            assert (slots[:, 1] == _salts(span, np.arange(end))).all()
            history = slots[:, 0].tolist()
        else:
            history = self.tokens_of(span.sequence_id)[: span.start] + list(span.token_ids)
        is_sound = True
        if self.cache.window:
            positions = np.arange(max(0, span.start - self.cache.window + 1), end)
            pages = np.array(span.window_pages)[positions // PAGE_TOKENS]
            tokens, salts = self.window_slots[pages, positions % PAGE_TOKENS].T
            is_sound &= NO_PAGE not in pages and tokens.tolist() == history[positions[0] :]
            is_sound &= (salts == _salts(span, positions) ^ positions).all()
        if self.cache.state_bytes:
            before = int(self.states[span.state, 0]) if span.start else 0
            self.states[span.state] = after = _fold(span, span.token_ids, span.start, before)
            is_sound &= after == _fold(span, history, 0, 0)
        return history if is_sound else [token ^ 1 for token in history]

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


class ToyDevice(ToyModel):
    """The toy as a `SamplingModel`. It picks as the host would, from nothing but the draws."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.calls = []
        self.before_collect = lambda: None

    def launch(self, spans, last_ids):
        def filled(span):
            return dataclasses.replace(span, token_ids=[int(last_ids[span.last_row])])

        self.calls.append("launch")
        return self.forward([span if span.last_row is None else filled(span) for span in spans])

    def sample(self, logits, draws):
        def collect():
            self.calls.append("collect")
            self.before_collect()
            return picks

        picks = [_pick(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]
        return SimpleNamespace(ids=[max(pick.token, 0) for pick in picks], collect=collect)


def _pick(logits, draw):
    if np.isnan(logits).any():
        return Pick(NOT_NUMBERS)
    job = Job(
        prompt_ids=draw.token_ids[: draw.prompt_length],
        output_ids=draw.token_ids[draw.prompt_length :],
        max_tokens=0,
        sampling=draw.options,
    )
    sampler = Sampler(job, draw.vocab_size)
    sampler._num_picked = draw.index
    scores = np.where(True if draw.allowed is None else draw.allowed, logits, -np.inf)
    scores[list(draw.banned)] = -np.inf
    token = sampler.pick(scores) if draw.given is None else draw.given
    return Pick(
        token, None if draw.num_top is None else sampler.logprobs(logits, token, draw.num_top)
    )


class Rig:
    """Steps any model by hand, with no thread, and checks the pools after every step.

    With a `config`, the pools are sized as a runner sizes them.
    """

    def __init__(
        self,
        model=None,
        num_pages=64,
        idle_limit=None,
        *,
        num_window_pages=None,
        num_states=16,
        min_snapshot_tokens=MIN_SNAPSHOT_TOKENS,
        config=None,
        draft=None,
        **policy,
    ):
        self.model = model = model or ToyModel()
        if config:
            memory, self.caches, _ = make_caches(model, config, draft)
        else:
            counts = num_pages, num_window_pages or num_pages, num_states
            memory = CacheMemory(*[torch.empty(0)] * 3)
            if model.paged:
                memory = attach_scratch(model, max(counts[:2]), num_states)
            if draft:
                attach_scratch(draft, num_pages, 0)
            pools = (PagePool(count, idle_limit) for count in counts)
            self.caches = Caches(model.cache, *pools, min_snapshot_tokens)
        self.pool = self.caches.pages
        kind = {
            "paged": model.paged,
            "whole_prompts": model.info.is_encoder_decoder,
            "samples_on_device": isinstance(model, SamplingModel),
        }
        policy = Policy(**{"max_running": 256, **kind, **policy})
        drafts = draft and DraftModel(draft, policy)
        self.batcher = make_batcher(model, memory, self.caches, policy, drafts)
        self.scheduler = self.batcher.scheduler
        if isinstance(model, ToyModel):
            model.tokens_of = lambda id_: next(
                task.token_ids for task in self.scheduler.running if task.id == id_
            )
        self.outcomes = defaultdict(list)
        self.num_preemptions = 0

    def add(self, job, invocation_ids=()):
        matcher = job.grammar and MATCHERS.make_now(job.grammar)
        task = Task(job, Sampler(job, self.model.info.vocab_size, matcher), invocation_ids)
        self.scheduler.add(task)
        return task

    def step(self):
        held = {task: task.pages for task in self.scheduler.running}
        plan = self.scheduler.schedule()
        self.num_preemptions += sum(task.pages is not pages for task, pages in held.items())
        with torch.inference_mode():
            for task, outcome in self.batcher.run(plan) if plan or self.batcher.is_busy else []:
                self.outcomes[task].append(outcome)
        self.check_pools()
        return plan

    def run(self, *jobs):
        """Run these jobs, and any that were added before, to their ends."""
        tasks = [self.add(job) for job in jobs]
        while self.step() or self.scheduler.running or self.scheduler.waiting:
            pass
        assert not (self.pool.holders or self.scheduler.waiting or self.scheduler.running)
        return tasks

    def ids(self, task):
        return [token for step in self.outcomes[task] for token in step.token_ids]

    def logprobs(self, task):
        return [entry for step in self.outcomes[task] for entry in step.logprobs]

    def check_pools(self):
        running, caches = self.scheduler.running, self.caches
        check_pool(self.pool, [page for task in running for page in task.pages])
        assert not any(task.pages or task.window_pages for task in self.scheduler.waiting)
        if caches.windows:
            held = [page for task in running for page in task.window_pages if page != NO_PAGE]
            check_pool(caches.windows.pool, held)
        if caches.states:
            check_pool(caches.states.pool, [task.state_slot for task in running])
            assert not set(caches.states.pool.cached.values()) & set(caches.states.pool.holders)


def check_pool(pool, held_pages):
    held = Counter(held_pages)
    assert held == pool.holders
    assert sorted([*held, *pool.idle, *pool.free]) == list(range(pool.num_touched))
    assert pool.num_touched <= pool.num_pages
    cached = set(pool.cached.values())
    assert len(cached) == len(pool.cached)
    assert set(pool.idle) <= cached and not cached & set(pool.free)
    assert all(page in cached for page, count in held.items() if count > 1)

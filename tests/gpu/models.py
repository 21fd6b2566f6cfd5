"""Whole tiny models on the CUDA back end, against transformers and the reference back end."""

import dataclasses
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers

from runners.pytorch import ops
from runners.pytorch.backends.cuda import load_on_cuda
from runners.pytorch.backends.cuda.model import CudaModel
from runners.pytorch.backends.reference import ReferenceModel
from runners.pytorch.checkpoints import Checkpoint
from runners.pytorch.loop.caches import Caches
from runners.pytorch.loop.overlap import make_batcher
from runners.pytorch.loop.pages import PagePool
from runners.pytorch.loop.policy import make_policy
from runners.pytorch.loop.task import Task
from runners.pytorch.models import build_graph
from runners.pytorch.sampling import Sampler
from runners.pytorch.selfcheck import attach_scratch
from tests.support.families import save_family
from tests.support.stepping import assert_close, plain_logprobs, random_ids, run_side_by_side
from tokenline.contract import Adapter, Job, Lora, RunnerConfig, Sampling, Step

CONTEXT = 512


def read(folder):
    graph = build_graph(transformers.AutoConfig.from_pretrained(folder))
    return graph, Checkpoint(Path(folder), graph)


def cuda_model(folder, device, **options):
    """In float32, and with no self-check."""
    return CudaModel(*read(folder), CONTEXT, device, torch.float32, max_sequences=8, **options)


def random_adapter(graph, seed, rank, spread=0.05):
    """Plain LoRA on every linear layer but the head."""
    random = torch.Generator().manual_seed(seed)

    def noise(*shape):
        return torch.randn(shape, generator=random).mul_(spread)

    layers = [op for op in graph.all(ops.Linear) if op is not graph.head]
    loras = {op.name: Lora(noise(rank, op.x.width), noise(op.outputs, rank)) for op in layers}
    return Adapter(digest=f"random {seed}", loras=loras)


class Loop:
    """The runner's batching loop, with no thread, for a model that has only full pages."""

    def __init__(self, model, num_pages):
        memory = attach_scratch(model, num_pages, num_states=0)
        caches = Caches(model.cache, PagePool(num_pages), PagePool(0), PagePool(0))
        self._vocab_size = model.info.vocab_size
        policy = make_policy(model, RunnerConfig(model=""))
        self._batcher = make_batcher(model, memory, caches, policy)

    @torch.inference_mode()
    def run(self, jobs):
        """Each job's steps."""
        steps = {Task(job, Sampler(job, self._vocab_size)): [] for job in jobs}
        for task in steps:
            self._batcher.scheduler.add(task)
        while (plan := self._batcher.scheduler.schedule()) or self._batcher.is_busy:
            for task, outcome in self._batcher.run(plan):
                assert isinstance(outcome, Step), outcome
                steps[task].append(outcome)
        return list(steps.values())


@torch.no_grad()
def check_family(family, device, longest=70):
    """Prompts in chunks, then decoding: beside a prompt, and in graphs."""
    sequences = [random_ids(longest, seed=0), random_ids(6, seed=1)]
    with tempfile.TemporaryDirectory() as folder:
        model = cuda_model(save_family(folder, family), device, num_slots=0)
        results = run_side_by_side(model, sequences, [[19, longest - 21], [3]])
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for ids, actual in zip(sequences, results, strict=True):
            assert_close(actual, plain_logprobs(reference, ids))


def check_start(family, dtype, device, **sizes):
    """As a server loads it: the self-check passes, with graphs and adapters' slots."""
    with tempfile.TemporaryDirectory() as folder:
        config = RunnerConfig(model=folder, device=str(device), max_num_seqs=4)
        model = load_on_cuda(config, *read(save_family(folder, family, **sizes)), CONTEXT, dtype)
    assert isinstance(model, CudaModel)
    assert "with graphs" in model.description or "moe" in family, model.description


def check_loop(device, num_tokens=40):
    """Overlapped steps, graphs and the device's sampler, with more adapters than slots."""
    with tempfile.TemporaryDirectory() as folder:
        graph, checkpoint = read(save_family(folder, "llama", num_hidden_layers=1))
        plain = ReferenceModel(graph, checkpoint, CONTEXT, torch.device("cpu"), torch.float32)
        models = cuda_model(folder, device, num_slots=3), plain
        adapters = [random_adapter(graph, seed, rank) for seed, rank in enumerate([20, 3, 16])]
        for adapter in adapters:
            for model in models:
                model.load_adapter(adapter)
    greedy = Sampling(temperature=0, logprobs=2)
    samplings = [greedy, dataclasses.replace(greedy, repetition_penalty=1.5, presence_penalty=1.0)]
    jobs = [
        Job(
            prompt_ids=random_ids(5 + 13 * (index % 3), index),
            max_tokens=num_tokens - index,
            sampling=samplings[index % 2],
            adapter=digest,
        )
        for index, digest in enumerate([None, *(adapter.digest for adapter in adapters)])
    ]
    loops = [Loop(model, 16) for model in models]
    with ThreadPoolExecutor(1) as thread:  # as the runner loads adapters, while steps run
        others = [random_adapter(graph, seed, 8) for seed in range(10, 30)]
        loads = thread.map(models[0].load_adapter, others)
        actual, expected = (loop.run(jobs) for loop in loops)
        assert all(loaded.size_bytes for loaded in loads)
    for own, wanted in zip(actual, expected, strict=True):
        assert [step.token_ids for step in own] == [step.token_ids for step in wanted]
        logprobs = ([step.logprobs[0].logprob for step in steps] for steps in (own, wanted))
        assert_close(*map(torch.tensor, logprobs))


# Sizes that `grouped_mm` takes in 16 bits, so that experts are captured too.
_ALIGNED = {"hidden_size": 96, "moe_intermediate_size": 32}
# Between them, these have every operation.
_FAMILIES = ["llama", "gemma4", "qwen3_5_moe", "lfm2", "gpt_oss", "phi4", "ministral3"]
MODEL_CASES = {
    "the loop with mixed adapters": check_loop,
    "start in bfloat16": partial(check_start, "qwen3", torch.bfloat16),
    "start with experts": partial(check_start, "qwen3_moe", torch.bfloat16, **_ALIGNED),
    **{family: partial(check_family, family, longest=175) for family in _FAMILIES},
}

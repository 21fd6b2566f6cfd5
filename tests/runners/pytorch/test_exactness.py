"""The batching loop on real models, in float32, against transformers' and peft's `generate`."""

import functools
from types import SimpleNamespace

import pytest
import torch

from runners.pytorch.load import load_model
from runners.pytorch.runner import PyTorchRunner
from tests.support import models
from tests.support.adapters import read_adapter
from tests.support.compare import assert_greedy, reference_logprobs
from tests.support.toy import Rig, prompt
from tokenline.contract import Job, RunnerConfig, Sampling

GREEDY = Sampling(temperature=0, logprobs=0)
NUM_TOKENS = 40
# A family and a dtype for each kind of `Model`. On a float32 checkpoint, all sum in float32.
KINDS = {
    "compiled": ("llama", "auto"),
    "reference": ("llama", "float32"),
    "packed": ("glm4", "float32"),
    "unpacked": ("bloom", "float32"),
}


@pytest.fixture(scope="module", params=KINDS)
def tiny(request, tmp_path_factory):
    family, dtype = KINDS[request.param]
    root = tmp_path_factory.mktemp(request.param)
    folder = models.save_tiny_model(root / "base", family)
    model = load_model(RunnerConfig(model=str(folder), dtype=dtype, device="cpu"))
    assert model.description.startswith(request.param)
    references = {None: models.load_reference(folder)}
    for seed in range(2):
        saved = models.save_adapter(folder, root / str(seed), seed=seed)
        model.load_adapter(adapter := read_adapter(saved))
        references[adapter.digest] = models.load_reference(folder, saved)

    @functools.cache
    def generate(adapter, ids):
        inputs = torch.tensor([ids])
        options = {"max_new_tokens": NUM_TOKENS, "do_sample": False, "eos_token_id": None}
        output = references[adapter].generate(
            input_ids=inputs, attention_mask=torch.ones_like(inputs), **options
        )
        return output[0, len(ids) :].tolist()

    def check(rig, tasks):
        for task in tasks:
            job, ids = task.job, rig.ids(task)
            logprobs = [entry.logprob for entry in rig.logprobs(task)]
            assert len(ids) == NUM_TOKENS
            assert_greedy(references[job.adapter], job.prompt_ids, ids, logprobs)

    # The first three differ in their adapters alone.
    shapes = zip([70, 70, 70, 1, 31, 97], [0, 0, 0, 1, 2, 3], [*references] * 2, strict=True)
    jobs = [
        Job(prompt_ids=prompt(length, seed), max_tokens=NUM_TOKENS, sampling=GREEDY, adapter=digest)
        for length, seed, digest in shapes
    ]
    yield SimpleNamespace(
        model=model, references=references, jobs=jobs, generate=generate, check=check
    )
    model.close()


def test_alone_the_ids_are_those_of_generate(tiny):
    outputs = set()
    for job in tiny.jobs[:3]:
        rig = Rig(tiny.model)
        ids = rig.ids(*rig.run(job))
        assert ids == tiny.generate(job.adapter, tuple(job.prompt_ids))
        outputs.add(tuple(ids))
    assert len(outputs) == 3


def test_in_a_mixed_batch_in_chunks_and_then_from_the_prefix_cache(tiny):
    rig = Rig(tiny.model, work_alone=50, work_beside_streams=50)
    tiny.check(rig, rig.run(*tiny.jobs))
    again = rig.run(*tiny.jobs)
    cached = [64, 64, 64, 0, 0, 96] if tiny.model.paged else [0] * 6
    assert [task.cached_tokens for task in again] == cached
    tiny.check(rig, again)


def test_with_a_prefix_that_another_job_computes_in_the_same_step(tiny):
    rig = Rig(tiny.model)
    tasks = rig.run(tiny.jobs[1], tiny.jobs[1])
    assert tasks[1].cached_tokens == 64 * tiny.model.paged
    tiny.check(rig, tasks)


def test_after_preemption(tiny):
    rig = Rig(tiny.model, num_pages=7, headroom_tokens=0)
    tiny.check(rig, rig.run(*tiny.jobs))
    assert rig.num_preemptions >= 2


def test_with_speculation(tiny):
    # Tokens held to a few recur, so guesses are made, and some are right.
    sampling = Sampling(seed=0, logprobs=0, logit_bias=dict.fromkeys([5, 6], 50))
    jobs = [Job(**{**vars(job), "sampling": sampling}) for job in tiny.jobs[:2]]
    plain = Rig(tiny.model)
    expected = plain.run(*jobs)
    guessing = Rig(tiny.model, speculative_tokens=4)
    for task, unguessed in zip(guessing.run(*jobs), expected, strict=True):
        ids = guessing.ids(task)
        assert ids == plain.ids(unguessed)
        assert (len(guessing.outcomes[task]) < NUM_TOKENS) == tiny.model.paged
        reference = reference_logprobs(tiny.references[task.job.adapter], task.job.prompt_ids, ids)
        logprobs = [entry.logprob for entry in guessing.logprobs(task)]
        assert logprobs == pytest.approx(reference[range(NUM_TOKENS), ids].tolist(), abs=1e-3)


def test_prompt_logprobs_across_chunks(tiny):
    ids, rig = prompt(100), Rig(tiny.model, work_alone=128)
    (task,) = rig.run(Job(prompt_ids=ids, max_tokens=0, sampling=Sampling(prompt_logprobs=0)))
    (step,) = rig.outcomes[task]
    expected = reference_logprobs(tiny.references[None], ids[:1], ids[1:])[range(99), ids[1:]]
    logprobs = [entry.logprob for entry in step.prompt_logprobs[1:]]
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_an_encoder_decoder_model_after_preemption():
    folder = models.hub_folder("google/flan-t5-small")
    rig = Rig(
        load_model(RunnerConfig(model=str(folder), dtype="float32", device="cpu")),
        2,
        headroom_tokens=0,
    )
    jobs = [Job(prompt_ids=[*prompt(28, i), 1], max_tokens=6, sampling=GREEDY) for i in range(2)]
    reference = models.load_reference(folder)
    for task in rig.run(*jobs):
        logprobs = [entry.logprob for entry in rig.logprobs(task)]
        assert_greedy(reference, task.job.prompt_ids, rig.ids(task), logprobs)
    assert rig.num_preemptions == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
async def test_on_cuda(tmp_path):
    folder = models.save_tiny_model(tmp_path)
    config = RunnerConfig(
        model=str(folder), dtype="float32", device="cuda", gpu_memory_utilization=0.3
    )
    await (runner := PyTorchRunner(config)).start()
    job = Job(prompt_ids=prompt(70), max_tokens=NUM_TOKENS, sampling=Sampling(temperature=0))
    ids = [token async for step in runner.generate(job) for token in step.token_ids]
    await runner.stop()
    assert_greedy(models.load_reference(folder), job.prompt_ids, ids)

"""Each family gives transformers' logprobs, and peft's with an adapter, on both back ends."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.adapters import read_adapter
from tests.support.compare import assert_greedy
from tests.support.families import FAMILIES, LONGROPE_SWITCH, save_family
from tests.support.models import load_reference, save_adapter
from tests.support.stepping import assert_close, plain_logprobs, random_ids, run_side_by_side
from tests.support.toy import Rig
from tokenline.contract import Job, Sampling

from .kit import CHUNKS, PATHS, SEQUENCES, assert_matches, load_on

GREEDY = Sampling(temperature=0, logprobs=0)
on_both_paths = pytest.mark.parametrize("path", PATHS)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    folder = save_family(root / "base", request.param)
    base = load_reference(folder)
    linears = [name for name, layer in base.model.named_modules() if type(layer) is torch.nn.Linear]
    saved = save_adapter(folder, root / "adapter", r=3, target_modules=linears)
    adapter = read_adapter(saved)
    models = {path: load_on(path, folder) for path in PATHS}
    for model in models.values():
        model.load_adapter(adapter)
    references = {None: base, adapter.digest: load_reference(folder, saved)}
    yield SimpleNamespace(models=models, references=references, adapter=adapter.digest)
    for model in models.values():
        model.close()


@on_both_paths
def test_alone(family, path):
    (actual,) = run_side_by_side(family.models[path], SEQUENCES[1:2], [[70]])
    assert_close(actual, plain_logprobs(family.references[None], SEQUENCES[1]))


@on_both_paths
def test_side_by_side_in_chunks_with_an_adapter_between(family, path):
    adapters = [None, family.adapter, None]
    results = run_side_by_side(family.models[path], SEQUENCES, CHUNKS, adapters)
    for ids, adapter, actual in zip(SEQUENCES, adapters, results, strict=True):
        assert_close(actual, plain_logprobs(family.references[adapter], ids))
    assert (results[1] - plain_logprobs(family.references[None], SEQUENCES[1])).abs().max() > 0.1


def test_on_the_kernels_a_row_has_the_same_bits_whatever_its_batch_and_chunks(family):
    model, adapters = family.models["compiled"], [None, family.adapter, None]
    together = run_side_by_side(model, SEQUENCES, CHUNKS, adapters)
    for ids, adapter, actual in zip(SEQUENCES, adapters, together, strict=True):
        assert torch.equal(actual, *run_side_by_side(model, [ids], [[len(ids)]], [adapter]))


@on_both_paths
def test_under_preemption_and_then_from_the_prefix_cache(family, path):
    def run(*jobs):
        tasks = rig.run(*jobs)
        for task in tasks:
            logprobs = [entry.logprob for entry in rig.logprobs(task)]
            reference = family.references[task.job.adapter]
            assert_greedy(reference, task.job.prompt_ids, rig.ids(task), logprobs)
        return tasks

    # Both prompts fit, but not both replies.
    rig = Rig(family.models[path], num_pages=4, headroom_tokens=0, min_snapshot_tokens=32)
    jobs = [
        Job(prompt_ids=random_ids(62), max_tokens=5, sampling=GREEDY, adapter=adapter)
        for adapter in family.references
    ]
    run(*jobs)
    assert rig.num_preemptions
    (again,) = run(jobs[1])
    assert again.cached_tokens == 32


@on_both_paths
def test_a_reply_that_crosses_longropes_switch_is_read_again(tmp_path, path):
    folder = save_family(tmp_path, "phi4")
    rig, reference = Rig(load_on(path, folder)), load_reference(folder)
    ids = random_ids(LONGROPE_SWITCH - 2)
    (task,) = rig.run(Job(prompt_ids=ids, max_tokens=6, sampling=GREEDY))
    for token, entry in zip(rig.ids(task), rig.logprobs(task), strict=True):
        assert_close(torch.tensor(entry.logprob), plain_logprobs(reference, ids)[-1, token])
        ids = [*ids, token]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 37}),
        ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 3, "attention_bias": True}),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 3, "linear_conv_kernel_dim": 1}),
        ("gemma3", {"final_logit_softcapping": 2.0, "attention_bias": True}),
    ],
)
def test_options_of_a_config(tmp_path, name, options):
    folder = save_family(tmp_path, name, **options)
    for path in PATHS:
        assert_matches(load_on(path, folder), load_reference(folder))


def assert_near_in_16_bits(folder, **settings):
    """By the median, as rounding may change which expert a token takes."""
    results = run_side_by_side(load_on("reference", folder, **settings), SEQUENCES, CHUNKS)
    reference = load_reference(folder)
    expected = torch.cat([plain_logprobs(reference, ids) for ids in SEQUENCES])
    errors = (torch.cat(results) - expected).abs()
    assert 1e-4 < errors.median() < 0.05


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("qwen3_5_moe", "bfloat16"), ("gpt_oss", "bfloat16"), ("gemma4", "float16")],
)
def test_the_reference_runs_in_a_named_dtype(tmp_path, monkeypatch, name, dtype):
    monkeypatch.setattr("runners.pytorch.load._compiled", lambda *_: None)  # it takes bfloat16
    assert_near_in_16_bits(save_family(tmp_path, name), dtype=dtype)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", FAMILIES)
def test_on_cuda(tmp_path, name):
    folder = save_family(tmp_path, name)
    assert_matches(load_on("reference", folder, device="cuda"), load_reference(folder))
    assert_near_in_16_bits(folder, device="cuda", dtype="float16")

import asyncio
import gc
import json
import shutil
import tempfile

import pytest
import torch
import transformers

from runners.pytorch.model import PAGE_TOKENS, Span
from runners.pytorch.runner import PyTorchRunner
from tests.support.adapters import read_adapter
from tests.support.compare import assert_greedy
from tests.support.models import TINY_SIZES, hub_folder, load_reference, save_adapter
from tests.support.stepping import assert_close, plain_logprobs, random_ids, run_side_by_side
from tokenline.contract import Job, RunnerConfig, Sampling


def greedy(model, prompt, count):
    span = Span(0, prompt, 0, (), 1, prompt_length=len(prompt))
    output = []
    for _ in range(count):
        output.append(int(model.forward([span]).argmax()))
        span = Span(0, output[-1:], span.start + len(span.token_ids), (), 1, None, len(prompt))
    model.release(0)
    return output


def generated(folder, prompt, count, **options):
    ids = load_reference(folder).generate(torch.tensor([prompt]), max_new_tokens=count, **options)
    return ids[0, -count:].tolist()


@pytest.mark.parametrize("name", ["bloom", "mamba", "t5"])
async def test_the_runner_streams_from_an_unpacked_model(tiny, name):
    runner = PyTorchRunner(RunnerConfig(model=str(tiny(name)), device="cpu"))
    await runner.start()

    async def steps(prompt):
        job = Job(prompt_ids=prompt, max_tokens=8, sampling=Sampling(temperature=0, logprobs=0))
        return [step async for step in runner.generate(job)]

    prompts = [random_ids(70), random_ids(5, seed=1)]
    try:
        streams = await asyncio.gather(*map(steps, prompts))
    finally:
        await runner.stop()
    for prompt, stream in zip(prompts, streams, strict=True):
        ids = [token_id for step in stream for token_id in step.token_ids]
        logprobs = [entry.logprob for step in stream for entry in step.logprobs]
        assert len(ids) == 8
        assert_greedy(load_reference(tiny(name)), prompt, ids, logprobs)


def test_flan_t5_writes_what_generate_writes(load):
    folder = hub_folder("google/flan-t5-small")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("Translate to German: The house by the river is very old.").input_ids
    assert greedy(load(folder), prompt, 6) == generated(folder, prompt, 6)


def test_a_forced_first_token_starts_the_decoder(tiny, load, tmp_path):
    folder = shutil.copytree(tiny("bart"), tmp_path / "bart")
    settings = {"decoder_start_token_id": 2, "forced_bos_token_id": 77}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    prompt = random_ids(12)
    model = load(folder)
    assert [77, *greedy(model, prompt, 5)] == generated(folder, prompt, 6)
    logits = model.forward([Span(0, prompt, 0, (), 1, prompt_length=12)])
    expected = load_reference(folder)(
        input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([[2, 77]])
    )
    assert_close(logits, expected.logits[0, -1:])


def test_a_model_that_is_not_causal_runs_as_generate_runs_it(load, tmp_path):
    torch.manual_seed(0)
    config = transformers.XLMConfig(vocab_size=512, emb_dim=64, n_layers=2, init_std=0.3)
    transformers.XLMWithLMHeadModel(config).save_pretrained(tmp_path)
    model = load(tmp_path)
    assert "no cache" in model.description
    prompt = random_ids(12)
    assert greedy(model, prompt, 5) == generated(tmp_path, prompt, 5, use_cache=False)


def test_a_failed_self_check_falls_back_and_says_so(tiny, load, caplog):
    # RoBERTa's positions do not start at 0, which nothing in its config tells.
    model = load(tiny("roberta"))
    assert not model.paged
    assert "off the plain forward pass" in caplog.records[0].getMessage()
    ids = random_ids(8)
    [actual] = run_side_by_side(model, [ids], [[5]])
    assert_close(actual, plain_logprobs(load_reference(tiny("roberta")), ids))


@pytest.mark.parametrize("chunks", [[60], [30, 40], [64], [70]])
def test_longrope_depends_on_the_sequence_alone_however_it_is_cut(tiny, load, chunks):
    folder = tiny("llama-longrope")
    model = load(folder)
    assert "TOKENLINE_MAX_MODEL_LEN=64" in model.description
    long, short = random_ids(72), random_ids(10, seed=1)
    actual = run_side_by_side(model, [long, short], [chunks, [4]])
    reference = load_reference(folder)
    assert_close(actual[0][:64], plain_logprobs(reference, long[:64]))
    assert_close(actual[0][64:], plain_logprobs(reference, long)[64:])
    assert_close(actual[1], plain_logprobs(reference, short))


def test_longrope_is_packed_when_the_context_ends_before_it_switches(tiny, load):
    model = load(tiny("llama-longrope"), max_model_len=64)
    assert model.paged
    ids = random_ids(64)
    [actual] = run_side_by_side(model, [ids], [[62]])
    assert_close(actual, plain_logprobs(load_reference(tiny("llama-longrope")), ids))


@pytest.mark.parametrize(("name", "tokens_run"), [("bloom", [10, 10, 1, 1]), ("mamba", [20, 1, 1])])
def test_each_token_runs_once(tiny, load, name, tokens_run):
    model = load(tiny(name))
    lengths = []

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            lengths.append(inputs[0].numel())

    ids = random_ids(22)
    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        for start, end, wanted in [(0, 10, 0), (10, 20, 1), (20, 21, 1), (21, 22, 1)]:
            logits = model.forward([Span(0, ids[start:end], start, (), wanted)])
    assert lengths == tokens_run
    assert_close(logits.log_softmax(-1), plain_logprobs(load_reference(tiny(name)), ids)[-1:])


@pytest.mark.parametrize(
    "device_map",
    [
        "auto",
        {
            "model.embed_tokens": "disk",
            "model.layers.0": "cpu",
            "model.layers.1": "disk",
            "model.norm": "cpu",
            "model.rotary_emb": "cpu",
            "lm_head": "disk",
        },
    ],
)
def test_a_device_map_gives_the_same_logprobs(tiny, load, tmp_path, monkeypatch, device_map):
    folder = save_adapter(tiny("llama"), tmp_path / "adapter")
    adapter = read_adapter(folder)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = load(tiny("llama"), device_map=device_map, dtype="float32")
    model.load_adapter(adapter)
    assert not model.paged
    ids = random_ids(20)
    adapted, base = run_side_by_side(model, [ids, ids], [[10, 8], [18]], [adapter.digest, None])
    assert_close(adapted, plain_logprobs(load_reference(tiny("llama"), folder), ids))
    assert_close(base, plain_logprobs(load_reference(tiny("llama")), ids))
    assert list(tmp_path.glob("tokenline-offload-*"))
    del model
    gc.collect()
    assert not list(tmp_path.glob("tokenline-offload-*"))


@pytest.mark.parametrize(
    ("family", "config", "numbers"),
    [
        ("qwen3", {"head_dim": 64}, 2 * 2 * 2 * 64),  # layers, keys and values, heads, head size
        ("falcon", {"multi_query": True}, 2 * 2 * 1 * 32),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, 1 * 2 * 2 * 32),
    ],
)
def test_the_kv_cache_is_counted_at_its_true_size(tmp_path, load, family, config, numbers):
    sizes = {k: v for k, v in TINY_SIZES.items() if k != "head_dim"} | config
    made = transformers.AutoConfig.for_model(family, **sizes)
    transformers.AutoModelForCausalLM.from_config(made).save_pretrained(tmp_path)
    model = load(tmp_path, dtype="float32", device_map={"": "cpu"})
    assert model.cache.page_bytes == PAGE_TOKENS * numbers * 4


@pytest.mark.parametrize("settings", [{}, {"device_map": {"": "cpu"}}], ids=["packed", "unpacked"])
def test_a_step_runs_without_cudnn_attention_and_leaves_it_as_it_was(
    tiny, load, monkeypatch, settings
):
    model, seen = load(tiny("llama"), **settings), []
    attend = torch.nn.functional.scaled_dot_product_attention

    def watched(*args, **kwargs):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    run_side_by_side(model, [random_ids(10)], [[8]])
    assert seen and not any(seen)
    assert torch.backends.cuda.cudnn_sdp_enabled()

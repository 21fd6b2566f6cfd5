"""Models that need more than vLLM's defaults: a vision tower, or a context too long to fit."""

import pytest
import torch

from tests.support.adapters import read_adapter
from tests.support.multimodal import load_whole, respell, save_multimodal, train_whole
from tests.support.runners import byte_tokenizer, job, prompt, run, run_together

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::UserWarning")]

IDS = prompt(40)


def scores(reference):
    """The logprob of each of `IDS` but the first."""
    logprobs = reference(input_ids=torch.tensor([IDS])).logits[0].log_softmax(-1)
    return logprobs[range(len(IDS) - 1), IDS[1:]]


# On a CPU, vLLM runs Qwen3.5 in bfloat16.
@pytest.mark.parametrize(("family", "tolerance"), [("mistral3", 1e-3), ("qwen3_5", 0.1)])
async def test_a_multimodal_model_gives_pefts_logprobs_under_either_spelling(
    tiny_kit, tmp_path, family, tolerance
):
    from runners.vllm import VllmRunner

    base = save_multimodal(tmp_path / "base", family, byte_tokenizer())
    trained = train_whole(base, tmp_path / "whole")
    respell(tmp_path / "whole", tmp_path / "text", {"model.language_model.": "model."})
    # vLLM fuses each of these with a layer that this adapter leaves alone.
    partial = train_whole(
        base, tmp_path / "partial", target_modules=["in_proj_qkv", "in_proj_a", "v_proj"]
    )
    runner = VllmRunner(tiny_kit.config(model=str(base), dtype="auto"))
    await runner.start()
    try:
        references = {None: load_whole(base).requires_grad_(False)}
        for name, reference in {"whole": trained, "text": trained, "partial": partial}.items():
            await runner.load_adapter(adapter := read_adapter(tmp_path / name))
            references[adapter.digest] = reference
        jobs = [job(IDS, 1, adapter=digest, prompt_logprobs=0) for digest in references]
        results = await run_together(runner, jobs)
    finally:
        await runner.stop()
    for reference, result in zip(references.values(), results, strict=True):
        served = torch.tensor([entry.logprob for entry in result.steps[0].prompt_logprobs[1:]])
        assert (served - scores(reference)).abs().mean() < tolerance
    for reference in (trained, partial):
        assert (scores(reference) - scores(references[None])).abs().mean() > 2 * tolerance


async def test_the_context_shrinks_to_what_the_kv_cache_holds(tiny_kit, caplog):
    from runners.vllm import VllmRunner

    # A token takes 1 KiB, and vLLM sets one block of 128 aside.
    settings = {"max_model_len": None, "kv_cache_bytes": 384 << 10, "uses_adapters": False}
    runner = VllmRunner(tiny_kit.config(**settings))
    info = await runner.start()
    try:
        assert info.context_length == 256
        assert "a context of 256 tokens, of the model's 512" in caplog.text
        assert len((await run(runner, job(prompt(250), 6))).ids) == 6
    finally:
        await runner.stop()

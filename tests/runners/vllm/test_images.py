"""Images on vLLM give the logprobs of transformers and peft, or are refused with the reason."""

import asyncio
import contextlib

import pytest
import torch

from tests.support.adapters import read_adapter
from tests.support.multimodal import load_whole, train_whole
from tests.support.runners import run
from tests.support.vision import Prompts, noise, save_vision_model
from tokenline.errors import BadRequestError, UnsupportedError

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::UserWarning")]

TEXT = "Compare the first, {}, with the other one here: {} What differs?"


@contextlib.asynccontextmanager
async def serving(config):
    from runners.vllm import VllmRunner

    runner = VllmRunner(config)
    try:
        runner.info = await runner.start()
        yield runner
    finally:
        await runner.stop()


# On a CPU, vLLM runs Qwen3.5 in bfloat16.
@pytest.mark.parametrize(("name", "tolerance"), [("qwen3_vl", 1e-3), ("qwen3_5", 0.15)])
async def test_images_give_the_references_logprobs(tiny_kit, tmp_path, name, tolerance):
    base = save_vision_model(tmp_path / "base", name)
    prompts, whole = Prompts(base), load_whole(base)
    decoder = r".*(language|text)_model.*\.(v|down)_proj"
    trained = train_whole(base, tmp_path / "decoder", target_modules=decoder)
    train_whole(base, tmp_path / "all")
    on_decoder, on_all = (read_adapter(tmp_path / each) for each in ("decoder", "all"))
    images, others = [noise(0), noise(1, 32, 80)], [noise(2), noise(3, 32, 80)]

    async def error(reference, shown, expected, **options):
        job = await prompts.job(runner, TEXT, shown, 24, **options)
        result = await run(runner, job)
        scores = prompts.scores(reference, TEXT, expected, result.ids)[-24:]
        return (torch.tensor(result.scores) - scores).abs().mean(), result.steps[0].cached_tokens

    chunks = {"max_num_batched_tokens": 96} if name == "qwen3_vl" else {}
    settings = {"model": str(base), "dtype": "auto", "max_model_len": 512, "vllm_args": chunks}
    async with serving(tiny_kit.config(**settings)) as runner:
        for adapter in (on_decoder, on_all):
            await runner.load_adapter(adapter)
        results = await asyncio.gather(
            error(whole, images, images),
            error(whole, others, others),
            error(trained, images, images, adapter=on_decoder.digest),
        )
        assert all(mean < tolerance for mean, _ in results), results
        assert (await error(whole, others, images))[0] > 2 * tolerance
        if name == "qwen3_vl":  # a hybrid model's pages are longer than this prompt
            mean, cached = await error(whole, images, images)
            assert mean < tolerance and cached
        with pytest.raises(BadRequestError, match="aspect ratio"):
            await runner.prepare_image(noise(0, 2000, 4))

        with pytest.raises(UnsupportedError, match="changes the vision tower"):
            await runner.check(await prompts.job(runner, TEXT, images, adapter=on_all.digest))
        assert (await run(runner, await prompts.job(runner, "Hi", [], adapter=on_all.digest))).ids


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [("gemma3", {}, "bidirectional"), ("idefics3", {"max_images": 0}, "TOKENLINE_MAX_IMAGES")],
)
def test_a_model_that_cannot_read_images_is_planned_without_its_tower(
    tiny_kit, tmp_path, name, settings, reason
):
    from runners.vllm.arguments import make_plan

    plan = make_plan(tiny_kit.config(model=str(save_vision_model(tmp_path, name)), **settings))
    assert reason in plan.why_no_images
    assert plan.arguments["language_model_only"]

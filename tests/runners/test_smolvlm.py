"""SmolVLM, a real model that reads images, writes transformers' greedy text on both runners."""

import PIL.Image
import PIL.ImageDraw
import pytest
import torch

from tests.support.models import hub_folder
from tests.support.multimodal import load_whole
from tests.support.runners import run
from tests.support.vision import Prompts, as_image
from tokenline.contract import RunnerConfig

CHAT = "<|im_start|>User:{}What shape and color is this?<end_of_utterance>\nAssistant:"


def red_circle():
    """It is wide, so that it is cut into few tiles."""
    pixels = PIL.Image.new("RGB", (800, 200), "white")
    PIL.ImageDraw.Draw(pixels).ellipse((310, 10, 490, 190), fill="red")
    return as_image(pixels)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["pytorch", pytest.param("vllm", marks=pytest.mark.vllm)])
async def test_smolvlm_writes_transformers_greedy_text(backend):
    if backend == "vllm":
        from runners.vllm import VllmRunner as Runner
    else:
        from runners.pytorch.runner import PyTorchRunner as Runner

    folder = hub_folder("HuggingFaceTB/SmolVLM-256M-Instruct")
    prompts, images = Prompts(folder), [red_circle()]
    tokenizer, inputs = prompts.processor.tokenizer, prompts.inputs(CHAT, images)
    with torch.no_grad():
        generated = load_whole(folder).generate(**inputs, do_sample=False, max_new_tokens=24)
    expected = generated[0, inputs["input_ids"].shape[1] :].tolist()
    assert "red" in tokenizer.decode(expected).lower()

    runner = Runner(RunnerConfig(model=str(folder), max_model_len=1024, kv_cache_bytes=256 << 20))
    await runner.start()
    try:
        job = await prompts.job(runner, CHAT, images, len(expected), logit_bias={})
        first, second = await run(runner, job), await run(runner, job)
    finally:
        await runner.stop()
    assert first.ids == second.ids == expected
    assert second.steps[0].cached_tokens >= 256

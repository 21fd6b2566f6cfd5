"""With images, each model gives the logprobs of transformers and peft, on each path."""

import asyncio

import pytest

from runners.pytorch.vision.load import MODEL_TYPES
from tests.support.adapters import read_adapter
from tests.support.multimodal import load_whole, train_whole
from tests.support.vision import Prompts, noise, save_vision_model

from .kit import TWO_IMAGES, checked_run, serving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUICK = [("gemma3", "compiled"), ("gemma4", "compiled"), ("qwen3_5", "compiled")]
QUICK += [("qwen3_vl", "reference"), ("idefics3", "packed")]
ALL = [(name, path) for name in sorted(MODEL_TYPES) for path in ("compiled", "reference")]
ALL += [(name, "packed") for name in ("gemma3", "idefics3", "qwen3_vl")]
ALL += [(name, "unpacked") for name in ("llava", "qwen3_5", "qwen3_vl")]


@pytest.mark.parametrize(
    ("name", "path"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in ALL],
)
async def test_images_give_the_references_logprobs_beside_text_and_an_adapter(tmp_path, name, path):
    base = save_vision_model(tmp_path / "base", name)
    targets = ["q_proj", "v_proj", "o_proj"] if name.endswith("moe") else "all-linear"
    trained = train_whole(base, tmp_path / "adapter", target_modules=targets)  # the tower too
    adapter, prompts, whole = read_adapter(tmp_path / "adapter"), Prompts(base), load_whole(base)
    images = [noise(0), noise(1, 32, 80)]
    async with serving(base, path, chunk=23) as runner:
        assert runner.info.why_no_images is None
        await runner.load_adapter(adapter)
        await asyncio.gather(
            checked_run(runner, prompts, whole, TWO_IMAGES, images, 40),
            checked_run(runner, prompts, whole, "{}?", images[1:], prompt_logprobs=0),
            checked_run(runner, prompts, whole, "Only text.", [], 40),
            checked_run(runner, prompts, trained, TWO_IMAGES, images, adapter=adapter.digest),
        )

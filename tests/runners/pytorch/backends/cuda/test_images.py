"""Images through the kernels, the overlapped loop and its graphs, against transformers."""

import pytest

from runners.pytorch.runner import PyTorchRunner
from tests.gpu.kernels import CPU
from tests.gpu.models import cuda_model
from tests.runners.pytorch.vision.kit import checked_run
from tests.support.multimodal import load_whole
from tests.support.vision import Prompts, noise, save_vision_model
from tokenline.contract import RunnerConfig

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_vl"])
async def test_an_image_gives_transformers_logprobs(tmp_path, name):
    folder = save_vision_model(tmp_path, name, num_attention_heads=2, num_key_value_heads=1)
    config = RunnerConfig(model=str(folder), dtype="float32", kv_cache_bytes=4 << 20)
    runner = PyTorchRunner(config, lambda _: cuda_model(folder, CPU, num_slots=0))
    await runner.start()
    try:
        prompts, images = Prompts(folder), [noise(0, 48, 32)]
        await checked_run(runner, prompts, load_whole(folder), "A {}?", images, 3)
    finally:
        await runner.stop()

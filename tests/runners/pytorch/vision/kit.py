import contextlib
import dataclasses

import torch

from runners.pytorch.architecture import read_architecture
from runners.pytorch.fallback.choose import load_fallback
from runners.pytorch.load import load_model
from runners.pytorch.runner import PyTorchRunner
from tests.support.runners import run
from tests.support.stepping import assert_close
from tokenline.contract import RunnerConfig

TWO_IMAGES = "Compare the first, {}, with the other one here: {} What differs?"
# By the first word of the model's description.
PATHS = {
    "compiled": ({"dtype": "auto"}, load_model),
    "reference": ({}, load_model),
    "packed": ({}, lambda config: load_fallback(config, read_architecture(config))),
    "unpacked": ({"device": "auto", "device_map": {"": "cpu"}}, load_model),
}


@contextlib.asynccontextmanager
async def serving(folder, path="compiled", *, chunk=None, **settings):
    own, load = PATHS[path]
    usual = {"device": "cpu", "dtype": "float32", "kv_cache_bytes": 16 << 20}
    runner = PyTorchRunner(RunnerConfig(model=str(folder), **usual | own | settings), load)
    runner.info = await runner.start()
    try:
        assert runner.description.startswith(path)
        if chunk:
            scheduler = runner._batcher.scheduler
            limits = {"work_alone": chunk, "work_beside_streams": chunk, "headroom_tokens": 0}
            scheduler.policy = dataclasses.replace(scheduler.policy, **limits)
        yield runner
    finally:
        await runner.stop()


async def checked_run(runner, prompts, reference, text, images, *args, **options):
    """Run a job, and hold each of its logprobs against the reference's."""
    result = await run(runner, await prompts.job(runner, text, images, *args, **options))
    scored = result.steps[0].prompt_logprobs or [None]
    served = torch.tensor([*(entry.logprob for entry in scored[1:]), *result.scores])
    assert_close(served, prompts.scores(reference, text, images, result.ids)[-len(served) :])
    return result

"""Started runners on one tiny model, with its adapters loaded."""

import contextlib

import pytest

from tests.support.runners import Tiny


@pytest.fixture(scope="session")
def tiny_kit(tmp_path_factory):
    return Tiny.make(tmp_path_factory.mktemp("tiny"))


@contextlib.asynccontextmanager
async def started(runner, tiny_kit):
    runner.info = await runner.start()
    try:
        for adapter in tiny_kit.adapters.values():
            await runner.load_adapter(adapter)
        yield runner
    finally:
        await runner.stop()


@pytest.fixture(scope="session")
async def pytorch_runner(tiny_kit):
    from runners.pytorch.runner import PyTorchRunner

    async with started(PyTorchRunner(tiny_kit.config()), tiny_kit) as runner:
        yield runner


@pytest.fixture(scope="session")
async def compiled_runner(tiny_kit):
    """The default path on a CPU. The kernels keep a float32 checkpoint's bits."""
    from runners.pytorch.runner import PyTorchRunner

    config = tiny_kit.config(dtype="auto", device="cpu")
    async with started(PyTorchRunner(config), tiny_kit) as runner:
        assert runner._batcher.model.description.startswith("compiled")
        yield runner


@pytest.fixture(scope="session")
async def vllm_runner(tiny_kit):
    from runners.vllm import VllmRunner

    # Long prompts are read in chunks, and the adapters and the base share two slots.
    config = tiny_kit.config(vllm_args={"max-num-batched-tokens": 96, "max_loras": 2})
    async with started(VllmRunner(config), tiny_kit) as runner:
        yield runner

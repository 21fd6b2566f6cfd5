"""Where vLLM differs from the PyTorch runner: what it refuses, and what would kill its engine."""

import asyncio
import dataclasses
from pathlib import Path

import pytest
import torch

from tests.runners.vllm.processes import descendants, living
from tests.support import models
from tests.support.adapters import read_adapter
from tests.support.compare import assert_greedy
from tests.support.grammars import json_grammar
from tests.support.runners import CONTEXT, EOS, Bytes, eventually, job, prompt, run, run_together
from tokenline.contract import Adapter, Lora
from tokenline.errors import AdapterError, TokenlineError, UnavailableError, UnsupportedError

pytestmark = pytest.mark.vllm

ANY_OBJECT = json_grammar({"type": "object"}, Bytes())


async def assert_serves(runner, tiny_kit, names=(None, "plain", "uneven")):
    jobs = [job(prompt(9), adapter=tiny_kit.digest(name), logprobs=0) for name in names]
    for name, result in zip(names, await run_together(runner, jobs), strict=True):
        assert_greedy(tiny_kit.references[name], prompt(9), result.ids, result.scores)


async def start_own(tiny_kit, **settings):
    """A runner with both adapters, and the processes that it has started."""
    from runners.vllm import VllmRunner

    others = set(descendants())
    runner = VllmRunner(tiny_kit.config(**settings))
    await runner.start()
    for adapter in tiny_kit.adapters.values():
        await runner.load_adapter(adapter)
    return runner, lambda named: list(set(descendants(named=named)) - others)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"alora_invocation_tokens": [5, 6], "task_type": "CAUSAL_LM"}, "activated LoRA"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "embedding"),
        ({"rank_pattern": {"k_proj": 9}}, "rank is 9, and TOKENLINE_MAX_LORA_RANK is 8"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:::peft")
async def test_a_kind_of_adapter_that_vllm_lacks_is_refused(
    vllm_runner, tiny_kit, tmp_path, options, cause
):
    adapter = read_adapter(models.save_adapter(tiny_kit.folder, tmp_path, **options))
    with pytest.raises(AdapterError, match=f"{cause}.*TOKENLINE_BACKEND=pytorch"):
        await vllm_runner.load_adapter(adapter)
    await assert_serves(vllm_runner, tiny_kit)


async def test_lora_on_the_head_is_refused(vllm_runner, tiny_kit):
    plain = dataclasses.replace(tiny_kit.adapters["plain"], digest="refused")
    head = {"lm_head": Lora(torch.ones(2, 128), torch.ones(len(Bytes.pieces), 2))}
    with pytest.raises(AdapterError, match="skip its LoRA on lm_head"):
        await vllm_runner.load_adapter(dataclasses.replace(plain, loras={**plain.loras, **head}))


async def test_lora_on_experts_is_refused(vllm_runner):
    stack = {"model.layers.0.mlp.experts.down_proj": Lora(torch.ones(4, 2, 8), torch.ones(4, 8, 2))}
    with pytest.raises(AdapterError, match="LoRA on experts"):
        await vllm_runner.load_adapter(Adapter(digest="refused", loras=stack))


async def test_an_adapter_that_fails_in_the_engine_is_refused_without_a_path(
    vllm_runner, tiny_kit, monkeypatch
):
    monkeypatch.setattr("safetensors.torch.save_file", lambda *_: None)
    adapter = dataclasses.replace(tiny_kit.adapters["plain"], digest="unwritten")
    with pytest.raises(AdapterError, match="could not load") as refusal:
        await vllm_runner.load_adapter(adapter)
    assert "/" not in refusal.value.message
    await assert_serves(vllm_runner, tiny_kit)


async def test_an_unloaded_adapter_is_gone_from_the_engine_and_the_disk(vllm_runner, tiny_kit):
    await vllm_runner.load_adapter(dataclasses.replace(tiny_kit.adapters["plain"], digest="brief"))
    request, llm = vllm_runner._loras.request("brief"), vllm_runner._supervisor.engine.llm
    assert request.lora_int_id in await llm.list_loras()
    await vllm_runner.unload_adapter("brief")
    with pytest.raises(TokenlineError, match="not loaded"):
        await run(vllm_runner, job(prompt(4), adapter="brief"))
    assert request.lora_int_id not in await llm.list_loras()
    assert not Path(request.lora_path).exists()


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"temperature": 2.5}, "temperature"),
        ({"logprobs": 21}, "logprobs"),
        ({"end_ids": range(129)}, "stop_token_ids"),
        ({"logit_bias": dict.fromkeys(range(1025), 1.0)}, "logit_bias"),
        ({"grammar": ANY_OBJECT, "end_ids": {EOS}, "logprobs": 0}, "logprobs"),
        ({"grammar": ANY_OBJECT}, "ignore_eos"),
    ],
)
async def test_an_option_that_vllm_cannot_honour_is_refused_by_name(vllm_runner, options, param):
    with pytest.raises(UnsupportedError) as refusal:
        await vllm_runner.check(job(prompt(4), **options))
    assert refusal.value.param == param


async def test_closing_a_job_frees_its_pages_in_the_engine(vllm_runner):
    steps = vllm_runner.generate(job(prompt(4), CONTEXT - 4))
    await anext(steps)
    await steps.aclose()
    await run(vllm_runner, job(prompt(4), 5))
    assert vllm_runner.status().kv_usage == 0


async def test_tensor_parallel_size_two_gives_the_same_ids(tiny_kit):
    runner, processes = await start_own(tiny_kit, tensor_parallel_size=2)
    try:
        started = processes("VLLM::")
        assert len(processes("VLLM::Worker_TP")) == 2
        await assert_serves(runner, tiny_kit)
        steps = runner.generate(job(prompt(4), CONTEXT - 4))
        await anext(steps)
    finally:
        await runner.stop()
    with pytest.raises(UnavailableError):
        _ = [step async for step in steps]
    await eventually(lambda: not living(started), 30)


async def test_a_hung_engine_is_replaced_and_one_that_keeps_failing_is_given_up(
    tiny_kit, tmp_path, monkeypatch
):
    monkeypatch.setattr("runners.vllm.supervisor.RESTART_DELAYS", (0.1, 0.2, 0.3))
    model = tmp_path / "model"
    model.symlink_to(tiny_kit.folder)
    runner, processes = await start_own(tiny_kit, model=str(model))
    try:
        (core,) = processes("VLLM::EngineCore")
        core.suspend()
        slow = asyncio.create_task(assert_serves(runner, tiny_kit))
        await asyncio.sleep(3)
        assert runner.status().ready
        core.resume()
        await slow

        with monkeypatch.context() as patch:
            patch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "2")
            await asyncio.sleep(2.5)  # for a ping that is under the new limit
            core.suspend()
            with pytest.raises(UnavailableError):
                await run(runner, job(prompt(4)))
        assert (runner.status().ready, runner.status().alive) == (False, True)
        await eventually(lambda: runner.status().ready)
        assert not living([core])
        await assert_serves(runner, tiny_kit)

        model.unlink()
        processes("VLLM::EngineCore")[0].kill()
        await eventually(lambda: not runner.status().alive)
        with pytest.raises(UnavailableError):
            await runner.check(job(prompt(4)))
    finally:
        await runner.stop()

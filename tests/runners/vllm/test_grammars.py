import asyncio

import pytest

from tests.support.grammars import json_grammar
from tests.support.runners import Bytes

pytestmark = pytest.mark.vllm


async def test_costly_grammars_take_turns_and_cheap_ones_never_wait():
    from runners.vllm.grammars import GrammarBudget

    budget, running, release = GrammarBudget(), [], asyncio.Event()

    async def job(name, **costs):
        async with budget.share(json_grammar({}, Bytes(), **costs)):
            running.append(name)
            await release.wait()

    costs = {"a": 0.15, "b": 0.15, "too large": 9, "cancelled": 0.05, "c": 0.05, "cheap": 0.001}
    tasks = {name: asyncio.create_task(job(name, mask_seconds=c)) for name, c in costs.items()}
    await asyncio.sleep(0)
    assert running == ["a", "b", "cheap"]
    tasks["cancelled"].cancel()
    release.set()
    await asyncio.wait(tasks.values(), timeout=5)
    assert running[3:] == ["too large", "c"]

"""The `Runner` contract on vLLM. The model runs in vLLM's own processes; this side only relays."""

import asyncio
import tempfile
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path

from tokenline.contract import (
    Adapter,
    Job,
    LoadedAdapter,
    ModelInfo,
    RunnerConfig,
    RunnerStatus,
    Step,
)
from tokenline.errors import StartupError

from .arguments import Plan, engine_config, make_plan, startup_error
from .engine import Engine
from .jobs import Submission
from .lora import LoraStore
from .reaper import Reaper
from .supervisor import Supervisor


class VllmRunner:
    _plan: Plan
    _loras: LoraStore

    def __init__(self, config: RunnerConfig) -> None:
        self._config = config
        self._supervisor = Supervisor(self._launch)
        self._reaper = Reaper()

    async def start(self) -> ModelInfo:
        try:
            self._plan = await asyncio.to_thread(make_plan, self._config)
            folder = Path(tempfile.mkdtemp(prefix="tokenline-vllm-"))
            self._reaper.start(folder)
            self._loras = LoraStore(folder, self._plan)
            await self._supervisor.start()
            await self._loras.survey(self._supervisor.engine)
        except BaseException as error:
            await self.stop()
            if isinstance(error, Exception) and not isinstance(error, StartupError):
                raise startup_error(error) from error
            raise
        model = self._supervisor.engine.llm.model_config
        return ModelInfo(
            context_length=model.max_model_len, vocab_size=model.get_vocab_size(), runs_blends=False
        )

    async def _launch(self) -> Engine:
        # An engine writes its ports and cache size into its config, so each gets a new one.
        config = await asyncio.to_thread(engine_config, self._plan)
        return await Engine.launch(config, self._reaper)

    async def stop(self) -> None:
        await self._supervisor.stop()
        await asyncio.to_thread(self._reaper.stop)

    def status(self) -> RunnerStatus:
        return self._supervisor.status()

    async def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        engine = self._supervisor.engine
        size_bytes = await self._loras.add(adapter, engine)
        vocab_size = engine.llm.model_config.get_vocab_size()
        return LoadedAdapter(size_bytes=size_bytes, vocab_size=vocab_size)

    async def unload_adapter(self, digest: str) -> None:
        engine = self._supervisor.engine if self.status().ready else None
        await self._loras.remove(digest, engine)

    async def check(self, job: Job) -> None:
        await Submission.checked(job, self._supervisor.engine.llm)

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        engine = self._supervisor.engine
        submission = await Submission.checked(job, engine.llm)
        outputs = engine.generate(
            submission.prompt_ids, submission.params, self._loras.request(job.adapter)
        )
        async with aclosing(outputs):
            async for output in outputs:
                yield submission.step(output)

"""The `Runner` contract on vLLM. The model runs in vLLM's own processes; this side only relays."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path

from tokenline.contract import (
    Adapter,
    Image,
    Job,
    LoadedAdapter,
    ModelInfo,
    PreparedImage,
    RunnerConfig,
    RunnerStatus,
    Step,
)
from tokenline.errors import StartupError, UnsupportedError
from tokenline.grammars.matcher import Matchers

from ..images import image_positions
from .arguments import ADAPTERS_PER_BATCH, LaunchPlan, engine_config, make_plan, startup_error
from .engine import VllmEngine
from .grammars import GrammarBudget
from .images import ImageInputs
from .jobs import Submission, runs_lark
from .lora import LoraStore
from .reaper import Reaper
from .sizing import warn_of_shortfall
from .supervisor import Supervisor

logger = logging.getLogger("tokenline")


class VllmRunner:
    """The `Runner` that relays jobs to a vLLM engine. `stop` ends the engine's processes."""

    _plan: LaunchPlan
    _loras: LoraStore

    def __init__(self, config: RunnerConfig) -> None:
        self._config = config
        self._supervisor = Supervisor(self._launch)
        self._reaper = Reaper()
        self._matchers = Matchers()
        self._grammar_budget = GrammarBudget()
        self._context_length: int | None = None
        self._images: ImageInputs | None = None

    async def start(self) -> ModelInfo:
        try:
            self._plan = await asyncio.to_thread(make_plan, self._config)
            folder = Path(tempfile.mkdtemp(prefix="tokenline-vllm-"))
            self._reaper.start(folder)
            self._loras = LoraStore(folder, self._plan)
            await self._supervisor.start()
            await self._loras.probe_engine(self._supervisor.engine)
            if self._plan.why_no_images is None:
                self._images = await asyncio.to_thread(
                    ImageInputs,
                    self._supervisor.engine.llm.renderer,
                    self._config.image_cache_bytes,
                )
        except BaseException as error:
            await self.stop()
            if isinstance(error, Exception) and not isinstance(error, StartupError):
                raise startup_error(error) from error
            raise
        llm = self._supervisor.engine.llm
        return ModelInfo(
            context_length=llm.model_config.max_model_len,
            vocab_size=llm.model_config.get_vocab_size(),
            runs_blends=False,
            runs_lark=runs_lark(llm),
            continues_exactly=False,
            adapters_per_batch=ADAPTERS_PER_BATCH,
            why_no_images=self._plan.why_no_images,
        )

    async def _launch(self) -> VllmEngine:
        # An engine writes its ports and cache size into its config, so each gets a new one.
        config = await asyncio.to_thread(engine_config, self._plan, self._context_length)
        if config.parallel_config.node_rank_within_dp:
            raise StartupError("TOKENLINE_VLLM_ARGS: a node_rank above 0 needs `tokenline serve`")
        wanted = config.model_config.max_model_len
        if self._context_length is None:
            shapes = self._plan.linear_shapes.values()
            await asyncio.to_thread(warn_of_shortfall, self._config, config, shapes)
        engine = await VllmEngine.launch(config, self._reaper)
        self._context_length = engine.llm.model_config.max_model_len
        if self._context_length != wanted:
            logger.warning(
                "The KV cache holds a context of %d tokens, of the model's %d. For more, raise "
                "TOKENLINE_KV_CACHE_BYTES or TOKENLINE_GPU_MEMORY_UTILIZATION.",
                self._context_length,
                wanted,
            )
        return engine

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

    async def prepare_image(self, image: Image, cache_salt: str = "") -> PreparedImage:
        renderer = self._supervisor.engine.llm.renderer
        return await self._image_inputs().prepare(image, cache_salt, renderer)

    def _image_inputs(self) -> ImageInputs:
        if self._images is None:
            raise UnsupportedError("This model is served for text only.", param="messages")
        return self._images

    async def check(self, job: Job) -> None:
        if job.images:
            self._loras.check_for_images(job)
            image_positions(job)
        await Submission.checked(job, self._supervisor.engine.llm, self._matchers)

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        engine = self._supervisor.engine
        submission = await Submission.checked(job, engine.llm, self._matchers)
        prompt = submission.prompt
        if job.images:
            prompt |= await self._image_inputs().prompt_fields(job, engine.llm.renderer)
        outputs = engine.generate(prompt, submission.params, self._loras.request(job.adapter))
        async with self._grammar_budget.share(job.grammar), aclosing(outputs):
            async for output in outputs:
                yield await submission.step(output)

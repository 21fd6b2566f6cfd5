"""Adapters for vLLM, which reads them from folders.

An adapter that fails to load during a step kills the engine, and one that vLLM can use only in
part gives wrong output in silence. So each is checked, written to a folder that only we change,
and loaded once before any job names it. A restarted engine reads it again on first use.
"""

import asyncio
import contextlib
import itertools
import json
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import vllm
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from tokenline.contract import Adapter, Job, Lora
from tokenline.errors import AdapterError, TokenlineError, UnsupportedError, first_line

from .arguments import LaunchPlan
from .engine import VllmEngine
from .worker import tensor_name

_SWITCH = "(TOKENLINE_BACKEND=pytorch)"


class LoraStore:
    """The adapters that vLLM has taken, by digest."""

    def __init__(self, folder: Path, plan: LaunchPlan) -> None:
        self._folder = folder
        self._plan = plan
        self._ids = itertools.count(1)
        self._requests: dict[str | None, Any] = {None: None}  # by digest; None is the base model
        self._usable_layers: set[str] = set()
        self._changing_towers: set[str | None] = set()  # digests

    async def probe_engine(self, engine: VllmEngine) -> None:
        """Learn where the engine applies LoRA, and give the base model a blank one if needed."""
        if self._plan.why_no_lora:
            return
        shapes = self._plan.linear_shapes
        probe = engine.llm.collective_rpc("layers_with_lora", args=(list(shapes),))
        self._usable_layers = set().union(*await engine.call(probe))  # over pipeline stages

        # Before 0.35, on a CPU, a row with no adapter is given the one in the last slot.
        if current_platform.is_cpu() and vllm.__version_tuple__ < (0, 35) and self._usable_layers:
            layer = min(self._usable_layers)
            num_out, num_in = shapes[layer]
            zeros = Lora(torch.zeros(1, num_in), torch.zeros(num_out, 1))
            blank = Adapter(digest="blank", loras={layer: zeros})
            self._requests[None] = await self._load(blank, engine)

    def request(self, digest: str | None) -> Any:
        """vLLM's `LoRARequest` for an adapter, or for the base model."""
        if digest not in self._requests:
            raise TokenlineError("The request's adapter is not loaded.")
        return self._requests[digest]

    def check_for_images(self, job: Job) -> None:
        """vLLM is given an adapter without its tensors for the tower, which text does not need."""
        if job.adapter in self._changing_towers:
            raise UnsupportedError(
                "This adapter changes the vision tower, which only the pytorch backend applies "
                f"{_SWITCH}, so here it cannot read images.",
                param="model",
            )

    async def add(self, adapter: Adapter, engine: VllmEngine) -> int:
        """Check an adapter and load it. Returns the bytes that vLLM holds for it."""
        tower_part = None
        if naming := self._plan.naming:
            tower_part = await asyncio.to_thread(naming.tower_part, adapter)
            adapter = await asyncio.to_thread(naming.translate, adapter)
        if adapter.digest not in self._requests:
            self._check(adapter)
            self._requests[adapter.digest] = await self._load(adapter, engine)
        if tower_part:
            self._changing_towers.add(adapter.digest)
        count = sum(lora.a.numel() + lora.b.numel() for lora in adapter.loras.values())
        return count * _dtype(engine).itemsize

    async def remove(self, digest: str, engine: VllmEngine | None) -> None:
        self._changing_towers.discard(digest)
        if (request := self._requests.pop(digest, None)) is None:
            return
        if engine:
            with contextlib.suppress(Exception):  # only an engine that is going away refuses
                await engine.call(engine.llm.remove_lora(request.lora_int_id))
        await asyncio.to_thread(shutil.rmtree, request.lora_path, ignore_errors=True)

    def _check(self, adapter: Adapter) -> None:
        plan = self._plan
        if plan.why_no_lora:
            raise AdapterError(
                f"{plan.why_no_lora}; the pytorch backend has no such limit {_SWITCH}"
            )
        if adapter.has_stacks:
            raise _only_on_pytorch("LoRA on experts (target_parameters)")
        if adapter.extras:
            raise _only_on_pytorch(adapter.extras)
        if not adapter.loras:
            raise _only_on_pytorch("LoRA only on layers for images or sound")
        adapter.check_fit(plan.linear_shapes)
        if skipped := sorted(adapter.loras.keys() - self._usable_layers):
            raise AdapterError(
                f"vLLM would skip its LoRA on {skipped[0]}, "
                f"which the pytorch backend applies {_SWITCH}"
            )
        if adapter.rank > plan.max_lora_rank:
            raise AdapterError(
                f"its rank is {adapter.rank}, and TOKENLINE_MAX_LORA_RANK is {plan.max_lora_rank}; "
                f"the pytorch backend takes any rank {_SWITCH}"
            )

    async def _load(self, adapter: Adapter, engine: VllmEngine) -> Any:
        # vLLM's prefix cache keys on the name, and its weights on the number.
        number = next(self._ids)
        folder = self._folder / f"{adapter.digest}-{number}"
        request = LoRARequest(adapter.digest, number, str(folder))
        try:
            await asyncio.to_thread(_write, adapter, folder, _dtype(engine))
            seen = engine.llm.collective_rpc("sees_folder", args=(str(folder),))
            if not all(await engine.call(seen)):
                raise AdapterError(
                    "another node of the model cannot read it; "
                    "point TMPDIR at storage that all nodes share"
                )
            await engine.call(engine.llm.add_lora(request))
        except Exception as error:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
            if isinstance(error, TokenlineError):
                raise
            reason = first_line(error).replace(str(folder), "the adapter")
            raise AdapterError(f"vLLM could not load it: {reason}") from error
        return request


def _only_on_pytorch(feature: str) -> AdapterError:
    return AdapterError(f"it has {feature}, which only the pytorch backend applies {_SWITCH}")


def _dtype(engine: VllmEngine) -> torch.dtype:
    dtype: torch.dtype = engine.llm.vllm_config.lora_config.lora_dtype
    return dtype


def _write(adapter: Adapter, folder: Path, dtype: torch.dtype) -> None:
    tensors = {}
    for layer, lora in adapter.loras.items():
        for factor, tensor in (("A", lora.a), ("B", lora.b)):
            # A copy, as safetensors refuses tensors that share memory.
            tensors[tensor_name(layer, factor)] = cast = tensor.to(dtype, copy=True)
            if not cast.isfinite().all():
                raise AdapterError(f"its weights for {layer} are too large for {dtype}")
    # The scale is in B already, so vLLM's own must be 1.
    config = {"r": adapter.rank, "lora_alpha": adapter.rank, "target_modules": list(adapter.loras)}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")

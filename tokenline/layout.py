"""Finds `runners`, `adapters` and `service`: inside the package in a wheel, else beside it."""

import importlib
import importlib.util
import sys
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tokenline.contract import AdapterHost, Runner, RunnerConfig
from tokenline.errors import StartupError
from tokenline.pooling_contract import PoolingConfig, PoolingRunner
from tokenline.repository import GGUF_INDEX
from tokenline.settings import Settings

if TYPE_CHECKING:
    from adapters.registry import AdapterRegistry

_PREFIX = "tokenline." if (Path(__file__).parent / "runners").is_dir() else ""
SERVICE = f"{_PREFIX}service:Tokenline"
PROJECT = Path(__file__).parents[0 if _PREFIX else 1]  # holds pyproject.toml and bentofile.yaml
# For BentoML to put first on the import path. In a wheel it is a folder that holds no module.
IMPORT_FOLDER = PROJECT / "playground" if _PREFIX else PROJECT


def choose_backend(settings: Settings, folder: Path | None = None) -> str:
    """Resolve `BACKEND` to "pytorch" or "vllm". `folder` is the model's, once it is known."""
    if folder and (folder / GGUF_INDEX).is_file():
        if settings.backend == "vllm":
            raise StartupError("TOKENLINE_BACKEND=vllm cannot serve a GGUF; the pytorch one can")
        return "pytorch"
    has_vllm = importlib.util.find_spec("vllm") is not None
    if settings.backend == "vllm" and not has_vllm:
        raise StartupError(
            "TOKENLINE_BACKEND=vllm needs vLLM: run `pip install '.[vllm]'` in the project's "
            "folder, or `make install-vllm` for a CPU build"
        )
    if settings.backend != "auto":
        return settings.backend
    wants_gpu = settings.device == "auto" or settings.device.startswith("cuda")
    # Asking for the count, unlike `is_available`, leaves CUDA uninitialised for vLLM.
    if has_vllm and wants_gpu and importlib.import_module("torch").cuda.device_count():
        return "vllm"
    return "pytorch"


def make_runner(settings: Settings, config: RunnerConfig) -> Runner:
    if choose_backend(settings, Path(config.model)) == "vllm":
        kind = import_part("runners.vllm").VllmRunner
    else:
        kind = import_part("runners.pytorch.runner").PyTorchRunner
    runner: Runner = kind(config)
    return runner


def make_pooling_runner(config: PoolingConfig, is_generating: Callable[[], bool]) -> PoolingRunner:
    """Embedding and rerank models run on PyTorch in this process, beside either back end."""
    kind = import_part("runners.pooling.runner").TorchPoolingRunner
    runner: PoolingRunner = kind(config, is_generating)
    return runner


def follow_if_not_head(settings: Settings, folder: Path) -> None:
    """On any node but the first of a model that spans machines, this never returns."""
    names = {name.lstrip("-").replace("-", "_"): v for name, v in settings.vllm_args.items()}
    if names.get("node_rank") and choose_backend(settings, folder) == "vllm":
        sys.path.insert(0, str(IMPORT_FOLDER))  # BentoML leaves it there only in its workers
        import_part("runners.vllm.follower").follow(settings.runner_config(folder))


def make_registry(
    settings: Settings,
    host: AdapterHost,
    check_tokenizer: Callable[[str, Mapping[str, bytes]], Awaitable[object]],
) -> "AdapterRegistry":
    registry: AdapterRegistry = import_part("adapters.registry").AdapterRegistry(
        host,
        settings.adapters,
        settings.adapter_dir,
        settings.adapter_cache_bytes,
        check_tokenizer,
        store=settings.adapter_store,
        max_upload_bytes=settings.max_adapter_upload_bytes,
    )
    return registry


def import_part(name: str) -> ModuleType:
    return importlib.import_module(_PREFIX + name)

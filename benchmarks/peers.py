"""How to start each kind of server, and how to ask it for an adapter.

A `Setup` is a value: cases that name equal setups share one process.
"""

import os
import secrets
import shlex
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from benchmarks import assets
from benchmarks.assets import AdapterSet, adapter_name

BASE_NAME = "base"
ADMIN_KEY = secrets.token_hex(16)
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # or a third process spins on the model's cores
}


@dataclass(frozen=True)
class Programs:
    """Where the peers are installed."""

    llama_server: Path | None = None
    vllm_venv: Path = assets.ROOT / ".venv-vllm"


@dataclass(frozen=True)
class Setup(ABC):
    model: str
    flags: str = ""
    adapters: AdapterSet | None = None

    ready_path: ClassVar[str] = "/health"
    environment: ClassVar[dict[str, str]] = {}
    timed_start: ClassVar[bool] = False  # it starts with the machine to itself

    def absence(self, programs: Programs) -> str | None:
        """Why it cannot run here, if it cannot."""
        return None

    @abstractmethod
    def command(self, programs: Programs, port: int) -> list[str]: ...

    def fields(self, adapter: int | None) -> dict[str, Any]:
        """What a request adds to pick an adapter, or the base model."""
        return {"model": BASE_NAME if adapter is None else adapter_name(adapter)}

    @property
    def adapter_budget_bytes(self) -> int | None:
        return None

    def _common_flags(self, port: int) -> list[str]:
        return ["--host", "127.0.0.1", "--port", str(port), *shlex.split(self.flags)]


class Tokenline(Setup):
    ready_path = "/readyz"
    timed_start = True

    def command(self, programs: Programs, port: int) -> list[str]:
        return [sys.executable, *self._arguments(port)]

    def _arguments(self, port: int) -> list[str]:
        arguments = ["-m", "tokenline", "serve", str(assets.model_folder(self.model))]
        if self.adapters:
            arguments += ["--adapter-dir", str(self.adapters.root(self.model))]
        return [*arguments, "--served-model-name", BASE_NAME, *self._common_flags(port)]


@dataclass(frozen=True)
class TokenlineWithRoom(Tokenline):
    """An adapter cache whose budget is the size of `room` adapters' files."""

    room: int = 50

    @property
    def adapter_budget_bytes(self) -> int:
        assert self.adapters
        return self.room * self.adapters.bytes_each(self.model)

    def _arguments(self, port: int) -> list[str]:
        return [*super()._arguments(port), "--adapter-cache-bytes", str(self.adapter_budget_bytes)]


class TokenlineWithAdmin(Tokenline):
    """It takes adapters by `PUT`."""

    environment: ClassVar[dict[str, str]] = {"TOKENLINE_ADMIN_KEY": ADMIN_KEY}


class Vllm(Setup):
    environment = VLLM_ENVIRONMENT

    def absence(self, programs: Programs) -> str | None:
        is_installed = (programs.vllm_venv / "bin" / "vllm").exists()
        return None if is_installed else "run `make install-vllm` to include it"

    def command(self, programs: Programs, port: int) -> list[str]:
        command = [str(programs.vllm_venv / "bin" / "vllm"), "serve"]
        command += [str(assets.model_folder(self.model))]
        if self.adapters:
            modules = [f"{folder.name}={folder}" for folder in self.adapters.folders(self.model)]
            command += ["--enable-lora", "--lora-modules", *modules]
            command += ["--max-loras", str(len(modules))]
            command += ["--max-lora-rank", str(self.adapters.rank)]
        return [*command, "--served-model-name", BASE_NAME, *self._common_flags(port)]


class TokenlineOnVllm(Tokenline):
    environment = VLLM_ENVIRONMENT
    timed_start = False

    def absence(self, programs: Programs) -> str | None:
        return Vllm(self.model).absence(programs)

    def command(self, programs: Programs, port: int) -> list[str]:
        python = programs.vllm_venv / "bin" / "python"
        return [str(python), *self._arguments(port), "--backend", "vllm"]


@dataclass(frozen=True)
class LlamaCpp(Setup):
    quantization: str | None = None

    def absence(self, programs: Programs) -> str | None:
        if programs.llama_server is None:
            return "pass --llama-server PATH to include it"
        if self.quantization and not programs.llama_server.with_name("llama-quantize").exists():
            return "there is no llama-quantize beside llama-server"
        return None

    def command(self, programs: Programs, port: int) -> list[str]:
        assert programs.llama_server
        weights = assets.gguf_model(self.model)
        if self.quantization:
            quantize = programs.llama_server.with_name("llama-quantize")
            weights = assets.quantized_gguf_model(self.model, self.quantization, quantize)
        command = [str(programs.llama_server), "--model", str(weights)]
        if self.adapters:
            folders = self.adapters.folders(self.model)
            files = (str(assets.gguf_adapter(self.model, folder)) for folder in folders)
            command += ["--lora", ",".join(files), "--lora-init-without-apply"]
        return [*command, "--threads", str(usable_cores()), *self._common_flags(port)]

    def fields(self, adapter: int | None) -> dict[str, Any]:
        return {} if adapter is None else {"lora": [{"id": adapter, "scale": 1.0}]}


class Transformers(Setup):
    """`flags` is its dtype; float32 if empty."""

    def command(self, programs: Programs, port: int) -> list[str]:
        folder = assets.model_folder(self.model)
        arguments = [str(folder), str(port), *shlex.split(self.flags)]
        return [sys.executable, "-m", "benchmarks.generate_server", *arguments]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1

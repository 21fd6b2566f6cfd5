"""How to start each kind of server, and how to ask it for an adapter.

A `Setup` is a value: cases that name equal setups share one process.
"""

import hashlib
import secrets
import shlex
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from benchmarks import assets, machine
from benchmarks.assets import AbsentError, AdapterSet, adapter_name

BASE_NAME = "base"
ADMIN_KEY = secrets.token_hex(16)
TENANT_KEYS = {name: secrets.token_hex(16) for name in ("busy", "other")}
NO_LLAMA_CPP = "pass --llama-server PATH to include it"
START_CACHE = assets.CACHE / "start-cache"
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

    def llama(self, name: str) -> Path:
        """One of llama.cpp's programs."""
        if self.llama_server is None:
            raise AbsentError(NO_LLAMA_CPP)
        program = self.llama_server.with_name(name)
        if not program.exists():
            raise AbsentError(f"there is no {name} beside llama-server")
        return program

    def gguf(self, model: str, kind: str) -> Path:
        return assets.quantized_gguf_model(model, kind, self.llama("llama-quantize"))


@dataclass(frozen=True)
class Setup(ABC):
    model: str
    flags: str = ""
    adapters: AdapterSet | None = None
    gguf: str | None = None  # it serves the file that llama-quantize makes of this type

    ready_path: ClassVar[str] = "/health"
    environment: ClassVar[dict[str, str]] = {}  # the caller's own variables win over these
    overrides: ClassVar[dict[str, str]] = {}  # and these over the caller's
    timed_start: ClassVar[bool] = False  # it starts with the machine to itself

    def absence(self, programs: Programs) -> str | None:
        """Why it cannot run here, if it cannot."""
        try:
            if self.gguf:
                programs.llama("llama-quantize")
        except AbsentError as error:
            return str(error)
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
        return [sys.executable, *self._arguments(programs, port)]

    def _arguments(self, programs: Programs, port: int) -> list[str]:
        model = (
            programs.gguf(self.model, self.gguf) if self.gguf else assets.model_folder(self.model)
        )
        arguments = ["-m", "tokenline", "serve", str(model)]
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

    def _arguments(self, programs: Programs, port: int) -> list[str]:
        budget = ["--adapter-cache-bytes", str(self.adapter_budget_bytes)]
        return [*super()._arguments(programs, port), *budget]


class TokenlineWithAdmin(Tokenline):
    """It takes adapters by `PUT`."""

    environment: ClassVar[dict[str, str]] = {"TOKENLINE_ADMIN_KEY": ADMIN_KEY}


class TokenlineWithStore(TokenlineWithAdmin):
    """Its adapter store is an empty folder."""

    def _arguments(self, programs: Programs, port: int) -> list[str]:
        store = assets.emptied(assets.CACHE / "store")
        return [*super()._arguments(programs, port), "--adapter-store", str(store)]


class TokenlineWithTenants(Tokenline):
    """Its tenants are those of `TENANT_KEYS`, with equal weights and no limits."""

    def _arguments(self, programs: Programs, port: int) -> list[str]:
        lines = ["version = 1"]
        for name, key in TENANT_KEYS.items():
            digest = hashlib.sha256(key.encode()).hexdigest()
            lines += [f"[tenants.{name}]", f'key_sha256 = "{digest}"']
        keys_file = assets.emptied(assets.CACHE / "tenants") / "keys.toml"
        keys_file.write_text("\n".join(lines))
        return [*super()._arguments(programs, port), "--keys-file", str(keys_file)]


class TokenlineLaterStart(Tokenline):
    """It finds what a `TokenlineFirstStart` has left: kernels, a passed self-check, a tokenizer."""

    overrides: ClassVar[dict[str, str]] = {
        "NUMBA_CACHE_DIR": str(START_CACHE),
        "HF_ASSETS_CACHE": str(START_CACHE),
    }

    def absence(self, programs: Programs) -> str | None:
        return super().absence(programs) if sys.platform == "linux" else "it needs Linux's /proc"


class TokenlineFirstStart(TokenlineLaterStart):
    """It starts as on a machine where tokenline has never run."""

    def command(self, programs: Programs, port: int) -> list[str]:
        assets.emptied(START_CACHE)
        return super().command(programs, port)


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
        return [str(python), *self._arguments(programs, port), "--backend", "vllm"]


class LlamaCpp(Setup):
    def absence(self, programs: Programs) -> str | None:
        if programs.llama_server is None:
            return NO_LLAMA_CPP
        return super().absence(programs)

    def command(self, programs: Programs, port: int) -> list[str]:
        model = programs.gguf(self.model, self.gguf) if self.gguf else assets.gguf_model(self.model)
        command = [str(programs.llama_server), "--model", str(model)]
        if self.adapters:
            folders = self.adapters.folders(self.model)
            files = (str(assets.gguf_adapter(self.model, folder)) for folder in folders)
            command += ["--lora", ",".join(files), "--lora-init-without-apply"]
        return [*command, "--threads", str(machine.usable_cores()), *self._common_flags(port)]

    def fields(self, adapter: int | None) -> dict[str, Any]:
        return {} if adapter is None else {"lora": [{"id": adapter, "scale": 1.0}]}


class Transformers(Setup):
    """`flags` is its dtype; float32 if empty."""

    def command(self, programs: Programs, port: int) -> list[str]:
        folder = assets.model_folder(self.model)
        arguments = [str(folder), str(port), *shlex.split(self.flags)]
        return [sys.executable, "-m", "benchmarks.generate_server", *arguments]

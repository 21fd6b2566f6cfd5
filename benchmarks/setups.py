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
from benchmarks.assets import AdapterSet, MissingProgramError, adapter_name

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
        """The path of one of llama.cpp's programs."""
        if self.llama_server is None:
            raise MissingProgramError(NO_LLAMA_CPP)
        program = self.llama_server.with_name(name)
        if not program.exists():
            raise MissingProgramError(f"there is no {name} beside llama-server")
        return program

    def gguf(self, model: str, kind: str) -> Path:
        return assets.quantized_gguf_model(model, kind, self.llama("llama-quantize"))


@dataclass(frozen=True)
class Setup(ABC):
    """The model and flags of a server, and the command that starts it."""

    model: str
    flags: str = ""
    adapters: AdapterSet | None = None
    gguf: str | None = None  # a llama-quantize type, such as Q4_0, to serve the model in

    ready_path: ClassVar[str] = "/health"
    default_environment: ClassVar[dict[str, str]] = {}  # the caller's variables win over these
    forced_environment: ClassVar[dict[str, str]] = {}  # these win over the caller's
    times_start: ClassVar[bool] = False  # if so, it starts with the machine to itself

    def skip_reason(self, programs: Programs) -> str | None:
        """Why the server cannot run on this machine, or None if it can."""
        try:
            if self.gguf:
                programs.llama("llama-quantize")
        except MissingProgramError as error:
            return str(error)
        return None

    @abstractmethod
    def command(self, programs: Programs, port: int) -> list[str]: ...

    def adapter_fields(self, adapter: int | None) -> dict[str, Any]:
        """What a request adds to pick an adapter, or the base model."""
        return {"model": BASE_NAME if adapter is None else adapter_name(adapter)}

    @property
    def adapter_budget_bytes(self) -> int | None:
        return None

    def _common_flags(self, port: int) -> list[str]:
        return ["--host", "127.0.0.1", "--port", str(port), *shlex.split(self.flags)]


class Tokenline(Setup):
    """`tokenline serve`, with its adapters in a watched folder."""

    ready_path = "/readyz"
    times_start = True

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
class TokenlineWithSmallCache(Tokenline):
    """tokenline with an adapter cache that holds only `num_cached_adapters` adapters' files."""

    num_cached_adapters: int = 50

    @property
    def adapter_budget_bytes(self) -> int:
        assert self.adapters
        return self.num_cached_adapters * self.adapters.bytes_each(self.model)

    def _arguments(self, programs: Programs, port: int) -> list[str]:
        budget = ["--adapter-cache-bytes", str(self.adapter_budget_bytes)]
        return [*super()._arguments(programs, port), *budget]


class TokenlineWithAdmin(Tokenline):
    """tokenline with an admin key, so that adapters can be added and removed."""

    default_environment: ClassVar[dict[str, str]] = {"TOKENLINE_ADMIN_KEY": ADMIN_KEY}


class TokenlineWithStore(TokenlineWithAdmin):
    """tokenline with an empty folder as its adapter store."""

    def _arguments(self, programs: Programs, port: int) -> list[str]:
        store = assets.empty_folder(assets.CACHE / "store")
        return [*super()._arguments(programs, port), "--adapter-store", str(store)]


class TokenlineWithTenants(Tokenline):
    """tokenline with the tenants of `TENANT_KEYS`, who have equal weights and no limits."""

    def _arguments(self, programs: Programs, port: int) -> list[str]:
        lines = ["version = 1"]
        for name, key in TENANT_KEYS.items():
            digest = hashlib.sha256(key.encode()).hexdigest()
            lines += [f"[tenants.{name}]", f'key_sha256 = "{digest}"']
        keys_file = assets.empty_folder(assets.CACHE / "tenants") / "keys.toml"
        keys_file.write_text("\n".join(lines))
        return [*super()._arguments(programs, port), "--keys-file", str(keys_file)]


class TokenlineLaterStart(Tokenline):
    """tokenline with the kernels, self-check and tokenizer that `TokenlineFirstStart` cached."""

    forced_environment: ClassVar[dict[str, str]] = {
        "NUMBA_CACHE_DIR": str(START_CACHE),
        "HF_ASSETS_CACHE": str(START_CACHE),
    }

    def skip_reason(self, programs: Programs) -> str | None:
        return (
            super().skip_reason(programs) if sys.platform == "linux" else "it needs Linux's /proc"
        )


class TokenlineFirstStart(TokenlineLaterStart):
    """tokenline with empty caches, as on a machine where it has never run."""

    def command(self, programs: Programs, port: int) -> list[str]:
        assets.empty_folder(START_CACHE)
        return super().command(programs, port)


class Vllm(Setup):
    """vLLM's own server."""

    default_environment = VLLM_ENVIRONMENT

    def skip_reason(self, programs: Programs) -> str | None:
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
    """tokenline with the vLLM runner."""

    default_environment = VLLM_ENVIRONMENT
    times_start = False

    def skip_reason(self, programs: Programs) -> str | None:
        return Vllm(self.model).skip_reason(programs)

    def command(self, programs: Programs, port: int) -> list[str]:
        python = programs.vllm_venv / "bin" / "python"
        return [str(python), *self._arguments(programs, port), "--backend", "vllm"]


class LlamaCpp(Setup):
    """llama.cpp's server, on a GGUF that is made from the model."""

    def skip_reason(self, programs: Programs) -> str | None:
        if programs.llama_server is None:
            return NO_LLAMA_CPP
        return super().skip_reason(programs)

    def command(self, programs: Programs, port: int) -> list[str]:
        model = programs.gguf(self.model, self.gguf) if self.gguf else assets.gguf_model(self.model)
        command = [str(programs.llama_server), "--model", str(model)]
        if self.adapters:
            folders = self.adapters.folders(self.model)
            files = (str(assets.gguf_adapter(self.model, folder)) for folder in folders)
            command += ["--lora", ",".join(files), "--lora-init-without-apply"]
        return [*command, "--threads", str(machine.usable_cores()), *self._common_flags(port)]

    def adapter_fields(self, adapter: int | None) -> dict[str, Any]:
        return {} if adapter is None else {"lora": [{"id": adapter, "scale": 1.0}]}


class Transformers(Setup):
    """`transformers.generate` behind a minimal server. `flags` is its dtype; float32 if empty."""

    def command(self, programs: Programs, port: int) -> list[str]:
        folder = assets.model_folder(self.model)
        arguments = [str(folder), str(port), *shlex.split(self.flags)]
        return [sys.executable, "-m", "benchmarks.generate_server", *arguments]

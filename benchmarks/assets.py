"""The files that the servers load. Each is made on first use and kept under `build/bench`."""

import functools
import json
import math
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from benchmarks import random_models
from tokenline import hub, repository

ROOT = Path(__file__).parents[1]
CACHE = ROOT / "build" / "bench"
ALL_LINEAR = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class MissingProgramError(Exception):
    """A peer's program is not installed. The message says how to provide it."""


@functools.cache
def model_folder(model: str) -> Path:
    if fields := random_models.CONFIGS.get(model):
        return cached_asset(model, "model", functools.partial(random_models.write_model, fields))
    return hub.model_folder(model, hub.Role("TOKENLINE_MODEL", repository.why_not_servable))


def adapter_name(index: int) -> str:
    return f"lora-{index}"


@dataclass(frozen=True)
class AdapterSet:
    """Distinct LoRA adapters for a Llama model, with random float32 weights, in PEFT's layout."""

    count: int
    rank: int
    modules: tuple[str, ...]
    use_dora: bool = False
    invocation: str = ""  # the text that activates them, if they are aLoRA

    def root(self, model: str) -> Path:
        def write_all(target: Path) -> None:
            target.mkdir()
            for index in range(self.count):
                self.write(model_folder(model), target / adapter_name(index), seed=index)

        kind = "-dora" if self.use_dora else "-alora" if self.invocation else ""
        return cached_asset(model, f"{self.count}-of-rank-{self.rank}{kind}", write_all)

    def folders(self, model: str) -> list[Path]:
        root = self.root(model)
        return [root / adapter_name(index) for index in range(self.count)]

    def bytes_each(self, model: str) -> int:
        return 4 * sum(map(math.prod, self._shapes(model_folder(model)).values()))

    def write(self, base: Path, target: Path, seed: int) -> None:
        rng = np.random.default_rng(seed)
        tensors = {
            key: (rng.random(shape, dtype=np.float32) - 0.5) * 0.04
            for key, shape in self._shapes(base).items()
        }
        for key in tensors:
            if key.endswith("magnitude_vector"):
                tensors[key] += 1
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": self.rank,
            "lora_alpha": 2 * self.rank,
            "target_modules": self.modules,
            "use_dora": self.use_dora,
        }
        if self.invocation:
            tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
            config["alora_invocation_tokens"] = tokenizer.encode(self.invocation).ids
        target.mkdir()
        (target / "adapter_config.json").write_text(json.dumps(config))
        save_file(tensors, target / "adapter_model.safetensors")

    def _shapes(self, base: Path) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        with safe_open(base / "model.safetensors", "numpy") as weights:
            for key in sorted(weights.keys()):
                module = key.removesuffix(".weight")
                if module.endswith(self.modules):
                    outputs, inputs = weights.get_slice(key).get_shape()
                    shapes[f"base_model.model.{module}.lora_A.weight"] = (self.rank, inputs)
                    shapes[f"base_model.model.{module}.lora_B.weight"] = (outputs, self.rank)
                    if self.use_dora:
                        shapes[f"base_model.model.{module}.lora_magnitude_vector"] = (outputs,)
        return shapes


def gguf_model(model: str) -> Path:
    def write(target: Path) -> None:
        from benchmarks.to_gguf import write_model  # imports torch, which takes seconds

        write_model(model_folder(model), target)

    return cached_asset(model, "f16.gguf", write)


def quantized_gguf_model(model: str, kind: str, llama_quantize: Path) -> Path:
    def write(target: Path) -> None:
        command = [str(llama_quantize), str(gguf_model(model)), str(target), kind]
        subprocess.run(command, check=True, capture_output=True)

    return cached_asset(model, f"{kind}.gguf", write)


def gguf_adapter(model: str, adapter: Path) -> Path:
    def write(target: Path) -> None:
        from benchmarks.to_gguf import write_adapter

        write_adapter(model_folder(model), adapter, target)

    return cached_asset(model, f"{adapter.parent.name}-{adapter.name}.gguf", write)


def empty_folder(folder: Path) -> Path:
    """Make the folder, deleting whatever it held."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def cached_asset(model: str, name: str, write: Callable[[Path], None]) -> Path:
    """The path of a file or folder, which `write` makes on first use.

    It is renamed into place once it is complete, so an interrupted run leaves nothing half made.
    """
    path = CACHE / Path(model).name / name
    if not path.exists():
        print(f"Making {path}", flush=True)
        unfinished = empty_folder(path.with_name(f"{name}.unfinished"))
        write(unfinished / name)
        (unfinished / name).rename(path)
        unfinished.rmdir()
    return path

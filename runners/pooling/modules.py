"""Reads sentence-transformers' `modules.json`, and the modules that it lists after the network."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from tokenline.errors import StartupError, shown

from .heads import POOLING_MODES, TokenPooling

# Older versions save a flag for each mode. Several modes are joined in this order.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Listed(NamedTuple):
    """An entry of `modules.json`."""

    kind: str  # the name of its class
    folder: Path

    def settings(self) -> dict[str, Any]:
        file = self.folder / "config.json"
        if not file.is_file():
            raise StartupError(f"its {self.kind} module has no {self.folder.name}/config.json")
        return dict(json.loads(file.read_bytes()))

    def weights(self) -> dict[str, Tensor]:
        if (file := self.folder / "model.safetensors").is_file():
            return load_file(file)
        return dict(torch.load(self.folder / "pytorch_model.bin", "cpu", weights_only=True))


@dataclass(frozen=True)
class Modules:
    """Where a model's network lies, and what follows it."""

    network_folder: Path
    after_network: list[Listed]

    @classmethod
    def read(cls, folder: Path) -> "Modules":
        if not (file := folder / "modules.json").is_file():
            return cls(folder, [])
        listed = []
        for entry in json.loads(file.read_bytes()):
            if not entry["type"].startswith("sentence_transformers."):
                raise StartupError(f"its module {shown(entry['type'])} is code of its own")
            if ".." in Path(entry["path"]).parts or Path(entry["path"]).is_absolute():
                raise StartupError(f"its module at {shown(entry['path'])} is outside its folder")
            listed.append(Listed(entry["type"].rpartition(".")[2], folder / entry["path"]))
        if listed[0].kind != "Transformer":
            raise StartupError(f"its first module is a {listed[0].kind}, not a Transformer")
        return cls(listed[0].folder, listed[1:])

    @property
    def is_normalized(self) -> bool:
        return bool(self.after_network) and self.after_network[-1].kind == "Normalize"

    def pooling(self, architecture: PreTrainedConfig, device: torch.device) -> TokenPooling:
        """With no modules, it is sentence-transformers' default."""
        if not self.after_network:
            is_causal = is_causal_lm(architecture) and getattr(architecture, "is_causal", True)
            mode = "lasttoken" if is_causal else "mean"
            return TokenPooling([mode], includes_prompt=True, after=nn.Identity())
        first, *rest = self.after_network
        if first.kind != "Pooling":
            raise _unsupported(first)
        settings = first.settings()
        flagged = [mode for flag, mode in _MODE_FLAGS.items() if settings.get(flag)]
        named = settings.get("pooling_mode") or flagged or "mean"
        modes = [named] if isinstance(named, str) else named
        if unknown := [mode for mode in modes if mode not in POOLING_MODES]:
            raise StartupError(f"its pooling mode {shown(unknown[0])} is not supported")
        after = nn.Sequential(*map(_build, rest)).requires_grad_(False).to(device)
        return TokenPooling(
            modes, includes_prompt=settings.get("include_prompt", True), after=after
        )


def is_causal_lm(architecture: PreTrainedConfig) -> bool:
    return any(name.endswith("ForCausalLM") for name in architecture.architectures or ())


class _Dense(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        sizes = settings["in_features"], settings["out_features"]
        self.linear = nn.Linear(*sizes, bias=settings.get("bias", True))
        self.activation = _activation(settings.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(x, dim=-1)


def _build(listed: Listed) -> nn.Module:
    match listed.kind:
        case "Normalize":
            return _Normalize()
        case "Dropout":
            return nn.Identity()
        case "Dense":
            dense = _Dense(listed.settings())
            dense.load_state_dict(listed.weights())
            return dense
        case "LayerNorm":
            norm = nn.LayerNorm(listed.settings()["dimension"])
            nn.ModuleDict({"norm": norm}).load_state_dict(listed.weights())
            return norm
    raise _unsupported(listed)


def _activation(path: str) -> nn.Module:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or not hasattr(nn, name):
        raise StartupError(f"its Dense module's activation {shown(path)} is not in torch.nn")
    activation: nn.Module = getattr(nn, name)()
    return activation


def _unsupported(listed: Listed) -> StartupError:
    return StartupError(
        f"its {listed.kind} module is not supported: a Transformer must be followed by Pooling, "
        "and then only by Dense, LayerNorm, Dropout and Normalize"
    )

"""Turns the settings into a `Model`: the compiled one where it applies, or else a general one."""

import dataclasses

import torch

from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError, shown

from .backends.cpu import compile_model
from .checkpoint import context_length, read_architecture
from .model import Model
from .quotas import usable_cpus

_DTYPES = ("auto", "float32", "bfloat16", "float16")


def load_model(config: RunnerConfig) -> Model:
    """Blocks until the model has passed its self-check, or raises `StartupError`."""
    if config.dtype not in _DTYPES:
        raise StartupError(
            f"TOKENLINE_DTYPE={shown(config.dtype)}: the PyTorch runner takes {', '.join(_DTYPES)}"
        )
    if config.quantization not in (None, "int8"):
        raise StartupError(
            f"TOKENLINE_QUANTIZATION={shown(config.quantization)}: the PyTorch runner has only int8"
        )
    if config.device_map and config.device != "auto":
        raise StartupError("TOKENLINE_DEVICE and TOKENLINE_DEVICE_MAP cannot both be set")
    device = _pick_device(config.device)
    architecture = read_architecture(config)
    length = context_length(architecture, config.max_model_len)
    config = dataclasses.replace(config, device=device, max_model_len=length)
    torch.set_num_threads(min(torch.get_num_threads(), usable_cpus()))

    def general() -> Model:
        # transformers' model code takes seconds to import, and the compiled model needs none.
        from .general.choose import load_general

        return load_general(config, architecture)

    if not config.device_map and (compiled := compile_model(config, architecture, general)):
        return compiled
    if config.quantization:
        raise StartupError(
            "TOKENLINE_QUANTIZATION=int8 needs the compiled CPU path, "
            "which does not cover this model with these settings"
        )
    return general()


def _pick_device(name: str) -> str:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    device = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if device not in present:
        raise StartupError(f"TOKENLINE_DEVICE={shown(name)}: this machine has {', '.join(present)}")
    return device

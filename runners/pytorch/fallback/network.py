"""Loads a transformers network whole or not at all, with no code from the folder unless trusted."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import check_device_map
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging as transformers_logging

from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError

from ...networks import auto_class, is_bare, why_no_text
from ..architecture import load_error
from ..checkpoints import is_gguf
from .quantized import set_dtype


def load_network(config: RunnerConfig, architecture: PreTrainedConfig) -> PreTrainedModel:
    """Load the network, or raise `StartupError`. `config.device` must not be "auto"."""
    if is_gguf(Path(config.model)):
        raise StartupError(
            "transformers' modules cannot run a GGUF, and the log says why nothing else can"
        )
    device_map = config.device_map or {"": config.device}
    dtype = "float32" if (config.dtype, config.device) == ("auto", "cpu") else config.dtype
    options: dict[str, Any] = {
        "dtype": dtype,
        "device_map": dict(device_map) if isinstance(device_map, Mapping) else device_map,
    }
    if getattr(architecture.get_text_config(decoder=True), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the fused kernels cannot cap their scores
    with ExitStack() as cleanup:
        if config.device_map:
            options["offload_folder"] = tempfile.mkdtemp(prefix="tokenline-offload-")
            cleanup.callback(shutil.rmtree, options["offload_folder"], ignore_errors=True)
        try:
            with quiet_loading():
                network, report = auto_class(architecture).from_pretrained(
                    config.model,
                    trust_remote_code=config.trust_remote_code,
                    weights_only=True,
                    ignore_mismatched_sizes=True,  # to be named below, not in a table
                    output_loading_info=True,
                    **options,
                )
            if isinstance(config.device_map, Mapping):  # or a module left out would go unnoticed
                check_device_map(network, config.device_map)
        except Exception as error:
            raise load_error(config, error, architecture) from error
        if report["missing_keys"] and is_bare(architecture) and not network.is_remote_code():
            reason = why_no_text(architecture)
            raise StartupError(f"The model in {config.model} cannot be loaded: {reason}")
        _refuse_gaps(config, report)
        # Not in 8 bits, which rounds activations too, and so would fail float32's self-check.
        if getattr(network, "is_loaded_in_4bit", False):
            set_dtype(network, network.dtype if dtype == "auto" else getattr(torch, dtype))
        weakref.finalize(network, cleanup.pop_all().close)
    ready: PreTrainedModel = network.eval().requires_grad_(False)
    return ready


def _refuse_gaps(config: RunnerConfig, report: Mapping[str, Any]) -> None:
    """Refuse missing or misshapen weights, which transformers fills with random numbers."""
    faults = [f"{name} is missing" for name in sorted(report["missing_keys"])] + [
        f"{name} has shape {list(found)}, not {list(wanted)}"
        for name, found, wanted in sorted(report["mismatched_keys"])
    ]
    if faults:
        more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
        raise StartupError(
            f"The weights in {config.model} do not fit its config.json: {faults[0]}{more}"
        )


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Keep transformers' progress bar and its table of faults out of the log."""
    verbosity = transformers_logging.get_verbosity()
    had_bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_bars:
            transformers_logging.enable_progress_bar()

"""Turns the settings into a `TorchPoolingModel`: the fastest one that agrees with transformers."""

import logging
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedConfig

from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError, first_line, shown
from tokenline.pooling_contract import PoolingConfig, PoolingInfo, PoolingJob

from ..pytorch.architecture import read_architecture
from ..pytorch.fallback.attention import IMPLEMENTATION
from ..pytorch.fallback.packed import is_recurrent
from ..pytorch.load import pick_device
from ..quotas import usable_cpus
from .heads import PoolingHead, classifier_of
from .kernels.families import family_of
from .model import CompiledPoolingModel, PackedPoolingModel, SerialPoolingModel, TorchPoolingModel
from .modules import Modules, is_causal_lm
from .network import load_network, longest_input

DTYPES = ("auto", "float32", "bfloat16", "float16")
PROBE_LENGTHS = (19, 5, 40)
# How far a vector may lie from transformers', as a share of its length.
TOLERANCES = {torch.float32: 0.005, torch.float16: 0.02, torch.bfloat16: 0.1}

logger = logging.getLogger("tokenline")


def load_model(config: PoolingConfig) -> tuple[TorchPoolingModel, PoolingInfo]:
    """Blocks until the model has passed its self-check, or raises `StartupError`."""
    if config.dtype not in DTYPES:
        raise StartupError(f"TOKENLINE_DTYPE={shown(config.dtype)}: it takes {', '.join(DTYPES)}")
    device = torch.device(pick_device(config.device))
    try:
        modules = Modules.read(Path(config.model))
    except Exception as error:
        raise _cannot_serve(config, error) from error
    folder, trusts = str(modules.network_folder), config.trust_remote_code
    architecture = read_architecture(RunnerConfig(model=folder, trust_remote_code=trusts))
    try:
        return _load(config, modules, architecture, device)
    except Exception as error:
        raise _cannot_serve(config, error) from error


def _cannot_serve(config: PoolingConfig, error: Exception) -> StartupError:
    cause = first_line(error)
    if not isinstance(error, StartupError):
        cause = f"{type(error).__name__}: {cause}"
    return StartupError(f"The model in {config.model} cannot {config.task}: {cause}")


def _load(
    config: PoolingConfig, modules: Modules, architecture: PreTrainedConfig, device: torch.device
) -> tuple[TorchPoolingModel, PoolingInfo]:
    is_classifier = config.task == "rerank"
    if is_classifier:
        _check_is_classifier(modules, architecture)
    pooling = None if is_classifier else modules.pooling(architecture, device)
    can_compile = device.type == "cpu" and os.name == "posix" and bool(family_of(architecture))
    is_float32 = can_compile or (device.type == "cpu" and config.dtype == "auto")
    dtype = "float32" if is_float32 else config.dtype
    network = load_network(
        config, modules.network_folder, architecture, dtype, is_classifier=is_classifier
    ).to(device)

    model: TorchPoolingModel = SerialPoolingModel(network, pooling)
    length = longest_input(network)
    probes = _probes(model.vocab_size, length)
    expected = model.forward(probes)
    if head := pooling or classifier_of(network):
        check = _SelfCheck(probes, expected, TOLERANCES[network.dtype])
        compiled = _compiled(config, network, head, length, check) if can_compile else None
        model = compiled or _packed(network, head, check) or model
    return model, PoolingInfo(
        context_length=length,
        vocab_size=model.vocab_size,
        dimensions=expected.shape[1],
        is_normalized=modules.is_normalized,
    )


def _check_is_classifier(modules: Modules, architecture: PreTrainedConfig) -> None:
    if is_causal_lm(architecture):
        raise StartupError("it is a language model, and a reranker must be a sequence classifier")
    if modules.after_network:
        raise StartupError(
            f"it has a {modules.after_network[0].kind} module, and a reranker must be a sequence "
            "classifier"
        )


def _probes(vocab_size: int, context_length: int) -> list[PoolingJob]:
    ids = random.Random(0).choices
    lengths = (min(length, context_length) for length in PROBE_LENGTHS)
    return [PoolingJob(token_ids=ids(range(vocab_size), k=length)) for length in lengths]


class _SelfCheck:
    """Compares a model's results for one batch with those of transformers for each job alone."""

    def __init__(
        self, probes: Sequence[PoolingJob], expected: NDArray[np.float32], tolerance: float
    ) -> None:
        self._probes, self._expected, self._tolerance = probes, expected, tolerance

    def __call__(self, model: TorchPoolingModel) -> TorchPoolingModel:
        try:
            distances = np.linalg.norm(model.forward(self._probes) - self._expected, axis=1)
            # A logit may be near 0 by chance, so it is held to no less than the tolerance itself.
            error = (distances / np.maximum(np.linalg.norm(self._expected, axis=1), 1)).max()
            if not error <= self._tolerance:
                raise ArithmeticError(f"its results differ from transformers' by {error:.2g}")
        except Exception:
            model.close()
            raise
        return model


def _compiled(
    config: PoolingConfig, network: Any, head: PoolingHead, context_length: int, check: _SelfCheck
) -> TorchPoolingModel | None:
    # A score is read by its value, so by default it is not rounded. A vector is read by its angle.
    may_round = config.task == "embed" if config.dtype == "auto" else config.dtype != "float32"
    try:
        from .kernels.encoder import CompiledLayers  # a numba that cannot be imported fails here

        layers = CompiledLayers(
            network,
            context_length,
            usable_cpus(),
            may_round=may_round,
            only_first_tokens=head.reads_only_first_token,
        )
        return check(CompiledPoolingModel(network, head, layers))
    except Exception as error:
        logger.debug("The CPU kernels failed.", exc_info=True)
        cause = f"{type(error).__name__}: {first_line(error)}"
        logger.warning("The CPU kernels failed, so plain PyTorch runs %s. %s", config.model, cause)
        return None


def _packed(network: Any, head: PoolingHead, check: _SelfCheck) -> TorchPoolingModel | None:
    if network.is_remote_code() or not network._can_set_attn_implementation():
        return None
    if is_recurrent(network):
        return None
    own_attention = network.config._attn_implementation
    try:
        network.set_attn_implementation(IMPLEMENTATION)
        return check(PackedPoolingModel(network, head))
    except Exception as error:
        logger.info("This model's inputs cannot be packed: %s.", first_line(error))
        network.set_attn_implementation(own_attention)
        return None

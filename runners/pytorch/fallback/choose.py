"""Picks the fastest fallback model that gives the network's own logits."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from tokenline.contract import ModelInfo, RunnerConfig
from tokenline.errors import StartupError, first_line

from ..architecture import context_length, load_error
from ..model import Model, Span
from ..selfcheck import TOLERANCES, find_fault, probe_ids
from .linear import has_float16_kernels, narrow_linears
from .network import load_network
from .packed import PackedModel, is_recurrent, why_not_packed
from .unpacked import Caching, UnpackedModel, decoder_start

logger = logging.getLogger("tokenline")

Check = Callable[[Model], str | None]


def load_fallback(config: RunnerConfig, architecture: PreTrainedConfig) -> Model:
    """The packed model if it applies and passes its self-check, or else the unpacked one."""
    network = load_network(config, architecture)
    # Where the first layer is offloaded, accelerate moves the inputs to wherever it runs.
    device = torch.device("cpu") if network.device.type == "meta" else network.device
    try:
        info = ModelInfo(
            context_length=context_length(architecture, config.max_model_len),
            vocab_size=architecture.get_text_config(decoder=True).vocab_size,
            is_encoder_decoder=architecture.is_encoder_decoder,
        )
        expected = {tuple(ids): _plain(network, ids, device) for ids in probe_ids(info)}
    except Exception as error:
        raise load_error(config, error) from error
    precision = str(network.dtype).removeprefix("torch.")
    if any(logits.isnan().any() for logits in expected.values()):
        raise StartupError(f"The model in {config.model} gives NaN logits in {precision}")
    tolerance = TOLERANCES[network.dtype]

    def check(model: Model) -> str | None:
        return find_fault(model, lambda ids: expected[tuple(ids)], tolerance)

    reason = "it has a device map" if config.device_map else why_not_packed(network, info)
    may_narrow = config.dtype == "auto" and config.device == "cpu" and not config.device_map
    # A quantized checkpoint may have stayed in 16 bits.
    if (
        may_narrow
        and network.dtype == torch.float32
        and has_float16_kernels()
        and narrow_linears(network)
    ):
        precision = "16-bit weights with float32 sums"
    place = "a device map" if config.device_map else config.device

    if reason is None:
        packed = _try_packed(network, info, device, check)
        if isinstance(packed, PackedModel):
            packed.description = f"packed model on {place}, {precision}"
            return packed
        logger.warning("This model runs one sequence at a time: when packed, %s", packed)
        reason = "it failed the packed model's self-check"
    try:
        model = _unpacked(network, info, device, check)
    except Exception as error:
        raise load_error(config, error) from error
    model.description = f"unpacked model on {place}, {precision}, {model.caching.value}: {reason}"
    return model


@torch.inference_mode()
def _plain(network: PreTrainedModel, ids: Sequence[int], device: torch.device) -> Tensor:
    inputs = {"input_ids": ids}
    if network.config.is_encoder_decoder:
        inputs = {"input_ids": ids[:1], "decoder_input_ids": [*decoder_start(network), *ids[1:]]}
    tensors = {name: torch.tensor([value], device=device) for name, value in inputs.items()}
    logits: Tensor = network(**tensors, use_cache=False, return_dict=True).logits
    return logits[0, -len(ids) :]


def _try_packed(
    network: PreTrainedModel, info: ModelInfo, device: torch.device, check: Check
) -> PackedModel | str:
    """The packed model; or its fault, with the network's own attention put back."""
    own_attention = network.config._attn_implementation
    try:
        model = PackedModel(network, info, device)
        if (fault := check(model)) is None:
            return model
    except Exception as error:
        fault = f"it fails with {type(error).__name__}: {first_line(error)}"
    network.set_attn_implementation(own_attention)
    return fault


def _unpacked(
    network: PreTrainedModel, info: ModelInfo, device: torch.device, check: Check
) -> UnpackedModel:
    model = UnpackedModel(network, info, device)
    # Some recurrent kernels drop their state when given several tokens, and a faint state could
    # slip through the check.
    for caching in [Caching.TOKENS] if is_recurrent(network) else [Caching.CHUNKS, Caching.TOKENS]:
        model.caching = caching
        if (fault := check(model)) is None:
            return model
    # With no cache the model is its own reference, so it only has to run.
    model.caching = Caching.NONE
    model.forward([Span(0, probe_ids(info)[0], start=0, pages=(), num_logits=1, prompt_length=1)])
    model.release(0)
    logger.warning("This model rereads its context for every token: with a cache, %s", fault)
    return model

"""The logprobs that transformers and peft give for the runner's replies, in plain passes."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

from tokenline.check.generate import Sample, Variant
from tokenline.layout import import_part
from tokenline.settings import Settings

# The spellings of the language model in adapters of image-and-text models.
_LANGUAGE_MODEL_PREFIX = r"(model\.)?(language_model|text_model)\.(model\.)?"


def expected_logprobs(
    settings: Settings, folder: Path, variant: Variant, dtype: str
) -> Iterator[Tensor]:
    """Yield each sample's logprobs, as [len(output_ids), vocab].

    The model is loaded again for each variant, because peft changes it in place.
    """
    network, config = _load(settings, folder, variant, dtype)
    known: dict[tuple[tuple[int, ...], ...], Tensor] = {}
    for sample in variant.samples:
        key = sample.prompt_ids, sample.output_ids
        if key not in known:
            with torch.inference_mode():
                known[key] = _logits(network, config, sample).float().log_softmax(-1).cpu()
        yield known[key]


def is_widened(settings: Settings, folder: Path) -> bool:
    """Whether transformers gets the weights from tokenline, as it cannot read their format."""
    trust = settings.trust_remote_code
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    widened = import_part("runners.pytorch.checkpoints.network")
    return widened.quantized_checkpoint(folder, config) is not None


def _load(settings: Settings, folder: Path, variant: Variant, dtype: str) -> tuple[Any, Any]:
    networks = import_part("runners.networks")
    trust = {"trust_remote_code": settings.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    adapter, is_nested = None, False
    if variant.adapter:
        adapter = str(import_part("adapters.sources").fetch(settings.adapters[variant.adapter]))
        names = peft.load_peft_weights(adapter, device="cpu")
        is_nested = any(
            re.match(rf"base_model\.model\.{_LANGUAGE_MODEL_PREFIX}", name) for name in names
        )
    auto_class = networks.auto_class(config, whole=is_nested)
    widened = import_part("runners.pytorch.checkpoints.network")
    if checkpoint := widened.quantized_checkpoint(folder, config):
        network = widened.widened_network(auto_class, config, checkpoint, getattr(torch, dtype))
    else:
        network = auto_class.from_pretrained(
            folder, dtype=dtype, device_map=_device_map(settings), weights_only=True, **trust
        )
    if adapter:
        if variant.vocab_size > network.get_input_embeddings().num_embeddings:
            network.resize_token_embeddings(variant.vocab_size, mean_resizing=False)
        is_multimodal = is_nested or networks.is_multimodal(config)
        _load_adapter(network, adapter, networks.decoder_name(network) if is_multimodal else None)
    return network.eval(), config


def _device_map(settings: Settings) -> Any:
    if settings.device_map:
        return settings.device_map
    if settings.device in ("auto", "cuda") and torch.cuda.is_available():
        return "auto"  # what does not fit in float32 is offloaded
    return {"": "cpu" if settings.device == "auto" else settings.device}


def _load_adapter(network: Any, folder: str, decoder: str | None) -> None:
    """Put peft's layers into `network`. `decoder` names a multimodal model's language model."""
    renames = {}
    if decoder:
        renames = {
            r"^language_model\.lm_head\.": "lm_head.",
            rf"^{_LANGUAGE_MODEL_PREFIX}": f"{decoder}.",
            r"^model\.(?=layers\.|embed_tokens\.|norm\.)": f"{decoder}.",
        }
    model = peft.PeftModel(network, peft.PeftConfig.from_pretrained(folder))
    result = model.load_adapter(
        folder, "default", key_mapping=renames, strict_adapter_check="ignore"
    )
    # Tensors for a vision tower do not matter to text.
    for_text = rf"\.{decoder}\.(layers|embed_tokens|norm)" if decoder else ""
    if lost := [name for name in result.unexpected_keys if re.search(for_text, name)]:
        raise ValueError(f"peft has no place for {lost[0]}")


def _logits(network: Any, config: Any, sample: Sample) -> Tensor:
    prompt, output = list(sample.prompt_ids), list(sample.output_ids)
    if config.is_encoder_decoder:
        generation = network.generation_config
        start = generation.decoder_start_token_id
        first = [
            generation.bos_token_id if start is None else start,
            generation.forced_bos_token_id,
        ]
        decoder_ids = [token for token in first if token is not None] + output[:-1]
        return _last_logits(network, len(output), input_ids=prompt, decoder_input_ids=decoder_ids)
    ids = prompt + output[:-1]
    logits = _last_logits(network, len(output), input_ids=ids)
    # LongRoPE rotates by the length of the pass, so tokens from before its switch need their own.
    switch = import_part("runners.pytorch.architecture").rope_switch(config)
    if switch and len(prompt) <= switch < len(ids):
        count = switch - len(prompt) + 1
        logits[:count] = _last_logits(network, count, input_ids=ids[:switch])
    return logits


def _last_logits(network: Any, count: int, **ids: list[int]) -> Tensor:
    inputs: dict[str, Any] = {
        name: torch.tensor([values], device=network.device) for name, values in ids.items()
    }
    if "logits_to_keep" in inspect.signature(network.forward).parameters:
        inputs["logits_to_keep"] = count
    logits: Tensor = network(**inputs, use_cache=False).logits
    return logits[0, -count:]

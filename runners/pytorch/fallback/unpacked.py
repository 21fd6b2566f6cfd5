"""Any transformers text model, run one sequence at a time on the model's own kind of cache."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokenline.contract import ModelInfo

from ..architecture import rope_switch, stated_size
from ..backends.reference.attention import without_cudnn_attention
from ..model import PAGE_TOKENS, CacheMemory, CacheSpec, Span
from ..prompt_images import PromptImages
from .base import FallbackModel

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Caching(enum.Enum):
    """How far a model's cache can be trusted, fastest first."""

    CHUNKS = "a cache per sequence"
    TOKENS = "a cache per sequence, prompts read whole"  # it goes on only one token at a time
    NONE = "no cache"


@dataclass
class _Sequence:
    ids: list[int] = field(default_factory=list)  # the decoder's input so far
    context: dict[str, Any] = field(default_factory=dict)  # the encoder's output, as an argument
    cache: Any = None
    num_cached: int = 0
    adapter_start: int = 0
    images: PromptImages | None = None

    def span(self, start: int, end: int) -> Span:
        return Span(0, self.ids[start:end], start, pages=(), num_logits=0, images=self.images)

    def segments(self, adapter: str | None, start: int, end: int) -> list[tuple[str | None, int]]:
        """The adapters of these positions. An activated one leaves the first ones alone."""
        if start < self.adapter_start < end:
            return [(None, self.adapter_start - start), (adapter, end - self.adapter_start)]
        return [(adapter, end - start)]


def decoder_start(network: PreTrainedModel) -> list[int]:
    """The ids that `generate` begins an encoder-decoder model's output with."""
    settings = network.generation_config
    start = settings.decoder_start_token_id
    ids = [settings.bos_token_id if start is None else start, settings.forced_bos_token_id]
    return [token_id for token_id in ids if token_id is not None]


class UnpackedModel(FallbackModel):
    """Runs a step's spans one after another, each on a transformers cache of its own."""

    paged = False

    def __init__(self, network: PreTrainedModel, info: ModelInfo, device: torch.device) -> None:
        super().__init__(network, info, device)
        self.caching = Caching.CHUNKS
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), "cache")
        self._rope_switch = rope_switch(network.config)
        self._sequences: dict[int, _Sequence] = {}
        token_bytes = self._measure() or _estimate_token_bytes(network)
        self.cache = CacheSpec(page_bytes=PAGE_TOKENS * token_bytes)

    def attach(self, memory: CacheMemory) -> None:
        """Each sequence has its own cache instead."""

    @torch.inference_mode()
    @without_cudnn_attention()
    def forward(self, spans: Sequence[Span]) -> Tensor:
        width = max(map(self._vocab_size, spans))
        logits = torch.empty(sum(span.num_logits for span in spans), width, device=self.device)
        row = 0
        for span in spans:
            for part in self._advance(span):
                logits[row : row + len(part), : part.shape[1]] = part
                row += len(part)
        return self._mask_foreign_ids(logits, spans)

    def release(self, sequence_id: int) -> None:
        self._sequences.pop(sequence_id, None)

    @torch.inference_mode()
    def _measure(self) -> int:
        """The bytes of one token's keys and values. Configs state their sizes in too many ways."""
        try:
            sequence = self._begin(Span(0, [0], 0, (), num_logits=1, prompt_length=1))
            self._extend(sequence, None, 0, 1)
            layers = getattr(sequence.cache, "self_attention_cache", sequence.cache).layers
        except Exception:  # it has a cache of its own kind, or none that works
            return 0
        held = (getattr(layer, name, None) for layer in layers for name in ("keys", "values"))
        return sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor))

    def _advance(self, span: Span) -> list[Tensor]:
        """Take in the span's ids, and return its logits, in parts."""
        if span.start == 0:
            self._sequences[span.sequence_id] = self._begin(span)
        else:
            self._sequences[span.sequence_id].ids += span.token_ids
        sequence = self._sequences[span.sequence_id]
        end = len(sequence.ids)
        first = end - span.num_logits
        if self.caching is Caching.NONE:
            return [self._recompute(sequence, span.adapter, at + 1) for at in range(first, end)]
        if self.caching is Caching.TOKENS and not span.num_logits:
            return []
        switch = self._rope_switch
        parts = []
        if switch and sequence.num_cached <= switch < end:
            if first < switch:
                parts.append(self._extend(sequence, span.adapter, first, switch))
                first = switch
            sequence.cache = None
        return [*parts, self._extend(sequence, span.adapter, first, end)]

    def _begin(self, span: Span) -> _Sequence:
        ids = list(span.token_ids)
        if not self.info.is_encoder_decoder:
            return _Sequence(ids, adapter_start=span.adapter_start, images=span.images)
        prompt, output = ids[: span.prompt_length], ids[span.prompt_length :]
        with self._lora.applied([(span.adapter, len(prompt))], []):
            encoded = self._network.get_encoder()(input_ids=self._tensor(prompt), return_dict=True)
        return _Sequence(decoder_start(self._network) + output, {"encoder_outputs": encoded})

    def _extend(self, sequence: _Sequence, adapter: str | None, first: int, end: int) -> Tensor:
        """Fill the cache up to `end`, and return the logits of the positions from `first`."""
        start = sequence.num_cached
        if sequence.cache is None or (self.caching is Caching.TOKENS and end - start > 1):
            sequence.cache, start = None, 0
        inputs = {self._cache_name: sequence.cache, "use_cache": True, **sequence.context}
        ids = self._tensor(sequence.ids[start:end])
        if self.info.is_encoder_decoder:
            inputs["decoder_input_ids"] = ids
        else:
            inputs["input_ids"] = ids
            if "position_ids" in self._arguments:
                inputs["position_ids"] = self._tensor(range(start, end))
        head_rows = end - start
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = head_rows = max(1, end - first)  # 0 would mean all
        head = sequence.segments(adapter, end - head_rows, end)
        with self._lora.applied(sequence.segments(adapter, start, end), head):
            output = self._run(sequence.span(start, end), inputs)
        sequence.cache, sequence.num_cached = getattr(output, self._cache_name, None), end
        logits: Tensor = output.logits[0]
        return logits[len(logits) - (end - first) :]

    def _recompute(self, sequence: _Sequence, adapter: str | None, end: int) -> Tensor:
        """The logits after `end` ids, as `generate` gets them without a cache."""
        inputs = self._network.prepare_inputs_for_generation(
            self._tensor(sequence.ids[:end]), use_cache=False, **sequence.context
        )
        segments = sequence.segments(adapter, 0, end)
        with self._lora.applied(segments, segments):
            logits: Tensor = self._run(sequence.span(0, end), inputs).logits
        return logits[0, -1:]

    def _run(self, span: Span, inputs: dict[str, Any]) -> Any:
        """`inputs` are the network's arguments for the span's text."""
        if (positions := self._multimodal_positions([span])) is not None:
            inputs = inputs | {"position_ids": positions}
        with self._images_applied([span]):
            return self._network(**inputs, return_dict=True)

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor([values], device=self.device)


def _estimate_token_bytes(network: PreTrainedModel) -> int:
    """A token's keys and values in a plain transformer of this size."""
    text = network.config.get_text_config(decoder=True)
    layers = stated_size(text, "num_hidden_layers") or 1
    heads = stated_size(text, "num_attention_heads") or 1
    kv_heads = stated_size(text, "num_key_value_heads") or heads
    hidden = stated_size(text, "hidden_size", "d_model") or 1
    head_dim = stated_size(text, "head_dim", "d_kv", "kv_channels") or max(1, hidden // heads)
    return 2 * layers * kv_heads * head_dim * network.dtype.itemsize

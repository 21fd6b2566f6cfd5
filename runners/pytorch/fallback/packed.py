"""A causal transformers model, run on all spans at once as one flat sequence.

That is right only if tokens meet nowhere but in attention, and take their place from
`position_ids` alone. `why_not_packed` and the self-check see to it.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tokenline.contract import ModelInfo

from ..architecture import rope_switch
from ..backends.reference.attention import without_cudnn_attention
from ..model import PAGE_TOKENS, CacheMemory, CacheSpec, Span
from ..prompt_images import ImageAttention
from .attention import IMPLEMENTATION, PackedStep, attending, to_device
from .base import FallbackModel

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def is_recurrent(network: PreTrainedModel) -> bool:
    """Whether some layer carries a state other than keys and values from token to token."""
    layer_types = getattr(network.config.get_text_config(decoder=True), "layer_types", None)
    return bool(set(layer_types or ()) - _PLAIN_LAYERS) or any(
        isinstance(module, nn.Conv1d) for module in network.get_decoder().modules()
    )


def why_not_packed(network: PreTrainedModel, info: ModelInfo) -> str | None:
    """Why the network cannot be packed, as far as that can be told without running it."""
    text = network.config.get_text_config(decoder=True)
    switch = rope_switch(network.config)
    if info.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if network.is_remote_code():
        return "it runs its own code"
    if is_recurrent(network):
        return "it has layers other than plain attention"
    if not network._can_set_attn_implementation() or getattr(text, "alibi", False):
        return "it has its own attention"
    if not {"position_ids", "logits_to_keep"} <= set(inspect.signature(network.forward).parameters):
        return "it does not take positions"
    if getattr(text, "attn_temperature_tuning", False):  # Llama 4 counts rows, not positions
        switch = text.floor_scale - 1
    if switch and info.context_length > switch:
        return f"it changes past {switch} tokens (TOKENLINE_MAX_MODEL_LEN={switch} avoids that)"
    return None


class PackedModel(FallbackModel):
    """Runs all of a step's spans in one forward pass, with their keys and values in pages.

    A page holds, for each attention call in turn, its keys and then its values.
    """

    paged = True
    image_attentions = (ImageAttention.CAUSAL, ImageAttention.BIDIRECTIONAL)

    def __init__(self, network: PreTrainedModel, info: ModelInfo, device: torch.device) -> None:
        super().__init__(network, info, device)
        network.set_attn_implementation(IMPLEMENTATION)
        self._dtype = network.dtype
        self._shapes = self._measure()
        self._sizes = [PAGE_TOKENS * shape.numel() for shape in self._shapes]
        self.cache = CacheSpec(page_bytes=sum(self._sizes) * self._dtype.itemsize)

    def attach(self, memory: CacheMemory) -> None:
        self._pool = memory.pages[:, : self.cache.page_bytes].view(self._dtype)
        parts = zip(self._pool.split(self._sizes, dim=1), self._shapes, strict=True)
        views = [part.unflatten(1, (PAGE_TOKENS, *shape)) for part, shape in parts]
        self._layers = list(zip(views[::2], views[1::2], strict=True))

    @torch.inference_mode()
    @without_cudnn_attention()
    def forward(self, spans: Sequence[Span]) -> Tensor:
        step = PackedStep(spans, self._layers, self.device)
        # Pages are read whole, and a masked NaN would still spoil the sum.
        self._pool.index_fill_(0, step.new_pages, 0)
        ids: list[int] = []
        wanted: list[int] = []
        for span in spans:
            ids += span.token_ids
            wanted += range(len(ids) - span.num_logits, len(ids))
        segments = [(span.adapter, len(span.token_ids)) for span in spans]
        head_segments = [(span.adapter, span.num_logits) for span in spans if span.num_logits]
        positions = self._multimodal_positions(spans)
        if positions is None:
            positions = step.positions[None]
        with self._lora.applied(segments, head_segments), self._images_applied(spans):
            logits = self._run(ids, positions, wanted, step.attend)
        return self._mask_foreign_ids(logits, spans)

    def release(self, sequence_id: int) -> None:
        """All of a sequence's state is in its pages."""

    def _run(
        self, ids: list[int], positions: Tensor, wanted: list[int], attend: Callable[..., Tensor]
    ) -> Tensor:
        input_ids = to_device(ids, self.device)[None]
        with attending(attend):
            logits: Tensor = self._network(
                input_ids=input_ids,
                position_ids=positions,
                # Without a mask, transformers would look for sequence starts in the positions.
                attention_mask=torch.ones_like(input_ids),
                logits_to_keep=to_device(wanted, self.device),
                use_cache=False,
                return_dict=True,
            ).logits
        return logits[0].float()

    @torch.inference_mode()
    def _measure(self) -> list[torch.Size]:
        """[kv_heads, head_dim] of what each call stores. Configs name these in too many ways."""
        shapes: list[torch.Size] = []

        def record(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
            shapes.extend([key.shape[1:], value.shape[1:]])
            return value.new_zeros(*query.shape[:2], value.shape[-1])

        self._run([0], to_device([[0]], self.device), [], record)
        if not shapes:
            raise NotImplementedError("the model does not use transformers' attention interface")
        return shapes

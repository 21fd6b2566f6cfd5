"""Attention over KV pages, plugged into transformers' attention interface.

Who may see whom is the architecture's own rule: transformers hands over the function that it would
build a mask from, and it is applied to each sequence's true positions. So sliding windows and
chunks hold at any length. That rule travels through the model in place of a mask.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ..backends.reference.attention import PagedAttention, Pools, TokenRun, Visibility
from ..backends.reference.attention import to_device as to_device
from ..model import Span
from ..prompt_images import stretches

IMPLEMENTATION = "tokenline"
# Arguments by which an architecture asks for more than this attention does.
_UNSUPPORTED = ("position_bias", "alibi", "indices", "block_indices")


class PackedStep:
    """One forward pass. `layers` holds keys and values for each attention call, in call order."""

    def __init__(
        self, spans: Sequence[Span], layers: Sequence[Pools], device: torch.device
    ) -> None:
        runs = [
            TokenRun(start, end - start, span.pages, horizon)
            for span in spans
            for start, end, horizon in stretches(
                span.images, span.start, span.end, has_window=False
            )
        ]
        self._paged = PagedAttention(runs, device)
        self._layers = iter(layers)
        self.positions, self.new_pages = self._paged.positions, self._paged.new_pages

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, **options: Any
    ) -> Tensor:
        """All tensors are [tokens, heads, head_dim]."""
        pools = next(self._layers)
        self._paged.store(pools, key, value)
        return self._paged.attend(pools, query, visibility, **options)


# Not every architecture passes extra arguments down to its attention, so the step goes around.
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


@contextmanager
def attending(attend: Callable[..., Tensor]) -> Iterator[None]:
    """Send this thread's attention calls to `attend`, which is called like `PackedStep.attend`."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head_dim], and returns [1, tokens, heads, head_dim]."""
    if not isinstance(attention_mask, Visibility):
        raise NotImplementedError("the model makes its own attention mask")
    for name in _UNSUPPORTED:
        if extras.get(name) is not None:
            raise NotImplementedError(f"the model's attention takes {name}")
    output = _attend.get()(
        *(states[0].transpose(0, 1) for states in (query, key, value)),
        attention_mask,
        scaling=scaling,
        softcap=extras.get("softcap"),
        sinks=extras.get("s_aux", extras.get("sinks")),
    )
    return output[None], None


def _visibility(
    mask_function: Callable[..., Tensor],
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> Visibility:
    if use_vmap:  # such a rule may look at the batch's rows, which are not positions here
        raise NotImplementedError("the model adds a rule of its own to the attention mask")
    return Visibility(mask_function, local_size)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _visibility)

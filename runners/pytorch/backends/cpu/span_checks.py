"""Checks every id, position, page and state of a span, because no kernel checks any."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...model import PAGE_TOKENS, CacheSpec, Span
from ...prompt_images import PromptImages


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The sizes that a span's positions, pages and states must stay below."""

    context_length: int
    num_pages: int
    num_window_pages: int
    num_states: int
    image_width: int = 0  # the features of an image's token


def check_span(span: Span, cache: CacheSpec, limits: Limits, vocab_size: int) -> None:
    """Raise a ValueError for any index that is out of range."""
    count, end = len(span.token_ids), span.start + len(span.token_ids)
    if not count or not 0 <= span.num_logits <= count:
        raise ValueError(f"a span of {count} tokens cannot give {span.num_logits} rows of logits")
    if span.start < 0 or end > limits.context_length:
        raise ValueError(
            f"positions {span.start}:{end} are outside the context of {limits.context_length}"
        )
    if min(span.token_ids) < 0 or max(span.token_ids) >= vocab_size:
        raise ValueError(f"a token id is outside the vocabulary of {vocab_size}")
    if cache.page_bytes:
        _check_pages(span.pages, 0, end, limits.num_pages)
    if cache.window_page_bytes:
        oldest = max(0, span.start + 1 - cache.window)
        _check_pages(span.window_pages, oldest, end, limits.num_window_pages)
    if cache.state_bytes and not 0 <= span.state < limits.num_states:
        raise ValueError(f"a state is outside the pool of {limits.num_states}")
    if span.images:
        _check_images(span.images, span.start, end, limits.image_width)


def _check_images(images: PromptImages, start: int, end: int, width: int) -> None:
    if images.bidirectional_run_at(end):
        raise ValueError(f"position {end} is inside an image whose tokens must run together")
    for _, features in images.features(start, end):
        is_plain = features.is_cpu and features.dtype == torch.float32 and features.is_contiguous()
        if not is_plain or features.shape[1] < width:
            raise ValueError(f"an image's features must be contiguous float32 [tokens, {width}]")


def _check_pages(pages: Sequence[int], start: int, end: int, num_pages: int) -> None:
    if len(pages) * PAGE_TOKENS < end:
        raise ValueError(f"{len(pages)} pages cannot hold {end} tokens")
    touched = pages[start // PAGE_TOKENS : -(-end // PAGE_TOKENS)]
    if min(touched) < 0 or max(touched) >= num_pages:
        raise ValueError(f"a page is outside the pool of {num_pages}")

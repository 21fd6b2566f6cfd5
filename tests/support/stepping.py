"""Drives a `Model` by hand, as a scheduler would."""

import random

import torch

from runners.pytorch.model import NO_PAGE, PAGE_TOKENS, Span
from runners.pytorch.selfcheck import attach_scratch


def random_ids(length, seed=0, vocab_size=512):
    return random.Random(seed).choices(range(3, vocab_size), k=length)


def attach_dirty_pool(model, num_pages):
    """That many pages, window pages and states. Every float in them is NaN."""
    if model.paged:
        attach_scratch(model, num_pages, num_states=num_pages)


def run_side_by_side(model, sequences, chunks, adapters=None, prompt_length=0):
    """Logprobs [len(ids), vocab] of each sequence, all run side by side on shuffled pages.

    `chunks[i]` are the sizes of sequence i's first spans; the rest goes one token at a time.
    A sequence that ends past the rope's switch is long from its start, as in one plain pass.
    """
    needs = [-(-len(ids) // PAGE_TOKENS) for ids in sequences]
    attach_dirty_pool(model, sum(needs))
    free = random.Random(0).sample(range(sum(needs)), sum(needs))
    free_windows = random.Random(1).sample(range(sum(needs)), sum(needs))
    spec = model.cache
    plans = []
    for index, ids in enumerate(sequences):
        pages = [free.pop() for _ in range(needs[index])]
        windows = [free_windows.pop() for _ in range(needs[index])]
        adapter = adapters[index] if adapters else None
        plans.append([])
        start = 0
        for size in [*chunks[index], *[1] * (len(ids) - sum(chunks[index]))]:
            wanted = size - max(0, prompt_length - 1 - start)
            passed = max(0, start - spec.window + 1) // PAGE_TOKENS
            span = Span(
                sequence_id=index,
                token_ids=ids[start : start + size],
                start=start,
                pages=pages,
                num_logits=wanted,
                adapter=adapter,
                prompt_length=prompt_length,
                window_pages=[NO_PAGE] * passed + windows[passed:] if spec.window else (),
                state=len(sequences) - 1 - index,
                is_long=spec.rope_switch is not None and len(ids) > spec.rope_switch,
            )
            plans[-1].append(span)
            start += size
    rows = [[] for _ in sequences]
    for step in range(max(map(len, plans))):
        spans = [plan[step] for plan in plans if step < len(plan)]
        parts = model.forward(spans).log_softmax(-1).cpu().split([s.num_logits for s in spans])
        for span, part in zip(spans, parts, strict=True):
            rows[span.sequence_id].append(part)
    for index in range(len(sequences)):
        model.release(index)
    return [torch.cat(parts) for parts in rows]


def plain_logprobs(reference, ids):
    """[len(ids), vocab] from one forward pass of a causal transformers or peft model."""
    return reference(input_ids=torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)


def assert_close(actual, expected, tolerance=1e-3):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)

"""A start-up check that a `Model` gives the logits of a plain forward pass.

Two sequences run in chunks, side by side, across a page boundary, on shuffled caches full of NaN.
The probe is short so as to be cheap: what only shows in a long context (windows, rope that changes
with length) has to be settled from the model's config.
"""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tokenline.contract import ModelInfo
from tokenline.errors import first_line

from .graph import Graph
from .model import PAGE_TOKENS, CacheMemory, Model, Span
from .ops import Experts

# The error allowed, as a share of the spread of the logits, by the dtype of the activations.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
# The same for kernels that round rows or keys to 8 or 16 bits. A trained model can be this touchy
# on the probe's random ids, while a fault in a kernel leaves no likeness at all.
ROUNDED_TOLERANCE = 0.25

_CHUNKS = [(PAGE_TOKENS - 5, 8, 1, 1), (3, 1, 2, 1)]  # tokens, by sequence and step
_PAGES = [(3, 0), (2,)]
_WINDOW_PAGES = [(1, 2), (0,)]
_STATES = [1, 0]


def tolerance_for(graph: Graph, dtype: torch.dtype) -> float:
    """The error allowed. It is wider with experts, where rounding can tip a tie to another."""
    tolerance = TOLERANCES[dtype]
    return min(10 * tolerance, TOLERANCES[torch.bfloat16]) if graph.all(Experts) else tolerance


def probe_ids(info: ModelInfo) -> list[list[int]]:
    """The sequences that the check runs; always the same ones for one model."""
    pick = random.Random(0)
    # The lowest and highest ids tend to be special, and some models treat those apart.
    ids = range(info.vocab_size // 8, info.vocab_size // 2 + 1)
    return [pick.choices(ids, k=min(sum(sizes), info.context_length)) for sizes in _CHUNKS]


def find_fault(
    model: Model,
    reference: Callable[[Sequence[int]], Tensor],
    tolerance: float = TOLERANCES[torch.float32],
) -> str | None:
    """Say in a few words what is wrong with `model`, or return None.

    `reference` gives the logits [len(ids), vocab] of each sequence of `probe_ids`. An
    encoder-decoder model takes the first id as its prompt. A paged model is left attached to a
    scratch pool, so the real one must be attached afterwards.
    """
    sequences = probe_ids(model.info)
    expected = torch.cat([reference(ids).float().cpu() for ids in sequences])
    try:
        actual = _run(model, sequences)
    except Exception as error:
        return f"it fails with {type(error).__name__}: {first_line(error)}"
    if actual.shape != expected.shape:
        return f"its logits have shape {list(actual.shape)}, not {list(expected.shape)}"
    # Some models rule ids out with a huge negative logit, which would drown all other errors.
    live = ~(expected < -1e4).any(0)
    actual, expected = (x[:, live] - x[:, live].mean(-1, keepdim=True) for x in (actual, expected))
    share = float((actual - expected).norm() / expected.norm().clamp(min=1e-12))
    return None if share <= tolerance else f"its logits are {share:.1%} off the plain forward pass"


def attach_scratch(model: Model, num_pages: int, num_states: int) -> CacheMemory:
    """Give a paged model small pools in which every float is NaN."""
    spec = model.cache
    shapes = [
        (num_pages, spec.page_bytes),
        (num_pages, spec.window_page_bytes),
        (num_states, spec.state_bytes),
    ]
    pools = (torch.full(shape, 0xFF, dtype=torch.uint8, device=model.device) for shape in shapes)
    model.attach(memory := CacheMemory(*pools))
    return memory


def _span(model: Model, index: int, sequence: list[int], start: int, end: int) -> Span:
    switch = model.cache.rope_switch
    return Span(
        sequence_id=index,
        token_ids=sequence[start:end],
        start=start,
        pages=_PAGES[index],
        num_logits=end - start,
        prompt_length=1,
        window_pages=_WINDOW_PAGES[index],
        state=_STATES[index],
        is_long=switch is not None and len(sequence) > switch,
    )


def _run(model: Model, sequences: list[list[int]]) -> Tensor:
    if model.paged:
        attach_scratch(model, num_pages=4, num_states=len(_STATES))
    done = [0] * len(sequences)
    rows: list[list[Tensor]] = [[] for _ in sequences]
    try:
        for sizes in zip(*_CHUNKS, strict=True):
            spans = []
            for index, size in enumerate(sizes):
                end = min(done[index] + size, len(sequences[index]))
                if end > done[index]:
                    spans.append(_span(model, index, sequences[index], done[index], end))
                    done[index] = end
            if spans:
                logits = model.forward(spans).to("cpu", copy=True)
                parts = logits.split([span.num_logits for span in spans])
                for span, part in zip(spans, parts, strict=True):
                    rows[span.sequence_id].append(part)
    finally:
        for index in range(len(sequences)):
            model.release(index)
    return torch.cat([part for parts in rows for part in parts])

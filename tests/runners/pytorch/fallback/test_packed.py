import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from runners.pytorch.model import PAGE_TOKENS, CacheMemory, Span
from tests.support.models import load_reference
from tests.support.stepping import (
    assert_close,
    attach_dirty_pool,
    plain_logprobs,
    random_ids,
    run_side_by_side,
)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(str(operation))
        return operation(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def llama(tiny, load):
    return load(tiny("llama"))


@pytest.fixture(scope="module")
def reference(tiny):
    return load_reference(tiny("llama"))


def decoding_spans(model, count):
    """The next step of `count` sequences of unlike lengths, whose prompts have been read."""
    attach_dirty_pool(model, count)
    model.forward([Span(i, random_ids(5 + i), 0, [i], 0) for i in range(count)])
    return [Span(i, [7], 5 + i, [i], 1) for i in range(count)]


def test_only_the_logits_asked_for_are_returned(llama, reference):
    first, second = random_ids(20), random_ids(10, seed=1)
    attach_dirty_pool(llama, 2)
    assert llama.forward([Span(0, first[:8], 0, [1], 0)]).shape == (0, 512)
    logits = llama.forward([Span(0, first[8:], 8, [1], 3), Span(1, second, 0, [0], 1)])
    expected = [plain_logprobs(reference, first)[-3:], plain_logprobs(reference, second)[-1:]]
    assert_close(logits.log_softmax(-1), torch.cat(expected))


def test_a_span_reads_a_page_that_a_later_span_of_the_step_fills(llama, reference):
    prefix = random_ids(PAGE_TOKENS)
    attach_dirty_pool(llama, 2)
    logits = llama.forward([Span(0, [5, 6], PAGE_TOKENS, [1, 0], 2), Span(1, prefix, 0, [1], 0)])
    assert_close(logits.log_softmax(-1), plain_logprobs(reference, [*prefix, 5, 6])[-2:])


def test_tokens_that_are_taken_back_leave_no_trace(llama, reference):
    ids = random_ids(30)
    attach_dirty_pool(llama, 2)
    llama.forward([Span(0, [*ids, 9, 9, 9, 9], 0, [0, 1], 5)])
    logits = llama.forward([Span(0, [5], 30, [0, 1], 1)])
    assert_close(logits.log_softmax(-1), plain_logprobs(reference, [*ids, 5])[-1:])


def test_pages_of_others_are_left_alone(llama):
    pool = torch.full((3, llama.cache.page_bytes + 64), 0xFF, dtype=torch.uint8)
    llama.attach(CacheMemory(pool, pool[:0], pool[:0]))
    llama.forward([Span(0, random_ids(10), 0, [1, 2], 1)])
    assert (pool[[0, 2]] == 0xFF).all()


def test_a_decode_step_takes_as_many_operations_for_many_rows_as_for_two(llama):
    def operations(count):
        spans = decoding_spans(llama, count)
        with Operations() as seen:
            llama.forward(spans)
        return seen.names

    many = operations(16)
    assert len(many) == len(operations(2))
    assert sum("scaled_dot_product" in name for name in many) == 2  # one for each layer
    # These read a value back, which on a GPU waits for it.
    waits = ("aten.item", "aten._local_scalar_dense", "aten.is_nonzero", "aten.nonzero")
    assert not [name for name in many if name.startswith(waits)]


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "bloom"])
@pytest.mark.parametrize(
    "device", [pytest.param("cuda:0", marks=needs_cuda), pytest.param("mps", marks=needs_mps)]
)
def test_a_gpu_gives_the_logprobs_of_the_cpu(tiny, load, name, device):
    model = load(tiny(name), device, dtype="float32")
    assert model.paged == (name != "bloom")
    sequences = [random_ids(175), random_ids(40, seed=1)]
    reference = load_reference(tiny(name))
    for ids, actual in zip(
        sequences, run_side_by_side(model, sequences, [[170], [33]]), strict=True
    ):
        assert_close(actual, plain_logprobs(reference, ids))


@needs_cuda
def test_a_cuda_step_uses_fused_attention_and_never_waits(tiny, load):
    model = load(tiny("llama"), "cuda:0")
    spans = decoding_spans(model, 16)
    backends = torch.nn.attention.SDPBackend
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.nn.attention.sdpa_kernel(backends.EFFICIENT_ATTENTION):
            logits = model.forward(spans)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()

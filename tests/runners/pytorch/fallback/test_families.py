"""Each architecture gives transformers' logprobs, and peft's with an adapter, on its own path."""

import pytest
import torch

from tests.support.adapters import read_adapter
from tests.support.compare import reference_logprobs
from tests.support.models import load_reference, save_adapter
from tests.support.stepping import assert_close, plain_logprobs, random_ids, run_side_by_side

PACKED = ["llama", "gpt2", "opt", "gemma2", "glm4"]
UNPACKED = ["bloom", "mpt", "mamba", "jamba"]
# The longest goes far past every window, and is cut into more than one piece of attention.
# The second's window leaves its first page while it decodes.
SEQUENCES = [random_ids(175, seed=0), random_ids(73, seed=1), random_ids(9, seed=2)]
CHUNKS = [[20, 150], [33, 36], [1, 1, 4]]


def assert_same_as_transformers(model, folder, tolerance=1e-3):
    reference = load_reference(folder)
    for ids, actual in zip(SEQUENCES, run_side_by_side(model, SEQUENCES, CHUNKS), strict=True):
        assert_close(actual, plain_logprobs(reference, ids), tolerance)


@pytest.mark.parametrize("name", [*PACKED, "gpt-oss", "llama4-chunks", "llama-dynamic-rope"])
def test_packed_families_match_transformers(tiny, load, name):
    model = load(tiny(name))
    assert model.paged
    assert_same_as_transformers(model, tiny(name))


@pytest.mark.parametrize("name", [*UNPACKED, "llama4-temperature"])
def test_other_families_match_transformers_one_sequence_at_a_time(tiny, load, name):
    model = load(tiny(name))
    assert not model.paged
    assert "a cache per sequence" in model.description
    assert_same_as_transformers(model, tiny(name))


@pytest.mark.parametrize("name", ["llama", "bloom"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.1), ("bfloat16", 0.6)]
)
def test_a_named_dtype_is_honoured(tiny, load, name, dtype, tolerance):
    model = load(tiny(name), dtype=dtype)
    assert f", {dtype}" in model.description
    in_float32 = load(tiny(name)).cache.page_bytes
    assert model.cache.page_bytes == in_float32 * getattr(torch, dtype).itemsize // 4
    assert model.paged == (name == "llama")
    assert_same_as_transformers(model, tiny(name), tolerance)


@pytest.mark.parametrize("name", [*PACKED, "bloom", "mpt"])
def test_an_adapter_matches_peft_beside_the_base_model(tiny, load, tmp_path, name):
    folder = save_adapter(tiny(name), tmp_path)
    adapter = read_adapter(folder)
    model = load(tiny(name))
    model.load_adapter(adapter)
    ids = random_ids(50)
    adapted, base = run_side_by_side(model, [ids, ids], [[30, 17], [46]], [adapter.digest, None])
    assert_close(adapted, plain_logprobs(load_reference(tiny(name), folder), ids))
    assert_close(base, plain_logprobs(load_reference(tiny(name)), ids))
    assert (adapted - base).abs().max() > 0.1


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_an_encoder_decoder_matches_transformers_and_peft(tiny, load, tmp_path, name):
    folder = save_adapter(tiny(name), tmp_path)
    adapter = read_adapter(folder)
    model = load(tiny(name))
    model.load_adapter(adapter)
    assert model.info.is_encoder_decoder
    assert not model.paged
    assert "a cache per sequence" in model.description
    prompt, output = random_ids(20), random_ids(8, seed=1)
    ids = prompt + output[:-1]
    # The second starts again after a preemption, with some of its output.
    adapted, base = run_side_by_side(model, [ids, ids], [[20], [23]], [adapter.digest, None], 20)
    assert_close(adapted, reference_logprobs(load_reference(tiny(name), folder), prompt, output))
    assert_close(base, reference_logprobs(load_reference(tiny(name)), prompt, output))
    assert (adapted - base).abs().max() > 0.1

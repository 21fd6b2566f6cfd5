"""The whole compiled model, against transformers and peft."""

import dataclasses
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from runners.pytorch.backends import cpu
from runners.pytorch.backends.cpu import formats, model, vectors
from runners.pytorch.load import load_model
from runners.pytorch.model import Span
from tests.support import models
from tests.support.adapters import read_adapter
from tests.support.families import save_family
from tests.support.stepping import attach_dirty_pool, random_ids, run_side_by_side
from tokenline.contract import RunnerConfig
from tokenline.errors import AdapterError, StartupError

ODD = {
    "vocab_size": 515,
    "hidden_size": 54,
    "intermediate_size": 77,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 22,
}
ROPE = {"rope_theta": 1000.0, "factor": 4.0}
SCALED = {**ROPE, "original_max_position_embeddings": 128}
LLAMA3 = {**SCALED, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SEQUENCES = [random_ids(length, seed) for seed, length in enumerate([290, 37, 3, 20])]
CHUNKS = [[130, 157], [31, 4], [], [20]]


def save_model(folder, family="llama", **config):
    """With its norms and biases moved: fresh ones would hide a kernel that ignored them."""
    file = models.save_tiny_model(folder, family, **{**ODD, **config}) / "model.safetensors"
    tensors = load_file(file)
    moved = {name: t + 0.2 * torch.randn_like(t) for name, t in tensors.items() if t.ndim == 1}
    save_file(tensors | moved, file, {"format": "pt"})
    return folder


def load(folder, **settings):
    return load_model(RunnerConfig(model=str(folder), device="cpu", **settings))


def compile_folder(folder, **settings):
    loaded = load(folder, **settings)
    assert loaded.description.startswith("compiled")
    return loaded


def expected_logprobs(folder, ids, adapter=None):
    return models.load_reference(folder, adapter)(torch.tensor([ids])).logits[0].log_softmax(-1)


def assert_equals_reference(compiled, folder, adapters=(None,) * 4):
    digests = [adapter and read_adapter(adapter).digest for adapter in adapters]
    results = run_side_by_side(compiled, SEQUENCES, CHUNKS, digests)
    for ids, adapter, actual in zip(SEQUENCES, adapters, results, strict=True):
        expected = expected_logprobs(folder, ids, adapter)
        torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def adapters(folder, tmp_path_factory):
    kinds = {
        "all": {"r": 5, "rank_pattern": {"up_proj": 37}, "use_rslora": True},
        "some": {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]},
        "dora": {"use_dora": True},
        "head": {"target_modules": ["q_proj", "lm_head", "embed_tokens"]},
    }
    root = tmp_path_factory.mktemp("adapters")
    return {name: models.save_adapter(folder, root / name, **kinds[name]) for name in kinds}


@pytest.fixture(scope="module")
def compiled(folder, adapters):
    loaded = compile_folder(folder)
    for name in ("all", "some"):
        loaded.load_adapter(read_adapter(adapters[name]))
    yield loaded
    loaded.close()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3}),
        ("llama", {"tie_word_embeddings": True, "dtype": torch.float16}),
        ("llama", {"rope_parameters": {**ROPE, "rope_type": "dynamic"}}),
        ("mistral", {"sliding_window": 19, "rope_parameters": {**ROPE, "rope_type": "linear"}}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
        ("qwen3", {"num_key_value_heads": 3, "rope_parameters": {**SCALED, "rope_type": "yarn"}}),
    ],
)
def test_each_family_gives_transformers_logprobs(tmp_path, family, config):
    assert_equals_reference(compile_folder(save_model(tmp_path, family, **config)), tmp_path)


@pytest.mark.parametrize(("shape", "name"), vectors.TILE_NAMES.items())
def test_each_tile_runs_a_whole_model_with_adapters(folder, adapters, monkeypatch, shape, name):
    monkeypatch.setattr(vectors, "best_tile", lambda features: shape)
    loaded = compile_folder(folder)
    chosen = [adapters["all"], adapters["head"], None, adapters["dora"]]
    for adapter in filter(None, chosen):
        loaded.load_adapter(read_adapter(adapter))
    assert name in loaded.description
    assert_equals_reference(loaded, folder, chosen)


def test_plain_adapters_give_pefts_logprobs_side_by_side(compiled, folder, adapters):
    chosen = [adapters["all"], None, adapters["some"], adapters["all"]]
    assert_equals_reference(compiled, folder, chosen)
    base = expected_logprobs(folder, SEQUENCES[2])
    assert (expected_logprobs(folder, SEQUENCES[2], adapters["some"]) - base).abs().max() > 0.01


def test_a_sequence_has_the_same_bits_alone_and_among_others(folder, adapters):
    loaded, adapter = compile_folder(folder), read_adapter(adapters["all"])
    loaded.load_adapter(adapter)
    digests = [None, adapter.digest, adapter.digest, None]
    together = run_side_by_side(loaded, SEQUENCES, CHUNKS, digests)
    for ids, digest, actual in zip(SEQUENCES, digests, together, strict=True):
        assert torch.equal(run_side_by_side(loaded, [ids], [[]], [digest])[0], actual)


def test_only_the_wanted_logits_come_back_in_span_order(folder, adapters, monkeypatch):
    monkeypatch.setattr(model, "FIRST_ROWS", 8)  # so that the buffers must grow
    monkeypatch.setattr(model, "FIRST_LOGIT_ROWS", 2)
    loaded, adapter = compile_folder(folder), read_adapter(adapters["all"])
    loaded.load_adapter(adapter)
    attach_dirty_pool(loaded, 5)
    first, second = SEQUENCES[0][:50], SEQUENCES[1]
    spans = [
        Span(0, second, 0, [3, 4], 3, adapter.digest),
        Span(1, first[32:], 32, [0, 1], 1),  # reads the page that the next span fills
        Span(2, first[:32], 0, [0], 0),
        Span(3, second[:5], 0, [2], 0, adapter.digest),
    ]
    expected = [expected_logprobs(folder, second, adapters["all"])[-3:]]
    expected.append(expected_logprobs(folder, first)[-1:])
    actual = loaded.forward(spans).log_softmax(-1)
    torch.testing.assert_close(actual, torch.cat(expected), atol=3e-4, rtol=0)
    assert loaded.forward(spans[2:]).shape == (0, 515)


@pytest.mark.parametrize("window", [None, 300])
def test_sequences_that_share_a_prefix_get_the_bits_that_they_get_alone(tmp_path, window):
    def span_on(pages, index, ids, start, wanted):
        return Span(index, ids, start, pages, wanted, window_pages=pages)

    save_model(tmp_path, "mistral", sliding_window=window, max_position_embeddings=1024)
    loaded, prefix = compile_folder(tmp_path), random_ids(544)
    attach_dirty_pool(loaded, 50)
    loaded.forward([span_on(range(17), 0, prefix, 0, 0)])
    # Pages shared, tokens of its own already run, tokens to run now, logits wanted.
    cases = [(17, 3, 1, 1), (16, 0, 2, 2), (9, 40, 1, 1), (17, 230, 3, 1), (2, 1, 1, 1)]
    spans, free = [], iter(range(17, 50))
    for seed, (shared, done, count, wanted) in enumerate(cases * 2, 1):
        own = random_ids(done + count, seed)
        pages = [*range(shared), *(next(free) for _ in range(0, len(own), 32))]
        if done:
            loaded.forward([span_on(pages, seed, own[:done], 32 * shared, 0)])
        spans.append(span_on(pages, seed, own[done:], 32 * shared + done, wanted))
    together = loaded.forward(spans).clone()
    assert together.isfinite().all()
    assert torch.equal(together, torch.cat([loaded.forward([span]).clone() for span in spans]))


def test_threads_that_come_late_do_not_disturb_a_mixture(tmp_path, monkeypatch):
    save_family(tmp_path, "mixtral")
    results = []
    for threads in (1, 9):  # more than there are cores, so some are always behind
        monkeypatch.setattr(cpu, "usable_cpus", lambda threads=threads: threads)
        results.append(run_side_by_side(compile_folder(tmp_path), SEQUENCES, CHUNKS))
    assert all(map(torch.equal, *results))


def test_an_adapter_for_another_model_is_refused(compiled, tmp_path):
    other = models.save_adapter(save_model(tmp_path / "wide", hidden_size=60), tmp_path / "lora")
    with pytest.raises(AdapterError, match="another base model"):
        compiled.load_adapter(read_adapter(other))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"token_ids": [1, 515]}, "vocabulary of 515"),
        ({"token_ids": [-1]}, "vocabulary of 515"),
        ({"token_ids": []}, "0 tokens"),
        ({"num_logits": 3}, "3 rows"),
        ({"start": -1}, "context of 512"),
        ({"start": 511, "pages": [0] * 17}, "context of 512"),
        ({"start": 31}, "1 pages cannot hold 33"),
        ({"pages": [2]}, "pool of 2"),
        ({"pages": [-1]}, "pool of 2"),
        ({"adapter": "gone"}, "gone"),
    ],
)
def test_a_bad_index_never_reaches_a_kernel(compiled, change, words):
    attach_dirty_pool(compiled, 2)
    good = Span(0, [1, 2], 0, [1], 1)
    with pytest.raises((ValueError, KeyError), match=words):
        compiled.forward([good, dataclasses.replace(good, **change)])
    assert compiled.forward([good]).isfinite().all()


def test_a_sharded_checkpoint_is_read(folder, tmp_path):
    models.load_reference(folder).save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    sharded = compile_folder(tmp_path)
    assert "bfloat16 weights" in sharded.description  # saved as float32, and no finer than before
    assert_equals_reference(sharded, folder)


def test_the_self_check_stops_a_faulty_model(folder, monkeypatch, caplog):
    pack = formats.BFLOAT16.pack
    monkeypatch.setattr(formats.BFLOAT16, "pack", lambda parts, *rest: pack(parts[::-1], *rest))
    assert load(folder).description.startswith("reference")
    assert "self-check" in caplog.text


def test_kernels_that_cannot_be_built_give_way_to_the_reference(folder, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, model.__name__, None)  # as if numba did not import
    loaded = load(folder)
    assert loaded.description.startswith("reference")
    assert "The CPU kernels failed" in caplog.text
    assert_equals_reference(loaded, folder)
    with pytest.raises(StartupError, match=r"int8 needs .* ModuleNotFoundError"):
        load(folder, quantization="int8")


def test_smollm2_loses_nothing_in_16_bits():
    folder, ids = models.hub_folder(), random_ids(40, vocab_size=49152)
    loaded = compile_folder(folder)
    assert "bfloat16 weights" in loaded.description
    (actual,) = run_side_by_side(loaded, [ids], [[37]])
    torch.testing.assert_close(actual, expected_logprobs(folder, ids), atol=5e-4, rtol=0)

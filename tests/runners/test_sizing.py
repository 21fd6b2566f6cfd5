"""The estimate of memory against real sizes, what it says, and the manual's table."""

import logging

import pytest
import torch
import transformers

from runners.pytorch import sizing
from runners.pytorch.architecture import read_architecture
from runners.pytorch.checkpoints import Checkpoint
from runners.pytorch.checkpoints.blocks import Quantized
from runners.pytorch.checkpoints.quantizing import QuantizingCheckpoint
from runners.pytorch.load import load_model
from runners.pytorch.models import build_graph
from runners.pytorch.ops import Linear
from runners.sizing import kv_bytes
from tests.support.affine import FORMS, save_affine
from tests.support.gguf_files import random_model, write_model
from tests.support.models import load_reference, save_tiny_model
from tests.support.server import ROOT
from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError
from tokenline.gguf.folder import derived_folder

GIB = 1 << 30
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
# The type, FIELDS, the size of a head, the vocabulary, and whether the head is tied.
MODELS = {
    "SmolLM2-135M": ("llama", (576, 1536, 30, 9, 3), 64, 49152, True),
    "Qwen3-0.6B": ("qwen3", (1024, 3072, 28, 16, 8), 128, 151936, True),
    "SmolLM2-1.7B": ("llama", (2048, 8192, 24, 32, 32), 64, 49152, True),
    "Llama-3.1-8B": ("llama", (4096, 14336, 32, 32, 8), 128, 128256, False),
    "Qwen3-32B": ("qwen3", (5120, 25600, 64, 64, 8), 128, 151936, False),
    "Llama-3.3-70B": ("llama", (8192, 28672, 80, 64, 8), 128, 128256, False),
}


def shaped_like(name):
    kind, sizes, head_dim, vocab_size, is_tied = MODELS[name]
    fields = dict(zip(FIELDS.split(), sizes, strict=True))
    fields |= {"head_dim": head_dim, "vocab_size": vocab_size, "tie_word_embeddings": is_tied}
    return transformers.AutoConfig.for_model(
        kind, **fields, dtype="bfloat16", max_position_embeddings=131072
    )


def table_row(name):
    architecture = shaped_like(name)
    graph = build_graph(architecture)
    weights = [sizing.graph_bytes(graph, 2, form) for form in (None, "int8", "int4")]
    layers = [op for op in graph.all(Linear) if op is not graph.head]
    adapter = 16 * 4 * sum(op.x.width + op.outputs for op in layers)
    sizes = [*weights, kv_bytes(architecture, 8192, 2), adapter]
    return f"| {name} | {' | '.join(f'{size / GIB:.2f}' for size in sizes)} |"


def test_the_manuals_table_is_the_estimators():
    table = "\n".join(map(table_row, MODELS))
    assert table in (ROOT / "docs/sizing.md").read_text(), f"it should be:\n{table}"


def weights_of(folder, **settings):
    config = RunnerConfig(model=str(folder), **{"device": "cpu"} | settings)
    architecture = read_architecture(config)
    return sizing.estimate(config, architecture, build_graph(architecture))[0].size_bytes


def held_bytes(folder, open_checkpoint):
    graph = build_graph(transformers.AutoConfig.from_pretrained(folder))
    checkpoint = open_checkpoint(folder, graph)
    names = graph.tensors.keys() - ({"lm_head.weight"} if checkpoint.is_tied else set())
    weights = map(checkpoint.stored, names)
    return sum((x.blocks if isinstance(x, Quantized) else x).nbytes for x in weights)


@pytest.mark.parametrize("is_tied", [False, True])
def test_weights_are_those_of_transformers_or_of_the_quantizer(tmp_path, monkeypatch, is_tied):
    monkeypatch.setattr("runners.pytorch.checkpoints.quantizing.cache_folder", tmp_path.joinpath)
    folder = tmp_path / "model"
    save_tiny_model(folder, dtype=torch.bfloat16, tie_word_embeddings=is_tied, **WIDE)
    count = load_reference(folder).num_parameters()
    assert weights_of(folder) == weights_of(folder, device="cuda:0") == 2 * count
    assert weights_of(folder, dtype="float32") == 4 * count
    for form in ("int8", "int4"):
        held = held_bytes(folder, lambda *both, form=form: QuantizingCheckpoint(*both, form))
        assert weights_of(folder, quantization=form) == held


def test_a_gguf_stays_small_on_a_cpu_and_is_widened_on_a_gpu(tmp_path):
    model = random_model("llama", **WIDE)
    write_model(tmp_path / "tiny.gguf", model, "Q4_0")
    folder = derived_folder([tmp_path / "tiny.gguf"], tmp_path)
    assert weights_of(folder) == pytest.approx(held_bytes(folder, Checkpoint), rel=0.05)
    assert weights_of(folder, device="cuda:0") == 2 * model.num_parameters()


def test_awq_counts_as_it_is_stored(tmp_path):
    form = next(fields for name, fields in FORMS.items() if name.startswith("awq"))
    save_affine(tmp_path, random_model("llama", **WIDE), **form)
    assert weights_of(tmp_path) == pytest.approx(held_bytes(tmp_path, Checkpoint), rel=0.25)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_keys_and_values_are_those_that_transformers_keeps(family):
    model = random_model(family)
    with torch.no_grad():
        cache = model(torch.zeros(1, 200, dtype=torch.long)).past_key_values
    layers = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    kept = sum(2 * layer.keys.numel() * 4 for layer in layers)
    assert kv_bytes(model.config, 200, 4) == pytest.approx(kept, rel=0.05)


@pytest.fixture
def machine(monkeypatch, caplog, tmp_path):
    """What is said of an 8B model on a device of that many GiB, of which `free` are free."""

    def said(total, free=None, **settings):
        memory = int((free or total) * GIB), total * GIB
        monkeypatch.setattr(sizing, "spare_ram", lambda: memory[0])
        monkeypatch.setattr(sizing, "total_ram", lambda: memory[1])
        monkeypatch.setattr("psutil.swap_memory", lambda: type("Swap", (), {"total": 0}))
        monkeypatch.setattr("torch.cuda.mem_get_info", lambda _: memory)
        config = RunnerConfig(model=str(tmp_path), **{"device": "cpu"} | settings)
        architecture = shaped_like("Llama-3.1-8B")
        caplog.clear()
        with caplog.at_level(logging.WARNING, "tokenline"):
            sizing.check_fit(config, architecture, build_graph(architecture))
        return "".join(caplog.messages)

    return said


def test_what_does_not_fit_is_named_with_its_setting(machine):
    assert machine(24, device="cuda:0") == machine(8, quantization="int4") == ""
    assert machine(8, device="auto", device_map="auto") == ""
    assert machine(24, device="cuda:0", max_model_len=65536) == (
        "There is no room for a context of 65,536 tokens in the 19.6 GiB that may be used of "
        "cuda:0 (estimated: the weights 15.0 GiB, a context of 65,536 tokens 8.0 GiB); "
        "lower TOKENLINE_MAX_MODEL_LEN."
    )
    assert "lower TOKENLINE_KV_CACHE_BYTES" in machine(24, kv_cache_bytes=16 * GIB)
    assert "lower TOKENLINE_ADAPTER_CACHE_BYTES" in machine(24, adapter_cache_bytes=16 * GIB)
    assert machine(24, adapter_cache_bytes=16 * GIB, uses_adapters=False) == ""


def test_only_weights_that_can_never_fit_are_refused(machine):
    assert "set TOKENLINE_QUANTIZATION to int8 or int4" in machine(16, free=8)
    with pytest.raises(StartupError, match="set TOKENLINE_QUANTIZATION to int8 or int4"):
        machine(12)
    with pytest.raises(StartupError, match="set TOKENLINE_DTYPE to bfloat16"):
        machine(24, device="cuda:0", dtype="float32")


def test_loading_asks_before_it_reads_a_weight(tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path)
    monkeypatch.setattr(sizing, "spare_ram", lambda: 1000)
    monkeypatch.setattr(sizing, "total_ram", lambda: 1000)
    monkeypatch.setattr("psutil.swap_memory", lambda: type("Swap", (), {"total": 0}))
    with pytest.raises(StartupError, match="no room for the weights"):
        load_model(RunnerConfig(model=str(folder), device="cpu"))

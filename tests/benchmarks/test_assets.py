import gguf
import numpy as np
import pytest
import torch

from benchmarks import to_gguf
from benchmarks.assets import ALL_LINEAR, AdapterSet
from tests.support import models

HEAD_DIM = models.TINY_SIZES["head_dim"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("assets")
    model = models.save_tiny_model(root / "model")
    tokenizer = '{"model": {"vocab": {"b": 1, "a": 0}, "merges": [["a", "b"]]}, "added_tokens": []}'
    (model / "tokenizer.json").write_text(tokenizer)
    AdapterSet(1, rank=4, modules=ALL_LINEAR).write(model, root / "adapter", seed=0)
    return model, root / "adapter"


def tensors(path):
    return {t.name: t.data.astype(np.float32) for t in gguf.GGUFReader(path).tensors}


def test_gguf_weights_with_the_adapter_are_pefts_with_rope_rows_paired(folders, tmp_path):
    model, adapter = folders
    to_gguf.write_model(model, tmp_path / "model.gguf")
    to_gguf.write_adapter(model, adapter, tmp_path / "adapter.gguf")
    base, lora = tensors(tmp_path / "model.gguf"), tensors(tmp_path / "adapter.gguf")
    alpha = gguf.GGUFReader(tmp_path / "adapter.gguf").fields["adapter.lora.alpha"].contents()
    merged = models.load_reference(model, adapter).merge_and_unload().model.layers[1].self_attn

    for letter in "qkv":
        name = f"blk.1.attn_{letter}.weight"
        change = alpha / 4 * lora[f"{name}.lora_b"] @ lora[f"{name}.lora_a"]
        expected = getattr(merged, f"{letter}_proj").weight
        if letter != "v":
            in_head = [i // 2 + i % 2 * HEAD_DIM // 2 for i in range(HEAD_DIM)]  # 0, 16, 1, 17, ...
            expected = expected.unflatten(0, (-1, HEAD_DIM))[:, in_head].flatten(0, 1)
        assert np.abs(change).max() > 1e-3
        torch.testing.assert_close(torch.tensor(base[name] + change), expected, atol=3e-4, rtol=0)

"""Small adapter folders in peft's format, written without a model, for tests that run none."""

import io
import json
import os
import tarfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from adapters.folder import read_folder

MODULE = "model.layers.0.self_attn.q_proj"
KEY = f"base_model.model.{MODULE}"
ADAPTER_BYTES = 4 * 2 * (16 + 16)  # at the default rank


def read_adapter(folder):
    return read_folder(Path(folder)).adapter


def lora_tensors(seed=0, rank=2):
    random = torch.Generator().manual_seed(seed)
    return {
        f"{KEY}.lora_A.weight": torch.randn(rank, 16, generator=random),
        f"{KEY}.lora_B.weight": torch.randn(16, rank, generator=random),
    }


def write_adapter(folder, seed=0, *, tensors=None, **config):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    fields = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"], **config}
    tensors = lora_tensors(seed, config.get("r", 2)) if tensors is None else tensors
    # A new file, so that its stamp differs however coarse the file system's clock is.
    save_file(tensors, folder / "next")
    (folder / "next").replace(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(fields, indent=2))
    return make_still(folder)


def make_still(folder):
    """As if its files had been written a minute ago, so that a watched folder is read at once."""
    for path in Path(folder).iterdir():
        os.utime(path, (time.time() - 60,) * 2)
    return folder


def truncate(path):
    path.write_bytes(path.read_bytes()[:-20])
    make_still(path.parent)


def tar_of(folder):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        tar.add(folder, ".")
    return data.getvalue()

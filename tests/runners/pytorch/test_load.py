import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from runners.pytorch.load import load_model
from tests.support.models import TINY_SIZES, load_reference, save_tiny_model
from tests.support.stepping import assert_close, plain_logprobs, random_ids, run_side_by_side
from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError

UP = "model.layers.1.mlp.up_proj.weight"
OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def edit_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def edit_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    weights[UP] = change(weights[UP].clone())
    kept = {name: weight.clone() for name, weight in weights.items() if weight is not None}
    save_file(kept, folder / "model.safetensors")


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        load_model(RunnerConfig(model=str(folder), **settings))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def assert_runs_like(model, folder):
    ids = random_ids(10)
    [actual] = run_side_by_side(model, [ids], [[8]])
    assert_close(actual, plain_logprobs(load_reference(folder), ids))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"dtype": "float8"}, "TOKENLINE_DTYPE='float8'"),
        ({"device": "tpu"}, "TOKENLINE_DEVICE='tpu'"),
        ({"device": "cuda:99"}, "TOKENLINE_DEVICE='cuda:99'"),
        ({"quantization": "awq"}, "TOKENLINE_QUANTIZATION='awq'"),
        ({"quantization": "int8", "device_map": "auto"}, "TOKENLINE_QUANTIZATION=int8"),
        ({"max_model_len": 513}, "TOKENLINE_MAX_MODEL_LEN=513"),
        ({"device": "cpu", "device_map": "auto"}, "TOKENLINE_DEVICE_MAP"),
        ({"device_map": "sideways"}, "TOKENLINE_DEVICE_MAP"),
        ({"device_map": {"lm_head": "cpu"}}, "TOKENLINE_DEVICE_MAP"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(original, settings, words):
    assert words in refusal(original, **settings)


def test_int8_is_refused_off_the_compiled_path(tmp_path):
    folder = save_tiny_model(tmp_path, "bloom")
    assert "TOKENLINE_QUANTIZATION=int8" in refusal(folder, quantization="int8")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "not a valid JSON"),
        (lambda f: edit_config(f, model_type="unheard-of"), "unheard-of"),
        (lambda f: edit_config(f, model_type="vit"), "not a text-generation model"),
        (lambda f: edit_config(f, hidden_size="wide"), "hidden_size"),
        (lambda f: (f / "model.safetensors").unlink(), "model.safetensors"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut short"), "cannot be loaded"),
        (lambda f: edit_weights(f, lambda w: None), f"{UP} is missing"),
        (lambda f: edit_weights(f, lambda w: w[:5]), f"{UP} has shape [5, 128], not [192, 128]"),
        (lambda f: edit_weights(f, lambda w: w * torch.nan), "NaN"),
    ],
)
def test_a_broken_folder_is_refused_with_the_cause(folder, damage, words):
    damage(folder)
    assert words in refusal(folder)


@pytest.mark.parametrize("family", ["bert", "mpnet", "llama"])
def test_an_embedding_model_is_named(tmp_path, family):
    config = transformers.AutoConfig.for_model(family, **TINY_SIZES)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    assert "it is an embedding model" in refusal(tmp_path)


def test_only_the_default_dtype_takes_the_compiled_path(tmp_path):
    folder = save_tiny_model(tmp_path, dtype=torch.bfloat16)
    for dtype, path in [("auto", "compiled"), ("float32", "reference")]:
        model = load_model(RunnerConfig(model=str(folder), dtype=dtype, device="cpu"))
        assert model.description.startswith(path)
        assert_runs_like(model, folder)
        model.close()


def test_a_models_own_code_runs_only_when_trusted(folder, original, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    marker = tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(folder, model_type="own", auto_map=classes, architectures=["OwnModel"])
    assert "TOKENLINE_TRUST_REMOTE_CODE" in refusal(folder)
    assert not marker.exists()
    model = load_model(RunnerConfig(model=str(folder), trust_remote_code=True))
    assert marker.exists()
    assert not model.paged
    assert_runs_like(model, original)


def test_pickled_weights_load_but_pickled_code_does_not_run(folder, original, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(load_file(original / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_runs_like(load_model(RunnerConfig(model=str(folder), dtype="float32")), original)
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Touch(), protocol=2))
    assert "more than tensors" in refusal(folder)
    assert not (tmp_path / "ran").exists()

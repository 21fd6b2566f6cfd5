"""What is read from a folder, and what is refused."""

import dataclasses
import json
import subprocess
import sys
import typing
from fractions import Fraction

import peft
import pytest
import torch

from adapters import config, folder
from adapters.folder import read_folder
from tests.support.adapters import KEY, MODULE, lora_tensors, read_adapter, truncate, write_adapter
from tests.support.models import load_reference, save_adapter, save_tiny_model
from tests.support.server import ROOT
from tokenline.errors import AdapterError

A, B = lora_tensors()
CONFIG, WEIGHTS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"


def refusal(path):
    with pytest.raises(AdapterError) as caught:
        read_adapter(path)
    assert str(path) not in caught.value.message
    assert "\n" not in caught.value.message
    return caught.value.message


def write_pickle(path, content):
    (write_adapter(path) / WEIGHTS).unlink()
    torch.save(content, path / PICKLE)
    return path


def test_each_field_of_pefts_config_is_honoured_or_has_no_effect_or_is_refused():
    classified = [*config.LoraConfig.model_fields, *config.NO_EFFECT, *config.REFUSED]
    assert sorted(classified) == sorted(field.name for field in dataclasses.fields(peft.LoraConfig))


def test_each_of_pefts_init_methods_is_known(tmp_path):
    annotation = typing.get_type_hints(peft.LoraConfig)["init_lora_weights"]
    methods = [name for part in typing.get_args(annotation) for name in typing.get_args(part)]
    assert "pissa" in methods
    for method in methods:
        try:
            read_adapter(write_adapter(tmp_path, init_lora_weights=method))
        except AdapterError as error:
            assert f"{method!r} changed the base model's weights" in error.message


def test_the_defaults_are_pefts():
    defaults = peft.LoraConfig()
    for name, field in config.LoraConfig.model_fields.items():
        if not field.is_required():
            assert (field.default or None) == (getattr(defaults, name) or None), name


def test_reading_imports_neither_peft_nor_transformers(tmp_path):
    script = (
        "import pathlib, sys, adapters.registry, adapters.folder;"
        "adapters.folder.read_folder(pathlib.Path(sys.argv[1]));"
        "assert not {'peft', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, write_adapter(tmp_path)], cwd=ROOT, check=True)


def test_the_scale_is_folded_into_b(tmp_path):
    adapter = read_adapter(write_adapter(tmp_path, r=4, lora_alpha=6, use_rslora=True))
    assert torch.equal(adapter.loras[MODULE].a, lora_tensors(rank=4)[A])
    assert torch.equal(adapter.loras[MODULE].b, lora_tensors(rank=4)[B] * 3)
    assert (adapter.rank, adapter.extras) == (4, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding):
    digest = read_adapter(write_adapter(tmp_path)).digest
    text = json.dumps(json.loads((tmp_path / CONFIG).read_text()), indent=8, sort_keys=True)
    (tmp_path / CONFIG).write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert read_adapter(tmp_path).digest == digest


@pytest.mark.parametrize(
    "fields",
    [
        {"enable_lora": None, "merge_weights": False, "inference_mode": True},
        {"peft_version": "9.0.0", "use_next_idea": False, "next_config": {"depth": 2}},
        {"rank_pattern": None, "layer_replication": None, "target_parameters": []},
        {"peft_type": "lora", "lora_dropout": 0.1, "base_model_name_or_path": "/elsewhere"},
    ],
)
def test_keys_from_an_older_or_newer_peft_change_nothing(tmp_path, fields):
    digest = read_adapter(write_adapter(tmp_path)).digest
    assert read_adapter(write_adapter(tmp_path, **fields)).digest == digest


def test_the_digest_changes_with_the_weights_the_scale_the_targets_and_the_template(tmp_path):
    changes = [{}, {"seed": 1}, {"lora_alpha": 5}, {"target_modules": ["q_proj", "v_proj"]}]
    digests = {read_adapter(write_adapter(tmp_path, **change)).digest for change in changes}
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert len({*digests, read_adapter(tmp_path).digest}) == 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_both_file_formats_read_the_same_in_each_precision(tmp_path, dtype):
    tensors = {key: tensor.to(dtype) for key, tensor in lora_tensors().items()}
    safe = read_adapter(write_adapter(tmp_path / "safe", tensors=tensors))
    assert torch.equal(safe.loras[MODULE].a, tensors[A].float())
    assert torch.equal(safe.loras[MODULE].b, tensors[B].float() * 2)
    assert read_adapter(write_pickle(tmp_path / "bin", tensors)).digest == safe.digest


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pissa_is_refused_until_it_is_converted_as_the_message_says(tmp_path):
    base = save_tiny_model(tmp_path / "base")
    save_adapter(base, tmp_path / "raw", init_lora_weights="pissa")
    assert "path_initial_model_for_weight_conversion" in refusal(tmp_path / "raw")
    options = peft.LoraConfig(init_lora_weights="pissa", target_modules=["q_proj"])
    model = peft.get_peft_model(load_reference(base), options)
    options.init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    options.init_lora_weights = "pissa"
    model.save_pretrained(
        tmp_path / "converted", path_initial_model_for_weight_conversion=tmp_path / "initial"
    )
    assert read_adapter(tmp_path / "converted").rank == 16


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"peft_type": "ADALORA"}, "peft_type is 'ADALORA'"),
        ({"peft_type": None}, "has no peft_type"),
        ({"peft_type": None, "lora_parameters": {"rank": 8, "scale": 20.0}}, "saved by mlx-lm"),
        ({"lora_alpha": 1e30}, "would overflow"),
        *(({name: [1]}, f"sets {name}") for name in config.REFUSED),
        *(
            ({"init_lora_weights": name}, "changed the base model's weights")
            for name in ["pissa_niter_4", "OLoRA", "loftq", "corda", "astra", "lora_ga"]
        ),
        ({"init_lora_weights": "next"}, "'next' is not known"),
        ({"r": 0}, "r=0"),
        ({"r": 4}, "rank 4, but its tensors are (2, 16), (16, 2)"),
        ({"lora_alpha": "big"}, "lora_alpha='big'"),
        ({"lora_alpha": float("nan")}, "lora_alpha=nan"),
        ({"lora_alpha": 1e60}, "NaN or infinite"),
        ({"bias": "some"}, "bias='some'"),
        ({"target_modules": "(q_proj"}, "not a regular expression"),
        ({"rank_pattern": {"*": 2}}, "not a regular expression"),
        ({"alpha_pattern": {"(?i)q_proj": 2}}, "pattern that cannot be used"),
        ({"target_modules": ["proj"]}, "which its config does not target"),
        ({"layers_to_transform": [1]}, "which its config does not target"),
        ({"target_parameters": ["experts.down_proj_bias"]}, "has 'experts.down_proj_bias', and"),
        ({"use_dora": True}, "calls for lora_A, lora_B, lora_magnitude_vector"),
        ({"lora_bias": True}, "calls for lora_A, lora_B, lora_B.bias"),
        ({"trainable_token_indices": [3]}, "no rows for them"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, fields, cause):
    assert cause in refusal(write_adapter(tmp_path, tensors=lora_tensors(), **fields))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({A: torch.full((2, 16), torch.nan)}, "lora_A.weight' hold NaN"),
        ({B: torch.full((16, 2), torch.inf).bfloat16()}, "lora_B.weight' hold NaN or infinite"),
        ({A: torch.ones(2, 16, dtype=torch.int8)}, "not float32, float16 or bfloat16"),
        ({A: torch.ones(2, 16, 1)}, "not those of a linear or embedding layer"),
        ({B: None}, "but its weights have lora_A"),
        ({A: None, B: None}, "no LoRA tensors"),
        ({f"{KEY}.lora_magnitude_vector": torch.ones(16)}, "have lora_A, lora_B, lora_magnitude"),
        ({f"{KEY}.lora_next.weight": torch.ones(2)}, "unknown kind of LoRA"),
        ({"unet.lora_A.weight": torch.ones(2)}, "does not start with 'base_model.model.'"),
    ],
)
def test_tensors_that_cannot_be_honoured_are_refused(tmp_path, change, cause):
    tensors = {key: value for key, value in (lora_tensors() | change).items() if value is not None}
    assert cause in refusal(write_adapter(tmp_path / "safe", tensors=tensors))
    assert cause in refusal(write_pickle(tmp_path / "bin", tensors))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        (CONFIG, None, "has no adapter_config.json"),
        (CONFIG, b"", "not valid JSON"),
        (CONFIG, b"\xff\x00\x80", "not valid JSON"),
        pytest.param(CONFIG, b"[" * 100_000, "not valid JSON", id="deep"),
        (CONFIG, b"[]", "not a JSON object"),
        (WEIGHTS, None, "has no adapter_model.safetensors or adapter_model.bin"),
        (WEIGHTS, b"", "truncated or damaged"),
        (WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("tokenizer.json", b'{"model": {', "tokenizer.json is not valid JSON"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, name, data, cause):
    path = write_adapter(tmp_path) / name
    if data is None:
        path.unlink()
    else:
        path.write_bytes(data)
    assert cause in refusal(tmp_path)


def test_weights_cut_anywhere_are_refused(tmp_path):
    whole = (write_adapter(tmp_path) / WEIGHTS).read_bytes()
    for length in range(len(whole)):
        (tmp_path / WEIGHTS).write_bytes(whole[:length])
        assert "truncated" in refusal(tmp_path)
    truncate(write_pickle(tmp_path, lora_tensors()) / PICKLE)
    assert "truncated" in refusal(tmp_path)


@pytest.mark.parametrize("content", [{A: Fraction(1, 2)}, {A: 3}, [torch.ones(1)]])
def test_a_pickle_may_hold_only_named_tensors(tmp_path, content):
    assert "tensor" in refusal(write_pickle(tmp_path, content))


def test_a_folder_that_changes_during_the_read_is_refused(tmp_path, monkeypatch):
    write_adapter(tmp_path)

    def write_after_the_config_is_read(*sizes):
        write_adapter(tmp_path, seed=1, lora_alpha=32)

    monkeypatch.setattr(folder, "check_size", write_after_the_config_is_read)
    with pytest.raises(AdapterError, match="changed while they were being read"):
        folder.read_folder(tmp_path, max_bytes=1 << 20)


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    (write_adapter(tmp_path) / WEIGHTS).write_bytes(bytes(2000))
    with pytest.raises(AdapterError, match=r"needs 2000 bytes, .*ADAPTER_CACHE_BYTES is 1000"):
        read_folder(tmp_path, max_bytes=1000)


@pytest.mark.parametrize(
    ("fields", "module"),
    [
        ({"target_modules": ["q_proj", "v_proj"]}, "model.layers.0.self_attn.v_proj"),
        ({"target_modules": "all-linear"}, "model.layers.1.self_attn.q_proj"),
        ({"modules_to_save": ["lm_head", "score"]}, "lm_head"),
    ],
)
def test_a_module_that_the_config_names_must_have_tensors(tmp_path, fields, module):
    adapter = read_adapter(write_adapter(tmp_path, **fields))
    adapter.check_fit({MODULE: (16, 16)})
    with pytest.raises(AdapterError, match=f"targets {module}, but"):
        adapter.check_fit({MODULE: (16, 16), module: (16, 16)})


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("adapters.safetensors", "mlx-lm"),
        ("pytorch_lora_weights.safetensors", "diffusers"),
        ("config.json", "a whole model"),
        ("voice-f16.gguf", "GGUF"),
    ],
)
def test_a_folder_that_holds_something_else_is_named(tmp_path, file, kind):
    (tmp_path / file).touch()
    assert kind in refusal(tmp_path)

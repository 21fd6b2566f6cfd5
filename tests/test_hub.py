import huggingface_hub
import pytest
import transformers

from adapters.sources import fetch
from tests.support.hub import TOKEN, serve_hub
from tests.support.models import SMOL, hub_folder
from tokenline.errors import AdapterError, StartupError
from tokenline.hub import model_files, model_folder

CONFIG = {"config.json": {"architectures": ["LlamaForCausalLM"]}}
MODEL = CONFIG | {"model.safetensors": b"main"}


@pytest.fixture
def hub(tmp_path):
    with serve_hub(tmp_path / "cache") as running:
        yield running


def index(*shards):
    return {"weight_map": {f"layer{i}": shard for i, shard in enumerate(shards)}}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    text = (hub_folder() / "config.json").read_text()
    (tmp_path / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    folder = model_folder(str(tmp_path))
    assert transformers.AutoConfig.from_pretrained(folder).hidden_size == 576
    assert (folder / "model.safetensors").read_bytes() == b"weights"


def test_a_downloaded_model_is_found_with_no_network(monkeypatch):
    expected = hub_folder().resolve()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert model_folder(SMOL) == expected
    with pytest.raises(
        StartupError, match="'nobody/nothing' is not a folder, and did not download"
    ):
        model_folder("nobody/nothing")


def test_an_adapter_given_as_the_model_is_recognised(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(StartupError, match="it is an adapter"):
        model_folder(str(tmp_path))


@pytest.mark.parametrize(
    ("own", "others"),
    [
        (
            {"model.safetensors": b"1", "tokenizer.json": {}, "vocab[1].txt": b"2"},
            ["checkpoint-5/model.safetensors", "checkpoint-5/config.json", "pytorch_model.bin"],
        ),
        (
            {"pytorch_model.bin": b"1", "additional_chat_templates/tools.jinja": b"2"},
            ["fp16/model.safetensors", "onnx/config.json", "training_args.bin"],
        ),
        (
            {"pytorch_model.bin": b"1", "layers/__init__.py": b"", "layers/rope.py": b"2"},
            ["adapter_model.safetensors", "runs/train.py"],
        ),
        (
            {"model.safetensors.index.json": index("a.safetensors", "parts/b.safetensors")}
            | {"a.safetensors": b"1", "parts/b.safetensors": b"2"},
            ["consolidated.safetensors", "model-00001-of-00009.safetensors", "original/a.pth"],
        ),
        (
            {"model.safetensors.index.json": index("gone.safetensors")}
            | {"pytorch_model.bin.index.json": index("one.bin"), "one.bin": b"1"},
            ["optimizer.bin"],
        ),
        ({"gptq-4bit.safetensors": b"1"}, ["consolidated.safetensors", "old/model.safetensors"]),
    ],
)
def test_only_the_models_own_files_are_fetched_and_stored(hub, tmp_path, own, others):
    hub.push("team/model", CONFIG | own | dict.fromkeys(others, b"other"))
    model_folder("team/model")
    assert hub.fetched == {"config.json", *own}

    clone = tmp_path / "clone"
    for name, data in hub.repos["team/model"]["main"][1].items():
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        (clone / name).write_bytes(data)
    assert sorted(model_files(clone)) == sorted(["config.json", *own])


def test_a_revision_is_a_branch_a_pull_request_or_a_commit_also_with_no_network(hub, monkeypatch):
    hub.push("team/model", MODEL)
    hub.push("team/model", CONFIG | {"pytorch_model.bin": b"pull"}, "refs/pr/1")
    commit = hub.push("team/model", CONFIG | {"model.safetensors": b"v2"}, "v2")
    with pytest.raises(StartupError, match="no such revision"):
        model_folder("team/model@v3")
    expected = {"": b"main", "@v2": b"v2", f"@{commit}": b"v2", "@refs/pr/1": b"pull"}
    for is_offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
        for revision, weights in expected.items():
            [file] = model_folder(f"team/model{revision}").glob("*model.*")
            assert file.read_bytes() == weights


@pytest.mark.parametrize("get", [model_folder, fetch])
def test_a_gated_or_private_repository_is_said_to_need_a_token(hub, monkeypatch, get):
    files = MODEL if get is model_folder else {"adapter_model.safetensors": b"1"}
    hub.push("team/gated", files)
    hub.gated.add("team/gated")
    with pytest.raises((StartupError, AdapterError), match=r"is gated: .* HF_TOKEN"):
        get("team/gated")
    with pytest.raises((StartupError, AdapterError), match=r"private and needs HF_TOKEN"):
        get("team/private")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert {path.name for path in get("team/gated").iterdir()} == files.keys()


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        (
            MODEL | {"modules.json": [{"type": "sentence_transformers.models.Pooling"}]},
            "an embedding model",
        ),
        (MODEL | {"config.json": {"architectures": ["BertForMaskedLM"]}}, "masked language model"),
        (MODEL | {"config.json": {"architectures": ["Qwen3ForSequenceClassification"]}}, "rerank"),
        (MODEL | {"config.json": {"quantization": {"bits": 4, "group_size": 64}}}, "MLX"),
        (CONFIG | {"onnx/model.onnx": b"1"}, "ONNX"),
        ({"model_index.json": {}, "unet/model.safetensors": b"1"}, "diffusers"),
        (
            CONFIG
            | {"adapter_config.json": {"base_model_name_or_path": "team/base"}}
            | {"adapter_model.safetensors": b"1"},
            "an adapter; serve its base model, team/base",
        ),
        (CONFIG | {"checkpoint-5/model.safetensors": b"1"}, r"no \*\.safetensors"),
    ],
)
def test_what_is_no_language_model_is_named_before_its_weights_are_fetched(hub, files, kind):
    hub.push("team/other", files)
    with pytest.raises(StartupError, match=kind):
        model_folder("team/other")
    assert all(name.endswith(".json") for name in hub.fetched)

"""From `MODEL` to the folder that stands for a GGUF, or to the one line that says why not."""

import json
import random
import shutil
import struct

import huggingface_hub
import pytest
import torch

from tests.support.fake import serve_fake
from tests.support.gguf_files import write_gguf, write_model
from tests.support.hub import serve_hub
from tokenline.errors import StartupError
from tokenline.hub import model_files, model_folder
from tokenline.layout import choose_backend
from tokenline.settings import read_settings


def weights(source):
    return [name for name in model_files(model_folder(str(source))) if ".json" not in name]


def refusal(source):
    with pytest.raises(StartupError, match="cannot be served") as caught:
        model_folder(str(source))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def parts(llama, tmp_path):
    (tmp_path / "split").mkdir()
    write_model(tmp_path / "split/big-Q8_0.gguf", llama, split_max_tensors=13)
    return sorted((tmp_path / "split").iterdir())


@pytest.fixture
def hub(file, parts, tmp_path):
    names = ["m-Q4_0", "m-Q4_0_4_4", "m-Q4_K_M", "m-UD-Q4_K_M", "m-UD-Q2_K_XL", "m-BF16", "m.f16"]
    files = {f"{name}.gguf": file.read_bytes() for name in [*names, "mmproj-F16"]}
    files |= {f"Q8_0/{part.name}": part.read_bytes() for part in parts}
    with serve_hub(tmp_path / "cache") as running:
        running.push("owner/repo", files | {"config.json": {"model_type": "llama"}})
        running.push("owner/repo", {"old-Q4_0.gguf": file.read_bytes()}, "v1")
        yield running


def test_the_folder_is_kept_until_the_file_changes(llama, file):
    folder = model_folder(str(file))
    made = (folder / "tokenizer.json").stat().st_ino
    assert model_folder(str(file)) == model_folder(str(folder)) == model_folder(str(file.parent))
    assert (folder / "tokenizer.json").stat().st_ino == made
    write_model(file, llama, metadata={"llama.context_length": 99})
    config = json.loads((model_folder(str(file)) / "config.json").read_text())
    assert config["max_position_embeddings"] == 99


def test_a_cache_that_cannot_be_written_is_done_without(file, monkeypatch):
    monkeypatch.setattr("tokenline.hub.cached_assets_path", lambda *_: (file / "cache").mkdir())
    assert weights(file) == ["model.gguf"]


def test_a_copy_of_the_model_files_stands_alone(file, tmp_path):
    folder, copy = model_folder(str(file)), tmp_path / "copy"
    copy.mkdir()
    for name in model_files(folder):
        shutil.copyfile(folder / name, copy / name)
    file.unlink()
    assert model_folder(str(copy)) == copy
    assert sorted(x.name for x in copy.iterdir()) == sorted(x.name for x in folder.iterdir())


def test_a_split_gguf_is_found_by_any_part_or_its_folder(parts):
    names = [part.name for part in parts]
    assert len(names) == 3
    for source in (*parts, parts[0].parent, f"{parts[0].parents[1]}:q8_0"):
        assert weights(source) == names


def test_a_missing_or_misplaced_part_is_named(parts):
    first, second, third = parts
    shutil.copyfile(third, second)
    assert f"{second.name} is not part 2 of 3" in refusal(first)
    second.unlink()
    assert f"it has 3 parts, and {second.name} is missing" in refusal(third)
    assert "is not part 1 of 1" in refusal(first.rename(first.with_name("renamed.gguf")))


@pytest.mark.parametrize(
    ("ending", "name"),
    [
        (":Q4_0", "m-Q4_0.gguf"),
        (":q4_k_m", "m-Q4_K_M.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        (":F16", "m.f16.gguf"),
        (":m-BF16.gguf", "m-BF16.gguf"),
        (":Q4_0@v1", "old-Q4_0.gguf"),
        ("@v1:Q4_0", "old-Q4_0.gguf"),
        ("@v1", "old-Q4_0.gguf"),
    ],
)
def test_only_the_named_file_is_fetched_and_it_then_serves_offline(hub, monkeypatch, ending, name):
    assert weights(f"owner/repo{ending}") == [name]
    assert hub.fetched == {name}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert weights(f"owner/repo{ending}") == [name]


def test_all_parts_are_fetched(hub, parts):
    assert weights("owner/repo:Q8_0") == [part.name for part in parts]
    assert hub.fetched == {f"Q8_0/{part.name}" for part in parts}


def test_a_repository_of_several_lists_them_and_fetches_none(hub):
    choices = ":Q8_0, :BF16, :Q4_0, :Q4_0_4_4, :Q4_K_M, :UD-Q2_K_XL, :UD-Q4_K_M, :f16"
    assert f"8 GGUF models; add one of {choices} to" in refusal("owner/repo")
    assert f"no GGUF named 'Q4_K', but {choices}" in refusal("owner/repo:Q4_K")
    assert hub.fetched == {"config.json"}


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"<html>Not found</html>", "is not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda data: data[:1000], "ends inside its header"),
        (lambda data: data[:-100], "is cut short: it has"),
        (lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "version 1"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "claims .* tensors"),
        (lambda data: data[:16] + struct.pack("<Q", 2**40) + data[24:], "claims .* keys"),
        (lambda data: data[:24] + struct.pack("<Q", 2**50) + data[32:], "claims a header"),
    ],
)
def test_a_damaged_file_is_refused(file, damage, reason):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(StartupError, match=f"model.gguf.*{reason}"):
        model_folder(str(file))


def test_no_wrong_byte_in_a_header_gives_another_kind_of_error(file):
    data, pick, refused = file.read_bytes(), random.Random(0), 0
    end = data.rindex(b"output.weight") + 50
    for _ in range(150):
        at = pick.choice([pick.randrange(900), pick.randrange(end - 2400, end)])
        file.write_bytes(data[:at] + pick.randbytes(1) + data[at + 1 :])
        try:
            model_folder(str(file))
        except StartupError:
            refused += 1
    assert refused > 75


@pytest.mark.parametrize(
    ("architecture", "metadata", "reason"),
    [
        ("clip", {}, "a projector for images or sound"),
        ("llama", {"general.type": "adapter"}, "it is an adapter"),
        ("qwen3", {"qwen3.pooling_type": 3}, "an embedding model"),
        ("mamba", {}, "its architecture is 'mamba', and tokenline reads GGUF files of gemma3, "),
    ],
)
def test_another_kind_of_file_is_named(architecture, metadata, reason, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", architecture, metadata, {"x": torch.ones(1)})
    assert reason in refusal(path)


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"llama.block_count": 2**24}, "it claims 16,777,216 layers"),
        ({"llama.block_count": 1}, "and only 1 layers"),
        ({"llama.attention.key_length": 2**30}, "key_length is 1,073,741,824"),
        ({"llama.attention.head_count": 0}, "head_count is 0"),
        ({"llama.embedding_length": None}, "no llama.embedding_length"),
        ({"llama.context_length": "long"}, "of the type str, not int"),
        ({"tokenizer.ggml.pre": "new"}, "pre-tokenizer, 'new', is not one"),
        ({"tokenizer.ggml.model": "rwkv"}, "tokenizer is of the kind 'rwkv'"),
        ({"tokenizer.ggml.merges": ["x y"]}, "merges to 'xy', which is no token"),
    ],
)
def test_metadata_that_cannot_be_served_is_named(metadata, reason, llama, tmp_path):
    assert reason in refusal(write_model(tmp_path / "a.gguf", llama, metadata=metadata))


def test_vllm_is_not_picked_and_is_refused(file, monkeypatch):
    folder = model_folder(str(file))
    monkeypatch.setattr("tokenline.layout.importlib.util.find_spec", lambda name: object())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert choose_backend(read_settings(backend="auto")) == "vllm"
    assert choose_backend(read_settings(backend="auto"), folder) == "pytorch"
    with pytest.raises(StartupError, match="vllm cannot serve a GGUF"):
        choose_backend(read_settings(backend="vllm"), folder)


def test_openllms_client_is_told_the_backend_that_serves_it(file, monkeypatch):
    with serve_fake(model=str(file), backend="auto") as server:
        monkeypatch.setattr("tokenline.layout.importlib.util.find_spec", lambda name: object())
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        assert server.post("/v1/metadata", {}).json()["backend"] == "pt"
        monkeypatch.undo()

import huggingface_hub
import pytest
import transformers

from tests.support.models import SMOL, hub_folder
from tokenline.errors import StartupError
from tokenline.hub import model_folder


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

import pytest

from tests.support.gguf_files import random_model, write_model


@pytest.fixture(scope="session")
def llama():
    """Its rows are whole blocks."""
    return random_model("llama", hidden_size=96, intermediate_size=64, head_dim=16)


@pytest.fixture
def file(llama, tmp_path):
    return write_model(tmp_path / "model.gguf", llama)

import importlib.util
import subprocess
import sys

import pytest

from tests.support.models import load_tokenizer, save_tiny_model
from tests.support.server import ROOT, serve


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), tokenizer=load_tokenizer())


def failed_start(**settings):
    """The one line of ours that a failed start leaves."""
    with serve(wait=False, **settings) as server:
        assert server.process.wait(300) != 0
        log = server.log
    assert "Traceback" not in log
    [line] = [line for line in log.splitlines() if line.startswith("tokenline cannot start")]
    return line


def test_the_supervisor_imports_no_model_code():
    code = "import sys, service; print({'torch', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_a_bad_setting_stops_the_start():
    assert "TOKENLINE_MAX_NUM_SEQS='many'" in failed_start(max_num_seqs="many")


def test_a_missing_model_stops_the_start():
    assert "'./absent' is not a folder" in failed_start(model="./absent")


@pytest.mark.skipif(bool(importlib.util.find_spec("vllm")), reason="vLLM is installed")
def test_choosing_vllm_without_it_says_how_to_install_it():
    assert "pip install" in failed_start(backend="vllm")


def test_an_adapter_for_another_model_stops_the_start(tiny, smol_adapters):
    line = failed_start(model=tiny, dtype="float32", adapters=f"odd={smol_adapters['first']}")
    assert "odd" in line
    assert "q_proj" in line or "down_proj" in line

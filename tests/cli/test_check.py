"""`tokenline check` passes sound models and adapters, and fails a runner that is really wrong."""

import dataclasses
import math
import re

import pytest
import torch
import transformers
from typer.testing import CliRunner

from runners.pytorch.backends.reference import ReferenceModel
from tests.support.families import save_family
from tests.support.lora import train
from tests.support.models import load_tokenizer, save_adapter, save_tiny_model
from tests.support.multimodal import respell, save_multimodal, train_whole
from tokenline.check.compare import BITS_4, compare
from tokenline.cli import app
from tokenline.contract import Logprobs


@pytest.fixture(scope="module")
def tokenizer():
    """Of 400 ids, so that the models stay tiny."""
    return load_tokenizer().train_new_from_iterator(["the day of the baker"], 400)


@pytest.fixture(scope="module")
def llama(tmp_path_factory, tokenizer):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), tokenizer=tokenizer)


def check(model, *flags):
    arguments = ["check", model, "--backend", "pytorch", "--prompt-tokens", 170, *flags]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def verdicts(result):
    return re.findall(r" (ok|MISMATCH)$", result.stdout, re.MULTILINE)


def test_a_model_and_its_adapters_pass_on_the_kernels(llama, tmp_path):
    dora = save_adapter(llama, tmp_path / "dora", use_dora=True)
    train(llama, tmp_path / "wide", 1, vocab_size=420, save_embedding_layers=True)
    result = check(llama, "--adapter", dora, "--adapter", f"wide={tmp_path / 'wide'}")
    assert (result.exit_code, verdicts(result)) == (0, ["ok"] * 3), result.output
    assert re.search(r"^path +compiled model", result.stdout, re.MULTILINE)
    assert "tolerance  for float32" in result.stdout
    assert re.search(r"^adapter wide +144 .* 160 ", result.stdout, re.MULTILINE)


def test_a_runner_that_drops_an_adapter_fails_for_that_adapter(llama, tmp_path, monkeypatch):
    forward = ReferenceModel.forward

    def without_adapters(self, spans):
        return forward(self, [dataclasses.replace(span, adapter=None) for span in spans])

    monkeypatch.setattr(ReferenceModel, "forward", without_adapters)
    adapter = save_adapter(llama, tmp_path, spread=0.002)
    result = check(llama, "--dtype", "float32", "--adapter", f"faint={adapter}")
    assert (result.exit_code, verdicts(result)) == (1, ["ok", "MISMATCH"])
    assert result.stderr.endswith("does not match transformers for adapter faint\n")


def test_an_image_and_text_model_passes_with_adapters_in_either_spelling(tmp_path, tokenizer):
    model = save_multimodal(tmp_path / "model", "mistral3", tokenizer)
    train_whole(model, tmp_path / "whole")
    respell(tmp_path / "whole", tmp_path / "text", {"model.language_model.": "model."})
    adapters = "--adapter", tmp_path / "whole", "--adapter", tmp_path / "text"
    result = check(model, "--dtype", "float32", *adapters)
    assert (result.exit_code, verdicts(result)) == (0, ["ok"] * 3), result.output


def test_an_encoder_decoder_model_passes(tmp_path, tokenizer):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    result = check(tmp_path, "--dtype", "float32")
    assert (result.exit_code, verdicts(result)) == (0, ["ok"]), result.output


def test_a_reply_that_crosses_longropes_switch_passes(tmp_path, tokenizer):
    model = save_family(tmp_path, "phi4", tokenizer=tokenizer)
    result = check(model, "--dtype", "float32", "--prompt-tokens", 85)
    assert (result.exit_code, verdicts(result)) == (0, ["ok"]), result.output


@pytest.mark.parametrize(
    "flags", [["--dtype", "float8"], ["--adapter", "./none"], ["--max-model-len", "x"]], ids=str
)
def test_a_failure_is_one_line(llama, flags):
    result = check(llama, *flags)
    assert result.exit_code == 1 and re.fullmatch(r"tokenline: TOKENLINE_.*\n", result.stderr)


def test_the_figures_are_those_of_their_definitions_and_a_nan_never_passes():
    expected = torch.tensor([[0.5, 0.25, 0.125, 0.125]] * 2).log()
    tops = [(0, 0.5), (1, 0.25)], [(1, 0.5), (0, 0.25)]
    actual = [Logprobs(0, [(token, math.log(p)) for token, p in top]) for top in tops]
    agreement = compare(actual, expected)
    figures = agreement.divergence, agreement.gap, agreement.top_1
    assert figures == pytest.approx((math.log(2) / 8, math.log(2), 0.5), abs=1e-6)
    assert not compare(actual, expected * math.nan).is_within(BITS_4)

"""The text of a multimodal checkpoint is served, with adapters saved under any of its names."""

import pytest

from adapters.blend import blend
from adapters.folder import read_folder
from tests.support.adapters import read_adapter
from tests.support.lora import QV, Case, assert_equal_together, load_served, train
from tests.support.models import save_adapter, save_tiny_model
from tests.support.multimodal import FAMILIES, load_whole, respell, save_multimodal, train_whole
from tokenline.errors import AdapterError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NOW = "model.language_model."
TEXT_CLASS = {NOW: "model.", "lm_head.": "lm_head."}
# Before transformers 4.52.
OLD_LLAVA = {NOW: "language_model.model.", "lm_head.": "language_model.lm_head.", "model.": ""}
OLD_QWEN = {NOW: "model.", "model.visual.": "visual.", "lm_head.": "lm_head."}
SPELLINGS = {
    "mistral3": [TEXT_CLASS, OLD_LLAVA],
    "gemma3": [TEXT_CLASS, OLD_LLAVA],
    "llama4": [{"language_model.": ""}],
    "smolvlm": [{"model.text_model.": "model.", "lm_head.": "lm_head."}],
    "qwen2_5_vl": [OLD_QWEN],
    "qwen3_vl": [TEXT_CLASS],
    "qwen3_5": [TEXT_CLASS],
}


def case_of(name, digest, reference):
    reference.config.vocab_size = reference.config.text_config.vocab_size
    return Case.of(name, digest, reference)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_base_and_each_spelling_of_an_adapter_give_the_whole_models_logits(tmp_path, family):
    base = save_multimodal(tmp_path / "base", family)
    targets = [*QV, "down_proj", "in_proj_qkv", "in_proj_b", "qkv", "linear_1"]
    saved = ["input_layernorm", "lm_head"]
    reference = train_whole(base, tmp_path / "whole", target_modules=targets, modules_to_save=saved)
    folders = [tmp_path / "whole"]
    for number, prefixes in enumerate(SPELLINGS[family]):
        folders.append(respell(folders[0], tmp_path / f"spelling{number}", prefixes))

    model, cases = load_served(base), [case_of("the base", None, load_whole(base))]
    for folder in folders:
        adapter = read_adapter(folder)
        model.load_adapter(adapter)
        cases.append(case_of(folder.name, adapter.digest, reference))
    assert_equal_together(model, cases)


def test_two_spellings_of_an_adapter_blend_into_that_adapter(tmp_path):
    base = save_multimodal(tmp_path / "base", "qwen3_5")
    reference = train_whole(base, tmp_path / "a")
    respell(tmp_path / "a", tmp_path / "b", TEXT_CLASS)
    adapter = blend({x: read_folder(tmp_path / x) for x in "ab"}, {"a": 0.3, "b": 0.7}).adapter
    model = load_served(base)
    model.load_adapter(adapter)
    assert_equal_together(model, [case_of("the blend", adapter.digest, reference)])


@pytest.mark.parametrize(
    ("layers", "cause"),
    [(1, r"targets model\.language_model\.layers\.1\."), (3, r"layers\.2\..* match no linear")],
)
def test_another_spelling_does_not_let_a_misfit_through(tmp_path, layers, cause):
    other = save_tiny_model(tmp_path / "other", "mistral", num_hidden_layers=layers)
    adapter = read_adapter(save_adapter(other, tmp_path / "adapter", target_modules=QV))
    with pytest.raises(AdapterError, match=cause):
        load_served(save_multimodal(tmp_path / "base", "mistral3")).load_adapter(adapter)


def test_an_adapter_from_before_transformers_renamed_a_module_loads(tmp_path):
    config = {"layers_block_type": ["attention", "mlp"]}
    base = save_tiny_model(tmp_path / "base", "nemotron_h", **config)
    reference = train(base, tmp_path / "new", 0, target_modules=QV)
    adapter = read_adapter(respell(tmp_path / "new", tmp_path / "old", {"model.": "backbone."}))
    model = load_served(base)
    model.load_adapter(adapter)
    assert_equal_together(model, [Case.of("old", adapter.digest, reference)])

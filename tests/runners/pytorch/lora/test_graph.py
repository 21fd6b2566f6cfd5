"""Adapters that peft saved give peft's logits on both back ends, alone and side by side."""

import pytest

from tests.runners.pytorch.lora.kinds import FEW_KINDS, LLAMA_KINDS, TIED_KINDS, UNTIED_KINDS
from tests.support.families import save_family
from tests.support.lora import BIASED, QV, assert_kinds_equal, load_on_graph, save_base, train_kinds

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PATHS = ["compiled", "reference"]
NORMS = ["norm", "q_norm", "input_layernorm", "post_feedforward_layernorm", "embedding_norm"]
COMMON = {
    "all-linear": {},
    "DoRA": {"use_dora": True},
    "norms and tokens": {"modules_to_save": NORMS, "trainable_token_indices": [9, 7]},
}
ENDS = {name: LLAMA_KINDS[name] for name in ["DoRA on the ends", "added and saved"]}
TABLES = ["embed_tokens", "embed_tokens_per_layer"]
FAMILY_KINDS = {
    "qwen3_5": COMMON | {"recurrent": {"target_modules": r".*\.in_proj_\w+"}},
    "gemma3": COMMON | ENDS,
    "gemma4": COMMON
    | {
        "tables": {"target_modules": TABLES},
        "saved tables": {"target_modules": QV, "modules_to_save": TABLES},
    },
    "phi3": COMMON,
    "lfm2": COMMON,
    "granite": ENDS,
}


@pytest.mark.parametrize(("is_tied", "kinds"), [(True, TIED_KINDS), (False, UNTIED_KINDS)])
def test_every_kind_on_llama(tmp_path, is_tied, kinds):
    base = save_base(tmp_path / "base", "llama", tie_word_embeddings=is_tied, **BIASED)
    models = [load_on_graph(base, path) for path in PATHS]
    assert_kinds_equal(models, train_kinds(base, kinds, tmp_path))


@pytest.mark.parametrize("family", FAMILY_KINDS)
def test_other_families(tmp_path, family):
    base = save_family(tmp_path / "base", family)
    models = [load_on_graph(base, path) for path in PATHS]
    assert_kinds_equal(models, train_kinds(base, FAMILY_KINDS[family], tmp_path))


def test_int8_stays_near_peft(tmp_path):
    base = save_base(tmp_path / "base", "llama", tie_word_embeddings=True, **BIASED)
    model = load_on_graph(base, "compiled", quantization="int8")
    assert_kinds_equal([model], train_kinds(base, FEW_KINDS, tmp_path), tolerance=0.5)

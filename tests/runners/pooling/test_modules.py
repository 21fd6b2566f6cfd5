"""Pooling and the modules after it, against sentence-transformers on folders that it saved."""

import json

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers

from runners.pooling.heads import POOLING_MODES
from tests.runners.pooling.support import VOCAB_SIZE, assert_close, load, random_jobs, save_network
from tokenline.errors import StartupError
from tokenline.pooling_contract import PoolingJob

PROMPT = [7, 8, 9]


def save_with_tokenizer(folder, family, kind=transformers.AutoModel):
    """The tokenizer reads `<7>` as the id 7."""
    save_network(folder, family, kind)
    numbers = Tokenizer(models.WordLevel({f"<{i}>": i for i in range(VOCAB_SIZE)}, "<0>"))
    numbers.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=numbers)
    tokenizer.pad_token = "<1>"
    tokenizer.save_pretrained(folder)
    return folder


def save_pipeline(folder, family, *after):
    network = modules.Transformer(str(save_with_tokenizer(folder / "network", family)))
    SentenceTransformer(modules=[network, *after], device="cpu").save(
        str(folder), create_model_card=False
    )


def assert_equals_sentence_transformers(folder):
    def text(ids):
        return "".join(f"<{token_id}> " for token_id in ids)

    inputs = [job.token_ids for job in random_jobs([7, 1, 40])]
    reference = SentenceTransformer(str(folder), device="cpu")
    expected = reference.encode([*map(text, inputs)], prompt=text(PROMPT))
    model, info = load(folder)
    jobs = [PoolingJob(token_ids=PROMPT + ids, num_prompt_tokens=len(PROMPT)) for ids in inputs]
    assert_close(model.forward(jobs), expected)
    assert info.dimensions == expected.shape[1]
    return info


@pytest.mark.parametrize("includes_prompt", [True, False])
@pytest.mark.parametrize("modes", [POOLING_MODES, "cls"])
def test_every_pooling_mode(tmp_path, modes, includes_prompt):
    save_pipeline(tmp_path, "bert", modules.Pooling(72, modes, includes_prompt))
    assert not assert_equals_sentence_transformers(tmp_path).is_normalized


def test_the_flags_of_older_versions_join_their_modes_in_a_fixed_order(tmp_path):
    save_pipeline(tmp_path, "bert", modules.Pooling(72))
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    settings = json.dumps({"word_embedding_dimension": 72, **flags})
    (tmp_path / "1_Pooling" / "config.json").write_text(settings)
    assert assert_equals_sentence_transformers(tmp_path).dimensions == 144


def test_the_modules_after_pooling(tmp_path):
    norm = modules.LayerNorm(20)
    torch.nn.init.normal_(norm.norm.weight)
    after = [
        modules.Dense(72, 32),
        modules.Dropout(),
        modules.Dense(32, 20, False, torch.nn.Identity(), use_residual=True),
        norm,
        modules.Normalize(),
    ]
    save_pipeline(tmp_path, "bert", modules.Pooling(72), *after)
    assert assert_equals_sentence_transformers(tmp_path).is_normalized


def test_a_decoder_laid_out_like_qwen3_embedding(tmp_path):
    save_pipeline(tmp_path, "qwen3", modules.Pooling(72, "lasttoken"), modules.Normalize())
    assert assert_equals_sentence_transformers(tmp_path).is_normalized


@pytest.mark.parametrize(
    ("family", "kind"),
    [("bert", transformers.AutoModelForMaskedLM), ("qwen3", transformers.AutoModelForCausalLM)],
)
def test_a_model_with_no_modules_is_pooled_in_the_default_way(tmp_path, family, kind):
    assert_equals_sentence_transformers(save_with_tokenizer(tmp_path, family, kind))


@pytest.mark.parametrize(
    ("kind", "path", "cause"),
    [
        ("mine.Pooling", "", "'mine.Pooling' is code of its own"),
        ("sentence_transformers.models.Pooling", "../other", "outside its folder"),
        ("sentence_transformers.models.Pooling", "1_Pooling", "has no 1_Pooling/config.json"),
        ("sentence_transformers.models.LSTM", "1_LSTM", "LSTM module is not supported"),
    ],
)
def test_a_module_that_cannot_run_is_named(tmp_path, kind, path, cause):
    save_network(tmp_path, "bert")
    first = {"type": "sentence_transformers.models.Transformer", "path": ""}
    (tmp_path / "modules.json").write_text(json.dumps([first, {"type": kind, "path": path}]))
    with pytest.raises(StartupError, match=cause):
        load(tmp_path)

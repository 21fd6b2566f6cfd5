"""A GGUF's tokenizer gives the ids of the one that it was made from."""

import io
from pathlib import Path

import pytest
import sentencepiece
import transformers

from tests.support.gguf_files import TEMPLATE, random_model, tokenizer_fields, write_model
from tests.support.models import hub_folder
from tests.support.runners import byte_tokenizer
from tokenline.engine.defaults import GenerationDefaults
from tokenline.hub import model_folder
from tokenline.text.codec import Codec
from tokenline.text.files import load_tokenizer

PROSE = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
TEXTS = [
    *PROSE.split("\n\n"),
    "It's 1234567.89, I'LL   say\t\tso \r\n\n  東北季風 뷁🦩 café cafe\u0301 a/b//\n",
    "x" + " " * 40,
]


def convert(tmp_path, fields, family="llama"):
    size = len(fields.get("tokenizer.ggml.tokens", range(300)))
    sizes = {"hidden_size": 12, "intermediate_size": 4, "num_hidden_layers": 1, "layer_types": None}
    model = random_model(family, vocab_size=size, **sizes)
    return model_folder(str(write_model(tmp_path / "a.gguf", model, metadata=fields)))


def assert_same_ids(folder, original, texts=TEXTS):
    served = load_tokenizer(folder, trust_remote_code=False)
    for text in texts:
        ids = original.encode(text)
        assert served.encode(text) == ids
        assert served.decode(ids) == original.decode(ids, clean_up_tokenization_spaces=False)


def test_smollm(tmp_path):
    # By its tokenizer.json. transformers' class for it leaves out the step that isolates digits.
    original = transformers.TokenizersBackend.from_pretrained(hub_folder())
    # In a Qwen 2 model, whose own tokenizer transformers would put in its place.
    folder = convert(tmp_path, tokenizer_fields(original, "smollm"), "qwen2")
    assert_same_ids(folder, original, [*TEXTS, "<|im_start|>user\n hi<|im_end|> x"])


@pytest.mark.parametrize(("pre", "name"), [("qwen2", "Qwen2"), ("qwen35", "Qwen3_5")])
def test_the_splits_that_transformers_has_a_class_for(pre, name, tmp_path):
    kind = getattr(transformers, f"{name}Tokenizer")
    original = kind().train_new_from_iterator(TEXTS * 2, 900, show_progress=False)
    assert_same_ids(convert(tmp_path, tokenizer_fields(original, pre)), original)


@pytest.mark.parametrize("has_prefix", [True, False])
def test_sentencepiece(has_prefix, tmp_path):
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=proto,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=has_prefix,
        user_defined_symbols=[] if has_prefix else ["▁▁", "▁▁▁"],  # as Gemma has
        num_threads=1,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    tokens = original.id_to_piece(list(range(700)))
    types = [2, 3, 3, *(6 if original.is_byte(i) else 1 for i in range(3, 700))]
    if not has_prefix:
        tokens[3:5], types[3:5] = ["  ", "   "], [4, 4]
    fields = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.merges": None,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.scores": original.get_score(list(range(700))),
        "tokenizer.ggml.add_space_prefix": has_prefix,
    }
    served = load_tokenizer(convert(tmp_path, fields), trust_remote_code=False)
    for text in map(str.lstrip, TEXTS):
        ids = served.encode(text)
        assert ids == original.encode(text, add_bos=True)
        assert served.decode(ids, skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        (["<|end|>", "<|user|>", "<|eot_id|>"], ["<|end|>", "<|eot_id|>"]),
        (["<|end|>", "<|return|>", "<|call|>"], ["<|return|>", "<|call|>"]),
    ],
)
def test_ends_of_turns_are_known_by_their_spelling(added, ends, tmp_path):
    original = byte_tokenizer()
    original.add_tokens(added, special_tokens=True)
    codec = Codec.load(convert(tmp_path, tokenizer_fields(original, "gpt-2")))
    assert codec.end_ids == set(original.convert_tokens_to_ids(["</s>", *ends]))


def test_spare_rows_are_no_tokens(tmp_path):
    fields = tokenizer_fields(original := byte_tokenizer(), "gpt-2")
    fields["tokenizer.ggml.tokens"].append(f"[PAD{len(original)}]")
    fields["tokenizer.ggml.token_type"].append(5)
    assert Codec.load(convert(tmp_path, fields)).vocabulary.piece(len(original)) == b""


def test_templates_and_sampling_come_from_the_file(tmp_path):
    fields = {
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "tools",
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    folder = convert(tmp_path, fields)
    templates = load_tokenizer(folder, trust_remote_code=False).chat_template
    assert templates == {"default": TEMPLATE, "tool_use": "tools"}
    assert GenerationDefaults.read(folder) == GenerationDefaults(temperature=0.6, top_k=20)

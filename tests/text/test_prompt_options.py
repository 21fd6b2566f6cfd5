"""Fill-in-the-middle and truncation, against the tokenizers that define them."""

import shutil
from unittest import mock

import pytest
import transformers
from mistral_common.protocol.fim.request import FIMRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.text.conftest import MISTRAL_DATA, Kit
from tokenline.errors import BadRequestError
from tokenline.text.codec import Codec

BEFORE, AFTER = "def add(a, b):\n    return ", "\n\n\nprint(add(1, 2))\n"
GAP = {"prompt": BEFORE, "suffix": AFTER}
QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
STARCODER = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"]
DEEPSEEK = ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", "<|EOT|>"]
LONG = " ".join(f"line {number} 東京\n" for number in range(3000))


def kit_with(kits, folder, tokens, special):
    source = kits["tekken"].folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, mistral_format=False)
    tokenizer.add_tokens(tokens, special_tokens=special)
    tokenizer.save_pretrained(folder)
    return Kit(folder, Codec.load(folder), tokenizer)


@pytest.fixture(scope="module")
def qwen(kits, tmp_path_factory):
    return kit_with(kits, tmp_path_factory.mktemp("qwen"), QWEN, special=False)


@pytest.mark.parametrize(
    ("tokens", "special"), [(QWEN, True), (STARCODER, True), (DEEPSEEK, False)]
)
def test_a_gap_is_laid_out_as_the_models_card_shows(kits, tmp_path, tokens, special):
    kit, (prefix, suffix, middle, end) = kit_with(kits, tmp_path, tokens, special), tokens
    prompt = kit.encode(**GAP)
    assert prompt.ids == kit.tokenizer.encode(prefix + BEFORE + suffix + AFTER + middle)
    assert kit.ids(end)[0] in prompt.end_ids
    assert not kit.encode(prompt=BEFORE).end_ids


def test_codestrals_gap_is_mistrals_own(tmp_path):
    model = MISTRAL_DATA / "mistral_instruct_tokenizer_241114.model.v7"
    shutil.copy(model, tmp_path / "tokenizer.model")
    tokenizer = transformers.LlamaTokenizer.from_pretrained(tmp_path, add_bos_token=True)
    tokenizer.add_tokens(["[PREFIX]", "[SUFFIX]"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    gap = GAP | {"prompt": "total = "}  # the two tokenizers split an indent differently
    expected = MistralTokenizer.from_file(str(model)).encode_fim(FIMRequest(**gap)).tokens
    assert Kit(tmp_path, Codec.load(tmp_path), tokenizer).encode(**gap).ids == expected


@pytest.mark.parametrize("suffix", [AFTER, "b", " + 1"])
def test_codellamas_suffix_gains_no_space(tmp_path, suffix):
    shutil.copy(MISTRAL_DATA / "tokenizer.model.v1", tmp_path / "tokenizer.model")
    tokenizer = transformers.CodeLlamaTokenizer.from_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    ids = Kit(tmp_path, Codec.load(tmp_path), tokenizer).encode(prompt=BEFORE, suffix=suffix).ids
    spelled = "".join(tokenizer.convert_ids_to_tokens(ids)).replace("<0x0A>", "\n")
    assert spelled.replace("▁", " ") == f"<s> <PRE> {BEFORE} <SUF>{suffix} <MID>"


def test_a_file_that_spells_control_tokens_stays_text(qwen):
    text = 'marks = ["<|fim_middle|>", "</s>"]'
    ids = qwen.encode(prompt=text, suffix=text).ids
    assert ids.count(qwen.ids("<|fim_middle|>")[0]) == 1
    assert qwen.tokenizer.eos_token_id not in ids
    assert qwen.decode(ids) == text.join(QWEN[:3])


@pytest.mark.parametrize(("before", "after"), [(LONG, LONG), (LONG, "x"), ("x", LONG)], ids="abc")
def test_a_truncated_gap_keeps_its_markers_and_the_nearest_text(qwen, before, after):
    ids = qwen.encode(prompt=before, suffix=after, truncate_prompt_tokens=100).ids
    text = qwen.decode(ids).removeprefix(QWEN[0]).removesuffix(QWEN[2])
    kept_before, kept_after = (part.strip("\ufffd") for part in text.split(QWEN[1]))
    assert len(ids) == 100
    assert kept_before and before.endswith(kept_before)
    assert kept_after and after.startswith(kept_after)


def test_a_suffix_is_refused_where_it_cannot_be_placed(smol, qwen):
    with pytest.raises(BadRequestError, match="no tokens for fill-in-the-middle") as refusal:
        smol.encode(**GAP)
    assert (refusal.value.param, refusal.value.code) == ("suffix", "unsupported_value")
    with pytest.raises(BadRequestError, match="a prompt that is text"):
        qwen.encode(prompt=[5, 6], suffix=AFTER)


@pytest.mark.parametrize("name", ["byte_level", "sentencepiece", "unigram"])
@pytest.mark.parametrize("text", [LONG, "short"], ids=["long", "short"])
def test_a_truncated_text_is_what_vllm_would_keep(kits, name, text):
    kit = kits[name]
    whole = kit.tokenizer.encode(text)

    def kept(**fields):
        return kit.encode(64, prompt=text, truncate_prompt_tokens=20, **fields).ids

    assert kept(truncation_side="left") == whole[-20:]
    assert kept(truncation_side="right") == whole[:20]
    with mock.patch.object(kit.tokenizer, "truncation_side", "left"):
        assert kept() == kit.tokenizer.encode(text, truncation=True, max_length=20)


@pytest.mark.parametrize("content", [LONG, "<|im_end|>" * 3000], ids=["plain", "specials"])
def test_a_truncated_chat_keeps_its_end(smol, content):
    messages = [{"role": "user", "content": content}]
    whole = smol.encode(100_000, messages=messages).ids
    assert smol.encode(64, messages=messages, truncate_prompt_tokens=50).ids == whole[-50:]

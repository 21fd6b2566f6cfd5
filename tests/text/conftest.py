"""A real tokenizer of each kind. `kits[name]` loads one on first use."""

import functools
import json
import shutil
import string
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import mistral_common
import pytest
import transformers
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from tests.support.glm import save_glm_like_model
from tests.support.models import hub_folder
from tests.text.templates import TEMPLATES
from tokenline.contract import Step
from tokenline.events import Done, join_choices
from tokenline.grammars.compiler import GrammarCompiler
from tokenline.request import Request
from tokenline.text.codec import Codec

MISTRAL_DATA = Path(mistral_common.__file__).parent / "data"
TAGS = """
    <think> </think> [THINK] [/THINK] <tool_call> </tool_call> <|python_tag|> <|assistant|> [ARGS]
    <arg_key> </arg_key> <arg_value> </arg_value> <function_calls> </function_calls>
    <|start|> <|channel|> <|message|> <|end|> <|constrain|> <|call|> <|return|>
    <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_call_start|> <|tool_call_end|>
    <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|>
    <|tool_call_argument_begin|> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜>
    <｜tool▁sep｜> <｜tool▁call▁end｜> ｜DSML｜
"""


def save_sentencepiece(folder):
    shutil.copy(MISTRAL_DATA / "tokenizer.model.v1", folder / "tokenizer.model")
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.add_tokens(["<think>", "</think>", "é_added"])
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} [/INST]{{ eos_token }}"
        "{% endfor %}"
    )
    tokenizer.save_pretrained(folder)
    return folder


def save_tekken(folder):
    """Mistral's own tokens and chat template. Only the commonest tokens are kept, for speed."""
    tekken = json.loads((MISTRAL_DATA / "tekken_240718.json").read_bytes())
    tekken["vocab"] = tekken["vocab"][:5000]
    tekken["config"]["default_vocab_size"] = 6000
    (folder / "tekken.json").write_text(json.dumps(tekken))
    convert_tekken_tokenizer(str(folder / "tekken.json")).save_pretrained(folder)
    transformers.MistralConfig().save_pretrained(folder)
    return folder


def tagged(*, special):
    """A small tokenizer that has a token for each family's tags."""

    def save(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            save_tekken(folder), mistral_format=False
        )
        tokenizer.add_tokens(TAGS.split(), special_tokens=special)
        tokenizer.save_pretrained(folder)
        return folder

    return save


def save_wordpiece(folder):
    """Its decoder joins words and pieces by rules of its own, so no table of bytes fits."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "she", "open", "##ed", "the", "東"]
    tokens += [*string.ascii_lowercase, *(f"##{c}" for c in string.ascii_lowercase), *".,!"]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocab).save_pretrained(folder)
    return folder


SAVERS = {
    "byte_level": lambda _: hub_folder(),
    "unigram": lambda _: hub_folder("google/flan-t5-small"),
    "sentencepiece": save_sentencepiece,
    "tekken": save_tekken,
    "tiktoken": lambda folder: save_glm_like_model(folder, missing_byte=7),
    "wordpiece": save_wordpiece,
}
TAGGED = {"special tags": tagged(special=True), "added tags": tagged(special=False)}


@dataclass
class Kit:
    folder: Path
    codec: Codec
    tokenizer: object  # transformers' own, loaded apart: the reference

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids):
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def with_template(self, source):
        codec = self.codec.for_adapter({"chat_template.jinja": source.encode()})
        return Kit(self.folder, codec, self.tokenizer)

    def render(self, **fields):
        return self.codec.render(Request(**fields)).text

    def encode(self, max_tokens=10_000, **fields):
        return self.codec.encode(Request(**fields), max_tokens)

    def reply(self, **fields):
        request = Request(**(fields if "messages" in fields else {"prompt": "a", **fields}))
        end_ids = {*self.codec.end_ids, *request.stop_token_ids}
        return self.codec.reply(request, self.codec.encode(request, 10_000), 0, end_ids)

    def run(self, ids, *, cuts=None, finish="length", **fields):
        """The deltas of a reply of `ids`: one id a step, or a step between each two `cuts`."""
        reply, deltas = self.reply(**fields), []
        edges = range(len(ids) + 1) if cuts is None else [0, *cuts, len(ids)]
        for start, end in pairwise(edges):
            deltas.append(reply.push(Step(ids[start:end], finish if end == len(ids) else None)))
            if deltas[-1].finish_reason:
                break
        assert deltas[-1].finish_reason
        sent = 0
        for delta in deltas:
            assert delta.offset == sent
            sent += len(delta.text)
        return deltas

    def read(self, ids, finish="stop", **fields):
        """A whole reply: its reasoning, its text, and each call's name and arguments."""
        deltas = self.run(self.ids(ids) if isinstance(ids, str) else ids, finish=finish, **fields)
        [choice], _ = join_choices([*deltas, Done(None)])
        calls = [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]
        return choice.reasoning, choice.text, calls

    def text(self, ids, **options):
        return "".join(delta.text for delta in self.run(ids, **options))


class Kits(dict):
    def __init__(self, make_folder):
        self.make_folder = make_folder

    def __missing__(self, name):
        folder = (SAVERS | TAGGED)[name](self.make_folder(name))
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=True, mistral_format=False
        )
        self[name] = Kit(folder, Codec.load(folder, trust_remote_code=True), tokenizer)
        return self[name]


@pytest.fixture(scope="session")
def kits(tmp_path_factory):
    return Kits(tmp_path_factory.mktemp)


@pytest.fixture(params=SAVERS)
def any_kit(request, kits):
    return kits[request.param]


@pytest.fixture(params=["byte_level", "sentencepiece", "tekken", "tiktoken"])
def kit(request, kits):
    """Each tokenizer that can write any byte."""
    return kits[request.param]


@pytest.fixture
def smol(kits):
    return kits["byte_level"]


@pytest.fixture(scope="session")
def real(kits):
    """A kit with one of `TEMPLATES`, by name."""

    @functools.cache
    def kit_with(name, tokenizer="special tags"):
        return kits[tokenizer].with_template(TEMPLATES[name])

    return kit_with


@pytest.fixture(scope="module")
async def compiler():
    compiler = GrammarCompiler()
    yield compiler
    await compiler.close()

"""A model whose tokenizer declares a format that our own parser does not know."""

import json

import pytest
import transformers

from tests.text.conftest import Kit
from tokenline.text.codec import Codec

FORMAT = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>",
    "fields": {
        "thinking": {"open": "<muse>", "close": "<end_muse>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"<act>run (?P<name>\w+):",
            "close": "<end_act>",
            "repeats": True,
            "content": "json",
            "transform": {
                "type": "function",
                "function": {"name": "{name}", "arguments": "{content}"},
            },
        },
        "content": {"content": "text"},
    },
}
TEMPLATE = "{{ tools }}{{ messages[0].content }}<|im_start|>{% if think %}<muse>{% endif %}"
CHAT = {
    "messages": [{"role": "user", "content": "Rain?"}],
    "tools": [{"type": "function", "function": {"name": "weather"}}],
}


@pytest.fixture(scope="module")
def kit(kits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("declared")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        kits["tekken"].folder, mistral_format=False
    )
    tags = ["<|im_start|>", "<muse>", "<end_muse>", "<act>", "<end_act>"]
    tokenizer.add_tokens(tags, special_tokens=True)
    tokenizer.chat_template, tokenizer.response_template = TEMPLATE, FORMAT
    tokenizer.save_pretrained(folder)
    return Kit(folder, Codec.load(folder), tokenizer)


def read(kit, output, finish="stop", **fields):
    deltas = kit.run(kit.ids(output), finish=finish, **CHAT, **fields)
    calls = [(c.index, c.name, json.loads(c.arguments)) for d in deltas for c in d.tool_calls]
    text, reasoning = "".join(d.text for d in deltas), "".join(d.reasoning for d in deltas)
    return text, reasoning, calls, deltas[-1].finish_reason


def test_reasoning_text_and_calls_are_read(kit):
    calls = '<act>run weather:{"city": "東"}<end_act><act>run weather:{}<end_act>'
    expected = ("See.", "Hm", [(0, "weather", {"city": "東"}), (1, "weather", {})], "tool_calls")
    assert read(kit, f"<muse>Hm<end_muse>See<s>.{calls}") == expected
    assert read(kit, f"Hm<end_muse>See.{calls}", chat_template_kwargs={"think": True}) == expected


def test_strict_has_no_grammar_to_hold_it_and_is_named(kit):
    tools = [{"type": "function", "function": {"name": "weather", "strict": True}}]
    prompt = kit.encode(**CHAT | {"tools": tools})
    assert (prompt.constraint, prompt.ignored) == (None, ["tools.function.strict"])


def test_a_tool_that_is_not_on_offer_is_called_all_the_same(kit):
    assert read(kit, "<act>run other:{}<end_act>") == ("", "", [(0, "other", {})], "tool_calls")


@pytest.mark.parametrize(
    ("call", "finish"),
    [
        ("run weather:{oops}<end_act> Sorry", "stop"),
        ('run weather:{"city": ', "length"),
        ("run weather:", "length"),
        ("run weat", "length"),
    ],
)
def test_what_is_not_a_whole_call_is_text(kit, call, finish):
    text = "See." + call.replace("<end_act>", "")
    assert read(kit, f"See.<act>{call}", finish) == (text, "", [], finish)

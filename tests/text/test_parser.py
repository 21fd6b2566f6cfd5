"""Reasoning and tool calls in a model's output, at every cut."""

import json
import random
from itertools import pairwise

import pytest

from tokenline.text.decode.parser import Expected, ReplyParser
from tokenline.text.formats.calls import HELD_CHARS, OPENERS
from tokenline.text.formats.reader import MARKS, Reader

TOOLS = {
    "weather": {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
    "weather_now": {},
    "now": {},
}
CITY = '{"city": "東 \\"}</tool_call>"}'
WEATHER = ("weather", json.loads(CITY))
NOW = ("now", {})
CALL = f'{{"name": "weather", "arguments": {CITY}}}'
LONG = json.dumps({"city": "x" * HELD_CHARS})

CALLS = {
    "hermes": (f"<tool_call>\n{CALL}\n</tool_call>", "", [WEATHER]),
    "hermes, parallel": (
        f'See.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{{"name": "now"}}</tool_call>\nOk',
        "See.\nOk",
        [WEATHER, NOW],
    ),
    "hermes, name last": (f'<tool_call>{{"arguments": {CITY}, "name": "weather"}}', "", [WEATHER]),
    "hermes, after a false start": (f"<tool_call><tool_call>{CALL}", "<tool_call>", [WEATHER]),
    "arguments in a string": (json.dumps({"name": "weather", "arguments": CITY}), "", [WEATHER]),
    "null arguments": ('\n<tool_call>{"name": "now", "arguments": null}</tool_call>', "", [NOW]),
    "long arguments": (
        f'<tool_call>{{"name": "weather", "arguments": {LONG}}}</tool_call>',
        "",
        [("weather", json.loads(LONG))],
    ),
    "qwen3-coder": (
        "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
        "",
        [("weather", {"city": "12", "days": 3})],
    ),
    "llama 3": (f'{{"type": "function", "name": "weather", "parameters": {CITY}}}', "", [WEATHER]),
    "llama 3, parallel": (
        f'<|python_tag|>{CALL}; {{"name": "now", "parameters": {{}}}}',
        "",
        [WEATHER, NOW],
    ),
    "llama 3.1 function": (f"<function=weather>{CITY}</function>", "", [WEATHER]),
    "mistral": (f'[TOOL_CALLS] [{CALL}, {{"name": "now", "id": "a"}}]', "", [WEATHER, NOW]),
    "newer mistral": (
        f"Hm[TOOL_CALLS]weather[ARGS]{CITY}[TOOL_CALLS]now[CALL_ID]abc123def[ARGS]{{}}",
        "Hm",
        [WEATHER, NOW],
    ),
    "glm-4": (f"weather\n{CITY}<|assistant|>weather_now\n{{}}", "", [WEATHER, ("weather_now", {})]),
    "glm-4.5": (
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>東</arg_value>\n"
        "<arg_key>days</arg_key><arg_value>3</arg_value>\n</tool_call><tool_call>now</tool_call>",
        "",
        [("weather", {"city": "東", "days": 3}), NOW],
    ),
}
NOT_CALLS = [
    "  \n",
    "weather\nis fine",
    "now",
    "Use <tool_call> tags, or <tool",
    '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
    '<tool_call>{"name": "weather", "arguments": {"city": }}</tool_call>',
    '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>',
    '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>',
    '<tool_call>{"name": ["weather"]}</tool_call>',
    '{"name": "weather", "description": "Looks outside"}',
    ' [1, 2] {"name": "now"}',
    "[TOOL_CALLS] are Mistral's",
    "{}",
]


def parse(pieces, **expected):
    """The text, the reasoning, and each call's name and arguments."""
    parser = ReplyParser(Expected(**{"tools": TOOLS, **expected}))
    text, reasoning, calls = "", "", {}
    for piece in [*pieces, None]:
        parser.finish() if piece is None else parser.feed(piece)
        new_text, new_reasoning, deltas = parser.drain()
        text, reasoning = text + new_text, reasoning + new_reasoning
        for delta in deltas:
            key = (delta.index, delta.id, delta.name)
            calls[key] = calls.get(key, "") + delta.arguments
    assert [index for index, _, _ in calls] == list(range(len(calls)))
    assert len({call_id for _, call_id, _ in calls}) == len(calls)
    return text, reasoning, [(name, arguments) for (_, _, name), arguments in calls.items()]


def parse_at_every_cut(output, **expected):
    whole = parse([output], **expected)
    assert parse(output, **expected) == whole
    for cut in range(len(output)):
        assert parse([output[:cut], output[cut:]], **expected) == whole
    return whole


@pytest.mark.parametrize("name", CALLS)
def test_each_format_is_read(name):
    output, expected_text, expected_calls = CALLS[name]
    text, _, calls = parse_at_every_cut(output)
    assert text == expected_text
    assert [(name, json.loads(arguments)) for name, arguments in calls] == expected_calls


@pytest.mark.parametrize("output", NOT_CALLS)
def test_what_only_looks_like_a_call_is_text(output):
    assert parse_at_every_cut(output) == (output, "", [])


@pytest.mark.parametrize("whole", [f"<tool_call>{CALL}", CALL, f"weather\n{CITY}"])
def test_a_call_that_is_cut_off_is_text(whole):
    for end in range(len(whole)):
        assert parse(whole[:end]) == (whole[:end], "", [])


def test_long_arguments_stream_and_keep_what_was_written_when_cut_off():
    parser = ReplyParser(Expected(tools=TOOLS))
    parser.feed(f'<tool_call>{{"name": "weather", "arguments": {LONG[:-2]}')
    assert [delta.arguments for delta in parser.drain()[2]] == [LONG[:-2]]
    parser.feed("yz")
    parser.finish()
    assert [delta.arguments for delta in parser.drain()[2]] == ["yz"]
    assert parser.num_calls == 0


def test_a_tag_that_is_a_special_token_is_seen_but_adds_no_text():
    tag = MARKS["[TOOL_CALLS]"]
    assert parse_at_every_cut(f"{tag}[{CALL}]") == ("", "", [("weather", CITY)])
    assert parse_at_every_cut(f"a{tag} b{MARKS['</think>']}") == ("a b", "", [])


def test_tags_inside_an_enforced_answer_are_text():
    answer = json.dumps({"example": "<tool_call>now</tool_call>"})
    assert parse_at_every_cut(answer, is_json=True) == (answer, "", [])


@pytest.mark.parametrize(
    ("output", "is_thinking", "reasoning", "text"),
    [
        ("<think>\nHm, a < b.\n</think>\n\nYes", False, "Hm, a < b.\n", "Yes"),
        ("Hm.</think> Yes", True, "Hm.", "Yes"),
        ("<think>Hm.</think>Yes", True, "Hm.", "Yes"),
        ("\n<think>\n\n</think>\n\nYes", False, "", "Yes"),
        ("<think>Cut off </thi", False, "Cut off </thi", ""),
        (" No <think>tag</think>", False, "", " No <think>tag</think>"),
        (f"<think><tool_call>{CALL}</think>", False, f"<tool_call>{CALL}", ""),
    ],
)
def test_reasoning_is_kept_apart(output, is_thinking, reasoning, text):
    result = parse_at_every_cut(output, think_tag="<think>", is_thinking=is_thinking)
    assert result == (text, reasoning, [])


def test_a_call_may_follow_reasoning():
    result = parse_at_every_cut(f"<think>Hm</think>\n{CALL}", think_tag="<think>")
    assert result == ("", "Hm", [("weather", CITY)])


def test_deep_nesting_does_not_crash():
    nest = "[" * 20_000 + "]" * 20_000
    name_last = f'{{"arguments": {{"a": {nest}}}, "name": "now"}}'
    assert parse([name_last]) == (name_last, "", [])
    assert parse([f'now\n{{"a": {nest}}}']) == ("", "", [("now", f'{{"a": {nest}}}')])


@pytest.mark.parametrize(
    ("start", "unit"),
    [("", "<tool_call>"), ("", " "), ('{"arguments": ', "["), ("<function=now><parameter=a>", "<")],
)
def test_the_reader_never_keeps_text_to_read_again(monkeypatch, start, unit):
    sizes, feed = [], Reader.feed
    monkeypatch.setattr(Reader, "feed", lambda r, t: (feed(r, t), sizes.append(len(r._text))))
    output = start + unit * 500
    assert parse(output)[0] == output
    assert max(sizes) < 20


def test_random_outputs_parse_alike_at_random_cuts_and_lose_nothing():
    rng = random.Random(0)
    words = [*OPENERS, *MARKS, *MARKS.values(), *TOOLS, *'{}[]",:;\\\n >x', CALL, CITY, LONG]
    words += ['{"name": "now"', ', "arguments": ', "<parameter=", "</parameter>", "</function>"] * 3
    for _ in range(1500):
        output = "".join(rng.choices(words, k=rng.randint(1, 10)))
        options = {"only_one_call": rng.random() < 0.2, "must_call": rng.random() < 0.2}
        edges = sorted([0, len(output), *rng.choices(range(len(output)), k=6)])
        text, _, calls = whole = parse([output], **options)
        assert parse([output[a:b] for a, b in pairwise(edges)], **options) == whole
        if not calls:
            assert text == "".join(char for char in output if char not in MARKS.values())

"""Reasoning and tool calls in a model's output, at every cut."""

import json
import random
from itertools import pairwise

import pytest

from tokenline.text.decode.parser import ReplyParser, ReplySpec
from tokenline.text.formats import FORMATS, HARMONY, HERMES
from tokenline.text.formats.calls import HELD_CHARS
from tokenline.text.formats.reader import Reader, encode_special, strip_special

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
    "a fenced block": (f"\n```json\n[{CALL}]\n```\n", "", [WEATHER]),
    "a tool that is not on offer": (
        '<tool_call>{"name": "other"}</tool_call><function=more></function>[TOOL_CALLS]most{}',
        "",
        [("other", {}), ("more", {}), ("most", {})],
    ),
    "gemma 4": (
        '<|tool_call>call:weather{city:<|"|>東 "}</tool_call><|"|>}<tool_call|>',
        "",
        [WEATHER],
    ),
    "lfm2": (
        "<|tool_call_start|>[weather(city='東 \"}</tool_call>'), now()]<|tool_call_end|>Wait.",
        "Wait.",
        [WEATHER, NOW],
    ),
    "kimi": (
        "Hm<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:12"
        f"<|tool_call_argument_begin|>{CITY}<|tool_call_end|><|tool_calls_section_end|>",
        "Hm",
        [WEATHER],
    ),
    "deepseek v3": (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n"
        f"{CITY}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "",
        [WEATHER],
    ),
    "deepseek v3.2": (
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="weather">\n<｜DSML｜parameter name="days" '
        'string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
        "",
        [("weather", {"days": 3})],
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
    '{"name": "unknown", "arguments": {}}',
    f"```json\n{CALL}\n```\nThat is how a call looks.",
    '```json\n{"name": "Ada"}\n```',
    "```python\nnow()\n```",
    "<|tool_call_start|>[now(1)]<|tool_call_end|>",
    '<|tool_call>call:now{a:<|"|>b',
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
    parser = ReplyParser(ReplySpec(**{"tools": TOOLS, **expected}))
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
    parser = ReplyParser(ReplySpec(tools=TOOLS))
    parser.feed(f'<tool_call>{{"name": "weather", "arguments": {LONG[:-2]}')
    assert [delta.arguments for delta in parser.drain()[2]] == [LONG[:-2]]
    parser.feed("yz")
    parser.finish()
    assert [delta.arguments for delta in parser.drain()[2]] == ["yz"]
    assert parser.num_calls == 0


def test_a_tag_that_is_a_special_token_is_seen_but_adds_no_text():
    tag = encode_special("[TOOL_CALLS]")
    assert parse_at_every_cut(f"{tag}[{CALL}]") == ("", "", [("weather", CITY)])
    assert parse_at_every_cut(f"a{tag} b{encode_special('</think>')}") == ("a b", "", [])


def test_tags_inside_an_enforced_answer_are_text():
    answer = json.dumps({"example": "<tool_call>now</tool_call>"})
    assert parse_at_every_cut(answer, is_verbatim=True) == (answer, "", [])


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


def test_a_call_counts_if_its_reasoning_is_never_closed():
    output = f"<think>Use <tool_call> now.\n<tool_call>{CALL}</tool_call>"
    expected = ("", "Use <tool_call> now.\n", [("weather", CITY)])
    assert parse_at_every_cut(output, think_tag="<think>") == expected

    parser = ReplyParser(ReplySpec(tools=TOOLS, think_tag="<think>"))
    parser.feed(output)
    parser.finish(is_cut=True)  # it may have been a draft
    assert parser.drain() == ("", output.removeprefix("<think>"), [])


@pytest.mark.parametrize("padding", [0, HELD_CHARS])
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('"a\nb\tc"', "a\nb\tc"),
        (r'"C:\users \d \u00e9 it\'s"', "C:\\users \\d é it's"),
        ("'a \"b\"'", 'a "b"'),
        ("[True, None, {'k': 1,},]", [True, None, {"k": 1}]),
    ],
)
def test_the_usual_slips_still_give_valid_arguments(padding, written, meant):
    start = f'<tool_call>{{"name": "now", "arguments": {{"pad": "{"x" * padding}", "it": '
    text, _, [(_, arguments)] = parse_at_every_cut(f"{start}{written},}}}}</tool_call>")
    assert (text, json.loads(arguments)["it"]) == ("", meant)


def optional(name):
    return {"anyOf": [{"type": name}, {"type": "null"}]}


def argument(output, schema):
    parameters = {"properties": {"it": schema}, "$defs": {"Zip": {"type": "string"}}}
    [(_, arguments)] = parse([output], tools={"f": parameters})[2]
    return json.dumps(json.loads(arguments)["it"])


@pytest.mark.parametrize(
    ("written", "schema", "meant"),
    [
        ("False", {"type": "boolean"}, False),
        ("TRUE ", optional("boolean"), True),
        ("None", optional("integer"), None),
        ("null", optional("string"), None),
        ("null", {"type": "string"}, "null"),
        ("90210", {"$ref": "#/$defs/Zip"}, "90210"),
        ("90210", {"allOf": [{"$ref": "#/$defs/Zip"}]}, "90210"),
        ("1.50", {"type": ["string", "null"]}, "1.50"),
        ("1", {"enum": ["1", "2"]}, "1"),
        (' "a"\n', {"type": "string"}, ' "a"\n'),
        ("{'a': [1, True]}", {"type": "object"}, {"a": [1, True]}),
        ('["a"]', {"type": ["string", "array"]}, ["a"]),
        ("[90210]", {"type": "array", "items": {"type": "string"}}, ["90210"]),
        ("many", {"type": "integer"}, "many"),
        ("007", {}, "007"),
        ("299", {"anyOf": [{"const": str(n)} for n in range(300)]}, "299"),
        ("7", {"type": ["string", "integer"], "enum": ["7"]}, "7"),
        ("7", {"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}, "7"),
        ('{"a": 1}', {"anyOf": [{"required": ["a"]}, {"type": "string"}]}, {"a": 1}),
        ("7", {"$ref": "#/properties/it"}, 7),
    ],
)
def test_a_bare_value_gets_the_type_that_its_schema_gives_it(written, schema, meant):
    for output in (
        f"<tool_call>\n<function=f>\n<parameter=it>\n{written}\n</parameter>\n</function>",
        f"<tool_call>f<arg_key>it</arg_key><arg_value>{written}</arg_value></tool_call>",
    ):
        assert argument(output, schema) == json.dumps(meant)


@pytest.mark.parametrize(
    ("written", "schema", "meant"),
    [
        ('"3"', {"type": "integer"}, 3),
        ('"False"', optional("boolean"), False),
        ("90210", {"$ref": "#/$defs/Zip"}, "90210"),
        ('"[1]"', {"type": "array"}, [1]),
        ('{"a": "1"}', {"additionalProperties": {"type": "number"}}, {"a": 1}),
        ('"3"', {"type": ["string", "integer"]}, "3"),
        ('"three"', {"type": "integer"}, "three"),
        ('"None"', {"anyOf": [{}, {"type": "null"}]}, "None"),
        ('{"a": 1}', {"anyOf": [{"required": ["a"]}, {"type": "string"}]}, {"a": 1}),
    ],
)
def test_so_does_a_json_value(written, schema, meant):
    for output in (
        f'{{"name": "f", "parameters": {{"pad": {LONG}, "it": {written}}}}}',
        f'<tool_call>{{"arguments": {{"it": {written}}}, "name": "f"}}',
        f"<|tool_call_start|>[f(it={written})]",
    ):
        assert argument(output, schema) == json.dumps(meant)


def test_a_call_may_follow_reasoning():
    result = parse_at_every_cut(f"<think>Hm</think>\n{CALL}", think_tag="<think>")
    assert result == ("", "Hm", [("weather", CITY)])


def test_deep_nesting_does_not_crash():
    nest = "[" * 20_000 + "]" * 20_000
    name_last = f'{{"arguments": {{"a": {nest}}}, "name": "now"}}'
    assert parse([name_last]) == ("", "", [("now", f'{{"a": {nest}}}')])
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
    tags = [tag for f in FORMATS for tag in (*f.openers, *f.tags) if tag]
    words = [
        *tags,
        *map(encode_special, tags),
        *TOOLS,
        "```",
        "call:",
        "(",
        ")",
        *'{}[]",:;\\\n >x',
        CALL,
        CITY,
        LONG,
    ]
    words += ['{"name": "now"', ', "arguments": ', "<parameter=", "</parameter>", "</function>"] * 3
    for _ in range(2500):
        output = "".join(rng.choices(words, k=rng.randint(1, 10)))
        options = {"only_one_call": rng.random() < 0.2, "is_enforced": rng.random() < 0.2}
        options["call_format"] = rng.choice(FORMATS) if rng.random() < 0.3 else HERMES
        edges = sorted([0, len(output), *rng.choices(range(len(output)), k=6)])
        text, _, calls = whole = parse([output], **options)
        assert parse([output[a:b] for a, b in pairwise(edges)], **options) == whole
        if not calls and options["call_format"] is not HARMONY:  # whose headers are not text
            assert text == strip_special(output)

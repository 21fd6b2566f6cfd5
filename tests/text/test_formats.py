"""Each family's calls, as its own template writes them, and as its grammar lets them be written."""

import json
import random

import jsonschema
import numpy as np
import pytest

from tests.text.grammars import MATCHERS, allows, grammar_for
from tests.text.templates import TEMPLATES, past_call, tool
from tokenline.request import NamedTool

# A template of each format, and the tag that its calls begin with.
FAMILIES = {
    "qwen3": "<tool_call>",
    "qwen3_5_think": "<tool_call>\n<function=",
    "glm4moe": "<tool_call>",
    "glm5": "<tool_call>",
    "llama3_1": '{"',
    "mistral_medium_3_5": "[TOOL_CALLS]",
    "gptoss": "to=functions.",
    "gemma4_v5": "<|tool_call>call:",
    "lfm2_2_5": "<|tool_call_start|>[",
    "olmo3_instruct": "<function_calls>",
    "kimi": "<|tool_calls_section_begin|>",
    "deepseekv3_v4": "<｜tool▁call▁begin｜>function",
    "deepseekv3_v6": "<｜tool▁calls▁begin｜>",
    "deepseekv4_1_flash": "<｜DSML｜ calls>",
}
TOKENIZERS = ["special tags", "added tags", "tekken"]
QUESTION = [{"role": "user", "content": "Rain?"}]


def closed(**properties):
    required = [key for key in properties if not key.startswith("maybe")]
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


TYPED = closed(
    count={"type": "integer", "minimum": 3},
    force={"type": "boolean"},
    maybe_never={"type": "string"},
    note={"anyOf": [{"type": "string"}, {"type": "null"}]},
    place=closed(tags={"type": "array", "items": {"type": "string"}}, wet={"type": "boolean"}),
    text={"type": "string"},
    zip={"$ref": "#/$defs/Zip"},
) | {"$defs": {"Zip": {"type": "string", "pattern": r"^\d{5}$"}}}
ARGUMENTS = {
    "count": 3,
    "force": False,
    "note": None,
    "place": {"tags": ["東", "1"], "wet": True},
    "text": 'a "b" < {c},\n d',
    "zip": "90210",
}
HARD = closed(
    day={"type": "string", "format": "date"},
    either={"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 100}]},
    maybe_code={"type": "string", "pattern": "^[ab]/c|d$", "minLength": 1, "maxLength": 4},
    maybe_tree={"$ref": "#/$defs/Tree"},
    pair={"type": "array", "items": {"enum": [1, "x"]}, "minItems": 1, "maxItems": 2},
    unit={"type": ["string", "null"], "enum": ["c", "1", None]},
) | {"$defs": {"Tree": closed(maybe_child={"$ref": "#/$defs/Tree"})}}
UNION = {"anyOf": [closed(a={"const": True}), closed(**{"b c": {"type": "null"}})]}
SCHEMAS = {"typed": TYPED, "hard": HARD, "hard_too": UNION, "now": closed()}
TOOLS = [tool(name, parameters=schema, strict=True) for name, schema in SCHEMAS.items()]
ANSWER = closed(name={"enum": ["now", "<tool_call>"]})


def as_the_template_writes(kit, name, calls):
    """What a model that was trained on the template would write after the prompt."""
    takes_text = name.startswith("deepseekv3")
    past = [
        past_call(
            f"functions.{called}:{i}",
            called,
            json.dumps(given, ensure_ascii=False) if takes_text else given,
        )
        for i, (called, given) in enumerate(calls)
    ]
    reply = {"role": "assistant", "content": "", "tool_calls": past}
    text = kit.tokenizer.apply_chat_template(
        [*QUESTION, reply], chat_template=TEMPLATES[name], tokenize=False
    ).partition("Rain?")[2]
    start = text.index(" to=") if name == "gptoss" else text.index(FAMILIES[name].split("▁")[0])
    ends = ["<|im_end|>", "<|eot_id|>", "</s>", "<|call|>", "<|tool_response>", "<｜end▁of"]
    return text[start : min([len(text), *(text.rindex(e) for e in ends if e in text[start:])])]


def reasoned(kit, fields, output):
    """`output` after some reasoning, where the prompt leaves the model thinking."""
    return ("Hm.</think>\n\n" if kit.encode(**fields).reply_spec.is_thinking else "") + output


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("name", FAMILIES)
async def test_what_a_template_writes_is_read_and_allowed(real, compiler, name, tokenizer):
    kit, calls = real(name, tokenizer), [("typed", ARGUMENTS), ("now", {})]
    calls = calls[:1] if name in ("gptoss", "llama3_1") else calls
    written = as_the_template_writes(kit, name, calls)
    lax = [tool(name, parameters=schema) for name, schema in SCHEMAS.items()]
    for fields in (
        {"tools": lax},
        {"tools": TOOLS},
        {"tools": [*lax[:3], TOOLS[3]]},
        {"tools": lax, "tool_choice": "required"},
        {"tools": lax, "json_schema": ANSWER},
    ):
        fields["messages"] = QUESTION
        ids = kit.ids(reasoned(kit, fields, written))
        assert kit.read(ids, **fields)[1:] == ("", calls)
        if kit.encode(**fields).constraint:
            assert allows(await grammar_for(compiler, kit, **fields), ids), fields.keys()

    fields = {"messages": QUESTION, "tools": TOOLS}
    strict = await grammar_for(compiler, kit, **fields)
    for wrong in (
        {**ARGUMENTS, "zip": "902"},
        {**ARGUMENTS, "count": 2},
        {"properties": ARGUMENTS},
    ):
        written = as_the_template_writes(kit, name, [("typed", wrong)])
        assert not allows(strict, kit.ids(reasoned(kit, fields, written)))


def random_reply(grammar, kit, rng, start=()):
    """A walk that favours tags and punctuation, so that it soon leaves each string."""
    pieces = kit.codec.vocabulary.pieces
    weights = np.array([300.0 if len(p) == 1 and not p.isalnum() else 0.05 for p in pieces])
    weights[list(kit.codec.vocabulary.added_ids.values())] = 3000
    weights[[i for i, piece in enumerate(pieces) if len(piece) == 1 and piece[0] > 127]] = 1e-9
    matcher, ids = MATCHERS.make_now(grammar), list(start)
    for token in start:
        matcher.advance(token)
    while len(ids) < 1500:
        allowed = matcher.allowed(len(pieces))
        allowed[list(kit.codec.end_ids)] = False
        if matcher.is_complete() and (not allowed.any() or rng.random() < 0.3):
            return ids
        totals = np.cumsum(weights * allowed)
        ids.append(int(np.searchsorted(totals, rng.random() * totals[-1], side="right")))
        matcher.advance(ids[-1])
    return None


@pytest.mark.parametrize("name", FAMILIES)
async def test_whatever_a_grammar_allows_is_read_as_valid_calls(real, compiler, name):
    kit, rng, num_calls = real(name), random.Random(name), 0
    tools = [t for t in TOOLS if t["function"]["name"] != "typed"]
    for fields in (
        {"tool_choice": "required"},
        {"tool_choice": NamedTool("hard")},
        {"json_schema": ANSWER},
        {},
    ):
        fields |= {"messages": QUESTION, "tools": tools}
        grammar = await grammar_for(compiler, kit, **fields)
        for ids in filter(None, (random_reply(grammar, kit, rng) for _ in range(6))):
            written = kit.tokenizer.decode(ids)
            _, text, calls = kit.read(ids, **fields)
            for called, arguments in calls:
                checker = jsonschema.FormatChecker(["date"])
                jsonschema.validate(arguments, SCHEMAS[called], format_checker=checker)
            num_calls += len(calls)
            if "tool_choice" in fields:
                assert calls and not text, written
                assert FAMILIES[name] in written
            elif "json_schema" in fields and not calls:
                jsonschema.validate(json.loads(text), ANSWER)
    assert num_calls >= 8


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "deepseekv4_1_flash"])
async def test_beside_strict_tools_the_model_may_still_answer(real, compiler, name, tokenizer):
    kit = real(name, tokenizer)
    for answer, schema in [
        ("It is <b>dry</b>, {I think}.", None),
        ('{"name": "Ada"}', None),
        ('{"parameters": {"a": 1}, "name": "now"}', None),
        ('{"name": "now"}', ANSWER),
    ]:
        fields = {"messages": QUESTION, "tools": TOOLS, "json_schema": schema}
        thought = "<think>\nHm.</think>\n\n" if name == "qwen3" else ""
        ids = kit.ids(reasoned(kit, fields, thought + answer))
        assert allows(await grammar_for(compiler, kit, **fields), ids)
        assert kit.read(ids, **fields)[1:] == (answer, [])


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm5"])
async def test_a_tool_that_is_not_checked_takes_any_text(real, compiler, name):
    kit, lax = real(name), tool("save", parameters=closed(text={"type": "string"}))
    fields = {"messages": QUESTION, "tools": [*TOOLS, lax]}
    grammar = await grammar_for(compiler, kit, **fields)
    for text in ("[tool.ruff]\nfix = true", "{% raw %}", "1\n2"):
        calls = [("save", {"text": text})]
        ids = kit.ids(reasoned(kit, fields, as_the_template_writes(kit, name, calls)))
        assert allows(grammar, ids)
        assert kit.read(ids, **fields)[2] == calls


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm5", "deepseekv4_1_flash"])
def test_a_closing_tag_inside_enforced_json_is_text(real, name):
    kit, lines = real(name, "tekken"), ['"</parameter></arg_value></｜DSML｜ parameter>\\', "b"]
    parameters = closed(lines={"type": "array", "items": {"type": "string"}})
    fields = {"messages": QUESTION, "tools": [tool("save", parameters=parameters, strict=True)]}
    calls = [("save", {"lines": lines})]
    written = reasoned(kit, fields, as_the_template_writes(kit, name, calls))
    assert kit.read(written, **fields)[1:] == ("", calls)


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
async def test_words_after_enforced_calls_end_the_reply(smol, compiler, tool_choice):
    """Were they forbidden, a small model would write calls until it ran out of tokens."""
    fields = {"messages": QUESTION, "tools": TOOLS, "tool_choice": tool_choice}
    ids = smol.ids('<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>\n\nThe')
    assert allows(await grammar_for(compiler, smol, **fields), ids)
    deltas = smol.run([*ids, *smol.ids(" time is noon.")], **fields)
    assert (len(deltas), deltas[-1].finish_reason) == (len(ids), "tool_calls")
    assert not any(delta.text for delta in deltas)


async def test_only_allowed_tools_can_be_called_but_the_model_sees_all(smol, compiler):
    fields = {"messages": QUESTION, "tools": [tool("now"), tool("rain")]}
    assert smol.render(**fields, allowed_tools=["now"]) == smol.render(**fields)
    grammar = await grammar_for(compiler, smol, **fields, allowed_tools=["now"])
    call = '<tool_call>\n{"name": "%s", "arguments": {}}'
    assert [allows(grammar, smol.ids(call % name)) for name in ("now", "rain")] == [True, False]


@pytest.mark.parametrize("tokenizer", ["special tags", "tekken"])
async def test_gpt_oss_keeps_its_channels_apart(real, compiler, tokenizer):
    kit = real("gptoss", tokenizer)
    thought = "<|channel|>analysis<|message|>Simple sum.<|end|><|start|>assistant"
    final = f"{thought}<|channel|>final<|message|>"
    assert kit.read(f"{final}Seven.", messages=QUESTION) == ("Simple sum.", "Seven.", [])
    assert kit.read("to be plain", messages=QUESTION) == ("", "to be plain", [])
    prefill = {"messages": [*QUESTION, {"role": "assistant", "content": "It"}]}
    prefill["chat_template_kwargs"] = {"continue_final_message": True}
    assert kit.read(" is dry.", **prefill) == ("", " is dry.", [])

    fields = {"messages": QUESTION, "tools": TOOLS}
    preamble = "<|channel|>commentary<|message|>Let me see.<|end|><|start|>assistant"
    call = "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}"
    ids = kit.ids(thought + preamble + call)
    assert allows(await grammar_for(compiler, kit, **fields), ids)
    assert kit.read([*ids, *kit.ids("<|call|>More")], "length", **fields) == (
        "Simple sum.",
        "Let me see.",
        [("now", {})],
    )

    fields = {"messages": QUESTION, "json_schema": ANSWER}
    ids = kit.ids(final + '{"name": "now"}')
    assert allows(await grammar_for(compiler, kit, **fields), ids)
    assert kit.read(ids, **fields) == ("Simple sum.", '{"name": "now"}', [])


def test_gemmas_thought_channel_is_reasoning(real):
    output = "<|channel>thought\nhmm<channel|>Hello"
    assert real("gemma4_v5").read(output, messages=QUESTION) == ("hmm", "Hello", [])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseekv3_v6"])
def test_a_prefill_may_end_inside_the_reasoning(real, name):
    def read(prefill, output, question="Rain?"):
        messages = [
            {"role": "user", "content": question},
            {"role": "assistant", "content": prefill},
        ]
        options = {"continue_final_message": True}
        return real(name).read(output, messages=messages, chat_template_kwargs=options)[:2]

    assert read("<think>First I", " multiply.</think>42") == (" multiply.", "42")
    assert read("It is", " 42", question="Why <think>?") == ("", " 42")


def test_a_prefill_may_be_the_reasoning_field(real):
    messages = [*QUESTION, {"role": "assistant", "content": "", "reasoning_content": "First I"}]
    options = {"continue_final_message": "reasoning_content"}
    result = real("qwen3").read(" add.</think>42", messages=messages, chat_template_kwargs=options)
    assert result == (" add.", "42", [])


def test_stop_strings_apply_to_the_answer_alone(real):
    call = '<tool_call>{"name": "f", "arguments": {"a": "END"}}</tool_call>'
    output = f"<think>I must not say END.</think>\n\n{call}Fine END more"
    result = real("qwen3").read(output, messages=QUESTION, tools=[tool("f")], stop=["END", "\n"])
    assert result == ("I must not say END.", "Fine ", [("f", {"a": "END"})])

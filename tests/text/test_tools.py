"""Tools in the prompt, in the schema that a runner enforces, and in the reply."""

import json

import jsonschema
import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.text.grammars import allows, grammar_for
from tests.text.templates import tool
from tokenline.contract import Step
from tokenline.errors import BadRequestError
from tokenline.request import NamedTool, Request


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TREE = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "const": {"$ref": "#/$defs/Leaf"},
        "child": {"$ref": "#"},
        "link": {"const": {"$ref": "#"}},
    },
    "$defs": {"Leaf": {"type": "integer"}},
}
WEATHER = tool("weather", description="Looks outside", parameters=CITY)
TOOLS = [WEATHER, tool("now"), tool("tree", parameters=TREE)]
QUESTION = [{"role": "user", "content": "Rain?"}]
CHAT = {"messages": QUESTION, "tools": TOOLS}
TWO_CALLS = [call("weather", city="東京"), call("now")]


def history(call_id="call_from_elsewhere"):
    past = {"id": call_id, "type": "function", "function": call("weather", city="Oslo")}
    return [
        *QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [past]},
        {"role": "tool", "tool_call_id": call_id, "content": "Sleet"},
    ]


def calls_of(deltas):
    parts = [part for delta in deltas for part in delta.tool_calls]
    names = {part.index: part.name for part in parts}
    return [
        call(name, **json.loads("".join(part.arguments for part in parts if part.index == index)))
        for index, name in names.items()
    ]


def tagged(calls):
    objects = (json.dumps(one, ensure_ascii=False) for one in calls)
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)


async def validator(compiler, kit, **fields):
    """Whether the grammar allows a list of calls, or an answer."""
    grammar = await grammar_for(compiler, kit, **CHAT, **fields)
    return lambda it: allows(grammar, kit.ids(tagged(it) if type(it) is list else json.dumps(it)))


def test_a_template_without_tools_gets_them_as_text(smol):
    messages = [{"role": "system", "content": "Be brief."}, *history()]
    text = smol.render(messages=messages, tools=[WEATHER])
    system, _, past, result, _ = text.split("<|im_start|>")[1:]
    assert system.startswith("system\nBe brief.\n\n")
    assert json.dumps(WEATHER["function"]) in system
    assert f"<tool_call>\n{json.dumps(call('weather', city='Oslo'))}\n</tool_call>" in past
    assert result.startswith("user\n")
    assert "Sleet" in result
    assert "own words" in result
    with_format = smol.render(messages=messages, tools=[WEATHER], json_schema=CITY)
    assert 'JSON that starts with {"city":' in with_format


def test_a_template_without_a_system_role_gets_tools_in_the_first_message(smol):
    kit = smol.with_template(
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    )
    text = kit.render(**CHAT)
    assert "Looks outside" in text
    assert text.endswith("Rain?")


def test_glm_gets_past_calls_and_results_in_its_own_form(kits):
    text = kits["tiktoken"].render(messages=history(), tools=[WEATHER])
    assert text.endswith(
        '<|assistant|>weather\n{"city": "Oslo"}<|observation|>\nSleet<|assistant|>'
    )


def test_mistral_reads_its_calls_and_takes_their_ids_back(kits):
    kit = kits["tekken"]
    deltas = kit.run(kit.ids(f"[TOOL_CALLS]{json.dumps(TWO_CALLS)}</s>"), finish="stop", **CHAT)
    assert calls_of(deltas) == TWO_CALLS
    assert not any(delta.text for delta in deltas)
    assert deltas[-1].finish_reason == "tool_calls"

    messages = history(next(part.id for delta in deltas for part in delta.tool_calls))
    reference = MistralTokenizer.from_file(kit.folder / "tekken.json")
    chat = ChatCompletionRequest.from_openai(messages, tools=[WEATHER])
    expected = reference.encode_chat_completion(chat).tokens
    assert kit.encode(messages=messages, tools=[WEATHER]).ids == expected
    foreign = kit.render(messages=history(), tools=[WEATHER])
    assert "[TOOL_RESULTS]" in foreign


def test_a_special_token_keeps_its_place_behind_held_text(kits):
    kit = kits["tekken"]
    ids = kit.ids(f"Wait[TOOL_CALLS]{json.dumps(TWO_CALLS)}")
    deltas = kit.run(ids, stop=["Wait[{!"], **CHAT)
    assert ("".join(delta.text for delta in deltas), calls_of(deltas)) == ("Wait", TWO_CALLS)


async def test_required_allows_only_calls_with_valid_arguments(smol, compiler):
    is_valid = await validator(compiler, smol, tool_choice="required")
    assert is_valid(TWO_CALLS)
    assert is_valid([call("tree", const=1, child={"const": 2}, link={"$ref": "#"})])
    for wrong in (
        call("other"),
        call("weather"),
        call("now", invented=1),
        call("tree", const="1"),
        call("tree", child={"const": "2"}),
    ):
        assert not is_valid([wrong])
    assert not is_valid([])


async def test_a_name_or_no_parallel_calls_allows_one_call(smol, compiler):
    weather, now = TWO_CALLS
    named = await validator(compiler, smol, tool_choice=NamedTool("now"))
    assert [named(calls) for calls in ([weather], [now], [now, now])] == [False, True, False]
    single = await validator(compiler, smol, tool_choice="required", parallel_tool_calls=False)
    assert [single(calls) for calls in ([weather], [now], TWO_CALLS)] == [True, True, False]


async def test_response_format_with_tools_allows_calls_or_the_answer(smol, compiler):
    is_valid = await validator(compiler, smol, json_schema=TREE)
    assert is_valid(TWO_CALLS)
    assert is_valid({"child": {"const": 1}})
    assert not is_valid({"child": TWO_CALLS})
    answer = '{"child": {"const": 1}}'
    assert smol.text(smol.ids(answer), json_schema=TREE, **CHAT) == answer
    assert calls_of(smol.run(smol.ids(tagged(TWO_CALLS)), json_schema=TREE, **CHAT)) == TWO_CALLS
    assert smol.encode(json_schema=CITY, tool_choice="none", **CHAT).constraint.is_plain_json
    assert smol.encode(**CHAT).constraint is None


async def test_a_runner_that_takes_only_a_schema_gets_calls_as_json(smol, compiler):
    request = Request(**CHAT, json_schema=CITY)
    prompt = smol.codec.encode(request, 10_000, runs_lark=False)
    grammar, _ = await compiler.compile(prompt.constraint, smol.codec.vocabulary)
    is_valid = jsonschema.Draft202012Validator(json.loads(grammar.json_schema)).is_valid
    assert is_valid({"city": "Oslo"})
    assert is_valid([*TWO_CALLS, call("tree", child={"const": 2})])
    assert not is_valid([call("tree", child={"const": "2"})])
    step = Step(smol.ids(json.dumps(TWO_CALLS)), "stop")
    assert calls_of([smol.codec.reply(request, prompt, 0, ()).push(step)]) == TWO_CALLS


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({**CHAT, "tool_choice": NamedTool("other")}, "tool_choice"),
        ({"messages": QUESTION, "tool_choice": "required"}, "tool_choice"),
        ({"prompt": "Rain?", "tools": TOOLS}, "tools"),
        ({**CHAT, "tools": TOOLS * 2}, "tools"),
        (
            {**CHAT, "tools": [tool("f", parameters={"type": "array"})], "tool_choice": "required"},
            "tools",
        ),
    ],
)
def test_tools_that_cannot_be_honoured_are_refused(smol, fields, param):
    with pytest.raises(BadRequestError) as caught:
        smol.encode(**fields)
    assert caught.value.param == param


def test_forced_calls_stream_their_arguments(smol):
    ids = smol.ids(tagged(TWO_CALLS) + "<|im_end|>")
    deltas = smol.run(ids, finish="stop", tool_choice="required", **CHAT)
    assert calls_of(deltas) == TWO_CALLS
    assert sum(bool(delta.tool_calls) for delta in deltas) > 4
    assert not any(delta.text for delta in deltas)


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_any_max_tokens_gives_one_finish_reason_and_loses_no_argument(smol, tool_choice):
    ids = smol.ids(tagged([call("weather", city="Oslo")]))
    for end in range(1, len(ids) + 1):
        deltas = smol.run(ids[:end], tool_choice=tool_choice, **CHAT)
        assert [d.finish_reason for d in deltas] == [None] * (end - 1) + ["length"]
        sent = "".join(d.text + "".join(part.arguments for part in d.tool_calls) for d in deltas)
        assert ("Oslo" in sent) == ("Oslo" in smol.decode(ids[:end]))


def test_without_parallel_calls_the_first_call_ends_the_reply(smol):
    ids = smol.ids("".join(f"<tool_call>{json.dumps(one)}</tool_call>" for one in TWO_CALLS))
    deltas = smol.run(ids, parallel_tool_calls=False, **CHAT)
    assert calls_of(deltas) == TWO_CALLS[:1]
    assert deltas[-1].finish_reason == "tool_calls"
    assert not any(delta.text for delta in deltas)


def test_calls_are_text_when_none_may_be_made(smol):
    output = f"<tool_call>{json.dumps(call('now'))}</tool_call>"
    assert smol.text(smol.ids(output), tool_choice="none", **CHAT) == output
    assert smol.text(smol.ids(output), messages=QUESTION) == output


def split_reasoning(kit, output, **fields):
    deltas = kit.run(kit.ids(output), **fields)
    return "".join(d.reasoning for d in deltas), "".join(d.text for d in deltas).lstrip()


def test_reasoning_is_parsed_only_in_the_chats_of_a_thinking_model(kits, smol):
    thinker, output = kits["sentencepiece"], "<think>Hm</think>Yes"
    assert split_reasoning(thinker, output, messages=QUESTION) == ("Hm", "Yes")
    assert split_reasoning(thinker, output, prompt="Rain?") == ("", output)
    assert split_reasoning(smol, output, messages=QUESTION) == ("", output)


def test_a_template_may_open_the_reasoning_and_a_schema_closes_it(smol):
    kit = smol.with_template("{{ messages[0].content }}<|im_start|><think>\n\n")
    assert split_reasoning(kit, "Hm</think>Yes", messages=QUESTION) == ("Hm", "Yes")
    fields = {"messages": QUESTION, "json_schema": {"type": "object"}}
    assert kit.decode(kit.encode(**fields).ids).endswith("</think>\n\n")
    assert split_reasoning(kit, "{}", **fields) == ("", "{}")
    assert split_reasoning(kit, "Hm</think>{}", **fields, reasoning_effort="low") == ("Hm", "{}")

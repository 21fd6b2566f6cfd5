"""Random chats on real templates: nothing is dropped, and our own replies are taken back."""

import itertools
import random
import re

import pytest

from tests.text.templates import TEMPLATES, past_call, tool

CHATS_PER_TEMPLATE = 10
WORD = re.compile(r"word\d+x")
MAY_BE_LEFT_OUT = {"messages.reasoning_content"}


def say(role, content):
    return {"role": role, "content": content}


def random_chat(rng):
    """Every text is a word of its own. Replies have each shape that we send."""
    words = (f"word{number}x" for number in itertools.count())
    messages = []
    for _ in range(rng.randint(1, 6)):
        kind = rng.choice(["system", "developer", "user", "user", "assistant", "calls", "calls"])
        if kind in ("system", "developer", "user"):
            messages.append(say(kind, next(words)))
            continue
        reply = say("assistant", rng.choice([next(words), None if kind == "calls" else ""]))
        if rng.random() < 0.4:
            reply["reasoning_content"] = "Hm."
        messages.append(reply)
        if kind == "calls":
            ids = [f"call_{rng.getrandbits(40)}" for _ in range(rng.randint(1, 3))]
            reply["tool_calls"] = [past_call(i, next(words), {"key": next(words)}) for i in ids]
            rng.shuffle(ids)
            messages += ({**say("tool", next(words)), "tool_call_id": i} for i in ids)
    if messages[-1]["role"] == "assistant":
        messages.append(say("user", next(words)))
    place = {"type": "object", "properties": {next(words): {"enum": [next(words)]}}}
    parameters = {
        "type": "object",
        "properties": {
            "key": {"type": "string", "description": next(words)},
            "place": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
        },
        "$defs": {"Place": place},
    }
    tools = [tool(next(words), description=next(words), parameters=parameters), tool(next(words))]
    return {"messages": messages, "tools": tools if rng.random() < 0.6 else []}


def test_the_templates_are_installed():
    assert len(TEMPLATES) > 100


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_reaches_the_prompt_whole(real, name):
    kit, rng = real(name), random.Random(name)
    for _ in range(CHATS_PER_TEMPLATE):
        chat = random_chat(rng)
        prompt = kit.encode(**chat, max_tokens=100_000)
        text = kit.tokenizer.decode(prompt.ids)
        assert set(WORD.findall(text)) == set(WORD.findall(str(chat))), chat
        assert set(prompt.ignored) <= MAY_BE_LEFT_OUT

    start = [say("system", "Be brief."), say("user", "Hi"), say("assistant", "Hello.")]
    before = kit.render(messages=[*start, say("user", "Why?")]).partition("Hello.")[0]
    for role in ("system", "developer"):
        later = kit.render(messages=[*start, say(role, "Use French."), say("user", "Why?")])
        assert later.startswith(before)
        assert "Use French." in later.removeprefix(before)


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4_v5", "gptoss", "llama3_1", "glm4moe"])
def test_a_chat_that_a_template_takes_is_not_rewritten(real, name):
    kit, key = real(name), {"type": "string", "description": "A key."}
    tools = [tool("f", description="F.", parameters={"type": "object", "properties": {"key": key}})]
    messages = [
        say("system", "Be brief."),
        say("user", "Hi"),
        {**say("assistant", ""), "tool_calls": [past_call("a", "f", {"key": "value"})]},
        {**say("tool", "Done"), "tool_call_id": "a"},
    ]
    assert kit.render(messages=messages, tools=tools) == kit.tokenizer.apply_chat_template(
        messages, tools, chat_template=TEMPLATES[name], add_generation_prompt=True, tokenize=False
    )


def test_where_a_template_takes_one_call_each_result_follows_its_own(real):
    calls = [past_call("a", "weather", {}), past_call("b", "clock", {})]
    messages = [
        say("user", "Hi"),
        {**say("assistant", None), "reasoning_content": "Both.", "tool_calls": calls},
        {**say("tool", "Noon"), "tool_call_id": "b"},
        {**say("tool", "Sleet"), "tool_call_id": "a"},
    ]
    text = real("gptoss").render(messages=messages)
    assert "<|channel|>analysis<|message|>Both.<|end|>" in text
    results = re.findall(r'functions\.(\w+) to=assistant.*?"(\w+)"', text)
    assert results == [("weather", "Sleet"), ("clock", "Noon")]
    pattern = r'"name": "(\w+)".*?ipython.*?"(\w+)"'
    assert re.findall(pattern, real("llama3_1").render(messages=messages), re.DOTALL) == results


@pytest.mark.parametrize("name", ["qwen3", "glm5", "deepseekv3_v6"])
def test_a_past_reply_that_speaks_of_the_think_tag_is_kept(real, name):
    def render(reply):
        chat = [say("user", "How?"), say("assistant", reply), say("user", "Why?")]
        return real(name, "added tags").render(messages=chat)

    assert "End it with </think> there." in render("End it with </think> there.")
    assert "Hm." not in render("<think>Hm.</think>So.")


@pytest.mark.parametrize("name", ["nemotron_3_nano", "deepseekv3"])
def test_so_is_the_last_reply_and_one_beside_a_call(real, name):
    messages = [
        say("user", "How?"),
        {**say("assistant", "Put <think> first."), "tool_calls": [past_call("a", "f", {})]},
        say("tool", "Done"),
        say("user", "And then?"),
        say("assistant", "End with </think>."),
    ]
    text = real(name, "added tags").render(messages=messages)
    assert all(message["content"] in text for message in messages)


@pytest.mark.parametrize("name", ["gemma4_v5", "gptoss"])
@pytest.mark.parametrize("schema", [{"const": "word1x"}, {"description": "word1x"}])
def test_what_stands_behind_a_reference_reaches_the_prompt(real, name, schema):
    parameters = {"properties": {"key": {"$ref": "#/$defs/Key"}}, "$defs": {"Key": schema}}
    tools = [tool("f", parameters={"type": "object", **parameters})]
    assert "word1x" in real(name).render(messages=[say("user", "Hi")], tools=tools)


def test_without_a_system_role_instructions_open_the_users_turn(real):
    text = real("gemma").render(messages=[say("system", "Be brief."), say("user", "Hi")])
    assert "<start_of_turn>user\nBe brief.\n\nHi<end_of_turn>" in text


@pytest.mark.parametrize(
    ("name", "effort", "shown"),
    [
        ("gptoss", "high", "Reasoning: high"),
        ("gptoss", "none", "Reasoning: low"),
        ("qwen3", "none", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_5_nothink", "low", "assistant\n<think>\n"),
        ("qwen3_8", "high", "xhigh"),
        ("qwen3_thinking_2507", "none", "<think>\n</think>\n\n"),
        ("deepseekv3_v6", "medium", "<｜Assistant｜><think>"),
        ("gemma4_v5", "high", "<|think|>"),
        ("mistral_medium_3_5", "low", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", "none", '"reasoning_effort": "none"'),
    ],
)
def test_a_reasoning_effort_reaches_the_template_or_its_switch(real, name, effort, shown):
    kit = real(name)
    prompt = kit.encode(messages=[say("user", "Hi")], reasoning_effort=effort)
    assert shown in kit.tokenizer.decode(prompt.ids)
    if "think>" in shown:
        assert prompt.reply_spec.is_thinking == (effort != "none")

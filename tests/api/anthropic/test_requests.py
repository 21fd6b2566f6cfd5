"""What the runner is given for a request. Prompts are held against transformers' rendering."""

import pytest

from tests.api.anthropic.test_replies import CITY, HELLO, WEATHER
from tests.support.messages import create, text_of
from tests.support.models import load_tokenizer
from tests.support.sdk import anthropic_sdk
from tests.text.templates import TEMPLATES, past_call, tool

CACHED = {"cache_control": {"type": "ephemeral"}}


def text(content, **more):
    return {"type": "text", "text": content, **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def prompt(server, **fields):
    create(server, **fields)
    return load_tokenizer().decode(server.runner.jobs[-1].prompt_ids)


def rendered(messages, **options):
    options.setdefault("add_generation_prompt", "continue_final_message" not in options)
    return load_tokenizer().apply_chat_template(
        messages, chat_template=TEMPLATES["qwen3"], tokenize=False, **options
    )


def test_blocks_become_the_chat_that_the_template_takes_and_are_counted_alike(thinker):
    def use(call_id, city):
        return {"type": "tool_use", "id": call_id, "name": "weather", "input": {"city": city}}

    note = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Bring a hat."}}
    found = {
        "type": "search_result",
        "source": "almanac",
        "title": "Oslo",
        "content": [text("Wet")],
    }
    thought = {"type": "thinking", "thinking": "Two calls.", "signature": "from elsewhere"}
    fields = {
        "system": [text("Be brief."), text("Be kind.", **CACHED)],
        "tools": [WEATHER | CACHED | {"defer_loading": True}],
        "messages": [
            user(note),
            {"role": "user", "content": "Rain?"},
            {"role": "assistant", "content": [thought, use("a", "Oslo"), use("b", "Rome")]},
            user(
                {"type": "tool_result", "tool_use_id": "b", "content": "Down", "is_error": True},
                {"type": "tool_result", "tool_use_id": "a", "content": [found]},
            ),
        ],
    }
    calls = [past_call(city, "weather", {"city": city}) for city in ("Oslo", "Rome")]
    expected = rendered(
        [
            {"role": "system", "content": "Be brief.\nBe kind."},
            {"role": "user", "content": "Note\nBring a hat.\nRain?"},
            {
                "role": "assistant",
                "content": "",
                "reasoning_content": "Two calls.",
                "tool_calls": calls,
            },
            {"role": "tool", "content": "Oslo\nalmanac\nWet"},
            {"role": "tool", "content": "Error: Down"},
        ],
        tools=[tool("weather", description=WEATHER["description"], parameters=CITY)],
    )

    assert prompt(thinker, **fields) == expected
    count = anthropic_sdk(thinker).messages.count_tokens(model="pirate", **fields)
    assert count.input_tokens == len(load_tokenizer().encode(expected))


def test_claude_codes_billing_line_and_its_two_spellings_of_a_message_leave_no_trace(thinker):
    def turn(billing, later):
        system = [text(f"x-anthropic-billing-header: cch={billing};"), text("Be brief.")]
        messages = [user(text("Hi")), {"role": "system", "content": later}]
        return prompt(thinker, system=system, messages=messages)

    chat = [("system", "Be brief."), ("user", "Hi"), ("system", "On Linux.")]
    expected = rendered([{"role": role, "content": content} for role, content in chat])
    assert turn(1, [text("On Linux.", **CACHED)]) == turn(2, "On Linux.") == expected


def test_a_last_message_from_the_assistant_is_continued(thinker):
    def prefilled(content):
        return [*HELLO["messages"], {"role": "assistant", "content": content}]

    thinker.says(" blue.")
    assert text_of(create(thinker, messages=prefilled("The sky is"))) == " blue."
    expected = rendered(prefilled("The sky is"), continue_final_message=True)
    assert prompt(thinker, messages=prefilled([text("The sky"), text(" is")])) == expected
    assert prompt(thinker, messages=prefilled("")) == rendered(HELLO["messages"])

    thinker.says(" so.\n</think>\n\nYes.")
    message = create(thinker, messages=prefilled([{"type": "thinking", "thinking": "I think"}]))
    assert (text_of(message, "thinking"), text_of(message)) == (" so.\n", "Yes.")


@pytest.mark.parametrize("kind", ["enabled", "adaptive", "disabled"])
def test_thinking_sets_the_templates_switch_whatever_the_effort(thinker, kind):
    got = prompt(thinker, thinking={"type": kind}, output_config={"effort": "high"})
    assert got == rendered(HELLO["messages"], enable_thinking=kind != "disabled")


def test_thinking_is_closed_at_its_budget(thinker):
    thinker.says("<think>\n" + "hm " * 50)
    message = create(thinker, thinking={"type": "enabled", "budget_tokens": 10}, max_tokens=40)
    assert 0 < text_of(message, "thinking").count("hm") <= 10
    assert [block.type for block in message.content] == ["thinking", "text"]


def test_sampling_and_the_user_reach_the_engine(fake, monkeypatch):
    requests, stream = [], fake.engine.stream
    monkeypatch.setattr(
        fake.engine, "stream", lambda r, *rest: requests.append(r) or stream(r, *rest)
    )
    fields = {"temperature": 0.5, "top_p": 0.9, "top_k": 7}
    create(fake, **fields, metadata={"user_id": "ada"}, output_config={"effort": "low"})
    assert {name: getattr(fake.runner.jobs[0].sampling, name) for name in fields} == fields
    assert (requests[0].user, requests[0].reasoning_effort) == ("ada", "low")


@pytest.mark.parametrize(
    ("choice", "num_calls", "is_enforced"),
    [
        ({"type": "auto"}, 2, False),
        ({"type": "auto", "disable_parallel_tool_use": True}, 1, False),
        ({"type": "any"}, 2, True),
        ({"type": "tool", "name": "weather"}, 1, True),
        ({"type": "none"}, 0, False),
    ],
)
def test_tool_choice_is_honoured(thinker, choice, num_calls, is_enforced):
    thinker.says(
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' * 2
    )
    message = create(thinker, tools=[WEATHER], tool_choice=choice)
    assert sum(block.type == "tool_use" for block in message.content) == num_calls
    assert (thinker.runner.jobs[0].grammar is not None) == is_enforced


def test_hosted_tools_and_unknown_fields_are_left_out_and_named(thinker):
    search = {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}
    fields = {"tools": [search, WEATHER], "context_management": {"edits": []}, "system": "Hello"}
    messages = [{"role": "user", "content": "Hi"}, user(text("there", id=1))]
    reply = thinker.post("/v1/messages", HELLO | fields | {"messages": messages})
    named = "context_management, messages[1].content[0].id, tools[0].web_search_20250305"
    assert reply.headers["X-Tokenline-Ignored"] == named
    assert "web_search" not in load_tokenizer().decode(thinker.runner.jobs[0].prompt_ids)


def test_an_image_from_a_tool_is_left_out_and_named(thinker):
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("Shot:"), image]}
    reply = thinker.post("/v1/messages", HELLO | {"messages": [user(result)]})
    assert reply.headers["X-Tokenline-Ignored"] == "messages[0].content[0].content[1].source"
    assert "Shot:\n[An image" in prompt(thinker, messages=[user(result)])

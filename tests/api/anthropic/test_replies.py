"""Messages and their streams, over a scripted runner, as the SDK's types have them."""

import json

import anthropic
import httpx
import pydantic
import pytest

from tests.support.fake import eventually
from tests.support.messages import create, named_events, text_of
from tests.support.models import SMOL, load_tokenizer
from tests.support.sdk import anthropic_sdk
from tokenline.api import streaming

both_ways = pytest.mark.parametrize("stream", [False, True])
HELLO = {"model": SMOL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 99}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather.", "input_schema": CITY}


def call(city):
    arguments = json.dumps({"name": "weather", "arguments": {"city": city}}, ensure_ascii=False)
    return f"<tool_call>\n{arguments}\n</tool_call>"


@both_ways
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_the_sdk_takes_two_turns_and_the_second_prompt_continues_the_first(
    thinker, stream, display
):
    client, history = anthropic_sdk(thinker), [{"role": "user", "content": "Rain in 東京?"}]
    fields = HELLO | {"tools": [WEATHER], "thinking": {"type": "adaptive", "display": display}}

    def ask():
        if not stream:
            return client.messages.create(**fields | {"messages": history})
        with client.messages.stream(**fields | {"messages": history}) as events:
            return events.get_final_message()

    thought = "<think>\nAsk 🦩.\n</think>\n\n"
    thinker.says(f"{thought}Let me see.{call('東京')}")
    first = ask()
    thinking, text, use = first.content
    assert thinking.thinking == ("" if display == "omitted" else "Ask 🦩.\n")
    assert (text.text, use.name, use.input) == ("Let me see.", "weather", {"city": "東京"})
    assert first.stop_reason == "tool_use"
    assert 0 < first.usage.output_tokens_details.thinking_tokens < first.usage.output_tokens

    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Dry."}
    history += [first.to_param(), {"role": "user", "content": [result]}]
    thinker.says("No rain.")
    second = ask()
    assert (text_of(second), second.stop_reason) == ("No rain.", "end_turn")
    before, after = (load_tokenizer().decode(job.prompt_ids) for job in thinker.runner.jobs)
    assert after.startswith(f"{before}{thought}Let me see.\n{call('東京')}<|im_end|>")
    assert "<tool_response>\nDry.\n</tool_response>" in after


@both_ways
def test_blocks_keep_the_order_in_which_they_were_written(thinker, stream):
    thinker.says(f"One.{call('Oslo')}{call('Rome' * 99)}Two.")
    message = create(thinker, stream=stream, tools=[WEATHER])
    got = [block.text if block.type == "text" else block.input for block in message.content]
    assert got == ["One.", {"city": "Oslo"}, {"city": "Rome" * 99}, "Two."]
    assert message.content[1].id != message.content[2].id


@both_ways
def test_a_call_that_is_cut_off_keeps_its_whole_values(thinker, stream):
    thinker.says('<tool_call>{"name": "weather", "arguments": {"day": 1, "city": "' + "Rome " * 200)
    message = create(thinker, stream=stream, tools=[WEATHER], max_tokens=150)
    assert (message.content[0].input, message.stop_reason) == ({"day": 1}, "max_tokens")


def test_arguments_that_json_cannot_carry_arrive_as_text(thinker):
    thinker.says('<tool_call>{"name": "weather", "arguments": {"day": 1e999}}</tool_call>')
    (use,) = create(thinker, tools=[WEATHER]).content
    assert use.input == {"arguments": '{"day": 1e999}'}


@both_ways
def test_the_stop_sequence_that_matched_is_named(fake, stream):
    fake.says("one, two; three")
    message = create(fake, stream=stream, stop_sequences=["three", "o; t"])
    assert text_of(message) == "one, tw"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "o; t")


@both_ways
@pytest.mark.parametrize(("max_tokens", "reason"), [(0, "max_tokens"), (9, "end_turn")])
def test_an_empty_reply_has_no_block(fake, stream, max_tokens, reason):
    fake.says("")
    message = create(fake, stream=stream, max_tokens=max_tokens)
    assert (message.content, message.stop_reason, message.stop_sequence) == ([], reason, None)


@both_ways
def test_a_limit_beyond_the_context_is_cut_to_fit(fake, stream):
    fake.says("word " * 99)
    messages = [{"role": "user", "content": "word " * 2000}]
    message = create(fake, stream=stream, messages=messages, max_tokens=32000)
    assert message.usage.input_tokens + message.usage.output_tokens == 2048
    assert message.stop_reason == "max_tokens"


def test_the_sdk_parses_a_typed_answer(fake):
    class Place(pydantic.BaseModel):
        city: str

    fake.says('{"city": "Oslo"}')
    message = anthropic_sdk(fake).messages.parse(**HELLO, output_format=Place)
    assert message.parsed_output == Place(city="Oslo")
    assert fake.runner.jobs[0].grammar is not None


def test_a_quiet_stream_gets_pings_and_hanging_up_stops_the_work(fake, monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.01)
    fake.runner.paused = True
    body = HELLO | {"stream": True}
    with httpx.stream("POST", f"{fake.url}/v1/messages", json=body, timeout=60) as response:
        names = (line for line in response.iter_lines() if line.startswith("event:"))
        assert [next(names) for _ in range(4)] == ["event: message_start", *["event: ping"] * 3]
        eventually(lambda: fake.runner.running == 1)
    eventually(lambda: fake.runner.running == 0)


def test_a_failing_runner_ends_the_stream_with_an_error_event(fake):
    fake.runner.script = [1234, 1234, RuntimeError()]
    last = named_events(fake.post("/v1/messages", HELLO | {"stream": True}))[-1]
    assert anthropic.types.ErrorResponse.model_validate(last).error.type == "api_error"
    with pytest.raises(anthropic.APIStatusError, match="the server failed"):
        list(anthropic_sdk(fake).messages.create(**HELLO, stream=True))

"""The Anthropic SDK against the real service, on each runner."""

import pytest

from tests.support.messages import text_of
from tests.support.models import SMOL
from tests.support.sdk import anthropic_sdk
from tests.support.server import joined

GREEDY = {"temperature": 0}  # the SDK has no argument for it
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Today's weather.", "input_schema": CITY}


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@pytest.mark.parametrize("adapter", [None, "first"])
def test_a_message_has_the_native_text(server, adapter):
    fields = {"messages": [{"role": "user", "content": "東北季風是什麼？"}], "max_tokens": 6}
    client, model = anthropic_sdk(server), adapter or SMOL
    with client.messages.stream(model=model, **fields, extra_body=GREEDY) as events:
        message = events.get_final_message()

    native = server.stream(adapter=adapter, **fields, **GREEDY)
    assert (text_of(message), message.model) == (joined(native), model)
    assert prompt_tokens(message) == native[-1]["usage"]["prompt_tokens"]


def test_the_second_turn_of_a_tool_loop_reads_the_first_from_the_cache(server, backend):
    client = anthropic_sdk(server)
    history = [{"role": "user", "content": "What is the weather in Paris?"}]
    fields = {"model": SMOL, "system": "Be brief. " * 40, "tools": [WEATHER], "extra_body": GREEDY}
    choice = {"type": "tool", "name": "get_weather"}
    first = client.messages.create(**fields, messages=history, tool_choice=choice, max_tokens=9000)
    (use,) = first.content
    assert (use.name, first.stop_reason) == ("get_weather", "tool_use")
    assert use.input["city"] in ("Paris", "Rome")

    result = {"type": "tool_result", "tool_use_id": use.id, "content": "21 degrees"}
    history += [first.to_param(), {"role": "user", "content": [result]}]
    with client.messages.stream(**fields, messages=history, tool_choice=choice, max_tokens=1) as s:
        second = s.get_final_message()
    page_tokens = {"pytorch": 32, "vllm": 128}[backend]  # only whole pages are cached
    whole_pages = prompt_tokens(first) // page_tokens * page_tokens
    assert second.usage.cache_read_input_tokens >= whole_pages > 0

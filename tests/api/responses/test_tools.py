import json
import random

import pytest

from tests.support.models import SMOL, load_tokenizer
from tests.support.responses import respond, written
from tests.support.sdk import sdk
from tokenline.api.responses.custom_input import CustomInput

both_ways = pytest.mark.parametrize("stream", [False, True])
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Tells the weather.", "parameters": CITY}
WEATHER = {"type": "function", **FUNCTION}
PATCH = {"type": "custom", "name": "patch"}
QUESTION = {"role": "user", "content": "How is Taipei?"}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def last_prompt(server):
    return load_tokenizer().decode(server.runner.jobs[-1].prompt_ids)


@both_ways
@pytest.mark.parametrize("is_stored", [False, True])
def test_the_sdk_runs_a_tool_loop_with_the_prompt_of_a_chat_completion(fake, stream, is_stored):
    client = sdk(fake)

    def create(**fields):
        fields |= {"model": SMOL, "tools": [WEATHER], "store": is_stored}
        if not stream:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as events:
            return events.get_final_response()

    fake.says("I will look.\n" + call("get_weather", city="Taipei"))
    first = create(input=[QUESTION])
    _, called = first.output
    assert (called.name, json.loads(called.arguments)) == ("get_weather", {"city": "Taipei"})

    fake.says("It rains.")
    result = {"type": "function_call_output", "call_id": called.call_id, "output": "rain"}
    if is_stored:
        second = create(input=[result], previous_response_id=first.id)
    else:
        second = create(input=[QUESTION, *first.output, result])
    assert second.output_text == "It rains."

    prompt = last_prompt(fake)
    function = {"name": called.name, "arguments": called.arguments}
    calls = [{"id": called.call_id, "type": "function", "function": function}]
    messages = [
        QUESTION,
        {"role": "assistant", "content": first.output_text, "tool_calls": calls},
        {"role": "tool", "content": "rain", "tool_call_id": called.call_id},
    ]
    tools = [{"type": "function", "function": FUNCTION}]
    client.chat.completions.create(model=SMOL, messages=messages, tools=tools)
    assert prompt == last_prompt(fake)


@both_ways
def test_items_keep_the_order_in_which_they_were_written(fake, stream):
    long = "x y " * 100  # streams in parts
    fake.says(f"A.{call('get_weather', city=long)}{call('get_weather', city='b')}B.")
    assert written(respond(fake, stream=stream, tools=[WEATHER])) == [
        ("message", "A."),
        ("function_call", json.dumps({"city": long})),
        ("function_call", '{"city": "b"}'),
        ("message", "B."),
    ]


@both_ways
def test_a_namespaced_call_goes_out_and_comes_back_under_its_own_names(fake, stream):
    tools = [{"type": "namespace", "name": "sky", "description": "Above.", "tools": [WEATHER]}]
    fake.says(call("sky__get_weather", city="Taipei"))
    (item,) = respond(fake, stream=stream, tools=tools)["output"]
    assert (item["namespace"], item["name"]) == ("sky", "get_weather")
    assert "Above." in last_prompt(fake)

    result = {"type": "function_call_output", "call_id": item["call_id"], "output": "rain"}
    respond(fake, input=[QUESTION, item, result], tools=tools)
    assert "sky__get_weather" in last_prompt(fake).partition(QUESTION["content"])[2]


@both_ways
def test_a_custom_tool_takes_plain_text(fake, stream):
    text = '*** Begin\n+print("雨 🌧️\\n")\n' * 6
    fake.says(call("patch", input=text))
    first = respond(fake, stream=stream, tools=[PATCH])
    assert written(first) == [("custom_tool_call", text)]

    output = [{"type": "input_text", "text": "It applied."}]
    call_id = first["output"][0]["call_id"]
    result = {"type": "custom_tool_call_output", "call_id": call_id, "output": output}
    respond(fake, input=[result], previous_response_id=first["id"], tools=[PATCH])
    assert json.dumps(text, ensure_ascii=False) in last_prompt(fake)
    assert "It applied." in last_prompt(fake)


def test_tools_in_an_item_stay_on_offer_in_the_chat(fake):
    offer = {"type": "additional_tools", "role": "developer", "tools": [PATCH, WEATHER]}
    fake.says(call("patch", input="a"))
    first = respond(fake, input=[offer, offer, QUESTION])
    second = respond(
        fake, previous_response_id=first["id"], tools=[WEATHER | {"description": "New."}]
    )

    assert written(first) == written(second) == [("custom_tool_call", "a")]
    assert "New." in last_prompt(fake) and FUNCTION["description"] not in last_prompt(fake)
    listed = sdk(fake).responses.input_items.list(second["id"], order="asc").data
    assert [item.type for item in listed] == [
        *["additional_tools"] * 2,
        "message",
        "custom_tool_call",
        "message",
    ]


def test_a_custom_tools_grammar_is_shown_and_named_as_not_enforced(fake):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"}
    reply = fake.post("/v1/responses", {"input": "Hi", "tools": [PATCH | {"format": grammar}]})
    assert reply.headers["X-Tokenline-Ignored"] == "tools[0].format"
    assert "start: HUNK+" in last_prompt(fake)


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "custom", "name": "patch"},
        {"type": "allowed_tools", "mode": "required", "tools": [PATCH, {"type": "web_search"}]},
    ],
)
def test_a_tool_choice_is_enforced(fake, choice):
    response = respond(fake, tools=[WEATHER, PATCH], tool_choice=choice, max_output_tokens=1)
    assert response["tool_choice"] == choice
    assert fake.runner.jobs[-1].grammar is not None


def test_a_call_that_is_cut_off_is_incomplete(fake):
    fake.says(call("get_weather", city="x y " * 100))
    (item,) = respond(fake, stream=True, tools=[WEATHER], max_output_tokens=190)["output"]
    assert (item["type"], item["status"]) == ("function_call", "incomplete")


def read_in_parts(arguments, size):
    reader = CustomInput()
    parts = [reader.feed(arguments[i : i + size]) for i in range(0, len(arguments), size)]
    return "".join(parts), reader.finish()


def test_custom_input_streams_and_is_what_json_reads_however_it_is_cut():
    chance = random.Random(0)
    for _ in range(200):
        text = "".join(chance.choices('a"\\\n/u雨🌧\x01', k=chance.randrange(12)))
        arguments = json.dumps({"input": text, "more": "x"}, ensure_ascii=chance.random() < 0.5)
        assert read_in_parts(arguments, chance.randrange(1, 9)) == (text, "")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"code": "a"}', "a"),
        ('{"n": 1, "input": "a"}', "a"),
        ('{"n": 1}', '{"n": 1}'),
        (r'{"input": "\ud83c\ud83c!\udf27"}', "\ufffd\ufffd!\ufffd"),
    ],
)
def test_custom_input_of_another_shape_is_not_lost(arguments, text):
    assert "".join(read_in_parts(arguments, 1)) == text


def test_text_that_could_begin_a_stop_string_stays_before_the_call(fake):
    fake.says("I will look.\n" + call("get_weather", city="Taipei"))
    plain = written(respond(fake, tools=[WEATHER]))
    assert written(respond(fake, tools=[WEATHER], stop=["\nObservation:"])) == plain
    assert [kind for kind, _ in plain] == ["message", "function_call"]


def test_an_image_from_a_tool_is_left_out_and_named(fake):
    parts = [{"type": "input_text", "text": "Shot:"}, {"type": "input_image", "image_url": "data:"}]
    output = {"type": "function_call_output", "call_id": "a", "output": parts}
    reply = fake.post("/v1/responses", {"input": [QUESTION, output]})
    assert reply.headers["X-Tokenline-Ignored"] == "input[1].output[1].image_url"
    assert "Shot:\n[An image" in last_prompt(fake)


def test_a_faulty_schema_is_named_where_the_client_wrote_it(fake):
    faulty = {"name": "f", "strict": True, "parameters": {"properties": {"a": {"type": "word"}}}}
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "n", "tools": [WEATHER, faulty]}]
    error = fake.post("/v1/responses", {"input": "Hi", "tools": tools}).json()["error"]
    assert error["param"] == "tools[1].tools[1].parameters"


def test_the_limit_on_messages_holds_for_items(fake):
    error = fake.post("/v1/responses", {"input": [QUESTION] * 4097}).json()["error"]
    assert error["param"] == "input" and "TOKENLINE_MAX_MESSAGES" in error["message"]

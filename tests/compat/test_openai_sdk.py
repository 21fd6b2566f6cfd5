"""The OpenAI SDK against the real service."""

import json
from typing import Literal

import jsonschema
import openai
import pytest
import torch
from pydantic import BaseModel

from tests.support.compare import reference_logprobs
from tests.support.models import SMOL, hub_folder, load_reference, load_tokenizer
from tests.support.sdk import sdk
from tests.support.server import joined

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK, of `/v1/completions`

QUESTION = {"model": SMOL, "messages": [{"role": "user", "content": "How warm is it in Paris?"}]}
GREEDY = {"temperature": 0, "max_tokens": 6}


class Weather(BaseModel):
    """Get the weather in a city."""

    city: Literal["Paris", "Rome"]


@pytest.fixture(scope="module")
def client(server):
    with sdk(server) as client:
        yield client


def test_models_are_the_base_and_its_adapters(client):
    listed = {model.id: model for model in client.models.list()}

    assert next(iter(listed)) == SMOL
    assert listed["first"].parent == listed["second"].parent == SMOL
    assert client.models.retrieve(SMOL) == listed[SMOL]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("third")


def test_a_chat_equals_the_native_stream_on_the_model_that_it_names(server, client):
    seen = []
    for model, adapter in [(SMOL, None), ("first", "first")]:
        native = server.stream(messages=QUESTION["messages"], adapter=adapter, logprobs=0, **GREEDY)
        fields = QUESTION | GREEDY | {"model": model}
        whole = client.chat.completions.create(**fields, logprobs=True)
        with client.chat.completions.stream(**fields) as stream:
            deltas = [event.delta for event in stream if event.type == "content.delta"]

        logprobs = [entry.logprob for entry in whole.choices[0].logprobs.content]
        assert whole.model == model
        assert whole.choices[0].message.content == "".join(deltas) == joined(native)
        assert logprobs == pytest.approx(
            [e["logprob"] for e in joined(native, "logprobs")], abs=1e-3
        )
        seen.append(logprobs)
    assert seen[0] != pytest.approx(seen[1], abs=1e-2)


def test_echo_scores_a_prompt_as_transformers_does(server):
    ids = load_tokenizer().encode("The monsoon, 東北季風, brings rain.")
    reply = sdk(server, strict=False).completions.create(
        model=SMOL, prompt=[ids, ids[:4]], echo=True, logprobs=1, max_tokens=0
    )

    reference = reference_logprobs(load_reference(hub_folder()), ids[:1], ids[1:])
    expected = [None, *reference[torch.arange(len(ids) - 1), ids[1:]].tolist()]
    long, short = (choice.logprobs for choice in reply.choices)
    assert long.token_logprobs == pytest.approx(expected, abs=1e-3)
    assert short.token_logprobs == pytest.approx(expected[:4], abs=1e-3)
    best = [max(top.values()) for top in long.top_logprobs[1:]]
    assert best == pytest.approx(reference.max(-1).values.tolist(), abs=1e-3)


def test_a_repeated_prompt_reports_cached_tokens(client):
    fields = {"model": SMOL, "prompt": list(range(3000, 3160)), "max_tokens": 1}
    first, second = (client.completions.create(**fields).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens >= 128


def test_only_a_seed_repeats_a_sample(client):
    def sample(**seed):
        fields = {"model": SMOL, "prompt": "Words:", "temperature": 2, "max_tokens": 4}
        return client.completions.create(**fields, **seed, extra_body={"min_tokens": 4}).choices

    assert sample() != sample()
    assert sample(seed=3) == sample(seed=3)


def test_parse_returns_the_asked_type(client):
    reply = client.chat.completions.parse(**QUESTION, temperature=0, response_format=Weather)
    assert reply.choices[0].message.parsed == Weather(city="Paris")


def test_a_forced_tool_call_makes_the_round_trip(client):
    tools = [openai.pydantic_function_tool(Weather)]
    choice = {"type": "function", "function": {"name": "Weather"}}
    fields = QUESTION | {"temperature": 0, "tools": tools}
    with client.chat.completions.stream(**fields, tool_choice=choice) as stream:
        (asked,) = stream.get_final_completion().choices

    (call,) = asked.message.tool_calls
    assert (asked.finish_reason, call.function.parsed_arguments.city) == ("tool_calls", "Paris")
    result = {"role": "tool", "tool_call_id": call.id, "content": "21 degrees"}
    fields["messages"] = [*fields["messages"], asked.message, result]
    answer = client.chat.completions.create(**fields, tool_choice="none", max_tokens=4)
    assert answer.choices[0].message.content


def test_a_strict_schema_that_cannot_be_enforced_gets_400(client):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    json_schema = {"name": "set", "schema": schema, "strict": True}
    response_format = {"type": "json_schema", "json_schema": json_schema}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        client.chat.completions.create(**QUESTION, response_format=response_format, stream=True)


def test_100_samples_under_a_nested_schema_validate_or_run_out(client):
    def record(**properties):
        closed = {"required": list(properties), "additionalProperties": False}
        return {"type": "object", "properties": properties} | closed

    digit = {"type": "integer", "minimum": 0, "maximum": 9}
    digits = {"type": "array", "items": digit, "minItems": 1, "maxItems": 2}
    schema = record(a=record(b=digits, c={"type": "string", "maxLength": 4}))
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    reply = client.completions.create(
        model=SMOL,
        prompt="JSON:",
        extra_body={"response_format": response_format},
        n=100,
        seed=0,
        max_tokens=24,
    )

    ended = [choice.text for choice in reply.choices if choice.finish_reason != "length"]
    for text in ended:
        jsonschema.validate(json.loads(text), schema)
    assert len(reply.choices) == 100
    assert len(set(ended)) >= 30

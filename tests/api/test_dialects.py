"""What holds in every dialect, and the smaller dialects' own rules, over a scripted runner."""

import json

import httpx
import pytest

from tests.support.dialects import DIALECTS, LLAMAINDEX, ask, sse_events
from tests.support.fake import eventually
from tests.support.models import SMOL

AWKWARD = "東北季風\u2028뷁🦩\x85\0\n\ndata: [DONE]"
each_dialect = pytest.mark.parametrize("dialect", DIALECTS)


@each_dialect
@pytest.mark.parametrize("stream", [False, True])
def test_awkward_text_arrives_as_the_model_wrote_it(fake, dialect, stream):
    fake.says(AWKWARD)
    assert ask(fake, dialect, "Hi", stream=stream, max_tokens=99) == AWKWARD


@each_dialect
def test_a_prompt_over_the_context_gets_400_even_when_streamed(fake, dialect):
    with pytest.raises(httpx.HTTPStatusError) as refusal:
        ask(fake, dialect, "word " * 3000, stream=True)
    assert refusal.value.response.status_code == 400
    assert refusal.value.response.json()["error"]["code"] == "context_length_exceeded"


@each_dialect
def test_a_failing_runner_ends_the_stream_with_an_error(fake, dialect):
    fake.runner.script = [1234, 1234, RuntimeError()]
    path, body = DIALECTS[dialect].request("Hi", True, {})
    last = fake.post(path, body).text.replace("\0", "\n").strip().splitlines()[-1]
    assert json.loads(last.removeprefix("data: "))["error"]["code"] == "internal_error"


@each_dialect
def test_hanging_up_on_a_stream_stops_the_work(fake, dialect):
    fake.runner.paused = True
    path, body = DIALECTS[dialect].request("Hi", True, {})
    with httpx.stream("POST", fake.url + path, json=body, timeout=60):
        eventually(lambda: fake.runner.running == 1)
    eventually(lambda: fake.runner.running == 0)


def test_the_api_docs_show_a_body_for_each_route_and_their_examples_work(fake):
    document = httpx.get(f"{fake.url}/openapi.json").json()
    paths = ["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize", "/generate"]
    paths += ["/completions", "/v1/generate", "/v1/generate_stream", "/v1/helpers/messages"]
    for path in paths:
        content = document["paths"][path]["post"]["requestBody"]["content"]
        name = content["application/json"]["schema"]["$ref"].split("/")[-1]
        (example,) = document["components"]["schemas"][name]["examples"]
        assert fake.post(path, example).status_code == 200, path


@pytest.mark.parametrize("agent", ["LlamaIndex-VLLMClient", "Test Client"])
def test_llamaindex_finds_text_at_openais_route(fake, agent):
    fake.says(" there")
    body = LLAMAINDEX | {"prompt": "Hi", "use_beam_search": False}
    headers = {"User-Agent": agent}

    assert fake.post("/v1/completions", body, headers=headers).json() == {"text": ["Hi there"]}
    assert "choices" in fake.post("/v1/completions", body | {"model": SMOL}, headers=headers).json()
    assert "choices" in fake.post("/v1/completions", body).json()


@pytest.mark.parametrize("output", ["", " a b c"])
def test_llamaindex_snapshots_grow_until_they_hold_every_choice(fake, output):
    fake.says(output)
    reply = fake.post("/generate", {"prompt": "Hi", "n": 4, "stream": True})

    snapshots = [json.loads(chunk)["text"] for chunk in reply.text.split("\0") if chunk]
    assert snapshots[-1] == [f"Hi{output}"] * 4
    assert all(f"Hi{output}".startswith(text) for texts in snapshots for text in texts)
    assert len(snapshots) < 4 * 3


def test_openllm_events_sum_logprobs_and_finish_once(fake):
    fake.says("뷁")
    body = {"prompt": "Hi", "llm_config": {"n": 2}}
    events = sse_events(fake.post("/v1/generate_stream", body))

    steps = len(fake.runner.script) + 1
    assert [event["finished"] for event in events] == [False] * (2 * steps - 1) + [True]
    assert all(event["outputs"][0]["token_ids"] for event in events)
    assert events[-1]["outputs"][0]["cumulative_logprob"] == -0.5 * steps


def test_openllm_options_go_by_their_own_names_flat_or_grouped(fake):
    options = {"max_new_tokens": 5, "min_new_tokens": 2, "num_beams": 1, "use_cache": True}
    fake.says(" a b c")
    for config in (options, {"generation_config": options}):
        reply = fake.post("/v1/generate", {"prompt": "Hi", "llm_config": config, "stop": [" c"]})
        job = fake.runner.jobs[-1]
        assert (job.max_tokens, job.sampling.min_tokens) == (5, 2)
        assert reply.json()["outputs"][0]["text"] == " a b"

    refusal = fake.post("/v1/generate", {"prompt": "Hi", "llm_config": {"num_beams": 4}})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "num_beams")

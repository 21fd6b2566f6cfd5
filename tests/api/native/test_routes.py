import json

import httpx
import pytest

from tests.support.fake import eventually
from tests.support.models import SMOL, load_tokenizer
from tests.support.server import joined
from tests.support.wire import assert_whole, parse_lines, posted
from tokenline.api import streaming
from tokenline.contract import Sampling
from tokenline.engine import generation
from tokenline.errors import UnavailableError

CHAT = [{"role": "user", "content": "Hi"}]
ENDLESS = {"prompt": "a", "ignore_eos": True}


def test_events_have_the_documented_shape(fake):
    fake.says("Hello")
    hello, end = load_tokenizer().encode("Hello<|im_end|>")
    reply = fake.post("/v1/stream", {"prompt": [5, 6, 7]})
    start, *rest = parse_lines([reply.content])
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert reply.headers["x-accel-buffering"] == "no"
    assert start.pop("id").startswith("gen-")
    assert start == {"type": "start", "seq": 0, "model": SMOL, "adapter": None, "prompt_tokens": 3}
    delta = {"type": "delta", "index": 0, "finish_reason": None}
    usage = {"prompt_tokens": 3, "cached_tokens": 0, "completion_tokens": 2}
    assert rest == [
        delta | {"seq": 1, "offset": 0, "text": "Hello", "token_ids": [hello]},
        delta | {"seq": 2, "offset": 5, "text": "", "token_ids": [end], "finish_reason": "stop"},
        {"type": "done", "seq": 3, "usage": usage},
    ]


def test_every_line_parses_for_a_reader_that_splits_on_unicode_line_ends(fake):
    fake.says(text := "a\u2028b\u2029c\x85d\x0b\x1c\r\n東")
    lines = fake.post("/v1/stream", {"prompt": "a"}).text.splitlines()
    assert joined([json.loads(line) for line in lines]) == text


def test_sampling_fields_reach_the_runner_and_each_choice_has_its_seed(fake):
    fields = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 7,
        "min_p": 0.1,
        "repetition_penalty": 1.2,
        "presence_penalty": 0.3,
        "frequency_penalty": -0.4,
        "min_tokens": 1,
        "logprobs": 2,
    }
    events = fake.stream(prompt="a", n=2, seed=2**63 - 1, logit_bias={"9": -3}, **fields)
    assert_whole(events, choices=2)
    assert [job.sampling for job in fake.runner.jobs] == [
        Sampling(seed=seed, logit_bias={9: -3}, **fields) for seed in (2**63 - 1, -(2**63))
    ]
    assert [len(entry["top"]) for entry in joined(events, "logprobs")] == [2, 2]


def test_null_means_unset_and_max_tokens_is_then_the_rest_of_the_context(fake):
    fake.stream(prompt=[1] * 48, messages=None, max_tokens=None, top_p=None, stop=None, top_k=-1)
    assert fake.runner.jobs[0].max_tokens == 2000
    assert fake.runner.jobs[0].sampling == Sampling()


def test_a_nucleus_of_nothing_is_the_best_token(fake):
    fake.stream(prompt="a", top_p=0)
    assert fake.runner.jobs[0].sampling == Sampling(top_k=1)


def test_a_call_that_was_cut_off_can_be_sent_back(fake):
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo'}}
    result = {"role": "tool", "tool_call_id": "1", "content": "bad JSON"}
    fake.stream(messages=[*CHAT, {"role": "assistant", "tool_calls": [call]}, result])
    assert "Oslo" in load_tokenizer().decode(fake.runner.jobs[0].prompt_ids)


def test_a_prompt_is_scored_once_for_all_choices(fake):
    body = {"prompt": [5, 6, 7], "echo": True, "logprobs": 1, "n": 3, "max_tokens": 0}
    choices = fake.post("/v1/completions", body).json()["choices"]
    assert [choice["logprobs"]["token_logprobs"] for choice in choices] == [[None, -0.5, -0.5]] * 3
    assert [job.sampling.prompt_logprobs for job in fake.runner.jobs] == [1, None, None]
    too_many = body | {"prompt": [5] * 2000, "logprobs": 20, "n": 128}
    assert fake.post("/v1/completions", too_many).json()["error"]["code"] == "limit_exceeded"


def test_a_stop_string_ends_the_work(fake):
    fake.says("one two three four five")
    events = fake.stream(**ENDLESS, stop="o thr")
    assert joined(events) == "one tw"
    assert events[-1]["usage"]["completion_tokens"] == 3
    assert fake.runner.running == 0


@pytest.mark.parametrize(
    ("fields", "status", "param", "words"),
    [
        ({"prompt": None}, 400, None, "exactly one of prompt and messages"),
        ({"messages": CHAT}, 400, None, "exactly one of prompt and messages"),
        ({"temprature": 1}, 400, "temprature", "unknown field"),
        ({"prompt": 5}, 400, "prompt", "a string or a list of token ids"),
        ({"prompt": [1, 49152]}, 400, "prompt", "49152, but ids run from 0 to 49151"),
        ({"prompt": [-1]}, 400, "prompt", "-1"),
        ({"prompt": "word " * 3000}, 400, "prompt", "2048"),
        ({"prompt": [1] * 2048}, 400, "prompt", "2048"),
        ({"max_tokens": 2048}, 400, "max_tokens", "leaves 2047"),
        ({"max_tokens": "5"}, 400, "max_tokens", "integer (got '5')"),
        ({"max_tokens": True}, 400, "max_tokens", "integer"),
        ({"max_tokens": 2, "min_tokens": 3}, 400, "min_tokens", "over max_tokens of 2"),
        ({"temperature": -1}, 400, "temperature", "greater than or equal to 0 (got -1)"),
        ({"top_p": 1.5}, 400, "top_p", "less than or equal to 1"),
        ({"seed": 2**64}, 400, "seed", str(2**64)),
        ({"n": 129}, 400, "n", "129, over the limit of 128"),
        ({"n": 10**4000}, 400, "n", "less than"),
        ({"tools": [{}] * 32768}, 400, None, "limit of 32768 (TOKENLINE_MAX_JSON_OBJECTS)"),
        ({"logprobs": 21}, 400, "logprobs", "21, over the limit of 20"),
        ({"stop": [""]}, 400, "stop", "empty"),
        ({"stop": ["a"] * 65}, 400, "stop", "65, over the limit of 64"),
        ({"stop": ["a" * 2049] * 2}, 400, "stop", "4098, over the limit of 4096"),
        ({"stop_token_ids": [10**6]}, 400, "stop_token_ids", "1000000"),
        ({"logit_bias": {"x": 1}}, 400, "logit_bias", "should be a token id"),
        ({"logit_bias": {"1": 101}}, 400, "logit_bias", "-100 to 100"),
        ({"logit_bias": {"50000": 1}}, 400, "logit_bias", "50000"),
        ({"adapter": "absent"}, 404, "adapter", "absent"),
        ({"tool_choice": "required"}, 400, "tool_choice", "no tools"),
        ({"response_format": {"type": "json_schema"}}, 400, "response_format", "json_schema"),
        ({"prompt": None, "messages": []}, 400, "messages", "at least 1"),
        ({"prompt": None, "messages": CHAT * 4097}, 400, "messages", "limit of 4096"),
        ({"prompt": None, "messages": [{"role": "user"}]}, 400, "messages[0]", "needs content"),
        ({"prompt": None, "messages": [{"role": "x"}]}, 400, "messages[0].role", "'user'"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(fake, fields, status, param, words):
    reply = fake.post("/v1/stream", {"prompt": "a"} | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (status, param)
    assert words in error["message"]
    assert set(error) == {"message", "type", "param", "code"}
    assert not fake.runner.jobs


class Panic(BaseException):
    """Like a panic in a Rust library, it is no `Exception`."""


@pytest.mark.parametrize(
    ("failure", "code"),
    [
        (UnavailableError("the engine died"), "not_ready"),
        (OSError("/secret/path"), "internal_error"),
        (Panic("/secret/path"), "internal_error"),
    ],
)
def test_a_failure_on_the_third_token_is_the_last_event(fake, failure, code):
    fake.runner.script = [100, 101, failure]
    events = fake.stream(prompt="a")
    assert [event["type"] for event in events] == ["start", "delta", "delta", "error"]
    assert (events[3]["seq"], events[3]["error"]["code"]) == (3, code)
    assert "secret" not in events[3]["error"]["message"]
    fake.says("fine")
    assert joined(fake.stream(prompt="a")) == "fine"


def test_a_quiet_stream_gets_pings(fake, monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.02)
    fake.runner.paused = True
    with httpx.stream("POST", f"{fake.url}/v1/stream", json=ENDLESS, timeout=60) as reply:
        lines = reply.iter_lines()
        assert json.loads(next(lines))["type"] == "start"
        assert next(lines) == next(lines) == '{"type":"ping"}'


def test_delete_ends_each_choice_as_cancelled(fake):
    fake.runner.delay = 0.05
    body = ENDLESS | {"n": 2}
    with httpx.stream("POST", f"{fake.url}/v1/stream", json=body, timeout=60) as reply:
        lines = reply.iter_lines()
        events = [json.loads(next(lines)) for _ in range(3)]
        assert httpx.delete(f"{fake.url}/v1/stream/{events[0]['id']}").status_code == 204
        events += map(json.loads, lines)
    assert_whole(events, choices=2)
    assert [event["finish_reason"] for event in events[-3:-1]] == ["cancelled"] * 2
    assert fake.runner.running == 0


@pytest.mark.parametrize("path", ["/v1/stream", "/generate"], ids=["streamed", "whole"])
def test_a_hang_up_cancels_the_work(fake, path):
    fake.runner.paused = True
    with posted(fake.url, path, {"prompt": "a", "n": 2}):
        eventually(lambda: fake.runner.running == 2)
    eventually(lambda: fake.runner.running == 0)


def test_a_client_that_stops_reading_is_dropped_and_others_go_on(fake, monkeypatch):
    monkeypatch.setattr(generation, "MAX_UNREAD_EVENTS", 200)
    with posted(fake.url, "/v1/stream", ENDLESS | {"n": 16, "logprobs": 20}) as connection:
        eventually(lambda: fake.runner.jobs and fake.runner.running == 0)
        assert_whole(fake.stream(prompt="a"))
        received = b""
        while not received.endswith(b"0\r\n\r\n"):
            received = received[-1000:] + connection.recv(1 << 20)
    assert b'"code":"slow_reader"' in received


def test_a_runner_that_is_not_ready_gives_503(fake):
    fake.runner.ready = False
    assert fake.post("/v1/stream", {"prompt": "a"}).json()["error"]["code"] == "not_ready"
    assert httpx.get(f"{fake.url}/health").status_code == 503


def test_wrong_routes_and_methods_have_the_error_shape(fake):
    missing, wrong = httpx.get(f"{fake.url}/v2/stream"), httpx.get(f"{fake.url}/v1/stream")
    assert (missing.status_code, missing.json()["error"]["code"]) == (404, "no_route")
    assert (wrong.status_code, wrong.json()["error"]["code"]) == (405, "wrong_method")

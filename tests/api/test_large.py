"""Large requests and replies: their bounds, and the threads that they run on."""

import json
import threading

import pytest

from tests.support.fake import eventually, serve_fake
from tests.support.wire import posted
from tokenline.api import replies
from tokenline.api.fields.chat import ChatMessage
from tokenline.api.fields.generation import SamplingFields
from tokenline.api.guards import parsing

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
PROMPT = {"prompt": "Hi"}


@pytest.fixture(scope="module")
def bounded():
    with serve_fake(max_reply_logprobs=600) as server:
        yield server


def code(reply):
    return reply.json()["error"]["code"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/stream", CHAT),
        ("/v1/chat/completions", CHAT),
        ("/v1/completions", PROMPT),
        ("/generate", PROMPT),
        ("/v1/generate", PROMPT | {"llm_config": {}}),
        ("/v1/helpers/messages", CHAT),
        ("/tokenize", CHAT),
    ],
)
def test_a_large_body_is_worked_on_by_the_thread_for_large_ones(fake, monkeypatch, path, body):
    threads = set()

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*args, **options):
            threads.add(threading.current_thread().name)
            return original(*args, **options)

        monkeypatch.setattr(owner, name, watched)

    watch(parsing, "from_json")
    watch(SamplingFields, "build_request")
    watch(ChatMessage, "to_message")
    watch(fake.engine.codec, "encode")
    assert fake.post(path, None, content=json.dumps(body).ljust(300_000)).status_code == 200
    assert threads == {"large-work_0"}


def test_so_is_a_small_body_with_very_many_messages(fake, monkeypatch):
    threads, encode = [], fake.engine.codec.encode

    def watched(*args, **options):
        threads.append(threading.current_thread().name)
        return encode(*args, **options)

    monkeypatch.setattr(fake.engine.codec, "encode", watched)
    assert fake.post("/tokenize", {"messages": CHAT["messages"] * 600}).status_code == 200
    assert threads == ["large-work_0"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": [5, 6], "echo": True, "logprobs": 2, "prompt_logprobs": 1}),
        ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 2}),
        ("/v1/generate", PROMPT | {"llm_config": {"logprobs": 2, "prompt_logprobs": 2}}),
        ("/generate", PROMPT | {"n": 3}),
        ("/tokenize", {"prompt": "東 " * 100, "return_token_strs": True}),
    ],
)
def test_a_reply_written_in_pieces_is_the_same_json(fake, monkeypatch, path, body):
    def read(reply):
        return reply.raise_for_status().json() | {"id": 0, "created": 0, "request_id": 0}

    fake.says('東\u2028 "a"' * 30)
    monkeypatch.setattr(replies, "TINY_BYTES", 10**9)
    at_once = read(fake.post(path, body))
    monkeypatch.setattr(replies, "TINY_BYTES", 0)
    monkeypatch.setattr(replies, "CHUNK_BYTES", 100)
    in_pieces = fake.post(path, body)
    assert in_pieces.headers["Transfer-Encoding"] == "chunked"
    assert read(in_pieces) == at_once


@pytest.mark.parametrize(
    ("fits", "one_more"),
    [
        ({"max_tokens": 100}, {"max_tokens": 101}),
        ({"max_tokens": 50, "n": 2}, {"n": 3}),
        ({"max_tokens": 50, "prompt": ["a", "b"]}, {"prompt": ["a", "b", "c"]}),
        ({"max_tokens": 0, "echo": True, "prompt": [5] * 100}, {"max_tokens": 1}),
        ({"echo": True, "stream": True, "prompt": [5] * 100}, {"n": 2}),
    ],
)
def test_the_logprobs_of_a_reply_are_bounded(bounded, fits, one_more):
    body = PROMPT | {"logprobs": 5} | fits
    assert bounded.post("/v1/completions", body).status_code == 200
    assert code(bounded.post("/v1/completions", body | one_more)) == "limit_exceeded"


def test_with_no_max_tokens_a_whole_reply_ends_at_the_bound_and_a_stream_does_not(bounded):
    body = CHAT | {"logprobs": True, "top_logprobs": 5}
    for stream in (False, True):
        bounded.post("/v1/chat/completions", body | {"stream": stream}).raise_for_status()
    whole, streamed = bounded.runner.jobs[-2:]
    assert (whole.max_tokens, streamed.max_tokens) == (100, 2048 - len(streamed.prompt_ids))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"prompt": "a" * 400}),
        ("/v1/completions", {"prompt": "a" * 400, "echo": True}),
        ("/v1/completions", {"prompt": [1234] * 100, "echo": True}),
    ],
)
def test_the_echo_of_a_prompt_is_bounded(fake, monkeypatch, path, body):
    monkeypatch.setattr(replies, "MAX_ECHOED_CHARS", 1000)
    assert fake.post(path, body).status_code == 200
    assert code(fake.post(path, body | {"n": 11})) == "limit_exceeded"


@pytest.mark.parametrize(
    ("path", "make_body"),
    [
        ("/v1/stream", lambda: PROMPT | {"logit_bias": dict.fromkeys(range(2**18 + 1), 1)}),
        ("/v1/stream", lambda: PROMPT | {"logit_bias": dict.fromkeys(range(9000), 1), "n": 128}),
        ("/v1/stream", lambda: PROMPT | {"stop_token_ids": [1] * 9000, "n": 128}),
        ("/detokenize", lambda: {"tokens": [1] * (2**18 + 1)}),
        ("/tokenize", lambda: {"prompt": " " * 4_000_000}),
        ("/tokenize", lambda: {"prompt": " " * 1_000_000}),
    ],
)
def test_work_without_use_is_refused(fake, path, make_body):
    assert code(fake.post(path, make_body())) == "limit_exceeded"


def test_another_request_does_not_queue_behind_all_choices_of_one(fake):
    fake.runner.paused = True
    with posted(fake.url, "/v1/stream", {"prompt": [5], "n": 128}):
        eventually(lambda: fake.runner.running)
        with posted(fake.url, "/v1/stream", {"prompt": [6]}):
            eventually(lambda: [6] in [job.prompt_ids for job in fake.runner.jobs])
            assert len(fake.runner.jobs) + fake.engine.status().waiting == 129
            assert len(fake.runner.jobs) < 20
    eventually(lambda: fake.runner.running == 0)

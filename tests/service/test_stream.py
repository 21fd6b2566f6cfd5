"""The native stream from a real `bentoml serve` process and a real model."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.compare import assert_greedy
from tests.support.fake import eventually
from tests.support.models import hub_folder, load_reference, load_tokenizer
from tests.support.server import joined
from tests.support.wire import assert_whole, parse_lines, posted

QUESTION = [{"role": "user", "content": "What is the weight of the earth?"}]
SENTENCE = "東北季風帶來的降雨使得台灣的氣候溼潤。"
ENDLESS = {"prompt": "Count:", "ignore_eos": True}


def read_both_ways(server, **body):
    """One reply's events, checked to be the same read byte by byte and all at once."""
    with httpx.stream("POST", f"{server.url}/v1/stream", json=body, timeout=300) as reply:
        single_bytes = list(reply.iter_raw(1))
    events = parse_lines(single_bytes)
    assert parse_lines([b"".join(single_bytes)]) == events
    assert_whole(events)
    return events


def decode(ids):
    return load_tokenizer().decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("adapter", [None, "first"])
def test_a_reply_is_one_object_a_line_and_holds_only_what_the_model_wrote(
    server, smol_adapters, adapter
):
    events = read_both_ways(
        server, messages=QUESTION, adapter=adapter, temperature=0, max_tokens=12, logprobs=0
    )
    prompt_ids = load_tokenizer().apply_chat_template(
        QUESTION, add_generation_prompt=True, return_dict=False
    )
    ids = joined(events, "token_ids")
    reference = load_reference(hub_folder(), smol_adapters.get(adapter))
    assert_greedy(reference, prompt_ids, ids, [e["logprob"] for e in joined(events, "logprobs")])
    assert joined(events) == decode(ids)
    assert events[0]["prompt_tokens"] == len(prompt_ids)


def test_a_chinese_reply_is_the_decode_of_its_ids(server):
    prompt = "你是一個人工智慧助理</s>USER: 東北季風如何影響台灣氣候？</s>ASSISTANT:"
    events = read_both_ways(server, prompt=prompt, temperature=0, max_tokens=16)
    assert joined(events) == decode(joined(events, "token_ids"))
    assert not joined(events).isascii()


def test_characters_that_span_tokens_arrive_whole(server):
    tokens = len(load_tokenizer().encode(SENTENCE))
    events = read_both_ways(server, prompt=f"{SENTENCE}\n" * 4, temperature=0, max_tokens=tokens)
    assert joined(events) == SENTENCE
    assert tokens > len(SENTENCE)


def test_a_seed_repeats_its_sample_beside_others_and_no_seed_does_not(server):
    def sample(seed):
        events = server.stream(**ENDLESS, max_tokens=8, temperature=1.5, seed=seed)
        return joined(events, "token_ids")

    alone = sample(7)
    with ThreadPoolExecutor() as pool:
        beside, *unseeded = pool.map(sample, [7, None, None])
    assert beside == alone
    assert unseeded[0] != unseeded[1]


def test_bad_requests_leave_a_running_stream_alone(server):
    bad = [{"seed": 10**30}, {"prompt": [10**9]}, {"adapter": "absent"}, {"prompt": "a " * 10**6}]
    body = ENDLESS | {"max_tokens": 16}
    with httpx.stream("POST", f"{server.url}/v1/stream", json=body, timeout=300) as reply:
        statuses = [server.post("/v1/stream", body | fields).status_code for fields in bad]
        assert_whole(parse_lines(reply.iter_raw()))
    assert statuses == [400, 400, 404, 400]


@pytest.mark.parametrize(
    "path", ["/v1/stream", "/generate", "/bento/generate", "/bento/generate_stream"]
)
def test_a_hang_up_frees_the_work_and_its_pages(server, path):
    written = server.metric("tokenline_completion_tokens_total")
    with posted(server.url, path, ENDLESS | {"max_tokens": 2000}):
        eventually(lambda: server.metric("tokenline_completion_tokens_total") > written)
        assert httpx.get(f"{server.url}/readyz").status_code == 200
    eventually(lambda: server.metric("tokenline_requests_running") == 0)
    eventually(lambda: server.metric("tokenline_kv_cache_usage") == 0)
    assert server.metric("tokenline_completion_tokens_total") - written < 500


def test_bento_methods_give_errors_in_our_shape(server):
    whole = server.post("/bento/generate", {"prompt": "a", "top_p": 2})
    assert (whole.status_code, whole.json()["error"]["param"]) == (400, "top_p")
    event = json.loads(server.post("/bento/generate_stream", {"promt": "a"}).text)
    assert (event["type"], event["seq"], event["error"]["param"]) == ("error", 0, "promt")


@pytest.mark.parametrize("path", ["/bento/generate", "/bento/generate_stream"])
def test_bento_methods_name_what_a_grammar_leaves_out(server, path):
    schema = {"type": "array", "uniqueItems": True}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    reply = server.post(path, {"prompt": "a", "max_tokens": 1, "response_format": wanted})
    assert "uniqueItems" in reply.headers["X-Tokenline-Ignored"]

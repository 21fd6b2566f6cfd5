import asyncio
import json
import random

import numpy as np
import pytest

from tests.support.fake import eventually
from tests.support.models import SMOL, load_tokenizer
from tokenline import TokenlineError
from tokenline.loadgen import (
    WORDS,
    LoadError,
    LoadGenerator,
    Trace,
    random_words,
    read_trace,
    request_body,
    summarize,
)

USAGE = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 2}}


def sse(*events):
    return "".join(f"data: {json.dumps(e, ensure_ascii=False)}\r\n\r\n" for e in events).encode()


def chunk(**delta):
    return {"choices": [{"delta": delta}]}


def test_each_word_is_one_token():
    tokenizer = load_tokenizer()
    assert all(len(tokenizer.encode(f" {word}")) == 1 for word in WORDS)
    assert len(tokenizer.encode(random_words(500, random.Random(0)))) == 500


def test_text_arrives_with_the_read_that_completes_it():
    split = sse(chunk(content="東\u2028"))
    reads = [
        (1.0, sse(chunk(role="assistant", content="")) + b": ping\n\n"),
        (2.0, split[:-10]),
        (3.0, split[-10:]),
        (5.0, sse(chunk(content="!"), USAGE)),
        (6.0, b"data: [DONE]\n\n"),
    ]
    trace = read_trace(request_body("m", "Hi", 2, chat=True), 0.5, reads)
    assert (trace.text, trace.seconds_to_first_token, trace.gaps) == ("東\u2028!", 2.5, [2.0])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (sse(chunk(content="a"), USAGE), "2 tokens, not the 3"),
        (sse(chunk(content="a")), "no usage"),
        (sse({"usage": {"total_tokens": 3}}), "not OpenAI's"),
        (sse({"choices": "none"}), "not OpenAI's"),
        (b"data: <html>\n", "not OpenAI's"),
    ],
)
def test_a_reply_that_cannot_be_trusted_is_an_error(data, cause):
    with pytest.raises(LoadError, match=cause):
        read_trace(request_body("m", "Hi", 3), 0, [(1, data)])


def test_without_ignore_eos_a_reply_may_be_short():
    trace = read_trace(request_body("m", "Hi", 3, ignore_eos=False), 0, [(1, sse(USAGE))])
    assert trace.output_tokens == 2


def test_the_summary_counts_from_the_first_request_to_the_last_byte():
    firsts = [0.1, 0.2, 0.4, 0.8, 1.6]
    traces = [Trace(i, [i + first], i + 4, "", 7, 1, 10) for i, first in enumerate(firsts)]
    summary = summarize(traces)
    assert (summary["seconds"], summary["tokens_per_second"]) == (8, 50 / 8)
    for rank in (50, 90, 99):
        expected = 1000 * np.percentile(firsts, rank)
        assert summary["time_to_first_token_ms"][f"p{rank}"] == pytest.approx(expected)
    assert summary["time_between_tokens_ms"] is None


async def test_no_more_requests_run_than_there_are_clients(fake):
    fake.runner.paused = True
    bodies = [request_body(SMOL, "Hi", count) for count in range(1, 8)]
    loading = asyncio.create_task(LoadGenerator(fake.url).run(bodies, clients=3))
    await asyncio.to_thread(eventually, lambda: fake.runner.running >= 3)
    assert len(fake.runner.jobs) == 3
    fake.runner.paused = False
    assert [trace.output_tokens for trace in await loading] == list(range(1, 8))


async def test_a_refusal_or_an_error_event_ends_the_run(fake):
    with pytest.raises(LoadError, match=r"answered 404.*absent"):
        await LoadGenerator(fake.url).run([request_body("absent", "Hi", 2)], 1)
    fake.runner.script = [1234, TokenlineError("the step failed")]
    with pytest.raises(LoadError, match="the step failed"):
        await LoadGenerator(fake.url).run([request_body(SMOL, "Hi", 2)], 1)

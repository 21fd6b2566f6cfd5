import pytest

from tests.support.fake import eventually, serve_fake
from tests.support.wire import assert_whole, posted

BODY = {"prompt": "a"}


@pytest.fixture(scope="module")
def small():
    with serve_fake(max_num_seqs=1, max_queue=2) as server:
        yield server


def counts(server):
    status = server.engine.status()
    return status.running, status.waiting


def test_a_full_queue_gives_429_until_someone_hangs_up(small):
    small.runner.paused = True
    with posted(small.url, "/v1/stream", BODY):
        eventually(lambda: counts(small) == (1, 0))
        with posted(small.url, "/v1/stream", BODY | {"n": 2}):
            eventually(lambda: counts(small) == (1, 2))
            refused = small.post("/v1/stream", BODY)
            hopeless = small.post("/v1/stream", BODY | {"tool_choice": "required"})
        eventually(lambda: counts(small) == (1, 0))
        small.runner.paused = False
        assert_whole(small.stream(**BODY, n=2), choices=2)
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
    assert refused.headers["retry-after"].isdigit()
    assert hopeless.status_code == 400  # a client must not be told to send it again


def test_more_choices_than_could_ever_fit_is_not_worth_a_retry(small):
    assert small.post("/v1/stream", BODY | {"n": 4}).status_code == 400


def test_time_in_the_queue_is_limited_but_time_in_the_runner_is_not():
    with serve_fake(max_num_seqs=1, max_queue_seconds=1) as server:
        server.runner.paused = True
        with posted(server.url, "/v1/stream", BODY):
            eventually(lambda: counts(server) == (1, 0))
            whole = server.post("/generate", BODY)
            streamed = server.stream(**BODY)
            assert counts(server) == (1, 0)
    assert (whole.status_code, whole.json()["error"]["code"]) == (429, "queue_timeout")
    assert streamed[-1]["error"]["code"] == "queue_timeout"

import hashlib
import json
from itertools import islice

import httpx
import openai
import pytest

from tests.support.fake import eventually, serve_fake
from tests.support.models import load_tokenizer
from tests.support.responses import (
    checked,
    events_of,
    final_response,
    parse_events,
    respond,
    written,
)
from tests.support.sdk import sdk

ACME, ZETA = ({"Authorization": f"Bearer {name}-key"} for name in ("acme", "zeta"))
STORE_BYTES = 40_000


@pytest.fixture(scope="module")
def _shared(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    keys.write_text(
        "".join(
            f"[tenants.{name}]\nadapters = []\n"
            f'key_sha256 = "{hashlib.sha256(f"{name}-key".encode()).hexdigest()}"\n'
            for name in ("acme", "zeta")
        )
    )
    with serve_fake(keys_file=keys, response_store_bytes=STORE_BYTES) as server:
        yield server


@pytest.fixture
def shared(_shared):
    """A server with two tenants and a small store."""
    yield _shared
    _shared.runner.reset()


def ask(server, method, path, headers=None):
    return httpx.request(method, f"{server.url}/v1/{path}", headers=headers, timeout=60)


def status_of(server, response, headers=None):
    return ask(server, "GET", f"responses/{response['id']}", headers).status_code


def begin(server, count, **body):
    """Read `count` events, and hang up."""
    body = {"input": "Hi", "stream": True} | body
    with httpx.stream("POST", f"{server.url}/v1/responses", json=body, timeout=60) as reply:
        return list(islice(parse_events(reply.iter_lines()), count))


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_can_be_read_until_it_is_deleted(fake, stream):
    response = respond(fake, stream=stream, top_logprobs=1)
    assert checked(ask(fake, "GET", f"responses/{response['id']}")) == response
    sdk(fake).responses.delete(response["id"])
    assert status_of(fake, response) == status_of(fake, respond(fake, store=False)) == 404


def test_a_chat_goes_on_without_its_instructions_and_after_its_start_is_deleted(fake):
    fake.says("Yes.")
    first = respond(fake, input="One", instructions="Be brief.")
    second = respond(fake, input="Two", previous_response_id=first["id"])
    sdk(fake).responses.delete(first["id"])
    third = respond(fake, input="Three", instructions="Rhyme.", previous_response_id=second["id"])

    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    texts = ["Rhyme.", "One", "Yes.", "Two", "Yes.", "Three"]
    chat = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    ids = load_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert list(fake.runner.jobs[-1].prompt_ids) == ids

    items = sdk(fake).responses.input_items
    assert [item.content[0].text for item in items.list(third["id"], limit=2)] == texts[:0:-1]
    assert [item.role for item in items.list(third["id"], order="asc")] == roles[1:]
    with pytest.raises(openai.NotFoundError):
        items.list(third["id"], after="msg_1")


def test_references_cannot_make_a_chat_larger_than_a_body(fake):
    fake.says("word " * 200)
    reference = {"id": respond(fake)["output"][0]["id"]}
    error = fake.post("/v1/responses", {"input": [reference] * 5000}).json()["error"]
    assert "TOKENLINE_MAX_BODY_BYTES" in error["message"]


def test_a_background_response_is_polled(fake):
    fake.says("Done.")
    fake.runner.paused = True
    responses = sdk(fake).responses
    begun = responses.create(input="Hi", background=True)
    assert begun.status == responses.retrieve(begun.id).status == "in_progress"
    with pytest.raises(openai.BadRequestError, match="in progress"):
        responses.create(input="Hi", previous_response_id=begun.id)

    fake.runner.paused = False
    eventually(lambda: responses.retrieve(begun.id).status == "completed")
    assert responses.cancel(begun.id).status == "completed"
    with responses.stream(response_id=begun.id, starting_after=3) as events:
        assert next(events).sequence_number == 4
        assert events.get_final_response().output_text == "Done."


def test_a_background_stream_goes_on_from_every_place(fake):
    fake.says("東北")
    fake.runner.paused = True
    first = begin(fake, 2, background=True)
    fake.runner.paused = False
    path = f"responses/{first[0]['response']['id']}?stream=true&starting_after="
    events = first + events_of(ask(fake, "GET", f"{path}1"))
    assert written(final_response(events)) == [("message", "東北")]
    for after in range(len(events)):
        assert events_of(ask(fake, "GET", f"{path}{after}")) == events[after + 1 :]
    assert ask(fake, "GET", f"{path}99").json()["error"]["param"] == "starting_after"


def test_cancelling_stops_the_work_and_keeps_what_was_written(fake):
    fake.says(" go")
    fake.runner.delay = 0.01
    response_id = begin(fake, 5, background=True, ignore_eos=True)[0]["response"]["id"]
    cancelled = sdk(fake).responses.cancel(response_id)
    assert (cancelled.status, fake.runner.running) == ("cancelled", 0)
    assert cancelled.output_text == " go" * cancelled.usage.output_tokens != ""
    events = events_of(ask(fake, "GET", f"responses/{response_id}?stream=true"))
    assert final_response(events)["status"] == "cancelled"


def test_deleting_stops_the_work(fake):
    fake.runner.paused = True
    response = respond(fake, background=True)
    eventually(lambda: fake.runner.running == 1)
    sdk(fake).responses.delete(response["id"])
    eventually(lambda: fake.runner.running == 0)
    assert status_of(fake, response) == 404


@pytest.mark.parametrize("store", [False, True])
def test_hanging_up_cancels_a_response_in_the_foreground(fake, store):
    fake.runner.paused = True
    response = begin(fake, 2, store=store)[0]["response"]
    eventually(lambda: fake.runner.jobs and fake.runner.running == 0)
    if store:
        eventually(lambda: sdk(fake).responses.retrieve(response["id"]).status == "cancelled")


def test_a_response_is_forgotten_after_its_time():
    with serve_fake(response_store_seconds=0.05) as server:
        server.runner.paused = True
        response = respond(server, background=True)
        assert status_of(server, response) == 200
        server.runner.paused = False
        eventually(lambda: status_of(server, response) == 404)


def test_a_flood_pushes_out_only_its_own_oldest_responses(shared):
    others = respond(shared, headers=ZETA)
    flood = [respond(shared, input="word " * 1000, headers=ACME) for _ in range(8)]
    kept = [status_of(shared, response, ACME) == 200 for response in flood]
    assert kept == sorted(kept) and 1 < sum(kept) < STORE_BYTES / 5000
    assert status_of(shared, others, ZETA) == 200


def test_what_cannot_fit_is_answered_and_not_stored(shared):
    small = respond(shared, headers=ACME)
    unread = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a" * STORE_BYTES}]}
    body = {"input": [unread, {"role": "user", "content": "Hi"}]}
    reply = shared.post("/v1/responses", body, headers=ACME)
    assert not reply.json()["store"] and "store" in reply.headers["X-Tokenline-Ignored"].split(", ")
    refusal = shared.post("/v1/responses", body | {"background": True}, headers=ACME)
    assert "TOKENLINE_RESPONSE_STORE_BYTES" in refusal.json()["error"]["message"]
    assert status_of(shared, small, ACME) == 200


def test_a_long_stream_is_stored_without_its_events(shared):
    response = respond(shared, stream=True, ignore_eos=True, max_output_tokens=200, headers=ACME)
    assert status_of(shared, response, ACME) == 200
    refusal = ask(shared, "GET", f"responses/{response['id']}?stream=true", ACME)
    assert refusal.json()["error"]["param"] == "stream"


def test_background_responses_that_fill_the_store_are_not_lost_to_a_new_one(shared):
    shared.runner.paused = True
    body = {"input": "word " * 1500, "background": True}
    replies = [shared.post("/v1/responses", body, headers=ACME) for _ in range(5)]
    assert (replies[0].status_code, replies[-1].status_code) == (200, 429)
    for reply in replies:
        if reply.status_code == 200:
            assert ask(shared, "DELETE", f"responses/{reply.json()['id']}", ACME).is_success
    eventually(lambda: shared.runner.running == 0)


def test_to_a_tenant_anothers_response_is_like_one_that_never_was(shared):
    ended = respond(shared, headers=ACME)
    shared.runner.paused = True
    running = respond(shared, background=True, headers=ACME)

    def tried(response_id):
        item_id = ended["output"][0]["id"].replace(ended["id"][5:], response_id[5:])
        path = f"responses/{response_id}"
        replies = [
            *(ask(shared, "GET", path + end, ZETA) for end in ("", "?stream=true", "/input_items")),
            ask(shared, "POST", f"{path}/cancel", ZETA),
            ask(shared, "DELETE", path, ZETA),
            ask(shared, "DELETE", f"stream/{response_id}", ZETA),
            shared.post("/v1/responses", {"previous_response_id": response_id}, headers=ZETA),
            shared.post("/v1/responses", {"input": [{"id": item_id}]}, headers=ZETA),
        ]
        assert {reply.status_code for reply in replies} == {404}
        return [reply.text.replace(response_id[5:], "") for reply in replies]

    assert tried(ended["id"]) == tried(running["id"]) == tried("resp_" + "f" * 32)
    assert ask(shared, "GET", f"responses/{running['id']}", ACME).json()["status"] == "in_progress"


def test_to_a_tenant_anothers_native_stream_is_like_one_that_never_was(shared):
    shared.runner.paused = True
    body = {"prompt": "a", "resumable": True}
    with httpx.stream("POST", f"{shared.url}/v1/stream", json=body, headers=ACME) as reply:
        path = "stream/" + json.loads(next(reply.iter_lines()))["id"]
    for method in ("GET", "DELETE"):
        others, unknown = (ask(shared, method, p, ZETA) for p in (path, "stream/gen-0"))
        assert (others.status_code, others.text) == (404, unknown.text)

    shared.runner.paused = False
    assert '"finish_reason":"stop"' in ask(shared, "GET", path, ACME).text

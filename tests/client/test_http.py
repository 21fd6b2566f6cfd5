import asyncio
import contextlib
import itertools
import random
import re
import subprocess
import sys

import pytest

import tokenline
from tests.conftest import ADMIN_KEY
from tests.support.adapters import write_adapter
from tests.support.fake import eventually
from tests.support.models import SMOL, load_tokenizer
from tests.support.proxy import cutting_proxy
from tests.support.server import free_port
from tokenline import AsyncClient, Client, Delta, Done, Start, TokenlineError, TransportError
from tokenline.api.native.fields import StreamBody
from tokenline.client.types import Fields
from tokenline.errors import (
    BadRequestError,
    ForbiddenError,
    GoneError,
    NotFoundError,
    PreconditionError,
    UnauthorizedError,
)

TEXT = "東北季風🦩\u2028 is wet."


class Blocking:
    """An `AsyncClient` behind `Client`'s methods, so that one test covers both."""

    def __init__(self, *arguments, **options):
        self._client = AsyncClient(*arguments, **options)
        self._loop = asyncio.new_event_loop()

    def stream(self, *arguments, **fields):
        events = self._client.stream(*arguments, **fields)
        try:
            while event := self._loop.run_until_complete(anext(events, None)):
                yield event
        finally:
            self._loop.run_until_complete(events.aclose())

    def close(self):
        self.aclose()
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()

    def __getattr__(self, name):
        method = getattr(self._client, name)
        return lambda *args, **fields: self._loop.run_until_complete(method(*args, **fields))


@pytest.fixture(params=[Client, Blocking], ids=["sync", "async"])
def connect(request):
    with contextlib.ExitStack() as stack:
        yield lambda *a, **k: stack.enter_context(contextlib.closing(request.param(*a, **k)))


def test_importing_the_client_loads_no_model_code():
    code = "from tokenline import Client, AsyncClient; import sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "bentoml", "fastapi", "numpy"} & set(modules)


def test_every_public_name_is_there():
    assert all(getattr(tokenline, name) for name in tokenline.__all__)
    assert not hasattr(tokenline, "Server")


def test_the_typed_fields_are_the_routes():
    other_spellings = re.compile(r"guided_.*|.*thinking_.*|enable_thinking|reasoning(_.*_tokens)?")
    fields = {name for name in StreamBody.model_fields if not other_spellings.fullmatch(name)}
    assert {"prompt", *Fields.__annotations__} == fields


def test_a_stream_is_a_start_deltas_and_a_done(fake, connect):
    fake.says(TEXT)
    start, *deltas, end = connect(fake.url).stream((5, 6, 7))
    assert isinstance(start, Start) and (start.model, start.prompt_tokens) == (SMOL, 3)
    assert all(isinstance(delta, Delta) for delta in deltas)
    assert "".join(delta.text for delta in deltas) == TEXT
    assert isinstance(end, Done) and end.usage.completion_tokens == len(deltas)


def test_a_whole_reply_has_each_choice_with_its_logprobs(fake, connect):
    fake.says("Hello there")
    reply = connect(fake.url).generate("Hi", n=2, max_tokens=2, logprobs=1, logit_bias={5: 1})
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (0, "Hello there", "length"),
        (1, "Hello there", "length"),
    ]
    assert reply.choices[0].token_ids == load_tokenizer().encode("Hello there")
    entry = reply.choices[1].logprobs[1]
    assert (entry.text, entry.logprob, entry.top[0].text) == (" there", -0.5, " there")
    assert (reply.text, reply.usage.completion_tokens) == ("Hello there", 4)


def test_logprobs_keep_the_bytes_of_tokens_that_are_parts_of_a_character(fake, connect):
    fake.says("鑫")
    reply = connect(fake.url).generate("Hi", max_tokens=len(fake.runner.script), logprobs=1)
    entries = reply.choices[0].logprobs
    assert len(entries) > 1
    assert b"".join(entry.piece for entry in entries) == "鑫".encode()
    assert b"".join(entry.top[0].piece for entry in entries) == "鑫".encode()


def test_a_whole_reply_has_whole_tool_calls(fake, connect):
    fake.says('<tool_call>{"name": "weather", "arguments": {"city": "台北"}}</tool_call>')
    reply = connect(fake.url).generate(
        messages=[{"role": "user", "content": "Rain?"}],
        tools=[{"type": "function", "function": {"name": "weather"}}],
    )
    [call] = reply.choices[0].tool_calls
    assert (call.name, call.arguments) == ("weather", '{"city": "台北"}')


def test_a_refusal_is_raised_with_its_field_and_code(fake, connect):
    client = connect(fake.url)
    with pytest.raises(BadRequestError, match="temperature") as raised:
        client.generate("Hi", temperature=-1)
    assert (raised.value.status, raised.value.param) == (400, "temperature")
    with pytest.raises(BadRequestError, match="surrogate"):
        client.generate("\ud83e")
    with pytest.raises(NotFoundError, match="absent"):
        client.generate("Hi", adapter="absent")


def test_an_error_event_is_raised_after_the_text_before_it(fake, connect):
    fake.runner.script = [1234, 1235, TokenlineError("the step failed")]
    seen = []
    with pytest.raises(TokenlineError, match="the step failed"):
        seen.extend(connect(fake.url).stream("Hi", resumable=True))
    assert (len(seen), len(fake.runner.jobs)) == (3, 1)


def test_a_server_that_is_down_or_silent_is_a_transport_error(fake, connect):
    with pytest.raises(TransportError, match=r"cannot reach 127\.0\.0\.1"):
        connect(f"127.0.0.1:{free_port()}").generate("Hi")
    fake.runner.paused = True
    with pytest.raises(TransportError, match=r"silent for 0\.05 s"):
        connect(fake.url, timeout=0.05).generate("Hi")


def test_a_cut_stream_is_an_error_unless_it_is_resumable(fake, connect):
    fake.says(TEXT)
    with cutting_proxy(fake.url, [700, 700]) as proxy:
        with pytest.raises(TransportError):
            connect(proxy.url).generate("Hi")
        assert connect(proxy.url).generate("Hi", resumable=True).text == TEXT
    assert proxy.methods == [b"POST", b"POST", b"GET"]


def test_a_cut_before_the_start_event_asks_again(fake, connect):
    fake.says(TEXT)
    with cutting_proxy(fake.url, [0, 50]) as proxy:
        assert connect(proxy.url).generate("Hi", resumable=True).text == TEXT
    assert proxy.methods == [b"POST"] * 3


def test_retries_are_bounded(fake, connect):
    with cutting_proxy(fake.url, itertools.repeat(10)) as proxy, pytest.raises(TransportError):
        connect(proxy.url, retries=2).generate("Hi", resumable=True)
    assert len(proxy.methods) == 3


def test_a_stream_that_the_server_has_dropped_is_gone(fake, connect, monkeypatch):
    small = fake.engine.settings.model_copy(update={"resume_buffer_bytes": 1})
    monkeypatch.setattr(fake.engine, "settings", small)
    fake.says(TEXT)
    fake.runner.paused = True
    with cutting_proxy(fake.url, [500]) as proxy, pytest.raises(GoneError):
        for _ in connect(proxy.url).stream("Hi", resumable=True):
            fake.runner.paused = False
            eventually(lambda: proxy.cuts and not fake.runner.running)


@pytest.mark.parametrize("resumable", [False, True])
def test_closing_a_stream_cancels_the_work(fake, connect, resumable):
    fake.runner.paused = True
    events = connect(fake.url).stream("Hi", resumable=resumable)
    next(events)
    eventually(lambda: fake.runner.running)
    events.close()
    eventually(lambda: not fake.runner.running, timeout=fake.engine.settings.resume_seconds / 2)


async def test_200_streams_arrive_whole_through_a_proxy_that_cuts_at_random(fake):
    fake.says(TEXT)
    fake.runner.delay = 0.001
    ids, rng = [*fake.runner.script, load_tokenizer().eos_token_id], random.Random(0)
    turns = asyncio.Semaphore(20)

    async def generate(client):
        async with turns:
            return await client.generate("Hi", resumable=True)

    with cutting_proxy(fake.url, (rng.randrange(2000) for _ in itertools.count())) as proxy:
        async with AsyncClient(proxy.url, retries=30) as client:
            replies = await asyncio.gather(*(generate(client) for _ in range(200)))
    assert all((reply.text, reply.choices[0].token_ids) == (TEXT, ids) for reply in replies)
    assert len({reply.id for reply in replies}) == 200
    assert proxy.methods.count(b"GET") > 200 and proxy.methods.count(b"POST") > 200


@pytest.mark.parametrize("headers", [None, {"Authorization": "Bearer the-gateways"}])
def test_adapters_are_added_listed_and_removed(fake, connect, adapter_folder, headers):
    client = connect(fake.url, api_key=ADMIN_KEY, headers=headers)
    entry = client.add_adapter("formal", adapter_folder)
    assert (entry.name, entry.rank, entry.loaded) == ("formal", 2, True)
    assert entry in client.list_adapters()
    assert next(client.stream("Hi", adapter="formal")).adapter == "formal"
    with pytest.raises((UnauthorizedError, ForbiddenError)):
        connect(fake.url).remove_adapter("formal")
    with pytest.raises(NotFoundError):
        client.remove_adapter("formal?")
    client.remove_adapter("formal")
    assert "formal" not in [entry.name for entry in client.list_adapters()]


def test_an_adapter_is_pushed_split_and_rolled_back(fake, connect, tmp_path):
    client, sent = connect(fake.url, api_key=ADMIN_KEY), []
    old = client.push_adapter("a@b ü", write_adapter(tmp_path), progress=lambda *x: sent.append(x))
    assert sent == sorted(sent) and sent[0][0] < sent[-1][0] == sent[-1][1]
    with pytest.raises(BadRequestError, match="no earlier version"):
        client.rollback_adapter(old.name)
    new = client.push_adapter(old.name, write_adapter(tmp_path, seed=1), activate=False)
    shares = {old.version: 0.5, new.version: 99.5}
    with pytest.raises(PreconditionError):
        client.set_adapter_traffic(old.name, shares, if_match=old.etag)
    split = client.set_adapter_traffic(old.name, shares, if_match=new.etag)
    assert {one.version: one.traffic for one in split.data} == shares
    assert [one.traffic for one in client.rollback_adapter(old.name).data] == [100, 0]
    reply = client.generate("Hi", adapter=old.name, user="u")
    assert (reply.adapter_version, reply.adapter_digest) == (old.version, old.digest)
    with pytest.raises(BadRequestError, match="is not a folder"):
        client.push_adapter(old.name, tmp_path / "absent")
    client.remove_adapter(old.name)

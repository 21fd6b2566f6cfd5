"""The streaming method over a scripted runner. `tests/service/` calls it through BentoML."""

import asyncio
import json
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from tests.support.fake import FakeRunner
from tests.support.models import hub_folder, load_tokenizer
from tests.support.runners import eventually
from tests.support.server import joined
from tests.support.wire import assert_whole
from tokenline.api import streaming
from tokenline.api.errors import METRICS
from tokenline.api.exchange import EXCHANGE, Exchange
from tokenline.callers import Caller
from tokenline.engine import Engine
from tokenline.errors import UnavailableError
from tokenline.hosting.methods import reply_lines
from tokenline.settings import Settings

PING = '{"type":"ping"}\n'


@pytest.fixture(scope="module")
async def started():
    engine, runner = Engine(Settings(model=str(hub_folder()))), FakeRunner()
    await engine.start(runner)
    yield engine, runner
    await engine.stop()


@pytest.fixture
def runner(started):
    yield started[1]
    started[1].reset()


@pytest.fixture
def lines(started):
    engine = started[0]
    exchange = Exchange(engine, {"prompt": "a"}, size_bytes=15)
    request = SimpleNamespace(scope={EXCHANGE: exchange, METRICS: engine.metrics})
    context = SimpleNamespace(request=request, response=SimpleNamespace(headers={}))
    return reply_lines(context)


async def test_lines_are_ascii_and_hold_the_whole_text(runner, lines):
    runner.script = load_tokenizer().encode(text := '東京 🦩 \\é"\u2028')
    sent = [line async for line in lines]
    assert all(line.isascii() for line in sent)
    assert_whole(events := [*map(json.loads, sent)])
    assert joined(events) == text


async def test_the_callers_own_limits_apply(started):
    engine, tenant = started[0], Caller(id="acme", tenant="acme", max_sequences=1)
    exchange = Exchange(engine, {"prompt": "a", "n": 2}, size_bytes=15, caller=tenant)
    request = SimpleNamespace(scope={EXCHANGE: exchange, METRICS: engine.metrics})
    context = SimpleNamespace(request=request, response=SimpleNamespace(headers={}))
    (error,) = [json.loads(line)["error"] async for line in reply_lines(context)]
    assert "max_sequences" in error["message"]


async def test_a_failure_takes_the_next_seq(runner, lines):
    runner.script = [100, UnavailableError("the engine died")]
    *_, error = [json.loads(line) async for line in lines]
    assert (error["type"], error["seq"], error["error"]["code"]) == ("error", 2, "not_ready")


async def test_a_long_wait_before_the_start_gets_pings(runner, lines, monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(runner, "check", lambda job: asyncio.Event().wait())
    async with aclosing(lines):
        assert await anext(lines) == PING


async def test_a_quiet_stream_gets_pings_and_closing_it_ends_the_work(runner, lines, monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.02)
    runner.paused = True
    async with aclosing(lines):
        start = await anext(line async for line in lines if line != PING)
        assert json.loads(start)["type"] == "start"
        assert await anext(lines) == await anext(lines) == PING
        assert runner.running == 1
    await eventually(lambda: runner.running == 0)

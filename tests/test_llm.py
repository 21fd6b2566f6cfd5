import asyncio
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from tests.support import models
from tests.support.compare import assert_greedy
from tests.support.fake import FakeRunner, eventually
from tokenline import LLM, Client, StartupError, TokenlineError, layout
from tokenline.api.native.wire import wire_event
from tokenline.errors import UnavailableError

PROMPTS = ["The river", "東北季風", "Once upon a time there was"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("llm")
    model = models.save_tiny_model(root / "model", tokenizer=models.load_tokenizer())
    return model, models.save_adapter(model, root / "adapter")


@pytest.fixture(scope="module")
def llm(folders):
    model, adapter = folders
    with LLM(model, dtype="float32", kv_cache_bytes="8MiB", adapters={"tuned": adapter}) as loaded:
        yield loaded


@pytest.fixture
def runner(fake, monkeypatch):
    """The runner of the next `LLM`, which takes the served tokenizer so as to start at once."""
    scripted = FakeRunner()
    monkeypatch.setattr(layout, "make_runner", lambda *_: scripted)
    monkeypatch.setattr("tokenline.text.codec.Codec.load", lambda *_, **__: fake.engine.codec)
    return scripted


@pytest.fixture
def scripted_llm(runner):
    with LLM(models.hub_folder(), served_model_name=models.SMOL) as loaded:
        yield loaded


def engine_threads():
    return sum(thread.name == "tokenline" for thread in threading.enumerate())


@pytest.mark.parametrize("adapter", [None, "tuned"])
def test_threads_get_the_references_greedy_text(llm, folders, adapter):
    tokenizer = models.load_tokenizer()
    reference = models.load_reference(folders[0], adapter and folders[1])
    fields = {"adapter": adapter, "temperature": 0, "max_tokens": 6}
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda prompt: llm.generate(prompt, **fields), PROMPTS))
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert_greedy(reference, tokenizer.encode(prompt), reply.choices[0].token_ids)
        assert reply.text == tokenizer.decode(reply.choices[0].token_ids)


async def test_all_four_ways_agree_inside_a_running_loop(llm):
    fields = {"seed": 7, "max_tokens": 6}
    whole = llm.generate("Hi", **fields)
    assert (await llm.agenerate("Hi", **fields)).choices == whole.choices
    deltas = list(llm.stream("Hi", **fields))[1:-1]
    assert [event async for event in llm.astream("Hi", **fields)][1:-1] == deltas
    assert "".join(delta.text for delta in deltas) == whole.text != ""


def test_events_equal_the_clients(fake, runner, scripted_llm):
    fake.says("Rain, 東北!")
    runner.script = fake.runner.script
    fields = {"messages": ({"role": "user", "content": "Hi"},), "stop": ("!",)}
    with Client(fake.url) as client:
        start, *rest = client.stream(**fields)
    own_start, *own_rest = scripted_llm.stream(**fields)
    assert list(map(wire_event, own_rest, count())) == list(map(wire_event, rest, count()))
    assert (type(own_start), own_start.prompt_tokens) == (type(start), start.prompt_tokens)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"prompt": "Hi", "temperature": float("nan")},
        {"prompt": "Hi", "max_tokens": "3"},
        {"prompt": "Hi", "colour": "red"},
        {"prompt": "Hi", "adapter": "absent"},
        {"prompt": "\ud83e"},
        {"prompt": [10**6]},
    ],
)
def test_refusals_equal_the_clients(fake, scripted_llm, fields):
    with Client(fake.url) as client, pytest.raises(TokenlineError) as remote:
        client.generate(**fields)
    with pytest.raises(TokenlineError) as local:
        scripted_llm.generate(**fields)
    assert (type(local.value), local.value.body()) == (type(remote.value), remote.value.body())


async def test_closing_a_stream_or_cancelling_its_task_cancels_the_work(runner, scripted_llm):
    runner.paused = True
    events = scripted_llm.stream("Hi")
    next(events)
    task = asyncio.create_task(scripted_llm.agenerate("Hi"))
    await asyncio.to_thread(eventually, lambda: runner.running == 2)
    events.close()
    task.cancel()
    await asyncio.to_thread(eventually, lambda: runner.running == 0)


def test_closing_ends_open_streams_and_the_thread(runner, scripted_llm):
    runner.paused = True
    events = scripted_llm.stream("Hi")
    next(events)
    before = engine_threads()
    scripted_llm.close()
    assert (engine_threads(), runner.running) == (before - 1, 0)
    with pytest.raises(UnavailableError):
        next(events)
    with pytest.raises(UnavailableError, match="closed"):
        scripted_llm.generate("Hi")


def test_an_llm_that_nothing_refers_to_stops(runner):
    before = engine_threads()
    LLM(models.hub_folder()).generate("Hi")
    gc.collect()
    eventually(lambda: engine_threads() == before)


def test_a_program_that_never_closes_it_stops_the_engine_and_exits():
    code = """if True:
        import asyncio, tokenline.engine

        class Engine:
            def __init__(self, settings): self.settings = settings
            async def start(self): pass
            async def stop(self): await asyncio.to_thread(print, "stopped")

        tokenline.engine.Engine = Engine
        from tokenline import LLM
        llm = LLM()
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "stopped\n", "")


def test_a_bad_setting_or_model_is_a_startup_error(tmp_path):
    before = engine_threads()
    with pytest.raises(StartupError, match="MAX_NUM_SEQS=0"):
        LLM(max_num_seqs=0)
    with pytest.raises(StartupError, match="MODEL"):
        LLM(tmp_path)
    eventually(lambda: engine_threads() == before)

"""The service's generation in this process, with no server.

The engine lives on an event loop in a thread of its own. So the blocking methods also work where
a loop is already running, as in a notebook, and the async ones work from any loop.
"""

import asyncio
import concurrent.futures.thread  # noqa: F401 (its exit hook must be registered before ours)
import os
import queue
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, aclosing, contextmanager, suppress
from dataclasses import replace
from typing import Any, Self, Unpack

from tokenline import events
from tokenline.api.body import Validation
from tokenline.api.guards.parsing import parse_json
from tokenline.api.ignored import listed
from tokenline.api.native.fields import StreamBody
from tokenline.client.types import Event, Fields, Prompt, Reply, Start, encode_body
from tokenline.engine import Engine
from tokenline.errors import UnavailableError
from tokenline.request import Request
from tokenline.settings import Settings, read_settings

Deliver = Callable[[Event | None], object]  # None follows the last event
_NO_QUEUE_LIMITS = {"max_queue": 10**9, "max_queue_seconds": 1e9}


class LLM:
    """Runs a model in this process. Calls from many threads and tasks share batches.

    Making one loads the model, or raises `StartupError`. `settings` are the service's, in lower
    case; those not given come from `TOKENLINE_*`. Use it in a `with` block, or call `close`.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        given = {
            k: _paths_as_text(v) for k, v in (settings | {"model": model}).items() if v is not None
        }
        self._engine_thread = _EngineThread(Engine(without_queue_limits(read_settings(**given))))
        # The collector may run on one of the engine's own threads, so it must not wait for them.
        weakref.finalize(self, self._engine_thread.ask_to_stop)

    def generate(self, prompt: Prompt = None, **fields: Unpack[Fields]) -> Reply:
        """Return the whole reply to a prompt, or to `messages`."""
        return Reply.from_events(self.stream(prompt, **fields))

    def stream(
        self, prompt: Prompt = None, **fields: Unpack[Fields]
    ) -> Generator[Event, None, None]:
        """Yield the reply's events. The first `next` starts the work, and closing cancels it."""
        inbox: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        with self._running(prompt, fields, inbox.put):
            while event := inbox.get():
                yield event

    async def agenerate(self, prompt: Prompt = None, **fields: Unpack[Fields]) -> Reply:
        """`generate` for asyncio."""
        return Reply.from_events([event async for event in self.astream(prompt, **fields)])

    async def astream(
        self, prompt: Prompt = None, **fields: Unpack[Fields]
    ) -> AsyncGenerator[Event, None]:
        """`stream` for asyncio."""
        inbox: asyncio.Queue[Event | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(event: Event | None) -> None:
            with suppress(RuntimeError):  # the reader's loop has been closed
                loop.call_soon_threadsafe(inbox.put_nowait, event)

        with self._running(prompt, fields, deliver):
            while event := await inbox.get():
                yield event

    def close(self) -> None:
        """End open streams with an error, and free the model."""
        self._engine_thread.stop()

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _running(
        self, prompt: Prompt, fields: Fields, deliver: Deliver
    ) -> AbstractContextManager[None]:
        """Run a request. It goes through JSON, so that it is checked exactly as over HTTP."""
        content, settings = encode_body(prompt, fields), self._engine_thread.settings
        body = StreamBody.parse(parse_json(content, settings), Validation(settings))
        request = replace(body.to_request(), size_bytes=len(content))
        return self._engine_thread.running(request, deliver, bool(fields.get("return_token_ids")))


class _EngineThread:
    """A thread that starts an engine, runs its requests and stops it."""

    def __init__(self, engine: Engine) -> None:
        self.settings = engine.settings
        self._serving: tuple[Engine, asyncio.AbstractEventLoop] | None = None
        self._stopping: Future[None] = Future()
        self._lock = threading.RLock()  # no request is handed to a loop that has been told to stop
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(engine, started)), name="tokenline"
        )
        # An `atexit` hook would come too late: by then asyncio can no longer use threads.
        threading._register_atexit(self.stop)  # type: ignore[attr-defined]
        self._thread.start()
        try:
            started.result()
        except BaseException:
            self.ask_to_stop()
            raise

    @contextmanager
    def running(self, request: Request, deliver: Deliver, with_ids: bool) -> Iterator[None]:
        """Run a request, and pass its events to `deliver` on the engine's thread.

        Leaving the block early cancels the request. Leaving after its end raises its error, if any.
        """
        with self._lock:
            if self._serving is None or self._stopping.done():
                raise UnavailableError("the LLM is closed")
            engine, loop = self._serving
            delivering = _deliver_events(engine, request, deliver, with_ids)
            work = asyncio.run_coroutine_threadsafe(delivering, loop)
        work.add_done_callback(lambda _: deliver(None))
        try:
            yield
        finally:
            work.cancel()
        if work.cancelled():
            raise UnavailableError("the LLM is closed")
        work.result()

    def ask_to_stop(self) -> None:
        with self._lock:
            if not self._stopping.done():
                self._stopping.set_result(None)

    def stop(self) -> None:
        self.ask_to_stop()
        self._thread.join()

    async def _serve(self, engine: Engine, started: Future[None]) -> None:
        try:
            await engine.start()
        except BaseException as error:
            started.set_exception(error)
            return
        self._serving = engine, asyncio.get_running_loop()
        started.set_result(None)
        await asyncio.wrap_future(self._stopping)
        self._serving = None
        await engine.stop()


async def _deliver_events(
    engine: Engine, request: Request, deliver: Deliver, with_ids: bool
) -> None:
    async with aclosing(engine.stream(request)) as stream:
        async for event in stream:
            if isinstance(event, events.Start):
                deliver(_client_start_event(event, with_ids=with_ids))
            else:
                deliver(event)


def _client_start_event(start: events.Start, *, with_ids: bool) -> Start:
    return Start(
        id=start.id,
        model=start.model,
        adapter=start.adapter,
        prompt_tokens=len(start.prompt_ids),
        ignored=tuple(listed(start.ignored)),
        adapter_digest=start.adapter_digest,
        adapter_version=start.adapter_version,
        prompt_token_ids=tuple(start.prompt_ids) if with_ids else None,
    )


def without_queue_limits(settings: Settings) -> Settings:
    """Lift the queue's default limits, so that offline work waits and is never refused."""
    lifted = {k: v for k, v in _NO_QUEUE_LIMITS.items() if k not in settings.model_fields_set}
    return settings.model_copy(update=lifted)


def _paths_as_text(setting: Any) -> Any:
    """Turn `Path` objects into text, which is how settings name models and adapters."""
    if isinstance(setting, Mapping):
        return {key: _paths_as_text(value) for key, value in setting.items()}
    return os.fspath(setting) if isinstance(setting, os.PathLike) else setting

"""One response's life: from its body to the engine, to its reader, and into the store."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

from fastapi import Response

from tokenline.api.dialect import adapter_named, model_codec, model_events
from tokenline.api.exchange import Exchange
from tokenline.api.replay import ReplayableStream
from tokenline.api.replies import Json, dump, dump_rendered, json_reply
from tokenline.api.responses import ids
from tokenline.api.responses.fields import ResponseBody
from tokenline.api.responses.history import History
from tokenline.api.responses.store import ResponseStore, StoredResponse
from tokenline.api.responses.tools import Toolbox
from tokenline.api.responses.writer import ResponseWriter
from tokenline.api.streaming import Chunks
from tokenline.api.tokenize import prompt_ids
from tokenline.engine.offload import offload_unless_tiny
from tokenline.errors import (
    BadRequestError,
    NotFoundError,
    OverloadedError,
    TokenlineError,
    shown,
)
from tokenline.events import Start
from tokenline.request import Request

# From the engine's names for the fields of a request to this dialect's.
_PARAMS = {
    "messages": "input",
    "prompt": "input",
    "max_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
}


class ResponseRun:
    """Runs one request. Call `prepare`, and then just one of the other public methods."""

    _request: Request
    _writer: ResponseWriter

    def __init__(self, body: ResponseBody, exchange: Exchange, store: ResponseStore) -> None:
        self._body = body
        self._exchange = exchange
        self._engine = exchange.engine
        self._body_bytes = exchange.size_bytes
        self._store = store
        self._id = ids.new_response_id()
        self._stored: StoredResponse | None = None

    async def prepare(self) -> None:
        body, exchange, engine = self._body, self._exchange, self._engine
        previous = await self._previous()
        self._history = history = History(self._id, previous, reads_images=engine.reads_images)
        await offload_unless_tiny(
            exchange.size_bytes + history.size_bytes,
            lambda: history.extend(body.input, self._store, exchange.caller, engine.settings),
        )
        # Some chat templates compare each message with all the others.
        exchange.size_bytes += history.size_bytes + len(history.items) ** 2

        def prepare() -> list[str]:
            messages, added_tools = history.chat(body.instructions, engine.settings)
            toolbox = Toolbox(body.tools, added_tools)
            adapter = adapter_named(body.model, engine)
            self._request = body.to_request(self._id, adapter, messages, toolbox)
            self._writer = ResponseWriter(
                self._id,
                body.echoed(engine.defaults.sampling_for(self._request)),
                toolbox,
                num_input_items=len(history.items),
                special_ids=engine.codec.vocabulary.special_ids,
            )
            return [*body.ignored(), *history.ignored]

        exchange.ignore(*await exchange.run(prepare))

    async def count_input_tokens(self) -> int:
        codec = await model_codec(self._exchange, self._body.model)
        with _own_params():
            return len(await prompt_ids(self._exchange, codec, self._request))

    async def whole(self) -> Response:
        async with aclosing(self._events()) as events:
            async for _ in events:
                pass
        if self._writer.error:
            raise self._writer.error
        if self._stored and isinstance(self._stored.state, bytes):
            return Response(self._stored.state, media_type="application/json")
        return await json_reply(self._size_bytes, self._writer.response)

    async def streamed(self) -> Chunks:
        """Yield the response's server-sent events.

        A client that hangs up cancels the response, unless that runs in the background.
        """
        chunks = self._chunks()
        first = await anext(chunks)
        if self._stored:
            self._stored.events = ReplayableStream(first, chunks)
            chunks, first = self._stored.events.read(), ""
        try:
            async with aclosing(chunks):
                yield first
                async for chunk in chunks:
                    yield chunk
        finally:
            if not (self._body.background or self._writer.has_ended):
                self._cancel()

    async def in_background(self) -> Response:
        async with aclosing(self.streamed()) as chunks:
            await anext(chunks)
        return await json_reply(self._size_bytes, self._writer.response)

    @property
    def _size_bytes(self) -> int:
        return self._exchange.size_bytes + self._writer.size_bytes

    async def _previous(self) -> StoredResponse | None:
        param, previous_id = "previous_response_id", self._body.previous_response_id
        if not previous_id:
            return None
        if not (previous := self._store.get(previous_id, self._exchange.caller)):
            raise no_response(previous_id, param, code="previous_response_not_found")
        if isinstance(previous.state, ResponseWriter) and not previous.state.has_ended:
            raise BadRequestError(f"{param}: that response is still in progress", param=param)
        await previous.ended.wait()  # a client may see its end while it is still being stored
        return previous

    def _cancel(self) -> None:
        self._engine.cancel(self._id, self._exchange.caller)

    async def _chunks(self) -> Chunks:
        async with aclosing(self._events()) as events:
            async for event in events:
                if event["type"] == "error" and self._writer.error:
                    self._engine.metrics.errors[self._writer.error.code] += 1
                # A delta is as small as one step; other events repeat what came before them.
                size = len(event["delta"]) if "delta" in event else self._size_bytes
                data = await dump_rendered(size, event.copy)
                yield f"event: {event['type']}\ndata: {data}\n\n"

    async def _events(self) -> AsyncGenerator[Json, None]:
        """A refusal is raised before the first event. A later failure is told in events."""
        writer = self._writer
        # The last events repeat all logprobs, so even a stream holds them as a whole reply does.
        engine_events = model_events(self._exchange, self._request, is_whole=True)
        try:
            async with aclosing(engine_events):
                with _own_params():
                    start = await anext(engine_events)
                assert isinstance(start, Start)
                if self._body.store:
                    self._store_start(start)
                events = writer.feed(start)
                while not writer.has_ended:
                    for event in events:
                        yield event
                    try:
                        events = writer.feed(await anext(engine_events))
                    except TokenlineError as error:
                        events = writer.fail(error)
            await self._store_end()  # first, as a client goes on as soon as it sees the end
            for event in events:
                yield event
        finally:
            if self._stored and not self._stored.ended.is_set():
                self._store.remove(self._stored)
                self._stored.ended.set()

    def _store_start(self, start: Start) -> None:
        stored = StoredResponse(
            id=self._id,
            caller_id=self._exchange.caller.id,
            adapter_digest=start.adapter_digest,
            items=self._history.items,
            items_bytes=self._history.size_bytes,
            body_bytes=self._body_bytes,
            num_input_items=len(self._history.items),
            state=self._writer,
            on_removal=self._cancel if self._body.background else None,
        )
        if self._store.add(stored, self._engine.settings):
            self._stored = stored
        elif not self._body.background:
            self._writer.echoed_fields["store"] = False
            self._exchange.ignore("store")
        else:
            what = "the size of the response's input"
            self._engine.settings.check("response_store_bytes", stored.size_bytes, what, "input")
            raise OverloadedError(
                "responses in progress fill the store (TOKENLINE_RESPONSE_STORE_BYTES)"
            )

    async def _store_end(self) -> None:
        if not (stored := self._stored):
            return
        writer = self._writer

        def output_items() -> dict[str, bytes]:
            return {i.id: dump(i.as_json(with_logprobs=False)).encode() for i in writer.items}

        output = await offload_unless_tiny(writer.size_bytes, output_items)
        stored.state = (await dump_rendered(self._size_bytes, writer.response)).encode()
        stored.items = {**stored.items, **output}
        stored.items_bytes += sum(map(len, output.values()))
        stored.on_removal = None
        stored.ended.set()
        self._store.end(stored, self._engine.settings)


@contextmanager
def _own_params() -> Iterator[None]:
    """Make the engine's errors name this dialect's fields."""
    try:
        yield
    except TokenlineError as error:
        error.param = _PARAMS.get(error.param or "", error.param)
        raise


def no_response(response_id: str, param: str, code: str = "response_not_found") -> NotFoundError:
    """Make the 404 for a response.

    It is the same whether the response never was, is no longer kept, or is another caller's.
    """
    return NotFoundError(f"no response {shown(response_id)} is stored", param=param, code=code)

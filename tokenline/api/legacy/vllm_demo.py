"""The dialect of vLLM's demo server, which LlamaIndex's `VllmServer` speaks.

A reply is `{"text": [prompt + output, ...]}`. A stream is a run of these, each holding all the
text so far and ended by a NUL byte.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Response
from pydantic import ConfigDict

from tokenline.api.dialect import DialectSampling, adapter_named
from tokenline.api.exchange import CurrentExchange, Exchange, ParsedRoute
from tokenline.api.replies import check_echo, dump, dump_rendered, json_reply, json_size
from tokenline.api.streaming import Framing, StreamedReply
from tokenline.events import Delta, Event, collect
from tokenline.request import Request

USER_AGENTS = ("LlamaIndex-VLLMClient", "Test Client")
END = "\0"
FRAMING = Framing(
    media_type="application/octet-stream",
    heartbeat=END,  # clients skip an empty chunk
    error=lambda error, _: dump({"error": error.body()}) + END,
)

router = APIRouter(tags=["LlamaIndex"], route_class=ParsedRoute)


class DemoBody(DialectSampling):
    """A prompt to continue, with vLLM's sampling options beside it."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 16}]}
    )
    accepted = ("logprobs",)  # the reply has no place for them

    prompt: str
    adapter: str | None = None
    model: str | None = None  # as on OpenAI's routes
    stream: bool = False


@router.post("/generate")
@router.post("/completions")
async def generate_with_prompt(body: DemoBody, exchange: CurrentExchange) -> Response:
    """Continue a prompt, and return it with the reply after it."""
    adapter = adapter_named(body.model, exchange.engine) if body.adapter is None else body.adapter
    request = await exchange.run(lambda: body.build_request(prompt=body.prompt, adapter=adapter))
    return await answer(exchange, request, stream=body.stream)


async def answer(exchange: Exchange, request: Request, *, stream: bool) -> Response:
    prompt = request.prompt
    assert isinstance(prompt, str)
    check_echo(len(prompt), request.n)
    events = exchange.events(request, is_whole=not stream)
    if not stream:
        whole = await collect(events)
        size = request.n * len(prompt) + json_size(whole.choices)
        return await json_reply(size, lambda: {"text": [prompt + c.text for c in whole.choices]})
    return StreamedReply(_snapshots(events, prompt, request.n), FRAMING)


async def _snapshots(
    events: AsyncGenerator[Event, None], prompt: str, n: int
) -> AsyncGenerator[str, None]:
    """Yield all the text so far. It repeats every choice, so it goes out once a round of steps."""
    outputs: dict[int, str] = {}
    num_open = n
    num_unsent = 0
    size_bytes = n * len(prompt)

    def snapshot() -> dict[str, list[str]]:
        return {"text": [prompt + outputs.get(i, "") for i in range(n)]}

    async with aclosing(events):
        async for event in events:
            if not isinstance(event, Delta):
                yield ""
                continue
            outputs[event.index] = outputs.get(event.index, "") + event.text
            if event.finish_reason:
                num_open -= 1
            if event.text:
                num_unsent += 1
            size_bytes += len(event.text)
            if num_unsent >= num_open:
                num_unsent = 0
                yield await dump_rendered(size_bytes, snapshot) + END

"""The dialect of vLLM's demo server, which LlamaIndex's `VllmServer` speaks.

A reply is `{"text": [prompt + output, ...]}`. A stream is a run of these, each holding all the
text so far and ended by a NUL byte.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Response
from pydantic import ConfigDict

from tokenline.api.dialect import VLLM_NO_OPS, DialectBody
from tokenline.api.fields import SamplingFields
from tokenline.api.guards.body import ParsedRoute
from tokenline.api.replies import CurrentEngine, dump, json_reply
from tokenline.api.streaming import Framing, StreamedReply
from tokenline.engine import Engine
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


class DemoBody(SamplingFields, DialectBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 16}]}
    )
    ignored = ("logprobs",)  # the reply has no place for them
    no_ops = VLLM_NO_OPS

    prompt: str
    adapter: str | None = None
    stream: bool = False


@router.post("/generate")
@router.post("/completions")
async def generate_with_prompt(body: DemoBody, engine: CurrentEngine) -> Response:
    """Continue a prompt, and return it with the reply after it."""
    request = body.build_request(prompt=body.prompt, adapter=body.adapter)
    return await answer(engine, request, stream=body.stream)


async def answer(engine: Engine, request: Request, *, stream: bool) -> Response:
    prompt = request.prompt
    assert isinstance(prompt, str)
    events = engine.stream(request)
    if not stream:
        whole = await collect(events)
        return await json_reply(lambda: {"text": [prompt + c.text for c in whole.choices]})
    return StreamedReply(_snapshots(events, prompt, request.n), FRAMING)


async def _snapshots(
    events: AsyncGenerator[Event, None], prompt: str, n: int
) -> AsyncGenerator[str, None]:
    """As a snapshot repeats every choice, there is one per round of steps, not one per delta."""
    outputs: dict[int, str] = {}
    num_open, num_unsent = n, 0
    async with aclosing(events):
        async for event in events:
            if not isinstance(event, Delta):
                yield ""
                continue
            outputs[event.index] = outputs.get(event.index, "") + event.text
            num_open -= event.finish_reason is not None
            num_unsent += bool(event.text)
            if num_unsent >= num_open:
                num_unsent = 0
                yield dump({"text": [prompt + outputs.get(i, "") for i in range(n)]}) + END

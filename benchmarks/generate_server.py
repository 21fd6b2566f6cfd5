"""`transformers.generate` behind just enough HTTP for the load generator.

Requests that arrive together form one static batch, and their replies leave in one piece. They
must have prompts of one length and the same `max_tokens`. Arguments: a folder, a port, a dtype.
"""

import asyncio
import json
import sys
from typing import Any

import transformers
from aiohttp import web

GATHER_SECONDS = 0.02


def main(folder: str, port: str, dtype: str = "float32") -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    waiting: dict[asyncio.Future[dict[str, Any]], str] = {}

    def run_batch(count: int) -> None:
        inputs = tokenizer(list(waiting.values()), return_tensors="pt")
        length = inputs.input_ids.shape[1]
        ids = model.generate(**inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count)
        for reply, new_ids in zip(waiting, ids[:, length:], strict=True):
            usage = {"prompt_tokens": length, "completion_tokens": len(new_ids)}
            reply.set_result({"choices": [{"text": tokenizer.decode(new_ids)}], "usage": usage})
        waiting.clear()

    async def complete(request: web.Request) -> web.Response:
        body = await request.json()
        reply: asyncio.Future[dict[str, Any]] = asyncio.Future()
        waiting[reply] = body["prompt"]
        if len(waiting) == 1:
            await asyncio.sleep(GATHER_SECONDS)
            run_batch(body["max_tokens"])
        return web.Response(text=f"data: {json.dumps(await reply)}\n\n")

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete), web.get("/health", health)])
    web.run_app(app, host="127.0.0.1", port=int(port))


if __name__ == "__main__":
    main(*sys.argv[1:])

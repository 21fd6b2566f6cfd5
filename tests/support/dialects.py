"""How to continue a prompt in each dialect, and how to read the text out of its reply."""

import json
from collections.abc import Callable
from dataclasses import dataclass

# What LlamaIndex's VllmServer sends beside the prompt.
LLAMAINDEX = {"best_of": None, "stop": None, "logprobs": None, "top_k": -1, "n": 1, "stream": False}


@dataclass
class Dialect:
    request: Callable  # (prompt, stream, sampling fields) -> (path, body)
    whole: Callable  # (JSON, prompt) -> text
    streamed: Callable  # (response, prompt) -> text


def sse_events(response):
    *lines, last = (line for line in response.iter_lines() if line and not line.startswith(":"))
    assert last == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def _posting_to(path, **more):
    return lambda prompt, stream, fields: (
        path,
        more | fields | {"prompt": prompt, "stream": stream},
    )


def _after_prompt(reply, prompt):
    (text,) = reply["text"]
    assert text.startswith(prompt)
    return text[len(prompt) :]


DIALECTS = {
    "openai": Dialect(
        _posting_to("/v1/completions"),
        lambda reply, _: reply["choices"][0]["text"],
        lambda reply, _: "".join(event["choices"][0]["text"] for event in sse_events(reply)),
    ),
    "llamaindex": Dialect(
        _posting_to("/generate", **LLAMAINDEX),
        _after_prompt,
        lambda reply, prompt: _after_prompt(json.loads(reply.text.split("\0")[-2]), prompt),
    ),
    "openllm": Dialect(
        lambda prompt, stream, fields: (
            "/v1/generate_stream" if stream else "/v1/generate",
            {"prompt": prompt, "llm_config": fields},
        ),
        lambda reply, _: reply["outputs"][0]["text"],
        lambda reply, _: "".join(event["outputs"][0]["text"] for event in sse_events(reply)),
    ),
}


def ask(server, name, prompt, *, stream, **fields):
    dialect = DIALECTS[name]
    response = server.post(*dialect.request(prompt, stream, fields)).raise_for_status()
    return dialect.streamed(response, prompt) if stream else dialect.whole(response.json(), prompt)

"""Loads that must cost only their sender. `isolation.py` sends them."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from tests.service.hostile_schemas import HOSTILE_SCHEMAS, required_names

ROOM = (4 << 20) - 300  # of a body at the default limit, beside a few small fields
CHAT = "POST /v1/chat/completions"
COMPLETIONS = "POST /v1/completions"
STREAM = "POST /v1/stream"
HI = [{"role": "user", "content": "Hi"}]
SCORED = {"prompt": list(range(1000, 1390)), "n": 128, "echo": True, "logprobs": 20}


@dataclass(frozen=True)
class Load:
    """`copies` requests at once, each of which must get one of `statuses`."""

    route: str
    make_body: Callable[[], dict]
    statuses: tuple[int, ...]
    copies: int = 10
    has_key: bool = True
    stalls: bool = False  # the last byte is never sent

    def content(self):
        return json.dumps(self.make_body(), separators=(",", ":")).encode()


def arrays():
    return [[]] * (ROOM // 3)


def ints():
    return [1] * (ROOM // 2)


def keys():
    return dict.fromkeys(range(ROOM // 11), 1)


def spaces():
    return {"prompt": " " * ROOM}


def chat_with_arguments(arguments):
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"a": arguments})}}
    return {"messages": [*HI, {"role": "assistant", "tool_calls": [call]}]}


def chat_with_schema(schema):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    return {"messages": HI, "response_format": wanted, "max_tokens": 8}


def one_token(**fields):
    return {"messages": HI, "max_tokens": 1} | fields


HOSTILE_REQUESTS = {
    "probe with a body": Load("GET /readyz", lambda: {"a": arrays()}, (200,), has_key=False),
    "stalled, no key": Load(STREAM, spaces, (401,), 300, has_key=False, stalls=True),
    "stalled probes": Load("GET /readyz", spaces, (200,), 300, has_key=False, stalls=True),
    "stalled": Load(STREAM, spaces, (429,), 300, stalls=True),
    "unknown route": Load("POST /nowhere", lambda: {"a": arrays()}, (404,)),
    "empty arrays": Load(STREAM, lambda: {"prompt": arrays()}, (400,)),
    "arrays in arguments": Load(CHAT, lambda: chat_with_arguments([[]] * (ROOM // 4)), (400,)),
    "ids": Load(STREAM, lambda: {"prompt": ints()}, (400,)),
    "ids, a crowd": Load(STREAM, lambda: {"prompt": ints()}, (400, 429), 100),
    "ids for BentoML": Load("POST /bento/generate", lambda: {"prompt": ints()}, (400,)),
    "ids with a point": Load(COMPLETIONS, lambda: {"prompt": [1.0] * (ROOM // 4)}, (400,)),
    "ids to detokenize": Load("POST /detokenize", lambda: {"tokens": ints()}, (400,)),
    "stop ids": Load(STREAM, lambda: one_token(stop_token_ids=ints()), (400,)),
    "stop strings": Load(STREAM, lambda: one_token(stop=["a"] * (ROOM // 4)), (400,)),
    "unknown keys": Load(CHAT, lambda: one_token() | keys(), (200,)),
    "a blend of keys": Load(STREAM, lambda: one_token(adapter=keys()), (400,)),
    "template variables": Load(
        CHAT, lambda: one_token(chat_template_kwargs={"a": ints()}), (200, 400), 2
    ),
    "biases": Load(CHAT, lambda: one_token(logit_bias=keys()), (400,)),
    # vLLM takes fewer biases than this.
    "biases for all choices": Load(
        CHAT, lambda: one_token(logit_bias=dict.fromkeys(range(8000), 1), n=128), (200, 400), 1
    ),
    "text parts": Load(
        CHAT,
        lambda: {
            "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * 32000}]
        },
        (400,),
    ),
    "a million prompts": Load(COMPLETIONS, lambda: {"prompt": ["a"] * (ROOM // 4)}, (400,)),
    "128 long prompts": Load(
        COMPLETIONS, lambda: {"prompt": ["a " * (ROOM // 260)] * 128}, (400,), 4
    ),
    "spaces": Load(COMPLETIONS, spaces, (400,)),
    "spaces in a chat": Load(
        CHAT, lambda: {"messages": [{"role": "user", "content": " " * ROOM}]}, (400,)
    ),
    "middling prompts": Load(STREAM, lambda: {"prompt": "a " * 100_000}, (400,), 100),
    "spaces to tokenize": Load("POST /tokenize", spaces, (400,)),
    "fewer spaces to tokenize": Load("POST /tokenize", lambda: {"prompt": " " * 10**6}, (400,), 4),
    "one word to tokenize": Load("POST /tokenize", lambda: {"prompt": "a" * 10**6}, (200, 400), 2),
    "words to tokenize": Load(
        "POST /tokenize",
        lambda: {"prompt": "word " * 250_000, "return_token_strs": True},
        (200,),
        2,
    ),
    "too many logprobs": Load(COMPLETIONS, lambda: SCORED | {"prompt_logprobs": 20}, (400,), 1),
    "the most logprobs": Load(
        COMPLETIONS, lambda: SCORED | {"prompt_logprobs": 20, "max_tokens": 0}, (200,), 1
    ),
    "the most logprobs, streamed": Load(
        COMPLETIONS, lambda: SCORED | {"stream": True, "max_tokens": 0}, (200,), 1
    ),
    **{
        f"schema: {name}": Load(CHAT, lambda s=schema: chat_with_schema(s), (200, 400), 2)
        for name, schema in HOSTILE_SCHEMAS.items()
    },
    "six schemas": Load(CHAT, lambda: chat_with_schema(required_names(20_001)), (200, 400), 6),
}

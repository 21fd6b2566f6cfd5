"""Rewrites of past calls and their results, for templates that cannot take them as they are."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from tokenline.request import Message
from tokenline.text.formats import kimi

# Rewrites an assistant's message with calls, together with the results that follow it.
RewriteCalls = Callable[[Message, list[Message]], list[Message]]


def rewrite_calls(messages: Sequence[Message], rewrite: RewriteCalls) -> list[Message]:
    rewritten: list[Message] = []
    for message, results in with_results(messages):
        rewritten += rewrite(message, results) if "tool_calls" in message else [message, *results]
    return rewritten


def with_results(messages: Sequence[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Yield each message, with the tools' results that follow it."""
    first = messages[0]
    results: list[Message] = []
    for message in messages[1:]:
        if message["role"] == "tool":
            results.append(message)
        else:
            yield first, results
            first, results = message, []
    yield first, results


def link_results(messages: Sequence[Message]) -> list[Message]:
    """Give each call an id, and put results in the order of their calls.

    Many templates write no ids, so the order is all that tells the model which result is which.
    """
    numbers = count()

    def link(message: Message, results: list[Message]) -> list[Message]:
        calls = [{"id": f"call{next(numbers):05}", **call} for call in message["tool_calls"]]
        positions = {call["id"]: position for position, call in reversed(list(enumerate(calls)))}
        ids = [call["id"] for call in calls] + [calls[-1]["id"]] * len(results)
        results = [{"tool_call_id": i, **result} for i, result in zip(ids, results, strict=False)]
        if len(positions) == len(calls):
            results.sort(key=lambda result: positions.get(result["tool_call_id"], len(calls)))
        return [{**message, "tool_calls": calls}, *results]

    return rewrite_calls(messages, link)


def one_call_per_message(messages: Sequence[Message]) -> list[Message]:
    """Follow each call with its own result, as if the calls had been made one after the other."""

    def split(message: Message, results: list[Message]) -> list[Message]:
        rewritten: list[Message] = []
        position = 0
        for call in message["tool_calls"]:
            rest: Message = {"role": "assistant", "content": None} if rewritten else message
            rewritten.append({**rest, "tool_calls": [call]})
            if position < len(results) and results[position]["tool_call_id"] == call["id"]:
                rewritten.append(results[position])
                position += 1
        return [*rewritten, *results[position:]]

    return rewrite_calls(messages, split)


def text_apart_from_calls(messages: Sequence[Message]) -> list[Message]:
    def split(message: Message, results: list[Message]) -> list[Message]:
        text = [{"role": "assistant", "content": message["content"]}] if message["content"] else []
        return [*text, {**message, "content": None}, *results]

    return rewrite_calls(messages, split)


def empty_content(messages: Sequence[Message]) -> list[Message]:
    """Turn missing content into "", since most templates cannot join None to a string."""
    return [{**message, "content": message["content"] or ""} for message in messages]


def missing_content(messages: Sequence[Message]) -> list[Message]:
    """Turn a call's empty content into None, since some templates look for calls only then."""
    return [{**m, "content": m["content"] or None} if "tool_calls" in m else m for m in messages]


def named_results(messages: Sequence[Message]) -> list[Message]:
    def name(message: Message, results: list[Message]) -> list[Message]:
        names = {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        return [message, *({"name": names.get(r["tool_call_id"], ""), **r} for r in results)]

    return rewrite_calls(messages, name)


def arguments_as_json(messages: Sequence[Message]) -> list[Message]:
    def dumped(call: Message) -> Message:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": text}}

    return rewrite_calls(
        messages,
        lambda m, results: [{**m, "tool_calls": [*map(dumped, m["tool_calls"])]}, *results],
    )


def short_ids(messages: Sequence[Message]) -> list[Message]:
    """Make each call id nine letters and digits, since Mistral's templates refuse any other."""

    def short(call: Message) -> str:
        call_id: str = call["id"]
        fits = len(call_id) == 9 and call_id.isalnum()
        return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    return _with_ids(messages, short)


def ids_with_names(messages: Sequence[Message]) -> list[Message]:
    """Put each call's name into its id, since Kimi's template writes only the id."""
    numbers = count()
    return _with_ids(messages, lambda call: kimi.call_id(call["function"]["name"], next(numbers)))


def for_glm4(messages: Sequence[Message]) -> list[Message]:
    """GLM-4 has a message for each call, named in `metadata`, and the role `observation`."""

    def rewrite(message: Message, results: list[Message]) -> list[Message]:
        functions = (call["function"] for call in arguments_as_json([message])[0]["tool_calls"])
        return [
            *([{"role": "assistant", "content": message["content"]}] if message["content"] else []),
            *(
                {"role": "assistant", "metadata": f["name"], "content": f["arguments"]}
                for f in functions
            ),
            *({"role": "observation", "content": result["content"]} for result in results),
        ]

    return rewrite_calls(messages, rewrite)


def reasoning_as(key: str, messages: Sequence[Message]) -> list[Message]:
    return [{**m, key: m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]


def _with_ids(messages: Sequence[Message], new_id: Callable[[Message], str]) -> list[Message]:
    def rewrite(message: Message, results: list[Message]) -> list[Message]:
        calls = [{**call, "id": new_id(call)} for call in message["tool_calls"]]
        ids = {old["id"]: new["id"] for old, new in zip(message["tool_calls"], calls, strict=True)}
        return [
            {**message, "tool_calls": calls},
            *(
                {**r, "tool_call_id": ids.get(r["tool_call_id"], r["tool_call_id"])}
                for r in results
            ),
        ]

    return rewrite_calls(messages, rewrite)

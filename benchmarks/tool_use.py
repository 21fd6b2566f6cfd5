"""Counts how often a real model calls a tool when it should, and answers once it has the result.

`python -m benchmarks.tool_use [MODEL]` prints the counts that docs/tested.md gives.
"""

import json
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jsonschema

from tokenline import LLM, Reply

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
NUM_REPLIES = 13
QUESTIONS = {
    "Oslo": ("What is the weather in Oslo?", '{"temperature": 7, "sky": "sleet"}'),
    "Paris": ("Is it raining in Paris right now?", "Sunny, 23 C"),
    "Tokyo": ("Weather in Tokyo?", "18 degrees and cloudy"),
}


def _object_of(key: str) -> dict[str, Any]:
    properties = {key: {"type": "string"}}
    return {
        "type": "object",
        "properties": properties,
        "required": [key],
        "additionalProperties": False,
    }


PARAMETERS = _object_of("city")
FUNCTION = {"name": "get_weather", "description": "Get a city's weather.", "parameters": PARAMETERS}
ANSWER = {"type": "json_schema", "json_schema": {"name": "report", "schema": _object_of("report")}}
CASES: dict[str, dict[str, Any]] = {
    "`auto`": {"tools": [{"function": FUNCTION}]},
    "`strict`": {"tools": [{"function": {**FUNCTION, "strict": True}}]},
    "`response_format`": {"tools": [{"function": FUNCTION}], "response_format": ANSWER},
}


def _chat(seed: int, *, has_result: bool) -> list[dict[str, Any]]:
    city = list(QUESTIONS)[seed % len(QUESTIONS)]
    question, result = QUESTIONS[city]
    call = {"id": "1", "function": {"name": FUNCTION["name"], "arguments": {"city": city}}}
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]
    return messages if has_result else messages[:1]


def _calls_validly(reply: Reply) -> bool:
    calls = reply.choices[0].tool_calls
    is_valid = jsonschema.Draft202012Validator(PARAMETERS).is_valid
    return bool(calls) and all(is_valid(json.loads(call.arguments)) for call in calls)


def _answers(reply: Reply) -> bool:
    return not reply.choices[0].tool_calls and "<tool_" not in reply.text


def _count(llm: LLM, fields: dict[str, Any], is_right: Callable[[Reply], bool]) -> int:
    def ask(seed: int) -> Reply:
        messages = _chat(seed, has_result=is_right is _answers)
        return llm.generate(messages=messages, seed=seed, temperature=1, max_tokens=48, **fields)

    with ThreadPoolExecutor(NUM_REPLIES) as pool:
        return sum(map(is_right, pool.map(ask, range(NUM_REPLIES))))


def main(model: str = MODEL) -> None:
    print("| request | a valid call | an answer after the result |\n|---|---|---|")
    with LLM(model) as llm:
        for name, fields in CASES.items():
            counts = (_count(llm, fields, check) for check in (_calls_validly, _answers))
            print(f"| {name} |", *(f"{count} of {NUM_REPLIES} |" for count in counts), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

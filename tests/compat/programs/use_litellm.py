"""LiteLLM's loop of a call and its result, and three overflows. Prints what it got as JSON."""

import functools
import json
import sys

import litellm

url, model = sys.argv[1:]
city = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
tools = [{"type": "function", "function": {"name": "get_weather", "parameters": city}}]
report = {"calls": [], "prompt_tokens": [], "overflows": []}

for provider in ("openai", "hosted_vllm"):
    ask = functools.partial(
        litellm.completion, f"{provider}/{model}", api_base=f"{url}/v1", api_key="none", seed=0
    )
    history = [{"role": "user", "content": "What is the weather in Paris?"}]
    first = ask(history, tools=tools, tool_choice="required", temperature=0, max_tokens=80)
    message = first.choices[0].message
    call = message.tool_calls[0]
    history += [message, {"role": "tool", "tool_call_id": call.id, "content": "21 degrees"}]
    second = ask(history, tools=tools, max_tokens=8)
    report["calls"].append(call.function.name)
    report["prompt_tokens"].append([first.usage.prompt_tokens, second.usage.prompt_tokens])

for words, max_tokens in ((1, 5000), (3000, 1), (300_000, 1)):
    try:
        ask([{"role": "user", "content": "word " * words}], max_tokens=max_tokens)
    except litellm.BadRequestError as error:
        report["overflows"].append(type(error).__name__)

print(json.dumps(report))

"""A streamed tool loop in LiteLLM, through one of its providers. Prints the answer as JSON."""

import json
import sys

import litellm

url, model, key, task, note = sys.argv[1:]
path = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
tools = [{"type": "function", "function": {"name": "read", "parameters": path}}]
history = [{"role": "system", "content": "Be brief. " * 100}, {"role": "user", "content": task}]

while True:
    chunks = litellm.completion(model, history, api_base=url, api_key=key, tools=tools, stream=True)
    message = litellm.stream_chunk_builder(list(chunks)).choices[0].message
    if not message.tool_calls:
        break
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments) == {"path": "note.txt"}
    history += [message, {"role": "tool", "tool_call_id": call.id, "content": note}]

try:
    litellm.completion(
        model, [{"role": "user", "content": "a " * 70_000}], api_base=url, api_key=key
    )
except litellm.ContextWindowExceededError:
    print(json.dumps(message.content))

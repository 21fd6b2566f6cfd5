"""OpenLLM 0.4's clients, sync and async. Prints what they got as JSON."""

import asyncio
import json
import sys

from openllm_client import AsyncHTTPClient, HTTPClient

url, prompt = sys.argv[1:]
options = {"max_new_tokens": 8, "temperature": 0}


async def stream():
    chunks = AsyncHTTPClient(url, timeout=300).generate_stream(prompt, **options)
    return "".join([chunk.text async for chunk in chunks])


client = HTTPClient(url, timeout=300)
whole = client.generate(prompt, logprobs=1, prompt_logprobs=1, **options)
report = {
    "healthy": client.health(),
    "model_id": client["model_id"],
    "whole": whole.model_dump(),
    "streamed": "".join(chunk.text for chunk in client.generate_stream(prompt, **options)),
    "async": asyncio.run(stream()),
    "adapted": client.generate(prompt, adapter_name="first", **options).outputs[0].text,
    "rendered": client.helpers.messages([{"role": "user", "content": prompt}]),
}
print(json.dumps(report))

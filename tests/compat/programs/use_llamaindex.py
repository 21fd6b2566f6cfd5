"""LlamaIndex's VllmServer at each address that people give it. Prints what it got as JSON."""

import inspect
import json
import sys

from llama_index.llms.vllm import VllmServer

url, model, prompt = sys.argv[1:]


def ask(path, **options):
    llm = VllmServer(api_url=url + path, temperature=0, max_new_tokens=8, **options)
    deltas = [response.delta for response in llm.stream_complete(prompt)]
    return {"whole": llm.complete(prompt).text, "streamed": "".join(deltas)}


report = {path: ask(path) for path in ["/generate", "/v1/completions", "/completions"]}
if "openai_like" in inspect.signature(VllmServer.__init__).parameters:
    report["openai_like"] = ask("/v1/chat/completions", model=model, openai_like=True)
print(json.dumps(report))

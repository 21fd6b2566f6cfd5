"""One virtual environment per heavy client, made on first use: their pins exclude each other."""

import os
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

FOLDER = Path(__file__).parents[2] / ".venv-clients"
TORCH = "torch==2.13.0"
PACKAGES = {
    "langchain": ["langchain-openai"],
    "langchain-retrieval": ["langchain-openai", "langchain-cohere", "numpy"],
    "litellm": ["litellm"],
    "openai-agents": ["openai-agents"],
    "pydantic-ai": ["pydantic-ai-slim[openai,anthropic]"],
    "llamaindex": ["llama-index-llms-vllm"],
    "llamaindex-old": ["llama-index-llms-vllm==0.1.7"],
    "llamaindex-retrieval": [
        "llama-index-embeddings-openai-like",
        "llama-index-llms-openai-like",
        "llama-index-postprocessor-cohere-rerank",
    ],
    "openllm": [
        "openllm-client==0.4.41",
        "openllm-core==0.4.41",
        "attrs==23.1.0",
        "cattrs==23.1.2",
        "httpx==0.26.0",
        "packaging",
        "click",
        "click-option-group",
    ],
    "guidellm": ["guidellm", TORCH],
    "lm-eval": ["lm-eval[api,hf]", TORCH],
}


def python_of(client):
    venv = FOLDER / client
    python, stamp = venv / "bin" / "python", venv / "packages.txt"
    wanted = "\n".join(PACKAGES[client])
    if not stamp.exists() or stamp.read_text() != wanted:
        uv = [find_uv_bin(), "--quiet", "--system-certs"]
        # uv reads none of pip's settings, which is where a CPU build of torch may be named.
        links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, venv], check=True)
        subprocess.run(
            [*uv, "pip", "install", "--python", python, *links, *PACKAGES[client]], check=True
        )
        stamp.write_text(wanted)
    return python

"""A tool loop in pydantic-ai, on its Anthropic model. Prints the answer as JSON."""

import json
import os
import sys

from pydantic_ai import Agent

url, model, key, task, note = sys.argv[1:]
os.environ.update(ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY=key)
agent = Agent(f"anthropic:{model}", instructions="Be brief. " * 100)


@agent.tool_plain
def read(path: str) -> str:
    """The text of a file."""
    return {"note.txt": note}[path]


print(json.dumps(agent.run_sync(task).output))

"""A tool loop in pydantic-ai, on its Anthropic model. Prints the answer as JSON."""

import json
import sys

from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

url, model, key, task, note = sys.argv[1:]
provider = AnthropicProvider(base_url=url, api_key=key)
agent = Agent(AnthropicModel(model, provider=provider), instructions="Be brief. " * 100)


@agent.tool_plain
def read(path: str) -> str:
    """The text of a file."""
    return {"note.txt": note}[path]


print(json.dumps(agent.run_sync(task).output))

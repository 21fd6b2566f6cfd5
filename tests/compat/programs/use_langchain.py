"""LangChain's ChatOpenAI, as an application would use it. Prints what it got as JSON."""

import json
import sys
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

url, model, question = sys.argv[1:]


@tool
def get_weather(city: Literal["Paris", "Rome"]) -> str:
    """Get the weather in a city."""
    return f"It is 21 degrees in {city}."


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]
    is_large: bool


llm = ChatOpenAI(base_url=f"{url}/v1", api_key="none", model=model, temperature=0, max_tokens=60)
brief = llm.bind(max_tokens=8)
forced = llm.bind_tools([get_weather], tool_choice="any", parallel_tool_calls=False)

history = [HumanMessage("What is the weather in Paris?")]
asked = forced.invoke(history)
first, *rest = forced.stream(history)
results = [get_weather.invoke(call) for call in asked.tool_calls]
answer = llm.bind_tools([get_weather], max_tokens=8).invoke([*history, asked, *results])

report = {
    "whole": brief.invoke(question).content,
    "streamed": "".join(chunk.content for chunk in brief.stream(question)),
    "calls": asked.tool_calls,
    "streamed_calls": sum(rest, first).tool_calls,
    "prompt_tokens": [message.usage_metadata["input_tokens"] for message in (asked, answer)],
    "structured": llm.with_structured_output(Capital).invoke(question).model_dump(),
}
print(json.dumps(report))
